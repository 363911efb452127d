//! The commonest cases, each as a call that does all of its work or none, and answers in registers.
//!
//! The general calls return wide values. Copying one just after it was written makes the processor wait
//! for every earlier store, and the store to a peer's ring takes a trip between cores.
#![allow(unsafe_code)]

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::clock::Stamp;
use rucx_uct::{Line, RemoteAddress, Span};

use super::Core;
use super::active::{Parked, SHORT_MESSAGE};
use super::block::Block;
use super::buffer::Buffer;
use super::calls::Entered;
use super::credit::{Need, OVERHEAD};
use super::key::RemoteKey;
use super::memory::Atomic;
use super::request::{Job, Request, Stage};
use super::service::Urgency;
use super::shorts::Sighting;
use super::types::{AmDelivery, AmId, Cookie, EndpointId, Label, RequestId, SendMode, Tag, TagMask};
use super::wire::{AmLabel, MAX_AM_HEADER, Message, Word};
use crate::select::{Operation, Protocol};

/// A cookie, and the tag and length that its request ended with.
type Success = (Cookie, Tag, usize);

/// What [`Entered::next_short_message`] has copied out.
#[non_exhaustive]
pub struct ShortMessage {
    /// Which handler it is for.
    pub id: AmId,
    /// The bytes of its header.
    pub header_len: usize,
    /// The bytes of its data.
    pub data_len: usize,
    /// The line to summon once the program has heard of it.
    pub answer_line: Option<Line>,
    /// Whether no event was waiting behind it.
    pub is_last: bool,
}

impl Core {
    /// Whether a progress call would do nothing but look for messages in one interface.
    #[inline(always)]
    fn is_unoccupied(&self) -> bool {
        self.requests.is_empty() && self.busy.is_empty() && self.receiving.polled(1).is_none()
    }

    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    unsafe fn send_short(
        &mut self,
        ep: EndpointId,
        (kind, word): (u8, u64),
        data: Span,
        send_longer: impl FnOnce(&mut Core) -> Option<()>,
    ) -> Option<()> {
        let endpoint = self.endpoints.get_mut(ep)?;
        let peer = self.peers.get_mut(endpoint.peer).filter(|peer| peer.outbox.is_clear && !self.armed)?;
        let Some(lane) =
            peer.link.as_ref().filter(|link| data.len() < link.short_below).map(|link| link.messages)
        else {
            return send_longer(self);
        };
        let credit_left = peer.credit.available.checked_sub(data.len() + OVERHEAD)?;
        // SAFETY: the caller's promise.
        unsafe { self.ifaces[lane.iface.index()].send_short(lane.ep, kind, word, data) }.then(|| {
            peer.credit.available = credit_left;
            peer.sent += 1;
            endpoint.sent[Protocol::Inline as usize].add(data.len());
        })
    }

    /// # Safety
    /// `data` must be readable.
    #[inline(never)]
    unsafe fn send_longer(&mut self, ep: EndpointId, tag: Tag, data: Span) -> Option<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send_whole(ep, Message::Eager { tag }, Operation::Tag, &[], data) }
    }

    /// # Safety
    /// `data` must be readable.
    #[inline(never)]
    unsafe fn send_active(
        &mut self,
        ep: EndpointId,
        id: AmId,
        delivery: AmDelivery,
        header: &[u8],
        data: Span,
    ) -> Option<()> {
        let label = AmLabel { id, header_len: header.len() as u16, reply: None };
        let table = super::active::operation(delivery, true);
        // SAFETY: the caller's promise.
        unsafe { self.send_whole(ep, Message::Active { label }, table, header, data) }
    }

    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    unsafe fn send_whole(
        &mut self,
        ep: EndpointId,
        message: Message,
        table: Operation,
        prefix: &[u8],
        data: Span,
    ) -> Option<()> {
        let endpoint = self.endpoints.get_mut(ep)?;
        let peer = self.peers.get_mut(endpoint.peer).filter(|peer| peer.outbox.is_clear && !self.armed)?;
        let (link, total) = (peer.link.as_ref()?, data.len().checked_add(prefix.len())?);
        let credit_left = peer.credit.available.checked_sub(total.checked_add(OVERHEAD)?)?;
        let protocol = link.tables.protocol(table, total);
        let iface = &mut self.ifaces[link.messages.iface.index()];
        // SAFETY: the caller's promise.
        unsafe { iface.send_whole(link.messages.ep, &message.header(), prefix, data, protocol.method()?) }
            .then(|| {
                peer.credit.available = credit_left;
                peer.sent += u64::from(rucx_ucs::clock::COUNTING);
                endpoint.sent[protocol as usize].add(data.len());
            })
    }
}

