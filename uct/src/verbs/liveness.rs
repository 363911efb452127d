//! Deciding whether a peer is still there.
//!
//! Its socket says so first, since an idle queue pair notices nothing. But the socket often crosses a management
//! network, so one that only falls silent proves no death. The peer's device is then asked instead, again and again,
//! until the layer above has brought a new socket and the peer has spoken on that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::address::Address;
use super::bypass::Bypass;
use super::connection::{Connection, Phase, SocketState};
use super::pairs::Pairs;
use super::probe::Probe;
use super::recovery::{Recovery, stranded};
use crate::sys::socket::{is_partitioned, keep_alive, unacknowledged};
use crate::sys::{Control, Interest, Token};
use crate::types::{Endpoint, PeerToken, Role, SocketName};

/// The socket has all but one of this many parts of `UCX_TCP_PARTITION_TIMEOUT`, and the device the last. A
/// flap may begin just before the socket's first probe, so with fewer parts one of 20 s could outlast its last.
const PARTS: u32 = 10;

pub struct Liveness {
    /// How long the socket may be silent; also how long the device may be, once it has answered.
    long: Duration,
    /// How long the device has for its first answer; also the pause between two probes.
    short: Duration,
    /// The connections whose sockets are silent, and when each one's device last answered.
    doubted: Vec<(Endpoint, Option<Instant>)>,
    /// Those whose sockets have timed out, until the layer above has heard of that.
    lost: Vec<Endpoint>,
}

/// The addresses of its first queue pairs, the dialer's first. They have random parts, so no later connection has them.
fn name_of(connection: &Connection) -> SocketName {
    let ends = match connection.role {
        Role::Dialer => [connection.ours, connection.theirs],
        Role::Acceptor => [connection.theirs, connection.ours],
    };
    SocketName(ends.as_bytes().to_vec())
}

fn find_named(pairs: &Pairs, name: &SocketName) -> Option<Endpoint> {
    let is_it = |ep: &Endpoint| pairs.connection(*ep).is_some_and(|it| name_of(it).0 == name.0);
    <[Address; 2]>::read_from_bytes(&name.0).ok()?.iter().map(Address::endpoint).find(is_it)
}

/// Whether a socket that has ended had been going unanswered. A peer's kernel that has given up on it during an
/// outage resets it afterwards, just as it would if the peer had died.
pub fn ended_in_outage(control: &Control) -> bool {
    is_partitioned(control, Duration::ZERO)
}

impl Liveness {
    pub fn new(partition_timeout: Duration) -> Liveness {
        let short = partition_timeout / PARTS;
        Liveness {
            long: partition_timeout - short,
            short: short.max(Duration::from_secs(1)),
            doubted: Vec::new(),
            lost: Vec::new(),
        }
    }

    pub fn watch(&self, control: &Control) {
        if control.addresses().is_some() {
            keep_alive(control, self.long);
        }
    }

    /// Reads `ep`'s socket, which carries wake-ups, the bypass and the peer's end.
    pub fn hear(&mut self, pairs: &mut Pairs, recovery: &Recovery, ep: Endpoint) {
        // A completion that names the cause more exactly comes first.
        if pairs.poll_all() {
            pairs.reap_failed();
        }
        let Some(connection) = pairs.connections.get_mut(ep).filter(|it| it.socket != SocketState::Lost)
        else {
            return;
        };
        let (Some(control), Some(bypass)) = (&connection.control, &connection.bypass) else { return };
        let error = match bypass.serve_socket() {
            Ok(true) => return connection.note_socket_heard(),
            Ok(false) => return,
            Err(error) => error,
        };
        let is_closed = connection.socket == SocketState::Shared
            && error.status() == Status::ConnectionReset
            && !ended_in_outage(control);
        if is_closed || connection.phase != Phase::Open {
            // What has come by the bypass is delivered first.
            recovery.serve(pairs, ep);
            return pairs.fail(ep, error);
        }
        pairs.events.remove(&**control);
        bypass.lose_socket();
        connection.socket = SocketState::Lost;
        rucx_ucs::info!("a peer's socket has timed out; {} now checks that it lives", pairs.device.name);
        self.lost.push(ep);
        self.doubt(pairs, ep);
    }

    pub fn next_lost_socket(&mut self, pairs: &Pairs) -> Option<(PeerToken, SocketName)> {
        let connection = std::iter::from_fn(|| self.lost.pop()).find_map(|ep| pairs.connection(ep))?;
        Some((connection.peer, name_of(connection)))
    }

