//! Work requests: staged for one connection at a time, posted together, and retired in order.
//!
//! A request needs a slot in its send queue, one in the completion queue, and perhaps a segment. A
//! send with data also needs one of the peer's credits. All are taken when it is staged.
//!
//! Its bytes are kept until it is retired, so that it can be done again if its queue pair fails.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::abi::ibv_wr_opcode::*;
use super::abi::*;
use super::address::Envelope;
use super::connection::{Connection, Phase};
use super::counters::Counters;
use super::detour::Detour;
use super::device::Device;
use super::keys::Obstacle;
use super::library::{Blank, check};
use super::queues::{BATCH, Pool, Segment};
use super::request::{Action, Held, Pieces, Request, Slot, Transfer};
use crate::sys::{Mapping, Placement};
use crate::types::framing::first_word;
use crate::types::span::append;
use crate::types::{
    Bytes, BytesMut, Completion, Endpoint, Header, MAX_IOV, Posted, Span, Target, TransferToken, Work,
};

/// Names a request in its completion. A receive's name is its segment, which lacks the top bit.
#[derive(Clone, Copy)]
pub struct RequestName {
    pub ep: Endpoint,
    /// The low bits of its place among all of the connection's requests, counting from 1.
    serial: u32,
}

impl RequestName {
    const MARK: u64 = 1 << 63;

    fn pack(self) -> u64 {
        RequestName::MARK | u64::from(self.ep.0) << 32 | u64::from(self.serial)
    }

    #[inline(always)]
    pub fn unpack(id: u64) -> Option<RequestName> {
        let ep = Endpoint(((id & !RequestName::MARK) >> 32) as u32);
        (id & RequestName::MARK != 0).then_some(RequestName { ep, serial: id as u32 })
    }
}

struct Batch {
    requests: [ibv_send_wr; BATCH],
    elements: [[ibv_sge; MAX_IOV]; BATCH],
}

// SAFETY: the pointers in the requests are set just before they are posted, and point into the batch.
unsafe impl Send for Batch {}

pub struct SendQueue {
    batch: Box<Batch>,
    staged: usize,
    /// The connection that the staged requests belong to.
    owner: Endpoint,
    /// What is left of the last staged request's segment, if it is a send.
    room: Span,
    /// Whether the batch must bring a completion.
    awaited: bool,
    free: Vec<Segment>,
    free_completions: usize,
    pub completed: VecDeque<Completion>,
    pool: Pool,
    /// A slot for each request, where bytes that went inline wait without holding a segment.
    slots: Mapping,
    free_slots: Vec<Slot>,
    counters: Arc<Counters>,
    device: Arc<Device>,
}

impl SendQueue {
    pub fn new(device: &Arc<Device>, counters: Arc<Counters>) -> Result<SendQueue> {
        let tuning = &device.tuning;
        let requests = std::array::from_fn(|_| ibv_send_wr::blank());
        let mut completed = VecDeque::new();
        completed.try_reserve_exact(tuning.completions)?;
        Ok(SendQueue {
            batch: Box::new(Batch { requests, elements: [[ibv_sge::blank(); MAX_IOV]; BATCH] }),
            staged: 0,
            owner: Endpoint::default(),
            room: Span::EMPTY,
            awaited: false,
            free: (0..tuning.send_buffers as u32).rev().map(Segment).collect(),
            free_completions: tuning.completions,
            completed,
            pool: Pool::new(device, tuning.send_buffers)?,
            slots: Mapping::private(
                tuning.completions * (tuning.inline + 1).next_multiple_of(8),
                Placement::ANYWHERE,
            )?,
            free_slots: (0..tuning.completions as u32).rev().map(Slot).collect(),
            counters,
            device: device.clone(),
        })
    }

    /// The connection that has requests staged.
    #[inline(always)]
    pub fn owner(&self) -> Option<Endpoint> {
        (self.staged > 0).then_some(self.owner)
    }

    /// Whether a send has filled its segment, so that waiting would only delay it.
    #[inline(always)]
    pub fn has_several(&self) -> bool {
        self.staged > 1
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.staged == BATCH
    }

    #[inline(always)]
    fn has_room(&self, connection: &Connection) -> bool {
        connection.phase == Phase::Open
            && connection.requests.len() < self.device.tuning.send_queue
            && self.free_completions > self.completed.len()
            && !self.is_full()
    }

