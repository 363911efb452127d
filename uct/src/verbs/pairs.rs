//! An interface's queue pairs and the queues that they share: posting, taking completions, and failing.
//!
//! Nothing here allocates, locks or calls the kernel while connections are healthy, except to start the timer.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result, Status};

use super::abi::ibv_wc;
use super::abi::ibv_wc_status::*;
use super::address::Envelope;
use super::connection::{Connection, Phase};
use super::context::QpNumber;
use super::counters::Counters;
use super::detour::Stage;
use super::device::Device;
use super::draining::{self, Draining, Stopped};
use super::events::Mailbox;
use super::fate::Fault;
use super::probe::Verdict;
use super::queues::{BATCH, Completions, Segment};
use super::receive_queue::ReceiveQueue;
use super::record::Record;
use super::send_queue::{RequestName, SendQueue};
use super::usage::Unanswered;
use crate::sys::{Interest, Registrar, Token};
use crate::types::Endpoint;
use crate::types::endpoints::Endpoints;

/// The token of the completion queue. A control connection's is its endpoint.
pub const COMPLETIONS: Token = Token(1 << 32);
pub const TICK: Token = Token(4 << 32);
/// The time between two looks at what only time can settle.
const TICK_LENGTH: Duration = Duration::from_millis(100);

/// The failures that are a request's own, so that no other way would help it.
const OWN_FAULTS: [Type; 5] = [
    IBV_WC_LOC_LEN_ERR,
    IBV_WC_LOC_PROT_ERR,
    IBV_WC_REM_INV_REQ_ERR,
    IBV_WC_REM_ACCESS_ERR,
    IBV_WC_REM_OP_ERR,
];

/// Fields drop in the order needed.
pub struct Pairs {
    pub connections: Endpoints<Connection>,
    draining: Draining,
    pub receives: ReceiveQueue,
    pub sends: SendQueue,
    pub completions: Arc<Completions>,
    /// Connections that owe their peers a message of credits.
    pub owing: Vec<Endpoint>,
    /// Connections that wait for rdma_cm.
    pub handshaking: Vec<Endpoint>,
    /// Connections that the next tick looks at.
    pub watched: Vec<Endpoint>,
    /// Connections whose messages take the bypass.
    pub rerouted: Vec<Endpoint>,
    /// Connections that have had no room for a frame of the bypass.
    pub relaying: Vec<Endpoint>,
    /// Connections that cannot go on, and are still to be ended.
    pub failing: Vec<(Endpoint, Error)>,
    /// Connections whose end is still to be reported.
    pub ending: VecDeque<Endpoint>,
    /// Set while peers have been asked to give up a queue pair for a new one.
    pub unanswered: Option<Unanswered>,
    timer: Timer,
    is_ticking: bool,
    pub counters: Arc<Counters>,
    pub events: Registrar,
    pub mailbox: Arc<Mailbox>,
    pub device: Arc<Device>,
}

impl Pairs {
    pub fn new(
        device: &Arc<Device>,
        counters: Arc<Counters>,
        events: Registrar,
        mailbox: Arc<Mailbox>,
    ) -> Result<Pairs> {
        let pairs = Pairs {
            connections: Endpoints::default(),
            draining: Draining::default(),
            receives: ReceiveQueue::new(device)?,
            sends: SendQueue::new(device, counters.clone())?,
            completions: Arc::new(Completions::new(device)?),
            owing: Vec::new(),
            handshaking: Vec::new(),
            watched: Vec::new(),
            rerouted: Vec::new(),
            relaying: Vec::new(),
            failing: Vec::new(),
            ending: VecDeque::new(),
            unanswered: None,
            timer: Timer::new()?,
            is_ticking: false,
            counters,
            events,
            mailbox,
            device: device.clone(),
        };
        pairs.events.add(&*pairs.completions, COMPLETIONS, Interest::Read)?;
        pairs.events.add(&pairs.timer, TICK, Interest::Read)?;
        Ok(pairs)
    }

