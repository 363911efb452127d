//! The layouts and constants of UCT 1.22's queries. As in [`crate::abi`], a caller's struct is reached only as its
//! mask allows.
#![allow(non_camel_case_types, dead_code, clippy::enum_variant_names)]

use std::ffi::{c_char, c_uint, c_ulong, c_void};

use libc::sockaddr_storage;

use crate::abi::{ucp_config, ucs_cpu_set_t, ucs_sock_addr_t, ucs_status_t};

pub use {
    uct_atomic_op::*, uct_component_attr_field::*, uct_device_type::*, uct_iface_open_mode::*,
    uct_iface_params_field::*, uct_md_attr_field::*,
};

pub const UCT_COMPONENT_NAME_MAX: usize = 16;
pub const UCT_MD_NAME_MAX: usize = 16;
pub const UCT_MD_GLOBAL_ID_MAX: usize = 256;
pub const UCT_TL_NAME_MAX: usize = 10;
pub const UCT_DEVICE_NAME_MAX: usize = 32;

/// cbindgen:ignore
pub type ucs_sys_device_t = u8;
/// cbindgen:ignore
pub const UCS_SYS_DEVICE_ID_UNKNOWN: ucs_sys_device_t = u8::MAX;
/// cbindgen:ignore
pub type ucs_async_context_t = c_void;

pub struct ucs_stats_node;
pub struct uct_ep;

pub type ucs_stats_node_t = ucs_stats_node;
pub type ucs_time_t = c_ulong;
/// cbindgen:ignore
pub struct uct_component;
/// cbindgen:ignore
pub struct uct_md;
/// cbindgen:ignore
pub struct uct_worker;
/// cbindgen:ignore
pub struct uct_iface;

pub type uct_component_h = *mut uct_component;
pub type uct_md_h = *mut uct_md;
pub type uct_worker_h = *mut uct_worker;
pub type uct_iface_h = *mut uct_iface;
pub type uct_ep_h = *mut uct_ep;
pub type uct_md_config_t = ucp_config;
pub type uct_iface_config_t = ucp_config;

/// The function `c + m * x`.
#[repr(C)]
pub struct ucs_linear_func {
    pub c: f64,
    pub m: f64,
}
pub type ucs_linear_func_t = ucs_linear_func;

/// The name of a memory domain.
#[repr(C)]
pub struct uct_md_resource_desc {
    pub md_name: [c_char; UCT_MD_NAME_MAX],
}
pub type uct_md_resource_desc_t = uct_md_resource_desc;

/// Bits of `uct_component_attr_t::field_mask`.
#[repr(C)]
pub enum uct_component_attr_field {
    UCT_COMPONENT_ATTR_FIELD_NAME = 1 << 0,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = 1 << 1,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = 1 << 2,
    UCT_COMPONENT_ATTR_FIELD_FLAGS = 1 << 3,
}

/// Bits of `uct_component_attr_t::flags`. No component has `UCT_COMPONENT_FLAG_CM`.
#[repr(C)]
pub enum uct_component_flags {
    UCT_COMPONENT_FLAG_CM = 1 << 0,
    UCT_COMPONENT_FLAG_RKEY_PTR = 1 << 1,
}

/// What a component is. `md_resources` is the caller's room for `md_resource_count` names.
#[repr(C)]
pub struct uct_component_attr {
    pub field_mask: u64,
    pub name: [c_char; UCT_COMPONENT_NAME_MAX],
    pub md_resource_count: c_uint,
    pub md_resources: *mut uct_md_resource_desc_t,
    pub flags: u64,
}
pub type uct_component_attr_t = uct_component_attr;

/// What a memory domain supports.
#[repr(C)]
pub enum uct_md_flags {
    UCT_MD_FLAG_ALLOC = 1 << 0,
    UCT_MD_FLAG_REG = 1 << 1,
    UCT_MD_FLAG_NEED_MEMH = 1 << 2,
    UCT_MD_FLAG_NEED_RKEY = 1 << 3,
    UCT_MD_FLAG_ADVISE = 1 << 4,
    UCT_MD_FLAG_FIXED = 1 << 5,
    UCT_MD_FLAG_RKEY_PTR = 1 << 6,
    UCT_MD_FLAG_SOCKADDR = 1 << 7,
    UCT_MD_FLAG_INVALIDATE = 1 << 8,
    UCT_MD_FLAG_EXPORTED_MKEY = 1 << 9,
    UCT_MD_FLAG_REG_DMABUF = 1 << 10,
}

