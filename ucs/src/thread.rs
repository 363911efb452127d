//! Starting rucx's own threads.
//!
//! They are not the standard library's. In a Rust program, each of those takes one global lock as it starts and as it
//! ends. A child that is forked at that moment inherits the lock held, and no thread of its own ever starts.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

use nix::sys::signal::{SigSet, SigmaskHow};

/// As in the standard library. The C library's default follows `ulimit -s`, which may be tiny or huge.
const STACK: usize = 2 << 20;

struct Start {
    name: CString,
    body: Box<dyn FnOnce() + Send>,
}

/// A thread that can be waited for. It runs on if this is dropped, which a forked child must not do.
#[derive(Debug)]
pub struct Thread(libc::pthread_t);

impl Thread {
    /// Waits until it has ended.
    pub fn join(self) {
        // SAFETY: the thread has been neither joined nor detached, and now will not be.
        unsafe { libc::pthread_join(ManuallyDrop::new(self).0, ptr::null_mut()) };
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// Starts a thread with every signal blocked, so that signals still go to the application's threads.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    let start = Box::new(Start { name: CString::new(name)?, body: Box::new(body) });
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let created = create(start);
    before.thread_set_mask()?;
    created
}

fn create(start: Box<Start>) -> io::Result<Thread> {
    let (start, mut thread, mut attributes) =
        (Box::into_raw(start), MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes and the thread are initialised before they are read. `start` goes to the thread if
    // there is one, and is freed here otherwise.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK);
        let mut error = libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), run, start.cast());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        // The program's thread-local data does not fit in that stack.
        if error == libc::EINVAL {
            error = libc::pthread_create(thread.as_mut_ptr(), ptr::null(), run, start.cast());
        }
        if error != 0 {
            drop(Box::from_raw(start));
            return Err(io::Error::from_raw_os_error(error));
        }
        Ok(Thread(thread.assume_init()))
    }
}

extern "C" fn run(start: *mut c_void) -> *mut c_void {
    // SAFETY: `create` gave the box to this thread alone.
    let Start { name, body } = *unsafe { Box::from_raw(start.cast::<Start>()) };
    let _ = rustix::thread::set_name(&name);
    // The panic has been reported, and ends only this thread.
    let _ = catch_unwind(AssertUnwindSafe(body));
    ptr::null_mut()
}
