//! What the two ends of a rail tell each other when its queue pairs cannot.

use rucx_ucs::{Result, Status};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::packets::Count;
use crate::types::{RailIndex, RemoteAddress, Seq, Target};

/// The most bytes of a transfer in one record.
pub const CHUNK: usize = 128 << 10;
/// The longest payload, which is the longest segment.
const MAX_PAYLOAD: usize = 1 << 20;

/// The end of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Halt {
    /// How many sends have been taken in all.
    pub received: Seq,
    /// How many packets the device says that this queue pair has taken.
    pub taken: Option<Count>,
    /// Whether it was the device that stopped it.
    pub has_failed: bool,
    /// Whether it was only given up, so that no other is made until one is [`Record::Wanted`].
    pub was_idle: bool,
}

impl Halt {
    fn encode(self) -> (u32, [u64; 2]) {
        let flags = u32::from(self.was_idle) | u32::from(self.has_failed) << 1;
        (flags, [self.received.0, self.taken.map_or(u64::MAX, |count| count.get().into())])
    }

    fn decode(flags: u32, [received, taken]: [u64; 2]) -> Halt {
        let taken = u32::try_from(taken).ok().map(|taken| Count::between(0, taken));
        Halt { received: Seq(received), taken, has_failed: flags & 2 != 0, was_idle: flags & 1 != 0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    /// Asks whether the peer is there, and making progress.
    Ask,
    Answer,
    Halted(Halt),
    Wanted,
    /// Asks whether the queue pair may be given up. Answered by one of the two below.
    AskToYield,
    /// It is idle, and is given no more requests.
    Yields,
    Keeps,
    /// The address of a new queue pair. The dialer's comes first, and the acceptor has connected its own.
    Offer(Vec<u8>),
    /// The dialer's has reached the acceptor's.
    Proven,
    /// The rail has been closed.
    Ended,
    /// A segment. Answered by `Taken`.
    Send {
        credits: u32,
        bytes: Vec<u8>,
    },
    Taken {
        received: Seq,
    },
    /// A part of a transfer. Answered by one of the three below.
    Write {
        at: Target,
        bytes: Vec<u8>,
    },
    Read {
        at: Target,
        len: usize,
    },
    /// With the bytes of a read.
    Done(Vec<u8>),
    /// The key does not allow it.
    Refused,
    /// Only the device can reach that memory.
    NeedsDevice,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RecordHeader {
    kind: u8,
    rail: u8,
    len: U32,
    key: U32,
    words: [U64; 2],
}

pub fn copy_of(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

impl Record {
    /// Whether it is short and rare, and so is worth sending on every path at once.
    pub fn is_urgent(&self) -> bool {
        use Record::*;
        matches!(
            self,
            Ask | Answer | Halted(_) | Wanted | AskToYield | Yields | Keeps | Offer(_) | Proven | Ended
        )
    }

    pub fn encode(&self, rail: RailIndex) -> (RecordHeader, &[u8]) {
        let (kind, key, words, payload): (u8, u32, [u64; 2], &[u8]) = match self {
            Record::Ask => (0, 0, [0; 2], &[]),
            Record::Answer => (1, 0, [0; 2], &[]),
            Record::Halted(halt) => {
                let (flags, words) = halt.encode();
                (2, flags, words, &[])
            }
            Record::Wanted => (3, 0, [0; 2], &[]),
            Record::Offer(address) => (4, 0, [0; 2], address),
            Record::Proven => (5, 0, [0; 2], &[]),
            Record::Ended => (6, 0, [0; 2], &[]),
            Record::Send { credits, bytes } => (7, 0, [u64::from(*credits), 0], bytes),
            Record::Taken { received } => (8, 0, [received.0, 0], &[]),
            Record::Write { at, bytes } => (9, at.key, [at.address.0, 0], bytes),
            Record::Read { at, len } => (10, at.key, [at.address.0, *len as u64], &[]),
            Record::Done(bytes) => (11, 0, [0; 2], bytes),
            Record::Refused => (12, 0, [0; 2], &[]),
            Record::NeedsDevice => (13, 0, [0; 2], &[]),
            Record::AskToYield => (14, 0, [0; 2], &[]),
            Record::Yields => (15, 0, [0; 2], &[]),
            Record::Keeps => (16, 0, [0; 2], &[]),
        };
        let len = (payload.len() as u32).into();
        (RecordHeader { kind, rail: rail.0, len, key: key.into(), words: words.map(U64::new) }, payload)
    }

    /// Takes a record off the front of `bytes`, if it is all there.
    pub fn decode(bytes: &mut &[u8]) -> Result<Option<(RailIndex, Record)>> {
        let malformed = || Status::Io.because("the peer sent a malformed record");
        let Ok((header, rest)) = RecordHeader::ref_from_prefix(bytes) else { return Ok(None) };
        let len = Some(header.len.get() as usize).filter(|len| *len <= MAX_PAYLOAD).ok_or_else(malformed)?;
        let Some((payload, rest)) = rest.split_at_checked(len) else { return Ok(None) };
        let [first, second] = header.words.map(U64::get);
        let at = Target { address: RemoteAddress(first), key: header.key.get() };
        let record = match header.kind {
            0 => Record::Ask,
            1 => Record::Answer,
            2 => Record::Halted(Halt::decode(header.key.get(), [first, second])),
            3 => Record::Wanted,
            4 => Record::Offer(copy_of(payload)?),
            5 => Record::Proven,
            6 => Record::Ended,
            7 => Record::Send { credits: first as u32, bytes: copy_of(payload)? },
            8 => Record::Taken { received: Seq(first) },
            9 => Record::Write { at, bytes: copy_of(payload)? },
            10 if second <= CHUNK as u64 => Record::Read { at, len: second as usize },
            11 => Record::Done(copy_of(payload)?),
            12 => Record::Refused,
            13 => Record::NeedsDevice,
            14 => Record::AskToYield,
            15 => Record::Yields,
            16 => Record::Keeps,
            _ => return Err(malformed()),
        };
        *bytes = rest;
        Ok(Some((RailIndex(header.rail), record)))
    }
}

#[cfg(test)]
mod tests {
    use super::Record::*;
    use super::*;

    fn encoded(record: &Record) -> Vec<u8> {
        let (header, payload) = record.encode(RailIndex(3));
        [header.as_bytes(), payload].concat()
    }

    #[test]
    fn each_record_reads_back_once_it_is_whole() {
        let (at, received) = (Target { address: RemoteAddress(1 << 40), key: 7 }, Seq(1 << 33));
        let plain = [Ask, Answer, Wanted, AskToYield, Yields, Keeps, Proven, Ended, Refused, NeedsDevice];
        let idle = Halt { received, taken: Some(Count::between(0, 5)), has_failed: false, was_idle: true };
        let failed = Halt { received, taken: None, has_failed: true, was_idle: false };
        let counts = [Halted(idle), Halted(failed), Taken { received }, Read { at, len: CHUNK }];
        let data = [Offer(vec![1]), Send { credits: 9, bytes: vec![2; 5] }, Write { at, bytes: vec![3] }];
        for record in plain.into_iter().chain(counts).chain(data).chain([Done(vec![4])]) {
            let bytes = encoded(&record);
            assert!((0..bytes.len()).all(|cut| Record::decode(&mut &bytes[..cut]) == Ok(None)));
            assert_eq!(Record::decode(&mut &bytes[..]), Ok(Some((RailIndex(3), record))));
        }
    }

    #[test]
    fn lengths_that_no_rucx_sends_are_refused() {
        let at = Target { address: RemoteAddress(0), key: 0 };
        for record in [Read { at, len: CHUNK + 1 }, Done(vec![0; MAX_PAYLOAD + 1])] {
            assert_eq!(Record::decode(&mut &encoded(&record)[..]).unwrap_err().status(), Status::Io);
        }
    }
}
