//! The kernel's part in the lock. A sleeper that nobody wakes shows as a deadlock.

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use loom::sync::atomic::{self, Ordering};
pub use loom::sync::atomic::{AtomicUsize, fence};
use loom::sync::{Condvar, Mutex};

/// A futex.
#[derive(Default)]
pub struct AtomicU32 {
    word: atomic::AtomicU32,
    queue: Mutex<()>,
    sleepers: Condvar,
}

impl AtomicU32 {
    pub fn new(value: u32) -> AtomicU32 {
        AtomicU32 { word: atomic::AtomicU32::new(value), ..AtomicU32::default() }
    }
}

impl Deref for AtomicU32 {
    type Target = atomic::AtomicU32;

    fn deref(&self) -> &atomic::AtomicU32 {
        &self.word
    }
}

thread_local! {
    /// All of a model's threads run on one real thread.
    pub static HAS_MEMBARRIER: Cell<bool> = const { Cell::new(false) };
}

/// A light and a heavy barrier together are two full fences. With no `membarrier`, a light one orders nothing.
pub fn is_zero_after_light_barrier(word: &AtomicU32) -> bool {
    if HAS_MEMBARRIER.get() {
        fence(Ordering::SeqCst);
    }
    word.load(Ordering::Acquire) == 0
}

pub fn sleep_while_equal(flag: &AtomicU32, value: u32, _: Option<Duration>) {
    let queue = flag.queue.lock().unwrap();
    if flag.load(Ordering::Relaxed) == value {
        drop(flag.sleepers.wait(queue));
    }
}

pub fn wake(flag: &AtomicU32) {
    let _queue = flag.queue.lock().unwrap();
    flag.sleepers.notify_one();
}
