//! Workers, and the right to use one.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::CString;
use std::mem::ManuallyDrop;
use std::ops::Deref;

use rucx_ucp::raw::{self, EndpointId, ListenerId};
use rucx_ucp::settings::UnhandledErrors;
use rucx_ucs::Result;
use rucx_ucs::fork::Epoch;

use super::am_data::AmData;
use super::am_handlers::Handlers;
use super::request::{Pool, Request};
use crate::abi::*;
use crate::boundary::{Object, made_here};

/// A request that has ended, but whose callback may not run inside the call that returned it.
pub struct Deferred {
    pub request: Request,
    pub status: ucs_status_t,
    pub info: ucp_tag_recv_info_t,
}

// The cells are used only while entered, and none is borrowed while the program's code runs.
pub struct Worker {
    pub epoch: Epoch,
    pub requests: Pool,
    pub deferred: RefCell<VecDeque<Deferred>>,
    /// The progress calls that have only run those, since the last of them that also polled.
    pub unpolled_calls: Cell<u8>,
    /// Whether the program has ever armed it or waited. Others need not look for a sleeper.
    pub has_slept: Cell<bool>,
    pub forced_copies: Cell<usize>,
    pub handlers: Handlers,
    pub am_data: AmData,
    pub endpoints: RefCell<HashMap<EndpointId, ucp_ep_h>>,
    /// The names that queries of its endpoints have pointed to.
    pub lane_names: RefCell<BTreeSet<CString>>,
    /// The `NO_LOOPBACK` endpoint that is waiting for its other end.
    pub unpaired: Cell<Option<EndpointId>>,
    pub listeners: RefCell<HashMap<ListenerId, ucp_listener_h>>,
    pub am_alignment: usize,
    pub client_id: u64,
    pub has_external_event_fd: bool,
    pub on_unhandled: UnhandledErrors,
    pub shared: raw::Worker,
}

object!(Worker, ucp_worker, "the worker");

/// A worker that this thread may use. In multi-threaded mode it holds this thread's turn.
pub struct Entered {
    pub worker: &'static Worker,
    pub raw: raw::Entered<'static>,
}

impl Deref for Entered {
    type Target = Worker;

    #[inline(always)]
    fn deref(&self) -> &Worker {
        self.worker
    }
}

/// How a worker's threads share it. A first step is compiled once for each way, so that one thread pays for no turns.
pub trait Threads: Sized + Deref<Target = Entered> {
    /// `None` if the worker is shared in the other way.
    fn enter(worker: &'static Worker) -> Option<Self>;
}

/// A worker that one thread uses at a time. There is nothing to drop. In a forked child the raw layer refuses it.
pub type Alone = ManuallyDrop<Entered>;

/// A multi-threaded worker.
pub struct InTurn(Entered);

impl Threads for Alone {
    #[inline(always)]
    fn enter(worker: &'static Worker) -> Option<Alone> {
        if worker.shared.takes_turns() { None } else { Some(ManuallyDrop::new(worker.reenter())) }
    }
}

impl Threads for InTurn {
    #[inline(always)]
    fn enter(worker: &'static Worker) -> Option<InTurn> {
        if worker.shared.takes_turns() { worker.enter_if_ours().map(InTurn) } else { None }
    }
}

impl Deref for InTurn {
    type Target = Entered;

    #[inline(always)]
    fn deref(&self) -> &Entered {
        &self.0
    }
}

impl Worker {
    /// The worker of a request that is pending, or is from a pool.
    #[inline(always)]
    pub fn of_request(request: Request) -> &'static Worker {
        // SAFETY: such a request names its worker, which outlives it.
        unsafe { &*request.worker().cast() }
    }

    /// Refuses a forked child.
    #[inline(always)]
    pub fn ours(&'static self) -> Result<&'static Worker> {
        made_here(self.epoch).map(|()| self)
    }

    #[inline(always)]
    pub fn enter(&'static self) -> Result<Entered> {
        self.ours().map(Worker::reenter)
    }

    /// None in a forked child, which cleans up what it inherited by doing nothing.
    #[inline(always)]
    pub fn enter_if_ours(&'static self) -> Option<Entered> {
        self.epoch.is_current().then(|| self.reenter())
    }

    /// For code that runs inside the worker, out of line. To pass it the [`Entered`] would force that into memory.
    #[inline(always)]
    pub fn reenter(&'static self) -> Entered {
        Entered { worker: self, raw: self.shared.enter() }
    }

    #[inline(always)]
    pub fn take_request(&'static self) -> Result<Request> {
        self.requests.take_free().map_or_else(|| self.make_request(), Ok)
    }

    #[cold]
    #[inline(never)]
    fn make_request(&'static self) -> Result<Request> {
        self.ours()?.requests.make(self.handle())
    }

    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        // SAFETY: the reference is gone before any other code runs.
        unsafe { !(*self.deferred.as_ptr()).is_empty() }
    }
}
