//! Which of our one-sided operations on a peer are known to have taken effect.

use std::collections::VecDeque;
use std::mem;

use rucx_ucs::Result;

use crate::access::Array;
use crate::collections::try_push;
use crate::credit::OVERHEAD;
use crate::memory::DeviceWork;
use crate::types::RequestId;

/// The most that one reply carries. The target copies what it cannot send at once, so that later puts cannot change it.
pub(crate) const MAX_REPLY: usize = Array::MAX_LENGTH;
/// The most that the replies which a target owes us can take of its memory.
pub(crate) const REPLY_WINDOW: usize = 4 * (MAX_REPLY + OVERHEAD);
/// After so many messages that are not known to have taken effect, more are likely to follow.
const BURST: u64 = 16;

#[derive(Clone, Copy)]
pub(crate) struct PendingReply {
    /// The default, if nothing waits for it.
    pub request: RequestId,
    pub length: usize,
    /// It shows that this many of our messages have taken effect.
    confirms: u64,
    is_read: bool,
}

/// The one-sided work that devices, or the two processes, have under way.
#[derive(Clone, Copy, Default)]
pub(crate) struct Underway {
    pub all: u32,
    pub reads: u32,
    pub atomics: u32,
    /// Whether puts or gets are being copied between the processes. Nothing may overtake those.
    pub is_copying: bool,
}

#[derive(Default)]
pub(crate) struct OneSided {
    sent: u64,
    confirmed: u64,
    pending: VecDeque<PendingReply>,
    /// Those of them that are for gets or atomics.
    reads: usize,
    window_used: usize,
    /// How far a full window must empty before more is asked for, so that those requests leave together.
    reopens_at: Option<usize>,
    /// The puts since the last flush, and whether that followed a single one.
    puts: u8,
    flushes_each_put: bool,
    underway: Underway,
    /// The messages up to this one count towards no burst.
    burst_from: u64,
    /// Set while the blocks of a list are being started.
    pub is_in_list: bool,
    /// Whether a write may have been acknowledged and not be in the peer's memory yet.
    pub has_unlanded_write: bool,
}

impl OneSided {
    /// Counts a message that has no reply, and gives its number.
    pub(super) fn count_message(&mut self) -> u64 {
        self.sent += 1;
        self.sent
    }

    /// Counts a message that has a reply of `length`. False if the peer owes us too much of `window` already.
    pub(super) fn expect_reply(
        &mut self,
        request: RequestId,
        length: usize,
        is_read: bool,
        window: usize,
    ) -> Result<bool> {
        if self.window_used > 0 && self.window_used + length + OVERHEAD > window {
            self.reopens_at.get_or_insert(self.window_used.min(window) * 3 / 4);
        }
        if self.reopens_at.is_some() {
            return Ok(false);
        }
        try_push(&mut self.pending, PendingReply { request, length, confirms: self.sent + 1, is_read })?;
        self.sent += 1;
        self.reads += usize::from(is_read);
        self.window_used += length + OVERHEAD;
        Ok(true)
    }

    pub fn is_window_full(&self) -> bool {
        self.reopens_at.is_some()
    }

    pub fn next_reply(&self) -> Option<PendingReply> {
        self.pending.front().copied()
    }

    /// Notes that the oldest reply has come. Gives its request, and whether that has reopened the window.
    pub fn take_reply(&mut self) -> Option<(RequestId, bool)> {
        let reply = self.pending.pop_front()?;
        self.window_used -= reply.length + OVERHEAD;
        self.reads -= usize::from(reply.is_read);
        self.confirm(reply.confirms);
        Some((reply.request, self.reopens_at.take_if(|at| self.window_used <= *at).is_some()))
    }

    /// Whether a reply that is on its way will confirm all that was sent.
    pub(super) fn will_settle(&self) -> bool {
        self.pending.back().is_some_and(|reply| reply.confirms == self.sent)
    }

    /// Has `flush` end with such a reply, if nothing else waits for that.
    pub fn adopt_reply(&mut self, flush: RequestId) -> bool {
        let is_spare =
            |last: &&mut PendingReply| last.request == RequestId::default() && last.confirms == self.sent;
        self.pending.back_mut().filter(is_spare).map(|last| last.request = flush).is_some()
    }

    /// Counts a put. True if a flush is likely to come next, so that one message should carry both.
    pub fn foresees_flush(&mut self) -> bool {
        self.puts = self.puts.saturating_add(1);
        self.puts == 1 && self.flushes_each_put && self.pending.is_empty()
    }

    pub fn note_flush(&mut self) {
        if self.puts > 0 {
            self.flushes_each_put = mem::take(&mut self.puts) == 1;
        }
    }

    /// Notes that the first `count` messages have taken effect.
    pub fn confirm(&mut self, count: u64) {
        self.confirmed = self.confirmed.max(count.min(self.sent));
    }

    pub fn is_confirmed(&self, message: u64) -> bool {
        message <= self.confirmed
    }

    pub fn underway(&self) -> Underway {
        self.underway
    }

    pub(super) fn count_work(&mut self, work: DeviceWork, change: i32) {
        let Underway { all, reads, atomics, .. } = &mut self.underway;
        *all = all.wrapping_add_signed(change);
        match work {
            DeviceWork::Read(_) | DeviceWork::ReadCopy(_) => *reads = reads.wrapping_add_signed(change),
            DeviceWork::FetchAdd(_) | DeviceWork::CompareSwap { .. } => {
                *atomics = atomics.wrapping_add_signed(change)
            }
            DeviceWork::Write(_) | DeviceWork::WriteCopy(_) => self.has_unlanded_write = true,
        }
    }

    pub fn note_copying(&mut self, is_copying: bool) {
        let was_copying = mem::replace(&mut self.underway.is_copying, is_copying);
        self.underway.all = self.underway.all + u32::from(is_copying) - u32::from(was_copying);
    }

    pub fn is_in_burst(&self) -> bool {
        self.sent - self.confirmed.max(self.burst_from) >= BURST
    }

    /// Notes that waiting for more puts or gets has not paid.
    pub fn end_burst(&mut self) {
        self.burst_from = self.sent;
    }

    /// Whether a get or an atomic has yet to end.
    pub fn is_reading(&self) -> bool {
        self.reads > 0 || self.underway.reads + self.underway.atomics > 0
    }

    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.are_messages_settled() & (self.underway.all == 0)
    }

    #[inline(always)]
    pub fn are_messages_settled(&self) -> bool {
        self.sent == self.confirmed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_window_reopens_once_a_quarter_has_come_and_an_empty_one_takes_anything() {
        const LENGTH: usize = 1000;
        let mut state = OneSided::default();
        let ask = |state: &mut OneSided, length| {
            state.expect_reply(RequestId::default(), length, true, 8 * (LENGTH + OVERHEAD)).unwrap()
        };
        let has_reopened = |state: &mut OneSided| state.take_reply().unwrap().1;
        assert_eq!((0..20).take_while(|_| ask(&mut state, LENGTH)).count(), 8);
        assert!(!has_reopened(&mut state) && !ask(&mut state, 0));
        assert!(has_reopened(&mut state));
        assert_eq!((0..20).take_while(|_| ask(&mut state, LENGTH)).count(), 2);
        assert_eq!((0..8).filter(|_| has_reopened(&mut state)).count(), 1);
        assert!(ask(&mut state, MAX_REPLY) && !ask(&mut state, 0));
        assert!(has_reopened(&mut state) && ask(&mut state, 0));
    }
}
