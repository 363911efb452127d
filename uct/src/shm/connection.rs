//! The state of each shm endpoint.

use rucx_ucs::Error;

use super::heap::PeerHeap;
use super::hints::Streak;
use super::layout::PairSegment;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::types::endpoints::Endpoints;
use crate::types::{Endpoint, PeerToken};

/// How often a ring is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    /// When its producer rings the doorbell.
    Quiet,
    /// In each poll until it is empty.
    Visited,
    /// In each poll.
    Polled,
    /// Never again, since its end has been reported.
    Closed,
}

/// A count of an interface's polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tick(pub u64);

impl Tick {
    /// Before any poll. As a ring's `tend_at`, it also says that the last look found a record.
    pub const HEARD: Tick = Tick(0);
    /// Not after any poll.
    pub const AT_ONCE: Tick = Tick(1);
    pub const NEVER: Tick = Tick(u64::MAX);
}

pub(super) struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
    pub their_heap: PeerHeap,
    pub streak: Streak,
    pub attention: Attention,
    /// From when on a look that finds no record has something else to do.
    pub tend_at: Tick,
    /// The first look since the last record.
    pub quiet_since: Tick,
    /// The records that visits have taken since we last slept or swept.
    pub recent_records: usize,
    /// Whether a send has found no room since we last slept.
    pub is_refused: bool,
    /// Why it will close once its ring is empty.
    pub ending: Option<Error>,
}

impl Connection {
    pub fn new(sender: Sender, receiver: Receiver, their_heap: PeerHeap) -> Connection {
        Connection {
            sender,
            receiver,
            their_heap,
            streak: Streak::default(),
            attention: Attention::Quiet,
            tend_at: Tick::AT_ONCE,
            quiet_since: Tick::AT_ONCE,
            recent_records: 0,
            is_refused: false,
            ending: None,
        }
    }

    /// Whether the peer keeps sending without waiting for anything from us.
    pub fn is_streaming_in(&self) -> bool {
        self.streak.is_stream(self.sender.next_cell())
    }
}

/// Boxed, so that finding an endpoint takes a shift and no multiplication.
pub(super) enum Slot {
    Connected(Box<Connection>),
    /// With the pair's segment, if we made it.
    Offered(Box<(PeerToken, Option<PairSegment>)>),
    /// Closed here, but the peer has yet to read blocks of the pool.
    Unread(Box<Sender>),
}

#[derive(Default)]
pub(super) struct Connections(pub Endpoints<Slot>);

impl Connections {
    #[inline(always)]
    pub fn get(&self, ep: Endpoint) -> Option<&Connection> {
        match self.0.get(ep)? {
            Slot::Connected(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, ep: Endpoint) -> Option<&mut Connection> {
        match self.0.get_mut(ep)? {
            Slot::Connected(connection) => Some(connection),
            _ => None,
        }
    }
}
