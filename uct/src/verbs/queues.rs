//! The device's queues, and the registered buffers that they use.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rucx_ucs::{Error, Result};

use super::abi::ibv_qp_attr_mask as Mask;
use super::abi::ibv_qp_state::*;
use super::abi::*;
use super::address::Address;
use super::context::QpNumber;
use super::device::Device;
use super::library::{Blank, Ibv, Lent, Owned, Query, check, lend};
use super::packets::{Count, Mtu};
use crate::registration::{Extent, Pin};
use crate::sys::{Mapping, Placement};
use crate::types::{BytesMut, Span};

/// The most work requests that one call posts or polls.
pub const BATCH: usize = 16;
/// Less than this holds no message.
const MIN_INLINE: u32 = 32;
/// 0.64 ms before a sender tries again when the receive queue was empty, and no limit on how often.
const NOT_READY_DELAY: u8 = 12;
pub const NOT_READY_FOR_EVER: u8 = 7;

/// One of a [`Pool`]'s buffers.
#[derive(Clone, Copy, Debug)]
pub struct Segment(pub u32);

/// Equal buffers in one registration, which peers have no key to.
pub struct Pool {
    pin: Pin,
    memory: Mapping,
    len: usize,
    stride: usize,
}

impl Pool {
    pub fn new(device: &Arc<Device>, count: usize) -> Result<Pool> {
        let len = device.tuning.segment;
        let stride = len.next_multiple_of(64);
        let memory = Mapping::private(count * stride, Placement::ANYWHERE)?;
        let span = memory.span();
        // SAFETY: the mapping is ours. Before Linux 5.12, a fork would leave the device with the child's pages.
        let _ = unsafe {
            rustix::mm::madvise(span.start().cast(), span.len(), rustix::mm::Advice::LinuxDontFork)
        };
        let pin = device
            .pin(Extent::new(span.start().addr(), span.len()), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)?;
        Ok(Pool { pin, memory, len, stride })
    }

    #[inline(always)]
    pub fn span(&self, segment: Segment) -> Span {
        self.memory.span().skip(segment.0 as usize * self.stride).take(self.len)
    }

    /// The bytes of `segment`. The device may be using them.
    #[inline(always)]
    pub fn bytes(&self, segment: Segment) -> BytesMut<'_> {
        BytesMut::of_words(self.memory.words()).skip(segment.0 as usize * self.stride).take(self.len)
    }

    /// The first `len` bytes of `segment`, as a work request names them.
    #[inline(always)]
    pub fn element(&self, segment: Segment, len: usize) -> ibv_sge {
        ibv_sge { addr: self.span(segment).address().0, length: len as u32, lkey: self.pin.keys().local }
    }
}

/// The one completion queue of an interface. Once armed, a completion makes its descriptor readable.
pub struct Completions {
    ibv: &'static Ibv,
    pub queue: Owned<ibv_cq>,
    wake: Lent,
    channel: Owned<ibv_comp_channel>,
}

impl Completions {
    /// Has room for every receive and every work request, since a failure completes the unsignalled ones too.
    pub fn new(device: &Device) -> Result<Completions> {
        Completions::with_room(device, device.tuning.receive_queue + device.tuning.completions)
    }

    pub fn with_room(device: &Device, len: usize) -> Result<Completions> {
        let (ibv, context, len) = (device.context.ibv, device.context.handle.raw(), len as i32);
        // SAFETY: the objects are new, and the fields drop in the reverse order of their making.
        unsafe {
            let channel = Owned::new((ibv.ibv_create_comp_channel)(context), ibv.ibv_destroy_comp_channel)
                .map_err(|error| Error::os("create a completion channel", error))?;
            let wake = lend((*channel.raw()).fd)?;
            let queue = Owned::new(
                (ibv.ibv_create_cq)(context, len, null_mut(), channel.raw(), 0),
                ibv.ibv_destroy_cq,
            )
            .map_err(|error| device.refusal("create a completion queue", error))?;
            Ok(Completions { ibv, queue, wake, channel })
        }
    }

