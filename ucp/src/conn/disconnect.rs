//! Ending a connection on which neither side has an endpoint.
//!
//! One side proposes that, and sends nothing until it has the reply. The other agrees with the same message, or
//! refuses. Endpoints that were made meanwhile move to a new connection.

use std::mem;
use std::time::{Duration, Instant};

use rucx_ucs::{Result, Status};

use super::connection::{Connection, Disconnect, Tally};
use super::cx::Cx;
use super::inflow::Sink;
use super::replies;
use super::send::{self, Moved};
use super::send_queue::SendQueue;
use crate::signals::Urgency;
use crate::types::{Channel, ConnId};
use crate::wire::Message;

/// A program that closes an endpoint often makes the next soon, and finds the connection still there.
const GRACE: Duration = Duration::from_millis(100);

fn agree(ours: Tally, theirs: Tally) -> bool {
    (ours.closes_sent, ours.closes_heard) == (theirs.closes_heard, theirs.closes_sent)
}

/// Apart from what its endpoints have.
pub(super) fn has_no_work(conn: &Connection) -> bool {
    // An active message that waits may yet need an endpoint to reply on.
    conn.requests.is_empty()
        && !conn.account.has_untaken()
        && conn.undecided == 0
        && conn.inflow.is_none()
        && conn.queue.is_empty()
}

fn is_unused(conn: &Connection) -> bool {
    conn.channels.is_empty() && has_no_work(conn) && conn.one_sided.is_settled()
}

fn end(cx: &mut Cx, id: ConnId) {
    cx.fail(id, Status::Canceled.because("its endpoints were closed"));
}

/// Considers ending a connection, since an endpoint at one of its ends has been closed.
pub(crate) fn note_less_use(cx: &mut Cx, id: ConnId) {
    let Some(conn) = cx.conns.get_mut(id).filter(|conn| conn.channels.is_empty()) else { return };
    if conn.error.is_some() {
        cx.forget_if_unused(id);
    } else if conn.link.is_none() && !conn.is_dialling && !conn.is_private {
        let lead = conn.next_channel;
        unlist(cx, id, lead);
        end(cx, id);
    } else if matches!(conn.disconnect, Disconnect::NotDue | Disconnect::Due(_)) {
        conn.disconnect = Disconnect::Due(None);
        cx.tend(id);
    }
}

/// True while there is more to do.
pub(crate) fn tend(cx: &mut Cx, id: ConnId, now: Instant) -> bool {
    let Some(conn) = cx.conns.get_mut(id) else { return false };
    match conn.disconnect {
        Disconnect::Due(_) if !conn.channels.is_empty() || conn.is_self => {
            conn.disconnect = Disconnect::NotDue
        }
        // A listener's connection ends with its one endpoint, whatever the peer has.
        Disconnect::Due(_) if conn.is_private && !conn.requests.is_empty() => {}
        Disconnect::Due(_) if conn.is_private => _ = say_goodbye(cx, id).then(|| end(cx, id)),
        Disconnect::Due(None) => conn.disconnect = Disconnect::Due(Some(now)),
        Disconnect::Due(Some(since)) if now - since >= GRACE && conn.link.is_some() => {
            replies::settle_messages(cx, id);
            propose(cx, id);
        }
        Disconnect::Agreed => _ = say_goodbye(cx, id).then(|| end(cx, id)),
        _ => {}
    }
    cx.conns.get(id).is_some_and(|conn| matches!(conn.disconnect, Disconnect::Due(_) | Disconnect::Agreed))
}

/// How many of the one-sided messages that have come have yet to take effect.
fn unfinished(conn: &Connection) -> u64 {
    conn.inflow.as_ref().and_then(|inflow| Some(inflow.message?.one_sided_count(inflow.left))).unwrap_or(0)
}

