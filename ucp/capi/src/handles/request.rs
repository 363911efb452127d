//! Requests: the library's state in the bytes before the handle, the program's after it.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI8};

use rucx_ucp::raw::{EndpointId, RequestId, UserData};
use rucx_ucs::{Result, Status, tsan};

use crate::abi::*;
use crate::boundary::{Fields, invalid};

/// The longest text that `ucp_request_query` gives, with its terminator.
pub(crate) const MAX_DESCRIPTION: usize = 256;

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

/// Who disposes of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Nobody is using it.
    Pool,
    /// The program has the handle, and will free it.
    Program,
    /// The program let go early, so completion returns it to the pool.
    Operation,
    /// It lies in the caller's memory.
    Caller,
}

/// A caller's own request starts as uninitialised memory, and another thread may free it as soon as its status shows.
/// So no reference to this is ever made.
#[repr(C)]
struct State {
    /// Other threads poll this without entering the worker. It is written last.
    status: AtomicI8,
    owner: Owner,
    operation: Operation,
    /// Whether the program has asked for the status of a failure.
    is_seen: AtomicBool,
    /// Set once it has ended.
    info: ucp_tag_recv_info_t,
    callback: ucp_request_callback,
    /// Set if there is a callback. In the pool, the next free request.
    user_data: *mut c_void,
    worker: ucp_worker_h,
    id: RequestId,
    endpoint: EndpointId,
}

const CACHE_LINE: usize = 64;
const _: () = assert!(size_of::<State>() == CACHE_LINE, "the program's bytes must stay aligned");

/// Reads or writes one field of a request's state.
macro_rules! state {
    ($request:ident.$field:ident) => {
        // SAFETY: a `Request` points to live state.
        unsafe { (*$request.0.as_ptr()).$field }
    };
    ($request:ident.$field:ident = $value:expr) => {{
        let value = $value;
        // SAFETY: a `Request` points to live state.
        unsafe { (&raw mut (*$request.0.as_ptr()).$field).write(value) }
    }};
}

/// A callback, with its last argument.
#[derive(Clone, Copy)]
pub struct Callback(pub ucp_request_callback, pub *mut c_void);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Request(NonNull<State>);

impl Request {
    /// The bytes before the handle.
    pub(crate) const SIZE: usize = size_of::<State>();

    /// # Safety
    /// `handle` must be null, or have a request or the room for one before it, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn of_handle(handle: *mut c_void) -> Option<Request> {
        // SAFETY: the state lies just before the handle.
        NonNull::new(handle).map(|handle| Request(unsafe { handle.cast::<State>().sub(1) }))
    }

    /// # Safety
    /// `user_data` must be that of a request which has not completed.
    #[inline(always)]
    pub unsafe fn of_user_data(user_data: UserData) -> Request {
        // SAFETY: no request lies at null.
        Request(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(user_data.0)) })
    }

    #[inline(always)]
    pub fn handle(self) -> *mut c_void {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    #[inline(always)]
    pub fn user_data(self) -> UserData {
        UserData(self.0.as_ptr().expose_provenance())
    }

    /// Makes it pending, with no callback.
    #[inline(always)]
    pub fn open(self, owner: Owner, operation: Operation, worker: ucp_worker_h, endpoint: EndpointId) {
        state!(self.status = AtomicI8::new(ucs_status_t::IN_PROGRESS.0));
        state!(self.owner = owner);
        state!(self.operation = operation);
        state!(self.is_seen = AtomicBool::new(false));
        state!(self.worker = worker);
        state!(self.endpoint = endpoint);
        self.silence();
    }

    #[inline(always)]
    pub fn set_callback(self, Callback(callback, user_data): Callback) {
        state!(self.callback = callback);
        state!(self.user_data = user_data);
    }

    /// Fills in a caller's own request, whose operation has ended within its call. No callback runs.
    #[inline(always)]
    pub fn end_at_once(self, operation: Operation, status: ucs_status_t, info: ucp_tag_recv_info_t) {
        state!(self.status = AtomicI8::new(status.0));
        state!(self.owner = Owner::Caller);
        state!(self.operation = operation);
        state!(self.info = info);
    }

    /// Publishes the end of the request and runs its callback.
    ///
    /// The callback may free the request and start another in its place, and a polling thread may drop a
    /// caller's request as soon as the status shows. So everything is read first.
    #[inline(always)]
    pub fn complete(self, status: ucs_status_t, info: ucp_tag_recv_info_t, pool: &Pool) {
        let owner = self.owner();
        state!(self.info = info);
        tsan::release(self.0.as_ptr());
        if self.has_callback() {
            let (operation, callback, user_data) =
                (self.operation(), state!(self.callback), state!(self.user_data));
            self.atomics().0.store(status.0, Release);
            let handle = self.handle();
            // SAFETY: the operation decides which form the program's callback has, and there is one.
            unsafe {
                match operation {
                    Operation::TagReceive => {
                        callback.recv.unwrap_unchecked()(handle, status, &info, user_data)
                    }
                    Operation::StreamReceive | Operation::AmReceive => {
                        callback.recv_stream.unwrap_unchecked()(handle, status, info.length, user_data);
                    }
                    _ => callback.send.unwrap_unchecked()(handle, status, user_data),
                }
            }
        } else {
            self.atomics().0.store(status.0, Release);
        }
        if owner == Owner::Operation {
            pool.put(self);
        }
    }

    /// [`Request::complete`] with success, unless it has a callback or has to go back to its pool.
    #[inline(always)]
    pub fn succeed_silently(self, info: ucp_tag_recv_info_t) -> bool {
        let is_silent = !self.has_callback() && self.owner() != Owner::Operation && !tsan::is_present();
        if is_silent {
            state!(self.info = info);
            self.atomics().0.store(ucs_status_t::OK.0, Release);
        }
        is_silent
    }

    #[inline(always)]
    fn atomics(&self) -> (&AtomicI8, &AtomicBool) {
        // SAFETY: a `Request` points to live state, and every bit pattern is a status.
        unsafe { (&(*self.0.as_ptr()).status, &(*self.0.as_ptr()).is_seen) }
    }

    #[inline(always)]
    pub fn status(self) -> ucs_status_t {
        ucs_status_t(self.atomics().0.load(Acquire))
    }

    /// Whether it has ended, for a thread that goes on to use the buffer without entering the worker.
    #[inline(always)]
    pub fn is_completed(self) -> bool {
        let is_completed = self.status() != ucs_status_t::IN_PROGRESS;
        if is_completed && tsan::is_present() {
            tsan::acquire(self.0.as_ptr());
        }
        is_completed
    }

    /// The status, as the program is told it.
    #[inline(always)]
    pub fn check_status(self) -> ucs_status_t {
        let status = self.status();
        if status.0 < 0 || tsan::is_present() { note_seen(self.0, status) } else { status }
    }

    pub fn is_seen(self) -> bool {
        self.atomics().1.load(Relaxed)
    }

    #[inline(always)]
    pub fn has_callback(self) -> bool {
        // SAFETY: each member of the union is a nullable function pointer.
        unsafe { (*self.0.as_ptr()).callback.send.is_some() }
    }

    #[inline(always)]
    pub fn silence(self) {
        state!(self.callback = ucp_request_callback { send: None });
    }

    #[inline(always)]
    pub fn owner(self) -> Owner {
        state!(self.owner)
    }

    pub fn set_owner(self, owner: Owner) {
        state!(self.owner = owner);
    }

    /// The raw layer's name for it while it is pending, or the default if only its callback is.
    pub fn id(self) -> RequestId {
        state!(self.id)
    }

    #[inline(always)]
    pub fn set_id(self, id: RequestId) {
        state!(self.id = id);
    }

    #[inline(always)]
    pub fn operation(self) -> Operation {
        state!(self.operation)
    }

    #[inline(always)]
    pub fn info(self) -> ucp_tag_recv_info_t {
        // SAFETY: a `Request` points to live state. Its words may just have been written, and one load of both would stall.
        unsafe {
            let info = &raw const (*self.0.as_ptr()).info;
            ucp_tag_recv_info_t {
                sender_tag: (&raw const (*info).sender_tag).read_volatile(),
                length: (*info).length,
            }
        }
    }

    #[inline(always)]
    pub fn worker(self) -> ucp_worker_h {
        state!(self.worker)
    }

    pub fn endpoint(self) -> EndpointId {
        state!(self.endpoint)
    }
}

