//! Messages over an interface's queue pairs, in rounds of receiving.

use rucx_ucs::Status;

use super::pairs::Pairs;
use super::receive_queue::Buffer;
use crate::types::{Bytes, Endpoint, Header, Packet, Polled, Sent};

/// This many messages to one peer leave one by one between two rounds of receiving. The rest share segments.
const PROMPT_MESSAGES: u32 = 4;

pub struct Traffic {
    pub pairs: Pairs,
    round: u64,
    in_round: bool,
    /// Whether a sender has been refused in this round.
    pub refused: bool,
}

impl Traffic {
    pub fn new(pairs: Pairs) -> Traffic {
        Traffic { pairs, round: 1, in_round: false, refused: false }
    }

    /// Posts a whole message at once, unless it is part of a burst, which does better to share segments.
    #[inline]
    pub fn write_short(&mut self, ep: Endpoint, kind: u8, word: u64, data: Bytes<'_>) -> bool {
        self.pairs.turn_to(ep);
        let Some(connection) = self.pairs.connections.get_mut(ep) else { return false };
        let is_in_burst = connection.burst.0 == self.round && connection.burst.1 >= PROMPT_MESSAGES;
        !is_in_burst
            && self.pairs.sends.reserve_short(connection, data.len())
            && self.write(ep, Some((&Header::new(kind, [word]), data.len())), &[data]).is_some()
    }

    #[inline]
    pub fn write(
        &mut self,
        ep: Endpoint,
        start: Option<(&Header, usize)>,
        parts: &[Bytes<'_>],
    ) -> Option<Sent> {
        self.pairs.turn_to(ep);
        let connection = self.pairs.connections.get_mut(ep)?;
        let Some(bytes) = self.pairs.sends.write(connection, start, parts) else {
            self.refused = true;
            self.pairs.ring();
            return None;
        };
        if connection.count_in_burst(self.round) > PROMPT_MESSAGES && !self.pairs.sends.has_several() {
            return Some(Sent {
                bytes,
                buffered: (connection.posted < connection.staged).then_some(connection.staged),
                is_corked: false,
            });
        }
        self.pairs.ring();
        Some(Sent { bytes, buffered: None, is_corked: false })
    }

    /// Only a call that gives no packet returns buffers to the device, so the last batch's parts stay intact.
    #[inline(never)]
    pub fn receive(&mut self, out: &mut [Packet]) -> Polled {
        if !std::mem::replace(&mut self.in_round, true) {
            self.pairs.ring();
            (self.round, self.refused) = (self.round + 1, false);
            if self.pairs.poll() > 0 && !self.pairs.failing.is_empty() {
                self.pairs.reap_failed();
            }
        }
        let mut count = 0;
        while count < out.len()
            && let Some(delivery) = self.pairs.receives.arrived.front_mut()
        {
            let ep = delivery.ep;
            if let Some(connection) = self.pairs.connections.get_mut(ep) {
                let mut bytes = match &delivery.buffer {
                    Buffer::Shared(segment) => {
                        self.pairs.receives.shared.filled(*segment, delivery.unread.clone())
                    }
                    Buffer::Rerouted(bytes) => &bytes[delivery.unread.clone()],
                };
                let Ok(taken @ 1..) =
                    connection.deframer.take(&mut bytes, connection.peer, &mut out[count..])
                else {
                    self.pairs.fail(ep, Status::Io.because("the peer sent a malformed segment"));
                    self.pairs.receives.discard(ep);
                    continue;
                };
                (delivery.unread.start, count) = (delivery.unread.end - bytes.len(), count + taken);
                if !bytes.is_empty() {
                    continue;
                }
                connection.owed = connection.ours.window.get().min(connection.owed + 1);
                if connection.owes_much() && !std::mem::replace(&mut connection.owing, true) {
                    self.pairs.owing.push(ep);
                }
            }
            self.pairs.receives.pop();
        }
        if let Some(packet) = out.get_mut(count)
            && let Some(connection) =
                self.pairs.ending.pop_front().and_then(|ep| self.pairs.connections.get(ep))
        {
            packet.set_closed(connection.peer, connection.error.clone());
            count += 1;
        }
        if count == 0 {
            self.pairs.settle();
            self.in_round = false;
        }
        Polled { count, has_more: count > 0 }
    }

    pub fn arm(&mut self) -> bool {
        self.pairs.settle();
        let armed = self.pairs.completions.arm();
        // What completed before the arming will wake nobody.
        let has_room = self.pairs.poll_all()
            && (self.refused || !self.pairs.owing.is_empty() || !self.pairs.relaying.is_empty());
        self.pairs.reap_failed();
        armed
            && !has_room
            && self.pairs.receives.arrived.is_empty()
            && self.pairs.sends.completed.is_empty()
            && self.pairs.ending.is_empty()
    }
}
