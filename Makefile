PYTHON ?= python3
VENV ?= .venv
FLOOR ?= .venv-floor
FLOOR_TESTS ?= tests/edge tests/coordinator/inputs
DATA ?= $(if $(REFERENCE),$(REFERENCE)/data/cifar10,cifar10)
SHARE ?= 1
MARKS ?= not slow and not long
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo demo-erase test test-long test-floor lint stubs docs bench kubernetes

demo: $(VENV)/.installed
	$(VENV)/bin/splitaudit demo --out demo

demo-erase: $(VENV)/.installed
	$(VENV)/bin/splitaudit demo --erase --out demo

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m compileall -q common coordinator edge_client server
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(MARKS)"

test-long:
	$(MAKE) test MARKS=long

# The oldest versions that are supported, which are JetPack 6's.
test-floor: $(FLOOR)/.installed-floor
	PATH="$(abspath $(FLOOR))/bin:$$PATH" OMP_NUM_THREADS=1 \
		$(FLOOR)/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(FLOOR_TESTS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	fresh=$$(mktemp -d) && proto/generate.sh $$fresh && \
		diff -r -x __pycache__ $$fresh/splitaudit_common/rpc/v1 common/splitaudit_common/rpc/v1 && rm -r $$fresh

# torchslicer is only a baseline, and under the GPL, so it is no dependency.
bench: $(VENV)/.installed-dev
	$(VENV)/bin/pip install --quiet torchslicer==0.2.0
	$(VENV)/bin/python -m compileall -q common coordinator edge_client server
	PYTHONPATH=benchmarks $(VENV)/bin/python -m speed --data "$(DATA)" --share $(SHARE) $(PARTS)

# On kubectl's current cluster, which must have the image splitaudit:local.
kubernetes: $(VENV)/.installed
	test -e kubernetes-site || $(VENV)/bin/splitaudit init kubernetes-site --inventory deploy/helm/trial.toml
	TRIAL=1 deploy/helm/install.sh kubernetes-site
	helm test splitaudit --logs --timeout 15m

stubs: $(VENV)/.installed-dev
	proto/generate.sh

docs: $(VENV)/.installed
	$(VENV)/bin/python docs/generate.py

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed

$(FLOOR)/bin/pip:
	python=$$(.ci/floor-python $(FLOOR)-python) && "$$python" -m venv $(FLOOR)

# Only what those tests need, and no second copy of the CUDA wheels in a cache.
$(FLOOR)/.installed-floor: pyproject.toml | $(FLOOR)/bin/pip
	$(FLOOR)/bin/pip install --quiet --no-cache-dir --editable . \
		torch==2.4.1 torchvision==0.19.1 "numpy==1.26.*" hypothesis pytest pytest-xdist
	touch $@
