//! What must hold on every transport and for every kind of memory.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::{iter, thread};

use rucx_gmem::{
    Direction, GlobalAddress, Group, Memory, Pool, PoolId, PoolOptions, Rank, SegmentId, Status, Transfer,
};
use rucx_tests::Transport;

use super::site::{Cast, PAIR, PATIENCE, Site, TRIO, call_late_rank, die};

/// Makes a test of each scenario, or of the named ones, at `$site`. This module must be in scope.
macro_rules! scenarios {
    ($site:expr) => {
        scenarios!($site =>
            acceptance_symmetric_create acceptance_pool_copy acceptance_visibility
            acceptance_a_late_rank_leaves acceptance_a_late_rank_is_killed
            blocks_move_in_batches_and_in_the_background two_other_ranks_copy_between_them
            copies_that_race_with_leaves_and_a_death_fail_or_are_right
        );
    };
    ($site:expr => $($(#[$attribute:meta])? $name:ident)*) => {
        $(#[test]
        $(#[$attribute])?
        fn $name() {
            scenarios::$name($site);
        })*
    };
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|index| (index + seed) as u8));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub fn read(pool: &Pool, from: GlobalAddress, len: usize) -> Vec<u8> {
    let mut bytes = vec![0xee; len];
    pool.get(&mut bytes, from).unwrap();
    bytes
}

pub fn joined(group: &Group, memory: Memory, share: usize) -> Pool {
    let pool = group.pool(PoolId(0), PoolOptions::new().share(memory, share)).unwrap();
    pool.join().unwrap();
    pool
}

pub fn next(group: &Group) -> Rank {
    Rank((group.rank().0 + 1) % group.size() as u32)
}

pub fn acceptance_symmetric_create(site: Site) {
    site.run(PAIR, |group| {
        let segment = group.segment(SegmentId(1), site.memory, 1024).unwrap();
        let base = segment.base().0.to_le_bytes();
        assert_eq!(group.allgather(&base).unwrap(), [base, base].concat());

        let (own, other, mut word) = (group.rank(), next(&group), [0; 8]);
        assert_eq!(segment.address(other), Some(segment.base() + other.0 as usize * segment.stride()));
        segment.copy(Transfer::put(segment.address(other).unwrap(), &[own.0 as u8 + 1; 8])).unwrap();
        site.prove_route(other, segment.can_reach(other).unwrap());
        assert_eq!(segment.pointer(other).is_some(), site.transport == Transport::Shm);
        group.barrier().unwrap();
        segment.copy(Transfer::get(&mut word, segment.address(own).unwrap())).unwrap();
        assert_eq!(word, [other.0 as u8 + 1; 8]);
        match site.memory {
            Memory::Host => assert_eq!(segment.words(own).unwrap()[0].load(SeqCst).to_ne_bytes(), word),
            _ => assert_eq!(segment.words(own).unwrap_err().status(), Status::Unreachable),
        }
    });
}

fn pool_copy(site: Site, group: &Group) -> Pool {
    let pool = joined(group, site.memory, 1024);
    assert!(pool.address(site.memory, group.rank()).is_some());
    let (theirs, value) = (pool.address(site.memory, next(group)).unwrap(), [group.rank().0 as u8 + 1; 128]);
    group.barrier().unwrap();
    pool.put(theirs, &value).unwrap();
    group.barrier().unwrap();
    assert_eq!(read(&pool, theirs, 128), value);
    site.prove_route(next(group), pool.can_reach(next(group)).unwrap());
    group.barrier().unwrap();
    pool
}

pub fn acceptance_pool_copy(site: Site) {
    site.run(PAIR, |group| drop(pool_copy(site, &group)));
}

pub fn acceptance_visibility(site: Site) {
    site.run(PAIR, |group| {
        let pool = pool_copy(site, &group);
        let expected = [[2; 128], [1; 128]][group.rank().0 as usize];
        assert_eq!(
            read(&pool, pool.address(site.memory, group.rank()).unwrap(), 129),
            [&expected[..], &[0]].concat()
        );
    });
}

pub fn acceptance_a_late_rank_leaves(site: Site) {
    membership(site, false);
}

pub fn acceptance_a_late_rank_is_killed(site: Site) {
    membership(site, true);
}

fn membership(site: Site, is_killed: bool) {
    const LATE: Rank = Rank(2);
    site.run(Cast { has_late_rank: true, ..TRIO }, |group| {
        let (pool, rank) = (joined(&group, site.memory, 1024), group.rank().0 as usize);
        let (late, value) = (pool.address(site.memory, LATE).unwrap(), [rank as u8 + 1; 128]);
        if group.rank() == LATE {
            group.barrier().and(group.barrier()).unwrap();
            assert_eq!(read(&pool, late, 256), [[1; 128], [2; 128]].concat());
            if is_killed {
                die();
            }
            pool.leave().unwrap();
            assert_eq!(pool.put(late, &value).unwrap_err().to_string(), "this rank has not joined pool 0");
            return group.barrier().unwrap();
        }
        let (founders, lost) =
            (group.subgroup("founders", 2, group.rank()), group.store().watch_lost_ranks().unwrap());
        let assert_absent = || {
            for error in [pool.put(late, &value).unwrap_err(), pool.get(&mut [0; 8], late).unwrap_err()] {
                assert!(
                    error.status() == Status::NotConnected && error.to_string().contains("rank 2"),
                    "{error}"
                );
            }
            assert_eq!(pool.members(), [Rank(0), Rank(1)]);
        };
        founders.barrier().unwrap();
        assert_absent();
        founders.barrier().unwrap();
        call_late_rank();

        group.barrier().unwrap();
        pool.put(late + 128 * rank, &value).unwrap();
        site.prove_route(LATE, pool.can_reach(LATE).unwrap());
        group.barrier().unwrap();
        if is_killed {
            assert_eq!(lost.next_rank(PATIENCE), Ok(LATE))
        } else {
            group.barrier().unwrap()
        }
        assert_absent();

        let [own, other] = [rank, 1 - rank].map(|rank| pool.address(site.memory, Rank(rank as u32)).unwrap());
        pool.put(other, &value).and(founders.barrier()).unwrap();
        assert_eq!(read(&pool, own, 128), [2 - rank as u8; 128]);
    });
}

/// Rank 1 sleeps in the store throughout.
pub fn blocks_move_in_batches_and_in_the_background(site: Site) {
    // The guest is slow.
    let layers = if site.transport == Transport::Verbs { 3 } else { 61 };
    let lens = Vec::from_iter(iter::repeat_n([128 << 10, 16 << 10], layers).flatten());
    let total = lens.iter().sum();
    site.run(PAIR, |group| {
        let pool = joined(&group, site.memory, 3 * total);
        let start = pool.address(site.memory, Rank(1)).unwrap();
        group.barrier().unwrap();
        if group.rank() == Rank(1) {
            group.barrier().unwrap();
            return (0..3).for_each(|block| {
                assert!(read(&pool, start + block * total, total) == pattern(total, block))
            });
        }
        let pieces = |block: usize| {
            let offsets = lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
            offsets
                .zip(&lens)
                .map(move |(offset, len)| (start + block * total + offset, offset..offset + len))
        };
        let puts = |block, bytes| {
            pieces(block).map(move |(to, part)| Transfer::put(to, &<&[u8]>::clone(&bytes)[part]))
        };
        let (first, second, third) =
            (pattern(total, 0), pool.register(pattern(total, 1)).unwrap(), pattern(total, 2));
        pool.copy_batch(&mut Vec::from_iter(puts(0, &first))).unwrap();
        pool.scope(|scope| puts(1, &second).try_for_each(|piece| scope.start([piece]))).unwrap();
        // SAFETY: `third` outlives the wait.
        unsafe { pool.start(&Vec::from_iter(puts(2, &third))) }.and(pool.wait()).unwrap();

        let mut back = pool.register(vec![0; 2 * total]).unwrap();
        let (front, rear) = back.split_at_mut(total);
        pool.scope(|scope| {
            scope.start([Transfer::get(front, start + 2 * total)])?;
            pool.copy_batch(&mut Vec::from_iter(
                rear.chunks_mut(5000)
                    .enumerate()
                    .map(|(index, piece)| Transfer::get(piece, start + 5000 * index)),
            ))
        })
        .unwrap();
        assert!(back.into_vec() == [third, first].concat());
        site.prove_route(Rank(1), pool.can_reach(Rank(1)).unwrap());
        group.barrier().unwrap();
    });
}

pub fn two_other_ranks_copy_between_them(site: Site) {
    // More than one buffer of the relay, except in the guest, which is slow.
    let len = if site.transport == Transport::Verbs { 100_001 } else { (4 << 20) + 1001 };
    site.run(TRIO, |group| {
        let pool = joined(&group, site.memory, 2 * len + 8);
        let [own, one, two] = [0, 1, 2].map(|rank| pool.address(site.memory, Rank(rank)).unwrap());
        group.barrier().unwrap();
        if group.rank() == Rank(0) {
            pool.put(own, &pattern(len, 5)).unwrap();
            for (to, from) in [(one + 3, own), (two, one + 3), (two + len, two), (own + len, two + len)] {
                // SAFETY: neither side is private.
                pool.copy(unsafe { Transfer::raw(to.as_ptr(), from.as_ptr(), len, Direction::Auto) })
                    .unwrap();
            }
        }
        group.barrier().unwrap();
        let arrived = [own + len, one + 3, two + len][group.rank().0 as usize];
        assert!(read(&pool, arrived, len + 1) == [pattern(len, 5), vec![0]].concat());
    });
}

/// Rank 1 leaves and joins again and again, and then dies, while two threads of rank 0 copy without pause.
pub fn copies_that_race_with_leaves_and_a_death_fail_or_are_right(site: Site) {
    const LONG: usize = 200 << 10;
    let stays = if site.transport == Transport::Verbs { 2 } else { 8 };
    site.run(PAIR, |group| {
        let (pool, store) = (joined(&group, site.memory, 2 * LONG), group.store());
        let (theirs, ones) = (pool.address(site.memory, Rank(1)).unwrap(), vec![1; LONG]);
        if group.rank() == Rank(1) {
            for stay in 1..=stays {
                pool.put(theirs, &ones).and(store.set(&format!("filled {stay}"), &[])).unwrap();
                for len in [8, LONG] {
                    store.get(&format!("read {len} in {stay}"), PATIENCE).unwrap();
                }
                if stay == stays {
                    die();
                }
                pool.leave().unwrap();
                for len in [8, LONG] {
                    store.get(&format!("failed {len} in {stay}"), PATIENCE).unwrap();
                }
                pool.join().unwrap();
            }
        }
        let race = |len: usize| {
            for stay in 1..=stays {
                store.get(&format!("filled {stay}"), PATIENCE).unwrap();
                let mut bytes = read(&pool, theirs, len);
                store.set(&format!("read {len} in {stay}"), &[]).unwrap();
                let error = loop {
                    assert!(bytes == ones[..len], "a copy that succeeded read freed memory");
                    if let Err(error) =
                        pool.put(theirs + LONG, &bytes).and_then(|()| pool.get(&mut bytes, theirs))
                    {
                        break error;
                    }
                };
                assert!(error.to_string().contains("rank 1"), "{error}");
                store.set(&format!("failed {len} in {stay}"), &[]).unwrap();
            }
        };
        thread::scope(|threads| _ = [8, LONG].map(|len| threads.spawn(move || race(len))));
        let own = pool.address(site.memory, Rank(0)).unwrap();
        pool.put(own, &ones).unwrap();
        assert!(read(&pool, own, LONG) == ones);
    });
}
