//! The shm interface: connecting pairs, and choosing which of their rings to look at.
//!
//! A few busy rings are polled. The others are visited when their producers ring the doorbell, so
//! idle peers cost nothing.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use zerocopy::FromBytes;

use super::ShmDomain;
use super::doorbell;
use super::heap::PeerHeap;
use super::layout::{PairSegment, WorkerSegment};
use super::pair::{MAX_IN_CELL, MAX_INLINE, Pair, SHORTEST_PIECE};
use super::second_look::SecondLook;
use super::staging::Pool;
use crate::endpoints::Endpoints;
use crate::mapping::create_segment;
use crate::{
    Arrival, Attachment, Control, Endpoint, Found, Glance, Header, Iface, IfaceAttr, Interest, Link, Method,
    Offer, PeerToken, Ready, Registrar, Role, Sent, Short, Side, Span, Token,
};

const MAX_POLLED: usize = 16;
/// A ring is polled once it has had this many records since we last slept or swept.
const BUSY_RECORDS: u32 = 8;
/// Every so many rounds, rings that have gone quiet stop being polled.
const SWEEP_ROUNDS: u32 = 1 << 18;
/// The most records taken from one ring before the others get a turn.
const TURN: u32 = 64;
const QUIET_LOOKS: u8 = 64;
/// While the pool is low, each staged send looks for blocks to take back from so many peers.
const RECLAIM_STEP: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attention {
    Quiet,
    /// In the round until its ring is empty.
    Visited,
    /// In every round.
    Polled,
}

struct Connected {
    pair: Pair,
    peer: PeerToken,
    attention: Attention,
    recent_records: u32,
    /// How many looks in a row have found no record.
    empty_looks: u8,
    /// Whether the last send found no room.
    refused: bool,
    /// Why it will close once its ring is empty.
    ending: Option<Error>,
    closed: bool,
}

impl Connected {
    /// Has a ring that is being visited polled from now on, if it is busy and few are.
    #[inline(never)]
    fn start_polling(&mut self, polled: &mut usize) -> bool {
        let is_busy = self.recent_records >= BUSY_RECORDS && self.ending.is_none();
        let starts = is_busy && self.attention == Attention::Visited && *polled < MAX_POLLED;
        if starts {
            self.pair.segment.incoming().flags().polled.store(1, Relaxed);
            self.attention = Attention::Polled;
            *polled += 1;
        }
        starts
    }
}

enum Slot {
    Offered {
        peer: PeerToken,
        segment: Option<PairSegment>,
    },
    Connected(Connected),
    /// Closed here, but the peer has yet to read blocks of the pool.
    Unread(Pair),
}

impl Endpoints<Slot> {
    #[inline(always)]
    fn connected(&mut self, ep: Endpoint) -> Option<&mut Connected> {
        match self.get_mut(ep)? {
            Slot::Connected(connected) => Some(connected),
            _ => None,
        }
    }

    fn pair(&self, ep: Endpoint) -> Option<&Pair> {
        match self.get(ep)? {
            Slot::Connected(connected) => Some(&connected.pair),
            _ => None,
        }
    }

    fn visit(&mut self, ep: Endpoint, round: &mut Vec<Endpoint>) {
        if let Some(connected) = self.connected(ep).filter(|c| c.attention == Attention::Quiet && !c.closed) {
            connected.attention = Attention::Visited;
            round.push(ep);
        }
    }
}

pub(super) struct ShmIface {
    endpoints: Endpoints<Slot>,
    /// The rings being looked at, the one whose turn it is, and how much it has had.
    round: Vec<Endpoint>,
    cursor: usize,
    taken: u32,
    polled: usize,
    rounds: u32,
    refused: Vec<Endpoint>,
    /// The last endpoint that was looked at for blocks to take back.
    reclaimed: Endpoint,
    second_look: SecondLook,
    ours: WorkerSegment,
    our_segment: Arc<Fd>,
    pool: Pool,
    domain: Arc<ShmDomain>,
    events: Registrar,
}

