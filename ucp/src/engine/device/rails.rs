//! Which devices a connection uses, and how they pair with the peer's.

use std::collections::{HashMap, VecDeque};

use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::{Error, Result};
use rucx_uct::registration::Region;
use rucx_uct::{Domain, PeerToken, Piece, RemoteAddress, Role};

use super::RailKeys;
use super::flight::FlightId;
use crate::engine::Core;
use crate::engine::peer::{IfaceId, Lane, PeerId};
use crate::engine::types::RequestId;
use crate::select::LaneModel;

pub(crate) const MAX_RAILS: usize = 4;
/// The share of registrations that are taken to miss a working cache.
const MISS_SHARE: f64 = 0.1;
/// A hit, most of which is asking the kernel whether an unmap is under way.
const HIT: Cost = Cost::fixed(Seconds::nanos(450.0));

/// One device's connection to one of the peer's.
pub(crate) struct Rail {
    pub lane: Lane,
    pub(super) model: LaneModel,
    /// The [`label`] of the device at the other end.
    pub(super) theirs: String,
    pub(super) backlog: VecDeque<FlightId>,
}

impl Rail {
    pub fn new(lane: Lane, model: LaneModel, theirs: String) -> Rail {
        Rail { lane, model, theirs, backlog: VecDeque::new() }
    }
}

/// A connection's rails, and what is on offer over them.
#[derive(Default)]
pub(crate) struct Rails {
    /// In the order of the offers, so that both sides number them alike.
    pub slots: [Option<Rail>; MAX_RAILS],
    /// The other end of a worker's rail to itself.
    far_end: Option<Lane>,
    /// Our sends that the peer may read.
    pub(super) exposed: HashMap<RequestId, [Option<Region>; MAX_RAILS]>,
    /// The peer's sends that we may read.
    pub(super) offered: HashMap<RequestId, (RemoteAddress, RailKeys)>,
    /// The put or get that is being cut into flights, with its registration unless it is copied.
    pub(super) current: Option<(RequestId, Option<(Piece, Region)>)>,
}

impl Rails {
    pub(super) fn each(&self) -> impl Iterator<Item = (usize, &Rail)> {
        self.slots.iter().enumerate().filter_map(|(slot, rail)| Some((slot, rail.as_ref()?)))
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.each().map(|(_, rail)| rail.lane).chain(self.far_end)
    }

    /// What the cost model may use: nothing, unless the first rail is also the lane for `messages`.
    pub fn models(&self, messages: Lane) -> Vec<LaneModel> {
        let carries_data = self.lanes().next() == Some(messages);
        self.each().filter(|_| carries_data).map(|(_, rail)| rail.model.clone()).collect()
    }
}

/// Names a transport in offers and keys; with the device, where a peer must know which of several it is.
pub(crate) fn label(domain: &Domain) -> String {
    match domain.registry() {
        Some(_) => format!("{}/{}", domain.component(), domain.name()),
        None => domain.component().into(),
    }
}

pub(crate) fn transport_of(label: &str) -> &str {
    label.split_once('/').map_or(label, |(transport, _)| transport)
}

impl Core {
    pub(in crate::engine) fn is_device(&self, iface: IfaceId) -> bool {
        self.ifaces[iface.index()].attr().transfers.is_some()
    }