    pub fn connection(&self, ep: Endpoint) -> Option<&Connection> {
        self.connections.get(ep)
    }

    pub fn endpoints(&mut self) -> Vec<Endpoint> {
        self.connections.iter_mut().map(|(ep, _)| ep).collect()
    }

    /// Posts what is staged.
    #[inline]
    pub fn ring(&mut self) {
        let Some(connection) = self.sends.owner().and_then(|ep| self.connections.get_mut(ep)) else { return };
        let (ep, posted) = (connection.ep, self.sends.ring(connection));
        if posted.is_err() || !connection.is_watched || connection.detour.is_some() {
            self.follow_up(ep, posted);
        }
    }

    #[cold]
    fn follow_up(&mut self, ep: Endpoint, posted: Result<()>) {
        self.watch(ep);
        if let Err(error) = posted {
            self.interrupt(ep, error);
            self.reap_failed();
        } else if self.connection(ep).is_some_and(|connection| connection.detour.is_some()) {
            self.mailbox.call(ep);
        }
    }

    /// Has the next tick look at `ep`.
    pub fn watch(&mut self, ep: Endpoint) {
        let Some(connection) = self.connections.get_mut(ep) else { return };
        if connection.detour.as_ref().is_some_and(|detour| !matches!(detour.stage, Stage::Idle))
            && connection.control.is_some()
        {
            if !std::mem::replace(&mut connection.is_rerouted, true) {
                self.rerouted.push(ep);
            }
        } else if std::mem::take(&mut connection.is_rerouted) {
            self.rerouted.retain(|other| *other != ep);
        }
        if !std::mem::replace(&mut connection.is_watched, true) {
            self.watched.push(ep);
            self.tick_soon();
        }
    }

    /// Posts the frames that the bypass has for `ep`'s queue pair, as far as there is room.
    #[cold]
    pub fn relay(&mut self, ep: Endpoint) {
        loop {
            self.ring();
            let Some(connection) = self.connections.get_mut(ep) else { return };
            let Some(bypass) = connection.bypass.as_ref().filter(|bypass| bypass.has_frame()) else { return };
            let Some(room) = self.sends.room_for_frame(connection) else {
                return self.relaying.extend(Some(ep).filter(|ep| !self.relaying.contains(ep)));
            };
            match bypass.next_frame(room) {
                Ok(frame) => self.sends.write_frame(connection, &frame),
                Err(error) => return self.fail(ep, error),
            }
        }
    }

    /// Makes the batch available to `ep`.
    #[inline(always)]
    pub fn turn_to(&mut self, ep: Endpoint) {
        if self.sends.owner().is_some_and(|owner| owner != ep) || self.sends.is_full() {
            self.ring();
        }
    }

    /// Whether all that `ep` has sent is acknowledged, or never will be.
    pub fn finish(&mut self, ep: Endpoint) -> bool {
        self.ring();
        if let Some(connection) = self.connections.get_mut(ep).filter(|connection| connection.unsignalled > 0)
        {
            self.sends.write_marker(connection);
            self.ring();
        }
        self.poll_all();
        self.reap_failed();
        self.connection(ep).is_none_or(|connection| connection.requests.is_empty())
    }

    /// Takes one batch of completions, and says how many there were.
    #[inline]
    pub fn poll(&mut self) -> usize {
        let mut buffer = [const { MaybeUninit::uninit() }; BATCH];
        let completions = self.completions.poll(&mut buffer);
        for completion in completions {
            match RequestName::unpack(completion.wr_id) {
                Some(name) => self.on_request(name, completion),
                None => self.on_receive(Segment(completion.wr_id as u32), completion),
            }
        }
        completions.len()
    }

    /// Empties the completion queue. That ends, since nothing is posted meanwhile.
    pub fn poll_all(&mut self) -> bool {
        std::iter::repeat_with(|| self.poll()).take_while(|count| *count > 0).count() > 0
    }

