//! Workers on a simulated network: what their programs can do, and what can befall them between two steps.

use std::collections::{BTreeMap, btree_map};
use std::time::{Duration, Instant};

use rucx_ucs::{Result, Status};
use rucx_uct::sim::{self, Conditions, Network};

use super::area::{Area, Areas, WORD};
use super::buffer::{Layout, POISON, TestBuffer, data};
use super::model::{Cancel, Kind, Model, NUMBER, Operation, Way};
use super::setup::Setup;
use super::story::{Entry, Fault, Story};
use super::worker::{Event, Worker};
use crate::access::{Access, Atomic, AtomicOp, AtomicWidth, Bounds, Notice, RemoteAccess};
use crate::conn::{self, endpoints, suspend};
use crate::datatype::Buffer;
use crate::ops::am::{self, AmBody, Announced};
use crate::ops::blocks::{self, Direction};
use crate::ops::{State, close, flush, list, rma, send, tag};
use crate::proto::eager;
use crate::request::Owner;
use crate::types::*;
use crate::wire::{AmLabel, Message, Word};

/// Longer than a receive is given before its worker takes a message in.
const PAUSE: Duration = Duration::from_millis(3);
/// Twice this is longer than anything waits, but for `UCX_LINGER`.
const LONG_PAUSE: Duration = Duration::from_millis(300);

/// How a put or a get is started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Single,
    /// As two blocks.
    List,
    /// With remote data, if it is a put.
    WithData,
}

/// One worker's end of a connection.
#[derive(Default)]
struct Side {
    conn: ConnId,
    lanes: Vec<sim::Lane>,
    /// What those return to after a fault.
    conditions: Vec<Conditions>,
    endpoint: Option<EndpointId>,
    closes: usize,
    has_heard_of_failure: bool,
}

impl Side {
    fn restore_conditions(&self) {
        self.lanes
            .iter()
            .zip(&self.conditions)
            .for_each(|(lane, usual)| lane.set(|conditions| *conditions = *usual));
    }
}

pub struct World {
    pub network: Network,
    /// How the next operations are given their buffers, and how long the areas are that they make.
    pub layout: Layout,
    pub area_len: usize,
    backing: Areas,
    /// What is to happen before which step.
    pub faults: Vec<(usize, Fault)>,
    pub steps: usize,
    start: Instant,
    sides: BTreeMap<Way, Side>,
    /// The active messages whose data is to be fetched at their receivers' next turns.
    announced: Vec<(Way, usize, Announced)>,
    is_blocked: bool,
    /// Says how to find this world again, and what has happened in it.
    story: Story,
    areas: BTreeMap<(Way, usize), Area>,
    workers: Vec<Worker>,
    /// Declared, and so dropped, after all that may use its buffers.
    model: Model,
}

impl World {
    /// Each of `count` workers is connected to each other, and has an endpoint to it.
    pub fn new(setup: &Setup, count: usize, title: String) -> World {
        let (network, start) = (Network::default(), Instant::now());
        let workers = (0..count).map(|number| Worker::new(number, setup, &network, start)).collect();
        let conditions: Vec<_> = setup.specs.iter().map(|spec| spec.conditions).collect();
        let ways = (0..count).flat_map(|worker| (1..count).map(move |by| Way(worker, (worker + by) % count)));
        let sides =
            ways.map(|way| (way, Side { conditions: conditions.clone(), ..Side::default() })).collect();
        let mut world = World {
            network,
            layout: Layout::Whole,
            area_len: 0,
            backing: setup.areas,
            faults: Vec::new(),
            steps: 0,
            start,
            sides,
            announced: Vec::new(),
            is_blocked: false,
            story: Story(title, Vec::new()),
            areas: BTreeMap::new(),
            workers,
            model: Model { is_short_of_room: setup.is_short_of_room(), ..Model::default() },
        };
        for way in world.ways() {
            if way.0 < way.1 {
                world.connect(way);
            }
            let (address, cx) = (world.workers[way.1].address(), &mut world.workers[way.0].state.cx);
            let ep = endpoints::connect(cx, &address, EndpointOptions::default()).unwrap();
            world.side(way).endpoint = Some(ep);
        }
        world
    }

