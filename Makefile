PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 5

.PHONY: install demo docs lint test test-all bench sweep data decode encode tokenize bucket pack

install: $(VENV)/.dev

# Each file marks an install: of the product alone, or with the extra of that name, which includes the product.
$(VENV)/.product $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter product,$*),,[$*])'
	touch $@ $(VENV)/.product

demo: $(VENV)/.product
	$(BIN)/python examples/make_demo_data.py demo
	$(BIN)/mmprep pack demo/manifest.jsonl --out demo/shards
	$(BIN)/python examples/read_back.py demo/shards

# The manual, as a site in site/. A broken link or a page that is left out fails the build.
docs: install
	$(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The tests start many processes. Where Python may not write bytecode, each would compile the package again.
test: lint docs
	$(BIN)/python -m compileall -q mmprep
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

# make bench [VIDEOS=folder] [MODEL=checkpoint] [ONLY="decode loader"]
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(if $(VIDEOS),--videos "$(VIDEOS)") $(if $(MODEL),--model "$(MODEL)") $(ONLY)

# make sweep [TYPES="gemma3 llava"] [REAL=folder]
sweep: install
	$(BIN)/python -m benchmarks.model_sweep $(if $(REAL),--real "$(REAL)") $(TYPES)

# make data MANIFEST=train.jsonl OUT=shards [RECIPE=qwen3-vl] [FLAGS="--seq-len 4096"]
OUT ?= shards
data: pack

decode encode tokenize bucket pack: $(VENV)/.product
	$(if $(MANIFEST),,$(error Name the manifest: make $@ MANIFEST=train.jsonl OUT=shards))
	$(BIN)/mmprep $@ $(MANIFEST) --out "$(OUT)" $(if $(RECIPE),--recipe "$(RECIPE)") $(FLAGS)
