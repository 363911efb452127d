//! Waiting until earlier operations have taken effect, and telling of those that failed with nobody to hear.
//!
//! A flush first waits on its endpoint's list for the operations before it. Then it waits for the connection: only
//! one-sided messages need the peer's word, and any other has taken effect once the transport can no longer lose it.

use std::sync::atomic::{Ordering, fence};

use rucx_ucs::{Error, Result, Status};

use super::state::State;
use crate::conn::{Closing, Connection, Cx, Endpoint, Wants, ending, endpoints, ledger, replies, send};
use crate::datatype::Buffer;
use crate::proto::{Reason, Step};
use crate::request::{Op, Owner, Place, Request, Stage};
use crate::types::{ConnId, EndpointId, Outcome, RequestId, Started, UserData};
use crate::wire::Message;

#[inline]
pub(crate) fn endpoint(state: &mut State, ep: EndpointId, user_data: UserData) -> Result<Started> {
    // For the stores to mapped memory.
    fence(Ordering::SeqCst);
    let (id, is_idle) = match state.cx.endpoint(ep) {
        Ok(endpoint) => (endpoint.conn, endpoint.ledger().open.is_empty()),
        Err(_) if state.cx.endpoints.is_dormant(ep) => {
            return state.cx.check_running().map(|()| Started::done(0));
        }
        Err(error) => return Err(error),
    };
    let conn = state.cx.conns.get_mut(id).ok_or(Status::NotConnected)?;
    conn.one_sided.note_flush();
    if is_idle && conn.is_flushed() {
        let (error, unhandled) = outcome(&mut state.cx, ep, true);
        return Ok(Started::Done(Outcome { error, unhandled, ..Outcome::default() }));
    }
    add(state, user_data, None, (id, ep)).map(Started::Pending)
}

pub(crate) fn worker(state: &mut State, user_data: UserData) -> Result<Started> {
    fence(Ordering::SeqCst);
    let cx = &mut state.cx;
    // Closing by force is how a program gets away from a peer that does not answer.
    let is_due =
        |conn: &Connection| conn.has_unfinished() || !conn.is_flushed() && conn.endpoints().len() > 0;
    let error = cx.conns.iter().filter(|(_, conn)| conn.error().is_some()).find_map(|(_, conn)| {
        conn.endpoints()
            .filter_map(|ep| cx.endpoints.get(ep))
            .find_map(|endpoint| conn.loss(endpoint.has_lost).filter(|_| endpoint.is_claimed))
    });
    if !cx.conns.iter().any(|(_, conn)| is_due(conn)) {
        return Ok(Started::Done(Outcome { error: cx.lost.take().or(error), ..Outcome::default() }));
    }
    // It counts this call as a part, so that it ends even if there is no other.
    let (whole, request) = cx.requests.add(
        user_data,
        Op::FlushAll { left: 1, error },
        &mut Buffer::default(),
        Default::default(),
    )?;
    request.stage = Stage::Asked;
    let (mut cursor, mut added) = (0, Ok(()));
    while let Some(conn) = state.cx.conns.next_where(&mut cursor, is_due).filter(|_| added.is_ok()) {
        added = add_parts(state, whole, conn);
    }
    end_part(&mut state.cx, whole, added.err());
    Ok(Started::Pending(whole))
}

/// One for each endpoint that has operations open, and one for the connection.
fn add_parts(state: &mut State, whole: RequestId, id: ConnId) -> Result<()> {
    let (cx, mut parts) = (&state.cx, Vec::new());
    let conn = cx.conns.get(id).ok_or(Status::NotConnected)?;
    let is_busy = |ep: &EndpointId| {
        cx.endpoints.get(*ep).is_some_and(|it| !it.ledger().open.is_empty() && !it.is_abandoned())
    };
    // An endpoint's part may be cancelled, and so cannot stand for the others' puts.
    let of_connection = (!conn.is_flushed() && !is_abandoned(cx, conn)).then_some(EndpointId::default());
    for ep in of_connection
        .into_iter()
        .chain(conn.endpoints().take_while(|_| conn.has_unfinished()).filter(is_busy))
    {
        parts.try_reserve(1)?;
        parts.push(ep);
    }
    for ep in parts {
        add(state, UserData::default(), Some(whole), (id, ep))?;
        if let Some(Request { op: Op::FlushAll { left, .. }, .. }) = state.cx.requests.get_mut(whole) {
            *left += 1;
        }
    }
    Ok(())
}

