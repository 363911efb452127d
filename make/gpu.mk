# The GPU tests, packed for a real GPU. docs/testing.md describes them.
.PHONY: gpu-bundle test-gpu-bundle test-gpu bench-gpu

GPU_BUNDLE = $(CURDIR)/target/gpu-bundle
GPU_UCX = $(GPU_BUNDLE)/prefix/lib/rucx
GPU_LINK = -Wall -Werror -I$(GPU_UCX)/include -L$(GPU_UCX)/lib -Wl,-rpath,'$$ORIGIN/prefix/lib/rucx/lib' -lucp -lucs
# The folders are those in which tests/src/gpu.rs looks.
GPU_CUDA = $(GPU_BUNDLE)/target/tmp/stand-in
GPU_VERBS = $(GPU_BUNDLE)/target/tmp/stand-in-gpudirect
GPU_CARGO_TEST = $(CARGO) test --profile $(PROFILE) --locked -p rucx-tests

gpu-bundle:
	rm -rf $(GPU_BUNDLE) && mkdir -p $(GPU_CUDA) $(GPU_VERBS)
	$(MAKE) install PROFILE=$(PROFILE) PREFIX=$(GPU_BUNDLE)/prefix
	for name in gpu gpu_programs; do \
	    $(GPU_CARGO_TEST) --test $$name --no-run --message-format json-render-diagnostics | \
	        sed -n 's|.*"executable":"\([^"]*/deps/[^"]*\)".*|\1|p' | xargs -I{} install {} $(GPU_BUNDLE)/$$name && \
	    test -x $(GPU_BUNDLE)/$$name || exit; \
	done
	$(CC) tests/programs/gpu/cases.c tests/programs/ucp/harness.c $(GPU_LINK) -o $(GPU_BUNDLE)/cases
	$(CC) tests/tests/gmem/device.c $(GPU_LINK) -o $(GPU_BUNDLE)/gmem-device
	$(CC) -shared -fPIC -O1 -pthread -Wl,-soname,libcuda.so.1 tests/cuda/libcuda.c -o $(GPU_CUDA)/libcuda.so.1
	$(CC) -shared -fPIC -pthread -Wl,-soname,libibverbs.so.1 tests/verbs/gpudirect.c -o $(GPU_VERBS)/libibverbs.so.1
	ln -s libibverbs.so.1 $(GPU_VERBS)/librdmacm.so.1
	cp --parents tests/bin/lo tests/matrix/core.test $(GPU_BUNDLE)
	install tests/cuda/run $(GPU_BUNDLE)
	cd $(GPU_BUNDLE) && strip --strip-debug gpu gpu_programs prefix/bin/rucx prefix/lib/rucx/lib/libucp.so.0
	tar -C $(dir $(GPU_BUNDLE)) -czf $(GPU_BUNDLE).tar.gz gpu-bundle

# It packs the one debug build, so that Cargo builds nothing more.
test-gpu-bundle: test-build
	$(MAKE) gpu-bundle PROFILE=dev CARGO=true GPU_CARGO_TEST='cargo test $(EVERYTHING)' GPU_BUNDLE=$(CURDIR)/target/debug/gpu-bundle
	tests/bin/isolated 600 target/debug/gpu-bundle/run --stand-in

test-gpu: peers gpu-bundle
	$(GPU_BUNDLE)/run tests
	$(CARGO) test --locked -p rucx-tests --test gpu_programs --no-run
	RUCX_GPU=real RUCX_PREFIX=$(GPU_BUNDLE)/prefix tests/bin/lo $(CARGO) test --locked -p rucx-tests --test gpu_programs an_unmodified_mpi

bench-gpu: gpu-bundle
	$(GPU_BUNDLE)/run benchmarks
