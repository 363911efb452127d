//! `rdma-copy`, `rdma-zero-copy` and `rdma-atomic`: a device reaches the peer's registered memory.
//!
//! Puts and gets take the rail that carries the messages, and wait for earlier one-sided messages. Those that
//! take several rails are in `rma_striped.rs`.

use rucx_ucs::cost::Cost;
use rucx_ucs::{Result, Status};
use rucx_uct::registration::Access;
use rucx_uct::{Piece, Posted, RemoteAddress, Target};
use rustc_hash::FxHashMap;

use super::interface::{Proto, Reason, Release, Step};
use super::rts;
use crate::access::{Atomic, AtomicOp, AtomicWidth, rehearse};
use crate::conn::{Cx, RdmaOp, ending, failure, rdma, replies};
use crate::memory::{DeviceWork, Pin, RemoteKey};
use crate::request::{Op, Request, Rma, Stage};
use crate::select::{
    Burst, Estimate, Local, Operation, Plan, Query, Registers, Registration, Remote, SelectKey,
};
use crate::types::{ConnId, Protocol, RequestId};
use crate::wire::Message;

const COPY: Protocol = Protocol::named("rdma-copy");
const ZERO_COPY: Protocol = Protocol::named("rdma-zero-copy");
const ATOMIC: Protocol = Protocol::named("rdma-atomic");

/// The registrations of the puts and gets under way.
#[derive(Default)]
pub(crate) struct Device {
    pins: FxHashMap<RequestId, (Piece, Pin)>,
}

/// One try at an atomic. A device has only two, on 64 bits; the rest are loops of compare-and-swap, each with a
/// `guess` at the aligned 64 bits around the word.
fn attempt(key: &RemoteKey, at: RemoteAddress, atomic: Atomic, guess: u64) -> Result<DeviceWork> {
    Ok(match (atomic.width, atomic.op) {
        (AtomicWidth::Bits64, AtomicOp::Add) => DeviceWork::FetchAdd(atomic.operand),
        (AtomicWidth::Bits64, AtomicOp::CompareSwap { expected }) => {
            DeviceWork::CompareSwap { expected, new: atomic.operand }
        }
        _ => DeviceWork::CompareSwap { expected: guess, new: rehearse(key.bounds(), at, atomic, guess)?.1 },
    })
}

/// A card acknowledges a write before that is in memory, where another card's atomic could pass it. A message on the same
/// rail arrives only after it, so its reply shows that it has landed. False if there is no room to ask.
fn land_writes(cx: &mut Cx, conn: ConnId) -> bool {
    let has_unlanded = cx.conns.get(conn).is_some_and(|conn| conn.one_sided.has_unlanded_write);
    let is_asked = !has_unlanded || replies::ask(cx, conn, Message::Flush {}, RequestId::default(), 0);
    if let Some(conn) = cx.conns.get_mut(conn).filter(|_| is_asked) {
        conn.one_sided.has_unlanded_write = false;
    }
    is_asked
}

fn start_atomic(cx: &mut Cx, id: RequestId, plan: Plan) -> Result<Step> {
    let Some(&Request { op: Op::Rma { ref key, at, kind: Rma::Atomic(atomic) }, conn, endpoint, .. }) =
        cx.requests.get(id)
    else {
        return Ok(Step::Moved);
    };
    let (device, peer) =
        (key.atomic_device().unwrap_or_default(), cx.conns.get(conn).ok_or(Status::NotConnected)?);
    let rail = peer
        .link
        .as_ref()
        .and_then(|link| link.rails.as_ref()?.each().find(|(_, rail)| rail.theirs == device));
    let (lane, device_key) = rail.map(|(_, rail)| rail.lane).zip(key.device_key(device)).ok_or_else(|| {
        Status::Unsupported.because(format!(
            "the region's atomics are run by its owner's {}, which this endpoint does not reach; give both sides \
             the same UCX_ATOMIC_MODE and devices",
            device.escape_debug()
        ))
    })?;
    let (work, at) =
        (attempt(key, at, atomic, 0)?, Target { address: RemoteAddress(at.0 & !7), key: device_key });
    let is_other_rail = peer.link.as_ref().is_none_or(|link| link.messages != lane);
    if is_other_rail && (peer.one_sided.underway().all > 0 || !land_writes(cx, conn))
        || !replies::settle_messages(cx, conn)
    {
        return Ok(Step::Wait(Reason::Order));
    }
    rdma::queue(cx, RdmaOp { by: plan.by, conn, endpoint: Some(endpoint), lane, work, at, request: id })?;
    cx.requests.get_mut(id).ok_or(Status::NoElem)?.stage = Stage::Asked;
    cx.count_sent(endpoint, ATOMIC, atomic.width.bytes());
    Ok(Step::Moved)
}

