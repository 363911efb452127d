//! Giving the transport a connection's messages: control messages, and those that carry a request's data.

use std::ops::Range;

use rucx_ucs::Result;
use rucx_uct::{Bytes, Method, Sent, Seq};

use super::connection::Wants;
use super::cx::Cx;
use super::send_queue::{Control, Rest, Turn};
use super::{ending, ledger};
use crate::collections::try_push;
use crate::credit::OVERHEAD;
use crate::datatype::{Buffer, HeapBuf};
use crate::request::{Op, Place, Stage};
use crate::signals::Urgency;
use crate::types::{Channel, ConnId, EndpointId, RequestId, UserData};
use crate::wire::Message;

/// How a try at sending went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moved {
    Something,
    NoRoom,
    NothingWaits,
}

/// Sends a control message, now or as soon as there is room.
#[inline]
pub(crate) fn post(cx: &mut Cx, id: ConnId, message: Message) {
    post_with(cx, id, message, Bytes::EMPTY);
}

#[inline(never)]
pub(crate) fn post_with(cx: &mut Cx, id: ConnId, message: Message, payload: Bytes<'_>) {
    let Some(conn) = cx.conns.get(id).filter(|conn| conn.is_open()) else { return };
    let sent = if conn.queue.takes_control() { send_control(cx, id, message, payload) } else { None };
    if sent != Some(payload.len())
        && let Err(error) = queue_control(cx, id, message, payload, sent)
    {
        cx.fail(id, error);
    }
    if message.is_awaited() {
        cx.await_peer(id);
    }
}

fn queue_control(
    cx: &mut Cx,
    id: ConnId,
    message: Message,
    payload: Bytes<'_>,
    sent: Option<usize>,
) -> Result<()> {
    let Some(conn) = cx.conns.get_mut(id) else { return Ok(()) };
    let rest = HeapBuf::copy_of(payload.skip(sent.unwrap_or(0)))?;
    if sent.is_some() {
        conn.queue.rest = Some(Rest::Owned { bytes: rest, at: 0 });
    } else {
        try_push(&mut conn.queue.control, Control { message, payload: rest, then: None })?;
        conn.queue.reply_bytes += reply_cost(message, payload.len());
    }
    conn.shut_gate();
    cx.keep_sending(id, Urgency::Later);
    Ok(())
}

fn reply_cost(message: Message, payload: usize) -> usize {
    if matches!(message, Message::Reply { .. }) { payload + OVERHEAD } else { 0 }
}

/// Sends a control message if it can leave at once.
pub(super) fn post_now(cx: &mut Cx, id: ConnId, message: Message) -> bool {
    cx.conns.get(id).is_some_and(|conn| conn.is_open() && conn.queue.takes_control())
        && send_control(cx, id, message, Bytes::EMPTY).is_some()
}

/// How much of the payload the transport took, if it took the message.
fn send_control(cx: &mut Cx, id: ConnId, message: Message, payload: Bytes<'_>) -> Option<usize> {
    let link = cx.conns.get(id)?.link.as_ref()?;
    let (lane, (_, method)) = (link.messages, link.in_message(payload.len()));
    let sent =
        cx.ifaces.am(lane.iface)?.send(lane.ep, &message.header(), &[payload], payload.len(), method)?;
    note_buffered(cx, id, sent);
    Some(sent.bytes)
}

/// Tells a peer that endpoints have been closed. Those that must wait share their messages.
pub(super) fn post_closed(cx: &mut Cx, id: ConnId, closed: Range<Channel>) -> bool {
    let is_sent = post_now(cx, id, Message::Closed { start: closed.start, end: closed.end });
    let Some(conn) = cx.conns.get_mut(id).filter(|conn| conn.is_open()) else { return is_sent };
    conn.tally.closes_sent += u64::from(is_sent);
    if !is_sent {
        conn.queue.closed.insert(closed);
        conn.shut_gate();
    }
    is_sent
}

