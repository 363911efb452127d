//! `rdma-zero-copy` on several rails: a long put or get, in a stripe for each.
//!
//! Nothing orders two rails. So it starts once all earlier one-sided operations have taken effect, and stays at the
//! head of the send queue until it has too. That also lets it begin again if a rail fails.
//!
//! A card acknowledges a write before that is in memory, where work by another card could pass it. A read through the
//! same card waits for it, so one follows each stripe of a put, and any earlier write on the first rail.

use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::{Result, Status};
use rucx_uct::Target;
use rucx_uct::registration::Access;
use rustc_hash::FxHashMap;

use super::interface::{Proto, Reason, Release, Step};
use crate::access::Access as Rights;
use crate::conn::stripes::{self, Stripes};
use crate::conn::{Cx, Rail, Rails, RdmaOp, Wants, ending, rdma, replies};
use crate::datatype::HeapBuf;
use crate::memory::{DeviceWork, RemoteKey};
use crate::request::{Op, Request, Rma};
use crate::select::{
    Burst, Estimate, LaneModel, Local, Operation, Plan, Query, Registers, Registration, Remote, SelectKey,
};
use crate::types::{Protocol, RequestId};

const ZERO_COPY: Protocol = Protocol::named("rdma-zero-copy");
const WAIT: Step = Step::Wait(Reason::Order);

#[derive(Default)]
pub(crate) struct Striped {
    transfers: FxHashMap<RequestId, Transfer>,
}

struct Transfer {
    /// Empty while it only waits for earlier writes to land.
    stripes: Stripes,
    /// Where the reads that follow writes leave their byte.
    scratch: HeapBuf,
    /// The pieces of work that have yet to end.
    left: usize,
    has_failed: bool,
}

/// Beside its own way there, it waits a round trip for what is ahead, and keeps what follows waiting for one.
fn row<'a>(Query { key, lanes, .. }: Query<'a>, rails: &'a [LaneModel]) -> Option<Estimate<'a>> {
    let settling = lanes.trip() * if key.burst == Burst::No { 0.0 } else { 2.0 };
    let (mut cost, mut speed) = (settling + Cost::fixed(rails.first()?.attr.latency) * 5.0, 0.0);
    for rail in rails {
        let work = rail.transferring(key.gpu)?;
        (cost, speed) = (cost + Cost::fixed(work.fixed), speed + 1.0 / work.per_byte.0);
    }
    let (names, cost) =
        (rails.iter().map(|rail| rail.name.as_str()), Cost { per_byte: Seconds(1.0 / speed), ..cost });
    let registers = if key.local == Local::Gpu { Registers::OnGpu(rails) } else { Registers::Here(rails) };
    Some(Estimate::new(ZERO_COPY, &names.collect::<Vec<_>>().join("+"), cost, registers))
}

/// Whether the rails of a plan all serve the GPU's region of `key` as well as the first does. Only the key knows that.
fn serve_alike(rails: &Rails, plan: Plan, key: &RemoteKey) -> bool {
    let mut ranks = rails
        .each()
        .filter(|(slot, _)| plan.uses_rail(*slot))
        .map(|(_, rail)| key.nearer_devices(&rail.theirs));
    // The read that follows a stripe of a put needs the right.
    let first = ranks.next().flatten().filter(|_| key.bounds().access.contains(Rights::REMOTE_READ));
    first.is_some_and(|first| ranks.all(|rank| rank.is_some_and(|rank| rank <= first)))
}

impl Striped {
    fn add(&mut self, cx: &mut Cx, id: RequestId, plan: Plan, stripes: Stripes) -> Result<&mut Transfer> {
        self.transfers.try_reserve(1)?;
        let transfer = Transfer { stripes, scratch: HeapBuf::new(1)?, left: 0, has_failed: false };
        cx.requests.get_mut(id).ok_or(Status::NoElem)?.plan = Some(plan);
        Ok(self.transfers.entry(id).or_insert(transfer))
    }

