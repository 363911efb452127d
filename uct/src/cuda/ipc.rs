//! Mapping another process's device memory. Opening a handle is slow, so the process keeps its mappings.
//!
//! A mapping keeps its memory on the device after the owner has freed it, and the driver tells nobody of a free. So
//! one that goes unused is closed. That uses its context, so a thread of ours does it only in a context that
//! cannot be destroyed under us. In any other it is left to a thread of the program's that has the context current.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;
use std::{fs, ptr, thread};

use rucx_ucs::fork::PerProcess;
use rucx_ucs::rcache::Extent;
use rucx_ucs::sync::Mutex;
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status, service};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::borrowed::Borrowed;
use super::chunks::{Chunks, is_chunked};
use super::context::Gpu;
use super::driver::{BufferId, IpcHandle};
use super::lender::{self, ProcessId};
use super::memory::{Held, locate};
use crate::api::Pass;
use crate::sys::Attachment;
use crate::types::{MemoryType, RemoteAddress, Span};

const MAX_MAPPINGS: usize = 256;

static NAMESPACE: PerProcess<PidNamespace> =
    PerProcess::new(|| PidNamespace(fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino())));
static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, Eq)]
struct PidNamespace(u64);

/// What another process of this host needs to map an allocation, or some chunks of memory that was mapped by hand.
#[derive(Clone, Copy)]
pub struct Export {
    process: ProcessId,
    namespace: PidNamespace,
    buffer: BufferId,
    /// As its owner sees it.
    allocation: Extent,
    /// Chunks have none, and are asked for.
    handle: Option<IpcHandle>,
}

type Packed = [u64; 14];

impl Export {
    /// The length of [`Export::to_bytes`].
    pub const SIZE: usize = size_of::<Packed>();

    /// For all of the allocation or the chunks that `memory` is a part of, since a handle names no less.
    pub fn of(memory: Span) -> Result<Export> {
        let apart = || Status::Unsupported.because("it is not within one device allocation");
        let located = locate(memory)?.filter(|it| it.kind == MemoryType::Cuda).ok_or_else(apart)?;
        let (process, namespace, driver) = (ProcessId::ours()?, *NAMESPACE.get(), located.gpu.driver);
        if is_chunked(driver, memory.start().addr()) {
            let chunks = Chunks::of(driver, Extent::new(memory.start().addr(), memory.len()))?;
            if !chunks.are_shareable() {
                return Err(
                    Status::Unsupported.because("cuMemCreate was not asked for a handle that can be shared")
                );
            }
            lender::start(driver)?;
            return Ok(Export {
                process,
                namespace,
                buffer: chunks.id(),
                allocation: chunks.extent(),
                handle: None,
            });
        }
        let (allocation, mut handle) = (located.allocation, IpcHandle([0; 64]));
        allocation.covers(memory).then_some(()).ok_or_else(apart)?;
        located.gpu.run("share a GPU's memory", |driver| driver.export(allocation, &mut handle))?;
        let allocation = Extent::new(allocation.start().addr(), allocation.len());
        Ok(Export { process, namespace, buffer: located.buffer, allocation, handle: Some(handle) })
    }

    /// As it travels.
    pub fn to_bytes(&self) -> [u8; Export::SIZE] {
        let (Extent { start, len }, has_handle) = (self.allocation, self.handle.is_some().into());
        let mut words: Packed = [0; 14];
        words[..6].copy_from_slice(&[
            self.process.0,
            self.namespace.0,
            self.buffer.0,
            start as u64,
            len as u64,
            has_handle,
        ]);
        words[6..].as_mut_bytes().copy_from_slice(&self.handle.map_or([0; 64], |handle| handle.0));
        transmute!(words)
    }

