//! Contexts and workers.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::{ucs_cpu_set_t, ucs_thread_mode_t};

pub use {
    ucp_context_attr_field::*, ucp_lib_attr_field::*, ucp_params_field::*, ucp_wakeup_event_types::*,
    ucp_worker_address_attr_field::*, ucp_worker_attr_field::*, ucp_worker_params_field::*,
};

/// The version of UCP's interface that rucx implements.
pub const UCP_API_MAJOR: c_uint = 1;
pub const UCP_API_MINOR: c_uint = 22;
/// The room for a name in a query's answer, with its terminator.
pub const UCP_ENTITY_NAME_MAX: usize = 32;

/// A worker's address as bytes, which may be copied anywhere.
pub struct ucp_address;
pub type ucp_address_t = ucp_address;
pub type ucp_config_t = ucp_config;
pub struct ucp_config;
pub struct ucp_context;
pub struct ucp_worker;
pub type ucp_context_h = *mut ucp_context;
pub type ucp_worker_h = *mut ucp_worker;

/// Runs once for each request that a worker allocates, not for each use.
pub type ucp_request_init_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;
/// Runs once for each such request when its worker is destroyed.
pub type ucp_request_cleanup_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;

/// What a program means to use. rucx turns all that it has on, whatever is asked.
#[repr(C)]
pub enum ucp_feature {
    UCP_FEATURE_TAG = 1 << 0,
    UCP_FEATURE_RMA = 1 << 1,
    UCP_FEATURE_AMO32 = 1 << 2,
    UCP_FEATURE_AMO64 = 1 << 3,
    UCP_FEATURE_WAKEUP = 1 << 4,
    UCP_FEATURE_STREAM = 1 << 5,
    UCP_FEATURE_AM = 1 << 6,
    UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
    UCP_FEATURE_DEVICE = 1 << 8,
}

/// Bits of `ucp_params_t::field_mask`.
#[repr(C)]
pub enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = 1 << 0,
    UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
    UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
    UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
    UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
    UCP_PARAM_FIELD_NAME = 1 << 8,
    UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9,
}

/// How to make a context.
#[repr(C)]
pub struct ucp_params {
    pub field_mask: u64,
    pub features: u64,
    pub request_size: usize,
    pub request_init: ucp_request_init_callback_t,
    pub request_cleanup: ucp_request_cleanup_callback_t,
    pub tag_sender_mask: u64,
    pub mt_workers_shared: c_int,
    pub estimated_num_eps: usize,
    pub estimated_num_ppn: usize,
    pub name: *const c_char,
    pub node_local_id: usize,
}
pub type ucp_params_t = ucp_params;

/// Bits of `ucp_lib_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0,
}

/// The answer of `ucp_lib_query`.
#[repr(C)]
pub struct ucp_lib_attr {
    pub field_mask: u64,
    pub max_thread_level: ucs_thread_mode_t,
}
pub type ucp_lib_attr_t = ucp_lib_attr;

/// Bits of `ucp_context_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
    UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
    UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
    UCP_ATTR_FIELD_NAME = 1 << 3,
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,
}

/// The answer of `ucp_context_query`.
#[repr(C)]
pub struct ucp_context_attr {
    pub field_mask: u64,
    pub request_size: usize,
    pub thread_mode: ucs_thread_mode_t,
    pub memory_types: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub device_counter_size: usize,
}
pub type ucp_context_attr_t = ucp_context_attr;

/// Bits of `ucp_worker_params_t::flags`.
#[repr(C)]
pub enum ucp_worker_flags {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0,
}
pub type ucp_worker_flags_t = ucp_worker_flags;

/// Bits of `ucp_worker_params_t::events`. rucx wakes a worker for every kind of event.
#[repr(C)]
pub enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = 1 << 0,
    UCP_WAKEUP_AMO = 1 << 1,
    UCP_WAKEUP_TAG_SEND = 1 << 2,
    UCP_WAKEUP_TAG_RECV = 1 << 3,
    UCP_WAKEUP_TX = 1 << 10,
    UCP_WAKEUP_RX = 1 << 11,
    UCP_WAKEUP_EDGE = 1 << 16,
}
pub type ucp_wakeup_event_t = ucp_wakeup_event_types;

/// Bits of `ucp_worker_params_t::field_mask`.
#[repr(C)]
pub enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
    UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
    UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
    UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
}

/// How to make a worker.
#[repr(C)]
pub struct ucp_worker_params {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub cpu_mask: ucs_cpu_set_t,
    pub events: c_uint,
    pub user_data: *mut c_void,
    pub event_fd: c_int,
    pub flags: u64,
    pub name: *const c_char,
    pub am_alignment: usize,
    pub client_id: u64,
}
pub type ucp_worker_params_t = ucp_worker_params;

/// Bits of `ucp_worker_attr_t::address_flags`. A worker has one address, which serves near and far.
#[repr(C)]
pub enum ucp_worker_address_flags {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
}
pub type ucp_worker_address_flags_t = ucp_worker_address_flags;

/// Bits of `ucp_worker_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
    UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
}

/// The answer of `ucp_worker_query`.
#[repr(C)]
pub struct ucp_worker_attr {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub address_flags: u32,
    pub address: *mut ucp_address_t,
    pub address_length: usize,
    pub max_am_header: usize,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub max_debug_string: usize,
}
pub type ucp_worker_attr_t = ucp_worker_attr;

/// Bits of `ucp_worker_address_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
}

/// The answer of `ucp_worker_address_query`.
#[repr(C)]
pub struct ucp_worker_address_attr {
    pub field_mask: u64,
    pub worker_uid: u64,
}
pub type ucp_worker_address_attr_t = ucp_worker_address_attr;
