//! `rendezvous-staged`: a GPU's memory crosses an RDMA device that cannot reach it, through a `Relay` at each end.
//!
//! A sender answers the request for its data with `Staged` parts, which the receiver's device reads. A receiver also
//! reads a buffer that is on offer this way, if it cannot register its own. Nothing waits for a GPU: progress asks.
//! Whenever either side cannot go on, the data goes in messages.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::task::Poll;
use std::time::{Duration, Instant};

use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::gpu::Direction;
use rucx_uct::{RemoteAddress, Target};
use rustc_hash::FxHashMap;

use super::interface::{Proto, Release, Step, Taken};
use super::rts::{self, Offering};
use crate::collections::try_push;
use crate::conn::{Cx, Lane, Payload, QueuedEvent, RdmaOp, ending, rdma, send};
use crate::memory::{DeviceWork, Relay};
use crate::request::{Request, Stage};
use crate::select::{Estimate, Local, Operation, Plan, Query, Registers, Registration, Remote, SelectKey};
use crate::signals::Urgency;
use crate::tuning::Scheme;
use crate::types::{ConnId, ProtoId, Protocol, RequestId};
use crate::wire::{Message, Offer, Rts, violation};

const STAGED: Protocol = Protocol::named("rendezvous-staged");
/// How many peers a worker stages to at once, and from. The data of any more goes in messages.
const MAX_PEERS: usize = 8;
/// How long no relay is made after one could not be.
const PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Staged {
    /// Its place among the protocols. A sender's table may choose it where ours has not.
    id: ProtoId,
    /// The sends that will be staged if their data is asked for.
    offered: FxHashMap<RequestId, Plan>,
    outgoing: FxHashMap<ConnId, Outgoing>,
    incoming: FxHashMap<ConnId, Incoming>,
    spare: Spare,
    /// Whether a GPU is copying, or a part may be ready to start.
    is_busy: bool,
}

#[derive(Default)]
struct Spare {
    /// All are kept, since pinning is slow. One is made only when there is none, so `MAX_PEERS` bounds them.
    relays: VecDeque<Relay>,
    /// Those that the owner is to drop outside the lock, since unpinning may wait for the GPU.
    retired: Vec<Relay>,
    refused_at: Option<Instant>,
}

impl Spare {
    fn take(&mut self, cx: &mut Cx, lane: Lane) -> Option<Relay> {
        if self.refused_at.is_some_and(|then| cx.clock.now() - then < PAUSE) && self.relays.is_empty() {
            return None;
        }
        let relay = self.relays.pop_back().map_or_else(|| Relay::new(&cx.memory), Ok);
        let registered = relay.and_then(|mut relay| match relay.piece(&cx.memory, lane.iface, 0, 0) {
            Ok(_) => Ok(relay),
            Err(error) => {
                self.retire(relay);
                Err(error)
            }
        });
        self.hand_to_owner(cx);
        let refused = |error: &Error| {
            rucx_ucs::info!("a GPU's memory goes in messages: {error}");
            self.refused_at = Some(cx.clock.now());
        };
        registered.inspect_err(refused).ok()
    }

    fn give_back(&mut self, relay: Relay) {
        let _ = try_push(&mut self.relays, relay);
    }

    fn retire(&mut self, relay: Relay) {
        if self.retired.try_reserve(1).is_ok() {
            self.retired.push(relay);
        }
    }

    fn hand_to_owner(&mut self, cx: &mut Cx) {
        if !self.retired.is_empty() && cx.events.reserve().is_ok() {
            cx.events.push_surely(QueuedEvent::Retired(mem::take(&mut self.retired)));
        }
    }
}

/// Takes the first slot's worth from `rest`.
fn next_part(rest: &mut Range<usize>) -> Range<usize> {
    let part = rest.start..rest.end.min(rest.start + Relay::SLOT);
    rest.start = part.end;
    part
}

