//! Sending one-sided messages so that we learn when they have taken effect.

use super::connection::Connection;
use super::cx::Cx;
use super::one_sided::REPLY_WINDOW;
use super::send;
use crate::credit::OVERHEAD;
use crate::request::Op;
use crate::types::{Channel, ConnId, EndpointId, RequestId};
use crate::wire::Message;

/// Counts a message that has no reply.
#[inline]
pub(crate) fn note_unconfirmed(cx: &mut Cx, conn: ConnId, ep: EndpointId) {
    let number = cx.conns.get_mut(conn).map(|conn| conn.one_sided.count_message());
    if let Some((number, endpoint)) = number.zip(cx.endpoints.get_mut(ep)) {
        endpoint.unconfirmed = number;
    }
}

/// Accounts for a message to which the target replies with `length` bytes. False if it owes us too much already.
pub(crate) fn expect(cx: &mut Cx, id: ConnId, request: RequestId, length: usize) -> bool {
    let is_read =
        cx.requests.get(request).is_some_and(|read| !matches!(read.op, Op::Flush { .. } | Op::Close));
    let Some(conn) = cx.conns.get_mut(id) else { return false };
    let window = window(conn);
    conn.one_sided.expect_reply(request, length, is_read, window).map_err(|error| cx.fail(id, error))
        == Ok(true)
}

/// How much of replies to ask for at a time. The target has to copy once more what its transport does not take.
fn window(conn: &Connection) -> usize {
    let capacity = conn.link.as_ref().and_then(|link| link.model().messages.attr.capacity);
    capacity.map_or(REPLY_WINDOW, |capacity| capacity.min(REPLY_WINDOW))
}

/// The most of a get to ask for in one reply, so that the target can send one while we take another.
pub(crate) fn longest(conn: &Connection) -> usize {
    window(conn) / 4 - OVERHEAD
}

/// [`expect`], and sends the message.
pub(crate) fn ask(cx: &mut Cx, id: ConnId, message: Message, request: RequestId, length: usize) -> bool {
    expect(cx, id, request, length).then(|| send::post(cx, id, message)).is_some()
}

/// Whether our one-sided messages are known to have taken effect. If not, the peer is asked.
pub(crate) fn settle_messages(cx: &mut Cx, id: ConnId) -> bool {
    let Some(conn) = cx.conns.get(id).filter(|conn| !conn.one_sided.are_messages_settled()) else {
        return true;
    };
    if !conn.one_sided.will_settle() {
        ask(cx, id, Message::Flush {}, RequestId::default(), 0);
    }
    false
}

/// How a refusal names an endpoint.
pub(crate) fn origin(cx: &Cx, ep: EndpointId) -> Channel {
    cx.endpoints.get(ep).map(|endpoint| endpoint.listed_as).unwrap_or_default()
}
