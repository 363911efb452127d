//! `rendezvous-rdma`: the sender registers its buffer, and the receiver's devices read it in stripes.
//!
//! Whenever either side cannot, for want of a registration or of a rail, the table chooses again.

use std::time::Instant;

use arrayvec::ArrayVec;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::{Result, Status};
use rucx_uct::registration::Access;
use rustc_hash::FxHashMap;

use super::interface::{Proto, Release, Step, Taken};
use super::rts::{self, Offering};
use crate::conn::stripes::{self, Stripes};
use crate::conn::{Cx, Payload, Rail, RdmaOp, ending, rdma, send};
use crate::memory::{DeviceWork, Pin};
use crate::request::{Request, Stage};
use crate::select::{
    Estimate, GpuNumber, LaneModel, Local, Operation, Plan, Query, Registers, Registration, Remote, SelectKey,
};
use crate::tuning::Scheme;
use crate::types::{ConnId, Protocol, RequestId};
use crate::wire::{MAX_RAILS, Message, Offer, RailKeys, Rts};

const RDMA: Protocol = Protocol::named("rendezvous-rdma");

type Pins = ArrayVec<Pin, MAX_RAILS>;

#[derive(Default)]
pub(crate) struct Rdma {
    exposed: FxHashMap<RequestId, Exposed>,
    reads: FxHashMap<RequestId, Read>,
}

/// A send that the peer may read. It stays registered until the peer says that it will not, even once it has been
/// aborted, since a refused read would cost the rail its queue pair.
struct Exposed {
    conn: ConnId,
    _pins: Pins,
    revoked_at: Option<Instant>,
}

struct Read {
    conn: ConnId,
    send: RequestId,
    stripes: Stripes,
    /// The pieces of work that have yet to end.
    left: usize,
    has_failed: bool,
    is_revoked: bool,
}

/// Both sides register on every rail; then come the RTS, the read there and back, and the last word.
fn row<'a>(Query { key, lanes, .. }: Query<'a>, rails: &'a [LaneModel]) -> Option<Estimate<'a>> {
    let (mut cost, mut speed) = (lanes.trip() * 2.0 + Cost::fixed(rails.first()?.attr.latency) * 2.0, 0.0);
    for rail in rails {
        let read = rail.transferring(key.gpu)?;
        (cost, speed) = (cost + Cost::fixed(read.fixed), speed + 1.0 / read.per_byte.0);
    }
    let names: Vec<_> = rails.iter().map(|rail| rail.name.as_str()).collect();
    let registers = match (key.local, key.op) {
        (Local::Gpu, _) => Registers::OnGpu(rails),
        // By the time that the receiver chooses, the sender has paid.
        (_, Operation::Fetch) => Registers::Here(rails),
        _ => Registers::BothEnds(rails),
    };
    Some(
        Estimate::new(RDMA, &names.join("+"), Cost { per_byte: Seconds(1.0 / speed), ..cost }, registers)
            .rendezvous(),
    )
}

/// Of the rails that have their links and are offered, those of the plan, since another need not be worth a
/// registration. If the plan has none of them, all that are not far from the buffer.
fn usable(
    cx: &Cx,
    conn: ConnId,
    (plan, gpu): (Plan, GpuNumber),
    is_offered: impl Fn(usize) -> bool,
) -> Option<ArrayVec<usize, MAX_RAILS>> {
    let rails = cx.link(conn)?.rails.as_ref()?;
    let open = || rails.each().filter(|(slot, rail)| is_offered(*slot) && !cx.ifaces.is_rerouted(rail.lane));
    let has_chosen = open().any(|(slot, _)| plan.uses_rail(slot));
    let suits = |(slot, rail): &(usize, &Rail)| match has_chosen {
        true => plan.uses_rail(*slot),
        false => !rail.model.is_far_from(gpu),
    };
    Some(open().filter(suits).map(|(slot, _)| slot).collect())
}

impl Rdma {
    fn expose(&mut self, cx: &Cx, id: RequestId, gpu: GpuNumber, plan: Plan) -> Option<RailKeys> {
        let Request { conn, buffer, .. } = cx.requests.get(id).filter(|send| send.buffer.len() > 0)?;
        let (mut keys, mut pins) = (RailKeys::default(), Pins::new());
        let slots = usable(cx, *conn, (plan, gpu), |_| true)?;
        for (slot, rail) in cx.link(*conn)?.rails.as_ref()?.each().filter(|(slot, _)| slots.contains(slot)) {
            let Some((piece, pin)) =
                cx.registrations.pin(rail.lane.iface, buffer, buffer.len(), Access::REMOTE_READ)
            else {
                break;
            };
            keys.set(slot, piece.keys.remote);
            pins.push(pin);
        }
        self.exposed.try_reserve(1).ok().filter(|()| !pins.is_empty())?;
        self.exposed.insert(id, Exposed { conn: *conn, _pins: pins, revoked_at: None });
        Some(keys)
    }

