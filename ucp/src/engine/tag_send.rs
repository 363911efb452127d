//! Tagged messages, at their sender.

use rucx_ucs::Result;

use super::Core;
use super::credit::{Need, Verdict};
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
        let prompt = (mode != SendMode::Synchronous).then_some(prompt);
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
        let (label, mode) = match request.job {
            Job::TagSend { tag, mode } => (tag.into(), mode),
            Job::LabelledSend { label, departure: Departure::ByCost } => (label, SendMode::Standard),
            Job::LabelledSend { label, departure: Departure::Eager } => (label, SendMode::Buffered),
            _ => return None,
        };
        let eager = match label.tag {
            Some(tag) if mode == SendMode::Synchronous => Message::EagerSync { tag, send: id },
            _ => label.eager(),
        };
        let (peer, len) = (request.peer, request.end);
        let operation = match request.buffer.contiguous() {
            Some(_) => self.link(peer)?.tag_table(),
            None if request.buffer.staged().is_some() => Operation::GpuMessage,
            None => Operation::TagPieces,
        };
        let tables = &self.link(peer)?.tables;
        let protocol = match tables.protocol(operation, len) {
            protocol if protocol.method().is_some() => protocol,
            _ if mode == SendMode::Buffered && len < self.context.0.tuning.buffered_below => {
                tables.eager(len).0
            }
            protocol => protocol,
        };
        match protocol.method().map(|_| self.ask_credit(peer, len, Need::Tagged)) {
            Some(Verdict::Granted) => return self.emit_on_credit(id, eager, len, protocol),
            Some(Verdict::Pending) => return None,
            _ if self.peers.get(peer)?.credit.is_halted => {
                self.stall(peer, id, Need::Tagged);
                return None;
            }
            _ => {}
        }
        let what = self.announce(id, protocol, operation)?;
        self.post(peer, label.announce(what));
        if protocol.method().is_some() {
            self.hand_over_later(peer, id);
        }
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
