//! Leaving without losing what was sent.
//!
//! A socket that is closed with input unread is reset, and its peer loses what was still queued. So a worker that is
//! destroyed, or whose process exits, reads on until its output has been taken. It does so in steps, and sleeps
//! between them with its lock released.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Status};
use rucx_uct::Poller;

use super::driver::Driver;
use super::wakeup::sleep_on;
use crate::conn::{disconnect, ending, endpoints};
use crate::ops::{flush, tag};
use crate::request::{Op, Owner, Request};
use crate::types::ConnId;

/// Nothing signals that the peer's kernel has acknowledged our last bytes.
const LOOK_AGAIN: Duration = Duration::from_millis(1);
/// One peer that has used up all the time must not cost the others their goodbyes.
const FOR_GOODBYES: Duration = Duration::from_millis(100);

enum Phase {
    Start,
    /// The requests before slot `cursor` have been delivered.
    Delivering {
        cursor: u32,
        deadline: Instant,
    },
    Leaving {
        peers: Vec<ConnId>,
        deadline: Instant,
    },
    /// A peer may still be in the middle of a copy, and that has no deadline.
    Releasing,
}

#[derive(PartialEq)]
pub(crate) enum Next {
    Step,
    Sleep,
    Done,
}

/// Delivers what is open, cancels all else, and closes every connection. `locked` runs one step under the lock.
pub(crate) fn shut_down(
    poller: &Poller,
    mut locked: impl FnMut(&mut dyn FnMut(&mut Driver) -> Next) -> Option<Next>,
) -> Option<()> {
    let mut phase = Phase::Start;
    loop {
        match locked(&mut |driver| step(driver, &mut phase))? {
            Next::Step => {}
            Next::Sleep => _ = sleep_on(&[poller], Some(LOOK_AGAIN)),
            Next::Done => return Some(()),
        }
    }
}

fn gone() -> Error {
    Status::Canceled.because("the worker has shut down")
}

/// What goes before that as the process exits, when the program's buffers may have been freed.
pub(super) fn drop_programs_buffers(driver: &mut Driver) {
    let cx = driver.state.with_all_open();
    cx.is_leaving = true;
    let is_kept = |request: &Request| matches!(request.marks.owner, Owner::Library | Owner::Promised);
    let kept: HashSet<_> =
        cx.requests.iter().filter(|(_, request)| is_kept(request)).map(|(_, request)| request.conn).collect();
    let mut cursor = 0;
    while let Some(id) = cx.conns.next_where(&mut cursor, |conn| conn.queue.sending().is_some()) {
        // Finishing a message reads its buffer, which only a completed send behind it is worth.
        if !kept.contains(&id) {
            disconnect::cut_short(cx, id);
        }
    }
    ending::abort_all(cx, |request| !is_kept(request) && !matches!(request.op, Op::Close), &gone());
    driver.settle();
}

/// Whether a request whose buffer is in use waits for a peer or a device. A generic datatype may be what is exiting.
fn is_with_peer(request: &Request) -> bool {
    !request.op.is_barrier() && !request.buffer.is_converting()
}

fn step(driver: &mut Driver, phase: &mut Phase) -> Next {
    let (now, linger) = (Instant::now(), driver.state.cx.tuning().linger);
    match phase {
        // Another thread may still be taking leave, and the process must not exit before that is done.
        Phase::Start if driver.state.cx.is_shut_down => {
            let open = driver.state.cx.conns.iter().filter(|(_, conn)| conn.error().is_none());
            let peers: Vec<_> = open.map(|(id, _)| id).collect();
            if peers.is_empty() {
                return Next::Done;
            }
            *phase = Phase::Leaving { peers, deadline: now + linger };
        }
        Phase::Start => {
            driver.state.cx.is_leaving = true;
            let mut cursor = 0;
            while let Some(ep) = driver
                .state
                .cx
                .endpoints
                .next_where(&mut cursor, |endpoint| endpoint.ledger().first().is_some())
            {
                flush::want_all_delivered(&mut driver.state, ep);
            }
            *phase = Phase::Delivering { cursor: 0, deadline: now + linger };
        }
        Phase::Delivering { cursor, deadline } => {
            let cx = &driver.state.cx;
            // What it has sent to itself goes with it either way.
            let is_due = |request: &Request| {
                request.is_undelivered() && cx.conns.get(request.conn).is_some_and(|conn| !conn.is_self)
            };
            if now < *deadline && cx.requests.next_where(cursor, is_due).is_some() {
                *cursor -= 1;
                return if driver.slow_progress() + driver.advance() == 0 && driver.arm_transports() {
                    Next::Sleep
                } else {
                    Next::Step
                };
            }
            *phase = Phase::Leaving {
                peers: stop(driver),
                deadline: (*deadline).max(now + linger.min(FOR_GOODBYES)),
            };
        }
        Phase::Leaving { peers, deadline } => {
            driver.slow_progress();
            driver.advance();
            peers.retain(|&id| !disconnect::say_goodbye(&mut driver.state.cx, id));
            if !peers.is_empty() && now < *deadline {
                return Next::Sleep;
            }
            end_all(driver, peers);
            *phase = Phase::Releasing;
        }
        Phase::Releasing if driver.state.cx.requests.in_use().any(|(_, request)| is_with_peer(request)) => {
            driver.advance();
            return Next::Sleep;
        }
        Phase::Releasing => {
            driver.state.cx.events = Default::default();
            for (lane, count) in &driver.state.cx.counters.sent_to_departed {
                rucx_ucs::info!("sent {count} messages over {lane}");
            }
            return Next::Done;
        }
    }
    driver.settle();
    Next::Step
}

/// Ends every operation and takes no more. Gives the peers to take leave of.
fn stop(driver: &mut Driver) -> Vec<ConnId> {
    driver.state.cx.is_shut_down = true;
    driver.wireup.close();
    let peers: Vec<_> = driver.state.cx.conns.iter().map(|(id, _)| id).collect();
    // Closes last, since a send counts as lost only while it has its endpoint.
    ending::abort_all(driver.state.with_all_open(), |request| !matches!(request.op, Op::Close), &gone());
    ending::abort_all(&mut driver.state.cx, |_| true, &gone());
    driver.settle();
    let mut cursor = 0;
    while let Some(ep) =
        driver.state.cx.endpoints.next_where(&mut cursor, |endpoint| endpoint.stream_cut.is_some())
    {
        endpoints::tell_of_cut(&mut driver.state.cx, ep);
    }
    for &id in &peers {
        let unfinished = disconnect::stop_listening(&mut driver.state.cx, id);
        tag::lose_unfinished(&mut driver.state, unfinished);
    }
    peers
}

/// Ends every connection, with a warning for each of the `unfinished`.
fn end_all(driver: &mut Driver, unfinished: &[ConnId]) {
    let cx = &mut driver.state.cx;
    for (conn, lane) in unfinished
        .iter()
        .filter_map(|id| cx.conns.get(*id))
        .filter_map(|conn| Some((conn, conn.link.as_ref()?.messages)))
    {
        let in_transport = cx.ifaces.am(lane.iface).map_or(0, |am| am.backlog(lane.ep).bytes_at_risk);
        rucx_ucs::warn!(
            "{conn} has not taken all that was sent to it, and may lose up to {} bytes; UCX_LINGER sets how \
             long to wait",
            in_transport + conn.queue.owned_bytes()
        );
    }
    let mut cursor = 0;
    while let Some(id) = cx.conns.next_where(&mut cursor, |conn| conn.error().is_none()) {
        cx.fail(id, gone());
    }
}
