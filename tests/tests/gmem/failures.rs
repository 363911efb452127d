//! Ranks that die, stop or fork, and stores that go.
#![allow(unsafe_code)]

use std::fs;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::time::Duration;

use rucx_gmem::Memory::Host;
use rucx_gmem::{Group, Options, Rank, Status, Transfer};
use rucx_tests::{Transport, run, wait_until};
use rustix::net::{Shutdown, getpeername, getsockname, shutdown};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::in_process::*;
use crate::scenarios::{joined, next, pattern, read};
use crate::site::{Cast, PAIR, PATIENCE, Site, die};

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

#[test]
fn a_copy_to_a_stopped_rank_times_out_and_works_once_it_runs() {
    Site::new(Transport::Tcp, Host).run(PAIR, |patient| {
        // A second group, so that only the copies are in a hurry.
        let url = patient.store().url().replace(":7700", ":7701");
        let options = Options::new(url).size(2).rank(patient.rank());
        let timeout = if patient.rank() == Rank(0) { Duration::from_millis(500) } else { PATIENCE };
        let pool = joined(&Group::connect(options.timeout(timeout)).unwrap(), Host, 32 << 20);
        let pids = patient.allgather(&getpid().as_raw_pid().to_ne_bytes()).unwrap();
        if patient.rank() == Rank(0) {
            let pid = Pid::from_raw(i32::from_ne_bytes(pids[4..].try_into().unwrap())).unwrap();
            let (theirs, mut bytes) = (pool.address(Host, Rank(1)).unwrap(), vec![1; 32 << 20]);
            wait_until("a copy works", || pool.put(theirs, b"a").is_ok());
            kill_process(pid, Signal::STOP).unwrap();
            let is_stopped = |task: fs::DirEntry| {
                fs::read_to_string(task.path().join("status")).unwrap().contains("State:\tT")
            };
            wait_until("it has stopped", || {
                fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(is_stopped)
            });
            let (mut bystander, mut blocking) = ([0], Ok(()));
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
        }
        patient.barrier().unwrap();
    });
}

/// Breaks this process's TCP connections, but for those with the store.
fn break_connections(group: &Group) {
    let store: SocketAddr = group.store().url().trim_start_matches("tcp://").parse().unwrap();
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        // SAFETY: one that has been closed meanwhile only makes the calls fail.
        let fd =
            unsafe { BorrowedFd::borrow_raw(entry.unwrap().file_name().to_str().unwrap().parse().unwrap()) };
        let ends = [getsockname(fd).ok(), getpeername(fd).ok().flatten()];
        if ends
            .into_iter()
            .all(|end| end.and_then(|end| SocketAddr::try_from(end).ok()).is_some_and(|end| end != store))
        {
            let _ = shutdown(fd, Shutdown::Both);
        }
    }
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
                break_connections(&group);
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
