//! The one place where buffers are handed to the raw layer.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::buffer::gather;
use super::driver::{Driver, Inside};
use super::op::{Fetch, Operation, Plain, Read, Receive, Transfer};
use super::request::Terms;
use super::unread::{Origin, WayBack};
use super::{
    Access, AmId, AmOptions, Block, Blocks, EndpointId, Label, Mode, RemoteData, RemoteKey, Request, Result,
    Selector, Sink, Source, Tag, Word,
};
use crate::raw::{
    Announced, Array, ArrayOp, Atomic, Cookie, Data, Direction, Issued, MessageId, Outcome, RemoteAddress,
    SendMode, Span,
};

pub enum Outgoing<'a> {
    Tagged(Tag, SendMode),
    ActiveMessage(AmId, &'a [u8], AmOptions),
    Stream,
    Labelled(Label),
    Injected(Label),
    Put(Place<'a>),
    PutWithData(Place<'a>, RemoteData),
}

impl From<Label> for Outgoing<'_> {
    #[inline]
    fn from(label: Label) -> Self {
        label.plain().map_or(Outgoing::Labelled(label), |tag| Outgoing::Tagged(tag, SendMode::Standard))
    }
}

pub enum Incoming<'a> {
    Tagged(Selector),
    Claimed(MessageId),
    Announced(Announced),
    Stream(EndpointId, Fill),
    Untagged,
    Get(EndpointId, Place<'a>),
    /// The function is given the size of the buffer.
    Array(EndpointId, Place<'a>, &'a dyn Fn(usize) -> Result<(Array, Block)>),
}

impl Incoming<'_> {
    /// The order in which what it takes has a place, if there is one.
    #[inline(always)]
    fn origin(&self) -> Option<Origin> {
        match *self {
            Incoming::Tagged(_) | Incoming::Claimed(_) => Some(Origin::Tagged),
            Incoming::Untagged => Some(Origin::Untagged),
            Incoming::Stream(from, _) => Some(Origin::Stream(from)),
            Incoming::Announced(_) | Incoming::Get(..) | Incoming::Array(..) => None,
        }
    }
}

/// When a read from a stream ends.
pub enum Fill {
    Some,
    All,
}

/// Somewhere in a peer's region.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub key: &'a RemoteKey,
    pub offset: usize,
}

impl Place<'_> {
    #[inline]
    pub fn address(&self) -> RemoteAddress {
        // No region reaches the last address, so an offset that overflows is refused like any other.
        RemoteAddress(self.key.address().0.saturating_add(self.offset as u64))
    }

    /// Starts an operation on `length` bytes here, and then a notice of it if the key asks for one.
    #[inline(always)]
    fn start(
        self,
        inside: &Inside<'_>,
        to: EndpointId,
        (length, access): (usize, Access),
        start: impl FnOnce(RemoteAddress) -> Result<Issued>,
    ) -> Result<Issued> {
        if !self.key.is_counted() {
            return start(self.address());
        }
        let issued = start(self.address())?;
        if !matches!(issued, Issued::Done(Outcome { error: Some(_), .. })) {
            inside.start_unattended(|cookie| {
                inside.raw.give_notice(to, self.address(), self.key, length, access, cookie)
            });
        }
        Ok(issued)
    }
}

/// An operation that writes to a buffer.
pub trait Filling<B>: Operation {
    fn new(buffer: B) -> Self;
    fn buffer(&mut self) -> &mut B;
}

macro_rules! filling {
    ($($kind:ident),*) => {$(
        impl<B: Send> Filling<B> for $kind<B> {
            fn new(buffer: B) -> Self {
                $kind(buffer)
            }

            fn buffer(&mut self) -> &mut B {
                &mut self.0
            }
        }
    )*};
}
filling!(Transfer, Receive, Read);

/// Sends a message that can leave within the call, with no request. False if nothing was done.
///
/// # Safety
/// `data` must be readable.
#[inline(always)]
unsafe fn send_at_once(driver: &Driver, to: EndpointId, call: &Outgoing<'_>, data: Span) -> bool {
    let inside = driver.enter();
    // SAFETY: the caller's promise.
    let sent = unsafe {
        match *call {
            Outgoing::Tagged(tag, SendMode::Standard) => inside.raw.try_tag_send(to, tag, data),
            Outgoing::Labelled(label) | Outgoing::Injected(label) => match label.plain() {
                Some(tag) => inside.raw.try_tag_send(to, tag, data),
                None => inside.raw.try_labelled_send(to, label, data),
            },
            Outgoing::ActiveMessage(id, header, AmOptions { reply: false, delivery }) => {
                inside.raw.try_am_send(to, id, header, data, delivery)
            }
            _ => return false,
        }
    };
    driver.note_use();
    sent
}