    /// All of the room that is `held`.
    #[inline(always)]
    fn span(&self, held: Held) -> Span {
        let stride = self.device.tuning.inline;
        match held {
            Held::Nothing => Span::EMPTY,
            Held::Segment(segment) => self.pool.span(segment),
            Held::Inline(slot) => self.slots.span().skip(slot.0 as usize * stride).take(stride),
        }
    }

    /// Adds a request, which [`SendQueue::has_room`] for. It covers the first `len` of the bytes that it holds.
    #[inline(always)]
    fn stage(&mut self, connection: &mut Connection, request: Request, len: usize) {
        debug_assert!(self.owner().is_none_or(|owner| owner == connection.ep));
        let index = self.staged;
        (self.staged, self.owner, self.room) = (index + 1, connection.ep, Span::EMPTY);
        self.free_completions -= 1;
        self.awaited |= !matches!(request.action, Action::Send { .. });
        connection.staged.0 += 1;
        self.batch.elements[index][0] = match request.held {
            Held::Segment(segment) => self.pool.element(segment, len),
            held => ibv_sge { addr: self.span(held).address().0, length: len as u32, lkey: 0 },
        };
        let Batch { requests, elements } = &mut *self.batch;
        let staged = &mut requests[index];
        staged.wr_id = RequestName { ep: connection.ep, serial: connection.staged.0 as u32 }.pack();
        (staged.send_flags, staged.num_sge) = (0, (!matches!(request.held, Held::Nothing)).into());
        match &request.action {
            Action::Send { .. } | Action::Frame { .. } => staged.opcode = IBV_WR_SEND_WITH_IMM,
            Action::Transfer(_, at, transfer) => describe(staged, &mut elements[index], *at, transfer),
            Action::Nothing | Action::Ended(..) => describe_empty_write(staged),
        }
        connection.requests.push_back(request);
    }

    #[inline(always)]
    fn stage_send(&mut self, connection: &mut Connection, held: Held) {
        connection.sent.0 += 1;
        let action = Action::Send { ordinal: connection.sent, len: 0, credits: 0 };
        self.stage(connection, Request { held, action }, 0);
    }

    /// Makes sure that the last staged request is a send with room for `len` more bytes.
    #[inline(always)]
    fn reserve(&mut self, connection: &mut Connection, len: usize) -> Option<()> {
        if self.room.len() < len {
            let segment =
                (connection.credits > 0 && self.has_room(connection)).then(|| self.free.pop())??;
            connection.credits -= 1;
            self.stage_send(connection, Held::Segment(segment));
            self.room = self.pool.span(segment).take(connection.theirs.segment.get() as usize);
        }
        Some(())
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) {
        self.room = self.room.skip(len);
        self.batch.elements[self.staged - 1][0].length += len as u32;
    }

    /// Whether a message whose header has one word, and its `len` bytes, can now be staged whole.
    #[inline]
    pub fn reserve_short(&mut self, connection: &mut Connection, len: usize) -> bool {
        let len = len.saturating_add(16);
        len <= self.device.tuning.segment.min(connection.theirs.segment.get() as usize)
            && self.reserve(connection, len).is_some()
    }

