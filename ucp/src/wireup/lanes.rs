//! Making a connection's lanes from the two sides' offers.

use std::sync::Arc;

use rucx_ucs::cost::Cost;
use rucx_ucs::{Result, Status};
use rucx_uct::{Control, GpuRole, IfaceAttr, Offer, PeerToken, Reach, Role};

use super::frame::NamedOffer;
use super::lone_rail::{self, Door};
use super::routes::{Distance, Site};
use crate::conn::{Cx, Lane, Link, Rails, Wants};
use crate::select::{GpuModel, LaneModel, LaneSet};
use crate::types::{ConnId, IfaceId, Rejection, Resource};
use crate::wire::MAX_RAILS;

/// A connected lane.
#[derive(Clone)]
pub(crate) struct Joined {
    pub lane: Lane,
    resource: Resource,
    model: LaneModel,
    /// Its number among the rails, if it is one, and the label of the peer's offer.
    rail: Option<(usize, String)>,
}

impl Joined {
    pub(super) fn into_rail(self, slot: usize, theirs: String) -> Joined {
        Joined { rail: Some((slot, theirs)), ..self }
    }
}

/// The transport that a label names.
pub(super) fn transport_of(label: &str) -> &str {
    label.split_once('/').map_or(label, |(transport, _)| transport)
}

pub(super) fn is_device(cx: &Cx, iface: IfaceId) -> bool {
    cx.ifaces.attr(iface).transfers.is_some()
}

pub(super) fn model(
    cx: &Cx,
    iface: IfaceId,
    device: String,
    attr: IfaceAttr,
) -> Result<(Resource, LaneModel)> {
    let domain = cx.memory.domain(iface);
    let resource = Resource { transport: domain.component().into(), device, domain: iface.index() };
    let reg_cost = domain.query()?.reg_cost;
    let is_cached = domain.registry().is_some_and(|registry| registry.policy().caches_or_warns(reg_cost));
    let (name, gpu_distances) = (resource.to_string(), domain.gpu_distances());
    let model = LaneModel { name, attr, reg_cost, is_cached, rail: None, gpu_distances };
    Ok((resource, model))
}

/// The costs of a GPU's memory, if this host has a driver. `shares` says why the peer's cannot be mapped.
pub(super) fn gpu_model(cx: &Cx, shares: Result<(), String>) -> Option<GpuModel> {
    let staging = cx.memory.gpu_domain(GpuRole::Copying)?.iface_attr();
    let ipc = cx
        .memory
        .gpu_domain(GpuRole::Sharing)
        .ok_or_else(|| "UCX_TLS excludes cuda_ipc".to_owned())
        .and_then(|domain| {
            let (name, reg_cost) = (
                format!("{}/{}", domain.component(), domain.devices().join(",")),
                domain.query().map_or(Cost::FREE, |attr| attr.reg_cost),
            );
            // The process keeps its mappings.
            shares.map(|()| LaneModel {
                name,
                attr: domain.iface_attr(),
                reg_cost,
                is_cached: reg_cost != Cost::FREE,
                rail: None,
                gpu_distances: None,
            })
        });
    Some(GpuModel {
        staging: Cost::fixed(staging.latency) + Cost::new(staging.overhead, staging.bandwidth),
        ipc,
        direct: cx.memory.check_gpu_direct().map_err(|error| format!("there is no GPUDirect: {error}")),
    })
}

/// Opens our half of a lane that carries messages, and of each that can help it on this kind of socket.
pub(super) fn make_offers(
    cx: &mut Cx,
    site: &Site,
    id: ConnId,
    messages: IfaceId,
    role: Role,
    control: &Control,
) -> Result<(Vec<Lane>, Vec<NamedOffer>)> {
    let conn = cx.conns.get(id).ok_or(Status::NotConnected)?;
    let is_unix = control.addresses().is_none();
    let (mut helpers, _) = site.survey(cx, conn.profile.as_ref().ok_or(Status::NotConnected)?);
    // Such a peer needs a rail only to reach regions whose atomics are the device's.
    let has_failed =
        |iface| conn.rejected.iter().any(|rejection| rejection.transport == site.transport(iface));
    let rail = cx.memory.atomic_device.filter(|iface| helpers.contains(iface) && !has_failed(*iface));
    helpers.retain(|iface| {
        let attr = cx.ifaces.attr(*iface);
        !attr.carries_messages() && (is_unix || attr.reach != Reach::Machine)
    });
    let (mut lanes, mut offers) = (Vec::new(), Vec::new());
    for iface in [messages].into_iter().chain(helpers).chain(rail) {
        let token = if Some(iface) == rail { lone_rail::TOKEN } else { PeerToken(id.0) };
        match cx.ifaces.get_mut(iface).offer(role, token, None) {
            Ok((ep, offer)) => {
                lanes.push(Lane { iface, ep });
                offers.push((cx.memory.label(iface), offer));
            }
            Err(error) if iface == messages => return Err(error),
            Err(error) if error.status() == Status::Busy => {
                cx.ifaces.close(lanes);
                return Err(Status::NoResource.because(error.to_string()));
            }
            Err(error) => reject(cx, id, iface, error.to_string()),
        }
    }
    Ok((lanes, offers))
}

