//! `rendezvous-pipeline`: the receiver asks for the data, and the sender sends it in messages. It always works.
//!
//! A generic datatype is packed a piece at a time, each once the last has left, and the receiver unpacks each message
//! as it lands. Such a receiver paces the sender, since its service thread would go on taking in what only its owner
//! can unpack. A send that waits for either end's owner is paused, and holds nothing else back.

use std::ops::Range;

use rucx_ucs::Result;
use rustc_hash::FxHashMap;

use super::interface::{Proto, Release, Step, Taken};
use super::rts::{self, Offering};
use crate::conn::{Cx, Payload, Sink, convert, ending, send};
use crate::datatype;
use crate::request::{Request, Stage};
use crate::select::{Estimate, Plan, Query, Remote, SelectKey};
use crate::tuning::Scheme;
use crate::types::{ConnId, Protocol, RequestId};
use crate::wire::{Message, Rts, violation};

const PIPELINE: Protocol = Protocol::named("rendezvous-pipeline");
/// Control messages can pass between the pieces.
const PIECE: usize = 1 << 20;
/// How far a paced send may be ahead of what has been unpacked, and how often it hears of that.
const WINDOW: usize = 1 << 20;
const REPORT_EVERY: usize = WINDOW / 4;

#[derive(Default)]
pub(crate) struct Pipeline {
    /// How much the receiver of each paced send has unpacked.
    unpacked: FxHashMap<RequestId, usize>,
}

impl Proto for Pipeline {
    /// After the RTS and the RTR come the messages that are best for long data.
    fn estimate(query: Query<'_>) -> Vec<Estimate<'_>> {
        let Query { key, lanes, tuning } = query;
        let for_a_piece = |row: Estimate<'_>| {
            Some((row.cost.ok()? + row.registers.cost(key.registration)).at(PIECE as u64).0)
        };
        let usable = query
            .messages()
            .into_iter()
            .filter(|row| key.may_wait() && row.last == u64::MAX && query.may_register(row));
        let best = usable
            .filter_map(|row| Some((for_a_piece(row.clone())?, row)))
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let Some((_, Estimate { cost: Ok(cost), registers, .. })) = best else { return Vec::new() };
        let yields_to = match tuning.scheme {
            Scheme::Get | Scheme::Put | Scheme::Both => Some("UCX_RNDV_SCHEME"),
            _ if !lanes.rails.is_empty() && tuning.zero_copy_from.given().is_some() => {
                Some("UCX_ZCOPY_THRESH")
            }
            _ => matches!(key.remote, Remote::Gpu | Remote::Pinned)
                .then_some("a mapping, which the sender has offered"),
        };
        let cost = (lanes.trip() * 2.0 + cost) * if query.weighs_processors() { 2.0 } else { 1.0 };
        vec![Estimate {
            yields_to,
            ..Estimate::new(PIPELINE, &lanes.messages.name, cost, registers).rendezvous()
        }]
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        // Being refused copies ourselves says nothing about whether the receiver is, and its buffer may be a GPU's.
        let may_help = |send: &Request| {
            cx.link(send.conn).is_some_and(|link| link.copier.is_none()) || rts::is_pinnable(cx, send)
        };
        let offering =
            if cx.requests.get(id).is_some_and(may_help) { Offering::Claim } else { Offering::Nothing };
        rts::send(cx, id, key, plan, offering)
    }

    fn fetch(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, _: SelectKey, _: Plan) -> Step {
        if let Some(receive) = cx.requests.get_mut(id) {
            let is_paced = receive.buffer.conversion().is_some();
            receive.stage = if is_paced {
                Stage::Unpacking { send: rts.send }
            } else {
                Stage::Arriving { synchronous: None }
            };
            let (conn, length) = (receive.conn, receive.end);
            send::post(cx, conn, Message::RtrAm { send: rts.send, receive: id, length, is_paced });
        }
        Step::Moved
    }

