//! Giving each peer with something waiting its turn.
#![allow(unsafe_code)]

use rucx_uct::Method;

use super::{Outbox, Rest};
use crate::engine::Core;
use crate::engine::peer::{Peer, PeerId};
use crate::engine::request::Stage;
use crate::engine::service::Urgency;

/// The most messages, and the most bytes, that one peer is sent before anything else gets a turn.
const TURN: usize = 256;
const TURN_BYTES: usize = 2 << 20;

/// Among more than so many peers with output, one that has taken nothing for so many turns gets only one in as many.
const CROWD: usize = 16;
const DORMANT_TURNS: u8 = 64;

impl Core {
    #[inline]
    pub(in crate::engine) fn mark_busy(&mut self, id: PeerId, urgency: Urgency) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.link.is_some() || peer.doom.is_some())
        else {
            return;
        };
        peer.outbox.idle_turns = 0;
        if !std::mem::replace(&mut peer.busy, true) {
            self.busy.push(id);
        }
        self.wind_alarm(urgency);
    }

    /// Sends what it can to every peer that has something waiting. Non-zero if anything moved.
    #[inline(never)]
    pub(in crate::engine) fn pump_all(&mut self) -> usize {
        self.pump_those(|_| true)
    }

    /// The same, but stopped peers, however many, cost a progress call little.
    #[inline(never)]
    pub(in crate::engine) fn pump_lively(&mut self) -> usize {
        self.pump_rounds = (self.pump_rounds + 1) % DORMANT_TURNS;
        let is_for_all = self.busy.len() <= CROWD || self.pump_rounds == 0;
        self.pump_those(|outbox| is_for_all || outbox.idle_turns < DORMANT_TURNS)
    }

    fn pump_those(&mut self, is_due: impl Fn(&Outbox) -> bool) -> usize {
        let (mut work, mut index) = (0, 0);
        while let Some(&id) = self.busy.get(index) {
            if self.peers.get(id).is_some_and(|peer| !is_due(&peer.outbox)) {
                index += 1;
                continue;
            }
            work += self.pump(id);
            match self.peers.get_mut(id) {
                Some(peer)
                    if peer.link.is_some() && !(peer.outbox.is_clear && peer.outbox.last_held.is_none()) =>
                {
                    index += 1;
                }
                peer => {
                    peer.into_iter().for_each(|peer| peer.busy = false);
                    self.busy.swap_remove(index);
                }
            }
        }
        work
    }

    pub(in crate::engine) fn pump(&mut self, id: PeerId) -> usize {
        let mut work = 0;
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.outbox.moved = 0);
        while work < TURN && self.send_next(id) == Some(true) {
            work += 1;
        }
        if let Some(error) = self.peers.get_mut(id).and_then(|peer| peer.doom.take()) {
            self.fail_peer(id, error);
            return work + 1;
        }
        work += self.end_departed(id);
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.link.is_some()) else { return work };
        peer.outbox.is_clear = peer.outbox.is_empty();
        peer.outbox.idle_turns = if work > 0 { 0 } else { peer.outbox.idle_turns.saturating_add(1) };
        if !peer.outbox.is_clear && (work > 0 || !peer.busy || !peer.awaited) {
            self.mark_busy(id, Urgency::Later);
            self.await_peer(id);
        }
        work
    }

    /// Takes one step with whatever is first. Anything but `Some(true)` ends the turn.
    fn send_next(&mut self, id: PeerId) -> Option<bool> {
        let peer = self
            .peers
            .get_mut(id)
            .filter(|peer| peer.doom.is_none() && peer.outbox.moved < TURN_BYTES && !peer.outbox.is_paused)?;
        let (lane, outbox) = (peer.link.as_ref()?.messages, &mut peer.outbox);
        let iface = &mut self.ifaces[lane.iface.index()];
        match &mut outbox.rest {
            Some(Rest::Owned { block, at }) => {
                // SAFETY: the block is ours.
                let sent = unsafe { iface.send_more(lane.ep, &[block.span().skip(*at)], Method::ZeroCopy) }?;
                *at += sent.bytes;
                outbox.moved += sent.bytes;
                if *at == block.len() {
                    outbox.rest = None;
                }
                self.note_held(id, sent);
                return Some(true);
            }
            &mut Some(Rest::Of { request: request_id, end, method }) => {
                let request = self.requests.get(request_id)?;
                let parts = request.next_parts(end - request.done);
                if let Some(error) = request.staging_failure() {
                    // Half a message cannot be taken back.
                    self.doom(id, error);
                    return None;
                }
                // SAFETY: a send's buffer is readable.
                let sent = unsafe { iface.send_more(lane.ep, &parts, method) }?;
                outbox.rest = None;
                self.note_sent(id, request_id, sent, end, method);
                return Some(true);
            }
            None => {}
        }
        if let Some(control) = outbox.control.pop_front() {
            return self.send_queued_control(id, control);
        }
        if let Some(closed) = outbox.closed.pop() {
            let is_sent = self.send_closed(id, closed.clone());
            if !is_sent {
                self.peers.get_mut(id)?.outbox.closed.insert(closed);
            }
            return Some(is_sent);
        }
        if let Some(&first) = outbox.bulk.front() {
            return match self.requests.get(first).map(|request| request.stage) {
                Some(Stage::Pipelined { receive }) => self.send_piece(first, receive),
                _ => outbox.bulk.pop_front().map(|_| true),
            };
        }
        let Some(&first) = outbox.confirmations.front() else { return self.start_next(id) };
        match self.requests.get(first).map(|request| request.stage) {
            Some(Stage::Queued) => self.start_confirmation(first),
            _ => outbox.confirmations.pop_front().map(|_| true),
        }
    }

    /// Ends the sends that the transport has let go of, and counts them.
    pub(in crate::engine) fn end_departed(&mut self, id: PeerId) -> usize {
        let held = |peer: &&Peer| peer.outbox.last_held.is_some();
        let Some(lane) = self.peers.get(id).filter(held).and_then(|peer| Some(peer.link.as_ref()?.messages))
        else {
            return 0;
        };
        let (departed, mut ended) = (self.ifaces[lane.iface.index()].departed(lane.ep), 0);
        while let Some(outbox) = self.peers.get_mut(id).map(|peer| &mut peer.outbox) {
            let Some(&(_, request)) = outbox.held.front().filter(|(ticket, _)| *ticket <= departed) else {
                outbox.last_held = outbox.last_held.filter(|ticket| *ticket > departed);
                break;
            };
            outbox.held.pop_front();
            self.complete(request);
            ended += 1;
        }
        ended
    }
}
