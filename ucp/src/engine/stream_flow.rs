//! The messages that carry a byte stream, one in each direction between two paired endpoints.

use rucx_ucs::Result;

use super::Core;
use super::buffer::Bytes;
use super::credit::Need;
use super::endpoint::Channel;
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
        self.send(ep, (source.len() <= PIECE).then_some(prompt), source, cookie, || {
            Ok(Job::StreamSend { channel })
        })
    }

    pub(super) fn start_stream_send(&mut self, id: RequestId) -> Option<bool> {
        let request = self.requests.get(id)?;
        let Job::StreamSend { channel } = request.job else { return None };
        let (peer, len) = (request.peer, PIECE.min(request.end - request.done));
        self.has_credit(peer, len, Need::Must)?;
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
        let is_closed =
            |peer: &super::Peer| channel < peer.next_channel && !peer.channels.contains_key(&channel);
        let into = match self.peers.get(id).is_none_or(is_closed) {
            true => Destination::Nowhere,
            false => Destination::Stream(self.endpoint_on(id, channel)?),
        };
        self.flow(id, into, total, part)?;
        if is_low {
            self.top_up(id);
        }
        Ok(())
    }
}
