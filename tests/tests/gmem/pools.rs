//! Pools in host memory: their layout, their members and their shares.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;

use rucx_gmem::Memory::{Device, Host};
use rucx_gmem::{Group, Pool, PoolId, PoolOptions, Rank, Reach, Status, Transfer, limits};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::in_process::*;
use crate::scenarios::{joined, pattern, read};

const GRANULE: usize = Pool::GRANULE;

#[test]
fn the_owner_goes_by_the_stride_and_the_bounds_by_its_own_share() {
    let (_server, groups) = world::<3>();
    let pools = groups.each_ref().map(|group| {
        let share = [1, 0, 2 * GRANULE + 1][group.rank().0 as usize];
        let pool =
            group.pool(PoolId(7), PoolOptions::new().share(Host, share).stride(Host, limits::STRIDE - 1));
        pool.inspect(|pool| pool.join().unwrap()).unwrap()
    });
    let (pool, [first, second, third]) =
        (&pools[0], [0, 1, 2].map(|rank| pools[1].address(Host, Rank(rank)).unwrap()));
    assert_eq!((pool.stride(Host), third), (limits::STRIDE, first + 2 * limits::STRIDE));
    assert_eq!([0, 1, 2].map(|rank| pool.share(Host, Rank(rank)).unwrap()), [GRANULE, 0, 3 * GRANULE]);
    assert_eq!([pool.address(Host, Rank(3)), pool.address(Device, Rank(0))], [None, None]);
    let found = pool.locate(first + 2 * GRANULE).unwrap();
    assert_eq!((found.rank, found.memory, found.offset), (Rank(0), Host, 2 * GRANULE));
    assert_eq!(pool.locate(third + limits::STRIDE), None);

    pool.put(third + (3 * GRANULE - 2), b"ab").unwrap();
    assert_fails(
        pool.put(third + (3 * GRANULE - 1), b"ab"),
        Status::InvalidParam,
        "leaves rank 2's host share of 6291456",
    );
    assert_fails(pool.put(second, b"a"), Status::InvalidParam, "leaves rank 1's host share of 0");
    let mut batch = [Transfer::put(third, b"lost"), Transfer::put(first + GRANULE, b"a")];
    assert_fails(pool.copy_batch(&mut batch), Status::InvalidParam, "entry 1 of the batch");
    assert_eq!(read(&pools[1], third, 4), [0; 4]);
    // SAFETY: that is the end of rank 2's share.
    let last = unsafe { pools[2].local(Host).unwrap().add(3 * GRANULE - 2).cast::<[u8; 2]>().read() };
    assert_eq!(&last, b"ab");
}

#[test]
fn a_rank_joins_and_leaves_as_often_as_it_likes() {
    let (_server, [one, other]) = world();
    let (stays, comes) =
        (joined(&one, Host, 1), other.pool(PoolId(0), PoolOptions::new().share(Host, 1)).unwrap());
    let [ours, theirs] = [0, 1].map(|rank| stays.address(Host, Rank(rank)).unwrap());
    stays.put(ours, b"kept").unwrap();
    for _ in 0..20 {
        assert_fails(comes.leave(), Status::NotConnected, "this rank has not joined pool 0");
        assert_fails(comes.put(ours, b"a"), Status::NotConnected, "this rank has not joined pool 0");
        assert_eq!((comes.local(Host), comes.members()), (None, vec![]));
        // With no barrier: the news may still be on its way to the other rank.
        comes.join().unwrap();
        assert_eq!(read(&stays, theirs, 4), [0; 4]);
        stays.put(theirs, b"lost").and(comes.join()).unwrap();
        assert_eq!([read(&comes, theirs, 4), read(&comes, ours, 4)], [b"lost", b"kept"]);
        comes.leave().unwrap();
        assert_fails(stays.put(theirs, b"a"), Status::NotConnected, "rank 1 is not a member of pool 0");
    }
}

