//! The layering of rucx's own libraries. `docs/architecture.md` explains it.

use std::path::Path;

use rucx_layering::Rules;

fn assert_layered(source: &str, rules: Rules<'_>) {
    let faults = rules.check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(source));
    assert!(faults.is_empty(), "in {source}:\n{}", faults.join("\n"));
}

#[test]
fn ucs() {
    let order = &[
        "sys",
        "memcheck",
        "tsan",
        "sync",
        "thread",
        "fork",
        "dekker",
        "lock_list",
        "status",
        "cost",
        "crowding",
        "identity",
        "timer",
        "eventfd",
        "config",
        "log",
        "fatal",
        "barrier",
        "lock",
        "service",
        "clock",
        "rcache",
        "tree",
    ];
    let unsafe_files =
        &["fork.rs", "lock.rs", "memcheck.rs", "rcache/userfault.rs", "sync.rs", "sys.rs", "tsan.rs"];
    assert_layered("ucs/src", Rules { order, unsafe_files, ..Rules::default() });
}

#[test]
fn uct() {
    let transports = ["local", "shm", "cma", "tcp", "verbs", "cuda", "sim"];
    let order = &[&["api", "sys", "registration"], &transports[..], &["registry"]].concat();
    let unsafe_files = &[];
    assert_layered("uct/src", Rules { order, transports: &transports, unsafe_files, ..Rules::default() });
}

#[test]
fn ucp() {
    let rules = Rules {
        order: &[
            "collections",
            "types",
            "tuning",
            "settings",
            "datatype",
            "access",
            "wire",
            "memory",
            "select",
            "request",
            "matching",
            "credit",
            "signals",
            "conn",
            "proto",
            "context",
            "wireup",
            "op",
            "worker",
            "report",
            "raw",
            "api",
        ],
        transports: &[],
        protocols: Some("proto"),
        never_wait: Some(("datatype", "op")),
        unsafe_files: &[],
    };
    assert_layered("ucp/src", rules);
}

#[test]
fn capi() {
    let order = &["abi", "boundary", "handles", "completion", "exports"];
    assert_layered("ucp/capi/src", Rules { order, unsafe_files: &[], ..Rules::default() });
}

#[test]
fn gmem() {
    let order = &[
        "limits",
        "ids",
        "address",
        "launcher",
        "options",
        "store",
        "agreement",
        "mapping",
        "space",
        "registered",
        "transfer",
        "report",
        "group",
        "segment",
        "pool",
    ];
    assert_layered("ucp/gmem/src", Rules { order, unsafe_files: &[], ..Rules::default() });
}
