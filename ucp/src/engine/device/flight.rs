//! Work on its way through a device: posting it, seeing it end, and waiting it out.
#![allow(unsafe_code)]

use std::time::Instant;

use rucx_ucs::{Result, memcheck};
use rucx_uct::registration::Region;
use rucx_uct::{Piece, Posted, Span, Target, TransferToken, Work};

use super::one_sided::DeviceAtomic;
use crate::engine::Core;
use crate::engine::peer::{Lane, PeerId};
use crate::engine::service::Urgency;
use crate::engine::slab::ids;
use crate::engine::types::{EndpointId, RequestId};

ids! {
    pub(crate) struct FlightId;
}

/// Our side of a read or write.
#[derive(Clone, Copy)]
pub(super) enum Local {
    Pinned(Piece),
    Copied(Span),
}

impl Local {
    pub fn len(self) -> usize {
        let (Local::Pinned(Piece { span, .. }) | Local::Copied(span)) = self;
        span.len()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Task {
    /// Part of the peer's announced `send`.
    Fetch {
        into: Piece,
        send: RequestId,
    },
    Get(Local),
    Put {
        from: Local,
        is_last: bool,
    },
    Atomic(DeviceAtomic),
}

pub(super) struct Flight {
    pub peer: PeerId,
    /// The default, for a fetch.
    pub endpoint: EndpointId,
    pub lane: Lane,
    pub task: Task,
    pub at: Target,
    /// `None` once nobody waits for it.
    pub request: Option<RequestId>,
    /// Held by the last flight that uses it, since a rail's flights end in order.
    pub pin: Option<Region>,
    pub is_posted: bool,
}

impl Core {
    /// Offers a flight to its device, which starts it on the next push.
    pub(super) fn try_flight(&mut self, id: FlightId) -> Result<Posted> {
        let Some(flight) = self.devices.flights.get_mut(id) else { return Ok(Posted::Yes) };
        let work = match &flight.task {
            Task::Fetch { into, .. } | Task::Get(Local::Pinned(into)) => {
                Work::Read(std::slice::from_ref(into))
            }
            Task::Get(Local::Copied(into)) => Work::ReadCopy(*into),
            Task::Put { from: Local::Pinned(from), .. } => Work::Write(std::slice::from_ref(from)),
            Task::Put { from: Local::Copied(from), .. } => Work::WriteCopy(std::slice::from_ref(from)),
            Task::Atomic(atomic) => atomic.work(),
        };
        let iface = &mut self.ifaces[flight.lane.iface.index()];
        // SAFETY: the memory is a request's, which ends only after its flights have, or `ground` has waited for them.
        let posted = unsafe { iface.post(flight.lane.ep, work, flight.at, TransferToken(id.0)) }?;
        flight.is_posted = posted == Posted::Yes;
        Ok(posted)
    }

    /// Puts a flight at the end of its rail's backlog, for `launch`.
    pub(super) fn queue_flight(&mut self, flight: Flight) -> Result<()> {
        self.devices.flights.reserve()?;
        self.devices.stalled.try_reserve(1)?;
        let rails = self.peers.get_mut(flight.peer).and_then(|peer| peer.link.as_mut()?.rails.as_mut());
        let rail =
            rails.and_then(|rails| rails.slots.iter_mut().flatten().find(|rail| rail.lane == flight.lane));
        let rail = rail.ok_or(rucx_ucs::Status::NotConnected)?;
        rail.backlog.try_reserve(1)?;
        if !self.devices.stalled.contains(&flight.peer) {
            self.devices.stalled.push(flight.peer);
        }
        rail.backlog.push_back(self.devices.flights.insert(flight));
        // The peer may be waiting for the outcome, so it must be seen even if the owner does not come back.
        self.wind_alarm(Urgency::Later);
        Ok(())
    }

    /// Starts as much of every backlog as there is room for, and says how much that was.
    pub(super) fn launch(&mut self) -> usize {
        let (mut started, mut index) = (0, 0);
        while let Some(&peer) = self.devices.stalled.get(index) {
            started += (0..super::MAX_RAILS).map(|slot| self.launch_on(peer, slot)).sum::<usize>();
            if self.rails(peer).is_some_and(|rails| rails.each().any(|(_, rail)| !rail.backlog.is_empty())) {
                index += 1;
            } else {
                self.devices.stalled.swap_remove(index);
            }
        }
        started
    }

    fn launch_on(&mut self, peer: PeerId, slot: usize) -> usize {
        let (mut started, mut used) = (0, None);
        while let Some(rail) = self.rails(peer).and_then(|rails| rails.slots[slot].as_mut())
            && let Some(&id) = rail.backlog.front()
        {
            used = Some(rail.lane.iface);
            let outcome = self.try_flight(id);
            if outcome == Ok(Posted::NoRoom) {
                break;
            }
            self.rails(peer).and_then(|rails| rails.slots[slot].as_mut()?.backlog.pop_front());
            if let Err(error) = outcome {
                self.end_flight(id, Err(error));
            }
            started += 1;
        }
        used.into_iter().for_each(|iface| self.ifaces[iface.index()].push());
        started
    }

    /// Ends the flights that the devices have finished, and starts those that there is now room for.
    #[inline(never)]
    pub(in crate::engine) fn drive_devices(&mut self) -> usize {
        self.collect_flights(Core::heed_revocation) + self.launch()
    }

    /// Ends the flights that the devices have finished, without reading any message.
    pub(in crate::engine) fn end_finished_flights(&mut self) {
        self.collect_flights(|_, _| {});
    }

    fn collect_flights(&mut self, before_each: fn(&mut Core, FlightId)) -> usize {
        let mut ended = 0;
        for index in 0..self.receiving.all().len() {
            while let Some(completion) = self.ifaces[self.receiving.all()[index].index()].completed() {
                let id = FlightId(completion.token.0);
                before_each(self, id);
                self.end_flight(id, completion.result);
                ended += 1;
            }
        }
        ended
    }

    pub(super) fn end_flight(&mut self, id: FlightId, result: Result<u64>) {
        let Some(&Flight { peer, lane, .. }) = self.devices.flights.get(id) else { return };
        let error = result.as_ref().err().cloned();
        self.land_flight(id, result);
        error.into_iter().for_each(|error| self.drop_rail(peer, lane, &error));
    }

    fn land_flight(&mut self, id: FlightId, result: Result<u64>) {
        let Some(flight) = self.devices.flights.remove(id) else { return };
        if let Task::Fetch { into, .. } | Task::Get(Local::Pinned(into)) = flight.task
            && flight.request.is_some()
            && result.is_ok()
        {
            memcheck::mark_defined(into.span.start(), into.span.len());
        }
        match flight.task {
            Task::Fetch { into, send } => self.end_fetch(&flight, send, result.map(|_| into.span.len())),
            _ => self.end_one_sided(flight, result),
        }
    }

    /// Makes the devices let go of a request's buffer. That needs the peer's device, but not its processor.
    #[cold]
    pub(super) fn ground(&mut self, request: RequestId, peer: PeerId) {
        let (mut cursor, mut lanes, mut waiting) = (0, Vec::new(), Vec::new());
        while let Some(id) =
            self.devices.flights.next_where(&mut cursor, |flight| flight.request == Some(request))
        {
            let Some(flight) = self.devices.flights.get_mut(id) else { continue };
            flight.request = None;
            if flight.is_posted { lanes.push(flight.lane) } else { waiting.push(id) }
        }
        lanes.dedup();
        for lane in lanes {
            if !self.outwait(peer, lane) {
                self.ifaces[lane.iface.index()].halt(lane.ep);
            }
        }
        waiting.into_iter().for_each(|id| self.land_flight(id, Ok(0)));
    }

    /// Waits until `lane` has nothing under way. False if the peer has gone, or the time is up.
    pub(super) fn outwait(&mut self, peer: PeerId, lane: Lane) -> bool {
        let living = self.peers.get(peer).filter(|peer| peer.error.is_none());
        let Some(messages) = living.and_then(|peer| Some(peer.link.as_ref()?.messages)) else { return false };
        let deadline = Instant::now() + self.context.0.tuning.linger;
        while !self.ifaces[lane.iface.index()].finish(lane.ep) {
            if Instant::now() > deadline || !self.ifaces[messages.iface.index()].is_alive(messages.ep) {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }

    /// Takes a request that is being aborted away from the devices, ours and the peer's.
    #[cold]
    pub(in crate::engine) fn abandon_devices(&mut self, request: RequestId, peer: PeerId) {
        if self.rails(peer).is_none() {
            return;
        }
        self.ground(request, peer);
        self.rails(peer).and_then(|rails| rails.current.take_if(|(current, _)| *current == request));
        self.revoke(request, peer);
    }

    /// Closes a failed peer's further rails, and forgets the flights that never reached a device.
    pub(in crate::engine) fn close_rails(&mut self, rails: &super::Rails, messages: Lane) {
        rails.lanes().filter(|lane| *lane != messages).for_each(|lane| self.close_lanes(&[lane]));
        for (_, rail) in rails.each() {
            rail.backlog.iter().for_each(|id| _ = self.devices.flights.remove(*id));
        }
    }
}
