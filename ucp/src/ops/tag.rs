//! Messages that receives match, at their receiver.

use rucx_ucs::{Result, Status};
use rucx_uct::{Bytes, BytesMut};

use super::rendezvous::{self, ON_HEAP};
use super::state::{Heir, State};
use crate::conn::{Cx, Payload, Sink, convert, ending, flow, send};
use crate::datatype::{Buffer, HeapBuf, InlineBytes, Plain};
use crate::matching::{Arrived, Body, INLINE, Match, Oldest, Wanted};
use crate::proto::{Taken, rts};
use crate::request::{Op, Request};
use crate::types::*;
use crate::wire::{Message, Rts};

pub(crate) fn receive(
    state: &mut State,
    wanted: Wanted,
    into: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    if let Some(message) = state.matching.find(wanted)? {
        return receive_waiting(state, message, into, user_data);
    }
    state.matching.post(wanted, into, user_data, &mut state.cx.requests).map(Started::Pending)
}

/// Posts a receive, unless a waiting message may fit it or that would need an allocation.
#[inline(always)]
pub(crate) fn post(
    state: &mut State,
    wanted: (Tag, TagMask),
    into: Plain,
    user_data: UserData,
) -> Option<RequestId> {
    if state.matching.may_have(wanted) {
        return None;
    }
    state.matching.posted(true).add(wanted, into, user_data, &mut state.cx.requests)
}

/// What the first step of a receive into a plain buffer has come to.
pub(crate) enum Began {
    Posted(RequestId),
    Received(Success),
}

/// Takes a waiting message that is all here, or else posts the receive. `None` if nothing came of it.
#[inline(always)]
pub(crate) fn begin(
    state: &mut State,
    wanted: (Tag, TagMask),
    into: Plain,
    user_data: UserData,
) -> Option<Began> {
    if state.matching.has_messages() {
        let room = into.room();
        let oldest = state.matching.find_or_take(
            wanted,
            room.len(),
            #[inline(always)]
            |tag, message| {
                let length = room.copy_from(message.data.bytes());
                (message.conn, Success { user_data, tag, length, ordinal: message.ordinal })
            },
        );
        match oldest.ok()? {
            Oldest::Taken((conn, success)) => {
                flow::release(&mut state.cx, conn, success.length, Class::Tagged);
                return Some(Began::Received(success));
            }
            Oldest::Indexed(message) => {
                return take_whole(state, message, room, user_data).map(Began::Received);
            }
            Oldest::None => {}
        }
    }
    state.matching.posted(true).add(wanted, into, user_data, &mut state.cx.requests).map(Began::Posted)
}

pub(crate) fn probe(state: &mut State, tag: Tag, mask: TagMask, claim: bool) -> Option<Probed> {
    let id = state.matching.find(Some((tag, mask))).ok()??;
    if claim {
        state.matching.claim(id);
    }
    let waiting = state.matching.messages().get(id)?;
    Some(Probed {
        tag: waiting.tag,
        length: waiting.message.body.length(),
        data: state.matching.remote_data(id),
        message: claim.then_some(id),
    })
}

/// Receives a waiting message with no request, if it is all here, fits, and has no remote data.
#[inline(never)]
fn take_whole(
    state: &mut State,
    message: MessageId,
    into: BytesMut<'_>,
    user_data: UserData,
) -> Option<Success> {
    let waiting = state.matching.messages().get(message).filter(|waiting| !waiting.message.has_data)?;
    let (tag, ordinal, conn) = (waiting.tag, waiting.ordinal, waiting.message.conn);
    let bytes = match &waiting.message.body {
        Body::Inline(bytes) => bytes.bytes(),
        Body::Eager { data, synchronous: None } if state.cx.conns.get(conn)?.inflow.is_none() => data.bytes(),
        _ => return None,
    };
    let length = (bytes.len() <= into.len()).then(|| into.copy_from(bytes))?;
    state.matching.discard(message);
    flow::release(&mut state.cx, conn, length, Class::Tagged);
    Some(Success { user_data, tag, length, ordinal })
}

pub(crate) fn receive_waiting(
    state: &mut State,
    message: MessageId,
    into: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    let plain = into.contiguous().filter(|_| into.is_plain());
    if let Some(success) = plain.and_then(|room| take_whole(state, message, room, user_data)) {
        return Ok(Started::Done(success.into()));
    }
    state.cx.requests.reserve()?;
    let unknown = || Status::NoElem.because("the message has been received already, or is another worker's");
    let data = state.matching.remote_data(message);
    let waiting = state.matching.remove(message).ok_or_else(unknown)?;
    let Arrived { conn, body, .. } = waiting.message;
    let (id, receive) =
        state.cx.requests.add(user_data, Op::TagReceive { mask: TagMask::ALL }, into, Default::default())?;
    receive.set_label(Label { tag: (!waiting.is_untagged).then_some(waiting.tag), data });
    receive.ordinal = waiting.ordinal;
    let buffered = body.buffered();
    receive_body(state, id, conn, message, body);
    flow::release(&mut state.cx, conn, buffered, Class::Tagged);
    Ok(Started::Pending(id))
}

