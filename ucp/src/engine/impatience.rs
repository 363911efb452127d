//! Flushes and closes that wait for a send which only the peer's program can move on.
//!
//! That program may itself be waiting for the flush. So a flush soon passes such a send, once its buffer is no longer
//! the program's, and a close gives up after `UCX_LINGER`.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use rucx_ucs::{Result, Status};

use super::Core;
use super::block::Block;
use super::buffer::Buffer;
use super::close::Closing;
use super::ledger::Place;
use super::peer::{Peer, PeerId};
use super::request::{Job, Owner, Request, Stage};
use super::tag::Body;
use super::types::{EndpointId, RequestId, SendMode, Tag};
use super::wire::Message;

/// While the peer receives at least this often, a flush holds its caller back to the peer's pace.
const FLUSH_PATIENCE: Duration = Duration::from_millis(100);

/// What changes as the sends that a flush or a close waits for get anywhere, and when it last did.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    /// The send at the head of their queue and how far that has got, and how many of the endpoint's have ended.
    mark: (RequestId, usize, u64),
    since: Instant,
}

impl Request {
    pub(super) fn is_message(&self) -> bool {
        matches!(
            self.job,
            Job::TagSend { .. } | Job::LabelledSend { .. } | Job::AmSend { .. } | Job::StreamSend
        )
    }

    /// A flush says nothing of a synchronous send, so a forced close may still cancel that.
    fn note_passed(&mut self) {
        let is_synchronous = matches!(self.job, Job::TagSend { mode: SendMode::Synchronous, .. });
        self.owner = if is_synchronous { Owner::Library } else { Owner::Promised };
    }

    fn waits_for_program_of(&self, peer: &Peer) -> bool {
        match (&self.job, self.stage) {
            (Job::TagSend { mode: SendMode::Synchronous, .. }, Stage::Unmatched(_)) => true,
            (_, Stage::Queued | Stage::Unmatched(_)) => peer.credit.is_refused(),
            _ => false,
        }
    }
}

impl Core {
    /// Starts to time an endpoint whose flush or close has to wait.
    pub(super) fn watch(&mut self, ep: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(ep).filter(|endpoint| endpoint.watch.is_none()) else {
            return;
        };
        let id = endpoint.peer;
        let Some(peer) = self.peers.get_mut(id) else { return };
        if let Err(error) = peer.watched.try_reserve(1) {
            return self.doom(id, error.into());
        }
        peer.watched.push(ep);
        endpoint.watch = Some(Watch { mark: Default::default(), since: Instant::now() });
        self.tend(id);
    }

