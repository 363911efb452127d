//! A simulated interface.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result, Status};
use zerocopy::FromBytes;

use super::device::Operation;
use super::spec::{Count, Counters, Spec};
use super::state::{End, EndId, IfaceId, Item, State};
use crate::api::{Am, Cma, Iface, Map, Rma};
use crate::sys::{Attachment, Control, Ready};
use crate::types::endpoints::Endpoints;
use crate::types::span::{append, read_in_process, write_in_process};
use crate::types::{
    Backlog, Bytes, BytesMut, Completion, Endpoint, Found, Header, Health, IfaceAttr, Lender, Link, Loan,
    MAX_CMA_IOV, MAX_IOV, MAX_SHORT, Method, Offer, Packet, PeerToken, Piece, Polled, Posted, RemoteAddress,
    Role, Sent, Seq, Side, Span, Target, TransferToken, Work,
};

struct Slot {
    id: EndId,
    /// Ours and the peer's, once connected.
    words: Option<[Arc<[AtomicU64]>; 2]>,
    /// The parts that the last poll gave.
    lent: Vec<Arc<Vec<u8>>>,
    is_end_reported: bool,
}

pub(super) struct SimIface {
    id: IfaceId,
    spec: Arc<Spec>,
    slots: Endpoints<Slot>,
    /// The endpoint that the next poll starts with.
    first: u32,
    state: Arc<Mutex<State>>,
}

impl SimIface {
    pub fn new(spec: Arc<Spec>, state: Arc<Mutex<State>>) -> SimIface {
        let mut locked = state.lock();
        let id = IfaceId(locked.completions.len());
        locked.completions.push(Default::default());
        drop(locked);
        SimIface { id, spec, slots: Endpoints::default(), first: 0, state }
    }

    /// Runs `action` on `ep`'s end, if it has one.
    fn with<T>(&self, ep: Endpoint, action: impl FnOnce(&mut State, EndId) -> T) -> Option<T> {
        self.slots.get(ep).map(|slot| action(&mut self.state.lock(), slot.id))
    }

    /// Runs `action` on `ep`'s end, if it reaches its peer. `None` from it counts as a refusal.
    fn attempt<T>(
        &self,
        ep: Endpoint,
        action: impl FnOnce(&mut End, Duration) -> Option<T>,
    ) -> Result<Option<T>> {
        let attempt = |state: &mut State, id| {
            state.failure(id).map_or(Ok(()), Err)?;
            let end = &mut state.ends[id.0];
            let outcome = action(end, state.now);
            end.counters.refusals += usize::from(outcome.is_none());
            Ok(outcome)
        };
        self.with(ep, attempt).unwrap_or_else(|| Err(Status::NotConnected.into()))
    }

