//! Sends that leave within the call, or join a burst.

use rucx_ucs::clock::Stamp;
use rucx_uct::Span;

use crate::engine::block::Block;
use crate::engine::buffer::Buffer;
use crate::engine::calls::Entered;
use crate::engine::credit::OVERHEAD;
use crate::engine::request::{Job, Stage};
use crate::engine::service::Urgency;
use crate::engine::types::{AmDelivery, AmId, Cookie, EndpointId, Label, RequestId, SendMode, Tag};
use crate::engine::wire::{AmLabel, MAX_AM_HEADER, Message, Word};
use crate::engine::{Core, active};
use crate::select::{Operation, Protocol};

impl Core {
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
        let table = active::operation(delivery, true);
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
                peer.sent += 1;
                endpoint.sent[protocol as usize].add(data.len());
            })
    }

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
            |id| {
                // SAFETY: the caller's promise.
                let ticket = unsafe { iface.gather(lane.ep, kind, word, data) };
                ticket.map(|ticket| peer.outbox.hold(ticket, id)).is_some()
            },
        )?;
        // SAFETY: the transport has its copy, so the buffer only tells the send's length.
        request.renew(cookie, unsafe { Buffer::host_sink(data) }, job(), Stage::Held, since);
        (request.peer, request.endpoint, request.done) = (endpoint.peer, ep, data.len());
        peer.credit.available = credit_left;
        peer.sent += 1;
        endpoint.sent[Protocol::Copy as usize].add(data.len());
        self.wind_alarm(Urgency::Soon);
        Some(id)
    }
}

impl Entered<'_> {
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
        let (label, table) = (AmLabel { id, header_len: 0, reply: None }, active::operation(delivery, true));
        let job = || Job::AmSend { label, delivery, header: Block::default() };
        self.try_look(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |core| unsafe {
                core.gather(ep, (Message::active_kind(), label.encode()), (table, job), data, cookie)
            },
        )
    }
}
