//! Work requests: staged for one connection at a time, posted together, and retired in order.
//!
//! A request needs a slot in its send queue, one in the completion queue, and perhaps a segment. A
//! send with data also needs one of the peer's credits. All are taken when it is staged.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::abi::ibv_wr_opcode::*;
use super::abi::*;
use super::address::Envelope;
use super::connection::{Connection, Phase, Request, Waiter};
use super::counters::Counters;
use super::device::Device;
use super::library::{Blank, check};
use super::queues::{BATCH, Pool, Segment};
use crate::types::framing::first_word;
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

    /// Adds a request, which [`SendQueue::has_room`] for. With a segment, it covers the first `len` bytes of that.
    #[inline(always)]
    fn stage(
        &mut self,
        connection: &mut Connection,
        opcode: Type,
        request: Request,
        len: usize,
    ) -> &mut ibv_send_wr {
        debug_assert!(self.owner().is_none_or(|owner| owner == connection.ep));
        let index = self.staged;
        (self.staged, self.owner, self.room) = (index + 1, connection.ep, Span::EMPTY);
        self.free_completions -= 1;
        self.awaited |= !matches!(request.waiter, Waiter::Nobody);
        connection.staged.0 += 1;
        let staged = &mut self.batch.requests[index];
        staged.wr_id = RequestName { ep: connection.ep, serial: connection.staged.0 as u32 }.pack();
        (staged.opcode, staged.send_flags, staged.num_sge) = (opcode, 0, 0);
        if let Some(segment) = request.segment {
            (self.batch.elements[index][0], staged.num_sge) = (self.pool.element(segment, len), 1);
        }
        connection.requests.push_back(request);
        staged
    }

    /// Makes sure that the last staged request is a send with room for `len` more bytes.
    #[inline(always)]
    fn reserve(&mut self, connection: &mut Connection, len: usize) -> Option<()> {
        if self.room.len() < len {
            let segment =
                (connection.credits > 0 && self.has_room(connection)).then(|| self.free.pop())??;
            connection.credits -= 1;
            self.stage(
                connection,
                IBV_WR_SEND_WITH_IMM,
                Request { segment: Some(segment), waiter: Waiter::Nobody },
                0,
            );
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
        self.stage_empty(connection, IBV_WR_SEND_WITH_IMM).is_some()
    }

    /// Stages an empty write, whose completion retires all before it.
    pub fn write_marker(&mut self, connection: &mut Connection) {
        if let Some(staged) = self.stage_empty(connection, IBV_WR_RDMA_WRITE) {
            staged.wr.rdma = RdmaTarget { remote_addr: 0, rkey: 0 };
            self.awaited = true;
        }
    }

    fn stage_empty(&mut self, connection: &mut Connection, opcode: Type) -> Option<&mut ibv_send_wr> {
        let request = Request { segment: None, waiter: Waiter::Nobody };
        self.has_room(connection).then(|| self.stage(connection, opcode, request, 0))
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
        let segment = if is_copied { self.free.pop() } else { None };
        let counters = &self.counters;
        let (opcode, waiter, counter) = match work {
            Work::Read(_) => (IBV_WR_RDMA_READ, Waiter::Done(token), &counters.read_bytes),
            Work::ReadCopy(into) => (IBV_WR_RDMA_READ, Waiter::Bytes(token, into), &counters.read_bytes),
            Work::Write(_) | Work::WriteCopy(_) => {
                (IBV_WR_RDMA_WRITE, Waiter::Done(token), &counters.written_bytes)
            }
            Work::FetchAdd(_) => (IBV_WR_ATOMIC_FETCH_AND_ADD, Waiter::OldValue(token), &counters.atomics),
            Work::CompareSwap { .. } => {
                (IBV_WR_ATOMIC_CMP_AND_SWP, Waiter::OldValue(token), &counters.atomics)
            }
        };
        counter.add(if matches!(waiter, Waiter::OldValue(_)) { 1 } else { len });
        let (index, remote_addr, rkey) = (self.staged, at.address.0, at.key);
        self.stage(connection, opcode, Request { segment, waiter }, len).wr = match work {
            Work::FetchAdd(compare_add) => {
                RemoteTarget { atomic: AtomicTarget { remote_addr, compare_add, swap: 0, rkey } }
            }
            Work::CompareSwap { expected, new } => {
                RemoteTarget { atomic: AtomicTarget { remote_addr, compare_add: expected, swap: new, rkey } }
            }
            _ => RemoteTarget { rdma: RdmaTarget { remote_addr, rkey } },
        };
        match (work, segment) {
            (Work::Read(pieces) | Work::Write(pieces), _) => {
                // Some devices take an element of length 0 for one of 2 GiB.
                let pieces = pieces.iter().filter(|piece| !piece.span.is_empty());
                for (element, piece) in self.batch.elements[index].iter_mut().zip(pieces) {
                    *element = ibv_sge {
                        addr: piece.span.address().0,
                        length: piece.span.len() as u32,
                        lkey: piece.keys.local,
                    };
                    self.batch.requests[index].num_sge += 1;
                }
            }
            (Work::WriteCopy(parts), Some(segment)) => {
                // SAFETY: the caller's promise, and the segment is ours.
                unsafe { self.pool.span(segment).gather(parts, 0) };
            }
            _ => {}
        }
        Ok(Posted::Yes)
    }

    /// The length of `work`, unless the device would refuse it, which would end the connection.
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

    /// Hands the staged requests, which are `connection`'s, to the device with one doorbell.
    #[inline]
    pub fn ring(&mut self, connection: &mut Connection) -> Result<()> {
        let count = std::mem::take(&mut self.staged);
        let awaited = std::mem::take(&mut self.awaited);
        self.room = Span::EMPTY;
        let Some(pair) = connection.pair.as_ref().filter(|_| count > 0) else { return Ok(()) };
        let (tuning, counters, batch) = (&self.device.tuning, &*self.counters, &mut *self.batch);
        let first = connection.requests.len() - count;
        let requests = batch.requests.as_mut_ptr();
        for (index, request) in connection.requests.range_mut(first..).enumerate() {
            // SAFETY: `index` is below `count`, so within the batch.
            let staged = unsafe { &mut *requests.add(index) };
            staged.next = if index + 1 < count { requests.wrapping_add(index + 1) } else { null_mut() };
            let len = if request.segment.is_some() { batch.elements[index][0].length as usize } else { 0 };
            staged.sg_list = batch.elements[index].as_mut_ptr();
            if staged.opcode == IBV_WR_SEND_WITH_IMM {
                let credits = std::mem::take(&mut connection.owed);
                staged.imm_data = Envelope { to: connection.theirs.endpoint(), credits }.pack();
                counters.sent_bytes.add(len);
            }
            if matches!(staged.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE)
                && (1..=pair.inline).contains(&len)
            {
                // The post copies it, before anything else can take the segment.
                staged.send_flags = ibv_send_flags::IBV_SEND_INLINE.bits();
                self.free.extend(request.segment.take());
                counters.inline_requests.add(1);
            }
        }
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
        connection.posted = connection.staged;
        counters.doorbells.add(1);
        counters.requests.add(count);
        // SAFETY: the list is complete, and its memory stays registered until each request is retired.
        check(unsafe { ibv_post_send(pair.queue.raw(), requests, &mut null_mut()) }, "post to a send queue")
    }

    /// Retires the requests before `name`, and that one too if it `succeeded`.
    #[inline]
    pub fn retire(&mut self, connection: &mut Connection, name: RequestName, succeeded: bool) {
        let later = (connection.staged.0 as u32).wrapping_sub(name.serial) as usize + usize::from(!succeeded);
        while connection.requests.len() > later
            && let Some(request) = connection.requests.pop_front()
        {
            let bytes = request.segment.map_or(Bytes::EMPTY, |segment| self.pool.bytes(segment).bytes());
            let mut old = [0; 8];
            if matches!(request.waiter, Waiter::Bytes(..) | Waiter::OldValue(_)) {
                // The segment may last have held bytes that the program never initialised.
                rucx_ucs::memcheck::mark_defined(bytes.span().start(), bytes.len());
            }
            match request.waiter {
                // SAFETY: `post`'s caller vouched for the place until now.
                Waiter::Bytes(_, into) => unsafe { BytesMut::new(into) }.copy_from(bytes),
                Waiter::OldValue(_) => BytesMut::of(&mut old).copy_from(bytes),
                Waiter::Nobody | Waiter::Done(_) => 0,
            };
            self.release(request, Ok(u64::from_ne_bytes(old)));
        }
    }

    /// Fails every request of a connection that has given up its queue pair. They keep their room until [`Self::reclaim`].
    pub fn abandon(&mut self, connection: &mut Connection, error: &Error) -> VecDeque<Request> {
        debug_assert!(connection.pair.is_none());
        if self.owner() == Some(connection.ep) {
            (self.staged, self.room, self.awaited) = (0, Span::EMPTY, false);
        }
        for request in &mut connection.requests {
            self.report(std::mem::replace(&mut request.waiter, Waiter::Nobody), Err(error.clone()));
        }
        std::mem::take(&mut connection.requests)
    }

    /// Frees the room of abandoned requests, whose queue pair has been destroyed.
    pub fn reclaim(&mut self, requests: VecDeque<Request>) {
        for request in requests {
            self.release(request, Ok(0));
        }
    }

    #[inline(always)]
    fn release(&mut self, request: Request, result: Result<u64>) {
        self.free.extend(request.segment);
        self.free_completions += 1;
        self.report(request.waiter, result);
    }

    #[inline(always)]
    fn report(&mut self, waiter: Waiter, result: Result<u64>) {
        if let Waiter::Done(token) | Waiter::Bytes(token, _) | Waiter::OldValue(token) = waiter {
            self.completed.push_back(Completion { token, result });
        }
    }
}

#[cold]
fn too_large(amount: usize, limit: usize, unit: &str) -> Error {
    Status::ExceedsLimit.because(format!("a transfer of {amount} {unit} passes the limit of {limit}"))
}
