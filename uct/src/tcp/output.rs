//! The sending half of a connection: a lone message leaves at once, a burst is batched.

use std::net::Shutdown;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::cork::Cork;
use crate::sys::Control;
use crate::sys::socket::send_vectored;
use crate::types::framing::{self, MAX_PREAMBLE};
use crate::types::span::append;
use crate::types::{Bytes, Header, MAX_IOV, Method, Sent, Seq};

/// The most that is batched before it leaves.
const BATCH: usize = 128 << 10;

/// A send this long after the last write starts a new burst, even with no progress call between.
const PAUSE: Duration = Duration::from_micros(20);

/// After a burst of so many, with nothing heard since, a progress call is no sign that the sender has paused.
const STREAM: u32 = 8;

/// The most sends that leave at once for the sake of a caller who has been waiting for each.
const MOST_UNBATCHED: u8 = 32;

/// From this size on, a write is not worth holding back for the sake of its last segment.
const UNCORKED: usize = 32 << 10;

/// Counts the interface's rounds of receiving. Sends within one round form a burst.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Round(pub u64);

/// Empty batches, so that only connections with something to send hold one.
#[derive(Default)]
pub(super) struct Spares(Vec<Vec<u8>>);

impl Spares {
    const KEPT: usize = 8;

    pub fn bytes_held(&self) -> usize {
        self.0.iter().map(Vec::capacity).sum()
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        let mut batch = self.0.pop().unwrap_or_default();
        batch.try_reserve_exact(BATCH).ok()?;
        Some(batch)
    }

    fn give(&mut self, mut batch: Vec<u8>) {
        if batch.capacity() > 0 && self.0.len() < Spares::KEPT {
            batch.clear();
            self.0.push(batch);
        }
    }
}

#[derive(Default)]
pub(super) struct Output {
    batch: Vec<u8>,
    /// How much of the batch the kernel has.
    batch_written: usize,
    /// All bytes ever taken from callers, and those of them that the kernel has and will send.
    taken: u64,
    flushed: u64,
    /// The kernel holds a last, short segment back for what we said would follow.
    corked: bool,
    last_write: Option<(Round, Instant)>,
    /// The messages in the batch, and in the last that left if nothing has been heard since.
    batched: u32,
    last_batched: u32,
    /// How many batches in a row have had to leave with one message, and how many sends are not to start the next.
    lone_batches: u8,
    unbatched: u8,
    cork: Cork,
    /// The last write found the socket's buffer full.
    pub full: bool,
    /// A write failed. The cause is reported by the reading half, after what the peer had sent.
    pub broken: Option<Errno>,
}

impl Output {
    pub fn bytes_held(&self) -> usize {
        self.batch.capacity()
    }

    pub fn unwritten(&self) -> usize {
        self.batch.len() - self.batch_written
    }

    pub fn flushed(&self) -> Seq {
        Seq(self.flushed)
    }

    #[inline(always)]
    pub fn note_input(&mut self) {
        self.last_batched = 0;
    }

    /// Whether `push` has anything to do.
    pub fn is_buffering(&self) -> bool {
        self.flushed < self.taken && self.broken.is_none()
    }

