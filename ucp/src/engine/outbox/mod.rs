//! What waits to leave for one peer, and the order in which it does.
//!
//! First the rest of a message that has begun; then control messages, which never wait for credit;
//! then data that a receiver has asked for; then flushes whose operations have ended; then the operations.
#![allow(unsafe_code)]

mod control;
mod pump;

use std::collections::VecDeque;

use rucx_ucs::{Error, Result};
use rucx_uct::{MAX_IOV, Method, Sent, Span, Ticket};

use super::block::Block;
use super::buffer::Parts;
use super::channels::Channels;
use super::credit::OVERHEAD;
use super::ledger::Place;
use super::peer::PeerId;
use super::queues::Operations;
use super::request::{Job, Request, Stage, done};
use super::service::Urgency;
use super::source::Source;
use super::types::{Cookie, EndpointId, Issued, RequestId, SendMode};
use super::wire::Message;
use super::{Core, try_push};
use crate::select::Operation;

/// The rest of a message that the transport has taken only part of.
enum Rest {
    Of { request: RequestId, end: usize, method: Method },
    Owned { block: Block, at: usize },
}

struct Control {
    message: Message,
    payload: Block,
    /// Ends once this has left.
    then: Option<RequestId>,
}

/// Its queues may hold requests that have ended or moved on; those are skipped.
#[derive(Default)]
pub(crate) struct Outbox {
    /// Whether the peer is connected and nothing waits, so that a new message may go at once.
    pub is_clear: bool,
    rest: Option<Rest>,
    control: VecDeque<Control>,
    bulk: VecDeque<RequestId>,
    confirmations: VecDeque<RequestId>,
    pub operations: Operations,
    /// Endpoints whose close the peer has yet to be told of.
    pub closed: Channels,
    /// Whether nothing may leave, since the connection may be about to end.
    pub is_paused: bool,
    /// Sends that the transport has, but could still lose with this process.
    held: VecDeque<(Ticket, RequestId)>,
    pub last_held: Option<Ticket>,
    /// The memory taken by answers in `control`.
    pub answer_bytes: usize,
    /// Payload bytes sent in this turn.
    moved: usize,
    /// For how many turns the peer has taken nothing.
    idle_turns: u8,
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.takes_control()
            && self.bulk.len() | self.confirmations.len() == 0
            && self.operations.is_empty()
            && self.closed.is_empty()
    }

    /// Whether a send can join those that the transport is holding back, with no allocation.
    #[inline(always)]
    pub fn is_gathering(&self) -> bool {
        self.is_clear && self.last_held.is_some() && self.held.len() != self.held.capacity()
    }

    #[inline(always)]
    pub fn hold(&mut self, ticket: Ticket, id: RequestId) {
        self.held.push_back((ticket, id));
        self.last_held = Some(ticket);
    }

    pub fn has_operations(&self) -> bool {
        !self.operations.is_empty()
    }

    #[inline(always)]
    pub fn takes_control(&self) -> bool {
        self.rest.is_none() && self.control.is_empty() && !self.is_paused
    }

    /// Drops what has been waiting for a connection that is now ending.
    pub fn discard_unsent(&mut self) {
        *self = Outbox { last_held: self.last_held, ..Outbox::default() };
    }

    /// The payload that waits here, and not in a request.
    pub fn owned_bytes(&self) -> usize {
        let rest = if let Some(Rest::Owned { block, at }) = &self.rest { block.len() - at } else { 0 };
        rest + self.control.iter().map(|control| control.payload.len()).sum::<usize>()
    }

    pub fn is_mid_request(&self) -> bool {
        matches!(self.rest, Some(Rest::Of { .. }))
    }

    pub fn is_sending(&self, id: RequestId) -> bool {
        matches!(self.rest, Some(Rest::Of { request, .. }) if request == id)
    }
}

/// A message that may be able to leave within the call that sends it.
pub(super) struct Prompt<'a> {
    pub message: Message,
    /// The table that picks its protocol.
    pub operation: Operation,
    /// What precedes the data.
    pub prefix: &'a [u8],
    pub needs_credit: bool,
}

impl Request {
    /// The next `len` bytes to send, or as many as fit.
    #[inline]
    fn next_parts(&self, len: usize) -> Parts {
        let prefix = if let Job::AmSend { header, .. } = &self.job { header.span() } else { Span::EMPTY };
        let (mut parts, of_prefix) = (Parts::default(), prefix.skip(self.done).take(len));
        parts.push(of_prefix);
        self.buffer.window(self.done.saturating_sub(prefix.len()), len - of_prefix.len(), &mut parts);
        parts
    }

    /// Why those could not be fetched from a GPU.
    #[inline]
    fn staging_failure(&self) -> Option<Error> {
        self.buffer.staged()?.failure().cloned()
    }
}

