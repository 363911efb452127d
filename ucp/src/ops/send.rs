//! Starting the operations that send: within their call if the table's message can leave, and otherwise in their turn.

use rucx_ucs::{Result, Status};
use rucx_uct::{Bytes, MAX_SHORT, Method, Sent};

use super::choose;
use super::state::State;
use crate::conn::{Count, Cx, Link, ending, flow, send};
use crate::credit::Verdict;
use crate::datatype::{Buffer, HeapBuf, Parts};
use crate::memory::Registrations;
use crate::proto::eager::STREAM_PIECE;
use crate::proto::{Reason, Step};
use crate::request::{Op, Stage};
use crate::select::{Burst, Delivery, Local, Operation, SelectKey};
use crate::types::*;
use crate::wire::{AmLabel, MAX_AM_HEADER, Message};

/// What the transport took of a message.
pub(super) struct Begun {
    conn: ConnId,
    sent: Sent,
    method: Method,
}

#[inline(always)]
fn tag_key(mode: SendMode, buffer: &Buffer, link: &Link, registrations: &Registrations) -> SelectKey {
    let key = choose::key(Operation::Tag, buffer, link, registrations);
    let local = if buffer.is_even() { Local::Packed } else { key.local };
    let burst = if buffer.len() > MAX_SHORT && local == Local::Contiguous { link.burst() } else { Burst::No };
    let delivery = match mode {
        _ if buffer.conversion().is_some() => Delivery::Rendezvous,
        SendMode::Buffered => Delivery::Buffered,
        _ => Delivery::ByCost,
    };
    SelectKey { local, burst, delivery, ..key }
}

#[inline(always)]
fn am_key(delivery: AmDelivery, buffer: &Buffer, link: &Link, registrations: &Registrations) -> SelectKey {
    let delivery = match delivery {
        AmDelivery::Announced => Delivery::Rendezvous,
        _ if buffer.conversion().is_some() => Delivery::Rendezvous,
        AmDelivery::ByCost if buffer.len() > 0 => Delivery::ByCost,
        _ => Delivery::Eager,
    };
    SelectKey { delivery, ..choose::key(Operation::ActiveMessage, buffer, link, registrations) }
}

/// Gives the transport `prefix` and then the buffer in one message, if nothing waits and the table says so. `key` is
/// also told what has come from the peer.
#[inline(always)]
pub(super) fn at_once(
    cx: &mut Cx,
    ep: EndpointId,
    message: Message,
    prefix: Bytes<'_>,
    buffer: &Buffer,
    key: impl FnOnce(&mut Link, &Registrations, Count) -> SelectKey,
) -> Option<Begun> {
    let endpoint =
        cx.endpoints.get_mut(ep).filter(|endpoint| endpoint.closing.is_none() && !buffer.is_on_gpu())?;
    let conn = cx.conns.get_mut(endpoint.conn).filter(|conn| conn.gate().is_clear)?;
    let (link, total) = (conn.link.as_mut()?, buffer.len().checked_add(prefix.len())?);
    let key = key(link, &cx.registrations, conn.received);
    let (plan, price) = (link.select(key, total)?, message.paid_for(total));
    let method = plan.method.filter(|_| price.is_none_or(|price| conn.credit.covers(price)))?;
    let mut parts = Parts::new();
    if !prefix.is_empty() {
        parts.push(prefix);
    }
    buffer.window(0, buffer.len(), &mut parts);
    let sent = cx.ifaces.am(link.messages.iface)?.send(
        link.messages.ep,
        &message.header(),
        &parts,
        total,
        method,
    )?;
    if let Some(price) = price {
        conn.credit.spend(price);
    }
    endpoint.sent.add(plan.protocol, buffer.len());
    Some(Begun { conn: endpoint.conn, sent, method })
}

