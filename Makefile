PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup setup-cuda demo test test-cpu-build test-cuda-build test-slow test-gpu test-without-torch calibrate docs benchmark

setup: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0 --editable '.[dev]'
	touch $@

setup-cuda: .venv-cuda/.installed

# PyTorch's CUDA build. It needs no card: the virtual card is tested on both builds.
.venv-cuda/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --no-compile torch==2.14.1 torchvision==0.29.1 timm transformers \
		--editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/torchtriage explain examples/logs/cassava.log
	@# Status 1 means that a fault was found, which is what this example has.
	$(BIN)/torchtriage rehearse --gpu v100-32gb $(BIN)/python examples/atacworks.py 2>/dev/null; test $$? = 1

# Bytecode is kept: tests start hundreds of Pythons. Many wait, so three workers fill two cores.
test: export OMP_NUM_THREADS = 1
test: export PYTHONDONTWRITEBYTECODE =
test:
	$(MAKE) --jobs=2 --output-sync test-cpu-build setup-cuda
	$(MAKE) test-cuda-build

test-cpu-build: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -m "not slow" -n 3 --dist worksteal

test-cuda-build: setup-cuda
	.venv-cuda/bin/pytest -q -m "not one_build and not slow" -n 2 --dist worksteal \
		tests/virtual tests/rehearse

# In an environment of its own, for any Python: make test-without-torch PYTHON=python3.13
WITHOUT_TORCH := batch_search catalog cli env_described forum_post growth import_rules \
	machine_reading page saved_forms weighing wordings
test-without-torch:
	$(PYTHON) -m venv --clear .venv-bare
	.venv-bare/bin/python -m pip install --quiet --editable '.[dev]'
	.venv-bare/bin/pytest -q $(WITHOUT_TORCH:%=tests/test_%.py) tests/virtual/test_allocator.py \
		tests/run/test_recording_*.py tests/run/test_run_passes_through.py

test-slow: setup-cuda
	.venv-cuda/bin/pytest -q -m slow

test-gpu: setup-cuda
	.venv-cuda/bin/pytest -m gpu

calibrate: setup-cuda
	.venv-cuda/bin/python benchmarks/calibrate.py

docs: setup
	$(BIN)/python docs/write_cause_pages.py

# CASES: folders of labelled logs (docs/measurements.md has the format).
benchmark: setup setup-cuda
	$(BIN)/python -m pip install --quiet --editable '.[peers]'
	$(BIN)/python benchmarks/accuracy.py $(CASES)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/opinfo.py
	$(BIN)/python benchmarks/env_speed.py
	$(BIN)/python benchmarks/run_overhead.py
	$(BIN)/python benchmarks/page_speed.py
	$(BIN)/python benchmarks/training_overhead.py
	$(BIN)/python benchmarks/training_ranks.py
	.venv-cuda/bin/python benchmarks/rehearsal_speed.py
	.venv-cuda/bin/python benchmarks/step_speed.py
