//! Our own test files over each transport, and libfabric's when they are asked for.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use rucx_tests::{loopback_only, prefix, repository, rucx, run, run_matrix};

const OURS: [(&str, usize); 3] = [("core", 14), ("functions", 126), ("atomics", 266)];
/// Each file's cases, and how many of them are invalid.
const LIBFABRIC: [(&str, usize, usize); 11] = [
    ("eq_cq", 29, 0),
    ("lat_bw", 16, 0),
    ("lpp/quick", 45, 0),
    ("shm/quick", 1488, 0),
    ("shm/verify", 3262, 0),
    ("sockets/verify", 1444, 6),
    ("tcp/all", 384, 8),
    ("ucx/all", 20, 0),
    ("ucx/quick", 6, 0),
    ("udp/functional", 1, 0),
    ("verbs/quick", 38, 0),
];

fn ours_pass_over(transport: &str) {
    for (name, count) in OURS {
        let (command, file) = (
            loopback_only(prefix().join("bin/rucx")),
            repository().join(format!("tests/matrix/{name}.test")),
        );
        assert_eq!(run_matrix(command, &file, transport, Duration::from_secs(150)), (count, Vec::new()));
    }
}

#[test]
fn our_files_pass_over_self() {
    ours_pass_over("self");
}

#[test]
fn our_files_pass_over_shm() {
    ours_pass_over("shm");
}

#[test]
fn our_files_pass_over_tcp() {
    ours_pass_over("tcp");
}

/// A copy of `fabtests/test_configs`, which is not ours to ship.
fn libfabric_files() -> PathBuf {
    env::var_os("RUCX_UBERTEST").expect("RUCX_UBERTEST must name a copy of libfabric's test files").into()
}

#[test]
#[ignore = "make test-libfabric"]
fn libfabrics_files_load_with_their_counts() {
    let folder = libfabric_files();
    for (name, count, invalid) in LIBFABRIC {
        let list = run(rucx().args(["matrix", "--list", "-u"]).arg(folder.join(format!("{name}.test"))));
        assert_eq!(list.lines().next(), Some(&*format!("Test configurations loaded: {count}")), "{name}");
        assert_eq!(
            (list.lines().count() - 1, list.matches("skipped: invalid").count()),
            (count, invalid),
            "{name}"
        );
    }
}

fn libfabrics_pass_over(transport: &str) {
    let folder = libfabric_files();
    for (name, count, invalid) in LIBFABRIC {
        let (command, file) = (loopback_only(prefix().join("bin/rucx")), folder.join(format!("{name}.test")));
        let (passed, mut others) = run_matrix(command, &file, transport, Duration::from_secs(500));
        assert_eq!(passed + others.len(), count, "{name}");
        others.retain(|case| {
            !(case["kind"] == "ENOSYS" && case["keys"]["datatype"].as_str().unwrap().contains("LONG_DOUBLE"))
        });
        assert!(
            others.len() == invalid && others.iter().all(|case| case["kind"] == "Skipped"),
            "{name}: {others:?}"
        );
    }
}

#[test]
#[ignore = "make test-libfabric"]
fn libfabrics_files_pass_over_shm() {
    libfabrics_pass_over("shm");
}

#[test]
#[ignore = "make test-libfabric"]
fn libfabrics_files_pass_over_tcp() {
    libfabrics_pass_over("tcp");
}
