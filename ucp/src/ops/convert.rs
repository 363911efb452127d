//! Lending a request's generic datatype to the owner, and going on with the request once it is back.

use super::state::State;
use crate::conn::{QueuedEvent, ending, send};
use crate::datatype::Job;
use crate::proto::rndv_pipeline;
use crate::request::Owner;
use crate::signals::Urgency;
use crate::types::RequestId;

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
        Err(error) => ending::abort(cx, id, error),
        // The piece leaves in the next round, so that a long send cannot keep progress from returning.
        Ok(()) if is_send => {
            send::unpause(cx, id);
            cx.keep_sending(conn, Urgency::Later);
        }
        Ok(()) => rndv_pipeline::on_unpacked(cx, id, bytes),
    }
    lend(state, id)
}

/// Takes the first event that announces a job, ahead of any others.
pub(crate) fn take_announced(state: &mut State) -> Option<RequestId> {
    let events = &mut state.cx.events;
    let index = events.iter().position(|event| matches!(event, QueuedEvent::Convert(_)))?;
    if let QueuedEvent::Convert(id) = events.remove(index)? { Some(id) } else { None }
}
