//! Showing that this process lives to those that cannot see its pid, as from another container.
//!
//! A beacon is a socket with an abstract name, which the kernel frees as its process ends.

use rucx_ucs::fork::Fd;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

fn with_socket(name: u64, call: fn(&Fd, &SocketAddrUnix) -> Result<(), Errno>) -> Result<Fd, Errno> {
    let address = SocketAddrUnix::new_abstract_name(format!("rucx-alive-{name:x}").as_bytes())?;
    let socket =
        Fd::new(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?);
    call(&socket, &address).map(|()| socket)
}

/// Shows `name` for as long as the result lives. It fails if another process does.
pub(super) fn light(name: u64) -> Result<Fd, Errno> {
    with_socket(name, |socket, address| net::bind(socket, address))
}

/// False only if no process of this network namespace shows `name`.
pub(super) fn is_lit(name: u64) -> bool {
    with_socket(name, |socket, address| net::connect(socket, address)).err() != Some(Errno::CONNREFUSED)
}
