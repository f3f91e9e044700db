# Every target installs what it needs into a virtual environment.
PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
HUB_VENV ?= .venv-hub
JAX_VENV ?= .venv-jax
# The oldest TensorFlow and Keras that the library allows. They need Python 3.10 to 3.12.
OLDEST := 'tensorflow==2.16.*' 'keras==3.10.*'
# What `test-oldest` runs: where the library meets Keras, private APIs, and every way of running.
OLDEST_TESTS ?= tests/test_conformance.py tests/test_released_files.py tests/test_released_signatures.py \
	tests/base/test_private_apis.py tests/models/test_model_saving.py tests/models/test_model.py \
	tests/models/test_recommender.py tests/models/test_resizing.py tests/layers/test_tower.py \
	tests/models/conversion tests/batch/test_bucketing.py tests/optimizers/test_row_adam.py \
	-k 'not (examples- or trained-) or 0.3.0'
# What `test-quick` runs: every subpackage's numbers and errors, without the costly ways of running.
QUICK_TESTS ?= sampled_seq_loss tests/test_public_names.py tests/base/test_checks.py tests/batch \
	tests/projection tests/sampling/test_samplers.py tests/sampling/test_likely.py tests/losses \
	tests/search tests/optimizers tests/diagnostics/test_report.py tests/layers/test_head.py \
	tests/metrics/test_perplexity.py tests/compat --ignore=tests/losses/test_training.py \
	-k 'not xla and not graph and not compiled'
PYTEST := -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-hub test-quick test-oldest lint docs wheel-check export-check benchmark

demo: $(VENV)/installed
	TF_CPP_MIN_LOG_LEVEL=3 $(VENV)/bin/python examples/language_model.py

test: test-hub $(VENV)/installed
	$(VENV)/bin/python $(PYTEST)

ifneq ($(filter 3.10.%,$(shell $(PYTHON) --version)),)
test-hub:
	@echo 'Leaving out tests/hub: KerasHub 0.32 needs Python 3.11 or later. Set PYTHON to run them.'
else
test-hub: $(HUB_VENV)/installed
	$(HUB_VENV)/bin/python $(PYTEST) tests/hub
endif

test-quick: $(VENV)/installed
	$(VENV)/bin/python $(PYTEST) $(QUICK_TESTS)

test-oldest: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/python $(PYTEST) $(OLDEST_TESTS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/installed
	PATH="$(abspath $(VENV))/bin:$$PATH" mkdocs build --strict

wheel-check: $(VENV)/installed
	bash .ci/check-install $(VENV)/bin/python

export-check: $(VENV)/installed $(JAX_VENV)/installed
	$(VENV)/bin/python benchmarks/gpu.py --small --export=build/programs
	$(JAX_VENV)/bin/python benchmarks/gpu.py --small --programs=build/programs --rounds=0

benchmark: $(VENV)/installed
	$(VENV)/bin/python benchmarks/speed.py
	$(VENV)/bin/python benchmarks/default_call.py
	$(VENV)/bin/python benchmarks/exact.py
	$(VENV)/bin/python benchmarks/ops.py
	$(VENV)/bin/python benchmarks/memory.py
	$(VENV)/bin/python benchmarks/step.py
	$(VENV)/bin/python benchmarks/keras_fit.py
	$(VENV)/bin/python benchmarks/conversion.py
	$(VENV)/bin/python benchmarks/catalogue.py
	$(VENV)/bin/python benchmarks/around.py
	$(VENV)/bin/python benchmarks/growth.py
	$(VENV)/bin/python benchmarks/overheads.py
	$(VENV)/bin/python benchmarks/traffic.py
	$(VENV)/bin/python benchmarks/soft_targets.py

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q --no-compile -e '.[tensorflow,dev]'
	touch $@

$(OLDEST_VENV)/installed: setup.cfg Makefile
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install -q --no-compile -e '.[test]' $(OLDEST)
	touch $@

$(HUB_VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(HUB_VENV)
	$(HUB_VENV)/bin/python -m pip install -q --no-compile -e '.[tensorflow,test,hub]'
	touch $@

$(JAX_VENV)/installed: Makefile
	$(PYTHON) -m venv $(JAX_VENV)
	$(JAX_VENV)/bin/python -m pip install -q --no-compile 'jax>=0.6.2' absl-py
	touch $@
