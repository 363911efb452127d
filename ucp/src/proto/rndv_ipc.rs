//! `rendezvous-ipc`: a GPU copies through a mapping of the peer's device memory.
//!
//! A receiver copies from a sender's device buffer. A sender copies pinned host memory into a receiver's. Whenever
//! either cannot, the table chooses again.

use std::collections::HashMap;
use std::task::Poll;

use rucx_ucs::cost::Cost;
use rucx_ucs::{Result, Status};
use rucx_uct::RemoteAddress;
use rucx_uct::gpu::{Export, Import};

use super::claims::{self, Chunk, Transfer, Transfers};
use super::interface::{Proto, Release, Step, Taken};
use super::rts::{self, Offering};
use crate::conn::{Cx, Payload, Sink};
use crate::datatype::HeapBuf;
use crate::memory::imported;
use crate::request::Request;
use crate::select::{Estimate, Local, Operation, Plan, Query, Registers, Remote, SelectKey};
use crate::tuning::Scheme;
use crate::types::{ConnId, Protocol, RequestId};
use crate::wire::{Chunks, ClaimWord, Copier, End, GpuUse, Message, Rts, violation};

const IPC: Protocol = Protocol::named("rendezvous-ipc");
/// A worker has no more claim words for a peer.
const MAX_WORDS: u16 = 128;

type Exports = HashMap<(End, u16), (ClaimWord, Export)>;

#[derive(Default)]
pub(crate) struct Ipc {
    transfers: Transfers,
    /// What each peer has offered, by the transfer's word, so that each replaces the last and they cannot pile up.
    exports: HashMap<ConnId, Exports>,
}

/// A request's device buffer, and what lets a peer map it.
fn export(cx: &Cx, id: RequestId) -> Option<(RemoteAddress, Export)> {
    let memory = cx.requests.get(id)?.buffer.on_gpu()?;
    let export =
        Export::of(memory).inspect_err(|error| rucx_ucs::debug!("staging {} bytes: {error}", memory.len()));
    Some((memory.address(), export.ok()?))
}

/// Maps the peer's end of a transfer.
fn import(exports: Option<&Exports>, cx: &Cx, id: RequestId, transfer: Transfer) -> Poll<Result<Import>> {
    let Transfer { claim, we, remote, chunks, .. } = transfer;
    let gpu = cx.requests.get(id).and_then(|request| request.buffer.gpu_to_copy()).ok_or(Status::NoDevice)?;
    let end = if we == Copier::Receiver { End::Source } else { End::Sink };
    let offered = exports.and_then(|exports| exports.get(&(end, claim.index)));
    let (_, export) = offered.filter(|(owner, _)| *owner == claim).ok_or(Status::NoElem)?;
    export.poll_import(remote, chunks.length, gpu, cx.memory.remind)
}

fn copy(cx: &Cx, import: &Import, Chunk { id, transfer, range }: &Chunk) -> Result<()> {
    let buffer = &cx.requests.get(*id).ok_or(Status::NoElem)?.buffer;
    let there = imported(import, transfer.remote.offset(range.start), range.len())?;
    if transfer.we == Copier::Receiver {
        buffer.copy_in(range.start, there)
    } else {
        buffer.copy_out(range.start, there)
    }
}

