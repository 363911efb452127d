//! Flushes and closes that wait for a send which only the peer's program can move on.
//!
//! That program may itself be waiting for the flush. So a flush soon passes such a send, once its buffer is no longer
//! the program's, and a close gives up after `UCX_LINGER`.

use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use super::handover::Handovers;
use crate::conn::{Closing, Cx, ending, ledger, send};
use crate::datatype::Buffer;
use crate::proto::rts;
use crate::request::{Op, Owner, Place, Request, Stage};
use crate::signals::Urgency;
use crate::types::{ConnId, EndpointId, RequestId, UserData};
use crate::wire::Message;

/// While the peer receives at least this often, a flush holds its caller back to the peer's pace.
const FLUSH_PATIENCE: Duration = Duration::from_millis(100);

/// What changes as the sends that a flush or a close waits for get anywhere, and when it last did.
struct Watch {
    /// The send at the head of their queue and how far that has got, and how many of the endpoint's have ended.
    mark: (RequestId, usize, u64),
    since: Instant,
}

#[derive(Default)]
pub(crate) struct Watches(FxHashMap<EndpointId, Watch>);

impl Watches {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts to time an endpoint whose flush or close has to wait.
    pub(super) fn start(&mut self, cx: &mut Cx, ep: EndpointId) {
        let Some(conn) = cx.endpoints.get(ep).map(|endpoint| endpoint.conn) else { return };
        if let Err(error) = self.0.try_reserve(1) {
            return cx.fail(conn, error.into());
        }
        self.0.entry(ep).or_insert_with(|| Watch { mark: Default::default(), since: cx.clock.now() });
        cx.signals.arm_timer(Urgency::Later);
    }

    pub(super) fn tend(&mut self, cx: &mut Cx, handovers: &Handovers, now: Instant) {
        self.0.retain(|ep, watch| tend(cx, handovers, *ep, watch, now).is_some());
    }
}

fn waits_for_program(cx: &Cx, send: &Request) -> bool {
    match send.stage {
        Stage::Unmatched if send.op.is_synchronous() => true,
        Stage::Queued | Stage::Unmatched => {
            cx.conns.get(send.conn).is_some_and(|conn| conn.credit.is_refused())
        }
        _ => false,
    }
}

/// `None` once the endpoint needs no more watching.
fn tend(cx: &mut Cx, handovers: &Handovers, ep: EndpointId, watch: &mut Watch, now: Instant) -> Option<()> {
    let endpoint = cx.endpoints.get(ep)?;
    // A close that nobody waits for may take as long as it needs.
    let close = endpoint
        .waiting_close()
        .filter(|id| cx.requests.get(*id).is_some_and(|close| close.marks.owner == Owner::Program));
    let (ledger, has_flush) = (endpoint.ledger(), endpoint.ledger().flushes > 0);
    let first = ledger.first().filter(|_| has_flush || close.is_some())?;
    let (send, conn) = (cx.requests.get(first)?, cx.conns.get(endpoint.conn)?);
    let head = match send.stage {
        Stage::Queued => conn.queue.operations.first_stalled(send.op.class()),
        _ => handovers.first_like(send.conn, send.end),
    };
    let head = head.unwrap_or(first);
    let mark = (head, cx.requests.get(head).map_or(0, |head| head.done), ledger.ended);
    if watch.mark != mark {
        *watch = Watch { mark, since: now };
    }
    if !waits_for_program(cx, send) {
        return Some(());
    }
    if let Some(close) = close.filter(|_| now - watch.since >= cx.tuning().linger) {
        let error = Status::TimedOut.because(format!(
            "closing an endpoint: {conn} has neither received nor had room for a send of {} bytes within UCX_LINGER",
            send.buffer.len()
        ));
        give_up_close(cx, ep, close, error);
    } else if has_flush && now - watch.since >= FLUSH_PATIENCE {
        watch.since = now;
        let_flushes_pass(cx, ep);
    }
    Some(())
}

/// Reports the close as failed. Sends that nobody looks after end now, since nothing else would say when their
/// buffers are free. The others go on, and a close of the worker's own behind them.
fn give_up_close(cx: &mut Cx, ep: EndpointId, close: RequestId, error: Error) -> Option<()> {
    let conn = cx.requests.get(close)?.conn;
    let (successor, request) =
        cx.requests.add(UserData::default(), Op::Close, &mut Buffer::default(), (conn, ep)).ok()?;
    request.marks.owner = Owner::Worker;
    cx.endpoints.get_mut(ep)?.closing = Some(Closing::Waiting(successor));
    let is_disowned =
        |send: &Request| matches!(send.marks.owner, Owner::Nobody | Owner::Library) && send.is_undelivered();
    ending::abort_of_endpoint(cx, ep, is_disowned, &error);
    cx.requests.get_mut(close)?.op = Op::CloseReport;
    ending::abort(cx, close, error);
    Some(())
}

fn let_flushes_pass(cx: &mut Cx, ep: EndpointId) -> Option<()> {
    let mut next = cx.endpoints.get(ep)?.ledger().open.first();
    // The first flush ends as its last send is set aside, and those behind it then wait their own time.
    while let Some((id, send)) =
        next.and_then(|id| Some((id, cx.requests.get(id).filter(|request| !request.op.is_flush())?)))
    {
        next = cx.requests.after(id);
        match (send.marks.owner, send.stage, send.conn) {
            _ if !send.op.is_message() || !waits_for_program(cx, send) => {}
            (Owner::Nobody, Stage::Unmatched, _) if send.marks.is_unsharing => {}
            (Owner::Nobody, Stage::Unmatched, conn) => {
                cx.requests.get_mut(id)?.marks.is_unsharing = true;
                send::post(cx, conn, Message::Unshare { send: id });
            }
            _ => pass(cx, id).ok()?,
        }
    }
    Some(())
}

/// Sets a send aside. If the program takes a flush to mean that its buffer is free, it goes on with a copy.
fn pass(cx: &mut Cx, id: RequestId) -> Result<()> {
    let send = cx.requests.get_mut(id).ok_or(Status::NoElem)?;
    // A generic datatype packs its own as its request is given up.
    if send.marks.owner == Owner::Nobody && send.buffer.conversion().is_none() {
        send.buffer = Buffer::owning(send.buffer.to_heap(send.buffer.len())?);
    }
    if matches!(send.marks.owner, Owner::Nobody | Owner::Library) {
        // A flush says nothing of a synchronous send, so a forced close may still cancel that.
        send.marks.owner = if send.op.is_synchronous() { Owner::Library } else { Owner::Promised };
    }
    ledger::move_to(cx, id, Place::Stalled);
    Ok(())
}

pub(crate) fn on_unshared(cx: &mut Cx, conn: ConnId, id: RequestId) {
    if cx
        .requests
        .get(id)
        .is_some_and(|send| send.conn == conn && send.marks.is_unsharing && send.stage == Stage::Unmatched)
    {
        rts::end_offer(cx, id);
        // With no memory for a copy, the flush waits and asks again.
        if let (Err(_), Some(send)) = (pass(cx, id), cx.requests.get_mut(id)) {
            send.marks.is_unsharing = false;
        }
    }
}
