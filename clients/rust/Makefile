# Every target selects the whole workspace, so that all share one build of the dependencies.
CARGO ?= cargo
STUBGEN := $(CARGO) run --quiet --bin stubgen --

.PHONY: build test lint format stubs

build:
	$(CARGO) build --quiet --target-dir target --bin tailrace-router --examples

test:
	$(CARGO) test --quiet

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --quiet --all-targets -- -D warnings
	$(STUBGEN) --check

format:
	$(CARGO) fmt --all

stubs:
	$(STUBGEN)
