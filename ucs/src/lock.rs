//! A lock biased to one side: the owner pays plain stores, a visitor pays `membarrier`.
//!
//! What its holder logs is held back until it is released, and a panic under it ends the process.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::panicking;
use std::time::{Duration, Instant};

use crate::fork::{Epoch, PerProcess};
#[cfg(not(loom))]
use crate::{end_process, log, sync, tsan};
use platform::{AtomicU32, heavy, light, sleep_while_set, wake};
use sync::{Mutex, MutexGuard};

/// The bits of [`Flags::visitor`]. The second is the owner's own note, kept where leaving looks anyway.
const VISITING: u32 = 1;
const OWNER_HAS_LOGGED: u32 = 2;
/// Set for good if there is a [`Flags::stand_in`], which sends every owner down the slow path to it.
const HAS_STAND_IN: u32 = 4;

/// Every lock. It is how a thread that logs learns that it owns one, so that owning needs no thread-local.
static LOCKS: PerProcess<Mutex<Vec<Listed>>> = PerProcess::new(Mutex::default);

#[derive(PartialEq)]
struct Listed(NonNull<Flags>);

// SAFETY: it stands for a shared reference, and the flags are atomics.
unsafe impl Send for Listed {}

/// True if this thread owns a lock, which will then call [`log::hand_over`] as it is released.
pub(crate) fn note_logging() -> bool {
    let locks = LOCKS.get().lock();
    // SAFETY: a lock leaves the list before its flags are freed.
    let mut all = locks.iter().map(|listed| unsafe { listed.0.as_ref() });
    let owned =
        all.find(|flags| flags.owner.load(Acquire) != 0 && flags.thread.load(Relaxed) == this_thread());
    owned.map(|flags| flags.visitor.fetch_or(OWNER_HAS_LOGGED, Relaxed)).is_some()
}

/// Tells living threads apart. In a shared library, a thread-local would cost a call.
#[inline(always)]
fn this_thread() -> usize {
    let thread: usize;
    // SAFETY: by the ABI, the thread's control block begins with its own address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(pure, nomem, nostack, preserves_flags));
    }
    // SAFETY: it only reads the thread's register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) thread, options(pure, nomem, nostack, preserves_flags));
    }
    // SAFETY: it has no preconditions.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    unsafe {
        thread = libc::pthread_self() as usize;
    }
    thread
}

/// The two flags of Dekker's protocol, apart from what they guard so that it can be model-checked.
#[derive(Default)]
struct Flags {
    owner: AtomicU32,
    visitor: AtomicU32,
    /// The thread that last raised `owner`.
    thread: AtomicUsize,
    /// Does the excluding under ThreadSanitizer.
    stand_in: Option<tsan::StandIn>,
}

impl Flags {
    fn new() -> Flags {
        let flags = Flags { stand_in: tsan::StandIn::if_needed(), ..Flags::default() };
        if flags.stand_in.is_some() {
            flags.visitor.store(HAS_STAND_IN, Relaxed);
        }
        flags
    }

    #[inline(always)]
    fn owner_tries(&self) -> bool {
        self.thread.store(this_thread(), Relaxed);
        self.owner.store(1, Release);
        light();
        self.visitor.load(Acquire) == 0
    }

    /// Lets the visitor go first, since the owner may otherwise never leave a gap.
    #[cold]
    fn owner_waits(&self) {
        if let Some(stand_in) = &self.stand_in {
            return stand_in.owner_enters();
        }
        loop {
            self.owner.store(0, Release);
            self.owner_has_left();
            sleep_while_set(&self.visitor, None);
            if self.owner_tries() {
                return;
            }
        }
    }

    /// Unless it `may_call`, it leaves the owner's note, which sends the next owner through `owner_waits`.
    #[inline(always)]
    fn owner_leaves(&self, may_call: bool) {
        self.owner.store(0, Release);
        light();
        if self.visitor.load(Relaxed) != 0 {
            if may_call { self.owner_has_left() } else { wake(&self.owner) }
        }
    }

    /// By its ABI it never unwinds, which its callers would have to prepare for.
    #[cold]
    #[inline(never)]
    extern "C" fn owner_has_left(&self) {
        match &self.stand_in {
            // SAFETY: with a stand-in, this is called only as an owner that has entered leaves.
            Some(stand_in) => unsafe { stand_in.owner_leaves() },
            None => wake(&self.owner),
        }
        if self.visitor.load(Relaxed) & OWNER_HAS_LOGGED != 0 {
            self.visitor.fetch_and(!OWNER_HAS_LOGGED, Relaxed);
            log::hand_over();
        }
    }

    fn visitor_enters(&self, deadline: Instant) -> bool {
        if let Some(stand_in) = &self.stand_in {
            return stand_in.visitor_enters(deadline);
        }
        self.visitor.fetch_or(VISITING, Relaxed);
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
        if let Some(stand_in) = &self.stand_in {
            // SAFETY: with a stand-in, this is called only as a visitor that has entered leaves.
            return unsafe { stand_in.visitor_leaves() };
        }
        self.visitor.fetch_and(!VISITING, Release);
        wake(&self.visitor);
    }
}

/// Guards a worker's state. The owner is the application's side, on whichever thread it calls from.
pub struct BiasedLock<T>(Arc<Inner<T>>);

