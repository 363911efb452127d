//! Using up the descriptors that a user may have in flight.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::Resource;

use crate::confine::limit;

/// Passes a descriptor that nobody reads.
pub fn pass_descriptor(socket: &UnixStream) -> Result<(), Errno> {
    let (stdin, mut space) = (std::io::stdin(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))]);
    let (descriptors, mut extra) = ([stdin.as_fd(); 8], SendAncillaryBuffer::new(&mut space));
    assert!(extra.push(SendAncillaryMessage::ScmRights(&descriptors)));
    sendmsg(socket, &[IoSlice::new(b"x")], &mut extra, SendFlags::DONTWAIT).map(drop)
}

/// A limit that is low enough for the user's other processes not to notice when it is reached.
pub const LOW_LIMIT: usize = 128;

/// Does what peers do that are stopped in the middle of their handshakes, until the result is dropped.
pub fn congest() -> (UnixStream, UnixStream) {
    limit(Resource::Nofile, LOW_LIMIT);
    let pair = UnixStream::pair().unwrap();
    let refusal = std::iter::repeat_with(|| pass_descriptor(&pair.0)).find_map(Result::err);
    assert_eq!(refusal, Some(Errno::TOOMANYREFS));
    pair
}