    fn connect(&mut self, way: Way) {
        let ([dialer, acceptor], known) =
            (self.workers.get_disjoint_mut([way.0, way.1]).unwrap(), self.network.lanes().len());
        let (conns, lanes) = (Worker::connect(dialer, acceptor), self.network.lanes().split_off(known));
        for ((way, conn), lanes) in
            [way, way.back()].into_iter().zip(conns).zip(lanes.chunks(lanes.len() / 2))
        {
            let side = self.side(way);
            (side.conn, side.lanes) = (conn, lanes.to_vec());
            side.restore_conditions();
        }
        if self.model.cut.contains(&way) {
            lanes.iter().for_each(sim::Lane::cut);
        }
    }

    /// Does wire-up's work for the connections that a worker asks for. True if there are any.
    fn dial(&mut self, worker: usize) -> bool {
        let mut has_dialled = false;
        for peer in (0..self.workers.len()).filter(|peer| *peer != worker) {
            let [dialer, acceptor] = self.workers.get_disjoint_mut([worker, peer]).unwrap();
            if dialer.can_dial(acceptor) {
                self.connect(Way(worker, peer));
                has_dialled = true;
            }
        }
        has_dialled
    }

    fn ways(&self) -> Vec<Way> {
        self.sides.keys().copied().collect()
    }

    fn side(&mut self, way: Way) -> &mut Side {
        self.sides.get_mut(&way).unwrap()
    }

    fn note(&mut self, entry: Entry) {
        self.story.1.push((self.steps, entry));
    }

    /// Changes the lanes of a worker to a peer for good.
    pub fn set(&mut self, way: Way, change: impl Fn(&mut Conditions)) {
        let side = self.side(way);
        side.conditions.iter_mut().for_each(&change);
        side.lanes.iter().for_each(|lane| lane.set(&change));
    }

    pub fn stop_caching(&self) {
        self.workers.iter().for_each(Worker::stop_caching);
    }

    fn block(&mut self, way: Way, change: fn(&mut Conditions)) {
        self.side(way).lanes.iter().for_each(|lane| lane.set(change));
        self.is_blocked = true;
    }

    /// Gives every lane that is full or stalled its conditions back.
    pub fn unblock(&mut self) {
        self.sides.values().for_each(Side::restore_conditions);
        self.is_blocked = false;
    }

    fn reroute(&mut self, way: Way, rail: usize, is_rerouted: bool) {
        self.side(way)
            .lanes
            .get(rail)
            .into_iter()
            .for_each(|lane| lane.set(|it| it.is_rerouted = is_rerouted));
    }

    pub fn suffer(&mut self, fault: Fault) {
        self.note(Entry::Suffers(fault));
        match fault {
            Fault::Full(way) => self.block(way, |lane| (lane.room, lane.max_transfers) = (0, 0)),
            Fault::Stall(way) => self.block(way, |lane| lane.is_stalled = true),
            Fault::Delay(way) => self.set(way, |lane| lane.delay = 2 * PAUSE),
            Fault::Cut(way) => {
                self.side(way).lanes.iter().for_each(sim::Lane::cut);
                self.model.cut.extend([way, way.back()]);
            }
            Fault::CutLastLane(way) => self.side(way).lanes[1..].last().into_iter().for_each(sim::Lane::cut),
            Fault::Reroute(way, rail) => self.reroute(way, rail, true),
            Fault::Return(way, rail) => self.reroute(way, rail, false),
            Fault::Suspend(way) => {
                suspend::ask(&mut self.workers[way.0].state.cx, self.sides[&way].conn);
                self.workers[way.0].settle();
            }
            Fault::RefuseCopies(way) => self.set(way, |lane| lane.refuses_copies = true),
            Fault::RefusePins => {
                self.network.lanes().iter().for_each(|it| self.network.refuse_pins(&it.name(), true))
            }
            Fault::Cancel(way) => self.open(way).into_iter().for_each(|number| self.cancel(number)),
            Fault::Close(way, mode) => self.close(way, mode),
            Fault::SendMore(way) => {
                self.reopen(way);
                self.send(way, self.area_len, SendMode::Standard);
                self.put(way, 0, self.area_len, Form::Single);
                self.flush(way, false);
            }
            Fault::Abandon(way) => {
                [way, way.back()].into_iter().for_each(|way| self.suffer(Fault::Stall(way)));
                let close = self.model.operations.len();
                self.close(way, CloseMode::Force);
                self.model.cut.extend([way, way.back()]);
                self.network.advance(2 * self.workers[way.0].state.cx.tuning().linger);
                self.turn(way.0);
                assert!(
                    self.model.operations.get(close).is_none_or(Operation::has_succeeded),
                    "a forced close waits for ever"
                );
                self.suffer(Fault::Cut(way));
            }
        }
    }