#[test]
fn members_agree_on_the_strides_and_pools_are_apart() {
    let (_server, [one, other]) = world();
    let (narrow, wide) =
        (joined(&one, Host, 1), other.pool(PoolId(0), PoolOptions::new().share(Host, GRANULE + 1)).unwrap());
    assert_fails(wide.join(), Status::InvalidParam, "strides of 2097152 bytes for the host");
    assert_eq!((narrow.members(), wide.members()), (vec![Rank(0)], vec![]));
    let second = one.pool(PoolId(1), PoolOptions::new().share(Host, 1)).unwrap();
    second.join().unwrap();
    assert_fails(
        second.put(narrow.address(Host, Rank(0)).unwrap(), b"a"),
        Status::InvalidParam,
        "is not in pool 1",
    );
    assert_fails(one.pool(PoolId(0), PoolOptions::new().share(Host, 1)), Status::AlreadyExists, "pool 0");
    drop(narrow);
    wide.join().unwrap();
    assert_eq!(joined(&one, Host, GRANULE + 1).members(), [Rank(0), Rank(1)]);
}

#[test]
fn a_share_may_be_the_callers_file() {
    let (_server, [one, other]) = world();
    let file = File::from(memfd_create("share", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(b"before", 0).unwrap();
    // SAFETY: the file only grows.
    let options = unsafe { PoolOptions::new().share(Host, 1).host_file(file.try_clone().unwrap().into()) };
    let (owner, user) = (one.pool(PoolId(0), options).unwrap(), joined(&other, Host, 1));
    assert_fails(owner.join(), Status::InvalidParam, "the file has 6 bytes, and the host share 2097152");
    file.set_len(GRANULE as u64).unwrap();
    owner.join().unwrap();
    let (start, mut seen) = (user.address(Host, Rank(0)).unwrap(), [0; 12]);
    assert_eq!((read(&user, start, 6), user.can_reach(Rank(0))), (b"before".into(), Ok(Reach::MESSAGES)));
    user.put(start + 6, b" after").and(owner.leave()).unwrap();
    file.read_exact_at(&mut seen, 0).unwrap();
    assert_eq!(&seen, b"before after");
}

#[test]
fn a_thread_hears_that_its_copy_failed_whoever_waits_first() {
    let (_server, [one, other]) = world();
    let (pool, owner) = (joined(&one, Host, 1), joined(&other, Host, 1));
    let [ours, theirs] = [0, 1].map(|rank| pool.address(Host, Rank(rank)).unwrap());
    // SAFETY: the bytes are static.
    let start = |to| unsafe { pool.start(&[Transfer::put(to, b"a")]) };
    for waits_first in [Pool::wait, Pool::leave] {
        owner.join().and(start(theirs)).and(owner.leave()).unwrap();
        assert_fails(
            together(&[&pool], |pool| waits_first(pool)).remove(0),
            Status::NotConnected,
            "rank 1 has left",
        );
        assert_fails(pool.wait(), Status::NotConnected, "rank 1 has left");
        pool.join().unwrap();
        assert_fails(start(theirs), Status::NotConnected, "rank 1 is not a member");
        assert_eq!(start(ours).and(pool.wait()), Ok(()));
    }
}

#[test]
fn many_threads_copy_at_once_over_tcp() {
    const LEN: usize = 300_000;
    let server = server();
    let pools = [(); 2].map(|()| {
        joined(&Group::connect(options(&server.url(), 2, "tcp").standalone_store()).unwrap(), Host, 4 * LEN)
    });
    together(&[0, 1, 2, 3], |&thread| {
        let pool = &pools[thread % 2];
        let place = pool.address(Host, Rank(1 - thread as u32 % 2)).unwrap() + thread * LEN;
        for (round, len) in [1, 9000, LEN].repeat(5).into_iter().enumerate() {
            pool.put(place, &pattern(len, round + thread)).unwrap();
            assert!(read(pool, place, len) == pattern(len, round + thread));
        }
    });
}

#[test]
fn a_copy_of_several_pieces_arrives_whole() {
    let (server, long) = (server(), pattern((32 << 20) + 1, 0));
    let connect = || Group::connect(options(&server.url(), 2, "tcp").standalone_store()).unwrap();
    let [ours, theirs] = [(); 2].map(|()| joined(&connect(), Host, long.len()));
    let place = ours.address(Host, Rank(1)).unwrap();
    ours.put(place, &long).unwrap();
    assert!(read(&theirs, place, long.len()) == long && read(&ours, place, long.len()) == long);
}
