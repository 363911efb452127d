//! Doing what the lower layers have asked for, until they ask for nothing more.

use rucx_ucs::Result;

use super::state::State;
use super::{flush, list, rendezvous, sending, tag, wind_up};
use crate::conn::{RdmaOp, Wants, failure, rdma};
use crate::memory::DeviceWork;
use crate::types::ConnId;
use crate::wire::Rts;

/// It follows every change of the state, before the next message is looked at and before the lock is released.
#[inline(always)]
pub(crate) fn settle(state: &mut State) {
    if state.cx.lists.is_due {
        settle_all(state);
    }
}

#[inline(never)]
fn settle_all(state: &mut State) {
    loop {
        if let Some((id, request)) = state.cx.requests.next_ended() {
            let conn = request.conn;
            wind_up::wind_up(state, id, request);
            if state.cx.conns.get(conn).is_some_and(|conn| conn.has_aborted_all()) {
                state.cx.want(conn, Wants::WIND_UP);
            }
        } else if let Some(ep) = state.cx.next_to_advance() {
            flush::advance_endpoint(&mut state.cx, ep);
        } else if let Some((id, send)) = state.cx.lists.refetch.pop_front() {
            let length = state.cx.requests.get(id).map_or(0, |receive| receive.end);
            rendezvous::fetch(&mut state.cx, &mut state.protocols, id, Rts::bare(send, length));
        } else if let Some((id, wants)) = state.cx.next_due() {
            serve(state, id, wants);
        } else if let Some((op, result)) = rdma::post_pending(&mut state.cx) {
            end_device_work(state, op, result);
        } else {
            break;
        }
    }
    state.cx.lists.is_due = state.cx.wants_wire_up();
}

fn serve(state: &mut State, id: ConnId, wants: Wants) {
    if wants.contains(Wants::WIND_UP) {
        return wind_up_failure(state, id);
    }
    sending::turn(state, id);
    let holder = state
        .cx
        .conns
        .get(id)
        .filter(|conn| wants.contains(Wants::PUSH) && conn.queue.last_buffered().is_some());
    if let Some(lane) = holder.and_then(|conn| Some(conn.link.as_ref()?.messages)) {
        state.cx.ifaces.push(lane.iface);
        sending::turn(state, id);
    }
}

/// First aborts all that involves a failed connection, and once that has been wound up, closes it.
fn wind_up_failure(state: &mut State, id: ConnId) {
    if state.cx.conns.get(id).is_some_and(|conn| !conn.has_aborted_all()) {
        // What the devices finished in time has succeeded.
        while let Some((op, result)) = rdma::next_ended(&mut state.cx) {
            end_device_work(state, op, result);
        }
        let unfinished = failure::abort_all(&mut state.cx, id);
        tag::lose_unfinished(state, unfinished);
        state.cx.want(id, Wants::WIND_UP);
    } else if failure::close_lanes(&mut state.cx, id) {
        state.protocols.forget(id);
        state.handovers.forget(id);
        state.intakes.forget(id);
    }
}

/// Tells a protocol that work of its has ended. If its rail has too, so does all that waited for that.
pub(crate) fn end_device_work(State { cx, protocols, .. }: &mut State, op: RdmaOp, result: Result<u64>) {
    protocols.on_completion(cx, op, result.clone());
    let Err(error) = result else { return };
    if !rdma::has_lane_ended(cx, op) {
        if matches!(op.work, DeviceWork::WriteCopy(_)) {
            list::on_refused_write(cx, op, error);
        }
        return;
    }
    for waiting in rdma::drop_rail(cx, op.conn, op.lane, &error).into_iter().flatten() {
        protocols.on_completion(cx, waiting, Err(error.clone()));
    }
}
