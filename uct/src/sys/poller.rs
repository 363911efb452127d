//! The one set of descriptors that a worker sleeps on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rucx_ucs::epoll::{Wait, take_events};
use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

/// Who registered a descriptor: one of the worker's interfaces, or another part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(pub u8);

/// A source's own name for one of its descriptors, of up to 56 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u64);

/// What to wait for. Errors and hang-ups are always reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Nothing else.
    None,
    /// Input.
    Read,
    /// Input, or room for output.
    ReadWrite,
}

/// An event. It may be stale, so the descriptor has the last word.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    /// Who registered the descriptor.
    pub source: Source,
    /// Under which name.
    pub token: Token,
    /// Whether there is room for output.
    pub writable: bool,
}

/// A level-triggered epoll set. Its own descriptor is readable while any event waits.
#[derive(Clone)]
pub struct Poller(Arc<Fd>);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Poller> {
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(|e| Error::os("create an epoll set", e))?;
        Ok(Poller(Arc::new(Fd::new(epoll))))
    }

    /// The handle through which `source` adds its descriptors.
    pub fn registrar(&self, source: Source) -> Registrar {
        Registrar { poller: Some(self.clone()), source }
    }

    /// Appends some of the waiting events to `events`, without blocking.
    pub fn poll(&self, events: &mut Vec<Ready>) {
        let mut buffer = [MaybeUninit::<Event>::uninit(); 64];
        let Ok(found) = take_events(self, &mut buffer, Wait::Never) else { return };
        events.extend(found.iter().map(|event| {
            let data = { event.data }.u64();
            let writable = { event.flags }.contains(EventFlags::OUT);
            Ready { source: Source(data as u8), token: Token(data >> 8), writable }
        }));
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One source's access to a [`Poller`].
#[derive(Clone)]
pub struct Registrar {
    poller: Option<Poller>,
    source: Source,
}

impl Registrar {
    /// One with no poller behind it, for interfaces that have no descriptors. It refuses to watch any.
    pub fn detached() -> Registrar {
        Registrar { poller: None, source: Source(0) }
    }

    /// Starts watching `fd`.
    pub fn add(&self, fd: impl AsFd, token: Token, interest: Interest) -> Result<()> {
        let poller = self.poller.as_ref().ok_or_else(|| Status::Unsupported.because("there is no poller"))?;
        epoll::add(poller, fd, self.data(token), flags(interest))
            .map_err(|error| Error::os("watch a descriptor", error))
    }

    /// Changes what `fd`, which was added, is watched for.
    pub fn change(&self, fd: impl AsFd, token: Token, interest: Interest) {
        if let Some(poller) = &self.poller {
            // Changing an entry that exists allocates nothing, so it cannot fail.
            let _ = epoll::modify(poller, fd, self.data(token), flags(interest));
        }
    }

    /// Stops watching `fd`, if it was watched.
    pub fn remove(&self, fd: impl AsFd) {
        if let Some(poller) = &self.poller {
            let _ = epoll::delete(poller, fd);
        }
    }

    fn data(&self, token: Token) -> EventData {
        EventData::new_u64(token.0 << 8 | u64::from(self.source.0))
    }
}

fn flags(interest: Interest) -> EventFlags {
    match interest {
        Interest::None => EventFlags::empty(),
        Interest::Read => EventFlags::IN,
        Interest::ReadWrite => EventFlags::IN | EventFlags::OUT,
    }
}
