//! Mapped memory, remote keys and datatypes.

use std::ffi::{c_uint, c_void};

use super::{ucs_memory_type_t, ucs_status_t};

pub use {
    ucp_datatype_attr_field::*, ucp_dt_local_sgl_field::*, ucp_dt_remote_sgl_field::*, ucp_dt_type::*,
    ucp_mem_advice::*, ucp_mem_advise_params_field::*, ucp_mem_attr_field::*, ucp_mem_map_flags::*,
    ucp_mem_map_params_field::*, ucp_mem_map_prot::*, ucp_memh_pack_flags::*, ucp_memh_pack_params_field::*,
};

pub struct ucp_mem;
pub struct ucp_rkey;
pub type ucp_mem_h = *mut ucp_mem;
pub type ucp_rkey_h = *mut ucp_rkey;

/// Bits of `ucp_mem_map_params_t::flags`.
#[repr(C)]
pub enum ucp_mem_map_flags {
    UCP_MEM_MAP_NONBLOCK = 1 << 0,
    UCP_MEM_MAP_ALLOCATE = 1 << 1,
    UCP_MEM_MAP_FIXED = 1 << 2,
    UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
    UCP_MEM_MAP_LOCK = 1 << 4,
}

/// Bits of `ucp_mem_map_params_t::prot`. Atomics need both remote rights.
#[repr(C)]
pub enum ucp_mem_map_prot {
    UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
    UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
    UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
    UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
}

/// Bits of `ucp_mem_map_params_t::field_mask`.
#[repr(C)]
pub enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
    UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5,
}

/// What to map or allocate. `length` is needed.
#[repr(C)]
pub struct ucp_mem_map_params {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub flags: c_uint,
    pub prot: c_uint,
    pub memory_type: ucs_memory_type_t,
    pub exported_memh_buffer: *const c_void,
}
pub type ucp_mem_map_params_t = ucp_mem_map_params;

/// Bits of `ucp_mem_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2,
}

/// The answer of `ucp_mem_query`.
#[repr(C)]
pub struct ucp_mem_attr {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub mem_type: ucs_memory_type_t,
}
pub type ucp_mem_attr_t = ucp_mem_attr;

/// How memory is about to be used.
#[repr(C)]
pub enum ucp_mem_advice {
    UCP_MADV_NORMAL,
    UCP_MADV_WILLNEED,
}
pub type ucp_mem_advice_t = ucp_mem_advice;

/// Bits of `ucp_mem_advise_params_t::field_mask`.
#[repr(C)]
pub enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2,
}

/// Advice on a part of a region. All fields are needed.
#[repr(C)]
pub struct ucp_mem_advise_params {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub advice: ucp_mem_advice_t,
}
pub type ucp_mem_advise_params_t = ucp_mem_advise_params;

/// Bits of `ucp_memh_pack_params_t::flags`.
#[repr(C)]
pub enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0,
}

/// Bits of `ucp_memh_pack_params_t::field_mask`.
#[repr(C)]
pub enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0,
}

/// How to pack a key.
#[repr(C)]
pub struct ucp_memh_pack_params {
    pub field_mask: u64,
    pub flags: u64,
}
pub type ucp_memh_pack_params_t = ucp_memh_pack_params;

/// Has no fields yet.
#[repr(C)]
pub struct ucp_memh_buffer_release_params {
    pub field_mask: u64,
}
pub type ucp_memh_buffer_release_params_t = ucp_memh_buffer_release_params;

/// Has no fields yet; the mask must be 0.
#[repr(C)]
pub struct ucp_rkey_compare_params {
    pub field_mask: u64,
}
pub type ucp_rkey_compare_params_t = ucp_rkey_compare_params;

/// A class in the low bits, and above them an element size or a generic type.
pub type ucp_datatype_t = u64;
pub const UCP_DATATYPE_SHIFT: u64 = 3;
pub const UCP_DATATYPE_CLASS_MASK: u64 = 7;

/// The classes of datatype.
#[repr(C)]
pub enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1,
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,
}

/// One piece of a scattered buffer.
#[repr(C)]
pub struct ucp_dt_iov {
    pub buffer: *mut c_void,
    pub length: usize,
}
pub type ucp_dt_iov_t = ucp_dt_iov;

/// Bits of `ucp_dt_local_sgl_t::field_mask`.
#[repr(C)]
pub enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4,
}

/// The sources of a many-part put: `counts[i]` blocks of `lengths[i]` bytes, `strides[i]` apart.
#[repr(C)]
pub struct ucp_dt_local_sgl {
    pub field_mask: u64,
    pub buffers: *const *mut c_void,
    pub lengths: *const usize,
    pub memhs: *const ucp_mem_h,
    pub counts: *const usize,
    pub strides: *const usize,
}
pub type ucp_dt_local_sgl_t = ucp_dt_local_sgl;

/// Bits of `ucp_dt_remote_sgl_t::field_mask`.
#[repr(C)]
pub enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2,
}

/// The targets of a many-part put.
#[repr(C)]
pub struct ucp_dt_remote_sgl {
    pub field_mask: u64,
    pub remote_addrs: *const u64,
    pub lengths: *const usize,
    pub rkeys: *const ucp_rkey_h,
}
pub type ucp_dt_remote_sgl_t = ucp_dt_remote_sgl;

/// A datatype that packs itself. Offsets come in order, and `finish` follows each start exactly once.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_generic_dt_ops {
    pub start_pack: Option<
        unsafe extern "C" fn(context: *mut c_void, buffer: *const c_void, count: usize) -> *mut c_void,
    >,
    pub start_unpack:
        Option<unsafe extern "C" fn(context: *mut c_void, buffer: *mut c_void, count: usize) -> *mut c_void>,
    pub packed_size: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
    pub pack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            dest: *mut c_void,
            max_length: usize,
        ) -> usize,
    >,
    pub unpack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            src: *const c_void,
            length: usize,
        ) -> ucs_status_t,
    >,
    pub finish: Option<unsafe extern "C" fn(state: *mut c_void)>,
}
pub type ucp_generic_dt_ops_t = ucp_generic_dt_ops;

/// Bits of `ucp_datatype_attr_t::field_mask`.
#[repr(C)]
pub enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
    UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
    UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,
}

/// The question (`buffer`, `count`) and the answer of `ucp_dt_query`.
#[repr(C)]
pub struct ucp_datatype_attr {
    pub field_mask: u64,
    pub packed_size: usize,
    pub buffer: *const c_void,
    pub count: usize,
}
pub type ucp_datatype_attr_t = ucp_datatype_attr;
