//! What passes between a tool and a process.
//!
//! Each packet from the tool gets exactly one packet back, so the process never has to wait for
//! room to write. A question is JSON. An answer is JSON cut into pieces, each led by [`MORE`] or
//! [`LAST`]; the tool asks for the next piece by sending [`MORE`].

use std::os::fd::{BorrowedFd, OwnedFd};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::Dir;
use crate::identity::Pid;
use crate::{Error, Result};

pub(super) const VERSION: u32 = 1;
pub(super) const MORE: u8 = b'+';
pub(super) const LAST: u8 = b'.';
pub(super) const LONGEST_QUESTION: usize = 8 << 10;
pub(super) const PIECE: usize = 32 << 10;

/// Every version of a question has this field.
#[derive(Deserialize)]
pub(super) struct Versioned {
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Question {
    pub version: u32,
    pub path: String,
    pub action: Action,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    List,
    Read,
    Write(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer {
    Tree(Dir),
    Refused { status: i8, cause: String },
}

pub(super) fn socket() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
        .map_err(|error| Error::os("create a socket for introspection", error))
}

/// The pid at the other end, as we see it, if that process is our user's. It is 0 if we cannot see it.
pub(super) fn own_users_pid(socket: BorrowedFd<'_>) -> Option<Pid> {
    // Not by `rustix`, which has no way to say "pid 0".
    let peer = getsockopt(&socket, PeerCredentials).ok()?;
    let is_ours = peer.uid() == rustix::process::geteuid().as_raw();
    (is_ours && !stands_for_many(peer.uid())).then_some(Pid(peer.pid() as u32))
}

/// In a user namespace, every user without a mapping there appears under one id.
fn stands_for_many(uid: libc::uid_t) -> bool {
    const OVERFLOW_UID: libc::uid_t = 65534;
    let maps_everyone = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    uid == OVERFLOW_UID && !std::fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_everyone)
}
