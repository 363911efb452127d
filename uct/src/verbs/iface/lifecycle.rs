//! How connections begin and end.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::cost::Bandwidth;
use rucx_ucs::{Error, Result, Status};

use crate::control::peer_gone;
use crate::endpoints::Endpoints;
use crate::verbs::address::{Address, MAX_ENDPOINTS};
use crate::verbs::connection::{Connection, Phase};
use crate::verbs::device::Device;
use crate::verbs::domain::VerbsDomain;
use crate::verbs::events::{Alarm, Casualty};
use crate::verbs::inbox::Inbox;
use crate::verbs::manager::{Handshake, Manager};
use crate::verbs::outbox::Outbox;
use crate::verbs::queues::{Completions, QueuePair, Route};
use crate::verbs::refusal;
use crate::verbs::tally::Tally;
use crate::{Control, Endpoint, Interest, PeerToken, Registrar, Role, Token};

// A control connection's token is its endpoint.
pub const COMPLETIONS: Token = Token(1 << 32);
pub const ALARM: Token = Token(2 << 32);
pub const MANAGER: Token = Token(3 << 32);

/// An interface that is in use. Fields drop in the order needed.
pub struct Live {
    pub(super) connections: Endpoints<Connection>,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) completions: Completions,
    /// Connections that owe their peers a message of credits.
    pub(super) owing: Vec<Endpoint>,
    /// Connections whose queue pairs have reported an error, and are still to be destroyed.
    pub(super) failing: Vec<(Endpoint, Error)>,
    /// Connections in [`Phase::Refused`].
    pub(super) refusing: Vec<Endpoint>,
    /// Connections whose end is still to be reported.
    pub(super) ending: VecDeque<Endpoint>,
    pub(super) round: u64,
    pub(super) in_round: bool,
    /// Whether a sender has been refused in this round.
    pub(super) refused: bool,
    pub(super) tally: Arc<Tally>,
    /// Connections that wait for rdma_cm.
    handshaking: Vec<Endpoint>,
    manager: Option<Manager>,
    alarm: Arc<Alarm>,
    events: Registrar,
    pub(super) device: Arc<Device>,
}

impl Live {
    pub fn new(domain: &VerbsDomain, events: Registrar) -> Result<Live> {
        let (device, tally) = (&domain.device, domain.tallies.claim());
        let live = Live {
            connections: Endpoints::default(),
            inbox: Inbox::new(device)?,
            outbox: Outbox::new(device, tally.clone())?,
            completions: Completions::new(device)?,
            owing: Vec::new(),
            failing: Vec::new(),
            refusing: Vec::new(),
            ending: VecDeque::new(),
            round: 1,
            in_round: false,
            refused: false,
            tally,
            handshaking: Vec::new(),
            manager: None,
            alarm: domain.events.subscribe(device)?,
            events,
            device: device.clone(),
        };
        live.events.add(&live.completions, COMPLETIONS, Interest::Read)?;
        live.events.add(&*live.alarm, ALARM, Interest::Read)?;
        Ok(live)
    }

    pub fn connection(&self, ep: Endpoint) -> Option<&Connection> {
        self.connections.get(ep)
    }

    pub fn endpoints(&mut self) -> Vec<Endpoint> {
        self.connections.iter_mut().map(|(ep, _)| ep).collect()
    }

    /// Makes half a connection. With `sockets`, it is offered through rdma_cm if the first is on this port.
    pub fn open(
        &mut self,
        role: Role,
        peer: PeerToken,
        sockets: Option<(SocketAddr, SocketAddr)>,
    ) -> Result<Address> {
        let ep = self.connections.next();
        if ep.0 > MAX_ENDPOINTS {
            return Err(Status::ExceedsLimit
                .because(format!("a worker has {MAX_ENDPOINTS} connections on one device")));
        }
        // SAFETY: `connections` is the first field to be dropped.
        let pair = unsafe { QueuePair::new(&self.device, &self.completions, &self.inbox.queue) }?;
        let mut ours = Address::ours(&self.device, pair.number, ep);
        let handshake = sockets.and_then(|(local, remote)| {
            self.begin_handshake(ep, role, local, remote)
                .inspect_err(|why| rucx_ucs::debug!("connecting without rdma_cm: {why}"))
                .ok()
        });
        ours.managed_port = handshake.as_ref().map_or(0, |handshake| handshake.port).into();
        let connection = Connection::new(peer, role, pair, ours, self.device.tuning.send_queue)?;
        self.connections.insert(Connection { handshake, ..connection });
        Ok(ours)
    }

