//! Flow control: a sender may send only the data that its receiver has promised to hold.

use std::time::{Duration, Instant};

use rucx_ucs::Result;
use rucx_uct::{Mapping, Placement};

use super::Core;
use super::peer::PeerId;
use super::wire::{Message, violation};

/// What a buffered message costs beyond its data: its entry, its indexes and the allocator's header.
pub(super) const OVERHEAD: usize = 192;
/// What each peer starts with, and can have buffered however full the budget is.
const FLOOR: usize = 64 << 10;
/// One peer's window is at most this part of the budget.
const WINDOWS_PER_BUDGET: usize = 16;

/// After buffering this much, the memory is returned to the kernel once it has been received.
const FLOOD: usize = 8 << 20;

/// Credit is given only while the process could have this much more, for announcements and for the program.
const HEADROOM: usize = 8 << 20;
/// The program may take the memory itself, so the kernel is asked again after this long.
const PROOF_LASTS: Duration = Duration::from_millis(10);

/// Why a sender asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// A tagged message, which can wait at the sender instead.
    Wish,
    /// An active message or a stream's bytes, which the receiver cannot fetch.
    Must,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grant {
    Unasked,
    Answer,
    Refusal,
}

/// What we may send to one peer.
pub(crate) struct Credit {
    pub available: usize,
    pub asking: bool,
    pub refused: bool,
}

impl Default for Credit {
    fn default() -> Credit {
        Credit { available: FLOOR, asking: false, refused: false }
    }
}

/// What one peer may send us, and has waiting here.
pub(crate) struct Account {
    granted: usize,
    window: usize,
    pub buffered: usize,
    /// The part of `buffered` that is active messages and streams.
    in_order: usize,
    /// An `Ask` that could be neither met nor refused.
    owed: Option<usize>,
}

impl Default for Account {
    fn default() -> Account {
        Account { granted: FLOOR, window: FLOOR, buffered: 0, in_order: 0, owed: None }
    }
}

/// The sums over a worker's peers.
pub(crate) struct Budget {
    limit: usize,
    granted: usize,
    pub buffered: usize,
    /// The most that has been buffered since memory was last returned.
    peak: usize,
    /// Whether the end of a flood was still buffered then.
    has_dregs: bool,
    /// The kernel has been seen to allow this much, granted and buffered.
    proven: usize,
    proven_at: Instant,
}

impl Budget {
    pub fn new(limit: usize) -> Budget {
        Budget {
            limit,
            granted: 0,
            buffered: 0,
            peak: 0,
            has_dregs: false,
            proven: 0,
            proven_at: Instant::now(),
        }
    }

    pub fn open(&mut self, account: &Account) {
        self.granted += account.granted;
    }

    pub fn close(&mut self, account: &mut Account) {
        self.granted -= std::mem::take(&mut account.granted);
        (account.window, account.owed) = (0, None);
    }

    /// Accounts for an arrived message. True if the peer is running low.
    #[inline(always)]
    pub fn spend(&mut self, account: &mut Account, length: usize) -> Result<bool> {
        let cost = length.saturating_add(OVERHEAD);
        account.granted =
            account.granted.checked_sub(cost).ok_or_else(|| violation("it exceeded its credit"))?;
        self.granted -= cost;
        Ok(account.is_low())
    }

    #[inline]
    pub fn hold(&mut self, account: &mut Account, length: usize, need: Need) {
        let cost = length + OVERHEAD;
        account.buffered += cost;
        account.in_order += if need == Need::Must { cost } else { 0 };
        self.buffered += cost;
        self.peak = self.peak.max(self.buffered);
    }

    /// True when most of a flood has been received, and again when no message waits any more.
    pub fn claim_ebb(&mut self, is_any_waiting: bool) -> bool {
        let is_drained = self.buffered == 0 && !is_any_waiting;
        let is_due = self.peak > FLOOD && self.buffered < FLOOD / 8 || self.has_dregs && is_drained;
        if is_due {
            (self.peak, self.has_dregs) = (0, !is_drained);
        }
        is_due
    }

    /// How much of `wanted` can be promised to a peer.
    fn room(&mut self, account: &Account, wanted: usize) -> usize {
        let (used, of_floor) =
            (self.granted + self.buffered, FLOOR.saturating_sub(account.buffered + account.granted));
        let total = self.limit.min(used.saturating_add(wanted));
        if total > used && self.proven_at.elapsed() > PROOF_LASTS {
            (self.proven, self.proven_at) = (0, Instant::now());
        }
        // Under a limit on memory, senders must be held back while what they may send can still be kept.
        if total > self.proven.max(used)
            && Mapping::private(total - self.buffered + HEADROOM, Placement::ANYWHERE).is_ok()
        {
            self.proven = total;
        }
        total.min(self.proven).saturating_sub(used).max(of_floor.min(wanted))
    }

