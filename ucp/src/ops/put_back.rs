//! Messages whose receive was dropped, which wait for another.
//!
//! The owner copies such a message out of the dropped receive's buffer. If it is still arriving there, it takes its
//! place in the order at once, and a receive that matches it waits for the copy. It is charged to no peer: its sender
//! has had its credit back, and may have gone.

use rucx_ucs::{Result, Status};

use super::state::{Heir, State};
use super::tag;
use crate::conn::ending;
use crate::datatype::HeapBuf;
use crate::matching::{Arrived, Body};
use crate::request::Op;
use crate::types::{ConnId, Label, MessageId, Ordinal, RequestId, Tag};

/// Where a message goes back to.
#[derive(Clone, Copy)]
pub(crate) enum Home {
    /// The order of those that receives match.
    Queue(Label),
    /// As if a probe had claimed it.
    Aside,
}

/// What became of a receive that had begun.
pub(crate) enum Recalled {
    /// It has ended, and its completion says whether it has anything.
    Ended,
    /// It was waiting for another's copy, and has been cancelled. The message is back.
    Cancelled(MessageId),
    /// It goes on, and [`supply`] must be given what it brings. The message is back.
    Arriving(MessageId, Ordinal),
}

/// Gives the message's id, unless a posted receive has taken it.
pub(crate) fn put_back(
    state: &mut State,
    home: Home,
    ordinal: Ordinal,
    length: usize,
    data: Option<Result<HeapBuf>>,
) -> Result<MessageId> {
    state.heirs.try_reserve(1)?;
    let (is_arriving, body) = (data.is_none(), Body::Returned { length, data });
    let (label, receive) = match home {
        Home::Queue(label) => (label, tag::take_receive(state, label)),
        Home::Aside => (Tag::default().into(), None),
    };
    if let Some((id, receive)) = receive.and_then(|id| Some((id, state.cx.requests.get_mut(id)?))) {
        receive.ordinal = ordinal;
        tag::receive_body(state, id, ConnId::default(), MessageId::default(), body);
        return Ok(MessageId::default());
    }
    let message = state.matching.keep(label, Some(ordinal), ConnId::default(), body)?;
    if matches!(home, Home::Aside) {
        state.matching.claim(message);
    }
    if is_arriving {
        state.heirs.insert(ordinal, Heir::Waiting(message));
    }
    Ok(message)
}

/// Puts back what a receive that is past cancelling has matched or read so far.
pub(crate) fn recall(state: &mut State, id: RequestId, is_aside: bool) -> Result<Recalled> {
    let Some(request) = state.cx.requests.get(id) else { return Ok(Recalled::Ended) };
    let (ep, length, ordinal) = (request.endpoint, request.length, request.ordinal);
    let home = match request.op {
        Op::TagReceive { .. } | Op::AmFetch if is_aside => Home::Aside,
        Op::TagReceive { .. } => Home::Queue(request.label()),
        Op::AmFetch => Home::Queue(Label::UNTAGGED),
        _ => {
            state.streams.recall_reader(&mut state.cx, ep, id);
            return Ok(Recalled::Ended);
        }
    };
    let is_heir = state.heirs.get(&ordinal) == Some(&Heir::Receive(id));
    let message = put_back(state, home, ordinal, length, None)?;
    let Some(heir) = state.cx.requests.get_mut(id).filter(|_| is_heir) else {
        return Ok(Recalled::Arriving(message, ordinal));
    };
    heir.ordinal = Ordinal::NONE;
    ending::abort(&mut state.cx, id, Status::Canceled.into());
    Ok(Recalled::Cancelled(message))
}

/// Gives a message that was [`Recalled::Arriving`] its bytes.
pub(crate) fn supply(state: &mut State, ordinal: Ordinal, bytes: Result<HeapBuf>) {
    match state.heirs.remove(&ordinal) {
        Some(Heir::Receive(id)) => tag::receive_returned(&mut state.cx, id, bytes),
        Some(Heir::Waiting(message)) => {
            if let Some(Arrived { body: Body::Returned { data, .. }, .. }) =
                state.matching.message_mut(message)
            {
                *data = Some(bytes);
            }
        }
        None => {}
    }
}
