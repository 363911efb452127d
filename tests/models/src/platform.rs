//! The kernel's part in the lock. A sleeper that nobody wakes shows as a deadlock.

use std::ops::Deref;
use std::time::Duration;

use loom::sync::atomic::{self, Ordering, fence};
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

/// A light and a heavy barrier together are two full fences.
pub fn light() {
    fence(Ordering::SeqCst);
}

pub use light as heavy;

pub fn sleep_while_set(flag: &AtomicU32, _: Option<Duration>) {
    let queue = flag.queue.lock().unwrap();
    if flag.load(Ordering::Relaxed) != 0 {
        drop(flag.sleepers.wait(queue));
    }
}

pub fn wake(flag: &AtomicU32) {
    let _queue = flag.queue.lock().unwrap();
    flag.sleepers.notify_one();
}
