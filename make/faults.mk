# The checks of docs/guarantees.md that are too long for `make test`.
.PHONY: soak test-large test-timed test-rdma-faults test-rdma-large soak-rdma fuzz test-fuzz

SOAK_SECONDS ?= 1200
SOAK_SEED ?= 1000
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(notdir $(wildcard fuzz/inputs/*))

GUEST_FAULTS = RUCX_PREFIX=$(DEBUG_PREFIX) tests/bin/rdma-tests --faults
SOAK_LIMIT = $$(($(SOAK_SECONDS) + 600))

soak: test-build
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_SEED=$(SOAK_SEED) timeout -k 5 $(SOAK_LIMIT) tests/bin/lo \
	    cargo test $(EVERYTHING) --test faults -- --ignored --nocapture --skip verbs soak

# glibc counts what its per-thread caches hold as in use, which reads as a slow leak.
test-large test-rdma-large: export GLIBC_TUNABLES := glibc.malloc.tcache_count=0

# Those of the guest, of a real GPU and of global memory have targets of their own.
LARGE := test(large) & not (test(verbs) | binary(verbs) | binary(rdma) | binary(gpu) | binary(gmem))

test-large: test-build
	$(call nextest,$(DEBUG_PREFIX),unprivileged,$(LARGE)) --run-ignored only

test-timed: test-build
	$(call nextest,$(DEBUG_PREFIX),lo,binary(faults) & test(/^timed::/) & not test(verbs)) --run-ignored only --no-capture

test-rdma-faults: test-build
	$(GUEST_FAULTS) $(or $(ARGS),verbs --skip large --skip soak)

# The largest message is pinned at both ends.
test-rdma-large: test-build
	RDMA_VM_MEMORY=11G RDMA_VM_TIMEOUT=3600 $(GUEST_FAULTS) --exact deaths::large_number_of_clients_are_outlived_over_verbs \
	    floods::large::a_flood_stays_within_the_default_budget_over_verbs \
	    floods::large::messages_past_32_bits_arrive_whole_over_verbs

soak-rdma: test-build
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_SEED=$(SOAK_SEED) RDMA_VM_TIMEOUT=$(SOAK_LIMIT) $(GUEST_FAULTS) soak_over_verbs
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_SEED=$(SOAK_SEED) RDMA_VM_TIMEOUT=$(SOAK_LIMIT) $(GUEST_FAULTS) rails_keep_failing

# The sanitizer's flags are unstable. A peer may ask for any amount of memory, and must then be refused.
fuzz: export RUSTC_BOOTSTRAP := 1
fuzz: export ASAN_OPTIONS := allocator_may_return_null=1
fuzz:
	cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	cargo fuzz build
	mkdir -p $(addprefix fuzz/corpus/,$(FUZZ_TARGETS))
	printf '%s\n' $(FUZZ_TARGETS) | xargs -P "$$(nproc)" -I {} timeout -k 5 $$(($(FUZZ_SECONDS) + 300)) \
	    tests/bin/lo cargo fuzz run {} fuzz/corpus/{} fuzz/inputs/{} -- \
	        -max_total_time=$(FUZZ_SECONDS) -timeout=20 -max_len=2048 -malloc_limit_mb=100000000 -detect_leaks=0

test-fuzz:
	$(MAKE) fuzz FUZZ_SECONDS=60
