//! Making a connection's lanes from the two sides' offers.

use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, PeerToken, Reach, Role};

use super::frame::NamedOffer;
use super::routes::Distance;
use crate::engine::Core;
use crate::engine::device::{MAX_RAILS, Rail, Rails, label, transport_of};
use crate::engine::gpu::GpuLink;
use crate::engine::peer::{IfaceId, Lane, Link, ConnId, Rejection};
use crate::engine::service::Urgency;
use crate::engine::types::Resource;
use crate::select::{LaneModel, Lanes};

/// A connected lane.
pub(crate) struct Joined {
    lane: Lane,
    resource: Resource,
    model: LaneModel,
    /// Its number among the rails, if it is one, and the label of the peer's offer.
    rail: Option<(usize, String)>,
}

impl Joined {
    pub fn lane(&self) -> Lane {
        self.lane
    }
}

impl Core {
    /// Opens our half of a lane that carries messages, and of each that can help it on this kind of socket.
    pub(crate) fn make_offers(
        &mut self,
        id: ConnId,
        messages: IfaceId,
        role: Role,
        control: &Control,
    ) -> Result<(Vec<Lane>, Vec<NamedOffer>)> {
        let is_unix = control.addresses().is_none();
        let is_called = self.peers.get(id).is_some_and(|peer| peer.is_private);
        let profile =
            self.peers.get(id).and_then(|peer| peer.profile.as_ref()).ok_or(Status::NotConnected)?;
        let (mut helpers, _) = self.survey(profile);
        let (messages, rails) = self.choose_rails(id, messages, &helpers);
        helpers.retain(|iface| {
            let attr = self.ifaces[iface.index()].attr();
            !attr.carries_messages() && (is_unix || attr.reach != Reach::Machine)
        });
        let (mut lanes, mut offers) = (Vec::new(), Vec::new());
        for iface in [messages].into_iter().chain(helpers).chain(rails) {
            let offered = match is_called && iface == messages {
                true => self.ifaces[iface.index()].offer_by_address(role, PeerToken(id.0), control),
                false => self.ifaces[iface.index()].offer(role, PeerToken(id.0)),
            };
            match offered {
                Ok((ep, offer)) => {
                    lanes.push(Lane { iface, ep });
                    offers.push((label(&self.context.domains()[iface.index()]), offer));
                }
                Err(error) if iface == messages => return Err(error),
                Err(error) => self.reject(id, iface, error.to_string()),
            }
        }
        Ok((lanes, offers))
    }

    pub(crate) fn close_lanes(&mut self, lanes: &[Lane]) {
        lanes.iter().for_each(|lane| self.ifaces[lane.iface.index()].close(lane.ep));
    }

    pub(crate) fn reject(&mut self, id: ConnId, iface: IfaceId, reason: String) {
        let rejection = Rejection { transport: self.transport(iface).to_owned(), reason };
        if let Some(peer) = self.peers.get_mut(id).filter(|peer| !peer.rejected.contains(&rejection)) {
            peer.rejected.push(rejection);
        }
    }

    /// Completes our lanes from the peer's offers. If the first fails, all are closed.
    pub(crate) fn join_lanes(
        &mut self,
        id: ConnId,
        ours: &[Lane],
        mut theirs: Vec<NamedOffer>,
        control: Option<&Arc<Control>>,
    ) -> Result<Vec<Joined>> {
        let (mut joined, mut slots) = (Vec::new(), 0..MAX_RAILS);
        for &lane in ours {
            let (transport, is_device) = (self.transport(lane.iface), self.is_device(lane.iface));
            let offer = theirs
                .iter()
                .position(|(name, _)| transport_of(name) == transport)
                .map(|at| theirs.remove(at));
            let rail = offer
                .as_ref()
                .filter(|_| is_device)
                .and_then(|(name, _)| Some((slots.next()?, name.clone())));
            let offer = offer.ok_or_else(|| Status::Unreachable.because("the peer could not open it"));
            // Only one interface can read the socket.
            let control = control.filter(|_| joined.is_empty() || !is_device);
            let link =
                offer.and_then(|(_, offer)| self.ifaces[lane.iface.index()].connect(lane.ep, offer, control));
            match link.and_then(|link| Ok((link, self.expected_reg_cost(lane.iface)?))) {
                Ok((link, reg_cost)) => {
                    let resource = Resource {
                        transport: transport.into(),
                        device: link.device,
                        domain: lane.iface.index(),
                    };
                    let model = LaneModel { name: resource.to_string(), attr: link.attr, reg_cost };
                    joined.push(Joined { lane, resource, model, rail });
                }
                Err(error) if joined.is_empty() => {
                    self.close_lanes(ours);
                    return Err(error);
                }
                Err(error) => {
                    self.close_lanes(&[lane]);
                    self.reject(id, lane.iface, error.to_string());
                }
            }
        }
        Ok(joined)
    }

