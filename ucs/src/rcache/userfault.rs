//! The few userfaultfd calls that the monitor needs.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::Extent;
use crate::fork::Fd;

const USER_MODE_ONLY: libc::c_int = 1;
const API: u64 = 0xaa;
const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;
const FEATURE_WRITE_PROTECT: u64 = 1;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;
const NUMBER_REGISTER: u32 = 0x00;
const NUMBER_UNREGISTER: u32 = 0x01;
const NUMBER_WRITE_PROTECT: u32 = 0x06;
const NUMBER_API: u32 = 0x3f;
/// The one request of `/dev/userfaultfd`.
const NUMBER_NEW: u32 = 0x00;

/// Pages that are no longer the ones behind their addresses.
#[derive(Clone, Copy)]
pub(super) struct Change {
    pub extent: Extent,
    /// The mapping is gone too, and with it the watch.
    pub unmapped: bool,
}

pub(super) struct Userfault(Fd);

impl Userfault {
    /// One that has been seen to watch a page.
    pub fn open() -> io::Result<Userfault> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        let fd = by_system_call(flags).or_else(|refusal| by_device(flags).map_err(|_| refusal))?;
        let this = Userfault(Fd::new(fd));
        let features = FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP | FEATURE_WRITE_PROTECT;
        this.control(NUMBER_API, [API, features, 0])?;
        this.try_on_a_page().map(|()| this)
    }

    /// Some kernels that lack write protection accept the feature all the same, and refuse each watch.
    fn try_on_a_page(&self) -> io::Result<()> {
        let (len, protection) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses free addresses.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        let page = Extent::new(start.addr(), len);
        let watched = self.watch(page);
        if watched.is_ok() {
            // Unmapping a watched page would wait for a reader of the event, and there is none yet.
            self.ask(libc::_IOR::<[u64; 2]>(API as u32, NUMBER_UNREGISTER), [page.start as u64, len as u64])?;
        }
        // SAFETY: nothing refers to the page.
        unsafe { munmap(start, len) }?;
        watched
    }

    /// Asks for events about `mappings`. Nothing is protected, so no access ever faults; in missing mode one would.
    pub fn watch(&self, mappings: Extent) -> io::Result<()> {
        self.control(NUMBER_REGISTER, [mappings.start as u64, mappings.len as u64, MODE_WRITE_PROTECT, 0])
    }

    /// Whether some thread has changed a watched mapping and its event is still unread.
    ///
    /// The kernel answers that before it looks at the range, so an empty one takes no lock and touches no page.
    pub fn is_changing(&self) -> io::Result<bool> {
        match self.control(NUMBER_WRITE_PROTECT, [0; 3]) {
            Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => Ok(true),
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(error),
            _ => Ok(false),
        }
    }

    /// Sleeps until there is an event. False if the descriptor has been closed behind our back.
    pub fn wait(&self) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        match poll(&mut fds, None) {
            Ok(_) => fds[0].revents() == PollFlags::IN,
            Err(error) => error == Errno::INTR || error == Errno::NOMEM,
        }
    }

    /// Takes one event, which lets the thread that caused it go on. Allocates nothing.
    pub fn read(&self) -> Option<Change> {
        let mut message = [0; 32];
        rustix::io::read(&self.0, &mut message).ok()?;
        let word = |index: usize| u64::from_ne_bytes(message.as_chunks().0[index]) as usize;
        match message[0] {
            EVENT_REMAP => Some(Change { extent: Extent::new(word(1), word(3)), unmapped: true }),
            kind @ (EVENT_UNMAP | EVENT_REMOVE) => {
                Some(Change { extent: Extent::between(word(1), word(2)), unmapped: kind == EVENT_UNMAP })
            }
            _ => None,
        }
    }

    fn control<const WORDS: usize>(&self, number: u32, argument: [u64; WORDS]) -> io::Result<()> {
        self.ask(libc::_IOWR::<[u64; WORDS]>(API as u32, number), argument)
    }

    fn ask<const WORDS: usize>(&self, request: libc::Ioctl, mut argument: [u64; WORDS]) -> io::Result<()> {
        // SAFETY: the request encodes the size of `argument`, and the kernel refuses one that does not match.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn by_system_call(flags: libc::c_int) -> io::Result<OwnedFd> {
    // SAFETY: the call takes only flags, and nothing else owns the descriptor that it makes.
    unsafe { own(libc::syscall(libc::SYS_userfaultfd, flags) as libc::c_int) }
}

/// From Linux 6.1, an administrator can grant this device to a container whose filter refuses the call.
fn by_device(flags: libc::c_int) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/userfaultfd")?;
    // SAFETY: as in `by_system_call`.
    unsafe { own(libc::ioctl(device.as_raw_fd(), libc::_IO(API as u32, NUMBER_NEW), flags as libc::c_ulong)) }
}

/// # Safety
/// `returned` must be a new descriptor, or the negative result of the last call.
unsafe fn own(returned: libc::c_int) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    if returned < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { OwnedFd::from_raw_fd(returned) }) }
}

/// Has `handler` run in the parent after every `fork`.
pub(super) fn after_fork(handler: extern "C" fn()) {
    // SAFETY: `handler` is a safe function, and it runs in the parent, where any code may.
    unsafe { libc::pthread_atfork(None, Some(handler), None) };
}
