//! Room for a descriptor for each peer, in a process whose soft limit is the usual 1,024.
//!
//! That limit is low because `select` takes no higher numbers. So the limit is raised only once it is near, and
//! the peers' sockets then move above those numbers, which leaves the program some that it can select on.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::fork::MAX_DESCRIPTORS;

const SELECTABLE: RawFd = libc::FD_SETSIZE as RawFd;
/// What a connection may need for a moment beside its socket, such as for the segments that it is passed.
const HEADROOM: u64 = 32;

/// Doubles the soft limit, as far as the hard one allows. False if it could not be raised at all.
///
/// Children inherit it, and some try to close every number below it, so it does not go to the hard limit at once.
pub fn raise_limit() -> bool {
    let limit = getrlimit(Resource::Nofile);
    let Some(soft) = limit.current else { return false };
    let most = limit.maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS as u64);
    let raised = soft.max(SELECTABLE as u64).saturating_mul(2).min(most);
    raised > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..limit }).is_ok()
}

/// Calls `open` again for as long as it meets a soft limit that can be raised.
pub fn with_room<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match open() {
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) && raise_limit() => {}
            opened => return opened,
        }
    }
}

/// Gives a new descriptor, which is to last as long as a peer, the number that it will keep.
pub fn place(fd: OwnedFd) -> OwnedFd {
    let is_near_limit =
        |number| getrlimit(Resource::Nofile).current.is_some_and(|soft| number as u64 + HEADROOM >= soft);
    // The kernel gives out the lowest free number, so this one shows how many are taken.
    let is_crowding = (SELECTABLE / 2..SELECTABLE).contains(&fd.as_raw_fd());
    if is_crowding && is_near_limit(SELECTABLE) {
        raise_limit();
    }
    let moved = is_crowding.then(|| with_room(|| Ok(fcntl_dupfd_cloexec(&fd, SELECTABLE)?)).ok());
    let fd = moved.flatten().unwrap_or(fd);
    if is_near_limit(fd.as_raw_fd()) {
        raise_limit();
    }
    fd
}
