//! All that a worker's operations work on. It makes no system call but through its interfaces.

use std::collections::HashMap;
use std::time::Instant;

use super::handover::Handovers;
use super::intake::Intakes;
use super::stream::Streams;
use super::watch::Watches;
use crate::conn::Cx;
use crate::matching::Matching;
use crate::proto::Protocols;
use crate::types::{MessageId, Ordinal, RequestId};

/// Who has a message whose bytes are still arriving in a dropped receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heir {
    Waiting(MessageId),
    Receive(RequestId),
}

pub(crate) struct State {
    pub cx: Cx,
    pub protocols: Protocols,
    pub matching: Matching,
    pub streams: Streams,
    pub handovers: Handovers,
    pub watches: Watches,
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
        self.cx.requests.completed() + self.cx.events.len()
    }
}