/// Makes a request, unless all of the message has `begun` and is safe. There must be room for one.
#[inline(always)]
pub(super) fn follow_up(
    cx: &mut Cx,
    ep: EndpointId,
    (begun, total): (Option<Begun>, usize),
    buffer: &mut Buffer,
    user_data: UserData,
    op: impl FnOnce() -> Result<Op>,
) -> Result<Started> {
    let Some(Begun { conn, sent, method }) = begun else {
        let id = send::enqueue(cx, ep, user_data, op()?, buffer)?;
        return Ok(Started::Pending(id));
    };
    let is_whole = sent.bytes == total;
    if is_whole && (sent.buffered.is_none() || sent.is_corked) {
        send::note_buffered(cx, conn, sent);
        return Ok(Started::done(buffer.len()));
    }
    // Half a message cannot be taken back.
    let op = match op() {
        Ok(op) => op,
        Err(error) => {
            cx.fail(conn, error.clone());
            return Err(error);
        }
    };
    let (id, request) = cx.requests.add(user_data, op, buffer, (conn, ep))?;
    match sent.buffered.filter(|_| is_whole) {
        Some(seq) => {
            (request.done, request.stage) = (total, Stage::Buffered);
            send::await_flushed(cx, conn, id, seq);
            send::note_buffered(cx, conn, sent);
        }
        None => {
            request.stage = Stage::Sending;
            send::note_sent(cx, id, sent, total, method);
        }
    }
    Ok(Started::Pending(id))
}

#[inline(always)]
pub(crate) fn tagged(
    cx: &mut Cx,
    ep: EndpointId,
    label: Label,
    mode: SendMode,
    buffer: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    cx.requests.reserve()?;
    let mut is_unnoted = buffer.len() > MAX_SHORT;
    let begun = match mode {
        SendMode::Synchronous => None,
        _ => at_once(
            cx,
            ep,
            Message::eager(label, None, buffer.is_even()),
            Bytes::EMPTY,
            buffer,
            #[inline(always)]
            |link, registrations, received| {
                if std::mem::take(&mut is_unnoted) {
                    link.note_long_send(false, received.bytes);
                }
                tag_key(mode, buffer, link, registrations)
            },
        ),
    };
    if is_unnoted {
        note_long_send(cx, ep);
    }
    let started = follow_up(cx, ep, (begun, buffer.len()), buffer, user_data, || Ok(Op::TagSend { mode }))?;
    if let Started::Pending(id) = started
        && let Some(request) = cx.requests.get_mut(id)
    {
        request.set_label(label);
    }
    Ok(started)
}

fn note_long_send(cx: &mut Cx, ep: EndpointId) -> Option<()> {
    let conn = cx.conns.get_mut(cx.endpoints.get(ep)?.conn)?;
    let is_queued = !conn.gate().is_clear;
    conn.link.as_mut().map(|link| link.note_long_send(is_queued, conn.received.bytes))
}

#[inline(always)]
pub(crate) fn active(
    cx: &mut Cx,
    ep: EndpointId,
    (id, header): (AmId, &[u8]),
    AmOptions { reply, delivery }: AmOptions,
    buffer: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    if header.len() > MAX_AM_HEADER {
        return Err(Status::InvalidParam.because(format!(
            "an active message's header has {} bytes; the limit is {MAX_AM_HEADER}",
            header.len()
        )));
    }
    cx.requests.reserve()?;
    let reply = if reply { Some(cx.using(ep, |endpoint| endpoint.channel)?) } else { None };
    let (label, header) = (AmLabel { id, header_len: header.len() as u16, reply }, Bytes::of(header));
    let begun = at_once(
        cx,
        ep,
        Message::Active { label },
        header,
        buffer,
        #[inline(always)]
        |link, registrations, _| am_key(delivery, buffer, link, registrations),
    );
    follow_up(
        cx,
        ep,
        (begun, buffer.len().saturating_add(header.len())),
        buffer,
        user_data,
        #[inline(always)]
        || Ok(Op::AmSend { label, delivery, header: HeapBuf::copy_of(header)? }),
    )
}

pub(crate) fn stream(
    cx: &mut Cx,
    ep: EndpointId,
    buffer: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    let (channel, is_cut) = cx.using(ep, |endpoint| (endpoint.channel, endpoint.stream_cut.is_some()))?;
    let message = Message::Stream { channel };
    cx.requests.reserve()?;
    let key = |link: &mut Link, registrations: &Registrations, _| {
        choose::key(Operation::Stream, buffer, link, registrations)
    };
    let begun = match buffer.len() {
        0 => return Ok(Started::done(0)),
        1..=STREAM_PIECE if !is_cut => at_once(cx, ep, message, Bytes::EMPTY, buffer, key),
        _ => None,
    };
    follow_up(cx, ep, (begun, buffer.len()), buffer, user_data, || Ok(Op::StreamSend))
}