    /// A peer that uses up its window gets a wider one, so that credit seldom needs a message.
    fn widen(&self, account: &mut Account, least: usize) {
        // Idle peers keep their windows, so those may add up to only half of the budget.
        if self.granted < self.limit / 2 {
            let widest = (self.limit / WINDOWS_PER_BUDGET).max(FLOOR);
            account.window = (2 * account.window).max(least).min(widest);
        }
    }

    /// Fills the window as far as there is room, and gives at least `least`.
    fn grant(&mut self, account: &mut Account, least: usize) -> usize {
        let bytes = self.room(account, account.window.saturating_sub(account.granted)).max(least);
        account.granted += bytes;
        self.granted += bytes;
        bytes
    }

    fn answer(&mut self, account: &mut Account, bytes: usize, need: Need) -> Option<Message> {
        let short = bytes.saturating_sub(account.granted);
        // With none of its ordered data left to take, nothing that the owner does would make room.
        let forced = need == Need::Must && account.in_order == 0 && account.granted < bytes;
        if (short <= self.room(account, short) || forced) && self.granted < 1 << 61 {
            return Some(Message::Credit { bytes: self.grant(account, short), grant: Grant::Answer });
        }
        account.owed = (need == Need::Must).then_some(bytes);
        (need == Need::Wish).then_some(Message::Credit { bytes: 0, grant: Grant::Refusal })
    }
}

impl Account {
    #[inline(always)]
    fn is_low(&self) -> bool {
        self.granted < self.window / 2
    }
}

impl Core {
    /// Whether a message of `length` may go now: `None` while that is being asked.
    pub(super) fn has_credit(&mut self, id: PeerId, length: usize, need: Need) -> Option<bool> {
        let credit = &mut self.peers.get_mut(id)?.credit;
        let bytes = length.saturating_add(OVERHEAD);
        if credit.available >= bytes {
            return Some(true);
        }
        if credit.refused && need == Need::Wish {
            return Some(false);
        }
        if !std::mem::replace(&mut credit.asking, true) {
            self.post(id, Message::Ask { bytes, need });
        }
        None
    }

    pub(super) fn on_credit(&mut self, id: PeerId, bytes: usize, grant: Grant) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.credit.available = peer.credit.available.saturating_add(bytes);
        peer.credit.refused = grant == Grant::Refusal;
        peer.credit.asking &= grant == Grant::Unasked;
    }

    pub(super) fn on_ask(&mut self, id: PeerId, bytes: usize, need: Need) {
        let (Some(peer), budget) = (self.peers.get_mut(id), &mut self.budget) else { return };
        budget.widen(&mut peer.account, 4 * bytes);
        if let Some(answer) = budget.answer(&mut peer.account, bytes, need) {
            self.post(id, answer);
        }
    }

    /// Gives a peer that is running low what can be spared.
    #[inline(never)]
    pub(super) fn top_up(&mut self, id: PeerId) {
        let (Some(peer), budget) = (self.peers.get_mut(id), &mut self.budget) else { return };
        let message = match peer.account.owed.take() {
            Some(bytes) => budget.answer(&mut peer.account, bytes, Need::Must),
            None => {
                (peer.account.is_low() && budget.room(&peer.account, FLOOR / 4) == FLOOR / 4).then(|| {
                    budget.widen(&mut peer.account, 0);
                    Message::Credit { bytes: budget.grant(&mut peer.account, 0), grant: Grant::Unasked }
                })
            }
        };
        if let Some(message) = message {
            self.post(id, message);
        }
    }

    /// Accounts for buffered data that the owner has taken.
    #[inline(always)]
    pub(super) fn release(&mut self, id: PeerId, length: usize, need: Need) {
        let cost = length + OVERHEAD;
        self.budget.buffered -= cost;
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.account.buffered -= cost;
        peer.account.in_order -= if need == Need::Must { cost } else { 0 };
        if peer.account.is_low() || peer.account.owed.is_some() {
            self.top_up(id);
        } else if peer.error.is_some() {
            self.forget_if_unused(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_returned_near_the_end_of_a_flood_and_at_it() {
        let mut budget = Budget::new(2 * FLOOD);
        budget.hold(&mut Account::default(), FLOOD, Need::Wish);
        let ebbs = [(FLOOD, true), (1000, true), (500, true), (0, true), (0, false), (0, false)].map(
            |(left, waits)| {
                budget.buffered = left;
                budget.claim_ebb(waits)
            },
        );
        assert_eq!(ebbs, [false, true, false, false, true, false]);
    }
}
