//! Ranks that die, stop or fork, and stores that go.
#![allow(unsafe_code)]

use std::fs;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rucx_gmem::Memory::Host;
use rucx_gmem::{Group, Options, Pool, Rank, SegmentId, Status, Transfer};
use rucx_tests::{Transport, run, wait_until};
use rustix::net::{Shutdown, getpeername, getsockname, shutdown};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::in_process::*;
use crate::scenarios::{joined, next, pattern, read};
use crate::site::{Cast, PAIR, PATIENCE, Site, TRIO, die, secret};

fn the_store_dies_with_rank_0(transport: Transport) {
    Site::new(transport, Host).run(Cast { size: 4, ..PAIR }, |group| {
        let (pool, Rank(rank)) = (joined(&group, Host, 1), group.rank());
        let part = |rank| pool.address(Host, Rank(rank)).unwrap();
        let mark = |to| pool.put(part(to) + rank as usize, &[1]);
        let await_marks = |from: &[u32]| {
            wait_until("the others have marked", || {
                from.iter().all(|&from| read(&pool, part(rank) + from as usize, 1) == [1])
            });
        };
        let await_death =
            |rank| wait_until("copies to a dead rank fail", || pool.get(&mut [0], part(rank)).is_err());
        group.barrier().unwrap();
        (0..4).filter(|&other| other != rank).for_each(|other| _ = read(&pool, part(other), 1));
        group.barrier().unwrap();
        if rank == 0 {
            die();
        }
        await_death(0);
        wait_until("the store is lost", || group.store().peek("key").is_err());
        if rank == 3 {
            await_marks(&[1, 2]);
            die();
        }
        // Its death may overtake the answer.
        let _ = mark(3);
        await_death(3);
        if rank == 1 {
            mark(2).unwrap();
            await_marks(&[2]);
            return pool.leave().unwrap();
        }
        await_marks(&[1]);
        let _ = mark(1);
        await_death(1);
        assert_fails(pool.leave().and(pool.join()), Status::NotConnected, "is lost");
    });
}

#[test]
fn members_carry_on_without_the_store_over_shm() {
    the_store_dies_with_rank_0(Transport::Shm);
}

#[test]
fn members_carry_on_without_the_store_over_tcp() {
    the_store_dies_with_rank_0(Transport::Tcp);
}

fn pids(group: &Group) -> Vec<Pid> {
    let all = group.allgather(&getpid().as_raw_pid().to_ne_bytes()).unwrap();
    all.as_chunks().0.iter().map(|pid| Pid::from_raw(i32::from_ne_bytes(*pid)).unwrap()).collect()
}

/// Returns once each of the process's threads has one of these states, or has gone.
fn await_states(pid: Pid, states: &str) {
    let is_there = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status"));
        status
            .ok()
            .is_none_or(|status| states.chars().any(|state| status.contains(&format!("State:\t{state}"))))
    };
    let tasks = || fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    wait_until("it has stopped or ended", || tasks().all(is_there));
}

fn stop(pid: Pid) {
    kill_process(pid, Signal::STOP).unwrap();
    await_states(pid, "T");
}

const HASTE: Duration = Duration::from_millis(500);

/// Runs `part` in rank 0, whose copies time out soon, with rank 1's process and the start of its share.
fn in_a_hurry(part: impl FnOnce(&Pool, Pid, rucx_gmem::GlobalAddress)) {
    Site::new(Transport::Tcp, Host).run(PAIR, |patient| {
        // A second group, so that only the copies are in a hurry.
        let url = patient.store().url().replace(":7700", ":7701");
        let options = Options::new(url).secret(secret()).size(2).rank(patient.rank());
        let timeout = if patient.rank() == Rank(0) { HASTE } else { PATIENCE };
        let pool = joined(&Group::connect(options.timeout(timeout)).unwrap(), Host, 32 << 20);
        let pids = pids(&patient);
        if patient.rank() == Rank(0) {
            let theirs = pool.address(Host, Rank(1)).unwrap();
            wait_until("a copy works", || pool.put(theirs, b"a").is_ok());
            part(&pool, pids[1], theirs);
        }
        patient.barrier().unwrap();
    });
}

