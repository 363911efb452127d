//! What all operations share: their parameters, and the step from the raw layer's answer to UCP's.

use std::ffi::c_void;
use std::mem::{MaybeUninit, transmute, zeroed};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI8};

use rucx_ucp::raw::{Block, Cookie, Data, EndpointId, Issued, Outcome, RequestId, Span, Tag};
use rucx_ucp::settings::UnhandledErrors;
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{end_process, report};
use crate::convert::{boxed, non_null};
use crate::datatype::{BYTES, Datatype};
use crate::endpoint::Endpoint;
use crate::memory::check_memory_type;
use crate::progress::ucp_worker_progress;
use crate::repeats;
use crate::request::{Owner, Request};
use crate::worker::{Entered, Worker};

/// What a request does. This decides the form of its callback.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    TagSend,
    TagReceive,
    AmSend,
    AmReceive,
    StreamSend,
    StreamReceive,
    Put,
    Get,
    Atomic,
    Flush,
    Close,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Operation::TagSend => "tagged send",
            Operation::TagReceive => "tagged receive",
            Operation::AmSend => "active message send",
            Operation::AmReceive => "active message receive",
            Operation::StreamSend => "stream send",
            Operation::StreamReceive => "stream receive",
            Operation::Put => "put",
            Operation::Get => "get",
            Operation::Atomic => "atomic",
            Operation::Flush => "flush",
            Operation::Close => "close",
        }
    }
}

/// A caller's `ucp_request_param_t`, with its mask read once.
#[derive(Clone, Copy)]
pub struct Params {
    mask: u32,
    /// Whether a callback may run inside the call that returns its request.
    calls_back_inside: bool,
    pub fields: *const ucp_request_param_t,
}

impl Params {
    #[inline(always)]
    pub unsafe fn new(fields: *const ucp_request_param_t) -> Result<Params> {
        non_null(fields, "the request parameters")?;
        let params = Params { mask: (*fields).op_attr_mask, calls_back_inside: false, fields };
        if params.has(UCP_OP_ATTR_FIELD_MEMORY_TYPE) {
            check_memory_type((&raw const (*fields).memory_type).cast::<u32>().read())?;
        }
        Ok(params)
    }

    #[inline(always)]
    pub fn has(self, bit: ucp_op_attr) -> bool {
        self.mask & bit as u32 != 0
    }

    #[inline(always)]
    pub fn with(self, bit: ucp_op_attr) -> Params {
        Params { mask: self.mask | bit as u32, ..self }
    }

    #[inline(always)]
    pub fn calling_back_inside(self, calls_back_inside: bool) -> Params {
        Params { calls_back_inside, ..self }
    }

    #[inline(always)]
    pub unsafe fn datatype(self) -> Datatype {
        if self.has(UCP_OP_ATTR_FIELD_DATATYPE) { Datatype((*self.fields).datatype) } else { BYTES }
    }

    #[inline(always)]
    pub unsafe fn has_flag(self, flag: u32) -> bool {
        self.has(UCP_OP_ATTR_FIELD_FLAGS) && (*self.fields).flags & flag != 0
    }

    /// The data, if it is contiguous host memory and the caller has made none of these `demands`.
    #[inline(always)]
    pub unsafe fn plain(
        fields: *const ucp_request_param_t,
        demands: u32,
        buffer: *const c_void,
        count: usize,
    ) -> Option<(Params, Span)> {
        let params = Params {
            mask: (!fields.is_null()).then(|| (*fields).op_attr_mask)?,
            calls_back_inside: false,
            fields,
        };
        let length = count.checked_mul(params.datatype().element()?)?;
        let is_plain = params.mask & (demands | UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32) == 0;
        is_plain.then_some((params, Span::new(buffer.cast_mut().cast(), length)))
    }

    /// For an operation that may have to wait for its peer, and could not be taken back by then.
    #[inline(always)]
    pub fn refuse_forced(self) -> Result<()> {
        if self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) { Err(Status::NoResource.into()) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn refuse_forced_unless(self, ends_at_once: impl FnOnce() -> Result<bool>) -> Result<()> {
        if self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && ends_at_once()? {
            Ok(())
        } else {
            self.refuse_forced()
        }
    }
}

/// The older calls are the newer ones with these parameters.
impl ucp_request_param_t {
    #[inline(always)]
    pub fn of(datatype: ucp_datatype_t, flags: u32) -> Self {
        let op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE as u32 | UCP_OP_ATTR_FIELD_FLAGS as u32;
        // SAFETY: every field is a number, a nullable pointer or an enum that starts at 0.
        Self { op_attr_mask, datatype, flags, ..unsafe { zeroed() } }
    }

    #[inline(always)]
    pub fn with(mut self, bit: ucp_op_attr) -> Self {
        self.op_attr_mask |= bit as u32;
        self
    }

