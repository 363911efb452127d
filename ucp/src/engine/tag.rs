//! Tagged messages, at their receiver.

use rucx_ucs::clock::Stamp;
use rucx_ucs::{Result, Status};

use super::Core;
use super::block::{Block, Few};
use super::buffer::{Buffer, Bytes};
use super::chains::mix;
use super::credit::Need;
use super::inbox::Destination;
pub(crate) use super::matcher::Ordinal;
use super::peer::PeerId;
pub(crate) use super::put_back::{Home, Recalled};
use super::rendezvous::Announcement;
use super::request::{Job, Stage};
use super::types::{Cookie, Issued, MessageId, Outcome, Probed, RequestId, Tag, TagMask};
use super::wire::Message;

/// The most bytes of a message that wait in its entry.
const FEW: usize = 30;
/// Messages wait on the heap until so much is buffered.
pub(super) const ON_HEAP: usize = 256 << 10;

/// A message that came before its receive.
pub(crate) struct Arrived {
    pub peer: PeerId,
    pub since: Stamp,
    pub body: Body,
}

pub(crate) enum Body {
    /// The data is here, or on its way. `confirm` is a synchronous send.
    Eager {
        data: Block,
        confirm: Option<RequestId>,
    },
    Few(Few<FEW>),
    Announced(Announcement),
    /// The data could not be kept, or never finished coming. The receive that matches it fails.
    Lost {
        length: usize,
        cause: Status,
        confirm: Option<RequestId>,
    },
    /// Put back by a receive that was dropped. It has no peer, and no `data` while that receive is being filled.
    Returned {
        length: usize,
        data: Option<Result<Block>>,
    },
}

impl From<Body> for Arrived {
    /// A message of no peer.
    fn from(body: Body) -> Arrived {
        Arrived { peer: PeerId::default(), since: Stamp::now(), body }
    }
}

#[inline(always)]
fn send_key(peer: PeerId, send: RequestId) -> u64 {
    mix(peer.0) ^ send.0
}

impl Body {
    pub fn length(&self) -> usize {
        match self {
            Body::Eager { data, .. } => data.span().len(),
            Body::Few(data) => data.bytes().len(),
            Body::Announced(Announcement { length, .. })
            | Body::Lost { length, .. }
            | Body::Returned { length, .. } => *length,
        }
    }

    /// The bytes of data that it holds here.
    pub fn buffered(&self) -> usize {
        if matches!(self, Body::Eager { .. } | Body::Few(_)) { self.length() } else { 0 }
    }

    /// The sender's request, if that is still open.
    pub(super) fn send(&self) -> Option<RequestId> {
        match self {
            Body::Eager { confirm, .. } | Body::Lost { confirm, .. } => *confirm,
            Body::Announced(what) => Some(what.send),
            Body::Few(_) | Body::Returned { .. } => None,
        }
    }

    /// The data, if nobody waits to hear that it was received. Unless its peer `is_quiet`, it may be still arriving.
    #[inline(always)]
    fn whole(&self, is_quiet: bool) -> Option<Bytes<'_>> {
        match self {
            Body::Few(data) => Some(data.bytes()),
            Body::Eager { data, confirm: None } if is_quiet => Some(Bytes::of(data)),
            _ => None,
        }
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn tag_recv(
        &mut self,
        tag: Tag,
        mask: TagMask,
        into: &mut Buffer,
        cookie: Cookie,
    ) -> Result<Issued> {
        if let Some(message) = self.unexpected.find(tag, mask) {
            return self.receive_arrived(message, into, cookie);
        }
        self.posted.reserve()?;
        let id = self.add_receive(cookie, into, Job::TagReceive { tag, mask, length: 0 })?;
        self.posted.add(tag, mask, id);
        self.requests.get_mut(id).into_iter().for_each(|request| request.stage = Stage::Posted);
        Ok(Issued::Pending(id))
    }

    pub(super) fn tag_probe(&mut self, tag: Tag, mask: TagMask, claim: bool) -> Option<Probed> {
        let id = self.unexpected.find(tag, mask)?;
        if claim {
            self.unexpected.claim(id);
        }
        let waiting = self.unexpected.get(id)?;
        let (length, data) = (waiting.message.body.length(), self.labelled.data_of(id));
        Some(Probed { tag: waiting.tag, length, data, message: claim.then_some(id) })
    }

