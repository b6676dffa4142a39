PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP) --constraint constraints.txt
# By default, xdist starts the files with the fewest tests last. Those are among the slowest, and leave a core idle.
PYTEST_FLAGS ?= --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Each row is PYTHON-TORCH, and has an environment of its own under $(MATRIX).
ROWS ?= 3.10-2.8.0 3.11-2.13.0 3.14-newest
MATRIX ?= .matrix
# For test-gpu. With no DEVICE, it takes the accelerator that torch finds.
DEVICE ?=
GPU_FLAGS ?=

.PHONY: demo test test-matrix test-gpu bench lint docs

demo: $(VENV)/.demo
	$(BIN)/gradsleuth run examples/digits.py

# An editable install has no bytecode, and hundreds of child processes would each compile the source.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m pytest -m "not exhaustive" $(PYTEST_FLAGS)

test-matrix:
	@status=0; results=; \
	for row in $(ROWS); do \
		if $(MAKE) --no-print-directory test-row-$$row; then result=passed; else result=FAILED; status=1; fi; \
		results="$$results$$row: $$result\n"; \
	done; \
	printf "\n$$results"; exit $$status

test-row-%: install-row-%
	$(MATRIX)/$*/bin/python -m compileall -q src tests
	$(MATRIX)/$*/bin/python -m pytest $(PYTEST_FLAGS)

# This has no stamp, so that "newest" stays so and the editable install is of this checkout.
# A row keeps the pins of constraints.txt, with its own torch in place of that one.
install-row-%: ROW_PYTHON = python$(word 1,$(subst -, ,$*))
install-row-%: ROW_TORCH = $(subst ==newest,,torch==$(word 2,$(subst -, ,$*)))
install-row-%:
	@test -x $(MATRIX)/$*/bin/python || $(ROW_PYTHON) --version || \
		{ echo "Row $* needs $(ROW_PYTHON) on PATH. Install it, or choose other rows with ROWS=..." >&2; exit 1; }
	test -x $(MATRIX)/$*/bin/python || $(ROW_PYTHON) -m venv $(MATRIX)/$*
	$(MATRIX)/$*/bin/python $(PIP) --upgrade $(ROW_TORCH)
	{ grep -v '^torch==' constraints.txt; $(MATRIX)/$*/bin/python -m pip list --format freeze | grep '^torch=='; } \
		> $(MATRIX)/$*/constraints.txt
	$(MATRIX)/$*/bin/python $(PIP) --constraint $(MATRIX)/$*/constraints.txt --editable '.[dev]'

# This uses $(PYTHON) as it is, with its own torch, and installs nothing.
test-gpu:
	@$(PYTHON) benchmarks/accelerator.py --device "$(DEVICE)" $(GPU_FLAGS)

# torcheck declares torch<2, and works with later ones. TrainParity installs only on Python 3.11, so it comes last.
# trainscope records with pyarrow and PyYAML, and needs its other dependencies only for its web page.
# As for the tests, bytecode keeps the start short.
bench: $(VENV)/.dev
	$(INSTALL) --no-deps torcheck==1.0.1 trainscope==1.8.1 pyarrow==27.0.0 pyyaml
	$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks/cost.py
	$(BIN)/python benchmarks/check_cost.py
	$(INSTALL) --no-deps torchtest2==0.1.0 trainparity==0.1.0 ckpt-chaos==0.1.8
	$(BIN)/python benchmarks/check_peers.py
	$(BIN)/python benchmarks/resume_peers.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.demo
	$(BIN)/python tools/rule_pages.py

# torch comes first and alone, at its pinned version, so that nothing else chooses a build of it.
$(VENV)/.demo: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable . scikit-learn
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(INSTALL) --editable '.[dev]'
	touch $@
