//! Endpoints: the program's handles on a peer.

use rucx_ucs::{Error, Result, Status};

use super::Core;
use super::address::Address;
use super::buffer::Buffer;
use super::peer::{Count, PeerId};
use super::request::{Job, Request, done};
use super::service::Urgency;
use super::stream::Stream;
use super::types::{CloseMode, Cookie, EndpointId, EndpointInfo, EndpointOptions, Event, Issued, Traffic};
use super::wire::Message;
use crate::select::Protocol;

/// Pairs endpoints: a worker's nth to a peer faces that peer's nth to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Channel(pub u32);

pub(crate) struct Endpoint {
    pub peer: PeerId,
    /// By protocol.
    pub sent: [Count; Protocol::ALL.len()],
    pub channel: Channel,
    pub name: String,
    pub handles_errors: bool,
    /// False while it exists only because the peer's endpoint has sent something that needs it.
    pub is_claimed: bool,
    pub stream: Stream,
}

impl Endpoint {
    pub fn traffic(&self) -> Vec<Traffic> {
        let used = Protocol::ALL.iter().zip(&self.sent).filter(|(_, count)| count.messages > 0);
        used.map(|(&protocol, count)| Traffic { protocol, messages: count.messages, bytes: count.bytes })
            .collect()
    }
}

#[cold]
fn closed() -> Error {
    Status::NotConnected.because("the endpoint has been closed")
}

impl Core {
    #[inline(always)]
    pub(crate) fn endpoint(&self, ep: EndpointId) -> Result<&Endpoint> {
        self.endpoints.get(ep).ok_or_else(closed)
    }

    pub(super) fn endpoint_mut(&mut self, ep: EndpointId) -> Result<&mut Endpoint> {
        self.endpoints.get_mut(ep).ok_or_else(closed)
    }

    #[inline(always)]
    pub(super) fn count_sent(&mut self, peer: PeerId, ep: EndpointId, protocol: Protocol, bytes: usize) {
        self.peers.get_mut(peer).into_iter().for_each(|peer| peer.sent += 1);
        self.endpoints
            .get_mut(ep)
            .into_iter()
            .for_each(|endpoint| endpoint.sent[protocol as usize].add(bytes));
    }

    pub(super) fn check_running(&self) -> Result<()> {
        if self.is_shut_down { Err(Status::NotConnected.because("the worker has shut down")) } else { Ok(()) }
    }

