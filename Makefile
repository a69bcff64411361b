PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PEER := .peers/neural-tangents
KFAC := .peers/kfac-jax
COLAB := .peers/colab
RELEASED := .peers/released
JS_TOOLS := .peers/javascript
# Colab runs Python 3.13. Run it to find out, because pyenv puts it on the path even when it is not enabled.
COLAB_PYTHON ?= $(or $(shell python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null),$(PYTHON))
SHAPE_CHECKER := beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))

# Most of the tests' time goes on compiling programs that run for a moment.
QUICK_COMPILER := JAX_DISABLE_MOST_OPTIMIZATIONS=1 ONE_CORE_EACH=1 \
	XLA_FLAGS="--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

.PHONY: book test test-js test-site test-colab notebooks benchmarks clean

book: $(READY)
	$(BIN)/jupyter-book build . --warningiserror --nitpick --keep-going
	@echo "Open file://$(CURDIR)/_build/html/index.html"

# NOTEBOOKS="wick chaos" gives nbval only those. QUICK=1 compiles the tests with less care.
# Two workers run at once, and OpenBLAS's idle threads would spin on each other's cores.
test: export OPENBLAS_NUM_THREADS = 1
test: $(READY) test-js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(if $(QUICK),$(QUICK_COMPILER)) $(BIN)/pytest -m "not site and not colab" --numprocesses 2 \
		--jaxtyping-packages='companion,$(SHAPE_CHECKER)'
	$(BIN)/pytest --nbval-lax --nbval-current-env --numprocesses 2 --dist loadfile \
		$(or $(NOTEBOOKS:%=book/*/%.ipynb),book/*/*.ipynb)

# Needs Node.js and npm. BIOME_FLAGS=--write formats the files.
test-js: $(JS_TOOLS)/.installed
	$(JS_TOOLS)/node_modules/.bin/tsc --project .ci/javascript
	$(JS_TOOLS)/node_modules/.bin/biome check --config-path .ci/javascript --error-on-warnings $(BIOME_FLAGS) \
		companion/publish/static/lab*

# Needs Chromium and Firefox on the PATH, or their paths in CHROMIUM and FIREFOX.
test-site: book
	$(BIN)/pytest -m site --numprocesses 2 --dist loadfile tests

# NOTEBOOKS="wick chaos" runs only those.
test-colab: $(READY) $(COLAB)/.installed
	NOTEBOOKS="$(NOTEBOOKS)" $(BIN)/pytest -m colab tests/test_colab.py

notebooks: $(READY)
	$(BIN)/python -m companion.cli._regenerate

benchmarks: $(READY) $(PEER)/.installed $(KFAC)/.installed $(RELEASED)
	$(BIN)/python -m benchmarks $(NAMES)

clean:
	rm -rf _build

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@

# It needs an older JAX. Without --no-deps it would bring TensorFlow, which the benchmark does not use.
$(PEER)/.installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --quiet jax==0.4.30 jaxlib==0.4.30 numpy==2.0.2 frozendict==2.5.1
	$(PEER)/bin/python -m pip install --quiet --no-deps neural-tangents==0.6.5
	touch $@

$(JS_TOOLS)/.installed: .ci/javascript/package.json .ci/javascript/package-lock.json
	@command -v npm >/dev/null || { echo "Checking the laboratory's JavaScript needs Node.js and npm."; exit 1; }
	mkdir -p $(JS_TOOLS)
	cp $^ $(JS_TOOLS)
	cd $(JS_TOOLS) && npm ci --include=dev --ignore-scripts --no-audit --no-fund
	touch $@

$(RELEASED):
	mkdir -p $@
	git archive 1bbfc87 | tar -x -C $@

$(KFAC)/.installed:
	$(PYTHON) -m venv $(KFAC)
	$(KFAC)/bin/python -m pip install --quiet kfac-jax==0.0.8 jax==0.9.1
	touch $@

$(COLAB)/.installed: tests/colab-requirements.txt
	$(COLAB_PYTHON) -m venv --clear $(COLAB)
	$(COLAB)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@
