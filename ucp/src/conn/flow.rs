//! The messages of flow control.

use std::mem;
use std::time::Instant;

use rucx_ucs::Result;
use rucx_ucs::config::Size;

use super::cx::Cx;
use super::send::post;
use crate::credit::Verdict;
use crate::types::{Class, ConnId};
use crate::wire::Message;

/// Whether a message of `length` may go now. The peer is asked if need be.
pub(crate) fn ask_credit(cx: &mut Cx, id: ConnId, length: usize, class: Class) -> Verdict {
    let Some(conn) = cx.conns.get_mut(id) else { return Verdict::Pending };
    let (verdict, to_ask) = conn.credit.want(length, class);
    if let Some(bytes) = to_ask {
        post(cx, id, Message::Ask { bytes, class });
    }
    verdict
}

/// Pays for a message for which credit has been granted.
pub(crate) fn spend(cx: &mut Cx, id: ConnId, length: usize) {
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.credit.spend(length);
    }
}

/// Acts on `Ask`, `Credit`, `Refusal`, `Halt`, `Recall` and `Return`.
pub(crate) fn on_message(cx: &mut Cx, id: ConnId, message: Message) {
    let (Some(conn), budget) = (cx.conns.get_mut(id), &mut cx.budget) else { return };
    match message {
        Message::Ask { bytes, class } => {
            if bytes > 0 {
                budget.widen(&mut conn.account, 4 * bytes);
            }
            match budget.answer(&mut conn.account, bytes, class) {
                Some(bytes) => return post(cx, id, Message::Credit { bytes, answers: Some(class) }),
                None => post(cx, id, Message::Refusal { bytes, class }),
            }
        }
        Message::Credit { bytes, answers } => return conn.credit.grant(bytes, answers),
        Message::Refusal { bytes, class } => conn.credit.refuse(bytes, class),
        Message::Halt { is_halted } => conn.credit.is_halted = is_halted,
        Message::Recall {} => {
            // What waits to leave is about to use it.
            let bytes = if conn.queue.operations.is_empty() { conn.credit.give_back() } else { 0 };
            return post(cx, id, Message::Return { bytes });
        }
        Message::Return { bytes } => return budget.take_back(&mut conn.account, bytes),
        _ => return,
    }
    cx.tend(id);
}

/// Gives a peer what it was refused, or what can be spared if it is running low.
#[inline(never)]
pub(crate) fn top_up(cx: &mut Cx, id: ConnId) {
    let (Some(conn), budget) = (cx.conns.get_mut(id).filter(|conn| conn.error.is_none()), &mut cx.budget)
    else {
        return;
    };
    let account = &mut conn.account;
    let answers = Class::ALL.map(|class| {
        let bytes = budget.answer(account, account.wanted(class)?, class)?;
        Some(Message::Credit { bytes, answers: Some(class) })
    });
    let spare = budget.spare_for(account).map(|bytes| Message::Credit { bytes, answers: None });
    let is_halted = budget.is_overrun_by(account);
    let halt =
        (mem::replace(&mut account.is_halted, is_halted) != is_halted).then_some(Message::Halt { is_halted });
    if is_halted && !mem::replace(&mut budget.warned.of_halt, true) {
        rucx_ucs::warn!(
            "{conn} must wait: so many messages are unreceived that even their list takes {}. A larger \
             UCX_UNEXPECTED_BUDGET allows more",
            Size(budget.buffered as u64)
        );
    }
    for message in answers.into_iter().chain([spare, halt]).flatten() {
        post(cx, id, message);
    }
    if is_halted {
        cx.tend(id);
    }
}

/// Accounts for data that waits here for the owner.
#[inline(always)]
pub(crate) fn hold(cx: &mut Cx, id: ConnId, length: usize, class: Class) -> Result<()> {
    let conn = cx.conns.get_mut(id).ok_or(rucx_ucs::Status::NotConnected)?;
    cx.budget.hold(&mut conn.account, length, class);
    Ok(())
}

/// Undoes that, once the owner has taken it.
#[inline(always)]
pub(crate) fn release(cx: &mut Cx, id: ConnId, length: usize, class: Class) {
    let Some(conn) = cx.conns.get_mut(id) else { return };
    cx.budget.release(&mut conn.account, length, class);
    if conn.error.is_some() {
        cx.forget_if_unused(id);
    } else if conn.account.is_low() || conn.account.is_refused {
        top_up(cx, id);
    }
    cx.pool.trim_below(cx.budget.buffered);
}

/// Serves a peer that waits for room, and withdraws the wishes that nothing of ours has any more.
pub(crate) fn tend(cx: &mut Cx, id: ConnId, has_handovers: bool) {
    if cx.conns.get(id).is_some_and(|conn| conn.account.is_refused || conn.account.is_halted) {
        top_up(cx, id);
    }
    for class in Class::ALL {
        let Some(conn) = cx.conns.get_mut(id) else { return };
        let is_wanted = !conn.queue.operations.is_empty() || class == Class::Tagged && has_handovers;
        if !is_wanted && conn.credit.withdraw(class) {
            post(cx, id, Message::Ask { bytes: 0, class });
        }
    }
}

/// Asks idle peers for the credit that others need.
pub(crate) fn recall(cx: &mut Cx, now: Instant) {
    cx.budget.is_tied_up = false;
    let mut cursor = 0;
    while let Some(id) = cx.conns.next_where(&mut cursor, |conn| conn.link.is_some()) {
        if cx.conns.get_mut(id).is_some_and(|conn| cx.budget.should_recall(&mut conn.account, now)) {
            post(cx, id, Message::Recall {});
        }
    }
}

/// Workers that each wait for the next to have room would wait for ever, so they make room.
pub(crate) fn break_deadlock(cx: &mut Cx, is_stuck: bool, now: Instant) {
    let budget = Size(cx.budget.configured() as u64);
    match cx.budget.grow_if(is_stuck, now) {
        Some(true) if !mem::replace(&mut cx.budget.warned.of_growth, true) => rucx_ucs::warn!(
            "keeping more than UCX_UNEXPECTED_BUDGET ({budget}) of unreceived messages, since this worker waits \
             for room at a peer while peers wait for room here. Receive sooner, or raise the setting"
        ),
        Some(false) if !mem::replace(&mut cx.budget.warned.of_deadlock, true) => rucx_ucs::warn!(
            "this worker waits for room at a peer while peers wait for room here, and there is no memory to \
             keep more than it has already beyond UCX_UNEXPECTED_BUDGET ({budget}). It must receive to go on"
        ),
        _ => {}
    }
}