    fn write_parts(
        &self,
        ep: Endpoint,
        start: Option<(Header, usize)>,
        parts: &[Bytes<'_>],
        method: Method,
    ) -> Option<Sent> {
        assert!(parts.len() <= MAX_IOV, "a send takes at most {MAX_IOV} parts");
        let send = |end: &mut End, now| {
            let sent = end.send(start, parts, now)?;
            match method {
                Method::Inline => end.counters.inline.note(sent.bytes),
                Method::Copy => end.counters.copy.note(sent.bytes),
                Method::ZeroCopy => end.counters.zero_copy.note(sent.bytes),
            }
            Some(sent)
        };
        self.attempt(ep, send).ok()?
    }

    fn admit_copy(
        &self,
        ep: Endpoint,
        lengths: &[usize],
        count: fn(&mut Counters) -> &mut Count,
    ) -> Result<()> {
        if lengths.len() > MAX_CMA_IOV {
            return Err(Status::ExceedsLimit.because(format!("one copy takes at most {MAX_CMA_IOV} pieces")));
        }
        let note = |end: &mut End, _| {
            (!end.conditions.refuses_copies).then(|| count(&mut end.counters).note(lengths.iter().sum()))
        };
        self.attempt(ep, note)?.ok_or_else(|| Error::os("use cross-memory attach", rustix::io::Errno::PERM))
    }

    /// The length of `work`, unless a device would refuse it.
    fn validate(&self, work: Work<'_>, at: Target) -> Result<usize> {
        let attr = self.spec.attr.transfers.ok_or(Status::Unsupported)?;
        let (len, limit) = match work {
            Work::Read(pieces) | Work::Write(pieces) if pieces.len() > attr.max_pieces => {
                (pieces.len(), attr.max_pieces)
            }
            Work::Read(pieces) | Work::Write(pieces) => {
                (pieces.iter().map(|piece| piece.span.len()).sum(), attr.pinned.max)
            }
            Work::ReadCopy(into) => (into.len(), attr.copied.max),
            Work::WriteCopy(parts) => (Span::total(parts), attr.copied.max),
            _ if attr.atomics.is_none() => return Err(Status::Unsupported.into()),
            _ if !at.address.0.is_multiple_of(8) => return Err(Status::InvalidParam.into()),
            _ => (8, 8),
        };
        if len <= limit { Ok(len) } else { Err(Status::ExceedsLimit.into()) }
    }

    /// Lets what is buffered leave, and moves what is due in both directions.
    fn drive(&self, state: &mut State) {
        for slot in self.slots.values() {
            state.ends[slot.id.0].push(state.now);
            [Some(slot.id), state.ends[slot.id.0].other]
                .into_iter()
                .flatten()
                .for_each(|id| state.advance(id));
        }
    }

    /// Why `slot` has ended, if that is to be reported now.
    fn unreported_end(&self, state: &State, slot: &Slot) -> Option<Error> {
        let other = &state.ends[state.ends[slot.id.0].other?.0];
        let is_due = other.arrived.is_empty() && other.under_way.is_empty() && !slot.is_end_reported;
        state.failure(slot.id).filter(|_| is_due && self.spec.reports_closing)
    }

    /// Describes the next thing that has come for `ep`, if there is one.
    fn take(&mut self, state: &mut State, ep: Endpoint, packet: &mut Packet) -> Option<()> {
        let error = self.unreported_end(state, self.slots.get(ep)?);
        let slot = self.slots.get_mut(ep)?;
        let (peer, other) = (state.ends[slot.id.0].peer, state.ends[slot.id.0].other?);
        if error.is_some() {
            slot.is_end_reported = true;
            packet.set_closed(peer, error);
            return Some(());
        }
        let sender = &mut state.ends[other.0];
        if sender.arrived.front()?.start.is_none() && sender.conditions.reads_directly {
            (packet.found, packet.peer) = (Found::Readable, peer);
            return Some(());
        }
        let part = sender.arrived.pop_front()?;
        sender.used -= part.size();
        (packet.found, packet.peer, packet.part) = (Found::More, peer, Span::of(&part.bytes));
        if let Some((header, total)) = part.start {
            (packet.found, packet.header, packet.total) = (Found::Message, header, total);
        }
        slot.lent.push(Arc::new(part.bytes));
        Some(())
    }

    fn release_parts(&mut self) {
        self.slots.iter_mut().for_each(|(_, slot)| slot.lent.clear());
    }
}

impl Lender for Vec<u8> {
    fn memory(&self) -> Bytes<'_> {
        Bytes::of(self)
    }
}

impl Drop for SimIface {
    fn drop(&mut self) {
        self.slots.values().for_each(|slot| self.state.lock().close(slot.id));
    }
}

impl Iface for SimIface {
    fn attr(&self) -> &IfaceAttr {
        &self.spec.attr
    }

    fn bytes_held(&self) -> usize {
        self.slots.values().map(|slot| self.state.lock().ends[slot.id.0].used).sum()
    }