    fn count_step(&mut self) {
        self.steps += 1;
        while let Some(due) = self.faults.iter().position(|(step, _)| *step <= self.steps) {
            let (_, fault) = self.faults.remove(due);
            self.suffer(fault);
        }
    }

    /// One worker's progress call. True if anything happened.
    pub fn turn(&mut self, worker: usize) -> bool {
        let due: Vec<_> = self.announced.extract_if(.., |(way, ..)| way.0 == worker).collect();
        let has_begun = !due.is_empty() | self.dial(worker);
        for (_, number, body) in due {
            self.start(number, |state, into, user| am::fetch(state, body, into, user));
        }
        let sent = |side: &Side| side.lanes.iter().map(sim::Lane::used).sum::<usize>();
        let before: usize = self.sides.values().map(sent).sum();
        // What it sends as time passes is not counted as work.
        let has_moved = self.workers[worker].progress(self.start + self.network.now())
            || has_begun
            || before != self.sides.values().map(sent).sum::<usize>();
        self.take_events(worker);
        if has_moved {
            self.count_step();
        }
        has_moved
    }

    /// Lets all move until nothing does, even after two pauses.
    fn run_with(&mut self, pause: Duration) {
        let mut pauses = 0;
        for _ in 0..100_000 {
            if (0..self.workers.len()).fold(false, |has_moved, worker| self.turn(worker) | has_moved) {
                self.network.advance(Duration::from_micros(1));
                pauses = 0;
            } else if let Some(due) = self.network.next_due() {
                self.network.advance(due);
            } else if pauses < 2 {
                self.network.advance(pause);
                pauses += 1;
            } else if self.is_blocked {
                self.unblock();
                pauses = 0;
            } else {
                return;
            }
        }
        panic!("the workers never come to rest");
    }

    pub fn run(&mut self) {
        self.run_with(PAUSE);
    }

    pub fn run_long(&mut self) {
        self.run_with(LONG_PAUSE);
    }

    fn take_events(&mut self, worker: usize) {
        let mut ended = Vec::new();
        while let Some(event) = self.workers[worker].next_event() {
            let mut sides = self.sides.iter_mut().filter(|(way, _)| way.0 == worker);
            match event {
                Event::Completed(UserData(number), outcome) => {
                    self.end(number, outcome);
                    ended.push(number);
                }
                Event::Message(conn, message) => {
                    let (&way, _) = sides.find(|(_, side)| side.conn == conn).unwrap();
                    self.on_message(way, message);
                }
                Event::Notice(conn, access) => {
                    let (&way, _) = sides.find(|(_, side)| side.conn == conn).unwrap();
                    self.on_notice(way, access);
                }
                Event::EndpointFailed(ep) => {
                    if let Some((way, side)) = sides.find(|(_, side)| side.endpoint == Some(ep)) {
                        assert!(
                            self.model.cut.contains(way),
                            "the endpoint of {way:?} has failed for no reason"
                        );
                        assert!(!side.has_heard_of_failure, "the endpoint of {way:?} has failed twice");
                        side.has_heard_of_failure = true;
                    }
                }
            }
        }
        ended.into_iter().for_each(|number| self.check_barrier(number));
    }

