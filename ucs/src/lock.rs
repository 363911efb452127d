//! A lock biased to one side: the owner pays plain stores, a visitor pays `membarrier`.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::fork::Epoch;
use platform::{AtomicU32, heavy, light, sleep_while_set, wake};

/// The two flags of Dekker's protocol, apart from what they guard so that it can be model-checked.
#[derive(Default)]
struct Flags {
    owner: AtomicU32,
    visitor: AtomicU32,
}

impl Flags {
    #[inline(always)]
    fn owner_tries(&self) -> bool {
        self.owner.store(1, Relaxed);
        light();
        self.visitor.load(Acquire) == 0
    }

    /// Lets the visitor go first, since the owner may otherwise never leave a gap.
    #[cold]
    fn owner_waits(&self) {
        loop {
            self.owner.store(0, Release);
            wake(&self.owner);
            sleep_while_set(&self.visitor, None);
            if self.owner_tries() {
                return;
            }
        }
    }

    #[inline(always)]
    fn owner_leaves(&self) {
        self.owner.store(0, Release);
        light();
        if self.visitor.load(Relaxed) != 0 {
            wake(&self.owner);
        }
    }

    fn visitor_enters(&self, deadline: Instant) -> bool {
        self.visitor.store(1, Relaxed);
        heavy();
        while self.owner.load(Acquire) != 0 {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                self.visitor_leaves();
                return false;
            };
            sleep_while_set(&self.owner, Some(left));
        }
        true
    }

    fn visitor_leaves(&self) {
        self.visitor.store(0, Release);
        wake(&self.visitor);
    }
}

/// Guards a worker's state. The owner is the application's side, on whichever thread it calls from.
pub struct BiasedLock<T> {
    flags: Flags,
    epoch: Epoch,
    visitors: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: one guard exists at a time: visitors exclude each other by the mutex, owners by the
// contract of `own`, and the two sides by `Flags`.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// A free lock.
    pub fn new(value: T) -> BiasedLock<T> {
        BiasedLock {
            flags: Flags::default(),
            epoch: Epoch::now(),
            visitors: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    /// True in a forked child, where neither side gets the lock.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        !self.epoch.is_current()
    }

    /// Locks as the owner. `None` in a forked child.
    ///
    /// # Safety
    /// No other `OwnerGuard` of this lock may be alive, and earlier ones must happen before this call.
    #[inline(always)]
    pub unsafe fn own(&self) -> Option<OwnerGuard<'_, T>> {
        if self.is_inherited() {
            return None;
        }
        if !self.flags.owner_tries() {
            self.flags.owner_waits();
        }
        Some(OwnerGuard(self))
    }

    /// [`BiasedLock::own`], but `None` too if that would wait. With no call to come back from, it costs less.
    ///
    /// # Safety
    /// As for `own`.
    #[inline(always)]
    pub unsafe fn try_own(&self) -> Option<OwnerGuard<'_, T>> {
        if self.is_inherited() {
            return None;
        }
        if !self.flags.owner_tries() {
            self.flags.owner_leaves();
            return None;
        }
        Some(OwnerGuard(self))
    }

    /// Locks from any other thread, unless that takes longer than `patience`.
    pub fn visit(&self, patience: Duration) -> Option<VisitorGuard<'_, T>> {
        if self.is_inherited() {
            return None;
        }
        let deadline = Instant::now() + patience;
        let turn = self.visitors.try_lock_until(deadline)?;
        self.flags.visitor_enters(deadline).then(|| VisitorGuard { lock: self, _turn: turn })
    }
}

/// The owner's hold on a [`BiasedLock`].
pub struct OwnerGuard<'a, T>(&'a BiasedLock<T>);

/// A visitor's hold on a [`BiasedLock`]. The owner may be asleep behind it: be brief.
pub struct VisitorGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    _turn: MutexGuard<'a, ()>,
}

impl<T> OwnerGuard<'_, T> {
    /// Drops it. Unlike a drop, this is always inlined.
    #[inline(always)]
    pub fn leave(self) {
        std::mem::ManuallyDrop::new(self).0.flags.owner_leaves();
    }
}

macro_rules! guard {
    ($guard:ident, $lock:tt, $leave:ident) => {
        impl<T> Deref for $guard<'_, T> {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                // SAFETY: this is the only guard alive.
                unsafe { &*self.$lock.value.get() }
            }
        }

        impl<T> DerefMut for $guard<'_, T> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: this is the only guard alive, and it is borrowed mutably.
                unsafe { &mut *self.$lock.value.get() }
            }
        }

        impl<T> Drop for $guard<'_, T> {
            #[inline(always)]
            fn drop(&mut self) {
                self.$lock.flags.$leave();
            }
        }
    };
}

guard!(OwnerGuard, 0, owner_leaves);
guard!(VisitorGuard, lock, visitor_leaves);

#[cfg(not(loom))]
mod platform {
    pub use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use rustix::thread::futex;

    pub use crate::barrier::light;

    pub fn heavy() {
        crate::barrier::heavy(crate::barrier::Scope::Process);
    }

    /// May return early. The loser sleeps because both sides may share a core.
    pub fn sleep_while_set(flag: &AtomicU32, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let _ = futex::wait(flag, futex::Flags::PRIVATE, 1, limit.as_ref());
    }

    #[cold]
    pub fn wake(flag: &AtomicU32) {
        let _ = futex::wake(flag, futex::Flags::PRIVATE, 1);
    }
}

// `tests/models` compiles this file with a platform of its own.
#[cfg(loom)]
use crate::platform;

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn no_update_is_lost_between_a_spinning_owner_and_a_visitor() {
        crate::barrier::prepare();
        let (lock, done) = (BiasedLock::new(0u64), AtomicBool::new(false));
        let mut owned = 0;
        std::thread::scope(|threads| {
            threads.spawn(|| {
                for _ in 0..500 {
                    let mut count = lock.visit(Duration::from_secs(60)).unwrap();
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
        assert_eq!(*lock.visit(Duration::from_secs(60)).unwrap(), owned + 500);
    }

    #[test]
    fn an_owner_that_only_tries_leaves_the_lock_free() {
        let lock = BiasedLock::new(());
        // SAFETY: this thread is the only owner.
        let owns = || unsafe { lock.try_own() }.is_some();
        let visit = lock.visit(Duration::ZERO).unwrap();
        assert!(!owns());
        drop(visit);
        assert!(lock.visit(Duration::ZERO).is_some());
        assert!(owns());
    }

    #[test]
    fn a_visitor_gives_up_on_an_owner_that_stays() {
        let lock = BiasedLock::new(());
        // SAFETY: this thread is the only owner.
        let held = unsafe { lock.own() };
        assert!(lock.visit(Duration::from_millis(5)).is_none());
        drop(held);
        assert!(lock.visit(Duration::from_secs(60)).is_some());
    }
}
