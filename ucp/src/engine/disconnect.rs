//! Ending a connection on which neither side has an endpoint.
//!
//! One side proposes that, and sends nothing until it has the answer. The other agrees with the same message, or
//! refuses. Endpoints that were made meanwhile move to a new connection.

use std::mem;
use std::time::{Duration, Instant};

use rucx_ucs::{Result, Status};

use super::Core;
use super::channels::Channel;
use super::peer::{Peer, PeerId};
use super::service::Urgency;
use super::wire::Message;

/// A program that closes an endpoint often makes the next soon, and finds the connection still there.
const GRACE: Duration = Duration::from_millis(100);

/// One side's account of a connection's endpoints.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    /// How many it has made. Kept only in a proposal.
    pub made: Channel,
    /// All use of a connection ends with a `Closed`, so nothing is on its way once the two sides' counts agree.
    pub closes_sent: u64,
    pub closes_heard: u64,
}

impl Tally {
    fn agrees_with(self, theirs: Tally) -> bool {
        (self.closes_sent, self.closes_heard) == (theirs.closes_heard, theirs.closes_sent)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Disconnect {
    #[default]
    NotDue,
    /// It has had no endpoint since then, or since the next look.
    Due(Option<Instant>),
    Proposed(Tally),
    /// It only waits for its last bytes to leave.
    Agreed,
}

impl Peer {
    fn is_unused(&self) -> bool {
        // An active message that waits may yet need an endpoint to reply on.
        self.channels.is_empty()
            && self.requests.is_empty()
            && !self.account.has_untaken()
            && self.intakes.undecided.is_empty()
            && self.inflow.left == 0
            && self.outbox.is_empty()
            && self.remote.is_settled()
    }
}

impl Core {
    /// Considers ending a connection, since an endpoint at one of its ends has been closed.
    pub(super) fn note_less_use(&mut self, id: PeerId) {
        let is_dialling = self.link(id).is_none() && self.wireup.is_dialling(id);
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.channels.is_empty()) else { return };
        if peer.error.is_some() {
            return self.forget_if_unused(id);
        }
        if peer.link.is_none() && !is_dialling && !peer.is_private {
            let lead = peer.next_channel;
            self.unlist_peer(id, lead);
            return self.fail_peer(id, Status::Canceled.because("its endpoints were closed"));
        }
        if matches!(peer.disconnect, Disconnect::NotDue | Disconnect::Due(_)) {
            peer.disconnect = Disconnect::Due(None);
            self.tend(id);
        }
    }

    /// True while there is more to do.
    pub(super) fn tend_connection(&mut self, id: PeerId, now: Instant) -> bool {
        let is_self = self.is_self(id);
        let Some(peer) = self.peers.get_mut(id) else { return false };
        match peer.disconnect {
            Disconnect::Due(_) if !peer.channels.is_empty() || is_self => {
                peer.disconnect = Disconnect::NotDue;
            }
            // A listener's connection ends with its one endpoint, whatever the peer has.
            Disconnect::Due(_) if peer.is_private && !peer.requests.is_empty() => {}
            Disconnect::Due(_) if peer.is_private => self.hang_up(id),
            Disconnect::Due(None) => peer.disconnect = Disconnect::Due(Some(now)),
            Disconnect::Due(Some(since)) if now - since >= GRACE && peer.link.is_some() => {
                self.settle_messages(id);
                self.propose_disconnect(id);
            }
            Disconnect::Agreed => self.hang_up(id),
            _ => {}
        }
        self.peers
            .get(id)
            .is_some_and(|peer| matches!(peer.disconnect, Disconnect::Due(_) | Disconnect::Agreed))
    }

    fn hang_up(&mut self, id: PeerId) {
        if self.take_leave(id) {
            self.fail_peer(id, Status::Canceled.because("its endpoints were closed"));
        }
    }

    fn propose_disconnect(&mut self, id: PeerId) -> Option<Tally> {
        let peer = self.peers.get(id).filter(|peer| peer.is_unused())?;
        let tally @ Tally { made, closes_sent, closes_heard } =
            Tally { made: peer.next_channel, ..peer.tally };
        self.post_now(id, Message::Disconnect { made, closes_sent, closes_heard }).then_some(())?;
        let peer = self.peers.get_mut(id)?;
        (peer.disconnect, peer.outbox.is_paused, peer.outbox.is_clear) =
            (Disconnect::Proposed(tally), true, false);
        self.await_peer(id);
        Some(tally)
    }

    pub(super) fn on_disconnect(&mut self, id: PeerId, theirs: Tally) -> Result<()> {
        let peer = self.peers.get(id).ok_or(Status::NotConnected)?;
        self.served = true;
        // Proposals that cross are each other's answers.
        let ours = match peer.disconnect {
            Disconnect::Proposed(ours) => Some(ours),
            Disconnect::Agreed => return Ok(()),
            _ if peer.tally.agrees_with(theirs) && !peer.is_private => self.propose_disconnect(id),
            _ => None,
        };
        match ours {
            Some(ours) if ours.agrees_with(theirs) => {
                return self.disconnect_as_agreed(id, ours.made.min(theirs.made));
            }
            Some(_) => self.on_stay(id),
            None => self.post(id, Message::Stay {}),
        }
        self.note_less_use(id);
        Ok(())
    }

    pub(super) fn on_stay(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.outbox.is_paused) else { return };
        (peer.disconnect, peer.outbox.is_paused) = (Disconnect::NotDue, false);
        self.mark_busy(id, Urgency::Later);
    }

