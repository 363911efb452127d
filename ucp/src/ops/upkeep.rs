//! What a worker does for its peers as time passes, with no message to prompt it.

use std::time::Duration;

use super::state::State;
use crate::conn::{disconnect, flow};

const BETWEEN_ROUNDS: Duration = Duration::from_millis(1);
/// A peer that has spent no credit for this long is idle.
const BETWEEN_RECALLS: Duration = Duration::from_millis(10);

pub(crate) fn keep_up(State { cx, handovers, watches, tended_at, recalled_at, .. }: &mut State) {
    if !(cx.is_tending() || cx.budget.is_tied_up || !watches.is_empty()) {
        return;
    }
    let now = cx.clock.now();
    if now - *tended_at < BETWEEN_ROUNDS {
        return;
    }
    *tended_at = now;
    if cx.budget.is_tied_up && now - *recalled_at >= BETWEEN_RECALLS {
        *recalled_at = now;
        flow::recall(cx, now);
    }
    let (mut waits, mut refuses) = (false, false);
    // In order, so that whoever has waited longest for credit is served first.
    cx.retain_tended(|cx, id| {
        handovers.tend(cx, id);
        flow::tend(cx, id, handovers.has_any(id));
        let is_ending = disconnect::tend(cx, id, now);
        let Some(conn) = cx.conns.get(id).filter(|conn| conn.error().is_none()) else { return false };
        let (is_refused, is_refusing) =
            (conn.credit.is_refused(), conn.account.is_refused || conn.account.is_halted);
        (waits, refuses) = (waits || is_refused && conn.has_unfinished(), refuses || is_refusing);
        is_ending || is_refused || is_refusing || handovers.has_any(id)
    });
    watches.tend(cx, handovers, now);
    flow::break_deadlock(cx, waits && refuses, now);
}

/// Gives back the memory that a flood has left behind.
pub(crate) fn trim(State { cx, matching, .. }: &mut State) {
    let has_ended = cx.budget.should_trim(matching.has_messages());
    if has_ended {
        cx.events.trim();
        cx.pool.trim_fully();
    }
    cx.pool.trim();
    matching.trim(has_ended, &mut cx.requests);
}
