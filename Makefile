PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test gpu lint

install: .venv/installed

.venv/installed: pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[demo,coco,onnx,parquet,xlsx,pdf,app,gguf,serve,dev]"
	touch $@

# --resume lets a second `make demo` finish an interrupted run, or show a finished one again.
demo: install
	$(BIN)/python tools/train_net.py --config-file configs/demo.yaml --resume

# The tests' models are too small to gain from threads, so each core runs whole files of its own.
test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

gpu: install
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python benchmarks/run.py all --device cuda --dtype bf16

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