    #[inline(always)]
    fn on_request(&mut self, name: RequestName, completion: &ibv_wc) {
        // A queue pair that is draining may have had this endpoint's number.
        let Some(connection) =
            self.connections.get_mut(name.ep).filter(|it| it.number.0 == completion.qp_num)
        else {
            return;
        };
        if completion.status == IBV_WC_SUCCESS && !connection.has_erred {
            self.sends.retire(connection, name, true);
        } else {
            self.on_other_request(name, completion);
        }
    }

    /// A request has failed, or the write of a proof has ended.
    #[cold]
    fn on_other_request(&mut self, name: RequestName, completion: &ibv_wc) {
        let (error, status) = (self.failure(completion), completion.status);
        let Some(connection) = self.connections.get_mut(name.ep) else { return };
        let is_first = !std::mem::replace(&mut connection.has_erred, true);
        if status == IBV_WC_SUCCESS {
            if let Some(detour) =
                connection.detour.as_mut().filter(|it| matches!(it.stage, Stage::Proving(_)))
            {
                detour.stage = Stage::Answered;
                self.mailbox.call(name.ep);
            }
            return;
        }
        // A flush says nothing of the unsignalled requests before it.
        if is_first && status != IBV_WC_WR_FLUSH_ERR {
            self.sends.retire(connection, name, false);
        }
        self.interrupt(name.ep, error.clone());
        // That is reported only once the peer has shown that it lives, since the kernel takes a dying process's keys
        // away before its queue pairs.
        if is_first
            && OWN_FAULTS.contains(&status)
            && let Some(detour) = self.connections.get_mut(name.ep).and_then(|it| it.detour.as_mut())
        {
            detour.fault = Some(Fault { error, is_refusal: status == IBV_WC_REM_ACCESS_ERR });
        }
    }

    #[inline(always)]
    fn on_receive(&mut self, segment: Segment, completion: &ibv_wc) {
        let from = QpNumber(completion.qp_num);
        if completion.status != IBV_WC_SUCCESS {
            let concerned = self.connections.values().find(|it| it.number == from).map(|it| it.ep);
            if let Some(ep) = concerned {
                self.interrupt(ep, self.failure(completion));
            }
            return self.receives.recycle(segment);
        }
        let (envelope, len) = (Envelope::unpack(completion.imm_data), completion.byte_len as usize);
        let Some(connection) =
            self.connections.get_mut(envelope.to).filter(|connection| connection.number == from)
        else {
            return self.receives.recycle(segment);
        };
        if envelope.is_frame {
            connection
                .bypass
                .iter()
                .for_each(|it| it.take_frame(self.receives.shared.filled(segment, 0..len)));
            return self.receives.recycle(segment);
        }
        connection.note_received(envelope.credits);
        match connection.phase {
            Phase::Open => {}
            Phase::Connecting => connection.phase = Phase::Open,
            // Its end may have been reported already.
            Phase::Failed => return self.receives.recycle(segment),
        }
        if len == 0 {
            return self.receives.recycle(segment);
        }
        self.counters.received_bytes.add(len);
        self.receives.deliver(envelope.to, segment, len);
    }

    #[cold]
    fn failure(&self, completion: &ibv_wc) -> Error {
        let (status, meaning) = match completion.status {
            IBV_WC_RETRY_EXC_ERR => {
                (Status::EndpointTimeout, "; the peer is gone, or a link is down (see UCX_RC_TIMEOUT)")
            }
            IBV_WC_REM_ACCESS_ERR => {
                (Status::InvalidAddr, "; the key is wrong or stale, or does not cover the access")
            }
            _ => (Status::Io, ""),
        };
        let what = self.device.context.status_text(completion.status);
        status.because(format!("{} reports: {what}{meaning}", self.device.name))
    }

