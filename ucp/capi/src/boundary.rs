//! How results, errors and panics leave for C.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

pub use rucx_ucs::end_process;
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;
use crate::convert::invalid;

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

/// Runs the body of an export. C gets only a status, so an error's cause goes to the log. A panic becomes
/// a status too, unless it is under a worker's lock, which ends the process before the panic gets here.
#[inline(always)]
pub fn guard<T: Returned>(body: impl FnOnce() -> Result<T>) -> T {
    let logged = || body().unwrap_or_else(|error| T::failed(report(error)));
    catch_unwind(AssertUnwindSafe(logged)).unwrap_or_else(|_| T::failed(Status::Io.into()))
}

/// Runs an export's commonest case, which has no error to return. A panic does not reach the caller.
#[inline(always)]
pub fn shortcut<T>(body: impl FnOnce() -> T) -> T {
    /// Stands in for `catch_unwind`, which passes its closure and result through memory.
    struct Tripwire;

    impl Drop for Tripwire {
        fn drop(&mut self) {
            end_process("internal error: a worker's state is damaged")
        }
    }

    let tripwire = Tripwire;
    let result = body();
    std::mem::forget(tripwire);
    result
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

/// Refuses a handle that a forked child inherited.
#[inline(always)]
pub fn made_here(epoch: Epoch) -> Result<()> {
    #[cold]
    #[inline(never)]
    fn inherited() -> Error {
        invalid("this handle was made before fork(); a child must make its own context")
    }
    if epoch.is_current() { Ok(()) } else { Err(inherited()) }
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
