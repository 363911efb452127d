//! What a device's domain shares with its interfaces, and what a connection through it costs.

use std::sync::{Arc, Once};

use rucx_ucs::Error;
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};

use super::counters::AllCounters;
use super::device::Device;
use super::events::Events;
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
    /// How long a control connection may go unanswered. An idle queue pair never notices a lost host.
    pub partition_timeout: Seconds,
    reported: Once,
}

impl Adapter {
    pub fn new(device: Arc<Device>, partition_timeout: Seconds) -> Adapter {
        Adapter {
            device,
            events: Arc::default(),
            counters: AllCounters::default(),
            partition_timeout,
            reported: Once::new(),
        }
    }

    pub fn typical_attr(&self) -> IfaceAttr {
        self.attr(self.device.tuning.inline, self.device.port.bandwidth)
    }

    /// Says once why a worker could not get its queues, since another transport may take over unnoticed.
    pub fn report_unusable(&self, error: &Error) {
        self.reported.call_once(|| rucx_ucs::warn!("not using {}: {error}", self.device.name));
    }

    /// The attributes of a connection whose work requests hold `inline` bytes.
    pub fn attr(&self, inline: usize, bandwidth: Bandwidth) -> IfaceAttr {
        let device = &self.device;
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
            ..IfaceAttr::new(Reach::Fabric, LATENCY, OVERHEAD, bandwidth)
        }
    }
}
