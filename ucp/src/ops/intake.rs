//! The peers' sends whose data we have taken in with no receive, and those of their active messages that could be.

use std::collections::HashMap;
use std::mem;

use rucx_ucs::{Result, Status};

use crate::collections::{Map, no_memory};
use crate::conn::{Cx, ending, flow, send};
use crate::datatype::HeapBuf;
use crate::request::Stage;
use crate::types::{Class, ConnId, RequestId};
use crate::wire::{Message, Rts};

/// A peer, and its send.
pub(crate) type Sender = (ConnId, RequestId);

#[derive(Default)]
pub(crate) struct Intakes {
    /// With the bytes that each holds of the budget.
    taken: Map<Sender, (usize, Intake)>,
    /// Active messages whose data has been neither fetched nor declined.
    undecided: HashMap<Sender, Rts>,
}

/// Two things must happen to one, in either order.
enum Intake {
    Arriving,
    /// It is to go to this receive, or to nobody.
    Claimed(Option<RequestId>),
    Ended(Result<HeapBuf>),
}

impl Intakes {
    #[inline]
    pub(super) fn has(&self, sender: Sender) -> bool {
        !self.taken.is_empty() && self.taken.contains_key(&sender)
    }

    pub(super) fn begin(&mut self, cx: &mut Cx, sender: Sender, held: usize) -> Result<()> {
        self.taken.try_reserve(1).map_err(no_memory)?;
        self.taken.insert(sender, (held, Intake::Arriving));
        flow::hold(cx, sender.0, held, Class::Tagged)
    }

    pub(super) fn end(&mut self, cx: &mut Cx, sender: Sender, data: Result<HeapBuf>) {
        self.note(cx, sender, Intake::Ended(data));
    }

    /// Gives data that has been taken in to `receive`, or to nobody, now or once it is all here.
    #[cold]
    pub(super) fn claim(&mut self, cx: &mut Cx, sender: Sender, receive: Option<RequestId>) {
        if let Some(request) = receive.and_then(|receive| cx.requests.get_mut(receive)) {
            request.stage = Stage::Arriving { synchronous: None };
        }
        self.note(cx, sender, Intake::Claimed(receive));
    }

    /// Ends a peer's open send without its data, as a failure if there is a status.
    pub(super) fn decline(&mut self, cx: &mut Cx, sender @ (conn, send): Sender, failure: Option<Status>) {
        if self.has(sender) {
            self.claim(cx, sender, None)
        } else {
            send::post(cx, conn, Message::Ack { send, failure })
        }
    }

    fn note(&mut self, cx: &mut Cx, sender: Sender, news: Intake) -> Option<()> {
        let (_, intake) = self.taken.get_mut(&sender)?;
        let (receive, data) = match (mem::replace(intake, Intake::Arriving), news) {
            (Intake::Claimed(receive), Intake::Ended(data))
            | (Intake::Ended(data), Intake::Claimed(receive)) => (receive, data),
            (_, news) => {
                *intake = news;
                return None;
            }
        };
        let (held, _) = self.taken.remove(&sender)?;
        if self.taken.is_empty() {
            self.taken.shrink_to_fit();
        }
        let id = receive.unwrap_or_default();
        let written =
            data.map(|data| _ = cx.requests.get(id).inspect(|receive| receive.buffer.write(0, data.bytes())));
        ending::finish(cx, id, written);
        flow::release(cx, sender.0, held, Class::Tagged);
        Some(())
    }

    pub(super) fn await_decision(&mut self, cx: &mut Cx, conn: ConnId, rts: Rts) -> Result<()> {
        self.undecided.try_reserve(1)?;
        let is_new = self.undecided.insert((conn, rts.send), rts).is_none();
        cx.conns.get_mut(conn).ok_or(Status::NotConnected)?.undecided += usize::from(is_new);
        Ok(())
    }

    pub(super) fn undecided(&mut self, sender: Sender) -> Option<&mut Rts> {
        self.undecided.get_mut(&sender)
    }

    /// Gives the RTS as it stands now.
    pub(super) fn note_decision(&mut self, cx: &mut Cx, sender: Sender) -> Option<Rts> {
        let rts = self.undecided.remove(&sender)?;
        cx.conns.get_mut(sender.0)?.undecided -= 1;
        Some(rts)
    }

    pub(super) fn forget(&mut self, conn: ConnId) {
        self.undecided.retain(|(other, _), _| *other != conn);
    }
}
