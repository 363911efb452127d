# `make` builds the command; docs/testing.md describes the other targets.
.DEFAULT_GOAL := build
.PHONY: build
.NOTPARALLEL:

include make/tests.mk
include make/faults.mk
include make/gmem.mk
include make/gpu.mk
include make/aarch64.mk
include make/bench.mk
include make/install.mk
include make/headers.mk
include make/dist.mk

build:
	cargo build --release