/// Ends a request once the control message just posted is safe from this process's death.
pub(crate) fn complete_after_post(cx: &mut Cx, conn: ConnId, id: RequestId) {
    match (cx.conns.get_mut(conn).and_then(|conn| conn.queue.control.back_mut()), cx.requests.get_mut(id)) {
        (Some(control), Some(request)) => (control.then, request.stage) = (Some(id), Stage::Sending),
        _ => ending::complete(cx, id),
    }
}

/// Takes one step with what goes before any request's next message.
pub(crate) fn send_urgent(cx: &mut Cx, id: ConnId) -> Moved {
    let Some(queue) = cx.conns.get_mut(id).map(|conn| &mut conn.queue) else { return Moved::NoRoom };
    let is_sent = if queue.rest.is_some() {
        send_rest(cx, id).is_some()
    } else if let Some(control) = queue.control.pop_front() {
        send_queued(cx, id, control).is_some()
    } else if let Some(closed) = queue.closed.pop() {
        post_closed(cx, id, closed)
    } else {
        return Moved::NothingWaits;
    };
    if is_sent { Moved::Something } else { Moved::NoRoom }
}

fn send_rest(cx: &mut Cx, id: ConnId) -> Option<()> {
    let conn = cx.conns.get_mut(id)?;
    let (lane, queue) = (conn.link.as_ref()?.messages, &mut conn.queue);
    let am = cx.ifaces.am(lane.iface)?;
    match queue.rest.as_mut()? {
        Rest::Owned { bytes, at } => {
            let sent = am.send_more(lane.ep, &[bytes.bytes().skip(*at)], Method::ZeroCopy)?;
            *at += sent.bytes;
            queue.moved += sent.bytes;
            if *at == bytes.len() {
                queue.rest = None;
            }
            note_buffered(cx, id, sent);
        }
        &mut Rest::Of { request: sending, end, method } => {
            let request = cx.requests.get(sending)?;
            let parts = request.next_parts(end - request.done);
            let sent = request
                .buffer
                .staging_failure()
                .map_or_else(|| Ok(am.send_more(lane.ep, &parts, method)), Err);
            drop(parts);
            // Half a message cannot be taken back.
            let sent = sent.map_err(|error| cx.fail(id, error)).ok()??;
            cx.conns.get_mut(id)?.queue.rest = None;
            note_sent(cx, sending, sent, end, method);
        }
    }
    Some(())
}

fn send_queued(cx: &mut Cx, id: ConnId, control: Control) -> Option<()> {
    let sent = send_control(cx, id, control.message, control.payload.bytes());
    let queue = &mut cx.conns.get_mut(id)?.queue;
    let Some(at) = sent else {
        queue.control.push_front(control);
        return None;
    };
    queue.reply_bytes -= reply_cost(control.message, control.payload.len());
    if at < control.payload.len() {
        queue.rest = Some(Rest::Owned { bytes: control.payload, at });
    }
    if let Some(request) = control.then {
        ending::complete(cx, request);
    }
    Some(())
}

/// Starts a message that carries the request's next `len` bytes. What the transport does not take now follows by
/// itself, and the request ends once its last byte has left. False if there is no room, and nothing has left.
pub(crate) fn emit(cx: &mut Cx, id: RequestId, message: Message, len: usize, method: Method) -> bool {
    let Some(request) = cx.requests.get(id) else { return false };
    let (conn, end, cuts_stream) =
        (request.conn, request.done + len, request.done > 0 && matches!(request.op, Op::StreamSend));
    let Some(lane) = cx.link(conn).map(|link| link.messages) else { return false };
    let parts = request.next_parts(len);
    let send = || {
        Ok(cx.ifaces.am(lane.iface).and_then(|am| am.send(lane.ep, &message.header(), &parts, len, method)))
    };
    let sent = request.buffer.staging_failure().map_or_else(send, Err);
    drop(parts);
    match sent {
        Ok(sent) => sent.inspect(|sent| note_sent(cx, id, *sent, end, method)).is_some(),
        Err(error) => {
            // Its reader could not tell that bytes are missing.
            if cuts_stream {
                cx.fail(conn, error.clone());
            }
            ending::retract(cx, id, error);
            false
        }
    }
}

