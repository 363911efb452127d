//! Operations, their requests and their callbacks.

use std::ffi::{c_char, c_uint, c_void};
use std::mem::{transmute, zeroed};
use std::ptr;

use super::{ucp_datatype_t, ucp_ep_h, ucp_mem_h, ucs_memory_type_t, ucs_status_t};

pub use {
    ucp_am_handler_param_field::*, ucp_am_recv_attr::*, ucp_atomic_fetch_op::*, ucp_atomic_op::*,
    ucp_atomic_post_op::*, ucp_cb_param_flags::*, ucp_op_attr::*, ucp_req_attr_field::*,
    ucp_send_am_flags::*, ucp_stream_recv_flags::*,
};

pub type ucp_tag_t = u64;
/// A message that a probe has claimed.
pub struct ucp_recv_desc;
pub type ucp_tag_message_h = *mut ucp_recv_desc;

/// The sender's tag and the message's full length, also when it was truncated.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_tag_recv_info {
    pub sender_tag: ucp_tag_t,
    pub length: usize,
}
pub type ucp_tag_recv_info_t = ucp_tag_recv_info;

/// A send, put, get, atomic or flush has completed.
pub type ucp_send_callback_t = Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t)>;
/// A send, put, get, atomic, flush or close has completed.
pub type ucp_send_nbx_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, user_data: *mut c_void)>;
/// A tagged receive has completed.
pub type ucp_tag_recv_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, info: *mut ucp_tag_recv_info_t)>;
/// A tagged receive has completed.
pub type ucp_tag_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        tag_info: *const ucp_tag_recv_info_t,
        user_data: *mut c_void,
    ),
>;
/// A stream receive has completed.
pub type ucp_stream_recv_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, length: usize)>;
/// A stream receive has completed.
pub type ucp_stream_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, length: usize, user_data: *mut c_void),
>;
/// An active message's data has arrived.
pub type ucp_am_recv_data_nbx_callback_t = Option<
    unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, length: usize, user_data: *mut c_void),
>;

/// Bits of `ucp_request_param_t::op_attr_mask`.
#[repr(C)]
pub enum ucp_op_attr {
    UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
    UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
    UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
    UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
    UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
    UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
    UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
    UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
    UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19,
}
pub type ucp_op_attr_t = ucp_op_attr;

/// The callback, in the form that the operation calls for.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_request_callback {
    pub send: ucp_send_nbx_callback_t,
    pub recv: ucp_tag_recv_nbx_callback_t,
    pub recv_stream: ucp_stream_recv_nbx_callback_t,
    pub recv_am: ucp_am_recv_data_nbx_callback_t,
}

/// Where a receive that completes at once describes its message.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_request_recv_info {
    pub length: *mut usize,
    pub tag_info: *mut ucp_tag_recv_info_t,
}

/// The options of one operation. A caller's own `request` has the context's `request_size` bytes before it.
#[repr(C)]
pub struct ucp_request_param {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub request: *mut c_void,
    pub cb: ucp_request_callback,
    pub datatype: ucp_datatype_t,
    pub user_data: *mut c_void,
    pub reply_buffer: *mut c_void,
    pub memory_type: ucs_memory_type_t,
    pub recv_info: ucp_request_recv_info,
    pub memh: ucp_mem_h,
    pub remote_datatype: ucp_datatype_t,
    pub remote: *const c_void,
    pub remote_count: usize,
}
pub type ucp_request_param_t = ucp_request_param;

/// The older calls are the newer ones with these parameters.
#[allow(unsafe_code)]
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
    pub fn calling(self, callback: Option<*const ()>) -> Self {
        let callback = callback.unwrap_or(ptr::null());
        // SAFETY: it is null or a function, and only unsafe code can call the result.
        let send = unsafe { transmute::<*const (), ucp_send_nbx_callback_t>(callback) };
        Self { cb: ucp_request_callback { send }, ..self }.with(UCP_OP_ATTR_FIELD_CALLBACK)
    }

    #[inline(always)]
    pub fn calling_sender(self, callback: ucp_send_callback_t) -> Self {
        self.calling(callback.map(|callback| callback as *const ()))
    }

    #[inline(always)]
    pub fn in_request(self, request: *mut c_void) -> Self {
        Self { request, ..self }.with(UCP_OP_ATTR_FIELD_REQUEST)
    }
}

