//! Requests: the library's state in the bytes before the handle, the program's after it.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI8};

use rucx_ucp::raw::{Cookie, EndpointId, RequestId};
use rucx_ucs::{Result, Status, tsan};

use crate::abi::*;
use crate::boundary::{guard, shortcut, status};
use crate::convert::{copy_text, invalid, non_null};
use crate::memory::c_memory_type;
use crate::operation::Operation;
use crate::worker::{Worker, enter};

/// The longest text that `ucp_request_query` gives, with its terminator.
pub(crate) const MAX_DESCRIPTION: usize = 256;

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

/// A caller's own request starts as uninitialised memory, so this is only reached through raw pointers.
#[repr(C)]
pub struct Request {
    /// Other threads poll this without entering the worker. It is written last.
    pub status: AtomicI8,
    pub owner: Owner,
    pub operation: Operation,
    /// Whether the program has asked for the status of a failure.
    pub is_seen: AtomicBool,
    pub info: ucp_tag_recv_info_t,
    pub callback: ucp_request_callback,
    /// In the pool, the next free request.
    pub user_data: *mut c_void,
    pub worker: *const Worker,
    pub id: RequestId,
    pub endpoint: EndpointId,
}

const CACHE_LINE: usize = 64;
const _: () = assert!(size_of::<Request>() == CACHE_LINE, "the program's bytes must stay aligned");

impl Request {
    #[inline(always)]
    pub unsafe fn of_handle(handle: *mut c_void) -> *mut Request {
        handle.cast::<Request>().sub(1)
    }

    #[inline(always)]
    pub unsafe fn handle(this: *mut Request) -> *mut c_void {
        this.add(1).cast()
    }

    #[inline(always)]
    pub fn cookie(this: *mut Request) -> Cookie {
        Cookie(this.expose_provenance())
    }

    #[inline(always)]
    pub fn of_cookie(cookie: Cookie) -> *mut Request {
        ptr::with_exposed_provenance_mut(cookie.0)
    }

    /// Publishes the end of the request and runs its callback.
    ///
    /// The callback may free the request and start another in its place, and a polling thread may drop a
    /// caller's request as soon as the status shows. So everything is read first.
    #[inline(always)]
    pub unsafe fn complete(this: *mut Request, status: ucs_status_t, info: ucp_tag_recv_info_t, pool: &Pool) {
        tsan::release(this);
        let (owner, operation) = ((*this).owner, (*this).operation);
        let (callback, user_data, handle) = ((*this).callback, (*this).user_data, Request::handle(this));
        (*this).info = info;
        (*this).status.store(status.0, Release);
        if let Some(send) = callback.send {
            match operation {
                Operation::TagReceive => callback.recv.unwrap_unchecked()(handle, status, &info, user_data),
                Operation::StreamReceive | Operation::AmReceive => {
                    callback.recv_stream.unwrap_unchecked()(handle, status, info.length, user_data);
                }
                _ => send(handle, status, user_data),
            }
        }
        if owner == Owner::Operation {
            pool.put(this);
        }
    }
}

/// What the program keeps in each request, from its context's parameters.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

impl Shape {
    pub unsafe fn new(params: *const ucp_params_t) -> Result<Shape> {
        let size = given!(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size).unwrap_or(0);
        Ok(Shape {
            layout: Layout::from_size_align(size.saturating_add(size_of::<Request>()), CACHE_LINE)
                .map_err(|_| invalid(format!("a request_size of {size} is too large")))?,
            init: given!(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init).flatten(),
            cleanup: given!(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup).flatten(),
        })
    }
}

/// A worker's requests. They never move, and the program's bytes in them survive reuse.
pub struct Pool {
    free: Cell<*mut Request>,
    all: RefCell<Vec<*mut Request>>,
    shape: Shape,
}

impl Pool {
    pub fn new(shape: Shape) -> Pool {
        Pool { free: Cell::new(ptr::null_mut()), all: RefCell::default(), shape }
    }

