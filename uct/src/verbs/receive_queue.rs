//! The shared receive queue: buffers on their way from the device, to the reader, and back.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rucx_ucs::Result;

use super::device::Device;
use super::queues::{BATCH, Segment, SharedReceives};
use crate::types::Endpoint;

pub enum Buffer {
    Shared(Segment),
    /// It came by the bypass.
    Rerouted(Vec<u8>),
}

/// A filled buffer.
pub struct Delivery {
    pub ep: Endpoint,
    pub buffer: Buffer,
    pub unread: Range<usize>,
}

pub struct ReceiveQueue {
    pub shared: SharedReceives,
    /// In order of arrival. It has room for every buffer.
    pub arrived: VecDeque<Delivery>,
    /// Read, and waiting to be posted together.
    spent: Vec<Segment>,
    /// Read, and kept for as long as those, since packets may point into them.
    spent_rerouted: Vec<Vec<u8>>,
    batch: usize,
}

impl ReceiveQueue {
    pub fn new(device: &Arc<Device>) -> Result<ReceiveQueue> {
        let count = device.tuning.receive_queue;
        let spent = (0..count as u32).map(Segment).collect();
        let mut receives = ReceiveQueue {
            shared: SharedReceives::new(device)?,
            arrived: VecDeque::with_capacity(count),
            spent,
            spent_rerouted: Vec::new(),
            batch: BATCH.min(count / 4),
        };
        receives.replenish()?;
        Ok(receives)
    }

    #[inline]
    pub fn deliver(&mut self, ep: Endpoint, segment: Segment, len: usize) {
        self.arrived.push_back(Delivery { ep, buffer: Buffer::Shared(segment), unread: 0..len });
    }

    pub fn deliver_rerouted(&mut self, ep: Endpoint, bytes: Vec<u8>) -> Result<()> {
        self.arrived.try_reserve(1)?;
        self.spent_rerouted.try_reserve(self.arrived.len() + 1)?;
        if !bytes.is_empty() {
            self.arrived.push_back(Delivery { ep, unread: 0..bytes.len(), buffer: Buffer::Rerouted(bytes) });
        }
        Ok(())
    }

    /// How many of `ep`'s segments have yet to be read. Each holds one of the peer's credits.
    pub fn unread(&self, ep: Endpoint) -> usize {
        self.arrived.iter().filter(|delivery| delivery.ep == ep).count()
    }

    /// Is done with the oldest delivery.
    #[inline(always)]
    pub fn pop(&mut self) {
        match self.arrived.pop_front().map(|delivery| delivery.buffer) {
            Some(Buffer::Shared(segment)) => self.spent.push(segment),
            Some(Buffer::Rerouted(bytes)) => self.spent_rerouted.push(bytes),
            None => {}
        }
    }

    #[inline]
    pub fn recycle(&mut self, segment: Segment) {
        self.spent.push(segment);
    }

    /// Throws away what `ep` has not read.
    pub fn discard(&mut self, ep: Endpoint) {
        for _ in 0..self.arrived.len() {
            match self.arrived.front().is_some_and(|delivery| delivery.ep == ep) {
                true => self.pop(),
                false => self.arrived.rotate_left(1),
            }
        }
    }

    /// Gives the spent buffers back to the device, in whole batches.
    #[inline]
    pub fn replenish(&mut self) -> Result<()> {
        self.spent_rerouted.clear();
        while self.spent.len() >= self.batch {
            self.shared.post(self.spent.drain(self.spent.len() - self.batch..))?;
        }
        Ok(())
    }
}
