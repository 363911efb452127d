//! Mapping another process's device memory. Opening a handle is slow, so the process keeps its mappings.
//!
//! A mapping keeps its memory on the device after the owner has freed it, and the driver tells nobody of a free. So
//! one that goes unused is closed. That uses its context, so a thread of ours does it only in a context that
//! cannot be destroyed under us. In any other it is left to a thread of the program's that has the context current.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use rucx_ucs::fork::PerProcess;
use rucx_ucs::rcache::Extent;
use rucx_ucs::sync::Mutex;
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status, identity, service};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::context::Gpu;
use super::driver::{BufferId, IpcHandle};
use super::memory::{Held, locate};
use crate::types::{MemoryType, RemoteAddress, Span};

const MAX_MAPPINGS: usize = 256;

static PROCESS: PerProcess<Result<ProcessId>> = PerProcess::new(|| identity::random().map(ProcessId));
static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new(Mutex::default);

/// Tells a process from all others. Buffer ids are unique only within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProcessId(pub u64);

impl ProcessId {
    pub fn ours() -> Result<ProcessId> {
        PROCESS.get().clone()
    }
}

/// What another process of this host needs to map an allocation.
#[derive(Clone, Copy)]
pub struct Export {
    process: ProcessId,
    buffer: BufferId,
    /// As its owner sees it.
    allocation: Extent,
    handle: IpcHandle,
}

type Packed = [u64; 12];

impl Export {
    /// The length of [`Export::to_bytes`].
    pub const SIZE: usize = size_of::<Packed>();

    /// For all of the allocation that `memory` is a part of, since a handle names no less.
    pub fn of(memory: Span) -> Result<Export> {
        let located =
            locate(memory)?.filter(|it| it.kind == MemoryType::Cuda && it.allocation.covers(memory));
        let located =
            located.ok_or_else(|| Status::Unsupported.because("it is not within one device allocation"))?;
        let (allocation, mut handle) = (located.allocation, IpcHandle([0; 64]));
        located.gpu.run("share a GPU's memory", |driver| driver.export(allocation, &mut handle))?;
        let allocation = Extent::new(allocation.start().addr(), allocation.len());
        Ok(Export { process: ProcessId::ours()?, buffer: located.buffer, allocation, handle })
    }

    /// As it travels.
    pub fn to_bytes(&self) -> [u8; Export::SIZE] {
        let Extent { start, len } = self.allocation;
        let mut words: Packed = [0; 12];
        words[..4].copy_from_slice(&[self.process.0, self.buffer.0, start as u64, len as u64]);
        words[4..].as_mut_bytes().copy_from_slice(&self.handle.0);
        transmute!(words)
    }

    /// Reads what [`Export::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Option<Export> {
        let [process, buffer, start, len, handle @ ..] = Packed::read_from_bytes(bytes).ok()?;
        start.checked_add(len)?;
        Some(Export {
            process: ProcessId(process),
            buffer: BufferId(buffer),
            allocation: Extent::new(start as usize, len as usize),
            handle: IpcHandle(transmute!(handle)),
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

    /// Maps it for `gpu`, or finds it mapped. Another thread calls `remind` whenever [`close_idle_mappings`] is due.
    pub fn import(&self, gpu: Gpu, remind: fn()) -> Result<Import> {
        let theirs = self.allocation;
        if self.process != ProcessId::ours()? {
            let mapping = CACHE.get().lock().map(self, gpu, remind)?;
            return Ok(Import { theirs, ours: mapping.0.span, _mapping: Some(mapping) });
        }
        // The driver opens no handle in the process that made it.
        let start = Span::new(ptr::with_exposed_provenance_mut(theirs.start), 1);
        let located = locate(start)?.filter(|it| it.buffer == self.buffer);
        let located =
            located.ok_or_else(|| Status::InvalidAddr.because("the GPU's memory has been freed"))?;
        Ok(Import { theirs, ours: located.allocation, _mapping: None })
    }
}

/// A peer's allocation, mapped for as long as this lives.
pub struct Import {
    theirs: Extent,
    ours: Span,
    _mapping: Option<Arc<Mapping>>,
}

impl Import {
    /// Where the `len` bytes that the owner has at `at` lie here.
    pub fn part(&self, at: RemoteAddress, len: usize) -> Result<Span> {
        let part = self.ours.part((at.0 as usize).wrapping_sub(self.theirs.start), len);
        part.ok_or_else(|| Status::OutOfRange.because("the bytes lie outside the peer's allocation"))
    }
}

struct Mapping(Held);

impl Mapping {
    fn open(export: &Export, gpu: Gpu) -> Result<Arc<Mapping>> {
        let mapping = Mapping(Held::map(gpu, export.handle, export.allocation.len)?);
        let memory = mapping.0.span;
        // The length is the peer's word.
        if !locate(memory)?.is_some_and(|it| it.allocation.covers(memory)) {
            return Err(Status::OutOfRange.because("the mapping is shorter than its owner says"));
        }
        Ok(Arc::new(mapping))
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
        let exists = self.mapping.as_ref().is_ok_and(|mapping| mapping.0.exists());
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
        self.entries.retain(|Entry { export: old, .. }| {
            old.process != export.process
                || old.buffer == export.buffer
                || !old.allocation.overlaps(export.allocation)
        });
        self.invalidations += (before - self.entries.len()) as u64;
        self.entries.truncate(MAX_MAPPINGS - 1);
        self.entries.try_reserve(1)?;
        // Small allocations share a block, which the driver will not map under two handles.
        let mapping = Mapping::open(export, gpu).or_else(|_| {
            self.entries.retain(|entry| entry.export.process != export.process || entry.mapping.is_err());
            Mapping::open(export, gpu)
        });
        if let Err(error) = &mapping {
            rucx_ucs::info!("reaching a peer's GPU memory by messages: {error}");
        }
        Ok(Entry { export: *export, gpu, mapping, is_context_kept: gpu.keep(), age: Age::Fresh })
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
