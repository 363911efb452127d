//! Cutting one transfer into a stripe for each of several rails.

use std::ops::Range;

use arrayvec::ArrayVec;
use rucx_uct::registration::Access;
use rucx_uct::{Piece, RemoteAddress, Target};

use super::cx::Cx;
use super::ifaces::Lane;
use super::link::Rail;
use crate::memory::Pin;
use crate::types::RequestId;
use crate::wire::MAX_RAILS;

/// Stripes begin at multiples of this, so that no packet but the last is short.
const UNIT: usize = 4096;

/// One rail's share of a transfer. It keeps the buffer registered.
pub(crate) struct Stripe {
    pub lane: Lane,
    memory: Piece,
    at: Target,
    /// The most that the rail takes at once.
    longest: usize,
    _pin: Pin,
}

pub(crate) type Stripes = ArrayVec<Stripe, MAX_RAILS>;

impl Stripe {
    /// Each piece of work for the device, in order.
    pub fn pieces(&self) -> impl Iterator<Item = (Piece, Target)> {
        (0..self.memory.span.len()).step_by(self.longest).map(|start| {
            let piece = Piece { span: self.memory.span.skip(start).take(self.longest), ..self.memory };
            (piece, Target { address: self.at.address.offset(start), ..self.at })
        })
    }

    /// Its last byte at the peer.
    pub fn end(&self) -> Target {
        Target { address: self.at.address.offset(self.memory.span.len() - 1), ..self.at }
    }
}

/// Shares a request's data, which is at `remote` at the peer, among the rails that have their links and a `key` for
/// that, and will register our buffer. `None` if none will.
pub(crate) fn cut(
    cx: &Cx,
    id: RequestId,
    remote: RemoteAddress,
    access: Access,
    key: impl Fn(usize, &Rail) -> Option<u32>,
) -> Option<Stripes> {
    let request = cx.requests.get(id)?;
    let (mut speeds, mut usable) = ([0.0; MAX_RAILS], ArrayVec::<_, MAX_RAILS>::new());
    for (slot, rail) in
        cx.link(request.conn)?.rails.as_ref()?.each().filter(|(_, rail)| !cx.ifaces.is_rerouted(rail.lane))
    {
        let Some((key, limits)) = key(slot, rail).zip(rail.model.attr.transfers) else { continue };
        // The whole buffer, so that another cut of it is a hit too.
        if let Some(pinned) = cx.registrations.pin(rail.lane.iface, &request.buffer, request.end, access) {
            speeds[slot] = rail.model.attr.bandwidth.0;
            usable.push((slot, rail.lane, key, limits.pinned.max.max(1), pinned));
        }
    }
    let shares = shares(request.end, speeds);
    let stripes = usable.into_iter().filter_map(|(slot, lane, key, longest, (whole, _pin))| {
        let share = Some(&shares[slot]).filter(|share| !share.is_empty())?;
        let memory = Piece { span: whole.span.take(share.end).skip(share.start), ..whole };
        Some(Stripe { lane, memory, at: Target { address: remote.offset(share.start), key }, longest, _pin })
    });
    Some(stripes.collect::<Stripes>()).filter(|stripes| !stripes.is_empty())
}

/// Cuts `len` bytes in proportion to `speeds`.
fn shares(len: usize, speeds: [f64; MAX_RAILS]) -> [Range<usize>; MAX_RAILS] {
    let edge = |slot: usize| match speeds[slot..].iter().sum::<f64>() {
        0.0 => len,
        later => {
            let earlier: f64 = speeds[..slot].iter().sum();
            ((len as f64 * earlier / (earlier + later)) as usize).next_multiple_of(UNIT).min(len)
        }
    };
    std::array::from_fn(|slot| edge(slot)..edge(slot + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_cover_a_message_in_proportion_to_the_speeds() {
        const K: usize = 1024;
        let lens = |len, speeds| shares(len, speeds).map(|stripe| stripe.len());
        assert_eq!(shares(400 * K + 1, [3.0, 0.0, 1.0, 0.0])[2], 300 * K..400 * K + 1);
        assert_eq!(lens(400 * K + 1, [3.0, 0.0, 1.0, 0.0]), [300 * K, 0, 100 * K + 1, 0]);
        assert_eq!(lens(64 * K, [1e9; 4]), [16 * K; 4]);
        assert_eq!(lens(100, [1.0, 1.0, 0.0, 0.0]), [100, 0, 0, 0]);
        assert_eq!(lens(9 * K, [0.0, 0.0, 0.0, 5.0]), [0, 0, 0, 9 * K]);
    }
}
