//! Waiting until earlier operations have taken effect, and telling of those that failed with nobody to hear.
//!
//! A flush first waits on its endpoint's list for the operations before it. Then it waits for the connection: only
//! one-sided messages need the peer's word, and any other has taken effect once the transport can no longer lose it.

use std::sync::atomic::{Ordering, fence};

use rucx_ucs::{Error, Result, Status};

use super::Core;
use super::buffer::Buffer;
use super::close::Closing;
use super::endpoint::Endpoint;
use super::ledger::Place;
use super::peer::{Peer, PeerId};
use super::request::{Job, Owner, Request, Stage};
use super::types::{Cookie, EndpointId, Issued, Outcome, RequestId};
use super::wire::Message;

impl Peer {
    /// Whether all that has ended here has also taken effect there.
    #[inline]
    pub(super) fn is_flushed(&self) -> bool {
        match self.link {
            _ if self.error.is_some() => true,
            Some(_) => {
                (self.outbox.takes_control() || self.outbox.is_paused)
                    && self.outbox.last_held.is_none()
                    && self.remote.is_settled()
            }
            // A flush is how a client learns whether it was accepted.
            None => self.listener.is_none(),
        }
    }

    /// Why a flush fails now that the peer has gone. After a goodbye it does so only if it `has_lost` something.
    pub(super) fn loss(&self, has_lost: bool) -> Option<Error> {
        self.error.as_ref().filter(|_| has_lost || !self.said_goodbye).cloned()
    }
}

impl Core {
    pub(super) fn flush_endpoint(&mut self, ep: EndpointId, cookie: Cookie) -> Result<Issued> {
        // For the stores to mapped memory.
        fence(Ordering::SeqCst);
        let endpoint = self.endpoint(ep)?;
        let (id, is_idle) = (endpoint.peer, endpoint.ledger.open.is_empty());
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        peer.remote.note_flush();
        if is_idle && peer.is_flushed() {
            return Ok(Issued::Done(self.flush_outcome(ep, true)));
        }
        self.reserve_request()?;
        let request =
            self.add_flush(Request::new(cookie, Buffer::default(), Job::Flush { whole: None }, id, ep));
        Ok(self.issued(request))
    }

    pub(super) fn flush_worker(&mut self, cookie: Cookie) -> Result<Issued> {
        fence(Ordering::SeqCst);
        // Closing by force is how a program gets away from a peer that does not answer.
        let is_due = |peer: &Peer| peer.unfinished > 0 || !peer.is_flushed() && !peer.channels.is_empty();
        let error = self.peers.iter().find_map(|(_, peer)| {
            peer.error.as_ref()?;
            let mut endpoints = peer.channels.values().filter_map(|ep| self.endpoints.get(*ep));
            endpoints.find_map(|endpoint| peer.loss(endpoint.has_lost).filter(|_| endpoint.is_claimed))
        });
        if !self.peers.iter().any(|(_, peer)| is_due(peer)) {
            return Ok(Issued::Done(Outcome { error: self.lost.take().or(error), ..Outcome::default() }));
        }
        self.reserve_request()?;
        // It counts this call as a part, so that it cannot end while parts are being added.
        let job = Job::FlushAll { left: 1, error };
        let request = Request::new(cookie, Buffer::default(), job, PeerId::default(), EndpointId::default());
        let whole = self.requests.insert(Request { stage: Stage::Asked, ..request });
        let (mut cursor, mut added) = (0, Ok(()));
        while let Some(peer) = self.peers.next_where(&mut cursor, is_due).filter(|_| added.is_ok()) {
            added = self.add_parts_of_flush(whole, peer);
        }
        self.end_part_of_flush(whole, added.err());
        Ok(self.issued(whole))
    }

    /// One for each endpoint that has operations open, or else one for the connection.
    fn add_parts_of_flush(&mut self, whole: RequestId, id: PeerId) -> Result<()> {
        let (peer, mut endpoints) = (self.peers.get(id).ok_or(Status::NotConnected)?, Vec::new());
        for &ep in peer.channels.values().take_while(|_| peer.unfinished > 0) {
            if self
                .endpoints
                .get(ep)
                .is_some_and(|endpoint| !endpoint.ledger.open.is_empty() && !endpoint.is_abandoned())
            {
                endpoints.try_reserve(1)?;
                endpoints.push(ep);
            }
        }
        // An endpoint's part may be cancelled, and so cannot stand for the others' puts.
        let of_connection = (!peer.is_flushed() && !self.is_abandoned(peer)).then_some(EndpointId::default());
        for ep in of_connection.into_iter().chain(endpoints) {
            self.reserve_request()?;
            if let Some(Request { job: Job::FlushAll { left, .. }, .. }) = self.requests.get_mut(whole) {
                *left += 1;
            }
            self.add_flush(Request::new(
                Cookie::default(),
                Buffer::default(),
                Job::Flush { whole: Some(whole) },
                id,
                ep,
            ));
        }
        Ok(())
    }

