//! The `shm` component: messages through shared rings, and memory that peers map.

mod backoff;
mod cache;
mod connection;
mod doorbell;
mod drafts;
mod extents;
mod heap;
mod hints;
mod hold;
mod iface;
mod layout;
mod receiver;
mod record;
mod ring;
mod round;
mod second_look;
mod sender;
mod staging;

use std::sync::Arc;
// The loom models compile `ring` and `doorbell` with other atomics under this name.
use std::sync::atomic as sync;

use rucx_ucs::Result;
use rucx_ucs::config::{AnySetting, Auto, Config, Setting};
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::tree::Dir;

use crate::api::{Allocation, Component, DomainAttr, DomainFlags, MemoryDomain, MemoryTypes, Transport};
use crate::sys::{Placement, Registrar};
use crate::types::{IfaceAttr, Path, Reach};
use heap::{Heap, PackedKey};
use hints::Stores;

static BANDWIDTH: Setting<Bandwidth> = Setting::new(
    "MM_BW",
    "12000MBps",
    "The cost model's estimate of how fast data passes through shared memory, copied in and copied out.",
);
static STREAMING_STORES: Setting<Auto<bool>> = Setting::new(
    "MM_STREAMING_STORES",
    "auto",
    "Whether data is written to shared memory past the processor's caches. With auto, it is on AMD's processors, \
     while peers' cores are measured to be in another group.",
);
static SETTINGS: [&dyn AnySetting; 2] = [&BANDWIDTH, &STREAMING_STORES];

const LATENCY: Seconds = Seconds::nanos(100.0);
const OVERHEAD: Seconds = Seconds::nanos(10.0);
/// A staged payload is fetched only after its record has come: one more trip between the cores.
const STAGING_OVERHEAD: Seconds = LATENCY;

pub(crate) struct Shm;

impl Component for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["sm", "mm", "posix", "sysv"]
    }

    fn variants(&self) -> &'static [&'static [&'static str]] {
        &[&["posix"], &["sysv"]]
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &SETTINGS
    }

    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        let bandwidth = config.get(&BANDWIDTH);
        // An inline payload is not pipelined, and its ring is too short to keep both cores copying.
        let inline = Cost::new(OVERHEAD, Bandwidth(bandwidth.0 / 2.0));
        let attr = IfaceAttr {
            inline: Some(Path { max: record::MAX_INLINE, cost: inline }),
            copy: Some(Path::unlimited(Cost::new(STAGING_OVERHEAD, bandwidth))),
            capacity: Some(staging::CAPACITY),
            mapped: Some(Path::unlimited(Cost::new(Seconds::nanos(5.0), bandwidth))),
            shared_words: layout::SHARED_WORDS,
            ..IfaceAttr::new(Reach::Machine, LATENCY, OVERHEAD, bandwidth)
        };
        let stores = match config.get(&STREAMING_STORES) {
            Auto::Auto => Stores::best_here(),
            Auto::Set(true) => Stores::Streaming,
            Auto::Set(false) => Stores::Cached,
        };
        Ok(vec![Arc::new(ShmDomain { heap: Arc::new(Heap::new()?), attr, stores })])
    }
}

struct ShmDomain {
    heap: Arc<Heap>,
    attr: IfaceAttr,
    stores: Stores,
}

impl MemoryDomain for ShmDomain {
    fn name(&self) -> &str {
        "shm"
    }

    fn query(&self) -> Result<DomainAttr> {
        use DomainFlags as F;
        Ok(DomainAttr {
            flags: F::ALLOC | F::FIXED | F::NEED_RKEY | F::RKEY_PTR | F::INVALIDATE,
            max_alloc: Heap::max_alloc(),
            alloc_mem_types: MemoryTypes::HOST,
            rkey_packed_size: size_of::<PackedKey>(),
            ..DomainAttr::host()
        })
    }

    fn iface_attr(&self) -> IfaceAttr {
        self.attr
    }

    fn open_iface(self: Arc<Self>, events: Registrar) -> Result<Transport> {
        Ok(Transport::Am(Box::new(iface::ShmIface::new(self.attr, self.heap.clone(), self.stores, events)?)))
    }

    fn allocate(self: Arc<Self>, len: usize, placement: Placement) -> Result<Box<dyn Allocation>> {
        self.heap.allocate(len, placement)
    }

    fn describe(&self, dir: &mut Dir) {
        let (count, bytes) = self.heap.usage();
        dir.file("allocations", count);
        dir.file("allocated_bytes", bytes);
    }
}