    fn on_message(&mut self, way: Way, message: am::ActiveMessage) {
        let send = usize::from(message.id.0);
        assert!(*message.header == *header_of(send), "the header of {send} has arrived damaged");
        match message.body {
            AmBody::Arrived(data) => self.has_read(way, Kind::AmData(send), &data),
            AmBody::Announced(body) => {
                // It takes its place in the order now.
                let number = self.add(way, Kind::AmData(send), TestBuffer::blank(body.len()), &[]);
                self.announced.push((way, number, body));
            }
        }
    }

    fn on_notice(&mut self, way: Way, access: RemoteAccess) {
        let number = access.data.unwrap().0 as usize;
        let put = &self.model.operations[number];
        let area = &self.areas[&(put.way, put.endpoint)];
        assert_eq!(
            (access.region, access.length),
            (area.region.id(), put.data.len()),
            "the notice of {number}"
        );
        let has_landed = area.contents(&self.workers[way.0])[access.offset..].starts_with(&put.data);
        assert!(has_landed || area.changed_by > number, "the notice of {number} has passed its put");
        self.has_read(way, Kind::Notice(number), &[]);
    }

    /// Tells the model of data that came with no request.
    fn has_read(&mut self, way: Way, kind: Kind, data: &[u8]) {
        let number = self.add(way, kind, TestBuffer::holding(data), &[]);
        self.end(number, Outcome { length: data.len(), ..Outcome::default() });
    }

    fn end(&mut self, number: usize, outcome: Outcome) {
        self.note(Entry::Ends(number, outcome.error.clone()));
        self.model.end(number, outcome);
    }

    fn check_barrier(&mut self, number: usize) {
        let barrier = &self.model.operations[number];
        if !matches!(barrier.kind, Kind::Flush | Kind::FlushAll | Kind::Close(_)) || !barrier.has_succeeded()
        {
            return;
        }
        self.model.check_barrier(number);
        let barrier = &self.model.operations[number];
        let is_whole = match barrier.kind {
            Kind::Flush => !self.model.before(number).any(|(_, it)| {
                it.has_failed() && matches!(it.kind, Kind::Put | Kind::PutWithData | Kind::Get)
            }),
            _ if self.model.closed(barrier.way, barrier.endpoint) == Some(CloseMode::Force) => false,
            // A close does not tell again of a loss that has been reported.
            _ => !self.model.before(number).any(|(_, it)| it.has_failed()),
        };
        if let Some(area) =
            self.areas.get(&(barrier.way, barrier.endpoint)).filter(|it| is_whole && it.changed_by < number)
        {
            assert!(
                area.contents(&self.workers[barrier.way.1]) == area.expected,
                "{number} has passed a put"
            );
        }
    }

    fn add(&mut self, way: Way, kind: Kind, buffer: TestBuffer, data: &[u8]) -> usize {
        let (number, endpoint) = (self.model.operations.len(), self.sides[&way].closes);
        self.note(Entry::Starts(number, way, kind, buffer.len(), self.layout));
        let data = data.to_vec();
        self.model.operations.push(Operation {
            way,
            kind,
            endpoint,
            buffer,
            data,
            request: None,
            cancel: Cancel::NotTried,
            is_disowned: false,
            is_passed: false,
            end: None,
        });
        number
    }

