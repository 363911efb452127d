//! Instructions that steer the processor's caches.
#![allow(unsafe_code)]

pub(super) const CACHE_LINE: usize = 64;

/// Starts the trip to this core of a line that another holds, and that this one is about to write.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn prefetch_write(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory and cannot fault.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line.addr(), options(nostack, preserves_flags, readonly));
    }
}

/// The same for a line that this core is about to read.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn prefetch_read(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
    }
}

/// Keeps later loads from starting before what is above has run. Reading the clock does not, so a load that is to be
/// timed could be over by then.
#[inline(always)]
pub(super) fn hold_back_loads() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a fence changes no memory and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
}

/// Copying line by line with the processor's widest stores, past its caches if `STREAMS`, and otherwise into them.
#[cfg(target_arch = "x86_64")]
pub(super) mod lines {
    use std::arch::x86_64::{
        __m128i, __m256i, _mm_loadu_si128, _mm_sfence, _mm_store_si128, _mm_stream_si128, _mm256_loadu_si256,
        _mm256_store_si256, _mm256_stream_si256,
    };

    use super::CACHE_LINE;
    use crate::types::{Bytes, BytesMut, Span};

    /// Copies so many whole lines to a place that is aligned to a line.
    type CopyLines = unsafe fn(*mut u8, *const u8, usize);

    /// As [`BytesMut::gather`].
    pub fn gather<const STREAMS: bool>(into: BytesMut<'_>, parts: &[Bytes<'_>], skip: usize) {
        // SAFETY: the types vouch for the memory, and the processor has the instructions. The fence orders streamed
        // lines before whatever announces them.
        unsafe {
            gather_with(widest::<STREAMS>(), into.span(), Bytes::spans(parts), skip);
            if STREAMS {
                _mm_sfence();
            }
        }
    }

    fn widest<const STREAMS: bool>() -> CopyLines {
        if is_x86_feature_detected!("avx") { by_32_bytes::<STREAMS> } else { by_16_bytes::<STREAMS> }
    }

    unsafe fn gather_with(copy_lines: CopyLines, mut into: Span, parts: &[Span], mut skip: usize) {
        // SAFETY: each copy stays within `into` and one part, and the whole lines are aligned.
        unsafe {
            for part in parts {
                let mut from = part.skip(skip).take(into.len());
                skip = skip.saturating_sub(part.len());
                let head = into.take(into.start().align_offset(CACHE_LINE)).copy_from(from);
                (into, from) = (into.skip(head), from.skip(head));
                let lines = from.len() / CACHE_LINE;
                copy_lines(into.start(), from.start(), lines);
                into.skip(lines * CACHE_LINE).copy_from(from.skip(lines * CACHE_LINE));
                into = into.skip(from.len());
            }
        }
    }

    unsafe fn by_16_bytes<const STREAMS: bool>(to: *mut u8, from: *const u8, lines: usize) {
        let (to, from) = (to.cast::<__m128i>(), from.cast::<__m128i>());
        for line in 0..lines {
            // SAFETY: the line lies within both, and `to` is aligned.
            unsafe {
                let words = [0, 1, 2, 3].map(|word| (word, _mm_loadu_si128(from.add(4 * line + word))));
                let store = if STREAMS { _mm_stream_si128 } else { _mm_store_si128 };
                words.into_iter().for_each(|(word, value)| store(to.add(4 * line + word), value));
            }
        }
    }

    #[target_feature(enable = "avx")]
    unsafe fn by_32_bytes<const STREAMS: bool>(to: *mut u8, from: *const u8, lines: usize) {
        let (to, from) = (to.cast::<__m256i>(), from.cast::<__m256i>());
        for line in 0..lines {
            // SAFETY: the line lies within both, and `to` is aligned.
            unsafe {
                let (low, high) =
                    (_mm256_loadu_si256(from.add(2 * line)), _mm256_loadu_si256(from.add(2 * line + 1)));
                if STREAMS {
                    _mm256_stream_si256(to.add(2 * line), low);
                    _mm256_stream_si256(to.add(2 * line + 1), high);
                } else {
                    _mm256_store_si256(to.add(2 * line), low);
                    _mm256_store_si256(to.add(2 * line + 1), high);
                }
            }
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn each_width_gathers_the_same_bytes_at_any_alignment() {
            let bytes: Vec<u8> = (0..3000u32).map(|at| (at % 251) as u8 + 1).collect();
            let cases = (0..70).flat_map(|start| [(start, 7, 0), (start, 700, 3), (start, 100, 901)]);
            for (start, cut, skip) in cases {
                for copy_lines in
                    [by_16_bytes::<true>, by_16_bytes::<false>, widest::<true>(), widest::<false>()]
                {
                    let (mut room, len) = (vec![0; 2100], 1900 + start);
                    let parts = [Span::of(&bytes[..cut]), Span::EMPTY, Span::of(&bytes[cut..])];
                    // SAFETY: both are slices.
                    unsafe {
                        gather_with(copy_lines, Span::of_mut(&mut room[start..][..len]), &parts, skip);
                        _mm_sfence();
                    }
                    assert_eq!(room[start..][..len], bytes[skip..][..len]);
                    assert!(room[..start].iter().chain(&room[start + len..]).all(|byte| *byte == 0));
                }
            }
        }
    }
}
