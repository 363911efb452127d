//! A worker's requests, and the lists of those that have ended.
//!
//! A request is open, and then *ended*: its id finds nothing any more, and it waits for the worker to wind it up. If a
//! peer or a device is still using its buffer it is *in use* for a while. It is then *completed* until its owner takes it.

use std::mem;

use rucx_ucs::clock::Stamp;
use rucx_ucs::{Result, Status};

use super::record::{Marks, Op, Request, Stage};
use crate::collections::{self, Id, KEPT_SLOTS, Paged, no_memory};
use crate::datatype::Buffer;
use crate::types::{ConnId, EndpointId, Ordinal, Outcome, RequestId, Success, Tag, UserData};

/// No request. Its slot does not exist.
const NONE: RequestId = RequestId(u64::MAX);
/// Set in the word of a request that has ended. No slot has so high a number.
const ENDED: u64 = 1 << 31;

/// Requests in order. The links lie in their slots, so listing one allocates nothing.
#[derive(Clone, Copy)]
pub(crate) struct List {
    first: RequestId,
    last: RequestId,
}

impl Default for List {
    fn default() -> List {
        List { first: NONE, last: NONE }
    }
}

fn some(id: RequestId) -> Option<RequestId> {
    (id != NONE).then_some(id)
}

impl List {
    #[inline(always)]
    pub fn first(self) -> Option<RequestId> {
        some(self.first)
    }

    pub fn last(self) -> Option<RequestId> {
        some(self.last)
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.first == NONE
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Completion {
    NotYet,
    /// It has no error, no remote data and nothing to unpack.
    Success,
    Other,
}

struct Slot {
    /// The request's id, with [`ENDED`] if it has. A free slot has [`NONE`].
    word: u64,
    previous: RequestId,
    /// Of a free slot, the next free one.
    next: RequestId,
    completion: Completion,
    /// In a free slot it owns nothing, and can be written over.
    request: Request,
}

struct Slots(collections::List<Slot>);

impl Slots {
    #[inline(always)]
    fn at(&mut self, id: RequestId) -> Option<&mut Slot> {
        self.0.get_mut(id.slot() as usize)
    }

    #[inline(always)]
    fn push(&mut self, list: &mut List, id: RequestId) {
        let previous = mem::replace(&mut list.last, id);
        if let Some(slot) = self.at(id) {
            (slot.previous, slot.next) = (previous, NONE);
        }
        *self.at(previous).map_or(&mut list.first, |last| &mut last.next) = id;
    }

    #[inline(always)]
    fn remove(&mut self, list: &mut List, id: RequestId) {
        let Some(&mut Slot { previous, next, .. }) = self.at(id) else { return };
        *self.at(previous).map_or(&mut list.first, |before| &mut before.next) = next;
        *self.at(next).map_or(&mut list.last, |after| &mut after.previous) = previous;
    }
}

pub(crate) struct Requests {
    slots: Slots,
    free: RequestId,
    /// That of the last id, in the upper half. It is odd, and so never zero.
    generation: u32,
    /// How many slots have a request, and how many of those are completed.
    len: usize,
    completed_len: usize,
    ended: List,
    in_use: List,
    /// The first one's link backwards is not kept up.
    completed: List,
    /// Whether a flood has ended, so that it keeps no slots once it is next empty.
    trims_fully: bool,
}

impl Default for Requests {
    fn default() -> Requests {
        let (slots, [ended, in_use, completed]) =
            (Slots(collections::List::new_in(Paged)), [List::default(); 3]);
        Requests {
            slots,
            free: NONE,
            generation: 1,
            len: 0,
            completed_len: 0,
            ended,
            in_use,
            completed,
            trims_fully: false,
        }
    }
}

impl Requests {
    /// Makes sure that the next `add` cannot fail.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.free == NONE { self.grow() } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Result<()> {
        let slots = &mut self.slots.0;
        if slots.len() as u64 == ENDED - 1 {
            return Err(Status::NoMemory.into());
        }
        slots.try_reserve(1).map_err(no_memory)?;
        self.free = RequestId(slots.len() as u64);
        slots.push(Slot {
            word: NONE.0,
            previous: NONE,
            next: NONE,
            completion: Completion::NotYet,
            request: Request::default(),
        });
        Ok(())
    }

    /// Opens a request. It takes the buffer unless that fails, since dropping one may run the caller's code.
    #[inline(always)]
    pub fn add(
        &mut self,
        user_data: UserData,
        op: Op,
        buffer: &mut Buffer,
        (conn, endpoint): (ConnId, EndpointId),
    ) -> Result<(RequestId, &mut Request)> {
        self.reserve()?;
        let id = self.take_spare().map(|spare| self.renew(spare)).ok_or(Status::NoMemory)?;
        let request = self.open_spare(id, user_data, op, mem::take(buffer)).ok_or(Status::NoMemory)?;
        (request.conn, request.endpoint, request.since) = (conn, endpoint, Stamp::now());
        Ok((id, request))
    }

    /// Keeps a free slot for a request that may be opened later. Until then its id finds nothing.
    #[inline(always)]
    pub fn take_spare(&mut self) -> Option<RequestId> {
        let next = self.slots.at(self.free)?.next;
        Some(mem::replace(&mut self.free, next))
    }

    /// A new id for a spare slot.
    #[inline(always)]
    pub fn renew(&mut self, spare: RequestId) -> RequestId {
        self.generation = self.generation.wrapping_add(2);
        RequestId(u64::from(self.generation) << 32 | u64::from(spare.slot()))
    }

    /// Opens a request in a spare slot. Its `since` is the caller's to set.
    #[inline(always)]
    pub fn open_spare(
        &mut self,
        id: RequestId,
        user_data: UserData,
        op: Op,
        buffer: Buffer,
    ) -> Option<&mut Request> {
        let slot = self.slots.at(id)?;
        (self.len, slot.word, slot.completion) = (self.len + 1, id.0, Completion::NotYet);
        let (request, length) = (&mut slot.request, buffer.len());
        request.end = length + if let Op::AmSend { header, .. } = &op { header.len() } else { 0 };
        // Field by field, since the whole record is too large to write for each message.
        mem::forget((mem::replace(&mut request.op, op), mem::replace(&mut request.buffer, buffer)));
        (request.user_data, request.marks, request.stage) = (user_data, Marks::default(), Stage::Queued);
        (request.conn, request.endpoint, request.done, request.length) =
            (ConnId::default(), EndpointId::default(), 0, length);
        (request.tag, request.ordinal) = (Tag::default(), Ordinal::NONE);
        debug_assert!(
            request.data.is_none()
                && request.error.is_none()
                && request.plan.is_none()
                && request.claim.is_none()
        );
        Some(request)
    }

    /// An open request. A stale or forged id finds nothing.
    #[inline(always)]
    pub fn get(&self, id: RequestId) -> Option<&Request> {
        self.slots.0.get(id.slot() as usize).filter(|slot| slot.word == id.0).map(|slot| &slot.request)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots.at(id).filter(|slot| slot.word == id.0).map(|slot| &mut slot.request)
    }

    /// A request that is open, or has ended and has not been taken.
    pub fn any_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots.at(id).filter(|slot| slot.word & !ENDED == id.0).map(|slot| &mut slot.request)
    }

