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

use super::dial::Connector;
use super::frame::{Frame, LinkId, Reader};
use super::handshakes::Step;
use super::{ports, sockets};
use crate::conn::{Connection, Cx, endpoints};
use crate::types::{ConnId, EndpointId, EndpointOptions};
use crate::wire::Address;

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
    pub(super) fn new(
        address: &[u8],
        client_id: Option<u64>,
        control: Arc<Control>,
    ) -> Result<ConnectionRequest> {
        let (worker, sockets) =
            (Address::from_bytes(address)?, control.addresses().ok_or(Status::NotConnected)?);
        Ok(ConnectionRequest { control: Some(control), worker, sockets, client_id, epoch: Epoch::now() })
    }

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

pub(super) fn call(
    connector: &mut Connector,
    cx: &mut Cx,
    at: SocketAddr,
    options: EndpointOptions,
) -> Result<EndpointId> {
    cx.check_running()?;
    let to = SockAddr::from(at);
    let control =
        Control::new(sockets::socket(to.domain()).map_err(|error| Error::os("open a socket", error))?);
    if let Some(local) = options.local_address {
        let bound =
            control.socket().set_reuse_address(true).and_then(|()| control.socket().bind(&local.into()));
        bound.map_err(|error| Error::os(format_args!("call from {local}"), error))?;
    }
    let id = cx.add_conn(Connection::private(Some(at), None, None))?;
    let step = Step::Calling { peer: id, client_id: options.client_id };
    let ep = endpoints::claim(cx, id, options).inspect_err(|error| cx.fail(id, error.clone()))?;
    let (started, deadline) =
        (sockets::start_connecting(control.socket(), &to), Instant::now() + cx.tuning().connect_timeout);
    started
        .and_then(|()| connector.handshakes.begin(Arc::new(control), step, Some(deadline)))
        .unwrap_or_else(|error| cx.fail(id, error));
    cx.want_wire_up(id);
    Ok(ep)
}

pub(super) fn request_admission(
    connector: &mut Connector,
    cx: &mut Cx,
    id: ConnId,
    client_id: Option<u64>,
    control: Arc<Control>,
) {
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.sockets = control.addresses();
    }
    let request = Frame::Request { address: connector.site.address.to_bytes(), client_id };
    connector.handshakes.send_and_await(control, &request, Step::Requested { peer: id });
}

/// The program gives no reason, and the library does.
pub(super) fn on_rejected(cx: &mut Cx, id: ConnId, reason: &str) {
    let colon = if reason.is_empty() { "" } else { ": " };
    cx.fail(
        id,
        Status::Rejected.because(format!("it has rejected the connection{colon}{}", reason.escape_debug())),
    );
}

pub(super) fn accept(
    connector: &mut Connector,
    cx: &mut Cx,
    mut request: ConnectionRequest,
    options: EndpointOptions,
) -> Result<EndpointId> {
    cx.check_running()?;
    let link = LinkId(identity::random()?);
    let id = cx.add_conn(Connection::private(
        None,
        Some(request.worker.contents().profile.clone()),
        Some(request.sockets),
    ))?;
    let ep = endpoints::claim(cx, id, options).inspect_err(|error| cx.fail(id, error.clone()))?;
    let invited = request.control.take().ok_or(Status::NotConnected.into()).and_then(|control| {
        let mut ours = connector.site.address.contents().clone();
        ours.ports = ports::called_at(&cx.memory, ours.ports, request.sockets.0.ip());
        Frame::Accept { address: Address::new(ours)?.to_bytes(), link }.send(&control, &[])?;
        control.watch_for_partition(&connector.site.context.config);
        connector.handshakes.begin(control, Step::Invited { peer: id, link }, None)
    });
    invited.unwrap_or_else(|error| cx.fail(id, error));
    cx.want_wire_up(id);
    Ok(ep)
}

pub(super) fn on_admitted(
    connector: &mut Connector,
    cx: &mut Cx,
    id: ConnId,
    address: &[u8],
    link: LinkId,
    control: Arc<Control>,
) {
    let Ok(address) = Address::from_bytes(address).map_err(|error| cx.fail(id, error)) else { return };
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.profile = Some(address.contents().profile.clone());
    }
    connector.handshakes.await_frame(control.clone(), Reader::default(), Step::Admitted { peer: id });
    connector.start_dial(cx, id, address, Some((link, control)));
}
