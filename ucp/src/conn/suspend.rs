//! Giving up an idle connection whose endpoints stay open. They move to a new one, which is made on its first use.
//!
//! ```text
//! the side that is short          its peer
//!    -- AskSuspend -->
//!                       <-- MaySuspend --       or Stay
//!    -- Suspend -->                             or Stay
//! ```
//!
//! Each side sends nothing else after its first message. The third is needed because what the peer sent before it was
//! asked may have given the first side something to do.

use rucx_ucs::Result;

use super::connection::{Connection, Disconnect};
use super::cx::Cx;
use super::{disconnect, endpoints, replies, send};
use crate::types::{Channel, ConnId};
use crate::wire::{Message, violation};

/// Whether a connection could be given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    /// Not as long as its endpoints are what they are.
    Needed,
    Busy,
    Idle,
    /// It is being given up.
    Ending,
}

pub(crate) fn use_of(cx: &Cx, id: ConnId) -> Use {
    match cx.conns.get(id).filter(|conn| conn.error.is_none()) {
        Some(conn) if conn.is_needed_by_peer && !conn.queue.is_paused => Use::Needed,
        Some(conn) => own_use(cx, id, conn),
        None => Use::Needed,
    }
}

fn own_use(cx: &Cx, id: ConnId, conn: &Connection) -> Use {
    let endpoints = || conn.endpoints().filter_map(|ep| cx.endpoints.get(ep));
    if !matches!(conn.disconnect, Disconnect::NotDue | Disconnect::Due(_)) {
        return Use::Ending;
    }
    // Neither a listener's client nor a peer that is known only from its messages can be dialled.
    let cannot_return = conn.is_private || conn.address.is_none() && !conn.channels.is_empty();
    if conn.is_self || cannot_return || endpoints().any(|endpoint| endpoint.needs_connection()) {
        return Use::Needed;
    }
    let is_idle = conn.link.is_some()
        && !cx.is_leaving
        && disconnect::has_no_work(conn)
        && conn.queue.buffered.is_empty()
        && conn.one_sided.underway().all == 0
        && endpoints().all(|endpoint| endpoint.ledger().first().is_none() && endpoint.closing.is_none())
        && cx.requests.in_use().all(|(_, request)| request.conn != id)
        // Each new connection starts with credit of its own, which must not add up without end.
        && (conn.account.buffered == 0 || !cx.budget.is_spent());
    if is_idle { Use::Idle } else { Use::Busy }
}

/// It changes whenever either side starts an operation that the connection carries.
pub(crate) fn traffic_of(cx: &Cx, id: ConnId) -> u64 {
    let received = cx.conns.get(id).map_or(0, |conn| conn.received.messages + conn.one_sided_seen);
    endpoints::sent_on(cx, id) + received
}

/// Whether nothing of ours keeps the connection. Puts that have not been confirmed do, but their target is now asked.
fn is_ready(cx: &mut Cx, id: ConnId) -> bool {
    cx.conns.get(id).is_some_and(|conn| own_use(cx, id, conn) == Use::Idle)
        && replies::settle_messages(cx, id)
}

/// Sends a message, and then nothing until the reply. False if it has not left.
fn send_and_pause(cx: &mut Cx, id: ConnId, message: Message, state: Disconnect) -> bool {
    let is_sent = is_ready(cx, id) && send::post_now(cx, id, message);
    if is_sent {
        disconnect::pause(cx, id, state);
    }
    is_sent
}

/// Asks the peer whether the connection may be given up. False if it is too soon for that.
pub(crate) fn ask(cx: &mut Cx, id: ConnId) -> bool {
    send_and_pause(cx, id, Message::AskSuspend {}, Disconnect::Asking)
}

fn refuse(cx: &mut Cx, id: ConnId) {
    let is_needed = cx.conns.get(id).is_some_and(|conn| own_use(cx, id, conn) == Use::Needed);
    send::post(cx, id, Message::Stay { is_needed });
    disconnect::note_less_use(cx, id);
}

/// Acts on `AskSuspend`, `MaySuspend` and `Suspend`.
pub(crate) fn on_message(cx: &mut Cx, id: ConnId, message: Message) -> Result<()> {
    let Some(conn) = cx.conns.get(id) else { return Ok(()) };
    let is_lower = conn.profile.as_ref().is_some_and(|peer| cx.worker < peer.worker);
    cx.has_served = true;
    match (message, conn.disconnect) {
        (_, Disconnect::Agreed) => {}
        // Of two questions that cross, the lower worker's is answered.
        (Message::AskSuspend {}, Disconnect::Asking) if is_lower => {}
        // It has crossed a proposal to end the connection for good, and each is the other's refusal.
        (Message::AskSuspend {}, Disconnect::Proposed(_)) => disconnect::on_stay(cx, id, false),
        (Message::AskSuspend {}, Disconnect::NotDue | Disconnect::Due(_) | Disconnect::Asking) => {
            disconnect::resume(cx, id);
            if !send_and_pause(cx, id, Message::MaySuspend {}, Disconnect::Willing) {
                refuse(cx, id);
            }
        }
        (Message::MaySuspend {}, Disconnect::Asking) => {
            disconnect::resume(cx, id);
            if is_ready(cx, id) && send::post_now(cx, id, Message::Suspend {}) {
                rucx_ucs::info!("gave up the idle connection to {}", cx.name_of(id));
                return finish(cx, id);
            }
            refuse(cx, id);
        }
        (Message::Suspend {}, Disconnect::Willing) => return finish(cx, id),
        _ => return Err(violation("it gave up a connection out of turn")),
    }
    Ok(())
}

fn finish(cx: &mut Cx, id: ConnId) -> Result<()> {
    cx.counters.connections_suspended += 1;
    disconnect::as_agreed(cx, id, Channel::default())
}
