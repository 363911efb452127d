//! Tagged and active messages, and streams.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::Span;

use super::entered::Entered;
use crate::datatype::{Data, HeapBuf, Plain};
use crate::ops::am::{self, Announced};
use crate::ops::tag::Began;
use crate::ops::{send, tag};
use crate::proto::eager;
use crate::types::*;
use crate::wire::{AmLabel, Message, Word};
use crate::worker::Driver;

#[expect(clippy::missing_safety_doc, reason = "it is the same for all, and stands on the type")]
impl Entered<'_> {
    #[inline(always)]
    unsafe fn send_inline(&self, ep: EndpointId, (kind, word): (u8, u64), data: Span) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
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
        unsafe { self.labelled_send(ep, tag.into(), data, mode, user_data) }
    }

    /// Sends a message that may lack a tag, and may carry remote data.
    #[inline(always)]
    pub unsafe fn labelled_send(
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
                _ => self.send_piecewise(
                    ep,
                    data,
                    |tuning, len| tuning.keeps_eager(len, mode == SendMode::Buffered),
                    user_data,
                    #[inline(always)]
                    move |state, buffer, user_data| {
                        send::tagged(&mut state.cx, ep, label, mode, buffer, user_data)
                    },
                ),
            }
        }
    }

    /// Posts a receive, if no waiting message fits it.
    #[inline(always)]
    pub unsafe fn try_post(
        &self,
        tag: Tag,
        mask: TagMask,
        into: Span,
        user_data: UserData,
    ) -> Option<RequestId> {
        // SAFETY: the caller's promise.
        unsafe {
            self.first_step(
                into,
                #[inline(always)]
                |driver, _| tag::post(&mut driver.state, (tag, mask), Plain::new(into), user_data),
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
            if let Data::Bytes(span) = into
                && let Some(began) = self.first_step(
                    span,
                    #[inline(always)]
                    |driver, _| {
                        let began = tag::begin(&mut driver.state, (tag, mask), Plain::new(span), user_data);
                        if let Some(Began::Received(_)) = began {
                            driver.settle();
                            driver.wakeup.wake_if_armed();
                        }
                        began
                    },
                )
            {
                return Ok(match began {
                    Began::Posted(id) => Started::Pending(id),
                    Began::Received(success) => Started::Done(success.into()),
                });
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
                _ => self.send_piecewise(
                    ep,
                    data,
                    |tuning, len| match options.delivery {
                        AmDelivery::ByCost => tuning.keeps_eager(len.saturating_add(header.len()), false),
                        delivery => delivery == AmDelivery::Whole,
                    },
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
            self.send_piecewise(
                ep,
                data,
                |_, _| false,
                user_data,
                |state, buffer, user_data| send::stream(&mut state.cx, ep, buffer, user_data),
            )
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
}

#[cfg(test)]
mod tests {
    use rucx_ucs::config::Config;

    use super::*;
    use crate::datatype::Memh;
    use crate::raw::{Context, Worker};

    #[test]
    fn a_posted_receive_keeps_its_memory_handle() {
        let mut config = Config::defaults(&crate::settings::schema());
        config.set("TLS", "self").unwrap();
        let (context, mut room) = (Context::new(config, None).unwrap(), [0; 8]);
        // SAFETY: only this thread uses it.
        let worker = unsafe { Worker::new(&context, ThreadMode::Single, None) }.unwrap();
        let (span, entered) = (Span::of_mut(&mut room), worker.enter());
        let memh = Memh::new(span, Vec::new(), false);
        // The first has to make room for itself, which the second then finds.
        for _ in 0..2 {
            // SAFETY: `room` outlives the worker.
            let started =
                unsafe { entered.tag_recv(Tag(1), TagMask::ALL, Data::Registered(span, &memh), UserData(0)) };
            let Ok(Started::Pending(id)) = started else { panic!("{started:?}") };
            let has_memh = entered.with_state(|driver| {
                driver.state.with_open(id).requests.get(id).is_some_and(|it| it.buffer.memh().is_some())
            });
            assert_eq!(has_memh, Some(true));
            assert!(entered.cancel(id).is_some());
        }
    }
}
