//! A worker's operations. This is where a caller's pointers become buffers; all below it is safe.
//!
//! Each takes the lock for itself, and runs the caller's code only outside it.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rucx_ucs::sync::ReentrantMutexGuard;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::gpu::{self, Pinnable};
use rucx_uct::{BytesMut, GpuRole, MAX_SHORT, MemoryType, RemoteAddress, Span, registration};

use super::context::kind_of;
use crate::access::{Access, Array, Atomic, Bounds, Notice};
use crate::conn::{SHORT_MESSAGE, endpoints, send as conn_send};
use crate::datatype::{Buffer, Data, HeapBuf};
use crate::memory::{RemoteKey, inherited};
use crate::ops::am::{self, Announced, ShortMessage};
use crate::ops::blocks::{self, BlockTransfer, Direction};
use crate::ops::put_back::{self, Home, Recalled};
use crate::ops::{State, close, flush, list, rma, send, tag};
use crate::proto::eager;
use crate::request::Owner;
use crate::select::Table;
use crate::types::*;
use crate::wire::{Address, AmLabel, Message, Word};
use crate::wireup::ConnectionRequest;
use crate::worker::{self, Charge, Driver, Event, Progress, Queued, Shared, sleep_on};

/// The right to use a worker.
///
/// The memory given to an operation must stay valid, and otherwise unused, until the operation has ended: until its
/// call returns anything but [`Started::Pending`], or its completion is taken. That is the safety condition of each
/// unsafe method here.
///
/// Most sends need no request, so they ask for their `user_data` only once they may.
///
/// The methods whose names begin with `try_` are the first steps of those without, for a caller that counts its
/// instructions. For most operations that step is the only one. If it gives `false` or `None`, nothing has happened.
pub struct Entered<'a> {
    worker: &'a Shared,
    _turn: Option<ReentrantMutexGuard<'a, ()>>,
}

/// A thread that the worker counts as asleep.
#[must_use]
pub struct Sleeper(());

/// Keeps a buffer registered, so that no transfer has to register it or stage it. Drop it before the buffer.
pub struct Pinned {
    _for_gpus: Option<Pinnable>,
    _for_devices: Vec<registration::Region>,
}

#[inline(always)]
fn place_of(atomic: Atomic, old: Option<*mut u8>) -> Span {
    old.map_or(Span::EMPTY, |old| Span::new(old, atomic.width.bytes()))
}

fn finish((user_data, mut outcome, buffer): (UserData, Outcome, Buffer)) -> (UserData, Outcome) {
    buffer.finish(&mut outcome);
    (user_data, outcome)
}

