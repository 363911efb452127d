//! Listeners, and the clients that they bring.

use std::net::SocketAddr;

use rucx_ucp::raw::{self, ListenerId};

use super::worker::Worker;
use crate::abi::*;

pub struct Listener {
    pub worker: &'static Worker,
    pub id: ListenerId,
    pub address: SocketAddr,
    pub handler: Handler,
}

object!(Listener, ucp_listener, "the listener");

#[derive(Clone, Copy)]
pub enum Handler {
    Accepts(ucp_listener_accept_handler_t),
    Decides(ucp_listener_conn_handler_t),
}

pub struct ConnectionRequest(pub raw::ConnectionRequest);

object!(ConnectionRequest, ucp_conn_request, "conn_request");