/// What is being staged for one peer. The slots are used in turn.
struct Outgoing {
    relay: Relay,
    sends: FxHashMap<RequestId, RequestId>,
    /// The bytes of each that have yet to be given a slot.
    waiting: VecDeque<(RequestId, Range<usize>)>,
    /// What the GPU is copying, oldest first, and into which slot.
    copying: VecDeque<(RequestId, Range<usize>, usize)>,
    /// The slots that the peer may read. They stay so until it says otherwise, even once their send has been aborted.
    lent: [Option<RemoteAddress>; Relay::SLOTS],
}

impl Outgoing {
    fn free_slot(&self) -> Option<usize> {
        (0..Relay::SLOTS)
            .find(|slot| self.lent[*slot].is_none() && self.copying.iter().all(|copy| copy.2 != *slot))
    }

    /// Lets go of a send's buffer, and gives its receive.
    fn remove(&mut self, id: RequestId) -> Option<RequestId> {
        self.waiting.retain(|(send, _)| *send != id);
        self.copying.iter().filter(|copy| copy.0 == id).for_each(|copy| self.relay.wait(copy.2));
        self.copying.retain(|copy| copy.0 != id);
        self.sends.remove(&id)
    }

    fn progress(&mut self, cx: &mut Cx, conn: ConnId) -> usize {
        let mut work = 0;
        while let Some((id, part, slot)) = self.copying.front().cloned()
            && let Poll::Ready(copied) = self.relay.poll(slot)
        {
            self.copying.pop_front();
            copied
                .and_then(|()| self.lend(cx, conn, id, part, slot))
                .unwrap_or_else(|error| self.fail(cx, id, error));
            work += 1;
        }
        while let Some((slot, (id, rest))) = self.free_slot().zip(self.waiting.front_mut()) {
            let (id, part) = (*id, next_part(rest));
            if Range::is_empty(rest) {
                self.waiting.pop_front();
            }
            let Some(send) = cx.requests.get(id) else { continue };
            match self.relay.start(slot, &send.buffer, part.clone(), Direction::ToHost) {
                Ok(()) => self.copying.push_back((id, part, slot)),
                Err(error) => self.fail(cx, id, error),
            }
            work += 1;
        }
        work
    }

    fn lend(
        &mut self,
        cx: &mut Cx,
        conn: ConnId,
        send: RequestId,
        part: Range<usize>,
        slot: usize,
    ) -> Result<()> {
        let (lane, &receive) =
            cx.link(conn).map(|link| link.messages).zip(self.sends.get(&send)).ok_or(Status::NotConnected)?;
        let piece = self.relay.piece(&cx.memory, lane.iface, slot, part.len())?;
        let (address, key) = (piece.span.address(), piece.keys.remote.into());
        self.lent[slot] = Some(address);
        send::post(
            cx,
            conn,
            Message::Staged { send, receive, offset: part.start, length: part.len(), address, key },
        );
        Ok(())
    }

    /// No later part may leave.
    fn fail(&mut self, cx: &mut Cx, id: RequestId, error: Error) {
        if let Some((receive, conn)) = self.remove(id).zip(cx.requests.get(id).map(|send| send.conn)) {
            rts::refuse(cx, conn, receive);
        }
        ending::abort(cx, id, error);
    }
}

/// Some of a message, where its sender has it.
#[derive(Clone)]
struct Part {
    receive: RequestId,
    bytes: Range<usize>,
    lane: Lane,
    at: Target,
    /// Who is to hear that it has been read.
    by: ProtoId,
    /// Whether that is a slot, which its sender wants back.
    is_lent: bool,
}

enum Slot {
    Reading(Part, RemoteAddress),
    Copying(Part),
}

struct Receive {
    send: RequestId,
    /// How many bytes have been named, and how many are in their place.
    named: usize,
    landed: usize,
    /// Once set, no more is read. The sender hears of it when nothing is being read any more.
    is_given_up: bool,
}

/// What is being read from one peer.
struct Incoming {
    relay: Relay,
    receives: FxHashMap<RequestId, Receive>,
    waiting: VecDeque<Part>,
    slots: [Option<Slot>; Relay::SLOTS],
}

fn give_back(cx: &mut Cx, conn: ConnId, part: &Part) {
    if part.is_lent {
        send::post(cx, conn, Message::Unstaged { address: part.at.address });
    }
}

