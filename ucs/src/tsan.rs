//! Telling ThreadSanitizer of our synchronisation, in a program that was built with it.
//!
//! It sees this library's calls of `malloc`, `free` and `memcpy`, but none of the atomics that order them. Its
//! functions are weak symbols here, so without it each call below costs one test of a pointer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::marker::PhantomData;
use std::ptr;
use std::time::Instant;

use lock_api::{RawMutex, RawMutexTimed};

use crate::futex::FutexMutex;

/// The function of this name and type, if the program has it. Stable Rust has no weak `extern`.
macro_rules! weak {
    ($name:literal: $type:ty) => {{
        let function: Option<$type>;
        // SAFETY: it reads an entry of the global offset table, which the loader has set to the function or to null.
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        unsafe {
            let address: *const ();
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("mov {}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                out(reg) address, options(pure, nomem, nostack, preserves_flags),
            );
            function = std::mem::transmute::<*const (), Option<$type>>(address);
        }
        // SAFETY: as above.
        #[cfg(all(target_arch = "aarch64", not(miri)))]
        unsafe {
            let address: *const ();
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address, options(pure, nomem, nostack, preserves_flags),
            );
            function = std::mem::transmute::<*const (), Option<$type>>(address);
        }
        #[cfg(any(not(any(target_arch = "x86_64", target_arch = "aarch64")), miri))]
        {
            function = None;
        }
        function
    }};
}

/// Takes an address, which it uses only as a name.
type Ordering = extern "C" fn(*const ());
/// Takes a file and a line, which it does not use.
type Annotation = extern "C" fn(*const c_char, c_int);

/// Whether the program was built with ThreadSanitizer.
#[inline(always)]
pub fn is_present() -> bool {
    weak!("__tsan_acquire": Ordering).is_some()
}

/// What this thread has done so far happens before whatever follows a later [`acquire`] of `object`.
#[inline(always)]
pub fn release<T>(object: *const T) {
    if let Some(release) = weak!("__tsan_release": Ordering) {
        call(release, object.cast());
    }
}

/// See [`release`].
#[inline(always)]
pub fn acquire<T>(object: *const T) {
    if let Some(acquire) = weak!("__tsan_acquire": Ordering) {
        call(acquire, object.cast());
    }
}

/// Marks its callers' branch as unlikely, so that only that saves registers.
#[cold]
#[inline(always)]
fn call(function: Ordering, object: *const ()) {
    function(object);
}

/// While it lives, it decides whether this thread's accesses are checked. They nest.
#[must_use]
pub struct Checking {
    was_checked: bool,
    _thread: PhantomData<*const ()>,
}

impl Checking {
    /// For accesses whose order cannot be told: by a reference count, or by what a peer has been sent.
    #[inline(always)]
    pub fn off() -> Checking {
        Checking::set(false)
    }

    /// Undoes an enclosing [`Checking::off`].
    #[inline(always)]
    pub fn on() -> Checking {
        Checking::set(true)
    }

    #[inline(always)]
    fn set(is_checked: bool) -> Checking {
        Checking { was_checked: !is_present() || replace_checked(is_checked), _thread: PhantomData }
    }
}

impl Drop for Checking {
    #[inline(always)]
    fn drop(&mut self) {
        if is_present() {
            replace_checked(self.was_checked);
        }
    }
}

#[cold]
#[inline(never)]
fn replace_checked(is_checked: bool) -> bool {
    thread_local!(static IS_CHECKED: Cell<bool> = const { Cell::new(true) });
    let was_checked = IS_CHECKED.replace(is_checked);
    // These cover reads too.
    let change = match (was_checked, is_checked) {
        (true, false) => weak!("AnnotateIgnoreWritesBegin": Annotation),
        (false, true) => weak!("AnnotateIgnoreWritesEnd": Annotation),
        _ => None,
    };
    if let Some(change) = change {
        change(ptr::null(), 0);
    }
    was_checked
}

/// Stands in for a biased lock, whose owner would have to pay for telling.
///
/// It does not order one owner after another. That is the program's duty, and a lapse must still be reported.
pub struct StandIn {
    mutex: FutexMutex,
    /// Only their addresses are used.
    left_by_owner: u8,
    left_by_remote: u8,
}

impl StandIn {
    /// `None` without ThreadSanitizer.
    pub fn if_needed() -> Option<StandIn> {
        is_present().then_some(StandIn { mutex: RawMutex::INIT, left_by_owner: 0, left_by_remote: 0 })
    }

    /// Waits for a remote thread to leave.
    pub fn owner_enters(&self) {
        self.mutex.lock();
        acquire(&self.left_by_remote);
    }

    /// False if it is still held at the `deadline`.
    pub fn remote_enters(&self, deadline: Instant) -> bool {
        let has_entered = self.mutex.try_lock_until(deadline);
        if has_entered {
            self.follow_all();
        }
        has_entered
    }

    /// # Safety
    /// The owner must have entered.
    pub unsafe fn owner_leaves(&self) {
        release(&self.left_by_owner);
        // SAFETY: the caller's promise.
        unsafe { self.mutex.unlock() }
    }

    /// # Safety
    /// This remote thread must have entered.
    pub unsafe fn remote_leaves(&self) {
        release(&self.left_by_remote);
        // SAFETY: the caller's promise.
        unsafe { self.mutex.unlock() }
    }

    /// Orders this thread after everybody who has held it.
    pub fn follow_all(&self) {
        acquire(&self.left_by_owner);
        acquire(&self.left_by_remote);
    }
}
