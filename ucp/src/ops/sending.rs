//! Giving each connection with something in its send queue a turn.

use super::state::State;
use super::{flush, rma, send as start};
use crate::conn::send::{self, Moved};
use crate::conn::{Cx, Turn, Wants, ending};
use crate::proto::{Reason, Step};
use crate::request::{Op, Rma, Stage};
use crate::signals::Urgency;
use crate::types::{Class, ConnId, RequestId};
use crate::wire::Rts;

/// The most messages, and the most bytes, that one peer is sent before anything else gets a turn.
const TURN: usize = 256;
const TURN_BYTES: usize = 2 << 20;
/// Among more than so many peers with output, one that has taken nothing for so many turns gets only one in as many.
/// Stopped peers, however many, then cost a progress call little.
const CROWD: usize = 16;
const DORMANT_TURNS: u8 = 64;

/// Which peers get a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Whom {
    All,
    Lively,
}

/// Sends what it can. Non-zero if anything moved.
#[inline(never)]
pub(crate) fn progress_sends(state: &mut State, whom: Whom) -> usize {
    state.rounds = (state.rounds + 1) % DORMANT_TURNS;
    let is_for_all = whom == Whom::All || state.cx.lists.sending.len() <= CROWD || state.rounds == 0;
    let (mut work, mut index) = (0, 0);
    while let Some(&id) = state.cx.lists.sending.get(index) {
        if is_for_all || state.cx.conns.get(id).is_none_or(|conn| conn.queue.idle_turns < DORMANT_TURNS) {
            work += turn(state, id);
        }
        let conn = state.cx.conns.get(id).filter(|conn| conn.link.is_some() && conn.error().is_none());
        if conn.is_some_and(|conn| !conn.gate().is_clear || conn.queue.last_buffered().is_some()) {
            index += 1;
        } else {
            state.cx.delist(id, Wants::SENDING);
            state.cx.lists.sending.swap_remove(index);
        }
    }
    work
}

/// One connection's turn.
pub(super) fn turn(state: &mut State, id: ConnId) -> usize {
    let Some(conn) = state.cx.conns.get_mut(id).filter(|conn| conn.link.is_some() && conn.error().is_none())
    else {
        return 0;
    };
    conn.queue.moved = 0;
    let mut work = 0;
    while work < TURN && step(state, id) == Some(true) {
        work += 1;
        // A flush that may now go on must not fall behind the operations that came after it.
        while let Some(ep) = state.cx.next_to_advance() {
            flush::advance_endpoint(&mut state.cx, ep);
        }
    }
    let cx = &mut state.cx;
    work += send::end_flushed(cx, id);
    let Some(conn) = cx.conns.get_mut(id) else { return work };
    conn.review_gate();
    conn.queue.idle_turns = if work > 0 { 0 } else { conn.queue.idle_turns.saturating_add(1) };
    if !conn.gate().is_clear && (work > 0 || !cx.is_pressing(id)) {
        cx.keep_sending(id, Urgency::Later);
        cx.await_peer(id);
    }
    work
}

/// Takes one step with whatever is first, and says whether that moved.
fn step(state: &mut State, id: ConnId) -> Option<bool> {
    let cx = &mut state.cx;
    cx.conns
        .get(id)
        .filter(|conn| conn.error().is_none() && conn.queue.moved < TURN_BYTES && !conn.queue.is_paused())?;
    match send::send_urgent(cx, id) {
        Moved::NothingWaits => {}
        moved => return Some(moved == Moved::Something),
    }
    if let Some(&first) = cx.conns.get(id)?.queue.granted.front() {
        let step = state.protocols.resume(cx, first);
        return Some(
            step.map_or_else(|| cx.conns.get_mut(id)?.queue.granted.pop_front().map(|_| Step::Moved), Some)?
                == Step::Moved,
        );
    }
    match cx.conns.get(id)?.queue.confirmations.front() {
        Some(&first) if is_queued(cx, first) => Some(flush::advance(cx, first) == Step::Moved),
        Some(_) => Some(cx.conns.get_mut(id)?.queue.confirmations.pop_front().is_some()),
        None => next_operation(state, id),
    }
}

fn is_queued(cx: &Cx, id: RequestId) -> bool {
    cx.requests.get(id).is_some_and(|request| request.stage == Stage::Queued)
}

fn next_operation(state: &mut State, id: ConnId) -> Option<bool> {
    if state.cx.conns.get(id)?.queue.operations.has_stalled()
        && Class::ALL.into_iter().any(|class| resume(state, id, class) == Some(true))
    {
        return Some(true);
    }
    let conn = state.cx.conns.get_mut(id).filter(|conn| conn.queue.takes_control())?;
    let operations = &mut conn.queue.operations;
    let Turn::Of(first) = operations.first()? else {
        let is_passed = !operations.has_stalled() && !conn.one_sided.is_reading();
        return Some(is_passed.then(|| operations.drop_first()).is_some());
    };
    let class = match state.cx.requests.get(first) {
        Some(request) if request.stage == Stage::Queued => request.op.class(),
        None if operations.is_gap(first) => Class::Tagged,
        _ => {
            operations.drop_first();
            return Some(true);
        }
    };
    match if operations.first_stalled(class).is_some() {
        Step::Wait(Reason::Refused(class))
    } else {
        advance(state, id, first)
    } {
        Step::Wait(Reason::Refused(class)) => stall(&mut state.cx, id, first, class),
        step => Some(step == Step::Moved),
    }
}

/// Takes one step with the first operation of a class that has stepped aside.
fn resume(state: &mut State, id: ConnId, class: Class) -> Option<bool> {
    let operations = &state.cx.conns.get(id).filter(|conn| conn.queue.takes_control())?.queue.operations;
    let first = operations.first_stalled(class)?;
    if is_queued(&state.cx, first) || operations.is_gap(first) {
        return Some(advance(state, id, first) == Step::Moved);
    }
    state.cx.conns.get_mut(id)?.queue.operations.drop_first_stalled(class);
    Some(true)
}

fn stall(cx: &mut Cx, conn: ConnId, id: RequestId, class: Class) -> Option<bool> {
    let has_moved = cx
        .conns
        .get_mut(conn)?
        .queue
        .operations
        .stall(id, class)
        .map_err(|error| cx.fail(conn, error))
        .ok()?;
    // A put's request ends before it has landed, so only a flush can tell of that.
    if class != Class::OneSided {
        ending::set_aside(cx, id);
    }
    Some(has_moved)
}

fn advance(state: &mut State, conn: ConnId, id: RequestId) -> Step {
    match state.cx.requests.get(id).map(|request| &request.op) {
        // Each round comes back to it, so finding that out must cost little.
        Some(Op::Rma { kind: Rma::Get { .. }, .. })
            if state.cx.conns.get(conn).is_some_and(|conn| conn.one_sided.is_window_full()) =>
        {
            Step::moved_if(false)
        }
        Some(Op::Rma { .. }) => rma::advance(state, id),
        Some(op) if op.is_barrier() => flush::advance(&mut state.cx, id),
        Some(_) => start::advance(state, id),
        None => {
            // Its receive fails as it asks for the data, and so cannot get a later message.
            if let Some((label, length)) =
                state.cx.conns.get_mut(conn).and_then(|conn| conn.queue.operations.take_gap(id))
            {
                send::post(&mut state.cx, conn, Rts::bare(id, length).tagged(label));
            }
            Step::Moved
        }
    }
}
