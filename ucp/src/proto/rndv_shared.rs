//! `rendezvous-get`, `-put` and `-both`: the receiver, the sender or both copy straight between the two processes.
//!
//! They claim chunks from a shared word, so either finishes alone if the other is computing. If the kernel refuses a
//! copy, the lane is dropped and the table chooses again.

use arrayvec::ArrayVec;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::{Result, Status};
use rucx_uct::{MAX_CMA_IOV, Path};

use super::claims::{Chunk, Transfer, Transfers};
use super::interface::{Proto, Release, Step, Taken};
use super::rts::{self, GET, Offering};
use crate::conn::{Cx, Payload, failure};
use crate::request::Request;
use crate::select::{Burst, Estimate, Local, Operation, Plan, Query, Registers, Remote, SelectKey};
use crate::tuning::Scheme;
use crate::types::{ConnId, Protocol, RequestId};
use crate::wire::{Chunks, Copier, Message, Rts};

const PUT: Protocol = Protocol::named("rendezvous-put");
const BOTH: Protocol = Protocol::named("rendezvous-both");

/// The messages of a burst share a system call, up to so many and so much.
const MESSAGES_AT_ONCE: usize = 8;
const BYTES_AT_ONCE: usize = 256 << 10;
const _: () = assert!(MESSAGES_AT_ONCE <= MAX_CMA_IOV);
/// In an exchange of bursts the sender has our messages to copy, so its help saves only this share of a message's time.
const SAVED_IN_EXCHANGE: f64 = 1.0 / 32.0;
/// What a message of a stream counts as, in calls by each side. Up to a core's cache, a direct copy is at best as quick
/// as shared memory, and takes twice as long if the programs write and read the data.
const CALLS_IN_STREAM: f64 = 2.0;

#[derive(Default)]
pub(crate) struct Shared(Transfers);

