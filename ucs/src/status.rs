//! Why an operation failed: a status that programs match on, and a cause that people read.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        /// The kind of a failure. The values are those of UCX's `ucs_status_t`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(i8)]
        #[non_exhaustive]
        pub enum Status {
            $(#[doc = $text] $name = $code,)*
        }

        impl Status {
            /// Every status.
            pub const ALL: &[Status] = &[$(Status::$name),*];

            /// The status as `ucs_status_string` words it.
            pub const fn text(self) -> &'static str {
                match self {
                    $(Status::$name => $text,)*
                }
            }

            const fn without_cause(self) -> &'static Failure {
                match self {
                    $(Status::$name => &Failure { status: Status::$name, cause: None },)*
                }
            }
        }
    };
}

statuses! {
    NoMessage = -1, "No pending message";
    NoResource = -2, "No resources are available to initiate the operation";
    Io = -3, "Input/output error";
    NoMemory = -4, "Out of memory";
    InvalidParam = -5, "Invalid parameter";
    Unreachable = -6, "Destination is unreachable";
    InvalidAddr = -7, "Address not valid";
    NotImplemented = -8, "Function not implemented";
    MessageTruncated = -9, "Message truncated";
    NoProgress = -10, "No progress";
    BufferTooSmall = -11, "Provided buffer is too small";
    NoElem = -12, "No such element";
    SomeConnectsFailed = -13, "Failed to connect some of the requested endpoints";
    NoDevice = -14, "No such device";
    Busy = -15, "Device is busy";
    Canceled = -16, "Request canceled";
    ShmemSegment = -17, "Shared memory error";
    AlreadyExists = -18, "Element already exists";
    OutOfRange = -19, "Index out of range";
    TimedOut = -20, "Operation timed out";
    ExceedsLimit = -21, "User-defined limit was reached";
    Unsupported = -22, "Unsupported operation";
    Rejected = -23, "Operation rejected by remote peer";
    NotConnected = -24, "Endpoint is not connected";
    ConnectionReset = -25, "Connection reset by remote peer";
    EndpointTimeout = -80, "Endpoint timeout";
}

impl Status {
    /// The status with this `ucs_status_t` value.
    pub fn from_code(code: i8) -> Option<Status> {
        Status::ALL.iter().copied().find(|status| *status as i8 == code)
    }

    /// An error of this kind that names its cause.
    #[cold]
    pub fn because(self, cause: impl Into<String>) -> Error {
        let failure = Arc::into_raw(Arc::new(Failure { status: self, cause: Some(cause.into()) }));
        // SAFETY: an `Arc` does not point to null.
        Error(unsafe { NonNull::new_unchecked(failure.cast_mut()) })
    }
}

/// A failure. Cloning is cheap, since one lost peer fails many requests.
// One word, so that results travel in registers: copying a wider one stalls behind a store to a peer's ring.
// With a cause, it holds a count of an `Arc`. Without, it points to a constant: that needs no memory, and threads that
// meet a full queue do not contend for a count.
pub struct Error(NonNull<Failure>);

// SAFETY: it is an `Arc<Failure>` or a `&'static Failure`.
unsafe impl Send for Error {}
// SAFETY: as above.
unsafe impl Sync for Error {}

#[derive(Debug, PartialEq, Eq)]
struct Failure {
    status: Status,
    cause: Option<String>,
}

/// The result of a rucx call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The kind of failure.
    #[inline]
    pub fn status(&self) -> Status {
        self.failure().status
    }

    #[inline]
    fn failure(&self) -> &Failure {
        // SAFETY: it is a constant, or our count keeps it.
        unsafe { self.0.as_ref() }
    }

    /// A failed system call. `action` completes "cannot ...".
    #[cold]
    pub fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Error {
        let error = error.into();
        let (status, remedy) = match error.raw_os_error().unwrap_or(0) {
            libc::EMFILE | libc::ETOOMANYREFS => (Status::ExceedsLimit, "; raise RLIMIT_NOFILE (ulimit -n)"),
            libc::ENOMEM | libc::ENOBUFS => (Status::NoMemory, ""),
            libc::ECONNRESET | libc::EPIPE => (Status::ConnectionReset, ""),
            libc::ETIMEDOUT => (Status::EndpointTimeout, ""),
            libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH => (Status::Unreachable, ""),
            libc::EADDRINUSE => (Status::Busy, ""),
            _ => (Status::Io, ""),
        };
        status.because(format!("cannot {action}: {error}{remedy}"))
    }

    /// The same failure, with `what` was being done put before its cause.
    #[cold]
    pub fn context(&self, what: impl fmt::Display) -> Error {
        self.status().because(format!("{what}: {self}"))
    }
}

impl Clone for Error {
    fn clone(&self) -> Error {
        if self.failure().cause.is_some() {
            // SAFETY: one with a cause came from `Arc::into_raw`, and we hold a count.
            unsafe { Arc::increment_strong_count(self.0.as_ptr()) };
        }
        Error(self.0)
    }
}

impl Drop for Error {
    #[cold]
    fn drop(&mut self) {
        if self.failure().cause.is_some() {
            // SAFETY: as for `clone`.
            unsafe { Arc::decrement_strong_count(self.0.as_ptr()) };
        }
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Error) -> bool {
        self.failure() == other.failure()
    }
}

impl Eq for Error {}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Error").field(self.failure()).finish()
    }
}

impl From<Status> for Error {
    #[cold]
    fn from(status: Status) -> Error {
        Error(status.without_cause().into())
    }
}

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Error {
        Status::NoMemory.into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.failure().cause.as_deref().unwrap_or(self.status().text()))
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clone_outlives_its_error_and_equals_only_its_like() {
        let errors = || [Status::Busy.into(), Status::Io.into(), Status::Busy.because("it is taken")];
        let clones: [Error; 3] = errors().clone();
        assert_eq!(
            clones.each_ref().map(Error::to_string),
            ["Device is busy", "Input/output error", "it is taken"]
        );
        for (index, error) in errors().iter().enumerate() {
            assert_eq!(clones.each_ref().map(|clone| clone == error), [0, 1, 2].map(|other| other == index));
        }
    }
}
