//! Arming a worker, so that its owner can sleep, and waking it.
//!
//! A transport that is armed wakes the poller once, since a wake-up costs each side a system call. Some programs
//! arm only once all the same, and then progress whenever the descriptor is readable. For a worker that is *armed
//! for good*, the descriptor is therefore held readable for as long as the transports are not armed, and progress arms
//! them again when it has found nothing for a while. A burst then costs one wake-up, however long it is.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rucx_ucs::eventfd::EventFd;
use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result};
use rucx_uct::Poller;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};

/// Sleeps until one of `fds` is readable, and says which are. It may return early.
pub(crate) fn sleep_on<const N: usize>(fds: &[&dyn AsFd; N], limit: Option<Duration>) -> [bool; N] {
    let mut watched = fds.map(|fd| PollFd::from_borrowed_fd(fd.as_fd(), PollFlags::IN));
    let _ = poll(&mut watched, limit.and_then(|limit| limit.try_into().ok()).as_ref());
    watched.map(|fd| !fd.revents().is_empty())
}

/// The descriptor that a program sleeps on: an epoll set of the worker's poller and its signal.
pub(crate) struct WakeupFd(Arc<Fd>);

impl WakeupFd {
    pub fn new(poller: &Poller, signal: &EventFd) -> Result<WakeupFd> {
        let made = epoll::create(CreateFlags::CLOEXEC).map(Fd::new).and_then(|set| {
            for member in [poller.as_fd(), signal.as_fd()] {
                epoll::add(&set, member, EventData::new_u64(0), EventFlags::IN)?;
            }
            Ok(WakeupFd(Arc::new(set)))
        });
        made.map_err(|error| Error::os("create a wake-up descriptor", error))
    }
}

impl AsFd for WakeupFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Who may be asleep on a worker.
pub(crate) struct Wakeup {
    /// Whether the owner may be asleep on the descriptor.
    pub is_armed: bool,
    /// The threads that are in `Worker::wait`.
    sleepers: usize,
    signal: Arc<EventFd>,
    /// Set once the owner has armed for good: its descriptor, which must leave the program's own epoll set with the
    /// worker, and whether that is being held readable.
    standing: Option<(Weak<Fd>, bool)>,
}

impl Wakeup {
    pub fn new(signal: Arc<EventFd>) -> Wakeup {
        Wakeup { is_armed: false, sleepers: 0, signal, standing: None }
    }

    pub fn arm_for_good(&mut self, descriptor: &WakeupFd) {
        self.standing.get_or_insert_with(|| (Arc::downgrade(&descriptor.0), false));
    }

    /// A signal is for every thread that was asleep, so the last of those takes it.
    pub(super) fn take_signal(&self) -> bool {
        if self.sleepers == 0 {
            self.signal.take()
        } else {
            sleep_on(&[&*self.signal], Some(Duration::ZERO))[0]
        }
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.standing, Some((_, true)))
    }

    /// While it is held, a program that has armed for good keeps coming back.
    ///
    /// An eventfd is always writable, so asking for that keeps the set readable. It takes no further descriptor, and
    /// leaves the program's own signals as they are.
    pub(super) fn hold(&mut self, is_held: bool) {
        if let Some((set, was_held)) = &mut self.standing
            && std::mem::replace(was_held, is_held) != is_held
            && let Some(set) = set.upgrade()
        {
            let interest = if is_held { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            // Changing an entry that exists allocates nothing, so it cannot fail.
            let _ = epoll::modify(&*set, &*self.signal, EventData::new_u64(0), interest);
        }
    }

    #[cold]
    pub(super) fn disarm(&mut self) {
        self.is_armed = false;
        self.hold(true);
    }

    pub fn note_sleeping(&mut self) {
        self.sleepers += 1;
    }

    pub fn note_waking(&mut self, is_signalled: bool) {
        self.sleepers -= 1;
        if is_signalled && self.sleepers == 0 {
            self.signal.take();
        }
    }

    /// Wakes a thread that has armed the worker, since another has given it something to do.
    #[inline(always)]
    pub fn wake_if_armed(&mut self) {
        if self.is_armed {
            self.wake();
        }
    }

    /// The same for any thread that is asleep.
    pub fn wake_any(&mut self) {
        if self.is_armed || self.sleepers > 0 {
            self.wake();
        }
    }

    #[cold]
    #[inline(never)]
    fn wake(&mut self) {
        self.disarm();
        // A program that has armed for good might never take a signal.
        if self.standing.is_none() || self.sleepers > 0 {
            self.signal.signal();
        }
    }
}
