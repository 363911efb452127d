# The checks of docs/guarantees.md that are too long for `make test`.
.PHONY: soak test-large test-timed test-rdma-faults test-rdma-large soak-rdma fuzz

SOAK_SECONDS ?= 1200
SOAK_SEED ?= 1000
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(notdir $(wildcard fuzz/inputs/*))

FAULTS = cargo test --locked -p rucx-tests --test faults
GUEST_FAULTS = tests/bin/rdma-tests --faults

soak:
	$(FAULTS) --no-run
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_SEED=$(SOAK_SEED) tests/bin/lo $(FAULTS) -- --ignored --nocapture --skip verbs soak

# glibc counts what its per-thread caches hold as in use, which reads as a slow leak.
test-large test-rdma-large: export GLIBC_TUNABLES := glibc.malloc.tcache_count=0

test-large:
	$(FAULTS) --no-run
	tests/bin/lo $(FAULTS) -- --ignored --nocapture --test-threads 1 --skip verbs large

test-timed:
	$(FAULTS) --no-run
	tests/bin/lo $(FAULTS) -- --ignored --nocapture --test-threads 1 --skip verbs timed::

test-rdma-faults: peers
	$(GUEST_FAULTS) $(or $(ARGS),verbs --skip large --skip soak)

# The largest message is pinned at both ends.
test-rdma-large: peers
	RDMA_VM_MEMORY=11G RDMA_VM_TIMEOUT=3600 $(GUEST_FAULTS) --exact deaths::large_number_of_clients_are_outlived_over_verbs \
	    floods::large::a_flood_stays_within_the_default_budget_over_verbs \
	    floods::large::messages_past_32_bits_arrive_whole_over_verbs

soak-rdma: peers
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_SEED=$(SOAK_SEED) RDMA_VM_TIMEOUT=$$(($(SOAK_SECONDS) + 600)) \
	    $(GUEST_FAULTS) soak_over_verbs

# The sanitizer's flags are unstable. A peer may ask for any amount of memory, and must then be refused.
fuzz: export RUSTC_BOOTSTRAP := 1
fuzz: export ASAN_OPTIONS := allocator_may_return_null=1
fuzz:
	cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	cargo fuzz build
	for target in $(FUZZ_TARGETS); do \
	    mkdir -p fuzz/corpus/$$target && \
	    tests/bin/lo cargo fuzz run $$target fuzz/corpus/$$target fuzz/inputs/$$target -- \
	        -max_total_time=$(FUZZ_SECONDS) -timeout=20 -max_len=2048 -malloc_limit_mb=100000000 -detect_leaks=0 \
	        || exit; \
	done
