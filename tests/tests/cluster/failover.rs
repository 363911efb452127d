//! A connection outlives its queue pairs: when a link dies, when a key is stale, and when queue pairs run short.

use rucx_tests::{Process, wait_until};
use rustix::process::Signal;

use crate::rig::{Cluster, assert_has_all, said, warning};

pub const LEFT: &str = "traffic leaves";
pub const RETURNED: &str = "traffic again";

/// rucx notices a silent rail in about 300 ms, long before the card gives up.
fn watchful(devices: &str) -> Cluster {
    Cluster::alike(devices).env("UCX_RC_FAILOVER_TIMEOUT", "100ms")
}

/// The card gives up in 30 ms, before rucx would notice.
pub fn hasty(devices: [&str; 2]) -> Cluster {
    Cluster::of(devices).env("FAKE_VERBS_HASTE", "1000")
}

pub fn begin(cluster: &Cluster) -> [Process; 2] {
    let mut ranks = cluster.start("mixed", 0);
    ranks[0].wait_for_output("begun");
    ranks
}

pub fn end(cluster: &Cluster, ranks: [Process; 2]) -> String {
    cluster.raise("go");
    ranks.map(|rank| said(&rank.succeed())).concat()
}

/// Waits for the log to have so many more such lines, and fails if a rank ends meanwhile.
pub fn see_more(cluster: &Cluster, ranks: &[Process; 2], pattern: &str, count: usize) {
    let before = cluster.logged(pattern).len();
    wait_until(pattern, || {
        let errors = ranks.each_ref().map(Process::stderr);
        assert!(errors.iter().all(|said| !said.lines().any(|line| line.starts_with("rank "))), "{errors:?}");
        cluster.logged(pattern).len() >= before + count
    });
}

#[test]
fn traffic_moves_to_the_next_rail_then_to_tcp_and_back() {
    let cluster = watchful("mlx5_0 mlx5_1");
    let mut ranks = begin(&cluster);
    assert_eq!(cluster.senders(0), ["mlx5_0"]);
    cluster.raise("down.1.mlx5_0");
    see_more(&cluster, &ranks, "0 mlx5_1 send", 200);
    cluster.raise("down.0.mlx5_1");
    ranks[0].wait_for_output("traffic leaves mlx5_1");
    cluster.lower("down.0.mlx5_1");
    cluster.lower("down.1.mlx5_0");
    for name in ["mlx5_0", "mlx5_1"] {
        ranks[0].wait_for_output(&format!("{name} carries a peer's {RETURNED}"));
    }
    see_more(&cluster, &ranks, "0 mlx5_0 send", 200);
    assert_has_all(&end(&cluster, ranks), &["mlx5_0 has stopped reaching a peer", "UCX_RC_FAILOVER_TIMEOUT"]);
}

#[test]
fn a_rail_returns_though_its_port_has_another_gid_index_or_lid() {
    for devices in ["mlx5_0,roce,renumber", "mlx5_0,renumber"] {
        let cluster = watchful(devices);
        let mut ranks = begin(&cluster);
        cluster.raise("down.1.mlx5_0");
        ranks[0].wait_for_output(LEFT);
        cluster.lower("down.1.mlx5_0");
        see_more(&cluster, &ranks, "0 mlx5_0 send", 200);
        assert!(end(&cluster, ranks).contains(RETURNED));
    }
}

#[test]
fn a_job_ends_over_tcp_if_its_only_link_stays_down() {
    let cluster = hasty(["mlx5_0,cut=5", "mlx5_0"]);
    let [sender, _] = cluster.run("talk", 3);
    assert_has_all(warning(&sender), &["another rail or TCP", "mlx5_0 reports: retries exceeded"]);
}

/// A transfer of that length could be excused for longer than the card goes on trying.
#[test]
fn a_long_transfer_is_no_reason_to_wait_for_a_port_that_is_down() {
    let cluster = watchful("mlx5_0").env("UCX_RNDV_SCHEME", "get");
    // Or else the sender might be the first to notice.
    let cluster = cluster.wrap(0, "env UCX_RC_FAILOVER_TIMEOUT=1000s");
    let mut ranks = cluster.start("haul", 256);
    ranks[0].wait_for_output("paused");
    cluster.raise("down.1.mlx5_0");
    cluster.raise("go");
    ranks[1].wait_for_output(LEFT);
    assert_has_all(&(ranks[1].stdout() + &ranks[1].stderr()), &["no answer within UCX_RC_FAILOVER_TIMEOUT"]);
}

