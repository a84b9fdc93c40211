# Needs only Python 3.11 or newer and make: each target installs what it uses into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -c constraints.txt -e
# Extra arguments, as in `make test ARGS="-k allocation"`.
ARGS ?=

.PHONY: help demo test e2e test-all bench gpu-kit gpu lint generate lock

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / {printf "make %-9s %s\n", $$1, $$2}' Makefile

demo: .venv/installed-worker ## Train a small model with GRPO on this machine
	$(BIN)/rljob run examples/sentiment.yaml $(ARGS)

test: .venv/installed-dev ## Run the quick tests, with a real API server; needs no root
	$(BIN)/pytest -m "not slow and not e2e and not gpu" $(ARGS)

e2e: .venv/installed-dev ## Build the images and train in real pods; see docs/testing.md
	$(BIN)/pytest -m "e2e and not slow" tests/e2e $(ARGS)

test-all: .venv/installed-dev .venv/installed-deepspeed .venv/installed-megatron ## Run the slow tests and those with real pods too
	$(BIN)/pytest -m "not gpu" $(ARGS)

bench: .venv/installed-bench ## Run the benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

gpu-kit: | $(BIN)/pip ## Gather the wheels that `make gpu` needs on a machine with no network
	$(BIN)/python -m gpu_kit.gather

# With the kit, the machine's own Python runs it, and nothing is installed.
gpu: $(if $(wildcard .gpu-kit),,.venv/installed-dev) ## Test and measure the GPU path, and write a report
	$(if $(wildcard .gpu-kit),$(PYTHON),$(BIN)/python) -m gpu_kit $(ARGS)

lint: .venv/installed-dev ## Check style, types, the direction of imports and that each is declared
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry crds operator worker_image cli
	$(BIN)/deptry tests benchmarks gpu_kit --exclude '^$$' --ignore DEP002,DEP004

generate: .venv/installed-worker ## Write the CRD, the field reference and the table of architectures
	$(BIN)/python -m rljob_api.crd
	$(BIN)/python -m rljob_worker.engines.architectures

lock: .venv/installed-dev ## Write the lock file from the ranges in pyproject.toml
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file constraints.txt $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/rljob: | $(BIN)/pip
	$(INSTALL) .

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]"
	touch $@
