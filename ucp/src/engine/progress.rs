//! One round of a worker's work, and what it does when there is none.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::clock::Stamp;

use super::Core;
use super::idle::{NAP, Pastime};
use super::peer::PeerId;
use super::service::Urgency;
use super::worker::sleep_on;

impl Core {
    /// Non-zero if anything happened, or an event is waiting.
    #[inline(always)]
    pub(super) fn progress(&mut self) -> usize {
        self.note_progress_call();
        let mut work = 0;
        if self.watchful | self.pulse.attention.load(Relaxed) {
            work += self.attend();
        }
        work += self.advance() + self.waiting_events();
        if work != 0 {
            self.note_work();
        } else {
            match self.idle.note_nothing() {
                Pastime::Spin => {}
                pastime => work = self.pass_time(pastime),
            }
        }
        work
    }

    #[inline(always)]
    pub(super) fn note_progress_call(&mut self) {
        self.counters.progress_calls += 1;
        self.pulse.progress.store(self.counters.progress_calls, Relaxed);
        self.last_progress = Stamp::now();
    }

    #[inline(never)]
    fn pass_time(&mut self, pastime: Pastime) -> usize {
        if pastime == Pastime::Nap && self.arm_transports() && self.waiting_events() == 0 {
            sleep_on(&[&self.poller], Some(NAP));
        }
        if pastime == Pastime::Chores {
            self.unwatch_transports();
        }
        let work = self.do_chores() + self.advance() + self.waiting_events();
        if work != 0 {
            self.note_work();
        } else if self.idle.is_quiet() {
            self.rearm();
        }
        work
    }

    #[inline(always)]
    fn note_work(&mut self) {
        if self.armed {
            self.disarm();
        }
        self.idle.note_work();
    }

    #[inline(always)]
    pub(super) fn waiting_events(&self) -> usize {
        self.completed.len() + self.events.len()
    }

    /// Moves what data it can.
    #[inline(always)]
    pub(super) fn advance(&mut self) -> usize {
        let (mut work, mut index) = (0, 0);
        while let Some(iface) = self.receiving.polled(index) {
            work += self.receive_from(iface);
            index += 1;
        }
        if let Some(iface) = self.receiving.raised() {
            work += self.receive_all(iface);
        }
        if !self.devices.is_idle() {
            work += self.drive_devices();
        }
        if !self.busy.is_empty() {
            work += self.pump_lively();
        }
        if !self.copying.is_empty() {
            work += self.copy_chunk();
        }
        work
    }

    #[inline(never)]
    fn attend(&mut self) -> usize {
        let is_called = self.pulse.attention.load(Relaxed) && self.pulse.attention.swap(false, Relaxed);
        if !is_called {
            return self.poll_descriptors();
        }
        self.unwatch_transports();
        // A caller that seldom progresses must not wait many calls for a peer that has room again.
        self.do_chores() + self.pump_all()
    }

    /// Spares the service thread a wake-up for each message. The alarm tells it instead when the owner has gone.
    fn unwatch_transports(&mut self) {
        for iface in self.receiving.all().iter().filter(|_| !self.armed) {
            self.is_unwatched |= self.ifaces[iface.index()].unwatch();
        }
        if self.is_unwatched {
            self.wind_alarm(Urgency::Later);
        }
    }

    /// What costs a system call, or a look at every peer that we wait on, and so is not done in each round.
    #[inline(never)]
    pub(super) fn do_chores(&mut self) -> usize {
        let work = self.poll_descriptors();
        if self.idle.claim_chores() {
            self.nudge_peers();
            self.keep_up();
            self.trim();
        }
        work
    }

    pub(super) fn poll_descriptors(&mut self) -> usize {
        let mut ready = mem::take(&mut self.ready);
        self.poller.poll(&mut ready);
        let work = ready.len();
        if work != 0 {
            // A transport that has woken the poller need not do so again.
            self.hold_readable();
        }
        for event in ready.drain(..) {
            match self.ifaces.get_mut(usize::from(event.source.0)) {
                Some(iface) => iface.on_ready(event),
                None => self.on_wireup_event(event),
            }
        }
        self.ready = ready;
        self.watchful = self.wireup.is_active()
            || self.receiving.all().iter().any(|iface| self.ifaces[iface.index()].needs_events());
        work
    }

    /// Notes that we need the peer to read what we have sent, even if its owner is computing.
    #[inline]
    pub(super) fn await_peer(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.link.is_some()) else { return };
        if !mem::replace(&mut peer.awaited, true) {
            self.awaited.push(id);
        }
        self.wind_alarm(Urgency::Later);
    }

    fn nudge_peers(&mut self) {
        self.awaited.retain(|&id| {
            let Some(peer) = self.peers.get_mut(id) else { return false };
            let lane = peer.link.as_ref().map(|link| link.messages);
            peer.awaited = lane.is_some_and(|lane| self.ifaces[lane.iface.index()].nudge(lane.ep));
            peer.awaited
        });
    }

    pub(crate) fn is_copying(&self) -> bool {
        !self.copying.is_empty() || !self.devices.is_idle()
    }

    /// Whether anything would be left undone if the owner never came back.
    pub(super) fn is_unfinished(&self) -> bool {
        !(self.busy.is_empty()
            && self.awaited.is_empty()
            && self.upkeep.peers.is_empty()
            && self.copying.is_empty()
            && self.devices.is_idle())
            || self.is_unwatched
    }

    fn trim(&mut self) {
        if self.completed.is_empty() {
            self.untold = Default::default();
        }
        if self.budget.claim_ebb(!self.unexpected.is_empty()) {
            self.events.shrink_to_fit();
            self.requests.note_ebb();
            self.unexpected.note_ebb();
        }
        self.unexpected.trim();
        self.posted.trim();
        if self.completed.is_empty() && self.requests.trim() {
            self.completed = Default::default();
        }
    }
}
