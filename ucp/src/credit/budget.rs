//! The memory for messages that nobody has received, and each peer's part of it.

use std::time::{Duration, Instant};

use rucx_uct::{Mapping, Placement};

use super::allowance::Allowance;
use crate::types::{ByClass, Class};

/// What a buffered message costs beyond its data: its entry, its indexes and the allocator's header.
pub(crate) const OVERHEAD: usize = 192;
/// What each peer starts with, and can have buffered however full the budget is.
pub(crate) const FLOOR: usize = 64 << 10;
/// One peer's window is at most this part of the budget.
const WINDOWS_PER_BUDGET: usize = 16;
/// By default the budget is at most this part of a control group's limit.
const BUDGETS_PER_GROUP: usize = 8;
/// Messages whose data stays with their senders may bring the total to so many budgets, or to this much.
const BUDGETS_WITH_RTS: usize = 4;
const LEAST_WITH_RTS: usize = 64 << 20;

/// After buffering this much, the memory is returned to the kernel once it has been received.
const FLOOD: usize = 8 << 20;

/// Credit is given only while the process could have this much more, for RTS entries and for the program.
const HEADROOM: usize = 8 << 20;
/// The program may take the memory itself, so the kernel is asked again after this long.
const PROOF_LASTS: Duration = Duration::from_millis(10);
/// A worker that has waited and refused for this long, and received nothing that was buffered, is in a deadlock.
const DEADLOCK: Duration = Duration::from_millis(500);
/// One that has already had to grow is quicker to think so.
const DEADLOCK_AGAIN: Duration = Duration::from_millis(50);
/// A peer that has not given its credit back by then is stopped, and its credit no longer keeps others waiting.
const RECALL_PATIENCE: Duration = Duration::from_millis(500);

/// What one peer may send us, and has waiting here.
pub(crate) struct Account {
    granted: usize,
    /// Half of the most that it is given at once.
    half_window: usize,
    pub buffered: usize,
    /// The parts of `buffered`, but for the first class's, which is not counted.
    by_class: ByClass<usize>,
    /// What it has been refused, and is still to be told when it can have.
    wanted: ByClass<Option<usize>>,
    pub is_refused: bool,
    /// Whether it has been told to send no more RTS messages.
    pub is_halted: bool,
    /// What it had at the last search for idle credit.
    granted_then: usize,
    recalled_at: Option<Instant>,
    /// The part of `granted` that has been written off.
    excused: usize,
}

impl Default for Account {
    fn default() -> Account {
        Account {
            granted: FLOOR,
            half_window: FLOOR / 2,
            buffered: 0,
            by_class: ByClass::default(),
            wanted: ByClass::default(),
            is_refused: false,
            is_halted: false,
            granted_then: 0,
            recalled_at: None,
            excused: 0,
        }
    }
}

impl Account {
    #[cfg(test)]
    pub fn granted(&self) -> usize {
        self.granted
    }

    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.granted < self.half_window
    }

    /// Whether the owner has yet to take active messages, stream data or notices.
    pub fn has_untaken(&self) -> bool {
        self.by_class != ByClass::<usize>::default()
    }

    pub fn wanted(&self, class: Class) -> Option<usize> {
        self.wanted[class as usize]
    }

    fn set_wanted(&mut self, class: Class, bytes: Option<usize>) {
        self.wanted[class as usize] = bytes;
        self.is_refused = self.wanted.iter().any(Option::is_some);
    }
}

/// The warnings that a worker gives only once.
#[derive(Default)]
pub(crate) struct Warned {
    pub of_growth: bool,
    pub of_deadlock: bool,
    pub of_halt: bool,
}

/// The sums over a worker's peers.
pub(crate) struct Budget {
    /// What the settings allow, and what that has grown to.
    configured: usize,
    limit: usize,
    /// The most that may be buffered, RTS entries included, whatever the limit is.
    ceiling: usize,
    granted: usize,
    pub buffered: usize,
    /// The peers' floors, and the credit that has been written off. Neither counts against the limit.
    floors: usize,
    excused: usize,
    /// Whether unused credit has kept a peer from having more, since the last search for it.
    pub is_tied_up: bool,
    /// Since when the worker has both waited and refused, and what was buffered then.
    stuck: Option<(Instant, usize)>,
    /// The most that has been buffered since memory was last returned.
    peak: usize,
    /// The last trim left messages behind, so another is due once they have gone.
    trim_again: bool,
    /// The kernel has been seen to allow this much, granted and buffered.
    proven: usize,
    proven_at: Instant,
    allowance: Allowance,
    pub warned: Warned,
}

