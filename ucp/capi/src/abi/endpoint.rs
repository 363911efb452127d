//! Endpoints and listeners.

use std::ffi::{c_char, c_uint, c_void};

use libc::sockaddr_storage;

use super::{UCP_ENTITY_NAME_MAX, ucp_address_t, ucs_sock_addr_t, ucs_status_t};

pub use {
    ucp_conn_request_attr_field::*, ucp_ep_attr_field::*, ucp_ep_close_flags::*, ucp_ep_close_mode::*,
    ucp_ep_params_field::*, ucp_ep_params_flags_field::*, ucp_ep_perf_attr_field::*,
    ucp_ep_perf_param_field::*, ucp_err_handling_mode::*, ucp_listener_attr_field::*,
    ucp_listener_params_field::*,
};

pub struct ucp_ep;
pub struct ucp_listener;
pub struct ucp_conn_request;
pub type ucp_ep_h = *mut ucp_ep;
pub type ucp_listener_h = *mut ucp_listener;
pub type ucp_conn_request_h = *mut ucp_conn_request;

/// Runs once when an endpoint fails. The endpoint must still be closed.
pub type ucp_err_handler_cb_t =
    Option<unsafe extern "C" fn(arg: *mut c_void, ep: ucp_ep_h, status: ucs_status_t)>;
/// Hands over the endpoint to a client that was accepted without asking.
pub type ucp_listener_accept_callback_t = Option<unsafe extern "C" fn(ep: ucp_ep_h, arg: *mut c_void)>;
/// Hands over a client to pass to `ucp_ep_create` or `ucp_listener_reject`.
pub type ucp_listener_conn_callback_t =
    Option<unsafe extern "C" fn(conn_request: ucp_conn_request_h, arg: *mut c_void)>;

/// Whether the program expects peers to fail. It never changes the choice of transport.
#[repr(C)]
pub enum ucp_err_handling_mode {
    UCP_ERR_HANDLING_MODE_NONE,
    UCP_ERR_HANDLING_MODE_PEER,
    UCP_ERR_HANDLING_MODE_FAILOVER,
}
pub type ucp_err_handling_mode_t = ucp_err_handling_mode;

/// `arg` and the endpoint's `user_data` are one value; `user_data` wins.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_err_handler {
    pub cb: ucp_err_handler_cb_t,
    pub arg: *mut c_void,
}
pub type ucp_err_handler_t = ucp_err_handler;

/// Bits of `ucp_ep_params_t::flags`.
#[repr(C)]
pub enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
}

/// Bits of `ucp_ep_params_t::field_mask`.
#[repr(C)]
pub enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
    UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
    UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
    UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
    UCP_EP_PARAM_FIELD_NAME = 1 << 7,
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
}

/// How to make an endpoint. One of `address`, `sockaddr` and `conn_request` is needed.
#[repr(C)]
pub struct ucp_ep_params {
    pub field_mask: u64,
    pub address: *const ucp_address_t,
    pub err_mode: ucp_err_handling_mode_t,
    pub err_handler: ucp_err_handler_t,
    pub user_data: *mut c_void,
    pub flags: c_uint,
    pub sockaddr: ucs_sock_addr_t,
    pub conn_request: ucp_conn_request_h,
    pub name: *const c_char,
    pub local_sockaddr: ucs_sock_addr_t,
}
pub type ucp_ep_params_t = ucp_ep_params;

/// The flags of `ucp_ep_close_nbx`.
#[repr(C)]
pub enum ucp_ep_close_flags {
    UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
}
pub type ucp_ep_close_flags_t = ucp_ep_close_flags;

/// The modes of `ucp_ep_close_nb`.
#[repr(C)]
pub enum ucp_ep_close_mode {
    UCP_EP_CLOSE_MODE_FORCE,
    UCP_EP_CLOSE_MODE_FLUSH,
}

/// One lane of an endpoint. The names last until it is closed.
#[repr(C)]
pub struct ucp_transport_entry {
    pub transport_name: *const c_char,
    pub device_name: *const c_char,
}
pub type ucp_transport_entry_t = ucp_transport_entry;

/// The caller's room for lanes. `num_entries` comes back as the number filled.
#[repr(C)]
pub struct ucp_transports {
    pub entries: *mut ucp_transport_entry_t,
    pub num_entries: c_uint,
    pub entry_size: usize,
}
pub type ucp_transports_t = ucp_transports;

/// Bits of `ucp_ep_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = 1 << 0,
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
    UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
    UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,
}

/// The answer of `ucp_ep_query`.
#[repr(C)]
pub struct ucp_ep_attr {
    pub field_mask: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub local_sockaddr: sockaddr_storage,
    pub remote_sockaddr: sockaddr_storage,
    pub transports: ucp_transports_t,
    pub user_data: *mut c_void,
}
pub type ucp_ep_attr_t = ucp_ep_attr;

/// Bits of `ucp_ep_evaluate_perf_param_t::field_mask`.
#[repr(C)]
pub enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0,
}
pub type ucp_ep_perf_param_field_t = ucp_ep_perf_param_field;

/// The question of `ucp_ep_evaluate_perf`.
#[repr(C)]
pub struct ucp_ep_evaluate_perf_param {
    pub field_mask: u64,
    pub message_size: usize,
}
pub type ucp_ep_evaluate_perf_param_t = ucp_ep_evaluate_perf_param;

/// Bits of `ucp_ep_evaluate_perf_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0,
}
pub type ucp_ep_perf_attr_field_t = ucp_ep_perf_attr_field;

/// The answer of `ucp_ep_evaluate_perf`, in seconds.
#[repr(C)]
pub struct ucp_ep_evaluate_perf_attr {
    pub field_mask: u64,
    pub estimated_time: f64,
}
pub type ucp_ep_evaluate_perf_attr_t = ucp_ep_evaluate_perf_attr;

/// Accepts every client.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_accept_handler {
    pub cb: ucp_listener_accept_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_listener_accept_handler_t = ucp_listener_accept_handler;

/// Decides on each client.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_conn_handler {
    pub cb: ucp_listener_conn_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_listener_conn_handler_t = ucp_listener_conn_handler;

/// Bits of `ucp_listener_params_t::field_mask`.
#[repr(C)]
pub enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
}

/// How to make a listener: an address, and exactly one of the handlers.
#[repr(C)]
pub struct ucp_listener_params {
    pub field_mask: u64,
    pub sockaddr: ucs_sock_addr_t,
    pub accept_handler: ucp_listener_accept_handler_t,
    pub conn_handler: ucp_listener_conn_handler_t,
}
pub type ucp_listener_params_t = ucp_listener_params;

/// Bits of `ucp_listener_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
}

/// The answer of `ucp_listener_query`.
#[repr(C)]
pub struct ucp_listener_attr {
    pub field_mask: u64,
    pub sockaddr: sockaddr_storage,
}
pub type ucp_listener_attr_t = ucp_listener_attr;

/// Bits of `ucp_conn_request_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1,
}

/// The answer of `ucp_conn_request_query`.
#[repr(C)]
pub struct ucp_conn_request_attr {
    pub field_mask: u64,
    pub client_address: sockaddr_storage,
    pub client_id: u64,
}
pub type ucp_conn_request_attr_t = ucp_conn_request_attr;

/// An endpoint whose stream holds data.
#[repr(C)]
pub struct ucp_stream_poll_ep {
    pub ep: ucp_ep_h,
    pub user_data: *mut c_void,
    pub flags: c_uint,
    pub reserved: [u8; 16],
}
pub type ucp_stream_poll_ep_t = ucp_stream_poll_ep;