    /// `None` if nothing was started.
    fn read(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, gpu: GpuNumber, plan: Plan) -> Option<()> {
        let (Some(Offer::Keys(keys)), conn) = (rts.offer, cx.requests.get(id)?.conn) else { return None };
        let slots = usable(cx, conn, (plan, gpu), |slot| keys.get(slot).is_some())?;
        let key = |slot, _: &Rail| keys.get(slot).filter(|_| slots.contains(&slot));
        let stripes = stripes::cut(cx, id, rts.address, Access::READ, key)?;
        self.reads.try_reserve(1).ok()?;
        let read = Read { conn, send: rts.send, stripes, left: 0, has_failed: false, is_revoked: false };
        let read = self.reads.entry(id).or_insert(read);
        cx.requests.get_mut(id)?.stage = Stage::Running;
        for stripe in &read.stripes {
            for (piece, at) in stripe.pieces() {
                let (lane, work) = (stripe.lane, DeviceWork::Read(piece));
                if let Err(error) =
                    rdma::queue(cx, RdmaOp { by: plan.by, conn, endpoint: None, lane, work, at, request: id })
                {
                    send::post(cx, conn, Message::Ack { send: rts.send, failure: Some(error.status()) });
                    ending::abort(cx, id, error);
                    return Some(());
                }
                read.left += 1;
            }
        }
        Some(())
    }

    /// The peer must have the revocation before it can read anything that the caller writes next.
    fn revoke(&mut self, cx: &mut Cx, id: RequestId, send: &Request) -> Option<Release> {
        let Exposed { conn, revoked_at, .. } = self.exposed.get_mut(&id)?;
        let since = *revoked_at.get_or_insert_with(|| {
            send::post(cx, *conn, Message::Revoke { send: id });
            cx.clock.now()
        });
        let (lane, is_sent) = (
            cx.link(*conn)?.messages,
            cx.conns.get(*conn).is_some_and(|it| it.is_open() && it.queue.takes_control()),
        );
        cx.ifaces.push(lane.iface);
        // A GPU's must have its answer too: freeing that memory may take the pages from under the peer's read.
        if is_sent && !send.buffer.is_on_gpu() && cx.ifaces.rma(lane.iface)?.is_idle(lane.ep) {
            return None;
        }
        if !rdma::is_hopeless(cx, *conn, since) {
            return Some(Release::InUse);
        }
        let lanes: ArrayVec<_, { MAX_RAILS + 1 }> = cx.link(*conn)?.rails.as_ref()?.lanes().collect();
        lanes.into_iter().for_each(|lane| rdma::cancel(cx, *conn, lane));
        None
    }
}