/// A domain's limits. `flags` has `UCT_MD_FLAG_*`, and each set of types a bit for each `ucs_memory_type_t`.
#[repr(C)]
pub struct uct_md_cap {
    pub max_alloc: u64,
    pub max_reg: usize,
    pub flags: u64,
    pub reg_mem_types: u64,
    pub detect_mem_types: u64,
    pub alloc_mem_types: u64,
    pub access_mem_types: u64,
}

/// What a memory domain can do. `reg_cost` is the seconds that registering x bytes takes.
#[repr(C)]
pub struct uct_md_attr {
    pub cap: uct_md_cap,
    pub reg_cost: ucs_linear_func_t,
    pub component_name: [c_char; UCT_COMPONENT_NAME_MAX],
    pub rkey_packed_size: usize,
    pub local_cpus: ucs_cpu_set_t,
}
pub type uct_md_attr_t = uct_md_attr;

/// Bits of `uct_md_attr_v2_t::field_mask`.
#[repr(C)]
pub enum uct_md_attr_field {
    UCT_MD_ATTR_FIELD_MAX_ALLOC = 1 << 0,
    UCT_MD_ATTR_FIELD_MAX_REG = 1 << 1,
    UCT_MD_ATTR_FIELD_FLAGS = 1 << 2,
    UCT_MD_ATTR_FIELD_REG_MEM_TYPES = 1 << 3,
    UCT_MD_ATTR_FIELD_REG_NONBLOCK_MEM_TYPES = 1 << 4,
    UCT_MD_ATTR_FIELD_CACHE_MEM_TYPES = 1 << 5,
    UCT_MD_ATTR_FIELD_DETECT_MEM_TYPES = 1 << 6,
    UCT_MD_ATTR_FIELD_ALLOC_MEM_TYPES = 1 << 7,
    UCT_MD_ATTR_FIELD_ACCESS_MEM_TYPES = 1 << 8,
    UCT_MD_ATTR_FIELD_DMABUF_MEM_TYPES = 1 << 9,
    UCT_MD_ATTR_FIELD_REG_COST = 1 << 10,
    UCT_MD_ATTR_FIELD_COMPONENT_NAME = 1 << 11,
    UCT_MD_ATTR_FIELD_RKEY_PACKED_SIZE = 1 << 12,
    UCT_MD_ATTR_FIELD_LOCAL_CPUS = 1 << 13,
    UCT_MD_ATTR_FIELD_EXPORTED_MKEY_PACKED_SIZE = 1 << 14,
    UCT_MD_ATTR_FIELD_GLOBAL_ID = 1 << 15,
    UCT_MD_ATTR_FIELD_REG_ALIGNMENT = 1 << 16,
    UCT_MD_ATTR_FIELD_GVA_MEM_TYPES = 1 << 17,
    UCT_MD_ATTR_FIELD_REQUIRED_MEM_FLAGS = 1 << 18,
}

/// `uct_md_attr_t` with a mask, and with more fields.
#[repr(C)]
pub struct uct_md_attr_v2 {
    pub field_mask: u64,
    pub max_alloc: u64,
    pub max_reg: usize,
    pub flags: u64,
    pub reg_mem_types: u64,
    pub reg_nonblock_mem_types: u64,
    pub cache_mem_types: u64,
    pub gva_mem_types: u64,
    pub detect_mem_types: u64,
    pub alloc_mem_types: u64,
    pub access_mem_types: u64,
    pub dmabuf_mem_types: u64,
    pub reg_cost: ucs_linear_func_t,
    pub component_name: [c_char; UCT_COMPONENT_NAME_MAX],
    pub rkey_packed_size: usize,
    pub local_cpus: ucs_cpu_set_t,
    pub exported_mkey_packed_size: usize,
    pub global_id: [c_char; UCT_MD_GLOBAL_ID_MAX],
    pub reg_alignment: usize,
    pub required_mem_flags: u8,
}
pub type uct_md_attr_v2_t = uct_md_attr_v2;

