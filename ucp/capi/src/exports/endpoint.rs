//! Endpoints: making, asking and closing them.

use std::ffi::{c_char, c_uint};
use std::ptr;

use rucx_ucp::raw::{self, CloseMode, EndpointOptions, Resource};
use rucx_ucp::select;
use rucx_ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::{Fields, Object, Out, guard, invalid, name_field, non_null, socket_storage, status};
use crate::completion::call::Call;
use crate::completion::params::Params;
use crate::completion::progress::blocking;
use crate::handles::datatype::BYTES;
use crate::handles::endpoint::{Endpoint, ErrorMode};
use crate::handles::listener::ConnectionRequest;
use crate::handles::request::Operation;
use crate::handles::worker::{Entered, Worker};

fn error_mode(params: Fields<ucp_ep_params_t>) -> Result<ErrorMode> {
    const NONE: u32 = UCP_ERR_HANDLING_MODE_NONE as u32;
    const PEER: u32 = UCP_ERR_HANDLING_MODE_PEER as u32;
    const FAILOVER: u32 = UCP_ERR_HANDLING_MODE_FAILOVER as u32;
    match given!(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode as u32).unwrap_or(NONE) {
        NONE => Ok(ErrorMode::None),
        PEER | FAILOVER => Ok(ErrorMode::Peer),
        mode => Err(invalid(format!("{mode} is not an error handling mode"))),
    }
}

fn set_callbacks(endpoint: &Endpoint, worker: &Entered, params: Fields<ucp_ep_params_t>) {
    if let Some(handler) = given!(params, UCP_EP_PARAM_FIELD_ERR_HANDLER, err_handler) {
        endpoint.on_error.set(handler.cb);
        endpoint.user_data.set(handler.arg);
    }
    if let Some(user_data) = given!(params, UCP_EP_PARAM_FIELD_USER_DATA, user_data) {
        endpoint.user_data.set(user_data);
    }
    worker.raw.set_handles_errors(endpoint.id, endpoint.handles_errors());
}

fn create(worker: &Entered, params: Fields<ucp_ep_params_t>) -> Result<&'static Endpoint> {
    let client = given!(params, UCP_EP_PARAM_FIELD_CONN_REQUEST, conn_request);
    // SAFETY: the caller hands the connection request over. It is used up even if the rest is refused.
    let client = client.map(|request| unsafe { ConnectionRequest::take(request) }).transpose()?;
    let error_mode = error_mode(params)?;
    let flags = given!(params, UCP_EP_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
    let options = EndpointOptions {
        name: given!(params, UCP_EP_PARAM_FIELD_NAME, name as text).map(String::from),
        handles_errors: error_mode == ErrorMode::Peer,
        client_id: (flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID as u32 != 0).then_some(worker.client_id),
        local_address: given!(params, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR, local_sockaddr as socket_address)
            .transpose()?,
    };
    let address = given!(params, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address);
    let wants_server = address.is_none() || flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER as u32 != 0;
    let mut to_self = false;
    let id = if let Some(client) = client {
        worker.raw.accept(client.0, options)?
    } else if wants_server
        && let Some(server) = given!(params, UCP_EP_PARAM_FIELD_SOCK_ADDR, sockaddr as socket_address)
    {
        worker.raw.connect_to_listener(server?, options)?
    } else if let Some(address) = address {
        non_null(address, "the address")?;
        // SAFETY: the caller passes a whole address.
        let address = unsafe { raw::address_at(address.cast()) }?;
        to_self = address.worker_id() == worker.shared.address().worker_id();
        worker.raw.connect(&address, options)?
    } else {
        return Err(invalid("an endpoint needs an address, a sockaddr or a conn_request"));
    };
    let endpoint = Endpoint::find_or_add(worker, id);
    endpoint.error_mode.set(error_mode);
    set_callbacks(endpoint, worker, params);
    // A loopback endpoint hears itself, unless it is made one of a pair.
    if to_self && flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK as u32 != 0 {
        match worker.unpaired.take() {
            Some(other) => worker.raw.face(other, id),
            None => worker.unpaired.set(Some(id)),
        }
    }
    Ok(endpoint)
}

/// Writes no more of each entry than the caller's version of it has.
///
/// # Safety
/// `list` must have room for as many entries as it says.
unsafe fn list_lanes(endpoint: &Endpoint, lanes: &[Resource], list: &mut ucp_transports_t) -> Result<()> {
    let count = lanes.len().min(list.num_entries as usize);
    for (index, lane) in lanes[..count].iter().enumerate() {
        non_null(list.entries, "transports.entries")?;
        let names = [endpoint.intern(&lane.transport), endpoint.intern(&lane.device)];
        // SAFETY: the entry is one of the list's, and the names that are copied fit it.
        unsafe {
            let entry = list.entries.byte_add(index * list.entry_size).cast::<*const c_char>();
            ptr::copy(names.as_ptr(), entry, names.len().min(list.entry_size / size_of_val(&names[0])));
        }
    }
    list.num_entries = count as c_uint;
    Ok(())
}