    /// Puts joined lanes to use.
    pub(crate) fn establish(&mut self, id: ConnId, mut joined: Vec<Joined>) {
        self.abandon_handshakes(id);
        let copier = joined.iter().position(|joined| joined.model.attr.read_peer.is_some());
        // A transfer through a mapping is revoked by a shared word.
        let has_words = joined.first().is_some_and(|messages| messages.model.attr.shared_words > 0);
        let gpu_lane = joined.iter().map(Joined::lane).find(|lane| has_words && self.is_gpu_lane(*lane));
        let is_own = joined.first().is_some_and(|messages| messages.model.attr.reach == Reach::Worker);
        let unshared = || "it needs shm and cuda_ipc at both ends, in one pid namespace".to_owned();
        let gpu_model = self.gpu_model((gpu_lane.is_some() || is_own).then_some(()).ok_or_else(unshared));
        let gpu = gpu_model.as_ref().is_some_and(|model| model.ipc.is_ok()).then(|| GpuLink::over(gpu_lane));
        let spare: Vec<_> = (1..joined.len())
            .filter(|at| {
                Some(*at) != copier && joined[*at].rail.is_none() && Some(joined[*at].lane) != gpu_lane
            })
            .map(|at| joined[at].lane)
            .collect();
        self.close_lanes(&spare);
        joined.retain(|joined| !spare.contains(&joined.lane));
        let same_host = self.peers.get(id).and_then(|peer| peer.profile.as_ref()).map(|p| self.distance(p))
            != Some(Distance::OtherHost);
        let (Some(peer), Some(messages)) = (self.peers.get_mut(id), joined.first()) else { return };

        let free_words = Link::words_of(&messages.model.attr);
        let copier = joined.iter().find(|joined| joined.model.attr.read_peer.is_some()).filter(|_| has_words);
        peer.rejected
            .retain(|rejection| joined.iter().all(|joined| joined.resource.transport != rejection.transport));
        let no_copier = || match messages.model.attr.reach {
            Reach::Machine => describe(&peer.rejected),
            _ => format!("{} does not share memory with the peer", messages.model.name),
        };
        let copier_model = copier.map(|copier| copier.model.clone()).ok_or_else(no_copier);
        let mut rails = None::<Box<Rails>>;
        for (joined, (slot, theirs)) in
            joined.iter().filter_map(|joined| Some((joined, joined.rail.clone()?)))
        {
            rails.get_or_insert_default().slots[slot] =
                Some(Rail::new(joined.lane, joined.model.clone(), theirs));
        }
        let rail_models = rails.as_ref().map(|rails| rails.models(messages.lane)).unwrap_or_default();
        let model = Lanes {
            messages: messages.model.clone(),
            copier: copier_model,
            rails: rail_models,
            gpu: gpu_model,
            same_host,
        };
        let tables = self.context.tables(model.clone());
        peer.link = Some(Link {
            messages: messages.lane,
            copier: copier.map(|copier| copier.lane),
            rails,
            gpu,
            short_below: tables.short_below(),
            tables,
            model,
            free_words,
            burst_left: 0,
        });
        peer.lanes = joined.iter().map(|joined| joined.resource.clone()).collect();
        rucx_ucs::info!("connected to {peer} over {}", messages.resource);
        for Rejection { transport, reason } in &peer.rejected {
            rucx_ucs::debug!("not using {transport} for {peer}: {reason}");
        }
        self.receiving.add(messages.lane.iface, &*self.ifaces[messages.lane.iface.index()]);
        peer.outbox.is_clear = peer.outbox.is_empty();
        self.watchful = true;
        if !peer.outbox.is_clear {
            self.mark_busy(id, Urgency::Later);
        }
        self.poll_rails(id);
    }

    /// Connects a worker to itself.
    pub(crate) fn connect_to_self(&mut self, id: ConnId) -> Result<()> {
        let own = self.ifaces.iter().position(|iface| iface.attr().reach == Reach::Worker);
        let iface = IfaceId(own.ok_or(Status::Unreachable)? as u8);
        let (ep, offer) = self.ifaces[iface.index()].offer(Role::Dialer, PeerToken(id.0))?;
        let joined =
            self.join_lanes(id, &[Lane { iface, ep }], vec![(self.transport(iface).into(), offer)], None)?;
        self.establish(id, joined);
        self.loop_rail(id)
    }

    /// Stops copying between the processes, once the kernel has refused that.
    #[cold]
    pub(crate) fn drop_copier(&mut self, id: ConnId, error: &Error) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let Some(link) = peer.link.as_mut() else { return };
        // A peer that has died is about to be reported as such.
        let is_refused =
            |lane: &mut Lane| *lane != link.messages && self.ifaces[lane.iface.index()].is_alive(lane.ep);
        let Some(lane) = link.copier.take_if(is_refused) else { return };
        link.model.copier = Err(error.to_string());
        link.tables = self.context.tables(link.model.clone());
        peer.lanes.retain(|resource| resource.domain != lane.iface.index());
        rucx_ucs::info!("large messages to and from {peer} now go through shared memory: {error}");
        self.close_lanes(&[lane]);
        self.reject(id, lane.iface, error.to_string());
    }
}

/// Each transport, and what is wrong with it.
pub(crate) fn describe(rejected: &[Rejection]) -> String {
    let each: Vec<_> =
        rejected.iter().map(|Rejection { transport, reason }| format!("{transport}: {reason}")).collect();
    each.join("; ")
}
