//! The longer tests of failover: links that are cut at many points, and a flap in real time.

use std::thread::{scope, sleep};
use std::time::Duration;

use crate::failover::{LEFT, RETURNED, begin, end, hasty, see_more};
use crate::rig::{Cluster, said};

const CUTS: usize = 40;

/// The periods are primes, so that the cuts fall on every kind of request, and on the proofs of new queue pairs.
fn flapping(devices: [&str; 2]) {
    let cluster = hasty(devices);
    let ranks = begin(&cluster);
    for _ in 0..CUTS {
        see_more(&cluster, &ranks, ". mlx5_. cut", 1);
    }
    let said = end(&cluster, ranks);
    assert!(said.contains(LEFT) && said.contains(RETURNED), "{said}");
}

#[test]
fn nothing_is_lost_doubled_or_reordered_wherever_the_only_link_is_cut() {
    flapping(["mlx5_0,cut=9,flap=40,again=7", "mlx5_0"]);
}

#[test]
fn nothing_is_doubled_when_only_acknowledgements_are_lost() {
    flapping(["mlx5_0", "mlx5_0,cut=9,flap=40,again=11,unacked"]);
}

#[test]
fn two_rails_may_fail_at_any_time_even_while_one_carries_the_other() {
    flapping([
        "mlx5_0,cut=9,flap=40,again=13,unacked mlx5_1",
        "mlx5_0 mlx5_1,cut=3,flap=40,again=17,unacked",
    ]);
}

#[test]
fn a_link_may_die_for_good_at_each_request_of_a_round() {
    let whole = hasty(["mlx5_0 mlx5_1"; 2]);
    whole.run("mixed", 1);
    for cut in 1..=whole.logged("0 mlx5_0 (?:send|rdma)").len() {
        let loss = ["", ",unacked", ",unacked=30"][cut % 3];
        let device = format!("mlx5_0,cut={cut}{loss} mlx5_1");
        let said = hasty([&device, "mlx5_0 mlx5_1"]).run("mixed", 3).concat();
        assert!(said.contains(LEFT) && !said.contains(RETURNED), "{cut}: {said}");
    }
}

const FLAP: Duration = Duration::from_secs(20);

/// The flap begins `idle` after the peers have last heard from each other. If it `is_busy`, they send 6 s into it, when
/// the kernel's growing pauses would have it try just before the flap ends and then not for 13 s.
fn survive(cluster: Cluster, idle: Duration, is_busy: bool) -> String {
    let mut ranks = cluster.start("pause", 2);
    ranks[0].wait_for_output("paused");
    sleep(idle);
    cluster.set_ip_network(false);
    cluster.raise("down.1.mlx5_0");
    sleep(FLAP * 6 / 20);
    if is_busy {
        cluster.raise("go");
    }
    sleep(FLAP * 14 / 20);
    cluster.lower("down.1.mlx5_0");
    cluster.set_ip_network(true);
    if !is_busy {
        // Past the timeout, so that only the kernel's probes can have kept the peer.
        sleep(FLAP / 4);
        cluster.raise("go");
    }
    ranks.map(|rank| said(&rank.succeed())).concat()
}

/// Each begins shortly before its socket's first probe would have left, which leaves it the least time. All wait at once.
fn survive_each_flap(alike: fn(&str) -> Cluster) {
    let (tcp, verbs) = (Duration::from_millis(5500), Duration::from_millis(4500));
    let over_tcp = |is_busy| assert!(survive(alike(""), tcp, is_busy).contains("over tcp"));
    let over_verbs = |is_busy| assert!(survive(alike("mlx5_0"), verbs, is_busy).contains("over verbs"));
    scope(|scope| {
        scope.spawn(|| over_tcp(false));
        scope.spawn(|| over_verbs(false));
        scope.spawn(|| over_verbs(true));
        scope.spawn(|| over_tcp(true));
        scope.spawn(|| {
            // The card gives up its queue pair at once, as one may whose port loses its address.
            let cluster = alike("mlx5_0").env("FAKE_VERBS_HASTE", "1000");
            assert!(survive(cluster, verbs, true).contains(LEFT));
        });
    });
}

#[test]
fn a_flap_of_20_seconds_that_takes_the_socket_too_loses_no_peer() {
    survive_each_flap(Cluster::alike);
}

#[test]
fn a_flap_of_20_seconds_loses_no_peer_of_a_kernel_that_keeps_backing_off() {
    survive_each_flap(|devices| Cluster::alike(devices).uncapped());
}

#[test]
fn a_kernel_that_keeps_backing_off_still_loses_a_peer_that_is_cut_off() {
    for devices in ["", "mlx5_0"] {
        let cluster = Cluster::alike(devices).uncapped().env("UCX_TCP_PARTITION_TIMEOUT", "3s");
        let [mut survivor, _victim] = cluster.start("mourn", 1);
        survivor.wait_for_output("paused");
        cluster.set_ip_network(false);
        cluster.raise("down.1.mlx5_0");
        cluster.raise("go");
        survivor.wait_for_output("lost: Endpoint timeout");
    }
}
