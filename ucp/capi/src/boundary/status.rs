//! How results, errors and panics leave for C.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

pub use rucx_ucs::end_process;
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;

/// What an export returns.
pub trait Returned {
    fn failed(status: ucs_status_t) -> Self;
}

impl Returned for ucs_status_t {
    fn failed(status: ucs_status_t) -> Self {
        status
    }
}

impl Returned for *mut c_void {
    fn failed(status: ucs_status_t) -> Self {
        status.pointer()
    }
}

impl Returned for ucp_tag_message_h {
    fn failed(_: ucs_status_t) -> Self {
        ptr::null_mut()
    }
}

impl Returned for isize {
    fn failed(status: ucs_status_t) -> Self {
        status.0.into()
    }
}

impl Returned for () {
    fn failed(_: ucs_status_t) {}
}

/// Runs the body of an export that moves no data. C gets only a status, so an error's cause goes to the log. A panic
/// becomes a status too, unless it is under a worker's lock, which ends the process before the panic gets here.
#[inline(always)]
pub fn guard<T: Returned>(body: impl FnOnce() -> Result<T>) -> T {
    let logged = || body().unwrap_or_else(|error| T::failed(report(error)));
    catch_unwind(AssertUnwindSafe(logged)).unwrap_or_else(|_| T::failed(Status::Io.into()))
}

/// [`guard`], for an export that returns nothing but a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    guard(|| body().map(|()| ucs_status_t::OK))
}

/// Logs an error's cause. What programs expect and handle stays out of the default log.
#[cold]
#[inline(never)]
pub fn report(error: Error) -> ucs_status_t {
    use Status::*;
    match error.status() {
        Canceled | MessageTruncated | NoResource => {}
        ConnectionReset | EndpointTimeout | NotConnected | Rejected => rucx_ucs::info!("{error}"),
        _ => rucx_ucs::error!("{error}"),
    }
    error.status().into()
}

#[cold]
pub fn invalid(cause: impl Into<String>) -> Error {
    Status::InvalidParam.because(cause)
}

#[cold]
#[inline(never)]
pub fn inherited() -> Error {
    invalid("this handle was made before fork(); a child must make its own context")
}

/// Refuses a handle that a forked child inherited.
#[inline(always)]
pub fn made_here(epoch: Epoch) -> Result<()> {
    if epoch.is_current() { Ok(()) } else { Err(inherited()) }
}

#[cold]
#[inline(never)]
pub fn null(what: &str) -> Error {
    invalid(format!("{what} is NULL"))
}

/// Refuses a null pointer by name.
#[inline(always)]
pub fn non_null<T>(pointer: *const T, what: &str) -> Result<()> {
    if pointer.is_null() { Err(null(what)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_leaves_an_export_as_a_status() {
        assert_eq!(status(|| panic!("a fault of ours")).failure(), Some(Status::Io));
        let request: ucs_status_ptr_t = guard(|| panic!("a fault of ours"));
        assert_eq!(ucs_status_t::of_pointer(request).failure(), Some(Status::Io));
    }
}