impl Proto for Rdma {
    /// A read by each rail alone, and by the first few together.
    fn estimate(query: Query<'_>) -> Vec<Estimate<'_>> {
        let Query { key, lanes, tuning } = query;
        let rails = &lanes.rails;
        let unreached = lanes.gpu_direct().err().filter(|_| key.local == Local::Gpu);
        match (key.local, key.remote, unreached) {
            _ if !key.may_wait() || rails.is_empty() => return Vec::new(),
            (Local::Pieces, ..) => return vec![Estimate::impossible(RDMA, "the data is in pieces")],
            (.., Some(reason)) => return vec![Estimate::impossible(RDMA, reason)],
            (_, Remote::Messages, _) => {
                return vec![Estimate::impossible(RDMA, "the sender's buffer is not on offer")];
            }
            _ => {}
        }
        let sets = rails.chunks(1).chain((2..=rails.len()).map(|count| &rails[..count]));
        // A further card is there for another GPU, and two that are far share the narrow way to this one.
        let are_as_near = |two: &[LaneModel]| {
            two[0].distance_from(key.gpu) == two[1].distance_from(key.gpu) && !two[0].is_far_from(key.gpu)
        };
        let allowed = sets
            .filter(|set| set.windows(2).all(are_as_near))
            .filter_map(|rails| row(query, rails))
            .map(|row| match (tuning.scheme, tuning.zero_copy_from.given()) {
                (Scheme::Pipeline, _) => row.ruled_out("UCX_RNDV_SCHEME"),
                (Scheme::Auto, Some(size)) => row.from(size.bytes(), "UCX_ZCOPY_THRESH"),
                _ => row,
            });
        allowed.collect()
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        match self.expose(cx, id, key.gpu, plan) {
            Some(keys) => rts::send(cx, id, key, plan, Offering::Keys(keys)),
            None => Step::Reselect(SelectKey { registration: Registration::Refused, ..key }),
        }
    }

    fn fetch(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, key: SelectKey, plan: Plan) -> Step {
        let instead = match key.local {
            Local::Gpu => Step::Reselect(SelectKey { registration: Registration::Refused, ..key }),
            _ => Step::by_messages(key),
        };
        self.read(cx, id, rts, key.gpu, plan).map_or(instead, |()| Step::Moved)
    }

    #[inline]
    fn on_message(&mut self, cx: &mut Cx, conn: ConnId, message: Message, _: Payload<'_>) -> Result<Taken> {
        match message {
            Message::Ack { send, .. } | Message::RtrAm { send, .. } | Message::Unshared { send }
                if self.exposed.get(&send).is_some_and(|exposed| exposed.conn == conn) =>
            {
                _ = self.exposed.remove(&send)
            }
            Message::Revoke { send } => {
                match self.reads.iter_mut().find(|(_, read)| (read.conn, read.send) == (conn, send)) {
                    Some((id, read)) => {
                        read.is_revoked = true;
                        ending::abort(cx, *id, rts::withdrawn(cx, conn));
                    }
                    None => send::post(cx, conn, Message::Ack { send, failure: Some(Status::Canceled) }),
                }
            }
            _ => {}
        }
        Ok(Taken::No)
    }

    fn on_completion(&mut self, cx: &mut Cx, op: RdmaOp, result: Result<u64>) {
        let is_lost = result.is_err() && rdma::is_peer_lost(cx, op);
        let (Some(read), Some(receive), false) =
            (self.reads.get_mut(&op.request), cx.requests.get_mut(op.request), is_lost)
        else {
            return;
        };
        (read.left, read.has_failed) = (read.left - 1, read.has_failed || result.is_err());
        receive.done = if read.has_failed { 0 } else { receive.done + op.work.len() };
        match (read.left == 0).then(|| self.reads.remove(&op.request)).flatten() {
            Some(Read { has_failed: true, send, .. }) => rts::refetch(cx, op.request, send),
            Some(Read { send, .. }) => {
                send::post(cx, op.conn, Message::Ack { send, failure: None });
                ending::complete(cx, op.request);
            }
            None => {}
        }
    }

    fn abort(&mut self, cx: &mut Cx, id: RequestId, request: &mut Request) -> Release {
        if let Some(Read { conn, send, is_revoked: true, .. }) = self.reads.remove(&id) {
            send::post(cx, conn, Message::Ack { send, failure: Some(Status::Canceled) });
        }
        self.revoke(cx, id, request).unwrap_or(Release::Free)
    }

    fn stage(&self, id: RequestId) -> Option<&'static str> {
        self.reads.contains_key(&id).then_some("awaiting-data")
    }

    fn forget(&mut self, conn: ConnId) {
        self.exposed.retain(|_, exposed| exposed.conn != conn);
    }
}

#[cfg(test)]
mod tests {
    use rucx_ucs::config::Config;
    use rucx_ucs::cost::Bandwidth;
    use rucx_uct::{IfaceAttr, Path, Reach, TransferAttr};

    use super::*;
    use crate::proto::Protocols;
    use crate::select::{Delivery, LaneSet, Selector};
    use crate::tuning::Tuning;

    /// It reads a byte in a nanosecond, and its messages take two.
    fn rail(name: &str, reg_nanos: f64) -> LaneModel {
        let path = |gigabytes| Path::unlimited(Cost::new(Seconds(0.0), Bandwidth::gigabytes(gigabytes)));
        let transfers =
            Some(TransferAttr { pinned: path(1.0), copied: path(1.0), max_pieces: 8, atomics: None });
        let bare = IfaceAttr::new(Reach::Fabric, Seconds(0.0), Seconds(0.0), Bandwidth::gigabytes(1.0));
        let attr = IfaceAttr { transfers, copy: Some(path(0.5)), ..bare };
        LaneModel {
            name: name.into(),
            attr,
            reg_cost: Cost::fixed(Seconds::nanos(reg_nanos)),
            is_cached: false,
            rail: None,
            gpu_distances: None,
        }
    }

    /// Where each choice begins, to the nearest hundred bytes.
    fn choices(rails: Vec<LaneModel>) -> Vec<String> {
        let selector = Selector::new(
            "",
            Tuning::new(&Config::defaults(&crate::settings::schema())),
            Protocols::estimate,
        );
        let lanes = LaneSet {
            messages: rail("copy", 0.0),
            copier: Err(String::new()),
            rails,
            gpu: None,
            same_host: false,
        };
        let table = selector
            .tables(lanes)
            .get(SelectKey { delivery: Delivery::Rendezvous, ..SelectKey::of(Operation::Tag) });
        table
            .ranges
            .iter()
            .map(|range| format!("{} {}", (range.first + 50) / 100 * 100, range.transport))
            .collect()
    }

    #[test]
    fn registration_cost_decides_between_copying_and_each_set_of_devices() {
        assert_eq!(choices(vec![rail("a", 500.0), rail("b", 1000.0)]), ["0 copy", "1000 a", "4000 a+b"]);
        assert_eq!(choices(vec![rail("a", 5000.0), rail("b", 1000.0)]), ["0 copy", "2000 b", "20000 a+b"]);
    }
}
