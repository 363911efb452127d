//! A socket that has timed out is made again, and then does all that the first one did.

use rucx_tests::{Process, wait_until};
use rustix::process::Signal;

use crate::failover::{LEFT, RETURNED, end, see_more};
use crate::outages::{SOCKET_LOST, impatient};
use crate::rig::{Cluster, assert_has_all};

const SOCKET_BACK: &str = "has a socket again";

fn start_paused(cluster: &Cluster, mode: &str, count: usize) -> [Process; 2] {
    let mut ranks = cluster.start(mode, count);
    ranks[0].wait_for_output("paused");
    ranks
}

fn times_said(rank: &Process, text: &str) -> usize {
    (rank.stdout() + &rank.stderr()).matches(text).count()
}

/// Takes the IP network down or brings it back, and waits until both ranks have said so.
fn set_ip_network(cluster: &Cluster, ranks: &[Process; 2], is_up: bool) {
    let text = if is_up { SOCKET_BACK } else { SOCKET_LOST };
    let before = ranks.each_ref().map(|rank| times_said(rank, text));
    cluster.set_ip_network(is_up);
    for (rank, before) in ranks.iter().zip(before) {
        wait_until(text, || times_said(rank, text) > before);
    }
}

fn outlast_socket(cluster: &Cluster, ranks: &[Process; 2]) {
    set_ip_network(cluster, ranks, false);
    set_ip_network(cluster, ranks, true);
}

#[test]
fn a_stale_key_costs_one_operation_after_two_outages() {
    let cluster = impatient();
    let ranks = start_paused(&cluster, "lapse", 4);
    outlast_socket(&cluster, &ranks);
    outlast_socket(&cluster, &ranks);
    assert!(end(&cluster, ranks).contains(RETURNED));
}

#[test]
fn a_listeners_client_gets_a_new_socket_too() {
    let cluster = impatient();
    let ranks = start_paused(&cluster, "recall", 4);
    outlast_socket(&cluster, &ranks);
    assert!(end(&cluster, ranks).contains(RETURNED));
}

#[test]
fn the_new_socket_carries_the_traffic_of_a_link_that_dies() {
    let cluster = impatient().env("UCX_RC_FAILOVER_TIMEOUT", "100ms");
    let ranks = start_paused(&cluster, "pause", 2);
    outlast_socket(&cluster, &ranks);
    cluster.raise("down.1.mlx5_0");
    assert!(end(&cluster, ranks).contains(LEFT));
}

/// The device's silence would be reported as a timeout.
#[test]
fn the_new_socket_reports_the_death_of_either_end() {
    for victim in [0, 1] {
        let cluster = impatient();
        let mut ranks = start_paused(&cluster, "mourn", 0);
        outlast_socket(&cluster, &ranks);
        ranks[victim].signal(Signal::KILL);
        ranks[1 - victim].wait_for_output("lost: Connection reset");
    }
}

/// With so long a timeout, the acceptor's kernel sends no probe that would draw a reset.
#[test]
fn an_acceptor_takes_the_new_socket_though_its_own_has_not_timed_out() {
    let cluster = Cluster::alike("mlx5_0").wrap(0, "env UCX_TCP_PARTITION_TIMEOUT=1s");
    let cluster = cluster.wrap(1, "env UCX_TCP_PARTITION_TIMEOUT=1000s");
    let mut ranks = start_paused(&cluster, "lapse", 4);
    cluster.set_ip_network(false);
    ranks[0].wait_for_output(SOCKET_LOST);
    set_ip_network(&cluster, &ranks, true);
    assert_eq!(times_said(&ranks[1], SOCKET_LOST), 0);
    assert!(end(&cluster, ranks).contains(RETURNED));
}

#[test]
fn a_stale_key_during_an_outage_waits_for_the_new_socket() {
    let cluster = Cluster::alike("mlx5_0").env("UCX_TCP_PARTITION_TIMEOUT", "15s");
    let ranks = start_paused(&cluster, "lapse", 4);
    set_ip_network(&cluster, &ranks, false);
    // A device has little time for its first answer.
    see_more(&cluster, &ranks, "0 mlx5_0 rdma", 2);
    cluster.raise("go");
    wait_until("the queue pair is gone", || !cluster.logged("0 mlx5_0 destroy").is_empty());
    cluster.set_ip_network(true);
    assert_has_all(&end(&cluster, ranks), &[SOCKET_BACK, RETURNED]);
}

/// The transfers of these rounds are too short for stripes, which would end both queue pairs.
#[test]
fn a_stale_key_during_an_outage_needs_no_socket_if_there_is_a_second_rail() {
    let cluster = Cluster::alike("mlx5_0 mlx5_1").env("UCX_TCP_PARTITION_TIMEOUT", "3s");
    let ranks = start_paused(&cluster, "lapse", 8);
    set_ip_network(&cluster, &ranks, false);
    assert!(end(&cluster, ranks).contains(RETURNED));
}
