//! How connections begin, and how the device's events reach them.

use std::net::SocketAddr;
use std::sync::Arc;

use rucx_ucs::cost::Bandwidth;
use rucx_ucs::{Result, Status};

use super::address::{Address, MAX_ENDPOINTS};
use super::bypass::Bypass;
use super::connection::{Connection, Phase};
use super::context::Failed;
use super::events::Mailbox;
use super::manager::{Handshake, Manager};
use super::pairs::Pairs;
use super::queues::Route;
use super::shortage;
use crate::sys::{Control, Interest, Registrar, Token};
use crate::types::{Bond, Endpoint, PeerToken, RailIndex, Role};

pub const MAILBOX: Token = Token(2 << 32);
pub const MANAGER: Token = Token(3 << 32);

pub struct Wireup {
    manager: Option<Manager>,
    mailbox: Arc<Mailbox>,
    events: Registrar,
}

impl Wireup {
    pub fn new(mailbox: Arc<Mailbox>, events: Registrar) -> Result<Wireup> {
        events.add(&*mailbox, MAILBOX, Interest::Read)?;
        Ok(Wireup { manager: None, mailbox, events })
    }

    /// Makes half a connection. With `sockets`, it is offered through rdma_cm if the first is on this port.
    pub fn open(
        &mut self,
        pairs: &mut Pairs,
        role: Role,
        peer: PeerToken,
        sockets: Option<(SocketAddr, SocketAddr)>,
    ) -> Result<Address> {
        let ep = pairs.connections.next();
        if ep.0 > MAX_ENDPOINTS {
            return Err(Status::ExceedsLimit
                .because(format!("a worker has {MAX_ENDPOINTS} connections on one device")));
        }
        let lid = pairs.device.port_now()?.lid;
        let pair = shortage::new_pair(pairs)?;
        let mut ours = Address::ours(&pairs.device, lid, pair.number, ep);
        let handshake = sockets.and_then(|(local, remote)| {
            self.begin_handshake(pairs, ep, role, local, remote)
                .inspect_err(|why| rucx_ucs::debug!("connecting without rdma_cm: {why}"))
                .ok()
        });
        ours.managed_port = handshake.as_ref().map_or(0, |handshake| handshake.port).into();
        let connection = Connection::new(peer, role, pair, ours, pairs.device.tuning.send_queue)?;
        pairs.connections.insert(Connection { handshake, ..connection });
        Ok(ours)
    }

    fn begin_handshake(
        &mut self,
        pairs: &mut Pairs,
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
        manager.begin(&pairs.device, ep, role, local.ip(), remote.ip())
    }

    /// Completes `ep`, and says how much it takes inline and how fast its slower port is.
    pub fn connect(
        &mut self,
        pairs: &mut Pairs,
        ep: Endpoint,
        offer: &[u8],
        control: Option<&Arc<Control>>,
    ) -> Result<(usize, Bandwidth)> {
        let connection = pairs.connections.get_mut(ep).ok_or(Status::InvalidParam)?;
        let pair = connection.pair.as_mut().ok_or(Status::NotConnected)?;
        let (ours, theirs) = (connection.ours, connection.ours.answer(offer)?);
        let link = (pair.inline, Bandwidth(ours.bandwidth().0.min(theirs.bandwidth().0)));
        connection.theirs = theirs;
        connection.handshake.take_if(|_| theirs.managed_port.get() == 0);
        match &connection.handshake {
            None => pair.connect(&pairs.device, Route::between(&pairs.device, &ours, &theirs)?, &theirs)?,
            Some(handshake) if connection.role == Role::Dialer => handshake.dial(&theirs)?,
            Some(_) => {}
        }
        if let Some(control) = control {
            self.take_over(connection, control)?;
        }
        match connection.handshake {
            None => self.connected(pairs, ep),
            Some(_) => pairs.handshaking.push(ep),
        }
        Ok(link)
    }

    fn take_over(&self, connection: &mut Connection, control: &Arc<Control>) -> Result<Bond> {
        let token = Token(connection.ep.0.into());
        self.events.add(&**control, token, Interest::Read)?;
        connection.control = Some(control.clone());
        let holds = connection.requests.capacity() * connection.ours.segment.get() as usize;
        let bypass = Bypass::new(control, (self.events.clone(), token), &self.mailbox, connection.ep, holds);
        Ok(connection.bypass.insert(bypass).bond())
    }

