//! `rendezvous-pipeline`: the receiver asks for the data, and the sender sends it in messages. It always works.

use rucx_ucs::Result;

use super::interface::{Proto, Release, Step, Taken};
use super::rts::{self, Offering};
use crate::conn::{Cx, Payload, Sink, send};
use crate::request::{Request, Stage};
use crate::select::{Estimate, Plan, Query, Remote, SelectKey};
use crate::tuning::Scheme;
use crate::types::{ConnId, Protocol, RequestId};
use crate::wire::{Message, Rts, violation};

const PIPELINE: Protocol = Protocol::named("rendezvous-pipeline");
/// Control messages can pass between the pieces.
const PIECE: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Pipeline;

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
            receive.stage = Stage::Arriving { synchronous: None };
            let (conn, length) = (receive.conn, receive.end);
            send::post(cx, conn, Message::RtrAm { send: rts.send, receive: id, length });
        }
        Step::Moved
    }

    fn resume(&mut self, cx: &mut Cx, id: RequestId) -> Option<Step> {
        let &Request { stage: Stage::Granted { receive }, conn, done, end, .. } = cx.requests.get(id)? else {
            return None;
        };
        let len = PIECE.min(end - done);
        let (_, method) = cx.link(conn)?.in_message(len);
        Some(Step::moved_if(send::emit(cx, id, Message::Data { receive }, len, method)))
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
            Message::RtrAm { send, receive, length } => {
                grant(cx, conn, send, receive, length).map(|()| Taken::Yes)
            }
            Message::Data { receive } => match rts::fetching(cx, conn, receive) {
                Some(Request { stage: Stage::Arriving { .. }, done, end, .. })
                    if payload.total <= end - done =>
                {
                    Ok(Taken::Into(Sink::Request(receive)))
                }
                Some(_) => Err(violation("it sent data that was not asked for")),
                None => Ok(Taken::Yes),
            },
            _ => Ok(Taken::No),
        }
    }

    fn on_landed(&mut self, cx: &mut Cx, _: ConnId, message: Message, _: &Sink) -> Result<()> {
        if let Message::Data { receive } = message {
            rts::complete_if_whole(cx, receive);
        }
        Ok(())
    }

    fn abort(&mut self, cx: &mut Cx, _: RequestId, request: &mut Request) -> Release {
        if let Stage::Granted { receive } = request.stage {
            request.stage = Stage::Asked;
            rts::refuse(cx, request.conn, receive);
        }
        Release::Free
    }
}

fn grant(cx: &mut Cx, conn: ConnId, id: RequestId, receive: RequestId, length: usize) -> Result<()> {
    let Some(request) = rts::offered(cx, conn, id) else {
        rts::refuse(cx, conn, receive);
        return Ok(());
    };
    if length == 0 || length > request.buffer.len() || request.done != 0 {
        return Err(violation("it asked for data that was not on offer"));
    }
    (request.stage, request.end) = (Stage::Granted { receive }, length);
    let ep = request.endpoint;
    rts::end_offer(cx, id);
    cx.has_served = true;
    cx.count_sent(ep, PIPELINE, length);
    send::queue_granted(cx, conn, id)
}
