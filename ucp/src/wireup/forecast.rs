//! What an endpoint's lanes are, or are likely to be, so that a query need not wait for a connection.

use std::sync::Arc;

use rucx_ucs::{Result, Status};
use rucx_uct::Reach;

use super::lanes::{self, describe};
use super::ports;
use super::routes::{Distance, Site};
use crate::conn::Cx;
use crate::select::{LaneModel, LaneSet, Tables};
use crate::types::{EndpointId, IfaceId, Resource};

/// Until it has connected, they are those of the first route that it will try.
pub(super) fn forecast(cx: &Cx, site: &Site, ep: EndpointId) -> Result<(Vec<Resource>, Arc<Tables>)> {
    let id = cx.endpoint(ep)?.conn;
    let conn = cx.conns.get(id).ok_or(Status::NotConnected)?;
    match (conn.error(), &conn.link) {
        (Some(error), _) => return Err(error.clone()),
        (_, Some(link)) => return Ok((conn.lanes.clone(), link.tables().clone())),
        _ => {}
    }
    let profile = conn
        .profile
        .as_ref()
        .ok_or_else(|| Status::NotConnected.because(format!("{conn} has not answered yet")))?;
    let ((usable, rejected), distance) = (site.survey(cx, profile), site.distance(profile));
    let messages = usable.iter().copied().find(|iface| cx.ifaces.attr(*iface).carries_messages());
    let messages = messages.ok_or_else(|| Status::Unreachable.because(describe(&rejected)))?;
    let ours = ports::for_connection(cx, &site.address.contents().ports, id);
    let favourite = ours.placed().min_by_key(|(place, port)| (!port.is_needed, *place));
    let favourite = favourite.and_then(|(_, port)| ports::find(&cx.memory, &port.label));
    let messages = favourite.filter(|_| lanes::is_device(cx, messages)).unwrap_or(messages);
    let copier = usable.iter().copied().find(|iface| cx.ifaces.attr(*iface).read_peer.is_some());
    let shares = (cx.ifaces.attr(messages).reach == Reach::Machine).then_some(());
    let unshared = || format!("{} does not share memory with the peer", site.transport(messages));
    let (resource, model) = lane(cx, messages, distance)?;
    let copier = shares.and(copier).map(|copier| lane(cx, copier, distance)).transpose()?;
    let lanes = LaneSet {
        rails: lanes::is_device(cx, messages)
            .then(|| LaneModel { rail: Some(0), ..model.clone() })
            .into_iter()
            .collect(),
        messages: model,
        copier: copier.as_ref().map(|(_, model)| model.clone()).ok_or_else(unshared),
        gpu: lanes::gpu_model(cx, shares.ok_or_else(unshared)),
        same_host: distance != Distance::OtherHost,
    };
    Ok((
        [resource].into_iter().chain(copier.map(|(resource, _)| resource)).collect(),
        cx.selector.tables(lanes),
    ))
}

fn lane(cx: &Cx, iface: IfaceId, distance: Distance) -> Result<(Resource, LaneModel)> {
    let device = cx
        .memory
        .domain(iface)
        .devices()
        .into_iter()
        .min_by_key(|device| (device == "lo") != (distance == Distance::Here));
    lanes::model(cx, iface, device.unwrap_or_default(), *cx.ifaces.attr(iface))
}