/// On RoCE the socket often shares the first rail's link.
#[test]
fn the_second_rail_is_enough_when_the_socket_dies_with_the_first() {
    let cluster = watchful("mlx5_0 mlx5_1").env("UCX_TCP_PARTITION_TIMEOUT", "3s");
    let ranks = begin(&cluster);
    cluster.set_ip_network(false);
    cluster.raise("down.1.mlx5_0");
    see_more(&cluster, &ranks, "0 mlx5_1 send", 200);
    // Past the time for which the socket alone would have kept the peer.
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert!(end(&cluster, ranks).contains(LEFT));
}

#[test]
fn a_stale_key_costs_one_operation_and_the_rail_gets_a_new_queue_pair() {
    for devices in ["mlx5_0", "mlx5_0,lag mlx5_1,lag"] {
        let cluster = Cluster::alike(devices);
        let said = cluster.run("stale", 24).concat();
        assert!(said.contains(RETURNED) && !said.contains("WARN"), "{said}");
        assert!(cluster.logged(". mlx5_. destroy-losing").iter().all(|lost| *lost == 0));
    }
}

#[test]
fn a_peer_that_dies_or_is_cut_off_while_its_link_is_down_is_reported() {
    for (is_killed, loss) in [(true, "lost: Connection reset"), (false, "lost: Endpoint timeout")] {
        let cluster = watchful("mlx5_0 mlx5_1").env("UCX_TCP_PARTITION_TIMEOUT", "1s");
        let [mut survivor, mut victim] = cluster.start("mourn", 1);
        survivor.wait_for_output("paused");
        cluster.raise("down.1.mlx5_0");
        cluster.raise("go");
        survivor.wait_for_output(LEFT);
        assert!(!survivor.stdout().contains("lost:"), "{}", survivor.stdout());
        if is_killed {
            victim.signal(Signal::KILL);
        } else {
            cluster.raise("down.1.mlx5_1");
            cluster.set_ip_network(false);
        }
        survivor.wait_for_output(loss);
    }
}

#[test]
fn a_peer_that_is_stopped_while_its_link_dies_is_waited_for() {
    let cluster = hasty(["mlx5_0 mlx5_1"; 2]);
    let mut ranks = cluster.start("pause", 2);
    ranks[0].wait_for_output("paused");
    ranks[1].signal(Signal::STOP);
    cluster.raise("down.1.mlx5_0");
    cluster.raise("go");
    wait_until("the card has given up", || !cluster.logged("0 mlx5_0 destroy-losing").is_empty());
    ranks[1].signal(Signal::CONT);
    assert!(end(&cluster, ranks).contains(LEFT));
}

/// The survivor has destroyed its queue pair, and waits to hear what has come through the other.
#[test]
fn a_peer_that_dies_in_the_middle_of_a_failover_is_reported() {
    let cluster = hasty(["mlx5_0 mlx5_1"; 2]);
    let [mut survivor, mut victim] = cluster.start("mourn", 2);
    survivor.wait_for_output("paused");
    victim.signal(Signal::STOP);
    cluster.raise("down.1.mlx5_0");
    cluster.raise("go");
    wait_until("the card has given up", || !cluster.logged("0 mlx5_0 destroy").is_empty());
    assert!(!survivor.stdout().contains("lost:"), "{}", survivor.stdout());
    victim.signal(Signal::KILL);
    survivor.wait_for_output("lost: Connection reset");
    assert!(!survivor.stdout().contains(LEFT), "{}", survivor.stdout());
}

#[test]
fn a_close_waits_for_the_messages_that_no_device_has() {
    let cluster = hasty(["mlx5_0"; 2]);
    let mut ranks = cluster.start("leave", 2);
    ranks[0].wait_for_output("paused");
    ranks[1].signal(Signal::STOP);
    cluster.raise("down.1.mlx5_0");
    cluster.raise("go");
    wait_until("the card has given up", || !cluster.logged("0 mlx5_0 destroy-losing").is_empty());
    cluster.raise("leave");
    ranks[0].wait_for_output("closing");
    ranks[1].signal(Signal::CONT);
    end(&cluster, ranks);
}

/// A worker's own buffers leave room for three queue pairs, and large messages cannot be pinned.
fn cramped() -> Cluster {
    Cluster::of(["mlx5_0,memlock", "mlx5_0"]).wrap(0, "prlimit --memlock=6400000")
}

#[test]
fn the_idlest_queue_pair_makes_room_and_comes_back_unseen() {
    let cluster = cramped().env("UCX_RNDV_SCHEME", "pipeline");
    let [said, _] = cluster.run("revisit", 4);
    assert!(cluster.logged(". mlx5_0 destroy-losing").iter().all(|lost| *lost == 0));
    assert_eq!(said.matches("over verbs").count(), 4, "{said}");
    assert_has_all(&said, &["given up for another peer's", RETURNED]);
    assert!(!said.contains("over tcp") && !said.contains("WARN"), "{said}");
}

