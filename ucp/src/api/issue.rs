//! The one place where buffers are handed to the raw layer.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use rucx_ucs::{Result, Status};

use super::blocks::Blocks;
use super::buffer::{Sink, Source, gather};
use super::driver::{Driver, Inside};
use super::envelope::Selector;
use super::mode::Mode;
use super::op::{Fetch, Operation, Plain, Read, Receive, Transfer};
use super::place::Place;
use super::request::{Request, StartOptions};
use super::unread::{Origin, Undo};
use super::wakers::Topic;
use super::word::Word;
use crate::raw::{
    Access, AmId, AmOptions, Announced, Array, ArrayOp, Atomic, Data, Direction, EndpointId, HeapBuf, Label,
    MessageId, RemoteData, SendMode, Span, Started, Tag, UserData,
};

#[derive(Clone, Copy)]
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
        match label {
            Label { tag: Some(tag), data: None } => Outgoing::Tagged(tag, SendMode::Standard),
            label => Outgoing::Labelled(label),
        }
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
    Array(EndpointId, Place<'a>, &'a dyn Fn(usize) -> Result<(Array, HeapBuf)>),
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

/// # Safety
/// `data` must stay readable until the operation has ended.
#[inline(always)]
unsafe fn start_send(
    inside: &Inside<'_>,
    to: EndpointId,
    call: Outgoing<'_>,
    mut data: Data<'_>,
    user_data: impl FnOnce() -> Result<UserData>,
) -> Result<Started> {
    let raw = &inside.raw;
    // SAFETY: the caller's promise.
    unsafe {
        match call {
            Outgoing::Tagged(tag, mode) => raw.tag_send(to, tag, data, mode, user_data),
            Outgoing::ActiveMessage(id, header, options) => {
                raw.am_send(to, id, header, data, options, user_data)
            }
            Outgoing::Stream => raw.stream_send(to, data, user_data),
            Outgoing::Labelled(label) => raw.labelled_send(to, label, data, SendMode::Standard, user_data),
            Outgoing::Injected(label) => raw.labelled_send(to, label, data, SendMode::Buffered, user_data),
            Outgoing::Put(place) => {
                let extent = (capacity(&mut data), Access::REMOTE_WRITE);
                place.start(inside, to, extent, |at| raw.put(to, data, at, place.key, user_data))
            }
            Outgoing::PutWithData(place, remote) => {
                raw.put_with_data(to, data, place.address(), place.key, remote, user_data()?)
            }
        }
    }
}

/// Sends a borrowed slice if that needs no request. `None` if it does, and then nothing has been done.
#[inline(always)]
pub fn send_without_request(
    driver: &Driver,
    to: EndpointId,
    call: Outgoing<'_>,
    data: &[u8],
) -> Option<Result<()>> {
    let (inside, mut needs_request) = (driver.enter(), false);
    let refuse = || {
        needs_request = true;
        Err(Status::NoResource.into())
    };
    // SAFETY: with no user data the operation cannot outlast the call, for which the slice is borrowed.
    let started = unsafe { start_send(&inside, to, call, Data::Bytes(Span::of(data)), refuse) };
    driver.note_use();
    match started {
        Ok(Started::Done(outcome)) => Some(outcome.error.map_or(Ok(()), Err)),
        Err(error) if !needs_request => Some(Err(error)),
        _ => None,
    }
}

#[inline(always)]
pub fn send<B: Source, M: Mode>(
    driver: &M::Handle,
    to: EndpointId,
    call: Outgoing<'_>,
    buffer: B,
) -> Request<Transfer<B>, M> {
    let options = StartOptions { loan: buffer.loan(), ..StartOptions::on(to) };
    Request::start(
        driver,
        Transfer(buffer),
        options,
        #[inline(always)]
        |inside, Transfer(buffer), slot| {
            // SAFETY: the request leaves the buffer alone until the operation ends, even if it is dropped.
            unsafe {
                buffer.read_with(
                    #[inline(always)]
                    |data| start_send(inside, to, call, data, || slot.reserve()),
                )
            }
        },
    )
}

#[inline(always)]
pub fn receive<B: Sink, O: Filling<B>, M: Mode>(
    driver: &M::Handle,
    call: Incoming<'_>,
    buffer: B,
) -> Request<O, M> {
    let undo = call.origin().map(|origin| undo(origin, &buffer));
    let mut request = receive_without_undo(driver, call, buffer);
    if let Some(undo) = undo {
        request.set_undo(driver, undo);
    }
    request
}

#[inline(always)]
pub fn undo<B: Sink, O: Filling<B>>(origin: Origin, buffer: &B) -> Undo<O> {
    Undo::new(origin, |operation, length| gather(operation.buffer(), length), buffer.loan().is_some())
}

/// [`receive`], except that it puts nothing back.
#[inline(always)]
pub fn receive_without_undo<B: Sink, O: Filling<B>, M: Mode>(
    driver: &M::Handle,
    call: Incoming<'_>,
    buffer: B,
) -> Request<O, M> {
    let endpoint =
        if let Incoming::Get(from, _) | Incoming::Array(from, ..) = call { Some(from) } else { None };
    let options = StartOptions { is_receive: true, loan: buffer.loan(), endpoint };
    Request::start(driver, O::new(buffer), options, |inside, operation, slot| {
        // SAFETY: the request leaves the buffer alone until the operation ends, even if it is dropped.
        unsafe { start_receive(inside, call, operation.buffer(), slot.reserve()?) }
    })
}

