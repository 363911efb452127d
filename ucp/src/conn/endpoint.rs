//! An endpoint: one of the program's handles on a connection.

use rucx_ucs::Error;
use smallvec::SmallVec;

use super::connection::Count;
use crate::request::List;
use crate::select::{INLINE, MAPPED};
use crate::types::{Channel, ConnId, Protocol, RequestId, Traffic};

/// What has been sent, by protocol.
#[derive(Default)]
pub(crate) struct Sent {
    /// These two are apart, since the shortest operations cannot afford a search.
    pub inline: Count,
    pub mapped: Count,
    /// The first is in place, since most endpoints use one.
    others: SmallVec<[(Protocol, Count); 1]>,
}

impl Sent {
    /// `None` if there is no memory for it, which loses only the count.
    #[inline(never)]
    fn of(&mut self, protocol: Protocol) -> Option<&mut Count> {
        if protocol == INLINE {
            return Some(&mut self.inline);
        }
        if protocol == MAPPED {
            return Some(&mut self.mapped);
        }
        // By name, so that what is shown does not depend on which was used first.
        let at = self.others.partition_point(|(other, _)| other.name() < protocol.name());
        if self.others.get(at).is_none_or(|(other, _)| *other != protocol) {
            self.others.try_reserve(1).ok()?;
            self.others.insert(at, (protocol, Count::default()));
        }
        Some(&mut self.others[at].1)
    }

    #[inline(always)]
    pub fn add(&mut self, protocol: Protocol, bytes: usize) {
        // Comparing the names themselves takes longer.
        match self.others.iter_mut().find(|(other, _)| std::ptr::eq(other.name(), protocol.name())) {
            Some((_, count)) => count.add(bytes),
            None => _ = self.of(protocol).map(|count| count.add(bytes)),
        }
    }

    pub fn absorb(&mut self, other: &Sent) {
        for Traffic { protocol, messages, bytes } in other.traffic() {
            if let Some(count) = self.of(protocol) {
                *count =
                    Count { messages: count.messages + messages, bytes: count.bytes.wrapping_add(bytes) };
            }
        }
    }

    pub fn traffic(&self) -> impl Iterator<Item = Traffic> {
        let used = [(INLINE, self.inline), (MAPPED, self.mapped)]
            .into_iter()
            .chain(self.others.iter().copied())
            .filter(|(_, count)| count.messages > 0);
        used.map(|(protocol, Count { messages, bytes })| Traffic { protocol, messages, bytes })
    }

    pub fn messages(&self) -> u64 {
        self.traffic().map(|traffic| traffic.messages).sum()
    }
}

/// An endpoint's open requests, so that flushing, closing and failing cost only what they touch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ledger {
    pub open: List,
    pub stalled: List,
    pub replying: List,
    pub reading: List,
    /// How many of the open ones are flushes.
    pub flushes: usize,
    /// How many of the open and the stalled ones have ended.
    pub ended: u64,
}

impl Ledger {
    /// The oldest request that has work left, or else any other but a read.
    pub fn first(&self) -> Option<RequestId> {
        self.lists().into_iter().find_map(List::first)
    }

    pub fn lists(&self) -> [List; 3] {
        [self.open, self.stalled, self.replying]
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Closing {
    /// A forced close has cancelled its operations, and what the program takes to be sent has yet to leave.
    Draining,
    /// This flushing close waits for its operations.
    Waiting(RequestId),
    /// It has passed them, and waits for the connection.
    Confirming,
}

#[derive(Default)]
pub(crate) struct Endpoint {
    pub conn: ConnId,
    pub sent: Sent,
    /// The number under which it sends, and that under which its connection lists it. They differ only once two
    /// endpoints of a worker to itself have been made to face each other.
    pub channel: Channel,
    pub listed_as: Channel,
    pub name: String,
    pub handles_errors: bool,
    /// False while it exists only because the peer's endpoint has sent something that needs it.
    pub is_claimed: bool,
    /// Whether its stream has been read, or has brought bytes.
    pub has_stream: bool,
    /// Why no more of its stream will come.
    pub stream_end: Option<Error>,
    /// The first send of its stream that has been cancelled. No later one may follow.
    pub stream_cut: Option<RequestId>,
    pub(super) ledger: Ledger,
    pub(super) is_due: bool,
    /// The number, among its connection's one-sided messages, of its last that has no reply.
    pub(super) unconfirmed: u64,
    /// A failure that no request has reported, until a flush or the close does.
    pub fault: Option<Error>,
    /// Whether an operation was lost with the peer.
    pub has_lost: bool,
    pub closing: Option<Closing>,
}

impl Endpoint {
    #[inline(always)]
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Whether the program has it, and has not asked to hear of its failure.
    pub fn is_trusting(&self) -> bool {
        self.is_claimed && !self.handles_errors && self.closing.is_none()
    }

    /// Whether it must hear of its peer's death or close as that happens.
    pub(super) fn needs_connection(&self) -> bool {
        self.handles_errors || self.has_stream
    }

    pub fn is_abandoned(&self) -> bool {
        self.closing == Some(Closing::Draining)
    }

    /// The flushing close that waits for its operations.
    pub fn waiting_close(&self) -> Option<RequestId> {
        if let Some(Closing::Waiting(close)) = self.closing { Some(close) } else { None }
    }
}
