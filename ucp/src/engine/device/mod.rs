//! Data that a device moves between registered memory, with neither processor copying it.
//!
//! A connection has a rail for each pair of such devices. Each piece of work on a rail is a flight.

mod flight;
mod one_sided;
mod rails;
mod regions;
mod rendezvous;

use rucx_ucs::Result;
use rucx_uct::registration::{Access, Extent, Region, Registry};
use rucx_uct::{Piece, Span};

use self::flight::{Flight, FlightId};
pub(crate) use self::one_sided::{Underway, Way};
pub(crate) use self::rails::{MAX_RAILS, Rail, Rails, label, transport_of};
pub(crate) use self::regions::pin_region;
pub(crate) use self::rendezvous::RailKeys;
use super::Core;
use super::context::Context;
use super::peer::{IfaceId, PeerId};
use super::slab::Slab;

/// A worker's part in all this.
pub(crate) struct Devices {
    /// By interface. They are the worker's own, so that a hit contends with no other worker.
    registries: Vec<Option<Registry>>,
    flights: Slab<FlightId, Flight>,
    /// Peers with flights that wait for room.
    stalled: Vec<PeerId>,
}

impl Devices {
    pub fn new(context: &Context) -> Devices {
        let registries = context.domains().iter().map(|domain| domain.registry().map(Registry::sibling));
        Devices { registries: registries.collect(), flights: Slab::default(), stalled: Vec::new() }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    /// Registers `span` through the cache. Whoever is refused copies instead; the registry logs the remedy.
    fn pin(&self, iface: IfaceId, span: Span, access: Access) -> Option<(Piece, Region)> {
        let registry = self.registries[iface.index()].as_ref()?;
        let pinned = registry
            .register(extent(span), access)
            .and_then(|region| Ok((Piece { span, keys: region.authorize(extent(span), access)? }, region)));
        pinned.inspect_err(|error| rucx_ucs::debug!("copying {} bytes: {error}", span.len())).ok()
    }
}

fn extent(span: Span) -> Extent {
    Extent::new(span.start().addr(), span.len())
}

impl Core {
    /// Registers `memory` for reading and for writing, with each device that will have it.
    pub(super) fn pin_everywhere(&self, memory: Span) -> Vec<Region> {
        let devices = (0..self.ifaces.len() as u8).map(IfaceId).filter(|iface| self.is_device(*iface));
        let uses = devices.flat_map(|iface| [(iface, Access::READ), (iface, Access::WRITE)]);
        uses.filter_map(|(iface, access)| Some(self.devices.pin(iface, memory, access)?.1)).collect()
    }

    fn rails(&mut self, peer: PeerId) -> Option<&mut Rails> {
        self.peers.get_mut(peer)?.link.as_mut()?.rails.as_deref_mut()
    }

    /// The rails that a peer's message says it has.
    fn rails_named_by(&mut self, peer: PeerId) -> Result<&mut Rails> {
        self.rails(peer).ok_or_else(|| super::wire::violation("it named a device that is not connected"))
    }
}
