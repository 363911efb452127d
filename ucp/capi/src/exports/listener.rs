//! Listeners, and the clients that they bring.

use crate::abi::*;
use crate::boundary::{Fields, Object, Out, guard, invalid, socket_storage, status};
use crate::handles::listener::{ConnectionRequest, Handler, Listener};
use crate::handles::worker::Worker;

/// Listens for clients at a socket address. Port 0 picks a free one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (worker, params, listener_p) = unsafe {
            (
                Worker::of(worker)?.enter()?,
                Fields::new(params, "params")?,
                Out::new(listener_p, "listener_p")?,
            )
        };
        let at = given!(params, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR, sockaddr as socket_address)
            .ok_or_else(|| invalid("a listener needs a sockaddr"))?;
        let accepts = given!(params, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, accept_handler);
        let decides = given!(params, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, conn_handler);
        let handler = match (accepts, decides) {
            (Some(accepts), None) if accepts.cb.is_some() => Handler::Accepts(accepts),
            (None, Some(decides)) if decides.cb.is_some() => Handler::Decides(decides),
            _ => return Err(invalid("a listener needs exactly one of accept_handler and conn_handler")),
        };
        let (id, address) = worker.raw.listen(at?)?;
        let listener = Listener { worker: worker.worker, id, address, handler }.into_handle();
        worker.listeners.borrow_mut().insert(id, listener);
        listener_p.set(listener);
        Ok(())
    })
}

/// Stops listening. Endpoints that came through the listener go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    guard(|| {
        // SAFETY: the caller's contract.
        let &Listener { worker, id, .. } = unsafe { Listener::of(listener) }?;
        if let Some(worker) = worker.enter_if_ours() {
            worker.raw.stop_listening(id);
            worker.listeners.borrow_mut().remove(&id);
            // SAFETY: the caller gives the handle up, and the worker no longer has it.
            drop(unsafe { Listener::take(listener) });
        }
        Ok(())
    })
}

/// The address that a listener is bound to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (listener, attr) = unsafe { (Listener::of(listener)?, Fields::new(attr, "attr")?) };
        answer!(attr, UCP_LISTENER_ATTR_FIELD_SOCKADDR, sockaddr = socket_storage(listener.address));
        Ok(())
    })
}

/// Turns a client away: its endpoint fails with `UCS_ERR_REJECTED`. This frees `conn_request`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_reject(
    listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        unsafe {
            Listener::of(listener)?.worker.ours()?;
            ConnectionRequest::take(conn_request).map(drop)
        }
    })
}

/// Who a client is. Its id is 0 unless it sent one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (ConnectionRequest(client), attr) =
            unsafe { (ConnectionRequest::of(conn_request)?, Fields::new(attr, "attr")?) };
        let address = client.client_address();
        answer!(attr, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR, client_address = socket_storage(address));
        answer!(attr, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID, client_id = client.client_id().unwrap_or(0));
        Ok(())
    })
}
