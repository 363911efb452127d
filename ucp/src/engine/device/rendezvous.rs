//! Rendezvous by RDMA: the sender registers its buffer, and the receiver's devices read it in stripes.
//!
//! Whenever either side cannot, for want of a registration or of a rail, the data is pulled in messages.

use rucx_ucs::{Result, Status};
use rucx_uct::registration::Access;
use rucx_uct::{Piece, RemoteAddress, Span, Target};

use super::MAX_RAILS;
use super::flight::{Flight, FlightId, Task};
use crate::engine::Core;
use crate::engine::peer::{Lane, PeerId};
use crate::engine::request::Stage;
use crate::engine::types::RequestId;
use crate::engine::wire::Message;
use crate::select::{Operation, Protocol};

/// Stripes begin at multiples of this, so that no packet but the last is short.
const STRIPE_UNIT: usize = 4096;

/// A buffer's remote key on each rail for which it is registered.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RailKeys([Option<u32>; MAX_RAILS]);

impl RailKeys {
    fn message(self, send: RequestId, address: RemoteAddress) -> Message {
        let rails = self.0.iter().rev().fold(0, |mask, key| mask << 1 | u64::from(key.is_some()));
        let [a, b, c, d] = self.0.map(|key| u64::from(key.unwrap_or(0)));
        Message::Exposed { send, address, rails, low_keys: a | b << 32, high_keys: c | d << 32 }
    }

    pub fn from_words(rails: u64, low_keys: u64, high_keys: u64) -> RailKeys {
        let keys = [low_keys, low_keys >> 32, high_keys, high_keys >> 32];
        RailKeys(std::array::from_fn(|slot| (rails >> slot & 1 != 0).then_some(keys[slot] as u32)))
    }
}

/// What one rail can read.
#[derive(Clone, Copy)]
struct Reader {
    lane: Lane,
    key: u32,
    speed: f64,
    longest: usize,
}

/// Cuts `len` bytes in proportion to `speeds`.
fn stripes(len: usize, speeds: [f64; MAX_RAILS]) -> [std::ops::Range<usize>; MAX_RAILS] {
    let edge = |slot: usize| match speeds[slot..].iter().sum::<f64>() {
        0.0 => len,
        later => {
            let earlier: f64 = speeds[..slot].iter().sum();
            ((len as f64 * earlier / (earlier + later)) as usize).next_multiple_of(STRIPE_UNIT).min(len)
        }
    };
    std::array::from_fn(|slot| edge(slot)..edge(slot + 1))
}

impl Core {
    /// Registers a send that is about to be announced, on the rails that the model picks, and tells the peer.
    #[inline(never)]
    pub(in crate::engine) fn expose(&mut self, send: RequestId) -> Option<()> {
        let request = self.requests.get(send)?;
        let (peer, memory) = (request.peer, request.buffer.contiguous().filter(|memory| !memory.is_empty())?);
        let link = self.peers.get_mut(peer)?.link.as_mut()?;
        let (rails, choice) =
            (link.rails.as_mut()?, link.tables.choice(Operation::Rendezvous, memory.len())?);
        rails.exposed.try_reserve(1).ok()?;
        let (mut keys, mut pins) = (RailKeys::default(), [const { None }; MAX_RAILS]);
        for (slot, rail) in rails.each().filter(|(_, rail)| choice.uses(&rail.model.name)) {
            let Some((piece, pin)) = self.devices.pin(rail.lane.iface, memory, Access::REMOTE_READ) else {
                break;
            };
            (keys.0[slot], pins[slot]) = (Some(piece.keys.remote), Some(pin));
        }
        if keys != RailKeys::default() {
            rails.exposed.insert(send, pins);
            self.post(peer, keys.message(send, memory.address()));
        }
        Some(())
    }

    pub(in crate::engine) fn on_exposed(
        &mut self,
        peer: PeerId,
        send: RequestId,
        address: RemoteAddress,
        keys: RailKeys,
    ) -> Result<()> {
        let offered = &mut self.rails_named_by(peer)?.offered;
        if offered.try_reserve(1).is_ok() {
            offered.insert(send, (address, keys));
        }
        Ok(())
    }

    /// The peer will not read `send`, or no more. Says whether it could have.
    #[inline]
    pub(in crate::engine) fn end_exposure(&mut self, peer: PeerId, send: RequestId) -> bool {
        self.rails(peer).is_some_and(|rails| rails.exposed.remove(&send).is_some())
    }

    /// We have told the peer that we will not read `send`.
    #[inline]
    pub(in crate::engine) fn forget_offer(&mut self, peer: PeerId, send: RequestId) {
        self.rails(peer).and_then(|rails| rails.offered.remove(&send));
    }

    /// Starts reading `send` into a receive. False if it has to be pulled instead.
    #[inline(never)]
    pub(in crate::engine) fn fetch_by_device(
        &mut self,
        id: RequestId,
        peer: PeerId,
        send: RequestId,
    ) -> bool {
        let Some((memory, address, readers)) = self.plan_fetch(id, peer, send) else { return false };
        self.requests
            .get_mut(id)
            .into_iter()
            .for_each(|request| request.stage = Stage::Arriving { confirm: Some(send) });
        let stripes = stripes(memory.len(), readers.map(|reader| reader.map_or(0.0, |reader| reader.speed)));
        let mut shares =
            readers.into_iter().zip(stripes).filter_map(|(reader, stripe)| Some((reader?, stripe)));
        let is_queued = shares.all(|(Reader { lane, key, longest, .. }, stripe)| {
            if stripe.is_empty() {
                return true;
            }
            // The whole buffer, so that another cut of it is a hit too.
            let Some((Piece { keys, .. }, pin)) = self.devices.pin(lane.iface, memory, Access::READ) else {
                return false;
            };
            let mut pin = Some(pin);
            stripe.clone().step_by(longest).all(|start| {
                let span = memory.take(stripe.end).skip(start).take(longest);
                let (task, at) = (
                    Task::Fetch { into: Piece { span, keys }, send },
                    Target { address: address.offset(start), key },
                );
                let pin = pin.take_if(|_| start + span.len() == stripe.end);
                self.queue_flight(Flight {
                    peer,
                    endpoint: Default::default(),
                    lane,
                    task,
                    at,
                    request: Some(id),
                    pin,
                    is_posted: false,
                })
                .is_ok()
            })
        });
        if is_queued {
            self.launch();
        } else {
            self.ground(id, peer);
        }
        is_queued
    }

