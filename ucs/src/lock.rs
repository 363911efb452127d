//! A lock biased to one side: the owner pays plain stores, and a remote thread pays `membarrier`.
//!
//! What its holder logs is held back until it is released, and a panic under it ends the process.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::thread::panicking;
use std::time::{Duration, Instant};

use crate::lock_list::{Entry, Listed};
use crate::rare::{RareCall, call_rarely, seldom};
use crate::sync::{Mutex, MutexGuard};
use crate::sys::this_thread;
use crate::{barrier, end_process, log, tsan};

/// Guards a worker's state. The owner is the application's side, on whichever thread it calls from.
pub struct BiasedLock<T> {
    entry: Listed,
    remote_turn: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: one guard exists at a time: remote threads exclude each other by the mutex, owners by the
// contract of `own`, and the two sides by the flags.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// A free lock. Its owner fences unless [`barrier::prepare`] has succeeded.
    pub fn new(value: T) -> BiasedLock<T> {
        BiasedLock {
            entry: Listed::new(!barrier::is_available()),
            remote_turn: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    /// True in a forked child, where neither side gets the lock.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.entry.flags.is_inherited()
    }

    /// Locks as the owner. `None` in a forked child.
    ///
    /// # Safety
    /// No other `OwnerGuard` of this lock may be alive, and earlier ones must happen before this call.
    #[inline(always)]
    pub unsafe fn own(&self) -> Option<OwnerGuard<'_, T>> {
        let entry = &*self.entry;
        if entry.flags.owner_enters(this_thread()) || call_rarely(entry) != 0 {
            Some(OwnerGuard { lock: self, entry })
        } else {
            None
        }
    }

    /// Locks from any other thread, unless that takes longer than `patience`.
    pub fn lock_remote(&self, patience: Duration) -> Option<RemoteGuard<'_, T>> {
        if self.is_inherited() {
            return None;
        }
        let deadline = Instant::now() + patience;
        let deferral = log::Deferral::begin();
        let turn = self.remote_turn.try_lock_until(deadline)?;
        let has_entered = match &self.entry.stand_in {
            Some(stand_in) => stand_in.remote_enters(deadline),
            None => self.entry.flags.remote_enters(deadline, barrier::heavy),
        };
        has_entered.then(|| RemoteGuard {
            lock: self,
            was_panicking: panicking(),
            _checking: tsan::Checking::on(),
            _turn: turn,
            _deferral: deferral,
        })
    }
}

impl RareCall for Entry {
    /// Finishes the owner's entering or leaving. Zero in a forked child.
    #[cold]
    extern "C" fn call(&self) -> usize {
        if self.flags.is_inherited() {
            return 0;
        }
        let is_entering = self.flags.is_owner_entering();
        match &self.stand_in {
            None if is_entering => self.flags.finish_entering(),
            None => self.flags.finish_leaving(),
            Some(stand_in) if is_entering => stand_in.owner_enters(),
            // SAFETY: only a guard leaves, and its owner entered through the arm above.
            Some(stand_in) => unsafe { stand_in.owner_leaves() },
        }
        if !is_entering && self.flags.take_logged() {
            log::hand_over();
        }
        1
    }
}

/// The owner's hold on a [`BiasedLock`].
pub struct OwnerGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// The lock's own, which need then not be loaded again.
    entry: &'a Entry,
}

/// A remote thread's hold on a [`BiasedLock`]. The owner may be asleep behind it: be brief.
pub struct RemoteGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    was_panicking: bool,
    _checking: tsan::Checking,
    _turn: MutexGuard<'a, ()>,
    _deferral: log::Deferral,
}

impl<T> OwnerGuard<'_, T> {
    /// Runs `call` on the value, and releases the lock. Unlike a drop, this keeps the guard out of memory, and is right
    /// for a call that a destructor makes while the program is panicking.
    #[inline(always)]
    pub fn leave_after<R>(self, call: impl FnOnce(&mut T) -> R) -> R {
        let mut guard = ManuallyDrop::new(self);
        let result = ending_on_panic(
            #[inline(always)]
            || call(&mut guard),
        );
        guard.release();
        result
    }

    /// The same for a call that seldom gives `None`. Each result has its own way out, so neither is tested twice.
    #[inline(always)]
    pub fn leave_after_try<R>(self, call: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let mut guard = ManuallyDrop::new(self);
        let Some(result) = ending_on_panic(
            #[inline(always)]
            || call(&mut guard),
        ) else {
            seldom();
            guard.release();
            return None;
        };
        guard.release();
        Some(result)
    }

    #[inline(always)]
    fn release(&self) {
        if !self.entry.flags.owner_leaves() {
            call_rarely(self.entry);
        }
    }
}