#[expect(clippy::missing_safety_doc, reason = "it is the same for all, and stands on the type")]
impl<'a> Entered<'a> {
    /// # Safety
    /// No other thread may have one until this is dropped.
    #[inline(always)]
    pub(super) unsafe fn new(worker: &'a Shared, turn: Option<ReentrantMutexGuard<'a, ()>>) -> Entered<'a> {
        Entered { worker, _turn: turn }
    }

    /// For a call that asks nothing of the higher layers. `None` in a forked child.
    #[inline(always)]
    pub(crate) fn with_state<T>(&self, call: impl FnOnce(&mut Driver) -> T) -> Option<T> {
        // SAFETY: threads take turns; and `call` runs none of the caller's code, so it cannot come back here.
        unsafe { self.worker.with_state(call) }
    }

    /// For any other, which may also leave work for a thread that is asleep.
    #[inline(always)]
    pub(crate) fn change<T>(&self, call: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
        let result = self.with_state(
            #[inline(always)]
            |driver| {
                let result = call(driver);
                driver.settle();
                driver.wakeup.wake_if_armed();
                result
            },
        );
        result.unwrap_or_else(|| Err(inherited()))
    }

    /// The same for a call that cannot fail, and that need not disturb a sleeper unless it has given that something.
    fn tell(&self, call: impl FnOnce(&mut Driver)) {
        self.with_state(|driver| {
            let waiting = driver.state.waiting_events();
            call(driver);
            driver.settle();
            if driver.state.waiting_events() > waiting {
                driver.wakeup.wake_if_armed();
            }
        });
    }

    /// Starts an operation. One whose request has ended by the time that the state has settled has no event.
    #[inline(always)]
    fn start(
        &self,
        mut buffer: Buffer,
        call: impl FnOnce(&mut State, &mut Buffer) -> Result<Started>,
    ) -> Result<Started> {
        let started = self.with_state(
            #[inline(always)]
            |driver| {
                let mut started = call(&mut driver.state, &mut buffer);
                driver.settle();
                if let Ok(Started::Pending(id)) = started
                    && driver.state.cx.requests.completed() > 0
                    && let Some((_, outcome, used)) = driver.state.cx.requests.take(id)
                {
                    (started, buffer) = (Ok(Started::Done(outcome)), used);
                }
                driver.wakeup.wake_if_armed();
                started
            },
        );
        let mut started = started.unwrap_or_else(|| Err(inherited()));
        if let Ok(Started::Done(outcome)) = &mut started {
            buffer.finish(outcome);
        }
        started
    }

    /// Takes an operation's first step, unless its memory may be a GPU's.
    #[inline(always)]
    unsafe fn first_step<T>(
        &self,
        memory: Span,
        step: impl FnOnce(&mut Driver, BytesMut<'_>) -> Option<T>,
    ) -> Option<T> {
        if gpu::may_be_loaded() {
            return None;
        }
        // SAFETY: the caller's promise. Only an operation that receives writes to it.
        self.with_state(
            #[inline(always)]
            |driver| step(driver, unsafe { BytesMut::new(memory) }),
        )?
    }

    /// Starts a send whose first step was not all.
    #[inline(never)]
    unsafe fn send(
        &self,
        data: Data<'_>,
        user_data: impl FnOnce() -> Result<UserData>,
        call: impl FnOnce(&mut State, &mut Buffer, UserData) -> Result<Started>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        let (buffer, user_data) = (unsafe { Buffer::source(data) }?, user_data()?);
        self.start(
            buffer,
            #[inline(always)]
            |state, buffer| call(state, buffer, user_data),
        )
    }

    /// The same for an operation that receives.
    #[inline(never)]
    unsafe fn receive(
        &self,
        into: Data<'_>,
        call: impl FnOnce(&mut State, &mut Buffer) -> Result<Started>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        self.start(unsafe { Buffer::sink(into) }?, call)
    }

    #[inline(always)]
    unsafe fn send_inline(&self, ep: EndpointId, (kind, word): (u8, u64), data: Span) -> bool {
        // SAFETY: the caller's promise.
        data.len() <= MAX_SHORT
            && unsafe {
                self.first_step(
                    data,
                    #[inline(always)]
                    |driver, data| {
                        eager::send_inline(&mut driver.state.cx, ep, kind, word, data.bytes()).then_some(())
                    },
                )
            }
            .is_some()
    }

    /// Moves what data it can.
    #[inline(always)]
    pub fn progress(&self) -> Progress {
        self.with_state(
            #[inline(always)]
            |driver| driver.progress(),
        )
        .unwrap_or_default()
    }

    /// How many events [`Entered::next_event`] may have to give.
    #[inline(always)]
    pub fn waiting_events(&self) -> usize {
        self.with_state(|driver| driver.state.waiting_events()).unwrap_or(0)
    }

    /// The next thing to act on. Completions come first. A message counts against the worker's budget until its charge
    /// is [given back](Entered::discharge).
    #[inline(never)]
    pub fn next_event(&self) -> Option<(Event, Charge)> {
        let next = |driver: &mut Driver| {
            driver.state.cx.requests.take_next().ok_or_else(|| worker::next_queued(driver))
        };
        loop {
            match self.with_state(next)?.map(finish) {
                Ok((user_data, outcome)) => {
                    return Some((Event::Completed(user_data, outcome), Charge::default()));
                }
                Err(queued) => match queued? {
                    Queued::Event(event, charge) => return Some((event, charge)),
                    Queued::IdleMappings => gpu::close_idle_mappings(),
                },
            }
        }
    }

    /// The next event, if that is a success with nothing to unpack.
    #[inline(always)]
    pub fn next_success(&self) -> Option<Success> {
        self.with_state(
            #[inline(always)]
            |driver| driver.state.cx.requests.take_success(),
        )?
    }

    /// The next event, if that is an active message of at most [`SHORT_MESSAGE`] bytes that wants no reply. Its header
    /// and data are copied out, and it has no charge.
    #[inline(always)]
    pub fn next_short_message(
        &self,
        header: &mut [u8; SHORT_MESSAGE],
        data: &mut [u8; SHORT_MESSAGE],
    ) -> Option<ShortMessage> {
        self.with_state(
            #[inline(always)]
            |driver| {
                let message = am::take_short(&mut driver.state.cx, header, data);
                driver.settle();
                message
            },
        )?
    }

    /// Gives a message's room back to its sender.
    #[inline]
    pub fn discharge(&self, charge: Charge) {
        if !charge.is_none() {
            self.tell(|driver| charge.discharge(driver));
        }
    }

    /// Prepares to sleep on the worker's descriptor.
    pub fn arm(&self) -> Result<Armed> {
        self.with_state(Driver::arm).ok_or_else(inherited)
    }

    /// Arms the worker for this thread, which must then call `Worker::sleep`. `None` if there is work.
    pub fn arm_to_sleep(&self) -> Result<Option<Sleeper>> {
        let arm = |driver: &mut Driver| (driver.arm() == Armed::Yes).then(|| driver.wakeup.note_sleeping());
        Ok(self.with_state(arm).ok_or_else(inherited)?.map(Sleeper))
    }

    /// Tells whoever sleeps, on the descriptor or in a wait, of work that the caller holds.
    pub fn announce_work(&self) {
        self.with_state(|driver| driver.wakeup.wake_any());
    }

    /// Gives queued data a bounded time to leave, then cancels every operation and closes every connection.
    pub fn shut_down(&self) {
        worker::shut_down(&self.worker.poller, |step| self.with_state(step));
    }

    /// Makes an endpoint. It can be used at once, and connects when it first is.
    pub fn connect(&self, to: &Address, options: EndpointOptions) -> Result<EndpointId> {
        self.change(|Driver { state: State { cx, streams, .. }, .. }| {
            endpoints::connect(cx, to, options).and_then(|ep| streams.list_if_ready(cx, ep).map(|()| ep))
        })
    }

    /// Starts to accept clients, and says at which address.
    pub fn listen(&self, at: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.change(|driver| driver.state.cx.check_running().and_then(|()| driver.wireup.listen(at)))
    }

    /// Closes a listener, and rejects the clients that have not been handed over.
    pub fn stop_listening(&self, listener: ListenerId) {
        self.tell(|driver| driver.wireup.stop_listening(listener));
    }

    /// Makes an endpoint to whichever worker accepts it at `at`.
    pub fn connect_to_listener(&self, at: SocketAddr, options: EndpointOptions) -> Result<EndpointId> {
        self.change(|driver| driver.wireup.call(&mut driver.state.cx, at, options))
    }

    /// Makes an endpoint to a client, which may have come to another worker's listener.
    pub fn accept(&self, request: ConnectionRequest, options: EndpointOptions) -> Result<EndpointId> {
        self.change(|driver| driver.wireup.accept(&mut driver.state.cx, request, options))
    }

    /// Has two endpoints of a worker to itself each face the other. The first may have sent already.
    pub fn face(&self, one: EndpointId, other: EndpointId) {
        self.tell(|Driver { state: State { cx, streams, .. }, .. }| {
            _ = endpoints::pair(cx, one, other).and_then(|()| streams.move_unread(cx, one, other))
        });
    }

    /// Changes [`EndpointOptions::handles_errors`].
    pub fn set_handles_errors(&self, ep: EndpointId, handles: bool) {
        self.tell(|driver| endpoints::set_handles_errors(&mut driver.state.cx, ep, handles));
    }

    /// Closes an endpoint, whose id is void on return. A flushing close succeeds only once all that it was given has
    /// been sent; it gives up on a peer that has had no room for `UCX_LINGER`. A forced one is pending only while a peer
    /// or a device is in the middle of using a buffer.
    pub fn close(&self, ep: EndpointId, mode: CloseMode, user_data: UserData) -> Result<Started> {
        self.start(Buffer::default(), |state, _| close::close(state, ep, mode, user_data))
    }

    /// The endpoint as it is now.
    pub fn endpoint_info(&self, ep: EndpointId) -> Result<EndpointInfo> {
        self.with_state(|driver| endpoints::info(&driver.state.cx, ep)).unwrap_or_else(|| Err(inherited()))
    }

    /// Starts to connect an endpoint, if its connection is `wanted`, and says whether it has connected.
    pub(crate) fn dial(&self, ep: EndpointId, wanted: impl FnOnce(&Driver, ConnId) -> bool) -> Result<bool> {
        self.change(|driver| {
            let id = driver.state.cx.endpoint(ep)?.conn;
            if !wanted(driver, id) {
                return Ok(true);
            }
            driver.state.cx.dial(id);
            driver.settle();
            let conn = driver.state.cx.conns.get(id).filter(|conn| conn.error().is_none());
            conn.map(|conn| conn.link.is_some()).ok_or_else(|| driver.state.cx.error_of(id))
        })
    }

    /// The endpoint's lanes and its protocol tables. Until it has connected they are a forecast, and there are none
    /// before a listener has answered.
    pub fn protocols(&self, ep: EndpointId) -> Result<(Vec<Resource>, Vec<Table>)> {
        self.dial(ep, |driver, id| driver.state.cx.conns.get(id).is_some_and(|conn| conn.is_self))?;
        self.change(|driver| driver.wireup.forecast(&driver.state.cx, ep))
            .map(|(lanes, tables)| (lanes, tables.all()))
    }

    /// Connects an endpoint, and waits for that for up to `UCX_CONNECT_TIMEOUT`.
    pub fn await_connection(&self, ep: EndpointId) -> Result<()> {
        self.await_if(ep, |_, _| true)
    }

    fn await_if(&self, ep: EndpointId, wanted: impl Fn(&Driver, ConnId) -> bool) -> Result<()> {
        let mut deadline = None;
        while !self.dial(ep, &wanted)? {
            let now = Instant::now();
            if now > *deadline.get_or_insert(now + self.worker.context.selector.tuning.connect_timeout) {
                return Err(Status::TimedOut.because("the peer has not answered within UCX_CONNECT_TIMEOUT"));
            }
            if self.with_state(|driver| driver.slow_progress() + driver.advance()) == Some(0) {
                sleep_on(&[&self.worker.poller], Some(Duration::from_millis(1)));
            }
        }
        Ok(())
    }

    /// Sends a short tagged message.
    #[inline(always)]
    pub unsafe fn try_tag_send(&self, ep: EndpointId, tag: Tag, data: Span) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.send_inline(ep, (Message::eager_kind(), tag.0), data) }
    }

    /// Sends a tagged message.
    #[inline(always)]
    pub unsafe fn tag_send(
        &self,
        ep: EndpointId,
        tag: Tag,
        data: Data<'_>,
        mode: SendMode,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.send_message(ep, tag.into(), data, mode, user_data) }
    }

    /// Sends a message that may lack a tag, and may carry remote data.
    #[inline(always)]
    pub unsafe fn labelled_send(
        &self,
        ep: EndpointId,
        label: Label,
        data: Data<'_>,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.send_message(ep, label, data, SendMode::Standard, user_data) }
    }

    /// The same, as [`SendMode::Buffered`].
    #[inline(always)]
    pub unsafe fn eager_send(
        &self,
        ep: EndpointId,
        label: Label,
        data: Data<'_>,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.send_message(ep, label, data, SendMode::Buffered, user_data) }
    }

    #[inline(always)]
    unsafe fn send_message(
        &self,
        ep: EndpointId,
        label: Label,
        data: Data<'_>,
        mode: SendMode,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            match (label.plain().filter(|_| mode != SendMode::Synchronous), data.span()) {
                (Some(tag), Some(span)) if self.try_tag_send(ep, tag, span) => Ok(Started::done(span.len())),
                _ => self.send(
                    data,
                    user_data,
                    #[inline(always)]
                    move |state, buffer, user_data| {
                        send::tagged(&mut state.cx, ep, label, mode, buffer, user_data)
                    },
                ),
            }
        }
    }

    /// Posts a receive, or takes a waiting message that is all here.
    #[inline(always)]
    pub unsafe fn try_tag_recv(
        &self,
        tag: Tag,
        mask: TagMask,
        into: Span,
        user_data: UserData,
    ) -> Option<Began> {
        // SAFETY: the caller's promise.
        unsafe {
            self.first_step(
                into,
                #[inline(always)]
                |driver, room| {
                    let began =
                        tag::begin(&mut driver.state, (tag, mask), room, || Buffer::plain(into), user_data);
                    if let Some(Began::Received(_)) = began {
                        driver.settle();
                        driver.wakeup.wake_if_armed();
                    }
                    began
                },
            )
        }
    }

    /// Receives the first message, from any peer, whose tag equals `tag` in the bits of `mask`.
    #[inline(always)]
    pub unsafe fn tag_recv(
        &self,
        tag: Tag,
        mask: TagMask,
        into: Data<'_>,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(span) = into.span()
                && let Some(began) = self.try_tag_recv(tag, mask, span, user_data)
            {
                return Ok(began.into());
            }
            self.receive(into, move |state, buffer| tag::receive(state, Some((tag, mask)), buffer, user_data))
        }
    }

    /// Receives the first message, from any peer, that has no tag.
    pub unsafe fn untagged_recv(&self, into: Data<'_>, user_data: UserData) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(into, |state, buffer| tag::receive(state, None, buffer, user_data)) }
    }

    /// Looks for a message that has arrived. With `claim`, no receive will match it.
    #[inline]
    pub fn tag_probe(&self, tag: Tag, mask: TagMask, claim: bool) -> Option<Probed> {
        self.with_state(|driver| tag::probe(&mut driver.state, tag, mask, claim))?
    }

    /// Receives a message that a probe has claimed.
    pub unsafe fn tag_recv_claimed(
        &self,
        message: MessageId,
        into: Data<'_>,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(into, |state, buffer| tag::receive_waiting(state, message, buffer, user_data)) }
    }

    /// Ends a receive that is unmatched, or a send that has not begun, and gives its completion. A send whose RTS has
    /// left is withdrawn if it is still unmatched, and its event says which it was.
    pub fn cancel(&self, request: RequestId) -> Option<(UserData, Outcome)> {
        let cancel = |driver: &mut Driver| {
            let cancelled = send::cancel(&mut driver.state.cx, request);
            driver.settle();
            Ok(cancelled.and_then(|()| driver.state.cx.requests.take(request)))
        };
        self.change(cancel).ok()?.map(finish)
    }

    /// Says that nobody will look at how a request ends. A flush that succeeds then leaves its buffer free, and its
    /// failure goes to its endpoint's next flush or close and to the worker's next flush. Its event still comes.
    pub fn disown(&self, request: RequestId) {
        self.tell(|driver| list::disown(&mut driver.state.cx, request, Owner::Nobody));
    }

    /// The same, for a request whose buffer lasts until its event is taken even if the process exits. It is then still sent.
    pub fn disown_with_buffer(&self, request: RequestId) {
        self.tell(|driver| list::disown(&mut driver.state.cx, request, Owner::Library));
    }

    /// The same, for one that the program is told has completed. Closing its endpoint does not cancel it.
    pub fn disown_as_sent(&self, request: RequestId) {
        self.tell(|driver| list::disown(&mut driver.state.cx, request, Owner::Promised));
    }

    /// Hands back the failure of an operation, on `ep` if it had one, that nobody has looked at.
    pub fn report_later(&self, ep: EndpointId, error: Error) {
        self.tell(|driver| driver.state.cx.keep_fault(ep, error));
    }

    /// What kind of memory a pending request's buffer starts in.
    pub fn memory_type_of(&self, request: RequestId) -> MemoryType {
        self.with_state(|driver| driver.state.cx.requests.get(request)?.buffer.start_on_gpu())
            .flatten()
            .map_or(MemoryType::Host, kind_of)
    }

    /// Sends a short active message that has no header and wants no reply.
    #[inline(always)]
    pub unsafe fn try_am_send(&self, ep: EndpointId, id: AmId, data: Span) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            self.send_inline(
                ep,
                (Message::active_kind(), AmLabel { id, header_len: 0, reply: None }.encode()),
                data,
            )
        }
    }

    /// Sends an active message. `header` is free on return.
    #[inline(always)]
    pub unsafe fn am_send(
        &self,
        ep: EndpointId,
        id: AmId,
        header: &[u8],
        data: Data<'_>,
        options: AmOptions,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            match data
                .span()
                .filter(|_| header.is_empty() && !options.reply && options.delivery != AmDelivery::Announced)
            {
                Some(span) if self.try_am_send(ep, id, span) => Ok(Started::done(span.len())),
                _ => self.send(
                    data,
                    user_data,
                    #[inline(always)]
                    move |state, buffer, user_data| {
                        send::active(&mut state.cx, ep, (id, header), options, buffer, user_data)
                    },
                ),
            }
        }
    }

    /// Receives the data of an active message that has left it with its sender.
    pub unsafe fn am_fetch(&self, body: Announced, into: Data<'_>, user_data: UserData) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(into, |state, buffer| am::fetch(state, body, buffer, user_data)) }
    }

    /// Ends the send of such data without it, as a failure if there is a `status`.
    pub fn am_decline(&self, body: Announced, status: Option<Status>) {
        self.tell(|driver| am::decline(&mut driver.state, body, status));
    }

    /// Appends to the endpoint's stream.
    pub unsafe fn stream_send(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            self.send(data, user_data, |state, buffer, user_data| {
                send::stream(&mut state.cx, ep, buffer, user_data)
            })
        }
    }

    /// Receives a multiple of `granule` bytes of the endpoint's stream, or as many as there is room for.
    pub unsafe fn stream_recv(
        &self,
        ep: EndpointId,
        into: Data<'_>,
        granule: usize,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            self.receive(into, |state, buffer| {
                state.streams.receive(&mut state.cx, ep, buffer, granule, user_data)
            })
        }
    }

    /// The next bytes of the endpoint's stream, if any have come. An error once no more will.
    pub fn stream_take(&self, ep: EndpointId) -> Result<Option<HeapBuf>> {
        self.change(|Driver { state, .. }| state.streams.take(&mut state.cx, ep))
    }

    /// An endpoint on whose stream bytes have come since it was last given.
    pub fn stream_ready(&self) -> Option<EndpointId> {
        self.with_state(|driver| driver.state.streams.next_ready())?
    }

    /// Writes to a region that is mapped here.
    #[inline(always)]
    pub unsafe fn try_put(&self, ep: EndpointId, data: Span, to: RemoteAddress, key: &RemoteKey) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            self.first_step(
                data,
                #[inline(always)]
                |driver, data| {
                    rma::put_mapped(&mut driver.state.cx, ep, (to, key), data.bytes()).then_some(())
                },
            )
        }
        .is_some()
    }

    /// Reads from one.
    #[inline(always)]
    pub unsafe fn try_get(&self, ep: EndpointId, into: Span, from: RemoteAddress, key: &RemoteKey) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            self.first_step(
                into,
                #[inline(always)]
                |driver, room| rma::get_mapped(&mut driver.state.cx, ep, (from, key), room).then_some(()),
            )
        }
        .is_some()
    }

    /// Updates a word of one.
    #[inline(always)]
    pub unsafe fn try_atomic(
        &self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
        old: Option<*mut u8>,
    ) -> bool {
        let old = place_of(atomic, old);
        // SAFETY: the caller's promise.
        unsafe {
            let value = self.first_step(
                old,
                #[inline(always)]
                |driver, _| rma::atomic_mapped(&mut driver.state.cx, ep, (at, key), atomic),
            );
            value
                .map(
                    #[inline(always)]
                    |value| ManuallyDrop::new(Buffer::plain(old)).store(value),
                )
                .is_some()
        }
    }

    /// Writes to a peer's region. It ends when `data` is free; a flush says that it has arrived.
    #[inline(always)]
    pub unsafe fn put(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        to: RemoteAddress,
        key: &RemoteKey,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            match data.span() {
                Some(span) if self.try_put(ep, span, to, key) => Ok(Started::done(span.len())),
                _ => self.send(data, user_data, move |state, buffer, user_data| {
                    rma::put(state, ep, (to, key), buffer, user_data)
                }),
            }
        }
    }

    /// [`Entered::put`], of which the peer learns by an [`Event::Accessed`] that has `remote`.
    pub unsafe fn put_with_data(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        to: RemoteAddress,
        key: &RemoteKey,
        remote: RemoteData,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::source(data) }?;
        let notice = Notice { length: buffer.len(), access: Access::REMOTE_WRITE, data: Some(remote) };
        self.start(buffer, |state, buffer| rma::notify(state, ep, (to, key), notice, buffer, user_data))
    }

    /// Gives the peer an [`Event::Accessed`] once the one-sided operations started so far have taken effect.
    pub fn give_notice(
        &self,
        ep: EndpointId,
        at: RemoteAddress,
        key: &RemoteKey,
        length: usize,
        access: Access,
        user_data: UserData,
    ) -> Result<Started> {
        let notice = Notice { length, access, data: None };
        self.start(Buffer::default(), |state, buffer| {
            rma::notify(state, ep, (at, key), notice, buffer, user_data)
        })
    }

    /// Reads from a peer's region.
    #[inline(always)]
    pub unsafe fn get(
        &self,
        ep: EndpointId,
        into: Data<'_>,
        from: RemoteAddress,
        key: &RemoteKey,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            match into.span() {
                Some(span) if self.try_get(ep, span, from, key) => Ok(Started::done(span.len())),
                _ => self
                    .receive(into, move |state, buffer| rma::get(state, ep, (from, key), buffer, user_data)),
            }
        }
    }

    /// Updates a word of a peer's region, and stores its old value at `old`.
    #[inline(always)]
    pub unsafe fn atomic(
        &self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
        old: Option<*mut u8>,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            let span = place_of(atomic, old);
            if self.try_atomic(ep, atomic, at, key, old) {
                return Ok(Started::done(span.len()));
            }
            let user_data = user_data()?;
            self.receive(Data::Bytes(span), move |state, old| {
                rma::atomic(state, ep, (at, key), atomic, old, user_data)
            })
        }
    }

    /// Updates each element of an array in a peer's region, and stores the old values unless `old` is empty. `inputs`
    /// has the operands and then the compare values, as far as the operation takes them.
    pub unsafe fn array_atomic(
        &self,
        ep: EndpointId,
        (array, inputs): (Array, HeapBuf),
        at: RemoteAddress,
        key: &RemoteKey,
        old: Data<'_>,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            self.receive(old, |state, old| {
                rma::array_atomic(state, ep, (at, key), (array, inputs), old, user_data)
            })
        }
    }

    /// Puts or gets each of `blocks`, and ends once all have landed. If one lies outside its region or lacks the right,
    /// none starts. An error names the block that failed, counting from 0.
    pub unsafe fn transfer_blocks<'b>(
        &self,
        ep: EndpointId,
        direction: Direction,
        blocks: impl ExactSizeIterator<Item = BlockTransfer<'b>>,
        user_data: UserData,
    ) -> Result<Started> {
        let mut checked = Vec::new();
        checked.try_reserve_exact(blocks.len())?;
        for (index, BlockTransfer { local, remote, key }) in blocks.enumerate() {
            let place = Bounds { start: remote, len: Span::total(local), access: direction.needs() };
            // As for a single operation, an empty block may lie anywhere.
            let admitted =
                if place.len > 0 { key.bounds().admit(remote, place.len, place.access) } else { Ok(0) };
            // SAFETY: the caller's promise. A buffer in pieces is made alike for both directions.
            let buffer = admitted.and_then(|_| unsafe { Buffer::sink(Data::Pieces(local)) });
            checked.push((buffer.map_err(|error| list::in_block(index, &error))?, place, key));
        }
        self.start(Buffer::default(), |state, _| blocks::start(state, ep, direction, &mut checked, user_data))
    }

    /// Where a peer's address lies in this process, for as long as `key` exists. To map it, an endpoint to this host
    /// first connects. For a region of device memory it is a device's address.
    pub fn key_pointer(&self, ep: EndpointId, key: &RemoteKey, at: RemoteAddress) -> Result<*mut u8> {
        self.await_if(ep, |driver, id| driver.wireup.is_near(&driver.state.cx, id))?;
        self.change(|driver| rma::pointer(&driver.state.cx, ep, (at, key)))
    }

    /// Whether an operation through `key` would end within its call. The endpoint starts to connect if it has not.
    pub fn is_mapped(&self, ep: EndpointId, key: &RemoteKey) -> Result<bool> {
        self.dial(ep, |_, _| true)?;
        self.change(|driver| rma::is_mapped(&driver.state.cx, ep, key))
    }

    /// Has each endpoint's earlier operations take effect, and its gets and atomics end, before its later ones start.
    #[inline]
    pub fn fence(&self) {
        // For the loads and stores to mapped memory.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.with_state(|driver| {
            conn_send::fence(&mut driver.state.cx);
            driver.settle();
        });
    }

    /// Ends when the operations started so far on an endpoint, or on all, have taken effect. It passes a send that only
    /// the peer's program can move on; of one that has been [disowned](Entered::disown) it keeps a copy.
    pub fn flush(&self, ep: Option<EndpointId>, user_data: UserData) -> Result<Started> {
        self.start(Buffer::default(), |state, _| match ep {
            Some(ep) => flush::endpoint(state, ep, user_data),
            None => flush::worker(state, user_data),
        })
    }

    /// Registers the host's `memory` with this worker's RDMA devices, and with the GPUs once the program uses one.
    /// Whichever refuses will copy instead. A GPU's own memory needs nothing.
    ///
    /// CUDA pins whole pages, and refuses a copy of the program's own that runs from pinned pages into others.
    ///
    /// # Safety
    /// `memory` must stay mapped and writable until the result is dropped.
    pub unsafe fn pin(&self, memory: Span) -> Result<Pinned> {
        if memory.is_empty() || gpu::locate(memory)?.is_some() {
            return Ok(Pinned { _for_gpus: None, _for_devices: Vec::new() });
        }
        let _for_devices = self.change(|driver| Ok(driver.state.cx.registrations.pin_everywhere(memory)))?;
        let _for_gpus = self
            .worker
            .context
            .memory
            .gpu_domain(GpuRole::Copying)
            .map(|domain| Pinnable::eager(domain, memory));
        Ok(Pinned { _for_gpus, _for_devices })
    }

    /// Puts back the message of a receive that has ended, or the error for the next receive to report in its place.
    pub(crate) fn put_back(
        &self,
        home: Home,
        ordinal: Ordinal,
        length: usize,
        data: Result<HeapBuf>,
    ) -> Result<MessageId> {
        self.change(|driver| put_back::put_back(&mut driver.state, home, ordinal, length, Some(data)))
    }

    /// Puts back what a read that has ended took from a stream. An error ends the stream there.
    pub(crate) fn put_back_bytes(
        &self,
        ep: EndpointId,
        ordinal: Ordinal,
        data: Result<HeapBuf>,
    ) -> Result<()> {
        self.change(|Driver { state, .. }| {
            state.streams.put_back(&mut state.cx, ep, ordinal, data);
            Ok(())
        })
    }

    /// Puts back what a receive that is past cancelling has matched or read so far.
    pub(crate) fn recall(&self, request: RequestId, is_aside: bool) -> Result<Recalled> {
        self.change(|driver| put_back::recall(&mut driver.state, request, is_aside))
    }

    /// Gives a message that was [`Recalled::Arriving`] its bytes.
    pub(crate) fn supply(&self, ordinal: Ordinal, data: Result<HeapBuf>) {
        self.tell(|driver| put_back::supply(&mut driver.state, ordinal, data));
    }
}
