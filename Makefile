# Each target sets up .venv by itself. To choose the interpreter: make test PYTHON=/path/to/python

PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION) python3 python
WORKERS ?= 2

BIN := .venv/bin
INSTALLED := .venv/.installed
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'
# BLAS threads would contend with the workers for the same cores.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 VECLIB_MAXIMUM_THREADS=1 \
	$(BIN)/pytest -n $(WORKERS) --dist worksteal

.PHONY: bench browser calibrate check-install demo docs lint notebooks test test-slow

demo: $(INSTALLED)
	$(BIN)/bayes-gpua demo

test: lint
	$(PYTEST)

# The simulator's tests are skipped without a browser. This installs one on Debian.
browser:
	@command -v chromium-headless-shell || command -v chromium || { \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); $$sudo apt-get update -qq && \
		$$sudo env DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends chromium-headless-shell; }

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

calibrate: $(INSTALLED)
	$(BIN)/python -m benchmarks.calibration --jobs $(WORKERS) $(ARGS)

# Every timing in docs/performance.md. It needs an idle machine for about an hour.
bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[benchmarks]'
	for name in hierarchical sampling end_to_end scale rankings postestimation random_tastes roofline likelihood_parts public_api; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; \
	done

notebooks: $(INSTALLED)
	$(BIN)/python notebooks/execute.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_docstrings.py

docs: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

check-install: $(INSTALLED)
	UV=$(CURDIR)/$(BIN)/uv tools/check_install.sh $(CURDIR)/$(BIN)/python

$(INSTALLED): pyproject.toml | $(BIN)/pip
	@$(BIN)/python $(CHECK_VERSION) || { \
		echo "The Python in .venv is missing or not $(PYTHON_VERSION). Delete .venv and run make again." >&2; \
		exit 1; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

# venv creates pip last, so an interrupted set-up is repeated. uv can download the interpreter.
$(BIN)/pip:
	@for python in $(PYTHON); do \
		if "$$python" $(CHECK_VERSION) 2>/dev/null; then \
			echo "Creating .venv with $$("$$python" --version). Installing takes a few minutes."; \
			exec "$$python" -m venv .venv; \
		fi; \
	done; \
	command -v uv >/dev/null && uv venv --clear --seed --python $(PYTHON_VERSION) .venv && exit; \
	echo "bayes-gpua needs Python $(PYTHON_VERSION): nutpie, h5py and CleverCSV have no build for a newer one." >&2; \
	echo "None of these is that version: $(PYTHON). Do one of the following, then run make again:" >&2; \
	echo "  - install uv ('pipx install uv'), which then downloads Python $(PYTHON_VERSION) for you;" >&2; \
	echo "  - install Python $(PYTHON_VERSION) from python.org, or with 'pyenv install $(PYTHON_VERSION)';" >&2; \
	echo "  - name one that you have: make $(MAKECMDGOALS) PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
	exit 1