    fn plan_fetch(
        &mut self,
        id: RequestId,
        peer: PeerId,
        send: RequestId,
    ) -> Option<(Span, RemoteAddress, [Option<Reader>; MAX_RAILS])> {
        let link = self.peers.get_mut(peer)?.link.as_mut()?;
        let rails = link.rails.as_mut()?;
        let ((address, keys), request) = (rails.offered.remove(&send)?, self.requests.get(id)?);
        let memory = request.buffer.contiguous()?.take(request.end);
        let readers = std::array::from_fn(|slot| {
            let rail = rails.slots[slot].as_ref()?;
            let (attr, key) = (&rail.model.attr, keys.0[slot]?);
            Some(Reader {
                lane: rail.lane,
                key,
                speed: attr.bandwidth.0,
                longest: attr.transfers?.pinned.max.max(1),
            })
        });
        let is_best = link.tables.protocol(Operation::Rendezvous, memory.len()) == Protocol::RendezvousRdma;
        (is_best && readers.iter().any(Option::is_some)).then_some((memory, address, readers))
    }

    pub(super) fn end_fetch(&mut self, flight: &Flight, send: RequestId, landed: Result<usize>) {
        let Some((id, request)) = flight.request.and_then(|id| Some((id, self.requests.get_mut(id)?))) else {
            return;
        };
        if let Ok(len) = landed {
            request.done += len;
            return self.end_receive_if_whole(id);
        }
        // If that was the lane for messages, the peer is about to be reported as lost.
        if self.link(flight.peer).is_some_and(|link| link.messages != flight.lane) {
            self.ground(id, flight.peer);
            self.requests.get_mut(id).into_iter().for_each(|request| request.done = 0);
            self.pull(id, send);
        }
    }

    /// Tells the peer that an aborted send's buffer no longer holds the message.
    ///
    /// The pages stay pinned until it answers, since a refused read would end the whole connection.
    pub(super) fn revoke(&mut self, send: RequestId, peer: PeerId) {
        let is_exposed = self.rails(peer).is_some_and(|rails| rails.exposed.contains_key(&send));
        if let Some(lane) = self.link(peer).map(|link| link.messages).filter(|_| is_exposed) {
            self.post(peer, Message::Revoke { send });
            // The peer must have this before it can read anything that the caller writes next.
            let has_left = self.peers.get(peer).is_some_and(|peer| peer.outbox.takes_control());
            if !(self.outwait(peer, lane) && has_left) {
                let lanes: Vec<_> = self.rails(peer).iter().flat_map(|rails| rails.lanes()).collect();
                lanes.into_iter().for_each(|lane| self.ifaces[lane.iface.index()].halt(lane.ep));
            }
        }
    }

    /// A read counts only if no revocation came before it ended, and that comes by another queue.
    pub(super) fn heed_revocation(&mut self, id: FlightId) {
        let fetch = self.devices.flights.get(id).filter(|flight| matches!(flight.task, Task::Fetch { .. }));
        if let Some(lane) = fetch.and_then(|flight| Some(self.link(flight.peer)?.messages)) {
            self.catch_up(lane.iface);
        }
    }

    pub(in crate::engine) fn on_revoke(&mut self, peer: PeerId, send: RequestId) {
        let is_reading = |flight: &Flight| {
            flight.peer == peer
                && flight.request.is_some()
                && matches!(flight.task, Task::Fetch { send: read, .. } if read == send)
        };
        let reader = self
            .devices
            .flights
            .iter()
            .find(|(_, flight)| is_reading(flight))
            .and_then(|(_, flight)| flight.request);
        reader.into_iter().for_each(|receive| self.abort(receive, self.withdrawn(peer)));
        self.post(peer, Message::Done { send, failure: Some(Status::Canceled) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_cover_a_message_in_proportion_to_the_speeds() {
        const K: usize = 1024;
        let lens = |len, speeds| stripes(len, speeds).map(|stripe| stripe.len());
        assert_eq!(stripes(400 * K + 1, [3.0, 0.0, 1.0, 0.0])[2], 300 * K..400 * K + 1);
        assert_eq!(lens(400 * K + 1, [3.0, 0.0, 1.0, 0.0]), [300 * K, 0, 100 * K + 1, 0]);
        assert_eq!(lens(64 * K, [1e9; 4]), [16 * K; 4]);
        assert_eq!(lens(100, [1.0, 1.0, 0.0, 0.0]), [100, 0, 0, 0]);
        assert_eq!(lens(9 * K, [0.0, 0.0, 0.0, 5.0]), [0, 0, 0, 9 * K]);
    }

    #[test]
    fn keys_survive_the_wire() {
        let keys = RailKeys([Some(0), None, Some(u32::MAX), Some(7)]);
        let Message::Exposed { rails, low_keys, high_keys, .. } =
            keys.message(RequestId(1), RemoteAddress(2))
        else {
            unreachable!()
        };
        assert_eq!(RailKeys::from_words(rails, low_keys, high_keys), keys);
    }
}
