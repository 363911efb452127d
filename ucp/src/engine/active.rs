//! Active messages, and the queue in which they and other events wait for the owner.

use rucx_ucs::{Result, Status};

use super::block::{Block, Few};
use super::buffer::{Buffer, Bytes};
use super::credit::Need;
use super::inbox::Destination;
use super::outbox::Prompt;
use super::peer::PeerId;
use super::rendezvous::Announcement;
use super::request::Job;
use super::source::Source;
use super::types::{
    ActiveMessage, AmBody, AmDelivery, AmId, AmOptions, Announced, Cookie, EndpointId, Event, Issued,
    RemoteAccess, RequestId, Tag,
};
use super::wire::{AmLabel, MAX_AM_HEADER, Message, violation};
use super::{Core, try_push};
use crate::select::{Operation, Protocol};

/// The most bytes of header and data that an active message can have and wait with no allocation.
pub const SHORT_MESSAGE: usize = 48;

/// Messages wait on the heap until so much is buffered. They are mostly freed in order, and so leave few holes.
const ON_HEAP: usize = 2 << 20;

/// Whether a message of `total` bytes needs neither an allocation nor an endpoint to reply on.
#[inline(always)]
pub(super) fn is_short(label: AmLabel, total: usize) -> bool {
    total <= SHORT_MESSAGE && usize::from(label.header_len) <= total && label.reply.is_none()
}

/// An active message that is arriving, or waiting for the owner.
pub(crate) struct Incoming {
    label: AmLabel,
    pub header: Block,
    pub data: Block,
    /// Empty, or one: unlike a box, it can be allocated with no risk of an abort.
    announced: Box<[Announcement]>,
}

impl Incoming {
    #[inline(always)]
    fn buffered(&self) -> usize {
        self.header.span().len() + self.data.span().len()
    }
}

/// Something other than a completion that waits for the owner.
pub(crate) enum Parked {
    Active(PeerId, Incoming),
    /// One that wants no reply: its header's length, then header and data.
    Short(PeerId, AmId, u8, Few<SHORT_MESSAGE>),
    Notice(PeerId, RemoteAccess),
    /// Calls for [`close_idle_mappings`](super::gpu::close_idle_mappings).
    IdleMappings,
    Other(Box<Event>),
}

/// What a message that has been handed over still takes of the worker's budget.
#[must_use]
pub(crate) struct Charge {
    peer: PeerId,
    buffered: usize,
    need: Need,
}

