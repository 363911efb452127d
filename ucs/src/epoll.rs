//! Taking events from an epoll set.
//!
//! `rustix` leaves the call's last argument unset, which Memcheck reports. The C library's wrapper is a cancellation
//! point, and no thread may be cancelled inside a worker.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr, slice};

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