impl Incoming {
    /// Lets go of a receive's buffer. If it has not been aborted, the table chooses again.
    fn give_up(&mut self, cx: &mut Cx, conn: ConnId, id: RequestId) {
        let Some(receive) = self.receives.get_mut(&id) else { return };
        receive.is_given_up = true;
        self.waiting.iter().filter(|part| part.receive == id).for_each(|part| give_back(cx, conn, part));
        self.waiting.retain(|part| part.receive != id);
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if slot.take_if(|slot| matches!(slot, Slot::Copying(part) if part.receive == id)).is_some() {
                self.relay.wait(index);
            }
        }
        // The sender would take its key back, and a refused read costs the rail its queue pair.
        if self.slots.iter().any(|slot| matches!(slot, Some(Slot::Reading(part, _)) if part.receive == id)) {
            return;
        }
        let send = receive.send;
        self.receives.remove(&id);
        match cx.requests.get(id) {
            Some(_) => rts::refetch(cx, id, send),
            None => send::post(cx, conn, Message::Ack { send, failure: Some(Status::Canceled) }),
        }
    }

    fn progress(&mut self, cx: &mut Cx, conn: ConnId) -> usize {
        let mut work = 0;
        for index in 0..Relay::SLOTS {
            if let Some(Slot::Copying(part)) = &self.slots[index]
                && let Poll::Ready(copied) = self.relay.poll(index)
            {
                let (id, len) = (part.receive, part.bytes.len());
                self.slots[index] = None;
                match copied {
                    Ok(()) => _ = self.note_landed(cx, conn, id, len),
                    Err(error) => ending::abort(cx, id, error),
                }
                work += 1;
            }
            if self.slots[index].is_none()
                && let Some(part) = self.next_part()
            {
                if self.read(cx, conn, &part, index).is_err() {
                    give_back(cx, conn, &part);
                    self.give_up(cx, conn, part.receive);
                }
                work += 1;
            }
        }
        work
    }

    fn next_part(&mut self) -> Option<Part> {
        let rest = self.waiting.front_mut()?;
        let part = Part { bytes: next_part(&mut rest.bytes), ..*rest };
        rest.at.address = rest.at.address.offset(part.bytes.len());
        if rest.bytes.is_empty() {
            self.waiting.pop_front();
        }
        Some(part)
    }

    /// The work is no request's, since it touches only a slot.
    fn read(&mut self, cx: &mut Cx, conn: ConnId, part: &Part, slot: usize) -> Result<()> {
        let (&Part { lane, at, by, .. }, request) = (part, RequestId::default());
        let piece = self.relay.piece(&cx.memory, lane.iface, slot, part.bytes.len())?;
        rdma::queue(
            cx,
            RdmaOp { by, conn, endpoint: None, lane, work: DeviceWork::Read(piece), at, request },
        )?;
        self.slots[slot] = Some(Slot::Reading(part.clone(), piece.span.address()));
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Cx, op: RdmaOp, is_read: bool) -> Option<()> {
        let DeviceWork::Read(piece) = op.work else { return None };
        let is_it =
            |slot: &Option<_>| matches!(slot, Some(Slot::Reading(_, into)) if *into == piece.span.address());
        let index = self.slots.iter().position(is_it)?;
        let Slot::Reading(part, _) = self.slots[index].take()? else { return None };
        give_back(cx, op.conn, &part);
        let (id, is_wanted) = (part.receive, is_read && !self.receives.get(&part.receive)?.is_given_up);
        let request = cx.requests.get(id).filter(|_| is_wanted);
        match request.map(|it| self.relay.start(index, &it.buffer, part.bytes.clone(), Direction::ToDevice)) {
            Some(Ok(())) => self.slots[index] = Some(Slot::Copying(part)),
            Some(Err(error)) => ending::abort(cx, id, error),
            None => self.give_up(cx, op.conn, id),
        }
        Some(())
    }

    fn note_landed(&mut self, cx: &mut Cx, conn: ConnId, id: RequestId, len: usize) -> Option<()> {
        let (receive, request) = (self.receives.get_mut(&id)?, cx.requests.get_mut(id)?);
        receive.landed += len;
        if receive.landed == request.end {
            request.done = request.end;
            send::post(cx, conn, Message::Ack { send: self.receives.remove(&id)?.send, failure: None });
            ending::complete(cx, id);
        }
        Some(())
    }
}

