//! The example, and a C program on the installed header and library.

use std::env;
use std::path::Path;
use std::process::Command;

use rucx_tests::{Evidence, Transport, loopback_only, prefix, repository, run, scratch, with_driver};

/// Cargo builds the examples with the tests, unless it is asked for one test program only.
#[test]
fn the_example_moves_kv_blocks() {
    let program = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/kv_blocks");
    for (transport, way) in [(Transport::Shm, "stores"), (Transport::Tcp, "the network")] {
        let evidence = Evidence::default();
        let said = run(evidence.watch(loopback_only(&program).env("UCX_TLS", transport.tls())));
        assert!(said.contains(&format!("sent 4 blocks of 8784 KiB by {way}")), "{said}");
        assert!(said.contains("4 blocks of 122 pieces are intact"), "{said}");
        evidence.assert_served(2, transport);
    }
}

/// Leaves `a.out` in `folder`.
fn compile(folder: &Path, compiler: &str, source: &str) {
    let libraries = prefix().join("lib/rucx/lib");
    let mut query = Command::new("pkg-config");
    let flags = run(query.env("PKG_CONFIG_PATH", libraries.join("pkgconfig")).args([
        "--cflags",
        "--libs",
        "rucx-gmem",
    ]));
    let line =
        format!("{compiler} -pedantic -Wall -Wextra -Werror {} {flags}", repository().join(source).display());
    run(Command::new("sh").current_dir(folder).args(["-c", &line]));
}

#[test]
fn a_c_program_copies_device_memory() {
    let folder = scratch();
    compile(folder.path(), "cc -std=c11", "tests/tests/gmem/device.c");
    for (transport, is_mapped) in [(Transport::Shm, 1), (Transport::Tcp, 0)] {
        let mut command = loopback_only(folder.path().join("a.out"));
        let gpus = if is_mapped == 1 { "cuda" } else { "cuda_copy" };
        let said = run(with_driver(&mut command).env("UCX_TLS", format!("{},{gpus}", transport.tls())));
        assert_eq!(said, format!("device: ok, mapped {is_mapped}\n"));
    }
}

#[test]
fn a_c_program_uses_every_export() {
    let (folder, libraries) = (scratch(), prefix().join("lib/rucx/lib"));
    compile(folder.path(), "c++ -std=c++11 -fsyntax-only -x c++", "ucp/capi/include/rucx/gmem.h");
    compile(folder.path(), "cc -std=c11", "tests/programs/gmem/everything.c");
    let program = folder.path().join("a.out");
    for transport in [Transport::Shm, Transport::Tcp] {
        let evidence = Evidence::default();
        let said = run(evidence.watch(loopback_only(&program).env("UCX_TLS", transport.tls())));
        let is_mapped = u8::from(transport == Transport::Shm);
        assert_eq!(said, format!("everything: ok, mapped {is_mapped}\n"));
        evidence.assert_served(2, transport);
    }
    let [exported, used] = [libraries.join("libucp.so.0"), program].map(|file| {
        let names = run(Command::new("nm").args(["--dynamic", "--format=just-symbols"]).arg(file));
        Vec::from_iter(names.lines().filter(|name| name.starts_with("rucx_gmem_")).map(String::from))
    });
    assert!(!used.is_empty());
    assert_eq!(exported, used);
}
