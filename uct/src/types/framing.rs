//! Messages as a stream of bytes.
//!
//! A frame is a little-endian word (kind: 8 bits, header words: 7, padded: 1, payload length: 48), the
//! header words, any padding, and the payload.

use rucx_ucs::{Result, Status};

use super::message::{Found, Header, Packet, PeerToken};
use super::span::{Bytes, Span, append_whole};

/// The longest that a frame can be before its payload.
pub(crate) const MAX_PREAMBLE: usize = 8 * (1 + Header::MAX_WORDS);

/// In the first word: zeros fill the preamble up to [`MAX_PREAMBLE`].
const PADDED: u64 = 1 << 15;

/// The word that opens a frame.
#[inline]
pub(crate) fn first_word(header: &Header, total: usize) -> u64 {
    u64::from(header.kind) | u64::from(header.count) << 8 | (total as u64) << 16
}

/// Appends the start of a frame. The caller has reserved [`MAX_PREAMBLE`] bytes.
#[inline(always)]
pub(crate) fn push_preamble(out: &mut Vec<u8>, header: &Header, total: usize) {
    out.extend_from_slice(&first_word(header, total).to_le_bytes());
    for word in header.words() {
        out.extend_from_slice(&word.to_le_bytes());
    }
}

/// The same, for a payload that the kernel copies from the caller's buffer.
///
/// AMD's string copy is several times slower to a place 1 to 31 bytes further into its page than the source is.
/// A short preamble would put the payload of every buffer that starts a page just there.
pub(crate) fn push_padded_preamble(out: &mut Vec<u8>, header: &Header, total: usize) {
    let end = out.len() + MAX_PREAMBLE;
    out.extend_from_slice(&(first_word(header, total) | PADDED).to_le_bytes());
    out.extend(header.words().iter().flat_map(|word| word.to_le_bytes()));
    out.resize(end, 0);
}

/// Appends a whole message whose header has one word, if `out` has spare capacity for it.
#[inline(always)]
pub(crate) fn push_short(out: &mut Vec<u8>, kind: u8, word: u64, data: Bytes<'_>) -> bool {
    append_whole(out, [first_word(&Header::new(kind, [word]), data.len()), word], data)
}

/// Takes the frame that opens `bytes`, if it is all there and its header has one word.
#[inline(always)]
fn take_short(bytes: &mut &[u8]) -> Option<(u8, u64, Span)> {
    let (front, rest) = bytes.split_first_chunk::<16>()?;
    let [first, word] = [0, 1].map(|index| u64::from_le_bytes(front.as_chunks().0[index]));
    let (data, rest) = rest.split_at_checked((first >> 16) as usize).filter(|_| (first >> 8) as u8 == 1)?;
    *bytes = rest;
    Some((first as u8, word, Span::of(data)))
}

/// Cuts one connection's bytes into messages and parts.
#[derive(Default)]
pub(crate) struct Deframer {
    /// Payload bytes of the current message that are still to come.
    pub owed: usize,
}

impl Deframer {
    /// Takes packets off the front of `bytes`, and says how many. Unless they fill `out`, what it leaves is an
    /// incomplete preamble, or a frame for which the next call returns an error.
    #[inline(always)]
    pub fn take(&mut self, bytes: &mut &[u8], peer: PeerToken, out: &mut [Packet]) -> Result<usize> {
        let (mut count, mut unread) = (0, *bytes);
        if self.owed == 0 {
            while let Some(packet) = out.get_mut(count)
                && let Some((kind, word, data)) = take_short(&mut unread)
            {
                packet.set_short(peer, kind, word, data);
                count += 1;
            }
        }
        *bytes = unread;
        if count == out.len() || unread.is_empty() {
            Ok(count)
        } else {
            self.take_any(bytes, peer, out, count)
        }
    }

    #[inline(never)]
    fn take_any(
        &mut self,
        bytes: &mut &[u8],
        peer: PeerToken,
        out: &mut [Packet],
        mut count: usize,
    ) -> Result<usize> {
        while let Some(packet) = out.get_mut(count) {
            match self.next(bytes, packet) {
                Ok(Some(found)) => (packet.found, packet.peer) = (found, peer),
                Err(error) if count == 0 => return Err(error),
                _ => break,
            }
            count += 1;
        }
        Ok(count)
    }

    #[inline(always)]
    fn next(&mut self, bytes: &mut &[u8], packet: &mut Packet) -> Result<Option<Found>> {
        let found = if self.owed > 0 {
            if bytes.is_empty() {
                return Ok(None);
            }
            Found::More
        } else {
            let Some((first, rest)) = bytes.split_first_chunk() else { return Ok(None) };
            let first = u64::from_le_bytes(*first);
            let count = ((first & !PADDED) >> 8) as u8;
            if usize::from(count) > Header::MAX_WORDS {
                return Err(Status::Io.because(format!("the peer sent a frame with {count} header words")));
            }
            let room = if first & PADDED == 0 { usize::from(count) } else { Header::MAX_WORDS };
            let Some((words, rest)) = rest.split_at_checked(8 * room) else {
                return Ok(None);
            };
            (packet.header.kind, packet.header.count) = (first as u8, count);
            for (word, raw) in packet.header.words.iter_mut().zip(words.as_chunks().0).take(count.into()) {
                *word = u64::from_le_bytes(*raw);
            }
            packet.total = (first >> 16) as usize;
            self.owed = packet.total;
            *bytes = rest;
            Found::Message
        };
        let (part, rest) = bytes.split_at(self.owed.min(bytes.len()));
        self.owed -= part.len();
        packet.part = Span::of(part);
        *bytes = rest;
        Ok(Some(found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_padded_frame_reads_like_a_plain_one_once_its_padding_is_there() {
        let (header, mut frame) = (Header::new(5, [7, 8]), Vec::new());
        push_padded_preamble(&mut frame, &header, 3);
        assert_eq!(frame.len(), 64);
        frame.extend(b"abc");
        let (mut deframer, mut packet) = (Deframer::default(), Packet::default());
        for cut in 0..64 {
            let mut bytes = &frame[..cut];
            assert!(matches!(deframer.next(&mut bytes, &mut packet), Ok(None)) && bytes.len() == cut);
        }
        assert!(matches!(deframer.next(&mut &frame[..], &mut packet), Ok(Some(Found::Message))));
        assert_eq!((packet.header.kind, packet.header.words(), packet.total), (5, &[7, 8][..], 3));
        assert_eq!((packet.part.start().cast_const(), packet.part.len()), (frame[64..].as_ptr(), 3));
    }
}
