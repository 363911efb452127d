//! Doing a connection's requests by the bypass, and the peer's.
//!
//! Sends go ahead of their answers. A transfer goes when it is the oldest, a chunk at a time, and nothing passes it.
//! That is slow, but the protocols start few on a rail that is rerouted.

use std::time::Instant;

use rucx_ucs::{Error, Result, Status};

use super::connection::Connection;
use super::detour::{Head, Stage};
use super::device::Device;
use super::fate::{Evidence, Fate, Reach};
use super::keys::Obstacle;
use super::record::{CHUNK, Halt, Record};
use super::request::Action;
use super::send_queue::SendQueue;
use crate::types::{Seq, Target};

pub fn violation() -> Error {
    Status::Io.because("the peer broke the protocol by which a rail resumes")
}

/// Notes that the peer has taken so many sends.
pub fn confirm(connection: &mut Connection, received: Seq) -> Result<()> {
    let mut next = Seq(connection.sent.0 + 1);
    for request in connection.requests.iter_mut().rev() {
        match request.action {
            Action::Send { ordinal, .. } if ordinal > received => next = ordinal,
            Action::Send { .. } => request.action = Action::Nothing,
            _ => {}
        }
    }
    match received.0.checked_add(1) == Some(next.0) {
        true => Ok(()),
        false => Err(Status::Io.because("the peer lacks a message that its device has acknowledged")),
    }
}

/// Leaves only what is still to do of what the last queue pair was given, now that the peer's has gone too.
pub fn settle(sends: &SendQueue, connection: &mut Connection, theirs: Halt) -> Result<()> {
    let retired = connection.retired();
    let Connection { detour: Some(detour), requests, tally, .. } = connection else { return Ok(()) };
    let Some(posted) = detour.unsettled.take() else { return Ok(()) };
    let given = posted.0.saturating_sub(retired.0) as usize;
    let evidence = Evidence {
        mtu: tally.mtu,
        packets: theirs.taken.and_then(|taken| tally.beyond(taken, detour.taken)),
        received: theirs.received,
        has_peer_failed: theirs.has_failed,
        fault: detour.fault.as_ref(),
    };
    let mut reach = Reach::of(requests.iter().take(given).map(|request| &request.action), &evidence);
    for request in requests.iter_mut().take(given) {
        let (fate, fault) = (reach.pass(&request.action), detour.fault.take());
        let Some(transfer) = request.action.transfer() else { continue };
        match (fault.map(|fault| Err(fault.error)).or_else(|| fate.outcome(transfer, &detour.cause)), fate) {
            (Some(outcome), _) => request.action.end(outcome),
            (None, Fate::Stopped(written)) if transfer.is_write() => sends.skip(request, written),
            (None, _) => {}
        }
    }
    confirm(connection, theirs.received)
}

/// Retires what has ended, and sends what may go next.
pub fn forward(sends: &mut SendQueue, connection: &mut Connection, device: &Device) -> Result<()> {
    if connection.detour.as_ref().is_none_or(|detour| detour.unsettled.is_some()) {
        return Ok(());
    }
    loop {
        while sends.retire_ended(connection) {}
        forward_sends(sends, connection)?;
        if !forward_head(sends, connection, device)? {
            return Ok(());
        }
    }
}

fn forward_sends(sends: &SendQueue, connection: &mut Connection) -> Result<()> {
    let retired = connection.retired();
    let Connection { detour: Some(detour), bypass: Some(bypass), requests, .. } = connection else {
        return Ok(());
    };
    detour.forwarded = detour.forwarded.max(retired);
    while !matches!(detour.stage, Stage::Proven)
        && let Some(request) = requests.get((detour.forwarded.0 - retired.0) as usize)
    {
        match request.action {
            Action::Transfer(..) => break,
            Action::Send { len, credits, .. } => {
                bypass.send(&Record::Send { credits, bytes: sends.held_bytes(request.held, len as usize)? })
            }
            _ => {}
        }
        detour.forwarded.0 += 1;
    }
    Ok(())
}

/// Takes a step with the oldest request, if that is a transfer. True if it has ended.
fn forward_head(sends: &SendQueue, connection: &mut Connection, device: &Device) -> Result<bool> {
    let Connection { detour: Some(detour), bypass: Some(bypass), requests, .. } = connection else {
        return Ok(false);
    };
    let Some(request) = requests.front_mut() else { return Ok(false) };
    let &Action::Transfer(_, at, ref transfer) = &request.action else { return Ok(false) };
    if detour.head == Head::Nothing && transfer.len() > 0 && !matches!(detour.stage, Stage::Proven) {
        let len = sends.memory(request).len().min(CHUNK);
        let record = match transfer {
            _ if transfer.is_atomic() => None,
            _ if transfer.is_write() => {
                let mut bytes = zeros(len)?;
                sends.load(request, &mut bytes).ok().map(|()| Record::Write { at, bytes })
            }
            _ => Some(Record::Read { at, len }),
        };
        detour.head =
            record.inspect(|record| bypass.send(record)).map_or(Head::Device, |_| Head::Answer(len));
    }
    let outcome = match detour.head {
        Head::Nothing if transfer.len() == 0 => Ok(()),
        Head::Device if Instant::now() - detour.since >= device.tuning.retry_time() => {
            Err(Status::Unreachable.because(format!(
                "only the device can do that, and it does not reach the peer: {}",
                detour.cause
            )))
        }
        _ => return Ok(false),
    };
    request.action.end(outcome);
    detour.head = Head::Nothing;
    Ok(true)
}

/// Takes the answer to a chunk: a read's bytes, or why it was not done.
pub fn on_answer(
    sends: &SendQueue,
    connection: &mut Connection,
    answer: Result<Vec<u8>, Obstacle>,
) -> Result<()> {
    let (Some(detour), Some(request)) = (&mut connection.detour, connection.requests.front_mut()) else {
        return Err(violation());
    };
    let (Head::Answer(len), Some(transfer)) = (detour.head, request.action.transfer()) else {
        return Err(violation());
    };
    let stored = match answer {
        Ok(_) if transfer.is_write() => Ok(()),
        Ok(bytes) if bytes.len() == len => sends.store(request, &bytes),
        Ok(_) => return Err(violation()),
        Err(obstacle) => Err(obstacle),
    };
    detour.head = Head::Nothing;
    match stored {
        Ok(()) => sends.skip(request, len),
        Err(Obstacle::NeedsDevice) => detour.head = Head::Device,
        Err(Obstacle::Refused) => {
            let cause = "the key is wrong or stale, or does not cover the access";
            request.action.end(Err(Status::InvalidAddr.because(cause)));
        }
    }
    Ok(())
}

fn zeros(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

fn answer(outcome: Result<Vec<u8>, Obstacle>) -> Record {
    match outcome {
        Ok(bytes) => Record::Done(bytes),
        Err(Obstacle::Refused) => Record::Refused,
        Err(Obstacle::NeedsDevice) => Record::NeedsDevice,
    }
}

pub fn serve_read(device: &Device, at: Target, len: usize) -> Result<Record> {
    let mut bytes = zeros(len)?;
    Ok(answer(device.keys.read(at, &mut bytes).map(|()| bytes)))
}

pub fn serve_write(device: &Device, at: Target, bytes: &[u8]) -> Record {
    answer(device.keys.write(at, bytes).map(|()| Vec::new()))
}
