//! Workers and their addresses.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr;

use rucx_ucp::raw::{self, Event, ThreadMode};
use rucx_ucp::settings::UNHANDLED_ERRORS;
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result};
use rustix::event::epoll;

use crate::abi::*;
use crate::boundary::{Fields, Object, Out, c_copy, guard, invalid, name_field, non_null, status};
use crate::completion::requests::drop_copy;
use crate::handles::am_data::AmData;
use crate::handles::am_handlers::Handlers;
use crate::handles::context::Context;
use crate::handles::endpoint::Endpoint;
use crate::handles::listener::Listener;
use crate::handles::request::{MAX_DESCRIPTION, Pool};
use crate::handles::worker::Worker;

/// MPICH 5 copies this many bytes of an address, whatever its length.
const ADDRESS_ROOM: usize = 4096;

fn create(context: &Context, params: Fields<ucp_worker_params_t>) -> Result<Worker> {
    let mode = match given!(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode as u32) {
        None => ThreadMode::Single,
        Some(mode) => *[ThreadMode::Single, ThreadMode::Serialized, ThreadMode::Multi]
            .get(mode as usize)
            .ok_or_else(|| invalid(format!("{mode} is not a thread mode")))?,
    };
    let am_alignment = given!(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment).unwrap_or(1).max(1);
    if !am_alignment.is_power_of_two() {
        return Err(invalid(format!("an am_alignment of {am_alignment} is not a power of two")));
    }
    let name = given!(params, UCP_WORKER_PARAM_FIELD_NAME, name as text);
    // SAFETY: UCP's callers keep to the thread mode that they ask for.
    let shared = unsafe { raw::Worker::new(&context.raw, mode, name.as_deref()) }?;
    let event_fd = given!(params, UCP_WORKER_PARAM_FIELD_EVENT_FD, event_fd);
    if let Some(event_fd) = event_fd {
        add_to_epoll_set(&shared, event_fd, params)?;
    }
    Ok(Worker {
        epoch: Epoch::now(),
        requests: Pool::new(context.requests),
        deferred: RefCell::default(),
        unpolled_calls: Cell::new(0),
        has_slept: Cell::new(false),
        forced_copies: Cell::new(0),
        handlers: Handlers::default(),
        am_data: AmData::new(am_alignment),
        endpoints: RefCell::default(),
        lane_names: RefCell::default(),
        unpaired: Cell::new(None),
        listeners: RefCell::default(),
        am_alignment,
        client_id: given!(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id).unwrap_or(0),
        has_external_event_fd: event_fd.is_some(),
        on_unhandled: context.raw.config().get(&UNHANDLED_ERRORS),
        shared,
    })
}

fn add_to_epoll_set(
    worker: &raw::Worker,
    event_fd: c_int,
    params: Fields<ucp_worker_params_t>,
) -> Result<()> {
    if event_fd < 0 {
        return Err(invalid(format!("event_fd is {event_fd}")));
    }
    let user_data = given!(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data).unwrap_or(ptr::null_mut());
    let mut flags = epoll::EventFlags::IN;
    let events = given!(params, UCP_WORKER_PARAM_FIELD_EVENTS, events).unwrap_or(0);
    flags.set(epoll::EventFlags::ET, events & UCP_WAKEUP_EDGE as u32 != 0);
    // SAFETY: the caller keeps the descriptor open during the call.
    let set = unsafe { BorrowedFd::borrow_raw(event_fd) };
    epoll::add(set, worker.event_fd()?, epoll::EventData::new_ptr(user_data), flags)
        .map_err(|error| Error::os("add the worker to the epoll set in event_fd", error))
}

fn packed_address(worker: &Worker) -> Result<(*mut ucp_address_t, usize)> {
    let bytes = worker.shared.address().to_bytes();
    Ok((c_copy(&bytes, ADDRESS_ROOM)?.cast(), bytes.len()))
}

/// Makes a worker, in exactly the thread mode asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (context, params, worker_p) = unsafe {
            (Context::of(context)?.ours()?, Fields::new(params, "params")?, Out::new(worker_p, "worker_p")?)
        };
        worker_p.set(create(context, params)?.into_handle());
        Ok(())
    })
}

/// Gives the sends that are open `UCX_LINGER` to reach their peers, and warns of those that do not. Then frees the
/// worker with its endpoints, listeners and requests. No completion callback runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    guard(|| {
        // SAFETY: the caller's contract.
        let Some(entered) = unsafe { Worker::of(worker) }?.enter_if_ours() else { return Ok(()) };
        entered.raw.shut_down();
        // The program may have dropped the memory of its own requests, and the state that its callbacks use.
        while let Some((event, _)) = entered.raw.next_event() {
            if let Event::Completed(user_data, _) = event {
                // SAFETY: the raw layer gives each completion once.
                unsafe { drop_copy(&entered, user_data) };
            }
        }
        let (endpoints, listeners) = (entered.endpoints.take(), entered.listeners.take());
        drop(entered);
        // SAFETY: the caller gives up the worker, and with it its endpoints and listeners.
        unsafe {
            endpoints.into_values().for_each(|endpoint| drop(Endpoint::take(endpoint)));
            listeners.into_values().for_each(|listener| drop(Listener::take(listener)));
            Worker::take(worker).map(drop)
        }
    })
}

/// A worker's attributes. An address must go back to `ucp_worker_release_address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (worker, attr) = unsafe { (Worker::of(worker)?.ours()?, Fields::new(attr, "attr")?) };
        let mode = match worker.shared.thread_mode() {
            ThreadMode::Single => UCS_THREAD_MODE_SINGLE,
            ThreadMode::Serialized => UCS_THREAD_MODE_SERIALIZED,
            ThreadMode::Multi => UCS_THREAD_MODE_MULTI,
        };
        answer!(attr, UCP_WORKER_ATTR_FIELD_THREAD_MODE, thread_mode = mode);
        answer!(attr, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, max_am_header = raw::Worker::MAX_AM_HEADER);
        answer!(attr, UCP_WORKER_ATTR_FIELD_NAME, name = name_field(worker.shared.name()));
        answer!(attr, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, max_debug_string = MAX_DESCRIPTION);
        if has!(attr, UCP_WORKER_ATTR_FIELD_ADDRESS) {
            let (address, length) = packed_address(worker)?;
            answer!(attr, UCP_WORKER_ATTR_FIELD_ADDRESS, address = address);
            answer!(attr, UCP_WORKER_ATTR_FIELD_ADDRESS, address_length = length);
        }
        Ok(())
    })
}

/// The worker's address, for `ucp_worker_release_address` to free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (worker, address_p, length_p) = unsafe {
            (
                Worker::of(worker)?,
                Out::new(address_p, "address_p")?,
                Out::new(address_length_p, "address_length_p")?,
            )
        };
        let (address, length) = packed_address(worker.ours()?)?;
        address_p.set(address);
        length_p.set(length);
        Ok(())
    })
}

/// Frees an address that the worker gave out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(worker: ucp_worker_h, address: *mut ucp_address_t) {
    let _ = worker;
    // SAFETY: `c_copy` made it.
    unsafe { libc::free(address.cast()) };
}

/// The id of the worker that an address, ours or a peer's, belongs to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    status(|| {
        non_null(address, "the address")?;
        // SAFETY: the caller's contract.
        let (attr, address) = unsafe { (Fields::new(attr, "attr")?, raw::address_at(address.cast())?) };
        answer!(attr, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, worker_uid = address.worker_id().0);
        Ok(())
    })
}