    fn start(&mut self, cx: &mut Cx, id: RequestId, selected: SelectKey, plan: Plan) -> Result<Step> {
        let Some(&Request { op: Op::Rma { ref key, at, ref kind }, conn, endpoint, .. }) =
            cx.requests.get(id)
        else {
            return Ok(Step::Moved);
        };
        let (key, is_get) = match kind {
            Rma::Put => (key.clone(), false),
            Rma::Get { .. } => (key.clone(), true),
            // A notice rides in the header of its put's last message.
            _ => return Ok(Step::by_messages(selected)),
        };
        let key_on = |slot, rail: &Rail| key.device_key(&rail.theirs).filter(|_| plan.uses_rail(slot));
        let rails = cx.link(conn).and_then(|link| link.rails.as_ref());
        if !rails.is_some_and(|rails| rails.each().any(|(slot, rail)| key_on(slot, rail).is_some())) {
            return Ok(Step::by_messages(selected));
        }
        if key.is_on_gpu() && !rails.is_some_and(|rails| serve_alike(rails, plan, &key)) {
            return Ok(Step::Reselect(SelectKey { remote: Remote::GpuByOneRail, ..selected }));
        }
        let is_behind = cx.conns.get(conn).is_some_and(|conn| conn.one_sided.underway().all > 0);
        if !replies::settle_messages(cx, conn) || is_behind {
            return Ok(WAIT);
        }
        if cx.conns.get(conn).is_some_and(|conn| conn.one_sided.has_unlanded_write) {
            let first = cx
                .link(conn)
                .and_then(|link| link.rails.as_ref()?.each().find(|(_, rail)| rail.lane == link.messages));
            let Some((lane, key)) =
                first.and_then(|(_, rail)| Some((rail.lane, key.device_key(&rail.theirs)?)))
            else {
                return Ok(Step::by_messages(selected));
            };
            let transfer = self.add(cx, id, plan, Stripes::new())?;
            let (work, at) = (DeviceWork::ReadCopy(transfer.scratch.span()), Target { address: at, key });
            rdma::queue(
                cx,
                RdmaOp { by: plan.by, conn, endpoint: Some(endpoint), lane, work, at, request: id },
            )?;
            transfer.left += 1;
            return Ok(WAIT);
        }
        let access = if is_get { Access::READ } else { Access::WRITE };
        let Some(stripes) = stripes::cut(cx, id, at, access, key_on) else {
            return Ok(Step::Reselect(SelectKey { registration: Registration::Refused, ..selected }));
        };
        let transfer = self.add(cx, id, plan, stripes)?;
        for stripe in &transfer.stripes {
            let (lane, work) = (stripe.lane, if is_get { DeviceWork::Read } else { DeviceWork::Write });
            let landing = (!is_get).then(|| (DeviceWork::ReadCopy(transfer.scratch.span()), stripe.end()));
            for (work, at) in stripe.pieces().map(|(piece, at)| (work(piece), at)).chain(landing) {
                rdma::queue(
                    cx,
                    RdmaOp { by: plan.by, conn, endpoint: Some(endpoint), lane, work, at, request: id },
                )?;
                transfer.left += 1;
            }
        }
        Ok(WAIT)
    }
}

impl Proto for Striped {
    /// The first few rails together. The first alone is `rma_device`'s.
    fn estimate(query: Query<'_>) -> Vec<Estimate<'_>> {
        let (Query { key, lanes, .. }, least) = (query, query.tuning.zero_copy_from.given());
        let is_reached = matches!(key.remote, Remote::Registered | Remote::Allocated | Remote::Gpu);
        let is_direct =
            key.local == Local::Contiguous || key.local == Local::Gpu && lanes.gpu_direct().is_ok();
        if (key.op, is_direct, is_reached) != (Operation::PutGet, true, true) {
            return Vec::new();
        }
        // Stripes go by the speeds of the links, so a rail that is further from our GPU would hold the others up.
        let distance = |rail: &LaneModel| rail.distance_from(key.gpu).latency.0;
        let alike = lanes.rails.iter().take_while(|rail| distance(rail) <= distance(&lanes.rails[0])).count();
        let rows = (2..=alike).filter_map(|count| row(query, &lanes.rails[..count]));
        rows.map(|row| row.from(least.map_or(0, |size| size.bytes()), "UCX_ZCOPY_THRESH")).collect()
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        if self.transfers.contains_key(&id) {
            return WAIT;
        }
        self.start(cx, id, key, plan).map_err(|error| ending::abort(cx, id, error)).unwrap_or(Step::Moved)
    }

    fn on_completion(&mut self, cx: &mut Cx, op: RdmaOp, result: Result<u64>) {
        let id = op.request;
        let Some(transfer) = self.transfers.get_mut(&id).filter(|_| cx.requests.get(id).is_some()) else {
            return;
        };
        (transfer.left, transfer.has_failed) = (transfer.left - 1, transfer.has_failed || result.is_err());
        match result {
            Err(error) if rdma::is_peer_lost(cx, op) => {
                return ending::abort(cx, id, error.context(format_args!("lost {}", cx.name_of(op.conn))));
            }
            Err(error) if !rdma::has_lane_ended(cx, op) => return ending::abort(cx, id, error),
            _ => {}
        }
        let ended = (transfer.left == 0).then(|| self.transfers.remove(&id)).flatten();
        let Some((ended, request)) = ended.zip(cx.requests.get_mut(id)) else { return };
        let (endpoint, len) = (request.endpoint, request.end);
        if let Some(conn) = cx.conns.get_mut(op.conn).filter(|_| !ended.has_failed) {
            conn.one_sided.has_unlanded_write = false;
        }
        if ended.has_failed || ended.stripes.is_empty() {
            // It has yet to begin, or a rail is being dropped. The tables of the rails that are left choose again.
            request.plan = None;
        } else {
            request.done = len;
            cx.count_sent(endpoint, ZERO_COPY, len);
            ending::complete(cx, id);
        }
        cx.want(op.conn, Wants::SEND);
    }

    fn abort(&mut self, _: &mut Cx, id: RequestId, _: &mut Request) -> Release {
        self.transfers.remove(&id);
        Release::Free
    }
}
