//! Making, pairing and removing endpoints.

use std::ops::Range;

use rucx_ucs::{Error, Result, Status};

use super::connection::Connection;
use super::cx::Cx;
use super::endpoint::Endpoint;
use super::endpoint_table::default_name;
use super::events::QueuedEvent;
use super::{disconnect, ending, ledger, send};
use crate::request::Place;
use crate::signals::Urgency;
use crate::types::{Channel, ConnId, EndpointId, EndpointInfo, EndpointOptions};
use crate::wire::{Address, Message};

pub(crate) fn connect(cx: &mut Cx, to: &Address, options: EndpointOptions) -> Result<EndpointId> {
    cx.check_running()?;
    let (peer, number) = (to.worker_id(), cx.counters.endpoints_created);
    if !options.handles_errors && !cx.by_worker.contains_key(&peer) {
        let ep = cx.endpoints.insert_dormant(to, (number, options.name), || cx.leads.take(peer))?;
        cx.counters.endpoints_created += 1;
        return Ok(ep);
    }
    let id = cx.conn_to(&to.contents().profile)?;
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.address = Some(to.clone());
    }
    claim(cx, id, options)
}

/// Gives the program the next endpoint to a peer.
pub(crate) fn claim(cx: &mut Cx, id: ConnId, options: EndpointOptions) -> Result<EndpointId> {
    let ep = loop {
        let channel = cx.conns.get(id).ok_or(Status::NotConnected)?.next_channel;
        let ep = facing(cx, id, channel)?;
        cx.conns.get_mut(id).ok_or(Status::NotConnected)?.next_channel = channel.next();
        // The program may have closed that number already, as an endpoint to reply on.
        if cx.endpoint(ep).is_ok() {
            break ep;
        }
    };
    let endpoint = cx.endpoint_mut(ep)?;
    endpoint.is_claimed = true;
    if let Some(name) = options.name {
        endpoint.name = name;
    }
    set_handles_errors(cx, ep, options.handles_errors);
    Ok(ep)
}

/// The endpoint that faces the peer's `channel`, made now if need be.
pub(crate) fn facing(cx: &mut Cx, id: ConnId, channel: Channel) -> Result<EndpointId> {
    let conn = cx.conns.get_mut(id).ok_or(Status::NotConnected)?;
    if let Some(ep) = conn.endpoint_facing(channel) {
        return Ok(ep);
    }
    cx.lists.due_endpoints.try_reserve(cx.endpoints.count_awake() + 1)?;
    conn.channels.try_reserve(1)?;
    let name = default_name(cx.counters.endpoints_created);
    let ep = cx.endpoints.insert(Endpoint {
        conn: id,
        channel,
        listed_as: channel,
        name,
        ..Endpoint::default()
    })?;
    cx.counters.endpoints_created += 1;
    conn.channels.insert(channel, ep);
    // One whose failure has yet to be wound up tells all of its endpoints then.
    let error = conn.error.clone().filter(|_| conn.has_aborted_all);
    if conn.closed_channels.remove(channel) {
        end_stream_in_order(cx, ep);
    }
    if let Some(error) = error {
        fail(cx, ep, error);
    }
    Ok(ep)
}

/// The same for a stream's bytes, which make no endpoint in place of one that has been closed.
pub(crate) fn reader_of(cx: &mut Cx, id: ConnId, channel: Channel) -> Result<Option<EndpointId>> {
    let conn = cx.conns.get(id).ok_or(Status::NotConnected)?;
    match conn.endpoint_facing(channel) {
        Some(ep) => Ok(cx.endpoint(ep).is_ok().then_some(ep)),
        None if channel < conn.next_channel => Ok(None),
        None => facing(cx, id, channel).map(Some),
    }
}

/// Has two endpoints of a worker to itself each hear the number under which the other sends.
pub(crate) fn pair(cx: &mut Cx, first: EndpointId, second: EndpointId) -> Option<()> {
    cx.using(first, |_| ()).ok()?;
    for (ep, other) in [(first, second), (second, first)] {
        let channel = cx.endpoints.get(other)?.channel;
        let endpoint = cx.endpoints.get_mut(ep)?;
        endpoint.listed_as = channel;
        cx.conns.get_mut(endpoint.conn)?.channels.insert(channel, ep);
    }
    Some(())
}

pub(crate) fn set_handles_errors(cx: &mut Cx, ep: EndpointId, handles: bool) {
    if handles && cx.using(ep, |_| ()).is_err() {
        return;
    }
    let Some(endpoint) = cx.endpoints.get_mut(ep) else { return };
    endpoint.handles_errors = handles;
    // Only a connection shows that a peer has died.
    if let Some(conn) = handles.then_some(endpoint.conn) {
        cx.dial(conn);
    }
}

pub(crate) fn info(cx: &Cx, ep: EndpointId) -> Result<EndpointInfo> {
    if cx.endpoints.is_dormant(ep) {
        return preview(cx, ep).map(|(endpoint, conn)| describe(&endpoint, &conn));
    }
    let endpoint = cx.endpoint(ep)?;
    Ok(describe(endpoint, cx.conns.get(endpoint.conn).ok_or(Status::NotConnected)?))
}