    fn add_flush(&mut self, request: Request) -> RequestId {
        let (peer, ep) = (request.peer, request.endpoint);
        let id = self.requests.insert(request);
        if self.endpoints.get(ep).is_some() {
            if self.want_delivered(ep) {
                self.watch(ep);
            }
            self.relink(id, Place::Open);
            self.advance_endpoint(ep);
        } else {
            self.relink(id, Place::Peer);
            self.confirm(peer, id);
        }
        self.push_out(peer);
        id
    }

    /// Has the sends since an endpoint's last flush go to the peer's worker even if no receive matches them. True if
    /// there are any.
    pub(super) fn want_delivered(&mut self, ep: EndpointId) -> bool {
        let mut id = self.endpoints.get(ep).map(|endpoint| endpoint.ledger.open.last()).unwrap_or_default();
        let (mut first, mut has_messages) = (None, false);
        while let Some(request) =
            self.requests.get(id).filter(|request| !matches!(request.job, Job::Flush { .. }))
        {
            (first, id) = (Some(id), request.links.previous);
            has_messages |= request.is_message();
        }
        self.want_from(first);
        has_messages
    }

    /// The same, and for those that flushes have passed.
    pub(super) fn want_all_delivered(&mut self, ep: EndpointId) {
        self.want_delivered(ep);
        self.want_from(self.endpoints.get(ep).and_then(|endpoint| endpoint.ledger.stalled.first()));
    }

    fn want_from(&mut self, mut next: Option<RequestId>) {
        while let Some(id) = next {
            next = self.listed_after(id);
            if self
                .requests
                .get_mut(id)
                .is_some_and(|request| !std::mem::replace(&mut request.is_wanted, true))
            {
                self.hand_over_soon(id);
            }
        }
    }

    /// Whether the program has no endpoint to a peer, and waits for the close of none.
    fn is_abandoned(&self, peer: &Peer) -> bool {
        peer.channels.values().all(|ep| self.endpoints.get(*ep).is_none_or(Endpoint::is_abandoned))
    }

    /// Ends the parts of the worker's flushes that wait for a connection which has no endpoint left.
    pub(super) fn cancel_parts_of_flush(&mut self, peer: PeerId, error: &Error) {
        let mut next = self
            .peers
            .get(peer)
            .filter(|peer| !peer.requests.is_empty() && self.is_abandoned(peer))
            .and_then(|peer| peer.requests.first());
        while let Some(id) = next {
            next = self.listed_after(id);
            if self
                .requests
                .get(id)
                .is_some_and(|request| matches!(request.job, Job::Flush { whole: Some(_) }))
            {
                self.abort(id, error.clone());
            }
        }
    }

    /// Sends what can be sent to a peer, and lets what has been gathered leave.
    pub(super) fn push_out(&mut self, peer: PeerId) {
        self.pump(peer);
        let holder = self.peers.get(peer).filter(|peer| peer.outbox.last_held.is_some());
        if let Some(lane) = holder.and_then(|peer| Some(peer.link.as_ref()?.messages)) {
            self.ifaces[lane.iface.index()].push();
            self.pump(peer);
        }
    }

    /// Moves on the flushes, and the close, that no operation is ahead of any more.
    pub(super) fn advance_endpoint(&mut self, ep: EndpointId) {
        // After a forced close, the flushes are cancelled in their turn.
        let may_advance = |endpoint: &&Endpoint| endpoint.closing != Some(Closing::Cancelling);
        while let Some(endpoint) = self.endpoints.get(ep).filter(may_advance).filter(|_| !self.is_shut_down) {
            let peer = endpoint.peer;
            match endpoint.ledger.open.first().and_then(|id| Some((id, &self.requests.get(id)?.job))) {
                Some((id, Job::Flush { .. })) => {
                    self.relink(id, Place::Answering);
                    self.confirm(peer, id);
                }
                None if endpoint.closing.is_some() && endpoint.ledger.stalled.is_empty() => {
                    return self.advance_close(ep);
                }
                _ => return,
            }
        }
    }

