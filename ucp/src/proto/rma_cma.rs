//! `cma`: puts and gets on a peer's registered memory, copied straight between the two processes by both at once.
//!
//! The initiator asks once for a region's true bounds and its gate, and can then copy with no help. It
//! offers the target a share of each batch, whose chunks the two claim from a shared word. A batch stays at the head
//! of its send queue until it has been copied, so nothing overtakes it. Whatever goes wrong with one, its operations
//! then go in messages, and the target refuses those that it must.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::{Error, Result, Status, memcheck};
use rucx_uct::{Bytes, BytesMut, Gate, MAX_CMA_IOV, Pass, RemoteAddress};
use rustc_hash::FxHashMap;

use super::batch::{Batch, gather};
use super::help::{Helper, Share};
use super::interface::{Proto, Reason, Release, Step, Taken};
use super::{claims, one_sided, rts};
use crate::access::{Access, Bounds, Window};
use crate::collections::try_push;
use crate::conn::{Connection, Cx, Lane, Payload, Sink, Wants, ending, failure, racing, replies, send};
use crate::datatype::HeapBuf;
use crate::memory::{Answer, Memory, Permit, RemoteKey};
use crate::request::{Op, Request, Rma};
use crate::select::{Burst, Estimate, Local, Operation, Plan, Query, Registers, Remote, SelectKey, Way};
use crate::types::{ConnId, Protocol, RegionId, RequestId, WorkerId};
use crate::wire::{Blocks, ClaimWord, Copier, GpuUse, Message, Piece, Standing, violation};

const CMA: Protocol = Protocol::named("cma");

/// The word is the initiator's, whichever way the data goes.
const INITIATOR: Copier = Copier::Sender;
const TARGET: Copier = Copier::Receiver;

/// What one more block adds to a batch: half of the time that the kernel takes to pin it, and its request.
const BLOCK: Seconds = Seconds::nanos(300.0);

/// What both sides know of a batch.
struct Work {
    region: RegionId,
    needs: Access,
    blocks: Blocks,
    claim: ClaimWord,
}

/// How far a connection's next batch has got.
enum Phase {
    /// The program may have more to add, until its next progress call.
    Gathering,
    Gathered,
    /// It is worth copying, but needs a permit or would overtake messages.
    Waiting,
    Copying {
        work: Work,
        permit: Arc<Permit>,
        requests: Vec<RequestId>,
        plan: Plan,
        selected: SelectKey,
        share: Share,
    },
}

#[derive(Default)]
pub(crate) struct Cma {
    ours: FxHashMap<ConnId, Phase>,
    helpers: FxHashMap<ConnId, Helper>,
    /// The latest batch that each peer has offered a share of, and where our last chunk of it ended.
    theirs: FxHashMap<ConnId, (Work, usize)>,
    /// The keys whose owners have yet to answer.
    asked: FxHashMap<ConnId, RemoteKey>,
    /// The peers that have asked for gates of ours, with where to give those up.
    guests: FxHashMap<ConnId, (Arc<Memory>, WorkerId)>,
    /// Where progress has something to do, and in which role.
    due: VecDeque<(ConnId, Copier)>,
}