    fn start(
        &mut self,
        number: usize,
        call: impl FnOnce(&mut State, &mut Buffer, UserData) -> Result<Started>,
    ) {
        let Operation { way, kind, buffer, request, .. } = &mut self.model.operations[number];
        let is_sent =
            matches!(kind, Kind::Send(_) | Kind::AmSend | Kind::StreamSend | Kind::Put | Kind::PutWithData);
        let (worker, buffer) = (way.0, buffer.lend(self.layout, is_sent));
        match self.workers[worker].start(buffer, |state, buffer| call(state, buffer, UserData(number))) {
            Started::Pending(id) => {
                *request = Some(id);
                self.take_events(worker);
            }
            Started::Done(outcome) => {
                self.end(number, outcome);
                self.take_events(worker);
                self.check_barrier(number);
            }
        }
        self.count_step();
    }

    /// Starts an operation that sends `len` bytes, unless its worker has no endpoint left.
    fn start_sending(
        &mut self,
        way: Way,
        kind: Kind,
        len: usize,
        call: impl FnOnce(&mut conn::Cx, EndpointId, &mut Buffer, UserData) -> Result<Started>,
    ) {
        let Some(ep) = self.sides[&way].endpoint else { return };
        let data = data(self.model.operations.len(), len);
        let number = self.add(way, kind, TestBuffer::holding(data), data);
        self.start(number, |state, buffer, user| call(&mut state.cx, ep, buffer, user));
    }

    pub fn send(&mut self, way: Way, len: usize, mode: SendMode) {
        self.start_sending(way, Kind::Send(mode), len, |cx, ep, buffer, user| {
            let tag = Tag((way.0 as u64) << 32 | (user.0 as u64 + 1));
            let whole = buffer.contiguous().filter(|_| mode != SendMode::Synchronous);
            if whole
                .is_some_and(|whole| eager::send_inline(cx, ep, Message::eager_kind(), tag.0, whole.bytes()))
            {
                return Ok(Started::done(len));
            }
            send::tagged(cx, ep, tag.into(), mode, buffer, user)
        });
    }

    /// Of the peer's next tagged message.
    pub fn receive(&mut self, way: Way, room: usize) {
        let (number, wanted) =
            (self.add(way, Kind::Receive, TestBuffer::blank(room), &[]), Tag((way.1 as u64) << 32));
        self.start(number, |state, into, user| {
            tag::receive(state, Some((wanted, TagMask(!NUMBER))), into, user)
        });
    }

    pub fn send_active(&mut self, way: Way, len: usize, delivery: AmDelivery) {
        self.start_sending(way, Kind::AmSend, len, |cx, ep, buffer, user| {
            let (id, header) = (AmId(user.0 as u16), header_of(user.0));
            let word = AmLabel { id, header_len: 0, reply: None }.encode();
            let whole =
                buffer.contiguous().filter(|_| header.is_empty() && delivery != AmDelivery::Announced);
            if whole
                .is_some_and(|whole| eager::send_inline(cx, ep, Message::active_kind(), word, whole.bytes()))
            {
                return Ok(Started::done(len));
            }
            send::active(cx, ep, (id, header), AmOptions { reply: false, delivery }, buffer, user)
        });
    }

    fn stream_endpoint(&self, way: Way) -> Option<EndpointId> {
        Some(&self.sides[&way]).filter(|side| side.closes == 0)?.endpoint
    }

    pub fn write(&mut self, way: Way, len: usize) {
        if self.stream_endpoint(way).is_some() {
            self.start_sending(way, Kind::StreamSend, len, send::stream);
        }
    }

    pub fn read(&mut self, way: Way, room: usize, granule: usize) {
        let Some(ep) = self.stream_endpoint(way) else { return };
        let number = self.add(way, Kind::StreamRead, TestBuffer::blank(room), &[]);
        self.start(number, |state, into, user| state.streams.receive(&mut state.cx, ep, into, granule, user));
    }

    /// The open endpoint, and its area, which is made on first use.
    fn area(&mut self, way: Way) -> Option<(EndpointId, &mut Area)> {
        let (side, owner) = (&self.sides[&way], &self.workers[way.1].state.cx.memory);
        let (ep, len) = (side.endpoint?, self.area_len);
        if let btree_map::Entry::Vacant(place) = self.areas.entry((way, side.closes)) {
            place.insert(Area::new(owner, len, self.backing)?);
        }
        Some((ep, self.areas.get_mut(&(way, side.closes))?))
    }

