//! A program's flushes, and its closing and opening of endpoints.

use crate::conn::endpoints;
use crate::ops::{close, flush};
use crate::simulation::buffer::TestBuffer;
use crate::simulation::model::{Kind, Way};
use crate::simulation::story::Entry;
use crate::types::*;

use super::World;

impl World {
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

    pub(super) fn replace_endpoint(&mut self, way: Way, mode: CloseMode, next: Option<EndpointId>) {
        let Some(ep) = self.sides[&way].endpoint else { return };
        let (number, side) = (self.add(way, Kind::Close(mode), TestBuffer::default(), &[]), self.side(way));
        (side.endpoint, side.closes, side.has_heard_of_failure) = (next, side.closes + 1, false);
        self.start(number, |state, _, user| close::close(state, ep, mode, user));
    }
}
