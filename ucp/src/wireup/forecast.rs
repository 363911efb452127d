//! What an endpoint's lanes are, or are likely to be, so that a query need not wait for a connection.

use std::sync::Arc;

use rucx_ucs::{Result, Status};
use rucx_uct::Reach;

use super::lanes::describe;
use super::routes::Distance;
use crate::engine::Core;
use crate::engine::peer::{IfaceId, ConnId};
use crate::engine::types::{EndpointId, Resource};
use crate::select::{LaneModel, Lanes, Tables};

impl Core {
    /// Until it has connected, they are those of the first route that it will try.
    pub(crate) fn forecast(&mut self, ep: EndpointId) -> Result<(Vec<Resource>, Arc<Tables>)> {
        let id = self.endpoint(ep)?.peer;
        if self.is_self(id) {
            self.dial(id);
        }
        let peer = self.peers.get(id).ok_or(Status::NotConnected)?;
        match (&peer.error, &peer.link) {
            (Some(error), _) => return Err(error.clone()),
            (_, Some(link)) => return Ok((peer.lanes.clone(), link.tables.clone())),
            _ => {}
        }
        let unknown = || Status::NotConnected.because(format!("{peer} has not answered yet"));
        let profile = peer.profile.as_ref().ok_or_else(unknown)?;
        let ((usable, rejected), distance) = (self.survey(profile), self.distance(profile));
        let attr = |iface: IfaceId| self.ifaces[iface.index()].attr();
        let messages = usable.iter().copied().find(|iface| attr(*iface).carries_messages());
        let messages = messages.ok_or_else(|| Status::Unreachable.because(describe(&rejected)))?;
        let copier = usable.iter().copied().find(|iface| attr(*iface).read_peer.is_some());
        let shares = (attr(messages).reach == Reach::Machine).then_some(());
        let unshared = || format!("{} does not share memory with the peer", self.transport(messages));

        let (resource, model) = self.forecast_lane(messages, distance)?;
        let copier = shares.and(copier).map(|copier| self.forecast_lane(copier, distance)).transpose()?;
        let lanes = Lanes {
            rails: self.is_device(messages).then(|| model.clone()).into_iter().collect(),
            messages: model,
            copier: copier.as_ref().map(|(_, model)| model.clone()).ok_or_else(unshared),
            gpu: self.gpu_model(shares.ok_or_else(unshared)),
            same_host: distance != Distance::OtherHost,
        };
        let resources = [resource].into_iter().chain(copier.map(|(resource, _)| resource)).collect();
        Ok((resources, self.context.tables(lanes)))
    }

    fn forecast_lane(&self, iface: IfaceId, distance: Distance) -> Result<(Resource, LaneModel)> {
        let devices = self.context.domains()[iface.index()].devices();
        let device =
            devices.into_iter().min_by_key(|device| (device == "lo") != (distance == Distance::Here));
        let resource = Resource {
            transport: self.transport(iface).into(),
            device: device.unwrap_or_default(),
            domain: iface.index(),
        };
        let (attr, reg_cost) = (*self.ifaces[iface.index()].attr(), self.expected_reg_cost(iface)?);
        Ok((resource.clone(), LaneModel { name: resource.to_string(), attr, reg_cost }))
    }

    pub(crate) fn is_self(&self, id: ConnId) -> bool {
        let profile =
            self.peers.get(id).filter(|peer| !peer.is_private).and_then(|peer| peer.profile.as_ref());
        profile.is_some_and(|profile| profile.worker == self.wireup.address.worker_id())
    }

    /// Whether the peer's memory could ever be mapped here.
    pub(crate) fn may_share_memory(&self, id: ConnId) -> bool {
        let profile = self.peers.get(id).and_then(|peer| peer.profile.as_ref());
        profile.is_none_or(|profile| self.distance(profile) == Distance::Here)
    }
}