    pub fn put(&mut self, way: Way, offset: usize, len: usize, form: Form) {
        let number = self.model.operations.len();
        let Some((ep, area)) = self.area(way) else { return };
        let ((at, key), data) = (area.target(WORD + offset), data(number, len));
        area.expected[WORD + offset..][..len].copy_from_slice(data);
        area.changed_by = number;
        self.add(
            way,
            if form == Form::WithData { Kind::PutWithData } else { Kind::Put },
            TestBuffer::holding(data),
            data,
        );
        let notice =
            Notice { length: len, access: Access::REMOTE_WRITE, data: Some(RemoteData(number as u64)) };
        match form {
            Form::Single => {
                self.start(number, |state, data, user| rma::put(state, ep, (at, &key), data, user))
            }
            Form::WithData => {
                self.start(number, |state, data, user| rma::notify(state, ep, (at, &key), notice, data, user))
            }
            Form::List => self.start_list(number, ep, Direction::Put, (at, &key)),
        }
    }

    pub fn get(&mut self, way: Way, offset: usize, len: usize, form: Form) {
        let Some((ep, area)) = self.area(way) else { return };
        let (expected, (at, key)) =
            (area.expected[WORD + offset..][..len].to_vec(), area.target(WORD + offset));
        let number = self.add(way, Kind::Get, TestBuffer::blank(len), &expected);
        match form {
            Form::List => self.start_list(number, ep, Direction::Get, (at, &key)),
            _ => self.start(number, |state, into, user| rma::get(state, ep, (at, &key), into, user)),
        }
    }

    fn start_list(
        &mut self,
        number: usize,
        ep: EndpointId,
        direction: Direction,
        (at, key): rma::Target<'_>,
    ) {
        let mut blocks = self.model.operations[number].buffer.lend_halves().map(|(offset, half)| {
            let place = Bounds { start: at.offset(offset), len: half.len(), access: direction.needs() };
            (half, place, key)
        });
        self.start(number, |state, _, user| blocks::start(state, ep, direction, &mut blocks, user));
    }

    /// `op` is `Add`, which a device has, or `Xor`, which it has not.
    pub fn atomic(&mut self, way: Way, op: AtomicOp, fetches: bool) {
        let number = self.model.operations.len();
        let Some((ep, area)) = self.area(way) else { return };
        let atomic =
            Atomic { op, width: AtomicWidth::Bits64, operand: 0x0123_4567_89ab_cdef + number as u64 };
        let old = u64::from_ne_bytes(*area.expected.first_chunk().unwrap());
        let new = if op == AtomicOp::Add { old.wrapping_add(atomic.operand) } else { old ^ atomic.operand };
        area.expected[..WORD].copy_from_slice(&new.to_ne_bytes());
        area.changed_by = number;
        let (at, key) = area.target(0);
        match fetches {
            true => self.add(way, Kind::Get, TestBuffer::blank(WORD), &old.to_ne_bytes()),
            false => self.add(way, Kind::Put, TestBuffer::default(), &[]),
        };
        self.start(number, |state, old, user| rma::atomic(state, ep, (at, &key), atomic, old, user));
    }

    pub fn fence(&mut self, worker: usize) {
        conn::send::fence(&mut self.workers[worker].state.cx);
        self.workers[worker].settle();
    }

    /// Of one endpoint or, with `all`, of its worker.
    pub fn flush(&mut self, way: Way, all: bool) {
        let Some(ep) = self.sides[&way].endpoint else { return };
        let number =
            self.add(way, if all { Kind::FlushAll } else { Kind::Flush }, TestBuffer::default(), &[]);
        self.start(
            number,
            |state, _, user| if all { flush::worker(state, user) } else { flush::endpoint(state, ep, user) },
        );
    }

