//! What a device's domain shares with its interfaces, and what a connection through it costs.

use std::sync::{Arc, Once};

use rucx_ucs::Error;
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};

use super::counters::AllCounters;
use super::device::Device;
use super::events::Events;
use super::locality::Locality;
use crate::sys::processor;
use crate::types::framing::MAX_PREAMBLE;
use crate::types::{IfaceAttr, Path, Reach, TransferAttr};

const LATENCY: Seconds = Seconds::nanos(800.0);
const OVERHEAD: Seconds = Seconds::nanos(75.0);
/// The device fetches what is not inline: one more trip over the bus.
const FETCH: Seconds = Seconds::nanos(300.0);
const MEMCPY: Cost = Cost::new(Seconds(0.0), Bandwidth::gigabytes(12.0));

pub struct Adapter {
    pub device: Arc<Device>,
    pub events: Arc<Events>,
    pub counters: AllCounters,
    pub locality: Option<Locality>,
    /// How long a peer's host may leave us unanswered.
    pub partition_timeout: Seconds,
    reported: Once,
}

impl Adapter {
    pub fn new(device: Arc<Device>, partition_timeout: Seconds) -> Adapter {
        Adapter {
            locality: Locality::read(&device.context.sysfs, processor::count()),
            device,
            events: Arc::default(),
            counters: AllCounters::default(),
            partition_timeout,
            reported: Once::new(),
        }
    }

    /// As the calling thread sees it.
    pub fn typical_attr(&self) -> IfaceAttr {
        let distance = self.locality.as_ref().map(Locality::distance_from_thread);
        self.attr(self.device.tuning.inline, self.device.port.bandwidth, distance)
    }

    /// Says once why a worker could not get its queues, since another transport may take over unnoticed.
    pub fn report_unusable(&self, error: &Error) {
        self.reported.call_once(|| rucx_ucs::warn!("not using {}: {error}", self.device.name));
    }

    /// The attributes of a connection whose work requests hold `inline` bytes.
    pub fn attr(&self, inline: usize, bandwidth: Bandwidth, distance: Option<Seconds>) -> IfaceAttr {
        let device = &self.device;
        let latency = Seconds(LATENCY.0 + distance.map_or(0.0, |distance| distance.0));
        let fetched = Cost::new(Seconds(OVERHEAD.0 + FETCH.0), bandwidth);
        let segments =
            Cost { fixed: Seconds(0.0), per_byte: Seconds(2.0 * OVERHEAD.0 / device.tuning.segment as f64) };
        let inline = inline.min(device.tuning.segment).checked_sub(MAX_PREAMBLE);
        IfaceAttr {
            inline: inline.map(|max| Path { max, cost: Cost::new(OVERHEAD, bandwidth) + MEMCPY * 2.0 }),
            copy: Some(Path::unlimited(fetched + segments + MEMCPY * 2.0)),
            transfers: Some(TransferAttr {
                pinned: Path { max: device.port.max_transfer, cost: fetched },
                copied: Path { max: device.tuning.segment, cost: fetched + segments + MEMCPY },
                max_pieces: device.max_pieces,
                atomics: device.atomics,
            }),
            distance,
            ..IfaceAttr::new(Reach::Fabric, latency, OVERHEAD, bandwidth)
        }
    }
}
