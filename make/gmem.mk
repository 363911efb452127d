# The measurements and the long tests of docs/global-memory.md.
.PHONY: bench-gmem test-gmem-long

# They mostly sleep, so they run side by side.
test-gmem-long:
	cargo test --locked -p rucx-tests --test gmem --no-run
	timeout -k 5 300 tests/bin/lo cargo test --locked -p rucx-tests --test gmem -- --ignored --test-threads 8 $(ARGS)

# It fails if a target is missed.
bench-gmem:
	cargo bench --locked -p rucx-gmem --bench copies --no-run
	tests/bin/isolated 600 cargo bench --locked --offline -p rucx-gmem --bench copies
