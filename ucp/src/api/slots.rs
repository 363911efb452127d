//! Where a worker keeps the state of the operations that it has started.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{iter, mem};

use rucx_ucs::{Error, Result};
use slotmap::SlotMap;

use super::envelope::Envelope;
use super::observers::{Observers, Subscribers};
use crate::raw::{Entered, Ordinal, Outcome, RequestId, Success, UserData};

slotmap::new_key_type! {
    pub struct ScopeId;
}

/// Owns the buffer of a request that was dropped while its operation still used it, and does what is left to do once
/// that has ended. It may run user code.
pub type Orphan = Box<dyn FnOnce(&Entered<'_>, Ending) + Send>;

/// How an operation ended.
pub struct Ending {
    pub error: Option<Error>,
    pub envelope: Envelope,
    /// What an atomic operation fetched.
    pub word: u64,
    /// Where what a receive took came in its order.
    pub ordinal: Ordinal,
}

impl From<Error> for Ending {
    fn from(error: Error) -> Ending {
        Outcome { error: Some(error), ..Outcome::default() }.into()
    }
}

impl From<Outcome> for Ending {
    #[inline]
    fn from(outcome: Outcome) -> Ending {
        Ending {
            error: outcome.error,
            envelope: Envelope { tag: outcome.tag, length: outcome.length, data: outcome.data },
            word: 0,
            ordinal: outcome.ordinal,
        }
    }
}

#[derive(Default)]
enum State {
    #[default]
    Free,
    Running,
    /// Running, with something to do at its end. The outer option is set once its request has been dropped.
    Observed(Subscribers, Option<Option<Orphan>>),
    /// The commonest end, which is kept apart since moving a whole outcome takes longer than a short message.
    Succeeded(Success),
    Ended(Outcome),
}

#[derive(Default)]
struct Slot {
    state: State,
    request: RequestId,
    is_receive: bool,
    borrower: Option<Borrower>,
    /// Apart from the slot, since slots move when their list grows.
    word: Option<Arc<AtomicU64>>,
}

/// An operation's place in the list of those that use one scope's memory.
#[derive(Clone, Copy)]
struct Borrower {
    scope: ScopeId,
    newer: Option<UserData>,
    older: Option<UserData>,
}

/// An operation's user data is its index into `all`.
#[derive(Default)]
pub struct Slots {
    all: Vec<Slot>,
    free: Vec<UserData>,
    /// The newest running operation that uses each scope's memory.
    loans: SlotMap<ScopeId, Option<UserData>>,
    pub observers: Observers,
}

impl Slots {
    #[inline]
    pub fn reserve(&mut self, is_receive: bool, scope: Option<ScopeId>) -> Result<UserData> {
        let user_data = match self.free.pop() {
            Some(user_data) => user_data,
            None => self.grow()?,
        };
        let slot = &mut self.all[user_data.0];
        (slot.state, slot.is_receive) = (State::Running, is_receive);
        if let Some(scope) = scope {
            let older = self.loans[scope].replace(user_data);
            slot.borrower = Some(Borrower { scope, newer: None, older });
            if let Some(older) = self.borrower(older) {
                older.newer = Some(user_data);
            }
        }
        Ok(user_data)
    }

    #[cold]
    fn grow(&mut self) -> Result<UserData> {
        self.all.try_reserve(1)?;
        // Freeing a slot must not fail.
        self.free.try_reserve(self.all.capacity())?;
        self.all.push(Slot::default());
        Ok(UserData(self.all.len() - 1))
    }

    /// Eight bytes that stay in place for as long as the worker does.
    pub fn word(&mut self, user_data: UserData) -> *mut u8 {
        self.all[user_data.0].word.get_or_insert_default().as_ptr().cast()
    }

    #[inline]
    pub fn set_request(&mut self, user_data: UserData, request: RequestId) {
        self.all[user_data.0].request = request;
    }

    pub fn running_request(&self, user_data: UserData) -> Option<RequestId> {
        let slot = &self.all[user_data.0];
        matches!(slot.state, State::Running | State::Observed(..)).then_some(slot.request)
    }

    /// Frees the slot of an operation that ended within the call that started it.
    #[inline]
    pub fn end_at_once(&mut self, user_data: UserData, ending: Ending) -> Ending {
        self.return_loan(user_data);
        self.all[user_data.0].state = State::Free;
        self.recycle(user_data, ending)
    }

    /// Records a success, unless something more is to be done at its end.
    #[inline(always)]
    pub fn succeed(&mut self, success: &Success) -> bool {
        let slot = &mut self.all[success.user_data.0];
        let is_all = matches!(slot.state, State::Running) && slot.borrower.is_none();
        if is_all {
            mem::forget(mem::replace(&mut slot.state, State::Succeeded(*success)));
        }
        is_all
    }

    /// Records an outcome, or gives it with the orphan for the caller to end, since that may run user code.
    #[inline]
    pub fn end(&mut self, user_data: UserData, outcome: Outcome) -> Option<(Orphan, Outcome)> {
        self.return_loan(user_data);
        let state = &mut self.all[user_data.0].state;
        if matches!(state, State::Observed(..)) {
            return self.end_observed(user_data, outcome);
        }
        *state = State::Ended(outcome);
        None
    }

    #[inline(never)]
    fn end_observed(&mut self, user_data: UserData, outcome: Outcome) -> Option<(Orphan, Outcome)> {
        let state = &mut self.all[user_data.0].state;
        let State::Observed(subscribers, orphan) = mem::take(state) else { return None };
        self.observers.tell(subscribers, outcome.error.as_ref());
        let Some(orphan) = orphan else {
            *state = State::Ended(outcome);
            return None;
        };
        self.free.push(user_data);
        orphan.map(|orphan| (orphan, outcome))
    }

    /// Has `subscribers` told when the operation ends, or now if it has.
    pub fn subscribe(&mut self, user_data: UserData, subscribers: Subscribers) {
        match &mut self.all[user_data.0].state {
            State::Succeeded(_) => self.observers.tell(subscribers, None),
            State::Ended(outcome) => self.observers.tell(subscribers, outcome.error.as_ref()),
            State::Observed(earlier, _) => *earlier = subscribers.or(mem::take(earlier)),
            state => *state = State::Observed(subscribers, None),
        }
    }

    #[inline(always)]
    pub fn has_ended(&self, user_data: UserData) -> bool {
        matches!(self.all[user_data.0].state, State::Succeeded(_) | State::Ended(_))
    }

    /// Frees the slot if its operation has ended.
    #[inline(always)]
    pub fn take(&mut self, user_data: UserData) -> Option<Ending> {
        match self.all[user_data.0].state {
            State::Ended(_) => self.take_outcome(user_data),
            _ => self.take_success(user_data),
        }
    }

    /// The same, if it has had the commonest end.
    #[inline(always)]
    pub fn take_success(&mut self, user_data: UserData) -> Option<Ending> {
        let state = &mut self.all[user_data.0].state;
        let State::Succeeded(success) = *state else { return None };
        mem::forget(mem::take(state));
        Some(self.recycle(user_data, Outcome::from(success).into()))
    }

    #[inline(never)]
    fn take_outcome(&mut self, user_data: UserData) -> Option<Ending> {
        let State::Ended(outcome) = mem::take(&mut self.all[user_data.0].state) else { return None };
        Some(self.recycle(user_data, outcome.into()))
    }

    /// Keeps `orphan` until the running operation ends, and frees the slot then.
    pub fn abandon(&mut self, user_data: UserData, orphan: Option<Orphan>) {
        match &mut self.all[user_data.0].state {
            State::Observed(_, kept) => *kept = Some(orphan),
            state => *state = State::Observed(Subscribers::default(), Some(orphan)),
        }
    }

    #[inline(always)]
    fn recycle(&mut self, user_data: UserData, ending: Ending) -> Ending {
        self.free.push(user_data);
        let word = self.all[user_data.0].word.as_ref().map_or(0, |word| word.load(Ordering::Relaxed));
        Ending { word, ..ending }
    }

    #[inline]
    fn return_loan(&mut self, user_data: UserData) {
        let Some(Borrower { scope, newer, older }) = self.all[user_data.0].borrower.take() else { return };
        if let Some(older) = self.borrower(older) {
            older.newer = newer;
        }
        match self.borrower(newer) {
            Some(newer) => newer.older = older,
            None => self.loans[scope] = older,
        }
    }

    #[inline]
    fn borrower(&mut self, user_data: Option<UserData>) -> Option<&mut Borrower> {
        self.all[user_data?.0].borrower.as_mut()
    }

    pub fn open_scope(&mut self) -> ScopeId {
        self.loans.insert(None)
    }

    /// Forgets the scope if nothing uses its memory any more.
    pub fn close_scope(&mut self, scope: ScopeId) -> bool {
        self.loans[scope].is_none() && self.loans.remove(scope).is_some()
    }

    /// The operations that use a scope's memory, newest first, and whether each is a receive.
    pub fn borrowers(&self, scope: ScopeId) -> Vec<(UserData, bool)> {
        let borrowers =
            iter::successors(self.loans[scope], |user_data| self.all[user_data.0].borrower?.older);
        borrowers.map(|user_data| (user_data, self.all[user_data.0].is_receive)).collect()
    }
}
