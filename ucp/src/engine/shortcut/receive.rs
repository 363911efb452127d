//! Receives that need no search, and the events that need no unpacking.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::clock::Stamp;
use rucx_uct::{Line, Short, Span};

use crate::engine::Core;
use crate::engine::active::{Parked, SHORT_MESSAGE};
use crate::engine::buffer::{Buffer, Bytes};
use crate::engine::calls::Entered;
use crate::engine::credit::Need;
use crate::engine::request::{Job, Stage};
use crate::engine::shorts::Sighting;
use crate::engine::types::{AmId, Cookie, RequestId, Tag, TagMask};

/// A cookie, and the tag and length that its request ended with.
type Success = (Cookie, Tag, usize);

/// What [`Entered::next_short_message`] or [`Entered::try_short_message`] has copied out.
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
    /// Whether nothing seems to be waiting behind it.
    pub is_last: bool,
}

/// Copies the first `at` bytes to `header` and the rest to `data`, and says how many each has.
#[inline(always)]
fn split(all: Bytes<'_>, at: usize, header: &mut [u8], data: &mut [u8]) -> (usize, usize) {
    // SAFETY: the slices are writable, and `Bytes` readable.
    unsafe {
        (
            Span::of_mut(header).copy_from(all.take(at).span()),
            Span::of_mut(data).copy_from(all.skip(at).span()),
        )
    }
}

impl Core {
    /// Whether a progress call would do nothing but look for messages in one interface.
    #[inline(always)]
    fn is_unoccupied(&self) -> bool {
        self.requests.is_empty() && self.busy.is_empty() && self.receiving.polled(1).is_none()
    }

    /// Whether a look for an active message can take the place of a progress call.
    #[inline(always)]
    fn awaits_only_active(&self) -> bool {
        self.is_unoccupied()
            && self.waiting_events() == 0
            && !(self.armed | self.watchful | self.pulse.attention.load(Relaxed))
            && self.receiving.raised().is_none()
            && self.devices.is_idle()
    }
}

impl Entered<'_> {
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
                let (header_len, data_len) = split(bytes.bytes(), at.into(), header, data);
                mem::forget(core.events.pop_front());
                core.release(peer, header_len + data_len, Need::Active);
                let (answer_line, is_last) = (core.lookout.answer_line.take(), core.events.is_empty());
                Some(ShortMessage { id, header_len, data_len, answer_line, is_last })
            },
        )?
    }

    /// [`Entered::progress`] and then [`Entered::next_short_message`], if such a message is all that they would find.
    /// It is copied straight from shared memory. Unless it is the last, a progress call is still due.
    #[inline(always)]
    pub fn try_short_message(
        &self,
        header: &mut [u8; SHORT_MESSAGE],
        data: &mut [u8; SHORT_MESSAGE],
    ) -> Option<ShortMessage> {
        self.look(
            #[inline(always)]
            |core| {
                if !core.awaits_only_active() {
                    return None;
                }
                let mut short = Short::default();
                let label = core.look_for_active(
                    &mut short,
                    #[inline(always)]
                    |label, all| {
                        split(all, label.header_len.into(), header, data);
                    },
                )?;
                short.is_alone.then(|| core.note_progress_call());
                core.idle.note_work();
                let (id, header_len) = (label.id, usize::from(label.header_len));
                let (data_len, answer_line) = (short.data.len() - header_len, short.answer_line);
                Some(ShortMessage { id, header_len, data_len, answer_line, is_last: short.is_alone })
            },
        )?
    }

    /// [`Entered::next_event`], if that is a success with nothing to unpack.
    #[inline(always)]
    pub fn old_next_success(&self) -> Option<Success> {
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