/// Takes the oldest receive that fits, and has it report `label`.
pub(super) fn take_receive(state: &mut State, label: Label) -> Option<RequestId> {
    let id = state.matching.take_receive(label.tag, &mut state.cx.requests)?;
    state.cx.requests.get_mut(id).map(|receive| receive.set_label(label)).map(|()| id)
}

pub(super) fn receive_body(state: &mut State, id: RequestId, conn: ConnId, message: MessageId, body: Body) {
    if !matches!(body, Body::Rts(_)) && !rendezvous::tie(state, id, conn, body.length(), body.send()) {
        return;
    }
    let cx = &mut state.cx;
    match body {
        Body::Inline(data) => receive_whole(cx, id, data.bytes()),
        Body::Eager { data, .. } => {
            redirect(cx, conn, message, &data, id).unwrap_or_else(|| receive_whole(cx, id, data.bytes()))
        }
        Body::Rts(rts) => rendezvous::receive(state, id, conn, rts),
        Body::Lost { cause: Status::NoMemory, synchronous, length } => {
            if let Some(send) = synchronous {
                send::post(cx, conn, Message::Ack { send, failure: Some(Status::NoMemory) });
            }
            ending::abort(
                cx,
                id,
                Status::NoMemory.because(format!("there was no memory to keep a message of {length} bytes")),
            );
        }
        Body::Lost { .. } => ending::abort(cx, id, cx.error_of(conn)),
        Body::Returned { data: Some(data), .. } => receive_returned(cx, id, data),
        Body::Returned { data: None, .. } => {
            _ = cx.requests.get(id).map(|receive| state.heirs.insert(receive.ordinal, Heir::Receive(id)))
        }
    }
}

pub(super) fn receive_returned(cx: &mut Cx, id: RequestId, data: Result<HeapBuf>) {
    match data {
        Ok(data) => receive_whole(cx, id, data.bytes()),
        Err(error) => {
            // Nothing has come, though the error may be a truncation, after which a datatype unpacks what it has.
            _ = cx.requests.get_mut(id).map(|receive| receive.buffer.prepare(0));
            ending::abort(cx, id, error)
        }
    }
}

fn receive_whole(cx: &mut Cx, id: RequestId, data: Bytes<'_>) {
    let Some(receive) = cx.requests.get_mut(id) else { return };
    receive.buffer.write(0, data);
    receive.done = data.len();
    rts::complete_if_whole(cx, id);
}

/// Moves what has come of a message to a receive, if it is the one that is still arriving.
fn redirect(cx: &mut Cx, conn: ConnId, message: MessageId, data: &HeapBuf, id: RequestId) -> Option<()> {
    let inflow = cx
        .conns
        .get_mut(conn)?
        .inflow
        .as_mut()
        .filter(|inflow| matches!(inflow.sink, Sink::Unexpected(it) if it == message))?;
    let receive = cx.requests.get_mut(id)?;
    receive.buffer.write(0, data.bytes().take(inflow.landed));
    (receive.done, inflow.sink) = (inflow.landed, Sink::Request(id));
    Some(())
}

/// Copies a whole message to the oldest receive, if that is all that it takes. `is_found` follows [`Match::First`].
#[inline(always)]
pub(crate) fn deliver(state: &mut State, tag: Tag, data: Bytes<'_>, is_found: bool) -> bool {
    // Such receives are handed back before any request is, so none may end later than one.
    state.cx.requests.completed() == 0 && state.matching.deliver(tag, data, is_found)
}

/// Any other tagged message that has come whole.
#[inline(always)]
pub(crate) fn on_whole(state: &mut State, conn: ConnId, tag: Tag, data: Bytes<'_>) {
    match state.matching.posted(true).find(tag, &mut state.cx.requests) {
        None => keep_whole(state, conn, tag, data),
        Some(Match::First) if deliver(state, tag, data, true) => {}
        Some(found) => complete_whole(state, found, conn, tag, data),
    }
}

#[inline(never)]
fn complete_whole(state: &mut State, found: Match, conn: ConnId, tag: Tag, data: Bytes<'_>) {
    let id = state.matching.posted(true).take(found, &mut state.cx.requests);
    let is_done = state.cx.requests.complete_if_fits(
        id,
        data.len(),
        #[inline(always)]
        |receive| {
            (receive.tag, receive.length, receive.ordinal) = (tag, data.len(), state.matching.next_ordinal());
            receive.buffer.write(0, data);
        },
    );
    if !is_done {
        unpack_whole(state, id, conn, tag, data);
    }
}