#[inline(always)]
pub(super) fn operation(delivery: AmDelivery, is_contiguous: bool) -> Operation {
    match delivery {
        AmDelivery::Whole => Operation::Stream,
        AmDelivery::Announced => Operation::Rendezvous,
        AmDelivery::ByCost if is_contiguous => Operation::ActiveMessage,
        AmDelivery::ByCost => Operation::ActiveMessagePieces,
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn am_send(
        &mut self,
        ep: EndpointId,
        id: AmId,
        header: &[u8],
        source: &mut Source<'_>,
        AmOptions { reply, delivery }: AmOptions,
        cookie: Cookie,
    ) -> Result<Issued> {
        if header.len() > MAX_AM_HEADER {
            let cause = format!(
                "an active message's header has {} bytes; the limit is {MAX_AM_HEADER}",
                header.len()
            );
            return Err(Status::InvalidParam.because(cause));
        }
        let reply = if reply { Some(self.endpoint(ep)?.channel) } else { None };
        let label = AmLabel { id, header_len: header.len() as u16, reply };
        let operation = operation(delivery, source.parts().len() == 1);
        let prompt =
            Prompt { message: Message::Active { label }, operation, prefix: header, needs_credit: true };
        let job = || Ok(Job::AmSend { label, delivery, header: Bytes::of(header).to_block()? });
        self.send(ep, Some(prompt), source, cookie, job)
    }

    pub(super) fn start_am_send(&mut self, id: RequestId) -> Option<bool> {
        let request = self.requests.get(id)?;
        let Job::AmSend { label, delivery, .. } = request.job else { return None };
        // A new connection renumbers its endpoints.
        let label =
            AmLabel { reply: label.reply.and(Some(self.endpoints.get(request.endpoint)?.channel)), ..label };
        let (peer, len, tables) = (request.peer, request.end, &self.link(request.peer)?.tables);
        let operation = match request.buffer.staged() {
            Some(_) if delivery == AmDelivery::ByCost => Operation::GpuMessage,
            _ => operation(delivery, request.buffer.contiguous().is_some()),
        };
        let mut protocol = tables.protocol(operation, len);
        if delivery == AmDelivery::ByCost && request.buffer.len() == 0 {
            protocol = tables.eager(len).0;
        }
        if protocol.method().is_some() {
            self.await_credit(peer, id, len, Need::Active)?;
            return self.emit_on_credit(id, Message::Active { label }, len, protocol);
        }
        self.announce_am(id, peer, label, protocol)
    }

    fn announce_am(
        &mut self,
        id: RequestId,
        peer: PeerId,
        label: AmLabel,
        planned: Protocol,
    ) -> Option<bool> {
        self.await_credit(peer, id, label.header_len.into(), Need::Active)?;
        self.peers.get_mut(peer)?.credit.available -= usize::from(label.header_len) + super::credit::OVERHEAD;
        let Announcement { send, length, address, share } =
            self.announce(id, planned, Operation::ActiveMessage)?;
        let Job::AmSend { header, .. } = &mut self.requests.get_mut(id)?.job else { return None };
        let header = std::mem::take(header);
        self.post_with(
            peer,
            Message::ActiveAnnounce { label, send, length, address, share },
            Bytes::of(&header),
        );
        Some(true)
    }

    /// An active message whose data comes with it.
    #[inline(always)]
    pub(super) fn on_whole_active(
        &mut self,
        id: PeerId,
        label: AmLabel,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        if part.len() != total || !is_short(label, total) {
            return self.on_active(id, label, None, total, part);
        }
        let is_low = self.admit(id, total)?;
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        // Filled in place: moving a value that has just been written stalls.
        try_push(&mut self.events, const { Parked::Short(PeerId(0), AmId(0), 0, Few::NONE) })?;
        if let Some(Parked::Short(from, to, header_len, bytes)) = self.events.back_mut() {
            (*from, *to, *header_len) = (id, label.id, label.header_len as u8);
            bytes.fill(part);
        }
        self.budget.hold(&mut peer.account, total, Need::Active);
        if is_low {
            self.top_up(id);
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn on_active(
        &mut self,
        peer: PeerId,
        label: AmLabel,
        announced: Option<Announcement>,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let is_low = self.admit(peer, total)?;
        if let Some((what, peer)) = announced.zip(self.peers.get_mut(peer)) {
            peer.intakes.undecided.try_reserve(1)?;
            peer.intakes.undecided.insert(what.send, what);
        }
        let (header_len, mut list) = (usize::from(label.header_len), Vec::new());
        list.try_reserve_exact(announced.iter().len())?;
        list.extend(announced);
        let announced = list.into_boxed_slice();
        let data_len = total.checked_sub(header_len).ok_or_else(|| violation("a header is cut short"))?;
        let is_whole = part.len() == total;
        let mut block =
            |len, part| self.waiting_block(len, if is_whole { part } else { Bytes::of(&[]) }, ON_HEAP);
        let (header, data) =
            (block(header_len, part.take(header_len))?, block(data_len, part.skip(header_len))?);
        let incoming = Incoming { label, header, data, announced };
        match is_whole {
            true => self.park_active(peer, incoming)?,
            false => self.flow(peer, Destination::Active(incoming), total, part)?,
        }
        if is_low {
            self.top_up(peer);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn park_active(&mut self, id: PeerId, incoming: Incoming) -> Result<()> {
        let (peer, buffered) = (self.peers.get_mut(id).ok_or(Status::NotConnected)?, incoming.buffered());
        try_push(&mut self.events, Parked::Active(id, incoming))?;
        self.budget.hold(&mut peer.account, buffered, Need::Active);
        Ok(())
    }

    #[cold]
    pub(super) fn raise(&mut self, event: Event) {
        self.events.push_back(Parked::Other(Box::new(event)));
    }

    /// The next event that is not a completion.
    #[inline(never)]
    pub(super) fn next_parked(&mut self) -> Option<Event> {
        let (event, charge) = self.next_charged()?;
        charge.into_iter().for_each(|charge| self.discharge(charge));
        Some(event)
    }

    /// The same, for an owner that queues active messages, and discharges each as it is taken.
    #[inline(always)]
    pub(super) fn next_charged(&mut self) -> Option<(Event, Option<Charge>)> {
        loop {
            match self.events.pop_front()? {
                Parked::Active(peer, incoming) => {
                    let charge = Charge { peer, buffered: incoming.buffered(), need: Need::Active };
                    return Some((Event::Message(self.hand_over(peer, incoming)), Some(charge)));
                }
                Parked::Short(peer, id, header_len, bytes) => {
                    let (all, at) = (bytes.bytes(), usize::from(header_len));
                    let (Ok(header), Ok(data)) = (all.take(at).to_block(), all.skip(at).to_block()) else {
                        // It waits until there is memory.
                        self.events.push_front(Parked::Short(peer, id, header_len, bytes));
                        return None;
                    };
                    let message = ActiveMessage { id, reply_to: None, header, body: AmBody::Arrived(data) };
                    return Some((
                        Event::Message(message),
                        Some(Charge { peer, buffered: all.len(), need: Need::Active }),
                    ));
                }
                Parked::Notice(peer, access) => {
                    return Some((
                        Event::Accessed(access),
                        Some(Charge { peer, buffered: 0, need: Need::OneSided }),
                    ));
                }
                Parked::IdleMappings => return None,
                Parked::Other(event) => match *event {
                    Event::EndpointFailed(ep, _) if self.endpoint(ep).is_err() => {}
                    Event::ConnectionRequest(listener, _) if !self.wireup.is_listening(listener) => {}
                    event => return Some((event, None)),
                },
            }
        }
    }

    #[inline(always)]
    pub(super) fn discharge(&mut self, charge: Charge) {
        self.release(charge.peer, charge.buffered, charge.need);
    }

    #[inline(always)]
    fn hand_over(&mut self, peer: PeerId, incoming: Incoming) -> ActiveMessage {
        let Incoming { label, header, data, announced } = incoming;
        let reply_to = label.reply.and_then(|channel| self.endpoint_on(peer, channel).ok());
        let body = announced
            .first()
            .map_or(AmBody::Arrived(data), |what| AmBody::Announced(Announced { peer, what: *what }));
        ActiveMessage { id: label.id, reply_to, header, body }
    }

    pub(super) fn am_fetch(&mut self, body: Announced, into: &mut Buffer, cookie: Cookie) -> Result<Issued> {
        let Announced { peer, what } = body;
        let added = self.add_receive(cookie, into, Job::AmFetch { length: what.length });
        let id =
            added.inspect_err(|error| self.am_decline(Announced { peer, what }, Some(error.status())))?;
        let what = self.note_decided(peer, what.send).unwrap_or(what);
        if self.match_receive(id, peer, Tag::default(), what.length, Some(what.send)) {
            self.fetch(id, what);
        }
        Ok(self.issued_into(id, into))
    }

    pub(super) fn am_decline(&mut self, body: Announced, failure: Option<Status>) {
        let (peer, send) = (body.peer, body.what.send);
        self.note_decided(peer, send);
        self.decline(peer, send, failure);
    }

    /// Gives the announcement as it stands now.
    fn note_decided(&mut self, peer: PeerId, send: RequestId) -> Option<Announcement> {
        self.peers.get_mut(peer)?.intakes.undecided.remove(&send)
    }
}