/// Bits of `ucp_request_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_req_attr_field {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
    UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,
}

/// The answer of `ucp_request_query`.
#[repr(C)]
pub struct ucp_request_attr {
    pub field_mask: u64,
    pub debug_string: *mut c_char,
    pub debug_string_size: usize,
    pub status: ucs_status_t,
    pub mem_type: ucs_memory_type_t,
}
pub type ucp_request_attr_t = ucp_request_attr;

/// The flags of a stream receive.
#[repr(C)]
pub enum ucp_stream_recv_flags {
    UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
}
pub type ucp_stream_recv_flags_t = ucp_stream_recv_flags;

/// The operations of `ucp_atomic_op_nbx`.
#[repr(C)]
pub enum ucp_atomic_op {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP,
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST,
}
pub type ucp_atomic_op_t = ucp_atomic_op;

/// The operations of `ucp_atomic_post`.
#[repr(C)]
pub enum ucp_atomic_post_op {
    UCP_ATOMIC_POST_OP_ADD,
    UCP_ATOMIC_POST_OP_AND,
    UCP_ATOMIC_POST_OP_OR,
    UCP_ATOMIC_POST_OP_XOR,
    UCP_ATOMIC_POST_OP_LAST,
}
pub type ucp_atomic_post_op_t = ucp_atomic_post_op;

/// The operations of `ucp_atomic_fetch_nb`.
#[repr(C)]
pub enum ucp_atomic_fetch_op {
    UCP_ATOMIC_FETCH_OP_FADD,
    UCP_ATOMIC_FETCH_OP_SWAP,
    UCP_ATOMIC_FETCH_OP_CSWAP,
    UCP_ATOMIC_FETCH_OP_FAND,
    UCP_ATOMIC_FETCH_OP_FOR,
    UCP_ATOMIC_FETCH_OP_FXOR,
    UCP_ATOMIC_FETCH_OP_LAST,
}
pub type ucp_atomic_fetch_op_t = ucp_atomic_fetch_op;

/// The flags of an active message. rucx always copies the header.
#[repr(C)]
pub enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = 1 << 0,
    UCP_AM_SEND_FLAG_EAGER = 1 << 1,
    UCP_AM_SEND_FLAG_RNDV = 1 << 2,
    UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
}

/// The flags of a handler. rucx always behaves as if both were set.
#[repr(C)]
pub enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
    UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
}

/// The flags that a `ucp_am_callback_t` is given.
#[repr(C)]
pub enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = 1 << 0,
}

/// Bits of `ucp_am_recv_param_t::recv_attr`.
#[repr(C)]
pub enum ucp_am_recv_attr {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
    UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
    UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
}
pub type ucp_am_recv_attr_t = ucp_am_recv_attr;

/// Says whether `data` is the message or a descriptor to fetch it with, and where to reply.
#[repr(C)]
pub struct ucp_am_recv_param {
    pub recv_attr: u64,
    pub reply_ep: ucp_ep_h,
}
pub type ucp_am_recv_param_t = ucp_am_recv_param;

/// Handles a message of `ucp_am_send_nb`. `UCS_INPROGRESS` keeps `data`.
pub type ucp_am_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        reply_ep: ucp_ep_h,
        flags: c_uint,
    ) -> ucs_status_t,
>;
/// Handles a message of `ucp_am_send_nbx`. `UCS_INPROGRESS` keeps `data`; an error fails a rendezvous send.
pub type ucp_am_recv_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        header: *const c_void,
        header_length: usize,
        data: *mut c_void,
        length: usize,
        param: *const ucp_am_recv_param_t,
    ) -> ucs_status_t,
>;

/// Bits of `ucp_am_handler_param_t::field_mask`.
#[repr(C)]
pub enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
    UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
    UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
}

/// A handler for one id, up to 65535. A NULL `cb` removes it.
#[repr(C)]
pub struct ucp_am_handler_param {
    pub field_mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub cb: ucp_am_recv_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_am_handler_param_t = ucp_am_handler_param;
