//! What rucx needs of the processor, the loader and the C library, and no crate offers safely.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_long};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::{io, ptr, slice};

use nix::sys::signal::{SigSet, Signal};
use rustix::event::epoll::Event;

/// How long to wait for an event, in the kernel's terms.
#[derive(Clone, Copy)]
pub enum Wait {
    /// Only look.
    Never = 0,
    /// Until there is one, or a signal.
    Forever = -1,
}

/// As many of the set's events as there is `room` for.
///
/// `rustix` leaves the call's last argument unset, which Memcheck reports. The C library's wrapper is a cancellation
/// point, and no thread may be cancelled inside a worker.
#[inline]
pub fn take_events(set: impl AsFd, room: &mut [MaybeUninit<Event>], wait: Wait) -> io::Result<&[Event]> {
    let (set, no_mask) = (c_long::from(set.as_fd().as_raw_fd()), ptr::null::<libc::sigset_t>());
    // SAFETY: an `Event` is laid out as the kernel's, which fills at most `room` and says how many it has.
    unsafe {
        let found = libc::syscall(
            libc::SYS_epoll_pwait,
            set,
            room.as_mut_ptr(),
            room.len(),
            wait as c_long,
            no_mask,
            0usize,
        );
        let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
        Ok(slice::from_raw_parts(room.as_ptr().cast(), found))
    }
}

/// Tells living threads apart, and is never 0. In a shared library, a thread-local would cost a call.
#[inline(always)]
pub fn this_thread() -> usize {
    let thread: usize;
    // SAFETY: by the ABI, the thread's control block begins with its own address.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(pure, nomem, nostack, preserves_flags));
    }
    // SAFETY: it only reads the thread's register.
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) thread, options(pure, nomem, nostack, preserves_flags));
    }
    #[cfg(any(not(any(target_arch = "x86_64", target_arch = "aarch64")), miri))]
    {
        thread_local!(static MARK: u8 = const { 0 });
        thread = MARK.with(|mark| ptr::from_ref(mark).addr());
    }
    thread
}

/// Reads `word` with acquire ordering. The compiler moves no access across it, though the processor may.
#[inline(always)]
pub fn is_zero_after_light_barrier(word: &AtomicU32) -> bool {
    // The compiler would spend an instruction on loading it first.
    // SAFETY: it reads an aligned word, which on this processor is atomic and acquires.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    unsafe {
        std::arch::asm!("cmp dword ptr [{}], 0", "jne {}", in(reg) word, label { return false }, options(nostack));
        true
    }
    #[cfg(any(not(target_arch = "x86_64"), miri))]
    {
        use std::sync::atomic::{Ordering, compiler_fence};
        compiler_fence(Ordering::SeqCst);
        word.load(Ordering::Acquire) == 0
    }
}

/// Whether a SIGPIPE, which this thread must have blocked, waits to be delivered.
pub fn is_sigpipe_pending() -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: both calls are given a valid set.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGPIPE) == 1 }
}

/// Discards a SIGPIPE that waits to be delivered, if there is one.
pub fn discard_sigpipe() {
    // SAFETY: the set is valid, and zeros are a valid time.
    unsafe { libc::sigtimedwait(SigSet::from(Signal::SIGPIPE).as_ref(), ptr::null_mut(), &mem::zeroed()) };
}

/// As a shell matches a file's name, but in any letter case.
pub fn matches_glob(pattern: &str, text: &str) -> bool {
    let (Ok(pattern), Ok(text)) = (CString::new(pattern), CString::new(text)) else { return false };
    // SAFETY: both strings are terminated.
    unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), libc::FNM_CASEFOLD) == 0 }
}

/// The program or library that this code is in.
pub fn loaded_from() -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and the name belongs to the object that this code is in.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let found = libc::dladdr(loaded_from as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// Has `last` called as the process ends, after the program's `atexit` handlers and destructors. Only the first
/// function that is given counts.
pub fn call_at_end(last: fn()) {
    static LAST: OnceLock<fn()> = OnceLock::new();
    #[used]
    #[unsafe(link_section = ".fini_array")]
    static AT_END: extern "C" fn() = at_end;
    extern "C" fn at_end() {
        if let Some(last) = LAST.get() {
            last();
        }
    }
    // The linker drops an object that nothing refers to.
    std::hint::black_box(&AT_END);
    LAST.get_or_init(|| last);
}

/// Flushes C's standard output, and ends the process without running its exit handlers.
pub fn exit_at_once(status: i32) -> ! {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: `stdout` is libc's own stream, and `_exit` has no preconditions.
    unsafe {
        libc::fflush(stdout);
        libc::_exit(status)
    }
}
