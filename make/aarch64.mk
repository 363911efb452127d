# A cross build for AArch64, and its tests under qemu-user. docs/testing.md describes them.
.PHONY: aarch64-build test-aarch64

AARCH64 := aarch64-unknown-linux-gnu
AARCH64_PREFIX := $(CURDIR)/target/aarch64/prefix
AARCH64_RUN := $(CURDIR)/tests/bin/aarch64
# A folder of its own, since the compiler may not be the usual one.
AARCH64_ENV = PATH=$(PEERS)/rust-aarch64/bin:$$PATH CARGO_TARGET_DIR=target/aarch64 CARGO_BUILD_TARGET=$(AARCH64) \
    CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="$(CURDIR)/tests/bin/lo $(AARCH64_RUN)"
# Both commands name the same crates, to share a build.
AARCH64_CRATES := --locked -p rucx -p rucx-capi -p rucx-uct --test conformance
# qemu-user has no cross-memory attach, and refuses the mremap by which a peer's allocation is mapped.
NOT_EMULATED := test(=iface::the_host_transports_all_open) | \
    test(=iface::an_operator_can_override_one_domains_registration_cost) | \
    test(=map::a_peer_maps_an_allocation_until_its_owner_frees_it)

aarch64-build:
	tests/bin/peers --aarch64
	$(AARCH64_ENV) cargo build $(AARCH64_CRATES) --lib --bins
	$(AARCH64_ENV) $(MAKE) install PROFILE=dev CARGO=true CC=aarch64-linux-gnu-gcc EMULATOR=$(AARCH64_RUN) \
	    PREFIX=$(AARCH64_PREFIX)

test-aarch64: test-build aarch64-build
	for size in 4096 65536; do \
	    $(AARCH64_ENV) QEMU_PAGESIZE=$$size cargo nextest run $(AARCH64_CRATES) -E 'not ($(NOT_EMULATED))' || exit; \
	done
	$(call nextest,$(AARCH64_PREFIX),lo,binary(c_api) & test(/^aarch64::/)) --run-ignored only
