PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint stubs

demo: $(VENV)/.installed
	$(VENV)/bin/splitaudit demo --out demo

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m compileall -q common coordinator edge_client server
	$(VENV)/bin/pytest

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	fresh=$$(mktemp -d) && proto/generate.sh $$fresh && \
		diff -r -x __pycache__ $$fresh/splitaudit_common/rpc/v1 common/splitaudit_common/rpc/v1 && rm -r $$fresh

stubs: $(VENV)/.installed-dev
	proto/generate.sh

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
