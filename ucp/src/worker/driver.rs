//! All that is under a worker's lock: its state, and what ties that to the system's descriptors.

use std::mem;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::clock::Stamp;
use rucx_ucs::eventfd::EventFd;
use rucx_ucs::rare::seldom;
use rucx_uct::{Poller, Ready};

use super::idle::Idle;
use super::progress::{self, Inbound};
use super::waiting::Waiting;
use super::wakeup::Wakeup;
use crate::conn::{Cx, Ifaces};
use crate::context;
use crate::credit::Allowance;
use crate::ops::sending::{Whom, progress_sends};
use crate::ops::settle::settle;
use crate::ops::{Borrowing, State, convert, upkeep};
use crate::signals::{Signals, Urgency};
use crate::types::{Armed, IfaceId};
use crate::wireup::Wireup;

pub(crate) struct Driver {
    pub state: State,
    pub wireup: Wireup,
    pub wakeup: Wakeup,
    pub idle: Idle,
    inbound: Inbound,
    poller: Poller,
    ready: Vec<Ready>,
    /// Whether the next progress must ask the poller.
    is_watchful: bool,
    /// Whether some arrivals would not wake the poller.
    pub(super) is_unwatched: bool,
    pub last_progress: Stamp,
    pub takeovers: u64,
    pub waiting: Box<Waiting>,
}

/// What a progress call did.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    work: usize,
    is_idle: bool,
    has_arrivals: bool,
}

impl Progress {
    /// Non-zero if anything happened, or an event is waiting.
    #[inline(always)]
    pub fn work(self) -> usize {
        self.work
    }

    /// Whether an event other than a completion is waiting, such as an active message.
    #[inline(always)]
    pub fn has_arrivals(self) -> bool {
        self.has_arrivals
    }

    /// Whether the caller should leave the worker, and call `Worker::idle`.
    #[inline(always)]
    pub fn is_idle(self) -> bool {
        self.is_idle
    }
}

impl Driver {
    pub fn new(
        context: &Arc<context::Shared>,
        poller: Poller,
        signals: Arc<Signals>,
        signal: Arc<EventFd>,
    ) -> Result<Driver> {
        let (ifaces, wireup) = (
            Ifaces::open(&context.memory, |source| poller.registrar(source))?,
            Wireup::new(context, &poller)?,
        );
        let cx = Cx::new(
            wireup.address().worker_id(),
            context.memory.clone(),
            context.selector.clone(),
            signals,
            ifaces,
            Allowance::find(),
        );
        let waiting = Box::new(Waiting::new());
        Ok(Driver {
            state: State::new(cx),
            wireup,
            wakeup: Wakeup::new(signal),
            idle: Idle::under(waiting.mpi),
            inbound: Inbound::default(),
            poller,
            ready: Vec::new(),
            is_watchful: false,
            is_unwatched: false,
            last_progress: Stamp::now(),
            takeovers: 0,
            waiting,
        })
    }

