# The part of `make install` that programs are built against.
.PHONY: install-headers

# The parts of UCX's header that programs also include by name. Ours are links to the whole.
HEADER_PARTS = ucp/api/ucp_def.h ucp/api/ucp_compat.h ucp/api/ucp_version.h ucs/config/types.h \
    ucs/memory/memory_type.h ucs/sys/compiler_def.h ucs/type/cpu_set.h ucs/type/status.h ucs/type/thread_mode.h

install-headers:
	install -D -m 644 -t "$(UCX)/lib/pkgconfig" ucp/capi/ucx.pc ucp/capi/rucx-gmem.pc
	install -D -m 644 -t "$(UCX)/include/rucx" ucp/capi/include/rucx/gmem.h
	install -D -m 644 -t "$(UCX)/include/ucp/api" ucp/capi/include/ucp/api/*.h
	for part in $(HEADER_PARTS); do \
	    install -d "$(UCX)/include/$${part%/*}" && ln -sf ../../ucp/api/ucp.h "$(UCX)/include/$$part" || exit; \
	done