impl Staged {
    fn wake(&mut self, cx: &mut Cx) {
        self.is_busy = true;
        cx.has_served = true;
        cx.signals.arm_timer(Urgency::Later);
    }

    /// `None` leaves the send to `rendezvous-pipeline`.
    fn grant(
        &mut self,
        cx: &mut Cx,
        conn: ConnId,
        id: RequestId,
        receive: RequestId,
        length: usize,
    ) -> Option<()> {
        // A flush may have put a copy on the heap in the place of its buffer.
        rts::offered(cx, conn, id)
            .filter(|send| send.buffer.is_on_gpu() && (1..=send.buffer.len()).contains(&length))?;
        let plan = self.offered.remove(&id)?;
        if !self.outgoing.contains_key(&conn) {
            self.outgoing.try_reserve(1).ok().filter(|()| self.outgoing.len() < MAX_PEERS)?;
            let lane = cx.link(conn)?.messages;
            let relay = self.spare.take(cx, lane)?;
            let (sends, waiting, copying, lent) = Default::default();
            self.outgoing.insert(conn, Outgoing { relay, sends, waiting, copying, lent });
        }
        self.wake(cx);
        let (outgoing, send) = (self.outgoing.get_mut(&conn)?, cx.requests.get_mut(id)?);
        outgoing.sends.try_reserve(1).ok()?;
        try_push(&mut outgoing.waiting, (id, 0..length)).ok()?;
        outgoing.sends.insert(id, receive);
        (send.stage, send.plan) = (Stage::Running, Some(plan));
        Some(())
    }

    /// Takes a receive on, with the first of its parts.
    fn begin(&mut self, cx: &mut Cx, conn: ConnId, send: RequestId, part: Part) -> Option<()> {
        if !self.incoming.contains_key(&conn) {
            self.incoming.try_reserve(1).ok().filter(|()| self.incoming.len() < MAX_PEERS)?;
            let (relay, (receives, waiting, slots)) = (self.spare.take(cx, part.lane)?, Default::default());
            self.incoming.insert(conn, Incoming { relay, receives, waiting, slots });
        }
        self.wake(cx);
        let (incoming, id, named) = (self.incoming.get_mut(&conn)?, part.receive, part.bytes.end);
        incoming.receives.try_reserve(1).ok()?;
        try_push(&mut incoming.waiting, part).ok()?;
        incoming.receives.insert(id, Receive { send, named, landed: 0, is_given_up: false });
        cx.requests.get_mut(id)?.stage = Stage::Running;
        Some(())
    }

    fn on_staged(&mut self, cx: &mut Cx, conn: ConnId, send: RequestId, part: Part) -> Result<()> {
        let id = part.receive;
        let Some(&Request { stage, done, end, .. }) = rts::fetching(cx, conn, id) else {
            give_back(cx, conn, &part);
            // It was aborted before we knew that it would be staged, so nothing else ends the send.
            if part.bytes.start == 0 {
                send::post(cx, conn, Message::Ack { send, failure: Some(Status::Canceled) });
            }
            return Ok(());
        };
        let incoming = self.incoming.get_mut(&conn);
        let lent = incoming.as_ref().map_or(0, |it| it.waiting.iter().filter(|part| part.is_lent).count());
        if part.bytes.end > end || !(1..=Relay::SLOT).contains(&part.bytes.len()) || lent >= Relay::SLOTS {
            return Err(violation("it staged data that was not asked for"));
        }
        match incoming.and_then(|it| Some((it.receives.get_mut(&id)?, &mut it.waiting))) {
            Some((receive, waiting)) if !receive.is_given_up && receive.named == part.bytes.start => {
                receive.named = part.bytes.end;
                try_push(waiting, part)?;
                self.wake(cx);
            }
            None if (part.bytes.start, done, stage) == (0, 0, Stage::Arriving { synchronous: None }) => {
                if self.begin(cx, conn, send, part.clone()).is_none() {
                    give_back(cx, conn, &part);
                    rts::refetch(cx, id, send);
                }
            }
            // It was on its way as the receive was given up.
            _ => give_back(cx, conn, &part),
        }
        Ok(())
    }

