//! The one way in which rucx ends its host.
#![allow(unsafe_code)]

use std::fmt::Display;

use crate::log;

/// Ends the process without running its exit handlers, which may wait for the very peer that is gone.
#[cold]
pub fn end_process(why: impl Display) -> ! {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    log::finish_with(&format!("rucx: {why}\n"));
    // SAFETY: `stdout` is libc's own stream, and `_exit` has no preconditions.
    unsafe {
        libc::fflush(stdout);
        libc::_exit(1)
    }
}