    /// An older callback lacks only the last argument of the newer, which C's calling convention lets it ignore.
    #[inline(always)]
    pub unsafe fn calling(self, callback: Option<*const ()>) -> Self {
        let send = transmute::<*const (), ucp_send_nbx_callback_t>(callback.unwrap_or(ptr::null()));
        Self { cb: ucp_request_callback { send }, ..self }.with(UCP_OP_ATTR_FIELD_CALLBACK)
    }

    #[inline(always)]
    pub unsafe fn calling_sender(self, callback: ucp_send_callback_t) -> Self {
        self.calling(callback.map(|callback| callback as *const ()))
    }

    #[inline(always)]
    pub fn in_request(self, request: *mut c_void) -> Self {
        Self { request, ..self }.with(UCP_OP_ATTR_FIELD_REQUEST)
    }
}

/// Turns a non-blocking call into a blocking one, with a request on the stack.
pub unsafe fn blocking(
    worker: *const Worker,
    params: ucp_request_param_t,
    call: impl FnOnce(&ucp_request_param_t) -> ucs_status_ptr_t,
) -> ucs_status_t {
    let mut request = MaybeUninit::<Request>::uninit();
    let handle = Request::handle(request.as_mut_ptr());
    let mut status = ucs_status_t::of_pointer(call(&params.in_request(handle)));
    while status == ucs_status_t::IN_PROGRESS {
        ucp_worker_progress(worker.cast_mut());
        status = crate::request::ucp_request_check_status(handle);
    }
    status
}

/// The cookie of an operation that has no request. An odd cookie may also carry a copy of its data.
pub const DETACHED: Cookie = Cookie(1);

/// `FORCE_IMM_CMPL` is met by sending a copy: one of up to this size, while fewer than so many wait.
const MAX_FORCED_BYTES: usize = 8 << 10;
const MAX_FORCED_SENDS: usize = 128;

#[inline(always)]
fn info_of(outcome: &Outcome) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t { sender_tag: outcome.tag.0, length: outcome.length }
}

/// One call that may come to need a request.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub worker: &'a Entered<'a>,
    pub endpoint: Option<&'a Endpoint>,
    pub operation: Operation,
    pub params: Params,
}

