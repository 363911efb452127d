//! The end of a peer, and of all that involves it.

use std::mem;

use rucx_ucs::{Error, Status};

use super::Core;
use super::credit::Need;
use super::inbox::Destination;
use super::peer::{Count, PeerId};
use super::service::Urgency;
use super::tag::Body;
use super::types::{EndpointId, RemoteAccess};
use super::wire::Message;

impl Core {
    /// Why a peer cannot be used.
    #[cold]
    pub(super) fn peer_error(&self, id: PeerId) -> Error {
        let error = self.peers.get(id).and_then(|peer| peer.error.clone());
        error.unwrap_or_else(|| Status::ConnectionReset.because("the peer has gone"))
    }

    /// Fails a peer once whatever is being done with it has returned.
    #[cold]
    pub(super) fn doom(&mut self, id: PeerId, error: Error) {
        if let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.error.is_none()) {
            peer.doom.get_or_insert(error);
            peer.outbox.is_clear = false;
            self.mark_busy(id, Urgency::Later);
        }
    }

    /// Ends a connection, or the attempt at one. What has arrived whole can still be received.
    #[cold]
    pub(super) fn fail_peer(&mut self, id: PeerId, cause: Error) {
        // What the devices finished in time has succeeded.
        self.end_finished_flights();
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.error.is_none()) else { return };
        let error = match (peer.link.is_some(), peer.said_goodbye) {
            (true, true) => Status::ConnectionReset.because(format!("{peer} has closed its connection")),
            (true, false) => cause.context(format_args!("lost {peer}")),
            (false, _) => cause.context(format_args!("cannot reach {peer}")),
        };
        if peer.said_goodbye || peer.was_told_goodbye || cause.status() == Status::Canceled {
            rucx_ucs::debug!("{error}");
        } else {
            rucx_ucs::info!("{error}");
        }
        if peer.link.is_none() {
            self.counters.endpoints_unreached += peer.channels.len() as u64;
        }
        (peer.error, peer.doom) = (Some(error.clone()), None);
        if let Some(worker) = peer.profile.as_ref().map(|profile| profile.worker)
            && self.by_worker.get(&worker) == Some(&id)
        {
            self.by_worker.remove(&worker);
        }
        self.budget.close(&mut peer.account);
        let (inflow, said_goodbye) = (mem::take(&mut peer.inflow), peer.said_goodbye);
        let endpoints: Vec<_> = peer.channels.values().copied().collect();

        for &ep in &endpoints {
            if said_goodbye {
                self.end_stream(ep, Status::NotConnected.because(error.to_string()));
            }
            self.fail_endpoint(ep, error.clone());
        }
        self.lose_unconfirmed(id, &endpoints, &error);
        // A peer may have received a gathered send, and left, before we saw that it had gone out.
        self.end_departed(id);
        // The lanes are still open, since a buffer is given back only once the peer has stopped writing it.
        self.abort_held(id, None, &error);
        for ep in endpoints {
            while let Some(request) = self.endpoints.get(ep).and_then(|endpoint| endpoint.ledger.first()) {
                self.abort(request, error.clone());
            }
        }
        if let Destination::Receive(request) = inflow.into {
            self.abort(request, error.clone());
        }
        while let Some(request) = self.peers.get(id).and_then(|peer| peer.requests.first()) {
            self.abort(request, error.clone());
        }
        self.disconnect(id);
        match inflow.into {
            Destination::Unexpected(message) => self.lose_unfinished(id, message, error.status()),
            // What is still staged would otherwise reach the device with the next put, over newer data.
            Destination::Region(region, ..) | Destination::Noticed(RemoteAccess { region, .. }, ..) => {
                _ = self.settle_region(region)
            }
            _ => {}
        }
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.has_ended = true);
        self.forget_if_unused(id);
    }

    /// Keeps a failure for each endpoint whose puts or posted atomics are not known to have taken effect.
    fn lose_unconfirmed(&mut self, id: PeerId, endpoints: &[EndpointId], error: &Error) {
        let Some(remote) = self.peers.get(id).map(|peer| &peer.remote).filter(|remote| !remote.is_settled())
        else {
            return;
        };
        let is_unconfirmed =
            |ep: &EndpointId| self.endpoints.get(*ep).is_some_and(|e| e.unconfirmed > remote.confirmed);
        let mut losers: Vec<_> = endpoints.iter().copied().filter(is_unconfirmed).collect();
        losers.extend(self.unwatched_flights(id));
        for ep in losers {
            if let Some(endpoint) = self.endpoints.get_mut(ep) {
                endpoint.has_lost = true;
                self.keep_fault(ep, error.clone());
            }
        }
    }

    fn lose_unfinished(&mut self, id: PeerId, message: super::types::MessageId, cause: Status) {
        let (Some(peer), Some(arrived)) = (self.peers.get_mut(id), self.unexpected.get_mut(message)) else {
            return;
        };
        let buffered = arrived.body.buffered();
        arrived.body = Body::Lost { length: arrived.body.length(), cause, confirm: None };
        self.budget.hold(&mut peer.account, 0, Need::Tagged);
        self.release(id, buffered, Need::Tagged);
    }

    fn disconnect(&mut self, id: PeerId) {
        self.abandon_handshakes(id);
        let Some(peer) = self.peers.get_mut(id) else { return };
        (peer.outbox, peer.handovers, peer.address) = Default::default();
        self.unfenced.remove(&id);
        if let Count { messages: messages @ 1.., bytes } = mem::take(&mut peer.dropped) {
            rucx_ucs::warn!(
                "{peer} will never get {bytes} bytes, of {messages} sends that were still open as this worker ended. \
                 Wait for each send, or close its endpoint with a flush; UCX_LINGER sets how long a worker waits"
            );
        }
        let Some(link) = peer.link.take() else { return };
        *self.sent_to_departed.entry(link.model.messages.name).or_default() += peer.sent;
        link.rails.iter().for_each(|rails| self.close_rails(rails, link.messages));
        let copier = link.copier.filter(|copier| *copier != link.messages);
        for lane in [Some(link.messages), copier, link.gpu.and_then(|gpu| gpu.lane)].into_iter().flatten() {
            self.ifaces[lane.iface.index()].close(lane.ep);
        }
        self.watchful = true;
    }

    /// Frees a failed peer once no endpoint and no waiting message names it.
    pub(super) fn forget_if_unused(&mut self, id: PeerId) {
        let is_unused =
            |peer: &super::Peer| peer.has_ended && peer.channels.is_empty() && peer.account.buffered == 0;
        if self.peers.get(id).is_some_and(is_unused) {
            self.peers.remove(id);
        }
    }

    pub(super) fn on_goodbye(&mut self, id: PeerId, applied: u64) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.said_goodbye = true;
            peer.remote.confirm(applied);
        }
    }

    /// Says goodbye to a peer that has nothing left to send. True once closing loses nothing.
    pub(super) fn take_leave(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get_mut(id) else { return true };
        let Some(lane) = peer.link.as_ref().map(|link| link.messages) else { return true };
        peer.outbox.is_paused = false;
        if !mem::replace(&mut peer.was_told_goodbye, true) {
            let is_landing = matches!(
                peer.inflow.into,
                Destination::Region(..) | Destination::Noticed(..) | Destination::Array(..)
            );
            let unfinished = u64::from(is_landing) + u64::from(is_landing && peer.inflow.ends_in_flush);
            let applied = peer.one_sided_seen.saturating_sub(unfinished);
            self.post(id, Message::Goodbye { applied });
        }
        self.pump(id);
        let is_sent = |peer: &super::Peer| peer.outbox.takes_control();
        self.link(id).is_none()
            || self.peers.get(id).is_some_and(is_sent) && self.ifaces[lane.iface.index()].finish(lane.ep)
    }
}