impl ShmIface {
    pub fn new(domain: Arc<ShmDomain>, events: Registrar) -> Result<ShmIface> {
        let segment = create_segment("rucx-worker", WorkerSegment::LEN as u64)?;
        Ok(ShmIface {
            endpoints: Endpoints::default(),
            round: Vec::new(),
            cursor: 0,
            taken: 0,
            polled: 0,
            rounds: 0,
            refused: Vec::new(),
            reclaimed: Endpoint::default(),
            second_look: SecondLook::new(&events)?,
            ours: WorkerSegment::map(&segment)?,
            our_segment: Arc::new(segment),
            pool: Pool::new(domain.stores),
            domain,
            events,
        })
    }

    /// # Safety
    /// `parts` must be readable.
    #[inline(never)]
    unsafe fn stage(
        &mut self,
        ep: Endpoint,
        start: Option<(&Header, usize)>,
        parts: &[Span],
    ) -> Option<Sent> {
        let connected = self.endpoints.connected(ep).filter(|connected| connected.ending.is_none())?;
        // SAFETY: the caller's promise.
        let bytes = unsafe { connected.pair.send_staged(start, parts, &mut self.pool, self.ours.pool()) };
        if bytes != Some(Span::total(parts)) {
            self.note_refusal(ep);
        }
        let bytes = bytes?;
        self.replenish_pool();
        Some(Sent { bytes, held: None })
    }

    #[cold]
    fn note_refusal(&mut self, ep: Endpoint) {
        if self.endpoints.connected(ep).is_some_and(|c| !std::mem::replace(&mut c.refused, true)) {
            self.refused.push(ep);
        }
    }

    /// A peer's blocks come back when it is next sent to, which may be never. So the peers are gone round in steps.
    #[inline(always)]
    fn replenish_pool(&mut self) {
        if self.pool.is_low() {
            self.reclaim_step();
        }
    }

    #[cold]
    fn reclaim_step(&mut self) {
        for _ in 0..RECLAIM_STEP {
            self.reclaimed = Endpoint((self.reclaimed.0 + 1) % self.endpoints.bound());
            match self.endpoints.get_mut(self.reclaimed) {
                Some(Slot::Connected(connected)) => connected.pair.reclaim_in_passing(&mut self.pool),
                Some(Slot::Unread(pair)) => pair.reclaim_in_passing(&mut self.pool),
                _ => {}
            }
        }
    }

    /// Frees a closed pair, unless the peer may yet read blocks of the pool. It then stays until the peer hangs up.
    fn retire(&mut self, pair: Pair) {
        self.events.remove(&*pair.control);
        let Some(pair) = pair.into_unread(&mut self.pool) else { return };
        let control = pair.control.clone();
        let ep = self.endpoints.insert(Slot::Unread(pair));
        if let Err(error) = self.events.add(&*control, Token(ep.0.into()), Interest::Read) {
            rucx_ucs::info!("a closed connection stays until the worker ends: {error}");
        }
    }

    #[inline(never)]
    fn glance_after_chores(&mut self, kind: u8, short: &mut Short) -> Glance {
        let Some(connected) = self.round.first().and_then(|ep| self.endpoints.connected(*ep)) else {
            return Glance::Unclear;
        };
        connected.pair.release(connected.empty_looks == QUIET_LOOKS);
        if connected.empty_looks == 1 && connected.pair.is_streaming_in() {
            connected.pair.streak.hang_back();
        }
        connected.empty_looks += u8::from(matches!(connected.empty_looks, 1 | QUIET_LOOKS));
        self.glance(kind, short)
    }

    #[inline(never)]
    fn answer_doorbell(&mut self) {
        let bound = self.endpoints.bound();
        self.ours.doorbell().answer(|bit| {
            for number in (bit..bound).step_by(doorbell::BITS as usize) {
                self.endpoints.visit(Endpoint(number), &mut self.round);
            }
        });
    }

