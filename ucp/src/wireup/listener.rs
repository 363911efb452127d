//! Connecting by socket address.
//!
//! A client sends its worker's address to a listener. The worker that accepts it answers with its own,
//! and the two then connect as any workers do, over a connection that is theirs alone.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status, identity};
use rucx_uct::Control;
use socket2::SockAddr;

use super::frame::{self, Frame, LinkId, Reader};
use super::{Step, dial, doors};
use crate::engine::Core;
use crate::engine::address::Address;
use crate::engine::peer::{Peer, ConnId};
use crate::engine::types::{EndpointId, EndpointOptions, Event, ListenerId};

/// A client that waits to be accepted. Dropping it rejects the client.
pub struct ConnectionRequest {
    control: Option<Arc<Control>>,
    worker: Address,
    /// The listener's address and the client's.
    sockets: (SocketAddr, SocketAddr),
    client_id: Option<u64>,
    epoch: Epoch,
}

impl ConnectionRequest {
    /// Where the client called from.
    pub fn client_address(&self) -> SocketAddr {
        self.sockets.1
    }

    /// What the client gave as its id.
    pub fn client_id(&self) -> Option<u64> {
        self.client_id
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest({})", self.client_address())
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        if let Some(control) = self.control.take().filter(|_| self.epoch.is_current()) {
            let _ = Frame::Refused { reason: String::new() }.send(&control, &[]);
        }
    }
}

impl Core {
    pub(crate) fn listen(&mut self, at: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.check_running()?;
        let bound = doors::bind(&at.into()).and_then(|socket| Ok((socket.local_addr()?.as_socket(), socket)));
        let (local, socket) = bound.map_err(|error| Error::os(format_args!("listen at {at}"), error))?;
        Ok((doors::add(&mut self.wireup.doors, &self.wireup.door_events, socket, true)?, local.unwrap_or(at)))
    }

    pub(crate) fn stop_listening(&mut self, listener: ListenerId) {
        if self.wireup.is_listening(listener) {
            self.wireup.close_door(listener);
        }
    }

    pub(crate) fn call_listener(
        &mut self,
        at: SocketAddr,
        options: EndpointOptions,
    ) -> Result<EndpointId> {
        self.check_running()?;
        let to = SockAddr::from(at);
        let control =
            Control::new(doors::socket(to.domain()).map_err(|error| Error::os("open a socket", error))?);
        if let Some(local) = options.local_address {
            let bound =
                control.socket().set_reuse_address(true).and_then(|()| control.socket().bind(&local.into()));
            bound.map_err(|error| Error::os(format_args!("call from {local}"), error))?;
        }
        let id = self.add_peer(Peer { listener: Some(at), is_private: true, ..Peer::default() })?;
        let step = Step::Calling { peer: id, client_id: options.client_id };
        let ep = self.claim_endpoint(id, options).inspect_err(|error| self.fail_peer(id, error.clone()))?;
        let deadline = Instant::now() + self.context.0.tuning.connect_timeout;
        let started = dial::start_connecting(control.socket(), &to);
        match started.and_then(|()| self.wireup.begin(Arc::new(control), step, Some(deadline))) {
            Ok(handshake) => self.shake(handshake),
            Err(error) => self.fail_peer(id, error),
        }
        self.watchful = true;
        Ok(ep)
    }

    pub(crate) fn request_admission(&mut self, id: ConnId, client_id: Option<u64>, control: Arc<Control>) {
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.sockets = control.addresses());
        let request = Frame::Request { address: self.wireup.address.to_bytes(), client_id };
        self.send_and_await(control, &request, Step::Requested { peer: id });
    }

    /// The program gives no reason, and the library does.
    pub(crate) fn on_rejected(&mut self, id: ConnId, reason: &str) {
        let colon = if reason.is_empty() { "" } else { ": " };
        let cause = format!("it has rejected the connection{colon}{}", reason.escape_debug());
        self.fail_peer(id, Status::Rejected.because(cause));
    }

    /// Turns away some of the clients that were accepted and have yet to connect, which frees their descriptors.
    pub(crate) fn withdraw_invitations(&mut self, count: usize, error: &Error) {
        let clients: Vec<_> = self.wireup.handshakes.invitations().values().take(count).copied().collect();
        for client in clients {
            let handshakes = &self.wireup.handshakes;
            let calls = handshakes.with(client).filter_map(|(id, _)| handshakes.get(id));
            calls.for_each(|call| frame::refuse(&call.control, error));
            self.fail_peer(client, error.clone());
        }
    }

    pub(crate) fn on_client(
        &mut self,
        door: ListenerId,
        address: &[u8],
        client_id: Option<u64>,
        control: Arc<Control>,
    ) {
        match Address::from_bytes(address)
            .and_then(|worker| Ok((worker, control.addresses().ok_or(Status::NotConnected)?)))
        {
            Ok((worker, sockets)) => {
                let request = ConnectionRequest {
                    control: Some(control),
                    worker,
                    sockets,
                    client_id,
                    epoch: Epoch::now(),
                };
                self.raise(Event::ConnectionRequest(door, request));
            }
            Err(error) => self.note_stray(&error),
        }
    }

    pub(crate) fn accept_client(
        &mut self,
        mut request: ConnectionRequest,
        options: EndpointOptions,
    ) -> Result<EndpointId> {
        self.check_running()?;
        let link = LinkId(identity::random()?);
        let (profile, sockets) = (Some(request.worker.contents().profile.clone()), Some(request.sockets));
        let id = self.add_peer(Peer { profile, sockets, is_private: true, ..Peer::default() })?;
        let ep = self.claim_endpoint(id, options).inspect_err(|error| self.fail_peer(id, error.clone()))?;
        let invited = request.control.take().ok_or(Status::NotConnected.into()).and_then(|control| {
            Frame::Accept { address: self.wireup.address.to_bytes(), link }.send(&control, &[])?;
            control.watch_for_partition(self.context.config());
            self.wireup.begin(control, Step::Invited { peer: id, link }, None)
        });
        invited.err().into_iter().for_each(|error| self.fail_peer(id, error));
        self.watchful = true;
        Ok(ep)
    }

    pub(crate) fn on_admitted(&mut self, id: ConnId, address: &[u8], link: LinkId, control: Arc<Control>) {
        match Address::from_bytes(address) {
            Ok(address) => {
                self.peers
                    .get_mut(id)
                    .into_iter()
                    .for_each(|peer| peer.profile = Some(address.contents().profile.clone()));
                self.await_frame(control.clone(), Reader::default(), Step::Admitted { peer: id });
                self.start_dial(id, address, Some((link, control)));
            }
            Err(error) => self.fail_peer(id, error),
        }
    }
}
