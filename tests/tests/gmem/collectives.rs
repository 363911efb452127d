//! Barriers and allgathers, and what they say when they fail.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rucx_gmem::{Group, Rank, Status, limits};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::in_process::*;
use crate::scenarios::pattern;

#[test]
fn nobody_passes_a_barrier_before_all_have_come() {
    let ((_server, groups), come) = (world::<4>(), AtomicUsize::new(0));
    together(&groups, |group| {
        for round in 1..=50 {
            come.fetch_add(1, SeqCst);
            group.barrier().unwrap();
            assert!(come.load(SeqCst) >= 4 * round);
        }
    });
}

#[test]
fn an_allgather_is_in_the_order_of_the_ranks() {
    let (_server, groups) = world::<4>();
    together(&groups, |group| {
        let Rank(rank) = group.rank();
        for len in [1, limits::CONTRIBUTION] {
            assert!(
                group.allgather(&pattern(len, rank as usize)).unwrap()
                    == [0, 1, 2, 3].map(|rank| pattern(len, rank)).concat()
            );
        }
        let backwards = group.subgroup(["even", "odd"][rank as usize % 2], 2, Rank(1 - rank / 2));
        backwards.barrier().unwrap();
        assert_eq!(backwards.allgather(&[rank as u8]).unwrap(), [[2, 0], [3, 1]][rank as usize % 2]);
    });
}

#[test]
fn a_timeout_names_the_missing_ranks_and_can_be_followed_by_another_try() {
    let server = server();
    let hasty = Group::connect(rank(&server, 7, 2).timeout(Duration::from_millis(300))).unwrap();
    assert_fails(
        hasty.barrier(),
        Status::TimedOut,
        "the barrier failed: ranks 0-1, 3-6 did not come within 300ms",
    );
    assert_fails(hasty.allgather(b"x"), Status::TimedOut, "the allgather failed: ranks 0-1, 3-6");
    let pair = hasty.subgroup("pair", 2, Rank(0));
    assert_fails(pair.barrier(), Status::TimedOut, "subgroup \"pair\" failed: its rank 1 did not come");

    let patient = [0, 1].map(|index| Group::connect(rank(&server, 7, index)).unwrap());
    let results = together(&patient, |group| {
        group.subgroup("pair", 2, group.rank()).allgather(&[group.rank().0 as u8])
    });
    assert_eq!(results, [Ok(vec![0, 1]), Ok(vec![0, 1])]);
}

#[test]
fn ranks_that_disagree_all_fail() {
    let (_server, groups) = world::<2>();
    together(&groups, |group| {
        assert_fails(
            group.allgather(&vec![0; 1 + group.rank().0 as usize]),
            Status::InvalidParam,
            "bytes, and the others",
        );
        assert_fails(
            group.subgroup("twins", 2, Rank(1)).barrier(),
            Status::InvalidParam,
            "rank 1 came twice",
        );
        group.barrier().unwrap();
    });
}

#[test]
fn a_barrier_fails_while_a_rank_is_disconnected() {
    let (server, [one, other]) = world();
    std::thread::scope(|threads| {
        threads.spawn(|| drop(other));
        assert_fails(one.barrier(), Status::NotConnected, "rank 1 disconnected");
    });
    let successor = Group::connect(rank(&server, 2, 1)).unwrap();
    assert_eq!(together(&[one, successor], Group::barrier), [Ok(()), Ok(())]);
}

#[test]
#[ignore = "takes seconds, and two thousand threads"]
fn the_largest_group_meets() {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
    let server = server();
    let connect =
        |_| Group::connect(options(&server.url(), limits::RANKS, "self").standalone_store()).unwrap();
    let (groups, all) =
        (Vec::from_iter((0..limits::RANKS).map(connect)), (0..1024_u32).flat_map(u32::to_le_bytes));
    let all = Vec::from_iter(all);
    together(&groups, |group| assert!(group.allgather(&group.rank().0.to_le_bytes()).unwrap() == all));
}
