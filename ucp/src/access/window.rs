//! A region as this processor reaches it. Every access through a window is checked against the region's bounds.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{self, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use rucx_ucs::{Result, Status};
use rucx_uct::{Bytes, BytesMut, RemoteAddress, Span};

use super::array::Array;
use super::atomic::{Atomic, AtomicOp, AtomicWidth};
use super::bounds::{Access, Bounds, misaligned};
use super::elements;

/// Puts and gets take effect in order, also as another core sees them: a program may poll for a flag that was put after
/// its data. x86-64 keeps that order by itself, and a fence there would only hinder the compiler.
#[inline(always)]
fn follow_earlier(ordering: Ordering) {
    if cfg!(not(target_arch = "x86_64")) {
        fence(ordering);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    memory: Span,
    bounds: Bounds,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> Window<'a> {
    /// # Safety
    /// For `'a`, `memory` must hold the bytes of `bounds`, equally aligned to 8, and allow what those allow.
    #[inline(always)]
    pub unsafe fn new(memory: Span, bounds: Bounds) -> Window<'a> {
        Window { memory, bounds, lifetime: PhantomData }
    }

    #[inline(always)]
    pub fn read(self, at: RemoteAddress, len: usize) -> Result<Bytes<'a>> {
        let offset = self.bounds.admit(at, len, Access::REMOTE_READ)?;
        follow_earlier(Acquire);
        // SAFETY: the bounds allow it.
        Ok(unsafe { Bytes::new(self.memory.skip(offset).take(len)) })
    }

    #[inline(always)]
    pub fn write(self, at: RemoteAddress, len: usize) -> Result<BytesMut<'a>> {
        let offset = self.bounds.admit(at, len, Access::REMOTE_WRITE)?;
        follow_earlier(Release);
        // SAFETY: the bounds allow it.
        Ok(unsafe { BytesMut::new(self.memory.skip(offset).take(len)) })
    }

    /// Gives the word's old value. Any bytes of it that lie outside the region read as zero.
    #[inline(always)]
    pub fn atomic(self, at: RemoteAddress, atomic: Atomic) -> Result<u64> {
        self.bounds.admit_atomic(at, atomic).map(|()| self.apply_admitted(at, atomic))
    }

    #[inline(always)]
    fn apply_admitted(self, at: RemoteAddress, atomic: Atomic) -> u64 {
        let word = self.memory.start().wrapping_add(at.0.wrapping_sub(self.bounds.start.0) as usize);
        macro_rules! apply {
            ($atomic:ty, $int:ty) => {{
                // SAFETY: the word is aligned and has a byte in the region, so its page is mapped.
                let (word, operand) = (unsafe { <$atomic>::from_ptr(word.cast()) }, atomic.operand as $int);
                let old = match atomic.op {
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap { expected } => word
                        .compare_exchange(expected as $int, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                };
                if self.bounds.holds(at) && self.bounds.holds(at.offset(size_of::<$int>() - 1)) {
                    u64::from(old)
                } else {
                    let inside =
                        std::array::from_fn(|byte| if self.bounds.holds(at.offset(byte)) { 0xff } else { 0 });
                    u64::from(old & <$int>::from_ne_bytes(inside))
                }
            }};
        }
        match atomic.width {
            AtomicWidth::Bits32 => apply!(AtomicU32, u32),
            AtomicWidth::Bits64 => apply!(AtomicU64, u64),
        }
    }

    /// Runs an atomic on an array, and stores the old values unless `old` is empty.
    pub fn array(self, at: RemoteAddress, array: Array, inputs: Bytes<'_>, old: BytesMut<'_>) -> Result<()> {
        array.datatype.check_supported()?;
        let target = self.memory.skip(array.admit(self.bounds, at)?).take(array.length);
        // A forged key can give an address whose alignment is not the mapping's.
        if !target.start().addr().is_multiple_of(array.datatype.size()) {
            return Err(misaligned(target.address(), array.datatype.size()));
        }
        if inputs.len() != array.inputs_length() || ![0, array.length].contains(&old.len()) {
            return Err(Status::InvalidParam.because("an atomic's buffers do not suit its array"));
        }
        // SAFETY: the checks above.
        unsafe { elements::apply(array.op, array.datatype, target, inputs.span(), old.span()) };
        Ok(())
    }
}

/// What an atomic would give, and what the aligned 64 bits around its word would become, if those held `bits`.
pub(crate) fn rehearse(
    region: Bounds,
    at: RemoteAddress,
    atomic: Atomic,
    mut bits: u64,
) -> Result<(u64, u64)> {
    let first = at.0 & !7;
    let start = first.max(region.start.0);
    let end = first.saturating_add(8).min(region.start.0.saturating_add(region.len as u64));
    let bounds = Bounds { start: RemoteAddress(start), len: end.saturating_sub(start) as usize, ..region };
    let inside = Span::new((&raw mut bits).cast(), 8).skip((start - first) as usize);
    // SAFETY: those bounds lie within the 64 bits, which are ours and aligned.
    let old = unsafe { Window::new(inside, bounds) }.atomic(at, atomic)?;
    Ok((old, bits))
}
