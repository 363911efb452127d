//! Another worker, and the one connection that all endpoints to it share.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{Ordering, compiler_fence};
use std::time::Instant;

use bitflags::bitflags;
use rucx_ucs::{Error, Status};

use super::channels::Channels;
use super::ifaces::Lane;
use super::inflow::Inflow;
use super::link::Link;
use super::one_sided::OneSided;
use super::send_queue::SendQueue;
use crate::credit::{Account, Credit};
use crate::request::List;
use crate::types::{Channel, ContextId, EndpointId, Rejection, RequestId, Resource};
use crate::wire::{Address, Profile, RailKeys};

/// Operations, and their data.
#[derive(Clone, Copy, Default)]
pub(crate) struct Count {
    pub messages: u64,
    pub bytes: u64,
}

impl Count {
    #[inline(always)]
    pub fn add(&mut self, bytes: usize) {
        self.messages += 1;
        // Joined into one vector addition, the two take three times as many instructions.
        compiler_fence(Ordering::Release);
        self.bytes = self.bytes.wrapping_add(bytes as u64);
    }

    /// Undoes that.
    pub fn take_back(&mut self, bytes: usize) {
        (self.messages, self.bytes) = (self.messages - 1, self.bytes.wrapping_sub(bytes as u64));
    }
}

bitflags! {
    /// What the layers above are to do for a connection, and the worker's lists that it is on.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub(crate) struct Wants: u8 {
        /// Before the call returns: send what waits, let a batch leave, or wind up a failure.
        const SEND = 1;
        const PUSH = 2;
        const WIND_UP = 4;
        /// The same for wire-up: dial it, or drop its handshakes.
        const WIRE_UP = 8;
        /// It has output that has not left.
        const SENDING = 16;
        /// It has yet to read something that we are waiting on.
        const AWAITED = 32;
        /// Something about it depends on time.
        const TENDED = 64;
        /// An operation has been queued for it since the last fence.
        const UNFENCED = 128;
    }
}

/// What an operation needs to leave at once. The thresholds are its tables', and are zero while it cannot.
#[derive(Clone, Copy, Default)]
pub(crate) struct Gate {
    /// Whether it is connected and nothing waits.
    pub is_clear: bool,
    pub lane: Lane,
    pub inline_below: usize,
    pub mapped_below: usize,
    /// The context whose regions it reaches.
    pub context: ContextId,
}

/// One side's account of a connection's endpoints.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    /// How many it has made. Kept only in a proposal.
    pub made: Channel,
    /// All use of a connection ends with a `Closed`, so nothing is on its way once the two sides' counts agree.
    pub closes_sent: u64,
    pub closes_heard: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Disconnect {
    #[default]
    NotDue,
    /// It has had no endpoint since then, or since the next look.
    Due(Option<Instant>),
    Proposed(Tally),
    /// We have asked to give it up while its endpoints stay open, or have said yes to that.
    Asking,
    Willing,
    /// It only waits for its last bytes to leave.
    Agreed,
}

#[derive(Default)]
pub(crate) struct Connection {
    gate: Gate,
    /// `None` before it has connected and after it has been wound up.
    pub link: Option<Link>,
    pub queue: SendQueue,
    pub credit: Credit,
    pub account: Account,
    pub inflow: Option<Inflow>,
    pub one_sided: OneSided,
    pub(super) wants: Wants,
    /// The messages that its closed endpoints have sent.
    pub(super) sent_by_closed: u64,
    pub received: Count,
    /// The keys that have come for its next RTS.
    pub next_keys: Option<RailKeys>,
    /// How many of its one-sided messages have come.
    pub one_sided_seen: u64,
    /// Its endpoints that have been told of a refused operation since our last reply.
    pub faulted: Channels,
    /// The list of puts that it has last begun to apply.
    pub applying: RequestId,
    /// How many of its active messages have data that is neither fetched nor declined.
    pub undecided: usize,
    /// The requests that involve it and no endpoint, and how many of its endpoints' have yet to be delivered.
    pub(super) requests: List,
    pub(super) unfinished: usize,
    /// The sends that were dropped as the worker left.
    pub(super) dropped: Count,
    /// Unknown only until a listener has accepted us.
    pub profile: Option<Profile>,
    /// Unknown if it called us and we have no endpoint to it.
    pub address: Option<Address>,
    /// The listener that we called.
    pub listener: Option<SocketAddr>,
    /// Whether it is for one endpoint, made through a listener, and ends with that.
    pub is_private: bool,
    /// Whether it is this worker.
    pub is_self: bool,
    pub is_dialling: bool,
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    pub lanes: Vec<Resource>,
    pub rejected: Vec<Rejection>,
    pub(super) channels: HashMap<Channel, EndpointId>,
    pub(super) next_channel: Channel,
    /// Closed by the peer before we had an endpoint for them.
    pub(super) closed_channels: Channels,
    pub(super) tally: Tally,
    pub(super) disconnect: Disconnect,
    /// Whether the peer has said that one of its endpoints cannot do without it.
    pub(super) is_needed_by_peer: bool,
    pub(super) error: Option<Error>,
    /// How far its failure has been wound up.
    pub(super) has_aborted_all: bool,
    pub(super) has_ended: bool,
    /// Whether it has ended the connection on purpose, and whether we have.
    pub(super) said_goodbye: bool,
    pub(super) was_told_goodbye: bool,
    /// Whether nothing more may be sent, since its last message will never be finished.
    pub(super) is_muted: bool,
    /// Whether what it sends is dropped unread.
    pub(super) is_deaf: bool,
}

