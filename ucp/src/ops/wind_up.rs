//! Winding up a request that has ended: getting its buffer back, and working out what its owner is told.

use rucx_ucs::{Error, Status};

use super::state::State;
use super::{flush, list};
use crate::conn::{Cx, rdma};
use crate::proto::{Release, rts};
use crate::request::{Op, Owner, Request, Stage};
use crate::signals::Urgency;
use crate::types::{EndpointId, RequestId};

pub(super) fn wind_up(state: &mut State, id: RequestId, mut request: Request) {
    if let Op::ListEnd(parts) = &request.op
        && list::end_parts(&mut state.cx, parts, request.error.as_ref())
    {
        return state.cx.requests.end_again(id, request);
    }
    if release(state, id, &mut request) == Release::InUse {
        state.cx.signals.arm_timer(Urgency::Later);
        return state.cx.requests.keep_in_use(id, request);
    }
    let (cx, error) = (&mut state.cx, request.error.take().or(request.buffer.settle().err()));
    let (error, is_unhandled) = match &request.op {
        _ if request.marks.is_part => {
            if let Some(error) = error {
                list::fail_part(cx, id, &request, error);
            }
            return cx.requests.free(id);
        }
        &Op::TakeIn { send } => {
            state.intakes.end(cx, (request.conn, send), error.map_or(Ok(request.buffer.into_owned()), Err));
            return cx.requests.free(id);
        }
        &Op::ListStart(whole) => {
            // One that was aborted says nothing of how far the peer has come.
            if let Some(conn) = cx.conns.get_mut(request.conn).filter(|_| error.is_none()) {
                conn.applying = whole;
            }
            (None, false)
        }
        &Op::Flush { whole } => flush::end(cx, &request, whole, error),
        Op::FlushAll { error: of_parts, .. } => {
            (cx.lost.take_if(|_| request.marks.owner == Owner::Program).or(error).or(of_parts.clone()), false)
        }
        Op::Close => (flush::end_close(cx, &request, error), false),
        Op::CloseReport => (error, false),
        op => {
            let error = match op {
                Op::ListEnd(parts) => list::failure(cx, &request, parts, error),
                _ => error.or_else(|| {
                    (request.length > request.buffer.len()).then(|| Status::MessageTruncated.into())
                }),
            };
            let is_unhandled = error.as_ref().is_some_and(|error| is_unhandled(cx, &request, error));
            (error, is_unhandled)
        }
    };
    if request.marks.owner == Owner::Worker {
        return cx.requests.free(id);
    }
    if let Some(error) = &error {
        note_failure(cx, &mut request, error);
    }
    (request.error, request.marks.is_unhandled) = (error, is_unhandled);
    cx.requests.publish(id, request);
}

/// Takes an aborted request away from all that may be using its buffer.
fn release(
    State { cx, protocols, matching, .. }: &mut State,
    id: RequestId,
    request: &mut Request,
) -> Release {
    if request.op.is_barrier() {
        // Its end tells the program that the buffers before it are free.
        let is_ahead = |(_, other): (_, &Request)| {
            (other.conn, other.endpoint) == (request.conn, request.endpoint) && !other.op.is_barrier()
        };
        return if cx.requests.in_use().any(is_ahead) { Release::InUse } else { Release::Free };
    }
    if let (Op::TagReceive { mask }, Stage::Posted) = (&request.op, request.stage) {
        matching.withdraw(request.label().tag.map(|tag| (tag, *mask)), id, &mut cx.requests);
    } else if request.error.is_some()
        && !(rdma::release(cx, id) && protocols.abort(cx, id, request) == Release::Free)
    {
        return Release::InUse;
    }
    // Its RTS stays, so that the receive which matches that fails, and takes no later message.
    rts::close_claim(cx, request.conn, request.claim.take());
    if request.buffer.is_converting() { Release::InUse } else { Release::Free }
}

/// Sees to it that somebody hears of a failure.
#[cold]
fn note_failure(cx: &mut Cx, request: &mut Request, error: &Error) {
    match (request.marks.owner, &request.op) {
        (_, Op::StreamReceive { .. }) => {}
        _ if error.status() == Status::Canceled => {}
        (Owner::Program, _) => request.marks.is_fault = true,
        (_, Op::Flush { .. } | Op::FlushAll { .. } | Op::Close | Op::CloseReport) => {}
        _ => cx.keep_fault(request.endpoint, error.clone()),
    }
}

#[cold]
fn is_unhandled(cx: &Cx, request: &Request, error: &Error) -> bool {
    let trusts = |ep: EndpointId| cx.endpoints.get(ep).is_some_and(|endpoint| endpoint.is_trusting());
    match (&request.op, error.status()) {
        (_, Status::Canceled | Status::MessageTruncated) => false,
        (Op::TagReceive { .. } | Op::AmFetch, _) => {
            cx.conns.get(request.conn).is_some_and(|conn| conn.endpoints().any(trusts))
        }
        // The end of a stream is no fault.
        (Op::StreamReceive { .. }, Status::NotConnected) => false,
        // Declined by the receiver's handler, which is an answer and no fault.
        (Op::AmSend { .. }, _) if request.stage == Stage::Asked => false,
        _ => trusts(request.endpoint),
    }
}