    /// Of the `usable` interfaces, the one to carry messages in place of `proposed`, and the further rails.
    pub(in crate::engine) fn choose_rails(
        &self,
        id: PeerId,
        proposed: IfaceId,
        usable: &[IfaceId],
    ) -> (IfaceId, Vec<IfaceId>) {
        let tuning = &self.context.0.tuning;
        let mut devices: Vec<_> = usable.iter().copied().filter(|iface| self.is_device(*iface)).collect();
        if !self.is_device(proposed) {
            // Such a peer needs a rail only to reach regions whose atomics are the device's.
            let wanted = self.context.atomic_device();
            devices.retain(|iface| Some(*iface) == wanted);
            return (proposed, devices);
        }
        devices.retain(|iface| self.transport(*iface) == self.transport(proposed));
        let called = self.peers.get(id).and_then(|peer| peer.sockets).map(|(local, _)| local.ip());
        let is_called =
            |iface: &&IfaceId| called.is_some_and(|ip| self.context.domains()[iface.index()].has_address(ip));
        let messages = devices.iter().find(is_called).copied().unwrap_or(proposed);
        devices.retain(|iface| *iface != messages);
        devices.truncate(tuning.max_rails.clamp(1, MAX_RAILS) - 1);
        (messages, devices)
    }

    /// What one use of a buffer is expected to pay for registration. The first call measures the device.
    pub(in crate::engine) fn expected_reg_cost(&self, iface: IfaceId) -> Result<Cost> {
        let domain = &self.context.domains()[iface.index()];
        domain.calibrate();
        let (cost, is_cached) =
            (domain.query()?.reg_cost, domain.registry().is_some_and(|it| it.policy().caches().is_ok()));
        Ok(if is_cached { cost * MISS_SHARE + HIT } else { cost })
    }

    /// Gives a worker's connection to itself a rail, if its own regions' atomics are the device's.
    pub(in crate::engine) fn loop_rail(&mut self, id: PeerId) -> Result<()> {
        let Some(iface) = self.context.atomic_device() else { return Ok(()) };
        let (device, token) = (&mut self.ifaces[iface.index()], PeerToken(id.0));
        let (ep, ours) = device.offer(Role::Dialer, token)?;
        let (far, theirs) = device.offer(Role::Acceptor, token).inspect_err(|_| device.close(ep))?;
        let link = device.connect(far, ours, None).and_then(|_| device.connect(ep, theirs, None));
        let link = link.inspect_err(|_| [ep, far].into_iter().for_each(|ep| device.close(ep)))?;
        let model = LaneModel { name: link.device, attr: link.attr, reg_cost: Cost::FREE };
        let mut rails = Rails { far_end: Some(Lane { iface, ep: far }), ..Rails::default() };
        rails.slots[0] =
            Some(Rail::new(Lane { iface, ep }, model, label(&self.context.domains()[iface.index()])));
        self.peers.get_mut(id).and_then(|peer| peer.link.as_mut()).into_iter().zip([rails]).for_each(
            |(link, rails)| {
                link.rails = Some(Box::new(rails));
            },
        );
        self.poll_rails(id);
        Ok(())
    }

    /// Has every round of progress look at a new connection's devices.
    pub(in crate::engine) fn poll_rails(&mut self, id: PeerId) {
        let rails = self.peers.get(id).and_then(|peer| peer.link.as_ref()?.rails.as_ref());
        for lane in rails.into_iter().flat_map(|rails| rails.lanes()) {
            self.receiving.add(lane.iface, &*self.ifaces[lane.iface.index()]);
        }
    }

    /// Carries on without a rail that has failed. Its flights all end with errors.
    #[cold]
    pub(super) fn drop_rail(&mut self, id: PeerId, lane: Lane, error: &Error) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let Some(link) = peer.link.as_mut().filter(|link| link.messages != lane) else { return };
        let Some(rails) = link.rails.as_mut() else { return };
        let Some(rail) = rails.slots.iter_mut().find_map(|slot| slot.take_if(|rail| rail.lane == lane))
        else {
            return;
        };
        link.model.rails = rails.models(link.messages);
        link.tables = self.context.tables(link.model.clone());
        peer.lanes.retain(|resource| resource.domain != lane.iface.index());
        rucx_ucs::warn!("no longer using {} for {peer}: {error}", rail.model.name);
        self.close_lanes(&[lane]);
        rail.backlog.into_iter().for_each(|flight| self.end_flight(flight, Err(error.clone())));
    }
}
