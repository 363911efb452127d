# `make dist`.
.PHONY: dist

DIST ?= dist

# The tarball's systemd unit expects it to be unpacked into PREFIX.
PACKAGE = rucx-$(VERSION)-$(shell uname -m)-linux
dist:
	rm -rf "$(BUILT)/package"
	$(MAKE) install TOP="$(BUILT)/package/$(PACKAGE)"
	mkdir -p "$(DIST)"
	tar -C "$(BUILT)/package" --owner=0 --group=0 -czf "$(DIST)/$(PACKAGE).tar.gz" "$(PACKAGE)"
