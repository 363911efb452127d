# `make` builds the command; docs/testing.md describes the other targets.
.DEFAULT_GOAL := build
.PHONY: build test lint peers test-prefix test-rdma test-mpi4py
.NOTPARALLEL:

include make/verbs.mk
include make/faults.mk
include make/gmem.mk
include make/gpu.mk
include make/bench.mk
-include make/install.mk

# Where the tests and benchmarks install rucx.
TEST_PREFIX := $(CURDIR)/target/prefix
PEERS = $(shell tests/bin/peers --where)
EVERYTHING := --workspace --all-features --locked

build:
	cargo build --release $(if $(FEATURES),--features "$(FEATURES)")

peers:
	tests/bin/peers

lint: peers
	cargo fmt --all --check
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings

test-prefix:
	$(MAKE) install PREFIX=$(TEST_PREFIX)

# Everything is fetched and built first, so that the tests can run with no network but loopback. Only those that
# install rucx as a user does need the crate registry; they confine what they then run.
test: export RUCX_PREFIX := $(TEST_PREFIX)
test: export PATH := $(PATH):/usr/sbin:/sbin:$(PEERS)/prometheus/usr/bin
test: lint test-prefix
	cargo nextest --version >/dev/null 2>&1 || cargo install --locked cargo-nextest
	cargo fetch --locked
	cargo nextest run $(EVERYTHING) --no-run
	timeout -k 5 600 tests/bin/lo cargo test $(EVERYTHING) --doc
	tests/bin/lo cargo nextest run $(EVERYTHING) -E 'not binary(installs)'
	cargo nextest run $(EVERYTHING) -E 'binary(installs)'
	tests/bin/rdma-tests

test-rdma: peers test-prefix
	RUCX_PREFIX=$(TEST_PREFIX) tests/bin/rdma-tests $(ARGS)

test-mpi4py: peers test-prefix
	tests/bin/mpi4py-suite target/mpi4py --rucx $(TEST_PREFIX)/bin/rucx $(ARGS)
