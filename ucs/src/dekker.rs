//! Dekker's protocol between a lock's owner and one remote thread. It is apart from what it guards, so that
//! `tests/models` can compile this file against a model checker.
//!
//! Each side raises its own word and then reads the other's. All that is unusual is a bit of the word that the owner
//! reads, so that the owner's usual case is one store and one test on the way in, and the same on the way out.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use platform::{AtomicU32, AtomicUsize, fence, is_zero_after_light_barrier, sleep_while_equal, wake};

/// A remote thread holds the lock, or waits for it.
const REMOTE: u32 = 1;
/// `membarrier` is refused, so the owner has to fence.
const FENCED: u32 = 1 << 1;
/// The lock came through a fork.
const INHERITED: u32 = 1 << 2;
/// The owner has logged since it entered.
const LOGGED: u32 = 1 << 3;

/// Far longer than a processor keeps a store to itself.
const STORES_DRAIN_IN: Duration = Duration::from_millis(1);

/// The words of one lock.
#[derive(Default)]
#[repr(C)] // With `attention` first, its address costs no instruction.
pub struct Flags {
    /// Any bit here sends the owner down its slow path.
    attention: AtomicU32,
    /// Counts the times that the owner has made way. The remote thread sleeps on it.
    releases: AtomicU32,
    /// The thread that holds or wants the lock as its owner, or 0.
    owner: AtomicUsize,
}

impl Flags {
    /// Makes it a free lock. The owner of one that `is_fenced` always takes the slow path.
    pub fn reset(&self, is_fenced: bool) {
        self.owner.store(0, Relaxed);
        self.attention.store(if is_fenced { FENCED } else { 0 }, Relaxed);
    }

    /// If false, [`Flags::finish_entering`] must follow.
    #[inline(always)]
    pub fn owner_enters(&self, thread: usize) -> bool {
        self.owner.store(thread, Release);
        is_zero_after_light_barrier(&self.attention)
    }

    /// If false, [`Flags::finish_leaving`] must follow.
    #[inline(always)]
    pub fn owner_leaves(&self) -> bool {
        self.owner.store(0, Release);
        is_zero_after_light_barrier(&self.attention)
    }

    /// Whether the owner's last call was to enter.
    pub fn is_owner_entering(&self) -> bool {
        self.owner.load(Relaxed) != 0
    }

    /// Lets a remote thread go first, since the owner may otherwise never leave a gap.
    pub fn finish_entering(&self) {
        let thread = self.owner.load(Relaxed);
        loop {
            fence(SeqCst);
            let attention = self.attention.load(Acquire);
            if attention & REMOTE == 0 {
                return;
            }
            self.owner.store(0, Release);
            self.wake_remote();
            sleep_while_equal(&self.attention, attention, None);
            self.owner.store(thread, Release);
        }
    }

    /// Wakes a remote thread that waits.
    pub fn finish_leaving(&self) {
        fence(SeqCst);
        if self.attention.load(Relaxed) & REMOTE != 0 {
            self.wake_remote();
        }
    }

    fn wake_remote(&self) {
        self.releases.fetch_add(1, Release);
        wake(&self.releases);
    }

    /// False if the owner is still inside at the `deadline`. `heavy_barrier` says whether it worked.
    pub fn remote_enters(&self, deadline: Instant, heavy_barrier: fn() -> bool) -> bool {
        let is_fenced = self.attention.fetch_or(REMOTE, Relaxed) & FENCED != 0;
        fence(SeqCst);
        if !is_fenced && !heavy_barrier() {
            // A filter was installed after the lock was made. An owner may have entered without a fence just now.
            self.attention.fetch_or(FENCED, SeqCst);
            std::thread::sleep(STORES_DRAIN_IN);
        }
        loop {
            let releases = self.releases.load(Acquire);
            if self.owner.load(Acquire) == 0 {
                return true;
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                self.remote_leaves();
                return false;
            };
            sleep_while_equal(&self.releases, releases, Some(left));
        }
    }

    /// Wakes an owner that waits.
    pub fn remote_leaves(&self) {
        self.attention.fetch_and(!REMOTE, Release);
        wake(&self.attention);
    }

    /// It is async-signal-safe.
    pub fn mark_inherited(&self) {
        self.attention.fetch_or(INHERITED, Relaxed);
    }

    /// True after [`Flags::mark_inherited`].
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.attention.load(Relaxed) & INHERITED != 0
    }

    /// If `thread` is inside as the owner, notes that it has logged, and returns true.
    pub fn note_logging(&self, thread: usize) -> bool {
        let is_owner = self.owner.load(Relaxed) == thread && !self.is_inherited();
        if is_owner {
            self.attention.fetch_or(LOGGED, Relaxed);
        }
        is_owner
    }

    /// Takes the note of [`Flags::note_logging`].
    pub fn take_logged(&self) -> bool {
        self.attention.load(Relaxed) & LOGGED != 0 && self.attention.fetch_and(!LOGGED, Relaxed) != 0
    }
}

#[cfg(not(loom))]
mod platform {
    pub use std::sync::atomic::{AtomicU32, AtomicUsize, fence};
    use std::time::Duration;

    use rustix::thread::futex;

    pub use crate::sys::is_zero_after_light_barrier;

    /// May return early. The loser sleeps because both sides may share a core.
    pub fn sleep_while_equal(word: &AtomicU32, value: u32, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let _ = futex::wait(word, futex::Flags::PRIVATE, value, limit.as_ref());
    }

    pub fn wake(word: &AtomicU32) {
        let _ = futex::wake(word, futex::Flags::PRIVATE, 1);
    }
}

#[cfg(loom)]
use crate::platform;