#[test]
fn a_peer_that_dials_waits_until_a_queue_pair_has_made_room() {
    let cluster = cramped();
    cluster.run_over_verbs("gather", 4);
    assert!(!cluster.logged("0 mlx5_0 destroy").is_empty());
}

/// The question is still unacknowledged when its answer comes by the socket, or else the room is slow to come.
#[test]
fn one_queue_pair_is_given_up_for_one_and_stays_so() {
    for words in ["lag=100", "undrained", "eagain"] {
        let cluster = Cluster::of([&format!("mlx5_0,pairs=6,{words}"), "mlx5_0"]);
        let [said, _] = cluster.run("gather", 7);
        let counts = ["over verbs", "given up for another peer's"].map(|text| said.matches(text).count());
        assert_eq!((counts, cluster.logged("0 mlx5_0 create").len()), ([7, 1], 7), "{words}: {said}");
    }
}

/// The peer agrees only after a put has been posted on a link that has died, and the card would never give up.
#[test]
fn a_queue_pair_that_is_being_given_up_does_not_wait_for_a_dead_link() {
    let cluster = Cluster::of(["mlx5_0,pairs=2", "mlx5_0"]).env("FAKE_VERBS_HASTE", "0.001");
    let cluster = cluster.env("UCX_RC_FAILOVER_TIMEOUT", "1s");
    let mut ranks = cluster.start("yield", 3);
    ranks[0].wait_for_output("paused");
    ranks[1].signal(Signal::STOP);
    cluster.raise("down.1.mlx5_0");
    cluster.raise("go");
    wait_until("the peer has been asked", || !cluster.logged("0 mlx5_0 unanswered").is_empty());
    cluster.raise("put");
    ranks[0].wait_for_output("posted");
    ranks[1].signal(Signal::CONT);
    assert_has_all(&end(&cluster, ranks), &["given up for another peer's"]);
}

/// For each of rank 0's first `count` queue pairs on a device, whether it has been destroyed.
fn given_up(cluster: &Cluster, device: &str, count: usize) -> Vec<bool> {
    let [created, destroyed] =
        ["create", "destroy"].map(|what| cluster.logged(&format!("0 {device} {what}")));
    created[..count].iter().map(|number| destroyed.contains(number)).collect()
}

/// A fourth peer needs a queue pair, while the first one's device adds to rank 0's memory all the time.
fn serve(partition_timeout: &str) -> (Cluster, [Process; 2]) {
    let cluster = Cluster::of(["mlx5_0,pairs=3", "mlx5_0"]);
    let cluster =
        cluster.env("UCX_ATOMIC_MODE", "device").env("UCX_TCP_PARTITION_TIMEOUT", partition_timeout);
    let mut ranks = cluster.start("serve", 4);
    ranks[0].wait_for_output("served");
    (cluster, ranks)
}

#[test]
fn a_queue_pair_that_only_the_peer_uses_is_not_given_up() {
    let (cluster, ranks) = serve("30s");
    assert_eq!(given_up(&cluster, "mlx5_0", 2), [false, true]);
    see_more(&cluster, &ranks, "1 mlx5_0 atomic", 20);
}

#[test]
fn a_peer_that_has_given_up_its_only_rail_is_lost_with_its_socket() {
    let (cluster, mut ranks) = serve("3s");
    cluster.set_ip_network(false);
    ranks[0].wait_for_output(
        "its socket has timed out, and it has no queue pair left: its queue pair was given up",
    );
    see_more(&cluster, &ranks, "1 mlx5_0 atomic", 20);
}

#[test]
fn a_peers_last_rail_is_given_up_last() {
    let cluster = Cluster::of(["mlx5_0,pairs=8 mlx5_1,pairs=8", "mlx5_0 mlx5_1"]);
    cluster.run_over_verbs("gather", 9);
    let [first, second] = ["mlx5_0", "mlx5_1"].map(|device| given_up(&cluster, device, 8));
    assert!(first[0] || second[0], "{first:?} {second:?}");
    assert!(first.iter().zip(&second).all(|lost| lost != (&true, &true)), "{first:?} {second:?}");
}

#[test]
fn idle_connections_make_room_for_descriptors_and_come_back_unseen() {
    let cluster = Cluster::alike("mlx5_0").wrap(0, "prlimit --nofile=48:48");
    let [said, _] = cluster.env("UCX_RNDV_SCHEME", "pipeline").run("return", 40);
    assert!(
        said.matches("over verbs").count() > 40 && said.contains("gave up the idle connection"),
        "{said}"
    );
    assert!(!said.contains("over tcp") && !said.contains("WARN"), "{said}");
}