    #[inline(never)]
    pub(super) fn receive_arrived(
        &mut self,
        message: MessageId,
        into: &mut Buffer,
        cookie: Cookie,
    ) -> Result<Issued> {
        self.reserve_request()?;
        let unknown =
            || Status::NoElem.because("the message has been received already, or is another worker's");
        let waiting = self.unexpected.remove(message).ok_or_else(unknown)?;
        let (tag, Arrived { peer, body, .. }) = (waiting.tag, waiting.message);
        let (length, buffered, label) = (body.length(), body.buffered(), self.labelled.take_label(message));
        let is_charged = !matches!(body, Body::Returned { .. });
        self.completed.taken_at_once = waiting.ordinal;
        let is_quiet = self.peers.get(peer).is_some_and(|peer| peer.inflow.left == 0);
        let issued = match body.whole(is_quiet) {
            Some(data) if into.plain().is_some_and(|room| length <= room.len()) => {
                into.write(0, data);
                Issued::Done(Outcome {
                    ordinal: Default::default(),
                    tag,
                    length,
                    data: label.and_then(|label| label.data),
                    ..Outcome::default()
                })
            }
            _ => {
                let job = match label {
                    Some(label) => Job::LabelledReceive { label, length },
                    None => Job::TagReceive { tag, mask: TagMask::ALL, length },
                };
                let id = self.add_receive(cookie, into, job)?;
                self.completed.set_ordinal(id, waiting.ordinal);
                self.receive_body(id, peer, tag, message, body);
                self.issued_into(id, into)
            }
        };
        if is_charged {
            self.release(peer, buffered, Need::Tagged);
            self.unexpected.pool.ebb_to(self.budget.buffered);
        }
        Ok(issued)
    }

    pub(super) fn receive_body(
        &mut self,
        id: RequestId,
        peer: PeerId,
        tag: Tag,
        message: MessageId,
        body: Body,
    ) {
        if !self.match_receive(id, peer, tag, body.length(), body.send()) {
            return;
        }
        match body {
            Body::Eager { data, .. } => {
                if !self.redirect(peer, message, &data, id) {
                    self.receive_whole(id, Bytes::of(&data));
                }
            }
            Body::Few(data) => self.receive_whole(id, data.bytes()),
            Body::Announced(what) => self.fetch(id, what),
            Body::Lost { cause: Status::NoMemory, confirm, length } => {
                confirm.into_iter().for_each(|send| {
                    self.post(peer, Message::Done { send, failure: Some(Status::NoMemory) })
                });
                self.abort(
                    id,
                    Status::NoMemory
                        .because(format!("there was no memory to keep a message of {length} bytes")),
                );
            }
            Body::Lost { .. } => self.abort(id, self.peer_error(peer)),
            Body::Returned { data, .. } => self.receive_returned(id, data),
        }
    }

    pub(super) fn receive_whole(&mut self, id: RequestId, data: Bytes<'_>) {
        let Some(request) = self.requests.get_mut(id) else { return };
        request.buffer.write(0, data);
        request.done = data.len();
        self.end_receive_if_whole(id);
    }

    /// Ties a receive to a message. False if that has ended it.
    pub(super) fn match_receive(
        &mut self,
        id: RequestId,
        peer: PeerId,
        sent_tag: Tag,
        sent_length: usize,
        send: Option<RequestId>,
    ) -> bool {
        let Some(request) = self.requests.get_mut(id) else { return false };
        if self.completed.ordinal(id) == Ordinal::NONE {
            self.completed.set_ordinal(id, self.unexpected.next_ordinal());
        }
        match &mut request.job {
            Job::TagReceive { tag, length, .. } => (*tag, *length) = (sent_tag, sent_length),
            Job::LabelledReceive { length, .. } => *length = sent_length,
            _ => {}
        }
        (request.peer, request.end, request.stage) = (peer, sent_length, Stage::Arriving { confirm: send });
        let Err(error) = request.buffer.prepare(sent_length) else { return true };
        send.into_iter().for_each(|send| self.decline(peer, send, Some(error.status())));
        self.abort(id, error);
        false
    }

    pub(super) fn end_receive_if_whole(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(id).filter(|request| request.done == request.end) else {
            return;
        };
        if let Stage::Arriving { confirm: Some(send) } = request.stage {
            self.post(request.peer, Message::Done { send, failure: None });
        }
        self.complete(id);
    }

