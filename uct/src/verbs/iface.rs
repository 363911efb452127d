//! The verbs interface: one completion queue and one receive queue, shared by a worker's connections.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::config::Value;
use rucx_ucs::{Result, Status};
use zerocopy::IntoBytes;

use super::adapter::Adapter;
use super::connection::{Connection, Phase, SocketState};
use super::detour::Stage;
use super::liveness::{Liveness, ended_in_outage};
use super::pairs::{COMPLETIONS, Pairs, TICK};
use super::probe::Probe;
use super::recovery::Recovery;
use super::traffic::Traffic;
use super::wireup::{MAILBOX, MANAGER, Wireup};
use crate::api::{Am, Cma, Iface, Map, Rma};
use crate::sys::{Control, Ready, Registrar};
use crate::types::{
    Backlog, Bond, Bytes, BytesMut, Completion, Endpoint, Header, Health, IfaceAttr, Link, Method, Offer,
    Packet, PeerToken, Polled, Posted, RailIndex, Role, Sent, Seq, SocketName, Target, TransferToken, Work,
};

/// How long an interface that is dropped waits for its last sends to be acknowledged.
const LINGER: Duration = Duration::from_secs(1);

/// An interface that is in use. The handshakes in `traffic` are dropped before their manager in `wireup`.
struct Live {
    traffic: Traffic,
    wireup: Wireup,
    liveness: Liveness,
    recovery: Recovery,
}

impl Live {
    fn new(adapter: &Adapter, events: &Registrar) -> Result<Live> {
        let mailbox = adapter.events.subscribe(&adapter.device)?;
        let pairs = Pairs::new(&adapter.device, adapter.counters.claim(), events.clone(), mailbox.clone())?;
        let wireup = Wireup::new(mailbox, events.clone())?;
        Ok(Live {
            recovery: Recovery::new(&pairs),
            traffic: Traffic::new(pairs),
            wireup,
            liveness: Liveness::new(adapter.partition_timeout.duration()),
        })
    }
}

pub struct VerbsIface {
    /// Made by the first offer, so that a worker pins nothing for a device that it does not use.
    live: Option<Live>,
    attr: IfaceAttr,
    adapter: Arc<Adapter>,
    events: Registrar,
}

impl VerbsIface {
    pub fn new(adapter: Arc<Adapter>, events: Registrar) -> VerbsIface {
        VerbsIface { live: None, attr: adapter.typical_attr(), adapter, events }
    }

    #[inline(always)]
    fn traffic(&mut self) -> Option<&mut Traffic> {
        Some(&mut self.live.as_mut()?.traffic)
    }

    #[inline(always)]
    fn pairs(&mut self) -> Option<&mut Pairs> {
        Some(&mut self.traffic()?.pairs)
    }

    fn connection(&self, ep: Endpoint) -> Option<&Connection> {
        self.live.as_ref()?.traffic.pairs.connection(ep)
    }
}