    /// The old socket need not have timed out at this end.
    pub fn renew_socket(&self, pairs: &mut Pairs, name: &SocketName, control: &Arc<Control>) -> Result<()> {
        let Some(Connection { ep, control: Some(old), bypass: Some(bypass), socket, .. }) =
            find_named(pairs, name).and_then(|ep| pairs.connections.get_mut(ep))
        else {
            return Err(Status::NotConnected.into());
        };
        let token = Token(ep.0.into());
        pairs.events.add(&**control, token, Interest::Read)?;
        pairs.events.remove(&**old);
        (*old, *socket) = (control.clone(), SocketState::Renewed);
        self.watch(control);
        bypass.renew_socket(control, (pairs.events.clone(), token));
        Ok(())
    }

    /// Only credits tell that the peer has read, and they come late. So it is woken once for
    /// whatever is new, and for as long as it holds all our credits.
    pub fn wake_peer(&mut self, pairs: &mut Pairs, ep: Endpoint) -> bool {
        // A peer whose socket has gone is woken by its own ticks.
        let Some(connection) = pairs.connections.get_mut(ep).filter(|it| it.socket != SocketState::Lost)
        else {
            return false;
        };
        let is_new = std::mem::replace(&mut connection.woken_at, connection.staged) != connection.staged;
        let is_new = is_new || connection.credits == 0 && connection.phase == Phase::Open;
        let Some(control) = &connection.control else { return is_new };
        if let Some(bypass) = connection.bypass.as_ref().filter(|_| is_new) {
            bypass.wake_peer();
        }
        // Only a later call can find that a wake-up stays unanswered.
        let is_unread = is_new || unacknowledged(&**control) > 0;
        // Unanswered wake-ups suspend the socket's keep-alive.
        if control.is_cut_off(self.long) {
            self.doubt(pairs, ep);
        }
        is_unread
    }

    fn doubt(&mut self, pairs: &mut Pairs, ep: Endpoint) {
        let Some(connection) = pairs.connections.get_mut(ep).filter(|it| !it.is_doubted) else { return };
        connection.is_doubted = true;
        self.doubted.push((ep, None));
        pairs.tick_soon();
    }

    /// Forgets an endpoint that has been closed.
    pub fn forget(&mut self, ep: Endpoint) {
        self.doubted.retain(|(other, _)| *other != ep);
    }

    pub fn tick(&mut self, pairs: &mut Pairs) {
        // Unanswered frames suspend the socket's keep-alive, as wake-ups do.
        for index in 0..pairs.watched.len() {
            if let Some(Connection { ep, control: Some(control), bypass: Some(bypass), .. }) =
                pairs.connection(pairs.watched[index])
                && bypass.is_socket_unsettled()
                && control.is_cut_off(self.long)
            {
                self.doubt(pairs, *ep);
            }
        }
        let mut doubted = std::mem::take(&mut self.doubted);
        doubted.retain_mut(|(ep, answered_at)| self.ask(pairs, *ep, answered_at));
        self.doubted = doubted;
        if !self.doubted.is_empty() {
            pairs.tick_soon();
        }
    }

    /// False once there is no doubt any more, one way or the other.
    fn ask(&self, pairs: &mut Pairs, ep: Endpoint, answered_at: &mut Option<Instant>) -> bool {
        let Some(connection) = pairs.connections.get_mut(ep).filter(|it| it.error.is_none()) else {
            return false;
        };
        let is_silent = |control: &Control| control.is_cut_off(self.long);
        if connection.socket == SocketState::Shared && !connection.control.as_deref().is_some_and(is_silent) {
            (connection.is_doubted, connection.probe) = (false, None);
            return false;
        }
        if connection.probe.is_none() {
            let patience = match answered_at {
                Some(at) if at.elapsed() < self.short => return true,
                Some(_) => self.long.max(self.short),
                None => self.short,
            };
            connection.probe = Some(Probe::new(connection.heard(), patience));
        }
        let has_other_rail = connection.bypass.as_ref().is_some_and(Bypass::has_other_rail);
        let cause = connection.detour.as_ref().filter(|_| !has_other_rail).map(|detour| detour.cause.clone());
        let is_answered = pairs.probe(ep, || cause.as_ref().map_or_else(silence, stranded));
        if is_answered == Ok(true) {
            *answered_at = Some(Instant::now());
        }
        is_answered.is_ok()
    }
}

fn silence() -> Error {
    Status::EndpointTimeout.because("its host has stopped answering, on the socket and over RDMA")
}