    fn offer(&mut self, _: Role, peer: PeerToken, _: Option<&Control>) -> Result<(Endpoint, Offer)> {
        let mut state = self.state.lock();
        let id = EndId(state.ends.len());
        state.ends.push(End::new(&self.spec, self.id, peer));
        let ep = self.slots.insert(Slot { id, words: None, lent: Vec::new(), is_end_reported: false });
        Ok((ep, Offer { bytes: id.0.to_ne_bytes().to_vec(), fds: Vec::new() }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, _: Option<&Arc<Control>>) -> Result<Link> {
        let mut state = self.state.lock();
        let is_like_us = |id: &usize| state.ends.get(*id).is_some_and(|end| end.spec.name == self.spec.name);
        let (Some(slot), Some(other)) =
            (self.slots.get_mut(ep), usize::read_from_bytes(&theirs.bytes).ok().filter(is_like_us))
        else {
            return Err(Status::InvalidParam.because("the peer's offer is malformed"));
        };
        state.ends[slot.id.0].other = Some(EndId(other));
        slot.words = Some([slot.id.0, other].map(|id| state.ends[id].words.clone()));
        Ok(Link { device: self.spec.name.clone(), attr: self.spec.attr })
    }

    fn close(&mut self, ep: Endpoint) {
        self.with(ep, State::close);
        self.slots.remove(ep);
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        self.with(ep, |state, id| state.failure(id).is_none()) == Some(true)
    }

    fn health(&self, ep: Endpoint) -> Health {
        match self.with(ep, |state, id| (state.failure(id), state.ends[id.0].conditions.is_rerouted)) {
            Some((None, true)) => Health::Rerouted,
            Some((None, false)) => Health::Sound,
            _ => Health::Ended,
        }
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.spec.attr.transfers.map(|_| self as _)
    }

    fn map(&self) -> Option<&dyn Map> {
        (self.spec.attr.shared_words > 0).then_some(self)
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        self.spec.attr.read_peer.or(self.spec.attr.write_peer).map(|_| self as _)
    }
}

impl Am for SimIface {
    fn send_short(&mut self, data: Bytes<'_>, word: u64, ep: Endpoint, kind: u8) -> bool {
        let send = |end: &mut End, now| {
            end.room(true).filter(|room| data.len() <= MAX_SHORT.min(*room) && !end.conditions.buffers)?;
            end.counters.short.note(data.len());
            end.send(Some((Header::new(kind, [word]), data.len())), &[data], now)
        };
        self.spec.attr.inline.is_some() && matches!(self.attempt(ep, send), Ok(Some(_)))
    }

    fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Bytes<'_>],
        total: usize,
        method: Method,
    ) -> Option<Sent> {
        self.write_parts(ep, Some((*header, total)), parts, method)
    }

    fn send_more(&mut self, ep: Endpoint, parts: &[Bytes<'_>], method: Method) -> Option<Sent> {
        self.write_parts(ep, None, parts, method)
    }

    fn poll(&mut self, out: &mut [Packet]) -> Polled {
        self.release_parts();
        let (shared, bound) = (self.state.clone(), self.slots.bound());
        let (mut state, mut count) = (shared.lock(), 0);
        self.drive(&mut state);
        self.first = (self.first + 1) % bound.max(1);
        for ep in (self.first..bound).chain(0..self.first).map(Endpoint) {
            while let Some(packet) = out.get_mut(count)
                && self.take(&mut state, ep, packet).is_some()
            {
                count += 1;
                if packet.found == Found::Readable {
                    return Polled { count, has_more: true };
                }
            }
        }
        Polled { count, has_more: count == out.len() }
    }

    fn lend(&mut self, ep: Endpoint, part: Bytes<'_>) -> Option<Loan> {
        let parts = &self.slots.get(ep)?.lent;
        let whole = parts.iter().find(|whole| Span::of(whole).covers(part.span()))?;
        Loan::new(whole.clone(), part)
    }

    fn can_leave_rest(&self) -> bool {
        true
    }

    fn recv_into(&mut self, ep: Endpoint, parts: &[BytesMut<'_>]) -> usize {
        let read = |state: &mut State, id: EndId| {
            let other = state.ends[id.0].other?;
            let sender = &mut state.ends[other.0];
            let bytes = &mut sender.arrived.front_mut().filter(|part| part.start.is_none())?.bytes;
            let len = parts.iter().fold(0, |done, into| done + into.copy_from(Bytes::of(bytes).skip(done)));
            bytes.drain(..len);
            if bytes.is_empty() {
                sender.arrived.pop_front();
            }
            sender.used -= len;
            Some(len)
        };
        self.with(ep, read).flatten().unwrap_or(0)
    }

    fn expect_reply(&mut self) {}

    fn push(&mut self) {
        let state = &mut *self.state.lock();
        self.slots.values().for_each(|slot| state.ends[slot.id.0].push(state.now));
    }

    fn flushed(&self, ep: Endpoint) -> Seq {
        self.with(ep, |state, id| state.ends[id.0].flushed).unwrap_or_default()
    }

    fn backlog(&mut self, ep: Endpoint) -> Backlog {
        let size = |item: &Item| if let Item::Part(part) = item { part.size() } else { 0 };
        let at_risk = self.with(ep, |state, id| state.ends[id.0].buffered.iter().map(size).sum());
        Backlog { is_backed_up: false, bytes_at_risk: at_risk.unwrap_or(0) }
    }

    fn finish(&mut self, ep: Endpoint) -> bool {
        self.drive(&mut self.state.lock());
        self.with(ep, |state, id| state.ends[id.0].buffered.is_empty() && state.ends[id.0].transfers == 0)
            != Some(false)
    }

    fn on_ready(&mut self, _: Ready) {}

    fn needs_events(&self) -> bool {
        false
    }

    fn unwatch(&mut self) -> bool {
        false
    }

    fn arm(&mut self) -> bool {
        self.release_parts();
        let mut state = self.state.lock();
        self.drive(&mut state);
        let has_news = |slot: &Slot| {
            state.ends[slot.id.0].other.is_some_and(|other| !state.ends[other.0].arrived.is_empty())
                || self.unreported_end(&state, slot).is_some()
        };
        state.completions[self.id.0].is_empty() && !self.slots.values().any(has_news)
    }

    fn wake_peer(&mut self, ep: Endpoint) -> bool {
        let wake = |end: &mut End, _| {
            end.counters.wakes += usize::from(end.used > 0);
            Some(end.used > 0)
        };
        self.attempt(ep, wake) == Ok(Some(true))
    }
}

impl Rma for SimIface {
    unsafe fn post(
        &mut self,
        ep: Endpoint,
        work: Work<'_>,
        at: Target,
        token: TransferToken,
    ) -> Result<Posted> {
        let len = self.validate(work, at)?;
        // SAFETY: the caller keeps the memory valid until the completion, after which the operation is not run.
        let operation = unsafe {
            let (into, from) = (
                |it: &Piece| (BytesMut::new(it.span), Some(it.keys.local)),
                |it: &Piece| (Bytes::new(it.span), it.keys.local),
            );
            match work {
                Work::Read(pieces) => Operation::Read(pieces.iter().map(into).collect()),
                Work::Write(pieces) => Operation::Write(pieces.iter().map(from).collect()),
                Work::ReadCopy(into) => Operation::Read(vec![(BytesMut::new(into), None)]),
                Work::WriteCopy(parts) => {
                    let mut bytes = Vec::with_capacity(len);
                    parts.iter().for_each(|part| _ = append(&mut bytes, &[Bytes::new(*part)]));
                    Operation::WriteCopy(bytes)
                }
                Work::FetchAdd(addend) => Operation::FetchAdd(addend),
                Work::CompareSwap { expected, new } => Operation::CompareSwap { expected, new },
            }
        };
        let queue = |end: &mut End, _| {
            (end.transfers < end.conditions.max_transfers).then_some(())?;
            match work {
                Work::Read(_) => end.counters.read.note(len),
                Work::Write(_) => end.counters.write.note(len),
                Work::ReadCopy(_) => end.counters.read_copy.note(len),
                Work::WriteCopy(_) => end.counters.write_copy.note(len),
                Work::FetchAdd(_) | Work::CompareSwap { .. } => end.counters.atomic.note(len),
            }
            end.transfers += 1;
            end.buffered.push_back(Item::Transfer(operation, at, token));
            Some(Posted::Yes)
        };
        Ok(self.attempt(ep, queue)?.unwrap_or(Posted::NoRoom))
    }

    fn completed(&mut self) -> Option<Completion> {
        self.state.lock().completions[self.id.0].pop_front()
    }

    fn is_idle(&mut self, ep: Endpoint) -> bool {
        self.finish(ep) && self.with(ep, |state, id| state.ends[id.0].under_way.is_empty()) != Some(false)
    }

    fn cancel(&mut self, ep: Endpoint) {
        self.with(ep, |state, id| {
            state.cut(id, &Status::EndpointTimeout.because("its transfers were cancelled"))
        });
    }

    fn catch_up(&mut self) {
        self.drive(&mut self.state.lock());
    }
}

impl Map for SimIface {
    fn attach(&self, _: Endpoint, key: &[u8]) -> Result<Attachment> {
        self.spec.attr.mapped.ok_or(Status::Unsupported)?;
        self.state.lock().allocations.attach(key)
    }

    fn shared_words(&self, ep: Endpoint, side: Side) -> &[AtomicU64] {
        match (self.slots.get(ep).and_then(|slot| slot.words.as_ref()), side) {
            (Some([words, _]), Side::Ours) | (Some([_, words]), Side::Theirs) => words,
            (None, _) => &[],
        }
    }
}

impl Cma for SimIface {
    fn read(&mut self, ep: Endpoint, pieces: &[(BytesMut<'_>, RemoteAddress)]) -> Result<()> {
        let lengths: Vec<_> = pieces.iter().map(|(piece, _)| piece.len()).collect();
        self.admit_copy(ep, &lengths, |counters| &mut counters.cma_read).map(|()| read_in_process(pieces))
    }

    fn write(
        &mut self,
        ep: Endpoint,
        pieces: &[(Bytes<'_>, RemoteAddress)],
        latch: Option<RemoteAddress>,
    ) -> Result<()> {
        let lengths: Vec<_> = pieces.iter().map(|(piece, _)| piece.len()).collect();
        self.admit_copy(ep, &lengths, |counters| &mut counters.cma_write)?;
        write_in_process(latch.map(|latch| (Bytes::of(&[1]), latch)).as_slice());
        write_in_process(pieces);
        Ok(())
    }
}
