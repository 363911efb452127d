//! Telling the program of failed endpoints and of new clients.
#![allow(unsafe_code)]

use rucx_ucp::raw::{self, CloseMode, EndpointId, EndpointOptions, ListenerId};
use rucx_ucs::Error;

use super::requests::DETACHED;
use crate::abi::*;
use crate::boundary::{Object, report};
use crate::handles::endpoint::{Endpoint, ErrorMode};
use crate::handles::listener::{ConnectionRequest, Handler, Listener};
use crate::handles::worker::Entered;

#[cold]
pub fn endpoint_failed(worker: &Entered, id: EndpointId, error: Error) {
    let endpoint = Endpoint::find(worker, id);
    if let Some(endpoint) = endpoint
        && let Some(on_error) = endpoint.on_error.get()
    {
        // SAFETY: the program gave this handler for this endpoint.
        unsafe { on_error(endpoint.user_data.get(), endpoint.handle(), report(error)) };
    } else if endpoint.is_none_or(|endpoint| endpoint.error_mode.get() == ErrorMode::Unset) {
        // The program will never close it. Its handle stays, since a reply may still be on its way there.
        let _ = worker.raw.close(id, CloseMode::Force, DETACHED);
    }
}

/// A client whose listener has gone is dropped, which rejects it.
#[cold]
pub fn client_arrived(worker: &Entered, listener: ListenerId, client: raw::ConnectionRequest) {
    let listener = worker.listeners.borrow().get(&listener).copied();
    // SAFETY: a listener leaves its worker's table before it is freed.
    let listener = listener.and_then(|listener| unsafe { Listener::optional(listener) });
    match listener.map(|listener| listener.handler) {
        Some(Handler::Decides(ucp_listener_conn_handler { cb: Some(decide), arg })) => {
            // SAFETY: the program gave this handler for this listener.
            unsafe { decide(ConnectionRequest(client).into_handle(), arg) };
        }
        Some(Handler::Accepts(ucp_listener_accept_handler { cb: Some(accepted), arg })) => {
            match worker.raw.accept(client, EndpointOptions::default()) {
                Ok(id) => {
                    let endpoint = Endpoint::find_or_add(worker, id);
                    endpoint.error_mode.set(ErrorMode::None);
                    worker.raw.set_handles_errors(id, false);
                    // SAFETY: as above.
                    unsafe { accepted(endpoint.handle(), arg) };
                }
                Err(error) => _ = report(error),
            }
        }
        _ => {}
    }
}
