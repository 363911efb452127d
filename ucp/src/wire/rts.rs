//! What a sender offers in a rendezvous.

use rucx_uct::RemoteAddress;

use super::claim_word::ClaimWord;
use super::message::Message;
use super::word::{AmLabel, LabelParts};
use crate::types::{Label, RequestId};

/// The most devices that one connection uses.
pub(crate) const MAX_RAILS: usize = 4;

/// A message whose data is still with its sender.
#[derive(Clone, Copy)]
pub(crate) struct Rts {
    pub send: RequestId,
    pub length: usize,
    /// Where the data is, if there is an `offer`.
    pub address: RemoteAddress,
    pub offer: Option<Offer>,
}

/// A way to reach the data with no message.
#[derive(Clone, Copy)]
pub(crate) enum Offer {
    Claim(ClaimWord),
    Keys(RailKeys),
}

impl Rts {
    /// One whose data can come only in messages.
    pub fn bare(send: RequestId, length: usize) -> Rts {
        Rts { send, length, address: RemoteAddress::default(), offer: None }
    }

    pub fn claim(self) -> Option<ClaimWord> {
        if let Some(Offer::Claim(claim)) = self.offer { Some(claim) } else { None }
    }

    pub fn tagged(self, label: Label) -> Message {
        let (Rts { send, length, address, .. }, (parts, tag, data)) = (self, LabelParts::of(label));
        Message::Rts { parts, tag, data, send, length, address, claim: self.claim() }
    }

    pub fn active(self, label: AmLabel) -> Message {
        Message::ActiveRts {
            label,
            send: self.send,
            length: self.length,
            address: self.address,
            claim: self.claim(),
        }
    }
}

/// A buffer's remote key on each rail for which it is registered.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RailKeys {
    rails: u8,
    keys: [u32; MAX_RAILS],
}

impl RailKeys {
    pub fn get(self, slot: usize) -> Option<u32> {
        (self.rails >> slot & 1 != 0).then_some(self.keys[slot])
    }

    pub fn set(&mut self, slot: usize, key: u32) {
        (self.rails, self.keys[slot]) = (self.rails | 1 << slot, key);
    }

    pub fn message(self) -> Message {
        let [low_keys, high_keys] = zerocopy::transmute!(self.keys);
        Message::Keys { rails: self.rails.into(), low_keys, high_keys }
    }

    pub fn from_words(rails: u64, low_keys: u64, high_keys: u64) -> RailKeys {
        RailKeys { rails: rails as u8, keys: zerocopy::transmute!([low_keys, high_keys]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_survive_the_wire_with_their_gaps() {
        let mut keys = RailKeys::default();
        [(0, 0), (2, u32::MAX), (3, 7)].into_iter().for_each(|(slot, key)| keys.set(slot, key));
        let Message::Keys { rails, low_keys, high_keys } = keys.message() else { panic!() };
        let read = RailKeys::from_words(rails, low_keys, high_keys);
        assert_eq!([0, 1, 2, 3].map(|slot| read.get(slot)), [Some(0), None, Some(u32::MAX), Some(7)]);
    }
}