    /// Stages the start of a message if given, and as much of `parts` as there is room for.
    #[inline]
    pub fn write(
        &mut self,
        connection: &mut Connection,
        start: Option<(&Header, usize)>,
        parts: &[Bytes<'_>],
    ) -> Option<usize> {
        if let Some((header, total)) = start {
            let len = 8 * (1 + header.words().len());
            self.reserve(connection, len)?;
            let words = self.room.start().cast::<u64>();
            for (index, word) in [first_word(header, total)].iter().chain(header.words()).enumerate() {
                // SAFETY: `reserve` made room for these words, in a segment that only we are using.
                unsafe { words.add(index).write_unaligned(word.to_le()) };
            }
            self.advance(len);
        }
        let (wanted, mut done) = (Bytes::total(parts), 0);
        while done < wanted && self.reserve(connection, 1).is_some() {
            // SAFETY: the room is in a segment that only we are using.
            let len = unsafe { BytesMut::new(self.room) }.gather(parts, done);
            self.advance(len);
            done += len;
        }
        (start.is_some() || done > 0 || wanted == 0).then_some(done)
    }

    /// Stages an empty send, which carries credits and needs none. False if there is no room.
    pub fn write_credits(&mut self, connection: &mut Connection) -> bool {
        self.has_room(connection).then(|| self.stage_send(connection, Held::Nothing)).is_some()
    }

    /// Stages an empty write, whose completion retires all before it.
    pub fn write_marker(&mut self, connection: &mut Connection) {
        if self.has_room(connection) {
            connection.usage.chores += 1;
            self.stage(connection, Request { held: Held::Nothing, action: Action::Nothing }, 0);
        }
    }

    /// How long a frame of the bypass could be staged now. It needs no credit, since the peer keeps no buffer for it.
    pub fn room_for_frame(&self, connection: &Connection) -> Option<usize> {
        let room = self.device.tuning.segment.min(connection.theirs.segment.get() as usize);
        (self.has_room(connection) && !self.free.is_empty()).then_some(room)
    }

    pub fn write_frame(&mut self, connection: &mut Connection, frame: &[u8]) {
        if let Some(segment) = self.free.pop() {
            let len = self.pool.bytes(segment).copy_from(Bytes::of(frame));
            connection.usage.chores += 1;
            let action = Action::Frame { len: len as u32 };
            self.stage(connection, Request { held: Held::Segment(segment), action }, len);
        }
    }

    /// Posts an empty write that is none of the connection's requests, on a queue pair that carries none yet.
    pub fn post_proof(&mut self, connection: &mut Connection) -> Result<()> {
        let (Some(pair), Some(detour)) = (&connection.pair, &mut connection.detour) else { return Ok(()) };
        // Proofs that nobody answers must leave room for the other peers.
        if self.free_completions <= self.completed.len().max(self.device.tuning.completions / 2) {
            return Err(Status::NoResource.because("the completion queue is busy"));
        }
        (self.free_completions, detour.holds_completion) = (self.free_completions - 1, true);
        let mut write = ibv_send_wr::blank();
        describe_empty_write(&mut write);
        write.wr_id = RequestName { ep: connection.ep, serial: 0 }.pack();
        write.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.bits();
        // SAFETY: the request is complete, and names no memory.
        check(unsafe { ibv_post_send(pair.queue.raw(), &mut write, &mut null_mut()) }, "post to a send queue")
    }

    /// Follows the completion of that write, or the end of its queue pair.
    pub fn end_proof(&mut self, detour: &mut Detour) {
        self.free_completions += usize::from(std::mem::take(&mut detour.holds_completion));
    }

    /// Stages a transfer.
    ///
    /// # Safety
    /// As for `Rma::post`.
    #[inline]
    pub unsafe fn transfer(
        &mut self,
        connection: &mut Connection,
        work: Work,
        at: Target,
        token: TransferToken,
    ) -> Result<Posted> {
        let len = self.validate(work, at)?;
        let is_copied = !matches!(work, Work::Read(_) | Work::Write(_)) && len > 0;
        if !self.has_room(connection) || is_copied && self.free.is_empty() {
            return Ok(Posted::NoRoom);
        }
        let counters = &self.counters;
        let (transfer, counter) = match work {
            Work::Read(pieces) => (Transfer::Read(Pieces::of(pieces)?), &counters.read_bytes),
            Work::ReadCopy(into) => (Transfer::ReadCopy(into), &counters.read_bytes),
            Work::Write(pieces) => (Transfer::Write(Pieces::of(pieces)?), &counters.written_bytes),
            Work::WriteCopy(_) => (Transfer::WriteCopy(len), &counters.written_bytes),
            Work::FetchAdd(addend) => (Transfer::FetchAdd(addend), &counters.atomics),
            Work::CompareSwap { expected, new } => {
                (Transfer::CompareSwap { expected, new }, &counters.atomics)
            }
        };
        counter.add(if transfer.is_atomic() { 1 } else { len });
        let segment = if is_copied { self.free.pop() } else { None };
        if let (Work::WriteCopy(parts), Some(segment)) = (work, segment) {
            // SAFETY: the caller's promise, and the segment is ours.
            unsafe { self.pool.span(segment).gather(parts, 0) };
        }
        let (held, action) =
            (segment.map_or(Held::Nothing, Held::Segment), Action::Transfer(token, at, transfer));
        self.stage(connection, Request { held, action }, len);
        Ok(Posted::Yes)
    }

    /// The length of `work`, unless the device would refuse it, which would end the queue pair.
    #[inline(always)]
    fn validate(&self, work: Work, at: Target) -> Result<usize> {
        let device = &*self.device;
        let (len, limit) = match work {
            Work::Read(pieces) | Work::Write(pieces) if pieces.len() > device.max_pieces => {
                return Err(too_large(pieces.len(), device.max_pieces, "pieces"));
            }
            Work::Read(pieces) | Work::Write(pieces) => (
                pieces.iter().fold(0, |sum, piece| piece.span.len().saturating_add(sum)),
                device.port.max_transfer,
            ),
            Work::ReadCopy(into) => (into.len(), device.tuning.segment),
            Work::WriteCopy(parts) => (Span::total(parts), device.tuning.segment),
            _ if device.atomics.is_none() => {
                return Err(Status::Unsupported.because("the device has no atomics"));
            }
            _ if !at.address.0.is_multiple_of(8) => {
                return Err(Status::InvalidParam.because("an atomic's address must be a multiple of 8"));
            }
            _ => (8, 8),
        };
        if len <= limit { Ok(len) } else { Err(too_large(len, limit, "bytes")) }
    }

    /// Hands the staged requests, which are `connection`'s, to the device with one doorbell. On a detour they only
    /// become ready for the bypass.
    #[inline]
    pub fn ring(&mut self, connection: &mut Connection) -> Result<()> {
        let count = std::mem::take(&mut self.staged);
        let awaited = std::mem::take(&mut self.awaited);
        self.room = Span::EMPTY;
        connection.posted = connection.staged;
        let pair = connection.pair.as_ref().filter(|_| connection.detour.is_none());
        let (tuning, counters, batch) = (&self.device.tuning, &*self.counters, &mut *self.batch);
        let (first, to) = (connection.requests.len() - count, connection.theirs.endpoint());
        let (requests, inline) = (batch.requests.as_mut_ptr(), pair.map_or(0, |pair| pair.inline));
        for (index, request) in connection.requests.range_mut(first..).enumerate() {
            // SAFETY: `index` is below `count`, so within the batch.
            let staged = unsafe { &mut *requests.add(index) };
            staged.next = if index + 1 < count { requests.wrapping_add(index + 1) } else { null_mut() };
            let length = batch.elements[index][0].length;
            staged.sg_list = batch.elements[index].as_mut_ptr();
            match &mut request.action {
                Action::Send { len, credits, .. } => {
                    (*len, *credits) = (length, *credits + std::mem::take(&mut connection.owed));
                    staged.imm_data = Envelope { to, credits: *credits, is_frame: false }.pack();
                    counters.sent_bytes.add(length as usize);
                }
                Action::Frame { .. } => staged.imm_data = Envelope { to, credits: 0, is_frame: true }.pack(),
                Action::Transfer(_, _, Transfer::WriteCopy(_)) => {}
                _ => continue,
            }
            let len = length as usize;
            if (1..=inline).contains(&len) {
                staged.send_flags = ibv_send_flags::IBV_SEND_INLINE.bits();
                counters.inline_requests.add(1);
                if let Held::Segment(segment) = request.held
                    && let Some(slot) = (len <= tuning.inline).then(|| self.free_slots.pop()).flatten()
                {
                    let copy = BytesMut::of_words(self.slots.words()).skip(slot.0 as usize * tuning.inline);
                    copy.copy_from(self.pool.bytes(segment).bytes().take(len));
                    // The post copies it, before anything else can take the segment.
                    self.free.push(segment);
                    request.held = Held::Inline(slot);
                }
            }
        }
        let Some(pair) = pair.filter(|_| count > 0) else { return Ok(()) };
        // Unsignalled requests at the end of an idle queue are never retired, so they may hold only half of anything.
        let scarce =
            self.free.len() < tuning.send_buffers / 2 || self.free_completions < tuning.completions / 2;
        connection.unsignalled += count;
        if awaited || scarce || connection.unsignalled >= tuning.moderation {
            // SAFETY: as above.
            unsafe { (*requests.add(count - 1)).send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.bits() };
            connection.unsignalled = 0;
            counters.signalled_requests.add(1);
        }
        counters.doorbells.add(1);
        counters.requests.add(count);
        // SAFETY: the list is complete, and its memory stays registered until each request is retired.
        check(unsafe { ibv_post_send(pair.queue.raw(), requests, &mut null_mut()) }, "post to a send queue")
    }

    /// Gives a new queue pair the requests that are left. Nothing is staged.
    pub fn repost(&mut self, connection: &mut Connection) -> Result<()> {
        let (count, mut posted) = (connection.requests.len(), Ok(()));
        connection.staged.0 -= count as u64;
        self.free_completions += count;
        for index in 1..=count {
            let Some(mut request) = connection.requests.pop_front() else { break };
            // The bypass has made up for it.
            if matches!(request.action, Action::Frame { .. }) {
                request.action = Action::Nothing;
            }
            let len = request.action.len();
            self.stage(connection, request, len);
            if self.is_full() || index == count {
                // Nothing may follow a gap, so after a failure the rest only finds the queue pair stopped.
                let rung =
                    self.ring(connection).inspect_err(|_| connection.pair.iter().for_each(|it| it.halt()));
                posted = posted.and(rung);
            }
        }
        posted
    }

    /// Retires the requests before `name`, and that one too if it `succeeded`.
    #[inline]
    pub fn retire(&mut self, connection: &mut Connection, name: RequestName, succeeded: bool) {
        let later = (connection.staged.0 as u32).wrapping_sub(name.serial) as usize + usize::from(!succeeded);
        while connection.requests.len() > later
            && let Some(Request { held, action }) = connection.requests.pop_front()
        {
            connection.tally.note(action.len());
            match action {
                Action::Transfer(token, _, transfer) => {
                    let result = Ok(self.take_result(held, &transfer));
                    self.completed.push_back(Completion { token, result });
                }
                Action::Ended(token, result) => self.report(token, result),
                Action::Nothing | Action::Frame { .. } | Action::Send { .. } => {}
            }
            self.release(held);
        }
    }

    /// Takes what the device has left in a transfer's segment, and gives an atomic's old value.
    #[inline(always)]
    fn take_result(&self, held: Held, transfer: &Transfer) -> u64 {
        let mut old = [0; 8];
        let (into, Held::Segment(segment)) = (
            match transfer {
                // SAFETY: `post`'s caller vouched for the place until now.
                Transfer::ReadCopy(into) => unsafe { BytesMut::new(*into) },
                _ if transfer.is_atomic() => BytesMut::of(&mut old),
                _ => return 0,
            },
            held,
        ) else {
            return 0;
        };
        let bytes = self.pool.bytes(segment).bytes();
        // The segment may last have held bytes that the program never initialised.
        rucx_ucs::memcheck::mark_defined(bytes.span().start(), bytes.len());
        into.copy_from(bytes);
        u64::from_ne_bytes(old)
    }

    /// Retires the oldest request of a connection on a detour, if it needs nothing more.
    pub fn retire_ended(&mut self, connection: &mut Connection) -> bool {
        let has_ended = |it: &Request| !matches!(it.action, Action::Send { .. } | Action::Transfer(..));
        let has_ended = connection.requests.front().is_some_and(has_ended);
        if has_ended {
            let name = RequestName { ep: connection.ep, serial: (connection.retired().0 + 1) as u32 };
            self.retire(connection, name, true);
            connection.retired_here += 1;
        }
        has_ended
    }

    /// A copy of the first `len` bytes that are `held`.
    pub fn held_bytes(&self, held: Held, len: usize) -> Result<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(len)?;
        // SAFETY: the room is ours, and no device writes to that of a send.
        append(&mut copy, &[unsafe { Bytes::new(self.span(held).take(len)) }]);
        Ok(copy)
    }

