//! Taking messages from the transports, and steering each payload to where it belongs.
#![allow(unsafe_code)]

use std::mem;

use rucx_ucs::{Result, Status};
use rucx_uct::{Arrival, Found, Iface, RemoteAddress, Span};

use super::Core;
use super::active::Incoming;
use super::array::Order;
use super::block::Block;
use super::buffer::{Bytes, Parts};
use super::channels::Channel;
use super::device::RailKeys;
use super::disconnect::Tally;
use super::gpu::End;
use super::memory::Access;
use super::peer::{IfaceId, PeerId};
use super::region::RegionId;
use super::rendezvous::Announcement;
use super::service::Urgency;
use super::tag::Body;
use super::transfer::{Chunks, Share};
use super::types::{EndpointId, Label, MessageId, RemoteAccess, RequestId};
use super::wire::{Message, violation};

/// The most arrivals taken from one interface in one progress call.
pub(super) const TURN: usize = 256;
const SCRATCH: usize = 128 << 10;

/// Where a payload goes.
#[derive(Default)]
pub(crate) enum Destination {
    #[default]
    Nowhere,
    Receive(RequestId),
    /// The get that the oldest awaited answer is for.
    Answer(RequestId),
    Unexpected(MessageId),
    Active(Incoming),
    Region(RegionId, RemoteAddress, Channel),
    /// The same, and then its owner is told.
    Noticed(RemoteAccess, RemoteAddress, Channel),
    /// The inputs of an atomic.
    Array(Order, Block),
    Stream(EndpointId),
    /// What maps one end of a transfer.
    Export(Share, End, Block),
}

/// A peer's unfinished message.
#[derive(Default)]
pub(crate) struct Inflow {
    pub into: Destination,
    at: usize,
    pub left: usize,
    pub ends_in_flush: bool,
}

/// Room for a payload that the inbox fills. Nothing else reads it before it is whole.
#[inline]
pub(super) fn landing_block(len: usize) -> Result<Block> {
    // SAFETY: a message is handed on only once all of it has landed, and `redirect` reads no further than that.
    unsafe { Block::unwritten(len) }
}

impl Core {
    /// Handles every message that an interface's device has delivered by now.
    pub(super) fn catch_up(&mut self, iface: IfaceId) {
        self.ifaces[iface.index()].catch_up();
        while self.receive_all(iface) == TURN {}
    }