    /// Ends the visit to the ring at the cursor, which is empty. True if that reports its closing.
    #[inline(never)]
    fn end_visit(&mut self, ep: Endpoint, arrival: &mut Arrival) -> bool {
        let Some(connected) = self.endpoints.connected(ep) else { return false };
        connected.pair.release(true);
        if connected.start_polling(&mut self.polled) {
            self.cursor += 1;
            return false;
        }
        connected.attention = Attention::Quiet;
        self.round.swap_remove(self.cursor);
        connected.closed = connected.ending.is_some();
        (arrival.peer, arrival.error) = (connected.peer, connected.ending.clone());
        connected.closed
    }

    /// Hands the polled rings that `is_quiet` picks back to the doorbell, after one more visit.
    #[cold]
    fn stop_polling(&mut self, is_quiet: impl Fn(&Connected) -> bool) {
        let before = self.polled;
        for &ep in &self.round {
            let Some(connected) = self.endpoints.connected(ep) else { continue };
            if connected.attention == Attention::Polled && is_quiet(connected) {
                connected.pair.segment.incoming().flags().polled.store(0, Relaxed);
                connected.attention = Attention::Visited;
                self.polled -= 1;
                self.second_look.owe(ep);
            }
            connected.recent_records = 0;
        }
        if self.polled < before {
            // The flags are cleared for all to see before the delay starts.
            fence(SeqCst);
            self.second_look.schedule().iter().for_each(|ep| self.endpoints.visit(*ep, &mut self.round));
        }
    }

    #[cold]
    fn end(&mut self, ep: Endpoint, error: Error) {
        self.endpoints.visit(ep, &mut self.round);
        let Some(connected) = self.endpoints.connected(ep).filter(|connected| !connected.closed) else {
            return;
        };
        self.events.remove(&*connected.pair.control);
        self.polled -= usize::from(connected.attention == Attention::Polled);
        connected.attention = Attention::Visited;
        connected.ending = Some(error);
    }

    #[cold]
    fn report_corruption(&mut self, ep: Endpoint, arrival: &mut Arrival) -> Found {
        self.end(ep, Status::Io.because("the peer has corrupted the shared ring"));
        self.end_visit(ep, arrival);
        Found::Closed
    }
}

impl Iface for ShmIface {
    fn attr(&self) -> &IfaceAttr {
        &self.domain.attr
    }

    fn bytes_held(&self) -> usize {
        // The pool's pages come into being as they are first used.
        let pool = rustix::fs::fstat(&*self.our_segment).map_or(0, |stat| stat.st_blocks as usize * 512);
        pool + self.endpoints.values().count() * PairSegment::LEN
    }