#[test]
fn a_copy_to_a_stopped_rank_times_out_and_works_once_it_runs() {
    in_a_hurry(|pool, pid, theirs| {
        stop(pid);
        let (mut bytes, mut bystander, mut blocking) = (vec![1; 32 << 20], [0], Ok(()));
        let cancelled = pool.scope(|scope| {
            scope.start([Transfer::get(&mut bystander, theirs)])?;
            blocking = pool.get(&mut bytes, theirs);
            Ok(())
        });
        let outcomes = [blocking, pool.scope(|scope| scope.start([Transfer::put(theirs, &bytes)]))];
        kill_process(pid, Signal::CONT).unwrap();
        assert_fails(cancelled, Status::TimedOut, "rank 1: another copy has timed out");
        outcomes
            .into_iter()
            .for_each(|outcome| assert_fails(outcome, Status::TimedOut, "rank 1: nothing has moved"));
        wait_until("copies work again", || {
            pool.put(theirs, b"b").and(pool.get(&mut bytes[..1], theirs)).is_ok()
        });
        assert_eq!(bytes[0], b'b');
    });
}

#[test]
fn a_put_that_has_timed_out_never_lands() {
    in_a_hurry(|pool, pid, theirs| {
        stop(pid);
        let outcome = pool.put(theirs, b"late");
        kill_process(pid, Signal::CONT).unwrap();
        assert_fails(outcome, Status::TimedOut, "rank 1: nothing has moved");
        let mut bytes = [0; 4];
        wait_until("copies work again", || pool.get(&mut bytes, theirs).is_ok());
        assert_eq!(&bytes, b"a\0\0\0");
    });
}

/// A put does not end while its bytes may be waiting at the owner.
fn check_put_outlasts_a_stop(is_cancelled: bool) {
    in_a_hurry(|pool, pid, theirs| {
        let (is_running, mut last) = (AtomicBool::new(false), [0]);
        let outcome = thread::scope(|threads| {
            let outcome = pool.scope(|scope| {
                scope.start([Transfer::put(theirs + 1, b"b")])?;
                // Once this has ended, the owner has also answered for the scope.
                wait_until("a copy works", || pool.get(&mut last, theirs).is_ok());
                stop(pid);
                scope.start([Transfer::put(theirs + 2, b"c")])?;
                if is_cancelled {
                    assert_fails(pool.get(&mut last, theirs), Status::TimedOut, "nothing has moved");
                }
                threads.spawn(|| {
                    thread::sleep(3 * HASTE);
                    is_running.store(true, SeqCst);
                    kill_process(pid, Signal::CONT).unwrap();
                });
                Ok(())
            });
            assert!(is_running.load(SeqCst), "the put ended before it could land: {outcome:?}");
            outcome
        });
        assert!(is_cancelled || outcome.is_ok(), "{outcome:?}");
        wait_until("a copy works", || pool.get(&mut last, theirs + 2).is_ok());
        assert_eq!(&last, b"c");
    });
}

#[test]
fn a_put_that_has_left_does_not_time_out() {
    check_put_outlasts_a_stop(false);
}

#[test]
fn a_put_that_has_left_outlasts_the_timeout_of_another_copy() {
    check_put_outlasts_a_stop(true);
}

/// Breaks this process's TCP connections: those with the store, or all others.
fn break_connections(group: &Group, with_store: bool) {
    let store: SocketAddr = group.store().url().trim_start_matches("tcp://").parse().unwrap();
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        // SAFETY: one that has been closed meanwhile only makes the calls fail.
        let fd =
            unsafe { BorrowedFd::borrow_raw(entry.unwrap().file_name().to_str().unwrap().parse().unwrap()) };
        let ends = [getsockname(fd).ok(), getpeername(fd).ok().flatten()];
        let ends = ends.map(|end| end.and_then(|end| SocketAddr::try_from(end).ok()));
        if !ends.contains(&None) && ends.contains(&Some(store)) == with_store {
            let _ = shutdown(fd, Shutdown::Both);
        }
    }
}

