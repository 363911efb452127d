//! Ending requests. Whatever an end sets off in a higher layer is left to the worker.

use rucx_ucs::{Error, Result};

use super::cx::Cx;
use super::ledger;
use super::send_queue::Rest;
use crate::access::Notice;
use crate::datatype::HeapBuf;
use crate::request::{List, Op, Owner, Place, Request, Rma, Stage};
use crate::types::{ConnId, EndpointId, RequestId};

/// Ends a request that has done its work.
#[inline]
pub(crate) fn complete(cx: &mut Cx, id: RequestId) {
    if cx.requests.get(id).is_some_and(|request| request.marks.place != Place::Nowhere) {
        ledger::move_to(cx, id, Place::Nowhere);
    }
    // It may not pass one that has yet to be wound up.
    let is_plain =
        !cx.requests.has_ended() && cx.requests.get(id).is_some_and(|it| needs_no_winding_up(cx, it));
    match cx.requests.get_mut(id) {
        Some(request) if is_plain => {
            request.plan = None;
            request.drop_sent_label();
            cx.requests.complete(id);
        }
        Some(_) => end(cx, id),
        None => {}
    }
}

#[inline(always)]
fn needs_no_winding_up(cx: &Cx, request: &Request) -> bool {
    let owns_nothing = match &request.op {
        Op::TagSend { .. }
        | Op::TagReceive { .. }
        | Op::StreamSend
        | Op::StreamReceive { .. }
        | Op::AmFetch => true,
        Op::AmSend { header, .. } => header.is_empty(),
        Op::Flush { whole: None } => {
            request.marks.owner == Owner::Program && has_nothing_to_tell(cx, request)
        }
        _ => false,
    };
    owns_nothing
        && request.buffer.is_plain()
        && request.length <= request.buffer.len()
        && request.claim.is_none()
}

/// Whether a flush has no failure to report, and no buffer to wait for.
fn has_nothing_to_tell(cx: &Cx, flush: &Request) -> bool {
    !cx.requests.has_in_use()
        && cx.conns.get(flush.conn).is_some_and(|conn| conn.error.is_none())
        && cx
            .endpoints
            .get(flush.endpoint)
            .is_some_and(|endpoint| endpoint.fault.is_none() && !endpoint.has_lost)
}

fn end(cx: &mut Cx, id: RequestId) {
    cx.requests.end(id);
    cx.lists.is_due = true;
}

pub(crate) fn finish(cx: &mut Cx, id: RequestId, result: Result<()>) {
    match result {
        Ok(()) => complete(cx, id),
        Err(error) => abort(cx, id, error),
    }
}

/// Ends a request in whatever stage it is. What was to receive a send fails too.
#[cold]
pub(crate) fn abort(cx: &mut Cx, id: RequestId, error: Error) {
    leave_gap(cx, id);
    retract(cx, id, error);
}

/// [`abort`], but a send that has not begun is as if it had never been made.
#[cold]
pub(crate) fn retract(cx: &mut Cx, id: RequestId, error: Error) {
    detach(cx, id);
    if let Some(notice) = notice_of(cx, id) {
        retract(cx, notice, error.clone());
    }
    note_loss(cx, id);
    ledger::move_to(cx, id, Place::Nowhere);
    if let Some(request) = cx.requests.get_mut(id) {
        request.error = Some(error);
        end(cx, id);
    }
}

/// Aborts every request that `wanted` picks.
#[cold]
pub(crate) fn abort_all(cx: &mut Cx, wanted: impl Fn(&Request) -> bool, error: &Error) {
    let mut cursor = 0;
    while let Some(id) = cx.requests.next_where(&mut cursor, &wanted) {
        abort(cx, id, error.clone());
    }
}

/// The same, among those on the list that `list` gives as it is now.
pub(crate) fn abort_listed(
    cx: &mut Cx,
    list: impl Fn(&Cx) -> Option<List>,
    wanted: impl Fn(&Request) -> bool,
    error: &Error,
) {
    // Aborting one may end the next too, so it goes on from the last that it has left alone.
    let mut kept = None;
    while let Some(id) = kept.map_or_else(|| list(cx)?.first(), |kept| cx.requests.after(kept)) {
        match cx.requests.get(id).is_some_and(&wanted) {
            true => abort(cx, id, error.clone()),
            false => kept = Some(id),
        }
    }
}

/// The same, among an endpoint's operations.
pub(crate) fn abort_of_endpoint(
    cx: &mut Cx,
    ep: EndpointId,
    wanted: impl Fn(&Request) -> bool,
    error: &Error,
) {
    for index in 0..3 {
        abort_listed(cx, |cx| Some(cx.endpoints.get(ep)?.ledger.lists()[index]), &wanted, error);
    }
}

