//! A GPU's memory, seen a part at a time through two pinned buffers.
//!
//! While the caller sends from one buffer or receives into it, the GPU's copy engine works on the other.
#![allow(unsafe_code)]

use std::ops::Range;
use std::task::Poll;

use rucx_ucs::{Error, Result};

use super::context::Gpu;
use super::pinning::pin_for_copy;
use super::queue::{Queue, STAGING_BUFFER};
use crate::types::Span;

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From a GPU's memory.
    ToHost,
    /// Into it.
    ToDevice,
}

/// A copy that a GPU is making. Dropping it waits for that.
pub struct Copying(Queue);

impl Copying {
    /// Its outcome, once all the bytes are there.
    pub fn poll(&mut self) -> Poll<Result<()>> {
        self.0.poll()
    }
}

/// Bytes that are either read or written, mostly in order. Dropping it waits for the GPU.
pub struct Staged {
    gpu: Gpu,
    /// Each with the offset at which it starts.
    pieces: Vec<(usize, Span)>,
    len: usize,
    /// Held from the first access until [`Staged::settle`].
    queue: Option<(Queue, [Span; 2])>,
    /// The offsets that the first buffer has, and those that are on their way into the second.
    near: Range<usize>,
    ahead: Range<usize>,
    is_written: bool,
    /// Whether an RDMA device writes it, and kernels would not see that without a flush.
    needs_flush: bool,
    failure: Option<Error>,
}