fn row(query: Query<'_>, protocol: Protocol) -> Estimate<'_> {
    let Query { key, lanes, .. } = query;
    let lane = match (&lanes.copier, key.remote) {
        (Err(reason), _) => return Estimate::impossible(protocol, reason),
        _ if key.local == Local::Pieces => return Estimate::impossible(protocol, "the data is in pieces"),
        (_, Remote::Messages) => {
            return Estimate::impossible(protocol, "the sender's buffer is not on offer");
        }
        (_, Remote::Outpaced) => return Estimate::impossible(protocol, "messages have been quicker"),
        (_, Remote::Unaided) if protocol != GET => {
            return Estimate::impossible(protocol, "the sender cannot copy");
        }
        (Ok(lane), _) => lane,
    };
    let (trip, least) = (lanes.trip(), Cost::fixed(lane.attr.overhead));
    // The RTS and the last word; and for the sender to copy, an RTR.
    let cost = match (protocol, lane.attr.read_peer, lane.attr.write_peer) {
        (_, Some(read), write) if query.weighs_processors() => {
            // Several messages share a system call. But a stream one way keeps both sides in short calls, which the
            // two copies through shared memory beat for as long as a message stays in a core's cache.
            let is_one_way = (key.op, key.burst) == (Operation::Tag, Burst::Yes);
            let calls = Cost::fixed((read.cost + write.unwrap_or(read).cost).fixed);
            let start = if is_one_way { calls * CALLS_IN_STREAM } else { least };
            let cost = Cost { per_byte: read.cost.per_byte, ..trip * 2.0 + start };
            let helped = Cost {
                per_byte: Seconds(cost.per_byte.0 * (1.0 - SAVED_IN_EXCHANGE)),
                ..cost + trip + least
            };
            if (protocol, key.burst) == (BOTH, Burst::Exchange) { helped } else { cost }
        }
        (GET, Some(read), _) => trip * 2.0 + read.cost,
        (PUT, _, Some(write)) => trip * 3.0 + write.cost,
        (BOTH, Some(Path { cost: read, .. }), Some(Path { cost: write, .. })) => {
            trip * 3.0
                + Cost {
                    per_byte: Seconds(1.0 / (1.0 / read.per_byte.0 + 1.0 / write.per_byte.0)),
                    ..read + write
                }
        }
        _ => return Estimate::impossible(protocol, format!("{} cannot copy in that direction", lane.name)),
    };
    Estimate::new(protocol, &lane.name, cost, Registers::on(lane)).rendezvous()
}

impl Proto for Shared {
    fn estimate(query: Query<'_>) -> Vec<Estimate<'_>> {
        let Query { key, lanes, tuning } = query;
        if !key.may_wait() || !lanes.rails.is_empty() || key.local == Local::Gpu || key.remote == Remote::Gpu
        {
            return Vec::new();
        }
        let schemes: &[_] = match key.burst {
            Burst::Yes if query.weighs_processors() => &[(BOTH, Scheme::Both)],
            Burst::Exchange if query.weighs_processors() => &[(GET, Scheme::Get), (BOTH, Scheme::Both)],
            _ => &[(GET, Scheme::Get), (PUT, Scheme::Put), (BOTH, Scheme::Both)],
        };
        let allowed = |&(protocol, scheme)| match [Scheme::Auto, scheme].contains(&tuning.scheme) {
            true => row(query, protocol),
            false => row(query, protocol).ruled_out("UCX_RNDV_SCHEME"),
        };
        schemes.iter().map(allowed).collect()
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        rts::send(cx, id, key, plan, Offering::Claim)
    }

    fn fetch(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, key: SelectKey, plan: Plan) -> Step {
        let mut start = || {
            let receive = cx.requests.get(id)?;
            let sink = (plan.protocol != GET).then_some(receive.buffer.contiguous()?.address());
            let (conn, chunks) = (receive.conn, Chunks::new(receive.end, plan.protocol != BOTH));
            self.0.receive(cx, (id, conn), (rts, rts.claim()?), chunks, sink).ok()
        };
        start().map_or(Step::by_messages(key), |()| Step::Moved)
    }

    #[inline]
    fn on_message(&mut self, cx: &mut Cx, conn: ConnId, message: Message, _: Payload<'_>) -> Result<Taken> {
        self.0.on_message(cx, conn, message, |chunks| {
            (!chunks.by_gpu).then_some(if chunks.alone { PUT } else { BOTH })
        })
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        self.0.is_busy()
    }

    /// Copies one chunk, with the short transfers of a burst that can go along.
    fn progress(&mut self, cx: &mut Cx) -> usize {
        let Some(first) = self.0.claim_first(cx) else { return 0 };
        let (Transfer { conn, we, claim, .. }, mut bytes) = (first.transfer, first.range.len());
        let fits = |next: &Transfer| {
            let fits = (next.conn, next.we) == (conn, we)
                && next.claim.in_burst
                && bytes + next.chunks.length <= BYTES_AT_ONCE;
            bytes += if fits { next.chunks.length } else { 0 };
            fits
        };
        let following =
            self.0.claim_following(cx, if claim.in_burst { 2 * MESSAGES_AT_ONCE } else { 0 }, fits);
        let chunks: ArrayVec<_, MESSAGES_AT_ONCE> =
            [first].into_iter().chain(following).take(MESSAGES_AT_ONCE).collect();
        // If they fail together, each finds out whether the fault is its own.
        let are_copied = chunks.len() > 1 && copy(cx, &chunks).is_ok();
        for chunk in chunks.chunks(1) {
            let copied = if are_copied { Ok(()) } else { copy(cx, chunk) };
            if let (true, Err(error)) = (self.0.release(cx, &chunk[0], copied.is_ok()), copied) {
                failure::drop_copier(cx, conn, &error);
            }
        }
        1
    }

    fn abort(&mut self, cx: &mut Cx, id: RequestId, _: &mut Request) -> Release {
        self.0.abort(cx, id)
    }

    fn stage(&self, id: RequestId) -> Option<&'static str> {
        self.0.has(id).then_some("copying")
    }
}

/// The chunks must go the same way.
fn copy(cx: &mut Cx, chunks: &[Chunk]) -> Result<()> {
    let Transfer { conn, we, .. } = chunks[0].transfer;
    let lane = cx.link(conn).and_then(|link| link.copier).ok_or(Status::Unsupported)?;
    let mut pieces = ArrayVec::<_, MESSAGES_AT_ONCE>::new();
    for Chunk { id, transfer, range } in chunks {
        let memory = cx
            .requests
            .get(*id)
            .and_then(|request| request.buffer.contiguous())
            .ok_or(Status::Unsupported)?;
        pieces.push((memory.skip(range.start).take(range.len()), transfer.remote.offset(range.start)));
    }
    let cma = cx.ifaces.get_mut(lane.iface).cma().ok_or(Status::Unsupported)?;
    match we {
        Copier::Receiver => cma.read(lane.ep, &pieces),
        Copier::Sender => cma.write(
            lane.ep,
            &pieces
                .iter()
                .map(|(here, there)| (here.bytes(), *there))
                .collect::<ArrayVec<_, MESSAGES_AT_ONCE>>(),
            None,
        ),
    }
}
