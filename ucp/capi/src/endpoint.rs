//! Endpoints: making, asking, flushing and closing them, and their failure.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_uint, c_void};
use std::ptr;
use std::sync::Once;

use rucx_ucp::raw::{Address, CloseMode, EndpointId, EndpointOptions, Resource};
use rucx_ucp::select;
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{guard, report, status};
use crate::convert::{
    boxed, entity_name, hand_over, handle, invalid, non_null, socket_address, socket_storage, text,
};
use crate::datatype::BYTES;
use crate::operation::{Call, DETACHED, Operation, Params, blocking};
use crate::worker::{Entered, Worker, enter};

/// What the program has said about its peer failing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stance {
    /// It had no chance to: the endpoint exists only to reply on.
    Unasked,
    Trusting,
    ExpectsFailure,
}

pub struct Endpoint {
    pub worker: *const Worker,
    pub id: EndpointId,
    pub user_data: Cell<*mut c_void>,
    on_error: Cell<ucp_err_handler_cb_t>,
    stance: Cell<Stance>,
    /// The names that queries have pointed to.
    names: RefCell<BTreeSet<CString>>,
}

/// An endpoint and its worker, entered.
#[inline(always)]
pub unsafe fn enter_endpoint<'a>(ep: ucp_ep_h) -> Result<(&'a Endpoint, Entered<'a>)> {
    let endpoint = handle(ep, "the endpoint")?;
    std::hint::assert_unchecked(!endpoint.worker.is_null());
    Ok((endpoint, enter(endpoint.worker)?))
}

/// The worker to progress in a blocking call. The call itself refuses a null endpoint.
pub unsafe fn worker_of(ep: ucp_ep_h) -> *const Worker {
    ep.as_ref().map_or(ptr::null(), |endpoint| endpoint.worker)
}

impl Endpoint {
    pub fn handles_errors(&self) -> bool {
        self.stance.get() != Stance::Trusting || self.on_error.get().is_some()
    }

    #[inline(always)]
    pub fn call<'a>(&'a self, worker: &'a Entered<'a>, operation: Operation, params: Params) -> Call<'a> {
        Call { worker, endpoint: Some(self), operation, params }
    }

    unsafe fn set_callbacks(&self, worker: &Entered, params: *const ucp_ep_params_t) {
        if has!(params, UCP_EP_PARAM_FIELD_ERR_HANDLER) {
            self.on_error.set((*params).err_handler.cb);
            self.user_data.set((*params).err_handler.arg);
        }
        if let Some(user_data) = given!(params, UCP_EP_PARAM_FIELD_USER_DATA, user_data) {
            self.user_data.set(user_data);
        }
        worker.raw.set_handles_errors(self.id, self.handles_errors());
    }

    fn lasting(&self, name: &str) -> *const c_char {
        let name = CString::new(name).unwrap_or_default();
        let mut names = self.names.borrow_mut();
        names.insert(name.clone());
        names.get(&name).map_or(ptr::null(), |name| name.as_ptr())
    }

    /// Writes no more of each entry than the caller's version of it has.
    unsafe fn list_lanes(&self, lanes: &[Resource], list: *mut ucp_transports_t) -> Result<()> {
        let count = lanes.len().min((*list).num_entries as usize);
        for (index, lane) in lanes[..count].iter().enumerate() {
            non_null((*list).entries, "transports.entries")?;
            let names = [self.lasting(&lane.transport), self.lasting(&lane.device)];
            let entry = (*list).entries.byte_add(index * (*list).entry_size).cast::<*const c_char>();
            ptr::copy(names.as_ptr(), entry, names.len().min((*list).entry_size / size_of_val(&names[0])));
        }
        (*list).num_entries = count as c_uint;
        Ok(())
    }
}

