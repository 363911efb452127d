//! Mutexes, with ThreadSanitizer told of each hand-over.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
// The loom models compile `turns` with another one under this name.
pub(crate) use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use lock_api::{GetThreadId, RawMutex, RawMutexTimed};

use crate::futex::FutexMutex;
use crate::sys::this_thread;
use crate::tsan;

/// Excludes other threads.
pub type Mutex<T> = lock_api::Mutex<AnnotatedMutex, T>;
/// A hold on a [`Mutex`].
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, AnnotatedMutex, T>;
/// A mutex that its holder may lock again.
pub(crate) type ReentrantMutex<T> = lock_api::ReentrantMutex<AnnotatedMutex, ThisThread, T>;
/// A hold on a [`ReentrantMutex`].
pub(crate) type ReentrantMutexGuard<'a, T> = lock_api::ReentrantMutexGuard<'a, AnnotatedMutex, ThisThread, T>;

/// The raw mutex under those.
pub struct AnnotatedMutex(FutexMutex);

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

/// Tells the holders of a [`ReentrantMutex`] apart.
pub(crate) struct ThisThread;

// SAFETY: no two living threads have the same number.
unsafe impl GetThreadId for ThisThread {
    const INIT: Self = ThisThread;

    #[inline]
    fn nonzero_thread_id(&self) -> NonZeroUsize {
        // SAFETY: it is an address.
        unsafe { NonZeroUsize::new_unchecked(this_thread()) }
    }
}
