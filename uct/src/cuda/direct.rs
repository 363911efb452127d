//! GPUDirect: registering device memory with an RDMA device, by dma-buf or else by the peer-memory module.
//!
//! The driver tells nobody of a free, and the address soon comes back with other memory behind it. So a registration
//! is found by what the driver calls the memory now, and a thread drops those whose memory has gone.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rucx_ucs::rcache::Extent;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status, service};

use super::chunks::{Chunks, is_chunked};
use super::context::Gpu;
use super::driver::{BufferId, DeviceAttribute, Driver};
use super::memory::{Located, locate};
use crate::api::{GpuPinner, PeerAccess};
use crate::registration::Pin;
use crate::types::{DeviceKeys, MemoryType, Span};

/// A registration is widened to multiples of this within its allocation, so that neighbouring buffers share it.
const BLOCK: usize = 64 << 20;
const MAX_ENTRIES: usize = 256;
/// A dma-buf keeps freed memory on the device, for up to this long.
const SWEEP: Duration = Duration::from_millis(500);
/// A refusal may have been for want of something that comes back.
const RETRY: Duration = Duration::from_secs(10);

/// Device memory that an RDMA device can reach for as long as this lives.
#[derive(Clone)]
pub struct Registration(Arc<Pin>);

impl Registration {
    /// The RDMA device's keys for it.
    pub fn keys(&self) -> DeviceKeys {
        self.0.keys()
    }
}

fn extent(memory: Span) -> Extent {
    Extent::new(memory.start().addr(), memory.len())
}

fn on_device(memory: Span) -> Result<Located> {
    let located = locate(memory)?.filter(|it| it.kind == MemoryType::Cuda);
    located.ok_or_else(|| {
        Status::Unsupported.because("only device memory is registered, since managed memory moves")
    })
}

fn register(device: &dyn GpuPinner, gpu: Gpu, memory: Extent, access: PeerAccess) -> Result<Registration> {
    let pages = memory.pages().ok_or(Status::InvalidAddr)?;
    let by_dma_buf = || {
        device.takes_dma_bufs()?;
        gpu.require(DeviceAttribute::DMA_BUF, "dma-buf")?;
        device.pin_dma_buf(gpu.dma_buf(pages)?.as_fd(), pages, access)
    };
    let by_module = || {
        device.has_peer_memory()?;
        gpu.require(DeviceAttribute::PEER_MEMORY, "the peer-memory module")?;
        device.pin_peer_memory(pages, access)
    };
    let pin = by_dma_buf().or_else(|first| {
        by_module().map_err(|second| {
            let status = if first.status() == Status::NoMemory { first.status() } else { second.status() };
            status.because(format!("{first}; and {second}"))
        })
    });
    pin.map(|pin| Registration(Arc::new(pin)))
}

/// Tells the memory behind some addresses from any that has been or will be there.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    id: BufferId,
    /// All that the id stands for.
    whole: Extent,
}

impl Identity {
    /// It needs no context.
    fn of(driver: &Driver, memory: Extent) -> Result<Identity> {
        if is_chunked(driver, memory.start) {
            return Chunks::of(driver, memory)
                .map(|chunks| Identity { id: chunks.id(), whole: chunks.extent() });
        }
        // A pool, whose memory has no context, may move other pages under an address.
        let found = driver.ask(std::ptr::without_provenance_mut(memory.start)).ok();
        let found = found.filter(|it| it.has_context() && extent(it.allocation).covers(memory));
        found
            .map(|it| Identity { id: it.buffer, whole: extent(it.allocation) })
            .ok_or_else(|| Status::Unsupported.because("it is from a pool, or not within one allocation"))
    }
}

struct Entry {
    device: Arc<dyn GpuPinner>,
    identity: Identity,
    memory: Extent,
    registration: Result<Registration>,
    made: Instant,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        self.registration.as_ref().is_ok_and(|it| Arc::strong_count(&it.0) > 1)
    }
}

#[derive(Default)]
struct State {
    /// The most recently used first.
    entries: VecDeque<Entry>,
    has_sweeper: bool,
}

/// The registrations of the buffers of a context's own operations. Peers may read them, and never write.
#[derive(Default)]
pub struct Registrations(Arc<Mutex<State>>);