/// It gives `status` back and never unwinds, so that the call which programs spin on needs no frame for it.
#[cold]
#[inline(never)]
extern "C" fn note_seen(state: NonNull<State>, status: ucs_status_t) -> ucs_status_t {
    if status.0 < 0 {
        Request(state).atomics().1.store(true, Relaxed);
    }
    if tsan::is_present() && status != ucs_status_t::IN_PROGRESS {
        tsan::acquire(state.as_ptr());
    }
    // Otherwise the caller would know the result, and keep it across the call.
    std::hint::black_box(status)
}

/// What the program keeps in each request, from its context's parameters.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

impl Shape {
    pub fn new(params: Fields<ucp_params_t>) -> Result<Shape> {
        let size = given!(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size).unwrap_or(0);
        Ok(Shape {
            layout: Layout::from_size_align(size.saturating_add(Request::SIZE), CACHE_LINE)
                .map_err(|_| invalid(format!("a request_size of {size} is too large")))?,
            init: given!(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init).flatten(),
            cleanup: given!(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup).flatten(),
        })
    }
}

/// A worker's requests. They never move, and the program's bytes in them survive reuse.
pub struct Pool {
    free: Cell<*mut State>,
    all: RefCell<Vec<Request>>,
    shape: Shape,
}

impl Pool {
    pub fn new(shape: Shape) -> Pool {
        Pool { free: Cell::new(ptr::null_mut()), all: RefCell::default(), shape }
    }

    #[inline(always)]
    pub fn take_free(&self) -> Option<Request> {
        let request = Request(NonNull::new(self.free.get())?);
        self.free.set(state!(request.user_data).cast());
        Some(request)
    }

    #[inline(always)]
    pub fn put(&self, request: Request) {
        state!(request.owner = Owner::Pool);
        state!(request.user_data = self.free.replace(request.0.as_ptr()).cast());
    }

    pub fn make(&self, worker: ucp_worker_h) -> Result<Request> {
        self.all.borrow_mut().try_reserve(1)?;
        // SAFETY: the layout is not empty.
        let state = NonNull::new(unsafe { alloc_zeroed(self.shape.layout) });
        let request = Request(
            state.ok_or_else(|| Status::NoMemory.because("out of memory for another request"))?.cast(),
        );
        state!(request.worker = worker);
        self.all.borrow_mut().push(request);
        if let Some(init) = self.shape.init {
            // SAFETY: the program gave this function for its bytes of each request.
            unsafe { init(request.handle()) };
        }
        Ok(request)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.get_mut() {
            // SAFETY: `make` allocated it with this layout, and its worker is gone.
            unsafe {
                if let Some(cleanup) = self.shape.cleanup {
                    cleanup(request.handle());
                }
                dealloc(request.0.as_ptr().cast(), self.shape.layout);
            }
        }
    }
}
