//! Messages that have no tag, or that carry remote data.
//!
//! They travel as tagged ones do. What sets them apart is kept here, so that plain ones pay nothing for it.

use std::collections::{HashMap, VecDeque};
use std::iter;

use rucx_ucs::Result;

use super::Core;
use super::buffer::{Buffer, Bytes};
use super::matcher::{Ordinal, reserve_among_live};
use super::outbox::Prompt;
use super::peer::PeerId;
use super::put_back::Heir;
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
    /// Untagged receives that wait for a message, among some that have been cancelled.
    receives: VecDeque<RequestId>,
    labels: HashMap<MessageId, Label>,
    /// The messages that were put back before their bytes had all come.
    pub heirs: HashMap<Ordinal, Heir>,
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
        if self.labels.is_empty() && self.labels.capacity() > KEPT_ROOM {
            self.labels = HashMap::new();
        }
        Some(label)
    }

    #[inline]
    pub fn data_of(&self, message: MessageId) -> Option<RemoteData> {
        self.labels.get(&message)?.data
    }

    /// Any but the newest is left for [`reserve_among_live`], or for a message to pass over.
    pub fn remove_receive(&mut self, id: RequestId) {
        if self.receives.back() == Some(&id) {
            self.receives.pop_back();
        }
    }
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
        let oldest = self.unexpected.untagged().next().map(|(message, _)| message);
        if let Some(message) = oldest {
            return self.receive_arrived(message, into, cookie);
        }
        reserve_among_live(&mut self.labelled.receives, |id| self.requests.get(id).is_some())?;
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
            None => _ = self.keep_labelled(label, |core| core.keep_eager(peer, tag, None, length, part))?,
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
            None => _ = self.keep_labelled(label, |core| core.keep_unexpected(peer, tag, body))?,
        }
        self.top_up(peer);
        Ok(())
    }

    /// Takes the oldest receive that fits, and has it report `label`.
    pub(super) fn take_receive(&mut self, label: Label) -> Option<RequestId> {
        let id = match label.tag {
            Some(tag) => self.posted.take(tag),
            None => iter::from_fn(|| self.labelled.receives.pop_front())
                .find(|id| self.requests.get(*id).is_some()),
        }?;
        self.requests.get_mut(id)?.job = Job::LabelledReceive { label, length: 0 };
        Some(id)
    }

    pub(super) fn keep_labelled(
        &mut self,
        label: Label,
        keep: impl FnOnce(&mut Core) -> Result<MessageId>,
    ) -> Result<MessageId> {
        self.labelled.labels.try_reserve(1)?;
        if label.tag.is_none() {
            self.unexpected.reserve_untagged()?;
        }
        let message = keep(self)?;
        self.labelled.labels.insert(message, label);
        if label.tag.is_none() {
            self.unexpected.make_untagged(message);
        }
        Ok(message)
    }
}