    pub(super) fn connect(&mut self, to: &Address, options: EndpointOptions) -> Result<EndpointId> {
        self.check_running()?;
        let id = self.peer_for(&to.contents().profile)?;
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.address = Some(to.clone()));
        self.claim_endpoint(id, options)
    }

    /// Gives the program the next endpoint to a peer.
    pub(super) fn claim_endpoint(&mut self, id: PeerId, options: EndpointOptions) -> Result<EndpointId> {
        let channel = self.peers.get(id).ok_or(Status::NotConnected)?.next_channel;
        let ep = self.endpoint_on(id, channel)?;
        self.peers
            .get_mut(id)
            .into_iter()
            .for_each(|peer| peer.next_channel = Channel(channel.0.wrapping_add(1)));
        let endpoint = self.endpoint_mut(ep)?;
        endpoint.is_claimed = true;
        options.name.into_iter().for_each(|name| endpoint.name = name);
        self.set_handles_errors(ep, options.handles_errors);
        self.list_if_ready(ep)?;
        Ok(ep)
    }

    /// The endpoint that faces the peer's `channel`, made now if need be.
    pub(super) fn endpoint_on(&mut self, id: PeerId, channel: Channel) -> Result<EndpointId> {
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        if let Some(&ep) = peer.channels.get(&channel) {
            return Ok(ep);
        }
        self.endpoints.reserve()?;
        peer.channels.try_reserve(1)?;
        let ep = self.endpoints.insert(Endpoint {
            peer: id,
            sent: Default::default(),
            channel,
            name: format!("endpoint-{}", self.counters.endpoints_created),
            handles_errors: false,
            is_claimed: false,
            stream: Stream::default(),
        });
        self.counters.endpoints_created += 1;
        peer.channels.insert(channel, ep);
        let error = peer.error.clone();
        if peer.closed_channels.remove(&channel) {
            self.on_closed(id, channel);
        }
        error.into_iter().for_each(|error| self.fail_endpoint(ep, error));
        Ok(ep)
    }

    pub(super) fn fail_endpoint(&mut self, ep: EndpointId, error: Error) {
        self.counters.endpoints_failed += 1;
        self.end_stream(ep, error.clone());
        self.raise(Event::EndpointFailed(ep, error));
    }

    pub(super) fn set_handles_errors(&mut self, ep: EndpointId, handles: bool) {
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return };
        endpoint.handles_errors = handles;
        let peer = endpoint.peer;
        // Only a connection shows that a peer has died.
        if handles {
            self.dial(peer);
        }
    }

    pub(super) fn on_closed(&mut self, id: PeerId, channel: Channel) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        match peer.channels.get(&channel) {
            Some(&ep) => {
                self.end_stream(ep, Status::NotConnected.because("the peer has closed its endpoint"))
            }
            None if channel >= peer.next_channel => _ = peer.closed_channels.insert(channel),
            None => {}
        }
    }

    pub(super) fn close(&mut self, ep: EndpointId, mode: CloseMode, cookie: Cookie) -> Result<Issued> {
        let Some(id) = self.endpoints.get(ep).map(|endpoint| endpoint.peer) else { return Ok(done(0)) };
        // A forced close is how a program gets its buffers back, so it must work with no memory to spare.
        if mode == CloseMode::Flush {
            self.reserve_operation(id)?;
        }
        let cancelled = Status::Canceled.because("the endpoint was closed");
        self.abort_readers(ep, &cancelled);
        if mode == CloseMode::Force {
            self.abort_all(|request| request.endpoint == ep, &cancelled);
        }
        let Endpoint { channel, stream, sent, .. } = self.endpoints.remove(ep).ok_or_else(closed)?;
        self.counters.endpoints_closed += 1;
        for (total, sent) in self.counters.sent_by_closed.iter_mut().zip(sent) {
            total.messages += sent.messages;
            total.bytes = total.bytes.wrapping_add(sent.bytes);
        }
        self.discard_stream(id, stream);
        let Some(peer) = self.peers.get_mut(id) else { return Ok(done(0)) };
        peer.channels.remove(&channel);
        let waits = mode == CloseMode::Flush && peer.error.is_none() && !peer.is_flushed();
        if peer.is_private && peer.error.is_none() && !self.retiring.contains(&id) {
            self.retiring.push(id);
            self.wind_alarm(Urgency::Later);
        }
        if waits {
            let request =
                self.enqueue_flush(Request::new(cookie, Buffer::default(), Job::Close { channel }, id, ep));
            return Ok(self.issued(request));
        }
        self.post(id, Message::Closed { channel });
        self.forget_if_unused(id);
        Ok(done(0))
    }

    pub(crate) fn endpoint_info(&self, ep: EndpointId) -> Result<EndpointInfo> {
        let endpoint = self.endpoint(ep)?;
        let peer = self.peers.get(endpoint.peer).ok_or_else(closed)?;
        Ok(EndpointInfo {
            name: endpoint.name.clone(),
            peer: peer.profile.as_ref().map(|profile| profile.identity.clone()),
            error: peer.error.clone(),
            lanes: peer.lanes.clone(),
            sockets: peer.sockets,
            traffic: endpoint.traffic(),
        })
    }

    /// Whether an endpoint has connected. It starts to, if it has not.
    pub(super) fn is_connected(&mut self, ep: EndpointId) -> Result<bool> {
        let id = self.endpoint(ep)?.peer;
        self.dial(id);
        let peer = self.peers.get(id).ok_or_else(closed)?;
        peer.error.clone().map_or(Ok(peer.link.is_some()), Err)
    }
}
