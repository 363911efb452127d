//! What can befall the workers between two steps.

use rucx_uct::sim::{self, Conditions};

use crate::conn::suspend;
use crate::simulation::model::{Operation, Way};
use crate::simulation::story::{Entry, Fault};
use crate::simulation::worker::Worker;
use crate::types::*;

use super::{Form, PAUSE, Side, World};

impl World {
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

    pub(super) fn count_step(&mut self) {
        self.steps += 1;
        while let Some(due) = self.faults.iter().position(|(step, _)| *step <= self.steps) {
            let (_, fault) = self.faults.remove(due);
            self.suffer(fault);
        }
    }

    /// Whether no fault has come yet.
    pub fn is_unharmed(&self) -> bool {
        !self.story.1.iter().any(|(_, entry)| matches!(entry, Entry::Suffers(_)))
    }
}