#[inline(never)]
fn unpack_whole(state: &mut State, id: RequestId, conn: ConnId, tag: Tag, data: Bytes<'_>) {
    if let Some(receive) = state.cx.requests.get_mut(id) {
        receive.tag = tag;
    }
    if rendezvous::tie(state, id, conn, data.len(), None) {
        receive_whole(&mut state.cx, id, data);
    }
}

/// Keeps a whole message that no receive fits, if it is short and that takes no allocation.
#[inline(always)]
pub(crate) fn keep_fresh(state: &mut State, conn: ConnId, tag: Tag, data: Bytes<'_>) -> bool {
    let Some(bytes) = state.matching.keep_fresh(tag, conn, data.len()) else { return false };
    _ = flow::hold(&mut state.cx, conn, data.len(), Class::Tagged);
    bytes.fill(data);
    true
}

#[inline(never)]
fn keep_whole(state: &mut State, conn: ConnId, tag: Tag, data: Bytes<'_>) {
    state.matching.reserve_fresh();
    if !keep_fresh(state, conn, tag, data) {
        keep_indexed(state, conn, tag, data);
    }
}

#[inline(never)]
fn keep_indexed(state: &mut State, conn: ConnId, tag: Tag, data: Bytes<'_>) {
    let body = if data.len() <= INLINE {
        let mut bytes = InlineBytes::NONE;
        bytes.fill(data);
        Body::Inline(bytes)
    } else {
        let mut body = room_for(&mut state.cx, data.len(), None);
        if let Body::Eager { data: room, .. } = &mut body {
            room.room().copy_from(data);
        }
        body
    };
    if let Err(error) = keep(state, conn, tag.into(), body) {
        state.cx.fail(conn, error);
    }
}

fn room_for(cx: &mut Cx, length: usize, synchronous: Option<RequestId>) -> Body {
    match cx.waiting_room(length, ON_HEAP) {
        Ok(data) => Body::Eager { data, synchronous },
        Err(error) => Body::Lost { length, cause: error.status(), synchronous },
    }
}

#[inline(always)]
fn keep(state: &mut State, conn: ConnId, label: Label, body: Body) -> Result<MessageId> {
    let buffered = body.buffered();
    let message = state.matching.keep(label, None, conn, body)?;
    flow::hold(&mut state.cx, conn, buffered, Class::Tagged).map(|()| message)
}

/// Any other message that comes with its data.
pub(crate) fn on_eager(
    state: &mut State,
    conn: ConnId,
    label: Label,
    synchronous: Option<RequestId>,
    payload: Payload<'_>,
    is_even: bool,
) -> Result<Taken> {
    let Some(id) = take_receive(state, label) else {
        let body = room_for(&mut state.cx, payload.total, synchronous);
        return keep(state, conn, label, body).map(|message| Taken::Into(Sink::Unexpected(message)));
    };
    let fits = |receive: &&mut Request| is_even && (1..=receive.buffer.len()).contains(&payload.total);
    if let Some(receive) = state.cx.requests.get_mut(id).filter(fits) {
        receive.buffer.unpack_piecewise();
    }
    if rendezvous::tie(state, id, conn, payload.total, synchronous)
        && is_even
        && let Err(error) = convert::expect(&mut state.cx, id, payload.total, is_even)
    {
        rendezvous::refuse(state, id, conn, synchronous, error);
    }
    Ok(Taken::Into(Sink::Request(id)))
}

pub(crate) fn on_rts(state: &mut State, conn: ConnId, label: Label, rts: Rts) -> Result<()> {
    match take_receive(state, label) {
        Some(id) => receive_body(state, id, conn, MessageId::default(), Body::Rts(rts)),
        None => _ = keep(state, conn, label, Body::Rts(rts))?,
    }
    Ok(())
}

pub(crate) fn on_withdraw(state: &mut State, conn: ConnId, send: RequestId) -> Option<()> {
    let message = state.matching.find_by_send(conn, send).filter(|_| !state.intakes.has((conn, send)))?;
    // A probe has promised a claimed message to the program.
    state.matching.messages().get(message).filter(|waiting| !waiting.claimed || waiting.is_untagged)?;
    let buffered = state.matching.remove(message)?.message.body.buffered();
    send::post(&mut state.cx, conn, Message::Ack { send, failure: Some(Status::Canceled) });
    flow::release(&mut state.cx, conn, buffered, Class::Tagged);
    Some(())
}

/// Has the receive fail that matches a message whose rest will never come.
pub(crate) fn lose_unfinished(state: &mut State, sink: Option<Sink>) -> Option<()> {
    let Sink::Unexpected(message) = sink? else { return None };
    let arrived = state.matching.message_mut(message)?;
    let (conn, buffered) = (arrived.conn, arrived.body.buffered());
    arrived.body =
        Body::Lost { length: arrived.body.length(), cause: Status::ConnectionReset, synchronous: None };
    flow::hold(&mut state.cx, conn, 0, Class::Tagged).ok()?;
    flow::release(&mut state.cx, conn, buffered, Class::Tagged);
    Some(())
}
