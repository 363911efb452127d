//! Keeping a peer from writing over the pieces of its pool that are on loan.
//!
//! The ring is released as usual, so the peer can go on sending however long a loan lasts. A word beside the tail tells
//! it which pieces to leave alone. A hang-up would free them all, so that waits for the last loan to end.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::layout::{Channel, MappedChannel, WorkerSegment};
use super::ring::Position;
use crate::sys::Control;
use crate::types::{Bytes, Lender};

const NOTHING_KEPT: u64 = 0;

/// Shared by all the loans of one ring that are out together.
pub(super) struct Hold {
    channel: MappedChannel,
    their_worker: WorkerSegment,
    control: Arc<Control>,
    /// What it has put in the channel's word.
    kept: AtomicU64,
    is_closed: AtomicBool,
}

impl Hold {
    pub fn new(channel: MappedChannel, their_worker: WorkerSegment, control: Arc<Control>) -> Hold {
        let (kept, is_closed) = (AtomicU64::new(NOTHING_KEPT), AtomicBool::new(false));
        Hold { channel, their_worker, control, kept, is_closed }
    }

    /// Keeps the pieces of the records after `released`. Call it before releasing any of those.
    pub fn keep_after(&self, released: Position) {
        if self.kept.load(Relaxed) == NOTHING_KEPT {
            self.kept.store(released.0 + 1, Relaxed);
            self.channel.kept().store(released.0 + 1, Release);
        }
    }

    pub fn defer_hang_up(&self) {
        self.is_closed.store(true, Relaxed);
    }
}

impl Lender for Hold {
    fn memory(&self) -> Bytes<'_> {
        self.their_worker.pool().bytes()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let kept @ 1.. = *self.kept.get_mut() {
            // Another thread may have found the hold gone, and begun the next.
            _ = self.channel.kept().compare_exchange(kept, NOTHING_KEPT, Release, Relaxed);
        }
        if *self.is_closed.get_mut() {
            hang_up(&self.control);
        }
    }
}

/// How far the sender may take its pieces back, given that it has seen the ring `consumed` so far.
#[inline]
pub(super) fn given_back(channel: &Channel, consumed: Position) -> Position {
    channel.kept().load(Acquire).checked_sub(1).map_or(consumed, |kept| consumed.min(Position(kept)))
}

/// Only our half: the peer's hang-up will say when it has stopped reading our pool.
pub(super) fn hang_up(control: &Control) {
    let _ = control.socket().shutdown(Shutdown::Write);
}