impl Proto for Ipc {
    fn estimate(Query { key, lanes, tuning }: Query<'_>) -> Vec<Estimate<'_>> {
        let is_mappable = if key.op == Operation::Fetch {
            matches!(key.remote, Remote::Gpu | Remote::Pinned)
        } else {
            key.local == Local::Gpu
        };
        if !(key.may_wait() && is_mappable) {
            return Vec::new();
        }
        let row = match lanes.ipc() {
            Ok(lane) => {
                let copy =
                    Cost::fixed(lane.attr.latency) + Cost::new(lane.attr.overhead, lane.attr.bandwidth);
                Estimate::new(IPC, &lane.name, lanes.trip() * 2.0 + copy, Registers::on(lane)).rendezvous()
            }
            Err(reason) => Estimate::impossible(IPC, reason),
        };
        vec![if tuning.scheme == Scheme::Pipeline { row.ruled_out("UCX_RNDV_SCHEME") } else { row }]
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        let offering =
            export(cx, id).map_or(Offering::Nothing, |(address, export)| Offering::Gpu(address, export));
        rts::send(cx, id, key, plan, offering)
    }

    fn fetch(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, key: SelectKey, _: Plan) -> Step {
        let mut start = || {
            let (claim, &Request { conn, end: length, .. }) = (rts.claim()?, cx.requests.get(id)?);
            let sink = if claim.gpu == GpuUse::Write { Some(export(cx, id)?) } else { None };
            if let Some((_, export)) = &sink {
                rts::send_export(cx, conn, claim, End::Sink, export);
            }
            let chunks = Chunks { length, alone: true, by_gpu: true };
            self.transfers
                .receive(cx, (id, conn), (rts, claim), chunks, sink.map(|(address, _)| address))
                .ok()
        };
        start().map_or(Step::by_messages(key), |()| Step::Moved)
    }

    #[inline]
    fn on_message(
        &mut self,
        cx: &mut Cx,
        conn: ConnId,
        message: Message,
        payload: Payload<'_>,
    ) -> Result<Taken> {
        match message {
            Message::Export { claim: Some(claim), .. }
                if claim.index < MAX_WORDS && payload.total == Export::SIZE =>
            {
                Ok(Taken::Into(Sink::Heap(HeapBuf::unfilled(payload.total)?, HeapBuf::default())))
            }
            Message::Export { .. } => Err(violation("its offer of a GPU's memory is malformed")),
            _ => self.transfers.on_message(cx, conn, message, |chunks| chunks.by_gpu.then_some(IPC)),
        }
    }

    fn on_landed(&mut self, cx: &mut Cx, conn: ConnId, message: Message, sink: &Sink) -> Result<()> {
        let (Message::Export { claim: Some(claim), end }, Sink::Heap(bytes, _)) = (message, sink) else {
            return Ok(());
        };
        let export = Export::from_bytes(bytes)
            .filter(|_| cx.link(conn).is_some_and(|link| link.model().ipc().is_ok()));
        let export = export.ok_or_else(|| violation("it offered a GPU's memory out of turn"))?;
        self.exports.try_reserve(1)?;
        let exports = self.exports.entry(conn).or_default();
        exports.try_reserve(1)?;
        exports.insert((end, claim.index), (claim, export));
        Ok(())
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        self.transfers.is_busy()
    }

    fn progress(&mut self, cx: &mut Cx) -> usize {
        let mut mapped = Poll::Pending;
        // Before the claim, which would keep the peer from taking its buffer back meanwhile.
        let chunk = self.transfers.claim_first_if(cx, |cx, id, transfer| {
            mapped = import(self.exports.get(&transfer.conn), cx, id, transfer);
            mapped.is_ready()
        });
        let (Some(chunk), Poll::Ready(mapped)) = (chunk, mapped) else { return 0 };
        let is_copied = mapped.and_then(|import| copy(cx, &import, &chunk)).is_ok();
        self.transfers.release(cx, &chunk, is_copied);
        1
    }

    fn abort(&mut self, cx: &mut Cx, id: RequestId, request: &mut Request) -> Release {
        match request.claim.filter(|claim| claim.gpu == GpuUse::Read) {
            // Unlike the kernel, a GPU's driver does not survive reading memory that has been freed.
            Some(claim) if claims::stop(cx, request.conn, claim, Copier::Sender) == Release::InUse => {
                Release::InUse
            }
            _ => self.transfers.abort(cx, id),
        }
    }

    fn stage(&self, id: RequestId) -> Option<&'static str> {
        self.transfers.has(id).then_some("copying")
    }

    fn forget(&mut self, conn: ConnId) {
        self.exports.remove(&conn);
    }
}