    /// Ends a flush or a close once all that has left for its peer has taken effect.
    pub(super) fn confirm(&mut self, peer: PeerId, id: RequestId) {
        // On a connection it always takes its turn, since the operation that has let it pass may still be on the stack.
        let takes_turn = |peer: &Peer| match peer.link {
            Some(_) => peer.error.is_none() && !peer.outbox.is_paused,
            None => !peer.is_flushed(),
        };
        match self.peers.get(peer).is_some_and(takes_turn) {
            true => self.enqueue_confirmation(peer, id),
            false => self.complete(id),
        }
    }

    pub(super) fn start_confirmation(&mut self, id: RequestId) -> Option<bool> {
        let &Request { peer, ref job, .. } = self.requests.get(id)?;
        // After a close the process may end abruptly, and its kernel may then drop what it still has.
        let lane = self.link(peer)?.messages;
        let is_backed_up = matches!(job, Job::Close) && {
            self.ifaces[lane.iface.index()].push();
            self.ifaces[lane.iface.index()].is_backed_up(lane.ep)
        };
        let Peer { remote, outbox, .. } =
            self.peers.get_mut(peer).filter(|peer| peer.remote.underway.all == 0)?;
        remote.note_flush();
        if remote.is_settled() && !is_backed_up {
            let ticket = outbox.last_held;
            self.complete_after(peer, id, ticket);
            return Some(true);
        }
        // An earlier question says nothing of the sends that are held behind it.
        if is_backed_up || outbox.last_held.is_some() || !remote.adopt_question(id) {
            self.ask(peer, Message::Flush {}, id, 0)?;
        }
        self.requests.get_mut(id)?.stage = Stage::Asked;
        Some(true)
    }

    /// What an endpoint's flush reports. Only one that somebody will look at `takes` the failures that wait for it.
    #[inline]
    fn flush_outcome(&mut self, ep: EndpointId, takes: bool) -> Outcome {
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return Outcome::default() };
        let fault = endpoint.fault.take_if(|_| takes);
        let unhandled = (fault.is_some() || endpoint.has_lost) && endpoint.is_trusting();
        let error = fault.or_else(|| self.peers.get(endpoint.peer)?.loss(endpoint.has_lost));
        Outcome { error, unhandled, ..Outcome::default() }
    }

    /// The outcome of a flush that has ended, perhaps by an abort. A part of a worker's flush has none of its own.
    pub(super) fn end_flush(
        &mut self,
        flush: &Request,
        whole: Option<RequestId>,
        error: Option<Error>,
    ) -> Option<Outcome> {
        // What the peer's end means is judged below.
        let peer = self.peers.get(flush.peer);
        let error = error.filter(|_| peer.is_none_or(|peer| peer.error.is_none()));
        let Some(whole) = whole else {
            return Some(match error {
                Some(_) => Outcome { error, ..Outcome::default() },
                // Its endpoint's close has passed it.
                None if self.endpoints.get(flush.endpoint).is_none() => {
                    Outcome { error: peer.and_then(|peer| peer.loss(false)), ..Outcome::default() }
                }
                None => self.flush_outcome(flush.endpoint, flush.owner == Owner::Program),
            });
        };
        let has_lost = self.endpoints.get(flush.endpoint).is_some_and(|endpoint| endpoint.has_lost);
        let is_cancelled = |error: &Error| error.status() == Status::Canceled && !self.is_shut_down;
        let error = error.or_else(|| peer?.loss(has_lost)).filter(|error| !is_cancelled(error));
        self.end_part_of_flush(whole, error);
        None
    }

    fn end_part_of_flush(&mut self, whole: RequestId, failure: Option<Error>) {
        if let Some(Request { job: Job::FlushAll { left, error }, .. }) = self.requests.get_mut(whole) {
            (*left, *error) = (*left - 1, error.take().or(failure));
            if *left == 0 {
                self.complete(whole);
            }
        }
    }

    /// Keeps a failure that no request will report, for the endpoint's next flush or close and the worker's next flush.
    #[cold]
    pub(super) fn keep_fault(&mut self, ep: EndpointId, error: Error) {
        if let Some(endpoint) = self.endpoints.get_mut(ep) {
            endpoint.fault.get_or_insert_with(|| error.clone());
        }
        self.lost.get_or_insert(error);
    }

    /// Notes that nobody will look at the outcome of a request, which may have ended already.
    pub(super) fn disown(&mut self, id: RequestId, owner: Owner) {
        let Some(request) = self.requests.get_mut(id) else {
            if let Some((ep, error)) = self.untold.remove(&id) {
                self.keep_fault(ep, error);
            }
            return;
        };
        if !matches!(request.owner, Owner::Worker | Owner::Promised) {
            request.owner = owner;
        }
        if request.links.place == Place::Stalled && request.owner == owner {
            self.relink(id, Place::Open);
        }
        self.disown_parts(id, owner);
    }
}