    pub(super) fn tend_watched(&mut self, id: PeerId, now: Instant) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| !peer.watched.is_empty()) else { return };
        let mut watched = std::mem::take(&mut peer.watched);
        watched.retain(|ep| self.tend_endpoint(*ep, now).is_some());
        if let Some(peer) = self.peers.get_mut(id) {
            peer.watched = watched;
        }
    }

    /// `None` once it needs no more watching.
    fn tend_endpoint(&mut self, ep: EndpointId, now: Instant) -> Option<()> {
        let endpoint = self.endpoints.get_mut(ep)?;
        let watch = endpoint.watch.take()?;
        // A close that nobody waits for may take as long as it needs.
        let close = endpoint.closing.and_then(Closing::request);
        let close =
            close.filter(|id| self.requests.get(*id).is_some_and(|close| close.owner == Owner::Program));
        let has_flush = endpoint.ledger.flushes > 0;
        let first = endpoint.ledger.first().filter(|_| has_flush || close.is_some())?;
        let (send, peer) = (self.requests.get(first)?, self.peers.get(endpoint.peer)?);
        let head = match send.stage {
            Stage::Queued => peer.outbox.operations.first_like(&send.job),
            _ => peer.handovers.first_like(send.end),
        };
        let head = head.unwrap_or(first);
        let mark = (head, self.requests.get(head).map_or(0, |head| head.done), endpoint.ledger.ended);
        let since = if watch.mark == mark { watch.since } else { now };
        endpoint.watch = Some(Watch { mark, since });
        if !send.waits_for_program_of(peer) {
            return Some(());
        }
        if let Some(close) = close.filter(|_| now - since >= self.context.0.tuning.linger) {
            let error = Status::TimedOut.because(format!(
                "closing an endpoint: {peer} has neither received nor had room for a send of {} bytes within UCX_LINGER",
                send.buffer.len()
            ));
            self.give_up_close(ep, close, error);
        } else if has_flush && now - since >= FLUSH_PATIENCE {
            endpoint.watch = Some(Watch { mark, since: now });
            self.let_flushes_pass(ep);
        }
        Some(())
    }

    fn let_flushes_pass(&mut self, ep: EndpointId) -> Option<()> {
        let mut next = self.endpoints.get(ep)?.ledger.open.first();
        // The first flush ends as its last send is set aside, and those behind it then wait their own time.
        while let Some(id) =
            next.filter(|id| self.requests.get(*id).is_some_and(|r| !matches!(r.job, Job::Flush { .. })))
        {
            next = self.listed_after(id);
            let send = self.requests.get(id)?;
            let (peer, tag) = (send.peer, send.job.sent_tag().unwrap_or_default());
            match (send.owner, send.stage) {
                _ if !send.is_message() || !send.waits_for_program_of(self.peers.get(peer)?) => {}
                (Owner::Nobody, Stage::Unmatched(_)) if !send.is_unsharing => {
                    self.requests.get_mut(id)?.is_unsharing = true;
                    self.post(peer, Message::Unshare { tag, send: id });
                }
                (Owner::Nobody, Stage::Unmatched(_)) => {}
                (Owner::Nobody, _) => self.keep_copy(id).ok()?,
                (Owner::Library, _) => {
                    self.requests.get_mut(id)?.note_passed();
                    self.move_to(id, Place::Stalled);
                }
                _ => self.move_to(id, Place::Stalled),
            }
        }
        Some(())
    }

    /// Gives the program a send's buffer back, and sets the send aside.
    fn keep_copy(&mut self, id: RequestId) -> Result<()> {
        let send = self.requests.get_mut(id).ok_or(Status::NoElem)?;
        let copy = Block::new(send.buffer.len())?;
        // SAFETY: the block is ours.
        unsafe { send.buffer.copy_out(0, copy.span()) }.and_then(|()| send.buffer.settle())?;
        send.buffer = Buffer::owning(copy.span(), None, copy)?;
        send.note_passed();
        self.move_to(id, Place::Stalled);
        Ok(())
    }

    pub(super) fn on_unshare(&mut self, id: PeerId, tag: Tag, send: RequestId) -> Option<()> {
        self.served = true;
        // Otherwise its data is already on the way.
        (!self.has_taken_in(id, send)).then_some(())?;
        match self.peers.get_mut(id)?.intakes.undecided.get_mut(&send) {
            Some(what) => what.share = None,
            None => {
                let message = self.waiting_from(id, tag, send)?;
                let Body::Announced(what) = &mut self.unexpected.get_mut(message)?.body else { return None };
                what.share = None;
            }
        }
        self.forget_offer(id, send);
        self.post(id, Message::Unshared { send });
        Some(())
    }

    pub(super) fn on_unshared(&mut self, peer: PeerId, id: RequestId) {
        let is_asked = |send: &Request| {
            send.peer == peer && send.is_unsharing && matches!(send.stage, Stage::Unmatched(_))
        };
        if self.requests.get(id).is_some_and(is_asked) {
            self.close_share(id);
            self.end_exposure(peer, id);
            // With no memory for a copy, the flush waits and asks again.
            if let (Err(_), Some(send)) = (self.keep_copy(id), self.requests.get_mut(id)) {
                send.is_unsharing = false;
            }
        }
    }
}
