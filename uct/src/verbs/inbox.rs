//! The shared receive queue: buffers on their way from the device, to the reader, and back.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;

use rucx_ucs::Result;

use super::abi::*;
use super::device::Device;
use super::library::{Blank, Owned, check};
use super::queues::{BATCH, Pool, Segment};
use crate::{Endpoint, Span};

/// A filled buffer.
pub struct Delivery {
    pub ep: Endpoint,
    pub segment: Segment,
    pub unread: Span,
}

pub struct Inbox {
    pub queue: Owned<ibv_srq>,
    /// In order of arrival. It has room for every buffer.
    pub arrived: VecDeque<Delivery>,
    /// Read, and waiting to be posted together.
    spent: Vec<Segment>,
    batch: usize,
    pool: Pool,
}

impl Inbox {
    pub fn new(device: &Arc<Device>) -> Result<Inbox> {
        let count = device.tuning.receive_queue;
        let pool = Pool::new(device, count)?;
        let mut shape = ibv_srq_init_attr::blank();
        (shape.attr.max_wr, shape.attr.max_sge) = (count as u32, 1);
        // SAFETY: the queue is new, and is dropped before the pool, which keeps the device.
        let queue = unsafe {
            Owned::new(
                (device.ibv.ibv_create_srq)(device.protection.raw(), &mut shape),
                device.ibv.ibv_destroy_srq,
            )
        }
        .map_err(|error| device.refusal("create a shared receive queue", error))?;
        let spent = (0..count as u32).map(Segment).collect();
        let mut inbox = Inbox {
            queue,
            arrived: VecDeque::with_capacity(count),
            spent,
            batch: BATCH.min(count / 4),
            pool,
        };
        inbox.replenish()?;
        Ok(inbox)
    }

    #[inline]
    pub fn deliver(&mut self, ep: Endpoint, segment: Segment, len: usize) {
        self.arrived.push_back(Delivery { ep, segment, unread: self.pool.span(segment).take(len) });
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
            self.post_batch()?;
        }
        Ok(())
    }

    fn post_batch(&mut self) -> Result<()> {
        let mut elements = [ibv_sge::blank(); BATCH];
        let mut requests = [ibv_recv_wr::blank(); BATCH];
        let (elements, requests) = (elements.as_mut_ptr(), requests.as_mut_ptr());
        let segments = self.spent.drain(self.spent.len() - self.batch..);
        // SAFETY: `batch` entries fit in both arrays, and the buffers are registered and unused.
        let returned = unsafe {
            for (index, segment) in segments.enumerate() {
                let next = if index + 1 < self.batch { requests.add(index + 1) } else { null_mut() };
                *elements.add(index) = self.pool.element(segment, self.pool.span(segment).len());
                *requests.add(index) =
                    ibv_recv_wr { wr_id: segment.0.into(), next, sg_list: elements.add(index), num_sge: 1 };
            }
            ibv_post_srq_recv(self.queue.raw(), requests, &mut null_mut())
        };
        check(returned, "post receive buffers")
    }
}