impl Proto for Cma {
    fn estimate(Query { key, lanes, .. }: Query<'_>) -> Vec<Estimate<'_>> {
        if (key.op, key.remote) != (Operation::PutGet, Remote::Registered) || !lanes.rails.is_empty() {
            return Vec::new();
        }
        let copier = lanes.copier.as_ref().map(|lane| (lane, lane.attr.read_peer.zip(lane.attr.write_peer)));
        vec![match copier {
            Err(reason) => Estimate::impossible(CMA, reason),
            _ if key.local != Local::Contiguous => {
                Estimate::impossible(CMA, "the data is not one buffer of the host's")
            }
            Ok((lane, Some((read, write)))) if lanes.messages.attr.mapped.is_some() => {
                let per_byte = Seconds(1.0 / (1.0 / read.cost.per_byte.0 + 1.0 / write.cost.per_byte.0));
                // The offer and its answer take the place of a flush's round trip, which messages are not charged.
                let fixed = if key.burst == Burst::No { write.cost.fixed } else { BLOCK };
                let row = Estimate::new(CMA, &lane.name, Cost { fixed, per_byte }, Registers::on(lane));
                // It counts on the peer's processor as messages do, so those need not yield to it.
                Estimate { yields_to: one_sided::yields_to(key), ..row }
            }
            Ok(_) => {
                Estimate::impossible(CMA, format!("{} shares no memory with the peer", lanes.messages.name))
            }
        }]
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, selected: SelectKey, plan: Plan) -> Step {
        let Some(&Request { op: Op::Rma { ref key, .. }, conn, done, end, .. }) = cx.requests.get(id) else {
            return Step::Moved;
        };
        if done == end {
            // It has been copied, and its notice has had to wait for credit.
            return one_sided::finish_directly(cx, id, |_| Ok(()));
        }
        if matches!(key.answer(), Answer::No) {
            return Step::by_messages(selected);
        }
        self.start(cx, (conn, id), selected, plan).unwrap_or_else(|_| {
            self.ours.remove(&conn);
            Step::by_messages(selected)
        })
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
            Message::AskGate { region } => self.give_gate(cx, conn, region)?,
            Message::Gate { .. } | Message::Help { .. } if payload.total > Blocks::MAX_ENCODED => {
                return Err(violation("it sent too long a list of blocks, or key of a gate"));
            }
            Message::Gate { .. } | Message::Help { .. } => {
                return Ok(Taken::Into(Sink::Heap(HeapBuf::new(payload.total)?, HeapBuf::default())));
            }
            Message::Helped {} => _ = self.review(cx, conn, true),
            _ => return Ok(Taken::No),
        }
        Ok(Taken::Yes)
    }