/// A dormant endpoint and its connection as they would be, so that looking at it need not wake it.
pub(crate) fn preview(cx: &Cx, ep: EndpointId) -> Result<(Endpoint, Connection)> {
    let ((endpoint, address), mut conn) = (cx.endpoints.preview(ep)?, Connection::default());
    (conn.profile, conn.error) = (Some(address.contents().profile.clone()), cx.check_running().err());
    Ok((endpoint, conn))
}

fn describe(endpoint: &Endpoint, conn: &Connection) -> EndpointInfo {
    EndpointInfo {
        name: endpoint.name.clone(),
        peer: conn.profile.as_ref().map(|profile| profile.identity.clone()),
        error: conn.error.clone(),
        lanes: conn.lanes.clone(),
        sockets: conn.sockets,
        traffic: endpoint.sent.traffic().collect(),
    }
}

pub(super) fn fail(cx: &mut Cx, ep: EndpointId, error: Error) {
    if cx.endpoint(ep).is_ok() {
        cx.counters.endpoints_failed += 1;
        end_stream(cx, ep, error.clone());
        cx.events.push_surely(QueuedEvent::EndpointFailed(ep, error));
    }
}

/// Fails the waiting readers, and later ones once the bytes that have come are read.
pub(crate) fn end_stream(cx: &mut Cx, ep: EndpointId, error: Error) {
    if let Some(error) =
        cx.endpoints.get_mut(ep).map(|endpoint| endpoint.stream_end.get_or_insert(error).clone())
    {
        ending::abort_readers(cx, ep, &error);
    }
}

fn end_stream_in_order(cx: &mut Cx, ep: EndpointId) {
    end_stream(cx, ep, Status::NotConnected.because("the peer has closed its endpoint"));
}

/// Tells the reader, after all of an endpoint's stream that will ever leave, if that was not all.
pub(crate) fn tell_of_cut(cx: &mut Cx, ep: EndpointId) {
    if let Some(endpoint) = cx.endpoints.get_mut(ep)
        && endpoint.stream_cut.take().is_some()
    {
        let (conn, channel) = (endpoint.conn, endpoint.channel);
        send::post(cx, conn, Message::StreamCut { channel });
    }
}

/// Frees a dormant endpoint, which takes no memory. True if it was one.
pub(crate) fn remove_dormant(cx: &mut Cx, ep: EndpointId) -> bool {
    let Some((peer, channel)) = cx.endpoints.remove_dormant(ep) else { return false };
    let lead = cx.leads.take(peer).max(channel.next());
    cx.leads.keep(peer, lead);
    cx.counters.endpoints_closed += 1;
    true
}

/// Frees an endpoint whose close has ended.
pub(crate) fn remove(cx: &mut Cx, ep: EndpointId) {
    // Synchronous sends that the peer has, and has yet to match, outlive it.
    while let Some(id) = cx.endpoints.get(ep).and_then(|endpoint| endpoint.ledger.first()) {
        ledger::move_to(cx, id, Place::Connection);
    }
    tell_of_cut(cx, ep);
    let Some(Endpoint { conn: id, channel, listed_as, sent, .. }) = cx.endpoints.remove(ep) else { return };
    cx.counters.endpoints_closed += 1;
    cx.counters.sent_by_closed.absorb(&sent);
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.channels.remove(&listed_as);
        conn.sent_by_closed += sent.messages();
    }
    if !send::post_closed(cx, id, channel..channel.next()) {
        cx.keep_sending(id, Urgency::Later);
    }
    disconnect::note_less_use(cx, id);
}

pub(crate) fn on_closed(cx: &mut Cx, id: ConnId, closed: Range<Channel>) {
    let Some(conn) = cx.conns.get_mut(id) else { return };
    conn.tally.closes_heard += 1;
    conn.is_needed_by_peer = false;
    conn.closed_channels.insert(closed.start.max(conn.next_channel)..closed.end);
    let numbers = closed.start.0..closed.end.0;
    let facing: Vec<_> = match numbers.len() <= conn.channels.len() {
        true => numbers.filter_map(|at| conn.endpoint_facing(Channel(at))).collect(),
        false => {
            conn.channels.iter().filter(|(channel, _)| closed.contains(channel)).map(|(_, ep)| *ep).collect()
        }
    };
    for ep in facing {
        end_stream_in_order(cx, ep);
    }
    disconnect::note_less_use(cx, id);
}

/// How many operations have been sent on a connection.
pub(crate) fn sent_on(cx: &Cx, id: ConnId) -> u64 {
    let Some(conn) = cx.conns.get(id) else { return 0 };
    conn.sent_by_closed
        + conn
            .endpoints()
            .filter_map(|ep| cx.endpoints.get(ep))
            .map(|endpoint| endpoint.sent.messages())
            .sum::<u64>()
}