    /// Accounts for a message that was sent on credit.
    #[inline(always)]
    pub(super) fn admit(&mut self, id: PeerId, length: usize) -> Result<bool> {
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        peer.received.add(length);
        self.budget.spend(&mut peer.account, length)
    }

    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        peer: PeerId,
        tag: Tag,
        confirm: Option<RequestId>,
        length: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let is_low = self.admit(peer, length)?;
        let receive = self.posted.take(tag);
        let fits =
            |request: &&super::Request| request.buffer.plain().is_some_and(|room| length <= room.len());
        match receive.and_then(|id| Some((id, self.requests.get(id).filter(fits)?))) {
            Some((id, request)) if part.len() == length && confirm.is_none() => {
                request.buffer.write(0, part);
                self.completed.push_received(id, request.cookie, tag, length, self.unexpected.next_ordinal());
                self.requests.recycle(id);
            }
            _ => self.steer_eager(peer, receive, tag, confirm, length, part)?,
        }
        if is_low {
            self.top_up(peer);
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn steer_eager(
        &mut self,
        peer: PeerId,
        receive: Option<RequestId>,
        tag: Tag,
        confirm: Option<RequestId>,
        length: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        if let Some(id) = receive {
            self.match_receive(id, peer, tag, length, confirm);
            return self.flow(peer, Destination::Receive(id), length, part);
        }
        self.keep_eager(peer, tag, confirm, length, part).map(drop)
    }

    #[inline(always)]
    pub(super) fn keep_eager(
        &mut self,
        peer: PeerId,
        tag: Tag,
        confirm: Option<RequestId>,
        length: usize,
        part: Bytes<'_>,
    ) -> Result<MessageId> {
        let is_whole = part.len() == length;
        if is_whole && length <= FEW && confirm.is_none() {
            let mut data = Few::NONE;
            data.fill(part);
            return self.keep_unexpected(peer, tag, Body::Few(data));
        }
        let body = match self.waiting_block(length, part, ON_HEAP) {
            Ok(data) => Body::Eager { data, confirm },
            Err(error) => Body::Lost { length, cause: error.status(), confirm },
        };
        let message = self.keep_unexpected(peer, tag, body)?;
        if !is_whole {
            self.flow(peer, Destination::Unexpected(message), length, part)?;
        }
        Ok(message)
    }

    #[inline(always)]
    pub(super) fn keep_unexpected(&mut self, id: PeerId, tag: Tag, body: Body) -> Result<MessageId> {
        let (peer, buffered) = (self.peers.get_mut(id).ok_or(Status::NotConnected)?, body.buffered());
        let send = body.send().map(|send| send_key(id, send));
        let message = self.unexpected.add(tag, send, Arrived { peer: id, since: Stamp::now(), body })?;
        self.budget.hold(&mut peer.account, buffered, Need::Tagged);
        Ok(message)
    }

    pub(super) fn on_announce(&mut self, peer: PeerId, tag: Tag, what: Announcement) -> Result<()> {
        self.peers.get_mut(peer).into_iter().for_each(|peer| peer.received.add(what.length));
        match self.posted.take(tag) {
            Some(id) => self.receive_body(id, peer, tag, MessageId::default(), Body::Announced(what)),
            None => _ = self.keep_unexpected(peer, tag, Body::Announced(what))?,
        }
        // A sender that was refused credit has no other way to learn that there is room again.
        self.top_up(peer);
        Ok(())
    }

    /// The waiting message of a send that is still open.
    pub(super) fn waiting_from(&mut self, peer: PeerId, tag: Tag, send: RequestId) -> Option<MessageId> {
        self.unexpected.find_by_send(send_key(peer, send), |waiting| {
            (waiting.tag, waiting.message.peer, waiting.message.body.send()) == (tag, peer, Some(send))
        })
    }

    pub(super) fn on_withdraw(&mut self, peer: PeerId, tag: Tag, send: RequestId) {
        // A probe has promised a claimed message to the program.
        let found = self.waiting_from(peer, tag, send).filter(|id| {
            self.unexpected.get(*id).is_some_and(|waiting| !waiting.claimed || waiting.is_untagged)
        });
        found.and_then(|id| self.labelled.take_label(id));
        if let Some(waiting) = found.and_then(|id| self.unexpected.remove(id)) {
            self.post(peer, Message::Done { send, failure: Some(Status::Canceled) });
            self.release(peer, waiting.message.body.buffered(), Need::Tagged);
        }
    }
}
