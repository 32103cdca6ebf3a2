# Every target sets up what it needs. Only Python 3.11 or later is assumed, and Go and Rust for `lint` and `stubs`.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TOOLS := $(CURDIR)/.tools
BUF := 1.66.0
GRPCURL := 1.9.3
PROMPT ?= Explain in two sentences what a tailrace is.

BREAKING = $(TOOLS)/buf breaking --against protos/released.binpb

.PHONY: run test test-lowest gpu-check gpu-wheels lint format stubs promise wheel soak fuzz conda-tools clean

run: $(VENV)/.installed
	@$(BIN)/tailrace generate "$(PROMPT)"

# Tests that need Go, Rust or grpcurl skip where those are missing, except in CI. Four run at a time,
# since many wait, with one torch thread each: more threads than cores spin against each other.
# They start hundreds of processes, which cached bytecode and huge pages for malloc make cheaper.
test: $(VENV)/.installed $(if $(shell command -v go),$(TOOLS)/grpcurl)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
		$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# The same tests, with the oldest torch and transformers that pyproject.toml allows. That torch comes with Triton 3.6,
# whose interpreter fails with numpy 2.4.
test-lowest:
	$(MAKE) test VENV=.venv-lowest PINS="'numpy<2.4' $$(sed -nE 's/^ *"(torch|transformers)>=([0-9.]+).*/\1==\2/p' pyproject.toml | xargs)"

# It installs nothing, since a GPU may come with no network: the packages are those of this checkout's environment if it
# has one, and otherwise those of $(PYTHON). See docs/gpu.md.
gpu-check:
	$(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON)) -m tests.gpu_check $(ARGS)

# The small packages that an image with torch usually lacks, for an offline machine with this version of Python.
GPU_PYTHON ?= 3.12
gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --dest .gpu-wheels --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		cffi cryptography gguf grpcio grpcio-health-checking grpcio-reflection llguidance protobuf pycparser pyzmq

lint: $(VENV)/.installed $(TOOLS)/buf
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(TOOLS)/buf lint
	$(TOOLS)/buf format --diff --exit-code
	$(BREAKING)
	$(BIN)/python tools/generate_stubs.py --check
	$(MAKE) -C clients/go lint
	$(MAKE) -C clients/rust lint

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

stubs: $(VENV)/.installed $(TOOLS)/buf
	$(BIN)/python tools/generate_stubs.py
	$(MAKE) -C clients/go stubs
	$(MAKE) -C clients/rust stubs

# Adds what is public now to what can never change.
promise: $(VENV)/.installed $(TOOLS)/buf
	$(BREAKING)
	$(TOOLS)/buf build --path protos/tailrace/v1 --exclude-source-info -o protos/released.binpb
	$(BIN)/python -m tests.test_surface

wheel: $(VENV)/.installed
	$(BIN)/uv build --wheel

soak: $(VENV)/.installed
	$(BIN)/python -m tests.soak $(ARGS)

FUZZ_SECONDS ?= 60
fuzz: $(VENV)/.installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group fuzz
	for target in header key_line frame region requests records dataset_row results gguf_header \
		http_body config_file reply guide image; do \
		$(BIN)/python -m tests.fuzz.run $$target -max_total_time=$(FUZZ_SECONDS) || exit 1; \
	done

clean:
	rm -rf $(VENV) .venv-lowest .gpu-wheels $(TOOLS) build dist

# uv links packages from its cache, so a second environment costs seconds rather than gigabytes.
# It takes the system's certificates, as pip does.
export UV_SYSTEM_CERTS ?= 1
$(VENV)/.installed: pyproject.toml CMakeLists.txt $(wildcard kernels/*)
	test -x $(BIN)/uv || { $(PYTHON) -m venv $(VENV) && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable ".[lm-eval,ucx]" --group dev $(PINS)
	touch $@

$(TOOLS)/buf:
	GOBIN=$(TOOLS) go install github.com/bufbuild/buf/cmd/buf@v$(BUF)

$(TOOLS)/grpcurl:
	GOBIN=$(TOOLS) go install github.com/fullstorydev/grpcurl/cmd/grpcurl@v$(GRPCURL)

# The same two programs, ready-made. Compiling them takes four minutes on two cores.
conda-tools:
	micromamba create --quiet --yes --prefix $(TOOLS)/conda --channel conda-forge buf=$(BUF) grpcurl=$(GRPCURL)
	ln -sf conda/bin/buf conda/bin/grpcurl $(TOOLS)