    /// Reads what [`Export::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Option<Export> {
        let [process, namespace, buffer, start, len, has_handle, handle @ ..] =
            Packed::read_from_bytes(bytes).ok()?;
        start.checked_add(len)?;
        Some(Export {
            process: ProcessId(process),
            namespace: PidNamespace(namespace),
            buffer: BufferId(buffer),
            allocation: Extent::new(start as usize, len as usize),
            handle: (has_handle != 0).then_some(IpcHandle(transmute!(handle))),
        })
    }

    /// Closes its mappings, once nothing uses them.
    pub fn forget(&self) {
        let is_other =
            |entry: &Entry| (entry.export.process, entry.export.buffer) != (self.process, self.buffer);
        let mut cache = CACHE.get().lock();
        cache.entries.retain(is_other);
        cache.retired.retain(is_other);
    }

    /// Maps all of it for `gpu`, or finds it mapped. It fails for a peer's chunks, which cannot be had at once.
    ///
    /// Another thread calls `remind` whenever [`close_idle_mappings`] is due.
    pub fn import(&self, gpu: Gpu, remind: fn()) -> Result<Import> {
        let Extent { start, len } = self.allocation;
        let is_at_hand = self.handle.is_some() || self.process == ProcessId::ours()?;
        match is_at_hand.then(|| self.poll_import(RemoteAddress(start as u64), len, gpu, remind)) {
            Some(Poll::Ready(import)) => import,
            _ => Err(Status::Unsupported.because("memory that was mapped by hand is only copied")),
        }
    }

    /// The same for the `len` bytes that the owner has at `at`. It is to be called again while their chunks are on
    /// their way, which is for a few seconds at most.
    pub fn poll_import(&self, at: RemoteAddress, len: usize, gpu: Gpu, remind: fn()) -> Poll<Result<Import>> {
        let theirs = Extent::new(at.0 as usize, len);
        self.allocation.covers(theirs).then_some(()).ok_or_else(outside)?;
        let mapping = (self.process != ProcessId::ours()?)
            .then(|| CACHE.get().lock().map(self, gpu, remind))
            .transpose()?;
        let whole = match mapping.as_deref() {
            Some(Mapping::Whole(held)) => held.span,
            Some(Mapping::Chunks(borrowed)) => ready!(borrowed.lock().poll(theirs))?,
            None => self.own_memory()?,
        };
        let ours = whole.part(theirs.start - self.allocation.start, len).ok_or_else(outside)?;
        Poll::Ready(Ok(Import { theirs, ours, is_foreign: self.is_foreign(), _mapping: mapping }))
    }

    /// The driver opens no handle in the process that made it.
    fn own_memory(&self) -> Result<Span> {
        let memory = Span::new(ptr::with_exposed_provenance_mut(self.allocation.start), self.allocation.len);
        let is_same = locate(memory)?.is_some_and(|it| match self.handle {
            Some(_) => it.buffer == self.buffer && it.allocation.covers(memory),
            None => Chunks::of(it.gpu.driver, self.allocation).is_ok_and(|chunks| chunks.id() == self.buffer),
        });
        is_same
            .then_some(memory)
            .ok_or_else(|| Status::InvalidAddr.because("the GPU's memory has been freed"))
    }

    fn is_foreign(&self) -> bool {
        self.namespace != *NAMESPACE.get()
    }

    /// Whether this being offered shows that `old` has been freed. One chunk may be in many exports.
    fn replaces(&self, old: &Export) -> bool {
        let is_same_place = match self.handle.or(old.handle) {
            Some(_) => old.allocation.overlaps(self.allocation),
            None => old.allocation == self.allocation,
        };
        old.process == self.process && old.buffer != self.buffer && is_same_place
    }
}

fn outside() -> rucx_ucs::Error {
    Status::OutOfRange.because("the bytes lie outside the peer's allocation")
}

/// A peer's memory, mapped for as long as this lives.
pub struct Import {
    theirs: Extent,
    ours: Span,
    /// Whether the owner is in another pid namespace.
    is_foreign: bool,
    _mapping: Option<Arc<Mapping>>,
}

impl Import {
    /// Where the `len` bytes that the owner has at `at` lie here.
    pub fn part(&self, at: RemoteAddress, len: usize) -> Result<Span> {
        self.ours.part((at.0 as usize).wrapping_sub(self.theirs.start), len).ok_or_else(outside)
    }

