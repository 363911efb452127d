//! A lock biased to one side: the owner pays plain stores, and a remote thread pays `membarrier`.
//!
//! What its holder logs is held back until it is released, and a panic under it ends the process.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::thread::panicking;
use std::time::{Duration, Instant};

use crate::lock_list::ListedFlags;
use crate::sync::{Mutex, MutexGuard};
use crate::sys::this_thread;
use crate::{barrier, end_process, log, tsan};

/// Guards a worker's state. The owner is the application's side, on whichever thread it calls from.
#[repr(C)] // The slow path's argument is then the lock's own address.
pub struct BiasedLock<T> {
    raw: RawLock,
    value: UnsafeCell<T>,
}

// SAFETY: one guard exists at a time: remote threads exclude each other by the mutex, owners by the
// contract of `own`, and the two sides by the flags.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// A free lock. Its owner fences unless [`barrier::prepare`] has succeeded.
    pub fn new(value: T) -> BiasedLock<T> {
        BiasedLock { raw: RawLock::new(), value: UnsafeCell::new(value) }
    }

    /// True in a forked child, where neither side gets the lock.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.raw.flags.is_inherited()
    }

    /// Locks as the owner. `None` in a forked child.
    ///
    /// # Safety
    /// No other `OwnerGuard` of this lock may be alive, and earlier ones must happen before this call.
    #[inline(always)]
    pub unsafe fn own(&self) -> Option<OwnerGuard<'_, T>> {
        if self.raw.flags.owner_enters(this_thread()) || self.raw.call_slow_path() {
            Some(OwnerGuard { lock: self })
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
        let turn = self.raw.remote_turn.try_lock_until(deadline)?;
        let has_entered = match &self.raw.stand_in {
            Some(stand_in) => stand_in.remote_enters(deadline),
            None => self.raw.flags.remote_enters(deadline, barrier::heavy),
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

/// The part that does not depend on what is guarded.
struct RawLock {
    flags: ListedFlags,
    remote_turn: Mutex<()>,
    /// Does the excluding under ThreadSanitizer, which knows it by its address.
    stand_in: Option<Box<tsan::StandIn>>,
}

impl RawLock {
    fn new() -> RawLock {
        let stand_in = tsan::StandIn::if_needed().map(Box::new);
        // The stand-in is on the slow path, which a fenced lock always takes.
        let flags = ListedFlags::new(stand_in.is_some() || !barrier::is_available());
        RawLock { flags, remote_turn: Mutex::new(()), stand_in }
    }

    #[inline(always)]
    fn owner_leaves(&self) {
        if !self.flags.owner_leaves() {
            self.call_slow_path();
        }
    }

    /// Finishes the owner's entering or leaving. False in a forked child. By its ABI it never unwinds.
    #[cold]
    #[inline(never)]
    extern "C" fn slow_path(&self) -> bool {
        if self.flags.is_inherited() {
            return false;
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
        true
    }

    #[cfg(any(not(target_arch = "x86_64"), miri))]
    #[inline(always)]
    fn call_slow_path(&self) -> bool {
        self.slow_path()
    }

    /// An ordinary call, however rare, makes its caller keep its arguments in registers that it must first save. This
    /// one changes no general register but `r11`.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    #[cold]
    #[inline(always)]
    fn call_slow_path(&self) -> bool {
        macro_rules! trampoline {
            ($($saved:literal)*; $($restored:literal)*) => {
                std::arch::naked_asm!(
                    ".cfi_startproc",
                    $(concat!("push ", $saved), ".cfi_adjust_cfa_offset 8",)*
                    "mov rdi, r11",
                    "call {}",
                    "movzx r11d, al",
                    $(concat!("pop ", $restored), ".cfi_adjust_cfa_offset -8",)*
                    "ret",
                    ".cfi_endproc",
                    sym RawLock::slow_path,
                )
            };
        }
        /// An odd number of pushes aligns the stack, which is all that `rbx` is there for.
        #[unsafe(naked)]
        unsafe extern "C" fn trampoline() {
            trampoline!(
                "rax" "rcx" "rdx" "rsi" "rdi" "r8" "r9" "r10" "rbx";
                "rbx" "r10" "r9" "r8" "rdi" "rsi" "rdx" "rcx" "rax"
            )
        }
        let result: usize;
        macro_rules! call_clobbering {
            ($($register:tt)*) => {
                std::arch::asm!("call {}", sym trampoline, inout("r11") std::ptr::from_ref(self) => result, $(out($register) _,)*)
            };
        }
        // SAFETY: the trampoline calls `slow_path` by the C ABI. Of the registers which that may change, it restores
        // the general ones, and the others are listed here.
        unsafe {
            call_clobbering!(
                "xmm0" "xmm1" "xmm2" "xmm3" "xmm4" "xmm5" "xmm6" "xmm7" "xmm8" "xmm9" "xmm10" "xmm11" "xmm12" "xmm13"
                "xmm14" "xmm15" "xmm16" "xmm17" "xmm18" "xmm19" "xmm20" "xmm21" "xmm22" "xmm23" "xmm24" "xmm25"
                "xmm26" "xmm27" "xmm28" "xmm29" "xmm30" "xmm31" "k0" "k1" "k2" "k3" "k4" "k5" "k6" "k7"
                "mm0" "mm1" "mm2" "mm3" "mm4" "mm5" "mm6" "mm7"
                "st(0)" "st(1)" "st(2)" "st(3)" "st(4)" "st(5)" "st(6)" "st(7)"
                "tmm0" "tmm1" "tmm2" "tmm3" "tmm4" "tmm5" "tmm6" "tmm7"
            );
        }
        result != 0
    }
}

impl Drop for RawLock {
    fn drop(&mut self) {
        if let Some(stand_in) = &self.stand_in {
            stand_in.follow_all();
        }
    }
}

/// The owner's hold on a [`BiasedLock`].
pub struct OwnerGuard<'a, T> {
    lock: &'a BiasedLock<T>,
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
    /// Releases the lock. Unlike a drop, this is always inlined, and is right for a call that a destructor makes
    /// while the program is panicking.
    #[inline(always)]
    pub fn leave(self) {
        ManuallyDrop::new(self).lock.raw.owner_leaves();
    }
}

impl<T> Drop for OwnerGuard<'_, T> {
    fn drop(&mut self) {
        if panicking() {
            damaged();
        }
        self.lock.raw.owner_leaves();
    }
}

impl<T> Drop for RemoteGuard<'_, T> {
    fn drop(&mut self) {
        if panicking() && !self.was_panicking {
            damaged();
        }
        match &self.lock.raw.stand_in {
            // SAFETY: this guard entered it.
            Some(stand_in) => unsafe { stand_in.remote_leaves() },
            None => self.lock.raw.flags.remote_leaves(),
        }
    }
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
        lock.raw.flags.reset(false);
        assert!(lock.raw.flags.remote_enters(Instant::now(), || false));
        lock.raw.flags.remote_leaves();
        assert!(!lock.raw.flags.owner_leaves(), "the owner still skips its fence");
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
