//! `inline`, `copy` and `zero-copy` for puts, gets and atomics: messages, which the target applies in order.

use std::mem;

use arrayvec::ArrayVec;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Bytes, BytesMut};
use zerocopy::IntoBytes;

use super::interface::{Proto, Step, Taken};
use super::{one_sided, rts};
use crate::access::{Access, RemoteAccess};
use crate::conn::{
    Cx, MAX_REPLY, Payload, QueuedEvent, REPLY_WINDOW, Sink, Wants, ending, flow, racing, replies, send,
};
use crate::datatype::HeapBuf;
use crate::request::{Op, Request, Rma, Stage};
use crate::select::{Estimate, Local, Operation, Plan, Query, Remote, SelectKey};
use crate::types::{Class, ConnId, EndpointId, RegionId, RequestId};
use crate::wire::{AtomicForm, Extent, Message, violation};

/// Control messages can pass between the pieces of a put.
pub(crate) const PUT_PIECE: usize = 1 << 20;

type Extents = ArrayVec<Extent, { Extent::MAX_COUNT }>;

#[derive(Default)]
pub(crate) struct Messages;

impl Proto for Messages {
    fn estimate(query: Query<'_>) -> Vec<Estimate<'_>> {
        let SelectKey { op, remote, gpu, .. } = query.key;
        let is_device_far = query.lanes.rails.first().is_some_and(|rail| rail.is_far_from(gpu));
        let yields_to = one_sided::yields_to(query.key).filter(|_| !is_device_far);
        match op {
            Operation::PutGet | Operation::Atomic if remote != Remote::DeviceAtomics => {
                query.messages().map(|row| Estimate { yields_to, ..row }).into()
            }
            _ => Vec::new(),
        }
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, selected: SelectKey, plan: Plan) -> Step {
        let Some(&Request { ref op, endpoint, done, end, .. }) = cx.requests.get(id) else {
            return Step::Moved;
        };
        if let Op::Rma { kind: Rma::Get { .. }, .. } = op {
            return Step::moved_if(send_gets(cx, id, selected, plan).is_some());
        }
        if end - done <= PUT_PIECE
            && let Some(wait) = one_sided::await_credit(cx, id)
        {
            return wait;
        }
        let Some((conn, len)) = send_next(cx, id) else { return Step::moved_if(false) };
        note_sent(cx, (conn, endpoint), id, plan, len);
        Step::Moved
    }

    #[inline]
    fn on_message(
        &mut self,
        cx: &mut Cx,
        conn: ConnId,
        message: Message,
        payload: Payload<'_>,
    ) -> Result<Taken> {
        match message {
            Message::Reply { failure, value } => return on_reply(cx, conn, failure, value, payload),
            Message::Put { region, at, .. } | Message::PutAndFlush { region, at, .. } => {
                cx.has_served = true;
                let Some(data) = payload.whole() else { return Ok(Taken::Into(Sink::Region(region, at))) };
                let sink =
                    cx.memory.regions.write(region, at, data).map_or_else(Sink::Refused, |()| Sink::Nowhere);
                self.on_landed(cx, conn, message, &sink)?;
            }
            // Its payload is the end of what it covers.
            Message::Notice { region, at, length, form, .. } => {
                if payload.total > length
                    || (payload.total > 0 || form.has_data) && form.access != Access::REMOTE_WRITE
                {
                    return Err(violation("a notice does not cover its payload"));
                }
                cx.has_served = true;
                let admitted = cx.memory.regions.admit(region, at, length, form.access);
                return Ok(match admitted {
                    Ok(_) => Taken::Into(Sink::Region(region, at.offset(length - payload.total))),
                    Err(error) if payload.total > 0 => Taken::Into(Sink::Refused(error)),
                    // The operation itself has succeeded or failed already.
                    Err(_) => Taken::Yes,
                });
            }
            Message::Array { array, .. } if payload.total != array.inputs_length() => {
                return Err(violation("an atomic's inputs do not suit its array"));
            }
            Message::Gets { count, .. }
                if count > Extent::MAX_COUNT || payload.total != count * size_of::<Extent>() =>
            {
                return Err(violation("its list of gets is malformed"));
            }
            Message::Array { .. } | Message::Gets { .. } => match payload.whole() {
                Some(inputs) => serve_with(cx, conn, message, inputs)?,
                None => {
                    return Ok(Taken::Into(Sink::Heap(
                        HeapBuf::unfilled(payload.total)?,
                        HeapBuf::default(),
                    )));
                }
            },
            Message::Get { region, at, length } => serve_gets(cx, conn, region, &[Extent::new(at, length)])?,
            Message::Atomic { region, at, form, operand, expected, .. } => {
                cx.has_served = true;
                match cx.memory.regions.atomic(region, at, form.with(operand, expected)) {
                    old if form.fetches => reply(cx, conn, old.map(|old| (old, Bytes::EMPTY)))?,
                    old => old.map_or_else(|error| report_fault(cx, conn, message, &error), drop),
                }
            }
            // Messages take effect as they arrive, so all before it have.
            Message::Flush {} => reply(cx, conn, Ok((0, Bytes::EMPTY)))?,
            _ => return Ok(Taken::No),
        }
        Ok(Taken::Yes)
    }

    fn on_landed(&mut self, cx: &mut Cx, conn: ConnId, message: Message, sink: &Sink) -> Result<()> {
        match (message, sink) {
            (_, Sink::Refused(error)) => report_fault(cx, conn, message, error),
            (Message::Reply { .. }, _) => end_reply(cx, conn),
            (Message::Array { .. } | Message::Gets { .. }, Sink::Heap(inputs, _)) => {
                serve_with(cx, conn, message, inputs.bytes())?
            }
            (Message::Notice { region, at, length, form, data, .. }, _) => {
                if let Ok(offset) = cx.memory.regions.admit(region, at, length, form.access) {
                    let access = RemoteAccess {
                        region,
                        offset,
                        length,
                        access: form.access,
                        data: form.has_data.then_some(data),
                    };
                    cx.events.push(QueuedEvent::Notice(conn, access))?;
                    flow::hold(cx, conn, 0, Class::OneSided)?;
                }
            }
            _ => {}
        }
        if let Message::PutAndFlush { .. } = message {
            reply(cx, conn, Ok((0, Bytes::EMPTY)))
        } else {
            Ok(())
        }
    }
}

fn note_sent(cx: &mut Cx, (conn, ep): (ConnId, EndpointId), id: RequestId, plan: Plan, len: usize) {
    if let Some(request) = cx.requests.get_mut(id) {
        request.plan = Some(plan);
    }
    if let Some((protocol, _)) = cx.link(conn).map(|link| link.in_message(len)) {
        cx.count_sent(ep, protocol, len);
    }
}

/// Asks, in one message, for as much as the window allows of the get `first` and of the like ones queued behind it.
/// `None` if the window is full.
fn send_gets(cx: &mut Cx, first: RequestId, selected: SelectKey, plan: Plan) -> Option<()> {
    let &Request { op: Op::Rma { ref key, .. }, conn, plan: taken, .. } = cx.requests.get(first)? else {
        return None;
    };
    let (region, piece) = (key.region(), replies::longest(cx.conns.get(conn)?));
    let (mut extents, mut id, mut passed) = (Extents::new(), first, 0);
    while extents.remaining_capacity() >= 2
        && let Some(is_last) = ask_for_piece(cx, id, (piece, plan), &mut extents)
    {
        if is_last {
            let Some(next) = follower(cx, (first, passed), selected, taken, plan) else { break };
            (id, passed) = (next, passed + 1);
        }
    }
    match extents[..] {
        [] => return None,
        [only] => send::post(cx, conn, Message::Get { region, at: only.at(), length: only.length() }),
        _ => {
            let message = Message::Gets { region, count: extents.len() };
            send::post_with(cx, conn, message, Bytes::of(extents.as_bytes()))
        }
    }
    Some(())
}

/// Adds the next bytes of a get, at most `piece`, to `extents`, and says whether they are its last.
fn ask_for_piece(
    cx: &mut Cx,
    id: RequestId,
    (piece, plan): (usize, Plan),
    extents: &mut Extents,
) -> Option<bool> {
    let &Request { op: Op::Rma { at, kind: Rma::Get { asked }, .. }, conn, endpoint, end, .. } =
        cx.requests.get(id)?
    else {
        return None;
    };
    let len = piece.min(end - asked);
    // One that runs past the end of its region must fail before any piece has landed.
    if asked == 0 && len < end {
        replies::expect(cx, conn, id, 0).then(|| extents.push(Extent::new(at.offset(end), 0)))?;
    }
    replies::expect(cx, conn, id, len).then(|| extents.push(Extent::new(at.offset(asked), len)))?;
    let request = cx.requests.get_mut(id)?;
    if let Op::Rma { kind, .. } = &mut request.op {
        *kind = Rma::Get { asked: asked + len };
    }
    if asked + len == end {
        request.stage = Stage::Asked;
    }
    note_sent(cx, (conn, endpoint), id, plan, len);
    Some(asked + len == end)
}

/// The operation behind `first` and the `passed` after that, if it is a get for which the table would say the same.
/// `taken` is the plan that `first` had been given beforehand.
fn follower(
    cx: &mut Cx,
    (first, passed): (RequestId, usize),
    selected: SelectKey,
    taken: Option<Plan>,
    plan: Plan,
) -> Option<RequestId> {
    let head = cx.requests.get(first)?;
    let conn = cx.conns.get_mut(head.conn)?;
    let id = conn.queue.operations.nth_behind(first, passed)?;
    let (next, link) = (cx.requests.get(id)?, conn.link.as_mut()?);
    let (Op::Rma { key, .. }, Op::Rma { key: next_key, kind: Rma::Get { .. }, .. }) = (&head.op, &next.op)
    else {
        return None;
    };
    let is_alike = (next_key, next.stage, next.marks.is_part) == (key, Stage::Queued, head.marks.is_part)
        && (selected.local, next.buffer.contiguous().is_some()) == (Local::Contiguous, true)
        && !link.registers();
    let its_plan = next.plan.or_else(|| taken.is_none().then(|| link.select(selected, next.end))?);
    (is_alike && its_plan == Some(plan)).then_some(id)
}

/// Sends the next message of a put or an atomic, and says how many bytes that is for. `None` if there is no room.
fn send_next(cx: &mut Cx, id: RequestId) -> Option<(ConnId, usize)> {
    let request = cx.requests.get(id)?;
    let &Request { op: Op::Rma { ref key, at, ref kind }, conn, endpoint, done, end, .. } = request else {
        return None;
    };
    let (region, from, fetches) = (key.region(), replies::origin(cx, endpoint), end > 0);
    let (message, len, reply_len) = match *kind {
        Rma::Put | Rma::Notice(_) => {
            let len = PUT_PIECE.min(end - done);
            let notice = one_sided::notice(cx, request).filter(|_| done + len == end);
            let (_, method) = cx.link(conn)?.in_message(len);
            send::emit(
                cx,
                id,
                notice.unwrap_or(Message::Put { region, at: at.offset(done), from }),
                len,
                method,
            )
            .then_some(())?;
            notice.inspect(|_| flow::spend(cx, conn, 0));
            replies::note_unconfirmed(cx, conn, endpoint);
            cx.await_peer(conn);
            return Some((conn, len));
        }
        Rma::Get { .. } => return None,
        Rma::Atomic(atomic) => {
            let (form, expected) = AtomicForm::of(atomic, fetches);
            (
                Message::Atomic { region, at, form, operand: atomic.operand, expected, from },
                atomic.width.bytes(),
                0,
            )
        }
        Rma::Array(array, _) => (Message::Array { region, at, array, fetches, from }, array.length, end),
    };
    if fetches {
        replies::expect(cx, conn, id, reply_len).then_some(())?
    } else {
        replies::note_unconfirmed(cx, conn, endpoint)
    }
    let request = cx.requests.get_mut(id)?;
    let inputs = match &mut request.op {
        Op::Rma { kind: Rma::Array(_, inputs), .. } => mem::take(inputs),
        _ => HeapBuf::default(),
    };
    request.stage = Stage::Asked;
    send::post_with(cx, conn, message, inputs.bytes());
    if !fetches {
        send::complete_after_post(cx, conn, id);
    }
    Some((conn, len))
}

fn on_reply(
    cx: &mut Cx,
    conn: ConnId,
    failure: Option<Status>,
    value: u64,
    payload: Payload<'_>,
) -> Result<Taken> {
    let total = payload.total;
    let pending = cx.conns.get(conn).and_then(|conn| conn.one_sided.next_reply());
    let pending = pending.filter(|pending| total == if failure.is_none() { pending.length } else { 0 });
    let id = pending.ok_or_else(|| violation("it gave a reply that was not asked for"))?.request;
    match (failure, cx.requests.get_mut(id)) {
        (Some(status), _) => ending::abort(cx, id, refusal(cx, conn, status)),
        (None, Some(Request { op: Op::Rma { kind: Rma::Atomic(_), .. }, buffer, done, end, .. })) => {
            buffer.store(value);
            *done = *end;
        }
        (None, _) => {}
    }
    match (payload.whole(), cx.requests.get_mut(id).filter(|_| total > 0)) {
        (None, _) => return Ok(Taken::Into(Sink::Request(id))),
        (Some(data), Some(request)) => {
            request.buffer.write(request.done, data);
            request.done += total;
        }
        (Some(_), None) => {}
    }
    end_reply(cx, conn);
    Ok(Taken::Yes)
}

fn end_reply(cx: &mut Cx, conn: ConnId) {
    if let Some((id, has_reopened)) = cx.conns.get_mut(conn).and_then(|conn| conn.one_sided.take_reply()) {
        // Progress would first take all the other replies, and the target would run out of work.
        if has_reopened {
            cx.want(conn, Wants::SEND);
        }
        racing::note_reply(cx, conn);
        rts::complete_if_whole(cx, id);
    }
}

#[cold]
pub(crate) fn refusal(cx: &Cx, conn: ConnId, status: Status) -> Error {
    status.because(format!(
        "{} refused a one-sided operation: the key is stale, or does not allow it",
        cx.name_of(conn)
    ))
}

/// Acts on a message that needs all of its payload first.
fn serve_with(cx: &mut Cx, conn: ConnId, message: Message, inputs: Bytes<'_>) -> Result<()> {
    cx.has_served = true;
    match message {
        Message::Gets { region, count } => {
            let mut extents = [Extent::default(); Extent::MAX_COUNT];
            BytesMut::of(extents.as_mut_bytes()).copy_from(inputs);
            serve_gets(cx, conn, region, &extents[..count])?;
        }
        Message::Array { region, at, array, fetches, .. } => {
            match cx.memory.regions.array(region, at, array, inputs, fetches) {
                old if fetches => {
                    reply(cx, conn, old.as_ref().map(|old| (0, old.bytes())).map_err(Error::clone))?
                }
                old => old.map_or_else(|error| report_fault(cx, conn, message, &error), drop),
            }
        }
        _ => {}
    }
    Ok(())
}

fn serve_gets(cx: &mut Cx, conn: ConnId, region: RegionId, extents: &[Extent]) -> Result<()> {
    if extents.iter().any(|extent| extent.length() > MAX_REPLY) {
        return Err(violation("it asked for too much at once"));
    }
    let parts = extents.iter().map(|extent| (extent.at(), extent.length()));
    cx.memory.clone().regions.read(region, parts, |data| reply(cx, conn, data.map(|data| (0, data))))
}

fn reply(cx: &mut Cx, id: ConnId, result: Result<(u64, Bytes<'_>)>) -> Result<()> {
    let conn = cx.conns.get_mut(id).ok_or(Status::NotConnected)?;
    if conn.queue.reply_bytes() > REPLY_WINDOW {
        return Err(violation("it keeps asking without reading the replies"));
    }
    if !conn.faulted.is_empty() {
        conn.faulted = Default::default();
    }
    cx.has_served = true;
    let (failure, (value, data)) =
        (result.as_ref().err().map(Error::status), result.unwrap_or((0, Bytes::EMPTY)));
    send::post_with(cx, id, Message::Reply { failure, value }, data);
    Ok(())
}

/// Tells the peer that an operation which has no reply was refused. Its endpoint's next flush then fails.
#[cold]
fn report_fault(cx: &mut Cx, id: ConnId, message: Message, error: &Error) {
    use Message::{Array, Atomic, Notice, Put, PutAndFlush};
    let (Put { region, at, from }
    | PutAndFlush { region, at, from }
    | Notice { region, at, from, .. }
    | Atomic { region, at, from, .. }
    | Array { region, at, from, .. }) = message
    else {
        return;
    };
    let Some(conn) = cx.conns.get_mut(id) else { return };
    rucx_ucs::debug!("refused a one-sided operation of {conn}: {error}");
    // That flush needs a reply first, so one report between two replies is enough.
    let is_told = conn.faulted.remove(from);
    conn.faulted.insert(from..from.next());
    if !is_told {
        send::post(cx, id, Message::Fault { failure: Some(error.status()), region, at, of: from });
    }
}
