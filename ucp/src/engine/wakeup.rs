//! Arming a worker, so that its owner can sleep, and waking it.
//!
//! A transport that is armed wakes the poller once, since a wake-up costs each side a system call. Some programs
//! arm only once all the same, and then progress whenever the descriptor is readable. For a worker that is *armed
//! for good*, the descriptor is therefore held readable for as long as the transports are not armed, and progress arms
//! them again when it has found nothing for a while. A burst then costs one wake-up, however long it is.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result};
use rucx_uct::Poller;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Core;
use super::calls::Entered;
use super::context::inherited;
use super::service::Pulse;
use super::types::Armed;
use super::worker::sleep_on;

/// The descriptor that a program sleeps on: an epoll set of the worker's poller and its signal.
pub(super) struct EventFd(Arc<Fd>);

impl EventFd {
    pub fn new(poller: &Poller, pulse: &Pulse) -> Result<EventFd> {
        let made = epoll::create(CreateFlags::CLOEXEC).map(Fd::new).and_then(|set| {
            for member in [poller.as_fd(), pulse.wake_up()] {
                epoll::add(&set, member, EventData::new_u64(0), EventFlags::IN)?;
            }
            Ok(EventFd(Arc::new(set)))
        });
        made.map_err(|error| Error::os("create a wake-up descriptor", error))
    }

    fn standing(&self) -> Standing {
        Standing { set: Arc::downgrade(&self.0), is_held: false }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The hold that a worker which is armed for good has on its [`EventFd`].
pub(super) struct Standing {
    /// The descriptor must leave the program's own epoll set with the worker, which the core may outlive.
    set: Weak<Fd>,
    is_held: bool,
}

impl Standing {
    /// An eventfd is always writable, so asking for that keeps the set readable. It takes no further descriptor,
    /// and leaves the program's own signals as they are.
    fn set_held(&mut self, is_held: bool, pulse: &Pulse) {
        if std::mem::replace(&mut self.is_held, is_held) != is_held
            && let Some(set) = self.set.upgrade()
        {
            let interest = if is_held { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            // Changing an entry that exists allocates nothing, so it cannot fail.
            let _ = epoll::modify(&*set, pulse.wake_up(), EventData::new_u64(0), interest);
        }
    }
}

impl Entered<'_> {
    pub(super) fn arm_with(&self, descriptor: &EventFd) -> Result<Armed> {
        let armed = self.look(|core| {
            core.standing.get_or_insert_with(|| descriptor.standing());
            core.arm()
        });
        armed.ok_or_else(inherited)
    }

    /// Arms the worker for this thread, which must then [sleep](super::worker::Worker::sleep). `None` if there is work.
    pub fn arm_to_sleep(&self) -> Result<Option<Sleeper>> {
        let armed = self.look(Core::arm_to_sleep).ok_or_else(inherited)?;
        Ok((armed == Armed::Yes).then_some(Sleeper(())))
    }

    /// Tells whoever sleeps, on the descriptor or in a wait, of work that the caller holds.
    pub fn announce_work(&self) {
        self.look(|core| {
            if core.armed || core.sleepers > 0 {
                core.wake();
            }
        });
    }
}

/// A thread that the worker counts as asleep.
#[must_use]
pub struct Sleeper(());

impl Core {
    /// Makes whatever comes next wake the poller. False if there is something to do first.
    pub(super) fn arm_transports(&mut self) -> bool {
        self.receiving.all().iter().for_each(|iface| self.ifaces[iface.index()].push());
        if self.poll_descriptors() + self.pump_all() > 0 || !self.copying.is_empty() {
            return false;
        }
        self.watchful = true;
        let is_armed = self.receiving.all().iter().all(|iface| self.ifaces[iface.index()].arm());
        self.is_unwatched &= !is_armed;
        is_armed
    }

    pub(super) fn arm(&mut self) -> Armed {
        // A signal is for every thread that was asleep, so the last of those takes it.
        let is_signalled = match self.sleepers {
            0 => self.pulse.take_signal(),
            _ => sleep_on(&[&self.pulse.wake_up()], Some(Duration::ZERO))[0],
        };
        if !is_signalled && self.try_arm() {
            return Armed::Yes;
        }
        self.disarm();
        Armed::Busy
    }

    fn try_arm(&mut self) -> bool {
        self.armed = self.arm_transports() && self.waiting_events() == 0;
        if self.armed
            && let Some(standing) = &mut self.standing
        {
            standing.set_held(false, &self.pulse);
        }
        self.armed
    }

    /// Arms again for a program that has armed for good. A signal is left for the program's own next arm or wait.
    pub(super) fn rearm(&mut self) {
        if self.standing.as_ref().is_some_and(|standing| standing.is_held) {
            self.try_arm();
        }
    }

    #[cold]
    pub(super) fn disarm(&mut self) {
        self.armed = false;
        self.hold_readable();
    }

    /// Keeps a program that has armed for good coming back, until the worker is armed again.
    pub(super) fn hold_readable(&mut self) {
        if let Some(standing) = &mut self.standing {
            standing.set_held(true, &self.pulse);
        }
    }

    /// [`Core::arm`], for a thread that then calls [`Core::note_waking`] if it was told to sleep.
    pub(super) fn arm_to_sleep(&mut self) -> Armed {
        let armed = self.arm();
        self.sleepers += usize::from(armed == Armed::Yes);
        armed
    }

    pub(super) fn note_waking(&mut self, is_signalled: bool) {
        self.sleepers -= 1;
        if is_signalled && self.sleepers == 0 {
            self.pulse.take_signal();
        }
    }

    /// Wakes a thread that is asleep on this worker, since another has given it something to do.
    #[inline(always)]
    pub(super) fn wake_sleeper(&mut self) {
        if self.armed {
            self.wake();
        }
    }

    #[cold]
    fn wake(&mut self) {
        self.disarm();
        // A program that has armed for good might never take a signal.
        if self.standing.is_none() || self.sleepers > 0 {
            self.pulse.signal();
        }
    }
}