    #[inline(never)]
    pub(super) fn receive_all(&mut self, iface: IfaceId) -> usize {
        let (mut work, arrival) = (0, &mut Arrival::default());
        loop {
            let found = self.ifaces[iface.index()].receive(arrival);
            let peer = PeerId(arrival.peer.0);
            // SAFETY: it stays readable until the next `receive` or `close`, and neither comes before its last use.
            let part = unsafe { Bytes::new(arrival.part) };
            let moved = match found {
                Found::Nothing => return work,
                Found::Message => self.dispatch(peer, arrival, part).map(|()| true),
                Found::More => self.land(peer, part).map(|()| true),
                Found::Readable => self.read(peer),
                Found::Closed => Err(arrival.error.take().unwrap_or(Status::ConnectionReset.into())),
            };
            work += usize::from(moved.unwrap_or_else(|error| {
                self.fail_peer(peer, error);
                true
            }));
            if work == TURN {
                // The rest may have left its descriptor already, and would wake nobody.
                self.wind_alarm(Urgency::Later);
            }
            if work == TURN || arrival.is_alone {
                return work;
            }
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, peer: PeerId, arrival: &Arrival, part: Bytes<'_>) -> Result<()> {
        match Message::parse(&arrival.header) {
            Some(Message::Eager { tag }) => {
                self.lookout.kind = Message::eager_kind();
                self.on_eager(peer, tag, None, arrival.total, part)
            }
            Some(message) => self.dispatch_other(peer, message, arrival.total, part),
            None => Err(violation("it sent a message of no known form")),
        }
    }

    #[inline(never)]
    fn dispatch_other(
        &mut self,
        peer: PeerId,
        message: Message,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        use Message::*;
        if let (count @ 1.., Some(peer)) = (message.one_sided_count(total), self.peers.get_mut(peer)) {
            peer.one_sided_seen += count;
        }
        match message {
            Eager { tag } => return self.on_eager(peer, tag, None, total, part),
            EagerSync { tag, send } => return self.on_eager(peer, tag, Some(send), total, part),
            Labelled { parts, tag, data } => {
                return self.on_labelled(peer, Label::from_words(parts, tag, data), total, part);
            }
            Active { label } => {
                self.lookout.kind = Message::active_kind();
                return self.on_whole_active(peer, label, total, part);
            }
            ActiveAnnounce { label, send, length, address, share } => {
                return self.on_active(
                    peer,
                    label,
                    Some(Announcement { send, length, address, share }),
                    total,
                    part,
                );
            }
            Stream { channel } => return self.on_stream(peer, channel, total, part),
            Data { receive } => return self.on_data(peer, receive, total, part),
            Put { region, at, from } => return self.on_put(peer, (region, at, from), total, part),
            PutAndFlush { region, at, from } => {
                self.on_put(peer, (region, at, from), total, part)?;
                let inflow = self.peers.get_mut(peer).map(|peer| &mut peer.inflow);
                let Some(inflow) = inflow.filter(|inflow| inflow.left > 0) else {
                    return self.on_flush(peer);
                };
                inflow.ends_in_flush = true;
            }
            Notice { region, at, length, form, data, from } => {
                let notice = super::notice::Notice {
                    length,
                    access: form.access,
                    data: form.has_data.then_some(data),
                };
                return self.on_notice(peer, (region, at, from), notice, total, part);
            }
            Array { region, at, array, fetches, from } => {
                return self.on_array(peer, Order { region, at, array, fetches, from }, total, part);
            }
            Answer { failure, value } => return self.on_answer(peer, failure, value, total, part),
            Exported { share, end } => return self.on_exported(peer, share, end, total, part),
            _ if total != 0 => return Err(violation("a control message has a payload")),
            Announce { tag, send, length, address, share } => {
                self.on_announce(peer, tag, Announcement { send, length, address, share })?;
            }
            LabelledAnnounce { parts, tag, data, send, length, address, share } => {
                let what = Announcement { send, length, address, share };
                self.on_labelled_announce(peer, Label::from_words(parts, tag, data), what)?;
            }
            Withdraw { send, .. } if self.has_taken_in(peer, send) => {}
            Withdraw { tag, send } => self.on_withdraw(peer, tag, send),
            TakeIn { tag, send, length } => self.on_take_in(peer, tag, send, length)?,
            Invite { send, receive, address, length, alone } => {
                self.on_invite(peer, send, receive, address, Chunks::new(length, alone))?;
            }
            Pull { send, receive, length } => self.on_pull(peer, send, receive, length)?,
            Done { send, failure } => self.on_done(peer, send, failure),
            Finished { receive, failure } => self.on_finished(peer, receive, failure),
            Refused { receive } => self.on_refused(peer, receive),
            Exposed { send, address, rails, low_keys, high_keys } => {
                self.on_exposed(peer, send, address, RailKeys::from_words(rails, low_keys, high_keys))?;
            }
            Revoke { send } => self.on_revoke(peer, send),
            Get { region, at, length } => self.on_get(peer, region, at, length)?,
            Atomic { region, at, form, operand, expected, from } => {
                self.on_atomic(peer, (region, at, from), form.with(operand, expected), form.fetches)?;
            }
            Flush {} => self.on_flush(peer)?,
            Fault { failure, region, at, of } => self.on_fault(peer, failure, (region, at, of)),
            Ask { bytes, need } => self.on_ask(peer, bytes, need),
            Credit { bytes, answers } => self.on_credit(peer, bytes, answers),
            Refusal { bytes, need } => self.on_refusal(peer, bytes, need),
            Unshare { tag, send } => _ = self.on_unshare(peer, tag, send),
            Unshared { send } => self.on_unshared(peer, send),
            Recall {} => self.on_recall(peer),
            Return { bytes } => self.on_return(peer, bytes),
            Halt { is_halted } => self.on_halt(peer, is_halted),
            Closed { start, end } => self.on_closed(peer, start..end),
            StreamCut { channel } => self.on_stream_cut(peer, channel)?,
            Disconnect { made, closes_sent, closes_heard } => {
                self.on_disconnect(peer, Tally { made, closes_sent, closes_heard })?;
            }
            Stay {} => self.on_stay(peer),
            Goodbye { applied } => self.on_goodbye(peer, applied),
        }
        Ok(())
    }

    /// Sends a payload of `total` bytes, which begins with `part`, to its destination.
    #[inline(never)]
    pub(super) fn flow(
        &mut self,
        id: PeerId,
        into: Destination,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let Some(peer) = self.peers.get_mut(id) else { return Ok(()) };
        peer.inflow = Inflow { into, at: 0, left: total, ends_in_flush: false };
        if total == 0 { self.note_landed(id, 0) } else { self.land(id, part) }
    }

    /// Moves what has come of an unexpected message to a receive. False if it is not the one still arriving.
    pub(super) fn redirect(&mut self, id: PeerId, message: MessageId, block: &Block, to: RequestId) -> bool {
        let arriving =
            |inflow: &&mut Inflow| matches!(inflow.into, Destination::Unexpected(m) if m == message);
        let (Some(inflow), Some(request)) =
            (self.peers.get_mut(id).map(|peer| &mut peer.inflow).filter(arriving), self.requests.get_mut(to))
        else {
            return false;
        };
        // SAFETY: that much has landed.
        request.buffer.write(0, unsafe { Bytes::new(block.span().take(inflow.at)) });
        (request.done, inflow.into) = (inflow.at, Destination::Receive(to));
        true
    }

    fn land(&mut self, id: PeerId, mut part: Bytes<'_>) -> Result<()> {
        while part.len() > 0 {
            let scatter = |_: &mut dyn Iface, _, room: &[Span]| {
                // SAFETY: the room is writable, and `Bytes` readable.
                room.iter().fold(0, |done, place| done + unsafe { place.copy_from(part.span().skip(done)) })
            };
            let landed = match self.fill_room(id, scatter) {
                Some(landed) => landed,
                None => self.spill(id, part).map(|()| part.len())?,
            };
            self.note_landed(id, landed)?;
            part = part.skip(landed);
        }
        Ok(())
    }

    /// Has the transport read straight into the destination. False if nothing came.
    fn read(&mut self, id: PeerId) -> Result<bool> {
        // SAFETY: the room is writable.
        let read_into = |iface: &mut dyn Iface, ep, room: &[Span]| unsafe { iface.read_into(ep, room) };
        let landed = match self.fill_room(id, read_into) {
            Some(landed) => landed,
            None => {
                let peer = self.peers.get(id).ok_or(Status::NotConnected)?;
                let (lane, left) =
                    (peer.link.as_ref().ok_or(Status::NotConnected)?.messages, peer.inflow.left);
                let scratch =
                    if self.scratch.is_empty() { Block::new(SCRATCH)? } else { mem::take(&mut self.scratch) };
                let landed =
                    read_into(&mut *self.ifaces[lane.iface.index()], lane.ep, &[scratch.span().take(left)]);
                self.spill(id, Bytes::of(&scratch[..landed]))?;
                self.scratch = scratch;
                landed
            }
        };
        if landed > 0 {
            self.note_landed(id, landed)?;
        }
        Ok(landed > 0)
    }

    /// Lets `fill` write the payload's next bytes in their final place, if they have one.
    fn fill_room(
        &mut self,
        id: PeerId,
        fill: impl FnOnce(&mut dyn Iface, rucx_uct::Endpoint, &[Span]) -> usize,
    ) -> Option<usize> {
        let peer = self.peers.get(id)?;
        let (lane, &Inflow { ref into, at, left, .. }) = (peer.link.as_ref()?.messages, &peer.inflow);
        let (mut room, regions) = (Parts::default(), &self.context.0.regions);
        let _table = match into {
            Destination::Receive(request) | Destination::Answer(request) => {
                let request = self.requests.get(*request)?;
                request.buffer.window(request.done, left, &mut room);
                if let Some(mut staged) = request.buffer.staged().filter(|_| !room.is_empty()) {
                    let filled = fill(&mut *self.ifaces[lane.iface.index()], lane.ep, &room);
                    staged.filled(filled);
                    return Some(filled);
                }
                None
            }
            Destination::Unexpected(message) => {
                let Body::Eager { data, .. } = &self.unexpected.get(*message)?.message.body else {
                    return None;
                };
                room.push(data.span().skip(at));
                None
            }
            Destination::Active(Incoming { header, data, .. }) => {
                room.push(header.span().skip(at));
                room.push(data.span().skip(at.saturating_sub(header.span().len())));
                None
            }
            Destination::Array(_, inputs) | Destination::Export(_, _, inputs) => {
                room.push(inputs.span().skip(at));
                None
            }
            Destination::Region(region, start, _)
            | Destination::Noticed(RemoteAccess { region, .. }, start, _) => {
                let table = regions.read();
                let entry = table.get(region)?;
                let offset = entry.bounds.admit(start.offset(at), left, Access::REMOTE_WRITE).ok()?;
                if let Some(gpu) = &entry.gpu {
                    let iface = &mut *self.ifaces[lane.iface.index()];
                    return gpu.fill(offset, left, |room| fill(iface, lane.ep, &[room]));
                }
                room.push(entry.memory.skip(offset).take(left));
                Some(table)
            }
            Destination::Nowhere | Destination::Stream(_) => None,
        };
        (!room.is_empty()).then(|| fill(&mut *self.ifaces[lane.iface.index()], lane.ep, &room))
    }

    /// Takes bytes that have no final place. Only a stream keeps them.
    fn spill(&mut self, id: PeerId, part: Bytes<'_>) -> Result<()> {
        let Some(inflow) = self.peers.get_mut(id).map(|peer| &mut peer.inflow) else { return Ok(()) };
        match inflow.into {
            Destination::Stream(ep) => return self.append_to_stream(ep, part),
            Destination::Region(region, at, from)
            | Destination::Noticed(RemoteAccess { region, .. }, at, from) => {
                inflow.into = Destination::Nowhere;
                self.report_fault(
                    id,
                    (region, at, from),
                    self.settle_region(region).err().unwrap_or_else(super::region::stale_key),
                )?;
            }
            _ => {}
        }
        Ok(())
    }

    fn note_landed(&mut self, id: PeerId, landed: usize) -> Result<()> {
        let Some(inflow) = self.peers.get_mut(id).map(|peer| &mut peer.inflow) else { return Ok(()) };
        inflow.left = inflow.left.checked_sub(landed).ok_or_else(|| violation("a message is too long"))?;
        inflow.at += landed;
        if let Destination::Receive(request) | Destination::Answer(request) = inflow.into
            && let Some(request) = self.requests.get_mut(request)
        {
            request.done += landed;
        }
        if inflow.left > 0 {
            self.served = true;
            return Ok(());
        }
        let ends_in_flush = mem::take(&mut inflow.ends_in_flush);
        match mem::take(&mut inflow.into) {
            Destination::Receive(request) => self.end_receive_if_whole(request),
            Destination::Answer(_) => self.end_answer(id),
            Destination::Active(incoming) => self.park_active(id, incoming)?,
            Destination::Region(region, at, from) => self
                .settle_region(region)
                .or_else(|error| self.report_fault(id, (region, at, from), error))?,
            Destination::Noticed(access, at, from) => match self.settle_region(access.region) {
                Ok(()) => self.park_notice(id, access)?,
                Err(error) => self.report_fault(id, (access.region, at, from), error)?,
            },
            Destination::Export(share, end, bytes) => self.keep_export(id, share, end, &bytes)?,
            Destination::Array(order, inputs) => self.serve_array(id, order, Bytes::of(&inputs))?,
            _ => {}
        }
        if ends_in_flush { self.on_flush(id) } else { Ok(()) }
    }
}