impl Core {
    /// Adds a send to a burst that the transport is holding back.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    unsafe fn gather(
        &mut self,
        ep: EndpointId,
        (kind, word): (u8, u64),
        (table, job): (Operation, impl FnOnce() -> Job),
        data: Span,
        cookie: Cookie,
    ) -> Option<RequestId> {
        let (since, endpoint) = (Stamp::reused()?, self.endpoints.get_mut(ep)?);
        let peer =
            self.peers.get_mut(endpoint.peer).filter(|peer| peer.outbox.is_gathering() && !self.armed)?;
        let link =
            peer.link.as_ref().filter(|link| link.tables.protocol(table, data.len()) == Protocol::Copy)?;
        let credit_left = peer.credit.available.checked_sub(data.len().checked_add(OVERHEAD)?)?;
        if !self.completed.has_room(self.requests.len() + 1) {
            return None;
        }
        let (lane, iface) = (link.messages, &mut self.ifaces[link.messages.iface.index()]);
        let (id, request) = self.requests.reuse_if(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |id| {
                unsafe { iface.gather(lane.ep, kind, word, data) }
                    .map(|at| peer.outbox.hold(at, id))
                    .is_some()
            },
        )?;
        // SAFETY: the transport has its copy, so the buffer only tells the send's length.
        request.renew(cookie, unsafe { Buffer::host_sink(data) }, job(), Stage::Held, since);
        (request.peer, request.endpoint, request.done) = (endpoint.peer, ep, data.len());
        peer.credit.available = credit_left;
        peer.sent += u64::from(rucx_ucs::clock::COUNTING);
        endpoint.sent[Protocol::Copy as usize].add(data.len());
        self.wind_alarm(Urgency::Soon);
        Some(id)
    }
}

impl Request {
    /// Fills in a recycled request, which owns nothing.
    #[inline(always)]
    fn renew(&mut self, cookie: Cookie, buffer: Buffer, job: Job, stage: Stage, since: Stamp) {
        (self.cookie, self.since, self.end, self.stage) = (cookie, since, buffer.len(), stage);
        mem::forget((mem::replace(&mut self.buffer, buffer), mem::replace(&mut self.job, job)));
    }
}