/// The same for a borrowed slice, which may also be put into memory that is mapped here.
#[inline(always)]
pub fn try_at_once(driver: &Driver, to: EndpointId, call: &Outgoing<'_>, data: &[u8]) -> bool {
    // SAFETY: the slice is borrowed for the length of the call.
    unsafe {
        match call {
            Outgoing::Put(place) if !place.key.is_counted() => {
                driver.enter().raw.try_put(to, Span::of(data), place.address(), place.key)
            }
            call => send_at_once(driver, to, call, Span::of(data)),
        }
    }
}

/// Receives a short message that comes at once, with no request. `None` if nothing was received.
#[inline(always)]
pub fn try_receive(
    driver: &Driver,
    Selector { tag, mask }: Selector,
    into: &mut [u8],
) -> Option<(Tag, usize)> {
    /// About as long as the slowest round trip between two cores.
    const LOOKS: u32 = 128;
    // SAFETY: the slice is borrowed for the length of the call.
    let received = unsafe { driver.enter().raw.try_receive(tag, mask, Span::of_mut(into), LOOKS) };
    driver.note_use();
    received
}

#[inline(always)]
pub fn send<B: Source, M: Mode>(
    driver: &M::Handle,
    to: EndpointId,
    call: Outgoing<'_>,
    buffer: B,
) -> Request<Transfer<B>, M> {
    let terms = Terms { loan: buffer.loan(), ..Terms::on(to) };
    // SAFETY: the buffer is held for the length of the call.
    let is_sent = |data| unsafe { send_at_once(driver, to, &call, data) };
    if terms.suit(driver) && buffer.whole().is_some_and(is_sent) {
        return Request::ended(Transfer(buffer), Outcome::default().into());
    }
    Request::start(driver, Transfer(buffer), terms, |inside, Transfer(buffer), cookie| {
        let raw = &inside.raw;
        // SAFETY: the request leaves the buffer alone until the operation ends, even if it is dropped.
        unsafe {
            buffer.read_with(|mut data| match call {
                Outgoing::Tagged(tag, mode) => raw.tag_send(to, tag, data, mode, cookie),
                Outgoing::ActiveMessage(id, header, options) => {
                    raw.am_send(to, id, header, data, options, cookie)
                }
                Outgoing::Stream => raw.stream_send(to, data, cookie),
                Outgoing::Labelled(label) => raw.labelled_send(to, label, data, cookie),
                Outgoing::Injected(label) => raw.eager_send(to, label, data, cookie),
                Outgoing::Put(place) => {
                    let extent = (capacity(&mut data), Access::REMOTE_WRITE);
                    place.start(inside, to, extent, |at| raw.put(to, data, at, place.key, cookie))
                }
                Outgoing::PutWithData(place, remote) => {
                    raw.put_with_data(to, data, place.address(), place.key, remote, cookie)
                }
            })
        }
    })
}

#[inline(always)]
pub fn receive<B: Sink, O: Filling<B>, M: Mode>(
    driver: &M::Handle,
    call: Incoming<'_>,
    buffer: B,
) -> Request<O, M> {
    let way_back = call.origin().map(|origin| way_back(origin, &buffer));
    let mut request = receive_for_good(driver, call, buffer);
    way_back.into_iter().for_each(|way_back| request.set_way_back(driver, way_back));
    request
}

#[inline(always)]
pub fn way_back<B: Sink, O: Filling<B>>(origin: Origin, buffer: &B) -> WayBack<O> {
    WayBack::new(origin, |operation, length| gather(operation.buffer(), length), buffer.loan().is_some())
}