    fn resume(&mut self, cx: &mut Cx, id: RequestId) -> Option<Step> {
        let &Request { stage: Stage::Granted { receive }, conn, done, end, marks, .. } =
            cx.requests.get(id)?
        else {
            return None;
        };
        let unpacked = self.unpacked.get(&id);
        // A flush or a close must not wait for the receiver's program, so that has to keep what it cannot unpack yet.
        let is_ahead =
            !marks.is_wanted && unpacked.is_some_and(|&unpacked| done.saturating_sub(unpacked) >= WINDOW);
        let longest = if unpacked.is_some() { datatype::PIECE } else { PIECE };
        let Some(len) = convert::sendable(cx, id, longest.min(end - done)).filter(|_| !is_ahead) else {
            cx.requests.get_mut(id)?.stage = Stage::Paused { receive };
            return None;
        };
        let (_, method) = cx.link(conn)?.in_message(len);
        let is_even = cx.requests.get(id)?.buffer.conversion().is_none_or(|it| it.is_even_at(done));
        let has_left = send::emit(cx, id, Message::Data { receive, is_even }, len, method);
        if has_left && done + len == end {
            self.unpacked.remove(&id);
        }
        Some(Step::moved_if(has_left))
    }

    #[inline]
    fn on_message(
        &mut self,
        cx: &mut Cx,
        conn: ConnId,
        message: Message,
        payload: Payload<'_>,
    ) -> Result<Taken> {
        match message {
            Message::RtrAm { send, receive, length, is_paced } => {
                if grant(cx, conn, send, receive, length)? && is_paced {
                    self.unpacked.try_reserve(1)?;
                    self.unpacked.insert(send, 0);
                }
                Ok(Taken::Yes)
            }
            Message::Unpacked { send, length } => {
                let is_theirs = cx.requests.get(send).is_some_and(|request| request.conn == conn);
                if let Some(unpacked) = self.unpacked.get_mut(&send).filter(|_| is_theirs) {
                    *unpacked = length;
                    send::unpause(cx, send);
                }
                Ok(Taken::Yes)
            }
            Message::Data { receive, is_even } => match rts::fetching(cx, conn, receive) {
                Some(Request {
                    stage: Stage::Arriving { .. } | Stage::Unpacking { .. }, done, end, ..
                }) if payload.total <= end - done => {
                    if let Err(error) = convert::expect(cx, receive, payload.total, is_even) {
                        ending::abort(cx, receive, error);
                    }
                    Ok(Taken::Into(Sink::Request(receive)))
                }
                Some(_) => Err(violation("it sent data that was not asked for")),
                None => Ok(Taken::Yes),
            },
            _ => Ok(Taken::No),
        }
    }

    fn on_landed(&mut self, cx: &mut Cx, _: ConnId, message: Message, _: &Sink) -> Result<()> {
        if let Message::Data { receive, .. } = message {
            rts::complete_if_whole(cx, receive);
            convert::announce(cx, receive);
        }
        Ok(())
    }

    fn abort(&mut self, cx: &mut Cx, id: RequestId, request: &mut Request) -> Release {
        match request.stage {
            Stage::Granted { receive } | Stage::Paused { receive } => {
                self.unpacked.remove(&id);
                rts::refuse(cx, request.conn, receive);
            }
            // The rest is dropped as it comes.
            Stage::Unpacking { send } => {
                send::post(cx, request.conn, Message::Unpacked { send, length: request.end })
            }
            _ => return Release::Free,
        }
        request.stage = Stage::Asked;
        Release::Free
    }
}

/// Lets a paced send go on, now that its receive has unpacked these bytes.
pub(crate) fn on_unpacked(cx: &mut Cx, id: RequestId, bytes: Range<usize>) {
    if let Some(&Request { stage: Stage::Unpacking { send }, conn, end, .. }) = cx.requests.get(id)
        && bytes.start / REPORT_EVERY != bytes.end / REPORT_EVERY
        // Otherwise the last report has let it send all.
        && bytes.start / REPORT_EVERY * REPORT_EVERY + WINDOW < end
    {
        send::post(cx, conn, Message::Unpacked { send, length: bytes.end });
    }
}

/// False if the send has been aborted.
fn grant(cx: &mut Cx, conn: ConnId, id: RequestId, receive: RequestId, length: usize) -> Result<bool> {
    let Some(request) = rts::offered(cx, conn, id) else {
        rts::refuse(cx, conn, receive);
        return Ok(false);
    };
    if length == 0 || length > request.buffer.len() || request.done != 0 {
        return Err(violation("it asked for data that was not on offer"));
    }
    (request.stage, request.end) = (Stage::Granted { receive }, length);
    let ep = request.endpoint;
    rts::end_offer(cx, id);
    cx.has_served = true;
    cx.count_sent(ep, PIPELINE, length);
    send::queue_granted(cx, conn, id).map(|()| true)
}