    #[inline]
    fn on_landed(&mut self, cx: &mut Cx, conn: ConnId, message: Message, sink: &Sink) -> Result<()> {
        match (message, sink) {
            (Message::Gate { start, length, access }, Sink::Heap(gate, _)) => {
                self.take_gate(cx, conn, Bounds { start, len: length, access }, gate)
            }
            (Message::Help { region, needs, claim: Some(claim) }, Sink::Heap(blocks, _)) => {
                self.theirs.try_reserve(1)?;
                self.theirs.insert(conn, (Work { region, needs, blocks: Blocks::decode(blocks)?, claim }, 0));
                self.make_due(conn, TARGET)
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        !self.due.is_empty()
    }

    /// Copies one chunk.
    fn progress(&mut self, cx: &mut Cx) -> usize {
        while let Some((conn, we)) = self.due.pop_front() {
            let standing = match self.ours.get_mut(&conn) {
                _ if we == TARGET => self.help(cx, conn),
                Some(phase @ Phase::Gathering) => {
                    *phase = Phase::Gathered;
                    cx.want(conn, Wants::SEND);
                    return 1;
                }
                _ => self.copy_own(cx, conn),
            };
            if standing == Some(Standing::Open) {
                // Its place is still free.
                self.due.push_back((conn, we));
            }
            if standing.is_some() {
                return 1;
            }
        }
        0
    }

    fn abort(&mut self, cx: &mut Cx, id: RequestId, request: &mut Request) -> Release {
        match self.ours.get(&request.conn) {
            Some(Phase::Copying { work, requests, .. }) if requests.contains(&id) => {
                let release = claims::stop(cx, request.conn, work.claim, INITIATOR);
                if release == Release::Free {
                    self.end(cx, request.conn, false);
                }
                release
            }
            _ => Release::Free,
        }
    }

    fn forget(&mut self, conn: ConnId) {
        self.ours.remove(&conn);
        self.helpers.remove(&conn);
        self.theirs.remove(&conn);
        self.asked.remove(&conn);
        if let Some((memory, worker)) = self.guests.remove(&conn) {
            memory.regions.dismiss_guest((worker, conn));
        }
    }
}

/// The initiator's part.
impl Cma {
    fn make_due(&mut self, conn: ConnId, we: Copier) -> Result<()> {
        if self.due.contains(&(conn, we)) { Ok(()) } else { try_push(&mut self.due, (conn, we)) }
    }

    /// Takes one step towards copying the batch that begins with `id`. After an error, that goes in messages.
    fn start(
        &mut self,
        cx: &mut Cx,
        (conn, id): (ConnId, RequestId),
        selected: SelectKey,
        plan: Plan,
    ) -> Result<Step> {
        const WAIT: Result<Step> = Ok(Step::Wait(Reason::Order));
        self.ours.try_reserve(1)?;
        self.helpers.try_reserve(1)?;
        self.due.try_reserve(1)?;
        let mut gathered = None;
        match self.ours.get(&conn) {
            Some(Phase::Gathering | Phase::Copying { .. }) => return WAIT,
            Some(Phase::Waiting) => {}
            _ if selected.burst == Burst::No => {}
            None => {
                self.ours.insert(conn, Phase::Gathering);
                return self.make_due(conn, INITIATOR).and(WAIT);
            }
            Some(Phase::Gathered) => {
                // A batch pays once what a lone operation does, so the table for those judges it as a whole.
                let (batch, lone) =
                    (gather(cx, id, selected, plan)?, SelectKey { burst: Burst::No, ..selected });
                if !is_chosen(cx, conn, (lone, batch.blocks.length()), plan) {
                    // What waits behind it has had its time to gather too.
                    let next =
                        |peer: &Connection| peer.queue.operations.behind(id).nth(batch.requests.len() - 1);
                    if cx.conns.get(conn).and_then(next).is_none() {
                        self.ours.remove(&conn);
                    }
                    leave_to_messages(cx, conn, &batch.requests, selected);
                    return Ok(Step::Moved);
                }
                gathered = Some(batch);
            }
        }
        let Some(permit) = self.permit(cx, conn, id)?.filter(|_| replies::settle_messages(cx, conn)) else {
            self.ours.insert(conn, Phase::Waiting);
            return WAIT;
        };
        let Batch { key, needs, requests, blocks } =
            gathered.map_or_else(|| gather(cx, id, selected, plan), Ok)?;
        let is_admitted = |piece: Piece| permit.bounds.admit(piece.at, piece.part.len(), needs).is_ok();
        let is_allowed = blocks.pieces(0..blocks.length()).all(is_admitted);
        let (way, raced) = if selected.burst == Burst::No {
            racing::enter(cx, id, selected)
        } else {
            (Way::Direct, selected)
        };
        let claim = (is_allowed && raced == selected).then(|| rts::open_claim(cx, conn, GpuUse::None, false));
        let Some(claim) = claim.flatten() else {
            self.ours.remove(&conn);
            leave_to_messages(cx, conn, &requests, raced);
            return Ok(Step::Moved);
        };
        let region = key.region();
        if way == Way::Direct && self.helpers.entry(conn).or_default().is_wanted() {
            let offer = Message::Help { region, needs, claim: Some(claim) };
            send::post_with(cx, conn, offer, Bytes::of(blocks.encoded()));
        }
        let work = Work { region, needs, blocks, claim };
        self.ours
            .insert(conn, Phase::Copying { work, permit, requests, plan, selected, share: Share::default() });
        note_copying(cx, conn, true);
        self.make_due(conn, INITIATOR).and(WAIT)
    }

    /// `None` until the owner of an operation's region has answered, which it is asked to.
    fn permit(&mut self, cx: &mut Cx, conn: ConnId, id: RequestId) -> Result<Option<Arc<Permit>>> {
        let Some(Request { op: Op::Rma { key, .. }, .. }) = cx.requests.get(id) else {
            return Err(Status::NoElem.into());
        };
        match key.answer() {
            Answer::Yes(permit) => return Ok(Some(permit)),
            Answer::No => return Err(Status::Unsupported.into()),
            Answer::Unknown => {}
        }
        if !self.asked.contains_key(&conn) {
            let region = key.region();
            self.asked.try_reserve(1)?;
            self.asked.insert(conn, key.clone());
            send::post(cx, conn, Message::AskGate { region });
        }
        Ok(None)
    }

    fn take_gate(&mut self, cx: &mut Cx, conn: ConnId, bounds: Bounds, gate: &[u8]) -> Result<()> {
        let key =
            self.asked.remove(&conn).ok_or_else(|| violation("it gave a gate that was not asked for"))?;
        let attach = || {
            let lane = cx.link(conn).filter(|_| !gate.is_empty() && Gate::works_here())?.messages;
            cx.ifaces.get(lane.iface).map()?.attach(lane.ep, gate).ok().filter(Gate::is_open)
        };
        key.set_answer(attach().map_or(Answer::No, |gate| Answer::Yes(Arc::new(Permit { bounds, gate }))));
        cx.want(conn, Wants::SEND);
        Ok(())
    }

    /// Copies a chunk of our batch. `None` if none was left.
    fn copy_own(&mut self, cx: &mut Cx, conn: ConnId) -> Option<Standing> {
        let Phase::Copying { work, permit, requests, share, .. } = self.ours.get_mut(&conn)? else {
            return None;
        };
        // Nothing can take a write back, so the owner waits for that. A read is only void.
        let pass = match work.needs == Access::REMOTE_WRITE {
            true => Pass::enter(&permit.gate).ok().flatten().map(Some),
            false => Gate::is_open(&permit.gate).then_some(None),
        };
        let chunk = work.claim_chunk(cx, conn, INITIATOR)?;
        let (len, began, mut refusal) = (chunk.len(), cx.clock.now(), None);
        let copied = pass.map(|pass| work.copy(cx, conn, (requests, chunk), pass, &mut refusal));
        // The kernel refuses memory that has gone with its region, and that says nothing of other copies.
        let is_open = Gate::is_open(&permit.gate);
        let is_copied = is_open && matches!(copied, Some(Ok(())));
        share.add(len, began, cx.clock.now());
        if let Some(error) = refusal.filter(|_| is_open) {
            failure::drop_copier(cx, conn, &error);
        }
        self.review(cx, conn, is_copied)
    }

    /// Lets go of our chunk, if we have one, and ends our batch if nobody has more to copy.
    fn review(&mut self, cx: &mut Cx, conn: ConnId, is_copied: bool) -> Option<Standing> {
        let Phase::Copying { work, .. } = self.ours.get(&conn)? else { return None };
        let standing = work.release_chunk(cx, conn, INITIATOR, is_copied);
        if standing != Standing::Open {
            self.end(cx, conn, standing == Standing::Complete);
        }
        Some(standing)
    }

    /// Ends our batch, which the peer must have stopped copying.
    fn end(&mut self, cx: &mut Cx, conn: ConnId, is_copied: bool) {
        let Some(Phase::Copying { work, requests, plan, selected, share, .. }) = self.ours.remove(&conn)
        else {
            return;
        };
        rts::close_claim(cx, conn, Some(work.claim));
        note_copying(cx, conn, false);
        if !is_copied {
            return leave_to_messages(cx, conn, &requests, selected);
        }
        if let Some(helper) = self.helpers.get_mut(&conn) {
            helper.judge(&share, work.blocks.length(), cx.clock.now());
        }
        for id in requests {
            let Some(request) = cx.requests.get_mut(id) else { continue };
            let (ep, len) = (request.endpoint, request.end);
            (request.done, request.plan) = (len, Some(plan));
            if let Some(filled) = request.buffer.contiguous().filter(|_| work.needs == Access::REMOTE_READ) {
                memcheck::mark_defined(filled.span().start(), len);
            }
            // A notice leaves in its turn.
            if !matches!(request.op, Op::Rma { kind: Rma::Notice(_), .. }) {
                racing::finish(cx, id);
                ending::complete(cx, id);
            }
            cx.count_sent(ep, CMA, len);
        }
    }
}

/// The target's part.
impl Cma {
    /// Answers a peer that wants to copy a region by itself.
    fn give_gate(&mut self, cx: &mut Cx, conn: ConnId, region: RegionId) -> Result<()> {
        self.guests.try_reserve(1)?;
        self.guests.insert(conn, (cx.memory.clone(), cx.worker));
        // The gate tells a dead peer by its pid, which is known to mean the same here only if we can reach that peer too.
        let lane = cx.link(conn).filter(|link| link.copier.is_some()).map(|link| link.messages);
        let gate = lane.ok_or(Status::Unsupported.into()).and_then(|lane| {
            cx.memory.regions.admit_guest(region, (cx.worker, conn), cx.memory.domain(lane.iface))
        });
        let nothing = Bounds { start: RemoteAddress::default(), len: 0, access: Access::empty() };
        let (Bounds { start, len, access }, gate) = gate
            .inspect_err(|error| {
                rucx_ucs::debug!("{} will reach a region by messages: {error}", cx.name_of(conn))
            })
            .unwrap_or((nothing, Vec::new()));
        cx.has_served = true;
        send::post_with(cx, conn, Message::Gate { start, length: len, access }, Bytes::of(&gate));
        Ok(())
    }

    /// Copies a chunk of a peer's batch. `None` if none was left.
    fn help(&mut self, cx: &mut Cx, conn: ConnId) -> Option<Standing> {
        let (work, helped_to) = self.theirs.get_mut(&conn)?;
        let peer = cx.conns.get(conn).filter(|peer| !peer.is_deaf());
        let lane = peer.and_then(|peer| peer.link.as_ref()?.copier);
        let (mut is_claimed, mut refusal) = (false, None);
        let copied = cx.memory.clone().regions.lend(work.region, |window, guests| {
            let claimed = lane.and_then(|lane| Some((lane, work.claim_chunk(cx, conn, TARGET)?)));
            let (lane, chunk) = claimed.ok_or(Status::NoElem)?;
            is_claimed = true;
            work.copy_at_target(cx, lane, &window, chunk.clone(), &mut refusal)?;
            // The initiator could be stopped before it writes the chunk before ours, and be barred by an unmapping.
            let follows_theirs = std::mem::replace(helped_to, chunk.end) != chunk.start;
            match work.unfinished_before(cx, conn, &chunk).filter(|_| follows_theirs) {
                Some(gap) if guests.lock().may_fall_short() => {
                    work.copy_at_target(cx, lane, &window, gap, &mut refusal)
                }
                _ => Ok(()),
            }
        });
        if !is_claimed {
            self.theirs.remove(&conn);
            return None;
        }
        let standing = work.release_chunk(cx, conn, TARGET, copied.is_ok());
        if standing != Standing::Open {
            self.theirs.remove(&conn);
            send::post(cx, conn, Message::Helped {});
        }
        if let Some(error) = refusal {
            failure::drop_copier(cx, conn, &error);
        }
        Some(standing)
    }
}

impl Work {
    /// A put's chunks are claimed in order, by a side that already holds the region. An unmapping then cuts the put
    /// short as it does one in messages, and leaves no gap.
    fn claim_chunk(&self, cx: &Cx, conn: ConnId, we: Copier) -> Option<Range<usize>> {
        let claim =
            if self.needs == Access::REMOTE_WRITE { ClaimWord::claim_in_order } else { ClaimWord::claim };
        claim(self.claim, rts::word(cx, conn, self.claim, we)?, we, self.blocks.chunks())
    }

    /// The start of the put that `ours` begins in, as far as it lies in a chunk that the initiator still holds.
    fn unfinished_before(&self, cx: &Cx, conn: ConnId, ours: &Range<usize>) -> Option<Range<usize>> {
        let (word, chunks) = (rts::word(cx, conn, self.claim, TARGET)?, self.blocks.chunks());
        let is_held =
            self.needs == Access::REMOTE_WRITE && self.claim.is_held_before(word, INITIATOR, chunks, ours);
        let before = self.blocks.pieces(ours.clone()).next().filter(|_| is_held)?.part.start;
        Some(self.claim.chunk_before(chunks, ours).start.max(ours.start - before)..ours.start)
    }

    /// Copies `part` of a peer's batch, checking each piece as a message would be.
    fn copy_at_target(
        &self,
        cx: &mut Cx,
        lane: Lane,
        window: &Window<'_>,
        part: Range<usize>,
        refusal: &mut Option<Error>,
    ) -> Result<()> {
        let (cma, pieces) =
            (cx.ifaces.get_mut(lane.iface).cma().ok_or(Status::Unsupported)?, self.blocks.pieces(part));
        if self.needs == Access::REMOTE_WRITE {
            let sinks = pieces.map(|piece| Ok((window.write(piece.at, piece.part.len())?, piece.buffer)));
            in_calls(sinks, refusal, |pieces, _| cma.read(lane.ep, pieces))
        } else {
            let sources = pieces.map(|piece| Ok((window.read(piece.at, piece.part.len())?, piece.buffer)));
            in_calls(sources, refusal, |pieces, _| cma.write(lane.ep, pieces, None))
        }
    }

    /// Copies a chunk of our own `requests`: to the peer if we have a `pass`, and otherwise from it.
    fn copy(
        &self,
        cx: &mut Cx,
        conn: ConnId,
        (requests, chunk): (&[RequestId], Range<usize>),
        pass: Option<Pass<'_>>,
        refusal: &mut Option<Error>,
    ) -> Result<()> {
        let lane = cx.link(conn).and_then(|link| link.copier).ok_or(Status::Unsupported)?;
        let (cma, pool) = (cx.ifaces.get_mut(lane.iface).cma().ok_or(Status::Unsupported)?, &cx.requests);
        let pieces = self.blocks.pieces(chunk).map(|Piece { block, part, at, .. }| {
            let memory = pool.get(requests[block]).and_then(|request| request.buffer.contiguous());
            Ok((memory.ok_or(Status::NoElem)?.skip(part.start).take(part.len()), at))
        });
        if pass.is_none() {
            return in_calls(pieces, refusal, |pieces, _| cma.read(lane.ep, pieces));
        }
        let sources = pieces.map(|piece| piece.map(|(here, at): (BytesMut<'_>, _)| (here.bytes(), at)));
        in_calls(sources, refusal, |pieces, is_last| {
            cma.write(lane.ep, pieces, pass.as_ref().map(|pass| pass.latch(is_last)))
        })
    }

    fn release_chunk(&self, cx: &Cx, conn: ConnId, we: Copier, is_copied: bool) -> Standing {
        let word = rts::word(cx, conn, self.claim, we);
        word.map_or(Standing::Revoked, |word| self.claim.release(word, we, self.blocks.chunks(), is_copied))
    }
}

fn is_chosen(cx: &mut Cx, conn: ConnId, (key, len): (SelectKey, usize), plan: Plan) -> bool {
    cx.link_mut(conn).and_then(|link| link.select(key, len)) == Some(plan)
}

/// Has the table choose for each of a batch's operations again, among the protocols that need only messages.
fn leave_to_messages(cx: &mut Cx, conn: ConnId, requests: &[RequestId], selected: SelectKey) {
    let Some(peer) = cx.conns.get_mut(conn) else { return };
    peer.one_sided.end_burst();
    let remote = if selected.remote == Remote::Outpaced { Remote::Outpaced } else { Remote::Messages };
    for &id in requests {
        if let Some((request, link)) = cx.requests.get_mut(id).zip(peer.link.as_mut()) {
            request.plan = link.select(SelectKey { remote, ..selected }, request.end);
        }
    }
}

fn note_copying(cx: &mut Cx, conn: ConnId, is_copying: bool) {
    if let Some(peer) = cx.conns.get_mut(conn) {
        peer.one_sided.note_copying(is_copying);
    }
    if !is_copying {
        cx.want(conn, Wants::SEND);
    }
}

/// Gives `call` the pieces, as many at a time as it takes, and says which are the last. Its own failure is also kept as the `refusal`.
fn in_calls<T>(
    pieces: impl Iterator<Item = Result<(T, RemoteAddress)>>,
    refusal: &mut Option<Error>,
    mut call: impl FnMut(&[(T, RemoteAddress)], bool) -> Result<()>,
) -> Result<()> {
    let (mut pieces, mut some) = (pieces.peekable(), ArrayVec::<_, MAX_CMA_IOV>::new());
    while let Some(piece) = pieces.next() {
        some.push(piece?);
        let is_last = pieces.peek().is_none();
        if some.is_full() || is_last {
            call(&some, is_last).inspect_err(|error| *refusal = Some(error.clone()))?;
            some.clear();
        }
    }
    Ok(())
}