/// Drops whatever a peer sends from now on. Gives the place of the message that was still arriving.
pub(crate) fn stop_listening(cx: &mut Cx, id: ConnId) -> Option<Sink> {
    let conn = cx.conns.get_mut(id)?;
    (conn.is_deaf, conn.one_sided_seen) = (true, conn.one_sided_seen.saturating_sub(unfinished(conn)));
    let inflow = conn.inflow.as_mut()?;
    inflow.message = None;
    Some(mem::take(&mut inflow.sink))
}

/// Says goodbye to a peer that has no operation left. True once closing loses nothing.
pub(crate) fn say_goodbye(cx: &mut Cx, id: ConnId) -> bool {
    let Some(conn) = cx.conns.get_mut(id).filter(|conn| conn.error.is_none()) else { return true };
    let Some(lane) = conn.link.as_ref().map(|link| link.messages) else { return true };
    conn.queue.is_paused = false;
    if !mem::replace(&mut conn.was_told_goodbye, true) {
        let applied = conn.one_sided_seen.saturating_sub(unfinished(conn));
        send::post(cx, id, Message::Goodbye { applied });
    }
    while send::send_urgent(cx, id) == Moved::Something {}
    cx.conns.get(id).is_some_and(|conn| conn.queue.takes_control())
        && cx.ifaces.am(lane.iface).is_none_or(|am| am.finish(lane.ep))
}

pub(crate) fn on_goodbye(cx: &mut Cx, id: ConnId, applied: u64) {
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.said_goodbye = true;
        conn.one_sided.confirm(applied);
    }
}

/// Sends nothing more to a peer, not even the rest of a message.
pub(crate) fn cut_short(cx: &mut Cx, id: ConnId) {
    if let Some(conn) = cx.conns.get_mut(id) {
        (conn.queue, conn.was_told_goodbye, conn.is_muted) = (SendQueue::default(), true, true);
        conn.shut_gate();
    }
}

fn propose(cx: &mut Cx, id: ConnId) -> Option<Tally> {
    let conn = cx.conns.get(id).filter(|conn| is_unused(conn))?;
    let tally @ Tally { made, closes_sent, closes_heard } = Tally { made: conn.next_channel, ..conn.tally };
    send::post_now(cx, id, Message::Disconnect { made, closes_sent, closes_heard }).then_some(())?;
    pause(cx, id, Disconnect::Proposed(tally));
    Some(tally)
}

/// Sends nothing until the peer has replied.
pub(super) fn pause(cx: &mut Cx, id: ConnId, state: Disconnect) {
    let Some(conn) = cx.conns.get_mut(id) else { return };
    (conn.disconnect, conn.queue.is_paused) = (state, true);
    conn.shut_gate();
    cx.await_peer(id);
}

/// Undoes that.
pub(super) fn resume(cx: &mut Cx, id: ConnId) {
    let Some(conn) = cx.conns.get_mut(id).filter(|conn| conn.queue.is_paused) else { return };
    (conn.disconnect, conn.queue.is_paused) = (Disconnect::NotDue, false);
    cx.keep_sending(id, Urgency::Later);
}

pub(crate) fn on_proposal(cx: &mut Cx, id: ConnId, theirs: Tally) -> Result<()> {
    let conn = cx.conns.get(id).ok_or(Status::NotConnected)?;
    cx.has_served = true;
    // Proposals that cross are each other's replies.
    let ours = match conn.disconnect {
        Disconnect::Proposed(ours) => Some(ours),
        Disconnect::Agreed => return Ok(()),
        // It has crossed our question whether to suspend, and each is the other's refusal.
        Disconnect::Asking => {
            on_stay(cx, id, false);
            return Ok(());
        }
        _ if agree(conn.tally, theirs) && !conn.is_private => propose(cx, id),
        _ => None,
    };
    match ours {
        Some(ours) if agree(ours, theirs) => return as_agreed(cx, id, ours.made.min(theirs.made)),
        Some(_) => resume(cx, id),
        None => send::post(cx, id, Message::Stay { is_needed: false }),
    }
    note_less_use(cx, id);
    Ok(())
}

