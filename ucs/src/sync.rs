//! `parking_lot`'s mutexes, with ThreadSanitizer told of each hand-over.
#![allow(unsafe_code)]

use std::sync::PoisonError;
// The loom models compile `turns` with another one under this name.
pub(crate) use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use parking_lot::RawThreadId;
use parking_lot::lock_api::{self, RawMutex, RawMutexTimed};

use crate::tsan;

/// Excludes other threads.
pub type Mutex<T> = lock_api::Mutex<AnnotatedMutex, T>;
/// A hold on a [`Mutex`].
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, AnnotatedMutex, T>;
/// A mutex that its holder may lock again.
pub(crate) type ReentrantMutex<T> = lock_api::ReentrantMutex<AnnotatedMutex, RawThreadId, T>;
/// A hold on a [`ReentrantMutex`].
pub(crate) type ReentrantMutexGuard<'a, T> =
    lock_api::ReentrantMutexGuard<'a, AnnotatedMutex, RawThreadId, T>;

/// The raw mutex under those.
pub struct AnnotatedMutex(parking_lot::RawMutex);

impl AnnotatedMutex {
    #[inline(always)]
    fn acquire_if(&self, is_locked: bool) -> bool {
        if is_locked {
            tsan::acquire(self);
        }
        is_locked
    }
}

// SAFETY: it locks and unlocks exactly as the mutex inside does.
unsafe impl RawMutex for AnnotatedMutex {
    #[allow(clippy::declare_interior_mutable_const, reason = "the trait asks for it")]
    const INIT: Self = AnnotatedMutex(RawMutex::INIT);
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        self.0.lock();
        tsan::acquire(self);
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.acquire_if(self.0.try_lock())
    }

    #[inline]
    unsafe fn unlock(&self) {
        tsan::release(self);
        // SAFETY: the caller holds the lock.
        unsafe { self.0.unlock() }
    }
}

// SAFETY: as above.
unsafe impl RawMutexTimed for AnnotatedMutex {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, patience: Duration) -> bool {
        self.acquire_if(self.0.try_lock_for(patience))
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        self.acquire_if(self.0.try_lock_until(deadline))
    }
}

/// A condition variable for a [`Mutex`].
///
/// It is not `parking_lot`'s, which lists its waiters in a global table. A forked child would inherit the entry of a
/// thread that always waits, and the entry's memory would go to the child's next thread.
#[derive(Default)]
pub struct Condvar {
    /// Held from before a waiter lets go of its mutex until it sleeps, so that it misses no notice.
    turn: std::sync::Mutex<()>,
    changed: std::sync::Condvar,
}

impl Condvar {
    /// Wakes every waiter.
    pub fn notify_all(&self) {
        let _turn = self.turn.lock();
        self.changed.notify_all();
    }

    /// Waits, with the mutex let go, while `is_due` holds, and for at most `patience`.
    pub fn wait_while<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        is_due: impl Fn(&T) -> bool,
        patience: Option<Duration>,
    ) {
        let deadline = patience.map(|patience| Instant::now() + patience);
        while is_due(guard) && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
            MutexGuard::unlocked(guard, move || match deadline {
                Some(deadline) => {
                    drop(self.changed.wait_timeout(turn, deadline.saturating_duration_since(Instant::now())))
                }
                None => drop(self.changed.wait(turn)),
            });
        }
    }
}
