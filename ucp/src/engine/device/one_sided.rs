//! Put, get and atomics by RDMA, in the order in which they were started.
//!
//! Puts and gets take the rail that carries the messages. On it, only a read or an atomic can be
//! overtaken, so whatever changes memory waits for those; and all wait for one-sided messages.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::registration::Access as Rights;
use rucx_uct::{Piece, Posted, RemoteAddress, Span, Target, Work};

use super::flight::{Flight, Local, Task};
use crate::engine::Core;
use crate::engine::key::RemoteKey;
use crate::engine::memory::{Atomic, AtomicOp, AtomicWidth, Bounds};
use crate::engine::peer::{Lane, PeerId};
use crate::engine::request::{Job, Stage};
use crate::engine::types::{EndpointId, RequestId};
use crate::select::{Operation, Protocol};

/// Up to this size, an operation follows earlier one-sided messages in a message rather than wait for them.
const FOLLOWS_MESSAGES: usize = 16 << 10;

/// A peer's one-sided flights.
#[derive(Default)]
pub(crate) struct Underway {
    pub all: u32,
    reads: u32,
    atomics: u32,
}

impl Underway {
    pub fn is_reading(&self) -> bool {
        self.reads + self.atomics > 0
    }

    fn count(&mut self, task: Task, change: i32) {
        self.all = self.all.wrapping_add_signed(change);
        match task {
            Task::Get(_) => self.reads = self.reads.wrapping_add_signed(change),
            Task::Atomic(_) => self.atomics = self.atomics.wrapping_add_signed(change),
            _ => {}
        }
    }
}

/// What has become of the operation at the head of a peer's queue.
pub(crate) enum Way {
    /// It has advanced or ended.
    Taken,
    /// It must wait for room, or for earlier operations.
    Blocked,
    /// It must go by messages or by a mapping.
    Other,
}

/// One attempt at an atomic. A device has only two, on 64 bits; the rest are loops of compare-and-swap.
#[derive(Clone, Copy)]
pub(super) struct DeviceAtomic {
    atomic: Atomic,
    at: RemoteAddress,
    region: Bounds,
    /// What the aligned 64 bits around the word are taken to hold.
    guess: u64,
}

impl DeviceAtomic {
    fn word(self) -> RemoteAddress {
        RemoteAddress(self.at.0 & !7)
    }

    fn native(self) -> Option<Work<'static>> {
        match (self.atomic.width, self.atomic.op) {
            (AtomicWidth::Bits64, AtomicOp::Add) => Some(Work::FetchAdd(self.atomic.operand)),
            (AtomicWidth::Bits64, AtomicOp::CompareSwap { expected }) => {
                Some(Work::CompareSwap { expected, new: self.atomic.operand })
            }
            _ => None,
        }
    }

    /// The operation's result, and what the 64 bits become, if the guess is right.
    fn outcome(self) -> (u64, u64) {
        // The part of them that is in the region: the rest must read as zero.
        let (mut word, first) = (self.guess, self.word().0);
        let start = first.max(self.region.start.0);
        let end = first.saturating_add(8).min(self.region.start.0.saturating_add(self.region.len as u64));
        let bounds =
            Bounds { start: RemoteAddress(start), len: end.saturating_sub(start) as usize, ..self.region };
        let inside = Span::new((&raw mut word).cast(), 8).skip((start - first) as usize);
        // SAFETY: the atomic was admitted, so it is aligned and lies within these 64 bits, which are ours.
        let old = unsafe { bounds.apply(inside, self.at, self.atomic) };
        (old, word)
    }

    pub fn work(self) -> Work<'static> {
        self.native().unwrap_or_else(|| Work::CompareSwap { expected: self.guess, new: self.outcome().1 })
    }
}

fn remote_key(key: &RemoteKey, device: &str) -> Option<u32> {
    Some(u32::from_le_bytes(key.part_for(device)?.try_into().ok()?))
}

impl Core {
    /// Takes one step with the put, get or atomic that is first in its peer's queue.
    #[inline(never)]
    pub(in crate::engine) fn start_by_device(
        &mut self,
        id: RequestId,
        peer_id: PeerId,
        key: &RemoteKey,
    ) -> Way {
        let (Some(request), Some(peer)) = (self.requests.get(id), self.peers.get(peer_id)) else {
            return Way::Other;
        };
        let (underway, is_get) = (&peer.remote.underway, matches!(request.job, Job::Get { .. }));
        if underway.atomics > 0 || underway.reads > 0 && !is_get {
            return Way::Blocked;
        }
        if peer.profile.as_ref().is_none_or(|profile| profile.context != key.0.packed.context) {
            return Way::Other;
        }
        let started = match (&request.job, &key.0.packed.atomics) {
            (&Job::Atomic { at, atomic, .. }, Some(device)) => self.start_atomic(
                id,
                peer_id,
                DeviceAtomic { atomic, at, region: key.0.bounds, guess: 0 },
                key,
                device,
            ),
            (&Job::Put { at, .. }, _) => self.start_transfer(id, peer_id, at, request.done, key),
            (&Job::Get { at, asked, .. }, _) => self.start_transfer(id, peer_id, at, asked, key),
            _ => Ok(Way::Other),
        };
        started.unwrap_or_else(|error| {
            self.abort(id, error);
            Way::Taken
        })
    }

