//! What keeps a forked child from harming its parent or hiding its death.
//!
//! The child closes every descriptor that rucx holds and moves to a new [`Epoch`]. Handles made in
//! an earlier epoch are inert, and process-wide state starts afresh.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Linux's default ceiling. A child would not close a descriptor with a higher number.
pub(crate) const MAX_DESCRIPTORS: usize = 1 << 20;
/// A bit for each descriptor. The child's handler may take no lock.
static HELD: [AtomicU64; MAX_DESCRIPTORS / 64] = [const { AtomicU64::new(0) }; MAX_DESCRIPTORS / 64];
static HELD_WORDS: AtomicUsize = AtomicUsize::new(0);

/// The stretch of a process's life between two forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(u32);

impl Epoch {
    /// The present epoch.
    pub fn now() -> Epoch {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| call_in_each_child(in_child));
        Epoch(FORKS.load(Relaxed))
    }

    /// False in a child that was forked since.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// Has `handler` run in every child that is forked from now on. It may take no lock, and may not allocate.
pub(crate) fn call_in_each_child(handler: extern "C" fn()) {
    // SAFETY: the C library forgets the handlers of an object that is unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in HELD.iter().enumerate().take(HELD_WORDS.load(Relaxed)) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: an `Fd` owns this number, and will not close it again in the new epoch.
            unsafe { libc::close((index * 64 + bit) as i32) };
        }
    }
}

/// Owns a descriptor (a file, a socket) that a forked child closes at once.
#[derive(Debug)]
pub struct Fd<T: AsFd = OwnedFd> {
    inner: ManuallyDrop<T>,
    epoch: Epoch,
}

impl<T: AsFd> Fd<T> {
    /// Takes over `inner`, which must be close-on-exec.
    pub fn new(inner: T) -> Fd<T> {
        let fd = Fd { inner: ManuallyDrop::new(inner), epoch: Epoch::now() };
        if let Some((index, bit)) = fd.place() {
            HELD_WORDS.fetch_max(index + 1, Relaxed);
            HELD[index].fetch_or(bit, Relaxed);
        }
        fd
    }

    /// True in a forked child, where the descriptor is closed and must not be used.
    pub fn is_inherited(&self) -> bool {
        !self.epoch.is_current()
    }

    fn place(&self) -> Option<(usize, u64)> {
        let number = self.inner.as_fd().as_raw_fd() as usize;
        (number / 64 < HELD.len()).then_some((number / 64, 1 << (number % 64)))
    }
}

impl<T: AsFd> Deref for Fd<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for Fd<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: AsFd> Drop for Fd<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        if let Some((index, bit)) = self.place() {
            HELD[index].fetch_and(!bit, Relaxed);
        }
        // SAFETY: this is the only place that drops `inner`.
        unsafe { ManuallyDrop::drop(&mut self.inner) }
    }
}

/// A static that is made on first use, and made again in a forked child.
///
/// The parent's value is leaked there, since a thread that no longer exists may hold its locks.
pub struct PerProcess<T> {
    value: AtomicPtr<(Epoch, T)>,
    make: fn() -> T,
    shared: PhantomData<T>,
}

impl<T: Send + Sync> PerProcess<T> {
    /// Racing threads may each call `make`; all values but one are dropped.
    pub const fn new(make: fn() -> T) -> PerProcess<T> {
        PerProcess { value: AtomicPtr::new(ptr::null_mut()), make, shared: PhantomData }
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let seen = self.value.load(Acquire);
            // SAFETY: a published box is never freed.
            if let Some((epoch, value)) = unsafe { seen.as_ref() }
                && epoch.is_current()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Epoch::now(), (self.make)())));
            if self.value.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: `fresh` came from `Box::into_raw` and was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// A static list that only grows. It has no lock, so a child's handler may walk it whatever the parent was doing.
pub(crate) struct GrowingList<T: 'static>(AtomicPtr<Link<T>>);

struct Link<T: 'static> {
    value: T,
    next: AtomicPtr<Link<T>>,
}

impl<T: Sync> GrowingList<T> {
    pub const fn new() -> GrowingList<T> {
        GrowingList(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn push(&self, value: T) -> &'static T {
        let link: &Link<T> = Box::leak(Box::new(Link { value, next: AtomicPtr::default() }));
        let _ = self.0.fetch_update(AcqRel, Acquire, |first| {
            link.next.store(first, Relaxed);
            Some(ptr::from_ref(link).cast_mut())
        });
        &link.value
    }

    pub fn iter(&self) -> impl Iterator<Item = &'static T> {
        // SAFETY: a link is complete before it is published, and is never freed.
        let follow = |link: &AtomicPtr<Link<T>>| unsafe { link.load(Acquire).as_ref::<'static>() };
        std::iter::successors(follow(&self.0), move |link| follow(&link.next)).map(|link| &link.value)
    }
}
