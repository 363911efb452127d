//! Messages that have no tag, or that carry remote data.
//!
//! They travel as tagged ones do. What sets them apart is kept here, so that plain ones pay nothing for it.

use std::collections::{HashMap, VecDeque};

use rucx_ucs::Result;

use super::Core;
use super::buffer::{Buffer, Bytes};
use super::outbox::Prompt;
use super::peer::PeerId;
use super::rendezvous::Announcement;
use super::request::{Job, Stage};
use super::source::Source;
use super::tag::Body;
use super::types::{Cookie, EndpointId, Issued, Label, MessageId, RemoteData, RequestId, Tag};
use super::wire::{LabelParts, Message};
use crate::select::Operation;

/// Room for more waiting messages than this is freed once they have all been received.
const KEPT_ROOM: usize = 1 << 14;

/// How a labelled message leaves.
#[derive(Clone, Copy)]
pub(crate) enum Departure {
    ByCost,
    /// Never by rendezvous, so that a flush covers it.
    Eager,
}

#[derive(Default)]
pub(crate) struct Labelled {
    /// Untagged receives that wait for a message.
    receives: VecDeque<RequestId>,
    /// Untagged messages that wait for a receive. They lie among the unexpected ones, as claimed.
    pub untagged: VecDeque<MessageId>,
    labels: HashMap<MessageId, Label>,
}

impl Labelled {
    /// Forgets a message that waits no longer, and gives its label unless that is just a tag.
    #[inline(always)]
    pub fn take_label(&mut self, message: MessageId) -> Option<Label> {
        if self.labels.is_empty() { None } else { self.remove_label(message) }
    }

    #[inline(never)]
    fn remove_label(&mut self, message: MessageId) -> Option<Label> {
        let label = self.labels.remove(&message)?;
        if label.tag.is_none() {
            remove_first(&mut self.untagged, message);
        }
        if self.labels.is_empty() && self.labels.capacity() > KEPT_ROOM {
            (self.labels, self.untagged) = Default::default();
        }
        Some(label)
    }

    #[inline]
    pub fn data_of(&self, message: MessageId) -> Option<RemoteData> {
        self.labels.get(&message)?.data
    }

    pub fn is_untagged(&self, message: MessageId) -> bool {
        self.labels.get(&message).is_some_and(|label| label.tag.is_none())
    }

    pub fn remove_receive(&mut self, id: RequestId) {
        remove_first(&mut self.receives, id);
    }

    fn reserve(&mut self) -> Result<()> {
        self.labels.try_reserve(1)?;
        Ok(self.untagged.try_reserve(1)?)
    }
}

fn remove_first<T: PartialEq>(queue: &mut VecDeque<T>, item: T) {
    queue.iter().position(|other| *other == item).and_then(|position| queue.remove(position));
}

impl Label {
    fn words(self) -> (LabelParts, Tag, RemoteData) {
        let parts = LabelParts { has_tag: self.tag.is_some(), has_data: self.data.is_some() };
        (parts, self.tag.unwrap_or_default(), self.data.unwrap_or_default())
    }

    pub(super) fn from_words(parts: LabelParts, tag: Tag, data: RemoteData) -> Label {
        Label { tag: parts.has_tag.then_some(tag), data: parts.has_data.then_some(data) }
    }

    /// The header of a message that has this label and comes with its payload.
    pub(super) fn eager(self) -> Message {
        let (parts, tag, data) = self.words();
        self.plain().map_or(Message::Labelled { parts, tag, data }, |tag| Message::Eager { tag })
    }

    pub(super) fn announce(self, Announcement { send, length, address, share }: Announcement) -> Message {
        let (parts, tag, data) = self.words();
        match self.plain() {
            Some(tag) => Message::Announce { tag, send, length, address, share },
            None => Message::LabelledAnnounce { parts, tag, data, send, length, address, share },
        }
    }
}

impl Core {
    pub(super) fn labelled_send(
        &mut self,
        ep: EndpointId,
        label: Label,
        departure: Departure,
        source: &mut Source<'_>,
        cookie: Cookie,
    ) -> Result<Issued> {
        let operation = if source.parts().len() == 1 { Operation::Tag } else { Operation::TagPieces };
        let prompt = Prompt { message: label.eager(), operation, prefix: &[], needs_credit: true };
        self.send(ep, Some(prompt), source, cookie, || Ok(Job::LabelledSend { label, departure }))
    }

    pub(super) fn untagged_recv(&mut self, into: &mut Buffer, cookie: Cookie) -> Result<Issued> {
        if let Some(&message) = self.labelled.untagged.front() {
            return self.receive_arrived(message, into, cookie);
        }
        self.labelled.receives.try_reserve(1)?;
        let id =
            self.add_receive(cookie, into, Job::LabelledReceive { label: Label::UNTAGGED, length: 0 })?;
        self.labelled.receives.push_back(id);
        self.requests.get_mut(id).into_iter().for_each(|request| request.stage = Stage::Posted);
        Ok(Issued::Pending(id))
    }

    pub(super) fn on_labelled(
        &mut self,
        peer: PeerId,
        label: Label,
        length: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let (is_low, tag) = (self.admit(peer, length)?, label.tag.unwrap_or_default());
        match self.take_receive(label) {
            Some(id) => self.steer_eager(peer, Some(id), tag, None, length, part)?,
            None => self.keep_labelled(label, |core| core.keep_eager(peer, tag, None, length, part))?,
        }
        if is_low {
            self.top_up(peer);
        }
        Ok(())
    }

    pub(super) fn on_labelled_announce(
        &mut self,
        peer: PeerId,
        label: Label,
        what: Announcement,
    ) -> Result<()> {
        self.peers.get_mut(peer).into_iter().for_each(|peer| peer.received.add(what.length));
        let (tag, body) = (label.tag.unwrap_or_default(), Body::Announced(what));
        match self.take_receive(label) {
            Some(id) => self.receive_body(id, peer, tag, MessageId::default(), body),
            None => self.keep_labelled(label, |core| core.keep_unexpected(peer, tag, body))?,
        }
        self.top_up(peer);
        Ok(())
    }

    /// Takes the oldest receive that fits, and has it report `label`.
    fn take_receive(&mut self, label: Label) -> Option<RequestId> {
        let id = match label.tag {
            Some(tag) => self.posted.take(tag),
            None => self.labelled.receives.pop_front(),
        }?;
        self.requests.get_mut(id)?.job = Job::LabelledReceive { label, length: 0 };
        Some(id)
    }

    fn keep_labelled(
        &mut self,
        label: Label,
        keep: impl FnOnce(&mut Core) -> Result<MessageId>,
    ) -> Result<()> {
        self.labelled.reserve()?;
        let message = keep(self)?;
        self.labelled.labels.insert(message, label);
        if label.tag.is_none() {
            self.unexpected.claim(message);
            self.labelled.untagged.push_back(message);
        }
        Ok(())
    }
}
