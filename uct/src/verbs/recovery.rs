//! How a connection outlives its queue pairs.
//!
//! Whatever ends a queue pair, both ends destroy theirs and tell each other by the bypass how many sends and
//! packets they have taken. The requests that are left then go by the bypass, while the dialer tries to make and prove
//! a new pair.
//!
//! ```text
//! dialer                        acceptor
//!    -- Halted -->    <-- Halted --         in either order
//!    -- Offer -->
//!                     <-- Offer --
//!    == an empty write ==>
//!    -- Proven -->
//! ```

use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::abi::ibv_port_state::IBV_PORT_ACTIVE;
use super::address::Address;
use super::connection::Connection;
use super::connector::Connector;
use super::detour::{Head, Stage};
use super::keys::Obstacle;
use super::pairs::Pairs;
use super::queues::QueuePair;
use super::record::{Halt, Record};
use super::replay::{self, violation};
use super::request::Transfer;
use super::shortage::{self, new_pair};
use super::stall::{Remedy, Stall};
use crate::sys::control::peer_gone;
use crate::types::{Endpoint, Role};

/// The dialer's first try follows at once. Its pauses then double, between these.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// The end of a peer to which neither a rail nor the socket leads.
pub fn stranded(cause: &Error) -> Error {
    Status::EndpointTimeout
        .because(format!("its socket has timed out, and it has no queue pair left: {cause}"))
}

/// Destroys a queue pair that has been stopped, and tells the peer what has come.
fn halt(pairs: &mut Pairs, ep: Endpoint) {
    let taken = pairs.connection(ep).and_then(|connection| connection.pair.as_ref()?.taken());
    let taken = taken.filter(|_| pairs.device.counts_packets());
    pairs.destroy_pair(ep);
    let Some(connection) = pairs.connections.get_mut(ep) else { return };
    let (received, has_failed) = (connection.received, std::mem::take(&mut connection.has_device_failed));
    let Some(detour) = &mut connection.detour else { return };
    pairs.sends.end_proof(detour);
    (detour.stage, detour.taken) = (Stage::Halted, taken);
    let halt = Halt { received, taken, has_failed, was_idle: detour.was_idle };
    connection.tell(&Record::Halted(halt));
}

pub struct Recovery {
    connector: Connector,
}

impl Recovery {
    pub fn new(pairs: &Pairs) -> Recovery {
        Recovery { connector: Connector::new(pairs.device.clone(), pairs.mailbox.clone()) }
    }

    pub fn answer_calls(&self, pairs: &mut Pairs) {
        for ep in pairs.mailbox.take_calls() {
            self.serve(pairs, ep);
        }
    }

    /// Acts on what the bypass has brought for `ep`, and takes every step that is due.
    pub fn serve(&self, pairs: &mut Pairs, ep: Endpoint) {
        pairs.ring();
        pairs.poll_all();
        pairs.reap_failed();
        if let Err(error) = self.try_serve(pairs, ep) {
            pairs.fail(ep, error);
        }
    }

    fn try_serve(&self, pairs: &mut Pairs, ep: Endpoint) -> Result<()> {
        let mut has_taken = false;
        loop {
            while self.advance(pairs, ep)? {}
            let Some(bypass) = pairs.connection(ep).and_then(|it| it.bypass.as_ref()) else { return Ok(()) };
            let Some(record) = bypass.receive()? else { break };
            has_taken |= matches!(record, Record::Send { .. });
            self.on_record(pairs, ep, record)?;
            pairs.reap_failed();
        }
        let Some(connection @ Connection { bypass: Some(_), .. }) = pairs.connections.get_mut(ep) else {
            return Ok(());
        };
        if has_taken {
            connection.tell(&Record::Taken { received: connection.received });
        }
        replay::forward(&mut pairs.sends, connection, &pairs.device)?;
        if let Connection { detour: Some(detour), bypass: Some(bypass), .. } = &*connection {
            let is_answered =
                detour.forwarded <= connection.retired() && !matches!(detour.head, Head::Answer(_));
            match detour.stage {
                Stage::Proven if is_answered => resume(pairs, ep),
                Stage::Proven | Stage::Answered => {}
                _ if !bypass.may_have_path() => return Err(stranded(&detour.cause)),
                _ => {}
            }
        }
        pairs.relay(ep);
        pairs.watch(ep);
        Ok(())
    }