    /// Gives buffers back to the device and credits back to the peers, and posts what is staged.
    #[inline]
    pub fn settle(&mut self) {
        if let Err(error) = self.receives.replenish() {
            self.endpoints().into_iter().for_each(|ep| self.interrupt(ep, error.clone()));
            self.reap_failed();
        }
        self.ring();
        if !self.owing.is_empty() {
            self.pay_credits();
        }
        if !self.relaying.is_empty() {
            std::mem::take(&mut self.relaying).into_iter().for_each(|ep| self.relay(ep));
        }
    }

    pub fn pay_credits(&mut self) {
        self.ring();
        for index in (0..self.owing.len()).rev() {
            let Some(connection) = self.connections.get_mut(self.owing[index]) else { continue };
            if !connection.owes_much() || connection.error.is_some() || self.sends.write_credits(connection) {
                connection.owing = false;
                self.owing.swap_remove(index);
                self.ring();
            }
        }
    }

    /// Takes `ep`'s probe one step further, and says whether it has been answered. If it never is, `ep` fails.
    #[cold]
    pub fn probe(&mut self, ep: Endpoint, silence: impl FnOnce() -> Error) -> Result<bool> {
        // Read first, so that a pause of this process after the poll is not counted against the peer.
        let now = Instant::now();
        self.ring();
        self.poll_all();
        self.reap_failed();
        let connection = self.connections.get_mut(ep).ok_or(Status::NotConnected)?;
        if let Some(error) = &connection.error {
            return Err(error.clone());
        }
        match connection.probe.as_ref().map(|probe| probe.verdict(connection.heard(), now)) {
            Some(Verdict::Answered) => {
                connection.probe = None;
                return Ok(true);
            }
            Some(Verdict::Silent) => {
                let error = silence();
                self.fail(ep, error.clone());
                return Err(error);
            }
            Some(Verdict::WriteAgain) if connection.detour.is_some() => {
                connection.tell(&Record::Ask);
                connection.probe.iter_mut().for_each(|probe| probe.note_write(Instant::now()));
                self.watch(ep);
            }
            Some(Verdict::WriteAgain) => {
                self.sends.write_marker(connection);
                // With no room for a write, a request that will bring a completion serves as well.
                let is_asked = connection.requests.len() > connection.unsignalled;
                if let Some(probe) = connection.probe.as_mut().filter(|_| is_asked) {
                    probe.note_write(Instant::now());
                }
                self.ring();
            }
            Some(Verdict::Waiting) | None => {}
        }
        Ok(false)
    }

    /// Has the poller report a [`TICK`].
    pub fn tick_soon(&mut self) {
        if !std::mem::replace(&mut self.is_ticking, true) {
            self.timer.start(TICK_LENGTH);
        }
    }

    pub fn tick(&mut self) {
        self.timer.stop();
        self.is_ticking = false;
        self.draining.tick();
        while let Some(stopped) = self.draining.take_overdue() {
            self.destroy(stopped);
        }
        self.reap_failed();
        if self.draining.count() > 0 {
            self.tick_soon();
        }
    }

    /// Notes that a queue pair has flushed its last receive buffer.
    pub fn on_drained(&mut self, number: QpNumber) {
        if let Some(stopped) = self.draining.take(number) {
            self.destroy(stopped);
        } else if let Some((_, connection)) = self.connections.iter_mut().find(|(_, it)| it.number == number)
        {
            connection.is_drained = true;
            self.mailbox.call(connection.ep);
        }
    }

    fn destroy(&mut self, Stopped { pair, requests }: Stopped) {
        // Some providers discard a destroyed queue pair's completions, and its receive buffers with them.
        self.poll_all();
        drop(pair);
        self.poll_all();
        self.sends.reclaim(requests);
        self.counters.draining_pairs.set(self.draining.count());
    }

    /// Destroys the queue pair of a connection that goes on, and takes all that came through it.
    pub fn destroy_pair(&mut self, ep: Endpoint) {
        if let Some(pair) = self.connections.get_mut(ep).and_then(|connection| connection.pair.take()) {
            self.destroy(Stopped { pair, requests: VecDeque::new() });
        }
        if let Some(connection) = self.connections.get_mut(ep) {
            (connection.number, connection.has_erred) = (QpNumber::NONE, true);
        }
    }

