PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_DP = $(shell $(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

.PHONY: setup demo test lint bench

setup: $(INSTALLED)

# Installing is also what builds the C++.
$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard engine/kernels/cpu/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f engine/kernels/cpu/*.so
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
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

test: lint
	$(BIN)/pytest

bench: setup
	$(BIN)/python -m benchmarks.compare $(ARGS)
