//! Flow control: a sender may send only the data that its receiver has promised to hold.

use std::mem;
use std::time::Instant;

use rucx_ucs::config::Size;

use super::Core;
use super::budget::{ByNeed, FLOOR};
pub(super) use super::budget::{Need, OVERHEAD};
use super::peer::PeerId;
use super::wire::Message;

/// Where a class of our traffic stands with a peer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    Open,
    /// It spends nothing until the answer has come, or it could use up what another class was granted.
    Asking(usize),
    /// The peer will say when it has room for this much.
    Refused(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Granted,
    Pending,
    Refused,
}

/// What we may send to one peer.
pub(crate) struct Credit {
    pub available: usize,
    standing: ByNeed<Standing>,
    /// Whether the peer has no room even for announcements.
    pub is_halted: bool,
}

impl Default for Credit {
    fn default() -> Credit {
        Credit { available: FLOOR, standing: ByNeed::default(), is_halted: false }
    }
}

impl Credit {
    pub fn is_awaited(&self) -> bool {
        self.is_halted || self.standing.iter().any(|standing| *standing != Standing::Open)
    }

    pub fn is_refused(&self) -> bool {
        self.is_halted || self.standing.iter().any(|standing| matches!(standing, Standing::Refused(_)))
    }
}

/// The warnings that a worker gives only once.
#[derive(Default)]
pub(super) struct Warned {
    of_growth: bool,
    of_deadlock: bool,
    of_halt: bool,
}

impl Core {
    /// Whether a message of `length` may go now. The peer is asked if need be.
    pub(super) fn ask_credit(&mut self, id: PeerId, length: usize, need: Need) -> Verdict {
        let Some(peer) = self.peers.get_mut(id) else { return Verdict::Pending };
        let (bytes, standing) = (length.saturating_add(OVERHEAD), &mut peer.credit.standing[need as usize]);
        match *standing {
            Standing::Asking(_) => Verdict::Pending,
            Standing::Refused(refused) if bytes >= refused => Verdict::Refused,
            _ if peer.credit.available >= bytes => Verdict::Granted,
            _ => {
                *standing = Standing::Asking(bytes);
                self.post(id, Message::Ask { bytes, need });
                Verdict::Pending
            }
        }
    }

