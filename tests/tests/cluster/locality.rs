//! Hosts of two sockets and eight cards. Two of this machine's processors stand for the sockets.

use std::fs;

use rucx_tests::{Mount, prefix, run, skip};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::rig::{Cluster, assert_has_all};

/// Cards 0 to 3 are on the first socket. Each host's programs run on the socket and as the rank that `ranks` give.
fn two_sockets(ranks: [(usize, usize); 2], more_words: &str) -> Option<Cluster> {
    let allowed = sched_getaffinity(None).unwrap();
    let sockets: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).take(2).collect();
    if sockets.len() < 2 {
        skip("it needs two processors");
        return None;
    }
    let card = |number: usize| {
        let more_words = more_words.replace("{}", &number.to_string());
        format!("mlx5_{number},node={},cpus={}{more_words}", number / 4, sockets[number / 4])
    };
    let mut cluster = Cluster::alike(&(0..8).map(card).collect::<Vec<_>>().join(" "));
    for (host, (socket, rank)) in ranks.into_iter().enumerate() {
        cluster.add_nodes(host, &[(sockets[0].to_string(), "10 32"), (sockets[1].to_string(), "32 10")]);
        cluster = cluster
            .wrap(host, &format!("taskset -c {} env OMPI_COMM_WORLD_LOCAL_RANK={rank}", sockets[socket]));
    }
    Some(cluster)
}

#[test]
fn eight_ranks_that_are_dealt_to_the_sockets_in_turn_each_take_a_card_of_their_own_socket() {
    let mut taken = [Vec::new(), Vec::new()];
    for rank in [0, 2, 4, 6] {
        let Some(cluster) = two_sockets([(0, rank), (1, rank + 1)], "") else { return };
        cluster.run_over_verbs("talk", 1);
        assert!(
            cluster.logged("0 mlx5_[4-7] pair|1 mlx5_[0-3] pair").is_empty(),
            "a rail is on the far socket"
        );
        for (host, taken) in taken.iter_mut().enumerate() {
            taken.extend(cluster.senders(host).into_iter().map(String::from));
            taken.sort();
        }
    }
    assert_eq!(
        taken.map(|cards| cards.join(" ")),
        ["mlx5_0 mlx5_1 mlx5_2 mlx5_3", "mlx5_4 mlx5_5 mlx5_6 mlx5_7"]
    );
}

#[test]
fn ranks_on_different_sockets_meet_on_one_rail_where_the_rails_are_separate_fabrics() {
    let Some(cluster) = two_sockets([(0, 0), (1, 1)], ",fabric={}") else { return };
    let cluster = cluster.env("UCX_RC_PROOF_TIMEOUT", "50ms");
    cluster.run("talk", 1);
    assert!(cluster.senders(0).len() == 1 && cluster.senders(0) == cluster.senders(1));
    assert_eq!(cluster.logged("0 mlx5_. unanswered").len(), 2);
}

#[test]
fn a_fast_card_that_is_far_beats_a_slow_one_that_is_near() {
    let cluster = Cluster::alike("mlx5_0,slow,cpus=0-4095 mlx5_1,cpus=4095");
    cluster.run_over_verbs("talk", 1);
    assert_eq!(cluster.senders(0), ["mlx5_1"]);
}

#[test]
fn the_distance_is_part_of_the_latency_in_rucx_info_and_in_the_tree() {
    let Some(cluster) = two_sockets([(1, 0); 2], "") else { return };
    let info = run(cluster.command(0, prefix().join("bin/rucx")).args(["info", "-d"]));
    let of = |card: &str| info.split("Memory domain: ").find(|part| part.starts_with(card)).unwrap();
    assert_has_all(of("mlx5_0"), &["latency: 1.02us", "distance: 220ns"]);
    assert_has_all(of("mlx5_4"), &["latency: 800ns", "distance: 0"]);

    let [mut rank, _peer] = cluster.start("pause", 0);
    rank.wait_for_output("paused");
    let mount = Mount::start(&cluster.hosts[0]);
    let worker = mount.of(rank.id()).join("uct/worker").read_dir().unwrap().next().unwrap().unwrap();
    let ifaces = worker.path().join("iface").read_dir().unwrap().map(|iface| iface.unwrap().path());
    let distances: Vec<_> =
        ifaces.filter_map(|iface| fs::read_to_string(iface.join("distance")).ok()).collect();
    let far = distances.iter().filter(|distance| distance.trim() == "220ns");
    assert_eq!((distances.len(), far.count()), (8, 4), "{distances:?}");
}
