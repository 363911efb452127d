//! What a receiver must not tell its peer while pieces of the peer's pool are on loan.
//!
//! The peer writes over a piece once it is released, or once we have hung up. The last loan to end does both, since
//! nothing may bring the receiver back to its ring.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::layout::{Channel, MappedChannel, WorkerSegment};
use super::ring::Cells;
use crate::sys::Control;
use crate::types::{Bytes, Lender};

/// Shared by all the loans of one ring that are out together.
pub(super) struct Hold {
    channel: MappedChannel,
    their_worker: WorkerSegment,
    control: Arc<Control>,
    /// How far the ring is to be released, or zero.
    tail: AtomicU64,
    is_closed: AtomicBool,
}

impl Hold {
    pub fn new(channel: MappedChannel, their_worker: WorkerSegment, control: Arc<Control>) -> Hold {
        Hold { channel, their_worker, control, tail: AtomicU64::new(0), is_closed: AtomicBool::new(false) }
    }

    pub fn defer_release(&self, tail: u64) {
        self.tail.store(tail, Relaxed);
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
        if let tail @ 1.. = *self.tail.get_mut() {
            // Another thread may have found the hold gone, and released more.
            self.channel.tail().fetch_max(tail, SeqCst);
            announce_room(&self.channel, &self.control);
        }
        if *self.is_closed.get_mut() {
            hang_up(&self.control);
        }
    }
}

/// Wakes the peer if it sleeps for want of room.
#[inline(always)]
pub(super) fn announce_room(channel: &Channel, control: &Control) {
    let wants_room = &channel.flags().wants_room;
    if wants_room.load(SeqCst) != 0 && wants_room.swap(0, SeqCst) != 0 {
        control.wake();
    }
}

/// Only our half: the peer's hang-up will say when it has stopped reading our pool.
pub(super) fn hang_up(control: &Control) {
    let _ = control.socket().shutdown(Shutdown::Write);
}