/// Takes one step with a message whose turn it is.
pub(super) fn advance(State { cx, protocols, handovers, .. }: &mut State, id: RequestId) -> Step {
    let Some((request, link)) =
        cx.requests.get(id).and_then(|request| Some((request, cx.link(request.conn)?)))
    else {
        return Step::Moved;
    };
    let (conn, buffer, len) = (request.conn, &request.buffer, request.end - request.done);
    let (key, len, header) = match &request.op {
        Op::TagSend { mode } => (tag_key(*mode, buffer, link, &cx.registrations), len, None),
        Op::AmSend { delivery, header, .. } => {
            (am_key(*delivery, buffer, link, &cx.registrations), len, Some(header.len()))
        }
        _ if cx
            .endpoints
            .get(request.endpoint)
            .is_none_or(|endpoint| endpoint.stream_cut.is_some_and(|cut| cut <= id)) =>
        {
            refuse_past_cut(cx, id);
            return Step::Moved;
        }
        _ => (choose::key(Operation::Stream, buffer, link, &cx.registrations), len.min(STREAM_PIECE), None),
    };
    choose::follow(cx, id, key, len, |cx, chosen, plan| {
        if !plan.is_rendezvous {
            return protocols.advance(cx, id, chosen, plan);
        }
        let step = await_rts(cx, conn, header).unwrap_or_else(|| protocols.advance(cx, id, chosen, plan));
        if step == Step::Moved && chosen.delivery != key.delivery {
            handovers.later(cx, id);
        } else if step == Step::Moved && cx.requests.get(id).is_some_and(|send| send.marks.is_wanted) {
            handovers.soon(cx, id);
        }
        step
    })
}

/// Fails a send of a stream that has been cut. If its own failure cut that, the reader now has all that will come.
#[cold]
fn refuse_past_cut(cx: &mut Cx, id: RequestId) -> Option<()> {
    let send = cx.requests.get_mut(id)?;
    let (conn, ep, own) = (send.conn, send.endpoint, send.error.take());
    if let Some(channel) = cx.endpoints.get(ep).map(|endpoint| endpoint.channel).filter(|_| own.is_some()) {
        send::post(cx, conn, Message::StreamCut { channel });
    }
    let earlier = || Status::ConnectionReset.because("an earlier part of the stream was not sent");
    ending::abort(cx, id, own.unwrap_or_else(earlier));
    Some(())
}

/// An active message's RTS needs credit for its `header`. A tagged one needs none, unless the peer has called a halt.
fn await_rts(cx: &mut Cx, conn: ConnId, header: Option<usize>) -> Option<Step> {
    let reason = match header.map(|len| flow::ask_credit(cx, conn, len, Class::Active)) {
        Some(Verdict::Granted) => return None,
        Some(Verdict::Pending) => Reason::Credit,
        Some(Verdict::Refused) => Reason::Refused(Class::Active),
        None => cx.conns.get(conn)?.credit.is_halted.then_some(Reason::Refused(Class::Tagged))?,
    };
    Some(Step::Wait(reason))
}

/// Withdraws a request if nothing has come of it yet. One whose RTS has left ends later, either way.
pub(crate) fn cancel(cx: &mut Cx, id: RequestId) -> Option<()> {
    let request = cx.requests.get(id)?;
    let is_untouched =
        request.done == 0 && cx.conns.get(request.conn).is_none_or(|conn| conn.queue.sending() != Some(id));
    match (&request.op, request.stage) {
        (_, Stage::Posted) => {}
        (op, Stage::Queued) if op.is_message() && is_untouched => {}
        (Op::StreamReceive { .. }, _) if is_untouched => {}
        (Op::TagSend { .. }, Stage::Unmatched) => {
            send::post(cx, request.conn, Message::Withdraw { send: id });
            return None;
        }
        _ => return None,
    }
    ending::retract(cx, id, Status::Canceled.into());
    Some(())
}