impl Entered<'_> {
    /// The handle for `id`. A peer's active message may name an endpoint before the program makes it.
    pub fn endpoint(&self, id: EndpointId) -> ucp_ep_h {
        *self.endpoints.borrow_mut().entry(id).or_insert_with(|| {
            boxed(Endpoint {
                worker: &**self,
                id,
                user_data: Cell::new(ptr::null_mut()),
                on_error: Cell::new(None),
                stance: Cell::new(Stance::Unasked),
                names: RefCell::default(),
            })
        })
    }

    /// The handle for a client that a listener has accepted by itself.
    pub unsafe fn accepted_endpoint(&self, id: EndpointId) -> ucp_ep_h {
        let ep = self.endpoint(id);
        (*ep).stance.set(Stance::Trusting);
        self.raw.set_handles_errors(id, false);
        ep
    }

    #[cold]
    pub unsafe fn endpoint_failed(&self, id: EndpointId, error: Error) {
        let ep = self.endpoints.borrow().get(&id).copied();
        match ep.map(|ep| (ep, (*ep).on_error.get(), (*ep).stance.get())) {
            Some((ep, Some(on_error), _)) => on_error((*ep).user_data.get(), ep, report(error)),
            // The program will never close it. Its handle stays, since a reply may still be on its way there.
            None | Some((_, None, Stance::Unasked)) => _ = self.raw.close(id, CloseMode::Force, DETACHED),
            Some(_) => {}
        }
    }

    /// A loopback endpoint hears itself, unless it is made one of a pair.
    unsafe fn pair_up(&self, ep: ucp_ep_h) {
        match self.unpaired.replace(ptr::null_mut()).as_ref() {
            Some(other) => self.raw.face(other.id, (*ep).id),
            None => self.unpaired.set(ep),
        }
    }

    unsafe fn create_endpoint(&self, params: *const ucp_ep_params_t) -> Result<ucp_ep_h> {
        // The connection request is used up even if the rest is refused.
        let client = given!(params, UCP_EP_PARAM_FIELD_CONN_REQUEST, conn_request)
            .map(|request| non_null(request, "conn_request").map(|()| Box::from_raw(request)))
            .transpose()?;
        let expects_failure = match given!(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode as u32) {
            Some(mode) if mode > UCP_ERR_HANDLING_MODE_FAILOVER as u32 => {
                return Err(invalid(format!("{mode} is not an error handling mode")));
            }
            Some(mode) if mode == UCP_ERR_HANDLING_MODE_FAILOVER as u32 => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    rucx_ucs::warn!(
                        "there is no failover: an endpoint that asks for it gets the peer error mode"
                    )
                });
                true
            }
            mode => mode.is_some_and(|mode| mode != UCP_ERR_HANDLING_MODE_NONE as u32),
        };
        let flags = given!(params, UCP_EP_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
        let options = EndpointOptions {
            name: given!(params, UCP_EP_PARAM_FIELD_NAME, name).and_then(|name| text(name)).map(String::from),
            handles_errors: expects_failure,
            client_id: (flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID as u32 != 0).then_some(self.client_id),
            local_address: given!(params, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR, local_sockaddr)
                .map(|local| socket_address(local.addr))
                .transpose()?,
        };
        let server = given!(params, UCP_EP_PARAM_FIELD_SOCK_ADDR, sockaddr);
        let address = given!(params, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address);
        let wants_server = address.is_none() || flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER as u32 != 0;
        let mut to_self = false;
        let id = match (client, server, address) {
            (Some(client), ..) => self.raw.accept(client.0, options)?,
            (None, Some(server), _) if wants_server => {
                self.raw.connect_to_listener(socket_address(server.addr)?, options)?
            }
            (None, _, Some(address)) => {
                non_null(address, "the address")?;
                let address = Address::from_unsized(address.cast())?;
                to_self = address.worker_id() == self.shared.address().worker_id();
                self.raw.connect(&address, options)?
            }
            _ => return Err(invalid("an endpoint needs an address, a sockaddr or a conn_request")),
        };
        let ep = self.endpoint(id);
        (*ep).stance.set(if expects_failure { Stance::ExpectsFailure } else { Stance::Trusting });
        (*ep).set_callbacks(self, params);
        if to_self && flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK as u32 != 0 {
            self.pair_up(ep);
        }
        Ok(ep)
    }
}