/// What a transport runs on: a network, shared memory, an accelerator, or its own worker.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum uct_device_type {
    UCT_DEVICE_TYPE_NET,
    UCT_DEVICE_TYPE_SHM,
    UCT_DEVICE_TYPE_ACC,
    UCT_DEVICE_TYPE_SELF,
    UCT_DEVICE_TYPE_LAST,
}
pub type uct_device_type_t = uct_device_type;

/// A transport on one device.
#[repr(C)]
pub struct uct_tl_resource_desc {
    pub tl_name: [c_char; UCT_TL_NAME_MAX],
    pub dev_name: [c_char; UCT_DEVICE_NAME_MAX],
    pub dev_type: uct_device_type_t,
    pub sys_device: ucs_sys_device_t,
}
pub type uct_tl_resource_desc_t = uct_tl_resource_desc;

/// Bits of `uct_iface_params_t::field_mask`.
#[repr(C)]
pub enum uct_iface_params_field {
    UCT_IFACE_PARAM_FIELD_CPU_MASK = 1 << 0,
    UCT_IFACE_PARAM_FIELD_OPEN_MODE = 1 << 1,
    UCT_IFACE_PARAM_FIELD_DEVICE = 1 << 2,
    UCT_IFACE_PARAM_FIELD_SOCKADDR = 1 << 3,
    UCT_IFACE_PARAM_FIELD_STATS_ROOT = 1 << 4,
    UCT_IFACE_PARAM_FIELD_RX_HEADROOM = 1 << 5,
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG = 1 << 6,
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER = 1 << 7,
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_FLAGS = 1 << 8,
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_ARG = 1 << 9,
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_CB = 1 << 10,
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_ARG = 1 << 11,
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_CB = 1 << 12,
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_ARG = 1 << 13,
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_CB = 1 << 14,
    UCT_IFACE_PARAM_FIELD_KEEPALIVE_INTERVAL = 1 << 15,
    UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT = 1 << 16,
    UCT_IFACE_PARAM_FIELD_AM_ALIGN_OFFSET = 1 << 17,
    UCT_IFACE_PARAM_FIELD_FEATURES = 1 << 18,
}

/// Bits of `uct_iface_params_t::open_mode`. Only the first is supported.
#[repr(C)]
pub enum uct_iface_open_mode {
    UCT_IFACE_OPEN_MODE_DEVICE = 1 << 0,
    UCT_IFACE_OPEN_MODE_SOCKADDR_SERVER = 1 << 1,
    UCT_IFACE_OPEN_MODE_SOCKADDR_CLIENT = 1 << 2,
    UCT_IFACE_OPEN_MODE_STUB = 1 << 3,
}

pub type uct_sockaddr_conn_request_callback_t = Option<
    unsafe extern "C" fn(
        iface: uct_iface_h,
        arg: *mut c_void,
        request: *mut c_void,
        data: *const c_void,
        length: usize,
    ),
>;
pub type uct_error_handler_t =
    Option<unsafe extern "C" fn(arg: *mut c_void, ep: uct_ep_h, status: ucs_status_t) -> ucs_status_t>;
pub type uct_tag_unexp_eager_cb_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        flags: c_uint,
        tag: u64,
        immediate: u64,
        context: *mut *mut c_void,
    ) -> ucs_status_t,
>;
pub type uct_tag_unexp_rndv_cb_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        flags: c_uint,
        tag: u64,
        header: *const c_void,
        header_length: c_uint,
        address: u64,
        length: usize,
        key: *const c_void,
    ) -> ucs_status_t,
>;
pub type uct_async_event_cb_t = Option<unsafe extern "C" fn(arg: *mut c_void, flags: c_uint)>;