impl Device {
    /// Posts the next part of a put or a get.
    fn transfer(&mut self, cx: &mut Cx, id: RequestId, selected: SelectKey, plan: Plan) -> Result<Step> {
        let Some(request @ &Request { op: Op::Rma { ref key, at, ref kind }, conn, endpoint, .. }) =
            cx.requests.get(id)
        else {
            return Ok(Step::Moved);
        };
        let (begun, is_get) =
            if let Rma::Get { asked } = kind { (*asked, true) } else { (request.done, false) };
        let rail = cx
            .link(conn)
            .and_then(|link| link.rails.as_ref()?.each().find(|(_, rail)| rail.lane == link.messages));
        let way = rail.and_then(|(_, rail)| {
            Some((rail.lane, rail.model.attr.transfers?, key.device_key(&rail.theirs)?))
        });
        // A notice rides in the header of its put's last message.
        let (Some((lane, limits, key)), Some(memory), false) =
            (way, request.buffer.in_one_piece(), matches!(kind, Rma::Notice(_)))
        else {
            return Ok(Step::by_messages(selected));
        };
        let (rest, total, is_new) = (memory.skip(begun), memory.len(), request.plan.is_none());
        if is_new && cx.ifaces.is_rerouted(lane) {
            return Ok(Step::by_messages(selected));
        }
        if is_new && !replies::settle_messages(cx, conn) {
            return Ok(Step::Wait(Reason::Order));
        }
        let request = cx.requests.get_mut(id).ok_or(Status::NoElem)?;
        if is_new && plan.protocol == ZERO_COPY {
            self.pins.try_reserve(1)?;
            let Some(pinned) = cx.registrations.pin(
                lane.iface,
                &request.buffer,
                total,
                if is_get { Access::READ } else { Access::WRITE },
            ) else {
                return Ok(Step::Reselect(SelectKey { registration: Registration::Refused, ..selected }));
            };
            self.pins.insert(id, pinned);
        }
        request.plan = Some(plan);
        let piece =
            self.pins.get(&id).map(|(whole, _)| Piece { span: rest.take(limits.pinned.max), ..*whole });
        // A copied put needs its buffer no longer.
        let (work, user) = match (piece, is_get) {
            (Some(piece), true) => (DeviceWork::Read(piece), id),
            (Some(piece), false) => (DeviceWork::Write(piece), id),
            (None, true) => (DeviceWork::ReadCopy(rest.take(limits.copied.max)), id),
            (None, false) => (DeviceWork::WriteCopy(rest.take(limits.copied.max)), RequestId::default()),
        };
        let (at, next) = (Target { address: at.offset(begun), key }, begun + work.len());
        let posted = rdma::post(
            cx,
            RdmaOp { by: plan.by, conn, endpoint: Some(endpoint), lane, work, at, request: user },
        );
        if next == total || posted != Ok(Posted::Yes) {
            cx.ifaces.push(lane.iface);
        }
        if posted? == Posted::NoRoom {
            return Ok(Step::Wait(Reason::Room));
        }
        let request = cx.requests.get_mut(id).ok_or(Status::NoElem)?;
        *if let Op::Rma { kind: Rma::Get { asked }, .. } = &mut request.op {
            asked
        } else {
            &mut request.done
        } = next;
        if next == total {
            request.stage = Stage::Asked;
            cx.count_sent(endpoint, plan.protocol, total);
            if user != id {
                ending::complete(cx, id);
            }
        }
        Ok(Step::Moved)
    }

