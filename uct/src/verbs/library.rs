//! libibverbs and librdmacm, opened at run time so that rucx loads where they are missing.
//!
//! The data path needs neither: it goes through the function pointers in a device's context.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use libc::sockaddr;
use rdma_sys::*;
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status};
use rustix::event::{EventfdFlags, eventfd};

/// Fails unless the libraries could open the few files that they hold at once. Without them libibverbs finds no
/// device, and never looks for its providers again.
pub fn spare_descriptors() -> Result<()> {
    const NEEDED: usize = 4;
    let taken: Result<Vec<_>, _> = (0..NEEDED).map(|_| eventfd(0, EventfdFlags::CLOEXEC)).collect();
    taken.map(drop).map_err(|error| Error::os("look for RDMA devices", error))
}

macro_rules! library {
    ($table:ident, $file:literal, $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        // Holds each signature to the header's. Nothing refers to this, so nothing is linked.
        const _: fn() -> $table = || $table { $($name: rdma_sys::$name,)* };

        impl $table {
            pub fn get() -> Result<&'static $table> {
                static TABLE: OnceLock<$table> = OnceLock::new();
                if let Some(table) = TABLE.get() {
                    return Ok(table);
                }
                // SAFETY: the library's initialisers are sound, it is never closed, and the types are checked above.
                let load = || unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new($file)?);
                    Ok($table { $($name: *library.get(concat!(stringify!($name), "\0").as_bytes())?,)* })
                };
                let missing = |error: libloading::Error| Status::NoDevice.because(format!("{error}; install rdma-core"));
                load().map(|table| TABLE.get_or_init(|| table)).map_err(missing)
            }
        }
    };
}

library! {
    Ibv, "libibverbs.so.1",
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_event_type_str(ibv_event_type) -> *const libc::c_char;
    fn ibv_wc_status_str(ibv_wc_status::Type) -> *const libc::c_char;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

library! {
    Cm, "librdmacm.so.1",
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_event_str(rdma_cm_event_type::Type) -> *const libc::c_char;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space::Type) -> c_int;
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
    fn rdma_get_src_port(*mut rdma_cm_id) -> u16;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_establish(*mut rdma_cm_id) -> c_int;
}

/// An object of either library, destroyed on drop. A forked child leaves it to its parent.
pub struct Owned<T, R = c_int> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> R,
    epoch: Epoch,
}

// SAFETY: both libraries are thread-safe, and their objects belong to no thread.
unsafe impl<T, R> Send for Owned<T, R> {}
// SAFETY: as above.
unsafe impl<T, R> Sync for Owned<T, R> {}

impl<T, R> Owned<T, R> {
    /// Takes what a call has just returned, or its `errno` if that was null.
    ///
    /// # Safety
    /// `object` must be null or the caller's alone, and `destroy` its destructor.
    pub unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> R) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Owned { object, destroy, epoch: Epoch::now() })
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub fn is_inherited(&self) -> bool {
        !self.epoch.is_current()
    }
}

impl<T, R> Drop for Owned<T, R> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the promise made to `new`.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

/// The outcome of a call that returns 0, or else an error number or -1 with `errno`.
#[inline]
pub fn check(returned: c_int, action: &str) -> Result<()> {
    match returned {
        0 => Ok(()),
        1.. => Err(Error::os(action, io::Error::from_raw_os_error(returned))),
        _ => Err(Error::os(action, io::Error::last_os_error())),
    }
}

/// One of the libraries' strings.
///
/// # Safety
/// `text` must end in a zero byte.
pub unsafe fn text(text: *const libc::c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// A library's descriptor, made non-blocking, and closed in a forked child like rucx's own.
pub type Lent = rucx_ucs::fork::Fd<std::os::fd::BorrowedFd<'static>>;

/// # Safety
/// `fd` must stay open until the result is dropped.
pub unsafe fn lend(fd: c_int) -> Result<Lent> {
    // SAFETY: the caller's promise.
    let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) };
    rustix::io::ioctl_fionbio(fd, true)
        .map_err(|error| Error::os("make a descriptor non-blocking", error))?;
    Ok(Lent::new(fd))
}

/// The structures for which all zero bytes are a value: the one that the libraries take as "unset".
pub trait Blank: Sized {
    fn blank() -> Self {
        // SAFETY: this is implemented below only, for structures of integers and raw pointers.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! blank {
    ($($structure:ty),*) => {$(impl Blank for $structure {})*};
}

blank!(ibv_device_attr, ibv_port_attr, ibv_gid, ibv_srq_init_attr, ibv_qp_init_attr, ibv_qp_attr);
blank!(ibv_wc, ibv_sge, ibv_send_wr, ibv_recv_wr, rdma_conn_param);