impl Budget {
    /// A `limit` that the user has not chosen gives way to the control group's.
    pub fn new(limit: usize, is_chosen: bool, allowance: Allowance) -> Budget {
        let total = allowance.of_groups().total;
        let limit = if is_chosen { limit } else { limit.min(total / BUDGETS_PER_GROUP) };
        Budget {
            configured: limit,
            limit,
            ceiling: total / 2,
            granted: 0,
            buffered: 0,
            floors: 0,
            excused: 0,
            is_tied_up: false,
            stuck: None,
            peak: 0,
            trim_again: false,
            proven: 0,
            proven_at: Instant::now(),
            allowance,
            warned: Warned::default(),
        }
    }

    #[cfg(test)]
    pub fn is_unused(&self) -> bool {
        [self.granted, self.buffered, self.floors, self.excused] == [0; 4]
    }

    pub fn configured(&self) -> usize {
        self.configured
    }

    /// Whether the messages that wait take all that is allowed.
    pub fn is_spent(&self) -> bool {
        self.buffered >= self.limit
    }

    pub fn open(&mut self, account: &Account) {
        self.granted += account.granted;
        self.floors += FLOOR;
    }

    pub fn close(&mut self, account: &mut Account) {
        self.take_back(account, account.granted);
        self.floors -= FLOOR;
        (account.half_window, account.wanted, account.is_refused, account.is_halted) = Default::default();
    }

    /// Accounts for an arrived message. True if the peer is running low.
    pub fn spend(&mut self, account: &mut Account, length: usize) -> Option<bool> {
        length.checked_add(OVERHEAD).and_then(|_| self.spend_present(account, length))
    }

    /// The same for one that lies in memory, so that its length is no mere claim.
    #[inline(always)]
    pub fn spend_present(&mut self, account: &mut Account, length: usize) -> Option<bool> {
        let cost = length + OVERHEAD;
        account.granted = account.granted.checked_sub(cost)?;
        self.granted -= cost;
        Some(account.is_low())
    }

    #[inline]
    pub fn hold(&mut self, account: &mut Account, length: usize, class: Class) {
        let cost = length + OVERHEAD;
        account.buffered += cost;
        if class != Class::Tagged {
            account.by_class[class as usize] += cost;
        }
        self.buffered += cost;
        self.peak = self.peak.max(self.buffered);
    }

    /// Undoes [`Budget::hold`].
    #[inline(always)]
    pub fn release(&mut self, account: &mut Account, length: usize, class: Class) {
        let cost = length + OVERHEAD;
        account.buffered -= cost;
        if class != Class::Tagged {
            account.by_class[class as usize] -= cost;
        }
        self.buffered -= cost;
    }

    /// Whether to return freed memory to the kernel: when most of a flood has been received, and again when all has.
    pub fn should_trim(&mut self, is_any_waiting: bool) -> bool {
        let is_drained = self.buffered == 0 && !is_any_waiting;
        let is_due = self.peak > FLOOD && self.buffered < FLOOD / 8 || self.trim_again && is_drained;
        if is_due {
            (self.peak, self.trim_again) = (0, !is_drained);
        }
        if self.buffered == 0 && self.stuck.is_none() {
            self.limit = self.configured;
        }
        is_due
    }

    /// The credit that counts against the limit.
    fn promised(&self) -> usize {
        self.granted.saturating_sub(self.floors + self.excused)
    }

    /// How much of `wanted` can be promised to a peer.
    fn room(&mut self, account: &Account, wanted: usize) -> usize {
        let (used, of_floor) =
            (self.promised() + self.buffered, FLOOR.saturating_sub(account.buffered + account.granted));
        let total = self.limit.min(used.saturating_add(wanted));
        if total > used && self.proven_at.elapsed() > PROOF_LASTS {
            (self.proven, self.proven_at) = (0, Instant::now());
        }
        // Under a limit on memory, senders must be held back while what they may send can still be kept.
        if total > self.proven.max(used) && self.could_have(total - self.buffered + HEADROOM) {
            self.proven = total;
        }
        total.min(self.proven).saturating_sub(used).max(of_floor.min(wanted))
    }

