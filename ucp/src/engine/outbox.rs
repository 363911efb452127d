//! What waits to leave for one peer, and the order in which it does.
//!
//! First the rest of a message that has begun; then control messages, which never wait for credit;
//! then data that a receiver has asked for; then flushes whose operations have ended; then the operations.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

use rucx_ucs::{Error, Result};
use rucx_uct::{MAX_IOV, Method, Sent, Span, Ticket};

use super::block::Block;
use super::buffer::{Bytes, Parts};
use super::channels::{Channel, Channels};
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

/// The most messages, and the most bytes, that one peer is sent before anything else gets a turn.
const TURN: usize = 256;
const TURN_BYTES: usize = 2 << 20;

/// Among more than so many peers with output, one that has taken nothing for so many turns gets only one in as many.
const CROWD: usize = 16;
const DORMANT_TURNS: u8 = 64;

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
        peer.sent += u64::from(rucx_ucs::clock::COUNTING);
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

    /// Tells a peer that an endpoint has been closed. Those that must wait share their messages.
    pub(super) fn post_closed(&mut self, id: PeerId, channel: Channel) {
        if !self.send_closed(id, channel..channel.next())
            && let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.error.is_none() && !peer.is_muted)
        {
            peer.outbox.closed.insert(channel..channel.next());
            peer.outbox.is_clear = false;
            self.mark_busy(id, Urgency::Later);
        }
    }

    fn send_closed(&mut self, id: PeerId, Range { start, end }: Range<Channel>) -> bool {
        let is_sent = self.post_now(id, Message::Closed { start, end });
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.tally.closes_sent += u64::from(is_sent));
        is_sent
    }

    /// Sends a control message if it can leave at once.
    pub(super) fn post_now(&mut self, id: PeerId, message: Message) -> bool {
        self.peers
            .get(id)
            .is_some_and(|peer| peer.error.is_none() && !peer.is_muted && peer.outbox.takes_control())
            && self.send_control(id, message, Bytes::of(&[])).is_some()
    }

    /// Queues the data that a receiver has asked for.
    pub(super) fn enqueue_bulk(&mut self, peer_id: PeerId, id: RequestId) -> Result<()> {
        let Some(peer) = self.peers.get_mut(peer_id) else { return Ok(()) };
        try_push(&mut peer.outbox.bulk, id)?;
        peer.outbox.is_clear = false;
        self.mark_busy(peer_id, Urgency::Later);
        Ok(())
    }

    /// Sends a control message, now or as soon as there is room.
    #[inline]
    pub(super) fn post(&mut self, peer: PeerId, message: Message) {
        self.post_with(peer, message, Bytes::of(&[]));
    }

    #[inline(never)]
    pub(super) fn post_with(&mut self, id: PeerId, message: Message, payload: Bytes<'_>) {
        if let Err(error) = self.try_post(id, message, payload) {
            self.doom(id, error);
        }
        if let Message::Done { send, .. } = message {
            self.forget_offer(id, send);
        }
        use Message::{Answer, Credit, Done, Finished, Goodbye, Halt, Refusal, Return, Stay};
        let is_reply =
            matches!(message, Answer { .. } | Done { .. } | Finished { .. } | Stay {} | Goodbye { .. });
        if !is_reply && !matches!(message, Credit { .. } | Refusal { .. } | Return { .. } | Halt { .. }) {
            self.await_peer(id);
        }
    }

    fn try_post(&mut self, id: PeerId, message: Message, payload: Bytes<'_>) -> Result<()> {
        if self.peers.get(id).is_none_or(|peer| peer.error.is_some() || peer.is_muted) {
            return Ok(());
        }
        let may_go = self.peers.get(id).is_some_and(|peer| peer.outbox.takes_control());
        let sent = if may_go { self.send_control(id, message, payload) } else { None };
        let Some(peer) = self.peers.get_mut(id) else { return Ok(()) };
        match sent {
            Some(sent) if sent == payload.len() => return Ok(()),
            Some(sent) => {
                peer.outbox.rest = Some(Rest::Owned { block: payload.skip(sent).to_block()?, at: 0 })
            }
            None => {
                try_push(
                    &mut peer.outbox.control,
                    Control { message, payload: payload.to_block()?, then: None },
                )?;
                peer.outbox.answer_bytes += answer_cost(message, payload.len());
            }
        }
        peer.outbox.is_clear = false;
        self.mark_busy(id, Urgency::Later);
        Ok(())
    }

    /// Ends a request once the control message just posted is safe from this process's death.
    pub(super) fn complete_after_post(&mut self, peer: PeerId, id: RequestId) {
        match (
            self.peers.get_mut(peer).and_then(|peer| peer.outbox.control.back_mut()),
            self.requests.get_mut(id),
        ) {
            (Some(control), Some(request)) => (control.then, request.stage) = (Some(id), Stage::Sending),
            _ => self.complete(id),
        }
    }

    /// How much of the payload the transport took, if it took the message.
    fn send_control(&mut self, id: PeerId, message: Message, payload: Bytes<'_>) -> Option<usize> {
        let link = self.peers.get(id)?.link.as_ref()?;
        let (lane, (_, method)) = (link.messages, link.tables.eager(payload.len()));
        let iface = &mut self.ifaces[lane.iface.index()];
        // SAFETY: `Bytes` are readable.
        let sent =
            unsafe { iface.send(lane.ep, &message.header(), &[payload.span()], payload.len(), method) }?;
        self.note_held(id, sent);
        Some(sent.bytes)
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

    #[inline]
    pub(super) fn mark_busy(&mut self, id: PeerId, urgency: Urgency) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.link.is_some() || peer.doom.is_some())
        else {
            return;
        };
        peer.outbox.idle_turns = 0;
        if !std::mem::replace(&mut peer.busy, true) {
            self.busy.push(id);
        }
        self.wind_alarm(urgency);
    }

    /// Sends what it can to every peer that has something waiting. Non-zero if anything moved.
    #[inline(never)]
    pub(super) fn pump_all(&mut self) -> usize {
        self.pump_those(|_| true)
    }

    /// The same, but stopped peers, however many, cost a progress call little.
    #[inline(never)]
    pub(super) fn pump_lively(&mut self) -> usize {
        self.pump_rounds = (self.pump_rounds + 1) % DORMANT_TURNS;
        let is_for_all = self.busy.len() <= CROWD || self.pump_rounds == 0;
        self.pump_those(|outbox| is_for_all || outbox.idle_turns < DORMANT_TURNS)
    }

    fn pump_those(&mut self, is_due: impl Fn(&Outbox) -> bool) -> usize {
        let (mut work, mut index) = (0, 0);
        while let Some(&id) = self.busy.get(index) {
            if self.peers.get(id).is_some_and(|peer| !is_due(&peer.outbox)) {
                index += 1;
                continue;
            }
            work += self.pump(id);
            match self.peers.get_mut(id) {
                Some(peer)
                    if peer.link.is_some() && !(peer.outbox.is_clear && peer.outbox.last_held.is_none()) =>
                {
                    index += 1;
                }
                peer => {
                    peer.into_iter().for_each(|peer| peer.busy = false);
                    self.busy.swap_remove(index);
                }
            }
        }
        work
    }

    pub(super) fn pump(&mut self, id: PeerId) -> usize {
        let mut work = 0;
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.outbox.moved = 0);
        while work < TURN && self.send_next(id) == Some(true) {
            work += 1;
        }
        if let Some(error) = self.peers.get_mut(id).and_then(|peer| peer.doom.take()) {
            self.fail_peer(id, error);
            return work + 1;
        }
        work += self.end_departed(id);
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.link.is_some()) else { return work };
        peer.outbox.is_clear = peer.outbox.is_empty();
        peer.outbox.idle_turns = if work > 0 { 0 } else { peer.outbox.idle_turns.saturating_add(1) };
        if !peer.outbox.is_clear && (work > 0 || !peer.busy || !peer.awaited) {
            self.mark_busy(id, Urgency::Later);
            self.await_peer(id);
        }
        work
    }

    /// Takes one step with whatever is first. Anything but `Some(true)` ends the turn.
    fn send_next(&mut self, id: PeerId) -> Option<bool> {
        let peer = self
            .peers
            .get_mut(id)
            .filter(|peer| peer.doom.is_none() && peer.outbox.moved < TURN_BYTES && !peer.outbox.is_paused)?;
        let (lane, outbox) = (peer.link.as_ref()?.messages, &mut peer.outbox);
        let iface = &mut self.ifaces[lane.iface.index()];
        match &mut outbox.rest {
            Some(Rest::Owned { block, at }) => {
                // SAFETY: the block is ours.
                let sent = unsafe { iface.send_more(lane.ep, &[block.span().skip(*at)], Method::ZeroCopy) }?;
                *at += sent.bytes;
                outbox.moved += sent.bytes;
                if *at == block.len() {
                    outbox.rest = None;
                }
                self.note_held(id, sent);
                return Some(true);
            }
            &mut Some(Rest::Of { request: request_id, end, method }) => {
                let request = self.requests.get(request_id)?;
                let parts = request.next_parts(end - request.done);
                if let Some(error) = request.staging_failure() {
                    // Half a message cannot be taken back.
                    self.doom(id, error);
                    return None;
                }
                // SAFETY: a send's buffer is readable.
                let sent = unsafe { iface.send_more(lane.ep, &parts, method) }?;
                outbox.rest = None;
                self.note_sent(id, request_id, sent, end, method);
                return Some(true);
            }
            None => {}
        }
        if let Some(control) = outbox.control.pop_front() {
            return self.send_queued_control(id, control);
        }
        if let Some(closed) = outbox.closed.pop() {
            let is_sent = self.send_closed(id, closed.clone());
            if !is_sent {
                self.peers.get_mut(id)?.outbox.closed.insert(closed);
            }
            return Some(is_sent);
        }
        if let Some(&first) = outbox.bulk.front() {
            return match self.requests.get(first).map(|request| request.stage) {
                Some(Stage::Pipelined { receive }) => self.send_piece(first, receive),
                _ => outbox.bulk.pop_front().map(|_| true),
            };
        }
        let Some(&first) = outbox.confirmations.front() else { return self.start_next(id) };
        match self.requests.get(first).map(|request| request.stage) {
            Some(Stage::Queued) => self.start_confirmation(first),
            _ => outbox.confirmations.pop_front().map(|_| true),
        }
    }

    fn send_queued_control(&mut self, id: PeerId, control: Control) -> Option<bool> {
        let sent = self.send_control(id, control.message, Bytes::of(&control.payload));
        let outbox = &mut self.peers.get_mut(id)?.outbox;
        let Some(at) = sent else {
            outbox.control.push_front(control);
            return None;
        };
        outbox.answer_bytes -= answer_cost(control.message, control.payload.len());
        if at < control.payload.len() {
            outbox.rest = Some(Rest::Owned { block: control.payload, at });
        }
        control.then.into_iter().for_each(|request| self.complete(request));
        Some(true)
    }

    /// Ends the sends that the transport has let go of, and counts them.
    pub(super) fn end_departed(&mut self, id: PeerId) -> usize {
        let held = |peer: &&super::Peer| peer.outbox.last_held.is_some();
        let Some(lane) = self.peers.get(id).filter(held).and_then(|peer| Some(peer.link.as_ref()?.messages))
        else {
            return 0;
        };
        let (departed, mut ended) = (self.ifaces[lane.iface.index()].departed(lane.ep), 0);
        while let Some(outbox) = self.peers.get_mut(id).map(|peer| &mut peer.outbox) {
            let Some(&(_, request)) = outbox.held.front().filter(|(ticket, _)| *ticket <= departed) else {
                outbox.last_held = outbox.last_held.filter(|ticket| *ticket > departed);
                break;
            };
            outbox.held.pop_front();
            self.complete(request);
            ended += 1;
        }
        ended
    }
}

fn answer_cost(message: Message, payload: usize) -> usize {
    if matches!(message, Message::Answer { .. }) { payload + OVERHEAD } else { 0 }
}
