import os

# Before torch loads. Tiny kernels on a busy machine would spend nearly all their time spinning.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