    fn could_have(&self, bytes: usize) -> bool {
        // The group's other processes are deciding the same.
        bytes <= self.allowance.of_groups().free / 2 && Mapping::private(bytes, Placement::ANYWHERE).is_ok()
    }

    /// A peer that uses up its window gets a wider one, so that credit seldom needs a message.
    pub fn widen(&mut self, account: &mut Account, least: usize) {
        let wider = (4 * account.half_window).max(least).min((self.limit / WINDOWS_PER_BUDGET).max(FLOOR));
        match self.promised() < self.limit / 2 {
            true => account.half_window = wider.div_ceil(2),
            false => self.is_tied_up |= wider > 2 * account.half_window,
        }
    }

    /// Fills the window as far as there is room, and gives at least `least`.
    fn grant(&mut self, account: &mut Account, least: usize) -> usize {
        let bytes = self.room(account, (2 * account.half_window).saturating_sub(account.granted)).max(least);
        account.granted += bytes;
        self.granted += bytes;
        bytes
    }

    /// What a peer that is running low can be given unasked.
    pub fn spare_for(&mut self, account: &mut Account) -> Option<usize> {
        (account.is_low() && self.room(account, FLOOR / 4) == FLOOR / 4).then(|| {
            self.widen(account, 0);
            self.grant(account, 0)
        })
    }

    /// The credit that brings a peer's to at least `bytes`. If that is refused, the account remembers the wish.
    pub fn answer(&mut self, account: &mut Account, bytes: usize, class: Class) -> Option<usize> {
        // Credit that comes back in crumbs would cost a message for each message.
        let least =
            if class == Class::Tagged && account.wanted(class) == Some(bytes) { FLOOR / 4 } else { 0 };
        let short = bytes.max(least).saturating_sub(account.granted);
        // With nothing of this class left to take, nothing that the owner does would make room.
        let forced = class != Class::Tagged && account.by_class[class as usize] == 0;
        let is_met = (short <= self.room(account, short) || forced) && self.granted < 1 << 61;
        account.set_wanted(class, (!is_met).then_some(bytes));
        self.is_tied_up |= !is_met && self.promised() > 0 && self.buffered + short <= self.limit;
        is_met.then(|| self.grant(account, short))
    }

    /// Whether to ask a peer for the credit that it has left unused since the last call.
    pub fn should_recall(&mut self, account: &mut Account, now: Instant) -> bool {
        let is_idle = std::mem::replace(&mut account.granted_then, account.granted) == account.granted;
        match account.recalled_at {
            None if is_idle && account.granted > FLOOR => {
                (account.recalled_at, account.half_window) = (Some(now), FLOOR / 2);
                return true;
            }
            // If they all go on, twice the limit is the worst that can come of it.
            Some(at) if now - at > RECALL_PATIENCE && account.excused == 0 && self.excused < self.limit => {
                account.excused = account.granted.saturating_sub(FLOOR);
                self.excused += account.excused;
            }
            _ => {}
        }
        false
    }

    /// Accounts for credit that a peer has given up.
    pub fn take_back(&mut self, account: &mut Account, bytes: usize) {
        let bytes = bytes.min(account.granted);
        account.granted -= bytes;
        self.granted -= bytes;
        self.excused -= std::mem::take(&mut account.excused);
        account.recalled_at = None;
    }

    /// Whether a peer should be kept from sending more RTS messages. Once it is, the total must first fall by a quarter.
    pub fn is_overrun_by(&self, account: &Account) -> bool {
        let most = (BUDGETS_WITH_RTS * self.limit).max(LEAST_WITH_RTS).min(self.ceiling).max(self.limit);
        account.buffered > FLOOR && self.buffered > if account.is_halted { most - most / 4 } else { most }
    }

