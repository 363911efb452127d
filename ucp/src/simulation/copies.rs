//! Puts and gets by CMA where a peer lies, stops in the middle of a chunk, or takes its region away.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use rucx_ucs::Status;
use rucx_uct::sim::{Counters, Network};
use rucx_uct::{Bytes, Gate, Pass, Placement, RemoteAddress, Side};

use super::area::{Area, Areas, WORD};
use super::buffer::{Layout, TestBuffer, data, is_blank};
use super::setup::Setup;
use super::worker::{Event, Worker};
use crate::access::{Access, Bounds};
use crate::conn::{endpoints, send};
use crate::datatype::{Buffer, HeapBuf};
use crate::memory::{Answer, Region, RemoteKey};
use crate::ops::blocks::{self, Direction};
use crate::ops::{close, flush, rma};
use crate::types::{CloseMode, ConnId, EndpointId, Started, UserData};
use crate::wire::{Blocks, Chunks, ClaimWord, Copier, KEY, Message, PackedKey};

const LEN: usize = 64 << 10;
const INITIATOR: usize = 0;
const TARGET: usize = 1;

/// Two workers that take a step only when they are told to.
struct Pair {
    network: Network,
    workers: [Worker; 2],
    conn: ConnId,
    ep: EndpointId,
    now: Instant,
}

impl Pair {
    fn new() -> Pair {
        let (setup, network, now) =
            (Setup::with_cma_on_registered_memory(), Network::default(), Instant::now());
        let [mut ours, mut theirs] =
            [INITIATOR, TARGET].map(|number| Worker::new(number, &setup, &network, now));
        let [conn, _] = Worker::connect(&mut ours, &mut theirs);
        let ep = endpoints::claim(&mut ours.state.cx, conn, Default::default()).unwrap();
        Pair { network, workers: [ours, theirs], conn, ep, now }
    }

    fn area(&self, areas: Areas) -> Area {
        Area::new(&self.workers[TARGET].state.cx.memory, LEN, areas).unwrap()
    }

    /// An area for which the initiator has its permit.
    fn used_area(&mut self) -> Area {
        let (area, room) = (self.area(Areas::Registered), TestBuffer::blank(LEN));
        self.start(Direction::Get, &area.target(WORD), &room);
        assert_eq!(self.run(), [None]);
        area
    }

    fn start(&mut self, direction: Direction, (at, key): &(RemoteAddress, RemoteKey), buffer: &TestBuffer) {
        let (call, ep) = (if direction == Direction::Put { rma::put } else { rma::get }, self.ep);
        let started = self.workers[INITIATOR].start(buffer.lend(Layout::Whole, false), |state, buffer| {
            call(state, ep, (*at, key), buffer, UserData(0))
        });
        assert!(matches!(started, Started::Pending(_)));
    }

    fn turn(&mut self, worker: usize) {
        self.workers[worker].progress(self.now);
    }

    /// How the initiator's operations have ended since the last call.
    fn ended(&mut self) -> Vec<Option<Status>> {
        let status = |event| match event {
            Event::Completed(_, outcome) => outcome.error.map(|error| error.status()),
            _ => panic!("only operations are to end"),
        };
        std::iter::from_fn(|| self.workers[INITIATOR].next_event()).map(status).collect()
    }

    fn run(&mut self) -> Vec<Option<Status>> {
        (0..20).for_each(|turn| self.turn(turn % 2));
        self.ended()
    }

    /// Every failure, up to that of a flush.
    fn failures(&mut self) -> Vec<Status> {
        let (mut ended, ep) = (self.run(), self.ep);
        match self.workers[INITIATOR]
            .start(Buffer::default(), |state, _| flush::endpoint(state, ep, UserData(0)))
        {
            Started::Done(outcome) => ended.push(outcome.error.map(|error| error.status())),
            Started::Pending(_) => ended.extend(self.run()),
        }
        ended.into_iter().flatten().collect()
    }

    fn copied(&self) -> usize {
        let Counters { cma_read, cma_write, .. } = self.network.counters("cma");
        cma_read.bytes + cma_write.bytes
    }

    /// The initiator's first shared word.
    fn word(&self) -> &AtomicU64 {
        let cx = &self.workers[INITIATOR].state.cx;
        cx.ifaces.shared_word(cx.link(self.conn).unwrap().messages, Side::Ours, 0).unwrap()
    }
}

