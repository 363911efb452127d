//! What every rendezvous shares: the RTS with its offer, and the messages that end one.
//!
//! The sender's table only decides what is offered. The receiver's picks the protocol once a receive has matched.

use std::mem;
use std::sync::atomic::AtomicU64;

use rucx_ucs::{Error, Status};
use rucx_uct::gpu::{self, Export};
use rucx_uct::{Bytes, RemoteAddress, Side};

use super::interface::Step;
use crate::collections::try_push;
use crate::conn::{Cx, ending, flow, racing, send};
use crate::request::{Op, Request, Stage};
use crate::select::{Burst, Plan, SelectKey};
use crate::tuning::Scheme;
use crate::types::{ConnId, EndpointId, Protocol, RequestId};
use crate::wire::{AmLabel, ClaimWord, Copier, End, GpuUse, Message, Offer, RailKeys, Rts};

/// What a claim word amounts to if the receiver asks nothing more of the sender.
pub(super) const GET: Protocol = Protocol::named("rendezvous-get");

/// What a sender's protocol has made ready.
pub(super) enum Offering {
    Nothing,
    /// The host's buffer, under a claim word.
    Claim,
    /// A GPU's, likewise.
    Gpu(RemoteAddress, Export),
    Keys(RailKeys),
}

/// A new connection renumbers its endpoints.
pub(super) fn renumbered(cx: &Cx, ep: EndpointId, label: AmLabel) -> AmLabel {
    AmLabel { reply: label.reply.and(cx.endpoints.get(ep).map(|endpoint| endpoint.channel)), ..label }
}

pub(super) fn word(cx: &Cx, conn: ConnId, claim: ClaimWord, we: Copier) -> Option<&AtomicU64> {
    let side = if we == Copier::Sender { Side::Ours } else { Side::Theirs };
    cx.ifaces.shared_word(cx.link(conn)?.messages, side, claim.index)
}

/// Whether our GPU could copy a send from the host's memory into a receiver's device memory.
pub(super) fn is_pinnable(cx: &Cx, request: &Request) -> bool {
    let maps = cx.link(request.conn).is_some_and(|link| link.model().ipc().is_ok())
        && cx.tuning().scheme != Scheme::Pipeline;
    let memory = request.buffer.contiguous().filter(|_| maps && request.buffer.is_plain());
    memory.is_some_and(|memory| {
        request.buffer.gpu_to_copy().is_some_and(|gpu| gpu::is_pinnable(gpu, memory.span()))
    })
}

pub(super) fn open_claim(cx: &mut Cx, id: ConnId, gpu: GpuUse, in_burst: bool) -> Option<ClaimWord> {
    let conn = cx.conns.get_mut(id)?;
    let in_front = if cx.worker < conn.profile.as_ref()?.worker { Copier::Sender } else { Copier::Receiver };
    let link = conn.link.as_mut()?;
    let helps = link.model().copier.as_ref().is_ok_and(|copier| copier.attr.write_peer.is_some());
    let index = link.take_word()?;
    let word = cx.ifaces.shared_word(link.messages, Side::Ours, index)?;
    Some(ClaimWord::open(word, index, helps).with(gpu, in_burst, in_front))
}

/// Takes a send's claim word back, so that its buffer is no longer on offer.
pub(crate) fn close_claim(cx: &mut Cx, conn: ConnId, claim: Option<ClaimWord>) {
    let Some(claim) = claim else { return };
    word(cx, conn, claim, Copier::Sender).map(ClaimWord::close);
    if let Some(link) = cx.link_mut(conn) {
        link.give_back_word(claim.index);
    }
}

/// The same for an open request. An `Ack` then counts as no protocol.
pub(crate) fn end_offer(cx: &mut Cx, id: RequestId) {
    if let Some((conn, claim, _)) =
        cx.requests.get_mut(id).map(|send| (send.conn, send.claim.take(), send.plan.take()))
    {
        close_claim(cx, conn, claim);
    }
}

