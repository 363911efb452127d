//! Counting a queue pair's packets.
//!
//! A device takes each packet once and in order, and numbers them. So the number that a stopped queue pair expects next
//! says how far its peer's requests got, even if no acknowledgement came back.

use super::abi::ibv_mtu;

/// Sequence numbers, and so counts, start again after this many.
pub const CYCLE: usize = 1 << 24;

/// The most data in one packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mtu(pub ibv_mtu::Type);

impl Mtu {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        128 << self.0
    }

    /// How many sequence numbers a request of `len` bytes takes. A read's are those of its answer.
    #[inline(always)]
    pub fn packets(self, len: usize) -> usize {
        (len.saturating_sub(1) >> self.bytes().trailing_zeros()) + 1
    }
}

/// A number of packets, less any whole cycles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count(u32);

impl Count {
    const ZERO: Count = Count(0);

    pub fn between(first: u32, next: u32) -> Count {
        Count(next.wrapping_sub(first) % CYCLE as u32)
    }

    pub fn get(self) -> u32 {
        self.0
    }
}

/// The packets of the requests that a connection's present queue pair has finished.
#[derive(Default)]
pub struct Tally {
    pub mtu: Mtu,
    retired: u32,
    /// Whether the peer's device has ever counted nothing, although it had acknowledged something.
    has_stood_still: bool,
}

impl Tally {
    pub fn restart(&mut self, mtu: Mtu) {
        (self.mtu, self.retired) = (mtu, 0);
    }

    #[inline(always)]
    pub fn note(&mut self, len: usize) {
        self.retired = self.retired.wrapping_add(self.mtu.packets(len) as u32);
    }

    /// How many more the peer's device says that it has taken. `ours` is what this end's device says of its own.
    pub fn beyond(&mut self, theirs: Count, ours: Option<Count>) -> Option<usize> {
        let beyond = Count::between(self.retired, theirs.0);
        if theirs == Count::ZERO {
            // A device that does not count says the same. Only an acceptor can have had nothing acknowledged, and its
            // own device has taken the dialer's proof, which shows whether devices of this kind count.
            self.has_stood_still |= beyond != Count::ZERO;
            if self.has_stood_still || ours.is_none_or(|ours| ours == Count::ZERO) {
                return None;
            }
        }
        Some(beyond.0 as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MTU: Mtu = Mtu(ibv_mtu::IBV_MTU_4096);

    #[test]
    fn even_an_empty_request_takes_a_packet() {
        assert_eq!([0, 1, 4096, 4097].map(|len| MTU.packets(len)), [1, 1, 1, 2]);
    }

    #[test]
    fn sequence_numbers_and_counts_may_both_wrap() {
        let (first, mut tally) = (CYCLE as u32 - 2, Tally::default());
        tally.restart(MTU);
        tally.note(8);
        assert_eq!(tally.beyond(Count::between(first, 3), None), Some(4));
        tally.note((CYCLE - 2) * MTU.bytes());
        assert_eq!(tally.beyond(Count::between(first, 3), None), Some(6));
    }

    #[test]
    fn a_count_of_nothing_is_believed_only_while_both_devices_seem_to_count() {
        let mut tally = Tally::default();
        let ours = [None, Some(Count::ZERO), Some(Count(1))];
        assert_eq!(ours.map(|ours| tally.beyond(Count::ZERO, ours)), [None, None, Some(0)]);
        tally.note(8);
        assert_eq!(tally.beyond(Count::ZERO, Some(Count(1))), None);
        tally.restart(MTU);
        assert_eq!(tally.beyond(Count::ZERO, Some(Count(1))), None);
    }
}