pub(super) fn reject(cx: &mut Cx, id: ConnId, iface: IfaceId, reason: String) {
    let rejection = Rejection { transport: cx.memory.domain(iface).component().to_owned(), reason };
    if let Some(conn) = cx.conns.get_mut(id).filter(|conn| !conn.rejected.contains(&rejection)) {
        conn.rejected.push(rejection);
    }
}

pub(super) fn connect(
    cx: &mut Cx,
    lane: Lane,
    theirs: Offer,
    control: Option<&Arc<Control>>,
) -> Result<Joined> {
    let link = cx.ifaces.get_mut(lane.iface).connect(lane.ep, theirs, control)?;
    let (resource, model) = model(cx, lane.iface, link.device, link.attr)?;
    Ok(Joined { lane, resource, model, rail: None })
}

/// Completes our lanes from the peer's offers. If the first fails, all are closed.
pub(crate) fn join(
    cx: &mut Cx,
    id: ConnId,
    ours: &[Lane],
    mut theirs: Vec<NamedOffer>,
    control: Option<&Arc<Control>>,
) -> Result<Vec<Joined>> {
    let (mut joined, mut slots) = (Vec::new(), 0..MAX_RAILS);
    for &lane in ours {
        let (transport, is_device) = (cx.memory.domain(lane.iface).component(), is_device(cx, lane.iface));
        let offer =
            theirs.iter().position(|(name, _)| transport_of(name) == transport).map(|at| theirs.remove(at));
        let rail =
            offer.as_ref().filter(|_| is_device).and_then(|(name, _)| Some((slots.next()?, name.clone())));
        let offer = offer.ok_or_else(|| Status::Unreachable.because("the peer could not open it"));
        // Only one interface can read the socket.
        let control = control.filter(|_| joined.is_empty() || !is_device);
        match offer.and_then(|(_, offer)| connect(cx, lane, offer, control)) {
            Ok(connected) => joined.push(Joined { rail, ..connected }),
            Err(error) if joined.is_empty() => {
                cx.ifaces.close(ours.iter().copied());
                return Err(error);
            }
            Err(error) => {
                cx.ifaces.close([lane]);
                reject(cx, id, lane.iface, error.to_string());
            }
        }
    }
    Ok(joined)
}

/// The rail among lanes whose first is of another transport.
pub(super) fn lone_rail_of(joined: &[Joined]) -> Option<Lane> {
    joined.iter().skip(1).find(|it| it.rail.is_some()).map(|it| it.lane)
}

