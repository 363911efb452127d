//! An interface's queue pairs and the queues that they share: posting, taking completions, and failing.
//!
//! Nothing here allocates, locks or calls the kernel while connections are healthy.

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
use super::device::Device;
use super::draining::{Draining, Stopped};
use super::probe::Verdict;
use super::queues::{BATCH, Completions, Segment};
use super::receive_queue::ReceiveQueue;
use super::refusal;
use super::send_queue::{RequestName, SendQueue};
use crate::sys::control::peer_gone;
use crate::sys::{Interest, Registrar, Token};
use crate::types::Endpoint;
use crate::types::endpoints::Endpoints;

/// The token of the completion queue. A control connection's is its endpoint.
pub const COMPLETIONS: Token = Token(1 << 32);
pub const TICK: Token = Token(4 << 32);
/// The time between two looks at what only time can settle.
const TICK_LENGTH: Duration = Duration::from_millis(100);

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
    /// Connections in [`Phase::Refused`].
    pub refusing: Vec<Endpoint>,
    /// Connections whose queue pairs have reported an error, and are still to be destroyed.
    pub failing: Vec<(Endpoint, Error)>,
    /// Connections whose end is still to be reported.
    pub ending: VecDeque<Endpoint>,
    timer: Timer,
    is_ticking: bool,
    pub counters: Arc<Counters>,
    pub events: Registrar,
    pub device: Arc<Device>,
}

impl Pairs {
    pub fn new(device: &Arc<Device>, counters: Arc<Counters>, events: Registrar) -> Result<Pairs> {
        let pairs = Pairs {
            connections: Endpoints::default(),
            draining: Draining::default(),
            receives: ReceiveQueue::new(device)?,
            sends: SendQueue::new(device, counters.clone())?,
            completions: Arc::new(Completions::new(device)?),
            owing: Vec::new(),
            handshaking: Vec::new(),
            refusing: Vec::new(),
            failing: Vec::new(),
            ending: VecDeque::new(),
            timer: Timer::new()?,
            is_ticking: false,
            counters,
            events,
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
        if let Some(connection) = self.sends.owner().and_then(|ep| self.connections.get_mut(ep))
            && let Err(error) = self.sends.ring(connection)
        {
            let ep = connection.ep;
            self.fail(ep, error);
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
        self.resolve_refusals();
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
        let is_open = |it: &&mut Connection| it.number.0 == completion.qp_num && !it.has_erred;
        let Some(connection) = self.connections.get_mut(name.ep).filter(is_open) else { return };
        // A flush says nothing of the unsignalled requests before it.
        if completion.status != IBV_WC_WR_FLUSH_ERR {
            self.sends.retire(connection, name, completion.status == IBV_WC_SUCCESS);
        }
        if completion.status != IBV_WC_SUCCESS {
            connection.has_erred = true;
            let is_refusal = matches!(completion.status, IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR);
            let error = self.failure(completion);
            match self
                .connections
                .get_mut(name.ep)
                .filter(|c| is_refusal && c.control.is_some() && !c.has_lost_socket && c.pair.is_some())
            {
                Some(connection) => {
                    (connection.phase, connection.refusal) =
                        (Phase::Refused, Some((error, Instant::now() + refusal::LAG)));
                    self.refusing.push(name.ep);
                }
                None => self.failing.push((name.ep, error)),
            }
        }
    }

    #[inline(always)]
    fn on_receive(&mut self, segment: Segment, completion: &ibv_wc) {
        let from = QpNumber(completion.qp_num);
        if completion.status != IBV_WC_SUCCESS {
            let concerned = self
                .connections
                .iter_mut()
                .find(|(_, connection)| connection.number == from && connection.phase != Phase::Refused)
                .map(|(ep, _)| ep);
            self.failing.extend(concerned.zip(Some(self.failure(completion))));
            return self.receives.recycle(segment);
        }
        let envelope = Envelope::unpack(completion.imm_data);
        let Some(connection) =
            self.connections.get_mut(envelope.to).filter(|connection| connection.number == from)
        else {
            return self.receives.recycle(segment);
        };
        connection.credits = connection.credits.saturating_add(envelope.credits);
        match connection.phase {
            Phase::Open | Phase::Refused => {}
            Phase::Connecting => connection.phase = Phase::Open,
            // Its end may have been reported already.
            Phase::Failed => return self.receives.recycle(segment),
        }
        match completion.byte_len as usize {
            0 => self.receives.recycle(segment),
            len => {
                self.counters.received_bytes.add(len);
                self.receives.deliver(envelope.to, segment, len);
            }
        }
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
            self.endpoints().into_iter().for_each(|ep| self.fail(ep, error.clone()));
        }
        self.ring();
        if !self.owing.is_empty() {
            self.pay_credits();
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
        match connection.probe.as_ref().map(|probe| probe.verdict(connection.retired(), now)) {
            Some(Verdict::Answered) => {
                connection.probe = None;
                return Ok(true);
            }
            Some(Verdict::Silent) => {
                let error = silence();
                self.fail(ep, error.clone());
                return Err(error);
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

    /// Ends the connections whose peers, having refused a request, have since spoken, hung up, or stayed for long enough.
    #[cold]
    pub fn resolve_refusals(&mut self) {
        for &ep in &self.refusing {
            let Some(Connection { refusal, control: Some(control), .. }) = self.connections.get_mut(ep)
            else {
                continue;
            };
            let has_died = refusal::has_died(control);
            if let Some((error, _)) =
                refusal.take_if(|(_, until)| has_died.is_some() || *until <= Instant::now())
            {
                self.failing.push((ep, if has_died == Some(true) { peer_gone() } else { error }));
            }
        }
        self.reap_failed();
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
            let Some(pair) = self.connections.get_mut(ep).and_then(|connection| connection.pair.take())
            else {
                continue;
            };
            pair.halt();
            self.poll_all();
            self.failing.retain(|(other, _)| *other != ep);
            self.handshaking.retain(|other| *other != ep);
            self.refusing.retain(|other| *other != ep);
            let Some(connection) = self.connections.get_mut(ep) else { continue };
            // A refusal came first, and names the cause more exactly.
            let error = connection.refusal.take().map_or(error, |(refusal, _)| refusal);
            // Only destroying it is sure to make the device let go of a user's memory, and that cannot wait.
            let must_drain = connection.control.is_some()
                && !connection.is_drained
                && !connection.has_zero_copy_requests();
            let stopped = Stopped { pair, requests: self.sends.abandon(connection, &error) };
            connection.has_erred = true;
            connection.control.iter().for_each(|control| self.events.remove(&**control));
            (connection.phase, connection.error, connection.handshake) = (Phase::Failed, Some(error), None);
            self.ending.extend(connection.control.as_ref().map(|_| ep));
            if must_drain && self.draining.reserve() {
                self.draining.add(stopped);
                self.counters.draining_pairs.set(self.draining.count());
                self.tick_soon();
            } else {
                self.destroy(stopped);
            }
        }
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