    /// Our memory for a read or a write, up to the end of its first piece.
    pub fn memory(&self, request: &Request) -> Span {
        match request.action.transfer() {
            Some(Transfer::Read(pieces) | Transfer::Write(pieces)) => pieces.first(),
            Some(Transfer::ReadCopy(into)) => *into,
            Some(Transfer::WriteCopy(len)) => self.span(request.held).take(*len),
            _ => Span::EMPTY,
        }
    }

    /// Fills `bytes` from that memory.
    pub fn load(&self, request: &Request, bytes: &mut [u8]) -> Result<(), Obstacle> {
        let from = self.memory(request).take(bytes.len());
        // SAFETY: `bytes` is borrowed.
        unsafe { self.device.keys.copier.copy(Span::of_mut(bytes).take(from.len()), from) }
    }

    /// Puts `bytes` into that memory, which is a read's.
    pub fn store(&self, request: &Request, bytes: &[u8]) -> Result<(), Obstacle> {
        let into = self.memory(request).take(bytes.len());
        // SAFETY: `post`'s caller vouched for the memory until the completion.
        unsafe { self.device.keys.copier.copy(into, Span::of(bytes).take(into.len())) }
    }

    /// Cuts the first `len` bytes, which have been moved, off a read or a write that no device has.
    pub fn skip(&self, request: &mut Request, len: usize) {
        let memory = self.memory(request);
        let Action::Transfer(_, at, transfer) = &mut request.action else { return };
        if let Transfer::WriteCopy(_) = transfer {
            // SAFETY: the bytes that it holds are ours, and the two parts may overlap.
            unsafe { memory.copy_from(memory.skip(len)) };
        }
        transfer.skip(len);
        at.address = at.address.offset(len);
    }