/// Sends the RTS of a queued send.
pub(super) fn send(cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan, offering: Offering) -> Step {
    let Some(request) = cx.requests.get(id) else { return Step::Moved };
    let (conn, ep, in_burst) = (request.conn, request.endpoint, key.burst != Burst::No);
    let mut rts = Rts::bare(id, request.buffer.len());
    let mut counted = plan;
    match (offering, request.buffer.in_one_piece().map(|memory| memory.address())) {
        (Offering::Claim, Some(address)) if !request.buffer.is_on_gpu() => {
            let gpu = if is_pinnable(cx, request) { GpuUse::Write } else { GpuUse::None };
            (rts.offer, rts.address) = (open_claim(cx, conn, gpu, in_burst).map(Offer::Claim), address);
            counted = plan.counted_as(GET);
        }
        (Offering::Gpu(address, export), _) => {
            (rts.offer, rts.address) =
                (open_claim(cx, conn, GpuUse::Read, in_burst).map(Offer::Claim), address);
            if let Some(claim) = rts.claim() {
                send_export(cx, conn, claim, End::Source, &export);
            }
        }
        (Offering::Keys(keys), Some(address)) => {
            (rts.offer, rts.address) = (Some(Offer::Keys(keys)), address);
            send::post(cx, conn, keys.message());
        }
        _ => {}
    }
    let Some(request) = cx.requests.get_mut(id) else { return Step::Moved };
    (request.stage, request.claim, request.plan) =
        (Stage::Unmatched, rts.claim(), rts.offer.map(|_| counted));
    request.end = rts.length;
    let tagged = rts.tagged(request.label());
    if let Op::AmSend { label, header, .. } = &mut request.op {
        let (label, header) = (*label, mem::take(header));
        flow::spend(cx, conn, header.len());
        send::post_with(cx, conn, rts.active(renumbered(cx, ep, label)), header.bytes());
    } else {
        send::post(cx, conn, tagged);
    }
    Step::Moved
}

pub(super) fn send_export(cx: &mut Cx, conn: ConnId, claim: ClaimWord, end: End, export: &Export) {
    send::post_with(cx, conn, Message::Export { claim: Some(claim), end }, Bytes::of(&export.to_bytes()));
}

/// The send that a peer's message names, if it is one that the peer has been offered.
pub(super) fn offered(cx: &mut Cx, conn: ConnId, id: RequestId) -> Option<&mut Request> {
    cx.requests.get_mut(id).filter(|send| send.conn == conn && send.is_on_offer())
}

/// The receive that a peer's message names, if it has matched a message of that peer's.
pub(crate) fn fetching(cx: &Cx, conn: ConnId, id: RequestId) -> Option<&Request> {
    cx.requests.get(id).filter(|receive| receive.conn == conn && receive.op.is_receive())
}

/// Counts a send whose data the receiver has, and takes it off offer.
pub(super) fn count_copied(cx: &mut Cx, id: RequestId) {
    if let Some((ep, Some(plan), len)) =
        cx.requests.get(id).map(|send| (send.endpoint, send.plan, send.buffer.len()))
    {
        cx.count_sent(ep, plan.protocol, len);
    }
    end_offer(cx, id);
}

pub(crate) fn on_ack(cx: &mut Cx, conn: ConnId, id: RequestId, failure: Option<Status>) {
    let Some(request) = offered(cx, conn, id) else { return };
    // The receiver has finished with it, so there is nothing to withdraw.
    request.stage = Stage::Asked;
    if failure.is_none() {
        count_copied(cx, id)
    } else {
        end_offer(cx, id)
    }
    ending::finish(cx, id, failure.map_or(Ok(()), |status| Err(status.into())));
}

/// Tells a receive that its send has been aborted.
pub(super) fn refuse(cx: &mut Cx, conn: ConnId, receive: RequestId) {
    send::post(cx, conn, Message::Finished { receive, failure: Some(Status::ConnectionReset) });
}

/// Why such a receive fails.
#[cold]
pub(crate) fn withdrawn(cx: &Cx, conn: ConnId) -> Error {
    Status::ConnectionReset
        .because(format!("{} closed its endpoint before the message had been copied", cx.name_of(conn)))
}

/// Has the table choose again for a receive that a protocol has given up, among those that need only messages.
pub(super) fn refetch(cx: &mut Cx, id: RequestId, send: RequestId) {
    cx.lists.is_due = true;
    if let Err(error) = try_push(&mut cx.lists.refetch, (id, send)) {
        ending::abort(cx, id, error);
    }
}

/// Ends a receive or a get if all of its data is here, and tells a send that waits to hear of that.
pub(crate) fn complete_if_whole(cx: &mut Cx, id: RequestId) {
    let Some(request) = cx.requests.get(id).filter(|request| request.done == request.end) else { return };
    if let Stage::Arriving { synchronous: Some(send) } = request.stage {
        send::post(cx, request.conn, Message::Ack { send, failure: None });
    }
    racing::finish(cx, id);
    ending::complete(cx, id);
}