impl Entered<'_> {
    /// [`Entered::tag_send`], if it joins a burst that the transport is holding back. `None` if nothing was done.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn try_gather_tagged(
        &self,
        ep: EndpointId,
        tag: Tag,
        data: Span,
        cookie: Cookie,
    ) -> Option<RequestId> {
        let job = || Job::TagSend { tag, mode: SendMode::Standard };
        self.try_look(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |core| unsafe {
                core.gather(ep, (Message::eager_kind(), tag.0), (Operation::Tag, job), data, cookie)
            },
        )
    }

    /// The same for [`Entered::am_send`] with no header and no reply endpoint.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn try_gather_active(
        &self,
        ep: EndpointId,
        id: AmId,
        data: Span,
        delivery: AmDelivery,
        cookie: Cookie,
    ) -> Option<RequestId> {
        let (label, table) =
            (AmLabel { id, header_len: 0, reply: None }, super::active::operation(delivery, true));
        let job = || Job::AmSend { label, delivery, header: Block::default() };
        self.try_look(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |core| unsafe {
                core.gather(ep, (Message::active_kind(), label.encode()), (table, job), data, cookie)
            },
        )
    }

    /// [`Entered::tag_send`], if it can end at once. False if nothing was done.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn try_tag_send(&self, ep: EndpointId, tag: Tag, data: Span) -> bool {
        let sent = self.try_look(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |core| unsafe {
                core.send_short(ep, (Message::eager_kind(), tag.0), data, |core| {
                    core.send_longer(ep, tag, data)
                })
            },
        );
        sent.is_some()
    }

    /// [`Entered::labelled_send`], if it can end at once. False if nothing was done.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline]
    pub unsafe fn try_labelled_send(&self, ep: EndpointId, label: Label, data: Span) -> bool {
        // SAFETY: the caller's promise.
        let sent =
            self.try_look(|core| unsafe { core.send_whole(ep, label.eager(), Operation::Tag, &[], data) });
        sent.is_some()
    }

    /// [`Entered::am_send`] with no reply endpoint, if it can end at once. False if nothing was done.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn try_am_send(
        &self,
        ep: EndpointId,
        id: AmId,
        header: &[u8],
        data: Span,
        delivery: AmDelivery,
    ) -> bool {
        let label = AmLabel { id, header_len: 0, reply: None };
        if header.len() > MAX_AM_HEADER {
            return false;
        }
        let sent = self.try_look(
            #[inline(always)]
            |core| {
                // SAFETY: the caller's promise.
                let send = move |core: &mut Core| unsafe { core.send_active(ep, id, delivery, header, data) };
                if !header.is_empty() || delivery == AmDelivery::Announced {
                    return send(core);
                }
                // SAFETY: as above.
                unsafe { core.send_short(ep, (Message::active_kind(), label.encode()), data, send) }
            },
        );
        sent.is_some()
    }

    /// [`Entered::put`], if it is a copy into memory that is mapped here. False if nothing was done.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn try_put(&self, ep: EndpointId, data: Span, to: RemoteAddress, key: &RemoteKey) -> bool {
        let copied = self.try_look(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |core| unsafe { core.put_mapped(ep, data, to, key) },
        );
        copied.is_some()
    }

    /// [`Entered::atomic`], if the memory is mapped here. Gives the old value, or `None` if nothing was done.
    /// `atomic` is called only where no memory can be a GPU's.
    #[inline(always)]
    pub fn try_atomic(
        &self,
        ep: EndpointId,
        atomic: impl FnOnce() -> Option<Atomic>,
        at: RemoteAddress,
        key: &RemoteKey,
    ) -> Option<u64> {
        let atomic = (!rucx_uct::gpu::may_be_loaded()).then(atomic)??;
        self.try_look(
            #[inline(always)]
            |core| core.atomic_mapped(ep, atomic, at, key),
        )
    }

    /// [`Entered::tag_recv`], if no message is waiting and nothing has to be made for it. `None` if nothing was done.
    ///
    /// # Safety
    /// As for `tag_recv`.
    #[inline(always)]
    pub unsafe fn try_post_receive(
        &self,
        tag: Tag,
        mask: TagMask,
        into: Span,
        cookie: Cookie,
    ) -> Option<RequestId> {
        let since = Stamp::reused()?;
        self.try_look(
            #[inline(always)]
            |core| {
                if !(core.unexpected.is_empty() && core.completed.has_room(core.requests.len() + 1)) {
                    return None;
                }
                let (id, request) = core.requests.reuse_if(
                    #[inline(always)]
                    |id| core.posted.try_add(tag, mask, id),
                )?;
                // SAFETY: the caller's promise.
                let buffer = unsafe { Buffer::host_sink(into) };
                request.renew(cookie, buffer, Job::TagReceive { tag, mask, length: 0 }, Stage::Posted, since);
                (request.peer, request.endpoint, request.done) = Default::default();
                Some(id)
            },
        )
    }

    /// Whether the last progress call left a burst of messages for [`Entered::try_receive`] to find.
    #[inline(always)]
    pub fn is_behind(&self) -> bool {
        self.worker.pulse.is_behind.load(Relaxed)
    }

    /// [`Entered::tag_recv`], if its message is short and is the next to arrive, within so many `looks`. Gives the
    /// message's tag and length, or `None` if nothing was received.
    ///
    /// # Safety
    /// `into` must be writable.
    #[inline(always)]
    pub unsafe fn try_receive(
        &self,
        tag: Tag,
        mask: TagMask,
        into: Span,
        looks: u32,
    ) -> Option<(Tag, usize)> {
        self.try_look(
            #[inline(always)]
            |core| {
                // With other work waiting, only progress may spin.
                let looks = if core.is_unoccupied() { looks } else { 1 };
                for _ in 0..looks {
                    // SAFETY: the caller's promise.
                    match unsafe { core.look_for(tag, mask, into) } {
                        Sighting::Received(tag, length) => return Some((tag, length)),
                        Sighting::NothingYet => {}
                        Sighting::Unclear => break,
                    }
                }
                None
            },
        )
    }

    /// [`Entered::next_event`], if that is an active message of at most [`SHORT_MESSAGE`] bytes that wants no reply.
    /// Its header and data are copied out.
    #[inline(always)]
    pub fn next_short_message(
        &self,
        header: &mut [u8; SHORT_MESSAGE],
        data: &mut [u8; SHORT_MESSAGE],
    ) -> Option<ShortMessage> {
        self.look(
            #[inline(always)]
            |core| {
                let (Some(&Parked::Short(peer, id, at, ref bytes)), true) =
                    (core.events.front(), core.completed.is_empty())
                else {
                    return None;
                };
                let (all, at) = (bytes.bytes().span(), usize::from(at));
                // SAFETY: all three are arrays.
                let (header_len, data_len) = unsafe {
                    (Span::of_mut(header).copy_from(all.take(at)), Span::of_mut(data).copy_from(all.skip(at)))
                };
                mem::forget(core.events.pop_front());
                core.release(peer, all.len(), Need::Must);
                let (answer_line, is_last) = (core.lookout.answer_line.take(), core.events.is_empty());
                Some(ShortMessage { id, header_len, data_len, answer_line, is_last })
            },
        )?
    }

    /// [`Entered::next_event`], if that is a success with nothing to unpack.
    #[inline(always)]
    pub fn next_success(&self) -> Option<Success> {
        self.look(
            #[inline(always)]
            |core| core.completed.pop_success(),
        )?
    }

    /// [`Entered::progress`], and then [`Entered::next_success`] if that is the only event waiting.
    /// With it comes the line to summon once the program has heard of it.
    #[inline(always)]
    pub fn progress_to_success(&self) -> (usize, Option<(Success, Option<Line>)>) {
        let progressed = self.look(
            #[inline(always)]
            |core| match core.progress() {
                0 => (0, None),
                work if core.waiting_events() == 1 => (
                    work,
                    core.completed.pop_success().map(|success| (success, core.lookout.answer_line.take())),
                ),
                work => (work, None),
            },
        );
        progressed.unwrap_or((0, None))
    }

    /// Whether [`Entered::next_event`] may have anything to give.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.look(|core| core.waiting_events() > 0).unwrap_or(false)
    }
}