    pub(super) fn on_credit(&mut self, id: PeerId, bytes: usize, answers: Option<Need>) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.credit.available = peer.credit.available.saturating_add(bytes);
        if let Some(need) = answers {
            peer.credit.standing[need as usize] = Standing::Open;
            self.hand_over_due(id);
        }
    }

    pub(super) fn on_refusal(&mut self, id: PeerId, bytes: usize, need: Need) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        // The answer to an earlier wish may have crossed the question.
        let standing = &mut peer.credit.standing[need as usize];
        if !matches!(*standing, Standing::Asking(asked) if asked != bytes) {
            *standing = Standing::Refused(bytes);
        }
        self.hand_over_due(id);
        self.tend(id);
    }

    pub(super) fn on_ask(&mut self, id: PeerId, bytes: usize, need: Need) {
        let (Some(peer), budget) = (self.peers.get_mut(id), &mut self.budget) else { return };
        if bytes > 0 {
            budget.widen(&mut peer.account, 4 * bytes);
        }
        match budget.answer(&mut peer.account, bytes, need) {
            Some(bytes) => self.post(id, Message::Credit { bytes, answers: Some(need) }),
            None => {
                self.post(id, Message::Refusal { bytes, need });
                self.tend(id);
            }
        }
    }

    pub(super) fn on_halt(&mut self, id: PeerId, is_halted: bool) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.credit.is_halted = is_halted;
        self.tend(id);
    }

    pub(super) fn on_recall(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        // What waits to leave is about to use it.
        let bytes =
            if peer.outbox.has_operations() { 0 } else { peer.credit.available.saturating_sub(FLOOR) };
        peer.credit.available -= bytes;
        self.post(id, Message::Return { bytes });
    }

    pub(super) fn on_return(&mut self, id: PeerId, bytes: usize) {
        if let Some(peer) = self.peers.get_mut(id) {
            self.budget.take_back(&mut peer.account, bytes);
        }
    }

    /// Gives a peer what it was refused, or what can be spared if it is running low.
    #[inline(never)]
    pub(super) fn top_up(&mut self, id: PeerId) {
        let (Some(peer), budget) = (self.peers.get_mut(id), &mut self.budget) else { return };
        let account = &mut peer.account;
        let answers = Need::ALL.map(|need| {
            let bytes = budget.answer(account, account.wanted(need)?, need)?;
            Some(Message::Credit { bytes, answers: Some(need) })
        });
        let spare = budget.spare_for(account).map(|bytes| Message::Credit { bytes, answers: None });
        let is_halted = budget.is_overrun_by(account) && peer.error.is_none();
        let halt = (mem::replace(&mut account.is_halted, is_halted) != is_halted)
            .then_some(Message::Halt { is_halted });
        if is_halted && !mem::replace(&mut self.warned.of_halt, true) {
            rucx_ucs::warn!(
                "{peer} must wait: so many messages are unreceived that even their list takes {}. A larger \
                 UCX_UNEXPECTED_BUDGET allows more",
                Size(budget.buffered as u64)
            );
        }
        answers.into_iter().chain([spare, halt]).flatten().for_each(|message| self.post(id, message));
        if is_halted {
            self.tend(id);
        }
    }

    /// Accounts for buffered data that the owner has taken.
    #[inline(always)]
    pub(super) fn release(&mut self, id: PeerId, length: usize, need: Need) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        self.budget.release(&mut peer.account, length, need);
        if peer.account.is_low() || peer.account.is_refused {
            self.top_up(id);
        } else if peer.error.is_some() {
            self.forget_if_unused(id);
        }
    }

    /// Serves a peer that waits for room, and withdraws the wishes that nothing of ours has any more.
    pub(super) fn tend_credit(&mut self, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| peer.account.is_refused || peer.account.is_halted) {
            self.top_up(id);
        }
        for need in Need::ALL {
            let Some(peer) = self.peers.get_mut(id) else { return };
            let is_wanted =
                peer.outbox.has_operations() || need == Need::Tagged && !peer.handovers.is_empty();
            let standing = &mut peer.credit.standing[need as usize];
            if matches!(standing, Standing::Refused(_)) && !is_wanted {
                *standing = Standing::Asking(0);
                self.post(id, Message::Ask { bytes: 0, need });
            }
        }
    }

    /// Asks idle peers for the credit that others need.
    pub(super) fn recall_credit(&mut self, now: Instant) {
        self.budget.is_tied_up = false;
        let mut cursor = 0;
        while let Some(id) = self.peers.next_where(&mut cursor, |peer| peer.link.is_some()) {
            if self.peers.get_mut(id).is_some_and(|peer| self.budget.should_recall(&mut peer.account, now)) {
                self.post(id, Message::Recall {});
            }
        }
    }

    /// Workers that each wait for the next to have room would wait for ever, so they make room.
    pub(super) fn break_deadlock(&mut self, is_stuck: bool, now: Instant) {
        let budget = Size(self.budget.configured() as u64);
        match self.budget.grow_if(is_stuck, now) {
            Some(true) if !mem::replace(&mut self.warned.of_growth, true) => rucx_ucs::warn!(
                "keeping more than UCX_UNEXPECTED_BUDGET ({budget}) of unreceived messages, since this worker waits \
                 for room at a peer while peers wait for room here. Receive sooner, or raise the setting"
            ),
            Some(false) if !mem::replace(&mut self.warned.of_deadlock, true) => rucx_ucs::warn!(
                "this worker waits for room at a peer while peers wait for room here, and there is no memory to \
                 keep more than it has already beyond UCX_UNEXPECTED_BUDGET ({budget}). It must receive to go on"
            ),
            _ => {}
        }
    }
}