    /// Puts a send back on offer, for whoever acts on the message that has come for it.
    fn hand_over(&mut self, cx: &mut Cx, conn: ConnId, id: RequestId) {
        if self.outgoing.get_mut(&conn).and_then(|outgoing| outgoing.remove(id)).is_some() {
            self.is_busy = true;
            if let Some(send) = cx.requests.get_mut(id) {
                send.stage = Stage::Unmatched;
            }
        }
        if rts::offered(cx, conn, id).is_some() {
            self.offered.remove(&id);
        }
    }
}

impl Proto for Staged {
    fn new(id: ProtoId) -> Staged {
        Staged { id, ..Staged::default() }
    }

    /// The stages overlap, so the slowest sets the speed. The first part passes through them all.
    fn estimate(Query { key, lanes, tuning }: Query<'_>) -> Vec<Estimate<'_>> {
        let is_readable = key.op != Operation::Fetch || key.remote == Remote::Registered;
        let rail = lanes.rails.first().filter(|_| key.may_wait() && key.local == Local::Gpu && is_readable);
        let Some((rail, read, gpu)) =
            rail.and_then(|rail| Some((rail, rail.attr.transfers?.pinned, lanes.gpu.as_ref()?)))
        else {
            return Vec::new();
        };
        let is_far = lanes.rails.iter().all(|rail| rail.is_far_from(key.gpu));
        if gpu.direct.is_ok() && key.registration != Registration::Refused && !is_far {
            return vec![Estimate::impossible(
                STAGED,
                "it is for memory that the device refuses, or is far from",
            )];
        }
        let start = Seconds(2.0 * (rail.attr.latency.0 + gpu.staging.fixed.0) + read.cost.fixed.0);
        let per_byte = Seconds(read.cost.per_byte.0.max(gpu.staging.per_byte.0));
        let cost = lanes.trip() * 4.0 + Cost { fixed: start, per_byte };
        let row = Estimate::new(STAGED, &rail.name, cost, Registers::Nothing).rendezvous();
        vec![match tuning.scheme {
            _ if read.max < Relay::SLOT => Estimate::impossible(STAGED, "the device's reads are too short"),
            Scheme::Pipeline => row.ruled_out("UCX_RNDV_SCHEME"),
            _ => row,
        }]
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        if self.offered.try_reserve(1).is_ok() {
            self.offered.insert(id, plan);
        }
        rts::send(cx, id, key, plan, Offering::Nothing)
    }

    fn fetch(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, key: SelectKey, plan: Plan) -> Step {
        let mut start = || {
            let (Some(Offer::Keys(keys)), &Request { conn, end, .. }) = (rts.offer, cx.requests.get(id)?)
            else {
                return None;
            };
            let rails = cx.link(conn)?.rails.as_ref()?;
            let (lane, key) = rails.each().find_map(|(slot, rail)| Some((rail.lane, keys.get(slot)?)))?;
            let at = Target { address: rts.address, key };
            self.begin(
                cx,
                conn,
                rts.send,
                Part { receive: id, bytes: 0..end, lane, at, by: plan.by, is_lent: false },
            )
        };
        start().map_or(Step::by_messages(key), |()| Step::Moved)
    }

    #[inline]
    fn on_message(&mut self, cx: &mut Cx, conn: ConnId, message: Message, _: Payload<'_>) -> Result<Taken> {
        match message {
            Message::Ack { .. } | Message::RtrAm { .. }
                if self.offered.is_empty() && self.outgoing.is_empty() => {}
            Message::RtrAm { send, receive, length, is_paced: false }
                if self.grant(cx, conn, send, receive, length).is_some() =>
            {
                return Ok(Taken::Yes);
            }
            Message::Ack { send, .. } | Message::RtrAm { send, .. } => self.hand_over(cx, conn, send),
            Message::Staged { send, receive, offset, length, address, key } => {
                let link = cx.link(conn).filter(|link| !link.model().rails.is_empty());
                let lane = link.ok_or_else(|| violation("it named a device that is not connected"))?.messages;
                let (bytes, at) =
                    (offset..offset.saturating_add(length), Target { address, key: key as u32 });
                self.on_staged(
                    cx,
                    conn,
                    send,
                    Part { receive, bytes, lane, at, by: self.id, is_lent: true },
                )?;
                return Ok(Taken::Yes);
            }
            Message::Unstaged { address } => {
                let mut lent =
                    self.outgoing.get_mut(&conn).into_iter().flat_map(|outgoing| &mut outgoing.lent);
                if lent.any(|slot| slot.take_if(|lent| *lent == address).is_some()) {
                    self.wake(cx);
                }
                return Ok(Taken::Yes);
            }
            Message::Revoke { send } => {
                let mut receives =
                    self.incoming.get(&conn).into_iter().flat_map(|incoming| &incoming.receives);
                if let Some((id, _)) = receives.find(|(_, receive)| receive.send == send) {
                    ending::abort(cx, *id, rts::withdrawn(cx, conn));
                    return Ok(Taken::Yes);
                }
            }
            _ => {}
        }
        Ok(Taken::No)
    }

    fn on_completion(&mut self, cx: &mut Cx, op: RdmaOp, result: Result<u64>) {
        self.incoming.get_mut(&op.conn).and_then(|incoming| incoming.on_read(cx, op, result.is_ok()));
        self.wake(cx);
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        self.is_busy
    }

    #[inline]
    fn progress(&mut self, cx: &mut Cx) -> usize {
        if !self.is_busy {
            return 0;
        }
        self.spare.hand_to_owner(cx);
        let sent: usize = self.outgoing.iter_mut().map(|(conn, outgoing)| outgoing.progress(cx, *conn)).sum();
        let read: usize = self.incoming.iter_mut().map(|(conn, incoming)| incoming.progress(cx, *conn)).sum();
        let is_done = |_: &_, it: &mut Outgoing| it.sends.is_empty() && it.lent.iter().all(Option::is_none);
        self.outgoing.extract_if(is_done).for_each(|(_, it)| self.spare.give_back(it.relay));
        self.incoming
            .extract_if(|_, it| it.receives.is_empty())
            .for_each(|(_, it)| self.spare.give_back(it.relay));
        let mut slots = self.incoming.values().flat_map(|incoming| &incoming.slots);
        self.is_busy = sent + read > 0
            || self.outgoing.values().any(|outgoing| !outgoing.copying.is_empty())
            || slots.any(|slot| matches!(slot, Some(Slot::Copying(_))));
        sent + read
    }

    fn abort(&mut self, cx: &mut Cx, id: RequestId, request: &mut Request) -> Release {
        self.offered.remove(&id);
        if let Some(outgoing) = self.outgoing.get_mut(&request.conn) {
            outgoing.remove(id).inspect(|receive| rts::refuse(cx, request.conn, *receive));
            self.is_busy = true;
        }
        if let Some(incoming) = self.incoming.get_mut(&request.conn) {
            incoming.give_up(cx, request.conn, id);
            self.is_busy = true;
        }
        Release::Free
    }

    fn stage(&self, id: RequestId) -> Option<&'static str> {
        let is_ours = self.outgoing.values().any(|outgoing| outgoing.sends.contains_key(&id))
            || self.incoming.values().any(|incoming| incoming.receives.contains_key(&id));
        is_ours.then_some("copying")
    }

    /// Its relays are not used again, since a device may still be at them.
    fn forget(&mut self, conn: ConnId) {
        let relays =
            [self.outgoing.remove(&conn).map(|it| it.relay), self.incoming.remove(&conn).map(|it| it.relay)];
        for relay in relays.into_iter().flatten() {
            self.spare.retire(relay);
            self.is_busy = true;
        }
    }
}