fn forged(region: &Region, change: impl FnOnce(&mut PackedKey)) -> RemoteKey {
    let mut key: PackedKey = KEY.open(&region.packed_key()).unwrap();
    change(&mut key);
    RemoteKey::unpack(&KEY.close(&key).unwrap()).unwrap()
}

#[test]
fn either_side_copies_all_if_the_other_is_computing_and_else_half() {
    for (turns, by_target) in [
        (&[INITIATOR, INITIATOR][..], 0),
        (&[INITIATOR, TARGET, INITIATOR], LEN / 2),
        (&[TARGET, TARGET, INITIATOR], LEN),
    ] {
        let (mut pair, source) = (Pair::new(), TestBuffer::holding(data(1, LEN)));
        let area = pair.used_area();
        let before = pair.network.counters("cma").cma_read.bytes;
        pair.start(Direction::Put, &area.target(WORD), &source);
        turns.iter().for_each(|worker| pair.turn(*worker));
        assert_eq!(pair.ended(), [None]);
        assert_eq!(pair.network.counters("cma").cma_read.bytes - before, by_target);
        assert!(area.contents(&pair.workers[TARGET])[WORD..] == *data(1, LEN));
    }
}

#[test]
fn a_key_that_claims_more_than_its_region_has_copies_nothing() {
    for direction in [Direction::Put, Direction::Get] {
        let (mut pair, mut buffer) = (Pair::new(), TestBuffer::blank(LEN));
        let area = pair.area(Areas::Registered);
        let key = forged(&area.region, |key| key.len += 1);
        pair.start(direction, &(key.address().offset(WORD + 1), key), &buffer);
        assert_eq!((pair.failures().first(), pair.copied()), (Some(&Status::OutOfRange), 0));
        assert!(area.contents(&pair.workers[TARGET]) == area.expected && is_blank(&buffer.take_back()));
    }
}

#[test]
fn a_target_checks_each_block_that_it_is_asked_to_help_with() {
    for needs in [Access::REMOTE_WRITE, Access::REMOTE_READ] {
        // The first offer is honest.
        for (offset, access, copied) in [(0, needs, WORD), (1, needs, 0), (0, needs.complement(), 0)] {
            let (mut pair, buffer) = (Pair::new(), HeapBuf::new(WORD).unwrap());
            let memory = &pair.workers[TARGET].state.cx.memory;
            let region = Region::allocate(memory, WORD, Placement::ANYWHERE, access).unwrap();
            let mut blocks = Blocks::default();
            blocks.push(region.span().address().offset(offset), buffer.span().address(), WORD).unwrap();
            let claim = Some(ClaimWord::open(pair.word(), 0, true));
            let offer = Message::Help { region: region.id(), needs, claim };
            send::post_with(
                &mut pair.workers[INITIATOR].state.cx,
                pair.conn,
                offer,
                Bytes::of(blocks.encoded()),
            );
            pair.run();
            assert_eq!(pair.copied(), copied, "{needs:?} at {offset} of a region with {access:?}");
        }
    }
}

#[test]
fn nothing_is_copied_once_the_region_has_gone_even_midway() {
    for direction in [Direction::Put, Direction::Get] {
        for next in [INITIATOR, TARGET] {
            let (mut pair, buffer) = (Pair::new(), TestBuffer::blank(LEN));
            let area = pair.used_area();
            let (target, before) = (area.target(WORD), pair.copied());
            pair.start(direction, &target, &buffer);
            pair.turn(INITIATOR);
            drop(area);
            pair.turn(next);
            assert_eq!(pair.failures().first(), Some(&Status::InvalidParam));
            pair.start(direction, &target, &buffer);
            assert_eq!(pair.failures().first(), Some(&Status::InvalidParam));
            assert_eq!(pair.copied() - before, LEN / 2);
            // That says nothing of the kernel's leave.
            pair.used_area();
            assert_eq!(pair.copied() - before, LEN / 2 + LEN);
        }
    }
}

#[test]
fn unmapping_waits_for_a_peer_that_is_writing_and_holds_no_lock_meanwhile() {
    let mut pair = Pair::new();
    let area = pair.used_area();
    let (_, key) = area.target(0);
    let Answer::Yes(permit) = key.answer() else { panic!("it has no permit") };
    let gate = &permit.gate;
    let pass = Pass::enter(gate).unwrap().unwrap();
    let unmapping = thread::spawn(move || drop(area));
    while Gate::is_open(gate) {
        thread::yield_now();
    }
    pair.used_area();
    assert!(Pass::enter(gate).unwrap().is_none() && !unmapping.is_finished());
    drop(pass);
    unmapping.join().unwrap();
}

