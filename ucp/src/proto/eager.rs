//! `inline`, `copy` and `zero-copy`: a message that leaves with its data, on credit.

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::rare::seldom;
use rucx_uct::{Bytes, Method, Reach};

use super::interface::{Proto, Reason, Step};
use super::rts;
use crate::conn::{Cx, convert, flow, send};
use crate::credit::Verdict;
use crate::datatype::{GRAIN, WHOLE};
use crate::request::Op;
use crate::select::{Delivery, Estimate, Local, Operation, Plan, Query, SelectKey};
use crate::types::{Class, EndpointId, RequestId};
use crate::wire::Message;

/// The copy that a message suffers when it must be buffered at the receiver.
const BUFFERING: Cost = Cost::new(Seconds(0.0), Bandwidth::gigabytes(16.0));
/// The share of messages taken to arrive before anybody has said where they go.
const UNEXPECTED_SHARE: f64 = 1.0 / 16.0;
/// The longest message of a stream, so that a long send never needs much credit at once.
pub(crate) const STREAM_PIECE: usize = 256 << 10;
const _: () = assert!(STREAM_PIECE <= WHOLE, "a send that leaves within its call must be packed by then");

#[derive(Default)]
pub(crate) struct Eager;

impl Proto for Eager {
    fn estimate(query: Query<'_>) -> Vec<Estimate<'_>> {
        let SelectKey { op, local, delivery, .. } = query.key;
        let (processors, buffering) = match op {
            Operation::Stream => (1.0, Cost::FREE),
            _ if !query.key.is_message() || delivery == Delivery::Rendezvous => return Vec::new(),
            _ => (if query.weighs_processors() { 2.0 } else { 1.0 }, BUFFERING * UNEXPECTED_SHARE),
        };
        // In shared memory each part is unpacked where it lies, while the next is copied. A rendezvous copies all first.
        let is_hidden = local == Local::Packed && query.lanes.messages.attr.reach == Reach::Machine;
        let exposed = |cost: Cost| if is_hidden { Cost::fixed(cost.at(GRAIN as u64)) } else { cost };
        query.messages().map(|row| row.map(|cost| exposed(cost) * processors + buffering)).into()
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
        let Some(request) = cx.requests.get(id) else { return Step::Moved };
        let (conn, ep, class, mut len) =
            (request.conn, request.endpoint, request.op.class(), request.end - request.done);
        let data = request.buffer.len();
        let channel = cx.endpoints.get(ep).map(|endpoint| endpoint.channel).unwrap_or_default();
        let message = match request.op {
            Op::AmSend { label, .. } => Message::Active { label: rts::renumbered(cx, ep, label) },
            Op::StreamSend => {
                let Some(sendable) = convert::sendable(cx, id, len.min(STREAM_PIECE)) else {
                    return Step::Wait(Reason::Pack);
                };
                len = sendable;
                Message::Stream { channel }
            }
            _ => Message::eager(
                request.label(),
                request.op.is_synchronous().then_some(id),
                request.buffer.is_even(),
            ),
        };
        let data = data.min(len);
        match flow::ask_credit(cx, conn, len, class) {
            Verdict::Granted => {}
            Verdict::Pending => return Step::Wait(Reason::Credit),
            // Its data can wait here, and later tags then still get through.
            Verdict::Refused if class == Class::Tagged => {
                return Step::Reselect(SelectKey { delivery: Delivery::Rendezvous, ..key });
            }
            Verdict::Refused => return Step::Wait(Reason::Refused(class)),
        }
        let has_left = send::emit(cx, id, message, len, plan.method.unwrap_or(Method::Copy));
        if has_left {
            flow::spend(cx, conn, len);
            cx.count_sent(ep, plan.protocol, data);
        }
        Step::moved_if(has_left)
    }
}

/// `inline` for a header of one word, which needs no request. False if the table says otherwise, or it must wait.
#[inline(always)]
pub(crate) fn send_inline(cx: &mut Cx, ep: EndpointId, kind: u8, word: u64, data: Bytes<'_>) -> bool {
    let Some(endpoint) = cx.endpoints.get_mut(ep) else { return false };
    let Some(conn) = cx.conns.known_mut(endpoint.conn) else { return false };
    if data.len() >= conn.gate().inline_below || !conn.credit.try_spend(data.len()) {
        seldom();
        return false;
    }
    endpoint.sent.inline.add(data.len());
    let lane = conn.gate().lane;
    let is_sent = cx.ifaces.am(lane.iface).is_some_and(|am| am.send_short(data, word, lane.ep, kind));
    if !is_sent {
        seldom();
        endpoint.sent.inline.take_back(conn.credit.refund());
    }
    is_sent
}
