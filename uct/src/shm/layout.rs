//! Where things lie in the segments that workers share. A change here needs a new wire version.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;

use rucx_ucs::Result;
use rucx_ucs::fork::Fd;

use super::doorbell::{self, Doorbell};
use super::ring::{CELL, Cells};
use super::staging::{BLOCK, BLOCKS};
use crate::mapping::{Mapping, Placement};
use crate::{Line, Role, Span};

pub(super) const SHARED_WORDS: usize = 128;
const RING_CELLS: usize = 384;

/// Processors fetch lines in pairs, so words with different writers lie two lines apart.
#[repr(C, align(128))]
struct Apart<T>(T);

/// All that belongs to one direction between two workers.
#[repr(C)]
pub(super) struct Channel {
    tail: Apart<AtomicU64>,
    flags: Apart<Flags>,
    /// Handed out by this direction's sender.
    pub shared_words: [AtomicU64; SHARED_WORDS],
    cells: [[AtomicU64; CELL / 8]; RING_CELLS],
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

    /// The bytes of a record, less its first word.
    #[inline(always)]
    pub fn body(&self, cell: usize, cells: usize) -> Span {
        let record = &self.cells[cell..cell + cells];
        Span::new(record.as_ptr().cast_mut().cast(), size_of_val(record)).skip(8)
    }
}

impl Cells for Channel {
    const COUNT: usize = RING_CELLS;

    #[inline(always)]
    fn first_word(&self, cell: usize) -> &AtomicU64 {
        &self.cells[cell][0]
    }

    #[inline(always)]
    fn summon(&self, cell: usize) {
        Line::of(&self.cells[cell]).summon();
    }

    #[inline(always)]
    fn tail(&self) -> &AtomicU64 {
        &self.tail.0
    }
}

/// The segment of one pair of workers: a channel each way, the dialer's first.
pub(super) struct PairSegment {
    outgoing: &'static Channel,
    incoming: &'static Channel,
    _mapping: Mapping,
}

impl PairSegment {
    pub const LEN: usize = 2 * size_of::<Channel>();

    pub fn map(segment: &Fd, role: Role) -> Result<PairSegment> {
        let mapping = Mapping::shared(segment, 0, PairSegment::LEN, Placement::ANYWHERE)?;
        // SAFETY: the mapping is aligned and long enough, and a channel is all atomics. The
        // references are lent out only for as long as `self`, which owns the mapping.
        let [dialers, acceptors] = unsafe { &*mapping.span().start().cast::<[Channel; 2]>() };
        let (outgoing, incoming) = match role {
            Role::Dialer => (dialers, acceptors),
            Role::Acceptor => (acceptors, dialers),
        };
        Ok(PairSegment { outgoing, incoming, _mapping: mapping })
    }

    #[inline(always)]
    pub fn outgoing(&self) -> &Channel {
        self.outgoing
    }

    #[inline(always)]
    pub fn incoming(&self) -> &Channel {
        self.incoming
    }
}

/// The segment of one worker, which all its peers map: its doorbell, then its staging pool.
pub(super) struct WorkerSegment(Mapping);

impl WorkerSegment {
    const POOL_START: usize = 4096;
    pub const LEN: usize = WorkerSegment::POOL_START + BLOCKS * BLOCK;

    pub fn map(segment: &Fd) -> Result<WorkerSegment> {
        Mapping::shared(segment, 0, WorkerSegment::LEN, Placement::ANYWHERE).map(WorkerSegment)
    }

    #[inline(always)]
    pub fn doorbell(&self) -> Doorbell<'_> {
        Doorbell(&self.0.words()[..doorbell::WORDS])
    }

    #[inline(always)]
    pub fn pool(&self) -> Span {
        self.0.span().skip(WorkerSegment::POOL_START)
    }
}
