//! Put, get and atomics, at the side that starts them.
//!
//! Memory that we can map is reached by loads and stores, and any other by messages, which the
//! target applies in order. The two never overlap, so one peer's operations take effect in order.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{Ordering, fence};

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{MemoryType, RemoteAddress, Span};

use super::buffer::{Buffer, Bytes};
use super::channels::Channel;
use super::credit::OVERHEAD;
use super::device::{Underway, Way};
use super::inbox::Destination;
use super::key::RemoteKey;
use super::memory::{Access, Atomic};
use super::outbox::Prompt;
use super::peer::{Peer, PeerId};
use super::region::stale_key;
use super::request::{Job, Request, Stage, done};
use super::source::Source;
use super::types::{Cookie, EndpointId, Issued, RequestId};
use super::wire::{AtomicForm, Message, violation};
use super::{Core, try_push};
use crate::select::{Operation, Protocol};

pub(super) const PUT_PIECE: usize = 1 << 20;
/// The target copies what it cannot send at once, so that later puts cannot change an answer.
pub(super) const GET_PIECE: usize = 128 << 10;
/// The most that the answers which a target owes us can take of its memory.
pub(super) const ANSWER_WINDOW: usize = 4 * (GET_PIECE + OVERHEAD);

/// A peer's region, within this process's reach.
pub(super) enum Direct {
    Mapped(Span),
    Imported(rucx_uct::gpu::Import),
}

struct Question {
    request: RequestId,
    length: usize,
    /// Its answer shows that this many of our messages have taken effect.
    confirms: u64,
    is_read: bool,
}

/// Our one-sided messages to one peer.
#[derive(Default)]
pub(crate) struct Remote {
    pub(super) sent: u64,
    pub(super) confirmed: u64,
    questions: VecDeque<Question>,
    /// Those of them that are gets or atomics.
    reads: usize,
    window_used: usize,
    /// The puts since the last flush, and whether that followed a single one.
    puts: u8,
    flushes_each_put: bool,
    pub(super) underway: Underway,
}

impl Remote {
    /// Counts a put. True if a flush is likely to come next, so that one message should carry both.
    fn foresees_flush(&mut self) -> bool {
        self.puts = self.puts.saturating_add(1);
        self.puts == 1 && self.flushes_each_put && self.questions.is_empty()
    }

    pub(super) fn note_flush(&mut self) {
        if self.puts > 0 {
            self.flushes_each_put = mem::take(&mut self.puts) == 1;
        }
    }

    /// Has `flush` end with an answer that nothing else waits for, if that will confirm all that was sent.
    pub(super) fn adopt_question(&mut self, flush: RequestId) -> bool {
        let is_spare =
            |last: &&mut Question| last.request == RequestId::default() && last.confirms == self.sent;
        self.questions.back_mut().filter(is_spare).map(|last| last.request = flush).is_some()
    }

    /// Notes that the first `count` messages have taken effect.
    pub(super) fn confirm(&mut self, count: u64) {
        self.confirmed = self.confirmed.max(count.min(self.sent));
    }

    /// Whether a get or an atomic has yet to end.
    pub(super) fn is_reading(&self) -> bool {
        self.reads > 0 || self.underway.is_reading()
    }

    /// Whether all that was sent is known to have taken effect.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.are_messages_settled() & (self.underway.all == 0)
    }

    #[inline(always)]
    pub fn are_messages_settled(&self) -> bool {
        self.sent == self.confirmed
    }
}

