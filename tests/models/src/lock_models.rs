//! The protocol of the biased lock, and the turns of many threads that stand on it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use loom::cell::UnsafeCell;
use loom::thread;

use crate::dekker::Flags;
use crate::platform::{HAS_MEMBARRIER, THREAD};
use crate::turns::Turns;

/// loom reports any two of these that are not ordered.
fn add_one(count: &UnsafeCell<u32>) -> u32 {
    // SAFETY: the caller holds the lock.
    count.with_mut(|count| unsafe {
        *count += 1;
        *count
    })
}

fn add_as_owner((flags, count): &(Flags, UnsafeCell<u32>)) -> u32 {
    if !flags.owner_enters(1) {
        assert!(flags.is_owner_entering());
        flags.finish_entering();
    }
    let sum = add_one(count);
    if !flags.owner_leaves() {
        assert!(!flags.is_owner_entering());
        flags.finish_leaving();
    }
    sum
}

fn add_as_remote((flags, count): &(Flags, UnsafeCell<u32>)) {
    assert!(flags.remote_enters(Instant::now() + Duration::from_secs(3600), || HAS_MEMBARRIER.get()));
    add_one(count);
    flags.remote_leaves();
}

fn both_sides_add_twice() {
    #[expect(clippy::arc_with_non_send_sync, reason = "the flags guard the cell")]
    let lock = Arc::new((Flags::default(), UnsafeCell::new(0)));
    lock.0.reset(!HAS_MEMBARRIER.get());
    let shared = lock.clone();
    let remote = thread::spawn(move || (0..2).for_each(|_| add_as_remote(&shared)));
    add_as_owner(&lock);
    add_as_owner(&lock);
    remote.join().unwrap();
    assert_eq!(add_as_owner(&lock), 5);
}

#[test]
fn the_owner_and_a_remote_thread_exclude_and_wake_each_other() {
    HAS_MEMBARRIER.set(true);
    crate::check(both_sides_add_twice);
}

#[test]
fn they_do_so_by_fences_where_membarrier_is_refused() {
    HAS_MEMBARRIER.set(false);
    crate::check(both_sides_add_twice);
}

/// Here a thread's first turn earns it a seat, and after that seat is closed, two turns running do.
#[test]
fn two_threads_exclude_each_other_while_each_earns_a_seat_and_loses_it() {
    HAS_MEMBARRIER.set(true);
    crate::check(|| {
        #[expect(clippy::arc_with_non_send_sync, reason = "the turns guard the cell")]
        let lock = Arc::new((Turns::default(), UnsafeCell::new(0)));
        let add = |(turns, count): &(Turns, UnsafeCell<u32>)| {
            let _turn = turns.take();
            add_one(count)
        };
        add(&lock);
        assert!(lock.0.take_if_favoured().is_some());
        let shared = lock.clone();
        let other = thread::spawn(move || {
            THREAD.with(|thread| thread.set(2));
            (0..3).for_each(|_| _ = add(&shared));
        });
        add(&lock);
        add(&lock);
        other.join().unwrap();
        assert_eq!(add(&lock), 7);
    });
}
