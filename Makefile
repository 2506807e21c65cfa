# Each target creates .venv if it is missing. Choose the Python with `make demo PYTHON=python3.13`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-peers test-lessons test-gpu-compile test-avx2 lint record lessons notebooks site test-site

demo: .venv/has-package
	$(BIN)/minitransformer demo $(ARGS)

lessons: .venv/has-lessons
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.app_settings_dir=lessons/settings \
		--LabApp.default_url=/lab/tree/lessons/README.md $(ARGS)

# Runs the lessons' sources, and stores the notebooks with their output.
notebooks: .venv/has-lessons
	$(BIN)/python -m lessons.build $(ARGS)

test-lessons: .venv/has-lessons
	$(BIN)/pytest --numprocesses auto --dist worksteal tests/notebooks $(ARGS)

site: .venv/has-site
	$(BIN)/python -m website.build

# Needs Chromium, and downloads SmolLM2.
test-site: site
	$(BIN)/pytest tests/website $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal -m "not slow" $(ARGS)

# The commands, the manual's examples, several devices, the accelerators' path, and more models.
test-slow: .venv/has-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal -m slow $(ARGS)

# Compares with transformers. Installs PyTorch and downloads SmolLM2 and GPT-2.
test-peers: .venv/has-peers
	$(BIN)/pytest --numprocesses auto --dist worksteal tests/peers $(ARGS)

# Compiles for an H100 and a T4, and needs neither. Its CUDA plugin is kept out of .venv, where
# JAX would warn on every start that it has no GPU.
test-gpu-compile: .venv-gpu-compile/has-compiler
	JAX_PLATFORMS=cpu .venv-gpu-compile/bin/pytest --numprocesses 2 tests/gpu_compile $(ARGS)

# Bit-identity on a processor without AVX-512, whatever this one has. Needs Debian's qemu-user.
WITHOUT_AVX512 := qemu-x86_64 -cpu Haswell,check=off
test-avx2: test-avx2-families test-avx2-newer_families
test-avx2-%: .venv/has-dev
	$(WITHOUT_AVX512) $(BIN)/python -m pytest -k bit_identical tests/model/test_$*.py $(ARGS)

# Measures this device into benchmarks/results.
record: .venv/has-peers
	$(BIN)/python -m benchmarks.record $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/has-package: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a minute or two."
	$(INSTALL) --editable .
	@touch $@

.venv/has-dev .venv/has-peers .venv/has-lessons .venv/has-site: .venv/has-%: .venv/has-package
	$(INSTALL) --editable '.[dev,$*]'
	@touch $@

.venv-gpu-compile/has-compiler: pyproject.toml constraints.txt
	@test "$$(uname)" = Linux || { echo "Cannot run: XLA's CUDA compiler needs Linux."; exit 1; }
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[gpu-compile]'
	@touch $@