    /// Fails every request of a connection that has given up its queue pair. They keep their room until [`Self::reclaim`].
    pub fn abandon(&mut self, connection: &mut Connection, error: &Error) -> VecDeque<Request> {
        debug_assert!(connection.pair.is_none());
        if self.owner() == Some(connection.ep) {
            (self.staged, self.room, self.awaited) = (0, Span::EMPTY, false);
        }
        for request in &mut connection.requests {
            match std::mem::replace(&mut request.action, Action::Nothing) {
                Action::Ended(token, Ok(())) => self.report(token, Ok(())),
                Action::Ended(token, _) | Action::Transfer(token, ..) => {
                    self.report(token, Err(error.clone()))
                }
                _ => {}
            }
        }
        let mut requests = std::mem::take(&mut connection.requests);
        if connection.detour.as_ref().is_some_and(|detour| detour.holds_completion) {
            requests.push_back(Request { held: Held::Nothing, action: Action::Nothing });
        }
        requests
    }

    /// Frees the room of abandoned requests, whose queue pair has been destroyed.
    pub fn reclaim(&mut self, requests: VecDeque<Request>) {
        for request in requests {
            self.release(request.held);
        }
    }

    #[inline(always)]
    fn release(&mut self, held: Held) {
        match held {
            Held::Nothing => {}
            Held::Segment(segment) => self.free.push(segment),
            Held::Inline(slot) => self.free_slots.push(slot),
        }
        self.free_completions += 1;
    }

