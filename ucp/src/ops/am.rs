//! Active messages, at their receiver.

use rucx_ucs::{Result, Status};
use rucx_uct::{Bytes, BytesMut};

use super::rendezvous;
use super::state::State;
use crate::conn::{Cx, Payload, QueuedEvent, SHORT_MESSAGE, Short, Sink, endpoints, flow};
use crate::datatype::{Buffer, HeapBuf};
use crate::proto::Taken;
use crate::request::Op;
use crate::types::{AmId, Class, ConnId, EndpointId, RequestId, Started, UserData};
use crate::wire::{AmLabel, Message, Rts, violation};

/// Messages wait on the heap until so much is buffered. They are mostly freed in order, and so leave few holes.
const ON_HEAP: usize = 2 << 20;

/// An active message, at its receiver.
pub struct ActiveMessage {
    /// Its kind.
    pub id: AmId,
    /// The way back, if the sender asked for one.
    pub reply_to: Option<EndpointId>,
    /// The sender's header.
    pub header: HeapBuf,
    /// The data.
    pub body: AmBody,
}

/// The data of an active message.
pub enum AmBody {
    /// It came with the message.
    Arrived(HeapBuf),
    /// It is still with the sender.
    Announced(Announced),
}

/// Data that its sender holds until it is fetched or declined.
pub struct Announced {
    conn: ConnId,
    send: RequestId,
    length: usize,
}

impl Announced {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// An active message whose header and data have been copied out.
#[non_exhaustive]
pub struct ShortMessage {
    /// Which handler it is for.
    pub id: AmId,
    /// The bytes of its header.
    pub header_len: usize,
    /// The bytes of its data.
    pub data_len: usize,
    /// Whether no event was waiting behind it.
    pub is_last: bool,
}

/// Whether a message of `total` bytes needs neither an allocation nor an endpoint to reply on.
#[inline(always)]
pub(crate) fn is_short(label: AmLabel, total: usize) -> bool {
    total <= SHORT_MESSAGE && usize::from(label.header_len) <= total && label.reply.is_none()
}

#[inline(always)]
pub(crate) fn on_short(cx: &mut Cx, conn: ConnId, label: AmLabel, all: Bytes<'_>) -> Result<()> {
    let fill = |short: &mut Short| {
        (short.conn, short.id, short.header_len) = (conn, label.id, label.header_len as u8);
        short.fill(all);
    };
    if let Some(short) = cx.events.add_first() {
        fill(short);
        return Ok(());
    }
    if let Some(short) = cx.events.add_short()? {
        fill(short);
    }
    flow::hold(cx, conn, all.len(), Class::Active)
}

/// Any other. With an RTS, its payload is only its header.
pub(crate) fn on_message(
    state: &mut State,
    conn: ConnId,
    label: AmLabel,
    rts: Option<Rts>,
    payload: Payload<'_>,
) -> Result<Taken> {
    let (cx, header_len) = (&mut state.cx, usize::from(label.header_len));
    let data_len = payload.total.checked_sub(header_len).ok_or_else(|| violation("a header is cut short"))?;
    if let Some(rts) = rts {
        state.intakes.await_decision(cx, conn, rts)?;
    }
    Ok(Taken::Into(Sink::Heap(cx.waiting_room(header_len, ON_HEAP)?, cx.waiting_room(data_len, ON_HEAP)?)))
}

pub(crate) fn on_landed(
    cx: &mut Cx,
    conn: ConnId,
    message: Message,
    header: HeapBuf,
    data: HeapBuf,
) -> Result<()> {
    let (label, waiting) = match message {
        Message::ActiveRts { label, send, length, .. } => (label, Some((send, length))),
        Message::Active { label } => (label, None),
        _ => return Ok(()),
    };
    let buffered = header.len() + data.len();
    cx.events.push(QueuedEvent::Active { conn, label, header, data, waiting })?;
    flow::hold(cx, conn, buffered, Class::Active)
}

/// Copies out the next event, if it is a short message.
#[inline(always)]
pub(crate) fn take_short(
    state: &mut State,
    header: &mut [u8; SHORT_MESSAGE],
    data: &mut [u8; SHORT_MESSAGE],
) -> Option<ShortMessage> {
    let (0, cx) = (state.completed(), &mut state.cx) else { return None };
    let (creditor, id, header_len, data_len) = cx.events.take_short(
        #[inline(always)]
        |short| {
            let (all, at) = (short.bytes(), short.header_len.into());
            if at == 0 {
                return (short.creditor(), short.id, 0, BytesMut::of(data).copy_from(all));
            }
            let header_len = BytesMut::of(header).copy_from(all.take(at));
            (short.creditor(), short.id, header_len, BytesMut::of(data).copy_from(all.skip(at)))
        },
    )?;
    if let Some(conn) = creditor {
        flow::release(cx, conn, header_len + data_len, Class::Active);
    }
    let is_last = cx.events.is_empty();
    if is_last {
        cx.ifaces.expect_reply();
    }
    Some(ShortMessage { id, header_len, data_len, is_last })
}

/// What the owner gets of a short message.
pub(crate) fn from_short(short @ Short { id, header_len, .. }: Short) -> Result<ActiveMessage> {
    let all = short.bytes();
    let (header, data) =
        (HeapBuf::copy_of(all.take(header_len.into()))?, HeapBuf::copy_of(all.skip(header_len.into()))?);
    Ok(ActiveMessage { id, reply_to: None, header, body: AmBody::Arrived(data) })
}

/// The same of any other.
pub(crate) fn hand_over(
    cx: &mut Cx,
    conn: ConnId,
    label: AmLabel,
    header: HeapBuf,
    data: HeapBuf,
    waiting: Option<(RequestId, usize)>,
) -> ActiveMessage {
    let reply_to = label.reply.and_then(|channel| endpoints::facing(cx, conn, channel).ok());
    let body = waiting
        .map_or(AmBody::Arrived(data), |(send, length)| AmBody::Announced(Announced { conn, send, length }));
    ActiveMessage { id: label.id, reply_to, header, body }
}

pub(crate) fn fetch(
    state: &mut State,
    body: Announced,
    into: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    let Announced { conn, send, length } = body;
    let added = state.cx.requests.add(user_data, Op::AmFetch, into, Default::default()).map(|(id, _)| id);
    let id = added.inspect_err(|error| decline(state, body, Some(error.status())))?;
    let rts = state.intakes.note_decision(&mut state.cx, (conn, send)).unwrap_or(Rts::bare(send, length));
    rendezvous::receive(state, id, conn, rts);
    Ok(Started::Pending(id))
}

pub(crate) fn decline(
    State { cx, intakes, .. }: &mut State,
    Announced { conn, send, .. }: Announced,
    failure: Option<Status>,
) {
    intakes.note_decision(cx, (conn, send));
    intakes.decline(cx, (conn, send), failure);
}