fn add(
    state: &mut State,
    user_data: UserData,
    whole: Option<RequestId>,
    (conn, ep): (ConnId, EndpointId),
) -> Result<RequestId> {
    let (id, request) =
        state.cx.requests.add(user_data, Op::Flush { whole }, &mut Buffer::default(), (conn, ep))?;
    if whole.is_some() {
        request.marks.owner = Owner::Worker;
    }
    match state.cx.endpoints.get(ep).map(|endpoint| endpoint.ledger().open.is_empty()) {
        Some(false) => {
            if want_delivered(state, ep) {
                state.watches.start(&mut state.cx, ep);
            }
            ledger::move_to(&mut state.cx, id, Place::Open);
            state.cx.want_advance(ep);
            state.cx.want(conn, Wants::SEND | Wants::PUSH);
        }
        is_first => {
            ledger::move_to(
                &mut state.cx,
                id,
                if is_first.is_some() { Place::Replying } else { Place::Connection },
            );
            confirm(&mut state.cx, conn, id);
        }
    }
    Ok(id)
}

/// Has the sends since an endpoint's last flush go to the peer's worker even if no receive matches them. True if there
/// are any.
fn want_delivered(state: &mut State, ep: EndpointId) -> bool {
    let (requests, last) =
        (&state.cx.requests, state.cx.endpoints.get(ep).and_then(|endpoint| endpoint.ledger().open.last()));
    let backwards = std::iter::successors(last, |id| requests.before(*id))
        .map_while(|id| Some((id, &requests.get(id)?.op)));
    let since_flush = backwards.take_while(|(_, op)| !op.is_flush());
    let (first, has_messages) =
        since_flush.fold((None, false), |(_, has), (id, op)| (Some(id), has || op.is_message()));
    want_from(state, first);
    has_messages
}

/// The same, and for those that flushes have passed.
pub(crate) fn want_all_delivered(state: &mut State, ep: EndpointId) {
    want_delivered(state, ep);
    want_from(state, state.cx.endpoints.get(ep).and_then(|endpoint| endpoint.ledger().stalled.first()));
}

fn want_from(State { cx, handovers, .. }: &mut State, mut next: Option<RequestId>) {
    while let Some(id) = next {
        next = cx.requests.after(id);
        if cx
            .requests
            .get_mut(id)
            .is_some_and(|request| !std::mem::replace(&mut request.marks.is_wanted, true))
        {
            handovers.soon(cx, id);
        }
    }
}

/// Whether the program has no endpoint to a peer, and waits for the close of none.
pub(super) fn is_abandoned(cx: &Cx, conn: &Connection) -> bool {
    conn.endpoints().all(|ep| cx.endpoints.get(ep).is_none_or(Endpoint::is_abandoned))
}

/// Moves on the flushes, and the close, that no operation is ahead of any more.
pub(super) fn advance_endpoint(cx: &mut Cx, ep: EndpointId) {
    while let Some(endpoint) = cx.endpoints.get_mut(ep).filter(|_| !cx.is_shut_down) {
        let (conn, ledger) = (endpoint.conn, *endpoint.ledger());
        let (id, is_close) = match (ledger.open.first(), endpoint.closing) {
            (Some(first), _) if cx.requests.get(first).is_some_and(|request| request.op.is_flush()) => {
                (first, false)
            }
            (None, Some(Closing::Draining)) if ledger.stalled.is_empty() => return endpoints::remove(cx, ep),
            (None, Some(Closing::Waiting(close))) if ledger.stalled.is_empty() => {
                endpoint.closing = Some(Closing::Confirming);
                (close, true)
            }
            _ => return,
        };
        ledger::move_to(cx, id, Place::Replying);
        // With nothing to deliver, a client need not wait to be accepted.
        if is_close && cx.link(conn).is_none() { ending::complete(cx, id) } else { confirm(cx, conn, id) }
    }
}

/// Ends a flush or a close once all that has left for its peer has taken effect.
fn confirm(cx: &mut Cx, conn: ConnId, id: RequestId) {
    let takes_turn = |conn: &Connection| match conn.link {
        Some(_) => conn.error().is_none() && !conn.queue.is_paused(),
        None => !conn.is_flushed(),
    };
    match cx.conns.get(conn).filter(|conn| takes_turn(conn)).map(|conn| conn.gate().is_clear) {
        None => ending::complete(cx, id),
        Some(is_first) if !is_first || advance(cx, id) != Step::Moved => {
            send::queue_confirmation(cx, conn, id)
        }
        Some(_) => {}
    }
    if cx.conns.get(conn).is_some_and(|conn| conn.queue.last_buffered().is_some()) {
        cx.want(conn, Wants::SEND | Wants::PUSH);
    }
}

