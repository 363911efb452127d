//! The operation that each test starts.

use std::rc::Rc;
use std::sync::Arc;

use rucx_ucp::op::{Fetch, Plain, Transfer};
use rucx_ucp::{AmId, Atomic, GpuBuffer, MemoryType, Mode, Pieces, RemoteKey, Tag, Word};
use rucx_ucs::{Result, Status};

use super::payload::{self, Incoming, Outgoing};
use super::pipeline::{Link, Pipeline, Sender, Steps};
use super::plan::{Layout, Plan, Test};

pub const DATA: Tag = Tag(1);
pub const AM: AmId = AmId(1);

/// The last byte of each put in a ping-pong, in turn: its change tells the target that the put has come.
pub const MARKS: [u8; 2] = [0xfe, 0xff];

/// Operations that write to us cannot share a buffer. More than this would measure the processor's cache.
const RECEIVE_BUDGET: usize = 256 << 10;

pub fn sender<M: Mode>(link: &Rc<Link<M>>, plan: &Plan, key: Option<RemoteKey>) -> Result<Box<dyn Sender>> {
    match (plan.test, key) {
        (Test::UcpGet, Some(key)) if plan.uses_gpu() => gets::<Pieces<GpuBuffer>, M>(link, plan, key),
        (Test::UcpGet, Some(key)) if plan.receive_layout == Layout::Iov => {
            gets::<Pieces<Vec<u8>>, M>(link, plan, key)
        }
        (Test::UcpGet, Some(key)) => gets::<Vec<u8>, M>(link, plan, key),
        (test, Some(key)) if test.is_atomic() && plan.size() == 4 => Ok(atomics::<u32, M>(link, plan, key)),
        (test, Some(key)) if test.is_atomic() => Ok(atomics::<u64, M>(link, plan, key)),
        (test, None) if test.needs_region() => {
            Err(Status::InvalidParam.because("the other side sent no key"))
        }
        (_, key) if plan.uses_gpu() => sends::<Pieces<Arc<GpuBuffer>>, M>(link, plan, key),
        (_, key) if plan.send_layout == Layout::Iov => sends::<Pieces<Arc<Vec<u8>>>, M>(link, plan, key),
        (_, key) => sends::<Arc<_>, M>(link, plan, key),
    }
}

/// Up to `window` buffers to receive into.
pub fn rooms<B: Incoming>(plan: &Plan, memory: MemoryType, window: usize) -> Result<Vec<B>> {
    let shape = plan.shape(plan.receive_layout, memory);
    let count = (RECEIVE_BUDGET / plan.size().max(1)).clamp(1, window);
    (0..count).map(|_| B::blank(&shape)).collect()
}

fn sends<B: Outgoing, M: Mode>(
    link: &Rc<Link<M>>,
    plan: &Plan,
    key: Option<RemoteKey>,
) -> Result<Box<dyn Sender>> {
    let (test, header) = (plan.test, vec![0; plan.method.am_header]);
    let shape = plan.shape(plan.send_layout, plan.send_memory);
    let buffers = if test == Test::UcpPutLat {
        let marked = |mark| B::cut([payload::message(plan.size() - 1)?, vec![mark]].concat(), &shape);
        MARKS.into_iter().map(marked).collect::<Result<_>>()?
    } else {
        let message = B::cut(payload::message(plan.size())?, &shape)?;
        (0..plan.window).map(|_| message.share()).collect()
    };
    let start = move |Link { endpoint, .. }: &Link<M>, data: B| {
        Ok(match (test, &key) {
            (_, Some(key)) => endpoint.put(key, 0, data),
            (Test::TagSyncLat | Test::TagSyncBw, _) => endpoint.send_sync(DATA, data),
            (Test::StreamLat | Test::StreamBw, _) => endpoint.stream_send(data),
            (Test::UcpAmLat | Test::UcpAmBw, _) => endpoint.send_am(AM, &header, data),
            _ => endpoint.send(DATA, data),
        })
    };
    let steps = Steps::<_, Transfer<B>, B> { start, end: |sent| Ok(sent?), check: |_| Ok(()) };
    Ok(Pipeline::boxed(link, buffers, steps))
}

fn gets<B: Incoming, M: Mode>(link: &Rc<Link<M>>, plan: &Plan, key: RemoteKey) -> Result<Box<dyn Sender>> {
    let start = move |link: &Link<M>, room: B| Ok(link.endpoint.get(&key, 0, room));
    let steps = Steps::<_, Transfer<B>, B> { start, end: |got| Ok(got?), check: B::check };
    Ok(Pipeline::boxed(link, rooms(plan, plan.send_memory, plan.window)?, steps))
}

fn atomics<W: Word + From<u8> + 'static, M: Mode>(
    link: &Rc<Link<M>>,
    plan: &Plan,
    key: RemoteKey,
) -> Box<dyn Sender> {
    let (one, slots) = (W::from(1), vec![(); plan.window]);
    let atomic = match plan.test {
        Test::UcpSwap => Atomic::Swap(one),
        Test::UcpCswap => Atomic::CompareSwap { expected: W::from(0), new: one },
        _ => Atomic::Add(one),
    };
    if plan.test == Test::UcpAdd {
        let start = move |link: &Link<M>, ()| Ok(link.endpoint.post_atomic(&key, 0, atomic));
        return Pipeline::boxed(
            link,
            slots,
            Steps::<_, Plain, ()> { start, end: |done| done, check: |_| Ok(()) },
        );
    }
    let start = move |link: &Link<M>, ()| Ok(link.endpoint.fetch_atomic(&key, 0, atomic));
    Pipeline::boxed(
        link,
        slots,
        Steps::<_, Fetch<W>, ()> { start, end: |old| old.map(drop), check: |_| Ok(()) },
    )
}
