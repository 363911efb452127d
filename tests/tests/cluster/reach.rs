//! No message depends on a pair of devices until a packet has crossed between them.

use rucx_tests::Host;

use crate::rig::{Cluster, assert_has_all, said, warning};

/// A pair that works answers within its post, so the limit can be short.
fn cluster(devices: [&str; 2]) -> Cluster {
    Cluster::of(devices).env("UCX_RC_PROOF_TIMEOUT", "50ms")
}

const APART: [&str; 2] = ["mlx5_0,fabric=1", "mlx5_0,fabric=2"];

#[test]
fn a_first_device_that_does_not_reach_the_peer_is_passed_over_with_a_warning() {
    for (mode, rails) in [("talk", "1"), ("talk", "2"), ("call", "1")] {
        let cluster =
            cluster(["mlx5_0,fabric=1 mlx5_1", "mlx5_0,fabric=2 mlx5_1"]).env("UCX_MAX_RNDV_RAILS", rails);
        let [dialer, _] = cluster.run(mode, 1);
        assert_has_all(warning(&dialer), &["mlx5_0 to the peer's mlx5_0: no answer", "UCX_NET_DEVICES"]);
        assert_eq!([0, 1].map(|host| cluster.senders(host)), [["mlx5_1"]; 2]);
    }
}

#[test]
fn devices_are_paired_by_what_they_reach_whatever_their_names() {
    let cases = [
        (["mlx5_0,fabric=1 mlx5_1,fabric=2", "mlx5_0,fabric=1,down mlx5_1,fabric=2"], ["mlx5_1", "mlx5_1"]),
        (["mlx5_0,fabric=1 mlx5_1,fabric=2", "mlx5_0,fabric=2 mlx5_1,fabric=3"], ["mlx5_1", "mlx5_0"]),
        (["mlx5_0,roce,noroute mlx5_1,roce", "mlx5_0,roce,noroute mlx5_1,roce"], ["mlx5_1", "mlx5_1"]),
    ];
    for (devices, used) in cases {
        let cluster = cluster(devices);
        cluster.run("talk", 1);
        assert_eq!([0, 1].map(|host| cluster.senders(host)), used.map(|name| [name]), "{devices:?}");
    }
}

#[test]
fn link_layers_and_subnets_pair_devices_with_no_packet_lost() {
    let by_kind = cluster(["mlx5_0 mlx5_1,roce", "mlx5_0,roce mlx5_1"]);
    let by_subnet = cluster([
        "mlx5_0,roce,net=1,fabric=1 mlx5_1,roce,net=2,fabric=2",
        "mlx5_0,roce,net=2,fabric=2 mlx5_1,roce,net=1,fabric=1",
    ]);
    for address in ["10.0.1.1/24", "10.0.2.2/24"] {
        by_subnet.hosts[0].ip(&format!("address add {address} dev {}", Host::DEVICE));
    }
    for cluster in [by_kind, by_subnet] {
        cluster.run_over_verbs("talk", 1);
        assert_eq!(cluster.logged("0 mlx5_. pair").len(), 2);
        assert!(cluster.logged(". mlx5_. unanswered").is_empty());
    }
}

#[test]
fn a_hosts_later_workers_do_not_wait_for_a_pair_that_has_failed() {
    let cluster = cluster(["mlx5_0,fabric=1 mlx5_1", "mlx5_0,fabric=2 mlx5_1"]);
    let [dialer, _] = cluster.run("crowd", 4);
    warning(&dialer);
    assert_eq!(["0 mlx5_0 pair", "0 mlx5_1 pair"].map(|device| cluster.logged(device).len()), [1, 4]);
}

#[test]
fn a_device_that_has_failed_leaves_its_locked_memory_to_the_next() {
    let cluster = cluster(["mlx5_0,memlock,fabric=1 mlx5_1,memlock", "mlx5_0,fabric=2 mlx5_1"]);
    let cluster = cluster.env("UCX_MAX_RNDV_RAILS", "1").wrap(0, "prlimit --memlock=8388608");
    cluster.run("crowd", 1);
    assert_eq!(cluster.senders(0), ["mlx5_1"]);
}

#[test]
fn hosts_on_separate_fabrics_use_tcp_and_both_say_why() {
    for mode in ["talk", "call", "cross"] {
        for said in cluster(APART).run(mode, 1) {
            assert_has_all(warning(&said), &["by TCP", "mlx5_0 to the peer's mlx5_0: no answer"]);
            assert!(said.contains("over tcp"), "{said}");
        }
    }
}

#[test]
fn with_no_other_way_the_error_names_each_device_what_was_tried_and_the_settings() {
    let cluster = cluster(["mlx5_0,fabric=1 mlx5_1,down mlx5_2,roce", APART[1]]).env("UCX_TLS", "rc,self");
    let cluster = cluster.env("UCX_CONNECT_TIMEOUT", "1s");
    let [dialer, _acceptor] = cluster.start("talk", 1);
    let failed = dialer.wait();
    assert!(!failed.status.success(), "{failed}");
    let parts = [
        "mlx5_0 to the peer's mlx5_0: no answer within UCX_RC_PROOF_TIMEOUT=50ms",
        "mlx5_1: port 1 is not active",
        "mlx5_2: our port uses RoCE over IPv4 and the peer's InfiniBand",
        "tcp: excluded by UCX_TLS=rc,self",
        "UCX_NET_DEVICES",
    ];
    assert_has_all(&said(&failed), &parts);
}

#[test]
fn a_silent_address_does_not_hold_up_the_fall_to_tcp() {
    let cluster = cluster(APART).env("UCX_CONNECT_TIMEOUT", "3600s");
    // These two are the most alike, so they are tried first.
    for (host, address) in cluster.hosts.iter().zip(["10.9.9.8/24", "10.9.9.9/24"]) {
        host.ip(&format!("address add {address} dev {}", Host::DEVICE));
    }
    cluster.hosts[0].ip(&format!("neighbour add 10.9.9.9 lladdr 02:00:00:00:00:99 dev {}", Host::DEVICE));
    assert!(cluster.run("talk", 1)[0].contains("over tcp"));
}

#[test]
fn with_no_other_way_a_dialer_that_can_pin_nothing_names_the_limit() {
    let cluster = cluster(["mlx5_0,memlock", "mlx5_0"]).env("UCX_TLS", "rc,self");
    let cluster = cluster.wrap(0, "prlimit --memlock=1000000");
    let [dialer, _acceptor] = cluster.start("talk", 1);
    assert_has_all(&said(&dialer.wait()), &["no device reaches the peer", "raise RLIMIT_MEMLOCK"]);
}
