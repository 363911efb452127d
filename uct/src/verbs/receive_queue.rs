//! The shared receive queue: buffers on their way from the device, to the reader, and back.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rucx_ucs::Result;

use super::device::Device;
use super::queues::{BATCH, Segment, SharedReceives};
use crate::types::Endpoint;

/// A filled buffer.
pub struct Delivery {
    pub ep: Endpoint,
    pub segment: Segment,
    pub unread: Range<usize>,
}

pub struct ReceiveQueue {
    pub shared: SharedReceives,
    /// In order of arrival. It has room for every buffer.
    pub arrived: VecDeque<Delivery>,
    /// Read, and waiting to be posted together.
    spent: Vec<Segment>,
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
            batch: BATCH.min(count / 4),
        };
        receives.replenish()?;
        Ok(receives)
    }

    #[inline]
    pub fn deliver(&mut self, ep: Endpoint, segment: Segment, len: usize) {
        self.arrived.push_back(Delivery { ep, segment, unread: 0..len });
    }

    #[inline]
    pub fn recycle(&mut self, segment: Segment) {
        self.spent.push(segment);
    }

    /// Throws away what `ep` has not read.
    pub fn discard(&mut self, ep: Endpoint) {
        self.spent.extend(
            self.arrived.iter().filter(|delivery| delivery.ep == ep).map(|delivery| delivery.segment),
        );
        self.arrived.retain(|delivery| delivery.ep != ep);
    }

    /// Gives the spent buffers back to the device, in whole batches.
    #[inline]
    pub fn replenish(&mut self) -> Result<()> {
        while self.spent.len() >= self.batch {
            self.shared.post(self.spent.drain(self.spent.len() - self.batch..))?;
        }
        Ok(())
    }
}
