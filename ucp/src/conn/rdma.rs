//! Work on its way through a device: posting it, seeing it end, and getting a buffer back from it.

use rucx_ucs::{Error, Result, Status, memcheck};
use rucx_uct::{Health, Posted, TransferToken};

use super::cx::Cx;
use super::ifaces::Lane;
use super::link::{Rail, RdmaOpId};
use super::rdma_op::{Progress, RdmaOp};
use crate::memory::DeviceWork;
use crate::signals::Urgency;
use crate::types::{ConnId, EndpointId, RequestId};
use crate::wire::MAX_RAILS;

/// Work that has ended, with an atomic's old value.
pub(crate) type Ended = (RdmaOp, Result<u64>);

fn rail(cx: &mut Cx, conn: ConnId, slot: usize) -> Option<&mut Rail> {
    cx.link_mut(conn)?.rails.as_mut()?.slots[slot].as_mut()
}

fn add(cx: &mut Cx, op: RdmaOp, progress: Progress) -> RdmaOpId {
    if let Some(conn) = cx.conns.get_mut(op.conn).filter(|_| op.endpoint.is_some()) {
        conn.one_sided.count_work(op.work, 1);
    }
    // The peer may be waiting for the outcome, so it must be seen even if the owner does not come back.
    cx.signals.arm_timer(Urgency::Later);
    cx.rdma.all.insert((op, progress))
}

fn remove(cx: &mut Cx, id: RdmaOpId) -> Option<RdmaOp> {
    let (op, _) = cx.rdma.all.remove(id)?;
    if let Some(conn) = cx.conns.get_mut(op.conn).filter(|_| op.endpoint.is_some()) {
        conn.one_sided.count_work(op.work, -1);
    }
    Some(op)
}

/// Offers work to its device, which starts it on the next push.
pub(crate) fn post(cx: &mut Cx, op: RdmaOp) -> Result<Posted> {
    cx.rdma.all.reserve()?;
    let (device, token) =
        (cx.ifaces.rma(op.lane.iface).ok_or(Status::Unsupported)?, TransferToken(cx.rdma.all.next_id().0));
    let posted = op.work.post(device, op.lane.ep, op.at, token)?;
    if posted == Posted::Yes {
        add(cx, op, Progress::Posted);
    }
    Ok(posted)
}

/// Puts work at the end of its rail's backlog, for [`post_pending`].
pub(crate) fn queue(cx: &mut Cx, op: RdmaOp) -> Result<()> {
    cx.rdma.all.reserve()?;
    cx.rdma.stalled.try_reserve(1)?;
    let (id, rails) = (cx.rdma.all.next_id(), cx.link_mut(op.conn).and_then(|link| link.rails.as_mut()));
    let rail = rails.and_then(|rails| rails.slots.iter_mut().flatten().find(|rail| rail.lane == op.lane));
    crate::collections::try_push(&mut rail.ok_or(Status::NotConnected)?.backlog, id)?;
    if !cx.rdma.stalled.contains(&op.conn) {
        cx.rdma.stalled.push(op.conn);
    }
    add(cx, op, Progress::Queued);
    cx.lists.is_due = true;
    Ok(())
}

/// Starts as much of every backlog as there is room for. It stops at work that is refused, and gives that.
pub(crate) fn post_pending(cx: &mut Cx) -> Option<Ended> {
    let mut index = 0;
    while let Some(&conn) = cx.rdma.stalled.get(index) {
        if let Some(refused) = (0..MAX_RAILS).find_map(|slot| post_backlog(cx, conn, slot)) {
            return Some(refused);
        }
        match (0..MAX_RAILS).any(|slot| rail(cx, conn, slot).is_some_and(|rail| !rail.backlog.is_empty())) {
            true => index += 1,
            false => _ = cx.rdma.stalled.swap_remove(index),
        }
    }
    None
}

fn post_backlog(cx: &mut Cx, conn: ConnId, slot: usize) -> Option<Ended> {
    let lane = rail(cx, conn, slot).filter(|rail| !rail.backlog.is_empty())?.lane;
    let mut refused = None;
    while let Some(&id) = rail(cx, conn, slot)?.backlog.front().filter(|_| refused.is_none()) {
        if let Some((op, progress)) = cx.rdma.all.get_mut(id) {
            match op.work.post(cx.ifaces.rma(lane.iface)?, lane.ep, op.at, TransferToken(id.0)) {
                Ok(Posted::NoRoom) => break,
                Ok(Posted::Yes) => *progress = Progress::Posted,
                Err(error) => refused = remove(cx, id).map(|op| (op, Err(error))),
            }
        }
        rail(cx, conn, slot)?.backlog.pop_front();
    }
    cx.ifaces.push(lane.iface);
    refused
}

