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

/// The flap begins `idle` after the peers have last heard from each other. If it `is_busy`, they send 7 s into it, when
/// the kernel's growing pauses would have it try just before the flap ends and then not for 13 s.
fn survive(cluster: Cluster, idle: Duration, is_busy: bool) -> String {
    let mut ranks = cluster.start("pause", 2);
    ranks[0].wait_for_output("paused");
    sleep(idle);
    cluster.set_ip_network(false);
    cluster.raise("down.1.mlx5_0");
    sleep(FLAP * 7 / 20);
    if is_busy {
        cluster.raise("go");
    }
    sleep(FLAP * 13 / 20);
    cluster.lower("down.1.mlx5_0");
    cluster.set_ip_network(true);
    if !is_busy {
        // Past the timeout, so that only the kernel's probes can have kept the peer.
        sleep(FLAP / 4);
        cluster.raise("go");
    }
    ranks.map(|rank| said(&rank.succeed())).concat()
}

/// Linux has that from 6.15. An older kernel may wait too long before it sends again.
fn caps_retransmission_pauses() -> bool {
    std::path::Path::new("/proc/sys/net/ipv4/tcp_rto_max_ms").exists()
}

/// Each begins shortly before its socket's first probe would have left, which leaves it the least time. All wait at once.
#[test]
fn a_flap_of_20_seconds_that_takes_the_socket_too_loses_no_peer() {
    let (tcp, verbs) = (Duration::from_millis(5500), Duration::from_millis(4500));
    let over_tcp = |is_busy| assert!(survive(Cluster::alike(""), tcp, is_busy).contains("over tcp"));
    let over_verbs =
        |is_busy| assert!(survive(Cluster::alike("mlx5_0"), verbs, is_busy).contains("over verbs"));
    scope(|scope| {
        scope.spawn(|| over_tcp(false));
        scope.spawn(|| over_verbs(false));
        scope.spawn(|| over_verbs(true));
        if !caps_retransmission_pauses() {
            return eprintln!("skipped: the cases that need Linux 6.15");
        }
        scope.spawn(|| over_tcp(true));
        scope.spawn(|| {
            // The card gives up its queue pair at once, as one may whose port loses its address.
            let cluster = Cluster::alike("mlx5_0").env("FAKE_VERBS_HASTE", "1000");
            assert!(survive(cluster, verbs, true).contains(LEFT));
        });
    });
}