/// It stays where it is, for the sake of [`LOCKS`].
struct Inner<T> {
    flags: Flags,
    epoch: Epoch,
    visitors: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: one guard exists at a time: visitors exclude each other by the mutex, owners by the
// contract of `own`, and the two sides by `Flags`.
unsafe impl<T: Send> Sync for Inner<T> {}

impl<T> BiasedLock<T> {
    /// A free lock.
    pub fn new(value: T) -> BiasedLock<T> {
        let inner = Arc::new(Inner {
            flags: Flags::new(),
            epoch: Epoch::now(),
            visitors: Mutex::new(()),
            value: UnsafeCell::new(value),
        });
        LOCKS.get().lock().push(Listed(NonNull::from(&inner.flags)));
        BiasedLock(inner)
    }

    /// True in a forked child, where neither side gets the lock.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        !self.0.epoch.is_current()
    }

    /// Locks as the owner. `None` in a forked child.
    ///
    /// # Safety
    /// No other `OwnerGuard` of this lock may be alive, and earlier ones must happen before this call.
    #[inline(always)]
    pub unsafe fn own(&self) -> Option<OwnerGuard<'_, T>> {
        let lock = &*self.0;
        if !lock.epoch.is_current() {
            return None;
        }
        if !lock.flags.owner_tries() {
            lock.flags.owner_waits();
        }
        Some(OwnerGuard(lock))
    }

    /// [`BiasedLock::own`], but `None` too if that would wait. With no call to come back from, it costs less.
    /// What is logged under it comes out at the next `own`, and until then it gives `None`.
    ///
    /// # Safety
    /// As for `own`.
    #[inline(always)]
    pub unsafe fn try_own(&self) -> Option<OwnerGuard<'_, T, false>> {
        let lock = &*self.0;
        if !lock.epoch.is_current() {
            return None;
        }
        if !lock.flags.owner_tries() {
            lock.flags.owner_leaves(false);
            return None;
        }
        Some(OwnerGuard(lock))
    }

    /// Locks from any other thread, unless that takes longer than `patience`.
    pub fn visit(&self, patience: Duration) -> Option<VisitorGuard<'_, T>> {
        if self.is_inherited() {
            return None;
        }
        let (lock, deadline) = (&*self.0, Instant::now() + patience);
        let deferral = log::Deferral::begin();
        let turn = lock.visitors.try_lock_until(deadline)?;
        let guard = || VisitorGuard {
            lock,
            was_panicking: panicking(),
            _checking: tsan::Checking::on(),
            _turn: turn,
            _deferral: deferral,
        };
        lock.flags.visitor_enters(deadline).then(guard)
    }
}

impl<T> Drop for BiasedLock<T> {
    fn drop(&mut self) {
        if let Some(stand_in) = &self.0.flags.stand_in {
            stand_in.follow_all();
        }
        LOCKS.get().lock().retain(|listed| *listed != Listed(NonNull::from(&self.0.flags)));
    }
}

/// The owner's hold on a [`BiasedLock`].
pub struct OwnerGuard<'a, T, const MAY_CALL: bool = true>(&'a Inner<T>);

/// A visitor's hold on a [`BiasedLock`]. The owner may be asleep behind it: be brief.
pub struct VisitorGuard<'a, T> {
    lock: &'a Inner<T>,
    was_panicking: bool,
    _checking: tsan::Checking,
    _turn: MutexGuard<'a, ()>,
    _deferral: log::Deferral,
}

impl<T, const MAY_CALL: bool> OwnerGuard<'_, T, MAY_CALL> {
    /// Releases the lock. Unlike a drop, this is always inlined, and is right for a call that a destructor makes
    /// while the program is panicking.
    #[inline(always)]
    pub fn leave(self) {
        std::mem::ManuallyDrop::new(self).0.flags.owner_leaves(MAY_CALL);
    }
}

impl<T, const MAY_CALL: bool> Drop for OwnerGuard<'_, T, MAY_CALL> {
    fn drop(&mut self) {
        if panicking() {
            damaged();
        }
        self.0.flags.owner_leaves(MAY_CALL);
    }
}

impl<T> Drop for VisitorGuard<'_, T> {
    fn drop(&mut self) {
        if panicking() && !self.was_panicking {
            damaged();
        }
        self.lock.flags.visitor_leaves();
    }
}

/// The lock stays held, so that no other thread uses what was left half changed.
#[cold]
fn damaged() -> ! {
    end_process("internal error: a panic has left a worker's state damaged")
}

macro_rules! guard {
    ($guard:ident, $lock:tt $(, $flag:ident)?) => {
        impl<T $(, const $flag: bool)?> Deref for $guard<'_, T $(, $flag)?> {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                // SAFETY: this is the only guard alive.
                unsafe { &*self.$lock.value.get() }
            }
        }

        impl<T $(, const $flag: bool)?> DerefMut for $guard<'_, T $(, $flag)?> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: this is the only guard alive, and it is borrowed mutably.
                unsafe { &mut *self.$lock.value.get() }
            }
        }
    };
}

guard!(OwnerGuard, 0, MAY_CALL);
guard!(VisitorGuard, lock);

#[cfg(not(loom))]
mod platform {
    pub use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use rustix::thread::futex;

    pub use crate::barrier::{heavy, light};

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
use {
    crate::platform,
    rucx_ucs::{end_process, log, sync, tsan},
};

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
