//! The `ucs_` types that UCP's interface uses.

use std::ffi::{c_ulong, c_void};
use std::ptr;

use libc::{sockaddr, socklen_t};
use rucx_ucs::Status;

pub use {ucs_config_print_flags::*, ucs_memory_type::*, ucs_thread_mode::*};

/// Any byte may come from C, so Rust sees an integer where the header shows [`StatusCode`].
///
/// cbindgen:ignore
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ucs_status_t(pub i8);

impl ucs_status_t {
    pub const OK: Self = Self(StatusCode::UCS_OK as i8);
    pub const IN_PROGRESS: Self = Self(StatusCode::UCS_INPROGRESS as i8);

    /// The status that a returned pointer stands for.
    #[inline]
    pub fn of_pointer(pointer: ucs_status_ptr_t) -> Self {
        let code = pointer.addr() as isize;
        if (StatusCode::UCS_ERR_LAST as isize..=0).contains(&code) {
            Self(code as i8)
        } else {
            Self::IN_PROGRESS
        }
    }

    #[inline]
    pub fn pointer(self) -> ucs_status_ptr_t {
        ptr::without_provenance_mut(self.0 as usize)
    }

    /// The failure that a callback reported. A code that UCX does not define still fails.
    pub fn failure(self) -> Option<Status> {
        (self.0 < 0).then(|| Status::from_code(self.0).unwrap_or(Status::Io))
    }
}

impl From<Status> for ucs_status_t {
    fn from(status: Status) -> Self {
        Self(status as i8)
    }
}

/// NULL (done), an error (`UCS_PTR_IS_ERR`) or a request.
pub type ucs_status_ptr_t = *mut c_void;

/// How a call or a request ended. Errors are negative.
#[repr(i8)]
pub enum StatusCode {
    UCS_OK = 0,
    UCS_INPROGRESS = 1,
    UCS_ERR_NO_MESSAGE = -1,
    UCS_ERR_NO_RESOURCE = -2,
    UCS_ERR_IO_ERROR = -3,
    UCS_ERR_NO_MEMORY = -4,
    UCS_ERR_INVALID_PARAM = -5,
    UCS_ERR_UNREACHABLE = -6,
    UCS_ERR_INVALID_ADDR = -7,
    UCS_ERR_NOT_IMPLEMENTED = -8,
    UCS_ERR_MESSAGE_TRUNCATED = -9,
    UCS_ERR_NO_PROGRESS = -10,
    UCS_ERR_BUFFER_TOO_SMALL = -11,
    UCS_ERR_NO_ELEM = -12,
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    UCS_ERR_NO_DEVICE = -14,
    UCS_ERR_BUSY = -15,
    UCS_ERR_CANCELED = -16,
    UCS_ERR_SHMEM_SEGMENT = -17,
    UCS_ERR_ALREADY_EXISTS = -18,
    UCS_ERR_OUT_OF_RANGE = -19,
    UCS_ERR_TIMED_OUT = -20,
    UCS_ERR_EXCEEDS_LIMIT = -21,
    UCS_ERR_UNSUPPORTED = -22,
    UCS_ERR_REJECTED = -23,
    UCS_ERR_NOT_CONNECTED = -24,
    UCS_ERR_CONNECTION_RESET = -25,
    UCS_ERR_FIRST_LINK_FAILURE = -40,
    UCS_ERR_LAST_LINK_FAILURE = -59,
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    UCS_ERR_ENDPOINT_TIMEOUT = -80,
    UCS_ERR_LAST_ENDPOINT_FAILURE = -89,
    UCS_ERR_LAST = -100,
}

/// Which threads may use a worker: its creator, any one at a time, or many at once.
#[repr(C)]
pub enum ucs_thread_mode {
    UCS_THREAD_MODE_SINGLE,
    UCS_THREAD_MODE_SERIALIZED,
    UCS_THREAD_MODE_MULTI,
    UCS_THREAD_MODE_LAST,
}
pub type ucs_thread_mode_t = ucs_thread_mode;

/// Where a buffer lives.
#[repr(C)]
pub enum ucs_memory_type {
    UCS_MEMORY_TYPE_HOST,
    UCS_MEMORY_TYPE_CUDA,
    UCS_MEMORY_TYPE_CUDA_MANAGED,
    UCS_MEMORY_TYPE_ROCM,
    UCS_MEMORY_TYPE_ROCM_MANAGED,
    UCS_MEMORY_TYPE_RDMA,
    UCS_MEMORY_TYPE_ZE_HOST,
    UCS_MEMORY_TYPE_ZE_DEVICE,
    UCS_MEMORY_TYPE_ZE_MANAGED,
    UCS_MEMORY_TYPE_GAUDI,
    UCS_MEMORY_TYPE_LAST,
}
pub type ucs_memory_type_t = ucs_memory_type;

/// What `ucp_config_print` shows.
#[repr(C)]
pub enum ucs_config_print_flags {
    UCS_CONFIG_PRINT_CONFIG = 1 << 0,
    UCS_CONFIG_PRINT_HEADER = 1 << 1,
    UCS_CONFIG_PRINT_DOC = 1 << 2,
    UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
}
pub type ucs_config_print_flags_t = ucs_config_print_flags;

/// An IPv4 or IPv6 socket address.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucs_sock_addr {
    pub addr: *const sockaddr,
    pub addrlen: socklen_t,
}
pub type ucs_sock_addr_t = ucs_sock_addr;

pub type ucs_cpu_mask_t = c_ulong;

/// A bit for each of 1024 CPUs.
#[repr(C)]
pub struct ucs_cpu_set {
    pub ucs_bits: [ucs_cpu_mask_t; 16],
}
pub type ucs_cpu_set_t = ucs_cpu_set;
