//! The receiving half: one buffer serves all connections in turn, and long payloads bypass it.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use rucx_ucs::{Error, Result};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::control::peer_gone;
use crate::framing::{Deframer, MAX_PREAMBLE, take_short};
use crate::{Arrival, Control, Found, MAX_IOV, Span};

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
    pub fn is_between_messages(&self) -> bool {
        self.deframer.owed == 0
    }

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

    /// Delivers the next message or part. After `Nothing` the buffer is empty.
    #[inline]
    pub fn next(&mut self, stream: &mut Stream, arrival: &mut Arrival) -> Result<Found> {
        let mut unread = &self.bytes[self.start..self.end];
        let found = stream.deframer.next(&mut unread, arrival)?;
        self.start = self.end - unread.len();
        match found {
            Found::Message => stream.bulky = arrival.total >= 2 * DIRECT,
            Found::Nothing => {
                stream.stub[..unread.len()].copy_from_slice(unread);
                stream.stub_len = unread.len();
                self.clear();
            }
            _ => {}
        }
        Ok(found)
    }

    /// Takes short messages of `kind`, as many as come next and fit, and says how many. None may be unfinished.
    #[inline(always)]
    pub fn take_shorts(&mut self, kind: u8, into: &mut [(u64, Span)]) -> usize {
        let mut unread = &self.bytes[self.start..self.end];
        let shorts = std::iter::from_fn(|| take_short(&mut unread, kind));
        let count = into.iter_mut().zip(shorts).map(|(place, short)| *place = short).count();
        self.start = self.end - unread.len();
        count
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
    ///
    /// # Safety
    /// `parts` must be writable.
    pub unsafe fn fill_direct(
        &mut self,
        socket: &Control,
        stream: &mut Stream,
        parts: &[Span],
    ) -> Result<(usize, Yield)> {
        let parts = &parts[..parts.len().min(MAX_IOV)];
        let mut places = [Span::of_mut(&mut self.bytes[..LOOKAHEAD]); MAX_IOV + 1];
        places[..parts.len()].copy_from_slice(parts);
        let direct = Span::total(parts);
        let places = &places[..parts.len() + usize::from(direct == stream.deframer.owed)];
        // SAFETY: a span is laid out like an iovec, and each of these is writable.
        let read =
            unsafe { libc::readv(socket.as_fd().as_raw_fd(), places.as_ptr().cast(), places.len() as i32) };
        let failure = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
        let read = outcome(usize::try_from(read).map_err(|_| failure()))?;
        let landed = read.min(direct);
        stream.deframer.owed = stream.deframer.owed.saturating_sub(landed);
        (self.start, self.end) = (0, read - landed);
        Ok((landed, judge(read, Span::total(places))))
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
