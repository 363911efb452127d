//! The ended requests that the owner has not yet heard of, oldest first.

use std::mem;

use rucx_ucs::Result;

use super::buffer::Extra;
use super::matcher::Ordinal;
use super::slab::Id;
use super::tables::{List, Paged, no_memory};
use super::types::{Cookie, Outcome, RequestId, Tag};

#[derive(Default)]
pub(crate) struct Completion {
    pub id: RequestId,
    pub cookie: Cookie,
    pub outcome: Outcome,
    pub extra: Option<Box<Extra>>,
}

/// A queue that is nearly always drained whole, and so need not wrap round.
pub(super) struct Completions {
    items: List<Item>,
    first: usize,
    end: usize,
    /// Of what each open receive has matched or begun to read, by its slot. It is as long as `items`.
    ordinals: List<Ordinal>,
    /// Of what the last receive took within the call that started it.
    pub taken_at_once: Ordinal,
}

#[derive(Default)]
struct Item {
    completion: Completion,
    /// Whether it has more than a tag and a length. Those outside `first..end` have not.
    is_special: bool,
    /// It means nothing unless the request was a receive.
    ordinal: Ordinal,
}

impl Default for Completions {
    fn default() -> Completions {
        let (items, ordinals) = (List::new_in(Paged), List::new_in(Paged));
        Completions { items, first: 0, end: 0, ordinals, taken_at_once: Ordinal::default() }
    }
}

impl Completions {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.end - self.first
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes room for `count` more. Each push needs that.
    #[inline(always)]
    pub fn reserve(&mut self, count: usize) -> Result<()> {
        if self.has_room(count) { Ok(()) } else { self.grow(count) }
    }

    #[inline(always)]
    pub fn has_room(&self, count: usize) -> bool {
        self.items.len() - self.end >= count
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, count: usize) -> Result<()> {
        self.items[..self.end].rotate_left(self.first);
        (self.first, self.end) = (0, self.len());
        let wanted = self.items.len().max(2 * self.end + count);
        self.items.try_reserve(wanted - self.items.len()).map_err(no_memory)?;
        self.ordinals.try_reserve(wanted - self.ordinals.len()).map_err(no_memory)?;
        self.items.resize_with(wanted, Default::default);
        self.ordinals.resize(wanted, Ordinal::NONE);
        Ok(())
    }

    #[inline(always)]
    pub fn ordinal(&self, id: RequestId) -> Ordinal {
        self.ordinals.get(id.slot() as usize).copied().unwrap_or_default()
    }

    /// Sets the ordinal of an open receive, and gives the one that it had.
    #[inline(always)]
    pub fn set_ordinal(&mut self, id: RequestId, ordinal: Ordinal) -> Ordinal {
        self.ordinals.get_mut(id.slot() as usize).map_or(Ordinal::NONE, |old| mem::replace(old, ordinal))
    }

    #[inline(always)]
    pub fn first_ordinal(&self) -> Option<Ordinal> {
        self.items[..self.end].get(self.first).map(|item| item.ordinal)
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        let Completion { outcome, extra, .. } = &completion;
        let is_special = outcome.error.is_some() || outcome.data.is_some() || extra.is_some();
        let ordinal = self.set_ordinal(completion.id, Ordinal::NONE);
        self.items[self.end] = Item { completion, is_special, ordinal };
        self.end += 1;
    }

    #[inline(always)]
    pub fn push_success(&mut self, id: RequestId, cookie: Cookie, tag: Tag, length: usize) {
        let item = &mut self.items[self.end].completion;
        (item.id, item.cookie, item.outcome.tag, item.outcome.length) = (id, cookie, tag, length);
        self.end += 1;
    }

    /// The same for a receive that a message has matched and filled in one step.
    #[inline(always)]
    pub fn push_received(
        &mut self,
        id: RequestId,
        cookie: Cookie,
        tag: Tag,
        length: usize,
        ordinal: Ordinal,
    ) {
        self.items[self.end].ordinal = ordinal;
        self.push_success(id, cookie, tag, length);
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let Item { completion, .. } = mem::take(self.items[..self.end].get_mut(self.first)?);
        self.advance();
        Some(completion)
    }

    /// The oldest one's cookie, tag and length, if it is a success with no remote data and nothing to unpack.
    #[inline(always)]
    pub fn pop_success(&mut self) -> Option<(Cookie, Tag, usize)> {
        let next = &self.items[..self.end].get(self.first).filter(|item| !item.is_special)?.completion;
        let success = (next.cookie, next.outcome.tag, next.outcome.length);
        self.advance();
        Some(success)
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.first += 1;
        if self.first == self.end {
            (self.first, self.end) = (0, 0);
        }
    }

    /// Takes out the completion of a request that has just ended.
    pub fn remove(&mut self, id: RequestId) -> Option<Completion> {
        let waiting = &mut self.items[self.first..self.end];
        let position = waiting.iter().rposition(|item| item.completion.id == id)?;
        waiting[position..].rotate_left(1);
        self.end -= 1;
        Some(mem::take(&mut self.items[self.end]).completion)
    }
}
