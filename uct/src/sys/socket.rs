//! The socket calls that no crate wraps. Most tell a partition from a peer that is merely stopped.
//!
//! Only the peer's kernel is judged, by whether it answers probes and retransmissions. A heartbeat
//! would condemn a stopped process, and `TCP_USER_TIMEOUT` one that is not reading.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rucx_ucs::config::Setting;
use rucx_ucs::cost::Seconds;
use socket2::{SockRef, TcpKeepalive};

use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::types::{Bytes, BytesMut};

pub(crate) static PARTITION_TIMEOUT: Setting<Seconds> = Setting::new(
    "TCP_PARTITION_TIMEOUT",
    "30s",
    "How long a peer's kernel may leave our packets unanswered before the peer counts as lost.",
);

/// Caps the back-off of retransmissions and window probes. Linux has it from 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// For TCP sockets that the layers above keep for themselves.
/// Has the kernel fail an idle connection after `timeout` of silence.
pub fn keep_alive(control: &impl AsFd, timeout: Duration) {
    // A healthy peer answers the first probe. The others come close together, so that an outage which ends shortly
    // before the timeout is still found to have ended.
    let part = |parts: u32| (timeout / parts).as_secs().clamp(1, i16::MAX as u64);
    let (idle, pause) = (part(5), part(30));
    let count = (timeout.as_secs().saturating_sub(idle) / pause).clamp(4, 127) as u32;
    let (idle, pause) = (Duration::from_secs(idle), Duration::from_secs(pause));
    let probes = TcpKeepalive::new().with_time(idle).with_interval(pause).with_retries(count);
    let _ = SockRef::from(control).set_tcp_keepalive(&probes);
    // A handshake may have set it.
    let _ = SockRef::from(control).set_tcp_user_timeout(None);
    // With a lower cap, the kernel would spend its 15 retransmissions before the timeout.
    let cap = (timeout / 10).as_millis().clamp(1000, 120_000) as libc::c_int;
    // SAFETY: the kernel reads one int. An older kernel refuses the option, and probes less often.
    unsafe {
        libc::setsockopt(
            control.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            TCP_RTO_MAX_MS,
            (&raw const cap).cast(),
            4,
        )
    };
}

/// How many of our bytes the peer's kernel has not acknowledged. The request is also known as SIOCOUTQ.
pub(crate) fn unacknowledged(control: &impl AsFd) -> usize {
    queued(control, libc::TIOCOUTQ)
}

/// How many our kernel has not even sent.
pub(crate) fn unsent(control: &impl AsFd) -> usize {
    queued(control, libc::SIOCOUTQNSD)
}

fn queued(control: &impl AsFd, request: libc::Ioctl) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests write one int.
    unsafe { libc::ioctl(control.as_fd().as_raw_fd(), request, &mut bytes) };
    bytes as usize
}

/// Whether this kernel lets [`keep_alive`] cap the pauses between its tries.
pub(super) fn caps_pauses(control: &impl AsFd) -> bool {
    let (fd, mut cap, mut len) = (control.as_fd().as_raw_fd(), 0 as libc::c_int, 4);
    // SAFETY: the kernel writes at most one int.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw mut cap).cast(), &mut len) == 0 }
}

/// Whether the peer's kernel has ignored us for `timeout`. Keep-alive does not run while data waits.
pub fn is_partitioned(control: &impl AsFd, timeout: Duration) -> bool {
    silence(control).is_some_and(|silence| silence >= timeout)
}

/// How long ago the peer's kernel last answered, if it has been ignoring us since.
pub(super) fn silence(control: &impl AsFd) -> Option<Duration> {
    // SAFETY: the struct is plain integers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        let fd = control.as_fd().as_raw_fd();
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    };
    // One may simply be on its way.
    let unanswered = info.tcpi_retransmits.max(info.tcpi_probes) >= 2;
    unanswered.then(|| Duration::from_millis(info.tcpi_last_ack_recv.into()))
}

/// Sends `parts`, which need not hold still, and says how many bytes the kernel took.
pub(crate) fn send_vectored(
    socket: &impl AsFd,
    parts: &[Bytes<'_>],
    flags: SendFlags,
) -> Result<usize, Errno> {
    // SAFETY: zeros make an empty header, a span is laid out like an iovec, and each of these is readable.
    outcome(unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (parts.as_ptr().cast_mut().cast(), parts.len() as _);
        // Past the C library, whose call is a point where a thread may be cancelled.
        libc::syscall(libc::SYS_sendmsg, socket.as_fd().as_raw_fd(), &raw const header, flags.bits()) as isize
    })
}

/// Reads into `parts`, and says how many bytes came.
pub(crate) fn recv_vectored(socket: &impl AsFd, parts: &[BytesMut<'_>]) -> Result<usize, Errno> {
    // SAFETY: a span is laid out like an iovec, and each of these is writable.
    outcome(unsafe { libc::readv(socket.as_fd().as_raw_fd(), parts.as_ptr().cast(), parts.len() as i32) })
}

fn outcome(returned: isize) -> Result<usize, Errno> {
    let failure = |_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(returned).map_err(failure)
}