    #[inline(always)]
    pub fn poll<'a>(&self, into: &'a mut [std::mem::MaybeUninit<ibv_wc>; BATCH]) -> &'a [ibv_wc] {
        // SAFETY: the device fills as many entries as it says. A queue that fails raises an event too.
        unsafe {
            let count = ibv_poll_cq(self.queue.raw(), BATCH as i32, into.as_mut_ptr().cast());
            std::slice::from_raw_parts(into.as_ptr().cast(), count.max(0) as usize)
        }
    }

    /// False if the device refuses, so that nobody sleeps on it.
    pub fn arm(&self) -> bool {
        // SAFETY: the queue is alive.
        unsafe { ibv_req_notify_cq(self.queue.raw(), 0) == 0 }
    }

    pub fn clear_wakes(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive, and has only this queue.
        unsafe {
            while (self.ibv.ibv_get_cq_event)(self.channel.raw(), &mut queue, &mut context) == 0 {
                (self.ibv.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsFd for Completions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }
}

/// The shared receive queue and its buffers. Fields drop in the order needed.
pub struct SharedReceives {
    pub queue: Arc<Owned<ibv_srq>>,
    pool: Pool,
}

impl SharedReceives {
    pub fn new(device: &Arc<Device>) -> Result<SharedReceives> {
        let (context, count) = (&device.context, device.tuning.receive_queue);
        let pool = Pool::new(device, count)?;
        let mut shape = ibv_srq_init_attr::blank();
        (shape.attr.max_wr, shape.attr.max_sge) = (count as u32, 1);
        // SAFETY: the queue is new, and is dropped before the pool, which keeps the device.
        let queue = unsafe {
            Owned::new(
                (context.ibv.ibv_create_srq)(context.protection.raw(), &mut shape),
                context.ibv.ibv_destroy_srq,
            )
        };
        Ok(SharedReceives {
            queue: Arc::new(queue.map_err(|error| device.refusal("create a shared receive queue", error))?),
            pool,
        })
    }

    /// Hands at most [`BATCH`] buffers to the device, and at least one.
    pub fn post(&mut self, segments: impl ExactSizeIterator<Item = Segment>) -> Result<()> {
        let mut elements = [ibv_sge::blank(); BATCH];
        let mut requests = [ibv_recv_wr::blank(); BATCH];
        let (elements, requests, count) =
            (elements.as_mut_ptr(), requests.as_mut_ptr(), segments.len().min(BATCH));
        // SAFETY: `count` entries fit in both arrays. The buffers are registered, and none is borrowed.
        let returned = unsafe {
            for (index, segment) in segments.take(count).enumerate() {
                let next = if index + 1 < count { requests.add(index + 1) } else { null_mut() };
                *elements.add(index) = self.pool.element(segment, self.pool.span(segment).len());
                *requests.add(index) =
                    ibv_recv_wr { wr_id: segment.0.into(), next, sg_list: elements.add(index), num_sge: 1 };
            }
            ibv_post_srq_recv(self.queue.raw(), requests, &mut null_mut())
        };
        check(returned, "post receive buffers")
    }

    /// The bytes at `range` of a buffer that a completion has named, and that has not been posted since.
    #[inline(always)]
    pub fn filled(&self, segment: Segment, range: Range<usize>) -> &[u8] {
        let span = self.pool.span(segment).take(range.end).skip(range.start);
        // SAFETY: the bytes are the pool's. The device has written them, and gets them back only by `post`.
        unsafe { std::slice::from_raw_parts(span.start(), span.len()) }
    }
}

/// One end of a reliable connection.
pub struct QueuePair {
    ibv: &'static Ibv,
    pub queue: Owned<ibv_qp>,
    pub number: QpNumber,
    pub inline: usize,
    /// These two are set when it is connected.
    pub mtu: Mtu,
    first_received: u32,
    /// What it was made from, which must outlive it.
    _parts: (Arc<Completions>, Option<Arc<Owned<ibv_srq>>>, Arc<Device>),
}

impl QueuePair {
    pub fn new(
        device: &Arc<Device>,
        completions: &Arc<Completions>,
        receives: &SharedReceives,
    ) -> Result<QueuePair> {
        let tuning = &device.tuning;
        QueuePair::make(device, completions, Some(receives), tuning.send_queue, tuning.inline as u32)
    }

    /// One that takes no messages, and has room for `depth` requests.
    pub fn bare(device: &Arc<Device>, completions: &Arc<Completions>, depth: usize) -> Result<QueuePair> {
        QueuePair::make(device, completions, None, depth, 0)
    }

    fn make(
        device: &Arc<Device>,
        completions: &Arc<Completions>,
        receives: Option<&SharedReceives>,
        depth: usize,
        mut inline: u32,
    ) -> Result<QueuePair> {
        let ibv = device.context.ibv;
        // A device does not say how much it takes inline, except by refusing more, and bnxt_re then sets no `errno`.
        let (queue, granted) = loop {
            let mut shape = ibv_qp_init_attr {
                send_cq: completions.queue.raw(),
                recv_cq: completions.queue.raw(),
                srq: receives.map_or(null_mut(), |receives| receives.queue.raw()),
                qp_type: ibv_qp_type::IBV_QPT_RC,
                ..Blank::blank()
            };
            if receives.is_none() {
                // Some providers refuse an empty receive queue.
                (shape.cap.max_recv_wr, shape.cap.max_recv_sge) = (1, 1);
            }
            shape.cap.max_send_wr = depth as u32;
            shape.cap.max_send_sge = device.max_pieces as u32;
            shape.cap.max_inline_data = inline;
            // SAFETY: the queue is new, and keeps its parts alive.
            match unsafe {
                Owned::new(
                    (ibv.ibv_create_qp)(device.context.protection.raw(), &mut shape),
                    ibv.ibv_destroy_qp,
                )
            } {
                Ok(queue) => break (queue, shape.cap.max_inline_data),
                Err(_) if inline > 0 => inline = if inline > MIN_INLINE { inline * 3 / 4 } else { 0 },
                Err(error) => return Err(device.refusal("create a queue pair", error)),
            }
        };
        // SAFETY: the queue is alive.
        let number = QpNumber(unsafe { (*queue.raw()).qp_num });
        let parts = (completions.clone(), receives.map(|receives| receives.queue.clone()), device.clone());
        let (inline, mtu) = (granted as usize, Mtu::default());
        let pair = QueuePair { ibv, queue, number, inline, mtu, first_received: 0, _parts: parts };
        let initial = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: device.port.pkey_index,
            port_num: device.port.number,
            qp_access_flags: device.remote_access().bits(),
            ..Blank::blank()
        };
        pair.modify(initial, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS)?;
        Ok(pair)
    }

    pub fn modify(&self, mut attr: ibv_qp_attr, mask: Mask) -> Result<()> {
        // SAFETY: the queue is alive.
        let returned = unsafe {
            (self.ibv.ibv_modify_qp)(self.queue.raw(), &mut attr, (mask | Mask::IBV_QP_STATE).bits() as i32)
        };
        check(
            returned,
            if attr.qp_state == IBV_QPS_RTR {
                "find a route to the peer's port"
            } else {
                "set up a queue pair"
            },
        )
    }

    /// Connects along `route`, and makes the queue ready to send.
    pub fn connect(&mut self, device: &Device, route: Route, theirs: &Address) -> Result<()> {
        let tuning = &device.tuning;
        let mut receiving = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: route.path,
            path_mtu: route.mtu.min(device.port.mtu).min(theirs.mtu.into()),
            dest_qp_num: theirs.queue_pair().0,
            rq_psn: route.first_received,
            max_dest_rd_atomic: tuning.reads,
            min_rnr_timer: NOT_READY_DELAY,
            ..Blank::blank()
        };
        (self.mtu, self.first_received) = (Mtu(receiving.path_mtu), receiving.rq_psn);
        receiving.ah_attr.sl = tuning.service_level.unwrap_or(route.path.sl);
        let found = Some(route.path.grh.traffic_class).filter(|class| *class != 0);
        receiving.ah_attr.grh.traffic_class =
            tuning.traffic_class.or(found).unwrap_or(device.port.traffic_class);
        let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        self.modify(receiving, path | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER)?;
        let sending = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: route.first_sent,
            timeout: tuning.timeout_code(),
            retry_cnt: tuning.retries,
            rnr_retry: NOT_READY_FOR_EVER,
            max_rd_atomic: tuning.reads.min(theirs.reads),
            ..Blank::blank()
        };
        let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.modify(sending, retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Stops the queue in both directions.
    pub fn halt(&self) {
        // It fails only if the device has, which stops the queue too.
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Blank::blank() }, Mask::empty());
    }

    /// How many packets it has taken. No device promises to know that once the queue has stopped, so it may be false.
    pub fn taken(&self) -> Option<Count> {
        let (query, mask) = (Query::get().ok()?, Mask::IBV_QP_RQ_PSN.bits() as i32);
        let (mut attr, mut shape) = (ibv_qp_attr::blank(), ibv_qp_init_attr::blank());
        // SAFETY: the queue is alive, and the call fills both places.
        let returned = unsafe { (query.ibv_query_qp)(self.queue.raw(), &mut attr, mask, &mut shape) };
        (returned == 0).then(|| Count::between(self.first_received, attr.rq_psn))
    }
}

/// The way to a peer's queue pair, and the packet sequence numbers to start with.
#[derive(Clone, Copy)]
pub struct Route {
    pub path: ibv_ah_attr,
    pub mtu: ibv_mtu::Type,
    pub first_sent: u32,
    pub first_received: u32,
}

impl Route {
    /// The route that two offers describe by themselves.
    pub fn between(device: &Device, ours: &Address, theirs: &Address) -> Result<Route> {
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: theirs.gid },
            flow_label: 0,
            sgid_index: device.port.gid_index(&device.context)?,
            hop_limit: u8::MAX,
            traffic_class: 0,
        };
        let path = ibv_ah_attr {
            grh,
            dlid: theirs.lid.get(),
            sl: 0,
            src_path_bits: 0,
            static_rate: 0,
            is_global: ours.is_routed_to(theirs).into(),
            port_num: device.port.number,
        };
        Ok(Route {
            path,
            mtu: device.port.mtu,
            first_sent: ours.first_sequence.get(),
            first_received: theirs.first_sequence.get(),
        })
    }
}
