//! Bringing a world to its end, and checking that nothing is left.

use rucx_ucs::Status;
use rucx_uct::sim;

use crate::ops::{State, tag};
use crate::simulation::area::WORD;
use crate::simulation::buffer::{Layout, POISON};
use crate::simulation::model::{Kind, NUMBER};
use crate::types::*;

use super::World;

impl World {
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
