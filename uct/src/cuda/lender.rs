//! Giving another process the chunks that it is to map.
//!
//! A chunk travels as a descriptor, which fits in no message or key. So a thread answers requests on a socket. Unlike
//! `pidfd_getfd`, that needs neither the right to trace the owner nor its pid namespace. Nothing is kept between requests.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use rucx_ucs::fork::{Fd, PerProcess};
use rucx_ucs::rcache::Extent;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result, Status, identity, service};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::chunks::Chunks;
use super::context::Gpu;
use super::driver::{BufferId, Chunk, ChunkHandle, Driver, HandleTypes};
use super::reservation::Shareable;

/// An answer has so many chunks if there are as many, since each request costs the owner a look at all of them.
const FEWEST: usize = 16;
/// Both processes need this many descriptors free.
const MOST: usize = 32;

static PROCESS: PerProcess<Result<ProcessId>> = PerProcess::new(|| identity::random().map(ProcessId));
static IS_LENDING: PerProcess<Mutex<bool>> = PerProcess::new(Mutex::default);

/// Tells a process from all others. Buffer ids are unique only within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProcessId(pub u64);

impl ProcessId {
    pub fn ours() -> Result<ProcessId> {
        PROCESS.get().clone()
    }

    fn address(self) -> Result<SocketAddrUnix, Errno> {
        SocketAddrUnix::new_abstract_name(format!("rucx-gpu-{:016x}", self.0).as_bytes())
    }
}

/// The id and the extent of an export's chunks, and the part that is wanted.
type Question = [u64; 5];

/// One chunk of an answer. An answer with none is a refusal.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Lent {
    start: u64,
    len: u64,
    /// Otherwise it is the next of the descriptors.
    is_fabric: u64,
    fabric: [u8; 64],
}

fn socket(flags: SocketFlags, address: &SocketAddrUnix) -> Result<Fd, Errno> {
    let socket = Fd::new(net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        flags | SocketFlags::CLOEXEC,
        None,
    )?);
    net::bind(&socket, address).map(|()| socket)
}

/// Answers requests from now until the process ends.
pub(super) fn start(driver: &'static Driver) -> Result<()> {
    let mut is_lending = IS_LENDING.get().lock();
    if !*is_lending {
        let socket = ProcessId::ours()?.address().and_then(|ours| socket(SocketFlags::empty(), &ours));
        let socket =
            socket.and_then(|socket| net::sockopt::set_socket_passcred(&socket, true).map(|()| socket));
        let socket = socket.map_err(|error| Error::os("open a socket to share a GPU's memory", error))?;
        // Not the service thread, since the driver may keep it waiting.
        service::spawn("rucx-gpu-share", move || {
            while serve(driver, &socket).is_none_or(|error| error == Errno::INTR) {}
        })
        .map_err(|error| Error::os("start a thread to share a GPU's memory", error))?;
        *is_lending = true;
    }
    Ok(())
}

/// Waits for a request, and says whether our own user sent it. Any user may write to an abstract socket.
fn is_next_from_our_user(socket: &Fd) -> Result<bool, Errno> {
    /// It has no room for descriptors, so none is received.
    #[repr(C)]
    struct Credentials(libc::cmsghdr, libc::ucred);

    // SAFETY: both are plain data, of which zero is a value.
    let (mut extra, mut message): (Credentials, libc::msghdr) = unsafe { mem::zeroed() };
    (message.msg_control, message.msg_controllen) =
        (ptr::from_mut(&mut extra).cast(), size_of::<Credentials>() as _);
    // SAFETY: it writes only those two. rustix cannot represent the pid 0 of another namespace.
    if unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut message, libc::MSG_PEEK) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let Credentials(header, sender) = extra;
    Ok((header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_CREDENTIALS)
        && sender.uid == rustix::process::geteuid().as_raw())
}

