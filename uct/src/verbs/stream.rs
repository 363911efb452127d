//! A reliable stream of bytes over several paths, any of which may die at any time.
//!
//! Each path keeps its frames in order, and is sent each byte at most once, from the oldest that has not been
//! acknowledged. So the receiver needs no buffer for gaps: it only drops what it has had already.

use std::collections::VecDeque;

use rucx_ucs::{Result, Status};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most bytes that are on their way. It bounds what a stopped peer's receive buffers have to take.
const WINDOW: u64 = 256 << 10;
/// A frame starts with this byte. On a socket, a zero between two frames is a wake-up.
const MARK: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct FrameHeader {
    mark: u8,
    len: U32,
    offset: U64,
    received: U64,
}

/// What one path has been given.
#[derive(Default)]
pub struct Path {
    sent: u64,
    pub owes_acknowledgement: bool,
}

#[derive(Default)]
pub struct Stream {
    unacknowledged: VecDeque<u8>,
    acknowledged: u64,
    received: u64,
    /// What has come in order, for the reader to take.
    pub arrived: Vec<u8>,
}

impl Stream {
    pub fn write(&mut self, parts: [&[u8]; 2]) -> Result<()> {
        self.unacknowledged.try_reserve(parts[0].len() + parts[1].len())?;
        parts.into_iter().for_each(|part| self.unacknowledged.extend(part));
        Ok(())
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub fn heard(&self) -> u64 {
        self.acknowledged + self.received
    }

    /// How many bytes have ever been written.
    pub fn end(&self) -> u64 {
        self.acknowledged + self.unacknowledged.len() as u64
    }

    /// Where `path`'s next frame starts, and how much it could carry of the bytes before `until`.
    fn next(&self, path: &Path, until: u64) -> (u64, usize) {
        let start = path.sent.max(self.acknowledged);
        (start, until.min(self.acknowledged + WINDOW).saturating_sub(start) as usize)
    }

    pub fn has_frame(&self, path: &Path, until: u64) -> bool {
        path.owes_acknowledgement || self.next(path, until).1 > 0
    }

    /// Appends `path`'s next frame, which is at most `room` long.
    pub fn frame(&self, path: &mut Path, until: u64, room: usize, out: &mut Vec<u8>) -> Result<()> {
        let (start, len) = self.next(path, until);
        let (skip, len) = ((start - self.acknowledged) as usize, len.min(room - size_of::<FrameHeader>()));
        out.try_reserve(size_of::<FrameHeader>() + len)?;
        let (offset, received) = (start.into(), self.received.into());
        out.extend(FrameHeader { mark: MARK, len: (len as u32).into(), offset, received }.as_bytes());
        let (front, back) = self.unacknowledged.as_slices();
        let clip = |at: usize| (at.min(front.len()), at.saturating_sub(front.len()));
        let (from, to) = (clip(skip), clip(skip + len));
        out.extend_from_slice(&front[from.0..to.0]);
        out.extend_from_slice(&back[from.1..to.1]);
        *path = Path { sent: start + len as u64, owes_acknowledgement: false };
        Ok(())
    }

    /// Takes the whole frames off the front of `bytes`. True if one of them wants an acknowledgement.
    pub fn take(&mut self, bytes: &mut &[u8]) -> Result<bool> {
        let mut has_data = false;
        loop {
            *bytes = &bytes[bytes.iter().take_while(|byte| **byte == 0).count()..];
            let Ok((header, rest)) = FrameHeader::ref_from_prefix(bytes) else { return Ok(has_data) };
            let (len, received) = (header.len.get(), header.received.get());
            if header.mark != MARK || u64::from(len) > WINDOW || received > self.end() {
                return Err(Status::Io.because("the peer sent a malformed frame"));
            }
            let Some((data, rest)) = rest.split_at_checked(len as usize) else { return Ok(has_data) };
            self.unacknowledged.drain(..received.saturating_sub(self.acknowledged) as usize);
            self.acknowledged = self.acknowledged.max(received);
            let known = self.received.checked_sub(header.offset.get());
            if let Some(new) = known.and_then(|known| data.get(known as usize..)) {
                self.arrived.try_reserve(new.len())?;
                self.arrived.extend_from_slice(new);
                self.received += new.len() as u64;
            }
            (*bytes, has_data) = (rest, has_data || len > 0);
        }
    }

    /// Gives back the memory of a burst.
    pub fn trim(&mut self) {
        self.unacknowledged.shrink_to_fit();
        self.arrived.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// One path in both directions, with the bytes that are on it.
    #[derive(Default)]
    struct Wire {
        ends: [Path; 2],
        bytes: [Vec<u8>; 2],
    }

    impl Wire {
        fn send(&mut self, streams: &[Stream; 2], from: usize, room: usize) {
            let (stream, path) = (&streams[from], &mut self.ends[from]);
            if stream.has_frame(path, stream.end()) {
                self.bytes[from].push(0);
                stream.frame(path, stream.end(), room, &mut self.bytes[from]).unwrap();
            }
        }

        fn deliver(&mut self, streams: &mut [Stream; 2], from: usize, most: usize) {
            let len = most.min(self.bytes[from].len());
            let mut bytes = &self.bytes[from][..len];
            self.ends[1 - from].owes_acknowledgement |= streams[1 - from].take(&mut bytes).unwrap();
            let taken = len - bytes.len();
            self.bytes[from].drain(..taken);
        }
    }

    proptest! {
        #[test]
        fn every_byte_arrives_once_and_in_order_whichever_paths_die(
            steps in prop::collection::vec((0..7, 0..3_usize, 0..2_usize, 22..300_usize), 0..200)
        ) {
            let (mut streams, mut wires, mut written) = <([Stream; 2], [Wire; 3], [Vec<u8>; 2])>::default();
            for (step, wire, from, len) in steps {
                match step {
                    0 | 1 => {
                        let bytes: Vec<_> = (written[from].len()..).take(len).map(|at| (at % 251) as u8).collect();
                        streams[from].write([&bytes[..7], &bytes[7..]]).unwrap();
                        written[from].extend(bytes);
                    }
                    2 | 3 => wires[wire].send(&streams, from, len),
                    4 | 5 => wires[wire].deliver(&mut streams, from, len),
                    _ => wires[wire] = Wire::default(),
                }
            }
            for from in [0, 1, 0, 1] {
                wires[0].send(&streams, from, usize::MAX);
                wires[0].deliver(&mut streams, from, usize::MAX);
            }
            for from in [0, 1] {
                prop_assert_eq!(&streams[1 - from].arrived, &written[from]);
                prop_assert_eq!(streams[from].acknowledged(), written[from].len() as u64);
            }
        }
    }

    #[test]
    fn a_frame_that_acknowledges_what_was_never_sent_is_refused() {
        let (mut frame, peer) = (Vec::new(), Stream { received: 1, ..Stream::default() });
        peer.frame(&mut Path::default(), 0, 100, &mut frame).unwrap();
        assert_eq!(Stream::default().take(&mut &frame[..]).unwrap_err().status(), Status::Io);
    }
}
