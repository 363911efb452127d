//! A program's puts, gets, atomics and fences.

use std::collections::btree_map;

use crate::access::{Access, Atomic, AtomicOp, AtomicWidth, Bounds, Notice};
use crate::conn;
use crate::ops::blocks::{self, Direction};
use crate::ops::rma;
use crate::simulation::area::{Area, WORD};
use crate::simulation::buffer::{TestBuffer, data};
use crate::simulation::model::{Kind, Way};
use crate::types::*;

use super::World;

/// How a put or a get is started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Single,
    /// As two blocks.
    List,
    /// With remote data, if it is a put.
    WithData,
}

impl World {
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
}
