# The measurements and the long tests of docs/global-memory.md.
.PHONY: bench-gmem test-gmem-long

test-gmem-long: test-build
	$(call nextest,$(DEBUG_PREFIX),lo,binary(gmem)) --profile sleepy --run-ignored only $(ARGS)

# It fails if a target is missed.
bench-gmem:
	cargo bench --locked -p rucx-gmem --bench copies --no-run
	tests/bin/isolated 600 cargo bench --locked --offline -p rucx-gmem --bench copies