    /// Another endpoint takes its place, unless the connection has been cut.
    pub fn close(&mut self, way: Way, mode: CloseMode) {
        self.model.unread.push(way);
        let next = self.sides[&way].endpoint.and_then(|_| self.new_endpoint(way));
        self.replace_endpoint(way, mode, next);
    }

    /// None takes its place, so that the connection can end.
    pub fn hang_up(&mut self, way: Way) {
        self.model.unread.push(way);
        self.replace_endpoint(way, CloseMode::Flush, None);
    }

    /// Undoes that.
    pub fn reopen(&mut self, way: Way) {
        self.side(way).endpoint = self.sides[&way].endpoint.or_else(|| self.new_endpoint(way));
    }

    fn new_endpoint(&mut self, way: Way) -> Option<EndpointId> {
        if self.model.cut.contains(&way) {
            return None;
        }
        let (address, worker) = (self.workers[way.1].address(), &mut self.workers[way.0]);
        let options = EndpointOptions { handles_errors: true, ..EndpointOptions::default() };
        let ep = endpoints::connect(&mut worker.state.cx, &address, options).unwrap();
        worker.settle();
        self.note(Entry::Opens(way));
        Some(ep)
    }

    fn replace_endpoint(&mut self, way: Way, mode: CloseMode, next: Option<EndpointId>) {
        let Some(ep) = self.sides[&way].endpoint else { return };
        let (number, side) = (self.add(way, Kind::Close(mode), TestBuffer::default(), &[]), self.side(way));
        (side.endpoint, side.closes, side.has_heard_of_failure) = (next, side.closes + 1, false);
        self.start(number, |state, _, user| close::close(state, ep, mode, user));
    }

    /// The operations that have a request which has not ended.
    pub fn open(&self, way: Way) -> Vec<usize> {
        let all = self.model.operations.iter().enumerate();
        all.filter(|(_, it)| it.way == way && it.request.is_some() && it.end.is_none())
            .map(|(number, _)| number)
            .collect()
    }

    /// Whether no fault has come yet.
    pub fn is_unharmed(&self) -> bool {
        !self.story.1.iter().any(|(_, entry)| matches!(entry, Entry::Suffers(_)))
    }

    /// How many connections a worker has given up.
    pub fn suspended(&self, worker: usize) -> u64 {
        self.workers[worker].state.cx.counters.connections_suspended
    }

    /// An endpoint whose connection has been given up hears of a cut only as it is next used.
    fn redial_across_cuts(&mut self) {
        for (way, side) in self.sides.iter().filter(|(way, _)| self.model.cut.contains(way)) {
            let worker = &mut self.workers[way.0];
            let cx = &mut worker.state.cx;
            if let Some(conn) = side.endpoint.and_then(|ep| Some(cx.endpoints.get(ep)?.conn)) {
                cx.dial(conn);
                worker.settle();
            }
        }
    }

    /// The memory that a worker's unreceived messages take.
    pub fn buffered(&self, worker: usize) -> usize {
        self.workers[worker].state.cx.budget.buffered
    }

    pub fn cancel(&mut self, number: usize) {
        let operation = &mut self.model.operations[number];
        let (worker, Some(id), None) = (operation.way.0, operation.request, &operation.end) else { return };
        operation.cancel = Cancel::Tried;
        self.note(Entry::Cancels(number));
        if let Some(outcome) = self.workers[worker].cancel(id) {
            self.model.operations[number].cancel = Cancel::Done;
            self.end(number, outcome);
        }
        self.take_events(worker);
    }

    /// Frees the request of the last operation, as a C program may, if that is an open send.
    pub fn disown_last(&mut self) {
        let number = self.model.operations.len().saturating_sub(1);
        let Some(Operation {
            way,
            kind: Kind::Send(_) | Kind::AmSend | Kind::StreamSend,
            request,
            end: None,
            is_disowned,
            ..
        }) = self.model.operations.get_mut(number)
        else {
            return;
        };
        let worker = way.0;
        // It cannot be cancelled any more.
        let Some(id) = request.take() else { return };
        *is_disowned = true;
        self.note(Entry::Disowns(number));
        list::disown(&mut self.workers[worker].state.cx, id, Owner::Nobody);
        self.workers[worker].settle();
        self.workers[worker].convert(id);
        self.take_events(worker);
    }

