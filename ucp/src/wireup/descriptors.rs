//! The two limits on descriptors: how many a process may have open, and how many a user may have in flight.
//!
//! A descriptor that is passed is in flight until its receiver reads it, and cannot be taken back. Stopped
//! processes can thus use up the user's share. The way round is to lend: the owner keeps the descriptor open,
//! and the peer opens the same file through `/proc`.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::Arc;

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::Control;
use rustix::fs::{FileType, Mode, OFlags, Stat, fstat, open, stat};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

/// The most that go with one frame.
pub(crate) const MAX_DESCRIPTORS: usize = 16;

/// How many more descriptors the process could open, counted no further than `enough`. It opens none itself, but
/// raises the soft limit if there are too few.
pub(crate) fn count_free(enough: usize) -> usize {
    match count_below_limit(enough) {
        free if free < enough && rucx_ucs::descriptors::raise_limit() => count_below_limit(enough),
        free => free,
    }
}

fn count_below_limit(enough: usize) -> usize {
    const AT_ONCE: i32 = 128;
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
    let (mut end, mut free): (i32, _) = (limit.unwrap_or(i32::MAX), 0);
    // The kernel gives out the lowest numbers first, so the free ones are found soonest from the top.
    while end > 0 && free < enough {
        let mut numbers: [_; AT_ONCE as usize] =
            std::array::from_fn(|at| libc::pollfd { fd: end - 1 - at as i32, events: 0, revents: 0 });
        // SAFETY: the array has that many entries, and asking about a descriptor does nothing to it.
        if unsafe { libc::poll(numbers.as_mut_ptr(), end.min(AT_ONCE) as libc::nfds_t, 0) } < 0 {
            return enough;
        }
        free += numbers.iter().filter(|number| number.revents & libc::POLLNVAL != 0).count();
        end -= AT_ONCE;
    }
    free.min(enough)
}

/// Names a descriptor of its sender's, and the file behind it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Loan {
    number: u32,
    device: u64,
    inode: u64,
}

impl Loan {
    fn is_of(&self, file: &Stat) -> bool {
        (file.st_dev, file.st_ino) == (self.device, self.inode)
            && FileType::from_raw_mode(file.st_mode) == FileType::RegularFile
    }
}

/// The descriptors must stay open until the peer has answered.
pub(crate) fn lend(descriptors: &[Arc<Fd>]) -> Result<Vec<Loan>> {
    let lend = |fd: &Arc<Fd>| {
        let file = fstat(fd).map_err(|error| Error::os("examine a shared segment", error))?;
        Ok(Loan { number: fd.as_raw_fd() as u32, device: file.st_dev, inode: file.st_ino })
    };
    descriptors.iter().map(lend).collect()
}

/// Opens what the process behind `control` has lent. `Status::NoProgress` means that it must pass them instead.
pub(crate) fn borrow(control: &Control, loans: &[Loan]) -> Result<Vec<Arc<Fd>>> {
    let hidden = |why: &dyn std::fmt::Display| {
        Status::NoProgress.because(format!("cannot open the peer's segments through /proc: {why}"))
    };
    if loans.len() > MAX_DESCRIPTORS {
        return Err(Status::InvalidParam.because("the peer lends too many descriptors"));
    }
    let pid = control.credentials()?.pid.ok_or_else(|| hidden(&"it is in another pid namespace"))?;
    let borrow = |loan: &Loan| {
        let path = format!("/proc/{}/fd/{}", pid.0, loan.number);
        // This `/proc` may be another namespace's, where the number means another process.
        let check = |file: Stat| loan.is_of(&file).then_some(()).ok_or(Errno::STALE);
        stat(&path).and_then(check)?;
        let fd = open(&path, OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY, Mode::empty())?;
        fstat(&fd).and_then(check).map(|()| Arc::new(Fd::new(fd)))
    };
    loans.iter().map(borrow).collect::<Result<_, Errno>>().map_err(|error| hidden(&error))
}
