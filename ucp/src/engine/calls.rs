//! A worker's operations. Each takes the lock for itself, and runs the caller's code only outside it.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rucx_ucs::sync::ReentrantMutexGuard;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{RemoteAddress, Span};

use super::Core;
use super::active::Charge;
use super::address::Address;
use super::array::Array;
use super::block::Block;
use super::buffer::{Buffer, Data};
use super::completions::Completion;
use super::context::inherited;
use super::key::RemoteKey;
use super::labelled::Departure;
use super::memory::{Access, Atomic};
use super::notice::Notice;
use super::request::Owner;
use super::source::Source;
use super::types::*;
use super::wireup::listener::ConnectionRequest;
use super::worker::{Shared, sleep_on};
use crate::select::Table;

/// The right to use a worker.
///
/// The memory given to an operation must stay valid, and otherwise unused, until the operation has
/// ended: until its call returns anything but [`Issued::Pending`], or its completion is taken. That is
/// the safety condition of each unsafe method here.
pub struct Entered<'a> {
    pub(super) worker: &'a Shared,
    _turn: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Completion {
    #[inline(always)]
    fn finish(self) -> (Cookie, Outcome) {
        let Completion { cookie, mut outcome, extra, .. } = self;
        if let Some(extra) = extra {
            extra.finish(&mut outcome);
        }
        (cookie, outcome)
    }
}