impl Call<'_> {
    /// Issues the operation, and returns NULL, an error or its request.
    ///
    /// The request leaves the pool first and goes back if it was not needed: a generic datatype may call the
    /// library from inside `issue`.
    #[inline(always)]
    pub unsafe fn start(self, issue: impl FnOnce(Cookie) -> Result<Issued>) -> Result<ucs_status_ptr_t> {
        let request = if self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            non_null((*self.params.fields).request, "the caller's request")?;
            Request::of_handle((*self.params.fields).request)
        } else {
            self.worker.requests.take(self.worker)?
        };
        Ok(match issue(Request::cookie(request)) {
            Ok(Issued::Pending(id)) => self.keep(request, id),
            Ok(Issued::Done(outcome)) => {
                let info = info_of(&outcome);
                self.ended(request, self.worker.settle(self.operation, outcome), info)
            }
            Err(error) => {
                let status = self.worker.refused(self.endpoint, self.operation, error);
                self.complete_at_once(request, status, zeroed())
            }
        })
    }

    /// [`Call::start`] for an operation that `issue` either leaves pending or does not start.
    #[inline(always)]
    pub unsafe fn try_start(
        self,
        issue: impl FnOnce(Cookie) -> Option<RequestId>,
    ) -> Option<ucs_status_ptr_t> {
        let request = self.request_at_hand()?;
        // First, so that the parameters need no registers afterwards.
        let handle = self.keep(request, RequestId::default());
        let Some(id) = issue(Request::cookie(request)) else {
            if (*request).owner == Owner::Program {
                self.worker.requests.put(request);
            }
            return None;
        };
        (*request).id = id;
        Some(handle)
    }

    /// [`Call::start`] for a receive that `issue` either ends, with this tag and length, or does not start.
    #[inline(always)]
    pub unsafe fn try_at_once(
        self,
        issue: impl FnOnce() -> Option<(Tag, usize)>,
    ) -> Option<ucs_status_ptr_t> {
        let request = self.request_at_hand()?;
        let Some((tag, length)) = issue() else {
            if !self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
                self.worker.requests.put(request);
            }
            return None;
        };
        Some(self.ended(request, ucs_status_t::OK, ucp_tag_recv_info_t { sender_tag: tag.0, length }))
    }

    #[inline(always)]
    unsafe fn request_at_hand(self) -> Option<*mut Request> {
        match self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            true => Some(Request::of_handle(ptr::NonNull::new((*self.params.fields).request)?.as_ptr())),
            false => self.worker.requests.take_free(),
        }
    }

    #[inline(always)]
    unsafe fn ended(
        self,
        request: *mut Request,
        status: ucs_status_t,
        info: ucp_tag_recv_info_t,
    ) -> ucs_status_ptr_t {
        if self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            self.complete_with_request(request, status, info)
        } else {
            self.complete_at_once(request, status, info)
        }
    }

    /// What to return for a send that ended without the need for a request.
    #[inline(always)]
    pub unsafe fn sent(self) -> ucs_status_ptr_t {
        if self.params.has(UCP_OP_ATTR_FIELD_REQUEST) && !(*self.params.fields).request.is_null() {
            self.complete_at_once(
                Request::of_handle((*self.params.fields).request),
                ucs_status_t::OK,
                zeroed(),
            );
        }
        ptr::null_mut()
    }

    /// [`Call::start`] for an operation that reads `data`, and is complete once that may be reused.
    #[inline(always)]
    pub unsafe fn send(
        self,
        data: Data,
        issue: impl FnOnce(Data, Cookie) -> Result<Issued>,
    ) -> Result<ucs_status_ptr_t> {
        if self.params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return self.send_copy(data, issue);
        }
        self.start(|cookie| issue(data, cookie))
    }

    /// [`Call::start`] for a receive, which can be taken back while it is empty.
    #[inline(always)]
    pub unsafe fn receive(self, issue: impl FnOnce(Cookie) -> Result<Issued>) -> Result<ucs_status_ptr_t> {
        self.start(|cookie| match issue(cookie) {
            Ok(Issued::Pending(id))
                if self.params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
                    && self.worker.raw.cancel(id).is_some() =>
            {
                Err(Status::NoResource.into())
            }
            issued => issued,
        })
    }

    #[cold]
    #[inline(never)]
    unsafe fn send_copy(
        self,
        data: Data,
        issue: impl FnOnce(Data, Cookie) -> Result<Issued>,
    ) -> Result<ucs_status_ptr_t> {
        let copies = &self.worker.forced_copies;
        let copy = match crate::datatype::gather(data, MAX_FORCED_BYTES)? {
            Some(copy) if copies.get() < MAX_FORCED_SENDS => boxed(copy),
            _ => return Err(Status::NoResource.into()),
        };
        copies.set(copies.get() + 1);
        let cookie = Cookie(copy.expose_provenance() | DETACHED.0);
        let issued = issue(Data::Bytes(Span::of(&*copy)), cookie);
        if !matches!(issued, Ok(Issued::Pending(_))) {
            self.worker.drop_copy(cookie);
        }
        self.start(|_| issued.map(|issued| self.worker.without_waiting(issued)))
    }

    #[inline(always)]
    unsafe fn keep(self, request: *mut Request, id: RequestId) -> ucs_status_ptr_t {
        let Params { fields, .. } = self.params;
        request.write(Request {
            status: AtomicI8::new(ucs_status_t::IN_PROGRESS.0),
            owner: if self.params.has(UCP_OP_ATTR_FIELD_REQUEST) { Owner::Caller } else { Owner::Program },
            operation: self.operation,
            is_seen: AtomicBool::new(false),
            info: zeroed(),
            callback: if self.params.has(UCP_OP_ATTR_FIELD_CALLBACK) { (*fields).cb } else { zeroed() },
            user_data: if self.params.has(UCP_OP_ATTR_FIELD_USER_DATA) {
                (*fields).user_data
            } else {
                zeroed()
            },
            worker: &**self.worker,
            id,
            endpoint: self.endpoint.map_or(EndpointId::default(), |endpoint| endpoint.id),
        });
        Request::handle(request)
    }

    #[inline(always)]
    unsafe fn complete_at_once(
        self,
        request: *mut Request,
        status: ucs_status_t,
        info: ucp_tag_recv_info_t,
    ) -> ucs_status_ptr_t {
        if self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            // Open MPI ignores what the call returns and polls its own request.
            (&raw mut (*request).status).write(AtomicI8::new(status.0));
            (*request).owner = Owner::Caller;
            (*request).operation = self.operation;
            (*request).info = info;
        } else {
            self.worker.requests.put(request);
        }
        match self.operation {
            Operation::TagReceive if self.params.has(UCP_OP_ATTR_FIELD_RECV_INFO) => {
                (*self.params.fields).recv_info.tag_info.write(info);
            }
            Operation::AmReceive if self.params.has(UCP_OP_ATTR_FIELD_RECV_INFO) => {
                (*self.params.fields).recv_info.length.write(info.length);
            }
            _ => {}
        }
        status.pointer()
    }

    /// The MPIs fill most requests only after the call, so their callbacks wait for the next progress.
    #[inline(always)]
    unsafe fn complete_with_request(
        self,
        request: *mut Request,
        status: ucs_status_t,
        info: ucp_tag_recv_info_t,
    ) -> ucs_status_ptr_t {
        let handle = self.keep(request, RequestId::default());
        if self.params.calls_back_inside || (*request).callback.send.is_none() {
            Request::complete(request, status, info, &self.worker.requests);
        } else {
            self.worker.defer(request, status, info);
        }
        handle
    }
}

