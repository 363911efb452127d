//! All the ends of a network, and what is on its way between them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rucx_ucs::{Error, Status};

use super::allocation::Allocations;
use super::device::{Device, Operation};
use super::spec::{Conditions, Counters, Spec};
use crate::types::span::append;
use crate::types::{Bytes, Completion, Header, PeerToken, Sent, Seq, Target, TransferToken};

/// An end's place among all that the network has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EndId(pub usize);

/// An interface's place among all that the network has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct IfaceId(pub usize);

/// A part of a message. The first has the header and the total length.
pub(super) struct Part {
    pub start: Option<(Header, usize)>,
    pub bytes: Vec<u8>,
}

impl Part {
    /// How much of a lane's room it takes.
    pub fn size(&self) -> usize {
        usize::from(self.start.is_some()) + self.bytes.len()
    }
}

pub(super) enum Item {
    Part(Part),
    Transfer(Operation, Target, TransferToken),
}

/// One endpoint, with all that it has sent.
pub(super) struct End {
    pub spec: Arc<Spec>,
    pub iface: IfaceId,
    pub peer: PeerToken,
    /// Set once this end has connected.
    pub other: Option<EndId>,
    pub conditions: Conditions,
    pub counters: Counters,
    pub words: Arc<[AtomicU64]>,
    /// What has not left, what has and when it is due, and what waits for the other end's `poll`.
    pub buffered: VecDeque<Item>,
    pub under_way: VecDeque<(Duration, Item)>,
    pub arrived: VecDeque<Part>,
    /// The room that the parts in those three take, and the transfers in them.
    pub used: usize,
    pub transfers: usize,
    /// Payload bytes of the current message that are still to be sent.
    owed: usize,
    taken: Seq,
    pub flushed: Seq,
    /// Why the connection has failed.
    pub error: Option<Error>,
    pub is_closed: bool,
}

impl End {
    pub fn new(spec: &Arc<Spec>, iface: IfaceId, peer: PeerToken) -> End {
        End {
            spec: spec.clone(),
            iface,
            peer,
            other: None,
            conditions: spec.conditions,
            counters: Counters::default(),
            words: (0..spec.attr.shared_words).map(|_| AtomicU64::new(0)).collect(),
            buffered: VecDeque::new(),
            under_way: VecDeque::new(),
            arrived: VecDeque::new(),
            used: 0,
            transfers: 0,
            owed: 0,
            taken: Seq(0),
            flushed: Seq(0),
            error: None,
            is_closed: false,
        }
    }

    /// How many payload bytes a send could take now, if it could take anything.
    pub fn room(&self, starts: bool) -> Option<usize> {
        let room = self.conditions.room.checked_sub(self.used + usize::from(starts))?;
        Some(room.min(self.conditions.max_send)).filter(|room| starts || *room > 0)
    }

    /// Takes what it can of `parts`. `start` has the header and total length if they begin a message.
    ///
    /// # Panics
    /// If the caller breaks the order or the length of a message, which a real peer would find corrupt.
    pub fn send(
        &mut self,
        mut start: Option<(Header, usize)>,
        parts: &[Bytes<'_>],
        now: Duration,
    ) -> Option<Sent> {
        let len = self.room(start.is_some())?.min(Bytes::total(parts));
        if let Some((_, total)) = start {
            assert_eq!(self.owed, 0, "a message was started in the middle of another");
            self.owed = total;
        }
        assert!(Bytes::total(parts) <= self.owed, "the parts pass the message's total");
        self.owed -= len;
        let mut all = Vec::with_capacity(len);
        append(&mut all, parts);
        all.truncate(len);
        let header_only = (len == 0 && start.is_some()).then_some(&[][..]);
        for bytes in all.chunks(self.conditions.max_part.max(1)).chain(header_only) {
            let part = Part { start: start.take(), bytes: bytes.to_vec() };
            self.used += part.size();
            self.buffered.push_back(Item::Part(part));
        }
        self.taken.0 += 1;
        if self.conditions.buffers {
            return Some(Sent { bytes: len, buffered: Some(self.taken), is_corked: false });
        }
        self.let_leave(now);
        Some(Sent { bytes: len, buffered: None, is_corked: false })
    }

    pub fn push(&mut self, now: Duration) {
        if !self.conditions.is_stalled && self.error.is_none() {
            self.let_leave(now);
        }
    }

    fn let_leave(&mut self, now: Duration) {
        let due = now.saturating_add(self.conditions.delay);
        self.under_way.extend(self.buffered.drain(..).map(|item| (due, item)));
        self.flushed = self.taken;
    }

    /// When its next message or transfer will move, unless it is stalled.
    pub fn next_due(&self) -> Option<Duration> {
        self.under_way.front().filter(|_| !self.conditions.is_stalled).map(|(due, _)| *due)
    }
}

#[derive(Default)]
pub(super) struct State {
    pub now: Duration,
    pub ends: Vec<End>,
    /// For each interface, the transfers that have ended.
    pub completions: Vec<VecDeque<Completion>>,
    pub allocations: Allocations,
    /// By the name of their domains.
    devices: BTreeMap<String, Device>,
}

impl State {
    pub fn device(&mut self, name: &str) -> Device {
        self.devices.entry(name.into()).or_default().clone()
    }

