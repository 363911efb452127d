//! Closing an endpoint. It outlives its handle until its operations have ended.

use rucx_ucs::{Error, Result, Status};

use super::flush;
use super::settle::settle;
use super::state::State;
use crate::conn::{Closing, Cx, Wants, ending, endpoints};
use crate::datatype::Buffer;
use crate::request::{Op, Owner, Request};
use crate::types::{CloseMode, ConnId, EndpointId, Started, UserData};

pub(crate) fn close(
    state: &mut State,
    ep: EndpointId,
    mode: CloseMode,
    user_data: UserData,
) -> Result<Started> {
    let cx = &mut state.cx;
    // To take one from among many is a search, where waking them all is done once.
    if cx.endpoints.is_lone_dormant(ep) && endpoints::remove_dormant(cx, ep) {
        return Ok(Started::done(0));
    }
    let Ok(conn) = cx.using(ep, |endpoint| endpoint.conn) else {
        // It may be dormant, with no memory to wake it.
        endpoints::remove_dormant(cx, ep);
        return Ok(Started::done(0));
    };
    let add = |cx: &mut Cx, op| {
        cx.requests.add(user_data, op, &mut Buffer::default(), (conn, ep)).map(|(id, _)| id)
    };
    // A forced close is how a program gets its buffers back, so it must work with no memory to spare.
    let request = (mode == CloseMode::Flush).then(|| add(cx, Op::Close)).transpose()?;
    let cancelled = Status::Canceled.because("the endpoint was closed");
    ending::abort_readers(cx, ep, &cancelled);
    let endpoint = cx.endpoint_mut(ep)?;
    // What was lost before has been reported, by its request or as the fault.
    (endpoint.closing, endpoint.has_lost) =
        (Some(request.map_or(Closing::Draining, Closing::Waiting)), false);
    state.streams.discard(cx, ep);
    if request.is_none() {
        cancel_all(cx, conn, ep, &cancelled);
    }
    flush::want_all_delivered(state, ep);
    state.cx.want_advance(ep);
    if let Some(request) = request {
        state.cx.want(conn, Wants::SEND | Wants::PUSH);
        state.watches.start(&mut state.cx, ep);
        return Ok(Started::Pending(request));
    }
    settle(state);
    if !state.cx.requests.in_use().any(|(_, request)| request.endpoint == ep) {
        return Ok(Started::done(0));
    }
    add(&mut state.cx, Op::CloseReport)
        .inspect(|report| ending::complete(&mut state.cx, *report))
        .map(Started::Pending)
}

fn cancel_all(cx: &mut Cx, conn: ConnId, ep: EndpointId, error: &Error) {
    ending::abort_of_endpoint(cx, ep, |request| request.marks.owner != Owner::Promised, error);
    ending::abort_buffered(cx, conn, Some(ep), error);
    // The worker's flushes no longer wait for a connection that has no endpoint left.
    if cx.conns.get(conn).is_some_and(|conn| !conn.requests().is_empty() && flush::is_abandoned(cx, conn)) {
        let is_part = |request: &Request| matches!(request.op, Op::Flush { whole: Some(_) });
        ending::abort_listed(cx, |cx| Some(cx.conns.get(conn)?.requests()), is_part, error);
    }
}