/// Answers one request, or says why the socket gives none.
fn serve(driver: &'static Driver, socket: &Fd) -> Option<Errno> {
    let is_allowed = match is_next_from_our_user(socket) {
        Ok(is_allowed) => is_allowed,
        Err(error) => return Some(error),
    };
    let mut question = Question::default();
    let asker = match net::recvfrom(socket, question.as_mut_bytes(), RecvFlags::empty()) {
        Ok((_, _, asker)) => asker?,
        Err(error) => return Some(error),
    };
    let answer = |chunks: &[(Extent, Shareable)]| {
        let (mut list, mut descriptors) = (Vec::new(), Vec::new());
        for (extent, chunk) in chunks {
            let mut lent = Lent { start: extent.start as u64, len: extent.len as u64, ..Lent::new_zeroed() };
            match chunk {
                Shareable::Descriptor(fd) => descriptors.push(fd.as_fd()),
                Shareable::Fabric(bytes) => (lent.is_fabric, lent.fabric) = (1, *bytes),
            }
            list.push(lent);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            extra.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        net::sendmsg_addr(socket, &asker, &[IoSlice::new(list.as_bytes())], &mut extra, SendFlags::DONTWAIT)
    };
    let chunks = match is_allowed {
        true => lend(driver, question),
        false => Err(Status::Unreachable.because("another user asked for it")),
    };
    let chunks = chunks.inspect_err(|error| rucx_ucs::debug!("lending no GPU memory: {error}"));
    if !chunks.is_ok_and(|chunks| answer(&chunks).is_ok()) {
        let _ = answer(&[]);
    }
    None
}

fn lend(
    driver: &'static Driver,
    [id, start, len, from, wanted]: Question,
) -> Result<Vec<(Extent, Shareable)>> {
    let all = Chunks::of(driver, Extent::new(start as usize, len as usize))?;
    if all.id() != BufferId(id) {
        return Err(Status::InvalidAddr.because("the memory that was asked for has been freed"));
    }
    let wanted = Extent::new(from as usize, wanted as usize);
    let rest = all.each().skip_while(|chunk| chunk.extent.end() <= wanted.start).take(MOST).enumerate();
    rest.take_while(|(count, chunk)| *count < FEWEST || chunk.extent.overlaps(wanted))
        .map(|(_, chunk)| Ok((chunk.extent, export(driver, chunk)?)))
        .collect()
}

fn export(driver: &'static Driver, chunk: &Chunk) -> Result<Shareable> {
    // A fabric handle also needs the two processes to share an IMEX channel.
    let is_descriptor = chunk.handles.contains(HandleTypes::DESCRIPTOR);
    let (mut handle, mut fd, mut fabric) = (ChunkHandle::default(), -1, [0u8; 64]);
    let (place, kind) = match is_descriptor {
        true => (ptr::from_mut(&mut fd).cast(), HandleTypes::DESCRIPTOR),
        false => (fabric.as_mut_ptr().cast(), HandleTypes::FABRIC),
    };
    Gpu::primary(driver, chunk.ordinal)?.run("share a GPU's memory", |driver| {
        driver.retain_chunk(chunk.extent.start, &mut handle).then(|| {
            // SAFETY: the place has room for this kind of handle.
            let code = unsafe { (driver.export_chunk)(place, handle, kind, 0) };
            let _ = driver.release_chunk(handle);
            code
        })
    })?;
    Ok(match is_descriptor {
        // SAFETY: the driver has just opened it for us.
        true => Shareable::Descriptor(unsafe { OwnedFd::from_raw_fd(fd) }),
        false => Shareable::Fabric(fabric),
    })
}

/// A request to another process. It never waits.
pub(super) struct Request {
    socket: Fd,
    /// Until the owner's socket has had room for it.
    unsent: Option<Question>,
}

impl Request {
    /// For the chunks from the start of `wanted` on, among those of an export.
    pub fn new(owner: ProcessId, id: BufferId, all: Extent, wanted: Extent) -> Result<Request> {
        let socket = socket(SocketFlags::NONBLOCK, &SocketAddrUnix::new_unnamed())
            .and_then(|socket| net::connect(&socket, &owner.address()?).map(|()| socket))
            .map_err(|error| Error::os("reach the owner of a GPU's memory", error))?;
        Ok(Request {
            socket,
            unsent: Some([id.0, all.start as u64, all.len as u64, wanted.start as u64, wanted.len as u64]),
        })
    }

    /// The chunks and where their owner has them, once they have come.
    pub fn poll(&mut self) -> Result<Option<Vec<(Extent, Shareable)>>> {
        let mut list = [Lent::new_zeroed(); MOST];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let sent = self
            .unsent
            .map_or(Ok(0), |question| net::send(&self.socket, question.as_bytes(), SendFlags::NOSIGNAL));
        let answer = sent.and_then(|_| {
            self.unsent = None;
            net::recvmsg(
                &self.socket,
                &mut [IoSliceMut::new(list.as_mut_bytes())],
                &mut extra,
                RecvFlags::CMSG_CLOEXEC,
            )
        });
        let count = match answer {
            Ok(answer) => answer.bytes / size_of::<Lent>(),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(error) => return Err(Error::os("ask for a peer's GPU memory", error)),
        };
        if count == 0 {
            return Err(Status::Unreachable.because("the owner of the GPU's memory could not share it"));
        }
        let rights = |item| if let RecvAncillaryMessage::ScmRights(fds) = item { Some(fds) } else { None };
        let mut descriptors = extra.drain().filter_map(rights).flatten();
        let chunks = list.iter().take(count).map(|lent| {
            let chunk = match lent.is_fabric {
                0 => Shareable::Descriptor(descriptors.next()?),
                _ => Shareable::Fabric(lent.fabric),
            };
            Some((Extent::new(lent.start as usize, lent.len as usize), chunk))
        });
        let lost =
            || Status::NoResource.because("no descriptor is free for a peer's GPU memory; raise ulimit -n");
        chunks.collect::<Option<_>>().map(Some).ok_or_else(lost)
    }
}
