//! Closing an endpoint. It outlives its handle until its operations have ended.

use std::ops::Range;

use rucx_ucs::{Error, Result, Status};

use super::Core;
use super::buffer::Buffer;
use super::channels::Channel;
use super::completions::Completion;
use super::endpoint::Endpoint;
use super::ledger::{Ledger, Place};
use super::peer::PeerId;
use super::request::{Job, Owner, Request, done};
use super::types::{CloseMode, Cookie, EndpointId, Issued, Outcome, RequestId};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Closing {
    /// A forced close is cancelling its operations.
    Cancelling,
    /// It has done that, and what the program takes to be sent has yet to leave.
    Draining,
    /// This flushing close waits for its operations.
    Waiting(RequestId),
    /// It has passed them, and waits for the connection.
    Confirming,
}

impl Closing {
    pub fn request(self) -> Option<RequestId> {
        if let Closing::Waiting(request) = self { Some(request) } else { None }
    }
}

impl Core {
    pub(super) fn close(&mut self, ep: EndpointId, mode: CloseMode, cookie: Cookie) -> Result<Issued> {
        let Ok(id) = self.endpoint(ep).map(|endpoint| endpoint.peer) else { return Ok(done(0)) };
        // A forced close is how a program gets its buffers back, so it must work with no memory to spare.
        let request = match mode {
            CloseMode::Force => None,
            CloseMode::Flush => {
                self.reserve_request()?;
                Some(self.requests.insert(Request::new(cookie, Buffer::default(), Job::Close, id, ep)))
            }
        };
        let cancelled = Status::Canceled.because("the endpoint was closed");
        self.abort_readers(ep, &cancelled);
        let endpoint = self.endpoint_mut(ep)?;
        endpoint.closing = Some(request.map_or(Closing::Cancelling, Closing::Waiting));
        // What was lost before has been reported, by its request or as the fault.
        endpoint.has_lost = false;
        let stream = std::mem::take(&mut endpoint.stream);
        self.discard_stream(id, stream);
        let Some(request) = request else {
            self.close_by_force(id, ep, &cancelled);
            return Ok(done(0));
        };
        self.want_all_delivered(ep);
        self.advance_endpoint(ep);
        self.push_out(id);
        self.watch(ep);
        Ok(self.issued(request))
    }

    fn close_by_force(&mut self, peer: PeerId, ep: EndpointId, error: &Error) {
        self.abort_listed(ep, |request| request.owner != Owner::Promised, error);
        self.abort_held(peer, Some(ep), error);
        self.endpoints
            .get_mut(ep)
            .into_iter()
            .for_each(|endpoint| endpoint.closing = Some(Closing::Draining));
        self.want_all_delivered(ep);
        self.advance_endpoint(ep);
        self.cancel_parts_of_flush(peer, error);
    }

    fn abort_listed(&mut self, ep: EndpointId, wanted: impl Fn(&Request) -> bool, error: &Error) {
        for list in 0..Ledger::LISTS {
            let first = |core: &Core| core.endpoints.get(ep)?.ledger.lists()[list].first();
            // Aborting one may end the next too, so it goes on from the last that it has left alone.
            let mut kept = None;
            while let Some(id) = kept.map_or_else(|| first(self), |kept| self.listed_after(kept)) {
                match self.requests.get(id).is_some_and(&wanted) {
                    true => self.abort(id, error.clone()),
                    false => kept = Some(id),
                }
            }
        }
    }

    /// Goes on with the close of an endpoint whose operations have all ended or been delivered.
    pub(super) fn advance_close(&mut self, ep: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return };
        let (peer, request) = match endpoint.closing {
            Some(Closing::Waiting(request)) => (endpoint.peer, request),
            Some(Closing::Draining) => return self.remove_endpoint(ep),
            _ => return,
        };
        endpoint.closing = Some(Closing::Confirming);
        self.relink(request, Place::Answering);
        // With nothing to deliver, a client need not wait to be accepted.
        match self.link(peer) {
            Some(_) => self.confirm(peer, request),
            None => self.complete(request),
        }
    }

    /// The failure of a close that has ended, perhaps by an abort.
    pub(super) fn end_close(&mut self, close: &Request, error: Option<Error>) -> Option<Error> {
        let endpoint = self.endpoints.get_mut(close.endpoint)?;
        let error = match self.peers.get(close.peer).and_then(|peer| peer.error.as_ref()) {
            Some(loss) => endpoint.has_lost.then(|| loss.clone()),
            None => error,
        };
        let error = endpoint.fault.take().or(error);
        self.remove_endpoint(close.endpoint);
        error
    }

    fn remove_endpoint(&mut self, ep: EndpointId) {
        // Synchronous sends that the peer has, and has yet to match, outlive it.
        while let Some(id) = self.endpoints.get(ep).and_then(|endpoint| endpoint.ledger.first()) {
            self.relink(id, Place::Peer);
        }
        self.tell_of_cut(ep);
        let Some(Endpoint { peer: id, channel, listed_as, sent, .. }) = self.endpoints.remove(ep) else {
            return;
        };
        self.counters.endpoints_closed += 1;
        for (total, sent) in self.counters.sent_by_closed.iter_mut().zip(sent) {
            total.messages += sent.messages;
            total.bytes = total.bytes.wrapping_add(sent.bytes);
        }
        if let Some(peer) = self.peers.get_mut(id) {
            peer.channels.remove(&listed_as);
        }
        self.post_closed(id, channel);
        self.note_less_use(id);
    }

    pub(super) fn on_closed(&mut self, id: PeerId, closed: Range<Channel>) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.tally.closes_heard += 1;
        peer.closed_channels.insert(closed.start.max(peer.next_channel)..closed.end);
        let facing: Vec<_> = match (closed.start.0..closed.end.0).len() <= peer.channels.len() {
            true => (closed.start.0..closed.end.0)
                .filter_map(|at| peer.channels.get(&Channel(at)))
                .copied()
                .collect(),
            false => peer
                .channels
                .iter()
                .filter(|(channel, _)| closed.contains(channel))
                .map(|(_, ep)| *ep)
                .collect(),
        };
        facing.into_iter().for_each(|ep| self.end_stream_in_order(ep));
        self.note_less_use(id);
    }

    pub(super) fn end_stream_in_order(&mut self, ep: EndpointId) {
        self.end_stream(ep, Status::NotConnected.because("the peer has closed its endpoint"));
    }

    /// Reports the close as failed. Sends that nobody looks after end now, since nothing else would say when their
    /// buffers are free. The others go on, and the close behind them.
    pub(super) fn give_up_close(&mut self, ep: EndpointId, close: RequestId, error: Error) {
        let Some(request) = self.requests.get_mut(close) else { return };
        request.owner = Owner::Worker;
        let cookie = request.cookie;
        let is_disowned =
            |send: &Request| matches!(send.owner, Owner::Nobody | Owner::Library) && send.is_undelivered();
        self.abort_listed(ep, is_disowned, &error);
        let outcome = Outcome { error: Some(error), ..Outcome::default() };
        self.completed.push(Completion { id: close, cookie, outcome, extra: None });
    }
}