pub(crate) fn on_stay(cx: &mut Cx, id: ConnId, is_needed: bool) {
    let Some(conn) = cx.conns.get_mut(id) else { return };
    conn.is_needed_by_peer = is_needed;
    let was_suspending = matches!(conn.disconnect, Disconnect::Asking | Disconnect::Willing);
    resume(cx, id);
    // An endpoint may have been closed meanwhile.
    if was_suspending {
        note_less_use(cx, id);
    }
}

/// Both sides have made and closed `common` endpoints, and number the rest from zero again.
pub(super) fn as_agreed(cx: &mut Cx, id: ConnId, common: Channel) -> Result<()> {
    let conn = cx.conns.get_mut(id).ok_or(Status::NotConnected)?;
    let (lead, is_needed) =
        (conn.next_channel.less(common), !conn.channels.is_empty() || !conn.queue.operations.is_empty());
    let profile = conn.profile.clone().ok_or(Status::NotConnected)?;
    unlist(cx, id, lead);
    if is_needed {
        let successor = cx.conn_to(&profile)?;
        move_endpoints(cx, id, successor, common)?;
    }
    let conn = cx.conns.get_mut(id).ok_or(Status::NotConnected)?;
    conn.queue = SendQueue { last_buffered: conn.queue.last_buffered, ..SendQueue::default() };
    (conn.disconnect, conn.said_goodbye, conn.was_told_goodbye, conn.is_muted) =
        (Disconnect::Agreed, true, true, true);
    cx.tend(id);
    Ok(())
}

/// Has the peer's address lead to a new connection from now on.
fn unlist(cx: &mut Cx, id: ConnId, lead: Channel) {
    if let Some(worker) = cx.conns.get(id).and_then(|conn| Some(conn.profile.as_ref()?.worker)) {
        cx.by_worker.remove(&worker);
        cx.leads.keep(worker, lead);
    }
}

fn move_endpoints(cx: &mut Cx, from: ConnId, to: ConnId, common: Channel) -> Result<()> {
    let count = cx.conns.get(from).map_or(0, |conn| conn.channels.len());
    cx.conns.get_mut(to).ok_or(Status::NotConnected)?.channels.try_reserve(count)?;
    let old = cx.conns.get_mut(from).ok_or(Status::NotConnected)?;
    let (channels, address) = (mem::take(&mut old.channels), old.address.take());
    let (queued, unfinished) = (mem::take(&mut old.queue.operations), mem::take(&mut old.unfinished));
    let conn = cx.conns.get_mut(to).ok_or(Status::NotConnected)?;
    (conn.address, conn.unfinished, conn.queue.operations) = (address, unfinished, queued);
    let mut is_wanted = !conn.queue.operations.is_empty();
    for (channel, ep) in channels {
        let Some(endpoint) = cx.endpoints.get_mut(ep) else { continue };
        is_wanted |= endpoint.needs_connection();
        (endpoint.conn, endpoint.channel, endpoint.unconfirmed) = (to, channel.less(common), 0);
        endpoint.listed_as = endpoint.channel;
        conn.channels.insert(endpoint.channel, ep);
        conn.queue.closed.remove(endpoint.channel);
        if let Some(close) = endpoint.waiting_close().and_then(|close| cx.requests.get_mut(close)) {
            close.conn = to;
        }
        for list in endpoint.ledger.lists().into_iter().chain([endpoint.ledger.reading]) {
            let mut next = list.first();
            while let Some((id, request)) = next.and_then(|id| Some((id, cx.requests.get_mut(id)?))) {
                request.conn = to;
                next = cx.requests.after(id);
            }
        }
    }
    if is_wanted {
        cx.dial(to);
    }
    note_less_use(cx, to);
    send::note_unfenced(cx, to);
    Ok(())
}
