//! Finding the puts or gets at the head of a send queue that two processors may copy at once.

use std::ops::Range;

use rucx_ucs::{Result, Status};

use crate::access::Access;
use crate::conn::Cx;
use crate::memory::RemoteKey;
use crate::request::{Op, Request, Rma, Stage};
use crate::select::{Burst, Plan, SelectKey};
use crate::types::RequestId;
use crate::wire::Blocks;

/// A batch takes no further block once it is this long, so that its first operation does not end much later.
const LONG: usize = 8 << 20;

/// Consecutive puts, or gets, on one region. None writes where another does, so their order does not show in the data.
pub(super) struct Batch {
    pub key: RemoteKey,
    pub needs: Access,
    pub requests: Vec<RequestId>,
    pub blocks: Blocks,
}

/// The operation `first`, and those behind it that may take effect together with it: the blocks of its list, or
/// with `UCX_RMA_RELAXED_ORDER` any. The table for `selected` must give each the same `plan`.
pub(super) fn gather(cx: &Cx, first: RequestId, selected: SelectKey, plan: Plan) -> Result<Batch> {
    let Some(head @ Request { op: Op::Rma { key, kind, .. }, .. }) = cx.requests.get(first) else {
        return Err(Status::NoElem.into());
    };
    let conn = cx.conns.get(head.conn).ok_or(Status::NotConnected)?;
    let is_get = matches!(kind, Rma::Get { .. });
    let needs = if is_get { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
    let table =
        conn.link.as_ref().filter(|_| selected.burst != Burst::No).map(|link| link.tables().get(selected));
    let may_join = |next: &Request| {
        let Op::Rma { key: next_key, kind: next_kind, .. } = &next.op else { return false };
        let is_of_its_list = head.marks.is_part && next.marks.is_part && next.user_data == head.user_data;
        matches!((kind, next_kind), (Rma::Put, Rma::Put) | (Rma::Get { .. }, Rma::Get { .. }))
            && (is_of_its_list || cx.tuning().is_order_relaxed)
            && (next_key, next.stage, next.plan) == (key, Stage::Queued, None)
            && table.as_ref().is_some_and(|table| table.plan(next.end) == Some(plan))
    };
    let behind = conn.queue.operations.behind(first);
    let behind = behind.map_while(|id| Some((id, cx.requests.get(id).filter(|next| may_join(next))?)));
    let mut batch = Batch { key: key.clone(), needs, requests: Vec::new(), blocks: Blocks::default() };
    let mut written = Vec::new();
    for (id, request) in [(first, head)].into_iter().chain(behind).take(Blocks::MAX_COUNT) {
        let (&Op::Rma { at, .. }, Some(memory)) = (&request.op, request.buffer.contiguous()) else { break };
        let start = if is_get { memory.address().0 } else { at.0 };
        if batch.blocks.length() >= LONG
            || !add_if_apart(&mut written, start..start.saturating_add(memory.len() as u64))?
        {
            break;
        }
        batch.requests.try_reserve(1)?;
        batch.requests.push(id);
        batch.blocks.push(at, memory.address(), memory.len())?;
    }
    Ok(batch)
}

/// Adds a range to some that are sorted and apart. False if it overlaps one.
fn add_if_apart(ranges: &mut Vec<Range<u64>>, new: Range<u64>) -> Result<bool> {
    let place = ranges.partition_point(|range| range.end <= new.start);
    let is_apart = ranges.get(place).is_none_or(|next| new.end <= next.start);
    if is_apart {
        ranges.try_reserve(1)?;
        ranges.insert(place, new);
    }
    Ok(is_apart)
}
