//! One copy within this process, between any kinds of memory.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, memcheck};

use super::context::Gpu;
use super::loader::may_be_loaded;
use super::memory::{Located, locate};
use super::pinning::pin_for_copy;
use super::queue::Queue;
use super::staged::Staged;
use crate::types::{MemoryType, Span};

static BETWEEN_GPUS: AtomicU64 = AtomicU64::new(0);
static PINNED: AtomicU64 = AtomicU64::new(0);
static STAGED: AtomicU64 = AtomicU64::new(0);

/// Copies as much of `from` as fits, and returns once it is all there.
///
/// # Safety
/// `to` must be writable and `from` readable. They may overlap only if both are the host's.
#[inline(always)]
pub unsafe fn copy(to: Span, from: Span) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if may_be_loaded() {
            return locate_and_copy(to, from);
        }
        to.copy_from(from);
    }
    Ok(())
}

#[inline(never)]
unsafe fn locate_and_copy(to: Span, from: Span) -> Result<()> {
    let (to, from) = (to.take(from.len()), from.take(to.len()));
    // SAFETY: the caller's promise; and the processor touches only what is the host's.
    unsafe {
        match (locate(to)?, locate(from)?) {
            (None, None) => _ = to.copy_from(from),
            (Some(into), Some(out)) => between_gpus((into, to), (out, from))?,
            (Some(into), None) => match pin_for_copy(into.gpu, from) {
                Some(_pin) => directly(into.gpu, to, from, &PINNED)?,
                None => stage(into.gpu, to, |staged| staged.write(0, from))?,
            },
            (None, Some(out)) => match pin_for_copy(out.gpu, to) {
                Some(_pin) => {
                    directly(out.gpu, to, from, &PINNED)?;
                    memcheck::mark_defined(to.start(), to.len());
                }
                None => stage(out.gpu, from, |staged| {
                    let mut done = 0;
                    while let copied @ 1.. = to.skip(done).copy_from(staged.read(done)) {
                        done += copied;
                    }
                })?,
            },
        }
    }
    Ok(())
}

/// # Safety
/// As [`copy`].
unsafe fn between_gpus((into, to): (Located, Span), (out, from): (Located, Span)) -> Result<()> {
    // Every GPU reaches managed memory, so the other buffer's GPU copies that.
    let gpu = if into.kind == MemoryType::CudaManaged { out.gpu } else { into.gpu };
    if out.gpu.id == gpu.id || out.kind == MemoryType::CudaManaged {
        // SAFETY: the caller's promise.
        return unsafe { directly(gpu, to, from, &BETWEEN_GPUS) };
    }
    BETWEEN_GPUS.fetch_add(1, Relaxed);
    let mut queue = Queue::take(gpu)?;
    // SAFETY: the caller's promise, which lasts until the queue has been waited for or dropped.
    unsafe { queue.copy_from_peer(to, from, out.gpu) }?;
    queue.wait()
}

/// # Safety
/// As [`copy`].
unsafe fn directly(gpu: Gpu, to: Span, from: Span, count: &AtomicU64) -> Result<()> {
    count.fetch_add(1, Relaxed);
    let mut queue = Queue::take(gpu)?;
    // SAFETY: the caller's promise, which lasts until the queue has been waited for or dropped.
    unsafe { queue.copy(to, from) }?;
    queue.wait()
}

/// # Safety
/// `memory` must allow what `access` does to it.
unsafe fn stage(gpu: Gpu, memory: Span, access: impl FnOnce(&mut Staged)) -> Result<()> {
    STAGED.fetch_add(1, Relaxed);
    // SAFETY: the caller's promise.
    let mut staged = unsafe { Staged::new(gpu, &[memory]) }?;
    access(&mut staged);
    staged.settle()
}

/// How many of the process's copies went each way.
pub(super) fn describe(dir: &mut Dir) {
    for (name, count) in [("between_gpus", &BETWEEN_GPUS), ("pinned", &PINNED), ("staged", &STAGED)] {
        dir.file(name, count.load(Relaxed));
    }
}