impl Core {
    /// The peer's region, mapped here, if it can be.
    #[inline(always)]
    pub(super) fn mapped(&mut self, id: PeerId, key: &RemoteKey) -> Result<Option<Span>> {
        let Some(peer) = self.peers.get(id).filter(|peer| can_map(peer, key)) else { return Ok(None) };
        let attachment = key.0.attachment.get_or_init(|| {
            let lane = peer.link.as_ref()?.messages;
            let transport = self.context.domains()[lane.iface.index()].component();
            let attached = self.ifaces[lane.iface.index()].attach(lane.ep, key.part_for(transport)?);
            attached
                .inspect_err(|error| rucx_ucs::info!("reaching a region of {peer} by messages: {error}"))
                .ok()
                .filter(|attachment| attachment.span().is_none_or(|memory| memory.len() >= key.len()))
                .filter(|_| key.address().0.is_multiple_of(8))
                .inspect(|attachment| {
                    key.0.pinnable.get_or_init(|| self.context.pinnable(attachment.span()?));
                })
        });
        attachment.as_ref().map(|attachment| attachment.span().ok_or_else(stale_key)).transpose()
    }

    /// The same, if an operation of `len` bytes may use it now, in which case that is counted.
    #[inline(always)]
    fn mapped_now(&mut self, ep: EndpointId, key: &RemoteKey, len: usize) -> Result<Option<Span>> {
        let id = self.endpoint(ep)?.peer;
        if !self.peers.get(id).is_some_and(is_unobstructed) {
            return Ok(None);
        }
        Ok(self.mapped(id, key)?.inspect(|_| self.count_sent(id, ep, Protocol::Mapped, len)))
    }

    #[inline(always)]
    pub(super) fn put(
        &mut self,
        ep: EndpointId,
        source: &mut Source<'_>,
        at: RemoteAddress,
        key: &RemoteKey,
        cookie: Cookie,
    ) -> Result<Issued> {
        if source.len() == 0 {
            return Ok(done(0));
        }
        let offset = key.0.bounds.admit(at, source.len(), Access::REMOTE_WRITE)?;
        let memory = if source.is_on_gpu() { None } else { self.mapped_now(ep, key, source.len())? };
        let Some(memory) = memory else {
            return self.put_by_message(ep, source, at, key, cookie);
        };
        // SAFETY: the key keeps the region mapped, and a source is readable.
        unsafe { memory.skip(offset).gather(source.parts(), 0) };
        check_still_mapped(key).map(|()| done(source.len()))
    }

