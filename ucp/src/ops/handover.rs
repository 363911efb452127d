//! Asking a peer to take in the data of an RTS for which it has no receive yet, so that the send can end.
//!
//! The sender asks for that, and pays with credit, when a flush or a close waits for the send, or when the send went by
//! rendezvous only for want of credit.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rucx_ucs::Result;
use rustc_hash::FxHashMap;

use crate::collections::try_push;
use crate::conn::{Cx, ending, flow, ledger, send};
use crate::credit::Verdict;
use crate::request::{Place, Stage};
use crate::types::{Class, ConnId, RequestId};
use crate::wire::Message;

/// A receive that is about to be posted spares a copy, so it is given this long.
const GRACE: Duration = Duration::from_millis(2);

/// Our sends that one peer is to take in. Those that have ended or moved on are skipped.
#[derive(Default)]
struct Queue {
    /// With the time from which each is due.
    fresh: VecDeque<(RequestId, Instant)>,
    /// The peer had no room for these. They are kept by the number of bits in their lengths, and until it has room it
    /// is offered only the first of the shortest.
    refused: BTreeMap<u32, VecDeque<RequestId>>,
}

#[derive(Default)]
pub(crate) struct Handovers(FxHashMap<ConnId, Queue>);

fn bits(length: usize) -> u32 {
    length.max(1).ilog2()
}

impl Handovers {
    pub fn has_any(&self, conn: ConnId) -> bool {
        self.0.contains_key(&conn)
    }

    /// The send that must move before one of `length` can.
    pub(super) fn first_like(&self, conn: ConnId, length: usize) -> Option<RequestId> {
        self.0.get(&conn)?.refused.get(&bits(length))?.front().copied()
    }

    fn add(&mut self, cx: &mut Cx, conn: ConnId, push: impl FnOnce(&mut Queue) -> Result<()>) {
        match self.0.try_reserve(1).map_err(Into::into).and_then(|()| push(self.0.entry(conn).or_default())) {
            Ok(()) => cx.tend(conn),
            Err(error) => cx.fail(conn, error),
        }
    }

    /// Has an unmatched send move to the receiver's worker soon, and a paced one go on.
    pub(super) fn soon(&mut self, cx: &mut Cx, id: RequestId) {
        send::unpause(cx, id);
        let Some(request) = cx.requests.get(id).filter(|request| request.stage == Stage::Unmatched) else {
            return;
        };
        if request.op.is_synchronous() {
            return ending::set_aside(cx, id);
        }
        let due = cx.clock.now() + GRACE;
        self.add(cx, request.conn, |queue| try_push(&mut queue.fresh, (id, due)));
    }

    /// The same, once the peer has the room that it has just refused.
    pub(super) fn later(&mut self, cx: &mut Cx, id: RequestId) {
        let Some(request) = cx.requests.get_mut(id) else { return };
        request.marks.is_wanted = true;
        let (conn, length, is_synchronous) = (request.conn, request.end, request.op.is_synchronous());
        self.add(cx, conn, |queue| {
            if is_synchronous { Ok(()) } else { try_push(queue.refused.entry(bits(length)).or_default(), id) }
        });
        ending::set_aside(cx, id);
    }

    /// Hands over those that are due, as far as there is credit.
    pub fn tend(&mut self, cx: &mut Cx, conn: ConnId) -> Option<()> {
        let queue = self.0.get_mut(&conn)?;
        while let Some(mut shortest) = queue.refused.first_entry() {
            match shortest.get().front() {
                None => _ = shortest.remove(),
                Some(&id) if ask(cx, conn, id) == Verdict::Granted => _ = shortest.get_mut().pop_front(),
                Some(_) => break,
            }
        }
        let now = cx.clock.now();
        while let Some(&(id, _)) = self.0.get(&conn)?.fresh.front().filter(|(_, due)| *due <= now) {
            let verdict = Some(ask(cx, conn, id)).filter(|verdict| *verdict != Verdict::Pending)?;
            self.0.get_mut(&conn)?.fresh.pop_front();
            if verdict == Verdict::Refused {
                self.later(cx, id);
            }
        }
        self.0.get(&conn).filter(|queue| queue.fresh.is_empty() && queue.refused.is_empty())?;
        self.forget(conn);
        None
    }

    pub(super) fn forget(&mut self, conn: ConnId) {
        self.0.remove(&conn);
    }
}

/// Also [`Verdict::Granted`] if there is nothing left to do.
fn ask(cx: &mut Cx, conn: ConnId, id: RequestId) -> Verdict {
    let Some(request) = cx.requests.get(id).filter(|request| request.stage == Stage::Unmatched) else {
        return Verdict::Granted;
    };
    let (length, is_stalled) = (request.buffer.len(), request.marks.place == Place::Stalled);
    let verdict = flow::ask_credit(cx, conn, length, Class::Tagged);
    if verdict == Verdict::Granted {
        flow::spend(cx, conn, length);
        send::post(cx, conn, Message::TakeIn { send: id, length });
        if is_stalled {
            ledger::move_to(cx, id, Place::Open);
        }
    }
    verdict
}