/// [`receive`], except that it puts nothing back.
#[inline(always)]
pub fn receive_for_good<B: Sink, O: Filling<B>, M: Mode>(
    driver: &M::Handle,
    call: Incoming<'_>,
    buffer: B,
) -> Request<O, M> {
    let is_ordered = call.origin().is_some();
    let endpoint =
        if let Incoming::Get(from, _) | Incoming::Array(from, ..) = call { Some(from) } else { None };
    let terms = Terms { is_receive: true, is_ordered, loan: buffer.loan(), endpoint };
    Request::start(driver, O::new(buffer), terms, |inside, operation, cookie| {
        let raw = &inside.raw;
        // SAFETY: the request leaves the buffer alone until the operation ends, even if it is dropped.
        unsafe {
            operation.buffer().write_with(|mut data| match call {
                Incoming::Tagged(Selector { tag, mask }) => {
                    if let Data::Bytes(room) = data
                        && let Some(request) = raw.try_post_receive(tag, mask, room, cookie)
                    {
                        return Ok(Issued::Pending(request));
                    }
                    raw.tag_recv(tag, mask, data, cookie)
                }
                Incoming::Claimed(message) => raw.tag_recv_claimed(message, data, cookie),
                Incoming::Announced(body) => raw.am_fetch(body, data, cookie),
                Incoming::Stream(from, Fill::Some) => raw.stream_recv(from, data, 1, cookie),
                Incoming::Stream(from, Fill::All) => {
                    let granule = capacity(&mut data).max(1);
                    raw.stream_recv(from, data, granule, cookie)
                }
                Incoming::Untagged => raw.untagged_recv(data, cookie),
                Incoming::Get(from, place) => {
                    let extent = (capacity(&mut data), Access::REMOTE_READ);
                    place.start(inside, from, extent, |at| raw.get(from, data, at, place.key, cookie))
                }
                Incoming::Array(from, place, inputs) => {
                    start_array(inside, from, place, inputs(capacity(&mut data))?, data, cookie)
                }
            })
        }
    })
}

/// Discards a claimed message. A receive with no room releases its sender.
pub fn discard<M: Mode>(driver: &M::Handle, message: MessageId) {
    drop(receive_for_good::<_, Receive<_>, M>(driver, Incoming::Claimed(message), Vec::<u8>::new()));
}

#[inline(always)]
fn capacity(data: &mut Data<'_>) -> usize {
    match data {
        Data::Bytes(span) => span.len(),
        Data::Pieces(spans) => spans.iter().map(|span| span.len()).sum(),
        Data::Generic(value) => value.packed_size(),
    }
}

#[inline]
pub fn fetch<W: Word, M: Mode>(
    driver: &M::Handle,
    to: EndpointId,
    place: Place<'_>,
    atomic: Atomic,
) -> Request<Fetch<W>, M> {
    Request::start(driver, Fetch(PhantomData), Terms::on(to), |inside, _, cookie| {
        let old = inside.slots().word(cookie);
        place.start(inside, to, (atomic.width.bytes(), Access::all()), |at| {
            // SAFETY: the slot's word is this operation's alone until it ends.
            unsafe { inside.raw.atomic(to, atomic, at, place.key, Some(old), cookie) }
        })
    })
}

#[inline]
pub fn update<M: Mode>(
    driver: &M::Handle,
    to: EndpointId,
    place: Place<'_>,
    atomic: Atomic,
) -> Request<Plain, M> {
    Request::start(driver, Plain(()), Terms::on(to), |inside, _, cookie| {
        place.start(inside, to, (atomic.width.bytes(), Access::all()), |at| {
            // SAFETY: no local memory is involved.
            unsafe { inside.raw.atomic(to, atomic, at, place.key, None, cookie) }
        })
    })
}

/// An atomic on an array that fetches nothing. The request holds `operation` until it ends.
pub fn update_array<O: Operation, M: Mode>(
    driver: &M::Handle,
    to: EndpointId,
    place: Place<'_>,
    atomic: Result<(Array, Block)>,
    operation: O,
) -> Request<O, M> {
    Request::start(driver, operation, Terms::on(to), |inside, _, cookie| {
        // SAFETY: no local memory is involved.
        unsafe { start_array(inside, to, place, atomic?, Data::Bytes(Span::EMPTY), cookie) }
    })
}

/// # Safety
/// `old` must stay writable until the operation has ended.
unsafe fn start_array(
    inside: &Inside<'_>,
    to: EndpointId,
    place: Place<'_>,
    (array, inputs): (Array, Block),
    old: Data<'_>,
    cookie: Cookie,
) -> Result<Issued> {
    let access = if array.op == ArrayOp::Read { Access::REMOTE_READ } else { Access::all() };
    place.start(inside, to, (array.length, access), |at| {
        // SAFETY: the caller's promise.
        unsafe { inside.raw.array_atomic(to, (array, inputs), at, place.key, old, cookie) }
    })
}

pub fn transfer_blocks<M: Mode>(
    driver: &M::Handle,
    with: EndpointId,
    direction: Direction,
    blocks: Blocks,
) -> Request<Transfer<Blocks>, M> {
    Request::start(driver, Transfer(blocks), Terms::on(with), |inside, Transfer(blocks), cookie| {
        // SAFETY: the list keeps its regions, and the request keeps the list until the operation ends.
        unsafe { inside.raw.transfer_blocks(with, direction, blocks.transfers()?, cookie) }
    })
}
