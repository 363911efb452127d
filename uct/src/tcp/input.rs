//! The receiving half: one buffer serves all connections in turn, and long payloads bypass it.

use rucx_ucs::{Error, Result};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::sys::Control;
use crate::sys::control::peer_gone;
use crate::sys::socket::recv_vectored;
use crate::types::framing::{Deframer, MAX_PREAMBLE};
use crate::types::{BytesMut, Found, MAX_IOV, Packet, PeerToken};

const BUFFER: usize = 128 << 10;

/// With at least this much of a payload to come, it is read straight into its destination.
const DIRECT: usize = 16 << 10;

/// How far to read past the end of a long payload, since another is likely to follow.
const LOOKAHEAD: usize = 4 << 10;

/// One connection's place in its stream.
pub(super) struct Stream {
    deframer: Deframer,
    /// The start of a preamble, kept here while other connections use the buffer.
    stub: [u8; MAX_PREAMBLE],
    stub_len: usize,
    /// Whether its last message was long.
    bulky: bool,
}

impl Default for Stream {
    fn default() -> Stream {
        Stream { deframer: Deframer::default(), stub: [0; MAX_PREAMBLE], stub_len: 0, bulky: false }
    }
}

impl Stream {
    pub fn wants_destination(&self) -> bool {
        self.deframer.owed >= DIRECT
    }
}

/// What a read brought.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Yield {
    Nothing,
    /// All that the socket had.
    All,
    /// As much as was asked for, so there may be more.
    Plenty,
}

/// Bytes read from one connection and not yet delivered.
#[derive(Default)]
pub(super) struct Input {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Input {
    pub fn bytes_held(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn allocate(&mut self) -> Result<()> {
        self.bytes.try_reserve_exact(BUFFER - self.bytes.len())?;
        self.bytes.resize(BUFFER, 0);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub fn clear(&mut self) {
        (self.start, self.end) = (0, 0);
    }

    /// Delivers what the buffer holds, and says how many packets that made. After none, the buffer is empty.
    #[inline(always)]
    pub fn take(&mut self, stream: &mut Stream, peer: PeerToken, out: &mut [Packet]) -> Result<usize> {
        let mut unread = &self.bytes[self.start..self.end];
        let count = stream.deframer.take(&mut unread, peer, out)?;
        self.start = self.end - unread.len();
        match out[..count].last() {
            Some(last) if matches!(last.found, Found::Message | Found::Short) => {
                stream.bulky = last.total >= 2 * DIRECT
            }
            Some(_) => {}
            None => {
                stream.stub[..unread.len()].copy_from_slice(unread);
                stream.stub_len = unread.len();
                self.clear();
            }
        }
        Ok(count)
    }

    /// Reads into the buffer, which must be empty.
    #[inline]
    pub fn fill(&mut self, socket: &Control, stream: &mut Stream) -> Result<Yield> {
        let wanted = if stream.bulky { stream.deframer.owed + LOOKAHEAD } else { BUFFER - MAX_PREAMBLE };
        let room = &mut self.bytes[MAX_PREAMBLE..][..wanted];
        let read = outcome(recv(socket, room, RecvFlags::DONTWAIT).map(|(read, _)| read))?;
        if read > 0 {
            let stub = &stream.stub[..std::mem::take(&mut stream.stub_len)];
            (self.start, self.end) = (MAX_PREAMBLE - stub.len(), MAX_PREAMBLE + read);
            self.bytes[self.start..MAX_PREAMBLE].copy_from_slice(stub);
        }
        Ok(judge(read, wanted))
    }

    /// Reads payload into `parts`, and what follows the payload into the buffer, which must be empty.
    pub fn fill_direct(
        &mut self,
        socket: &Control,
        stream: &mut Stream,
        parts: &[BytesMut<'_>],
    ) -> Result<(usize, Yield)> {
        let parts = &parts[..parts.len().min(MAX_IOV)];
        let mut places = [BytesMut::of(&mut self.bytes[..LOOKAHEAD]); MAX_IOV + 1];
        places[..parts.len()].copy_from_slice(parts);
        let direct = BytesMut::total(parts);
        let places = &places[..parts.len() + usize::from(direct == stream.deframer.owed)];
        let (read, wanted) = (outcome(recv_vectored(socket, places))?, BytesMut::total(places));
        let landed = read.min(direct);
        stream.deframer.owed = stream.deframer.owed.saturating_sub(landed);
        (self.start, self.end) = (0, read - landed);
        Ok((landed, judge(read, wanted)))
    }
}

#[inline]
fn outcome(read: rustix::io::Result<usize>) -> Result<usize> {
    match read {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Ok(0) | Err(Errno::CONNRESET) => Err(peer_gone()),
        Ok(read) => Ok(read),
        Err(error) => Err(Error::os("hear from the peer", error)),
    }
}

fn judge(read: usize, wanted: usize) -> Yield {
    match read {
        0 => Yield::Nothing,
        _ if read < wanted => Yield::All,
        _ => Yield::Plenty,
    }
}
