# `make install`. Nothing installed but the systemd unit holds the prefix, so a copy works anywhere.
.PHONY: install

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
# For a cross build: what runs the new command, which writes its own manuals.
EMULATOR ?=

BUILT = $(or $(CARGO_TARGET_DIR),target)/$(addsuffix /,$(CARGO_BUILD_TARGET))$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
# Not in BUILT itself, which Cargo puts on the library path of the tests that run a real UCX.
STAGE = $(BUILT)/stage
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TOP = $(DESTDIR)$(PREFIX)
# Shaped like an installed UCX, and kept off the system's search paths so that it never shadows a real one.
UCX = $(TOP)/lib/rucx
# The audit library has no C library to call, and needs a lazily bound call of its own: see tools/src/audit/calls.c.
AUDIT_FLAGS = -ffreestanding -nostdlib -fno-stack-protector -fvisibility=hidden -fplt -fno-lto -Wl,-z,lazy,-z,defs

# All of UCX's interface is in libucp. The other three libraries are empty, and are there for programs that link to them.
# install(1) replaces a file rather than writing into it, so running programs are not harmed.
install: install-headers
	$(CARGO) build --profile $(PROFILE) -p rucx -p rucx-capi
	rm -rf "$(STAGE)" && mkdir -p "$(STAGE)/man"
	install -D -m 755 "$(BUILT)/rucx" "$(TOP)/bin/rucx"
	install -D -m 755 "$(BUILT)/libucp.so" "$(UCX)/lib/libucp.so.0"
	for name in ucs uct ucm; do \
	    $(CC) -shared -nostdlib $(LDFLAGS) -o "$(STAGE)/lib$$name.so.0" -Wl,-soname,lib$$name.so.0 \
	        -Wl,-rpath,'$$ORIGIN' -Wl,-z,noexecstack -Wl,--no-as-needed "$(BUILT)/libucp.so" && \
	    install -m 755 "$(STAGE)/lib$$name.so.0" "$(UCX)/lib" || exit; \
	done
	$(CC) -shared -fPIC -O2 -Wall $(CFLAGS) $(LDFLAGS) -o "$(STAGE)/librucx-spawn.so" tools/src/spawn.c -ldl
	$(CC) -shared -fPIC -O2 -Wall $(CFLAGS) $(LDFLAGS) $(AUDIT_FLAGS) -o "$(STAGE)/librucx-audit.so" tools/src/audit/*.c
	install -m 755 "$(STAGE)/librucx-spawn.so" "$(STAGE)/librucx-audit.so" "$(UCX)/lib"
	install -m 644 tools/src/audit/valgrind.supp "$(UCX)/lib/librucx-audit.supp"
	for name in ucp ucs uct ucm; do ln -sf lib$$name.so.0 "$(UCX)/lib/lib$$name.so" || exit; done
	install -d "$(UCX)/bin"
	for name in ucx_info ucx_perftest ucx_vfs; do ln -sf ../../../bin/rucx "$(UCX)/bin/$$name" || exit; done
	for shell in bash zsh fish; do $(EMULATOR) "$(BUILT)/rucx" completions $$shell > "$(STAGE)/$$shell" || exit; done
	$(EMULATOR) "$(BUILT)/rucx" man "$(STAGE)/man"
	sed 's|@BINDIR@|$(PREFIX)/bin|' vfs-daemon/rucx-vfs.service > "$(STAGE)/unit"
	install -D -m 644 "$(STAGE)/bash" "$(TOP)/share/bash-completion/completions/rucx"
	install -D -m 644 "$(STAGE)/zsh" "$(TOP)/share/zsh/site-functions/_rucx"
	install -D -m 644 "$(STAGE)/fish" "$(TOP)/share/fish/vendor_completions.d/rucx.fish"
	install -D -m 644 -t "$(TOP)/share/man/man1" "$(STAGE)"/man/*.1
	install -D -m 644 "$(STAGE)/unit" "$(TOP)/lib/systemd/user/rucx-vfs.service"
