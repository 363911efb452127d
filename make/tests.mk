# `make test`, `make test-full` and their parts. docs/testing.md describes them.
.PHONY: test test-full lint peers test-build test-prefix test-doc test-quick test-quick-user test-quick-rdma \
    test-slow test-slow-user test-release test-installs test-rdma test-libfabric test-mpi4py test-simulation \
    test-instructions

PEERS = $(shell tests/bin/peers --where)
DEBUG_PREFIX := $(CURDIR)/target/debug/prefix
# The release build, which the benchmarks use too.
TEST_PREFIX := $(CURDIR)/target/prefix
# Every command names the same crates and features, so that Cargo builds each crate once.
EVERYTHING := --workspace --all-features --locked

# $(call nextest,PREFIX,SCRIPT,FILTER): runs each test of FILTER under SCRIPT, a path in tests/bin.
nextest = RUCX_PREFIX=$(1) PATH=$$PATH:/usr/sbin:/sbin:$(PEERS)/prometheus/usr/bin cargo nextest run $(EVERYTHING) \
    $(if $(2),--config 'target."cfg(all())".runner = "$(CURDIR)/tests/bin/$(2)"') -E '$(3)'

# A test is in QUICK unless one of the other three names it.
INSTALLS := binary(installs)
ON_RELEASE := binary(matrix) | binary(ucx_perftest) | binary(gpu_programs) | binary(ucc) | binary(many_hosts) | \
    binary(doctor) & test(/^(hosts|pace|python)::/) | \
    binary(consumers) & not test(/^quick::/) | \
    package(rucx-tests) & test(/valgrind|old_glibc|mpi4py|mpich5|openmpi5|the_newer_mpis|on_ucx_and_on_rucx/)
SLOW := binary(gpu) | binary(cluster) & test(/^(flaps|renewal)::/) | binary(doctor) & test(/a_sleeper|an_event_loop/) | \
    binary(faults) & test(/^(workload|floods|churn|storms)::/)
QUICK := not ($(INSTALLS) | $(ON_RELEASE) | $(SLOW))

test: lint test-doc test-quick test-quick-user test-quick-rdma

test-full: test test-slow test-slow-user test-gpu-bundle test-release test-installs test-large test-timed \
    test-gmem-long test-rdma test-simulation test-aarch64 test-instructions test-fuzz $(if $(RUCX_UBERTEST),test-libfabric)

peers:
	tests/bin/peers
	tests/bin/consumers venv

PYTHON = $(shell grep -rlE '^\#!.*python' --exclude-dir=target --exclude-dir=.git . ; \
    find . -name target -prune -o -name '*.py' -print)

# A macro declares these modules, so `cargo fmt` does not find them.
PROTOCOLS := $(wildcard ucp/src/proto/*.rs)

lint: peers
	$(PEERS)/linters/bin/ruff check $(sort $(PYTHON))
	$(PEERS)/linters/bin/ruff format --check $(sort $(PYTHON))
	$(PEERS)/linters/bin/mypy --strict --scripts-are-modules --cache-dir target/mypy $(sort $(PYTHON))
	cargo fmt --all --check
	rustfmt --edition 2024 --check $(PROTOCOLS)
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings

# The one debug build. CARGO=true keeps `make install` from making a second, with the features of fewer crates.
test-build: peers
	cargo nextest --version >/dev/null 2>&1 || cargo install --locked cargo-nextest
	cargo fetch --locked
	cargo build $(EVERYTHING) --lib --bins --tests --examples
	$(MAKE) install PROFILE=dev CARGO=true PREFIX=$(DEBUG_PREFIX)

test-prefix:
	$(MAKE) install PREFIX=$(TEST_PREFIX)

test-doc: test-build
	timeout -k 5 600 tests/bin/lo cargo test $(EVERYTHING) --doc

test-quick: test-build
	$(call nextest,$(DEBUG_PREFIX),lo,$(QUICK))

test-quick-user: test-build
	$(call nextest,$(DEBUG_PREFIX),unprivileged,binary(faults) & $(QUICK))

test-quick-rdma: test-build
	RUCX_PREFIX=$(DEBUG_PREFIX) tests/bin/rdma-tests --quick $(ARGS)

test-slow: test-build
	$(call nextest,$(DEBUG_PREFIX),lo,$(SLOW))

test-slow-user: test-build
	$(call nextest,$(DEBUG_PREFIX),unprivileged,binary(faults) & ($(SLOW)))

test-simulation: test-build
	RUCX_THOROUGH=1 $(call nextest,$(DEBUG_PREFIX),lo,test(/^simulation::/))

# The C cases run on this build too, since link-time optimisation decides what it exports.
test-release: test-build test-prefix
	tests/bin/consumers ucc
	tests/bin/peers --also lammps hpcc slurmctld slurmd slurm-client
	$(call nextest,$(TEST_PREFIX),lo,$(ON_RELEASE) | binary(c_api))

test-instructions: peers test-prefix
	bench/instructions $(TEST_PREFIX)/lib/rucx/lib

# Their builds need the crate registry. They confine what they then run.
test-installs: test-build
	$(call nextest,$(DEBUG_PREFIX),,$(INSTALLS))

test-rdma: test-build test-prefix
	RUCX_PREFIX=$(TEST_PREFIX) tests/bin/rdma-tests --slow $(ARGS)

test-libfabric: test-build test-prefix
	$(call nextest,$(TEST_PREFIX),lo,binary(matrix)) --run-ignored only

test-mpi4py: peers test-prefix
	tests/bin/mpi4py-suite target/mpi4py --rucx $(TEST_PREFIX)/bin/rucx $(ARGS)
