//! A job that runs over TCP beside RDMA hardware says so.

use std::time::Duration;

use rucx_tests::{Process, prefix};

use crate::rig::{Cluster, assert_has_all, warning};

#[test]
fn each_process_warns_once_with_the_cause() {
    let cases = [
        (Cluster::alike("irdma0,roce,nosrq"), "irdma0: it lacks shared receive queues"),
        (Cluster::alike("mlx5_0,down"), "mlx5_0: port 1 is not active"),
        (Cluster::of(["mlx5_0,limited", "mlx5_0"]), "partition 0x8001 and the peer's in 0xffff"),
        (Cluster::alike("").env("UCX_TLS", "rc,tcp"), "this host has no RDMA device"),
    ];
    for (cluster, cause) in cases {
        for said in cluster.run("crowd", 3) {
            assert_has_all(warning(&said), &["by TCP", cause]);
        }
    }
}

#[test]
fn only_the_host_that_has_a_device_warns_of_a_peer_that_has_none() {
    let [with, without] = Cluster::of(["mlx5_0", ""]).run("talk", 1);
    assert_has_all(warning(&with), &["the peer lacks it"]);
    assert!(!without.contains("WARN"), "{without}");
}

#[test]
fn a_device_that_the_kernel_has_and_the_library_cannot_see_draws_the_warning() {
    let cluster = Cluster::alike("");
    let script = cluster.folder().join("container");
    let hidden = "mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/mlx5_3 && exec \"$@\"";
    std::fs::write(&script, hidden).unwrap();
    let [said, _] = cluster.wrap(0, &format!("unshare --mount sh {}", script.display())).run("talk", 1);
    assert_has_all(warning(&said), &["the kernel has mlx5_3", "/dev/infiniband"]);
}

#[test]
fn tcp_that_was_asked_for_or_is_all_there_is_draws_none() {
    let cases = [
        Cluster::alike(""),
        Cluster::alike("mlx5_0").env("UCX_TLS", "^rc"),
        Cluster::alike("irdma0,roce,nosrq").env("UCX_NET_DEVICES", rucx_tests::Host::DEVICE),
    ];
    for said in cases.iter().flat_map(|cluster| cluster.run("talk", 1)) {
        assert!(said.contains("over tcp") && !said.contains("WARN"), "{said}");
    }
}

#[test]
fn peers_that_no_longer_fit_in_locked_memory_use_tcp_and_the_limit_is_named() {
    // A worker's own buffers leave room for three queue pairs.
    let dialer = Cluster::of(["mlx5_0,memlock", "mlx5_0"]).wrap(0, "prlimit --memlock=6400000");
    let [said, _] = dialer.run("crowd", 5);
    assert_has_all(warning(&said), &["by TCP", "raise RLIMIT_MEMLOCK"]);
    assert_eq!(["over verbs", "over tcp"].map(|lane| said.matches(lane).count()), [3, 2], "{said}");

    let listener = Cluster::of(["mlx5_0", "mlx5_0,memlock"]).wrap(1, "prlimit --memlock=1000000");
    let [said, _] = listener.run("call", 1);
    assert_has_all(warning(&said), &["by TCP", "at the peer's end", "raise RLIMIT_MEMLOCK"]);
}

#[test]
fn the_doctor_finds_it_and_gives_the_cause() {
    for (devices, is_found) in [("irdma0,roce,nosrq", true), ("", false)] {
        let cluster = Cluster::alike(devices);
        let [mut dialer, _acceptor] = cluster.start("pause", 1);
        dialer.wait_for_output("paused");
        let mut doctor = cluster.command(0, prefix().join("bin/rucx"));
        let report = Process::spawn(doctor.args(["doctor", "-i", "100ms"]), Duration::from_secs(60)).wait();
        let parts = ["Finding: RDMA goes unused", "irdma0: it lacks shared receive queues"];
        assert_eq!(parts.map(|part| report.stdout.contains(part)), [is_found; 2], "{report}");
    }
}
