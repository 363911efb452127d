//! The verbs interface: one completion queue and one receive queue, shared by a worker's connections.
#![allow(unsafe_code)]

mod lifecycle;
mod traffic;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Result, Status};
use zerocopy::IntoBytes;

use self::lifecycle::{ALARM, COMPLETIONS, Live, MANAGER};
use super::connection::Phase;
use super::domain::VerbsDomain;
use crate::{
    Am, Backlog, Bytes, BytesMut, Cma, Completion, Control, Endpoint, Header, Iface, IfaceAttr, Link, Map,
    MemoryDomain, Method, Offer, Packet, PeerToken, Polled, Posted, Ready, Registrar, Rma, Role, Sent, Seq,
    Target, TransferToken, Work,
};

/// How long an interface that is dropped waits for its last sends to be acknowledged.
const LINGER: Duration = Duration::from_secs(1);

pub struct VerbsIface {
    /// Made by the first offer, so that a worker pins nothing for a device that it does not use.
    live: Option<Live>,
    attr: IfaceAttr,
    domain: Arc<VerbsDomain>,
    events: Registrar,
}

impl VerbsIface {
    pub fn new(domain: Arc<VerbsDomain>, events: Registrar) -> VerbsIface {
        VerbsIface { live: None, attr: domain.iface_attr(), domain, events }
    }
}

impl Iface for VerbsIface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn bytes_held(&self) -> usize {
        let tuning = &self.domain.device.tuning;
        self.live.as_ref().map_or(0, |_| (tuning.send_buffers + tuning.receive_queue) * tuning.segment)
    }

    fn offer(
        &mut self,
        role: Role,
        peer: PeerToken,
        called_by: Option<&Control>,
    ) -> Result<(Endpoint, Offer)> {
        let live = match &mut self.live {
            Some(live) => live,
            none => none.insert(
                Live::new(&self.domain, self.events.clone())
                    .inspect_err(|error| self.domain.report_unusable(error))?,
            ),
        };
        let ours = live.open(role, peer, called_by.and_then(Control::addresses))?;
        Ok((ours.endpoint(), Offer { bytes: ours.as_bytes().to_vec(), fds: Vec::new() }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link> {
        let live = self.live.as_mut().ok_or(Status::InvalidParam)?;
        let (inline, bandwidth) = live.connect(ep, &theirs.bytes, control)?;
        if let Some(control) = control.filter(|control| control.addresses().is_some()) {
            crate::tcp::liveness::keep_alive(control, self.domain.partition_timeout.duration());
        }
        Ok(Link { device: self.domain.device.port_name(), attr: self.domain.attr(inline, bandwidth) })
    }

    fn close(&mut self, ep: Endpoint) {
        self.live.iter_mut().for_each(|live| live.close(ep));
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        self.live.as_ref().and_then(|live| live.connection(ep)).is_some_and(|connection| {
            connection.phase != Phase::Failed
                && connection.control.as_ref().is_none_or(|control| control.is_open())
        })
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
    fn send_short(&mut self, ep: Endpoint, kind: u8, word: u64, data: Bytes<'_>) -> bool {
        self.live.as_mut().is_some_and(|live| live.write_short(ep, kind, word, data))
    }

    fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Bytes<'_>],
        total: usize,
        _: Method,
    ) -> Option<Sent> {
        self.live.as_mut()?.write(ep, Some((header, total)), parts)
    }

    fn send_more(&mut self, ep: Endpoint, parts: &[Bytes<'_>], _: Method) -> Option<Sent> {
        self.live.as_mut()?.write(ep, None, parts)
    }

    fn push(&mut self) {
        self.live.iter_mut().for_each(Live::ring);
    }

    fn flushed(&self, ep: Endpoint) -> Seq {
        self.live.as_ref().and_then(|live| live.connection(ep)).map_or(Seq(0), |connection| connection.posted)
    }

    fn finish(&mut self, ep: Endpoint) -> bool {
        self.live.as_mut().is_none_or(|live| live.finish(ep))
    }

    fn backlog(&mut self, ep: Endpoint) -> Backlog {
        let connection = self.live.as_ref().and_then(|live| live.connection(ep));
        let bytes_at_risk = connection
            .map_or(0, |connection| connection.requests.len() * connection.theirs.segment.get() as usize);
        Backlog { is_backed_up: false, bytes_at_risk }
    }

    fn poll(&mut self, out: &mut [Packet]) -> Polled {
        self.live.as_mut().map_or(Polled::NOTHING, |live| live.receive(out))
    }

    fn recv_into(&mut self, _: Endpoint, _: &[BytesMut<'_>]) -> usize {
        0
    }

    fn unwatch(&mut self) -> bool {
        false
    }

    fn on_ready(&mut self, ready: Ready) {
        let Some(live) = &mut self.live else { return };
        match ready.token {
            COMPLETIONS => live.clear_wakes(),
            ALARM => live.answer_alarm(),
            MANAGER => live.advance_handshakes(),
            control => live.hear(Endpoint(control.0 as u32)),
        }
    }

    fn needs_events(&self) -> bool {
        self.live.as_ref().is_some_and(Live::has_handshakes)
    }

    fn arm(&mut self) -> bool {
        self.live.as_mut().is_none_or(Live::arm)
    }

    fn wake_peer(&mut self, ep: Endpoint) -> bool {
        self.live.as_mut().is_some_and(|live| live.nudge(ep, self.domain.partition_timeout.duration()))
    }
}

impl Rma for VerbsIface {
    unsafe fn post(&mut self, ep: Endpoint, work: Work, at: Target, token: TransferToken) -> Result<Posted> {
        // SAFETY: the caller's promise.
        unsafe { self.live.as_mut().ok_or(Status::NotConnected)?.post(ep, work, at, token) }
    }

    fn is_idle(&mut self, ep: Endpoint) -> bool {
        self.finish(ep)
    }

    fn cancel(&mut self, ep: Endpoint) {
        let cause =
            Status::EndpointTimeout.because("its device did not finish a transfer that had been cancelled");
        self.live.iter_mut().for_each(|live| live.fail(ep, cause.clone()));
    }

    fn catch_up(&mut self) {
        if let Some(live) = &mut self.live
            && live.poll_all()
        {
            live.bury();
        }
    }

    fn completed(&mut self) -> Option<Completion> {
        self.live.as_mut()?.completed()
    }
}

impl Drop for VerbsIface {
    fn drop(&mut self) {
        if self.domain.device.context.is_inherited() {
            // Its buffers are not mapped in a forked child, where something else may have their addresses.
            return std::mem::forget(self.live.take());
        }
        let Some(live) = &mut self.live else { return };
        let deadline = Instant::now() + LINGER;
        for ep in live.endpoints() {
            while !live.finish(ep) && Instant::now() < deadline {
                live.hear(ep);
                std::thread::yield_now();
            }
            live.close(ep);
        }
    }
}