    /// Both sides have made and closed `common` endpoints, and number the rest from zero again.
    fn disconnect_as_agreed(&mut self, id: PeerId, common: Channel) -> Result<()> {
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        let (lead, is_needed) =
            (peer.next_channel.less(common), !peer.channels.is_empty() || peer.outbox.has_operations());
        let profile = peer.profile.clone().ok_or(Status::NotConnected)?;
        self.unlist_peer(id, lead);
        if is_needed {
            let successor = self.peer_for(&profile)?;
            self.move_endpoints(id, successor, common)?;
        }
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        peer.outbox.discard_unsent();
        (peer.disconnect, peer.said_goodbye, peer.was_told_goodbye, peer.is_muted) =
            (Disconnect::Agreed, true, true, true);
        self.tend(id);
        Ok(())
    }

    /// Has the peer's address lead to a new peer from now on.
    fn unlist_peer(&mut self, id: PeerId, lead: Channel) {
        if let Some(worker) = self.peers.get(id).and_then(|peer| Some(peer.profile.as_ref()?.worker)) {
            self.by_worker.remove(&worker);
            self.leads.keep(worker, lead);
        }
    }

    fn move_endpoints(&mut self, from: PeerId, to: PeerId, common: Channel) -> Result<()> {
        let count = self.peers.get(from).map_or(0, |peer| peer.channels.len());
        self.peers.get_mut(to).ok_or(Status::NotConnected)?.channels.try_reserve(count)?;
        let old = self.peers.get_mut(from).ok_or(Status::NotConnected)?;
        let (channels, address, watched) =
            (mem::take(&mut old.channels), old.address.take(), mem::take(&mut old.watched));
        let (queued, unfinished) = (mem::take(&mut old.outbox.operations), mem::take(&mut old.unfinished));
        for (channel, ep) in channels {
            let (Some(endpoint), Some(peer)) = (self.endpoints.get_mut(ep), self.peers.get_mut(to)) else {
                continue;
            };
            (endpoint.peer, endpoint.channel, endpoint.unconfirmed) = (to, channel.less(common), 0);
            endpoint.listed_as = endpoint.channel;
            peer.channels.insert(endpoint.channel, ep);
            peer.outbox.closed.remove(endpoint.channel);
            if let Some(close) =
                endpoint.closing.and_then(|closing| self.requests.get_mut(closing.request()?))
            {
                close.peer = to;
            }
            for list in endpoint.ledger.lists() {
                self.for_each_listed(list, |request| request.peer = to);
            }
        }
        let peer = self.peers.get_mut(to).ok_or(Status::NotConnected)?;
        (peer.address, peer.watched, peer.unfinished, peer.outbox.operations) =
            (address, watched, unfinished, queued);
        self.dial(to);
        self.note_less_use(to);
        self.note_unfenced(to);
        self.tend(to);
        Ok(())
    }
}
