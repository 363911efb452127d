//! Moving open requests between their endpoint's and their connection's lists.
//!
//! A send that the transport already has, and a receive that involves no peer, is on no list.

use super::cx::Cx;
use crate::request::{List, Place, Requests};
use crate::types::RequestId;

/// Adds a request to the list at `place`, or takes it off, by `change`; and keeps the counts. `None` if there is no such list.
fn edit(
    cx: &mut Cx,
    id: RequestId,
    place: Place,
    count: isize,
    change: fn(&mut Requests, &mut List, RequestId),
) -> Option<()> {
    let request = cx.requests.get(id)?;
    let (conn, is_flush) = (cx.conns.get_mut(request.conn)?, request.op.is_flush());
    let list = match (place, cx.endpoints.get_mut(request.endpoint).map(|endpoint| &mut endpoint.ledger)) {
        (Place::Connection, _) => &mut conn.requests,
        (Place::Replying, Some(ledger)) => &mut ledger.replying,
        (Place::Reading, Some(ledger)) => &mut ledger.reading,
        (Place::Open | Place::Stalled, Some(ledger)) => {
            conn.unfinished = conn.unfinished.wrapping_add_signed(count);
            ledger.flushes = ledger.flushes.wrapping_add_signed(if is_flush { count } else { 0 });
            if place == Place::Open { &mut ledger.open } else { &mut ledger.stalled }
        }
        _ => return None,
    };
    change(&mut cx.requests, list, id);
    Some(())
}

/// Moves a request to the end of a list, or off all. Whatever flush or close waited for it may then go on.
pub(crate) fn move_to(cx: &mut Cx, id: RequestId, place: Place) {
    let Some(request) = cx.requests.get(id) else { return };
    let (was, ep) = (request.marks.place, request.endpoint);
    edit(cx, id, was, -1, Requests::unlink);
    let place = edit(cx, id, place, 1, Requests::link).map_or(Place::Nowhere, |()| place);
    if let Some(request) = cx.requests.get_mut(id) {
        request.marks.place = place;
    }
    if let Some(endpoint) = cx.endpoints.get_mut(ep).filter(|_| matches!(was, Place::Open | Place::Stalled)) {
        endpoint.ledger.ended += u64::from(place == Place::Nowhere);
        if endpoint.ledger.flushes > 0 || endpoint.closing.is_some() {
            cx.want_advance(ep);
        }
    }
}
