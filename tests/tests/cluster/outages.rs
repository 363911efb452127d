//! Links and networks that go down for a while, or for good.

use rucx_tests::wait_until;
use rustix::process::Signal;

use crate::rig::{Cluster, assert_has_all};

pub const SOCKET_LOST: &str = "socket has timed out";

/// A socket times out after 5 s at the soonest.
pub fn impatient() -> Cluster {
    Cluster::alike("mlx5_0").env("UCX_TCP_PARTITION_TIMEOUT", "1s")
}

#[test]
fn a_flap_of_20_seconds_on_the_only_link_loses_no_peer() {
    let cluster = Cluster::of(["mlx5_0,cut=5,flap=20", "mlx5_0"]).env("FAKE_VERBS_HASTE", "40");
    cluster.run_over_verbs("talk", 5);
    assert!(!cluster.logged(". mlx5_0 unanswered").is_empty());
}

#[test]
fn a_peer_that_is_first_dialled_during_the_flap_is_waited_for_if_there_is_no_other_way() {
    for mode in ["talk", "call"] {
        let cluster = Cluster::of(["mlx5_0,cut=0,flap=20", "mlx5_0"]).env("FAKE_VERBS_HASTE", "40");
        let cluster = cluster.env("UCX_TLS", "rc,self").env("UCX_RC_PROOF_TIMEOUT", "1us");
        cluster.run_over_verbs(mode, 1);
        assert!(!cluster.logged("0 mlx5_0 unanswered").is_empty());
    }
}

#[test]
fn a_flap_that_takes_the_socket_down_too_loses_no_peer() {
    let cluster = Cluster::alike("mlx5_0").env("UCX_RC_FAILOVER_TIMEOUT", "100ms");
    let mut ranks = cluster.start("mixed", 0);
    ranks[0].wait_for_output("begun");
    cluster.set_ip_network(false);
    cluster.raise("down.1.mlx5_0");
    // Long past the time for failing over.
    std::thread::sleep(std::time::Duration::from_secs(1));
    cluster.lower("down.1.mlx5_0");
    cluster.raise("go");
    for rank in ranks {
        rank.succeed();
    }
    assert_eq!(cluster.logged(". mlx5_0 pair").len(), 2, "a queue pair was given up with no other way");
}

#[test]
fn losing_the_ip_network_loses_no_peer_whose_device_answers() {
    let cluster = impatient();
    let mut ranks = cluster.start("pause", 3);
    ranks[0].wait_for_output("paused");
    cluster.set_ip_network(false);
    ranks.iter_mut().for_each(|rank| rank.wait_for_output(SOCKET_LOST));
    // The first empty write was the rail's proof, and the second retired the first message.
    wait_until("the peer has been asked twice", || cluster.logged("0 mlx5_0 rdma").len() > 3);
    cluster.raise("go");
    for rank in ranks {
        rank.succeed();
    }
}

/// Only one kernel gives up on the socket, and resets it once the other's packets arrive again. It is the
/// acceptor's, since a dialer might bring a new socket before the reset.
#[test]
fn a_reset_that_follows_an_outage_is_no_death() {
    let cluster = Cluster::alike("mlx5_0").wrap(1, "env UCX_TCP_PARTITION_TIMEOUT=1s");
    let cluster = cluster.wrap(0, "env UCX_TCP_PARTITION_TIMEOUT=12s");
    let mut ranks = cluster.start("pause", 1);
    ranks[0].wait_for_output("paused");
    cluster.set_ip_network(false);
    ranks[1].wait_for_output(SOCKET_LOST);
    cluster.set_ip_network(true);
    ranks[0].wait_for_output(SOCKET_LOST);
    cluster.raise("go");
    for rank in ranks {
        rank.succeed();
    }
}

/// A queue pair with nothing to send notices nothing, and nor does one whose send has been delivered.
#[test]
fn a_host_that_is_cut_off_is_lost_whether_or_not_a_send_waits_for_it() {
    let jobs = [0, 1].map(|sends| {
        let cluster = impatient();
        let mut ranks = cluster.start("mourn", sends);
        ranks[0].wait_for_output("paused");
        let before = cluster.logged("0 mlx5_0 send").len();
        cluster.set_ip_network(false);
        cluster.raise("go");
        wait_until("the send has arrived", || cluster.logged("0 mlx5_0 send").len() >= before + sends);
        cluster.raise("down.1.mlx5_0");
        (ranks, cluster)
    });
    for ([mut survivor, _cut_off], _cluster) in jobs {
        survivor.wait_for_output("lost: Endpoint timeout");
        assert_has_all(&survivor.stdout(), &["on the socket and over RDMA"]);
    }
}

#[test]
fn a_peer_that_dies_after_its_socket_has_is_still_reported() {
    let cluster = impatient();
    let [mut survivor, mut victim] = cluster.start("mourn", 0);
    survivor.wait_for_output("paused");
    cluster.set_ip_network(false);
    victim.signal(Signal::STOP);
    wait_until("the stopped peer's device has answered", || cluster.logged("0 mlx5_0 rdma").len() > 3);
    assert!(!survivor.stdout().contains("lost:"), "{}", survivor.stdout());
    victim.signal(Signal::KILL);
    survivor.wait_for_output("lost: Endpoint timeout");
}