    #[inline(always)]
    pub unsafe fn take(&self, worker: &Worker) -> Result<*mut Request> {
        self.take_free().map_or_else(|| self.make(worker), Ok)
    }

    #[inline(always)]
    pub unsafe fn take_free(&self) -> Option<*mut Request> {
        let request = ptr::NonNull::new(self.free.get())?.as_ptr();
        self.free.set((*request).user_data.cast());
        Some(request)
    }

    #[inline(always)]
    pub unsafe fn put(&self, request: *mut Request) {
        (*request).owner = Owner::Pool;
        (*request).user_data = self.free.replace(request).cast();
    }

    #[cold]
    #[inline(never)]
    unsafe fn make(&self, worker: &Worker) -> Result<*mut Request> {
        self.all.borrow_mut().try_reserve(1)?;
        let request = alloc_zeroed(self.shape.layout).cast::<Request>();
        if request.is_null() {
            return Err(Status::NoMemory.because("out of memory for another request"));
        }
        (*request).worker = worker;
        self.all.borrow_mut().push(request);
        if let Some(init) = self.shape.init {
            init(Request::handle(request));
        }
        Ok(request)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &request in self.all.get_mut().iter() {
            // SAFETY: `make` allocated it with this layout, and its worker is gone.
            unsafe {
                if let Some(cleanup) = self.shape.cleanup {
                    cleanup(Request::handle(request));
                }
                dealloc(request.cast(), self.shape.layout);
            }
        }
    }
}

#[inline(always)]
unsafe fn let_go(handle: *mut c_void, silence: bool) {
    let recycled = shortcut(
        #[inline(always)]
        || {
            let request = Request::of_handle(ptr::NonNull::new(handle)?.as_ptr());
            let is_spent = (*request).owner == Owner::Program && status_of(handle) == ucs_status_t::OK;
            is_spent.then(|| (*(*request).worker).enter_if_ours())?.map(|worker| worker.requests.put(request))
        },
    );
    if recycled.is_none() {
        let_go_of_any(handle, silence);
    }
}

#[inline(never)]
unsafe fn let_go_of_any(handle: *mut c_void, silence: bool) {
    guard(|| {
        non_null(handle, "the request")?;
        let request = Request::of_handle(handle);
        // Nothing is returned to a pool for a caller's own request, nor in a forked child.
        if (*request).owner == Owner::Caller && ucp_request_is_completed(handle) != 0 {
            return Ok(());
        }
        let Some(worker) = (*(*request).worker).enter_if_ours() else { return Ok(()) };
        if ucp_request_is_completed(handle) != 0 {
            if (*request).owner == Owner::Program {
                if (*request).callback.send.is_none() && !(*request).is_seen.load(Relaxed) {
                    worker.report_later(request, status_of(handle));
                }
                worker.requests.put(request);
            }
            return Ok(());
        }
        if silence {
            (*request).callback.send = None;
        }
        if (*request).callback.send.is_none() && (*request).owner == Owner::Program {
            worker.disown(request);
        }
        if (*request).owner == Owner::Program {
            (*request).owner = Owner::Operation;
        }
        Ok(())
    })
}

/// Gives a request back. If it is pending, the operation goes on and its callback does not run. Should it
/// fail, or have failed unseen, so do its endpoint's next flush or close and the worker's next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    let_go(request, true);
}

/// Gives a request back. If it is pending, the operation goes on and its callback still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    let_go(request, false);
}

/// Always NULL, as in UCX: allocate your own requests as any other memory.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    let _ = worker;
    ptr::null_mut()
}

/// `UCS_INPROGRESS`, or how the request ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    let status = status_of(request);
    if status.0 < 0 || tsan::is_present() { note_seen(request, status) } else { status }
}

/// It gives `status` back and never unwinds, so that the call which programs spin on needs no frame for it.
#[cold]
#[inline(never)]
unsafe extern "C" fn note_seen(request: *mut c_void, status: ucs_status_t) -> ucs_status_t {
    if status.0 < 0 && !request.is_null() {
        (*Request::of_handle(request)).is_seen.store(true, Relaxed);
    }
    follow_completion(request, status);
    // Otherwise the caller would know the result, and keep it across the call.
    std::hint::black_box(status)
}

