import os

# Before torch loads. Tiny kernels on a busy machine would spend nearly all their time spinning.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
# `datasets` otherwise reports each load to an outside address, even of a local file.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