#[test]
fn a_target_leaves_no_gap_for_an_initiator_that_may_be_stopped_before_its_write() {
    // Which of its system calls the initiator has begun, if any, and how much the target then copies.
    for (begun_is_last, by_target) in [(None, LEN), (Some(false), LEN), (Some(true), LEN / 2)] {
        let (mut pair, source) = (Pair::new(), TestBuffer::holding(data(1, LEN)));
        let area = pair.used_area();
        let (target, before) = (area.target(WORD), pair.copied());
        let Answer::Yes(permit) = target.1.answer() else { panic!("it has no permit") };
        // The test plays the initiator, with the claim that the word's next transfer will have.
        let claim = ClaimWord::open(&AtomicU64::new(pair.word().load(Relaxed)), 0, true);
        pair.start(Direction::Put, &target, &source);
        let pass = Pass::enter(&permit.gate).unwrap().unwrap();
        assert!(claim.claim_in_order(pair.word(), Copier::Sender, Chunks::new(LEN, false)).is_some());
        if let Some(is_last) = begun_is_last {
            let cx = &mut pair.workers[INITIATOR].state.cx;
            let lane = cx.link(pair.conn).unwrap().copier.unwrap();
            cx.ifaces
                .get_mut(lane.iface)
                .cma()
                .unwrap()
                .write(lane.ep, &[], Some(pass.latch(is_last)))
                .unwrap();
        }
        pair.turn(TARGET);
        assert_eq!(pair.copied() - before, by_target);
        assert!(area.contents(&pair.workers[TARGET]).ends_with(&data(1, LEN)[LEN - by_target..]));
    }
}

#[test]
fn a_forced_close_waits_for_a_target_that_has_stopped_in_its_chunk_and_nothing_overtakes_that() {
    let (mut pair, source, short) = (Pair::new(), TestBuffer::blank(LEN), TestBuffer::holding(data(2, WORD)));
    let area = pair.used_area();
    // The test plays the target, with the claim that the word's next transfer will have.
    let mirror = AtomicU64::new(pair.word().load(Relaxed));
    let (claim, chunks) = (ClaimWord::open(&mirror, 0, true), Chunks::new(LEN, false));
    pair.start(Direction::Put, &area.target(WORD), &source);
    assert!(claim.claim(pair.word(), Copier::Receiver, chunks).is_some());

    let address = pair.workers[TARGET].address();
    let other =
        endpoints::connect(&mut pair.workers[INITIATOR].state.cx, &address, Default::default()).unwrap();
    let ep = std::mem::replace(&mut pair.ep, other);
    pair.workers[INITIATOR]
        .start(Buffer::default(), |state, _| close::close(state, ep, CloseMode::Force, UserData(0)));
    pair.start(Direction::Put, &area.target(WORD), &short);
    assert_eq!(pair.run(), []);
    assert!(area.contents(&pair.workers[TARGET]) == area.expected);

    claim.release(pair.word(), Copier::Receiver, chunks, true);
    assert_eq!(pair.run(), [Some(Status::Canceled), None, None]);
    assert!(area.contents(&pair.workers[TARGET])[WORD..].starts_with(data(2, WORD)));
}

#[test]
fn a_block_whose_get_fails_within_its_call_sends_no_notice() {
    for is_revoked in [false, true] {
        let (mut pair, room) = (Pair::new(), TestBuffer::blank(WORD));
        let (counted, ep) = (pair.area(Areas::Registered), pair.ep);
        // The key names a region that lives on, so that its owner would take the notice, and maps one that may not.
        let mapped = pair.area(Areas::Allocated);
        let key = forged(&mapped.region, |key| {
            (key.region, key.start, key.is_counted) = (counted.region.id(), counted.target(0).0.0, true)
        });
        assert!(rma::is_mapped(&pair.workers[INITIATOR].state.cx, ep, &key).unwrap());
        let _kept = (!is_revoked).then_some(mapped);
        let place = Bounds { start: key.address(), len: WORD, access: Access::REMOTE_READ };
        let mut list = [(room.lend(Layout::Whole, false), place, &key)];
        pair.workers[INITIATOR].start(Buffer::default(), |state, _| {
            blocks::start(state, ep, Direction::Get, &mut list, UserData(0))
        });
        assert_eq!(pair.run(), [is_revoked.then_some(Status::InvalidParam)]);
        assert_eq!(matches!(pair.workers[TARGET].next_event(), Some(Event::Notice(..))), !is_revoked);
    }
}