impl<T> Drop for OwnerGuard<'_, T> {
    fn drop(&mut self) {
        if panicking() {
            damaged();
        }
        self.release();
    }
}

impl<T> Drop for RemoteGuard<'_, T> {
    fn drop(&mut self) {
        if panicking() && !self.was_panicking {
            damaged();
        }
        match &self.lock.entry.stand_in {
            // SAFETY: this guard entered it.
            Some(stand_in) => unsafe { stand_in.remote_leaves() },
            None => self.lock.entry.flags.remote_leaves(),
        }
    }
}

#[inline(always)]
fn ending_on_panic<R>(call: impl FnOnce() -> R) -> R {
    struct Unwinding;

    impl Drop for Unwinding {
        fn drop(&mut self) {
            damaged();
        }
    }

    let unwinding = Unwinding;
    let result = call();
    std::mem::forget(unwinding);
    result
}

/// The lock stays held, so that no other thread uses what was left half changed.
#[cold]
fn damaged() -> ! {
    end_process("internal error: a panic has left a worker's state damaged")
}

macro_rules! guard {
    ($guard:ident) => {
        impl<T> Deref for $guard<'_, T> {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                // SAFETY: this is the only guard alive.
                unsafe { &*self.lock.value.get() }
            }
        }

        impl<T> DerefMut for $guard<'_, T> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: this is the only guard alive, and it is borrowed mutably.
                unsafe { &mut *self.lock.value.get() }
            }
        }
    };
}

guard!(OwnerGuard);
guard!(RemoteGuard);

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Release};

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn assert_no_update_is_lost(lock: &BiasedLock<u64>) {
        let (done, mut owned) = (AtomicBool::new(false), 0);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                for _ in 0..500 {
                    let mut count = lock.lock_remote(LONG).unwrap();
                    let before = std::hint::black_box(*count);
                    std::thread::yield_now();
                    *count = before + 1;
                }
                done.store(true, Release);
            });
            while !done.load(Acquire) {
                // SAFETY: this thread is the only owner.
                *unsafe { lock.own() }.unwrap() += 1;
                owned += 1;
            }
        });
        assert_eq!(*lock.lock_remote(LONG).unwrap(), owned + 500);
    }

    #[test]
    fn no_update_is_lost_between_a_spinning_owner_and_a_remote_thread() {
        barrier::prepare();
        assert_no_update_is_lost(&BiasedLock::new(0));
    }

    #[test]
    fn a_lock_falls_back_to_fences_when_the_barrier_is_refused_later() {
        let lock = BiasedLock::new(0);
        lock.entry.flags.reset(false);
        assert!(lock.entry.flags.remote_enters(Instant::now(), || false));
        lock.entry.flags.remote_leaves();
        assert!(!lock.entry.flags.owner_leaves(), "the owner still skips its fence");
        assert_no_update_is_lost(&lock);
    }

    #[test]
    fn a_remote_thread_gives_up_on_an_owner_that_stays() {
        let lock = BiasedLock::new(());
        // SAFETY: this thread is the only owner.
        let held = unsafe { lock.own() };
        assert!(lock.lock_remote(Duration::from_millis(5)).is_none());
        drop(held);
        assert!(lock.lock_remote(LONG).is_some());
    }

    #[test]
    fn a_forked_child_gets_only_the_locks_that_it_makes() {
        barrier::prepare();
        let (free, held) = (BiasedLock::new(()), BiasedLock::new(()));
        drop(BiasedLock::new(()));
        let _remote = held.lock_remote(LONG).unwrap();
        // SAFETY: this thread is the only owner.
        let sides = |lock: &BiasedLock<()>| [unsafe { lock.own() }.is_some(), !lock.is_inherited()];
        // SAFETY: the child takes no lock that another thread may hold, and ends without unwinding.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let seen = [&free, &held, &BiasedLock::new(())].map(sides);
                let is_right =
                    seen == [[false; 2], [false; 2], [true; 2]] && free.lock_remote(LONG).is_none();
                libc::_exit((!is_right).into());
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        assert_eq!(sides(&free), [true; 2]);
    }
}
