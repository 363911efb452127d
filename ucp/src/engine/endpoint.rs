//! Endpoints: the program's handles on a peer.

use rucx_ucs::{Error, Result, Status};

use super::Core;
use super::address::Address;
use super::channels::Channel;
use super::close::Closing;
use super::impatience::Watch;
use super::ledger::Ledger;
use super::peer::{Count, PeerId};
use super::stream::Stream;
use super::types::{EndpointId, EndpointInfo, EndpointOptions, Event, RequestId, Traffic};
use crate::select::Protocol;

pub(crate) struct Endpoint {
    pub peer: PeerId,
    /// By protocol.
    pub sent: [Count; Protocol::ALL.len()],
    /// The number under which it sends, and that under which its peer lists it. They differ only after [`Core::face`].
    pub channel: Channel,
    pub listed_as: Channel,
    pub name: String,
    pub handles_errors: bool,
    /// False while it exists only because the peer's endpoint has sent something that needs it.
    pub is_claimed: bool,
    pub stream: Stream,
    /// The first send of its stream that has been cancelled. No later one may follow.
    pub stream_cut: Option<RequestId>,
    pub ledger: Ledger,
    /// The number, among its peer's one-sided messages, of its last that has no answer.
    pub unconfirmed: u64,
    /// A failure that no request has reported, until a flush or the close does.
    pub fault: Option<Error>,
    /// Whether an operation was lost with the peer.
    pub has_lost: bool,
    pub closing: Option<Closing>,
    pub watch: Option<Watch>,
}

impl Endpoint {
    /// Whether the program has it, and has not asked to hear of its failure.
    pub fn is_trusting(&self) -> bool {
        self.is_claimed && !self.handles_errors && self.closing.is_none()
    }

    pub fn is_abandoned(&self) -> bool {
        self.closing == Some(Closing::Draining)
    }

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
        self.endpoints.get(ep).filter(|endpoint| endpoint.closing.is_none()).ok_or_else(closed)
    }

    pub(super) fn endpoint_mut(&mut self, ep: EndpointId) -> Result<&mut Endpoint> {
        self.endpoints.get_mut(ep).filter(|endpoint| endpoint.closing.is_none()).ok_or_else(closed)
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
        let ep = loop {
            let channel = self.peers.get(id).ok_or(Status::NotConnected)?.next_channel;
            let ep = self.endpoint_on(id, channel)?;
            self.peers.get_mut(id).into_iter().for_each(|peer| peer.next_channel = channel.next());
            // The program may have closed that number already, as an endpoint to reply on.
            if self.endpoint(ep).is_ok() {
                break ep;
            }
        };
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
            listed_as: channel,
            name: format!("endpoint-{}", self.counters.endpoints_created),
            handles_errors: false,
            is_claimed: false,
            stream: Stream::default(),
            stream_cut: None,
            ledger: Ledger::default(),
            unconfirmed: 0,
            fault: None,
            has_lost: false,
            closing: None,
            watch: None,
        });
        self.counters.endpoints_created += 1;
        peer.channels.insert(channel, ep);
        let error = peer.error.clone();
        if peer.closed_channels.remove(channel) {
            self.end_stream_in_order(ep);
        }
        error.into_iter().for_each(|error| self.fail_endpoint(ep, error));
        Ok(ep)
    }

    /// Each keeps the number under which it sends, and hears the other's. `first` may have sent already.
    pub(super) fn face(&mut self, first: EndpointId, second: EndpointId) -> Option<()> {
        for (ep, other) in [(first, second), (second, first)] {
            let channel = self.endpoints.get(other)?.channel;
            let endpoint = self.endpoints.get_mut(ep)?;
            endpoint.listed_as = channel;
            self.peers.get_mut(endpoint.peer)?.channels.insert(channel, ep);
        }
        self.move_unread(first, second)
    }

    pub(super) fn fail_endpoint(&mut self, ep: EndpointId, error: Error) {
        if self.endpoint(ep).is_err() {
            return;
        }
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
