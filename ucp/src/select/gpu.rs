//! What each protocol costs when the data is a GPU's.

use rucx_ucs::cost::{Cost, Seconds};

use super::{Candidate, Protocol};

/// What the model knows of a host's GPUs, for one peer.
#[derive(Clone, PartialEq)]
pub(crate) struct GpuModel {
    /// A copy between a GPU and pinned memory.
    pub staging: Cost,
    /// The name and cost of a copy through a mapping of the peer's memory, or why there is none.
    pub ipc: Result<(String, Cost), String>,
}

impl Default for GpuModel {
    fn default() -> GpuModel {
        GpuModel { staging: Cost::FREE, ipc: Err("there is no CUDA driver".into()) }
    }
}

impl GpuModel {
    /// A copy through a mapping, after control messages that cost `preamble`.
    pub(super) fn mapped(&self, protocol: Protocol, preamble: Cost) -> Candidate {
        match &self.ipc {
            Ok((name, cost)) => Candidate::new(protocol, name, preamble + *cost),
            Err(reason) => Candidate::impossible(protocol, reason),
        }
    }

    /// `messages`, staged at as many `ends`. Staging overlaps them, so the slower of the two sets the speed.
    pub(super) fn staged(&self, messages: Candidate, ends: f64) -> Candidate {
        let stage = |cost: Cost| Cost {
            fixed: Seconds(cost.fixed.0 + self.staging.fixed.0 * ends),
            per_byte: Seconds(cost.per_byte.0.max(self.staging.per_byte.0)),
        };
        Candidate { cost: messages.cost.map(stage), ..messages }
    }
}