    fn offer(&mut self, role: Role, peer: PeerToken) -> Result<(Endpoint, Offer)> {
        let mut fds = vec![self.our_segment.clone(), self.domain.heap.segment().clone()];
        let mut segment = None;
        if role == Role::Dialer {
            let pair = create_segment("rucx-pair", PairSegment::LEN as u64)?;
            segment = Some(PairSegment::map(&pair, role)?);
            fds.push(Arc::new(pair));
        }
        let ep = self.endpoints.insert(Slot::Offered { peer, segment });
        Ok((ep, Offer { bytes: ep.0.to_ne_bytes().to_vec(), fds }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link> {
        let malformed = || Status::InvalidParam.because("the peer's offer is malformed");
        let (Some(slot), Some(control), Ok(our_bit), [worker, heap, rest @ ..]) =
            (self.endpoints.get_mut(ep), control, u32::read_from_bytes(&theirs.bytes), &theirs.fds[..])
        else {
            return Err(malformed());
        };
        let Slot::Offered { peer, segment } = slot else { return Err(Status::AlreadyExists.into()) };
        let segment = match segment.take() {
            Some(ours) => ours,
            None => PairSegment::map(rest.first().ok_or_else(malformed)?, Role::Acceptor)?,
        };
        let pair =
            Pair::new(segment, WorkerSegment::map(worker)?, our_bit, PeerHeap::map(heap)?, control.clone());
        self.events.add(&**control, Token(ep.0.into()), Interest::Read)?;
        *slot = Slot::Connected(Connected {
            pair,
            peer: *peer,
            attention: Attention::Quiet,
            recent_records: 0,
            empty_looks: u8::MAX,
            refused: false,
            ending: None,
            closed: false,
        });
        // The peer may have rung before there was a ring to visit.
        self.endpoints.visit(ep, &mut self.round);
        Ok(Link { device: "memory".into(), attr: self.domain.attr })
    }

    fn close(&mut self, ep: Endpoint) {
        if matches!(self.endpoints.get(ep), Some(Slot::Unread(_))) {
            return;
        }
        let Some(Slot::Connected(connected)) = self.endpoints.remove(ep) else { return };
        self.polled -= usize::from(connected.attention == Attention::Polled);
        self.round.retain(|other| *other != ep);
        self.refused.retain(|other| *other != ep);
        self.cursor = 0;
        // Only our half: the peer's hang-up will say when it has stopped reading the pool.
        let _ = connected.pair.control.socket().shutdown(std::net::Shutdown::Write);
        self.retire(connected.pair);
    }

    unsafe fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Span],
        total: usize,
        method: Method,
    ) -> Option<Sent> {
        if total > 0 && (method != Method::Inline || total > MAX_INLINE || Span::total(parts) != total) {
            // SAFETY: the caller's promise.
            return unsafe { self.stage(ep, Some((header, total)), parts) };
        }
        let connected = self.endpoints.connected(ep).filter(|connected| connected.ending.is_none())?;
        // SAFETY: the caller's promise, and the test above.
        if unsafe { connected.pair.send_inline(header, parts, total) } {
            return Some(Sent { bytes: total, held: None });
        }
        self.note_refusal(ep);
        None
    }

    unsafe fn send_whole(
        &mut self,
        ep: Endpoint,
        header: &Header,
        prefix: &[u8],
        data: Span,
        method: Method,
    ) -> bool {
        let Some(connected) = self.endpoints.connected(ep).filter(|connected| connected.ending.is_none())
        else {
            return false;
        };
        let (parts, total) = ([Span::of(prefix), data], data.len().saturating_add(prefix.len()));
        // SAFETY: the caller's promise, and the tests of the length.
        let is_sent = unsafe {
            if method == Method::Inline && total <= MAX_INLINE {
                return connected.pair.send_inline(header, &parts, total);
            }
            let start = Some((header, total));
            total <= SHORTEST_PIECE
                && connected.pair.send_staged(start, &parts, &mut self.pool, self.ours.pool()).is_some()
        };
        if is_sent {
            self.replenish_pool();
        }
        is_sent
    }

    unsafe fn send_short(&mut self, ep: Endpoint, kind: u8, word: u64, data: Span) -> bool {
        let connected = self.endpoints.connected(ep).filter(|connected| connected.ending.is_none());
        let (Some(Connected { pair, .. }), header) = (connected, Header::new(kind, [word])) else {
            return false;
        };
        // SAFETY: the caller's promise, and the tests of the length.
        unsafe {
            match data.len() {
                len @ ..=MAX_IN_CELL => pair.send_inline(&header, &[data], len),
                len => len <= MAX_INLINE && pair.send_cells(kind, word, data),
            }
        }
    }

    unsafe fn send_more(&mut self, ep: Endpoint, parts: &[Span], _: Method) -> Option<Sent> {
        // SAFETY: the caller's promise.
        unsafe { self.stage(ep, None, parts) }
    }

    fn glance(&mut self, kind: u8, short: &mut Short) -> Glance {
        let is_polled = |connected: &&mut Connected| connected.attention == Attention::Polled;
        let ep = match (&self.round[..], self.ours.doorbell().has_rung()) {
            ([ep], false) => ep,
            ([], false) if self.cursor == 0 && self.taken == 0 => return Glance::Nothing,
            _ => return Glance::Unclear,
        };
        let Some(connected) = self.endpoints.connected(*ep).filter(is_polled) else { return Glance::Unclear };
        let (pair, looks) = (&mut connected.pair, connected.empty_looks);
        if looks == QUIET_LOOKS || pair.is_release_due() || looks == 1 && pair.is_streaming_in() {
            return self.glance_after_chores(kind, short);
        }
        let Some(seen) = pair.peek() else {
            connected.empty_looks = looks.saturating_add(1);
            if pair.has_cold_lines() {
                pair.warm(&mut self.pool, self.ours.pool());
            }
            return Glance::Nothing;
        };
        let Some((word, data)) = pair.take_short(seen, kind) else { return Glance::Unclear };
        connected.empty_looks = 0;
        (short.peer, short.word, short.data) = (connected.peer, word, data);
        // In a dialogue, or if we had caught up, it is likely alone. Looking for a second can cost a trip.
        short.is_alone = pair.streak.is_dialogue() || looks > 0 && !pair.is_streaming_in();
        if short.is_alone {
            // A longer answer takes so long to write that the peer would have the line back first.
            short.answer_line = pair.answer_line().filter(|_| data.len() <= MAX_IN_CELL);
        }
        Glance::Short
    }

    fn take_followers(&mut self, kind: u8, into: &mut [(u64, Span)]) -> usize {
        let connected = self.round.first().and_then(|ep| self.endpoints.connected(*ep));
        connected.map_or(0, |connected| connected.pair.take_shorts(kind, into))
    }

    fn receive(&mut self, arrival: &mut Arrival) -> Found {
        if self.cursor == 0 && self.taken == 0 && self.ours.doorbell().has_rung() {
            self.answer_doorbell();
        }
        while let Some(&ep) = self.round.get(self.cursor) {
            let Some(connected) = self.endpoints.connected(ep) else { break };
            // A reply should not wait for the release of what it answers: that is left until the ring is quiet.
            connected.pair.release(connected.empty_looks >= QUIET_LOOKS);
            if self.taken == TURN {
                // A ring that is never empty would otherwise have its doorbell rung for each record.
                connected.start_polling(&mut self.polled);
                (self.cursor, self.taken) = (self.cursor + 1, 0);
                continue;
            }
            if connected.empty_looks == 1 && connected.pair.is_streaming_in() {
                connected.pair.streak.hang_back();
            }
            let Ok(found) = connected.pair.receive(arrival) else {
                return self.report_corruption(ep, arrival);
            };
            if found != Found::Nothing {
                let was_active = std::mem::take(&mut connected.empty_looks) <= 1 || connected.pair.is_owed();
                arrival.peer = connected.peer;
                connected.recent_records = connected.recent_records.saturating_add(1);
                // The first after a pause is likely alone, and looking for a second can cost a trip between cores.
                arrival.is_alone = !was_active;
                self.taken += 1;
                if !was_active {
                    (self.cursor, self.taken) =
                        (if self.cursor + 1 < self.round.len() { self.cursor + 1 } else { 0 }, 0);
                }
                return found;
            }
            (self.taken, connected.empty_looks) = (0, connected.empty_looks.saturating_add(1));
            if connected.attention == Attention::Polled {
                if connected.pair.has_cold_lines() {
                    connected.pair.warm(&mut self.pool, self.ours.pool());
                }
                self.cursor += 1;
            } else if self.end_visit(ep, arrival) {
                return Found::Closed;
            }
        }
        (self.cursor, self.taken, self.rounds) = (0, 0, self.rounds.wrapping_add(1));
        if self.rounds.is_multiple_of(SWEEP_ROUNDS) && self.polled > 1 {
            self.stop_polling(|connected| connected.recent_records == 0);
        }
        Found::Nothing
    }

    fn on_ready(&mut self, ready: Ready) {
        if ready.token == SecondLook::TOKEN {
            return self.second_look.take_due().for_each(|ep| self.endpoints.visit(ep, &mut self.round));
        }
        let ep = Endpoint(ready.token.0 as u32);
        if let Some(Err(error)) = self.endpoints.pair(ep).map(|pair| pair.control.clear_wakes()) {
            self.end(ep, error);
        }
        if matches!(self.endpoints.get(ep), Some(Slot::Unread(pair)) if pair.control.clear_wakes().is_err())
            && let Some(Slot::Unread(pair)) = self.endpoints.remove(ep)
        {
            self.retire(pair);
        }
    }

    fn arm(&mut self) -> bool {
        self.stop_polling(|_| true);
        let mut idle = true;
        self.round.retain(|&ep| {
            let Some(connected) = self.endpoints.connected(ep) else { return false };
            connected.pair.release(true);
            let due = connected.pair.peek().is_some() || connected.ending.is_some();
            if !due {
                connected.attention = Attention::Quiet;
            }
            due
        });
        (self.cursor, self.taken) = (0, 0);
        for ep in self.refused.drain(..) {
            if let Some(connected) = self.endpoints.connected(ep) {
                connected.refused = false;
                idle &= connected.pair.await_room();
            }
        }
        self.ours.doorbell().sleep() && idle && self.round.is_empty()
    }

    fn nudge(&mut self, ep: Endpoint) -> bool {
        self.endpoints.connected(ep).is_some_and(|connected| connected.pair.nudge())
    }

    fn shared_word(&self, ep: Endpoint, side: Side, index: usize) -> Option<&AtomicU64> {
        let segment = &self.endpoints.pair(ep)?.segment;
        let channel = if side == Side::Ours { segment.outgoing() } else { segment.incoming() };
        channel.shared_words.get(index)
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        self.endpoints.pair(ep).is_some_and(|pair| pair.control.is_open())
    }

    fn attach(&mut self, ep: Endpoint, packed_key: &[u8]) -> Result<Attachment> {
        self.endpoints.pair(ep).ok_or(Status::NotConnected)?.their_heap.attach(packed_key)
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use socket2::{Domain, Socket, Type};

    use super::super::heap::Heap;
    use super::super::hints::Stores;
    use super::super::{LATENCY, OVERHEAD};
    use super::*;
    use crate::{Poller, Reach, Source};

    #[test]
    fn a_record_that_missed_the_end_of_polling_still_wakes_the_worker() {
        let attr = IfaceAttr::new(Reach::Machine, LATENCY, OVERHEAD, rucx_ucs::cost::Bandwidth(1.0));
        let domain =
            Arc::new(ShmDomain { heap: Arc::new(Heap::new().unwrap()), attr, stores: Stores::Cached });
        let pollers = [(); 2].map(|()| Poller::new().unwrap());
        let [mut sender, mut receiver] = pollers
            .each_ref()
            .map(|poller| ShmIface::new(domain.clone(), poller.registrar(Source(0))).unwrap());
        let (ep, dialers) = sender.offer(Role::Dialer, PeerToken(0)).unwrap();
        let (theirs, acceptors) = receiver.offer(Role::Acceptor, PeerToken(0)).unwrap();
        let sockets = <[_; 2]>::from(Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap());
        let [dialed, accepted] = sockets.map(|socket| Arc::new(Control::new(socket)));
        receiver.connect(theirs, dialers, Some(&accepted)).unwrap();
        sender.connect(ep, acceptors, Some(&dialed)).unwrap();
        // SAFETY: there is no data.
        let send = |sender: &mut ShmIface| assert!(unsafe { sender.send_short(ep, 1, 0, Span::EMPTY) });
        let mut arrival = Arrival::default();
        (0..2 * BUSY_RECORDS).for_each(|_| send(&mut sender));
        while receiver.receive(&mut arrival) != Found::Nothing {}
        assert!(receiver.polled == 1 && receiver.arm());

        // As a producer does that read the flag just before it was cleared.
        sender.endpoints.pair(ep).unwrap().segment.outgoing().flags().polled.store(1, Relaxed);
        send(&mut sender);
        let (patience, mut events) = (Timespec { tv_sec: 30, tv_nsec: 0 }, Vec::new());
        assert_eq!(poll(&mut [PollFd::new(&pollers[1], PollFlags::IN)], Some(&patience)), Ok(1));
        pollers[1].poll(&mut events);
        events.drain(..).for_each(|ready| receiver.on_ready(ready));
        assert_eq!(receiver.receive(&mut arrival), Found::Message);
        pollers[1].poll(&mut events);
        assert!(events.is_empty(), "it would never sleep again");
    }
}
