//! What the modelled files take from the rest of rucx and from the kernel. A sleeper that nobody wakes shows as a deadlock.

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use loom::sync::atomic::{self, Ordering};
pub use loom::sync::atomic::{AtomicU64, AtomicUsize, fence};
use loom::sync::{Condvar, Mutex, MutexGuard};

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

pub fn is_available() -> bool {
    HAS_MEMBARRIER.get()
}

/// The fence that goes before it does its work.
pub fn heavy() -> bool {
    HAS_MEMBARRIER.get()
}

/// Whether ThreadSanitizer is.
pub fn is_present() -> bool {
    false
}

pub fn seldom() {}

loom::thread_local!(pub static THREAD: Cell<usize> = Cell::new(1));

pub fn this_thread() -> usize {
    THREAD.with(Cell::get)
}

/// No model locks it twice.
pub struct ReentrantMutex<T>(Mutex<T>);
pub type ReentrantMutexGuard<'a, T> = MutexGuard<'a, T>;

impl<T> ReentrantMutex<T> {
    pub fn new(value: T) -> ReentrantMutex<T> {
        ReentrantMutex(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}
