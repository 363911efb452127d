//! Winding up a failed connection, and carrying on without a lane that has failed.

use std::mem;

use rucx_ucs::{Error, Status};

use super::connection::Count;
use super::cx::Cx;
use super::inflow::Sink;
use super::send_queue::SendQueue;
use super::{ending, endpoints, rdma, send};
use crate::types::{ConnId, EndpointId, Rejection};

/// Aborts all that involves a failed connection, once. Gives the place of the message that was still arriving.
pub(crate) fn abort_all(cx: &mut Cx, id: ConnId) -> Option<Sink> {
    let conn = cx.conns.get_mut(id).filter(|conn| !conn.has_aborted_all)?;
    let (error, inflow, said_goodbye) =
        (conn.error.clone()?, conn.inflow.take().map(|inflow| inflow.sink), conn.said_goodbye);
    conn.has_aborted_all = true;
    cx.budget.close(&mut conn.account);
    let all: Vec<_> = conn.endpoints().collect();
    for &ep in &all {
        if said_goodbye {
            endpoints::end_stream(cx, ep, Status::NotConnected.because(error.to_string()));
        }
        endpoints::fail(cx, ep, error.clone());
    }
    lose_unconfirmed(cx, id, &all, &error);
    // A peer may have received a batched send, and left, before we saw that it had gone out.
    send::end_flushed(cx, id);
    ending::abort_buffered(cx, id, None, &error);
    for ep in all {
        ending::abort_of_endpoint(cx, ep, |_| true, &error);
    }
    match inflow {
        Some(Sink::Request(request)) => ending::abort(cx, request, error.clone()),
        Some(Sink::Region(region, _)) => cx.memory.regions.settle(region),
        _ => {}
    }
    ending::abort_listed(cx, |cx| Some(cx.conns.get(id)?.requests), |_| true, &error);
    inflow
}

/// Keeps a failure for each endpoint whose puts or posted atomics are not known to have taken effect.
fn lose_unconfirmed(cx: &mut Cx, id: ConnId, all: &[EndpointId], error: &Error) {
    let Some(ours) = cx.conns.get(id).map(|conn| &conn.one_sided).filter(|ours| !ours.is_settled()) else {
        return;
    };
    let is_unconfirmed = |ep: &EndpointId| {
        cx.endpoints.get(*ep).is_some_and(|endpoint| !ours.is_confirmed(endpoint.unconfirmed))
    };
    let losers: Vec<_> = all.iter().copied().filter(is_unconfirmed).chain(rdma::unwatched(cx, id)).collect();
    for ep in losers {
        lose(cx, ep, error.clone());
    }
}

/// Notes that an operation which has no request any more has been lost.
pub(crate) fn lose(cx: &mut Cx, ep: EndpointId, error: Error) {
    if let Some(endpoint) = cx.endpoints.get_mut(ep) {
        endpoint.has_lost = true;
        cx.keep_fault(ep, error);
    }
}

/// Closes a failed connection's lanes. False while a buffer is in use, since only they show when the peer has stopped.
pub(crate) fn close_lanes(cx: &mut Cx, id: ConnId) -> bool {
    let is_due = cx.conns.get(id).is_some_and(|conn| conn.has_aborted_all && !conn.has_ended);
    if !is_due || cx.requests.in_use().any(|(_, request)| request.conn == id) {
        return false;
    }
    rdma::drop_backlogs(cx, id);
    let sent = endpoints::sent_on(cx, id);
    let Some(conn) = cx.conns.get_mut(id) else { return false };
    (conn.queue, conn.address, conn.has_ended) = (SendQueue::default(), None, true);
    if let Count { messages: messages @ 1.., bytes } = mem::take(&mut conn.dropped) {
        rucx_ucs::warn!(
            "{conn} will never get {bytes} bytes, of {messages} sends that were still open as this worker ended. \
             Wait for each send, or close its endpoint with a flush; UCX_LINGER sets how long a worker waits"
        );
    }
    if let Some(link) = conn.link.take() {
        *cx.counters.sent_to_departed.entry(link.model().messages.name.clone()).or_default() += sent;
        cx.ifaces.close(link.lanes());
    }
    cx.want_wire_up(id);
    cx.forget_if_unused(id);
    true
}

/// Stops copying between the processes, once the kernel has refused that.
#[cold]
pub(crate) fn drop_copier(cx: &mut Cx, id: ConnId, error: &Error) -> Option<()> {
    let conn = cx.conns.get_mut(id)?;
    let link = conn.link.as_mut()?;
    // A peer that has died is about to be reported as such.
    let lane = link.copier.take_if(|lane| *lane != link.messages && cx.ifaces.is_alive(*lane))?;
    link.reselect(&cx.selector, |lanes| lanes.copier = Err(error.to_string()));
    conn.review_gate();
    conn.lanes.retain(|resource| resource.domain != lane.iface.index());
    conn.rejected.push(Rejection {
        transport: cx.memory.domain(lane.iface).component().into(),
        reason: error.to_string(),
    });
    rucx_ucs::info!("large messages to and from {conn} now go through shared memory: {error}");
    cx.ifaces.close([lane]);
    Some(())
}