pub fn done(length: usize) -> Issued {
    Issued::Done(Outcome { error: None, tag: Tag(0), length, data: None, unhandled: false })
}

impl Entered<'_> {
    /// Reports as done an operation that needs nothing of the program's any more.
    pub fn without_waiting(&self, issued: Issued) -> Issued {
        match issued {
            Issued::Pending(id) => {
                self.raw.disown_as_sent(id);
                done(0)
            }
            done => done,
        }
    }

    /// The status of an operation that was issued with [`DETACHED`].
    #[inline(always)]
    pub fn detached(
        &self,
        endpoint: &Endpoint,
        operation: Operation,
        issued: Result<Issued>,
    ) -> ucs_status_t {
        match issued {
            Ok(Issued::Pending(id)) => {
                self.raw.disown(id);
                ucs_status_t::IN_PROGRESS
            }
            Ok(Issued::Done(outcome)) => self.settle(operation, outcome),
            Err(error) => self.refused(Some(endpoint), operation, error),
        }
    }

    /// Ends the operation that `cookie` names.
    #[inline(always)]
    pub unsafe fn complete(&self, cookie: Cookie, outcome: Outcome) {
        if cookie.0 & DETACHED.0 != 0 {
            self.drop_copy(cookie);
            if let Some(error) = outcome.error {
                self.failed("operation without a request", error, outcome.unhandled);
            }
            return;
        }
        let (request, info) = (Request::of_cookie(cookie), info_of(&outcome));
        let status = self.settle((*request).operation, outcome);
        Request::complete(request, status, info, &self.requests);
    }

    /// [`Entered::complete`] for a success.
    #[inline(always)]
    pub unsafe fn succeed(&self, cookie: Cookie, tag: Tag, length: usize) {
        let request = Request::of_cookie(cookie);
        if cookie.0 & DETACHED.0 != 0 {
            return self.complete(cookie, Outcome { tag, length, ..Outcome::default() });
        }
        Request::complete(
            request,
            ucs_status_t::OK,
            ucp_tag_recv_info_t { sender_tag: tag.0, length },
            &self.requests,
        );
    }

    /// Frees the data that a detached operation's cookie carries, if any.
    #[inline]
    pub unsafe fn drop_copy(&self, cookie: Cookie) {
        if cookie.0 & DETACHED.0 != 0 && cookie.0 != DETACHED.0 {
            drop(Box::from_raw(ptr::with_exposed_provenance_mut::<Block>(cookie.0 & !DETACHED.0)));
            self.forced_copies.set(self.forced_copies.get() - 1);
        }
    }

    #[inline(always)]
    fn settle(&self, operation: Operation, outcome: Outcome) -> ucs_status_t {
        match outcome.error {
            Some(error) => self.failed(operation.name(), error, outcome.unhandled),
            None => ucs_status_t::OK,
        }
    }

    #[cold]
    #[inline(never)]
    fn refused(&self, endpoint: Option<&Endpoint>, operation: Operation, error: Error) -> ucs_status_t {
        let unhandled = is_loss(&error) && endpoint.is_some_and(|endpoint| !endpoint.handles_errors());
        self.failed(operation.name(), error, unhandled)
    }

    /// MPICH reports a failed receive as a success, so an MPI that has not asked for errors must not go on.
    #[cold]
    #[inline(never)]
    fn failed(&self, what: &str, error: Error, unhandled: bool) -> ucs_status_t {
        let ends = || match self.on_unhandled {
            UnhandledErrors::Auto => crate::mpi::is_loaded(),
            choice => choice == UnhandledErrors::Exit,
        };
        if unhandled && ends() {
            end_process(format_args!(
                "{what} failed: {error}. Ending this process, since the endpoint has no error handling \
                 (UCX_UNHANDLED_ERRORS=return gives the program the status instead)"
            ));
        }
        match error.status() {
            Status::Canceled | Status::MessageTruncated | Status::NoResource => error.status().into(),
            status if repeats::is_repeat(&error) => {
                rucx_ucs::debug!("{what}: {error}");
                status.into()
            }
            _ => report(error.context(what)),
        }
    }
}

fn is_loss(error: &Error) -> bool {
    use Status::*;
    matches!(error.status(), ConnectionReset | EndpointTimeout | Unreachable | NotConnected | Rejected)
}