    #[inline(always)]
    pub fn link(&mut self, list: &mut List, id: RequestId) {
        self.slots.push(list, id);
    }

    #[inline(always)]
    pub fn unlink(&mut self, list: &mut List, id: RequestId) {
        self.slots.remove(list, id);
    }

    /// The request after `id` on its list.
    pub fn after(&self, id: RequestId) -> Option<RequestId> {
        some(self.slots.0.get(id.slot() as usize)?.next)
    }

    pub fn before(&self, id: RequestId) -> Option<RequestId> {
        some(self.slots.0.get(id.slot() as usize)?.previous)
    }

    /// Ends an open request that is on no list, for the worker to wind up.
    pub fn end(&mut self, id: RequestId) {
        if let Some(slot) = self.slots.at(id).filter(|slot| slot.word == id.0) {
            slot.word |= ENDED;
            self.slots.push(&mut self.ended, id);
        }
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Lends the oldest ended request, which must come back by `keep_in_use`, `end_again`, `publish` or `free`.
    pub fn next_ended(&mut self) -> Option<(RequestId, Request)> {
        let id = self.ended.first()?;
        self.slots.remove(&mut self.ended, id);
        Some((id, mem::take(&mut self.slots.at(id)?.request)))
    }

    pub fn keep_in_use(&mut self, id: RequestId, request: Request) {
        self.restore(id, request);
        self.slots.push(&mut self.in_use, id);
    }

    /// Has the worker try again to wind up those whose buffers were in use.
    pub fn retry_in_use(&mut self) {
        while let Some(id) = self.in_use.first() {
            self.slots.remove(&mut self.in_use, id);
            self.slots.push(&mut self.ended, id);
        }
    }

    #[inline(always)]
    pub fn has_in_use(&self) -> bool {
        !self.in_use.is_empty()
    }

    pub fn in_use(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        let ids = std::iter::successors(self.in_use.first(), |id| self.after(*id));
        ids.filter_map(|id| Some((id, &self.slots.0.get(id.slot() as usize)?.request)))
    }

    /// Has it wound up after those that have ended since.
    pub fn end_again(&mut self, id: RequestId, request: Request) {
        self.restore(id, request);
        self.slots.push(&mut self.ended, id);
    }

    /// Completes a request that has been wound up.
    pub fn publish(&mut self, id: RequestId, mut request: Request) {
        request.drop_sent_label();
        self.restore(id, Request { op: Op::default(), plan: None, claim: None, ..request });
        self.complete(id);
    }

    fn restore(&mut self, id: RequestId, request: Request) {
        if let Some(slot) = self.slots.at(id) {
            slot.request = request;
        }
    }

    /// Completes a request that is on no list, has no protocol, and whose `op` owns nothing.
    #[inline(always)]
    pub fn complete(&mut self, id: RequestId) {
        let Some(slot) = self.slots.at(id) else { return };
        let Request { error, data, buffer, .. } = &slot.request;
        let is_success = error.is_none() & data.is_none() & buffer.is_plain();
        (slot.word, slot.completion) =
            (id.0 | ENDED, if is_success { Completion::Success } else { Completion::Other });
        self.completed_len += 1;
        self.slots.push(&mut self.completed, id);
    }

    /// The same for a posted receive whose buffer is plain and holds `length` bytes, which `fill` is to write.
    #[inline(always)]
    pub fn complete_if_fits(
        &mut self,
        id: RequestId,
        length: usize,
        fill: impl FnOnce(&mut Request),
    ) -> bool {
        let fits = |slot: &&mut Slot| {
            slot.word == id.0 && slot.request.buffer.is_plain() && length <= slot.request.buffer.len()
        };
        let Some(slot) = self.slots.at(id).filter(fits) else { return false };
        let previous = mem::replace(&mut self.completed.last, id);
        (slot.word, slot.completion, slot.previous, slot.next) =
            (id.0 | ENDED, Completion::Success, previous, NONE);
        fill(&mut slot.request);
        self.completed_len += 1;
        match self.slots.at(previous) {
            Some(last) => last.next = id,
            None => self.completed.first = id,
        }
        true
    }

    /// Frees the slot of a request that owns nothing, or that has been lent.
    #[inline(always)]
    pub fn free(&mut self, id: RequestId) {
        if let Some(slot) = self.slots.at(id) {
            (slot.word, slot.next) = (NONE.0, mem::replace(&mut self.free, id));
            self.len -= 1;
        }
    }

    #[inline(always)]
    pub fn completed(&self) -> usize {
        self.completed_len
    }

    /// Takes the oldest completed request, if it is a success with no remote data and nothing to unpack.
    #[inline(always)]
    pub fn take_success(&mut self) -> Option<Success> {
        let id = self.completed.first;
        let slot = self.slots.at(id).filter(|slot| slot.completion == Completion::Success)?;
        let Request { user_data, tag, length, ordinal, .. } = slot.request;
        self.completed.first = mem::replace(&mut slot.next, mem::replace(&mut self.free, id));
        (slot.word, self.len) = (NONE.0, self.len - 1);
        if self.completed.first == NONE {
            self.completed.last = NONE;
        }
        self.completed_len -= 1;
        Some(Success { user_data, tag, length, ordinal })
    }

    /// Takes the oldest completed request. Its buffer is to be finished outside the lock.
    pub fn take_next(&mut self) -> Option<(UserData, Outcome, Buffer)> {
        self.take(self.completed.first()?)
    }

    /// The same for this one, if it is completed.
    #[inline]
    pub fn take(&mut self, id: RequestId) -> Option<(UserData, Outcome, Buffer)> {
        let Slot { request, previous, .. } = self
            .slots
            .at(id)
            .filter(|slot| slot.word == id.0 | ENDED && slot.completion != Completion::NotYet)?;
        if id == self.completed.first {
            *previous = NONE;
        }
        let Request { user_data, tag, length, ordinal, marks, .. } = *request;
        let (error, data, buffer) =
            (request.error.take(), request.data.take(), mem::take(&mut request.buffer));
        self.slots.remove(&mut self.completed, id);
        self.completed_len -= 1;
        self.free(id);
        Some((
            user_data,
            Outcome { error, tag, length, data, unhandled: marks.is_unhandled, ordinal },
            buffer,
        ))
    }

    /// The open ones.
    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        self.iter_from(0)
    }