    /// [`Core::put`], if the region is already mapped here and nothing is in the way.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(super) unsafe fn put_mapped(
        &mut self,
        ep: EndpointId,
        data: Span,
        at: RemoteAddress,
        key: &RemoteKey,
    ) -> Option<()> {
        let offset =
            key.0.bounds.admit(at, data.len(), Access::REMOTE_WRITE).ok().filter(|_| !data.is_empty())?;
        let memory = self.mapped_already(ep, key, data.len())?;
        // SAFETY: the key keeps the region mapped, and the caller vouches for `data`.
        unsafe { memory.skip(offset).copy_from(data) };
        // The general path then finds the key stale, and says so.
        is_still_mapped(key).then_some(())
    }

    /// The same for [`Core::atomic`]. Gives the old value.
    #[inline(always)]
    pub(super) fn atomic_mapped(
        &mut self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
    ) -> Option<u64> {
        key.0.bounds.admit_atomic(at, atomic).ok()?;
        let memory = self.mapped_already(ep, key, atomic.width.bytes())?;
        // SAFETY: it was admitted, and the key keeps the region mapped.
        Some(unsafe { key.0.bounds.apply(memory, at, atomic) }).filter(|_| is_still_mapped(key))
    }

    /// [`Core::mapped_now`], unless that would have to map it or fail.
    #[inline(always)]
    fn mapped_already(&mut self, ep: EndpointId, key: &RemoteKey, len: usize) -> Option<Span> {
        let (memory, endpoint) = (key.0.attachment.get()?.as_ref()?.span()?, self.endpoints.get_mut(ep)?);
        let peer = self.peers.get_mut(endpoint.peer)?;
        if !(is_unobstructed(peer) && can_map(peer, key)) {
            return None;
        }
        peer.sent += 1;
        endpoint.sent[Protocol::Mapped as usize].add(len);
        Some(memory)
    }

    #[inline(never)]
    fn put_by_message(
        &mut self,
        ep: EndpointId,
        source: &mut Source<'_>,
        at: RemoteAddress,
        key: &RemoteKey,
        cookie: Cookie,
    ) -> Result<Issued> {
        let (id, from) = self.endpoint(ep).map(|endpoint| (endpoint.peer, endpoint.listed_as))?;
        let has_rails = self.link(id).is_some_and(|link| link.rails.is_some());
        let is_on_host = !source.is_on_gpu() && key.0.gpu.is_none();
        let is_prompt =
            source.len() <= PUT_PIECE && !has_rails && is_on_host && self.mapped(id, key)?.is_none();
        let (region, total) = (key.0.packed.region, source.len());
        let asks = is_prompt && self.peers.get_mut(id).is_some_and(|peer| peer.remote.foresees_flush());
        let message =
            if asks { Message::PutAndFlush { region, at, from } } else { Message::Put { region, at, from } };
        let prompt =
            Prompt { message, operation: Operation::RegisteredMemory, prefix: &[], needs_credit: false };
        self.reserve_request()?;
        let begun = is_prompt.then(|| self.send_promptly(ep, prompt, source)).flatten();
        if begun.is_some() {
            self.note_unconfirmed(id, ep);
            asks.then(|| self.await_answer(id, RequestId::default(), 0));
            self.await_peer(id);
        }
        self.follow_prompt(ep, (begun, total), source, cookie, || Ok(Job::Put { key: key.clone(), at }))
    }

    #[inline(always)]
    pub(super) fn get(
        &mut self,
        ep: EndpointId,
        into: &mut Buffer,
        at: RemoteAddress,
        key: &RemoteKey,
        cookie: Cookie,
    ) -> Result<Issued> {
        let len = into.len();
        if len == 0 {
            return Ok(done(0));
        }
        let offset = key.0.bounds.admit(at, len, Access::REMOTE_READ)?;
        into.prepare(len)?;
        let memory = if into.staged().is_some() { None } else { self.mapped_now(ep, key, len)? };
        let Some(memory) = memory else {
            return self.enqueue_into(ep, into, cookie, Job::Get { key: key.clone(), at, asked: 0 });
        };
        // SAFETY: the key keeps the region mapped.
        into.write(0, unsafe { Bytes::new(memory.skip(offset).take(len)) });
        check_still_mapped(key).map(|()| done(len))
    }

    /// `old` is empty unless the word's old value is wanted.
    #[inline(always)]
    pub(super) fn atomic(
        &mut self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
        old: &mut Buffer,
        cookie: Cookie,
    ) -> Result<Issued> {
        key.0.bounds.admit_atomic(at, atomic)?;
        let Some(memory) = self.mapped_now(ep, key, atomic.width.bytes())? else {
            return self.enqueue_into(ep, old, cookie, Job::Atomic { key: key.clone(), at, atomic });
        };
        // SAFETY: it was admitted, and the key keeps the region mapped.
        atomic.width.store(unsafe { key.0.bounds.apply(memory, at, atomic) }, old);
        check_still_mapped(key).map(|()| done(old.len()))
    }

    #[inline(never)]
    pub(super) fn enqueue_into(
        &mut self,
        ep: EndpointId,
        into: &mut Buffer,
        cookie: Cookie,
        job: Job,
    ) -> Result<Issued> {
        let peer = self.endpoint(ep)?.peer;
        self.reserve_operation(peer)?;
        let id = self.enqueue(Request::new(cookie, mem::take(into), job, peer, ep));
        Ok(self.issued_into(id, into))
    }

    /// Where a peer's address lies in this process.
    pub(super) fn key_pointer(
        &mut self,
        ep: EndpointId,
        key: &RemoteKey,
        at: RemoteAddress,
    ) -> Result<*mut u8> {
        let id = self.endpoint(ep)?.peer;
        let offset = key.0.bounds.admit(at, 1, Access::all())?;
        let is_ours = self
            .peers
            .get(id)
            .and_then(|peer| peer.profile.as_ref())
            .is_some_and(|profile| profile.worker == self.wireup.address.worker_id());
        if key.memory_type() == MemoryType::Cuda && !is_ours {
            return self.gpu_pointer(id, key, at);
        }
        let memory = if is_ours {
            let backing = self
                .context
                .0
                .regions
                .read()
                .get(&key.0.packed.region)
                .ok_or_else(stale_key)?
                .backing
                .clone();
            backing
                .filter(|backing| backing.span().len() >= key.len())
                .map(|backing| key.0.own.get_or_init(|| backing).span())
        } else {
            self.mapped(id, key)?
        };
        let unmapped =
            || Status::Unreachable.because("only memory that rucx allocated on this host can be mapped");
        Ok(memory.ok_or_else(unmapped)?.skip(offset).start())
    }

    pub(super) fn start_one_sided(&mut self, id: RequestId) -> Option<bool> {
        let request = self.requests.get(id)?;
        let (Job::Put { key, .. } | Job::Get { key, .. } | Job::Atomic { key, .. } | Job::Array { key, .. }) =
            &request.job
        else {
            return None;
        };
        let (peer, key) = (request.peer, key.clone());
        if self.link(peer)?.rails.is_some() || key.0.packed.atomics.is_some() {
            match self.start_by_device(id, peer, &key) {
                Way::Taken => return Some(true),
                Way::Blocked => return None,
                Way::Other => {}
            }
        }
        let applied = match self.direct_way(id, peer, &key) {
            Ok(None) => return self.send_one_sided(id, peer, &key),
            Ok(Some(way)) => {
                self.settle_messages(peer).then_some(())?;
                self.apply_directly(id, &key, &way)
            }
            Err(error) => Err(error),
        };
        match applied {
            Ok(()) => self.complete(id),
            Err(error) => self.abort(id, error),
        }
        Some(true)
    }

    /// How a queued operation can reach the peer's region with no message, if it can.
    pub(super) fn direct_way(
        &mut self,
        id: RequestId,
        peer: PeerId,
        key: &RemoteKey,
    ) -> Result<Option<Direct>> {
        match key.0.gpu {
            Some(_) => Ok(self.import_for(id, key)?.map(Direct::Imported)),
            None => Ok(self.mapped(peer, key)?.map(Direct::Mapped)),
        }
    }

    /// Whether our one-sided messages are known to have taken effect. If not, the peer is asked.
    pub(super) fn settle_messages(&mut self, peer: PeerId) -> bool {
        let unsettled =
            self.peers.get(peer).map(|peer| &peer.remote).filter(|remote| !remote.are_messages_settled());
        let Some(remote) = unsettled else { return true };
        if remote.questions.back().is_none_or(|question| question.confirms < remote.sent) {
            self.ask(peer, Message::Flush {}, RequestId::default(), 0);
        }
        false
    }

    /// Carries out a queued operation, but does not end it.
    pub(super) fn apply_directly(&mut self, id: RequestId, key: &RemoteKey, way: &Direct) -> Result<()> {
        let memory = match way {
            Direct::Imported(import) => return self.copy_imported(id, key, import),
            Direct::Mapped(memory) => *memory,
        };
        let Request { job, buffer, peer, endpoint, done, .. } =
            self.requests.get(id).ok_or(Status::NoElem)?;
        let (bounds, mut len) = (key.0.bounds, buffer.len());
        let place =
            |at: &RemoteAddress| memory.skip(at.0.wrapping_sub(bounds.start.0) as usize).take(buffer.len());
        // SAFETY: each was admitted as it was started, and the key keeps the region mapped.
        unsafe {
            match job {
                Job::Put { at, .. } | Job::Notice { at, .. } => {
                    buffer.copy_out(*done, place(at).skip(*done))?
                }
                Job::Get { at, .. } => buffer.copy_in(0, place(at))?,
                Job::Atomic { at, atomic, .. } => {
                    atomic.width.store(bounds.apply(memory, *at, *atomic), buffer);
                    len = atomic.width.bytes();
                }
                Job::Array { at, array, inputs, .. } => {
                    array.run_mapped(memory, bounds, *at, inputs, buffer)?;
                    len = array.length;
                }
                _ => {}
            }
        }
        self.count_sent(*peer, *endpoint, Protocol::Mapped, len);
        check_still_mapped(key)
    }

    pub(super) fn send_one_sided(&mut self, id: RequestId, peer: PeerId, key: &RemoteKey) -> Option<bool> {
        let (request, region) = (self.requests.get(id)?, key.0.packed.region);
        let (endpoint, done, end) = (request.endpoint, request.done, request.end);
        let from = self.origin(endpoint);
        let len = match request.job {
            Job::Put { at, .. } | Job::Notice { at, .. } => {
                let len = PUT_PIECE.min(end - done);
                self.emit_put(id, peer, Message::Put { region, at: at.offset(done), from }, len)?;
                len
            }
            Job::Array { .. } => self.send_array(id, region)?,
            Job::Get { at, asked, .. } => {
                let length = GET_PIECE.min(end - asked);
                self.ask(peer, Message::Get { region, at: at.offset(asked), length }, id, length)?;
                let request = self.requests.get_mut(id)?;
                request.job = Job::Get { key: key.clone(), at, asked: asked + length };
                if asked + length == end {
                    request.stage = Stage::Asked;
                }
                length
            }
            Job::Atomic { at, atomic, .. } => {
                let message = AtomicForm::message(region, at, atomic, end > 0, from);
                if end > 0 {
                    self.ask(peer, message, id, 0)?;
                    self.requests.get_mut(id)?.stage = Stage::Asked;
                } else {
                    self.post(peer, message);
                    self.note_unconfirmed(peer, endpoint);
                    self.complete_after_post(peer, id);
                }
                atomic.width.bytes()
            }
            _ => return None,
        };
        self.count_sent(peer, endpoint, self.link(peer)?.tables.eager(len).0, len);
        Some(true)
    }

    /// Starts a message that writes the request's next `len` bytes, if there is room.
    pub(super) fn emit_put(
        &mut self,
        id: RequestId,
        peer: PeerId,
        message: Message,
        len: usize,
    ) -> Option<()> {
        let (_, method) = self.link(peer)?.tables.eager(len);
        let ep = self.requests.get(id)?.endpoint;
        self.emit(id, message, len, method).then_some(())?;
        self.note_unconfirmed(peer, ep);
        self.await_peer(peer);
        Some(())
    }

    /// How a refusal names an endpoint.
    pub(super) fn origin(&self, ep: EndpointId) -> Channel {
        self.endpoints.get(ep).map(|endpoint| endpoint.listed_as).unwrap_or_default()
    }

    /// Counts a message that has no answer.
    #[inline]
    pub(super) fn note_unconfirmed(&mut self, peer: PeerId, ep: EndpointId) {
        if let Some(remote) = self.peers.get_mut(peer).map(|peer| &mut peer.remote) {
            remote.sent += 1;
            self.endpoints.get_mut(ep).into_iter().for_each(|endpoint| endpoint.unconfirmed = remote.sent);
        }
    }

    /// Sends a message that the target answers with `length` bytes, unless it owes us too much already.
    pub(super) fn ask(
        &mut self,
        id: PeerId,
        message: Message,
        request: RequestId,
        length: usize,
    ) -> Option<()> {
        self.await_answer(id, request, length).map(|()| self.post(id, message))
    }

    /// Accounts for such a message, which the caller then posts.
    pub(super) fn await_answer(&mut self, id: PeerId, request: RequestId, length: usize) -> Option<()> {
        let remote = &mut self.peers.get_mut(id)?.remote;
        if remote.window_used + length + OVERHEAD > ANSWER_WINDOW {
            return None;
        }
        let is_read = self
            .requests
            .get(request)
            .is_some_and(|read| !matches!(read.job, Job::Flush { .. } | Job::Close));
        if let Err(error) =
            try_push(&mut remote.questions, Question { request, length, confirms: remote.sent + 1, is_read })
        {
            self.doom(id, error);
            return None;
        }
        remote.sent += 1;
        remote.reads += usize::from(is_read);
        remote.window_used += length + OVERHEAD;
        Some(())
    }

    pub(super) fn on_answer(
        &mut self,
        id: PeerId,
        failure: Option<Status>,
        value: u64,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let question = self.peers.get(id).and_then(|peer| peer.remote.questions.front());
        let fits = |question: &&Question| total == if failure.is_none() { question.length } else { 0 };
        let request =
            question.filter(fits).ok_or_else(|| violation("it gave an answer to no question"))?.request;
        match (failure, self.requests.get_mut(request)) {
            (Some(status), _) => self.abort(request, self.refusal(id, status)),
            (None, Some(Request { job: Job::Atomic { atomic, .. }, buffer, done, end, .. })) => {
                atomic.width.store(value, buffer);
                *done = *end;
            }
            (None, _) => {}
        }
        if total == 0 {
            self.end_answer(id);
            return Ok(());
        }
        self.flow(id, Destination::Answer(request), total, part)
    }

    pub(super) fn end_answer(&mut self, id: PeerId) {
        let Some(remote) = self.peers.get_mut(id).map(|peer| &mut peer.remote) else { return };
        let Some(question) = remote.questions.pop_front() else { return };
        remote.window_used -= question.length + OVERHEAD;
        remote.reads -= usize::from(question.is_read);
        remote.confirm(question.confirms);
        self.end_receive_if_whole(question.request);
    }

    pub(super) fn on_fault(&mut self, id: PeerId, failure: Option<Status>, of: Channel) {
        let ep = self.peers.get(id).and_then(|peer| peer.channels.get(&of).copied()).unwrap_or_default();
        self.keep_fault(ep, self.refusal(id, failure.unwrap_or(Status::Io)));
    }

    /// Whether an operation through `key` would now be a load or a store. If it needs a connection, that is started.
    pub(super) fn is_mapped_now(&mut self, ep: EndpointId, key: &RemoteKey) -> Result<bool> {
        let id = self.endpoint(ep)?.peer;
        self.dial(id);
        let peer = self.peers.get(id).ok_or(Status::NotConnected)?;
        let is_free = peer.error.clone().map_or(Ok(is_unobstructed(peer)), Err)?;
        Ok(is_free && self.mapped(id, key)?.is_some())
    }

    #[cold]
    fn refusal(&self, id: PeerId, status: Status) -> Error {
        let who = self.peers.get(id).map(ToString::to_string).unwrap_or_default();
        status.because(format!("{who} refused a one-sided operation: the key is stale, or does not allow it"))
    }
}

#[inline(always)]
pub(super) fn can_map(peer: &Peer, key: &RemoteKey) -> bool {
    peer.link.as_ref().is_some_and(|link| link.model.messages.attr.mapped.is_some())
        && peer.profile.as_ref().is_some_and(|profile| profile.context == key.0.packed.context)
}

/// Whether the region outlived the access that has just been made. Its owner may unmap it at any moment.
#[inline(always)]
fn is_still_mapped(key: &RemoteKey) -> bool {
    fence(Ordering::Acquire);
    key.0.attachment.get().and_then(Option::as_ref).is_some_and(|attachment| attachment.span().is_some())
}

#[inline(always)]
fn check_still_mapped(key: &RemoteKey) -> Result<()> {
    if is_still_mapped(key) { Ok(()) } else { Err(stale_key()) }
}

/// Whether a load or store would overtake no earlier operation.
#[inline(always)]
fn is_unobstructed(peer: &Peer) -> bool {
    peer.outbox.is_clear && peer.remote.is_settled()
}
