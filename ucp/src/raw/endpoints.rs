//! Making, asking about and closing endpoints and listeners.

use std::net::SocketAddr;

use rucx_ucs::Result;

use super::entered::Entered;
use crate::conn::endpoints;
use crate::datatype::Buffer;
use crate::memory::inherited;
use crate::ops::{State, close};
use crate::select::Table;
use crate::types::*;
use crate::wire::Address;
use crate::wireup::ConnectionRequest;
use crate::worker::Driver;

impl Entered<'_> {
    /// Makes an endpoint. It can be used at once, and connects when it first is.
    pub fn connect(&self, to: &Address, options: EndpointOptions) -> Result<EndpointId> {
        self.change(|Driver { state: State { cx, streams, .. }, .. }| {
            endpoints::connect(cx, to, options).and_then(|ep| streams.list_if_ready(cx, ep).map(|()| ep))
        })
    }

    /// Starts to accept clients, and says at which address.
    pub fn listen(&self, at: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.change(|driver| driver.state.cx.check_running().and_then(|()| driver.wireup.listen(at)))
    }

    /// Closes a listener, and rejects the clients that have not been handed over.
    pub fn stop_listening(&self, listener: ListenerId) {
        self.tell(|driver| driver.wireup.stop_listening(listener));
    }

    /// Makes an endpoint to whichever worker accepts it at `at`.
    pub fn connect_to_listener(&self, at: SocketAddr, options: EndpointOptions) -> Result<EndpointId> {
        self.change(|driver| driver.wireup.call(&mut driver.state.cx, at, options))
    }

    /// Makes an endpoint to a client, which may have come to another worker's listener.
    pub fn accept(&self, request: ConnectionRequest, options: EndpointOptions) -> Result<EndpointId> {
        self.change(|driver| driver.wireup.accept(&mut driver.state.cx, request, options))
    }

    /// Has two endpoints of a worker to itself each face the other. The first may have sent already.
    pub fn face(&self, one: EndpointId, other: EndpointId) {
        self.tell(|Driver { state: State { cx, streams, .. }, .. }| {
            _ = endpoints::pair(cx, one, other).and_then(|()| streams.move_unread(cx, one, other))
        });
    }

    /// Changes [`EndpointOptions::handles_errors`].
    pub fn set_handles_errors(&self, ep: EndpointId, handles: bool) {
        self.tell(|driver| endpoints::set_handles_errors(&mut driver.state.cx, ep, handles));
    }

    /// Closes an endpoint, whose id is void on return. A flushing close succeeds only once all that it was given has
    /// been sent; it gives up on a peer that has had no room for `UCX_LINGER`. A forced one is pending only while a peer
    /// or a device is in the middle of using a buffer.
    pub fn close(&self, ep: EndpointId, mode: CloseMode, user_data: UserData) -> Result<Started> {
        self.start(Buffer::default(), |state, _| close::close(state, ep, mode, user_data))
    }

    /// The endpoint as it is now.
    pub fn endpoint_info(&self, ep: EndpointId) -> Result<EndpointInfo> {
        self.with_state(|driver| endpoints::info(&driver.state.cx, ep)).unwrap_or_else(|| Err(inherited()))
    }

    /// Starts to connect an endpoint, if its connection is `wanted`, and says whether it has connected.
    pub(crate) fn dial(&self, ep: EndpointId, wanted: impl FnOnce(&Driver, ConnId) -> bool) -> Result<bool> {
        self.change(|driver| {
            let id = driver.state.cx.using(ep, |endpoint| endpoint.conn)?;
            if !wanted(driver, id) {
                return Ok(true);
            }
            driver.state.cx.dial(id);
            driver.settle();
            let conn = driver.state.cx.conns.get(id).filter(|conn| conn.error().is_none());
            conn.map(|conn| conn.link.is_some()).ok_or_else(|| driver.state.cx.error_of(id))
        })
    }

    /// The endpoint's lanes and its protocol tables. Until it has connected they are a forecast, and there are none
    /// before a listener has answered.
    pub fn protocols(&self, ep: EndpointId) -> Result<(Vec<Resource>, Vec<Table>)> {
        self.dial(ep, |driver, id| driver.state.cx.conns.get(id).is_some_and(|conn| conn.is_self))?;
        self.change(|driver| driver.wireup.forecast(&driver.state.cx, ep))
            .map(|(lanes, tables)| (lanes, tables.all()))
    }
}