    /// Raises the limit if the worker `is_stuck`, and has been for long enough. Then says whether it could.
    pub fn grow_if(&mut self, is_stuck: bool, now: Instant) -> Option<bool> {
        let (since, _) = match self.stuck.take().filter(|(_, buffered)| self.buffered >= *buffered) {
            _ if !is_stuck => return None,
            earlier => *self.stuck.insert(earlier.unwrap_or((now, self.buffered))),
        };
        if now - since < if self.limit > self.configured { DEADLOCK_AGAIN } else { DEADLOCK } {
            return None;
        }
        self.stuck = Some((now, self.buffered));
        let memory = self.allowance.in_all();
        // An eighth stays free, and other workers may be growing too.
        let most = self.buffered + memory.free.saturating_sub(memory.total / 8) / 4;
        let grown = (2 * self.limit.max(self.buffered)).max(4 * FLOOR).min(most);
        let has_grown = grown > self.limit;
        self.limit = self.limit.max(grown);
        Some(has_grown)
    }
}

#[cfg(test)]
mod tests {
    use super::super::allowance::tests::with_files;
    use super::*;

    const MIB: usize = 1 << 20;

    fn in_group(limit: usize, used: usize, is_chosen: bool) -> (Budget, tempfile::TempDir) {
        let (allowance, root) = with_files(&[
            ("proc/self/cgroup", "0::/\n".into()),
            ("sys/fs/cgroup/memory.max", limit.to_string()),
            ("sys/fs/cgroup/memory.current", used.to_string()),
        ]);
        (Budget::new(128 * MIB, is_chosen, allowance), root)
    }

    fn opened(budget: &mut Budget) -> Account {
        let account = Account::default();
        budget.open(&account);
        account
    }

    #[test]
    fn memory_is_returned_near_the_end_of_a_flood_and_at_it() {
        let mut budget = Budget::new(2 * FLOOD, true, with_files(&[]).0);
        budget.hold(&mut Account::default(), FLOOD, Class::Tagged);
        let ebbs = [(FLOOD, true), (1000, true), (500, true), (0, true), (0, false), (0, false)].map(
            |(left, waits)| {
                budget.buffered = left;
                budget.should_trim(waits)
            },
        );
        assert_eq!(ebbs, [false, true, false, false, true, false]);
    }

    #[test]
    fn a_group_bounds_the_default_and_what_is_granted() {
        assert_eq!(in_group(256 * MIB, 0, false).0.limit, 32 * MIB);
        assert_eq!(in_group(256 * MIB, 0, true).0.limit, 128 * MIB);
        let (mut budget, _root) = in_group(4096 * MIB, 4056 * MIB, false);
        let mut account = opened(&mut budget);
        assert!(budget.answer(&mut account, 30 * MIB, Class::Tagged).is_none());
        assert!(budget.answer(&mut account, 4 * MIB, Class::Tagged).is_some());
    }

    #[test]
    fn a_stuck_worker_grows_as_far_as_its_group_allows_and_shrinks_afterwards() {
        let (mut budget, _root) = in_group(1024 * MIB, 512 * MIB, false);
        let (mut account, start) = (opened(&mut budget), Instant::now());
        budget.hold(&mut account, 128 * MIB, Class::Tagged);
        let outcomes = [0, 1, 2].map(|turn| budget.grow_if(true, start + turn * DEADLOCK));
        assert_eq!(outcomes, [None, Some(true), Some(false)]);
        assert_eq!(budget.limit, budget.buffered + 96 * MIB);
        budget.release(&mut account, 128 * MIB, Class::Tagged);
        assert_eq!(budget.grow_if(false, start + 3 * DEADLOCK), None);
        budget.should_trim(false);
        assert_eq!(budget.limit, 128 * MIB);
    }

    #[test]
    fn a_worker_that_goes_on_receiving_does_not_grow() {
        let (mut budget, start) = (Budget::new(MIB, true, with_files(&[]).0), Instant::now());
        let mut account = opened(&mut budget);
        (0..10).for_each(|_| budget.hold(&mut account, MIB / 10, Class::Tagged));
        for turn in 0..10 {
            assert_eq!(budget.grow_if(true, start + turn * DEADLOCK), None);
            budget.release(&mut account, MIB / 10, Class::Tagged);
        }
    }

    #[test]
    fn idle_peers_floors_leave_the_whole_budget_to_others() {
        let mut budget = Budget::new(MIB, true, with_files(&[]).0);
        let mut accounts: Vec<_> = (0..1000).map(|_| opened(&mut budget)).collect();
        assert!(budget.answer(&mut accounts[0], MIB, Class::Tagged).is_some());
        assert!(budget.answer(&mut accounts[1], MIB, Class::Tagged).is_none());
    }
}