/// The names in a `uct_tl_resource_desc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct uct_iface_device {
    pub tl_name: *const c_char,
    pub dev_name: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct uct_iface_sockaddr {
    pub listen_sockaddr: ucs_sock_addr_t,
    pub conn_request_arg: *mut c_void,
    pub conn_request_cb: uct_sockaddr_conn_request_callback_t,
    pub cb_flags: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct uct_iface_stub {
    pub status: ucs_status_t,
}

/// What to open, by `open_mode`.
#[repr(C)]
pub union uct_iface_mode {
    pub device: uct_iface_device,
    pub sockaddr: uct_iface_sockaddr,
    pub stub: uct_iface_stub,
}

/// Which interface to open. `open_mode` and `mode.device` are needed, and the rest has no effect.
#[repr(C)]
pub struct uct_iface_params {
    pub field_mask: u64,
    pub cpu_mask: ucs_cpu_set_t,
    pub open_mode: u64,
    pub mode: uct_iface_mode,
    pub stats_root: *mut ucs_stats_node_t,
    pub rx_headroom: usize,
    pub err_handler_arg: *mut c_void,
    pub err_handler: uct_error_handler_t,
    pub err_handler_flags: u32,
    pub eager_arg: *mut c_void,
    pub eager_cb: uct_tag_unexp_eager_cb_t,
    pub rndv_arg: *mut c_void,
    pub rndv_cb: uct_tag_unexp_rndv_cb_t,
    pub async_event_arg: *mut c_void,
    pub async_event_cb: uct_async_event_cb_t,
    pub keepalive_interval: ucs_time_t,
    pub am_alignment: usize,
    pub am_align_offset: usize,
    pub features: u64,
}
pub type uct_iface_params_t = uct_iface_params;

/// Bits of `uct_iface_attr_t::cap.flags`.
pub const UCT_IFACE_FLAG_AM_SHORT: u64 = 1u64 << 0;
pub const UCT_IFACE_FLAG_AM_BCOPY: u64 = 1u64 << 1;
pub const UCT_IFACE_FLAG_AM_ZCOPY: u64 = 1u64 << 2;
pub const UCT_IFACE_FLAG_PENDING: u64 = 1u64 << 3;
pub const UCT_IFACE_FLAG_PUT_SHORT: u64 = 1u64 << 4;
pub const UCT_IFACE_FLAG_PUT_BCOPY: u64 = 1u64 << 5;
pub const UCT_IFACE_FLAG_PUT_ZCOPY: u64 = 1u64 << 6;
pub const UCT_IFACE_FLAG_GET_SHORT: u64 = 1u64 << 8;
pub const UCT_IFACE_FLAG_GET_BCOPY: u64 = 1u64 << 9;
pub const UCT_IFACE_FLAG_GET_ZCOPY: u64 = 1u64 << 10;
pub const UCT_IFACE_FLAG_ATOMIC_CPU: u64 = 1u64 << 30;
pub const UCT_IFACE_FLAG_ATOMIC_DEVICE: u64 = 1u64 << 31;
pub const UCT_IFACE_FLAG_ERRHANDLE_SHORT_BUF: u64 = 1u64 << 32;
pub const UCT_IFACE_FLAG_ERRHANDLE_BCOPY_BUF: u64 = 1u64 << 33;
pub const UCT_IFACE_FLAG_ERRHANDLE_ZCOPY_BUF: u64 = 1u64 << 34;
pub const UCT_IFACE_FLAG_ERRHANDLE_AM_ID: u64 = 1u64 << 35;
pub const UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM: u64 = 1u64 << 36;
pub const UCT_IFACE_FLAG_ERRHANDLE_BCOPY_LEN: u64 = 1u64 << 37;
pub const UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE: u64 = 1u64 << 38;
pub const UCT_IFACE_FLAG_EP_CHECK: u64 = 1u64 << 39;
pub const UCT_IFACE_FLAG_CONNECT_TO_IFACE: u64 = 1u64 << 40;
pub const UCT_IFACE_FLAG_CONNECT_TO_EP: u64 = 1u64 << 41;
pub const UCT_IFACE_FLAG_CONNECT_TO_SOCKADDR: u64 = 1u64 << 42;
pub const UCT_IFACE_FLAG_AM_DUP: u64 = 1u64 << 43;
pub const UCT_IFACE_FLAG_CB_SYNC: u64 = 1u64 << 44;
pub const UCT_IFACE_FLAG_CB_ASYNC: u64 = 1u64 << 45;
pub const UCT_IFACE_FLAG_EP_KEEPALIVE: u64 = 1u64 << 46;
pub const UCT_IFACE_FLAG_PUT_AM_ORDER: u64 = 1u64 << 47;
pub const UCT_IFACE_FLAG_TAG_EAGER_SHORT: u64 = 1u64 << 50;
pub const UCT_IFACE_FLAG_TAG_EAGER_BCOPY: u64 = 1u64 << 51;
pub const UCT_IFACE_FLAG_TAG_EAGER_ZCOPY: u64 = 1u64 << 52;
pub const UCT_IFACE_FLAG_TAG_RNDV_ZCOPY: u64 = 1u64 << 53;
pub const UCT_IFACE_FLAG_INTER_NODE: u64 = 1u64 << 54;
pub const UCT_IFACE_FLAG_DEVICE_EP: u64 = 1u64 << 55;
pub const UCT_IFACE_FLAG_DEVICE_LKEY: u64 = 1u64 << 56;

/// Bits of `uct_iface_attr_t::cap.event_flags`.
pub const UCT_IFACE_FLAG_EVENT_SEND_COMP: u64 = 1u64 << 0;
pub const UCT_IFACE_FLAG_EVENT_RECV: u64 = 1u64 << 1;
pub const UCT_IFACE_FLAG_EVENT_RECV_SIG: u64 = 1u64 << 2;
pub const UCT_IFACE_FLAG_EVENT_FD: u64 = 1u64 << 3;
pub const UCT_IFACE_FLAG_EVENT_ASYNC_CB: u64 = 1u64 << 4;

/// The atomic operations. Each has the bit of its number in `uct_atomic_cap`.
#[repr(C)]
pub enum uct_atomic_op {
    UCT_ATOMIC_OP_ADD,
    UCT_ATOMIC_OP_AND,
    UCT_ATOMIC_OP_OR,
    UCT_ATOMIC_OP_XOR,
    UCT_ATOMIC_OP_SWAP,
    UCT_ATOMIC_OP_CSWAP,
    UCT_ATOMIC_OP_LAST,
}
pub type uct_atomic_op_t = uct_atomic_op;

/// The largest put or get by each method, in bytes. It is 0 for a method that is absent.
#[repr(C)]
pub struct uct_rma_cap {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_iov: usize,
}

/// The same for active messages.
#[repr(C)]
pub struct uct_am_cap {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

#[repr(C)]
pub struct uct_tag_recv_cap {
    pub min_recv: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
    pub max_outstanding: usize,
}

#[repr(C)]
pub struct uct_tag_eager_cap {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
}

#[repr(C)]
pub struct uct_tag_rndv_cap {
    pub max_zcopy: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

/// Tag matching by the device, which no transport has.
#[repr(C)]
pub struct uct_tag_cap {
    pub recv: uct_tag_recv_cap,
    pub eager: uct_tag_eager_cap,
    pub rndv: uct_tag_rndv_cap,
}

/// The atomics of one width that return nothing, and those that return the old value.
#[repr(C)]
pub struct uct_atomic_cap {
    pub op_flags: u64,
    pub fop_flags: u64,
}

/// An interface's operations.
#[repr(C)]
pub struct uct_iface_cap {
    pub put: uct_rma_cap,
    pub get: uct_rma_cap,
    pub am: uct_am_cap,
    pub tag: uct_tag_cap,
    pub atomic32: uct_atomic_cap,
    pub atomic64: uct_atomic_cap,
    pub flags: u64,
    pub event_flags: u64,
}

/// Bytes a second for each process, and for all the machine's processes together.
#[repr(C)]
pub struct uct_ppn_bandwidth {
    pub dedicated: f64,
    pub shared: f64,
}
pub type uct_ppn_bandwidth_t = uct_ppn_bandwidth;

/// What a transport can do for UCP, and what that costs a typical peer. Times are in seconds.
#[repr(C)]
pub struct uct_iface_attr {
    pub cap: uct_iface_cap,
    pub device_addr_len: usize,
    pub iface_addr_len: usize,
    pub ep_addr_len: usize,
    pub max_conn_priv: usize,
    pub listen_sockaddr: sockaddr_storage,
    pub overhead: f64,
    pub bandwidth: uct_ppn_bandwidth_t,
    pub latency: ucs_linear_func_t,
    pub priority: u8,
    pub max_num_eps: usize,
    pub dev_num_paths: c_uint,
    pub ctl_device: ucs_sys_device_t,
}
pub type uct_iface_attr_t = uct_iface_attr;