impl Staged {
    /// The bytes of `pieces` in order. Some may be the host's.
    ///
    /// # Safety
    /// They must stay valid, for whichever of reading and writing is used, until this is settled or dropped.
    pub unsafe fn new(gpu: Gpu, pieces: &[Span]) -> Result<Staged> {
        let (mut list, mut len) = (Vec::new(), 0usize);
        list.try_reserve_exact(pieces.len())?;
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            list.push((len, *piece));
            len = len.saturating_add(piece.len());
        }
        Ok(Staged {
            gpu,
            pieces: list,
            len,
            queue: None,
            near: 0..0,
            ahead: 0..0,
            is_written: false,
            needs_flush: false,
            failure: None,
        })
    }

    /// The GPU that copies.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// The memory, if it is all in one place.
    pub fn whole(&self) -> Option<Span> {
        if let [(_, whole)] = self.pieces[..] { Some(whole) } else { None }
    }

    /// The parts of the bytes at `range`, each with its offset from the range's start.
    pub fn parts(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Span)> {
        parts(&self.pieces, range)
    }

    /// Starts copying between all of `host` and the bytes from `offset` on, with no buffer between them.
    ///
    /// # Safety
    /// Both must stay valid, and `host` as pinnable as it is, until the result has been dropped.
    pub unsafe fn start_copy(&self, offset: usize, host: Span, direction: Direction) -> Result<Copying> {
        // If it cannot be pinned, the driver stages it.
        pin_for_copy(self.gpu, host);
        let mut queue = Queue::take(self.gpu)?;
        // SAFETY: the caller's promise.
        self.parts(offset..offset + host.len()).try_for_each(|(at, part)| unsafe {
            match direction {
                Direction::ToHost => queue.copy(host.skip(at), part),
                Direction::ToDevice => queue.copy(part, host.skip(at)),
            }
        })?;
        Ok(Copying(queue))
    }

    /// Has [`Staged::settle`] show kernels what an RDMA device has written by then. False if nothing could.
    pub fn expect_remote_writes(&mut self) -> bool {
        self.needs_flush = self.gpu.flushes_remote_writes();
        self.needs_flush || self.gpu.orders_remote_writes()
    }

    /// Why the GPU could not copy. From then on nothing is read, and what is written is lost.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The next bytes from `offset` on, readable until the next call. None at the end, and after a failure.
    pub fn read(&mut self, offset: usize) -> Span {
        self.attempt(offset, |this| {
            if !this.near.contains(&offset) {
                if this.ahead.is_empty() || this.ahead.start != offset {
                    this.fetch(offset)?;
                }
                this.turn()?;
                this.near = this.ahead.clone();
                this.fetch(this.near.end)?;
            }
            Ok(this.queue()?.1[0].take(this.near.len()).skip(offset - this.near.start))
        })
    }

    /// Room for the next bytes from `offset` on. [`Staged::filled`] says how many were written there.
    pub fn room(&mut self, offset: usize) -> Span {
        self.is_written = true;
        self.attempt(offset, |this| {
            if this.near.end != offset {
                this.store()?;
                this.near = offset..offset;
            }
            Ok(this.queue()?.1[0].skip(this.near.len()).take(this.len - offset))
        })
    }

    /// Takes the first `len` bytes of the last room.
    pub fn filled(&mut self, len: usize) {
        self.near.end += len;
        if self.near.len() == STAGING_BUFFER {
            self.failure = self.failure.take().or_else(|| self.store().err());
        }
    }

    /// Writes as much of `bytes` at `offset` as fits.
    ///
    /// # Safety
    /// `bytes` must be the host's, and readable.
    pub unsafe fn write(&mut self, mut offset: usize, mut bytes: Span) {
        while !bytes.is_empty() {
            // SAFETY: the room is ours, and the caller vouches for the bytes.
            let copied = unsafe { self.room(offset).copy_from(bytes) };
            if copied == 0 {
                return;
            }
            self.filled(copied);
            (offset, bytes) = (offset + copied, bytes.skip(copied));
        }
    }

    /// Returns once the GPU has finished with the memory and all that was written is there, and frees the buffers.
    pub fn settle(&mut self) -> Result<()> {
        if self.is_written && self.failure.is_none() {
            self.failure = self.store().err();
        }
        if let Some((mut queue, _)) = self.queue.take() {
            self.failure = self.failure.take().or(queue.wait().err());
        }
        if self.needs_flush && self.failure.is_none() {
            self.failure =
                self.gpu.run("flush an RDMA device's writes", |driver| driver.flush_remote_writes()).err();
        }
        (self.near, self.ahead) = (0..0, 0..0);
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn attempt(&mut self, offset: usize, access: impl FnOnce(&mut Staged) -> Result<Span>) -> Span {
        if self.failure.is_some() || offset >= self.len {
            return Span::EMPTY;
        }
        access(self).unwrap_or_else(|error| {
            self.failure = Some(error);
            Span::EMPTY
        })
    }

    fn queue(&mut self) -> Result<&mut (Queue, [Span; 2])> {
        take_queue(&mut self.queue, self.gpu)
    }

    /// Swaps the buffers, once the GPU has finished with the second.
    fn turn(&mut self) -> Result<()> {
        let (queue, buffers) = self.queue()?;
        buffers.reverse();
        queue.wait()
    }

    /// Starts filling the second buffer from `offset` on.
    fn fetch(&mut self, offset: usize) -> Result<()> {
        self.ahead = offset..self.len.min(offset.saturating_add(STAGING_BUFFER));
        let (queue, [_, buffer]) = take_queue(&mut self.queue, self.gpu)?;
        // SAFETY: the buffer is ours, and the pieces are valid until the queue has been waited for.
        parts(&self.pieces, self.ahead.clone())
            .try_for_each(|(at, part)| unsafe { queue.copy(buffer.skip(at), part) })
    }

    /// Starts emptying what has been written, and makes the other buffer the first.
    fn store(&mut self) -> Result<()> {
        let written = self.near.clone();
        if written.is_empty() {
            return Ok(());
        }
        self.near.start = written.end;
        self.turn()?;
        let (queue, [_, buffer]) = take_queue(&mut self.queue, self.gpu)?;
        // SAFETY: as in `fetch`.
        parts(&self.pieces, written).try_for_each(|(at, part)| unsafe { queue.copy(part, buffer.skip(at)) })
    }
}

fn take_queue(held: &mut Option<(Queue, [Span; 2])>, gpu: Gpu) -> Result<&mut (Queue, [Span; 2])> {
    match held {
        Some(held) => Ok(held),
        None => {
            let mut queue = Queue::take(gpu)?;
            let buffers = queue.buffers()?;
            Ok(held.insert((queue, buffers)))
        }
    }
}

fn parts(pieces: &[(usize, Span)], range: Range<usize>) -> impl Iterator<Item = (usize, Span)> {
    let Range { start: first, end } = range;
    let after =
        &pieces[pieces.partition_point(|(start, piece)| start.saturating_add(piece.len()) <= first)..];
    after.iter().take_while(move |(start, _)| first.max(*start) < end).map(move |&(start, piece)| {
        (start.saturating_sub(first), piece.take(end - start).skip(first.saturating_sub(start)))
    })
}