    fn on_record(&self, pairs: &mut Pairs, ep: Endpoint, record: Record) -> Result<()> {
        if matches!(record, Record::Halted(_)) {
            pairs.interrupt(ep, Status::Io.because("the peer has given up its queue pair"));
        }
        let connection = pairs.connections.get_mut(ep).ok_or(Status::NotConnected)?;
        let stage = connection.detour.as_ref().map(|detour| &detour.stage);
        let is_ending = matches!(stage, Some(Stage::Draining(_) | Stage::Halted));
        match (record, stage) {
            (Record::Ask, _) => connection.tell(&Record::Answer),
            (Record::Answer, _) => connection.stall.note_answer(),
            (Record::AskToYield, _) => shortage::on_question(pairs, ep),
            (Record::Yields, _) => shortage::on_answer(pairs, ep, true)?,
            (Record::Keeps, _) => shortage::on_answer(pairs, ep, false)?,
            (Record::Ended, _) => return Err(peer_gone()),
            (Record::Send { credits, bytes }, _) => {
                if !connection.ours.admits(bytes.len(), pairs.receives.unread(ep)) {
                    return Err(violation());
                }
                connection.note_received(credits);
                pairs.counters.received_bytes.add(bytes.len());
                pairs.counters.rerouted_bytes.add(bytes.len());
                pairs.receives.deliver_rerouted(ep, bytes)?;
            }
            (Record::Write { at, bytes }, _) => {
                pairs.counters.rerouted_bytes.add(bytes.len());
                connection.tell(&replay::serve_write(&pairs.device, at, &bytes));
            }
            (Record::Read { at, len }, _) => {
                pairs.counters.rerouted_bytes.add(len);
                connection.tell(&replay::serve_read(&pairs.device, at, len)?);
            }
            (Record::Taken { received }, Some(_)) => replay::confirm(connection, received)?,
            (Record::Done(bytes), _) => replay::on_answer(&pairs.sends, connection, Ok(bytes))?,
            (Record::Refused, _) => replay::on_answer(&pairs.sends, connection, Err(Obstacle::Refused))?,
            (Record::NeedsDevice, _) => {
                replay::on_answer(&pairs.sends, connection, Err(Obstacle::NeedsDevice))?
            }
            (Record::Halted(halt), _) if is_ending => {
                connection.detour.iter_mut().for_each(|it| it.theirs = Some(halt));
            }
            (Record::Wanted, Some(Stage::Idle)) => connection.wake(),
            (Record::Wanted, _) => {}
            // They concern a queue pair that has failed since.
            (Record::Offer(_) | Record::Proven, _) if is_ending => {}
            (Record::Offer(theirs), Some(Stage::Idle | Stage::Resting(_) | Stage::Offered(..))) => {
                if let Err(error) = self.connect(pairs, ep, &theirs) {
                    pairs.interrupt(ep, error);
                }
            }
            (Record::Proven, Some(Stage::Proving(_))) => _ = connection.enter(Stage::Proven),
            _ => return Err(violation()),
        }
        Ok(())
    }

