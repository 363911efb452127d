//! A worker's RDMA ports, as its address lists them for dialers to choose from.

use rucx_uct::FabricPort;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Port {
    /// Its domain's label.
    pub label: String,
    pub fabric: FabricPort,
    /// Whether the worker wants a rail on it before any other: it runs the atomics, or has a listener's address.
    pub is_needed: bool,
}

/// Each port's place in a worker's order of preference, in four bits.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Places(u64);

impl Places {
    pub const NONE: Places = Places(0);
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ports {
    /// By label, so that the workers of one host differ only in `places`.
    pub all: Vec<Port>,
    pub places: Places,
    /// The most rails that it has to one peer.
    pub max_rails: u8,
}

impl Ports {
    const MAX: usize = 16;

    /// Takes the best of `preferred`, which are in order.
    pub fn new(preferred: impl Iterator<Item = Port>, max_rails: u8) -> Ports {
        let mut placed: Vec<_> = (0..).zip(preferred).take(Ports::MAX).collect();
        placed.sort_by(|(_, one), (_, other)| one.label.cmp(&other.label));
        let places = Places(placed.iter().rev().fold(0, |later, (place, _)| later << 4 | place));
        Ports { all: placed.into_iter().map(|(_, port)| port).collect(), places, max_rails }
    }

    /// Each port with its place, of which 0 is the best.
    pub fn placed(&self) -> impl Iterator<Item = (u8, &Port)> {
        (0..Ports::MAX).map(|index| (self.places.0 >> (4 * index) & 0xf) as u8).zip(&self.all)
    }
}
