//! All that a worker's operations work on. It makes no system call but through its interfaces.

use std::collections::HashMap;
use std::time::Instant;

use super::handover::Handovers;
use super::intake::Intakes;
use super::stream::Streams;
use super::watch::Watches;
use crate::conn::Cx;
use crate::datatype::Buffer;
use crate::matching::Matching;
use crate::proto::Protocols;
use crate::types::{MessageId, Ordinal, Outcome, RequestId, Success, UserData};

/// Who has a message whose bytes are still arriving in a dropped receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heir {
    Waiting(MessageId),
    Receive(RequestId),
}

/// Whether what arrives for a generic datatype may stay in the transport's memory, for the owner to unpack it there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Borrowing {
    Allowed,
    /// The same, and some has, for which its sender will soon be waiting.
    Begun,
    /// Nobody is about to unpack it, and its sender would be kept waiting.
    Barred,
}

pub(crate) struct State {
    pub cx: Cx,
    pub protocols: Protocols,
    pub matching: Matching,
    pub streams: Streams,
    pub handovers: Handovers,
    pub watches: Watches,
    pub borrowing: Borrowing,
    /// Whether a receive may still have what it has borrowed.
    pub(super) has_loans: bool,
    pub(super) intakes: Intakes,
    pub(super) heirs: HashMap<Ordinal, Heir>,
    /// Counts the rounds of sending, of which a stopped peer gets only a few.
    pub(super) rounds: u8,
    /// When the connections were last tended, and when idle credit was last recalled.
    pub(super) tended_at: Instant,
    pub(super) recalled_at: Instant,
}

impl State {
    pub fn new(cx: Cx) -> State {
        let (protocols, matching, streams, handovers, watches, intakes, heirs) = Default::default();
        let now = cx.clock.now();
        State {
            cx,
            protocols,
            matching,
            streams,
            handovers,
            watches,
            borrowing: Borrowing::Allowed,
            has_loans: false,
            intakes,
            heirs,
            rounds: 0,
            tended_at: now,
            recalled_at: now,
        }
    }

    /// Whether data is being copied, by this process or by a device, or a buffer waits for that to end.
    #[inline(always)]
    pub fn is_copying(&self) -> bool {
        self.protocols.is_busy() | !self.cx.rdma.is_idle() | self.cx.requests.has_in_use()
    }

    /// Whether anything would be left undone if the owner never came back.
    pub fn is_unfinished(&self) -> bool {
        self.is_copying() || self.cx.is_unfinished() || !self.watches.is_empty()
    }

    #[inline(always)]
    pub fn waiting_events(&self) -> usize {
        self.completed() + self.cx.events.len()
    }

    /// At most how many operations have ended, and have yet to be taken.
    #[inline(always)]
    pub fn completed(&self) -> usize {
        self.matching.successes() + self.cx.requests.completed()
    }

    /// Takes the oldest of them, if it is a success with no remote data and nothing to unpack.
    #[inline(always)]
    pub fn take_success(&mut self) -> Option<Success> {
        self.matching.posted(true).take_success().or_else(|| self.cx.requests.take_success())
    }

    /// The same, whatever it is. Its buffer is to be finished outside the lock.
    pub fn take_completed(&mut self) -> Option<(UserData, Outcome, Buffer)> {
        let success =
            self.take_success().map(|success| (success.user_data, success.into(), Buffer::default()));
        success.or_else(|| self.cx.requests.take_next())
    }

    /// The part that protocols work on, once every receive that waits is among its requests.
    pub fn with_all_open(&mut self) -> &mut Cx {
        self.matching.open_all(&mut self.cx.requests);
        &mut self.cx
    }

    /// The same, for a call on one operation of any kind.
    #[inline]
    pub fn with_open(&mut self, id: RequestId) -> &mut Cx {
        if self.cx.requests.any_mut(id).is_some() { &mut self.cx } else { self.with_all_open() }
    }
}
