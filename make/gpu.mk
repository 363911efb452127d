# The GPU tests, on a real GPU. docs/testing.md describes them.
.PHONY: gpu-tests test-gpu bench-gpu

gpu-tests:
	program=$$(cargo test --release --locked -p rucx-tests --test gpu --no-run 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p') && \
	    install -s "$$program" target/gpu-tests

test-gpu: peers test-prefix gpu-tests
	RUCX_GPU=real tests/bin/lo target/gpu-tests --test-threads 1
	cargo test --locked -p rucx-tests --test gpu_programs --no-run
	RUCX_GPU=real RUCX_PREFIX=$(TEST_PREFIX) tests/bin/lo cargo test --locked -p rucx-tests --test gpu_programs -- --test-threads 1

bench-gpu: gpu-tests
	RUCX_GPU=real tests/bin/lo target/gpu-tests --ignored --nocapture speed
