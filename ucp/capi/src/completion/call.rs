//! One call that starts an operation, and the step from the raw layer's answer to UCP's.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;

use rucx_ucp::raw::{self, Data, EndpointId, RequestId, Span, Started, UserData};
use rucx_ucs::{Error, Result, Status};

use super::failure::{refused, settle};
use super::params::Params;
use super::requests::{defer, drop_copy, info_of, keep_copy, without_waiting};
use crate::abi::*;
use crate::boundary::{Object, null, report};
use crate::handles::datatype::gather;
use crate::handles::endpoint::Endpoint;
use crate::handles::request::{Operation, Owner, Request};
use crate::handles::worker::{Entered, Threads, Worker};

/// `FORCE_IMM_CMPL` is met by sending a copy: one of up to this size, while fewer than so many wait.
const MAX_FORCED_BYTES: usize = 8 << 10;
const MAX_FORCED_SENDS: usize = 128;

const NO_INFO: ucp_tag_recv_info_t = ucp_tag_recv_info_t { sender_tag: 0, length: 0 };

#[derive(Clone, Copy)]
pub struct Call {
    pub worker: &'static Worker,
    endpoint: Option<&'static Endpoint>,
    operation: Operation,
    /// Whether a callback may run inside the call that returns its request.
    calls_back_inside: bool,
    pub params: Params,
}

/// Where a send gets its user data, should it come to need any.
#[derive(Clone, Copy)]
pub enum LazyUserData<'a> {
    Given(UserData),
    /// Nowhere, so that it ends within its call or does not start. The cell is set in that case.
    Refused(&'a Cell<bool>),
}

impl LazyUserData<'_> {
    #[inline(always)]
    pub fn get(self) -> Result<UserData> {
        match self {
            LazyUserData::Given(user_data) => Ok(user_data),
            LazyUserData::Refused(was_asked) => {
                was_asked.set(true);
                Err(Status::NoResource.into())
            }
        }
    }
}

/// Runs the body of an export that moves data. A panic in it ends the process.
#[inline(always)]
pub fn run(
    call: Result<Call>,
    body: impl FnOnce(Call, &Entered) -> Result<ucs_status_ptr_t>,
) -> ucs_status_ptr_t {
    let call = match call {
        Ok(call) => call,
        Err(error) => return report(error).pointer(),
    };
    let returned = call.worker.enter().and_then(
        #[inline(always)]
        |worker| {
            call.params.check().and_then(
                #[inline(always)]
                |()| body(call, &worker),
            )
        },
    );
    returned.unwrap_or_else(|error| refuse(call.params, call.operation, error))
}

#[cold]
#[inline(never)]
fn refuse(params: Params, operation: Operation, error: Error) -> ucs_status_ptr_t {
    let status = report(error);
    if let Some(Some(own)) = params.request() {
        own.end_at_once(operation, status, NO_INFO);
    }
    status.pointer()
}