#[inline(always)]
pub(crate) fn note_buffered(cx: &mut Cx, id: ConnId, sent: Sent) {
    if let Some(conn) = cx.conns.get_mut(id).filter(|_| sent.buffered.is_some()) {
        conn.queue.last_buffered = sent.buffered;
        cx.keep_sending(id, Urgency::Soon);
    }
}

/// Accounts for a part of the message that ends at `end` of the request.
#[inline]
pub(crate) fn note_sent(cx: &mut Cx, id: RequestId, sent: Sent, end: usize, method: Method) {
    let Some(request) = cx.requests.get_mut(id) else { return };
    let (conn_id, Some(conn)) = (request.conn, cx.conns.get_mut(request.conn)) else { return };
    request.done += sent.bytes;
    conn.queue.moved += sent.bytes;
    if request.done < end {
        conn.queue.rest = Some(Rest::Of { request: id, end, method });
        conn.shut_gate();
        if request.marks.place == Place::Nowhere {
            ledger::move_to(cx, id, Place::Open);
        }
        cx.keep_sending(conn_id, Urgency::Later);
    } else if request.done == request.end {
        // Its staging buffers can serve the next send. Nothing was fetched that has not left.
        let _ = request.buffer.settle();
        if request.op.is_synchronous() && !matches!(request.stage, Stage::Granted { .. }) {
            request.stage = Stage::Unmatched;
            ledger::move_to(cx, id, Place::Replying);
            cx.await_peer(conn_id);
        } else {
            complete_after(cx, conn_id, id, sent.buffered);
        }
    }
    note_buffered(cx, conn_id, sent);
}

/// Ends a request once the transport has let go of all up to `seq`.
#[inline(always)]
pub(crate) fn complete_after(cx: &mut Cx, conn_id: ConnId, id: RequestId, seq: Option<Seq>) {
    let (Some(seq), Some(_), Some(request)) = (seq, cx.conns.get(conn_id), cx.requests.get_mut(id)) else {
        return ending::complete(cx, id);
    };
    request.stage = Stage::Buffered;
    if matches!(request.marks.place, Place::Open | Place::Stalled) {
        ledger::move_to(cx, id, Place::Nowhere);
    }
    await_flushed(cx, conn_id, id, seq);
}

/// The same for a request that is [`Stage::Buffered`] and on no list.
#[inline(always)]
pub(crate) fn await_flushed(cx: &mut Cx, conn_id: ConnId, id: RequestId, seq: Seq) {
    if let Some(Err(error)) =
        cx.conns.get_mut(conn_id).map(|conn| try_push(&mut conn.queue.buffered, (seq, id)))
    {
        cx.fail(conn_id, error.clone());
        ending::abort(cx, id, error);
    }
}

/// Ends the sends that the transport has let go of, and counts them.
pub(crate) fn end_flushed(cx: &mut Cx, id: ConnId) -> usize {
    let holder = cx.conns.get(id).filter(|conn| conn.queue.last_buffered.is_some());
    let lane = holder.and_then(|conn| Some(conn.link.as_ref()?.messages));
    let Some(flushed) = lane.and_then(|lane| Some(cx.ifaces.am(lane.iface)?.flushed(lane.ep))) else {
        return 0;
    };
    let mut ended = 0;
    while let Some(queue) = cx.conns.get_mut(id).map(|conn| &mut conn.queue) {
        let Some(&(_, request)) = queue.buffered.front().filter(|(seq, _)| *seq <= flushed) else {
            queue.last_buffered = queue.last_buffered.filter(|seq| *seq > flushed);
            break;
        };
        queue.buffered.pop_front();
        ending::complete(cx, request);
        ended += 1;
    }
    ended
}

/// Makes a request, and puts it behind its connection's others.
#[inline(never)]
pub(crate) fn enqueue(
    cx: &mut Cx,
    ep: EndpointId,
    user_data: UserData,
    op: Op,
    buffer: &mut Buffer,
) -> Result<RequestId> {
    let conn = cx.using(ep, |endpoint| endpoint.conn)?;
    open(cx, (conn, ep), user_data, op, buffer).inspect(|id| take_turn(cx, conn, *id))
}

