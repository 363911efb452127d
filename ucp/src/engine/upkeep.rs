//! What a worker does for its peers as time passes, with no message to prompt it.

use std::mem;
use std::time::{Duration, Instant};

use super::Core;
use super::peer::PeerId;
use super::service::Urgency;

const BETWEEN_ROUNDS: Duration = Duration::from_millis(1);
/// A peer that has spent no credit for this long is idle.
const BETWEEN_RECALLS: Duration = Duration::from_millis(10);

pub(super) struct Upkeep {
    pub peers: Vec<PeerId>,
    last_round: Instant,
    last_recall: Instant,
}

impl Default for Upkeep {
    fn default() -> Upkeep {
        Upkeep { peers: Vec::new(), last_round: Instant::now(), last_recall: Instant::now() }
    }
}

impl Core {
    /// Has a peer looked at until it needs that no more.
    pub(super) fn tend(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.error.is_none()) else { return };
        if !mem::replace(&mut peer.is_tended, true) {
            self.upkeep.peers.push(id);
        }
        self.wind_alarm(Urgency::Later);
    }

    pub(super) fn keep_up(&mut self) {
        if self.upkeep.peers.is_empty() && !self.budget.is_tied_up {
            return;
        }
        let now = Instant::now();
        if now - self.upkeep.last_round < BETWEEN_ROUNDS {
            return;
        }
        self.upkeep.last_round = now;
        if self.budget.is_tied_up && now - self.upkeep.last_recall >= BETWEEN_RECALLS {
            self.upkeep.last_recall = now;
            self.recall_credit(now);
        }
        let (mut waits, mut refuses, mut kept, mut index) = (false, false, 0, 0);
        // In order, so that whoever has waited longest for credit is served first.
        while let Some(&id) = self.upkeep.peers.get(index) {
            index += 1;
            self.tend_handovers(id, now);
            self.tend_credit(id);
            self.tend_watched(id, now);
            let is_ending = self.tend_connection(id, now);
            let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.error.is_none()) else { continue };
            let (is_refused, is_refusing) =
                (peer.credit.is_refused(), peer.account.is_refused || peer.account.is_halted);
            (waits, refuses) = (waits || is_refused && peer.unfinished > 0, refuses || is_refusing);
            peer.is_tended = is_ending
                || is_refused
                || is_refusing
                || !peer.handovers.is_empty()
                || !peer.watched.is_empty();
            if peer.is_tended {
                self.upkeep.peers[kept] = id;
                kept += 1;
            }
        }
        self.upkeep.peers.truncate(kept);
        self.break_deadlock(waits && refuses, now);
    }
}