    /// Receives all that has been sent, and cancels the receives that nothing has matched.
    fn drain(&mut self) {
        loop {
            self.run();
            let count = self.model.operations.len();
            for way in self.ways() {
                let (from, mask) = (Tag((way.1 as u64) << 32), TagMask(!NUMBER));
                while let Some(found) = tag::probe(&mut self.workers[way.0].state, from, mask, false) {
                    self.receive(way, found.length);
                }
                while let Some(ep) = self.stream_endpoint(way) {
                    let State { cx, streams, .. } = &mut self.workers[way.0].state;
                    let taken = streams.take(cx, ep);
                    self.workers[way.0].settle();
                    if taken.as_ref().is_err_and(|error| error.status() == Status::ConnectionReset) {
                        self.model.reset.push(way);
                    }
                    let Ok(Some(bytes)) = taken else { break };
                    self.has_read(way, Kind::StreamRead, &bytes);
                }
            }
            if count == self.model.operations.len() {
                break;
            }
        }
        for number in self.ways().into_iter().flat_map(|way| self.open(way)).collect::<Vec<_>>() {
            match self.model.operations[number].kind {
                Kind::Receive => self.cancel(number),
                Kind::StreamRead => continue,
                _ => {}
            }
            assert!(self.model.operations[number].end.is_some(), "{number} is stuck");
        }
    }

    /// Ends everything, checks it all, and gives the protocols that have run.
    pub fn finish(mut self) -> Vec<&'static str> {
        self.faults.clear();
        self.layout = Layout::Whole;
        self.drain();
        if (0..self.workers.len()).any(|worker| self.suspended(worker) > 0) {
            self.redial_across_cuts();
            self.drain();
        }
        for (way, side) in &self.sides {
            let is_cut = self.model.cut.contains(way);
            assert!(
                !is_cut || side.endpoint.is_none() || side.has_heard_of_failure,
                "{way:?} has not heard of its cut"
            );
            let [ours, theirs] =
                [*way, way.back()].map(|way| self.workers[way.0].state.cx.conns.get(self.sides[&way].conn));
            if let (Some(ours), Some(theirs), false) = (ours, theirs, is_cut) {
                assert_eq!(ours.credit.available(), theirs.account.granted(), "the credit of {way:?}");
            }
        }
        for (number, worker) in self.workers.iter().enumerate() {
            let areas = self.areas.keys().filter(|(way, _)| way.1 == number).count();
            let devices =
                worker.state.cx.memory.domains().iter().filter_map(|domain| domain.registry()).count();
            assert!(worker.pins_in_use() <= areas * devices, "worker {number} has a registration left");
            worker.assert_idle();
        }
        self.ways().into_iter().for_each(|way| self.replace_endpoint(way, CloseMode::Flush, None));
        self.run_long();
        self.model.check(self.sides.keys().copied());
        for ((way, _), area) in std::mem::take(&mut self.areas) {
            assert!(
                !area.contents(&self.workers[way.1])[WORD..].contains(&POISON),
                "a put of {way:?} was read after its end"
            );
        }
        for worker in &self.workers {
            worker.assert_empty();
            assert_eq!(worker.pins_in_use(), 0, "a registration is left");
        }
        assert!(self.network.lanes().iter().all(sim::Lane::is_closed), "a lane is left open");
        let traffic =
            self.workers.iter().flat_map(|worker| worker.state.cx.counters.sent_by_closed.traffic());
        traffic.map(|traffic| traffic.protocol.name()).collect()
    }
}

/// Every other active message has one.
fn header_of(number: usize) -> &'static [u8] {
    data(number + 500, number % 2 * 20)
}
