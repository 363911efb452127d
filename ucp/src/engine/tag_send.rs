//! Tagged messages, at their sender.

use rucx_ucs::Result;

use super::Core;
use super::credit::Need;
use super::labelled::Departure;
use super::outbox::Prompt;
use super::peer::PeerId;
use super::request::Job;
use super::source::Source;
use super::types::{Cookie, EndpointId, Issued, RequestId, SendMode, Tag};
use super::wire::Message;
use crate::select::{Operation, Protocol};

impl Core {
    #[inline(always)]
    pub(super) fn tag_send(
        &mut self,
        ep: EndpointId,
        tag: Tag,
        source: &mut Source<'_>,
        mode: SendMode,
        cookie: Cookie,
    ) -> Result<Issued> {
        let operation = match source.parts() {
            [only] if only.len() > rucx_uct::MAX_SHORT => self.note_long_send(ep).unwrap_or(Operation::Tag),
            [_] => Operation::Tag,
            _ => Operation::TagPieces,
        };
        let prompt = Prompt { message: Message::Eager { tag }, operation, prefix: &[], needs_credit: true };
        let prompt = (mode == SendMode::Standard).then_some(prompt);
        self.send(ep, prompt, source, cookie, || Ok(Job::TagSend { tag, mode }))
    }

    /// Gives its table.
    fn note_long_send(&mut self, ep: EndpointId) -> Option<Operation> {
        let peer = self.peers.get_mut(self.endpoints.get(ep)?.peer)?;
        let link = peer.link.as_mut()?;
        link.note_long_send(!peer.outbox.is_clear);
        Some(link.tag_table())
    }

    pub(super) fn start_tag_send(&mut self, id: RequestId) -> Option<bool> {
        let request = self.requests.get(id)?;
        let (label, eager) = match request.job {
            Job::TagSend { tag, mode: SendMode::Standard } => (tag.into(), Message::Eager { tag }),
            Job::TagSend { tag, mode: SendMode::Synchronous } => {
                (tag.into(), Message::EagerSync { tag, send: id })
            }
            Job::LabelledSend { label, departure: Departure::ByCost } => (label, label.eager()),
            Job::LabelledSend { label, departure: Departure::Eager } => {
                let (peer, len) = (request.peer, request.end);
                self.has_credit(peer, len, Need::Must)?;
                return self.emit_on_credit(id, label.eager(), len, self.link(peer)?.tables.eager(len).0);
            }
            _ => return None,
        };
        let (peer, len) = (request.peer, request.end);
        let operation = match request.buffer.contiguous() {
            Some(_) => self.link(peer)?.tag_table(),
            None if request.buffer.staged().is_some() => Operation::GpuMessage,
            None => Operation::TagPieces,
        };
        let protocol = self.link(peer)?.tables.protocol(operation, len);
        if protocol.method().is_some() && self.has_credit(peer, len, Need::Wish)? {
            return self.emit_on_credit(id, eager, len, protocol);
        }
        let what = self.announce(id, protocol, operation)?;
        self.post(peer, label.announce(what));
        Some(true)
    }

    /// Starts a message for which there is credit, and pays for it if there was room.
    pub(super) fn emit_on_credit(
        &mut self,
        id: RequestId,
        message: Message,
        len: usize,
        by: Protocol,
    ) -> Option<bool> {
        let request = self.requests.get(id)?;
        let (peer, endpoint, data) = (request.peer, request.endpoint, request.buffer.len().min(len));
        let emitted = self.emit(id, message, len, by.method()?);
        if emitted {
            self.peers.get_mut(peer)?.credit.available -= len + super::credit::OVERHEAD;
            self.count_sent(peer, endpoint, by, data);
        }
        Some(emitted)
    }

    pub(super) fn withdraw(&mut self, peer: PeerId, tag: Tag, send: RequestId) {
        self.post(peer, Message::Withdraw { tag, send });
    }
}