/// Puts joined lanes to use. The first carries the messages.
pub(crate) fn establish(cx: &mut Cx, id: ConnId, mut joined: Vec<Joined>, distance: Distance) -> Option<()> {
    let (lane, attr) = joined.first().map(|messages| (messages.lane, messages.model.attr))?;
    // A transfer that either process copies is revoked by a shared word.
    let helper = |is_it: &dyn Fn(&Joined) -> bool| {
        joined.iter().find(|joined| attr.shared_words > 0 && is_it(joined)).map(|joined| joined.lane)
    };
    let copier = helper(&|joined| joined.model.attr.read_peer.is_some());
    let gpu_lane = helper(&|joined| cx.memory.domain(joined.lane.iface).gpu_role() == Some(GpuRole::Sharing));
    let is_used = |joined: &Joined| {
        joined.rail.is_some() || [Some(lane), copier, gpu_lane].contains(&Some(joined.lane))
    };
    cx.ifaces.close(joined.extract_if(.., |joined| !is_used(joined)).map(|spare| spare.lane));
    let unshared = || "it needs shm and cuda_ipc at both ends".to_owned();
    let gpu =
        gpu_model(cx, (gpu_lane.is_some() || attr.reach == Reach::Worker).then_some(()).ok_or_else(unshared));
    let (conn, messages) = (cx.conns.get_mut(id)?, joined.first()?);
    conn.rejected
        .retain(|rejection| joined.iter().all(|joined| joined.resource.transport != rejection.transport));
    let no_copier = || match attr.reach {
        Reach::Machine => describe(&conn.rejected),
        _ => format!("{} does not share memory with the peer", messages.model.name),
    };
    let mut rails = None::<Box<Rails>>;
    for (joined, (slot, theirs)) in joined.iter().filter_map(|joined| Some((joined, joined.rail.clone()?))) {
        rails.get_or_insert_default().insert(slot, joined.lane, joined.model.clone(), theirs);
    }
    let lanes = LaneSet {
        messages: messages.model.clone(),
        copier: joined
            .iter()
            .find(|joined| Some(joined.lane) == copier)
            .map(|copier| copier.model.clone())
            .ok_or_else(no_copier),
        rails: rails.as_ref().map(|rails| rails.models(lane)).unwrap_or_default(),
        gpu,
        same_host: distance != Distance::OtherHost,
    };
    rails
        .iter()
        .flat_map(|rails| rails.lanes())
        .chain([lane])
        .for_each(|lane| cx.ifaces.start_polling(lane.iface));
    let link = conn.link.insert(Link::new(lane, cx.selector.tables(lanes)));
    (link.copier, link.rails, link.gpu) = (copier, rails, gpu_lane);
    conn.lanes = joined.iter().map(|joined| joined.resource.clone()).collect();
    conn.review_gate();
    rucx_ucs::info!("connected to {conn} over {}", messages.resource);
    for Rejection { transport, reason } in &conn.rejected {
        rucx_ucs::debug!("not using {transport} for {conn}: {reason}");
    }
    cx.want(id, Wants::SEND);
    cx.want_wire_up(id);
    Some(())
}

/// Connects a worker to itself, with a rail if its own regions' atomics are a device's.
pub(super) fn connect_to_self(cx: &mut Cx, id: ConnId) -> Result<()> {
    let (token, own) =
        (PeerToken(id.0), cx.memory.ifaces().find(|iface| cx.ifaces.attr(*iface).reach == Reach::Worker));
    let iface = own.ok_or(Status::Unreachable)?;
    let (ep, offer) = cx.ifaces.get_mut(iface).offer(Role::Dialer, token, None)?;
    let joined = join(cx, id, &[Lane { iface, ep }], vec![(cx.memory.label(iface), offer)], None)?;
    establish(cx, id, joined, Distance::Here);
    let Some(iface) = cx.memory.atomic_device else { return Ok(()) };
    let device = cx.ifaces.get_mut(iface);
    let (ep, ours) = device.offer(Role::Dialer, lone_rail::TOKEN, None)?;
    let (far, theirs) =
        device.offer(Role::Acceptor, lone_rail::TOKEN, None).inspect_err(|_| device.close(ep))?;
    let link = device.connect(far, ours, None).and_then(|_| device.connect(ep, theirs, None));
    let (near, far) = (Lane { iface, ep }, Lane { iface, ep: far });
    let give_sockets = |cx: &mut Cx| {
        let called =
            Door::open().and_then(|(door, (_, offer))| lone_rail::call(cx, far, &offer).map(|_| door));
        called.inspect_err(lone_rail::note_failure).map_or(Ok(()), |door| door.let_in(cx, near))
    };
    let (_, model) = link
        .and_then(|link| model(cx, iface, link.device, link.attr))
        .and_then(|model| give_sockets(cx).map(|()| model))
        .inspect_err(|_| cx.ifaces.close([near, far]))?;
    let mut rails = Box::<Rails>::default();
    rails.insert(0, near, model, cx.memory.label(iface));
    rails.far_end = Some(far);
    cx.link_mut(id).ok_or(Status::NotConnected)?.rails = Some(rails);
    cx.ifaces.start_polling(iface);
    Ok(())
}

/// Each transport, and what is wrong with it.
pub(super) fn describe(rejected: &[Rejection]) -> String {
    let each: Vec<_> =
        rejected.iter().map(|Rejection { transport, reason }| format!("{transport}: {reason}")).collect();
    each.join("; ")
}
