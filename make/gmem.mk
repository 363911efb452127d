# The measurements in docs/global-memory.md. It fails if a target is missed.
.PHONY: bench-gmem

bench-gmem:
	cargo bench --locked -p rucx-gmem --bench copies --no-run
	tests/bin/isolated 600 cargo bench --locked --offline -p rucx-gmem --bench copies
