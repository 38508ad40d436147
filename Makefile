PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The pinned torch's own version. Its CUDA builds bring it; with others the tests need it added.
TRITON := triton==3.7.1
TORCH = $(shell grep '^torch==' constraints.txt)
# Empty, unless this machine has a GPU or a driver that PyPI's torch cannot use.
TORCH_INDEX = $(shell $(PYTHON) -I engine/nvidia.py)
# `make test` runs two halves at once. The engine's half takes some whole jobs, to even them out.
ENGINE_TESTS := tests/engine $(patsubst %,tests/e2e/test_%.py,command docs hub install ranks resume scoring)
S3_SERVER := .s3-server
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_DP = $(shell $(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

.PHONY: setup demo check test test-triton gpu-report test-pipeline test-engine
.PHONY: check-engine check-pipeline test-compiled test-interpreted test-slow test-clusters test-gpu test-lowest lint bench
.PHONY: test-buckets

setup: $(INSTALLED)

# Installing is also what builds the C++.
$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard engine/kernels/cpu/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f engine/kernels/cpu/*.so
	$(if $(TORCH_INDEX),$(BIN)/pip install --index-url $(TORCH_INDEX) '$(TORCH)+$(notdir $(TORCH_INDEX))')
	$(BIN)/pip install --constraint constraints.txt --editable '.[buckets,dev,ray]'
	$(BIN)/pip show --quiet triton 2>/dev/null || $(BIN)/pip install $(TRITON)
	touch $@

demo: setup
	$(BIN)/python -m pipeline.run model=$(DEMO_MODEL) dp=$(DEMO_DP) output=outputs/demo
	@$(BIN)/python -c 'import pipeline; rows = pipeline.load("outputs/demo").head(4); \
	  [print(f"\n> {row.prompt}\n{row.completion}") for row in rows.itertuples()]'
	@printf '\nThe Parquet is in %s\n' '$(CURDIR)/outputs/demo'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: setup
	$(MAKE) --jobs=2 --output-sync --no-print-directory check-engine lint check-pipeline

check-engine check-pipeline: check-%: setup
	$(BIN)/pytest --quiet tests/$* -m 'not e2e and not triton'

test: lint
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-pipeline test-engine

test-pipeline: setup
	$(BIN)/pytest $(addprefix --ignore=,$(ENGINE_TESTS)) $(ARGS)

test-engine: setup
	$(BIN)/pytest $(ENGINE_TESTS)

test-triton: setup
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-compiled test-interpreted

test-compiled: setup
	$(BIN)/pytest -m triton

test-interpreted: setup
	TRITON_INTERPRET=1 $(BIN)/pytest tests/interpreted

test-slow: setup
	$(BIN)/pytest -m slow

test-buckets: setup $(if $(shell command -v minio),,$(S3_SERVER)/bin/minio)
	$(BIN)/pytest -m buckets $(ARGS)

$(S3_SERVER)/bin/minio:
	@command -v micromamba >/dev/null || { echo 'These tests need an S3 server. Put minio on the' \
	  'PATH, or micromamba, which then installs it from conda-forge.' >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(S3_SERVER) --channel conda-forge minio-server

test-clusters: setup
	$(BIN)/pytest -m clusters $(ARGS)

test-gpu: setup
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("CUDA sees no GPU")'
	$(BIN)/pytest -m gpu

test-lowest:
	test -x .venv-lowest/bin/pip || $(PYTHON) -m venv .venv-lowest
	sed -nE 's/^( +|ray = \[)"([a-z0-9-]+)>=([0-9.]+)".*/\2==\3/p' pyproject.toml >.venv-lowest/pins
	.venv-lowest/bin/pip install --constraint .venv-lowest/pins --editable '.[buckets,dev,ray]'
	.venv-lowest/bin/pytest --ignore=tests/engine/test_triton.py $(ARGS)

gpu-report: setup
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks.compare $(ARGS)