    /// Stops `ep`'s queue pair, or the making of its next. With no bypass to go on by, [`Self::reap_failed`] ends it.
    #[cold]
    pub fn interrupt(&mut self, ep: Endpoint, cause: Error) {
        let Some(connection) = self.connections.get_mut(ep) else { return };
        if connection.bypass.is_none() || connection.phase != Phase::Open {
            return self.failing.push((ep, cause));
        }
        let draining = Stage::Draining(Instant::now() + TICK_LENGTH * draining::TICKS.into());
        match &mut connection.detour {
            Some(detour) => match detour.stage {
                Stage::Draining(_) | Stage::Halted | Stage::Idle | Stage::Resting(_) => return,
                _ => detour.stage = draining,
            },
            None => connection.begin_detour(draining, cause, &self.counters),
        }
        connection.pair.iter().for_each(|pair| pair.halt());
        self.mailbox.call(ep);
    }

    /// Ends `ep` at once. What has arrived is delivered before the error is.
    #[cold]
    pub fn fail(&mut self, ep: Endpoint, error: Error) {
        self.failing.push((ep, error));
        self.reap_failed();
    }

    #[cold]
    pub fn reap_failed(&mut self) {
        while !self.failing.is_empty() {
            let (ep, error) = self.failing.remove(0);
            let Some(connection) = self.connections.get_mut(ep).filter(|it| it.phase != Phase::Failed) else {
                continue;
            };
            let pair = connection.pair.take().inspect(|pair| pair.halt());
            self.poll_all();
            self.failing.retain(|(other, _)| *other != ep);
            self.handshaking.retain(|other| *other != ep);
            let Some(connection) = self.connections.get_mut(ep) else { continue };
            // Only destroying it is sure to make the device let go of a user's memory, and that cannot wait.
            let must_drain =
                connection.bypass.is_some() && !connection.is_drained && !connection.has_zero_copy_requests();
            let requests = self.sends.abandon(connection, &error);
            if let (Some(bypass), Some(_)) = (connection.bypass.take(), connection.detour.take()) {
                bypass.end();
            }
            if std::mem::take(&mut connection.is_rerouted) {
                self.rerouted.retain(|other| *other != ep);
            }
            connection.has_erred = true;
            connection.control.iter().for_each(|control| self.events.remove(&**control));
            (connection.phase, connection.error, connection.handshake) = (Phase::Failed, Some(error), None);
            self.ending.extend(connection.control.as_ref().map(|_| ep));
            match pair {
                Some(pair) if must_drain && self.draining.reserve() => {
                    self.draining.add(Stopped { pair, requests });
                    self.counters.draining_pairs.set(self.draining.count());
                    self.tick_soon();
                }
                Some(pair) => self.destroy(Stopped { pair, requests }),
                None => self.sends.reclaim(requests),
            }
        }
    }

    /// Whether a queue pair that has ended, or that we have given up, is about to be destroyed.
    pub fn is_making_room(&self) -> bool {
        let is_going = |it: &Connection| it.detour.as_ref().is_some_and(|detour| detour.was_idle);
        self.draining.count() > 0 || self.connections.values().any(|it| it.pair.is_some() && is_going(it))
    }

    /// Whether nothing would be lost with it.
    pub fn is_unused(&self) -> bool {
        self.connections.values().next().is_none() && self.sends.completed.is_empty()
    }

    pub fn close(&mut self, ep: Endpoint) {
        self.fail(ep, Status::Canceled.because("the connection was closed"));
        self.connections.remove(ep);
        self.receives.discard(ep);
        self.ending.retain(|other| *other != ep);
        self.owing.retain(|other| *other != ep);
    }
}

impl Drop for Pairs {
    fn drop(&mut self) {
        self.events.remove(&*self.completions);
        self.events.remove(&self.timer);
        self.counters.draining_pairs.set(0);
    }
}