/// Makes an endpoint. It can be used at once. It connects on first use, or at once if it handles errors or calls a
/// listener. `UCP_ERR_HANDLING_MODE_FAILOVER` is taken as `UCP_ERR_HANDLING_MODE_PEER`, with a warning.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    status(|| {
        non_null(params, "params")?;
        hand_over(ep_p, || enter(worker)?.create_endpoint(params))
    })
}

/// Changes an endpoint's error handler and user data, which is all that can be changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(ep: ucp_ep_h, params: *const ucp_ep_params_t) -> ucs_status_ptr_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        non_null(params, "params")?;
        if has!(params, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)
            || has!(params, UCP_EP_PARAM_FIELD_SOCK_ADDR)
            || has!(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
        {
            return Err(Status::Unsupported.because("an endpoint's peer and error mode cannot be changed"));
        }
        endpoint.set_callbacks(&worker, params);
        Ok(ptr::null_mut())
    })
}

/// An endpoint's attributes. Until it has connected, its transports are those that it will try first. A client has
/// none before the server has answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    status(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        non_null(attr, "attr")?;
        let info = worker.raw.endpoint_info(endpoint.id)?;
        answer!(attr, UCP_EP_ATTR_FIELD_NAME, name = entity_name(&info.name));
        answer!(attr, UCP_EP_ATTR_FIELD_USER_DATA, user_data = endpoint.user_data.get());
        if has!(attr, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            let lanes = match worker.raw.protocols(endpoint.id) {
                Err(error) if error.status() == Status::NotConnected && info.error.is_none() => Vec::new(),
                known => known?.0,
            };
            endpoint.list_lanes(&lanes, &raw mut (*attr).transports)?;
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
        let (endpoint, worker) = enter_endpoint(ep)?;
        non_null(param, "param")?;
        non_null(attr, "attr")?;
        let size = given!(param, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, message_size)
            .ok_or_else(|| invalid("an estimate needs a message_size"))?;
        let (_, tables) = worker.raw.protocols(endpoint.id)?;
        let tagged = tables.iter().find(|table| table.operation == select::Operation::Tag);
        let choice = tagged.and_then(|table| table.choice(size as u64)).ok_or(Status::Unreachable)?;
        let estimate = choice.cost.at(size as u64).0;
        answer!(attr, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, estimated_time = estimate);
        Ok(())
    })
}

/// Closes an endpoint once all that it was given has been sent. That fails if anything was lost, or if the peer has no
/// room for a send for `UCX_LINGER`; such a send goes on only if the program still has its request. With
/// `UCP_EP_CLOSE_FLAG_FORCE` it closes at once, and the receives meant for the sends that it cancels fail. The handle is
/// gone on return, and the peer need not call progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        let params = Params::new(param)?;
        let endpoint = handle(ep, "the endpoint")?;
        let Some(worker) = (*endpoint.worker).enter_if_ours() else { return Ok(ptr::null_mut()) };
        let mode =
            if params.has_flag(UCP_EP_CLOSE_FLAG_FORCE as u32) { CloseMode::Force } else { CloseMode::Flush };
        Call { worker: &worker, endpoint: None, operation: Operation::Close, params }.start(|cookie| {
            let id = (*ep).id;
            worker.endpoints.borrow_mut().remove(&id);
            if worker.unpaired.get() == ep {
                worker.unpaired.set(ptr::null_mut());
            }
            drop(Box::from_raw(ep));
            worker.raw.close(id, mode, cookie)
        })
    })
}

/// `ucp_ep_close_nbx`, with a `ucp_ep_close_mode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE as c_uint { UCP_EP_CLOSE_FLAG_FORCE as u32 } else { 0 };
    ucp_ep_close_nbx(ep, &ucp_request_param_t::of(BYTES.0, flags))
}

/// Closes an endpoint once its operations are done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH as c_uint)
}

/// `ucp_disconnect_nb`, progressing until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    blocking(worker_of(ep), ucp_request_param_t::of(BYTES.0, 0), |params| ucp_ep_close_nbx(ep, params));
}
