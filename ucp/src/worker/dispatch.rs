//! Giving each message that arrives to whoever acts on it, and each payload its place.

use rucx_ucs::rare::seldom;
use rucx_ucs::{Result, Status};
use rucx_uct::{Bytes, BytesMut, Header};

use super::arrival::Arrival;
use crate::conn::{Cx, Inflow, Payload, Sink, Tally, disconnect, ending, endpoints, flow, send, suspend};
use crate::matching::{Body, Matching};
use crate::memory::Memory;
use crate::ops::settle::settle;
use crate::ops::{State, am, convert, list, rendezvous, tag, watch};
use crate::proto::{Taken, rts};
use crate::request::Requests;
use crate::types::{ConnId, RequestId, Tag};
use crate::wire::{AmLabel, Message, Offer, RailKeys, violation};

/// A message that has come whole and has a header of one word, if it is of the two kinds that most traffic consists
/// of. They need no place to land.
#[inline(always)]
pub(super) fn on_whole(state: &mut State, packet: Arrival<'_>) -> Option<()> {
    let header = &packet.0.header;
    match Message::parse_short(header.kind(), header.first_word())? {
        Message::Eager { .. } => {
            let is_low = admit(&mut state.cx, packet.conn(), packet.part().len())?;
            if is_low || !tag::deliver(state, Tag(header.first_word()), packet.part(), false) {
                seldom();
                match !is_low && state.matching.posted(true).is_empty() {
                    true => on_unexpected(state, packet),
                    false => on_undelivered(state, packet, is_low),
                }
            }
        }
        Message::Active { label } if am::is_short(label, packet.part().len()) => {
            return on_active(state, packet, label).then_some(());
        }
        _ => return None,
    }
    Some(())
}

#[inline(never)]
fn on_active(state: &mut State, packet: Arrival<'_>, label: AmLabel) -> bool {
    let conn = packet.conn();
    let Some(is_low) = admit(&mut state.cx, conn, packet.part().len()) else { return false };
    am::on_short(&mut state.cx, conn, label, packet.part())
        .unwrap_or_else(|error| state.cx.fail(conn, error));
    follow_up(state, conn, is_low);
    true
}

/// It is apart because it needs hardly a register, and a receiver that lags behind takes every message this way.
#[inline(never)]
fn on_unexpected(state: &mut State, packet: Arrival<'_>) {
    if !tag::keep_fresh(state, packet.conn(), Tag(packet.0.header.first_word()), packet.part()) {
        on_undelivered(state, packet, false);
    }
}

#[inline(never)]
fn on_undelivered(state: &mut State, packet: Arrival<'_>, is_low: bool) {
    tag::on_whole(state, packet.conn(), Tag(packet.0.header.first_word()), packet.part());
    follow_up(state, packet.conn(), is_low);
}

#[inline(always)]
fn follow_up(state: &mut State, conn: ConnId, is_low: bool) {
    if is_low {
        flow::top_up(&mut state.cx, conn);
    }
    settle(state);
}

/// Charges a whole message to its sender's credit, and says whether that is running low. `None` if it cannot be charged.
#[inline(always)]
fn admit(cx: &mut Cx, id: ConnId, length: usize) -> Option<bool> {
    let conn = cx.conns.get_mut(id).filter(|conn| !conn.is_deaf())?;
    let is_low = cx.budget.spend_present(&mut conn.account, length)?;
    conn.received.add(length);
    Some(is_low)
}

/// Any new message. An error ends the connection.
#[inline(never)]
pub(super) fn on_message(state: &mut State, id: ConnId, header: &Header, payload: Payload<'_>) -> Result<()> {
    let Some(conn) = state.cx.conns.get_mut(id) else { return Ok(()) };
    if conn.is_deaf() {
        return begin(state, id, None, Sink::Nowhere, payload);
    }
    let message = Message::parse(header).ok_or_else(|| violation("it sent a message of no known form"))?;
    if payload.total != 0 && !message.has_payload() {
        return Err(violation("a control message has a payload"));
    }
    conn.one_sided_seen += message.one_sided_count(payload.total);
    let needs_credit = match (message, message.paid_for(payload.total)) {
        (Message::TakeIn { length, .. }, _) => state.cx.budget.spend(&mut conn.account, length).map(|_| true),
        // A sender that was refused credit has no other way to learn that there is room again.
        (Message::Rts { length, .. }, _) => {
            conn.received.add(length);
            Some(true)
        }
        (_, Some(length)) => {
            state.cx.budget.spend(&mut conn.account, length).inspect(|_| conn.received.add(length))
        }
        (_, None) => Some(false),
    };
    let needs_credit = needs_credit.ok_or_else(|| violation("it exceeded its credit"))?;
    match act(state, id, message, payload)? {
        Taken::Into(sink) => begin(state, id, Some(message), sink, payload)?,
        _ if payload.whole().is_none() => begin(state, id, None, Sink::Nowhere, payload)?,
        _ => {}
    }
    if needs_credit {
        flow::top_up(&mut state.cx, id);
    }
    Ok(())
}

