//! Put, get and atomics, at the side that starts them.
//!
//! Memory that we can map is reached by loads and stores, and any other by messages, which the
//! target applies in order. The two never overlap, so one peer's operations take effect in order.
#![allow(unsafe_code)]

mod answers;
mod mapped;

use std::mem;

use rucx_ucs::Result;
use rucx_uct::RemoteAddress;

pub(super) use self::answers::ANSWER_WINDOW;
pub(crate) use self::answers::Remote;
pub(super) use self::mapped::can_map;
use self::mapped::check_still_mapped;
use super::Core;
use super::buffer::{Buffer, Bytes};
use super::device::Way;
use super::key::RemoteKey;
use super::memory::{Access, Atomic};
use super::outbox::Prompt;
use super::peer::PeerId;
use super::request::{Job, Request, Stage, done};
use super::source::Source;
use super::types::{Cookie, EndpointId, Issued, RequestId};
use super::wire::{AtomicForm, Message};
use crate::select::Operation;

pub(super) const PUT_PIECE: usize = 1 << 20;
/// The target copies what it cannot send at once, so that later puts cannot change an answer.
pub(super) const GET_PIECE: usize = 128 << 10;

impl Core {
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
}
