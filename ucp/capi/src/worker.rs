//! Workers, their addresses, and the state that the C interface adds to them.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr;

use rucx_ucp::raw::{self, Address, EndpointId, Event, ListenerId, ThreadMode};
use rucx_ucp::settings::{UNHANDLED_ERRORS, UnhandledErrors};
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result};
use rustix::event::epoll;

use crate::abi::*;
use crate::am;
use crate::boundary::{guard, made_here, status};
use crate::context::Context;
use crate::convert::{boxed, c_copy, entity_name, hand_over, handle, invalid, non_null, text};
use crate::lent::Lent;
use crate::progress::Deferred;
use crate::request::{MAX_DESCRIPTION, Pool};

/// MPICH 5 copies this many bytes of an address, whatever its length.
const ADDRESS_ROOM: usize = 4096;

// The cells are used only while entered, and none is borrowed while the program's code runs.
pub struct Worker {
    epoch: Epoch,
    pub requests: Pool,
    pub deferred: RefCell<VecDeque<Deferred>>,
    pub skipped_looks: Cell<u8>,
    /// Whether the program has ever armed it or waited. Others need not look for a sleeper.
    pub has_slept: Cell<bool>,
    pub forced_copies: Cell<usize>,
    pub handlers: am::Handlers,
    pub lent: Lent,
    pub endpoints: RefCell<HashMap<EndpointId, ucp_ep_h>>,
    /// The `NO_LOOPBACK` endpoint that is waiting for its other end.
    pub unpaired: Cell<ucp_ep_h>,
    pub listeners: RefCell<HashMap<ListenerId, ucp_listener_h>>,
    pub am_alignment: usize,
    pub client_id: u64,
    pub has_external_event_fd: bool,
    pub on_unhandled: UnhandledErrors,
    pub shared: raw::Worker,
}

/// A worker that this thread may use. In multi-threaded mode it holds the worker's recursive lock.
pub struct Entered<'a> {
    worker: &'a Worker,
    pub raw: raw::Entered<'a>,
}

impl Deref for Entered<'_> {
    type Target = Worker;

    #[inline(always)]
    fn deref(&self) -> &Worker {
        self.worker
    }
}

#[inline(always)]
pub unsafe fn enter<'a>(worker: *const Worker) -> Result<Entered<'a>> {
    Worker::of(worker).map(Worker::enter)
}

impl Worker {
    #[inline(always)]
    pub unsafe fn of<'a>(worker: *const Worker) -> Result<&'a Worker> {
        let worker = handle(worker, "the worker")?;
        made_here(worker.epoch).map(|()| worker)
    }

    #[inline(always)]
    fn enter(&self) -> Entered<'_> {
        Entered { worker: self, raw: self.shared.enter() }
    }

    /// None in a forked child, which cleans up what it inherited by doing nothing.
    #[inline(always)]
    pub fn enter_if_ours(&self) -> Option<Entered<'_>> {
        self.epoch.is_current().then(|| self.enter())
    }

    /// For a shortcut, which itself does nothing in a forked child. None if entering takes a mutex.
    #[inline(always)]
    pub fn enter_freely(&self) -> Option<Entered<'_>> {
        (!self.shared.takes_turns()).then(|| self.enter())
    }

    /// [`Worker::enter_if_ours`] for progress. Kept apart, the mutex costs the other modes no registers.
    #[inline(always)]
    pub fn inside<T>(&self, body: impl FnOnce(&Entered) -> Option<T>) -> Option<T> {
        #[cold]
        #[inline(never)]
        fn in_turn<T>(worker: &Worker, body: impl FnOnce(&Entered) -> Option<T>) -> Option<T> {
            body(&worker.enter())
        }
        match self.epoch.is_current().then(|| self.shared.takes_turns())? {
            true => in_turn(self, body),
            false => body(&self.enter()),
        }
    }

    unsafe fn new(context: &Context, params: *const ucp_worker_params_t) -> Result<Worker> {
        let mode = match given!(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode as u32) {
            None => ThreadMode::Single,
            Some(mode) => *[ThreadMode::Single, ThreadMode::Serialized, ThreadMode::Multi]
                .get(mode as usize)
                .ok_or_else(|| invalid(format!("{mode} is not a thread mode")))?,
        };
        let am_alignment =
            given!(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment).unwrap_or(1).max(1);
        if !am_alignment.is_power_of_two() {
            return Err(invalid(format!("an am_alignment of {am_alignment} is not a power of two")));
        }
        let name = given!(params, UCP_WORKER_PARAM_FIELD_NAME, name).and_then(|name| text(name));
        let shared = raw::Worker::new(&context.raw, mode, name.as_deref())?;
        let event_fd = given!(params, UCP_WORKER_PARAM_FIELD_EVENT_FD, event_fd);
        if let Some(event_fd) = event_fd {
            if event_fd < 0 {
                return Err(invalid(format!("event_fd is {event_fd}")));
            }
            let user_data =
                given!(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data).unwrap_or(ptr::null_mut());
            let mut flags = epoll::EventFlags::IN;
            let events = given!(params, UCP_WORKER_PARAM_FIELD_EVENTS, events).unwrap_or(0);
            flags.set(epoll::EventFlags::ET, events & UCP_WAKEUP_EDGE as u32 != 0);
            epoll::add(
                BorrowedFd::borrow_raw(event_fd),
                shared.event_fd()?,
                epoll::EventData::new_ptr(user_data),
                flags,
            )
            .map_err(|error| Error::os("add the worker to the epoll set in event_fd", error))?;
        }
        Ok(Worker {
            epoch: Epoch::now(),
            requests: Pool::new(context.requests),
            deferred: RefCell::default(),
            skipped_looks: Cell::new(0),
            has_slept: Cell::new(false),
            forced_copies: Cell::new(0),
            handlers: am::Handlers::default(),
            lent: Lent::new(am_alignment),
            endpoints: RefCell::default(),
            unpaired: Cell::new(ptr::null_mut()),
            listeners: RefCell::default(),
            am_alignment,
            client_id: given!(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id).unwrap_or(0),
            has_external_event_fd: event_fd.is_some(),
            on_unhandled: context.raw.config().get(&UNHANDLED_ERRORS),
            shared,
        })
    }

    fn packed_address(&self) -> Result<(*mut ucp_address_t, usize)> {
        let bytes = self.shared.address().to_bytes();
        Ok((c_copy(&bytes, ADDRESS_ROOM)?.cast(), bytes.len()))
    }
}