    /// Enters the gate of its region, under a name by which the owner can tell whether we live.
    pub fn enter<'a>(&self, gate: &'a Attachment) -> Result<Option<Pass<'a>>> {
        if self.is_foreign { Pass::enter_from_another_namespace(gate) } else { Pass::enter(gate) }
    }
}

enum Mapping {
    Whole(Held),
    Chunks(Mutex<Borrowed>),
}

impl Mapping {
    fn open(export: &Export, gpu: Gpu) -> Result<Arc<Mapping>> {
        let Some(handle) = export.handle else {
            let borrowed = Borrowed::new(gpu, export.process, export.buffer, export.allocation)?;
            return Ok(Arc::new(Mapping::Chunks(Mutex::new(borrowed))));
        };
        // The driver finds the owner by its pid, which may be a stranger's here.
        if export.is_foreign() {
            return Err(Status::Unreachable.because(
                "memory from cudaMalloc is mapped only within one pid namespace; share one, or allocate with cuMemCreate",
            ));
        }
        let held = Held::map(gpu, handle, export.allocation.len)?;
        // The length is the peer's word.
        if !locate(held.span)?.is_some_and(|it| it.allocation.covers(held.span)) {
            return Err(Status::OutOfRange.because("the mapping is shorter than its owner says"));
        }
        Ok(Arc::new(Mapping::Whole(held)))
    }
}

/// How many sweeps have passed since an entry was asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    Fresh,
    Swept,
    Idle,
}

struct Entry {
    export: Export,
    gpu: Gpu,
    /// A refusal is kept too, as between two devices that do not reach each other.
    mapping: Result<Arc<Mapping>>,
    /// Whether any thread may close it.
    is_context_kept: bool,
    age: Age,
}

impl Entry {
    /// Whether this thread of the program's can be rid of it now.
    fn can_close_here(&self) -> bool {
        let exists = self.mapping.as_ref().is_ok_and(|mapping| match &**mapping {
            Mapping::Whole(held) => held.exists(),
            Mapping::Chunks(_) => true,
        });
        // Closing waits for the context's kernels, which may be waiting for this thread.
        !exists || self.gpu.is_current() && !self.gpu.is_busy()
    }
}

#[derive(Default)]
struct Cache {
    /// The most recently used first.
    entries: VecDeque<Entry>,
    /// Those of peers that have gone, until a thread that may wait closes them.
    retired: Vec<Entry>,
    /// The time between sweeps, unless there are none.
    idle_time: Option<Duration>,
    has_sweeper: bool,
    hits: u64,
    misses: u64,
    invalidations: u64,
}

impl Cache {
    fn map(&mut self, export: &Export, gpu: Gpu, remind: fn()) -> Result<Arc<Mapping>> {
        let is_it = |entry: &Entry| {
            (entry.export.process, entry.export.buffer, entry.gpu.id)
                == (export.process, export.buffer, gpu.id)
        };
        let entry = match self.entries.iter().position(is_it).and_then(|at| self.entries.remove(at)) {
            Some(entry) => {
                self.hits += 1;
                entry
            }
            None => self.open(export, gpu)?,
        };
        let mapping = entry.mapping.clone();
        if self.idle_time.is_none() || self.start_sweeper(remind) {
            self.entries.push_front(Entry { age: Age::Fresh, ..entry });
        }
        mapping
    }

    fn start_sweeper(&mut self, remind: fn()) -> bool {
        // Not the service thread, since closing may wait for the program's kernels.
        self.has_sweeper =
            self.has_sweeper || service::spawn("rucx-gpu-unmap", move || sweep(remind)).is_ok();
        self.has_sweeper
    }

    fn age(&mut self) {
        for entry in &mut self.entries {
            let is_held = entry.mapping.as_ref().is_ok_and(|it| Arc::strong_count(it) > 1);
            entry.age = if entry.age == Age::Fresh || is_held { Age::Swept } else { Age::Idle };
        }
    }

