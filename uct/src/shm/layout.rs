//! Where things lie in the segments that workers share. A change here needs a new wire version.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rucx_ucs::Result;
use rucx_ucs::fork::Fd;

use super::cache::{prefetch_read, prefetch_write};
use super::doorbell::{self, Doorbell};
use super::ring::{CELL, Cells};
use super::staging::{BLOCK, BLOCKS, SKEW};
use crate::sys::mapping::{Mapping, Placement};
use crate::types::{BytesMut, Role};

pub(super) const SHARED_WORDS: usize = 128;
/// The fewest, in whole pages, that hold two records with a piece in each beside a batch that is yet to be released.
/// Every pair on a host has two rings, so a longer one costs memory by the square of the ranks.
const RING_CELLS: usize = 384;

/// Processors fetch lines in pairs, so words with different writers lie two lines apart.
#[repr(C, align(128))]
struct Apart<T>(T);

/// All that belongs to one direction between two workers.
#[repr(C)]
pub(super) struct Channel {
    read: Apart<Read>,
    flags: Apart<Flags>,
    /// Handed out by this direction's sender.
    pub shared_words: [AtomicU64; SHARED_WORDS],
    cells: [[AtomicU64; CELL / 8]; RING_CELLS],
}

/// How far the consumer has got.
#[repr(C)]
struct Read {
    tail: AtomicU64,
    /// See `hold`.
    kept: AtomicU64,
}

/// Read with every message and seldom written.
#[repr(C)]
pub(super) struct Flags {
    /// Set while the consumer polls this ring, so that the producer need not ring its doorbell.
    pub polled: AtomicU64,
    /// Set while the producer sleeps, waiting for room.
    pub wants_room: AtomicU64,
}

const _: () = assert!(size_of::<Channel>() == 13568, "the layout changed: raise the wire version");

impl Channel {
    #[inline(always)]
    pub fn flags(&self) -> &Flags {
        &self.flags.0
    }

    #[inline(always)]
    pub fn kept(&self) -> &AtomicU64 {
        &self.read.0.kept
    }

    /// The words of a record, less its first.
    #[inline(always)]
    pub fn body(&self, cell: usize, cells: usize) -> &[AtomicU64] {
        self.cells[cell..cell + cells].as_flattened().get(1..).unwrap_or_default()
    }
}

impl Cells for Channel {
    const COUNT: usize = RING_CELLS;

    #[inline(always)]
    fn first_word(&self, cell: usize) -> &AtomicU64 {
        &self.cells[cell][0]
    }

    #[inline(always)]
    fn clear_lines(&self, cells: std::ops::Range<usize>) {
        let lines = self.cells.as_chunks::<2>().0.get(cells.start / 2..cells.end.div_ceil(2));
        lines.unwrap_or_default().iter().for_each(|line| line[0][0].store(0, Ordering::Relaxed));
    }

    #[inline(always)]
    fn prefetch_write(&self, cell: usize) {
        prefetch_write(self.cells.as_ptr().wrapping_add(cell).cast());
    }

    #[inline(always)]
    fn prefetch_read(&self, cell: usize) {
        prefetch_read(self.cells.as_ptr().wrapping_add(cell).cast());
    }

    #[inline(always)]
    fn tail(&self) -> &AtomicU64 {
        &self.read.0.tail
    }
}

/// One channel of a pair's segment, which it keeps mapped.
#[derive(Clone)]
pub(super) struct MappedChannel {
    channel: &'static Channel,
    _mapping: Arc<Mapping>,
}

impl Deref for MappedChannel {
    type Target = Channel;

    #[inline(always)]
    fn deref(&self) -> &Channel {
        self.channel
    }
}

/// The segment of one pair of workers: a channel each way, the dialer's first.
pub(super) struct PairSegment {
    pub outgoing: MappedChannel,
    pub incoming: MappedChannel,
}

impl PairSegment {
    pub const LEN: usize = 2 * size_of::<Channel>();

    pub fn map(segment: &Fd, role: Role) -> Result<PairSegment> {
        let mapping = Arc::new(Mapping::shared(segment, 0, PairSegment::LEN, Placement::ANYWHERE)?);
        // SAFETY: the mapping is aligned and long enough, and a channel is all atomics. Each
        // reference is lent out only for as long as its holder, which keeps the mapping.
        let channels = unsafe { &*mapping.span().start().cast::<[Channel; 2]>() };
        let [dialers, acceptors] =
            channels.each_ref().map(|channel| MappedChannel { channel, _mapping: mapping.clone() });
        Ok(match role {
            Role::Dialer => PairSegment { outgoing: dialers, incoming: acceptors },
            Role::Acceptor => PairSegment { outgoing: acceptors, incoming: dialers },
        })
    }
}

/// After the pool's blocks come so many drafts, of this length. As with the blocks, only what is written takes memory.
pub(super) const FIRST_DRAFT: usize = BLOCKS * BLOCK;
pub(super) const DRAFTS: usize = 8;
pub(super) const DRAFT: usize = 256 << 10;

#[repr(C)]
struct Worker {
    doorbell: [AtomicU64; (4096 + SKEW) / 8],
    pool: [AtomicU64; (FIRST_DRAFT + DRAFTS * DRAFT) / 8],
}

/// The segment of one worker, which all its peers map: its doorbell, then its staging pool.
#[derive(Clone)]
pub(super) struct WorkerSegment {
    worker: &'static Worker,
    _mapping: Arc<Mapping>,
}

impl WorkerSegment {
    pub const LEN: usize = size_of::<Worker>();

    pub fn map(segment: &Fd) -> Result<WorkerSegment> {
        let mapping = Arc::new(Mapping::shared(segment, 0, WorkerSegment::LEN, Placement::ANYWHERE)?);
        // SAFETY: as for a pair's.
        Ok(WorkerSegment { worker: unsafe { &*mapping.span().start().cast() }, _mapping: mapping })
    }

    #[inline(always)]
    pub fn doorbell(&self) -> Doorbell<'_> {
        Doorbell(&self.worker.doorbell[..doorbell::WORDS])
    }

    #[inline(always)]
    pub fn pool(&self) -> BytesMut<'_> {
        BytesMut::of_words(&self.worker.pool)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mapping::create_segment;

    /// The ring's own tests and models run on storage that keeps the trait's `clear_lines`.
    #[test]
    fn a_channel_clears_the_same_cells_as_any_ring() {
        let segment = create_segment("rucx-pair", PairSegment::LEN as u64).unwrap();
        let channel = PairSegment::map(&segment, Role::Dialer).unwrap().outgoing;
        for start in [0, 2, RING_CELLS - 34, RING_CELLS] {
            for end in start..=RING_CELLS.min(start + 35) {
                (0..RING_CELLS).for_each(|cell| channel.first_word(cell).store(1, Ordering::Relaxed));
                channel.clear_lines(start..end);
                let cleared =
                    (0..RING_CELLS).filter(|cell| channel.first_word(*cell).load(Ordering::Relaxed) == 0);
                assert!(cleared.eq((start..end).step_by(2)), "{start}..{end}");
            }
        }
    }
}