fn a_rank_loses_a_store_that_lives(transport: Transport) {
    Site::new(transport, Host).run(PAIR, |group| {
        let (pool, lost) = (joined(&group, Host, 1), group.store().watch_lost_ranks().unwrap());
        let segment = group.segment(SegmentId(0), Host, 8).unwrap();
        let parts = [Rank(0), Rank(1)].map(|rank| pool.address(Host, rank).unwrap());
        let pids = pids(&group);
        pool.put(parts[next(&group).0 as usize], b"a").and(group.barrier()).unwrap();
        if group.rank() == Rank(0) {
            assert_eq!(lost.next_rank(PATIENCE), Ok(Rank(1)));
            return await_states(pids[1], "ZX");
        }
        let own = pool.local(Host).unwrap();
        break_connections(&group, true);
        wait_until("it knows that it is no member", || pool.members().is_empty());
        let in_segment = || segment.copy(Transfer::put(segment.base(), b"b"));
        wait_until("it has left the segment too", || in_segment().is_err());
        for outcome in [pool.put(parts[0], b"b"), pool.get(&mut [0], parts[1]), pool.join(), in_segment()] {
            assert_fails(outcome, Status::NotConnected, "lost its connection to the store");
        }
        // SAFETY: the share stays where it is until the rank leaves.
        assert_eq!(unsafe { own.read() }, b'a');
    });
}

#[test]
fn a_rank_that_has_lost_a_living_store_is_no_member_over_shm() {
    a_rank_loses_a_store_that_lives(Transport::Shm);
}

#[test]
fn a_rank_that_has_lost_a_living_store_is_no_member_over_tcp() {
    a_rank_loses_a_store_that_lives(Transport::Tcp);
}

/// The store is stopped, so that it cannot be the one to tell.
#[test]
fn a_copy_with_a_dead_neighbour_fails_at_once() {
    Site::new(Transport::Shm, Host).run(TRIO, |group| {
        let (pool, segment) = (joined(&group, Host, 1), group.segment(SegmentId(0), Host, 8).unwrap());
        let (pids, theirs) = (pids(&group), pool.address(Host, Rank(2)).unwrap());
        pool.put(theirs, b"a").and(group.barrier()).unwrap();
        match group.rank() {
            Rank(0) => return drop(group.store().get("done", PATIENCE).unwrap()),
            Rank(1) => {}
            _ => {
                segment.words(Rank(1)).unwrap()[0].store(1, SeqCst);
                wait_until("the store has stopped", || segment.words(Rank(2)).unwrap()[0].load(SeqCst) == 1);
                die();
            }
        }
        wait_until("rank 2 has left the barrier", || segment.words(Rank(1)).unwrap()[0].load(SeqCst) == 1);
        stop(pids[0]);
        // SAFETY: the bytes are static.
        unsafe { pool.start(&[Transfer::put(theirs, b"b")]) }.unwrap();
        segment.words(Rank(2)).unwrap()[0].store(1, SeqCst);
        await_states(pids[2], "ZX");
        let (waited, members) = (pool.wait(), pool.members());
        kill_process(pids[0], Signal::CONT).unwrap();
        assert_fails(waited, Status::NotConnected, "rank 2 has left or died");
        assert_eq!(members, [Rank(0), Rank(1)]);
        assert_fails(pool.put(theirs, b"c"), Status::NotConnected, "rank 2");
        assert_fails(segment.can_reach(Rank(2)), Status::NotConnected, "rank 2");
        let _ = group.store().set("done", b"");
    });
}

#[test]
fn a_broken_connection_fails_its_own_copies_and_no_later_ones() {
    Site::new(Transport::Tcp, Host).run(PAIR, |group| {
        let pool = joined(&group, Host, 1);
        let theirs = pool.address(Host, next(&group)).unwrap();
        group.barrier().unwrap();
        for round in (1..3).filter(|_| group.rank() == Rank(0)) {
            pool.put(theirs, b"a").unwrap();
            let unconfirmed = pool.scope(|scope| {
                scope.start([Transfer::put(theirs + 1, b"b")]).unwrap();
                break_connections(&group, false);
                wait_until("copies work again", || pool.put(theirs + 2, &[round]).is_ok());
                // A put on the new connection must not vouch for the one on the old.
                scope.start([Transfer::put(theirs + 3, b"c")]).unwrap();
                Ok(())
            });
            assert_fails(unconfirmed, Status::NotConnected, "the connection to rank 1 has ended");
            assert_eq!(read(&pool, theirs + 2, 2), [round, b'c']);
        }
        group.barrier().unwrap();
    });
}

