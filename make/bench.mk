# The measurements of docs/performance.md. Each fails if a target is missed.
.PHONY: bench bench-tree

SUITES ?= apps nixl mpich openmpi perftest alltoall ranks hpc limits model scale
IN_RUST := limits model scale
RESULTS := target/bench
SPEED := cargo bench --locked -p rucx-tests --bench speed

bench: SHELL := bash -o pipefail
bench: peers test-prefix
	tests/bin/peers --also gnuplot-nox
	$(if $(filter $(IN_RUST),$(SUITES)),$(SPEED) --no-run)
	mkdir -p $(RESULTS)
	status=0; \
	for suite in $(filter-out $(IN_RUST),$(SUITES)); do for tls in shm tcp; do \
	    bench/compare $(TEST_PREFIX)/lib/rucx/lib $$suite $$tls $(ARGS) | tee $(RESULTS)/$$suite-$$tls.txt || status=1; \
	done; done; \
	for suite in $(filter $(IN_RUST),$(SUITES)); do \
	    tests/bin/lo $(SPEED) -- $$suite | tee $(RESULTS)/$$suite.txt || status=1; \
	done; \
	bench/plot $(RESULTS) $(RESULTS) && exit $$status

bench-tree: peers test-prefix
	RUCX_PREFIX=$(TEST_PREFIX) cargo bench -p rucx-tests --bench tree -- $(ARGS)