/// Makes a request that flushes and fences wait for, and room for it in the send queue.
#[inline]
pub(crate) fn open(
    cx: &mut Cx,
    (conn, ep): (ConnId, EndpointId),
    user_data: UserData,
    op: Op,
    buffer: &mut Buffer,
) -> Result<RequestId> {
    cx.conns.get_mut(conn).map_or(Ok(()), |conn| conn.queue.operations.reserve())?;
    let (id, _) = cx.requests.add(user_data, op, buffer, (conn, ep))?;
    ledger::move_to(cx, id, Place::Open);
    note_unfenced(cx, conn);
    Ok(id)
}

/// [`enqueue`] for a request that exists already.
pub(crate) fn queue_up(cx: &mut Cx, conn: ConnId, id: RequestId) {
    ledger::move_to(cx, id, Place::Open);
    note_unfenced(cx, conn);
    take_turn(cx, conn, id);
}

/// Puts an open request behind its connection's others.
pub(crate) fn take_turn(cx: &mut Cx, conn_id: ConnId, id: RequestId) {
    let Some(conn) = cx.conns.get_mut(conn_id).filter(|conn| conn.error.is_none()) else {
        // It never joined the queue, so the connection has not lost it.
        ledger::move_to(cx, id, Place::Nowhere);
        return ending::abort(cx, id, cx.error_of(conn_id));
    };
    if let Err(error) = conn.queue.operations.push(Turn::Of(id)) {
        return ending::retract(cx, id, error);
    }
    conn.shut_gate();
    cx.dial(conn_id);
    cx.want(conn_id, Wants::SEND);
}

pub(super) fn note_unfenced(cx: &mut Cx, id: ConnId) {
    if !cx.enlist(id, Wants::UNFENCED) {
        return;
    }
    // With no fence, the list would keep every connection that there has ever been.
    if cx.lists.unfenced.len() > 2 * cx.conns.len() {
        cx.lists.unfenced.retain(|id| cx.conns.get(*id).is_some());
    }
    cx.lists.unfenced.push(id);
}

/// Has each connection's later operations wait for its gets and atomics, and for any class that is refused credit.
#[inline(always)]
pub(crate) fn fence(cx: &mut Cx) {
    while let Some(id) = cx.lists.unfenced.pop() {
        fence_one(cx, id);
    }
}

#[inline(never)]
fn fence_one(cx: &mut Cx, id: ConnId) {
    cx.delist(id, Wants::UNFENCED);
    let is_due = |conn: &&mut super::connection::Connection| {
        conn.error.is_none() && (!conn.queue.operations.is_empty() || conn.one_sided.is_reading())
    };
    let Some(conn) = cx.conns.get_mut(id).filter(is_due) else { return };
    conn.shut_gate();
    match conn.queue.operations.push(Turn::Fence) {
        Ok(()) => cx.keep_sending(id, Urgency::Later),
        Err(error) => cx.fail(id, error),
    }
}

/// Queues a send whose receiver has asked for its data in messages.
pub(crate) fn queue_granted(cx: &mut Cx, conn_id: ConnId, id: RequestId) -> Result<()> {
    let Some(conn) = cx.conns.get_mut(conn_id) else { return Ok(()) };
    try_push(&mut conn.queue.granted, id)?;
    conn.shut_gate();
    cx.keep_sending(conn_id, Urgency::Later);
    Ok(())
}

/// Queues such a send again, if it has paused.
pub(crate) fn unpause(cx: &mut Cx, id: RequestId) {
    if let Some(request) = cx.requests.get_mut(id)
        && let (Stage::Paused { receive }, conn) = (request.stage, request.conn)
    {
        request.stage = Stage::Granted { receive };
        queue_granted(cx, conn, id).unwrap_or_else(|error| cx.fail(conn, error));
    }
}

/// Queues a flush or a close that has only the connection left to wait for.
pub(crate) fn queue_confirmation(cx: &mut Cx, conn_id: ConnId, id: RequestId) {
    let Some(conn) = cx.conns.get_mut(conn_id) else { return };
    conn.shut_gate();
    match try_push(&mut conn.queue.confirmations, id) {
        Ok(()) => cx.want(conn_id, Wants::SEND | Wants::PUSH),
        Err(error) => cx.fail(conn_id, error),
    }
}