/// For a thread that goes on to use the buffer without entering the worker.
#[inline(always)]
unsafe fn follow_completion(request: *mut c_void, status: ucs_status_t) {
    if tsan::is_present() && status != ucs_status_t::IN_PROGRESS && !request.is_null() {
        tsan::acquire(Request::of_handle(request));
    }
}

#[inline(always)]
unsafe fn status_of(request: *mut c_void) -> ucs_status_t {
    if request.is_null() {
        return Status::InvalidParam.into();
    }
    ucs_status_t((*Request::of_handle(request)).status.load(Acquire))
}

/// Non-zero once the request has ended, well or badly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    let status = status_of(request);
    if status == ucs_status_t::IN_PROGRESS {
        return 0;
    }
    follow_completion(request, status);
    1
}

/// The request's status. A tagged receive that has ended also fills `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    let status = ucp_request_check_status(request);
    if status != ucs_status_t::IN_PROGRESS
        && !request.is_null()
        && !info.is_null()
        && (*Request::of_handle(request)).operation == Operation::TagReceive
    {
        info.write((*Request::of_handle(request)).info);
    }
    status
}

/// A tagged receive's status and, once it has ended, its `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    ucp_request_test(request, info)
}

/// A stream receive's status and, once it has ended, the bytes that it received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> ucs_status_t {
    let status = ucp_request_check_status(request);
    if status != ucs_status_t::IN_PROGRESS && !request.is_null() && !length_p.is_null() {
        length_p.write((*Request::of_handle(request)).info.length);
    }
    status
}

/// Ends a receive that has no data yet with `UCS_ERR_CANCELED`, inside this call. Anything else goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void) {
    guard(|| {
        non_null(request, "the request")?;
        let worker = enter(worker)?;
        let state = Request::of_handle(request);
        if ucp_request_is_completed(request) == 0
            && matches!((*state).operation, Operation::TagReceive | Operation::StreamReceive)
            && let Some((cookie, outcome)) = worker.raw.cancel((*state).id)
        {
            worker.complete(cookie, outcome);
        }
        Ok(())
    })
}

/// A request's status, and a line on its operation and lanes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    status(|| {
        non_null(request, "the request")?;
        non_null(attr, "attr")?;
        answer!(attr, UCP_REQUEST_ATTR_FIELD_STATUS, status = ucp_request_check_status(request));
        answer!(attr, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, mem_type = memory_type(Request::of_handle(request))?);
        if let Some(to) = given!(attr, UCP_REQUEST_ATTR_FIELD_INFO_STRING, debug_string) {
            non_null(to, "debug_string")?;
            let room = given!(attr, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE, debug_string_size)
                .ok_or_else(|| invalid("debug_string comes without debug_string_size"))?;
            copy_text(describe(Request::of_handle(request))?.as_bytes(), to, room.min(MAX_DESCRIPTION));
        }
        Ok(())
    })
}

/// A request that has ended no longer has a buffer.
unsafe fn memory_type(request: *mut Request) -> Result<ucs_memory_type_t> {
    if ucp_request_is_completed(Request::handle(request)) != 0 {
        return Ok(UCS_MEMORY_TYPE_HOST);
    }
    Ok(c_memory_type(enter((*request).worker)?.raw.memory_type_of((*request).id)))
}

unsafe fn describe(request: *mut Request) -> Result<String> {
    let operation = (*request).operation.name();
    // A caller's request that ended at once was never told its worker.
    if ucp_request_is_completed(Request::handle(request)) != 0 {
        return Ok(format!("{operation}, completed"));
    }
    Ok(match enter((*request).worker)?.raw.endpoint_info((*request).endpoint) {
        Ok(info) if !info.lanes.is_empty() => {
            format!("{operation} over {}", crate::print::lanes(&info.lanes))
        }
        _ => format!("{operation}, pending"),
    })
}