#[inline(always)]
fn act(state: &mut State, conn: ConnId, message: Message, payload: Payload<'_>) -> Result<Taken> {
    use Message::*;
    let cx = &mut state.cx;
    let mut offered = |send, length, address, claim: Option<_>| {
        let keys = cx.conns.get_mut(conn).and_then(|conn| conn.next_keys.take());
        crate::wire::Rts { send, length, address, offer: claim.map(Offer::Claim).or(keys.map(Offer::Keys)) }
    };
    match message {
        Eager { tag } => return tag::on_eager(state, conn, tag.into(), None, payload, false),
        EagerFull { parts, tag, data, send, is_even } => {
            return tag::on_eager(
                state,
                conn,
                parts.with(tag, data),
                (send != RequestId::default()).then_some(send),
                payload,
                is_even,
            );
        }
        Active { label } => return am::on_message(state, conn, label, None, payload),
        ActiveRts { label, send, length, address, claim } => {
            let rts = offered(send, length, address, claim);
            return am::on_message(state, conn, label, Some(rts), payload);
        }
        Stream { channel } => {
            return Ok(Taken::Into(
                endpoints::reader_of(cx, conn, channel)?.map_or(Sink::Nowhere, Sink::Stream),
            ));
        }
        Rts { parts, tag, data, send, length, address, claim } => {
            let rts = offered(send, length, address, claim);
            tag::on_rts(state, conn, parts.with(tag, data), rts)?;
        }
        Keys { rails, low_keys, high_keys } => {
            let conn = cx
                .conns
                .get_mut(conn)
                .filter(|conn| conn.link.as_ref().is_some_and(|link| link.rails.is_some()));
            conn.ok_or_else(|| violation("it named a device that is not connected"))?.next_keys =
                Some(RailKeys::from_words(rails, low_keys, high_keys));
        }
        Withdraw { send } => _ = tag::on_withdraw(state, conn, send),
        TakeIn { send, length } => rendezvous::take_in(state, (conn, send), length)?,
        Unshare { send } => {
            _ = rendezvous::drop_offer(state, (conn, send))
                .then(|| send::post(&mut state.cx, conn, Unshared { send }))
        }
        Fault { failure, region, at, of } => {
            // The peer has had all that came before, so the start of no list may still seem to wait for the transport.
            send::end_flushed(cx, conn);
            settle(state);
            list::on_fault(&mut state.cx, conn, failure.unwrap_or(Status::Io), (region, at, of));
        }
        Ask { .. } | Halt { .. } | Recall {} | Return { .. } | Credit { answers: None, .. } => {
            flow::on_message(cx, conn, message)
        }
        Credit { .. } | Refusal { .. } => {
            flow::on_message(cx, conn, message);
            state.handovers.tend(cx, conn);
        }
        Closed { start, end } => endpoints::on_closed(cx, conn, start..end),
        StreamCut { channel } => {
            if let Some(ep) = endpoints::reader_of(cx, conn, channel)? {
                endpoints::end_stream(
                    cx,
                    ep,
                    Status::ConnectionReset.because("the peer cancelled a part of the stream"),
                );
            }
        }
        Disconnect { made, closes_sent, closes_heard } => {
            disconnect::on_proposal(cx, conn, Tally { made, closes_sent, closes_heard })?
        }
        Stay { is_needed } => disconnect::on_stay(cx, conn, is_needed),
        AskSuspend {} | MaySuspend {} | Suspend {} => suspend::on_message(cx, conn, message)?,
        Goodbye { applied } => disconnect::on_goodbye(cx, conn, applied),
        _ => match (state.protocols.on_message(cx, conn, message, payload)?, message) {
            // These mean the same whichever protocol has seen them.
            (Taken::No, Ack { send, failure }) => rts::on_ack(cx, conn, send, failure),
            (Taken::No, Finished { receive, .. }) if rts::fetching(cx, conn, receive).is_some() => {
                ending::abort(cx, receive, rts::withdrawn(cx, conn))
            }
            (Taken::No, Unshared { send }) => watch::on_unshared(cx, conn, send),
            (Taken::No, Revoke { send }) => _ = rendezvous::drop_offer(state, (conn, send)),
            (taken, _) => return Ok(taken),
        },
    }
    Ok(Taken::Yes)
}

fn begin(
    state: &mut State,
    conn: ConnId,
    message: Option<Message>,
    sink: Sink,
    payload: Payload<'_>,
) -> Result<()> {
    let mut inflow = Inflow { message, sink, landed: 0, left: payload.total };
    let copied = land(state, &mut inflow, payload.first);
    keep_or_end(state, conn, inflow, copied)
}

/// The next part of a peer's unfinished message.
pub(super) fn on_more(state: &mut State, conn: ConnId, part: Bytes<'_>) -> Result<()> {
    let Some(mut inflow) = state.cx.conns.get_mut(conn).and_then(|conn| conn.inflow.take()) else {
        return Ok(());
    };
    let copied = land(state, &mut inflow, part);
    keep_or_end(state, conn, inflow, copied)
}