/// Takes an operation's first step, which for most is the only one. False if nothing came of it, or anything is amiss.
///
/// # Safety
/// As for [`Call::on_endpoint`].
#[inline(always)]
pub unsafe fn first_step<T: Threads>(
    ep: ucp_ep_h,
    operation: Operation,
    (buffer, count): (*const c_void, usize),
    param: *const ucp_request_param_t,
    step: impl FnOnce(&raw::Entered<'_>, EndpointId, Span, Params) -> bool,
) -> bool {
    // SAFETY: the same promise.
    let (Some(endpoint), Some(params)) = (unsafe { (Endpoint::optional(ep), Params::optional(param)) })
    else {
        return false;
    };
    const UNUSUAL: u32 = UCP_OP_ATTR_FIELD_REQUEST as u32 | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32;
    let data = params.plain(
        buffer,
        count,
        UNUSUAL,
        #[inline(always)]
        |data| {
            // Beforehand, so that nothing need be kept for it. If the step is not all, the next sets the request anew.
            if let Some(Some(own)) = params.request() {
                own.end_at_once(
                    operation,
                    ucs_status_t::OK,
                    ucp_tag_recv_info_t { sender_tag: 0, length: data.len() },
                );
            }
            !params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        },
    );
    let Some(data) = data else { return false };
    T::enter(endpoint.worker).is_some_and(
        #[inline(always)]
        |worker| step(&worker.raw, endpoint.id, data, params),
    )
}

impl Call {
    #[inline(always)]
    pub fn new(worker: &'static Worker, operation: Operation, params: Params) -> Call {
        Call { worker, endpoint: None, operation, calls_back_inside: false, params }
    }

    /// # Safety
    /// The handle must be null or live, and `param` as UCP says.
    #[inline(always)]
    pub unsafe fn on_worker(
        worker: ucp_worker_h,
        operation: Operation,
        param: *const ucp_request_param_t,
    ) -> Result<Call> {
        // SAFETY: the same promise.
        unsafe { Ok(Call::new(Worker::of(worker)?, operation, Params::new(param)?)) }
    }

    /// # Safety
    /// As above.
    #[inline(always)]
    pub unsafe fn on_endpoint(
        ep: ucp_ep_h,
        operation: Operation,
        param: *const ucp_request_param_t,
    ) -> Result<Call> {
        // SAFETY: the same promise.
        let (endpoint, params) = unsafe { (Endpoint::of(ep)?, Params::new(param)?) };
        Ok(Call { endpoint: Some(endpoint), ..Call::new(endpoint.worker, operation, params) })
    }

    #[inline(always)]
    pub fn calling_back_inside(self, calls_back_inside: bool) -> Call {
        Call { calls_back_inside, ..self }
    }

    /// Returns a request even if the operation ends at once.
    #[inline(always)]
    pub fn with_request_always(self) -> Call {
        Call { params: self.params.with_request_always(), ..self }
    }

    /// The default for a call on a worker.
    #[inline(always)]
    pub fn endpoint(self) -> EndpointId {
        self.endpoint.map_or(EndpointId::default(), |endpoint| endpoint.id)
    }

    /// Starts the operation, and returns NULL, an error or its request.
    ///
    /// The request leaves the pool first and goes back if it was not needed: a generic datatype may call the
    /// library from inside `start`.
    #[inline(always)]
    pub fn start(self, start: impl FnOnce(UserData) -> Result<Started>) -> Result<ucs_status_ptr_t> {
        let request = self.open_request()?;
        Ok(self.finish(request, start(request.user_data())))
    }

    /// [`Call::start`] for an operation that reads `data`, and is complete once that may be reused.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn send(
        self,
        data: Data<'_>,
        start: impl Fn(Data<'_>, LazyUserData<'_>) -> Result<Started>,
    ) -> Result<ucs_status_ptr_t> {
        if self.params.is_forced() {
            // SAFETY: the same promise.
            return unsafe { self.send_forced(data, start) };
        }
        self.start(
            #[inline(always)]
            move |user_data| start(data, LazyUserData::Given(user_data)),
        )
    }

    /// [`Call::start`] for a receive, which can be taken back while it is empty.
    #[inline(always)]
    pub fn receive(self, start: impl FnOnce(UserData) -> Result<Started>) -> Result<ucs_status_ptr_t> {
        self.start(
            #[inline(always)]
            |user_data| match start(user_data) {
                Ok(Started::Pending(id))
                    if self.params.is_forced() && self.worker.reenter().raw.cancel(id).is_some() =>
                {
                    Err(Status::NoResource.into())
                }
                started => started,
            },
        )
    }

    /// The first step of [`Call::receive`], which is only to post it. If nothing comes of that, `rest` must
    /// [finish](Call::finish) the request. `None` if there is no request to be had at once.
    #[inline(always)]
    pub fn try_post<T: Threads>(
        self,
        step: impl FnOnce(&raw::Entered<'_>, UserData) -> Option<RequestId>,
        rest: impl FnOnce(Request) -> ucs_status_ptr_t,
    ) -> Option<ucs_status_ptr_t> {
        let worker = T::enter(self.worker)?;
        let request = match self.params.request() {
            Some(request) => self.open(request?, Owner::Caller),
            None => self.open(self.worker.requests.take_free()?, Owner::Program),
        };
        let Some(id) = step(&worker.raw, request.user_data()) else { return Some(rest(request)) };
        request.set_id(id);
        Some(request.handle())
    }

    /// What cannot leave within the call leaves later, as a copy.
    #[cold]
    #[inline(never)]
    unsafe fn send_forced(
        self,
        data: Data<'_>,
        start: impl Fn(Data<'_>, LazyUserData<'_>) -> Result<Started>,
    ) -> Result<ucs_status_ptr_t> {
        // Once the operation has ended it would be too late to find that there is no memory for a request.
        self.worker.requests.put(self.worker.take_request()?);
        if let Data::Bytes(span) | Data::Registered(span, _) = data {
            let must_wait = Cell::new(false);
            let started = start(Data::Bytes(span), LazyUserData::Refused(&must_wait));
            if !must_wait.get() {
                return self.start(|_| started);
            }
        }
        // SAFETY: the promise made to `send`.
        let (copy, user_data) = match unsafe { gather(data, MAX_FORCED_BYTES) }? {
            Some(copy) if self.worker.forced_copies.get() < MAX_FORCED_SENDS => keep_copy(self.worker, copy),
            _ => return Err(Status::NoResource.into()),
        };
        let started = start(Data::Bytes(copy), LazyUserData::Given(user_data));
        if !matches!(started, Ok(Started::Pending(_))) {
            // SAFETY: its operation has ended, or has not started.
            unsafe { drop_copy(self.worker, user_data) };
        }
        let started = started.map(|started| without_waiting(&self.worker.reenter(), started));
        self.start(|_| started)
    }

    /// Filled in before the operation starts, so that the parameters need no registers afterwards.
    #[inline(always)]
    fn open_request(self) -> Result<Request> {
        Ok(match self.params.request() {
            Some(request) => self.open(request.ok_or_else(|| null("the caller's request"))?, Owner::Caller),
            None => self.open(self.worker.take_request()?, Owner::Program),
        })
    }

    #[inline(always)]
    fn open(self, request: Request, owner: Owner) -> Request {
        request.open(owner, self.operation, self.worker.handle(), self.endpoint());
        if let Some(callback) = self.params.callback() {
            request.set_callback(callback);
        }
        request
    }

    /// What the call returns, once the raw layer has answered.
    #[inline(always)]
    pub fn finish(self, request: Request, started: Result<Started>) -> ucs_status_ptr_t {
        match started {
            Ok(Started::Pending(id)) => {
                request.set_id(id);
                request.handle()
            }
            Ok(Started::Done(outcome)) => {
                let info = info_of(&outcome);
                let status = settle(self.worker, self.operation, outcome);
                match self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
                    true => self.complete_with_request(request, status, info),
                    false => self.complete_at_once(request, status, info),
                }
            }
            Err(error) => self.complete_at_once(
                request,
                refused(self.worker, self.endpoint, self.operation, error),
                NO_INFO,
            ),
        }
    }

    #[inline(always)]
    fn complete_at_once(
        self,
        request: Request,
        status: ucs_status_t,
        info: ucp_tag_recv_info_t,
    ) -> ucs_status_ptr_t {
        match self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            // Open MPI ignores what the call returns and polls its own request.
            true => request.end_at_once(self.operation, status, info),
            false => self.worker.requests.put(request),
        }
        if self.operation == Operation::TagReceive
            && let Some(place) = self.params.tag_info()
        {
            place.set(info);
        }
        if self.operation == Operation::AmReceive
            && let Some(place) = self.params.received_length()
        {
            place.set(info.length);
        }
        status.pointer()
    }

    /// The MPIs fill most requests only after the call, so their callbacks wait for the next progress.
    #[inline(always)]
    fn complete_with_request(
        self,
        request: Request,
        status: ucs_status_t,
        info: ucp_tag_recv_info_t,
    ) -> ucs_status_ptr_t {
        if self.calls_back_inside || !request.has_callback() {
            request.complete(status, info, &self.worker.requests);
        } else {
            defer(self.worker, request, status, info);
        }
        request.handle()
    }
}
