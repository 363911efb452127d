//! Telling the model what a worker reports, and checking what must hold by then.

use crate::access::RemoteAccess;
use crate::ops::am::{self, AmBody};
use crate::simulation::buffer::TestBuffer;
use crate::simulation::model::{Kind, Way};
use crate::simulation::story::Entry;
use crate::simulation::worker::Event;
use crate::types::*;

use super::World;
use super::messages::header_of;

impl World {
    pub(super) fn take_events(&mut self, worker: usize) {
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
    pub(super) fn has_read(&mut self, way: Way, kind: Kind, data: &[u8]) {
        let number = self.add(way, kind, TestBuffer::holding(data), &[]);
        self.end(number, Outcome { length: data.len(), ..Outcome::default() });
    }

    pub(super) fn end(&mut self, number: usize, outcome: Outcome) {
        self.note(Entry::Ends(number, outcome.error.clone()));
        self.model.end(number, outcome);
    }

    pub(super) fn check_barrier(&mut self, number: usize) {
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
}