#[test]
fn a_forked_child_is_refused_and_harms_nothing() {
    Site::new(Transport::Shm, Host).run(PAIR, |group| {
        let pool = joined(&group, Host, 1);
        let theirs = pool.address(Host, next(&group)).unwrap();
        group.barrier().and(pool.put(theirs, &pattern(100, 1))).unwrap();
        // SAFETY: the child needs no lock but the allocator's, which libc makes safe.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            let results = [pool.put(theirs, b"a"), pool.leave(), pool.join(), group.barrier()];
            let are_refused = results
                .into_iter()
                .all(|result| result.is_err_and(|error| error.to_string().contains("fork")));
            drop((pool, group));
            std::process::exit(i32::from(!are_refused));
        };
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        group.barrier().unwrap();
        assert_eq!(read(&pool, theirs, 100), pattern(100, 1));
        group.barrier().unwrap();
    });
}

#[test]
fn nothing_is_kept_of_a_member_that_has_left() {
    Site::new(Transport::Shm, Host).run(PAIR, |group| {
        const SHARE: usize = 14 << 20;
        let shares_mapped = || {
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            let ranges = maps.lines().filter(|line| line.contains("rucx-heap")).map(|line| {
                let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
                ends.next().unwrap().abs_diff(ends.next().unwrap())
            });
            ranges.sum::<usize>() / SHARE
        };
        let pool = joined(&group, Host, SHARE);
        group.barrier().unwrap();
        read(&pool, pool.address(Host, next(&group)).unwrap(), 1);
        assert_eq!(shares_mapped(), 2);
        group.barrier().unwrap();
        if group.rank() == Rank(1) {
            pool.leave().unwrap();
        }
        group.barrier().unwrap();
        assert_eq!(shares_mapped(), 1 - group.rank().0 as usize);
    });
}

#[test]
#[ignore = "takes a minute"]
fn a_rank_whose_host_is_cut_off_is_given_up() {
    Site::new(Transport::Tcp, Host).run(PAIR, |group| {
        let (pool, lost) = (joined(&group, Host, 1), group.store().watch_lost_ranks().unwrap());
        let theirs = pool.address(Host, next(&group)).unwrap();
        group.barrier().and(pool.put(theirs, b"a")).and(group.barrier()).unwrap();
        if group.rank() == Rank(1) {
            run(Command::new("ip").args(["link", "set", rucx_tests::Host::DEVICE, "down"]));
            return assert_fails(lost.next_rank(PATIENCE), Status::NotConnected, "is lost");
        }
        assert_eq!(lost.next_rank(PATIENCE), Ok(Rank(1)));
        assert_fails(pool.put(theirs, b"a"), Status::NotConnected, "rank 1 is not a member");
    });
}

/// Keep-alive does not run while data waits, as here it does at both ends.
#[test]
#[ignore = "takes a minute"]
fn a_host_that_is_cut_off_is_given_up_while_data_waits_for_it() {
    Site::new(Transport::Tcp, Host).run(PAIR, |group| {
        let (pool, store) = (joined(&group, Host, 1), group.store());
        let (lost, _news) = (store.watch_lost_ranks().unwrap(), store.watch("news").unwrap());
        group
            .barrier()
            .and(pool.put(pool.address(Host, next(&group)).unwrap(), b"a"))
            .and(group.barrier())
            .unwrap();
        if group.rank() == Rank(1) {
            run(Command::new("ip").args(["link", "set", rucx_tests::Host::DEVICE, "down"]));
            return assert_fails(store.set("key", b"a"), Status::NotConnected, "is lost");
        }
        let is_lost = |_| store.add("news", 1).is_ok() && lost.next_rank(PATIENCE / 100) == Ok(Rank(1));
        assert!((0..100).any(is_lost));
    });
}
