# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart test lint test-more test-tpu test-cuda check-accelerator figure figures

quickstart: $(VENV)/.installed
	$(BIN)/grpo-jax sweep --config=quickstart --vary advantage.normalization=std,mean \
		--workdir=runs/quickstart

# Without NAME, lists the figures. FLAGS takes --workdir, --smoke and --config.KEY=VALUE.
figure: $(VENV)/.installed
	$(BIN)/python -m experiments.figures $(NAME) $(FLAGS)

figures: $(VENV)/.installed
	$(BIN)/python -m experiments.figures all $(FLAGS)

test: $(VENV)/.extra-test
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The long runs, and the tests against Transformers, on a real pretrained model, with several
# processes, and in Chromium, pdfLaTeX and Poppler, which must be installed as in .ci/run.
test-more: $(VENV)/.extra-test $(VENV)/.extra-peers
	$(BIN)/pytest -n 2 -m 'peer or slow'

# Compiles the full-scale configs with the TPU compiler, which has an environment of its own.
test-tpu: $(VENV)/.extra-test
	$(MAKE) VENV=.venv-tpu .venv-tpu/.extra-tpu
	TPU_PYTHON=$(CURDIR)/.venv-tpu/bin/python $(BIN)/pytest -m tpu

# The same with the GPU compiler, which needs no GPU either.
test-cuda: $(VENV)/.extra-test
	$(MAKE) VENV=.venv-cuda .venv-cuda/.extra-cuda
	CUDA_PYTHON=$(CURDIR)/.venv-cuda/bin/python $(BIN)/pytest -m cuda

# Offline where $(PYTHON) has JAX and Flax, as on a GPU image. FLAGS=--tiny runs on a CPU.
check-accelerator: CHECKER = $(shell $(PYTHON) -c 'import flax' 2>/dev/null && echo $(PYTHON))
check-accelerator:
	$(if $(CHECKER),,$(MAKE) $(VENV)/.installed)
	$(or $(CHECKER),$(BIN)/python) -m experiments.accelerator $(FLAGS)

$(VENV)/.installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