    fn start_atomic(
        &mut self,
        id: RequestId,
        peer_id: PeerId,
        atomic: DeviceAtomic,
        key: &RemoteKey,
        device: &str,
    ) -> Result<Way> {
        let rail = self.rails(peer_id).and_then(|rails| {
            rails.each().find(|(_, rail)| rail.theirs == device).map(|(_, rail)| rail.lane)
        });
        let (lane, key) = rail.zip(remote_key(key, device)).ok_or_else(|| {
            Status::Unsupported.because(format!(
                "the region's atomics are run by its owner's {}, which this endpoint does not reach; give both sides the same UCX_ATOMIC_MODE and devices",
                device.escape_debug()
            ))
        })?;
        let peer = self.peers.get(peer_id).ok_or(Status::NotConnected)?;
        let is_other_rail = peer.link.as_ref().is_none_or(|link| link.messages != lane);
        if is_other_rail && peer.remote.underway.all > 0 || !self.settle_messages(peer_id) {
            return Ok(Way::Blocked);
        }
        self.fly_atomic(id, peer_id, lane, atomic, key)?;
        let request = self.requests.get_mut(id).ok_or(Status::NoElem)?;
        request.stage = Stage::Asked;
        let endpoint = request.endpoint;
        self.count_sent(peer_id, endpoint, Protocol::RdmaAtomic, atomic.atomic.width.bytes());
        self.launch();
        Ok(Way::Taken)
    }

    fn fly_atomic(
        &mut self,
        id: RequestId,
        peer: PeerId,
        lane: Lane,
        atomic: DeviceAtomic,
        key: u32,
    ) -> Result<()> {
        let (task, at) = (Task::Atomic(atomic), Target { address: atomic.word(), key });
        let endpoint = self.requests.get(id).ok_or(Status::NoElem)?.endpoint;
        self.queue_flight(Flight {
            peer,
            endpoint,
            lane,
            task,
            at,
            request: Some(id),
            pin: None,
            is_posted: false,
        })?;
        self.peers.get_mut(peer).into_iter().for_each(|peer| peer.remote.underway.count(task, 1));
        Ok(())
    }

    /// Posts the next part of a put or get, of which `begun` bytes are on their way.
    fn start_transfer(
        &mut self,
        id: RequestId,
        peer: PeerId,
        at: RemoteAddress,
        begun: usize,
        key: &RemoteKey,
    ) -> Result<Way> {
        let Some((memory, lane, limits, key, is_current)) = self.plan_transfer(id, peer, key) else {
            return Ok(Way::Other);
        };
        if !is_current {
            let is_settled = self.peers.get(peer).is_some_and(|peer| peer.remote.are_messages_settled());
            if begun > 0 || !is_settled && memory.len() <= FOLLOWS_MESSAGES {
                return Ok(Way::Other);
            }
            if !self.settle_messages(peer) {
                return Ok(Way::Blocked);
            }
            self.begin_transfer(id, peer, lane, memory);
        }
        self.devices.flights.reserve()?;
        let keys = self.rails(peer).and_then(|rails| Some(rails.current.as_ref()?.1.as_ref()?.0.keys));
        let local = match keys {
            Some(keys) => Local::Pinned(Piece { span: memory.skip(begun).take(limits.pinned.max), keys }),
            None => Local::Copied(memory.skip(begun).take(limits.copied.max)),
        };
        let (next, is_get) = (
            begun + local.len(),
            self.requests.get(id).is_some_and(|request| matches!(request.job, Job::Get { .. })),
        );
        let is_last = next == memory.len();
        let task = if is_get { Task::Get(local) } else { Task::Put { from: local, is_last } };
        // A copied put needs its buffer no longer.
        let request = (is_get || keys.is_some()).then_some(id);
        let at = Target { address: at.offset(begun), key };
        let endpoint = self.requests.get(id).ok_or(Status::NoElem)?.endpoint;
        let flight = self.devices.flights.insert(Flight {
            peer,
            endpoint,
            lane,
            task,
            at,
            request,
            pin: None,
            is_posted: false,
        });
        let posted = self.try_flight(flight);
        if is_last || posted != Ok(Posted::Yes) {
            self.ifaces[lane.iface.index()].push();
        }
        if posted != Ok(Posted::Yes) {
            self.devices.flights.remove(flight);
            return posted.map(|_| Way::Blocked);
        }
        self.peers.get_mut(peer).into_iter().for_each(|peer| peer.remote.underway.count(task, 1));
        let waiting = self.requests.get_mut(id).ok_or(Status::NoElem)?;
        match &mut waiting.job {
            Job::Get { asked, .. } => *asked = next,
            _ => waiting.done = next,
        }
        if is_last {
            waiting.stage = Stage::Asked;
            let protocol = if keys.is_some() { Protocol::RdmaZeroCopy } else { Protocol::RdmaCopy };
            let pin = self.rails(peer).and_then(|rails| rails.current.take()?.1).map(|(_, pin)| pin);
            self.devices
                .flights
                .get_mut(flight)
                .into_iter()
                .zip([pin])
                .for_each(|(flight, pin)| flight.pin = pin);
            self.count_sent(peer, endpoint, protocol, memory.len());
            if request.is_none() {
                self.complete(id);
            }
        }
        Ok(Way::Taken)
    }