/// The next work that a device has finished.
pub(crate) fn next_ended(cx: &mut Cx) -> Option<Ended> {
    let mut index = 0;
    loop {
        let iface = cx.ifaces.polled(index)?;
        let Some(completion) = cx.ifaces.rma(iface).and_then(|device| device.completed()) else {
            index += 1;
            continue;
        };
        let Some(op) = remove(cx, RdmaOpId(completion.token.0)) else { continue };
        if let (DeviceWork::Read(into), Ok(_), Some(_)) =
            (op.work, &completion.result, cx.requests.get(op.request))
        {
            memcheck::mark_defined(into.span.start(), into.span.len());
        }
        return Some((op, completion.result));
    }
}

/// Whether work that has failed did so with its whole lane, and not by itself.
#[cold]
pub(crate) fn has_lane_ended(cx: &Cx, op: RdmaOp) -> bool {
    // The number of one that has been closed may be another's by now.
    let is_open = cx.link(op.conn).is_some_and(|link| link.lanes().any(|open| open == op.lane));
    !is_open || cx.ifaces.get(op.lane.iface).health(op.lane.ep) == Health::Ended
}

/// Whether it failed with the lane for messages, so that the peer is about to be reported as lost.
#[cold]
pub(crate) fn is_peer_lost(cx: &Cx, op: RdmaOp) -> bool {
    cx.link(op.conn).is_none_or(|link| link.messages == op.lane) && has_lane_ended(cx, op)
}

/// Carries on without a rail that has failed, unless it is the lane for messages. Gives the work that waited for it.
#[cold]
pub(crate) fn drop_rail(cx: &mut Cx, id: ConnId, lane: Lane, error: &Error) -> Option<Vec<RdmaOp>> {
    let conn = cx.conns.get_mut(id).filter(|conn| conn.error.is_none())?;
    let link = conn.link.as_mut().filter(|link| link.messages != lane)?;
    let rails = link.rails.as_mut()?;
    let rail = rails.slots.iter_mut().find_map(|slot| slot.take_if(|rail| rail.lane == lane))?;
    let models = rails.models(link.messages);
    link.reselect(&cx.selector, |lanes| lanes.rails = models);
    conn.review_gate();
    conn.lanes.retain(|resource| resource.domain != lane.iface.index());
    rucx_ucs::warn!("no longer using {} for {conn}: {error}", rail.model.name);
    cx.ifaces.close([lane]);
    Some(rail.backlog.into_iter().filter_map(|op| remove(cx, op)).collect())
}

/// Whether it is no use to wait any longer for a peer's device, after waiting `since` then.
pub(crate) fn is_hopeless(cx: &Cx, conn: ConnId, since: std::time::Instant) -> bool {
    let living = cx.conns.get(conn).filter(|conn| conn.error.is_none()).and_then(|conn| conn.link.as_ref());
    living
        .is_none_or(|link| cx.clock.now() - since > cx.tuning().linger || !cx.ifaces.is_alive(link.messages))
}

/// Takes an aborted request away from the devices. False while one is still using its buffer.
///
/// That needs the peer's device, but not its processor. A lane on which it takes too long is cancelled.
#[cold]
pub(crate) fn release(cx: &mut Cx, request: RequestId) -> bool {
    let (mut cursor, mut is_free, now) = (0, true, cx.clock.now());
    while let Some(id) = cx
        .rdma
        .all
        .next_where(&mut cursor, |(op, progress)| op.request == request && *progress != Progress::Cancelled)
    {
        let Some(&(RdmaOp { conn, lane, .. }, progress)) = cx.rdma.all.get(id) else { continue };
        let since = if let Progress::Awaited(since) = progress { since } else { now };
        let progress = if progress == Progress::Queued {
            remove(cx, id);
            continue;
        } else if is_hopeless(cx, conn, since) {
            cancel(cx, conn, lane);
            Progress::Cancelled
        } else {
            is_free = false;
            Progress::Awaited(since)
        };
        if let Some(entry) = cx.rdma.all.get_mut(id) {
            entry.1 = progress;
        }
    }
    is_free
}

/// Fails a lane at once, so that its device lets go of all memory.
pub(crate) fn cancel(cx: &mut Cx, conn: ConnId, lane: Lane) {
    // One that has been closed has let go already, and its number may be another's by now.
    if cx.link(conn).is_some_and(|link| link.lanes().any(|open| open == lane))
        && let Some(device) = cx.ifaces.rma(lane.iface)
    {
        device.cancel(lane.ep);
    }
}

/// The endpoints of a connection's puts that are under way with no request.
pub(super) fn unwatched(cx: &Cx, conn: ConnId) -> impl Iterator<Item = EndpointId> {
    let ops = cx.rdma.all.iter().map(|(_, (op, _))| op);
    ops.filter(move |op| op.conn == conn && cx.requests.get(op.request).is_none())
        .filter_map(|op| op.endpoint)
}

/// Forgets the work of an ended connection that never reached a device.
pub(super) fn drop_backlogs(cx: &mut Cx, conn: ConnId) {
    for slot in 0..MAX_RAILS {
        while let Some(id) = rail(cx, conn, slot).and_then(|rail| rail.backlog.pop_front()) {
            remove(cx, id);
        }
    }
}