#[expect(clippy::missing_safety_doc, reason = "it is the same for all, and stands on the type")]
impl<'a> Entered<'a> {
    #[inline(always)]
    pub(super) fn new(worker: &'a Shared, turn: Option<ReentrantMutexGuard<'a, ()>>) -> Entered<'a> {
        Entered { worker, _turn: turn }
    }

    /// `None` in a forked child.
    #[inline(always)]
    pub(super) fn look<T>(&self, call: impl FnOnce(&mut Core) -> T) -> Option<T> {
        // SAFETY: threads take turns, by the mutex or by the promise made to `Worker::new`; and `call` runs
        // none of the caller's code, so it cannot come back here.
        let mut core = unsafe { self.worker.core.own() }?;
        let value = call(&mut core);
        core.leave();
        Some(value)
    }

    /// [`Entered::look`] for a shortcut, which does nothing while the service thread is inside, or if its buffer
    /// may be a GPU's.
    #[inline(always)]
    pub(super) fn try_look<T>(&self, call: impl FnOnce(&mut Core) -> Option<T>) -> Option<T> {
        if rucx_uct::gpu::may_be_loaded() {
            return None;
        }
        // SAFETY: as in `look`.
        let mut core = unsafe { self.worker.core.try_own() }?;
        let value = call(&mut core);
        core.leave();
        value
    }

    /// For a call that may leave work for a thread that is asleep.
    #[inline(always)]
    pub(crate) fn act<T>(&self, call: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        let result = self.look(
            #[inline(always)]
            |core| {
                let result = call(core);
                core.wake_sleeper();
                result
            },
        );
        result.unwrap_or_else(|| Err(inherited()))
    }

    #[inline(always)]
    unsafe fn send(
        &self,
        data: Data<'_>,
        call: impl FnOnce(&mut Core, &mut Source<'_>) -> Result<Issued>,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        let mut source = unsafe { Source::new(super::shim::plain(data)) }?;
        self.act(
            #[inline(always)]
            |core| call(core, &mut source),
        )
    }

    #[inline(always)]
    unsafe fn receive(
        &self,
        into: Data<'_>,
        call: impl FnOnce(&mut Core, &mut Buffer) -> Result<Issued>,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        let mut buffer = unsafe { Buffer::sink(super::shim::plain(into)) }?;
        let mut issued = self.act(
            #[inline(always)]
            |core| call(core, &mut buffer),
        );
        if let Ok(Issued::Done(outcome)) = &mut issued {
            outcome.ordinal = self.ordinal_taken_at_once();
        }
        if let (Ok(Issued::Done(outcome)), Some(extra)) = (&mut issued, buffer.extra) {
            extra.finish(outcome);
        }
        issued
    }

    /// Moves what data it can. Non-zero if anything happened, or an event is waiting.
    #[inline(always)]
    pub fn old_progress(&self) -> usize {
        self.look(Core::progress).unwrap_or(0)
    }

    /// The next thing to act on. Completions come first.
    #[inline(always)]
    pub fn old_next_event(&self) -> Option<Event> {
        let (completion, others) = self.look(|core| (core.completed.pop(), !core.events.is_empty()))?;
        match completion.map(Completion::finish) {
            Some((cookie, outcome)) => Some(Event::Completed(cookie, outcome)),
            None if others => self.look(Core::next_parked)?.or_else(super::gpu::close_idle_mappings),
            None => None,
        }
    }

    /// Gives a message's room back to its sender.
    #[inline]
    pub(crate) fn old_discharge(&self, charge: Charge) {
        self.look(|core| core.discharge(charge));
    }

    /// Prepares to sleep on the worker's descriptor.
    pub fn arm(&self) -> Result<Armed> {
        self.look(Core::arm).ok_or_else(inherited)
    }

    /// Gives queued data a bounded time to leave, then cancels every operation and closes every connection.
    pub fn shut_down(&self) {
        self.look(Core::shut_down);
    }

    /// Makes an endpoint. It can be used at once, and connects when it first is.
    pub fn connect(&self, to: &Address, options: EndpointOptions) -> Result<EndpointId> {
        self.act(|core| core.connect(to, options))
    }

    /// Starts to accept clients, and says at which address.
    pub fn listen(&self, at: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.act(|core| core.listen(at))
    }

    /// Closes a listener, and rejects the clients that have not been handed over.
    pub fn stop_listening(&self, listener: ListenerId) {
        self.look(|core| core.stop_listening(listener));
    }

    /// Makes an endpoint to whichever worker accepts it at `at`.
    pub fn connect_to_listener(&self, at: SocketAddr, options: EndpointOptions) -> Result<EndpointId> {
        self.act(|core| core.call_listener(at, options))
    }

    /// Makes an endpoint to a client, which may have come to another worker's listener.
    pub fn accept(&self, request: ConnectionRequest, options: EndpointOptions) -> Result<EndpointId> {
        self.act(|core| core.accept_client(request, options))
    }

    /// Has two endpoints of a worker to itself each face the other.
    pub fn face(&self, one: EndpointId, other: EndpointId) {
        self.look(|core| core.face(one, other));
    }

    /// Changes [`EndpointOptions::handles_errors`].
    pub fn set_handles_errors(&self, ep: EndpointId, handles: bool) {
        self.look(|core| core.set_handles_errors(ep, handles));
    }

    /// Closes an endpoint, whose id is void on return. A flushing close succeeds only once all that it was
    /// given has been sent; it gives up on a peer that has had no room for `UCX_LINGER`.
    pub fn close(&self, ep: EndpointId, mode: CloseMode, cookie: Cookie) -> Result<Issued> {
        self.act(|core| core.close(ep, mode, cookie))
    }

    /// The endpoint as it is now.
    pub fn endpoint_info(&self, ep: EndpointId) -> Result<EndpointInfo> {
        self.look(|core| core.endpoint_info(ep)).unwrap_or_else(|| Err(inherited()))
    }

    /// The endpoint's lanes and its protocol tables, one for each operation. Until it has connected they are a forecast,
    /// and there are none before a listener has answered.
    pub fn protocols(&self, ep: EndpointId) -> Result<(Vec<Resource>, Vec<Table>)> {
        self.act(|core| core.forecast(ep)).map(|(lanes, tables)| (lanes, tables.all().cloned().collect()))
    }

    /// Connects an endpoint, and waits for that for up to `UCX_CONNECT_TIMEOUT`.
    pub fn await_connection(&self, ep: EndpointId) -> Result<()> {
        let mut deadline = None;
        while !self.act(|core| core.is_connected(ep))? {
            let now = Instant::now();
            if now > *deadline.get_or_insert(now + self.worker.context.0.tuning.connect_timeout) {
                return Err(Status::TimedOut.because("the peer has not answered within UCX_CONNECT_TIMEOUT"));
            }
            if self.look(|core| core.do_chores() + core.advance()) == Some(0) {
                sleep_on(&[&self.worker.poller], Some(Duration::from_millis(1)));
            }
        }
        Ok(())
    }

    /// Sends a tagged message.
    #[inline(always)]
    pub unsafe fn old_tag_send(
        &self,
        ep: EndpointId,
        tag: Tag,
        data: Data<'_>,
        mode: SendMode,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe {
            self.send(
                data,
                #[inline(always)]
                |core, source| core.tag_send(ep, tag, source, mode, cookie),
            )
        }
    }

    /// Receives the first message, from any peer, whose tag equals `tag` in the bits of `mask`.
    #[inline(always)]
    pub unsafe fn tag_recv(&self, tag: Tag, mask: TagMask, into: Data<'_>, cookie: Cookie) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe {
            self.receive(
                into,
                #[inline(always)]
                |core, buffer| core.tag_recv(tag, mask, buffer, cookie),
            )
        }
    }

    /// Sends a message that may lack a tag, and may carry remote data.
    pub unsafe fn old_labelled_send(
        &self,
        ep: EndpointId,
        label: Label,
        data: Data<'_>,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe {
            self.send(data, |core, source| core.labelled_send(ep, label, Departure::ByCost, source, cookie))
        }
    }

    /// The same, as [`SendMode::Buffered`].
    pub unsafe fn old_eager_send(
        &self,
        ep: EndpointId,
        label: Label,
        data: Data<'_>,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe {
            self.send(data, |core, source| core.labelled_send(ep, label, Departure::Eager, source, cookie))
        }
    }

    /// Receives the first message, from any peer, that has no tag.
    pub unsafe fn untagged_recv(&self, into: Data<'_>, cookie: Cookie) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(into, |core, buffer| core.untagged_recv(buffer, cookie)) }
    }

    /// Looks for a message that has arrived. With `claim`, no receive will match it.
    #[inline]
    pub fn tag_probe(&self, tag: Tag, mask: TagMask, claim: bool) -> Option<Probed> {
        self.look(|core| core.tag_probe(tag, mask, claim))?
    }

    /// Receives a message that a probe has claimed.
    pub unsafe fn tag_recv_claimed(
        &self,
        message: MessageId,
        into: Data<'_>,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(into, |core, buffer| core.receive_arrived(message, buffer, cookie)) }
    }

    /// Ends a receive that is unmatched, or a send that has not begun, and gives its completion. An
    /// announced send is withdrawn if it is still unmatched, and its event says which it was.
    pub fn cancel(&self, request: RequestId) -> Option<(Cookie, Outcome)> {
        self.act(|core| Ok(core.cancel(request))).ok()?.map(Completion::finish)
    }

    /// Says that nobody will look at how a request ends. A flush that succeeds then leaves its buffer free, and its failure
    /// goes to its endpoint's next flush or close and to the worker's next flush. Its event still comes.
    pub fn disown(&self, request: RequestId) {
        self.look(|core| core.disown(request, Owner::Nobody));
    }

    /// The same, for a request whose buffer lasts until its event is taken even if the process exits. It is then
    /// still sent.
    pub fn disown_with_buffer(&self, request: RequestId) {
        self.look(|core| core.disown(request, Owner::Library));
    }

    /// The same, for one that the program is told has completed. Closing its endpoint does not cancel it.
    pub fn disown_as_sent(&self, request: RequestId) {
        self.look(|core| core.disown(request, Owner::Promised));
    }

    /// Hands back the failure of an operation, on `ep` if it had one, that nobody has looked at.
    pub fn report_later(&self, ep: EndpointId, error: Error) {
        self.look(|core| core.keep_fault(ep, error));
    }

    /// Sends an active message. `header` is free on return.
    #[inline(always)]
    pub unsafe fn old_am_send(
        &self,
        ep: EndpointId,
        id: AmId,
        header: &[u8],
        data: Data<'_>,
        options: AmOptions,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe {
            self.send(
                data,
                #[inline(always)]
                |core, source| core.am_send(ep, id, header, source, options, cookie),
            )
        }
    }

    /// Receives an active message's announced data.
    pub unsafe fn am_fetch(&self, body: Announced, into: Data<'_>, cookie: Cookie) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(into, |core, buffer| core.am_fetch(body, buffer, cookie)) }
    }

    /// Ends the send of announced data without it, as a failure if there is a `status`.
    pub fn am_decline(&self, body: Announced, status: Option<Status>) {
        self.look(|core| core.am_decline(body, status));
    }

    /// Appends to the endpoint's stream.
    pub unsafe fn old_stream_send(&self, ep: EndpointId, data: Data<'_>, cookie: Cookie) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe { self.send(data, |core, source| core.stream_send(ep, source, cookie)) }
    }

    /// Receives a multiple of `granule` bytes of the endpoint's stream, or as many as there is room for.
    pub unsafe fn stream_recv(
        &self,
        ep: EndpointId,
        into: Data<'_>,
        granule: usize,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(into, |core, buffer| core.stream_recv(ep, buffer, granule, cookie)) }
    }

    /// The next bytes of the endpoint's stream, if any have come. An error once no more will.
    pub fn stream_take(&self, ep: EndpointId) -> Result<Option<Block>> {
        self.act(|core| core.stream_take(ep))
    }

    /// An endpoint on whose stream bytes have come since it was last given.
    pub fn stream_ready(&self) -> Option<EndpointId> {
        self.look(Core::stream_ready)?
    }

    /// Writes to a peer's region. It ends when `data` is free; a flush says that it has arrived.
    #[inline(always)]
    pub unsafe fn old_put(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        to: RemoteAddress,
        key: &RemoteKey,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe {
            self.send(
                data,
                #[inline(always)]
                |core, source| core.put(ep, source, to, key, cookie),
            )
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
        cookie: Cookie,
    ) -> Result<Issued> {
        let notice = |length| Notice { length, access: Access::REMOTE_WRITE, data: Some(remote) };
        // SAFETY: the caller's promise.
        unsafe {
            self.send(data, |core, source| core.notify(ep, source, to, key, notice(source.len()), cookie))
        }
    }

    /// Gives the peer an [`Event::Accessed`] once the one-sided operations started so far have taken effect.
    pub fn give_notice(
        &self,
        ep: EndpointId,
        at: RemoteAddress,
        key: &RemoteKey,
        length: usize,
        access: Access,
        cookie: Cookie,
    ) -> Result<Issued> {
        let notice = Notice { length, access, data: None };
        // SAFETY: there is no buffer.
        unsafe {
            self.send(Data::Bytes(Span::EMPTY), |core, source| {
                core.notify(ep, source, at, key, notice, cookie)
            })
        }
    }

    /// Reads from a peer's region.
    #[inline(always)]
    pub unsafe fn get(
        &self,
        ep: EndpointId,
        into: Data<'_>,
        from: RemoteAddress,
        key: &RemoteKey,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe {
            self.receive(
                into,
                #[inline(always)]
                |core, buffer| core.get(ep, buffer, from, key, cookie),
            )
        }
    }

    /// Updates a word of a peer's region, and stores its old value at `old`.
    #[inline(always)]
    pub unsafe fn old_atomic(
        &self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
        old: Option<*mut u8>,
        cookie: Cookie,
    ) -> Result<Issued> {
        let old = Data::Bytes(old.map_or(Span::EMPTY, |old| Span::new(old, atomic.width.bytes())));
        // SAFETY: the caller's promise.
        unsafe {
            self.receive(
                old,
                #[inline(always)]
                |core, old| core.atomic(ep, atomic, at, key, old, cookie),
            )
        }
    }

    /// Updates each element of an array in a peer's region, and stores the old values unless `old` is empty.
    /// `inputs` has the operands and then the compare values, as far as the operation takes them.
    pub unsafe fn array_atomic(
        &self,
        ep: EndpointId,
        (array, inputs): (Array, Block),
        at: RemoteAddress,
        key: &RemoteKey,
        old: Data<'_>,
        cookie: Cookie,
    ) -> Result<Issued> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(old, |core, old| core.array_atomic(ep, (array, inputs), at, key, old, cookie)) }
    }

    /// Where a peer's address lies in this process, for as long as `key` exists. To map it, an endpoint
    /// to this host first connects. For a region of device memory it is a device's address.
    pub fn key_pointer(&self, ep: EndpointId, key: &RemoteKey, at: RemoteAddress) -> Result<*mut u8> {
        if self.act(|core| Ok(core.may_share_memory(core.endpoint(ep)?.peer)))? {
            self.await_connection(ep)?;
        }
        self.act(|core| core.key_pointer(ep, key, at))
    }

    /// Whether an operation through `key` would end within its call. The endpoint starts to connect if it has not.
    pub fn is_mapped(&self, ep: EndpointId, key: &RemoteKey) -> Result<bool> {
        self.act(|core| core.is_mapped_now(ep, key))
    }

    /// Has each endpoint's earlier operations take effect, and its gets and atomics end, before its later ones start.
    #[inline]
    pub fn fence(&self) {
        self.look(Core::fence);
    }

    /// Ends when the operations started so far on an endpoint, or on all, have taken effect. It passes a send that only
    /// the peer's program can move on; of one that has been [disowned](Entered::disown) it keeps a copy.
    pub fn flush(&self, ep: Option<EndpointId>, cookie: Cookie) -> Result<Issued> {
        self.act(|core| match ep {
            Some(ep) => core.flush_endpoint(ep, cookie),
            None => core.flush_worker(cookie),
        })
    }
}