    fn end(&mut self, cx: &mut Cx, op: RdmaOp, old: u64) -> Result<()> {
        let id = op.request;
        let Some(request) = cx.requests.get_mut(id) else { return Ok(()) };
        let Op::Rma { key, at, kind } = &request.op else { return Ok(()) };
        match (kind, op.work) {
            (&Rma::Atomic(atomic), tried) => {
                let work = attempt(key, *at, atomic, old)?;
                if let (
                    DeviceWork::CompareSwap { expected: was, .. },
                    DeviceWork::CompareSwap { expected, .. },
                ) = (tried, work)
                    && was != expected
                {
                    return rdma::queue(cx, RdmaOp { work, ..op });
                }
                request.buffer.store(rehearse(key.bounds(), *at, atomic, old)?.0);
                request.done = request.end;
            }
            (Rma::Get { .. }, work) => request.done += work.len(),
            (_, work) if op.at.address.offset(work.len()) != at.offset(request.end) => return Ok(()),
            _ => {}
        }
        if request.done == request.end {
            self.pins.remove(&id);
        }
        rts::complete_if_whole(cx, id);
        Ok(())
    }
}

impl Proto for Device {
    fn estimate(Query { key, lanes, tuning }: Query<'_>) -> Vec<Estimate<'_>> {
        if key.remote == Remote::DeviceAtomics {
            let rail = lanes.rails.first().unwrap_or(&lanes.messages);
            return vec![Estimate::new(
                ATOMIC,
                &rail.name,
                Cost::fixed(rail.attr.latency) * 2.0,
                Registers::Nothing,
            )];
        }
        let is_reached = key.op == Operation::PutGet
            && matches!(
                key.remote,
                Remote::Registered | Remote::Allocated | Remote::Gpu | Remote::GpuByOneRail
            );
        let Some((rail, limits)) =
            lanes.rails.first().filter(|_| is_reached).and_then(|rail| Some((rail, rail.attr.transfers?)))
        else {
            return Vec::new();
        };
        // Behind one-sided messages it must first ask whether those have taken effect.
        let start =
            Cost::fixed(rail.attr.latency) + lanes.trip() * if key.burst == Burst::No { 0.0 } else { 2.0 };
        if key.local == Local::Gpu {
            let cost = start + rail.distance_from(key.gpu).add_to(limits.pinned.cost);
            let registers = Registers::OnGpu(&lanes.rails[..1]);
            return vec![match lanes.gpu_direct() {
                Ok(()) => Estimate::new(ZERO_COPY, &rail.name, cost, registers),
                Err(reason) => Estimate::impossible(ZERO_COPY, reason),
            }];
        }
        if key.local != Local::Contiguous {
            return [COPY, ZERO_COPY]
                .map(|it| Estimate::impossible(it, "the data is not in one buffer of the host's"))
                .into();
        }
        let copy = Estimate::new(COPY, &rail.name, start + limits.copied.cost, Registers::Nothing);
        let zero_copy = Estimate::new(ZERO_COPY, &rail.name, start + limits.pinned.cost, Registers::on(rail));
        match tuning.zero_copy_from.given().filter(|_| key.registration != Registration::Refused) {
            Some(size) => vec![
                copy.below(size.bytes(), "UCX_ZCOPY_THRESH"),
                zero_copy.from(size.bytes(), "UCX_ZCOPY_THRESH"),
            ],
            None => vec![copy, zero_copy],
        }
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        let step = if plan.protocol == ATOMIC {
            start_atomic(cx, id, plan)
        } else {
            self.transfer(cx, id, key, plan)
        };
        step.map_err(|error| ending::abort(cx, id, error)).unwrap_or(Step::Moved)
    }

    fn on_completion(&mut self, cx: &mut Cx, op: RdmaOp, result: Result<u64>) {
        let is_lost = result.is_err() && rdma::has_lane_ended(cx, op);
        let Err(error) = result.and_then(|old| self.end(cx, op, old)) else { return };
        let (peer, ep) = (cx.name_of(op.conn), op.endpoint.unwrap_or_default());
        let error = error.context(format_args!("{} {peer}", if is_lost { "lost" } else { "accessing" }));
        if cx.requests.get(op.request).is_some() {
            ending::abort(cx, op.request, error);
        } else if is_lost && cx.conns.get(op.conn).is_some_and(|conn| !conn.has_aborted_all()) {
            failure::lose(cx, ep, error);
        }
    }

    fn abort(&mut self, _: &mut Cx, id: RequestId, _: &mut Request) -> Release {
        self.pins.remove(&id);
        Release::Free
    }
}
