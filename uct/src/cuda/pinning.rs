//! The choice between pinning the host's memory for a GPU, and staging it through buffers that are pinned already.
//!
//! The driver finds pinned memory by its address. A pin that outlived its mapping would therefore corrupt the
//! application's own copies, and one over a part of a buffer would make them fail. So only whole mappings of
//! rucx's are pinned unasked: once staging them has wasted as much time as their `reg_cost`.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rucx_ucs::Result;
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::fork::PerProcess;
use rucx_ucs::rcache::{Class, Extent};
use rucx_ucs::sync::Mutex;

use super::context::Gpu;
use super::driver::Code;
use super::memory::{Held, is_pinned, pinned_range};
use crate::api::Domain;
use crate::registration::{Access, DeviceKeys, Pin, Pinner, Region};
use crate::types::Span;

/// What staging adds: the processor's copy to or from the staging buffer.
const STAGING: Cost = Cost::new(Seconds(0.0), Bandwidth::gigabytes(12.0));

/// By first address, and then by the record's own.
type Known = BTreeMap<(usize, usize), Weak<Record>>;
static KNOWN: PerProcess<Mutex<Known>> = PerProcess::new(Mutex::default);

pub(super) struct HostPinner;

impl Pinner for HostPinner {
    fn pin(&self, pages: Extent, _: Class) -> Result<Pin> {
        let memory = Span::new(std::ptr::with_exposed_provenance_mut(pages.start), pages.len);
        Ok(Pin::new(DeviceKeys::default(), Held::pin(Gpu::start()?, memory)?))
    }
}

pub(super) struct Record {
    domain: Arc<Domain>,
    memory: Span,
    state: Mutex<State>,
}

enum State {
    /// With the time that this has wasted so far.
    Staged(Seconds),
    Pinned {
        _registration: Region,
    },
    Refused,
}

/// The host's memory, which may be pinned for as long as this lives. Drop it before the memory is unmapped.
pub struct Pinnable(Arc<Record>);

impl Pinnable {
    /// `memory` is pinned through `domain` once that has become worth its cost.
    pub fn new(domain: &Arc<Domain>, memory: Span) -> Pinnable {
        Pinnable::having_wasted(Seconds(0.0), domain, memory)
    }

    /// `memory` is pinned now if a GPU is at hand, and otherwise at its first copy to or from one.
    pub fn eager(domain: &Arc<Domain>, memory: Span) -> Pinnable {
        let pinnable = Pinnable::having_wasted(Seconds(f64::INFINITY), domain, memory);
        if let Some(gpu) = Gpu::at_hand() {
            pinnable.0.pin_if_due(gpu, 0);
        }
        pinnable
    }

    fn having_wasted(time: Seconds, domain: &Arc<Domain>, memory: Span) -> Pinnable {
        let pinnable = Pinnable(Arc::new(Record {
            domain: domain.clone(),
            memory,
            state: Mutex::new(State::Staged(time)),
        }));
        KNOWN.get().lock().insert(pinnable.key(), Arc::downgrade(&pinnable.0));
        pinnable
    }

    fn key(&self) -> (usize, usize) {
        (self.0.memory.start().addr(), Arc::as_ptr(&self.0).addr())
    }
}

impl Drop for Pinnable {
    fn drop(&mut self) {
        KNOWN.get().lock().remove(&self.key());
    }
}

impl Record {
    /// Whether the memory is pinned, for a copy of `len` of its bytes.
    fn pin_if_due(&self, gpu: Gpu, len: usize) -> bool {
        let mut state = self.state.lock();
        if let State::Staged(wasted) = &mut *state {
            wasted.0 += STAGING.at(len as u64).0;
            let wasted = *wasted;
            if self.is_in_anothers_pin(gpu) {
                return false;
            }
            // In the copy's own context, so that pinning makes no other.
            let _ = gpu.run("pin memory for a GPU", |_| {
                *state = self.weigh(wasted).unwrap_or_else(|error| {
                    rucx_ucs::info!("staging {} bytes of the host's memory: {error}", self.memory.len());
                    State::Refused
                });
                Code::SUCCESS
            });
        }
        matches!(*state, State::Pinned { .. })
    }

    /// Sharing such a pin would keep it after the rest of its memory has been freed.
    fn is_in_anothers_pin(&self, gpu: Gpu) -> bool {
        let extent = |memory: Span| Extent::new(memory.start().addr(), memory.len());
        let pinned = pinned_range(gpu.driver, self.memory.start()).zip(extent(self.memory).pages());
        pinned.is_some_and(|(pinned, ours)| !ours.covers(extent(pinned)))
    }

    fn weigh(&self, wasted: Seconds) -> Result<State> {
        self.domain.calibrate();
        let (cost, extent) =
            (self.domain.query()?.reg_cost, Extent::new(self.memory.start().addr(), self.memory.len()));
        Ok(match self.domain.registry().filter(|_| wasted.0 >= cost.at(extent.len as u64).0) {
            Some(registry) => {
                State::Pinned { _registration: registry.register(extent, Access::SEND | Access::RECV)? }
            }
            None => State::Staged(wasted),
        })
    }
}

fn record_of(memory: Span) -> Option<Arc<Record>> {
    /// An application may register parts of a mapping, which then come between it and the address.
    const NEAREST: usize = 8;
    let known = KNOWN.get().lock();
    let before = known.range(..=(memory.start().addr(), usize::MAX)).rev().take(NEAREST);
    before.filter_map(|(_, record)| record.upgrade()).find(|record| record.memory.covers(memory))
}

/// Whether a GPU can copy the host's `memory` with no staging, now or once that has become worth it.
pub fn is_pinnable(gpu: Gpu, memory: Span) -> bool {
    record_of(memory).is_some_and(|record| !matches!(*record.state.lock(), State::Refused))
        || is_pinned(gpu.driver, memory)
}

/// What to hold while `gpu` copies the host's `memory` directly, unless it is to be staged.
pub(super) fn pin_for_copy(gpu: Gpu, memory: Span) -> Option<Option<Arc<Record>>> {
    let record = record_of(memory);
    let is_ours = record.as_ref().is_some_and(|record| record.pin_if_due(gpu, memory.len()));
    (is_ours || is_pinned(gpu.driver, memory)).then_some(record)
}
