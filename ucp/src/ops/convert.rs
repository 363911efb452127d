//! Lending a request's generic datatype to the owner, and going on with the request once it is back.

use rucx_ucs::Error;
use rucx_uct::{Bytes, Loan};

use super::state::{Borrowing, State};
use crate::conn::{Cx, QueuedEvent, convert, ending, send};
use crate::datatype::{Buffer, Conversion, Job};
use crate::proto::rndv_pipeline;
use crate::request::{Op, Owner, Request};
use crate::signals::Urgency;
use crate::types::{EndpointId, RequestId};

/// A request's next job, if it has one.
///
/// A send that nobody looks after is packed to its end. The program need not come back for such a send, and it has to
/// outlast a flush that passes it, and the program's exit.
pub(crate) fn lend(state: &mut State, id: RequestId) -> Option<Job> {
    let request = state.cx.requests.get_mut(id)?;
    let conversion = request.buffer.conversion_mut()?;
    conversion.is_announced = false;
    conversion.lend(request.done, request.marks.owner != Owner::Program)
}

/// Takes back a job that has run, and gives the next.
pub(crate) fn take_back(state: &mut State, id: RequestId, job: Job) -> Option<Job> {
    let (cx, bytes) = (&mut state.cx, job.bytes());
    let request = cx.requests.any_mut(id)?;
    let (conn, is_send) = (request.conn, request.op.is_message());
    let result = request.buffer.conversion_mut()?.take_back(job);
    match result {
        // It has ended meanwhile, and has waited for this.
        _ if cx.requests.get(id).is_none() => {
            cx.requests.retry_in_use();
            cx.lists.is_due = true;
        }
        Err(error) => fail(cx, id, error),
        // The piece leaves in the next round, so that a long send cannot keep progress from returning.
        Ok(()) if is_send => {
            send::unpause(cx, id);
            cx.keep_sending(conn, Urgency::Later);
        }
        Ok(()) => rndv_pipeline::on_unpacked(cx, id, bytes),
    }
    lend(state, id)
}

/// Ends a send whose datatype has failed. A stream is none the worse if nothing of it has left, and its program hears
/// of that. Otherwise the stream ends here, once the earlier sends have left.
fn fail(cx: &mut Cx, id: RequestId, error: Error) {
    match cx.requests.get_mut(id) {
        Some(Request { op: Op::StreamSend, done: 0, marks, .. }) if marks.owner == Owner::Program => {
            ending::retract(cx, id, error)
        }
        Some(send @ Request { op: Op::StreamSend, .. }) => {
            send.error = Some(error);
            let conn = send.conn;
            ending::cut_stream(cx, id);
            cx.keep_sending(conn, Urgency::Later);
        }
        _ => ending::abort(cx, id, error),
    }
}

/// Leaves a receive's next `part` in the transport's memory for the owner to unpack, if that can be done.
pub(crate) fn borrow(state: &mut State, id: RequestId, part: Bytes<'_>) -> Option<()> {
    let State { cx, borrowing, has_loans, .. } = state;
    let receive = cx.requests.get_mut(id)?;
    let conversion = receive.buffer.conversion_mut().filter(|_| *borrowing != Borrowing::Barred)?;
    let lane = cx.conns.get(receive.conn)?.link.as_ref()?.messages;
    cx.events.reserve().ok()?;
    conversion.borrow(receive.done, part.len(), || cx.ifaces.am(lane.iface)?.lend(lane.ep, part))?;
    (*borrowing, *has_loans) = (Borrowing::Begun, true);
    convert::announce(cx, id);
    Some(())
}

/// Gives the peers their memory back. The owner has borrowed it, and has then been held up, as by a callback.
pub(crate) fn return_loans(state: &mut State) {
    if state.has_loans {
        let mut conversions = state.cx.requests.buffers().filter_map(Buffer::conversion_mut);
        state.has_loans = conversions.try_for_each(Conversion::return_loans).is_err();
    }
}

/// The transport's memory for a message to be packed in. One that has to queue would keep that from others.
pub(crate) fn borrow_room(State { cx, .. }: &mut State, ep: EndpointId, len: usize) -> Option<Loan> {
    let conn = cx.conns.get(cx.endpoints.get(ep)?.conn).filter(|conn| conn.gate().is_clear)?;
    let lane = conn.link.as_ref()?.messages;
    cx.ifaces.am(lane.iface)?.lend_room(lane.ep, len)
}

/// Takes the first event that announces a job, ahead of any others.
pub(crate) fn take_announced(state: &mut State) -> Option<RequestId> {
    let event = state.cx.events.take_where(|event| matches!(event, QueuedEvent::Convert(_)))?;
    if let QueuedEvent::Convert(id) = event { Some(id) } else { None }
}
