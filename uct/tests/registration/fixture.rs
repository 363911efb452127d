//! A registry whose pins are counted, and memory to give it.

use std::ops::{Deref, Range};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rucx_ucs::config::Config;
use rucx_ucs::{Result, Status};
use rucx_uct::registration::*;
use rustix::mm::{self, MapFlags, MsyncFlags, ProtFlags};

pub const PAGE: usize = 4096;
pub const RW: Access =
    Access::READ.union(Access::WRITE).union(Access::REMOTE_READ).union(Access::REMOTE_WRITE);

/// Counts pins, and passes them on to a device if there is one.
pub struct Counting {
    device: Option<Arc<dyn Pinner>>,
    /// False for made-up addresses.
    checks_memory: bool,
    made: AtomicUsize,
    live_bytes: Arc<AtomicUsize>,
    /// Stands in for `RLIMIT_MEMLOCK`.
    pub byte_limit: AtomicUsize,
}

struct Counted {
    bytes: usize,
    live_bytes: Arc<AtomicUsize>,
    _real: Option<Pin>,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.live_bytes.fetch_sub(self.bytes, SeqCst);
    }
}

impl Pinner for Counting {
    fn pin(&self, pages: Extent, class: Class) -> Result<Pin> {
        assert_eq!(pages.pages(), Some(pages));
        if self.live_bytes() + pages.len > self.byte_limit.load(SeqCst) {
            return Err(Status::NoMemory.because("over the test's limit"));
        }
        let real = self.device.as_ref().map(|device| device.pin(pages, class)).transpose()?;
        if real.is_none() && self.checks_memory {
            // SAFETY: an asynchronous sync changes nothing; it fails if part of the range is not mapped.
            unsafe { mm::msync(pages.start as *mut _, pages.len, MsyncFlags::ASYNC) }
                .or(Err(Status::InvalidAddr))?;
        }
        let serial = self.made.fetch_add(1, SeqCst) as u32 + 1;
        let keys = real.as_ref().map_or(DeviceKeys { local: serial, remote: serial }, Pin::keys);
        self.live_bytes.fetch_add(pages.len, SeqCst);
        Ok(Pin::new(keys, Counted { bytes: pages.len, live_bytes: self.live_bytes.clone(), _real: real }))
    }
}

impl Counting {
    pub fn live_bytes(&self) -> usize {
        self.live_bytes.load(SeqCst)
    }
}

pub struct Fixture {
    pub registry: Registry,
    pub backend: Arc<Counting>,
}

impl Fixture {
    pub fn new() -> Fixture {
        Fixture::with(|_| {})
    }

    pub fn with(adjust: impl FnOnce(&mut Policy)) -> Fixture {
        // A fork, or a flood of unmaps, empties every cache in the process. So tests that share one take turns.
        static TURNS: Mutex<()> = Mutex::new(());
        thread_local!(static TURN: MutexGuard<'static, ()> = TURNS.lock().unwrap_or_else(PoisonError::into_inner));
        TURN.with(|_| {});

        let mut policy = Policy::default();
        // The scenarios count on these limits.
        (policy.cache.soft_limit, policy.cache.stale_limit) = (4096, 128);
        adjust(&mut policy);
        let checks_memory = policy.cache.unmaps != Unmaps::Reported;
        let backend = Arc::new(Counting {
            device: checks_memory.then(|| DEVICE.clone()).flatten(),
            checks_memory,
            made: 0.into(),
            live_bytes: Arc::default(),
            byte_limit: usize::MAX.into(),
        });
        let registry = Registry::new(backend.clone());
        registry.set_policy(policy).unwrap();
        Fixture { registry, backend }
    }

    pub fn open(&self, extent: Extent) -> Region {
        self.register(extent, RW).unwrap()
    }

    pub fn open_all(&self, extents: impl IntoIterator<Item = Extent>) -> Vec<Region> {
        extents.into_iter().map(|extent| self.open(extent)).collect()
    }

    /// In use and stale, of the read-write set.
    pub fn counts(&self) -> (usize, usize) {
        self.counts_of(Class::ReadWrite)
    }

    pub fn counts_of(&self, class: Class) -> (usize, usize) {
        let counters = self.counters(class);
        (counters.in_use, counters.stale)
    }

    pub fn pins(&self) -> usize {
        self.backend.made.load(SeqCst)
    }
}

impl Deref for Fixture {
    type Target = Registry;

    fn deref(&self) -> &Registry {
        &self.registry
    }
}

static DEVICE: LazyLock<Option<Arc<dyn Pinner>>> = LazyLock::new(device);

fn device() -> Option<Arc<dyn Pinner>> {
    let domains = rucx_uct::open_domains(&Config::defaults(&rucx_uct::settings())).open;
    let device = domains.iter().find_map(|domain| domain.registry()).map(Registry::pinner);
    assert!(
        device.is_some() || std::env::var_os("RDMA_VM_RAILS").is_none(),
        "the guest's devices did not open"
    );
    device
}

/// An anonymous mapping. It is left reserved when dropped, so that parallel tests never get each other's addresses.
pub struct Memory(pub Extent);

impl Memory {
    pub fn new(len: usize) -> Memory {
        // SAFETY: the kernel chooses a free address.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) };
        let memory = Memory(Extent::new(start.unwrap().expose_provenance(), len));
        map_at(memory.0, ProtFlags::READ | ProtFlags::WRITE);
        memory
    }

    pub fn bytes(&self, offset: usize, len: usize) -> Extent {
        Extent::new(self.0.start + offset, len)
    }

    pub fn pages(&self, range: Range<usize>) -> Extent {
        self.bytes(range.start * PAGE, range.len() * PAGE)
    }

    /// Single pages, 16 KiB apart.
    pub fn spaced(&self, which: Range<usize>) -> impl Iterator<Item = Extent> {
        which.map(|index| self.bytes(index * 4 * PAGE, PAGE))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        map_at(self.0, ProtFlags::empty());
    }
}

/// Replaces whatever is at `extent`, which the test owns.
pub fn map_at(extent: Extent, protection: ProtFlags) {
    // SAFETY: the tests hold no references into their mappings.
    unsafe {
        mm::mmap_anonymous(
            extent.start as *mut _,
            extent.len,
            protection,
            MapFlags::PRIVATE | MapFlags::FIXED,
        )
    }
    .unwrap();
}

pub fn unmap(extent: Extent) {
    // SAFETY: the tests hold no references into their mappings.
    unsafe { mm::munmap(extent.start as *mut _, extent.len) }.unwrap();
}

/// Free addresses far from where the kernel puts mappings, so that nothing else takes them while they are unmapped.
pub fn lonely(len: usize) -> Extent {
    static NEXT: AtomicUsize = AtomicUsize::new(0x20_0000_0000);
    Extent::new(NEXT.fetch_add(1 << 30, SeqCst), len)
}

pub fn back(extent: Extent) {
    map_at(extent, ProtFlags::READ | ProtFlags::WRITE);
}