impl Registrations {
    /// Registers `memory` for a region. Its keys are its own, and end with it.
    pub fn exclusive(
        &self,
        device: &dyn GpuPinner,
        memory: Span,
        access: PeerAccess,
    ) -> Result<Registration> {
        let (gpu, memory) = (on_device(memory)?.gpu, extent(memory));
        Identity::of(gpu.driver, memory)?;
        // Nobody here learns of a peer's write, and so nobody could flush it.
        if access.contains(PeerAccess::WRITE) && !gpu.orders_remote_writes() {
            return Err(Status::Unsupported.because("its kernels might miss a peer's writes"));
        }
        match register(device, gpu, memory, access) {
            Err(error) if error.status() == Status::NoMemory => {
                self.0.lock().drop_unused();
                register(device, gpu, memory, access)
            }
            registration => registration,
        }
    }

    /// Registers `memory` with `device`, or finds it registered.
    pub fn get(&self, device: &Arc<dyn GpuPinner>, memory: Span) -> Result<Registration> {
        let (gpu, memory) = (on_device(memory)?.gpu, extent(memory));
        let identity = Identity::of(gpu.driver, memory)?;
        let mut state = self.0.lock();
        let is_it = |entry: &Entry| {
            Arc::ptr_eq(&entry.device, device) && entry.identity == identity && entry.memory.covers(memory)
        };
        let entry = match state.entries.iter().position(is_it).and_then(|at| state.entries.remove(at)) {
            Some(entry) => entry,
            None => state.make(device, gpu, identity, memory)?,
        };
        let registration = entry.registration.clone();
        let (weak, driver) = (Arc::downgrade(&self.0), gpu.driver);
        state.has_sweeper = state.has_sweeper
            || service::spawn("rucx-gpu-unpin", move || while sweep(&weak, driver) {}).is_ok();
        if state.has_sweeper {
            state.entries.push_front(entry);
        }
        registration
    }
}

impl State {
    /// Makes room in the GPU's window on the bus, which may be as small as 256 MiB.
    fn drop_unused(&mut self) {
        self.entries.retain(|entry| entry.is_in_use() || entry.registration.is_err());
    }

    fn make(
        &mut self,
        device: &Arc<dyn GpuPinner>,
        gpu: Gpu,
        identity: Identity,
        part: Extent,
    ) -> Result<Entry> {
        self.entries.truncate(MAX_ENTRIES - 1);
        self.entries.try_reserve(1)?;
        let Identity { whole, .. } = identity;
        let end = part.end().checked_next_multiple_of(BLOCK).unwrap_or(usize::MAX);
        let wide = Extent::between(whole.start.max(part.start / BLOCK * BLOCK), whole.end().min(end));
        let attempt = |memory| register(&**device, gpu, memory, PeerAccess::READ);
        let (memory, registration) = match attempt(wide) {
            Err(error) if error.status() == Status::NoMemory => {
                self.drop_unused();
                (part, attempt(part))
            }
            registration => (wide, registration),
        };
        if let Err(error) = &registration {
            rucx_ucs::info!("staging {} bytes of a GPU's memory, with no GPUDirect: {error}", part.len);
        }
        Ok(Entry { device: device.clone(), identity, memory, registration, made: Instant::now() })
    }
}

/// Drops the entries whose memory has been freed. False once there are none.
fn sweep(state: &Weak<Mutex<State>>, driver: &Driver) -> bool {
    thread::sleep(SWEEP);
    let Some(state) = state.upgrade() else { return false };
    // The driver is asked, and the device told, with the cache unlocked.
    let mut freed: Vec<_> = state.lock().entries.iter().map(|entry| entry.identity).collect();
    freed.retain(|identity| Identity::of(driver, identity.whole).ok() != Some(*identity));
    let mut locked = state.lock();
    let (gone, rest) = locked.entries.drain(..).partition::<VecDeque<_>, _>(|entry| {
        freed.contains(&entry.identity) || entry.registration.is_err() && entry.made.elapsed() > RETRY
    });
    (locked.has_sweeper, locked.entries) = (!rest.is_empty(), rest);
    let goes_on = locked.has_sweeper;
    drop(locked);
    drop(gone);
    goes_on
}