impl Core {
    /// Sends `source` as one message if it can leave now, and otherwise queues `job`.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        ep: EndpointId,
        prompt: Option<Prompt<'_>>,
        source: &mut Source<'_>,
        cookie: Cookie,
        job: impl FnOnce() -> Result<Job>,
    ) -> Result<Issued> {
        self.reserve_request()?;
        let total = source.len() + prompt.as_ref().map_or(0, |prompt| prompt.prefix.len());
        let begun =
            prompt.filter(|_| !source.is_on_gpu()).and_then(|prompt| self.send_promptly(ep, prompt, source));
        self.follow_prompt(ep, (begun, total), source, cookie, job)
    }

    /// The rest of [`Core::send`], given what has left of a message of `total` bytes.
    #[inline(always)]
    pub(super) fn follow_prompt(
        &mut self,
        ep: EndpointId,
        (begun, total): (Option<(Sent, Method)>, usize),
        source: &mut Source<'_>,
        cookie: Cookie,
        job: impl FnOnce() -> Result<Job>,
    ) -> Result<Issued> {
        match begun {
            Some((Sent { bytes, held: None }, _)) if bytes == total => Ok(done(source.len())),
            Some((sent, method)) => self.continue_send(ep, source, cookie, job(), sent, method),
            None => self.enqueue_send(ep, source, cookie, job()?),
        }
    }

    #[inline(always)]
    pub(super) fn send_promptly(
        &mut self,
        ep: EndpointId,
        prompt: Prompt<'_>,
        source: &Source<'_>,
    ) -> Option<(Sent, Method)> {
        let endpoint = self.endpoints.get_mut(ep)?;
        let peer = self.peers.get_mut(endpoint.peer).filter(|peer| peer.outbox.is_clear)?;
        let (link, total) = (peer.link.as_ref()?, source.len().saturating_add(prompt.prefix.len()));
        let protocol = link.tables.protocol(prompt.operation, total);
        let method = protocol.method().filter(|_| source.parts().len() < MAX_IOV)?;
        let cost = if prompt.needs_credit { total.saturating_add(OVERHEAD) } else { 0 };
        let credit_left = peer.credit.available.checked_sub(cost)?;
        let mut joined = Parts::default();
        let parts = if prompt.prefix.is_empty() {
            source.parts()
        } else {
            [Span::of(prompt.prefix)].iter().chain(source.parts()).for_each(|part| _ = joined.push(*part));
            &joined
        };
        let iface = &mut self.ifaces[link.messages.iface.index()];
        // SAFETY: a source is readable.
        let sent = unsafe { iface.send(link.messages.ep, &prompt.message.header(), parts, total, method) }?;
        peer.credit.available = credit_left;
        peer.sent += 1;
        endpoint.sent[protocol as usize].add(source.len());
        Some((sent, method))
    }

    /// Makes a request of a message that has begun to leave.
    #[inline(never)]
    fn continue_send(
        &mut self,
        ep: EndpointId,
        source: &mut Source<'_>,
        cookie: Cookie,
        job: Result<Job>,
        sent: Sent,
        method: Method,
    ) -> Result<Issued> {
        let peer = self.endpoint(ep)?.peer;
        let request = job.and_then(|job| Ok(Request::new(cookie, source.keep()?, job, peer, ep)));
        // Half a message cannot be taken back.
        let request = request.inspect_err(|error| self.doom(peer, error.clone()))?;
        let end = request.end;
        let id = self.requests.insert(Request { stage: Stage::Sending, ..request });
        if sent.bytes < end {
            self.relink(id, Place::Open);
        }
        self.note_sent(peer, id, sent, end, method);
        Ok(self.issued(id))
    }

    #[inline(never)]
    fn enqueue_send(
        &mut self,
        ep: EndpointId,
        source: &mut Source<'_>,
        cookie: Cookie,
        job: Job,
    ) -> Result<Issued> {
        let peer = self.endpoint(ep)?.peer;
        self.reserve_operation(peer)?;
        let id = self.enqueue(Request::new(cookie, source.keep()?, job, peer, ep));
        Ok(self.issued(id))
    }

    /// Queues a flush or a close that has only the connection left to wait for.
    pub(super) fn enqueue_confirmation(&mut self, peer_id: PeerId, id: RequestId) {
        let Some(outbox) = self.peers.get_mut(peer_id).map(|peer| &mut peer.outbox) else { return };
        outbox.is_clear = false;
        match try_push(&mut outbox.confirmations, id) {
            Ok(()) => self.mark_busy(peer_id, Urgency::Later),
            Err(error) => self.doom(peer_id, error),
        }
    }

    /// Queues the data that a receiver has asked for.
    pub(super) fn enqueue_bulk(&mut self, peer_id: PeerId, id: RequestId) -> Result<()> {
        let Some(peer) = self.peers.get_mut(peer_id) else { return Ok(()) };
        try_push(&mut peer.outbox.bulk, id)?;
        peer.outbox.is_clear = false;
        self.mark_busy(peer_id, Urgency::Later);
        Ok(())
    }

    /// Starts a message that carries the request's next `len` bytes. False if there is no room.
    pub(super) fn emit(&mut self, id: RequestId, message: Message, len: usize, method: Method) -> bool {
        let Some(request) = self.requests.get(id) else { return false };
        let (peer, end) = (request.peer, request.done + len);
        let Some(lane) = self.link(peer).map(|link| link.messages) else { return false };
        let parts = request.next_parts(len);
        if let Some(error) = request.staging_failure() {
            // Its reader could not tell that bytes are missing.
            if request.done > 0 && matches!(request.job, Job::StreamSend) {
                self.doom(peer, error.clone());
            }
            self.retract(id, error);
            return false;
        }
        // SAFETY: a send's buffer is readable.
        let sent =
            unsafe { self.ifaces[lane.iface.index()].send(lane.ep, &message.header(), &parts, len, method) };
        sent.inspect(|sent| self.note_sent(peer, id, *sent, end, method)).is_some()
    }

    #[inline]
    fn note_held(&mut self, id: PeerId, sent: Sent) {
        if let Some(peer) = self.peers.get_mut(id).filter(|_| sent.held.is_some()) {
            peer.outbox.last_held = sent.held;
            self.mark_busy(id, Urgency::Soon);
        }
    }

    /// Accounts for a part of the message that ends at `end` of the request.
    fn note_sent(&mut self, peer_id: PeerId, id: RequestId, sent: Sent, end: usize, method: Method) {
        self.note_held(peer_id, sent);
        let (Some(peer), Some(request)) = (self.peers.get_mut(peer_id), self.requests.get_mut(id)) else {
            return;
        };
        request.done += sent.bytes;
        peer.outbox.moved += sent.bytes;
        if request.done < end {
            peer.outbox.rest = Some(Rest::Of { request: id, end, method });
            peer.outbox.is_clear = false;
            return self.mark_busy(peer_id, Urgency::Later);
        }
        if request.done < request.end {
            return;
        }
        // Its staging buffers can serve the next send. Nothing was fetched that has not left.
        let _ = request.buffer.settle();
        let is_eager = !matches!(request.stage, Stage::Pipelined { .. });
        if is_eager && matches!(request.job, Job::TagSend { mode: SendMode::Synchronous, .. }) {
            request.stage = Stage::Unmatched(None);
            self.move_to(id, Place::Answering);
            return self.await_peer(peer_id);
        }
        self.complete_after(peer_id, id, sent.held);
    }

    /// Ends a request once the transport has let go of all up to `ticket`.
    pub(super) fn complete_after(&mut self, peer_id: PeerId, id: RequestId, ticket: Option<Ticket>) {
        let (Some(ticket), Some(peer), Some(request)) =
            (ticket, self.peers.get_mut(peer_id), self.requests.get_mut(id))
        else {
            return self.complete(id);
        };
        request.stage = Stage::Held;
        let is_listed = matches!(request.links.place, Place::Open | Place::Stalled);
        match try_push(&mut peer.outbox.held, (ticket, id)) {
            Ok(()) if is_listed => self.move_to(id, Place::Nowhere),
            Ok(()) => {}
            Err(error) => {
                self.doom(peer_id, error.clone());
                self.abort(id, error);
            }
        }
    }

    /// Aborts the requests that wait for the transport: an endpoint's, or all.
    #[cold]
    pub(super) fn abort_held(&mut self, peer: PeerId, of: Option<EndpointId>, error: &Error) {
        let mut index = 0;
        while let Some(&(_, id)) = self.peers.get(peer).and_then(|peer| peer.outbox.held.get(index)) {
            if self.requests.get(id).is_some_and(|request| of.is_none_or(|ep| request.endpoint == ep)) {
                self.abort(id, error.clone());
            }
            index += 1;
        }
    }

    /// Lets go of the buffer of a request that is being aborted in the middle of a message.
    pub(super) fn detach_from_outbox(&mut self, peer_id: PeerId, id: RequestId) {
        let Some(peer) = self.peers.get_mut(peer_id).filter(|peer| peer.error.is_none()) else { return };
        let (Some(Rest::Of { request: sending, end, .. }), Some(request)) =
            (&peer.outbox.rest, self.requests.get_mut(id))
        else {
            return;
        };
        if *sending != id {
            return;
        }
        let block = match Block::new(end - request.done) {
            Ok(block) => block,
            Err(error) => return self.doom(peer_id, error),
        };
        let mut room = block.span();
        while !room.is_empty() {
            // SAFETY: the block is ours, and a send's buffer is readable.
            let copied = unsafe { room.gather(&request.next_parts(room.len()), 0) };
            if let Some(error) = request.staging_failure() {
                return self.doom(peer_id, error);
            }
            (request.done, room) = (request.done + copied, room.skip(copied));
        }
        peer.outbox.rest = Some(Rest::Owned { block, at: 0 });
    }
}