    /// Does what the state and wire-up have asked of each other.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.state.cx.lists.is_due {
            seldom();
            self.settle_all();
        }
    }

    #[inline(never)]
    fn settle_all(&mut self) {
        settle(&mut self.state);
        while self.state.cx.lists.is_due {
            self.is_watchful = true;
            self.wireup.settle(&mut self.state.cx);
            settle(&mut self.state);
        }
    }

    #[inline(always)]
    pub fn progress(&mut self) -> Progress {
        self.last_progress = Stamp::now();
        let mut attended = 0;
        if self.state.cx.signals.note_progress_call() | self.is_watchful {
            seldom();
            attended = self.attend();
        }
        let work = attended + self.advance_for_owner() + self.state.waiting_events();
        if work != 0 {
            self.note_work();
        }
        Progress {
            work,
            is_idle: work == 0 && self.idle.note_nothing(),
            has_arrivals: !self.state.cx.events.is_empty(),
        }
    }

    #[inline(always)]
    fn note_work(&mut self) {
        if self.wakeup.is_armed {
            self.wakeup.disarm();
        }
        self.idle.note_work();
    }

    /// Moves what data it can, for a caller that takes no events afterwards.
    pub fn advance(&mut self) -> usize {
        convert::return_loans(&mut self.state);
        self.state.borrowing = Borrowing::Barred;
        let work = self.advance_for_owner();
        self.state.borrowing = Borrowing::Allowed;
        work
    }

    #[inline(always)]
    fn advance_for_owner(&mut self) -> usize {
        let work = progress::advance(&mut self.state, &mut self.inbound);
        self.settle();
        work
    }

    #[inline(never)]
    fn attend(&mut self) -> usize {
        if !self.state.cx.signals.take_attention() {
            return self.poll_descriptors();
        }
        self.unwatch();
        // A caller that seldom progresses must not wait many calls for a peer that has room again.
        self.slow_progress() + self.send_all()
    }

    fn send_all(&mut self) -> usize {
        let work = progress_sends(&mut self.state, Whom::All);
        self.settle();
        work
    }

    /// The progress that follows a pause, or an idle worker's look at its descriptors.
    pub fn resume(&mut self, has_napped: bool) -> usize {
        if !has_napped {
            self.unwatch();
        }
        let work = self.slow_progress() + self.advance_for_owner() + self.state.waiting_events();
        if work != 0 {
            self.note_work();
        } else if self.idle.is_quiet() && self.wakeup.is_held() {
            // A signal is left for the program's own next arm or wait.
            self.try_arm();
        }
        work
    }

    /// Spares the service thread a wake-up for each message. The timer tells it instead when the owner has gone.
    fn unwatch(&mut self) {
        if !self.wakeup.is_armed {
            self.state.cx.ifaces.each_polled(|am| self.is_unwatched |= am.unwatch());
        }
        if self.is_unwatched {
            self.state.cx.signals.arm_timer(Urgency::Later);
        }
    }

    /// What costs a system call, or a look at every peer that we wait on, and so is not done in each round.
    #[inline(never)]
    pub fn slow_progress(&mut self) -> usize {
        let work = self.poll_descriptors();
        if self.idle.claim_slow() {
            self.state.cx.wake_peers();
            upkeep::keep_up(&mut self.state);
            self.settle();
            upkeep::trim(&mut self.state);
        }
        work
    }

    fn poll_descriptors(&mut self) -> usize {
        let mut ready = mem::take(&mut self.ready);
        self.poller.poll(&mut ready);
        let work = ready.len();
        // A transport that has woken the poller need not do so again.
        if work != 0 {
            self.wakeup.hold(true);
        }
        for event in ready.drain(..) {
            let iface = IfaceId(event.source.0);
            match self.state.cx.ifaces.am(iface) {
                Some(am) => {
                    am.on_ready(event);
                    self.wireup.note_lost_sockets(&mut self.state.cx, iface);
                }
                None => self.wireup.on_ready(&mut self.state.cx, event),
            }
            self.settle();
        }
        self.ready = ready;
        self.is_watchful = self.wireup.is_active() || self.state.cx.ifaces.any_polled(|am| am.needs_events());
        work
    }

    /// Makes whatever comes next wake the poller. False if there is something to do first.
    pub fn arm_transports(&mut self) -> bool {
        self.state.cx.ifaces.each_polled(|am| am.push());
        if self.poll_descriptors() + self.send_all() > 0 || self.state.protocols.is_busy() {
            return false;
        }
        self.is_watchful = true;
        let is_armed = !self.state.cx.ifaces.any_polled(|am| !am.arm());
        self.is_unwatched &= !is_armed;
        is_armed
    }

    pub fn arm(&mut self) -> Armed {
        if !self.wakeup.take_signal() && self.try_arm() {
            return Armed::Yes;
        }
        self.wakeup.disarm();
        Armed::Busy
    }

    fn try_arm(&mut self) -> bool {
        self.wakeup.is_armed = self.arm_transports() && self.state.waiting_events() == 0;
        if self.wakeup.is_armed {
            self.wakeup.hold(false);
        }
        self.wakeup.is_armed
    }
}