    fn report(&mut self, token: TransferToken, outcome: Result<()>) {
        self.completed.push_back(Completion { token, result: outcome.map(|()| 0) });
    }
}

fn describe_empty_write(staged: &mut ibv_send_wr) {
    (staged.opcode, staged.num_sge) = (IBV_WR_RDMA_WRITE, 0);
    staged.wr.rdma = RdmaTarget { remote_addr: 0, rkey: 0 };
}

#[inline(always)]
fn describe(staged: &mut ibv_send_wr, elements: &mut [ibv_sge], at: Target, transfer: &Transfer) {
    let (remote_addr, rkey) = (at.address.0, at.key);
    let atomic =
        |compare_add, swap| RemoteTarget { atomic: AtomicTarget { remote_addr, compare_add, swap, rkey } };
    let rdma = RemoteTarget { rdma: RdmaTarget { remote_addr, rkey } };
    (staged.opcode, staged.wr) = match *transfer {
        Transfer::Read(_) | Transfer::ReadCopy(_) => (IBV_WR_RDMA_READ, rdma),
        Transfer::Write(_) | Transfer::WriteCopy(_) => (IBV_WR_RDMA_WRITE, rdma),
        Transfer::FetchAdd(addend) => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(addend, 0)),
        Transfer::CompareSwap { expected, new } => (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(expected, new)),
    };
    if let Transfer::Read(pieces) | Transfer::Write(pieces) = transfer {
        // Some devices take an element of length 0 for one of 2 GiB.
        let pieces = pieces.all().iter().filter(|piece| !piece.span.is_empty());
        for (element, piece) in elements.iter_mut().zip(pieces) {
            *element = ibv_sge {
                addr: piece.span.address().0,
                length: piece.span.len() as u32,
                lkey: piece.keys.local,
            };
            staged.num_sge += 1;
        }
    }
}

#[cold]
fn too_large(amount: usize, limit: usize, unit: &str) -> Error {
    Status::ExceedsLimit.because(format!("a transfer of {amount} {unit} passes the limit of {limit}"))
}