impl Connection {
    /// One to a listener, or from a listener's client.
    pub fn private(
        listener: Option<SocketAddr>,
        profile: Option<Profile>,
        sockets: Option<(SocketAddr, SocketAddr)>,
    ) -> Connection {
        Connection { listener, profile, sockets, is_private: true, ..Connection::default() }
    }

    #[inline(always)]
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    #[inline(always)]
    pub(super) fn shut_gate(&mut self) {
        (self.gate.is_clear, self.gate.inline_below, self.gate.mapped_below) = (false, 0, 0);
    }

    /// Opens the gate if nothing is in the way. It must follow any change of the tables.
    pub fn review_gate(&mut self) {
        match (&self.link, &self.profile) {
            (Some(link), Some(profile)) if self.queue.is_empty() && self.error.is_none() => {
                self.gate = Gate {
                    is_clear: true,
                    lane: link.messages,
                    inline_below: link.inline_below(),
                    mapped_below: link.mapped_below(),
                    context: profile.context,
                };
            }
            _ => self.shut_gate(),
        }
    }

    /// True if it was not on that list.
    #[inline(always)]
    pub(super) fn enlist(&mut self, list: Wants) -> bool {
        let is_new = !self.wants.contains(list);
        self.wants |= list;
        is_new
    }

    #[inline(always)]
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    #[inline(always)]
    pub fn is_deaf(&self) -> bool {
        self.is_deaf
    }

    /// Whether messages may still be sent to it, now or once it has connected.
    pub fn is_open(&self) -> bool {
        self.error.is_none() && !self.is_muted
    }

    /// Whether it has failed, and all that involved it has been aborted since.
    pub fn has_aborted_all(&self) -> bool {
        self.has_aborted_all
    }

    pub fn ended_on_purpose(&self) -> bool {
        self.said_goodbye
            || self.was_told_goodbye
            || self.error().is_some_and(|error| error.status() == Status::Canceled)
    }

    pub fn endpoints(&self) -> impl ExactSizeIterator<Item = EndpointId> {
        self.channels.values().copied()
    }

    pub fn endpoint_facing(&self, channel: Channel) -> Option<EndpointId> {
        self.channels.get(&channel).copied()
    }

    pub fn requests(&self) -> List {
        self.requests
    }

    pub fn has_unfinished(&self) -> bool {
        self.unfinished > 0
    }

    /// Whether all that has ended here has also taken effect there.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        match self.link {
            _ if self.error.is_some() => true,
            Some(_) => {
                (self.queue.takes_control() || self.queue.is_paused)
                    && self.queue.last_buffered.is_none()
                    && self.one_sided.is_settled()
            }
            // A flush is how a client learns whether it was accepted.
            None => self.listener.is_none(),
        }
    }

    /// Why a flush fails now that the peer has gone. After a goodbye it does so only if it `has_lost` something.
    pub fn loss(&self, has_lost: bool) -> Option<Error> {
        self.error.as_ref().filter(|_| has_lost || !self.said_goodbye).cloned()
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.profile, self.listener) {
            (Some(profile), _) => profile.identity.fmt(f),
            (None, Some(listener)) => write!(f, "the listener at {listener}"),
            (None, None) => f.write_str("the peer"),
        }
    }
}