    fn connected(&mut self, pairs: &mut Pairs, ep: Endpoint) {
        pairs.counters.connections.add(1);
        let Some(connection) = pairs.connections.get_mut(ep) else { return };
        connection.restart_tally();
        if connection.control.is_none() {
            // It only posts, so the device's own retries cover the wait, and its error a peer that never connects.
            connection.phase = Phase::Open;
        } else {
            greet(pairs, ep);
        }
    }

    /// Lets a connection that has only posted so far carry messages.
    pub fn carry_messages(
        &mut self,
        pairs: &mut Pairs,
        ep: Endpoint,
        control: &Arc<Control>,
    ) -> Result<Bond> {
        let connection = pairs.connections.get_mut(ep).ok_or(Status::InvalidParam)?;
        if connection.phase != Phase::Open || connection.control.is_some() {
            return Err(connection.error.clone().unwrap_or_else(|| Status::NotConnected.into()));
        }
        let bond = self.take_over(connection, control)?;
        greet(pairs, ep);
        Ok(bond)
    }

    /// Lets a further rail share the bypass of the first. If it has failed already, the peer is told so in time.
    pub fn join(&self, pairs: &mut Pairs, ep: Endpoint, bond: &Bond, rail: RailIndex) {
        if let Some(connection) = pairs.connections.get_mut(ep).filter(|it| it.phase == Phase::Open) {
            connection.bypass = Bypass::join(bond, rail, &self.mailbox, ep).ok();
        }
    }

    pub fn advance_handshakes(&mut self, pairs: &mut Pairs) {
        while let Some(event) = self.manager.as_ref().and_then(Manager::next_event) {
            let ep = event.ep;
            let Some(Connection { handshake: Some(handshake), pair: Some(pair), theirs, .. }) =
                pairs.connections.get_mut(ep)
            else {
                continue;
            };
            match handshake.advance(event, &pairs.device, pair, theirs) {
                Err(error) => pairs.fail(ep, error),
                Ok(()) if handshake.is_done && pairs.handshaking.contains(&ep) => {
                    pairs.handshaking.retain(|other| *other != ep);
                    pairs.counters.connections_by_rdma_cm.add(1);
                    self.connected(pairs, ep);
                }
                Ok(()) => {}
            }
        }
    }

    pub fn read_mailbox(&mut self, pairs: &mut Pairs) {
        let shared = [
            Failed::Device,
            Failed::Completions(pairs.completions.queue.raw().addr()),
            Failed::Receives(pairs.receives.shared.queue.raw().addr()),
        ];
        let (mut drained, mut reported) = (Vec::new(), Vec::new());
        for (failed, error) in self.mailbox.take() {
            if let Failed::Drained(number) = failed {
                drained.push(number);
                continue;
            }
            for (ep, connection) in pairs.connections.iter_mut() {
                if shared.contains(&failed) || failed == Failed::Connection(connection.number) {
                    connection.has_device_failed = true;
                    reported.push((ep, error.clone()));
                }
            }
        }
        for number in drained {
            pairs.on_drained(number);
        }
        // A completion that names the cause more exactly comes first.
        pairs.poll_all();
        reported.into_iter().for_each(|(ep, error)| pairs.interrupt(ep, error));
        pairs.reap_failed();
    }
}

/// The dialer is the second to be ready for messages, and tells the acceptor so with its credits.
fn greet(pairs: &mut Pairs, ep: Endpoint) {
    let Some(connection) = pairs.connections.get_mut(ep).filter(|it| it.role == Role::Dialer) else { return };
    connection.phase = Phase::Open;
    connection.credits = connection.theirs.window.get();
    (connection.owed, connection.owing) = (connection.ours.window.get(), true);
    pairs.owing.push(ep);
    pairs.pay_credits();
}

impl Drop for Wireup {
    fn drop(&mut self) {
        self.events.remove(&*self.mailbox);
        if let Some(manager) = &self.manager {
            self.events.remove(manager);
        }
    }
}