pub(crate) fn abort_readers(cx: &mut Cx, ep: EndpointId, error: &Error) {
    abort_listed(cx, |cx| Some(cx.endpoints.get(ep)?.ledger.reading), |_| true, error);
}

/// Aborts the requests that wait for the transport: an endpoint's, or all.
#[cold]
pub(crate) fn abort_buffered(cx: &mut Cx, conn: ConnId, of: Option<EndpointId>, error: &Error) {
    let mut index = 0;
    while let Some(&(_, id)) = cx.conns.get(conn).and_then(|conn| conn.queue.buffered.get(index)) {
        if cx.requests.get(id).is_some_and(|request| of.is_none_or(|ep| request.endpoint == ep)) {
            abort(cx, id, error.clone());
        }
        index += 1;
    }
}

/// Has the receiver learn of a gap, where a send is being aborted before it has all left.
fn leave_gap(cx: &mut Cx, id: RequestId) -> Option<()> {
    let request = cx.requests.get(id)?;
    let queue = &mut cx.conns.get_mut(request.conn).filter(|conn| conn.error.is_none())?.queue;
    match request.op {
        Op::TagSend { .. } if request.stage == Stage::Queued && queue.sending() != Some(id) => {
            let error = queue.operations.leave_gap(id, request.label(), request.buffer.len()).err()?;
            cx.fail(request.conn, error);
        }
        Op::StreamSend if request.done < request.end => cut_stream(cx, id)?,
        _ => {}
    }
    Some(())
}

/// Lets no more of a stream leave, from this send on.
pub(crate) fn cut_stream(cx: &mut Cx, id: RequestId) -> Option<()> {
    let cut = &mut cx.endpoints.get_mut(cx.requests.get(id)?.endpoint)?.stream_cut;
    *cut = Some(cut.map_or(id, |cut| cut.min(id)));
    Some(())
}

/// Lets go of the buffer of a request that is being aborted in the middle of a message.
fn detach(cx: &mut Cx, id: RequestId) -> Option<()> {
    let request = cx.requests.get_mut(id)?;
    let (conn, queue) =
        (request.conn, &mut cx.conns.get_mut(request.conn).filter(|conn| conn.error.is_none())?.queue);
    let &Rest::Of { end, .. } = queue.rest.as_ref().filter(|_| queue.sending() == Some(id))? else {
        return None;
    };
    let copy = HeapBuf::new(end - request.done).and_then(|mut bytes| {
        let mut room = bytes.room();
        while !room.is_empty() {
            let copied = room.gather(&request.next_parts(room.len()), 0);
            request.buffer.staging_failure().map_or(Ok(()), Err)?;
            (request.done, room) = (request.done + copied, room.skip(copied));
        }
        Ok(bytes)
    });
    match copy {
        Ok(bytes) => queue.rest = Some(Rest::Owned { bytes, at: 0 }),
        Err(error) => cx.fail(conn, error),
    }
    Some(())
}

/// The notice that waits behind an operation which has yet to take effect.
fn notice_of(cx: &Cx, id: RequestId) -> Option<RequestId> {
    let Request { op: Op::Rma { key, at, kind }, conn, .. } = cx.requests.get(id)? else { return None };
    let is_counted = key.is_counted() && !matches!(kind, Rma::Notice(_));
    let next = cx.conns.get(*conn)?.queue.operations.second_after(id).filter(|_| is_counted)?;
    let op = &cx.requests.get(next)?.op;
    matches!(op, Op::Rma { at: told, kind: Rma::Notice(Notice { data: None, .. }), .. } if told == at)
        .then_some(next)
}

/// Accounts for a send that is about to fail as its peer, or this worker, goes.
fn note_loss(cx: &mut Cx, id: RequestId) -> Option<()> {
    let is_send = |request: &&Request| {
        request.is_undelivered() || request.stage == Stage::Buffered && !request.op.is_barrier()
    };
    let request = cx.requests.get(id).filter(is_send)?;
    let conn = cx.conns.get_mut(request.conn)?;
    if cx.is_leaving && request.is_undelivered() {
        conn.dropped.add(request.end);
    }
    cx.endpoints.get_mut(request.endpoint)?.has_lost |= conn.error.is_some();
    Some(())
}

/// Lets flushes pass a send that waits for the peer's program, if ours will hear of its end anyway.
pub(crate) fn set_aside(cx: &mut Cx, id: RequestId) {
    if cx
        .requests
        .get(id)
        .is_some_and(|request| (request.marks.owner, request.marks.place) == (Owner::Program, Place::Open))
    {
        ledger::move_to(cx, id, Place::Stalled);
    }
}