    /// Takes what it can of `parts`. `start` has the header and total length if they begin a message.
    #[inline]
    pub fn send(
        &mut self,
        socket: &Control,
        start: Option<(&Header, usize)>,
        parts: &[Bytes<'_>],
        method: Method,
        round: Round,
        spares: &mut Spares,
    ) -> Option<Sent> {
        let copied = if method == Method::ZeroCopy { 0 } else { Bytes::total(parts) };
        if self.batch.len() + MAX_PREAMBLE + copied > BATCH && !self.batch.is_empty() {
            self.write(socket, &[], true, round);
            if !self.batch.is_empty() {
                return None;
            }
        }
        if self.broken.is_some() {
            return None;
        }
        if self.batch.capacity() == 0 {
            self.batch = spares.take()?;
        }
        let is_batching = !self.batch.is_empty() || self.corked && !self.cork.is_holding();
        let follows = if is_batching { None } else { self.follows(round) };
        let in_burst = is_batching || follows.is_some() && self.may_start_batch();
        let before = self.batch.len();
        if let Some((header, total)) = start {
            match method {
                Method::ZeroCopy => framing::push_padded_preamble(&mut self.batch, header, total),
                _ => framing::push_preamble(&mut self.batch, header, total),
            }
            self.batched = self.batched.wrapping_add(1);
        }
        let mut bytes = 0;
        if method != Method::ZeroCopy {
            bytes = append(&mut self.batch, parts);
        }
        self.taken += (self.batch.len() - before) as u64;
        let mut is_corked = false;
        if method == Method::ZeroCopy {
            let parts = &parts[..parts.len().min(MAX_IOV)];
            bytes = self.write(socket, parts, in_burst && Bytes::total(parts) < UNCORKED, round);
        } else if !in_burst {
            let holds = self.cork.holds(follows);
            self.write(socket, &[], holds, round);
            is_corked = holds && self.batch.is_empty();
        }
        if self.batch.is_empty() {
            spares.give(std::mem::take(&mut self.batch));
        }
        let buffered = (self.flushed < self.taken).then_some(Seq(self.taken));
        (start.is_some() || bytes > 0).then_some(Sent { bytes, buffered, is_corked })
    }

    /// The time, if a send would now belong to the burst of the last write.
    fn follows(&self, round: Round) -> Option<Instant> {
        let (_, at) = self.last_write.filter(|(last, _)| *last == round || self.last_batched >= STREAM)?;
        Some(Instant::now()).filter(|now| *now - at < PAUSE)
    }

    /// A caller who waits for each send gains nothing by a batch, and pays a progress call for it.
    fn may_start_batch(&mut self) -> bool {
        let may_start = self.unbatched == 0;
        self.unbatched = self.unbatched.saturating_sub(1);
        may_start
    }

    /// Adds a whole message, whose header has one word, to the batch, if there is one and it has room.
    #[inline(always)]
    pub fn join_batch(&mut self, kind: u8, word: u64, data: Bytes<'_>) -> Option<Seq> {
        if self.batch.is_empty()
            || self.broken.is_some()
            || !framing::push_short(&mut self.batch, kind, word, data)
        {
            return None;
        }
        self.batched = self.batched.wrapping_add(1);
        self.taken += 16 + data.len() as u64;
        Some(Seq(self.taken))
    }

    /// Lets everything leave, as far as the socket has room.
    pub fn push(&mut self, socket: &Control, round: Round, spares: &mut Spares) {
        if !self.batch.is_empty() {
            let is_lone = self.batched == 1 && !self.full;
            self.lone_batches = if is_lone { MOST_UNBATCHED.min(self.lone_batches + 1) } else { 0 };
            self.unbatched = self.lone_batches.saturating_sub(1);
            self.write(socket, &[], false, round);
        } else if std::mem::take(&mut self.corked) {
            self.cork.release(Instant::now);
            // Setting the option again is Linux's way to say that nothing follows after all.
            let _ = socket.socket().set_tcp_nodelay(true);
            self.flushed = self.taken;
        }
        if self.batch.is_empty() {
            spares.give(std::mem::take(&mut self.batch));
        }
    }

    /// Writes the batch and then `direct`, and says how much of `direct` the kernel took.
    fn write(&mut self, socket: &Control, direct: &[Bytes<'_>], more: bool, round: Round) -> usize {
        if !more {
            self.cork.release(Instant::now);
        }
        let waiting = &self.batch[self.batch_written..];
        let more_flag = if more { SendFlags::MORE } else { SendFlags::empty() };
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT | more_flag;
        let result = if direct.is_empty() {
            rustix::net::send(socket, waiting, flags)
        } else {
            let mut all = [Bytes::of(waiting); 1 + MAX_IOV];
            all[1..=direct.len()].copy_from_slice(direct);
            send_vectored(socket, &all[..=direct.len()], flags)
        };
        let written = match result {
            Ok(written) => written,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM | Errno::NOBUFS) => 0,
            Err(error) => {
                self.broken.get_or_insert(error);
                // Unless the connection has gone, nothing else would end the reading half.
                if !matches!(error, Errno::PIPE | Errno::CONNRESET) {
                    let _ = socket.socket().shutdown(Shutdown::Read);
                }
                0
            }
        };
        let of_batch = written.min(waiting.len());
        self.full = written < waiting.len() + Bytes::total(direct);
        self.taken += (written - of_batch) as u64;
        self.batch_written += of_batch;
        if written > 0 {
            (self.corked, self.last_write) = (more, Some((round, Instant::now())));
            if !more {
                self.flushed = self.taken - (self.batch.len() - self.batch_written) as u64;
            }
        }
        if self.batch_written == self.batch.len() {
            self.batch.clear();
            (self.batch_written, self.last_batched) = (0, std::mem::take(&mut self.batched));
        }
        written - of_batch
    }
}