/// Receives and waits. Nobody else can see the operation, so it needs no [`Request`].
///
/// # Safety
/// The caller must not unwind before it has returned.
#[inline(always)]
pub unsafe fn receive_and_wait<B: Sink, O: Filling<B>>(
    driver: &Driver,
    call: Incoming<'_>,
    buffer: B,
) -> O::Output {
    let (inside, mut operation) = (driver.enter(), O::new(buffer));
    let user_data = match inside.slots().reserve(true, None) {
        Ok(user_data) => user_data,
        Err(error) => return operation.finish(error.into()),
    };
    // SAFETY: the buffer is borrowed until the operation has ended.
    let started = unsafe { start_receive(&inside, call, operation.buffer(), user_data) };
    driver.note_use();
    match started {
        Ok(Started::Pending(request)) => inside.slots().set_request(user_data, request),
        Ok(Started::Done(outcome)) => {
            return operation.finish(inside.slots().end_at_once(user_data, outcome.into()));
        }
        Err(error) => return operation.finish(inside.slots().end_at_once(user_data, error.into())),
    }
    drop(inside);
    driver.block(
        Topic::Request(user_data.0),
        None,
        #[inline(always)]
        |inside| inside.slots().has_ended(user_data).then_some(()),
    );
    let inside = driver.enter();
    let mut slots = inside.slots();
    // Apart, so that a success stays in registers.
    match slots.take_success(user_data) {
        Some(ending) => operation.finish(ending),
        None => operation.finish(slots.take(user_data).expect("it has ended")),
    }
}

/// # Safety
/// `buffer` must be left alone until the operation has ended.
#[inline(always)]
unsafe fn start_receive(
    inside: &Inside<'_>,
    call: Incoming<'_>,
    buffer: &mut impl Sink,
    user_data: UserData,
) -> Result<Started> {
    let raw = &inside.raw;
    // SAFETY: the caller's promise.
    unsafe {
        buffer.write_with(
            #[inline(always)]
            |mut data| match call {
                Incoming::Tagged(Selector { tag, mask }) => raw.tag_recv(tag, mask, data, user_data),
                Incoming::Claimed(message) => raw.tag_recv_claimed(message, data, user_data),
                Incoming::Announced(body) => raw.am_fetch(body, data, user_data),
                Incoming::Stream(from, Fill::Some) => raw.stream_recv(from, data, 1, user_data),
                Incoming::Stream(from, Fill::All) => {
                    let granule = capacity(&mut data).max(1);
                    raw.stream_recv(from, data, granule, user_data)
                }
                Incoming::Untagged => raw.untagged_recv(data, user_data),
                Incoming::Get(from, place) => {
                    let extent = (capacity(&mut data), Access::REMOTE_READ);
                    place.start(inside, from, extent, |at| raw.get(from, data, at, place.key, user_data))
                }
                Incoming::Array(from, place, inputs) => {
                    start_array(inside, from, place, inputs(capacity(&mut data))?, data, user_data)
                }
            },
        )
    }
}

/// Discards a claimed message. A receive with no room releases its sender.
pub fn discard<M: Mode>(driver: &M::Handle, message: MessageId) {
    drop(receive_without_undo::<_, Receive<_>, M>(driver, Incoming::Claimed(message), Vec::<u8>::new()));
}

#[inline(always)]
fn capacity(data: &mut Data<'_>) -> usize {
    match data {
        Data::Bytes(span) | Data::Registered(span, _) => span.len(),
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
    Request::start(driver, Fetch(PhantomData), StartOptions::on(to), |inside, _, slot| {
        let user_data = slot.reserve()?;
        let old = inside.slots().word(user_data);
        place.start(inside, to, (atomic.width.bytes(), Access::all()), |at| {
            // SAFETY: the slot's word is this operation's alone until it ends.
            unsafe { inside.raw.atomic(to, atomic, at, place.key, Some(old), || Ok(user_data)) }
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
    Request::start(driver, Plain(()), StartOptions::on(to), |inside, _, slot| {
        place.start(inside, to, (atomic.width.bytes(), Access::all()), |at| {
            // SAFETY: no local memory is involved.
            unsafe { inside.raw.atomic(to, atomic, at, place.key, None, || slot.reserve()) }
        })
    })
}

/// An atomic on an array that fetches nothing. The request holds `operation` until it ends.
pub fn update_array<O: Operation, M: Mode>(
    driver: &M::Handle,
    to: EndpointId,
    place: Place<'_>,
    atomic: Result<(Array, HeapBuf)>,
    operation: O,
) -> Request<O, M> {
    Request::start(driver, operation, StartOptions::on(to), |inside, _, slot| {
        // SAFETY: no local memory is involved.
        unsafe { start_array(inside, to, place, atomic?, Data::Bytes(Span::EMPTY), slot.reserve()?) }
    })
}

/// # Safety
/// `old` must stay writable until the operation has ended.
unsafe fn start_array(
    inside: &Inside<'_>,
    to: EndpointId,
    place: Place<'_>,
    (array, inputs): (Array, HeapBuf),
    old: Data<'_>,
    user_data: UserData,
) -> Result<Started> {
    let access = if array.op == ArrayOp::Read { Access::REMOTE_READ } else { Access::all() };
    place.start(inside, to, (array.length, access), |at| {
        // SAFETY: the caller's promise.
        unsafe { inside.raw.array_atomic(to, (array, inputs), at, place.key, old, user_data) }
    })
}

pub fn transfer_blocks<M: Mode>(
    driver: &M::Handle,
    with: EndpointId,
    direction: Direction,
    blocks: Blocks,
) -> Request<Transfer<Blocks>, M> {
    Request::start(driver, Transfer(blocks), StartOptions::on(with), |inside, Transfer(blocks), slot| {
        // SAFETY: the list keeps its regions, and the request keeps the list until the operation ends.
        unsafe { inside.raw.transfer_blocks(with, direction, blocks.transfers()?, slot.reserve()?) }
    })
}