    /// The buffers of all requests, whether or not they have ended.
    pub fn buffers(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.slots.0.iter_mut().map(|slot| &mut slot.request.buffer)
    }

    fn iter_from(&self, start: u32) -> impl Iterator<Item = (RequestId, &Request)> {
        let rest = self.slots.0.get(start as usize..).unwrap_or_default();
        rest.iter().filter(|slot| slot.word & ENDED == 0).map(|slot| (RequestId(slot.word), &slot.request))
    }

    /// The first open one from slot `cursor` on that `wanted` picks, so that the pool may change between steps.
    pub fn next_where(&self, cursor: &mut u32, wanted: impl Fn(&Request) -> bool) -> Option<RequestId> {
        let (id, _) = self.iter_from(*cursor).find(|(_, request)| wanted(request))?;
        *cursor = id.slot() + 1;
        Some(id)
    }

    /// Frees what a flood has left behind, and if it `has_ended`, all that is not in use. True if it has: the spare
    /// slots have then gone too, so it does nothing while one `is_needed`.
    pub fn trim(&mut self, has_ended: bool, is_needed: bool) -> bool {
        self.trims_fully |= has_ended;
        let is_due = self.len == 0 && !is_needed && (self.trims_fully || self.slots.0.len() > KEPT_SLOTS);
        if is_due {
            *self = Requests { generation: self.generation, ..Requests::default() };
        }
        is_due
    }

    pub fn bytes_held(&self) -> usize {
        self.slots.0.capacity() * size_of::<Slot>()
    }
}
