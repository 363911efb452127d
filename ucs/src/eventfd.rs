//! A flag that is a descriptor, so that it can be waited for with others.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::fork::Fd;
use crate::{Error, Result};

/// Readable from a signal until that is taken. No call blocks, and in a forked child none does anything.
#[derive(Debug)]
pub struct EventFd(Fd);

impl EventFd {
    /// One that has not been signalled.
    pub fn new() -> Result<EventFd> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(|fd| EventFd(Fd::new(fd)))
            .map_err(|error| Error::os("create an eventfd", error))
    }

    /// Makes it readable.
    pub fn signal(&self) {
        if !self.0.is_inherited() {
            // It fails only if the count is full, and then it is readable already.
            let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
        }
    }

    /// Makes it unreadable, and says whether it had been signalled.
    pub fn take(&self) -> bool {
        !self.0.is_inherited() && rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_signals_are_taken_at_once() {
        let event = EventFd::new().unwrap();
        assert!(!event.take());
        event.signal();
        event.signal();
        assert_eq!([event.take(), event.take()], [true, false]);
    }
}
