//! libibverbs and librdmacm, opened at run time so that rucx loads where they are missing.
//!
//! The data path needs neither: it goes through the function pointers in a device's context.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use libc::sockaddr;
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status};
use rustix::event::{EventfdFlags, eventfd};

use super::abi::*;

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

        impl $table {
            pub fn get() -> Result<&'static $table> {
                static TABLE: OnceLock<$table> = OnceLock::new();
                if let Some(table) = TABLE.get() {
                    return Ok(table);
                }
                // SAFETY: the library's initialisers are sound, it is never closed, and a test holds the types to the header.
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

include!("abi/functions.rs");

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
pub unsafe fn text(text: *const c_char) -> String {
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
