PYTHON ?= python3

# An environment is installed again when what it was built from changes.
BUILT_FROM := pyproject.toml setup.py $(wildcard ppfleetx/ops/native/*.cc ppfleetx/ops/native/*.cpp ppfleetx/ops/native/*.h)
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

# Compiling only what is imported halves the install. Tests start hundreds of processes, so the result must be kept.
PIP_INSTALL := -m pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all checks lint standin wheel-check demo docs

test: checks
	$(PYTEST) -m "not exhaustive and not download" $(PYTEST_ARGS)

test-all: checks .venv/peers-installed .venv-paddleformers/installed $(if $(PYTHON_WITH_VLLM),,.venv-vllm/installed)
	$(PYTEST) --no-skips -rs $(PYTEST_ARGS)

checks: .venv/installed
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint standin
	$(MAKE) --no-print-directory wheel-check

standin: .venv/installed
	$(BIN)/python -m tests.standin --build

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/installed
	$(BIN)/python .ci/check_wheel.py

docs: .venv/installed
	$(BIN)/python docs/config_reference.py

demo: .venv-demo/installed
	.venv-demo/bin/python projects/demo/run.py $(DEMO_ARGS)

.venv/installed: EXTRAS := cpu,dev
.venv-demo/installed: EXTRAS := cpu
# paddleformers needs an older transformers than the other tests compare with.
.venv-paddleformers/installed: EXTRAS := cpu,paddleformers
.venv/installed .venv-demo/installed .venv-paddleformers/installed: $(BUILT_FROM)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) ".[$(EXTRAS)]"
	touch $@

.venv/peers-installed: .venv/installed
	$(BIN)/python $(PIP_INSTALL) ".[cpu,dev,peers,services]"
	touch $@

.venv-vllm/installed: tests/support/install_vllm.sh
	rm -rf $(@D)
	bash $< $(@D)
	touch $@