/// Has the transport read that part straight into its place, or else into `scratch`. False if nothing came.
pub(super) fn on_readable(state: &mut State, id: ConnId, scratch: &mut [u8]) -> Result<bool> {
    let conn =
        state.cx.conns.get_mut(id).and_then(|conn| Some((conn.link.as_ref()?.messages, conn.inflow.take()?)));
    let Some((lane, mut inflow)) = conn else { return Ok(false) };
    let (State { cx, matching, .. }, before) = (&mut *state, inflow.left);
    let mut read =
        |room: &[BytesMut<'_>]| cx.ifaces.am(lane.iface).map_or(0, |am| am.recv_into(lane.ep, room));
    let read = match fill(&mut cx.requests, &cx.memory, matching, &mut inflow, &mut read) {
        Some(_) => Ok(()),
        None => {
            let len = read(&[BytesMut::of(scratch).take(inflow.left)]);
            copy(state, &mut inflow, Bytes::of(&scratch[..len]))
        }
    };
    let has_moved = inflow.left < before;
    keep_or_end(state, id, inflow, read).map(|()| has_moved)
}

/// Gives the part of a packet to its sink, which may borrow it.
#[inline]
fn land(state: &mut State, inflow: &mut Inflow, part: Bytes<'_>) -> Result<()> {
    if let Sink::Request(id) = inflow.sink
        && part.len() <= inflow.left
        && convert::borrow(state, id, part).is_some()
    {
        note_landed(&mut state.cx.requests, inflow, part.len());
        return Ok(());
    }
    copy(state, inflow, part)
}

fn copy(
    State { cx, matching, streams, .. }: &mut State,
    inflow: &mut Inflow,
    mut part: Bytes<'_>,
) -> Result<()> {
    if part.len() > inflow.left {
        return Err(violation("a message is too long"));
    }
    while !part.is_empty() {
        let scatter = |room: &[BytesMut<'_>]| {
            room.iter().fold(0, |done, place| done + place.copy_from(part.skip(done)))
        };
        let Some(filled) = fill(&mut cx.requests, &cx.memory, matching, inflow, scatter) else {
            // Only a stream keeps bytes that have no place. A receive that is too short still counts them.
            note_landed(&mut cx.requests, inflow, part.len());
            return if let Sink::Stream(ep) = inflow.sink { streams.append(cx, ep, part) } else { Ok(()) };
        };
        part = part.skip(filled);
    }
    Ok(())
}

/// Lets `write` put the payload's next bytes in their final place, if they have one.
fn fill(
    requests: &mut Requests,
    memory: &Memory,
    matching: &mut Matching,
    inflow: &mut Inflow,
    write: impl FnOnce(&[BytesMut<'_>]) -> usize,
) -> Option<usize> {
    let Inflow { landed, left, .. } = *inflow;
    let filled = match &mut inflow.sink {
        Sink::Request(id) => {
            requests.get(*id).and_then(|request| request.buffer.fill(request.done, left, write))?
        }
        Sink::Unexpected(message) => match &mut matching.message_mut(*message)?.body {
            Body::Eager { data, .. } => write(&[data.room().skip(landed)]),
            _ => return None,
        },
        Sink::Heap(first, second) => {
            let (first, second) = (first.room(), second.room());
            write(&[first.skip(landed), second.skip(landed.saturating_sub(first.len()))])
        }
        &mut Sink::Region(region, at) => {
            // A GPU may fail once the bytes have been taken, and they still count.
            let mut taken = None;
            if let Err(error) =
                memory.regions.fill(region, at.offset(landed), left, |room| *taken.insert(write(room)))
            {
                inflow.sink = Sink::Refused(error);
            }
            taken?
        }
        Sink::Nowhere | Sink::Refused(_) | Sink::Stream(_) => return None,
    };
    note_landed(requests, inflow, filled);
    Some(filled)
}

fn note_landed(requests: &mut Requests, inflow: &mut Inflow, len: usize) {
    (inflow.landed, inflow.left) = (inflow.landed + len, inflow.left - len);
    if let Sink::Request(id) = inflow.sink
        && let Some(request) = requests.get_mut(id)
    {
        request.done += len;
    }
}

/// Acts on a message whose payload is all here, and keeps any other. After a failure it is kept to be wound up.
fn keep_or_end(state: &mut State, id: ConnId, inflow: Inflow, result: Result<()>) -> Result<()> {
    let cx = &mut state.cx;
    if inflow.left > 0 || result.is_err() {
        cx.has_served = true;
        if let Some(conn) = cx.conns.get_mut(id) {
            conn.inflow = Some(inflow);
        }
        return result;
    }
    match (inflow.message, inflow.sink) {
        (Some(Message::Eager { .. } | Message::EagerFull { .. }), Sink::Request(receive)) => {
            rts::complete_if_whole(cx, receive)
        }
        (Some(message @ (Message::Active { .. } | Message::ActiveRts { .. })), Sink::Heap(header, data)) => {
            am::on_landed(cx, id, message, header, data)?
        }
        (Some(message), sink) => state.protocols.on_landed(cx, id, message, &sink)?,
        (None, _) => {}
    }
    Ok(())
}
