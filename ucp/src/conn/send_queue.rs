//! What waits to leave for one peer.
//!
//! First goes the rest of a message that has begun; then control messages, which never wait for credit; then data
//! that a receiver has asked for; then flushes whose operations have ended; then the operations. The queues may hold
//! requests that have ended or moved on, and those are skipped.

use std::collections::{HashMap, VecDeque};

use rucx_ucs::Result;
use rucx_uct::{Method, Seq};

use super::channels::Channels;
use crate::collections::try_push;
use crate::datatype::HeapBuf;
use crate::types::{ByClass, Class, Label, RequestId};
use crate::wire::Message;

/// The rest of a message that the transport has taken only part of.
pub(super) enum Rest {
    Of { request: RequestId, end: usize, method: Method },
    Owned { bytes: HeapBuf, at: usize },
}

pub(super) struct Control {
    pub message: Message,
    pub payload: HeapBuf,
    /// Ends once this has left.
    pub then: Option<RequestId>,
}

#[derive(Default)]
pub(crate) struct SendQueue {
    pub(super) rest: Option<Rest>,
    pub(super) control: VecDeque<Control>,
    /// Endpoints whose close the peer has yet to be told of.
    pub(super) closed: Channels,
    pub granted: VecDeque<RequestId>,
    pub confirmations: VecDeque<RequestId>,
    pub operations: Operations,
    /// Whether nothing may leave, since the connection may be about to end.
    pub(super) is_paused: bool,
    /// Sends that the transport has, but could still lose with this process.
    pub(super) buffered: VecDeque<(Seq, RequestId)>,
    pub(super) last_buffered: Option<Seq>,
    /// The memory taken by replies in `control`.
    pub(super) reply_bytes: usize,
    /// Payload bytes sent in this turn.
    pub moved: usize,
    /// For how many turns the peer has taken nothing.
    pub idle_turns: u8,
}

impl SendQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.takes_control()
            && self.granted.len() | self.confirmations.len() == 0
            && self.operations.is_empty()
            && self.closed.is_empty()
    }

    #[inline(always)]
    pub fn takes_control(&self) -> bool {
        self.rest.is_none() && self.control.is_empty() && !self.is_paused
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// How far the transport must get before this process's death can lose nothing, unless it has got there.
    pub fn last_buffered(&self) -> Option<Seq> {
        self.last_buffered
    }

    pub fn reply_bytes(&self) -> usize {
        self.reply_bytes
    }

    /// The payload that waits here, and not in a request.
    pub fn owned_bytes(&self) -> usize {
        let rest = if let Some(Rest::Owned { bytes, at }) = &self.rest { bytes.len() - at } else { 0 };
        rest + self.control.iter().map(|control| control.payload.len()).sum::<usize>()
    }

    /// The request that is in the middle of a message.
    pub fn sending(&self) -> Option<RequestId> {
        if let Some(Rest::Of { request, .. }) = self.rest { Some(request) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    Of(RequestId),
    Fence,
}

/// The operations that wait their turn. They start in the order in which they were made, except that a class which
/// is refused credit steps aside, so that the others can pass.
#[derive(Default)]
pub(crate) struct Operations {
    queued: VecDeque<Turn>,
    stalled: ByClass<VecDeque<RequestId>>,
    stalled_count: usize,
    /// The labels and lengths of sends that were aborted before their turn. A receive may be meant for each.
    gaps: HashMap<RequestId, (Label, usize)>,
}

impl Operations {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queued.len() | self.stalled_count == 0
    }

    /// Makes sure that the next `push` cannot fail.
    pub(super) fn reserve(&mut self) -> Result<()> {
        Ok(self.queued.try_reserve(1)?)
    }

    pub(super) fn push(&mut self, turn: Turn) -> Result<()> {
        try_push(&mut self.queued, turn)
    }

    pub fn first(&self) -> Option<Turn> {
        self.queued.front().copied()
    }

    pub fn drop_first(&mut self) {
        self.queued.pop_front();
    }

    pub fn has_stalled(&self) -> bool {
        self.stalled_count > 0
    }

    pub fn first_stalled(&self, class: Class) -> Option<RequestId> {
        self.stalled[class as usize].front().copied()
    }

    pub fn drop_first_stalled(&mut self, class: Class) {
        self.stalled_count -= usize::from(self.stalled[class as usize].pop_front().is_some());
    }

    /// Moves the first queued operation to the end of its class's queue. False if `id` is not that one.
    pub fn stall(&mut self, id: RequestId, class: Class) -> Result<bool> {
        let is_first = self.first() == Some(Turn::Of(id));
        if is_first {
            try_push(&mut self.stalled[class as usize], id)?;
            self.drop_first();
            self.stalled_count += 1;
        }
        Ok(is_first)
    }

    /// The one-sided operation after `id`, if that is the first of its queue.
    pub(super) fn second_after(&self, id: RequestId) -> Option<RequestId> {
        let stalled = &self.stalled[Class::OneSided as usize];
        let next = match (stalled.front() == Some(&id), self.first() == Some(Turn::Of(id))) {
            (true, _) => stalled.get(1).map(|id| Turn::Of(*id)).or(self.first()),
            (_, true) => self.queued.get(1).copied(),
            _ => None,
        };
        if let Turn::Of(next) = next? { Some(next) } else { None }
    }

    /// Whether any operation waits behind another.
    pub fn has_several(&self) -> bool {
        self.queued.len() + self.stalled_count > 1
    }

    /// The operations behind `id`, up to the next fence, if that is the first of those that have not stepped aside.
    pub fn behind(&self, id: RequestId) -> impl Iterator<Item = RequestId> {
        let is_first = self.first() == Some(Turn::Of(id));
        self.queued.iter().skip(1).map_while(move |turn| match turn {
            Turn::Of(next) if is_first => Some(*next),
            _ => None,
        })
    }

    /// The `n`th of those, for a caller that has seen all before it.
    pub fn nth_behind(&self, id: RequestId, n: usize) -> Option<RequestId> {
        let turn = self.queued.get(1 + n).filter(|_| self.first() == Some(Turn::Of(id)))?;
        if let Turn::Of(next) = turn { Some(*next) } else { None }
    }

    pub(super) fn leave_gap(&mut self, id: RequestId, label: Label, length: usize) -> Result<()> {
        self.gaps.try_reserve(1)?;
        self.gaps.insert(id, (label, length));
        Ok(())
    }

    pub fn is_gap(&self, id: RequestId) -> bool {
        !self.gaps.is_empty() && self.gaps.contains_key(&id)
    }

    pub fn take_gap(&mut self, id: RequestId) -> Option<(Label, usize)> {
        self.gaps.remove(&id)
    }
}