/// Makes an endpoint. It can be used at once. It connects on first use, or at once if it handles errors or calls a
/// listener. `UCP_ERR_HANDLING_MODE_FAILOVER` is taken as `UCP_ERR_HANDLING_MODE_PEER`: every endpoint fails over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (worker, params, ep_p) =
            unsafe { (Worker::of(worker)?, Fields::new(params, "params")?, Out::new(ep_p, "ep_p")?) };
        ep_p.set(create(&worker.enter()?, params)?.handle());
        Ok(())
    })
}

/// Changes an endpoint's error handler and user data, which is all that can be changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(ep: ucp_ep_h, params: *const ucp_ep_params_t) -> ucs_status_ptr_t {
    guard(|| {
        // SAFETY: the caller's contract.
        let (endpoint, params) = unsafe { (Endpoint::of(ep)?, Fields::new(params, "params")?) };
        let worker = endpoint.worker.enter()?;
        if has!(params, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)
            || has!(params, UCP_EP_PARAM_FIELD_SOCK_ADDR)
            || has!(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
        {
            return Err(Status::Unsupported.because("an endpoint's peer and error mode cannot be changed"));
        }
        set_callbacks(endpoint, &worker, params);
        Ok(ptr::null_mut())
    })
}

/// An endpoint's attributes. Until it has connected, its transports are those that it will try first. A client has
/// none before the server has answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (endpoint, attr) = unsafe { (Endpoint::of(ep)?, Fields::new(attr, "attr")?) };
        let worker = endpoint.worker.enter()?;
        let info = worker.raw.endpoint_info(endpoint.id)?;
        answer!(attr, UCP_EP_ATTR_FIELD_NAME, name = name_field(&info.name));
        answer!(attr, UCP_EP_ATTR_FIELD_USER_DATA, user_data = endpoint.user_data.get());
        if has!(attr, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            let lanes = match worker.raw.protocols(endpoint.id) {
                Err(error) if error.status() == Status::NotConnected && info.error.is_none() => Vec::new(),
                known => known?.0,
            };
            // SAFETY: the mask names the list, which the caller has filled in.
            unsafe { list_lanes(endpoint, &lanes, &mut (*attr.as_ptr()).transports) }?;
        }
        let sockets = || info.sockets.ok_or(Status::NotConnected);
        answer!(attr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, local_sockaddr = socket_storage(sockets()?.0));
        answer!(attr, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR, remote_sockaddr = socket_storage(sockets()?.1));
        Ok(())
    })
}

/// The cost model's time for a tagged message of this size. Until the endpoint has connected, it is for
/// the transport that will be tried first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (endpoint, param, attr) =
            unsafe { (Endpoint::of(ep)?, Fields::new(param, "param")?, Fields::new(attr, "attr")?) };
        let worker = endpoint.worker.enter()?;
        let size = given!(param, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, message_size)
            .ok_or_else(|| invalid("an estimate needs a message_size"))?;
        let (_, tables) = worker.raw.protocols(endpoint.id)?;
        let tagged = tables.iter().find(|table| table.key == select::SelectKey::of(select::Operation::Tag));
        let choice = tagged.and_then(|table| table.choice(size as u64)).ok_or(Status::Unreachable)?;
        let estimate = choice.cost.at(size as u64).0;
        answer!(attr, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, estimated_time = estimate);
        Ok(())
    })
}

/// Closes an endpoint once all that it was given has been sent. That fails if anything was lost, or if the peer has no
/// room for a send for `UCX_LINGER`; such a send goes on only if the program still has its request. With
/// `UCP_EP_CLOSE_FLAG_FORCE` it cancels its operations, and completes once no peer or device uses their buffers. The
/// receives meant for the sends that it cancels fail. The handle is gone on return, and the peer need not call progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        // SAFETY: the caller's contract.
        let (params, &Endpoint { worker, id, .. }) = unsafe { (Params::new(param)?, Endpoint::of(ep)?) };
        params.check()?;
        let Some(worker) = worker.enter_if_ours() else { return Ok(ptr::null_mut()) };
        let mode =
            if params.has_flag(UCP_EP_CLOSE_FLAG_FORCE as u32) { CloseMode::Force } else { CloseMode::Flush };
        Call::new(worker.worker, Operation::Close, params).start(|user_data| {
            let ep = worker.endpoints.borrow_mut().remove(&id).unwrap_or(ep);
            worker.unpaired.set(worker.unpaired.get().filter(|unpaired| *unpaired != id));
            // SAFETY: the caller gives the handle up, and the worker no longer has it.
            drop(unsafe { Endpoint::take(ep) });
            worker.raw.close(id, mode, user_data)
        })
    })
}

/// `ucp_ep_close_nbx`, with a `ucp_ep_close_mode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE as c_uint { UCP_EP_CLOSE_FLAG_FORCE as u32 } else { 0 };
    // SAFETY: both calls have the same contract.
    unsafe { ucp_ep_close_nbx(ep, &ucp_request_param_t::of(BYTES.0, flags)) }
}

/// Closes an endpoint once its operations are done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH as c_uint) }
}

/// `ucp_disconnect_nb`, progressing until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    // SAFETY: both calls have the same contract.
    blocking(ucp_request_param_t::of(BYTES.0, 0), |params| unsafe { ucp_ep_close_nbx(ep, params) });
}
