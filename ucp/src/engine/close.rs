//! Closing an endpoint. It outlives its handle until its operations have ended.

use std::ops::Range;

use rucx_ucs::{Error, Result, Status};

use super::Core;
use super::buffer::Buffer;
use super::channels::Channel;
use super::completions::Completion;
use super::endpoint::Endpoint;
use super::ledger::Place;
use super::peer::PeerId;
use super::request::{Job, Owner, Request, done};
use super::types::{CloseMode, Cookie, EndpointId, Issued, Outcome, RequestId};

pub(crate) struct Closing {
    pub mode: CloseMode,
    /// `None` once it has passed the endpoint's operations.
    pub request: Option<RequestId>,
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
        endpoint.closing = Some(Closing { mode, request });
        // What was lost before has been reported, by its request or as the fault.
        endpoint.has_lost = false;
        let stream = std::mem::take(&mut endpoint.stream);
        self.discard_stream(id, stream);
        let Some(request) = request else {
            self.cancel_operations(id, ep, &cancelled);
            self.remove_endpoint(ep);
            self.cancel_parts_of_flush(id, &cancelled);
            return Ok(done(0));
        };
        self.want_all_delivered(ep);
        self.advance_endpoint(ep);
        self.push_out(id);
        self.watch(ep);
        Ok(self.issued(request))
    }

    fn cancel_operations(&mut self, peer: PeerId, ep: EndpointId, error: &Error) {
        while let Some(id) = self.endpoints.get(ep).and_then(|endpoint| endpoint.ledger.first()) {
            self.abort(id, error.clone());
        }
        self.abort_held(peer, Some(ep), error);
    }

    /// Goes on with the close of an endpoint whose operations have all ended or been delivered.
    pub(super) fn advance_close(&mut self, ep: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return };
        let (peer, request) =
            (endpoint.peer, endpoint.closing.as_mut().and_then(|closing| closing.request.take()));
        let Some(request) = request else { return };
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

    /// Reports the close as failed. Sends whose requests the program has go on, and the close behind them; nothing
    /// else would say when the others' buffers are free, so they end now.
    pub(super) fn give_up_close(&mut self, ep: EndpointId, close: RequestId, error: Error) {
        let Some(request) = self.requests.get_mut(close) else { return };
        request.owner = Owner::Worker;
        let cookie = request.cookie;
        let mut disowned = Vec::new();
        for list in self
            .endpoints
            .get(ep)
            .map(|endpoint| [endpoint.ledger.open, endpoint.ledger.stalled])
            .into_iter()
            .flatten()
        {
            let listed = std::iter::successors(list.first(), |id| self.listed_after(*id));
            disowned.extend(
                listed.filter(|id| self.requests.get(*id).is_some_and(|send| send.owner != Owner::Program)),
            );
        }
        disowned.into_iter().for_each(|id| self.abort(id, error.clone()));
        let outcome = Outcome { error: Some(error), ..Outcome::default() };
        self.completed.push(Completion { id: close, cookie, outcome, extra: None });
    }
}
