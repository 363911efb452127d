//! Staying awake for a walk's next request.
//!
//! A reader makes four requests for each directory, and waking the daemon takes longer than answering most of them.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Enough for the reader to wake, take in a listing, and ask again.
const PATIENCE: Duration = Duration::from_micros(100);

/// The kernel's queue of requests. Clones are the same one.
#[derive(Clone, Default)]
pub(crate) struct Requests(Arc<OnceLock<OwnedFd>>);

impl Requests {
    pub fn come_from(&self, device: BorrowedFd<'_>) -> io::Result<()> {
        device.try_clone_to_owned().map(|device| _ = self.0.set(device))
    }

    /// Returns once another has come, or none is likely to. Whoever wants the core meanwhile gets it.
    pub fn linger(&self) {
        let (Some(device), start) = (self.0.get(), Instant::now()) else { return };
        while poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
            && start.elapsed() < PATIENCE
        {
            thread::yield_now();
        }
    }
}
