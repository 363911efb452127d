//! Locks whose waiters only the kernel lists.
//!
//! A table of waiters in the process, such as `parking_lot` keeps, would reach a forked child locked, or with the
//! entries of threads that are gone. ThreadSanitizer cannot follow these locks; it can follow [`crate::sync`]'s.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{PoisonError, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use lock_api::{RawMutex, RawMutexTimed};
use rustix::thread::futex::{self, Flags};

/// Excludes other threads.
pub type Mutex<T> = lock_api::Mutex<FutexMutex, T>;
/// A hold on a [`Mutex`].
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, FutexMutex, T>;

const FREE: u32 = 0;
const LOCKED: u32 = 1;
/// Locked, and somebody may be asleep.
const AWAITED: u32 = 2;
/// The same, and for longer than [`FAIR_WAIT`].
const OVERDUE: u32 = 3;
/// Free, but only for a thread that has slept.
const HANDED_OVER: u32 = 4;

/// A thread that progresses in a loop would otherwise take the lock back each time, before a sleeper has woken.
const FAIR_WAIT: Duration = Duration::from_micros(500);
/// A waiter looks so many times before it sleeps. After the first few it yields, since the holder may need its core.
const LOOKS: u32 = 10;
const SPINNING_LOOKS: u32 = 3;

/// May return early.
fn sleep_while_equal(word: &AtomicU32, value: u32, deadline: Option<Instant>) {
    let limit = deadline.and_then(|end| end.saturating_duration_since(Instant::now()).try_into().ok());
    let _ = futex::wait(word, Flags::PRIVATE, value, limit.as_ref());
}

/// False if nobody was asleep.
fn wake(word: &AtomicU32, most: u32) -> bool {
    futex::wake(word, Flags::PRIVATE, most).is_ok_and(|woken| woken > 0)
}

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// The raw mutex under [`Mutex`].
pub struct FutexMutex(AtomicU32);

impl FutexMutex {
    #[inline(always)]
    fn take(&self, from: u32, to: u32) -> bool {
        self.0.compare_exchange(from, to, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait(&self) {
        self.wait_until(None);
    }

    /// Tries for it a few times, unless others are asleep. It is then left as `mark`.
    fn linger(&self, mark: u32) -> bool {
        for look in 1..=LOOKS {
            match self.0.load(Relaxed) {
                FREE if self.take(FREE, mark) => return true,
                FREE | LOCKED if look <= SPINNING_LOOKS => {
                    (0..1 << look).for_each(|_| std::hint::spin_loop())
                }
                FREE | LOCKED => std::thread::yield_now(),
                _ => break,
            }
        }
        false
    }

    #[cold]
    fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let (start, mut has_slept) = (Instant::now(), false);
        loop {
            // A thread that has slept may have had the wake-up that others wait for.
            if self.linger(if has_slept { AWAITED } else { LOCKED }) {
                return true;
            }
            let seen = self.0.load(Relaxed);
            if seen == FREE || seen == HANDED_OVER && has_slept {
                if self.take(seen, AWAITED) {
                    return true;
                }
                continue;
            }
            // Even a thread that gives up leaves its mark, since it may have had the wake-up that others wait for.
            let marked = seen.max(if start.elapsed() < FAIR_WAIT { AWAITED } else { OVERDUE });
            if self.0.compare_exchange(seen, marked, Relaxed, Relaxed).is_err() {
                continue;
            }
            if has_passed(deadline) {
                return false;
            }
            sleep_while_equal(&self.0, marked, deadline);
            has_slept = true;
        }
    }

    #[cold]
    fn unlock_and_wake(&self) {
        if self.0.compare_exchange(OVERDUE, HANDED_OVER, Release, Relaxed).is_err() {
            self.0.store(FREE, Release);
        } else if wake(&self.0, 1) || self.0.compare_exchange(HANDED_OVER, FREE, Release, Relaxed).is_err() {
            return;
        }
        wake(&self.0, 1);
    }
}

// SAFETY: a thread gets it only by an acquiring exchange from one of the two free states, and only its holder goes back
// to those, with a release.
unsafe impl RawMutex for FutexMutex {
    #[allow(clippy::declare_interior_mutable_const, reason = "the trait asks for it")]
    const INIT: Self = FutexMutex(AtomicU32::new(FREE));
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.take(FREE, LOCKED)
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.compare_exchange(LOCKED, FREE, Release, Relaxed).is_err() {
            self.unlock_and_wake();
        }
    }
}