    /// Takes the next step that needs no word from the peer. False if there is none.
    fn advance(&self, pairs: &mut Pairs, ep: Endpoint) -> Result<bool> {
        let (Some(connection), now) = (pairs.connections.get_mut(ep), Instant::now()) else {
            return Ok(false);
        };
        let awaits_device = connection.given().next().is_some();
        let has_atomic = connection.given().any(Transfer::is_atomic);
        let timeout = pairs.device.tuning.failover_timeout.duration();
        let (is_dialer, Some(detour)) = (connection.role == Role::Dialer, &mut connection.detour) else {
            return Ok(false);
        };
        match &detour.stage {
            // A link may die meanwhile, and the bypass can finish all but an atomic.
            Stage::Finishing if !awaits_device || !has_atomic && now - detour.since >= timeout => {
                let cause = detour.cause.clone();
                pairs.interrupt(ep, cause)
            }
            Stage::Draining(until) if connection.pair.is_none() || connection.is_drained || now >= *until => {
                halt(pairs, ep)
            }
            Stage::Halted => {
                let Some(theirs) = detour.theirs.take() else { return Ok(false) };
                if detour.unsettled.is_some() {
                    pairs.device.report_failover(&detour.cause);
                }
                let is_idle = std::mem::take(&mut detour.was_idle) || theirs.was_idle;
                detour.stage = if is_idle { Stage::Idle } else { Stage::Resting(now + detour.pause) };
                connection.handshake.take_if(|_| is_idle);
                replay::settle(&pairs.sends, connection, theirs)?;
            }
            Stage::Idle if connection.requests.iter().any(|request| !request.action.is_chore()) => {
                connection.wake();
                if !is_dialer {
                    connection.tell(&Record::Wanted);
                }
            }
            Stage::Resting(until) if is_dialer && now >= *until => {
                detour.pause = (2 * detour.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                detour.stage = Stage::Resting(now + detour.pause);
                let made = make(pairs, ep).inspect_err(|why| rucx_ucs::debug!("a rail stays down: {why}"));
                if let (Ok((pair, ours)), Some(connection)) = (made, pairs.connections.get_mut(ep)) {
                    connection.tell(&ours.offer());
                    connection.enter(Stage::Offered(pair, ours));
                }
            }
            Stage::Connecting(connecting, ours) => {
                let (ours, Some(connected)) = (*ours, connecting.take()) else { return Ok(false) };
                if let Err(error) = connected.and_then(|pair| prove(pairs, ep, pair, ours)) {
                    pairs.interrupt(ep, error);
                }
            }
            Stage::Proving(until) if is_dialer && now >= *until => {
                pairs.interrupt(ep, Status::Unreachable.into())
            }
            Stage::Answered => {
                pairs.sends.end_proof(detour);
                detour.stage = Stage::Proven;
                connection.tell(&Record::Proven);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Answers the peer's offer. If that fails, `interrupt` tells the peer.
    fn connect(&self, pairs: &mut Pairs, ep: Endpoint, theirs: &[u8]) -> Result<()> {
        let connection = pairs.connections.get_mut(ep).ok_or(Status::NotConnected)?;
        connection.wake();
        let (pair, ours) = match connection.enter(Stage::Proving(Instant::now())) {
            Some(Stage::Offered(pair, ours)) => (pair, ours),
            _ => make(pairs, ep)?,
        };
        let connecting = self.connector.connect(pair, ours, ours.answer(theirs)?)?;
        pairs.connections.get_mut(ep).ok_or(Status::NotConnected)?.enter(Stage::Connecting(connecting, ours));
        Ok(())
    }

    /// Looks at each connection that has something under way.
    pub fn tick(&self, pairs: &mut Pairs) {
        // Read first, so that a pause of this process after the poll is not counted against a queue pair.
        let now = Instant::now();
        pairs.ring();
        pairs.poll_all();
        pairs.reap_failed();
        for ep in std::mem::take(&mut pairs.watched) {
            let Some(connection) = pairs.connections.get_mut(ep).filter(|it| it.is_watched) else { continue };
            connection.is_watched = false;
            connection.usage.look(connection.staged, now);
            let Some(is_busy) = connection.bypass.as_ref().map(|bypass| bypass.tick(now)) else { continue };
            match connection.detour.as_ref().map(|detour| &detour.stage) {
                Some(Stage::Idle) | None if connection.requests.is_empty() => {
                    connection.stall = Stall::new(connection.retired(), now);
                    if is_busy {
                        pairs.watch(ep);
                    }
                }
                Some(_) => self.serve(pairs, ep),
                None => look_for_stall(pairs, ep, now),
            }
        }
    }
}

fn look_for_stall(pairs: &mut Pairs, ep: Endpoint, now: Instant) {
    pairs.watch(ep);
    let Some(connection) = pairs.connections.get_mut(ep) else { return };
    let transfers = || connection.requests.iter().filter_map(|request| request.action.transfer());
    let (queued, has_atomic) = (transfers().map(|it| it.len()).sum(), transfers().any(|it| it.is_atomic()));
    let is_down = || pairs.device.port_now().is_ok_and(|port| port.state != IBV_PORT_ACTIVE);
    let bytes = || if queued > 0 && is_down() { 0 } else { queued };
    let timeout = pairs.device.tuning.failover_timeout.duration();
    match connection.stall.look(connection.retired(), bytes, timeout, now) {
        Remedy::Wait => {}
        // Halting would lose its result, while the device may yet get its answer.
        Remedy::Halt if has_atomic => {}
        Remedy::Halt => {
            let cause = format!("{} gets no answer within UCX_RC_FAILOVER_TIMEOUT", pairs.device.name);
            pairs.interrupt(ep, Status::EndpointTimeout.because(cause));
        }
        remedy => {
            if remedy == Remedy::Ask {
                connection.tell(&Record::Ask);
            }
            pairs.sends.write_marker(connection);
            pairs.ring();
        }
    }
}

/// Half of a connection's next queue pair.
fn make(pairs: &mut Pairs, ep: Endpoint) -> Result<(QueuePair, Address)> {
    let port = pairs.device.port_now()?;
    if port.state != IBV_PORT_ACTIVE {
        return Err(Status::Unreachable.because(format!("{} is not active", pairs.device.port_name())));
    }
    let pair = new_pair(pairs)?;
    // Of what the last one took inline, no segment is left to post.
    if pairs.connection(ep).is_none_or(|connection| pair.inline < connection.inline) {
        return Err(Status::NoResource.because("the device takes less inline than it did"));
    }
    let ours = Address::ours(&pairs.device, port.lid, pair.number, ep);
    Ok((pair, ours))
}

/// Lets a connected queue pair receive. The dialer's then writes, and the acceptor's is offered for that.
fn prove(pairs: &mut Pairs, ep: Endpoint, pair: QueuePair, ours: Address) -> Result<()> {
    let connection = pairs.connections.get_mut(ep).ok_or(Status::NotConnected)?;
    (connection.number, connection.inline, connection.is_drained) = (pair.number, pair.inline, false);
    connection.pair = Some(pair);
    connection.enter(Stage::Proving(Instant::now() + pairs.device.tuning.retry_time()));
    match connection.role {
        Role::Dialer => return pairs.sends.post_proof(connection),
        Role::Acceptor => connection.tell(&ours.offer()),
    }
    Ok(())
}

fn resume(pairs: &mut Pairs, ep: Endpoint) {
    let Some(connection) = pairs.connections.get_mut(ep) else { return };
    (connection.detour, connection.has_erred) = (None, false);
    // Ending it sends a packet, which had to wait for the link: Soft-RoCE's rdma_cm does not outlive one that has none.
    connection.handshake = None;
    connection.stall = Stall::new(connection.retired(), Instant::now());
    connection.bypass.iter().for_each(|bypass| bypass.set_carrying(true));
    connection.restart_tally();
    if connection.role == Role::Dialer {
        // The write of its proof.
        connection.tally.note(0);
    }
    let reposted = pairs.sends.repost(connection);
    pairs.counters.resumptions.add(1);
    rucx_ucs::info!("{} carries a peer's traffic again", pairs.device.name);
    if let Err(error) = reposted {
        pairs.interrupt(ep, error);
    }
}