impl Iface for VerbsIface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn bytes_held(&self) -> usize {
        let tuning = &self.adapter.device.tuning;
        self.live.as_ref().map_or(0, |_| (tuning.send_buffers + tuning.receive_queue) * tuning.segment)
    }

    fn offer(
        &mut self,
        role: Role,
        peer: PeerToken,
        called_by: Option<&Control>,
    ) -> Result<(Endpoint, Offer)> {
        let Live { traffic, wireup, .. } = match &mut self.live {
            Some(live) => live,
            none => none.insert(
                Live::new(&self.adapter, &self.events)
                    .inspect_err(|error| self.adapter.report_unusable(error))?,
            ),
        };
        let ours = wireup.open(&mut traffic.pairs, role, peer, called_by.and_then(Control::addresses))?;
        Ok((ours.endpoint(), Offer { bytes: ours.as_bytes().to_vec(), fds: Vec::new() }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link> {
        let Live { traffic, wireup, liveness, .. } = self.live.as_mut().ok_or(Status::InvalidParam)?;
        let (inline, bandwidth) = wireup.connect(&mut traffic.pairs, ep, &theirs.bytes, control)?;
        if let Some(control) = control {
            liveness.watch(control);
        }
        let attr = self.adapter.attr(inline, bandwidth, self.attr.distance);
        Ok(Link { device: self.adapter.device.port_name(), attr })
    }

    fn close(&mut self, ep: Endpoint) {
        if let Some(Live { traffic, liveness, .. }) = &mut self.live {
            traffic.pairs.close(ep);
            liveness.forget(ep);
        }
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        self.connection(ep).is_some_and(|connection| {
            let may_live = |control: &Control| {
                connection.socket != SocketState::Shared || control.is_open() || ended_in_outage(control)
            };
            connection.phase != Phase::Failed && connection.control.as_deref().is_none_or(may_live)
        })
    }

    fn health(&self, ep: Endpoint) -> Health {
        match self.connection(ep).filter(|connection| connection.phase != Phase::Failed) {
            // Only a request brings back a queue pair that was given up.
            Some(Connection { detour: Some(detour), .. }) if !matches!(detour.stage, Stage::Idle) => {
                Health::Rerouted
            }
            Some(_) => Health::Sound,
            None => Health::Ended,
        }
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }

    fn map(&self) -> Option<&dyn Map> {
        None
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        None
    }
}

impl Am for VerbsIface {
    fn send_short(&mut self, data: Bytes<'_>, word: u64, ep: Endpoint, kind: u8) -> bool {
        self.traffic().is_some_and(|traffic| traffic.write_short(ep, kind, word, data))
    }

    fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Bytes<'_>],
        total: usize,
        _: Method,
    ) -> Option<Sent> {
        self.traffic()?.write(ep, Some((header, total)), parts)
    }

    fn send_more(&mut self, ep: Endpoint, parts: &[Bytes<'_>], _: Method) -> Option<Sent> {
        self.traffic()?.write(ep, None, parts)
    }

    fn poll(&mut self, out: &mut [Packet]) -> Polled {
        self.traffic().map_or(Polled::NOTHING, |traffic| traffic.receive(out))
    }

    fn can_leave_rest(&self) -> bool {
        false
    }

    fn recv_into(&mut self, _: Endpoint, _: &[BytesMut<'_>]) -> usize {
        0
    }

    fn expect_reply(&mut self) {}

    fn push(&mut self) {
        if let Some(pairs) = self.pairs() {
            pairs.ring();
        }
    }

    fn flushed(&self, ep: Endpoint) -> Seq {
        self.connection(ep).map_or(Seq(0), |connection| connection.posted)
    }

    fn backlog(&mut self, ep: Endpoint) -> Backlog {
        let connection = self.connection(ep).filter(|it| !it.requests.is_empty());
        Backlog {
            // No device has what waits on a detour, so it would end with this process.
            is_backed_up: connection.is_some_and(|it| it.detour.is_some()),
            bytes_at_risk: connection.map_or(0, |it| it.requests.len() * it.theirs.segment.get() as usize),
        }
    }

    fn finish(&mut self, ep: Endpoint) -> bool {
        self.is_idle(ep)
    }

    fn on_ready(&mut self, ready: Ready) {
        let Some(Live { traffic: Traffic { pairs, .. }, wireup, liveness, recovery }) = &mut self.live else {
            return;
        };
        match ready.token {
            COMPLETIONS => pairs.completions.clear_wakes(),
            MAILBOX => {
                wireup.read_mailbox(pairs);
                recovery.answer_calls(pairs);
            }
            MANAGER => wireup.advance_handshakes(pairs),
            TICK => {
                pairs.tick();
                recovery.tick(pairs);
                liveness.tick(pairs);
            }
            control => liveness.hear(pairs, recovery, Endpoint(control.0 as u32)),
        }
    }

    fn needs_events(&self) -> bool {
        let pairs = self.live.as_ref().map(|live| &live.traffic.pairs);
        pairs.is_some_and(|pairs| !pairs.handshaking.is_empty() || !pairs.rerouted.is_empty())
    }

    fn unwatch(&mut self) -> bool {
        false
    }

    fn arm(&mut self) -> bool {
        self.traffic().is_none_or(Traffic::arm)
    }

    fn wake_peer(&mut self, ep: Endpoint) -> bool {
        self.live.as_mut().is_some_and(|live| live.liveness.wake_peer(&mut live.traffic.pairs, ep))
    }
}

impl Rma for VerbsIface {
    unsafe fn post(
        &mut self,
        ep: Endpoint,
        work: Work<'_>,
        at: Target,
        token: TransferToken,
    ) -> Result<Posted> {
        let Traffic { pairs, refused, .. } = self.traffic().ok_or(Status::NotConnected)?;
        pairs.turn_to(ep);
        let connection = pairs.connections.get_mut(ep).ok_or(Status::NotConnected)?;
        if let Some(error) = &connection.error {
            return Err(error.clone());
        }
        // SAFETY: the caller's promise.
        let posted = unsafe { pairs.sends.transfer(connection, work, at, token) }?;
        *refused |= posted == Posted::NoRoom;
        Ok(posted)
    }

    fn completed(&mut self) -> Option<Completion> {
        self.pairs()?.sends.completed.pop_front()
    }

    fn is_idle(&mut self, ep: Endpoint) -> bool {
        self.pairs().is_none_or(|pairs| pairs.finish(ep))
    }

    fn cancel(&mut self, ep: Endpoint) {
        if let Some(pairs) = self.pairs() {
            pairs.fail(
                ep,
                Status::EndpointTimeout
                    .because("its device did not finish a transfer that had been cancelled"),
            );
        }
    }

    fn catch_up(&mut self) {
        if let Some(pairs) = self.pairs()
            && pairs.poll_all()
        {
            pairs.reap_failed();
        }
    }

    fn prove(&mut self, ep: Endpoint) -> Result<bool> {
        let patience = self.adapter.device.tuning.proof_timeout;
        let pairs = self.pairs().ok_or(Status::NotConnected)?;
        let connection = pairs.connections.get_mut(ep).ok_or(Status::NotConnected)?;
        let heard = connection.heard();
        connection.probe.get_or_insert_with(|| Probe::new(heard, patience.duration()));
        pairs.probe(ep, || {
            Status::Unreachable.because(format!("no answer within UCX_RC_PROOF_TIMEOUT={}", patience.print()))
        })
    }

    fn carry_messages(&mut self, ep: Endpoint, control: &Arc<Control>) -> Result<Bond> {
        let Live { traffic, wireup, liveness, .. } = self.live.as_mut().ok_or(Status::InvalidParam)?;
        wireup.carry_messages(&mut traffic.pairs, ep, control).inspect(|_| liveness.watch(control))
    }

    fn join(&mut self, ep: Endpoint, bond: &Bond, rail: RailIndex) {
        if let Some(Live { traffic, wireup, .. }) = &mut self.live {
            wireup.join(&mut traffic.pairs, ep, bond, rail);
        }
    }

    fn next_lost_socket(&mut self) -> Option<(PeerToken, SocketName)> {
        let Live { traffic, liveness, .. } = self.live.as_mut()?;
        liveness.next_lost_socket(&traffic.pairs)
    }

    fn renew_socket(&mut self, name: &SocketName, control: &Arc<Control>) -> Result<()> {
        let Live { traffic, liveness, .. } = self.live.as_mut().ok_or(Status::NotConnected)?;
        liveness.renew_socket(&mut traffic.pairs, name, control)
    }

    fn release_if_unused(&mut self) {
        self.live.take_if(|live| live.traffic.pairs.is_unused());
    }
}

impl Drop for VerbsIface {
    fn drop(&mut self) {
        if self.adapter.device.context.handle.is_inherited() {
            // Its buffers are not mapped in a forked child, where something else may have their addresses.
            return std::mem::forget(self.live.take());
        }
        let Some(Live { traffic: Traffic { pairs, .. }, liveness, recovery, .. }) = &mut self.live else {
            return;
        };
        let deadline = Instant::now() + LINGER;
        for ep in pairs.endpoints() {
            while !pairs.finish(ep) && Instant::now() < deadline {
                liveness.hear(pairs, recovery, ep);
                recovery.serve(pairs, ep);
                std::thread::yield_now();
            }
            pairs.close(ep);
        }
    }
}