/// Makes a worker, in exactly the thread mode asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> ucs_status_t {
    status(|| {
        non_null(params, "params")?;
        hand_over(worker_p, || Worker::new(Context::of(context)?, params).map(boxed))
    })
}

/// Gives the sends that are open `UCX_LINGER` to reach their peers, and warns of those that do not. Then frees the
/// worker with its endpoints, listeners and requests. No completion callback runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    guard(|| {
        let Some(entered) = handle(worker, "the worker")?.enter_if_ours() else { return Ok(()) };
        entered.raw.shut_down();
        // The program may have dropped the memory of its own requests, and the state that its callbacks use.
        while let Some(event) = entered.raw.next_event() {
            if let Event::Completed(cookie, _) = event {
                entered.drop_copy(cookie);
            }
        }
        entered.endpoints.take().into_values().for_each(|endpoint| drop(Box::from_raw(endpoint)));
        entered.listeners.take().into_values().for_each(|listener| drop(Box::from_raw(listener)));
        drop(entered);
        drop(Box::from_raw(worker));
        Ok(())
    })
}

/// A worker's attributes. An address must go back to `ucp_worker_release_address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    status(|| {
        let worker = Worker::of(worker)?;
        non_null(attr, "attr")?;
        let mode = match worker.shared.thread_mode() {
            ThreadMode::Single => UCS_THREAD_MODE_SINGLE,
            ThreadMode::Serialized => UCS_THREAD_MODE_SERIALIZED,
            ThreadMode::Multi => UCS_THREAD_MODE_MULTI,
        };
        answer!(attr, UCP_WORKER_ATTR_FIELD_THREAD_MODE, thread_mode = mode);
        answer!(attr, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, max_am_header = raw::Worker::MAX_AM_HEADER);
        answer!(attr, UCP_WORKER_ATTR_FIELD_NAME, name = entity_name(worker.shared.name()));
        answer!(attr, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, max_debug_string = MAX_DESCRIPTION);
        if has!(attr, UCP_WORKER_ATTR_FIELD_ADDRESS) {
            ((*attr).address, (*attr).address_length) = worker.packed_address()?;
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
        non_null(address_p, "address_p")?;
        non_null(address_length_p, "address_length_p")?;
        (*address_p, *address_length_p) = Worker::of(worker)?.packed_address()?;
        Ok(())
    })
}

/// Frees an address that the worker gave out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(worker: ucp_worker_h, address: *mut ucp_address_t) {
    let _ = worker;
    libc::free(address.cast());
}

/// The id of the worker that an address, ours or a peer's, belongs to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    status(|| {
        non_null(address, "the address")?;
        non_null(attr, "attr")?;
        let address = Address::from_unsized(address.cast())?;
        answer!(attr, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, worker_uid = address.worker_id().0);
        Ok(())
    })
}
