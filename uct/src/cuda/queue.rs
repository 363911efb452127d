//! Streams of our own, each with the pinned buffers through which it stages.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::task::Poll;
use std::{mem, ptr};

use rucx_ucs::Result;
use rucx_ucs::fork::PerProcess;
use rucx_ucs::sync::Mutex;

use super::context::Gpu;
use super::driver::{Code, ContextId, StreamHandle};
use crate::types::Span;

/// Long enough to hide the cost of starting a copy, and short enough to stay in the processor's cache.
pub(super) const STAGING_BUFFER: usize = 256 << 10;
/// How many unused queues a context keeps.
const MAX_IDLE: usize = 64;
/// A stream that neither waits for the application's default stream nor holds it up.
const NON_BLOCKING: c_uint = 1;

static IDLE: PerProcess<Mutex<Vec<(ContextId, Parts)>>> = PerProcess::new(Mutex::default);

#[derive(Clone, Copy, Default)]
struct Parts {
    stream: StreamHandle,
    /// Empty until it is first needed.
    staging: Span,
}

/// Copies that run in order. Dropping it waits for them.
pub(super) struct Queue {
    gpu: Gpu,
    parts: Parts,
    is_busy: bool,
}

impl Queue {
    pub fn take(gpu: Gpu) -> Result<Queue> {
        let mut idle = IDLE.get().lock();
        if let Some(at) = idle.iter().rposition(|(context, _)| *context == gpu.id) {
            return Ok(Queue { gpu, parts: idle.swap_remove(at).1, is_busy: false });
        }
        drop(idle);
        let mut parts = Parts::default();
        // SAFETY: it writes only the handle.
        gpu.run("create a stream", |driver| unsafe {
            (driver.stream_create)(&mut parts.stream, NON_BLOCKING)
        })?;
        Ok(Queue { gpu, parts, is_busy: false })
    }

    /// Two pinned buffers, so that one can be filled while the other is emptied.
    pub fn buffers(&mut self) -> Result<[Span; 2]> {
        if self.parts.staging.is_empty() {
            let (mut start, len) = (ptr::null_mut(), 2 * STAGING_BUFFER);
            // SAFETY: it writes only the pointer.
            self.gpu.run("pin a staging buffer", |driver| unsafe {
                (driver.host_allocate)(&mut start, len, 0)
            })?;
            self.parts.staging = Span::new(start, len);
        }
        Ok([self.parts.staging.take(STAGING_BUFFER), self.parts.staging.skip(STAGING_BUFFER)])
    }

    /// Starts copying as much of `from` as fits.
    ///
    /// # Safety
    /// `to` must stay writable and `from` readable until the next wait.
    pub unsafe fn copy(&mut self, to: Span, from: Span) -> Result<()> {
        let (stream, len) = (self.parts.stream, to.len().min(from.len()));
        self.is_busy = true;
        // SAFETY: the caller's promise.
        self.gpu.run("copy a GPU's memory", |driver| unsafe {
            (driver.copy)(to.start(), from.start(), len, stream)
        })
    }

    /// The same, between device memory here and in the `source` context. Chunks from `cuMemCreate` are mapped only for
    /// the devices that their owner has named, and only this call of the driver copies them to any other.
    ///
    /// # Safety
    /// As [`Queue::copy`].
    pub unsafe fn copy_from_peer(&mut self, to: Span, from: Span, source: Gpu) -> Result<()> {
        let (stream, len) = (self.parts.stream, to.len().min(from.len()));
        self.is_busy = true;
        // SAFETY: the caller's promise.
        self.gpu.run("copy between two GPUs", |driver| unsafe {
            (driver.copy_peer)(to.start(), self.gpu.handle, from.start(), source.handle, len, stream)
        })
    }

    /// Starts filling `memory` with zeros.
    ///
    /// # Safety
    /// It must stay writable until the next wait.
    pub unsafe fn clear(&mut self, memory: Span) -> Result<()> {
        let stream = self.parts.stream;
        self.is_busy = true;
        // SAFETY: the caller's promise.
        self.gpu.run("clear a GPU's memory", |driver| unsafe {
            (driver.fill)(memory.start(), 0, memory.len(), stream)
        })
    }

    /// [`Queue::wait`], if that would return at once.
    pub fn poll(&mut self) -> Poll<Result<()>> {
        match self.gpu.code_of(|driver| driver.query(self.parts.stream)) {
            Code::NOT_READY => Poll::Pending,
            code => {
                self.is_busy = code != Code::SUCCESS;
                Poll::Ready(self.gpu.driver.check("copy a GPU's memory", code))
            }
        }
    }

    /// Returns once every copy has reached its destination, which the call that started it does not promise.
    pub fn wait(&mut self) -> Result<()> {
        if !mem::take(&mut self.is_busy) {
            return Ok(());
        }
        self.gpu.run("copy a GPU's memory", |driver| driver.wait(self.parts.stream))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Whoever cares for the outcome has waited already.
        let _ = self.wait();
        let (mut idle, Parts { stream, staging }) = (IDLE.get().lock(), self.parts);
        let kept = idle.iter().filter(|(context, _)| *context == self.gpu.id).count();
        if kept < MAX_IDLE && idle.try_reserve(1).is_ok() {
            return idle.push((self.gpu.id, self.parts));
        }
        drop(idle);
        // SAFETY: both are ours, and nothing is using them.
        unsafe {
            self.gpu.release(|driver| (driver.stream_destroy)(stream));
            if !staging.is_empty() {
                self.gpu.release(|driver| (driver.host_free)(staging.start()));
            }
        }
    }
}
