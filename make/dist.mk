# `make dist`: a tarball and a wheel of one build, which runs on any Linux with glibc 2.28 or later.
.PHONY: dist dist-tools

DIST ?= dist

MACHINE = $(shell uname -m)
PACKAGE = rucx-$(VERSION)-$(MACHINE)-linux

# A target folder of its own, since another linker makes Cargo build everything again.
DIST_WORK = $(abspath $(or $(CARGO_TARGET_DIR),target)/dist)
DIST_TOOLS = $(DIST_WORK)/tools/bin
DIST_TOP = $(DIST_WORK)/package/$(PACKAGE)

dist dist-tools: export OLD_GLIBC = $(DIST_WORK)/glibc
dist: export PATH := $(CURDIR)/make:$(DIST_TOOLS):$(PATH)

dist-tools:
	@command -v micromamba >/dev/null || { echo "make dist needs micromamba, to install glibc 2.28" >&2; exit 1; }
	test -e "$$OLD_GLIBC/lib/libgcc_s.so.1" || \
	    micromamba create -q -y -p "$$OLD_GLIBC" -c conda-forge sysroot_linux-$(MACHINE:x86_64=64)=2.28 libgcc
	test -x "$(DIST_TOOLS)/pip" || python3 -m venv "$(DIST_WORK)/tools"
	"$(DIST_TOOLS)/pip" -q install hatchling==1.33.0 auditwheel==6.8.2 patchelf==0.19.3.0

# The tarball's systemd unit expects it to be unpacked into PREFIX.
# auditwheel gives the wheel its manylinux tag, and fails if a binary needs more than that tag allows.
dist: dist-tools
	rm -rf "$(DIST_WORK)/package"
	RUSTFLAGS=-Clinker=cc-glibc-2.28 $(MAKE) install CC=cc-glibc-2.28 CARGO_TARGET_DIR="$(DIST_WORK)" TOP="$(DIST_TOP)"
	RUCX_INSTALLED="$(DIST_TOP)" hatchling build -t wheel -d "$(DIST_WORK)/package"
	auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat -w "$(DIST)" "$(DIST_WORK)"/package/*.whl
	tar -C "$(DIST_WORK)/package" --owner=0 --group=0 -czf "$(DIST)/$(PACKAGE).tar.gz" "$(PACKAGE)"