    /// Takes out the idle entries that `can_close`. They are to be dropped with the cache unlocked, since the kernels
    /// which that waits for may be waiting for a transfer.
    fn take_idle(&mut self, can_close: impl Fn(&Entry) -> bool) -> VecDeque<Entry> {
        let (idle, rest) =
            self.entries.drain(..).partition(|entry| entry.age == Age::Idle && can_close(entry));
        self.entries = rest;
        idle
    }

    fn open(&mut self, export: &Export, gpu: Gpu) -> Result<Entry> {
        self.misses += 1;
        // The driver will not map a block twice.
        self.retired.clear();
        // A freed address comes back under another id.
        let before = self.entries.len();
        self.entries.retain(|entry| !export.replaces(&entry.export));
        self.invalidations += (before - self.entries.len()) as u64;
        self.entries.truncate(MAX_MAPPINGS - 1);
        self.entries.try_reserve(1)?;
        // Small allocations share a block, which the driver will not map under two handles.
        let mapping = Mapping::open(export, gpu).or_else(|error| {
            if export.is_foreign() {
                return Err(error);
            }
            self.entries.retain(|entry| entry.export.process != export.process || entry.mapping.is_err());
            Mapping::open(export, gpu)
        });
        if let Err(error) = &mapping {
            rucx_ucs::info!("reaching a peer's GPU memory by messages: {error}");
        }
        Ok(Entry {
            export: *export,
            gpu,
            mapping,
            is_context_kept: export.handle.is_none() || gpu.keep(),
            age: Age::Fresh,
        })
    }
}

/// Has a mapping closed once it has gone unused for `time`, and before twice that.
pub(super) fn set_idle_time(time: Option<Duration>) {
    CACHE.get().lock().idle_time = time;
}

/// Closes idle mappings, or has the program close them, until there are no mappings.
fn sweep(remind: fn()) {
    loop {
        let mut cache = CACHE.get().lock();
        let Some(time) = cache.idle_time.filter(|_| !cache.entries.is_empty() || !cache.retired.is_empty())
        else {
            cache.has_sweeper = false;
            return;
        };
        drop(cache);
        thread::sleep(time);
        let mut cache = CACHE.get().lock();
        cache.age();
        let idle = cache.take_idle(|entry| entry.is_context_kept || entry.mapping.is_err());
        let retired: Vec<_> = cache.retired.extract_if(.., |entry| entry.is_context_kept).collect();
        let is_any_left =
            !cache.retired.is_empty() || cache.entries.iter().any(|entry| entry.age == Age::Idle);
        drop(cache);
        if is_any_left {
            remind();
        }
        drop((idle, retired));
    }
}

/// Closes the idle mappings in this thread's context, and those of peers whose endpoints have been closed. It may wait
/// for kernels, so it is not for a holder of a worker's lock.
pub fn close_idle_mappings() {
    let idle = CACHE.get().lock().take_idle(Entry::can_close_here);
    drop(idle);
    close_retired();
}

/// Has what a process has exported unmapped soon, so that its device gets the memory back. It waits for nothing.
pub(super) fn retire(process: ProcessId) {
    let mut cache = CACHE.get().lock();
    let (theirs, rest) =
        cache.entries.drain(..).partition::<VecDeque<_>, _>(|entry| entry.export.process == process);
    cache.entries = rest;
    cache.retired.extend(theirs);
}

/// Unmaps what has been retired. It may wait for kernels.
pub(super) fn close_retired() {
    let retired = std::mem::take(&mut CACHE.get().lock().retired);
    drop(retired);
}

pub(super) fn describe(dir: &mut Dir) {
    let cache = CACHE.get().lock();
    dir.file("open", cache.entries.iter().filter(|entry| entry.mapping.is_ok()).count());
    dir.file("hits", cache.hits);
    dir.file("misses", cache.misses);
    dir.file("invalidations", cache.invalidations);
}