    /// Why `id` can no longer reach its peer.
    pub fn failure(&self, id: EndId) -> Option<Error> {
        let end = &self.ends[id.0];
        match end.other {
            _ if end.error.is_some() => end.error.clone(),
            None => Some(Status::NotConnected.into()),
            Some(other) => self.ends[other.0]
                .is_closed
                .then(|| Status::ConnectionReset.because("it has closed its connection or exited")),
        }
    }

    /// Delivers or carries out what `id` has sent, as far as it is due.
    pub fn advance(&mut self, id: EndId) {
        while self.ends[id.0].next_due().is_some_and(|due| due <= self.now)
            && let Some((_, item)) = self.ends[id.0].under_way.pop_front()
        {
            match item {
                Item::Part(part) => self.ends[id.0].arrived.push_back(part),
                Item::Transfer(operation, at, token) => {
                    let spec = self.ends[id.0].spec.clone();
                    if matches!(operation, Operation::Read(_)) {
                        self.let_write_pass(id);
                    }
                    let result =
                        self.failure(id).map_or_else(|| self.device(&spec.name).run(&operation, at), Err);
                    let end = &mut self.ends[id.0];
                    end.transfers -= 1;
                    self.completions[end.iface.0].push_back(Completion { token, result });
                    // What a peer sent before it closed is still delivered.
                    if let Some(error) = self.failure(id) {
                        self.fail(id, &error);
                    }
                }
            }
        }
    }

    /// Carries out `id`'s next transfer early, if that is a write which may pass. It is done again, and ends, in its turn.
    fn let_write_pass(&self, id: EndId) {
        let end = &self.ends[id.0];
        if let Some((due, Item::Transfer(write @ (Operation::Write(_) | Operation::WriteCopy(_)), at, _))) =
            end.under_way.front()
            && end.conditions.writes_pass_reads
            && *due <= self.now
            && self.failure(id).is_none()
        {
            _ = self.devices.get(&end.spec.name).map(|device| device.run(write, *at));
        }
    }

    /// Fails both ends of `id`'s connection. What has not arrived is lost.
    pub fn cut(&mut self, id: EndId, error: &Error) {
        self.fail(id, error);
        for other in (0..self.ends.len()).map(EndId) {
            if self.ends[other.0].other == Some(id) || self.ends[id.0].other == Some(other) {
                self.fail(other, &Status::ConnectionReset.because("the simulated lane was cut"));
            }
        }
    }

    fn fail(&mut self, id: EndId, error: &Error) {
        self.abandon(id, error);
        let end = &mut self.ends[id.0];
        end.under_way.clear();
        end.error.get_or_insert_with(|| error.clone());
    }

    /// What has left still arrives.
    pub fn close(&mut self, id: EndId) {
        self.abandon(id, &Status::Canceled.because("the connection was closed"));
        self.ends[id.0].is_closed = true;
    }

    /// Ends `id`'s transfers with `error`, and drops what it has buffered.
    fn abandon(&mut self, id: EndId, error: &Error) {
        let end = &mut self.ends[id.0];
        for item in end.under_way.iter().map(|(_, item)| item).chain(&end.buffered) {
            if let Item::Transfer(_, _, token) = item {
                self.completions[end.iface.0]
                    .push_back(Completion { token: *token, result: Err(error.clone()) });
            }
        }
        end.under_way.retain(|(_, item)| matches!(item, Item::Part(_)));
        end.buffered.clear();
        end.transfers = 0;
    }
}
