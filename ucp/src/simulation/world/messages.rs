//! A program's tagged messages, active messages and streams.

use rucx_ucs::Result;

use crate::conn;
use crate::datatype::Buffer;
use crate::ops::{send, tag};
use crate::proto::eager;
use crate::simulation::buffer::{TestBuffer, data};
use crate::simulation::model::{Kind, NUMBER, Way};
use crate::types::*;
use crate::wire::{AmLabel, Message, Word};

use super::World;

impl World {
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

    pub(super) fn stream_endpoint(&self, way: Way) -> Option<EndpointId> {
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
}

/// Every other active message has one.
pub(super) fn header_of(number: usize) -> &'static [u8] {
    data(number + 500, number % 2 * 20)
}
