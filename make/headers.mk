# The part of `make install` that programs are built against.
.PHONY: install-headers

HEADERS = $(shell cd ucp/capi/include && find * -name '*.h')

install-headers:
	install -D -m 644 -t "$(UCX)/lib" ucp/capi/libucp.la
	install -D -m 644 -t "$(UCX)/lib/pkgconfig" ucp/capi/*.pc
	install -D -m 644 -t "$(UCX)/lib/cmake/ucx" ucp/capi/cmake/*.cmake
	for header in $(HEADERS); do install -D -m 644 "ucp/capi/include/$$header" "$(UCX)/include/$$header" || exit; done
