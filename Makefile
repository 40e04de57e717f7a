PYTHON ?= python3

# An environment is installed again when what it was built from changes.
BUILT_FROM := pyproject.toml setup.py $(wildcard ppfleetx/ops/native/*.cc ppfleetx/ops/native/*.cpp ppfleetx/ops/native/*.h)
BIN := .venv/bin

.PHONY: test lint wheel-check demo docs

# Tests start hundreds of processes. With PYTHONDONTWRITEBYTECODE set, each would compile the package again.
test: lint wheel-check
	$(BIN)/python -m compileall -q ppfleetx tests/support
	$(BIN)/python -m pytest -n 2 --dist loadfile $(PYTEST_ARGS)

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
.venv/installed .venv-demo/installed: $(BUILT_FROM)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
