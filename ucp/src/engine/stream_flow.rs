//! The messages that carry a byte stream, one in each direction between two paired endpoints.

use rucx_ucs::{Result, Status};

use super::Core;
use super::buffer::Bytes;
use super::channels::Channel;
use super::credit::Need;
use super::inbox::Destination;
use super::outbox::Prompt;
use super::peer::PeerId;
use super::request::{Job, done};
use super::source::Source;
use super::types::{Cookie, EndpointId, Issued, RequestId};
use super::wire::Message;
use crate::select::Operation;

/// The longest message of a stream, so that a long send never needs much credit at once.
const PIECE: usize = 256 << 10;

impl Core {
    pub(super) fn stream_send(
        &mut self,
        ep: EndpointId,
        source: &mut Source<'_>,
        cookie: Cookie,
    ) -> Result<Issued> {
        let channel = self.endpoint(ep)?.channel;
        if source.len() == 0 {
            return Ok(done(0));
        }
        let message = Message::Stream { channel };
        let prompt = Prompt { message, operation: Operation::Stream, prefix: &[], needs_credit: true };
        self.send(ep, (source.len() <= PIECE).then_some(prompt), source, cookie, || Ok(Job::StreamSend))
    }

    pub(super) fn start_stream_send(&mut self, id: RequestId) -> Option<bool> {
        let request = self.requests.get(id)?;
        let (peer, len) = (request.peer, PIECE.min(request.end - request.done));
        let Some(endpoint) = self
            .endpoints
            .get(request.endpoint)
            .filter(|endpoint| endpoint.stream_cut.is_none_or(|cut| id < cut))
        else {
            self.abort(id, Status::ConnectionReset.because("an earlier part of the stream was not sent"));
            return Some(true);
        };
        let channel = endpoint.channel;
        self.await_credit(peer, id, len, Need::Stream)?;
        self.emit_on_credit(id, Message::Stream { channel }, len, self.link(peer)?.tables.eager(len).0)
    }

    pub(super) fn on_stream(
        &mut self,
        id: PeerId,
        channel: Channel,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let is_low = self.admit(id, total)?;
        let into = self.reader_of(id, channel)?.map_or(Destination::Nowhere, Destination::Stream);
        self.flow(id, into, total, part)?;
        if is_low {
            self.top_up(id);
        }
        Ok(())
    }

    /// Tells the reader, after all of an endpoint's stream that will ever leave, if that was not all.
    pub(super) fn tell_of_cut(&mut self, ep: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(ep)
            && endpoint.stream_cut.take().is_some()
        {
            let (peer, channel) = (endpoint.peer, endpoint.channel);
            self.post(peer, Message::StreamCut { channel });
        }
    }

    pub(super) fn on_stream_cut(&mut self, id: PeerId, channel: Channel) -> Result<()> {
        if let Some(ep) = self.reader_of(id, channel)? {
            self.end_stream(ep, Status::ConnectionReset.because("the peer cancelled a part of the stream"));
        }
        Ok(())
    }

    /// The endpoint that faces a peer's, unless it has been closed.
    fn reader_of(&mut self, id: PeerId, channel: Channel) -> Result<Option<EndpointId>> {
        let peer = self.peers.get(id).ok_or(Status::NotConnected)?;
        match peer.channels.get(&channel) {
            Some(&ep) => Ok(self.endpoint(ep).is_ok().then_some(ep)),
            None if channel < peer.next_channel => Ok(None),
            None => self.endpoint_on(id, channel).map(Some),
        }
    }
}