// SAFETY: as above.
unsafe impl RawMutexTimed for FutexMutex {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, patience: Duration) -> bool {
        self.try_lock() || self.wait_until(Instant::now().checked_add(patience))
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        self.try_lock() || self.wait_until(Some(deadline))
    }
}

/// A condition variable. What its waiters look at must change under their mutex.
#[derive(Debug, Default)]
pub struct Condvar {
    notices: AtomicU32,
    /// Spares a notice its system call while nobody waits.
    waiters: AtomicU32,
}

impl Condvar {
    /// Wakes every waiter.
    #[inline]
    pub fn notify_all(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.notices.fetch_add(1, Relaxed);
            wake(&self.notices, i32::MAX as u32);
        }
    }

    /// Waits, with the mutex let go, while `is_due` holds, and for at most `patience`.
    pub fn wait_while<R: RawMutex, T>(
        &self,
        guard: &mut lock_api::MutexGuard<'_, R, T>,
        is_due: impl Fn(&T) -> bool,
        patience: Option<Duration>,
    ) {
        let deadline = patience.and_then(|patience| Instant::now().checked_add(patience));
        while is_due(guard) && !has_passed(deadline) {
            self.waiters.fetch_add(1, Relaxed);
            let seen = self.notices.load(Relaxed);
            lock_api::MutexGuard::unlocked(guard, || sleep_while_equal(&self.notices, seen, deadline));
            self.waiters.fetch_sub(1, Relaxed);
        }
    }
}

/// The standard library's lock for many readers, without its poisoning.
#[derive(Debug, Default)]
pub struct RwLock<T>(std::sync::RwLock<T>);

impl<T> RwLock<T> {
    /// Waits until no thread writes.
    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until no thread reads or writes.
    #[inline]
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{scope, sleep, yield_now};

    use super::*;

    /// Some hold it for long enough to make others overdue, and some of those give up.
    #[test]
    fn no_update_or_wake_up_is_lost_among_threads_that_wait_and_threads_that_give_up() {
        let count = Mutex::new(0);
        let add = |thread: u32| {
            for turn in 0..300 {
                let patience = FAIR_WAIT * (turn % 4);
                let timed = (thread % 2 == 1).then(|| count.try_lock_for(patience)).flatten();
                let mut count = timed.unwrap_or_else(|| count.lock());
                let seen = *count;
                if turn % 16 == thread {
                    sleep(FAIR_WAIT * 2);
                }
                *count = seen + 1;
            }
        };
        scope(|threads| (0..6).for_each(|thread| _ = threads.spawn(move || add(thread))));
        assert_eq!(count.try_lock().as_deref(), Some(&1800));
    }

    #[test]
    fn a_waiter_that_has_given_up_is_not_handed_the_lock() {
        let mutex = Mutex::new(());
        let held = mutex.lock();
        assert!(mutex.try_lock_for(FAIR_WAIT * 4).is_none());
        drop(held);
        assert!(mutex.try_lock().is_some());
    }

    #[test]
    fn a_thread_that_locks_again_at_once_lets_a_waiter_in() {
        let has_entered = Mutex::new(false);
        let mut held = has_entered.lock();
        scope(|threads| {
            threads.spawn(|| *has_entered.lock() = true);
            while !*held {
                sleep(FAIR_WAIT);
                MutexGuard::unlocked(&mut held, || {});
            }
        });
        assert!(*held);
    }

    #[test]
    fn a_notice_wakes_every_waiter_and_a_wait_with_none_ends_with_its_patience() {
        let (is_raised, changed) = (Mutex::new(false), Condvar::default());
        let wait = |patience| {
            let mut is_raised = is_raised.lock();
            changed.wait_while(&mut is_raised, |is_raised| !is_raised, patience);
            *is_raised
        };
        assert!(!wait(Some(FAIR_WAIT)));
        scope(|threads| {
            let waiters = [None, Some(Duration::MAX)].map(|patience| threads.spawn(move || wait(patience)));
            while changed.waiters.load(Relaxed) < 2 {
                yield_now();
            }
            *is_raised.lock() = true;
            changed.notify_all();
            assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [true; 2]);
        });
    }
}
