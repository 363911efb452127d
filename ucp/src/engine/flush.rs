//! Waiting until earlier operations have taken effect.
//!
//! A flush waits its turn among a peer's operations. Only one-sided messages need the peer's word:
//! any other has taken effect once the transport can no longer lose it. A rendezvous is not waited for.

use std::sync::atomic::{Ordering, fence};

use rucx_ucs::{Error, Result};

use super::Core;
use super::buffer::Buffer;
use super::peer::{Peer, PeerId};
use super::request::{Job, Request, Stage, done};
use super::types::{Cookie, EndpointId, Issued, Outcome, RequestId};
use super::wire::Message;

impl Peer {
    /// Whether a flush has nothing to wait for, and nothing to report.
    #[inline]
    pub(super) fn is_flushed(&self) -> bool {
        let is_quiet = if self.link.is_some() { self.outbox.is_clear } else { !self.outbox.has_operations() };
        is_quiet && self.outbox.last_held.is_none() && self.remote.is_settled() && self.remote.fault.is_none()
    }
}

impl Core {
    pub(super) fn flush_endpoint(&mut self, ep: EndpointId, cookie: Cookie) -> Result<Issued> {
        // For the stores to mapped memory.
        fence(Ordering::SeqCst);
        let id = self.endpoint(ep)?.peer;
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.remote.note_flush());
        if self
            .peers
            .get(id)
            .is_some_and(|peer| peer.is_flushed() && (peer.error.is_none() || peer.said_goodbye))
        {
            return Ok(done(0));
        }
        self.reserve_operation(id)?;
        let request =
            self.enqueue_flush(Request::new(cookie, Buffer::default(), Job::Flush { whole: None }, id, ep));
        Ok(self.issued(request))
    }

    pub(super) fn flush_worker(&mut self, cookie: Cookie) -> Result<Issued> {
        fence(Ordering::SeqCst);
        let is_due = |peer: &Peer| peer.error.is_none() && !peer.is_flushed();
        if !self.peers.iter().any(|(_, peer)| is_due(peer)) {
            return Ok(Issued::Done(Outcome { error: self.lost.take(), ..Outcome::default() }));
        }
        self.reserve_request()?;
        let part = |job, peer| Request::new(cookie, Buffer::default(), job, peer, EndpointId::default());
        // It counts this call as a part, so that it cannot end while parts are being added.
        let job = Job::FlushAll { left: 1, error: self.lost.take() };
        let whole = self.requests.insert(Request { stage: Stage::Asked, ..part(job, PeerId::default()) });
        let (mut cursor, mut added) = (0, Ok(()));
        while let Some(peer) = self.peers.next_where(&mut cursor, is_due).filter(|_| added.is_ok()) {
            added = self.reserve_operation(peer);
            if let (Ok(()), Some(Request { job: Job::FlushAll { left, .. }, .. })) =
                (&added, self.requests.get_mut(whole))
            {
                *left += 1;
                self.enqueue_flush(part(Job::Flush { whole: Some(whole) }, peer));
            }
        }
        self.end_part_of_flush(whole, added.err());
        Ok(self.issued(whole))
    }

    /// Queues a flush or a close, and lets what has been gathered leave.
    pub(super) fn enqueue_flush(&mut self, request: Request) -> RequestId {
        let peer = request.peer;
        let id = self.enqueue(request);
        let holder = self.peers.get(peer).filter(|peer| peer.outbox.last_held.is_some());
        if let Some(lane) = holder.and_then(|peer| Some(peer.link.as_ref()?.messages)) {
            self.ifaces[lane.iface.index()].push();
            self.pump(peer);
        }
        id
    }

    pub(super) fn start_flush(&mut self, id: RequestId) -> Option<bool> {
        let request = self.requests.get(id)?;
        let closes = if let Job::Close { channel } = request.job { Some(channel) } else { None };
        let peer = request.peer;
        let Peer { remote, outbox, .. } =
            self.peers.get_mut(peer).filter(|peer| peer.remote.underway.all == 0)?;
        remote.note_flush();
        let is_settled = remote.is_settled();
        if !is_settled {
            // An earlier question says nothing of the sends that are held behind it.
            if outbox.last_held.is_some() || !remote.adopt_question(id) {
                self.ask(peer, Message::Flush {}, id, 0)?;
            }
            self.requests.get_mut(id)?.stage = Stage::Asked;
        }
        closes.into_iter().for_each(|channel| self.post(peer, Message::Closed { channel }));
        if is_settled {
            self.complete_after(peer, id, self.peers.get(peer)?.outbox.last_held);
        }
        Some(true)
    }

    pub(super) fn take_fault(&mut self, peer: PeerId) -> Option<Error> {
        self.peers.get_mut(peer)?.remote.fault.take()
    }

    pub(super) fn end_part_of_flush(&mut self, whole: RequestId, failure: Option<Error>) {
        if let Some(Request { job: Job::FlushAll { left, error }, .. }) = self.requests.get_mut(whole) {
            (*left, *error) = (*left - 1, error.take().or(failure));
            if *left == 0 {
                self.complete(whole);
            }
        }
    }
}
