//! Lists of open requests, so that flushing, closing and failing cost only what they touch.
//!
//! The links lie in the requests, so listing one allocates nothing. A send that the transport already has, and a
//! receive that involves no peer, is on no list.

use super::Core;
use super::request::{Job, Request};
use super::types::RequestId;

/// Which list a request is on. All but the last are its endpoint's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Place {
    #[default]
    Nowhere,
    /// A flush waits for those before it here.
    Open,
    /// Sends that only the peer's program can move on, and that hold no buffer which ours takes to be free. Only a
    /// close waits for them.
    Stalled,
    /// Nothing waits for these: they need only an answer.
    Answering,
    Peer,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Links {
    pub place: Place,
    pub previous: RequestId,
    next: RequestId,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct List {
    first: RequestId,
    last: RequestId,
}

impl List {
    #[inline(always)]
    pub fn first(self) -> Option<RequestId> {
        (self.first != RequestId::default()).then_some(self.first)
    }

    pub fn last(self) -> RequestId {
        self.last
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.first().is_none()
    }
}

/// An endpoint's lists.
#[derive(Default)]
pub(crate) struct Ledger {
    pub open: List,
    pub stalled: List,
    pub answering: List,
    /// How many of the open ones are flushes.
    pub flushes: usize,
    /// How many of the open and the stalled ones have ended.
    pub ended: u64,
}

impl Ledger {
    pub const LISTS: usize = 3;

    /// The oldest request that has work left, or else any other.
    pub fn first(&self) -> Option<RequestId> {
        self.open.first().or(self.stalled.first()).or(self.answering.first())
    }

    pub fn lists(&self) -> [List; Ledger::LISTS] {
        [self.open, self.stalled, self.answering]
    }
}

impl Core {
    /// The list at `place` for a request, whose peer's count of unfinished operations changes by `change`.
    fn list_mut(&mut self, id: RequestId, place: Place, change: isize) -> Option<&mut List> {
        let &Request { peer, endpoint, ref job, .. } = self.requests.get(id)?;
        let peer = self.peers.get_mut(peer)?;
        if place == Place::Peer {
            return Some(&mut peer.requests);
        }
        let ledger = &mut self.endpoints.get_mut(endpoint)?.ledger;
        if place != Place::Answering {
            peer.unfinished = peer.unfinished.wrapping_add_signed(change);
        }
        if place == Place::Open && matches!(job, Job::Flush { .. }) {
            ledger.flushes = ledger.flushes.wrapping_add_signed(change);
        }
        match place {
            Place::Open => Some(&mut ledger.open),
            Place::Stalled => Some(&mut ledger.stalled),
            _ => Some(&mut ledger.answering),
        }
    }

    /// Takes a request off its list, and says which that was.
    fn unlink(&mut self, id: RequestId) -> Option<Place> {
        let Links { place, previous, next } = std::mem::take(&mut self.requests.get_mut(id)?.links);
        if place == Place::Nowhere {
            return None;
        }
        let list = self.list_mut(id, place, -1)?;
        if list.first == id {
            list.first = next;
        }
        if list.last == id {
            list.last = previous;
        }
        if let Some(before) = self.requests.get_mut(previous) {
            before.links.next = next;
        }
        if let Some(after) = self.requests.get_mut(next) {
            after.links.previous = previous;
        }
        Some(place)
    }

    /// Moves a request to the end of a list, or off all. True if a flush or a close may have been waiting for that.
    pub(super) fn relink(&mut self, id: RequestId, place: Place) -> bool {
        let was_awaited = matches!(self.unlink(id), Some(Place::Open | Place::Stalled));
        if was_awaited
            && place == Place::Nowhere
            && let Some(endpoint) =
                self.requests.get(id).and_then(|request| self.endpoints.get_mut(request.endpoint))
        {
            endpoint.ledger.ended += 1;
        }
        if place != Place::Nowhere
            && let Some(list) = self.list_mut(id, place, 1)
        {
            let previous = std::mem::replace(&mut list.last, id);
            match previous == RequestId::default() {
                true => list.first = id,
                false => self.requests.get_mut(previous).into_iter().for_each(|last| last.links.next = id),
            }
            if let Some(request) = self.requests.get_mut(id) {
                request.links = Links { place, previous, next: RequestId::default() };
            }
        }
        was_awaited
    }

    /// [`Core::relink`], and then lets whatever waited for it go on.
    pub(super) fn move_to(&mut self, id: RequestId, place: Place) {
        if self.relink(id, place)
            && let Some(request) = self.requests.get(id)
        {
            self.advance_endpoint(request.endpoint);
        }
    }

    /// Calls `each` with the requests of a list, which it must leave there.
    pub(super) fn for_each_listed(&mut self, list: List, mut each: impl FnMut(&mut Request)) {
        let mut next = list.first;
        while let Some(request) = self.requests.get_mut(next) {
            next = request.links.next;
            each(request);
        }
    }

    /// The request after `id` on its list.
    pub(super) fn listed_after(&self, id: RequestId) -> Option<RequestId> {
        self.requests.get(id).map(|request| request.links.next).filter(|next| *next != RequestId::default())
    }
}
