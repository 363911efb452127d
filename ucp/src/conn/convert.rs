//! Having the worker's owner pack or unpack a request's next piece, since only it may run a generic datatype.

use rucx_ucs::Result;

use super::cx::Cx;
use super::ending;
use super::events::QueuedEvent;
use crate::types::RequestId;

/// Tells the owner that a request has a piece to convert.
pub(crate) fn announce(cx: &mut Cx, id: RequestId) {
    let Some(conversion) = cx.requests.get_mut(id).and_then(|request| request.buffer.conversion_mut()) else {
        return;
    };
    if !std::mem::replace(&mut conversion.is_announced, true)
        && let Err(error) = cx.events.push(QueuedEvent::Convert(id))
    {
        ending::abort(cx, id, error);
    }
}

/// Has a receive that unpacks a piece at a time make room for a message of `len` bytes.
pub(crate) fn expect(cx: &mut Cx, id: RequestId, len: usize, is_even: bool) -> Result<()> {
    let conversion = cx.requests.get_mut(id).and_then(|receive| receive.buffer.conversion_mut());
    conversion.filter(|_| len > 0).map_or(Ok(()), |conversion| conversion.expect(len, is_even))
}

/// How many of a send's next `len` bytes can leave in one message. `None` if the owner has yet to pack any.
pub(crate) fn sendable(cx: &mut Cx, id: RequestId, len: usize) -> Option<usize> {
    let send = cx.requests.get(id)?;
    match send.buffer.conversion().map(|conversion| conversion.packed_at(send.done)) {
        None => Some(len),
        Some(0) => {
            announce(cx, id);
            None
        }
        Some(packed) => Some(packed.min(len)),
    }
}
