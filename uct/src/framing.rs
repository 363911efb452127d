//! Messages as a stream of bytes.
//!
//! A frame is a little-endian word (kind: 8 bits, header words: 7, padded: 1, payload length: 48), the
//! header words, any padding, and the payload.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};

use crate::{Arrival, Found, Header, MAX_SHORT, Span};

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

/// Appends as much of `parts` as `out` has spare capacity for, and says how much.
///
/// # Safety
/// `parts` must be readable.
#[inline(always)]
pub(crate) unsafe fn push_payload(out: &mut Vec<u8>, parts: &[Span]) -> usize {
    let spare = out.spare_capacity_mut();
    // SAFETY: the spare capacity is ours to write, and `gather` initialises the bytes that it counts.
    unsafe {
        let copied = Span::new(spare.as_mut_ptr().cast(), spare.len()).gather(parts, 0);
        out.set_len(out.len() + copied);
        copied
    }
}

/// The word and payload of the frame that opens `bytes`, if it is all there and is a short message of `kind`.
#[inline(always)]
pub(crate) fn take_short(bytes: &mut &[u8], kind: u8) -> Option<(u64, Span)> {
    let (first, rest) = bytes.split_first_chunk()?;
    let (first, (word, rest)) = (u64::from_le_bytes(*first), rest.split_first_chunk()?);
    let len = (first >> 16) as usize;
    let is_short = first == first_word(&Header::new(kind, [0]), len) && len <= MAX_SHORT;
    let (data, rest) = rest.split_at_checked(len).filter(|_| is_short)?;
    *bytes = rest;
    Some((u64::from_le_bytes(*word), Span::of(data)))
}

/// Cuts one connection's bytes into messages and parts.
#[derive(Default)]
pub(crate) struct Deframer {
    /// Payload bytes of the current message that are still to come.
    pub owed: usize,
}

impl Deframer {
    /// Takes what comes next off the front of `bytes`. `Nothing` leaves an incomplete preamble there.
    #[inline]
    pub fn next(&mut self, bytes: &mut &[u8], arrival: &mut Arrival) -> Result<Found> {
        let found = if self.owed > 0 {
            if bytes.is_empty() {
                return Ok(Found::Nothing);
            }
            Found::More
        } else {
            let Some((first, rest)) = bytes.split_first_chunk() else { return Ok(Found::Nothing) };
            let first = u64::from_le_bytes(*first);
            let count = ((first & !PADDED) >> 8) as u8;
            if usize::from(count) > Header::MAX_WORDS {
                return Err(Status::Io.because(format!("the peer sent a frame with {count} header words")));
            }
            let room = if first & PADDED == 0 { usize::from(count) } else { Header::MAX_WORDS };
            let Some((words, rest)) = rest.split_at_checked(8 * room) else {
                return Ok(Found::Nothing);
            };
            (arrival.header.kind, arrival.header.count) = (first as u8, count);
            for (word, raw) in arrival.header.words.iter_mut().zip(words.as_chunks().0).take(count.into()) {
                *word = u64::from_le_bytes(*raw);
            }
            arrival.total = (first >> 16) as usize;
            self.owed = arrival.total;
            *bytes = rest;
            Found::Message
        };
        let (part, rest) = bytes.split_at(self.owed.min(bytes.len()));
        self.owed -= part.len();
        arrival.part = Span::of(part);
        *bytes = rest;
        Ok(found)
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
        let (mut deframer, mut arrival) = (Deframer::default(), Arrival::default());
        for cut in 0..64 {
            let mut bytes = &frame[..cut];
            assert!(
                matches!(deframer.next(&mut bytes, &mut arrival), Ok(Found::Nothing)) && bytes.len() == cut
            );
        }
        assert!(matches!(deframer.next(&mut &frame[..], &mut arrival), Ok(Found::Message)));
        assert_eq!((arrival.header.kind, arrival.header.words(), arrival.total), (5, &[7, 8][..], 3));
        assert_eq!((arrival.part.start().cast_const(), arrival.part.len()), (frame[64..].as_ptr(), 3));
    }
}