    fn begin_handshake(
        &mut self,
        ep: Endpoint,
        role: Role,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<Handshake> {
        let manager = match &mut self.manager {
            Some(manager) => manager,
            none => {
                let manager = Manager::new()?;
                self.events.add(&manager, MANAGER, Interest::Read)?;
                none.insert(manager)
            }
        };
        manager.begin(&self.device, ep, role, local.ip(), remote.ip())
    }

    /// Completes `ep`, and says how much it takes inline and how fast its slower port is.
    pub fn connect(
        &mut self,
        ep: Endpoint,
        offer: &[u8],
        control: Option<&Arc<Control>>,
    ) -> Result<(usize, Bandwidth)> {
        let connection = self.connections.get_mut(ep).ok_or(Status::InvalidParam)?;
        let pair = connection.pair.as_ref().ok_or(Status::NotConnected)?;
        let (ours, theirs) = (connection.ours, connection.ours.answer(offer)?);
        let link = (pair.inline, Bandwidth(ours.bandwidth().0.min(theirs.bandwidth().0)));
        connection.theirs = theirs;
        connection.handshake.take_if(|_| theirs.managed_port.get() == 0);
        match &connection.handshake {
            None => pair.connect(&self.device, Route::between(&self.device, &ours, &theirs), &theirs)?,
            Some(handshake) if connection.role == Role::Dialer => handshake.dial(&theirs)?,
            Some(_) => {}
        }
        if let Some(control) = control {
            self.events.add(&**control, Token(ep.0.into()), Interest::Read)?;
            connection.control = Some(control.clone());
        }
        match connection.handshake {
            None => self.connected(ep),
            Some(_) => self.handshaking.push(ep),
        }
        Ok(link)
    }

    /// The dialer's queue pair is the second to be ready, and tells the acceptor so with its credits.
    fn connected(&mut self, ep: Endpoint) {
        self.tally.connections.add(1);
        let Some(connection) = self.connections.get_mut(ep) else { return };
        if connection.control.is_none() {
            // It only posts, so the device's own retries cover the wait, and its error a peer that never connects.
            connection.phase = Phase::Open;
        } else if connection.role == Role::Dialer {
            connection.phase = Phase::Open;
            connection.credits = connection.theirs.window.get();
            (connection.owed, connection.owing) = (connection.ours.window.get(), true);
            self.owing.push(ep);
            self.pay_credits();
        }
    }

    pub fn has_handshakes(&self) -> bool {
        !self.handshaking.is_empty()
    }

    pub fn advance_handshakes(&mut self) {
        while let Some(event) = self.manager.as_ref().and_then(Manager::next_event) {
            let ep = event.ep;
            let Some(Connection { handshake: Some(handshake), pair: Some(pair), theirs, .. }) =
                self.connections.get_mut(ep)
            else {
                continue;
            };
            match handshake.advance(event, &self.device, pair, theirs) {
                Err(error) => self.fail(ep, error),
                Ok(()) if handshake.is_done && self.handshaking.contains(&ep) => {
                    self.handshaking.retain(|other| *other != ep);
                    self.tally.connections_by_rdma_cm.add(1);
                    self.connected(ep);
                }
                Ok(()) => {}
            }
        }
    }

    /// Reads `ep`'s control connection, which carries only wake-ups and the peer's end.
    pub fn hear(&mut self, ep: Endpoint) {
        // A completion that names the cause more exactly comes first.
        if self.poll_all() {
            self.bury();
        }
        if self.refusing.contains(&ep) {
            return self.resolve_refusals();
        }
        let control = self.connection(ep).and_then(|connection| connection.control.as_ref());
        if let Some(Err(error)) = control.map(|control| control.clear_wakes()) {
            self.fail(ep, error);
        }
    }

    /// Ends the connections whose peers, having refused a request, have since spoken, hung up, or stayed for long enough.
    #[cold]
    pub(super) fn resolve_refusals(&mut self) {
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
        self.bury();
    }

    pub fn answer_alarm(&mut self) {
        let shared = [
            Casualty::Device,
            Casualty::Completions(self.completions.queue.raw()),
            Casualty::Receives(self.inbox.queue.raw()),
        ];
        for (casualty, error) in self.alarm.take() {
            for (ep, connection) in self.connections.iter_mut() {
                if shared.contains(&casualty) || casualty == Casualty::Connection(connection.number) {
                    connection.control.iter().for_each(|control| refusal::own_up(control));
                    self.failing.push((ep, error.clone()));
                }
            }
        }
        // A completion that names the cause more exactly comes first.
        let alarmed = std::mem::take(&mut self.failing);
        self.poll_all();
        self.failing.extend(alarmed);
        self.bury();
    }

    /// Ends `ep` at once. What has arrived is delivered before the error is.
    #[cold]
    pub(super) fn fail(&mut self, ep: Endpoint, error: Error) {
        self.failing.push((ep, error));
        self.bury();
    }

    #[cold]
    pub(super) fn bury(&mut self) {
        while !self.failing.is_empty() {
            let (ep, error) = self.failing.remove(0);
            let Some(pair) = self.connections.get_mut(ep).and_then(|connection| connection.pair.take())
            else {
                continue;
            };
            // Some providers discard a destroyed queue pair's completions, and its receive buffers with them.
            pair.halt();
            self.poll_all();
            drop(pair);
            self.poll_all();
            self.failing.retain(|(other, _)| *other != ep);
            self.handshaking.retain(|other| *other != ep);
            self.refusing.retain(|other| *other != ep);
            let Some(connection) = self.connections.get_mut(ep) else { continue };
            // A refusal came first, and names the cause more exactly.
            let error = connection.refusal.take().map_or(error, |(refusal, _)| refusal);
            self.outbox.abandon(connection, &error);
            connection.control.iter().for_each(|control| self.events.remove(&**control));
            (connection.phase, connection.error, connection.handshake) = (Phase::Failed, Some(error), None);
            self.ending.extend(connection.control.as_ref().map(|_| ep));
        }
    }

    pub fn close(&mut self, ep: Endpoint) {
        self.fail(ep, Status::Canceled.because("the connection was closed"));
        self.connections.remove(ep);
        self.inbox.discard(ep);
        self.ending.retain(|other| *other != ep);
        self.owing.retain(|other| *other != ep);
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.events.remove(&self.completions);
        self.events.remove(&*self.alarm);
        self.manager.iter().for_each(|manager| self.events.remove(manager));
    }
}
