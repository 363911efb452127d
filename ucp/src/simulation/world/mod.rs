//! Workers on a simulated network, and the turns that they take.

mod ending;
mod endpoints;
mod events;
mod faults;
mod messages;
mod one_sided;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rucx_ucs::Result;
use rucx_uct::sim::{self, Conditions, Network};

pub use self::one_sided::Form;
use super::area::{Area, Areas};
use super::buffer::{Layout, TestBuffer};
use super::model::{Cancel, Kind, Model, Operation, Way};
use super::setup::Setup;
use super::story::{Entry, Fault, Story};
use super::worker::Worker;
use crate::conn;
use crate::datatype::Buffer;
use crate::ops::am::{self, Announced};
use crate::ops::{State, list};
use crate::request::Owner;
use crate::types::*;

/// Longer than a receive is given before its worker takes a message in.
const PAUSE: Duration = Duration::from_millis(3);
/// Twice this is longer than anything waits, but for `UCX_LINGER`.
const LONG_PAUSE: Duration = Duration::from_millis(300);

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
            let ep = conn::endpoints::connect(cx, &address, EndpointOptions::default()).unwrap();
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

    /// The operations that have a request which has not ended.
    pub fn open(&self, way: Way) -> Vec<usize> {
        let all = self.model.operations.iter().enumerate();
        all.filter(|(_, it)| it.way == way && it.request.is_some() && it.end.is_none())
            .map(|(number, _)| number)
            .collect()
    }

    /// How many connections a worker has given up.
    pub fn suspended(&self, worker: usize) -> u64 {
        self.workers[worker].state.cx.counters.connections_suspended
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
}
