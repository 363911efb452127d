//! `example`: a protocol to copy from, which sends a tagged message of 1,000 to 3,000 bytes as one plain message.
//!
//! It is not in the table. Its cost is too low to be true, so that a copy of it wins and can be watched.

use rucx_ucs::cost::Cost;
use rucx_uct::Method;

use super::interface::{Proto, Reason, Step};
use crate::conn::{Cx, flow, send};
use crate::credit::Verdict;
use crate::select::{Delivery, Estimate, Local, Operation, Plan, Query, Registers, SelectKey};
use crate::types::{Class, Protocol, RequestId};
use crate::wire::Message;

const EXAMPLE: Protocol = Protocol::named("example");

#[derive(Default)]
pub(crate) struct Example;

impl Proto for Example {
    fn estimate(Query { key, lanes, .. }: Query<'_>) -> Vec<Estimate<'_>> {
        // `advance` falls back on the table for `Rendezvous`, so this protocol must not be in that.
        if key.op != Operation::Tag || key.local != Local::Contiguous || key.delivery == Delivery::Rendezvous
        {
            return Vec::new();
        }
        let lane = &lanes.messages;
        let row = Estimate::new(EXAMPLE, &lane.name, Cost::fixed(lane.attr.latency), Registers::Nothing);
        vec![Estimate { first: 1000, last: 3000, ..row }]
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, _: Plan) -> Step {
        let Some(request) = cx.requests.get(id) else { return Step::Moved };
        // `end` is the number of bytes to send, and the label is the tag with any remote data.
        let (conn, ep, len) = (request.conn, request.endpoint, request.end);
        let synchronous = request.op.is_synchronous().then_some(id);
        // The last argument tells the receiver whether a generic datatype may be unpacked in parts.
        let message = Message::eager(request.label(), synchronous, request.buffer.is_even());
        match flow::ask_credit(cx, conn, len, Class::Tagged) {
            Verdict::Granted => {}
            Verdict::Pending => return Step::Wait(Reason::Credit),
            // The receiver has no room, so the data has to wait here.
            Verdict::Refused => return Step::Reselect(SelectKey { delivery: Delivery::Rendezvous, ..key }),
        }
        // This sends it, in parts if need be, and then ends the request. False means that nothing has left.
        if !send::emit(cx, id, message, len, Method::Copy) {
            return Step::Wait(Reason::Room);
        }
        flow::spend(cx, conn, len);
        cx.count_sent(ep, EXAMPLE, len);
        Step::Moved
    }
}