    /// The buffer, the rail and its limits, the remote key there, and whether the request has begun on it.
    fn plan_transfer(
        &self,
        id: RequestId,
        peer: PeerId,
        key: &RemoteKey,
    ) -> Option<(Span, Lane, rucx_uct::TransferAttr, u32, bool)> {
        let link = self.link(peer)?;
        let rails = link.rails.as_ref()?;
        let rail = rails.slots[0].as_ref().filter(|rail| rail.lane == link.messages)?;
        let is_current = rails.current.as_ref().is_some_and(|(current, _)| *current == id);
        let memory = self.requests.get(id)?.buffer.contiguous()?;
        Some((memory, rail.lane, rail.model.attr.transfers?, remote_key(key, &rail.theirs)?, is_current))
    }

    /// Registers the buffer, if that is quicker than copying it and can be done.
    fn begin_transfer(&mut self, id: RequestId, peer: PeerId, lane: Lane, memory: Span) {
        let is_get = self.requests.get(id).is_some_and(|request| matches!(request.job, Job::Get { .. }));
        let protocol =
            self.link(peer).map(|link| link.tables.protocol(Operation::RegisteredMemory, memory.len()));
        let rights = if is_get { Rights::READ } else { Rights::WRITE };
        let pin = (protocol == Some(Protocol::RdmaZeroCopy))
            .then(|| self.devices.pin(lane.iface, memory, rights))
            .flatten();
        if let Some(rails) = self.rails(peer) {
            rails.current = Some((id, pin));
        }
    }

    /// The endpoints of a peer's flights that no request waits for.
    pub(in crate::engine) fn unwatched_flights(&self, peer: PeerId) -> impl Iterator<Item = EndpointId> {
        let flights = self.devices.flights.iter().map(|(_, flight)| flight);
        flights
            .filter(move |flight| flight.peer == peer && flight.request.is_none())
            .map(|flight| flight.endpoint)
    }

    pub(super) fn end_one_sided(&mut self, flight: Flight, result: Result<u64>) {
        let Some(peer) = self.peers.get_mut(flight.peer) else { return };
        peer.remote.underway.count(flight.task, -1);
        let waiting = flight.request.and_then(|id| Some((id, self.requests.get_mut(id)?)));
        let (id, request, old) = match (waiting, result) {
            (Some((id, request)), Ok(old)) => (id, request, old),
            (Some((id, _)), Err(error)) => {
                let error = error.context(format_args!("lost {peer}"));
                return self.abort(id, error);
            }
            (None, Err(error)) if peer.error.is_none() => {
                let error = error.context(format_args!("lost {peer}"));
                if let Some(endpoint) = self.endpoints.get_mut(flight.endpoint) {
                    endpoint.has_lost = true;
                    self.keep_fault(flight.endpoint, error);
                }
                return;
            }
            (None, _) => return,
        };
        match flight.task {
            Task::Get(local) => {
                request.done += local.len();
                self.end_receive_if_whole(id);
            }
            Task::Put { is_last: true, .. } => self.complete(id),
            Task::Atomic(attempt) if attempt.native().is_some() || old == attempt.guess => {
                attempt
                    .atomic
                    .width
                    .store(DeviceAtomic { guess: old, ..attempt }.outcome().0, &request.buffer);
                self.complete(id);
            }
            Task::Atomic(attempt) => {
                let again = self.fly_atomic(
                    id,
                    flight.peer,
                    flight.lane,
                    DeviceAtomic { guess: old, ..attempt },
                    flight.at.key,
                );
                again.unwrap_or_else(|error| self.abort(id, error));
            }
            Task::Put { .. } | Task::Fetch { .. } => {}
        }
    }
}