/// Takes one step with a flush, a close or either end of a list, whose turn it is.
pub(super) fn advance(cx: &mut Cx, id: RequestId) -> Step {
    let Some((request, link)) =
        cx.requests.get(id).and_then(|request| Some((request, cx.link(request.conn)?)))
    else {
        return Step::Moved;
    };
    let (conn_id, lane) = (request.conn, link.messages);
    // After a close the process may end abruptly, and its kernel may then drop what it still has.
    let is_backed_up = matches!(request.op, Op::Close)
        && cx.ifaces.am(lane.iface).is_some_and(|am| {
            am.push();
            am.backlog(lane.ep).is_backed_up
        });
    let Some(conn) = cx.conns.get_mut(conn_id).filter(|conn| conn.one_sided.underway().all == 0) else {
        return Step::Wait(Reason::Order);
    };
    conn.one_sided.note_flush();
    let buffered = conn.queue.last_buffered();
    if conn.one_sided.is_settled() && !is_backed_up {
        send::complete_after(cx, conn_id, id, buffered);
        return Step::Moved;
    }
    // An earlier question says nothing of the sends that are buffered behind it.
    let is_asked = !is_backed_up && buffered.is_none() && conn.one_sided.adopt_reply(id)
        || replies::ask(cx, conn_id, Message::Flush {}, id, 0);
    if let Some(request) = cx.requests.get_mut(id).filter(|_| is_asked) {
        request.stage = Stage::Asked;
    }
    Step::moved_if(is_asked)
}

/// What an endpoint's flush reports, and whether that is unhandled. Only one that somebody will look at `takes` the
/// failures that wait for it.
#[inline]
fn outcome(cx: &mut Cx, ep: EndpointId, takes: bool) -> (Option<Error>, bool) {
    let Some(endpoint) = cx.endpoints.get_mut(ep) else { return (None, false) };
    let fault = endpoint.fault.take_if(|_| takes);
    let unhandled = (fault.is_some() || endpoint.has_lost) && endpoint.is_trusting();
    (fault.or_else(|| cx.conns.get(endpoint.conn)?.loss(endpoint.has_lost)), unhandled)
}

/// The same for a flush that has ended, perhaps by an abort. A part of a worker's flush tells that instead.
pub(super) fn end(
    cx: &mut Cx,
    flush: &Request,
    whole: Option<RequestId>,
    error: Option<Error>,
) -> (Option<Error>, bool) {
    // What the peer's end means is judged below.
    let (conn, endpoint) = (cx.conns.get(flush.conn), cx.endpoints.get(flush.endpoint));
    let error = error.filter(|_| conn.is_none_or(|conn| conn.error().is_none()));
    let loss = conn.and_then(|conn| conn.loss(endpoint.is_some_and(|endpoint| endpoint.has_lost)));
    match (whole, error) {
        (Some(whole), error) => {
            let error = error.or(loss).filter(|error| error.status() != Status::Canceled || cx.is_shut_down);
            end_part(cx, whole, error);
            (None, false)
        }
        (None, None) if endpoint.is_some() => {
            outcome(cx, flush.endpoint, flush.marks.owner == Owner::Program)
        }
        // With no error, its endpoint's close has passed it.
        (None, error) => (error.or(loss), false),
    }
}

fn end_part(cx: &mut Cx, whole: RequestId, failure: Option<Error>) {
    if let Some(Request { op: Op::FlushAll { left, error }, .. }) = cx.requests.get_mut(whole) {
        (*left, *error) = (*left - 1, error.take().or(failure));
        if *left == 0 {
            ending::complete(cx, whole);
        }
    }
}

/// The failure of a flushing close that has ended, perhaps by an abort. Its endpoint goes.
pub(super) fn end_close(cx: &mut Cx, close: &Request, error: Option<Error>) -> Option<Error> {
    let endpoint = cx.endpoints.get_mut(close.endpoint)?;
    let error = match cx.conns.get(close.conn).and_then(Connection::error) {
        Some(loss) => endpoint.has_lost.then(|| loss.clone()),
        None => error,
    };
    let error = endpoint.fault.take().or(error);
    endpoints::remove(cx, close.endpoint);
    error
}
