//! Hears from the kernel when watched memory is unmapped, moved or discarded.
//!
//! The thread that made the change sleeps until its event is read, possibly inside the allocator. So the reader is
//! a thread of its own that never allocates, frees or locks: it appends to a ring, which each cache follows with
//! its own [`Cursor`].

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Once, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::index::ExtentIndex;
use super::userfault::{self, Change, Userfault};
use super::{Extent, mappings};
use crate::fork::PerProcess;
use crate::sync::Mutex;
use crate::{Error, Result, Status, service};

const RING: usize = 1024;

/// How long a lookup waits for other threads to stop unmapping, before it pins afresh instead.
const PATIENCE: Duration = Duration::from_millis(2);

/// How many misses rely on having found a mapping unwatchable. No event tells when it is replaced.
const REFUSALS_PER_LOOK: u32 = 64;

/// Before Linux 5.12 a fork can leave the parent with copies of the pages that it had pinned.
static FORKS: AtomicU64 = AtomicU64::new(0);

pub(super) struct Monitor {
    userfault: Userfault,
    /// Raised from before an event is read until it is in the ring; and until the reader has started.
    reading: AtomicBool,
    published: AtomicU64,
    /// The start, with `Change::unmapped` in its lowest bit, and the length.
    ring: [[AtomicUsize; 2]; RING],
    known: Mutex<Known>,
}

/// How much of the monitor's history has been acted on.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    events: u64,
    forks: u64,
}

/// What `/proc/self/maps` said, which is slow to read.
#[derive(Default)]
struct Known {
    cursor: Cursor,
    watched: ExtentIndex<()>,
    unwatchable: Extent,
    refusals_left: u32,
}

impl Monitor {
    /// The process's monitor, started on first use.
    pub fn get() -> Result<&'static Monitor> {
        static MONITOR: PerProcess<OnceLock<Result<Arc<Monitor>>>> = PerProcess::new(OnceLock::new);
        MONITOR.get().get_or_init(Monitor::start).as_deref().map_err(Error::clone)
    }

    /// Whether [`Monitor::get`] can work, found out without starting a thread.
    pub fn probe() -> Result<()> {
        // Only a success is kept, since a failure may be for want of a descriptor.
        static WORKS: PerProcess<AtomicBool> = PerProcess::new(AtomicBool::default);
        if !WORKS.get().load(Relaxed) {
            Monitor::open()?;
            WORKS.get().store(true, Relaxed);
        }
        Ok(())
    }

    fn open() -> Result<Userfault> {
        Userfault::open().map_err(|error| {
            Status::Unsupported.because(format!(
                "cannot watch for unmapped memory with userfaultfd: {error}; it takes Linux 5.11 (6.10 on \
                 arm64), and a seccomp profile that allows the call or else access to /dev/userfaultfd"
            ))
        })
    }

    fn start() -> Result<Arc<Monitor>> {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Release);
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| userfault::after_fork(count_fork));

        let monitor = Arc::new(Monitor {
            userfault: Monitor::open()?,
            reading: AtomicBool::new(true),
            published: AtomicU64::new(0),
            ring: [const { [const { AtomicUsize::new(0) }; 2] }; RING],
            known: Mutex::default(),
        });
        let reader = monitor.clone();
        service::spawn("rucx-unmaps", move || reader.read_events())
            .map_err(|error| Error::os("start the thread that watches for unmapped memory", error))?;
        // A thread frees memory as it starts. Were that watched already, it would wait for itself.
        monitor.await_reader();
        Ok(monitor)
    }

    fn read_events(&self) {
        self.reading.store(false, SeqCst);
        while self.userfault.wait() {
            self.reading.store(true, SeqCst);
            if let Some(Change { extent, unmapped }) = self.userfault.read() {
                let count = self.published.load(Relaxed);
                let [start, len] = &self.ring[count as usize % RING];
                start.store(extent.start | usize::from(unmapped), Release);
                len.store(extent.len, Release);
                self.published.store(count + 1, Release);
            }
            self.reading.store(false, SeqCst);
        }
    }

    /// Waits until every event that has been read is in the ring. That covers the calling thread's own unmaps.
    pub fn await_reader(&self) {
        let published = self.published.load(Acquire);
        while self.reading.load(SeqCst) && self.published.load(Acquire) == published {
            thread::yield_now();
        }
    }

    /// Waits until the ring holds every unmap whose addresses may have been handed out again, by any thread.
    /// False if that cannot be known now.
    #[inline]
    pub fn settle(&self) -> bool {
        let mut since = None;
        loop {
            match self.userfault.is_changing() {
                Ok(false) => break,
                Ok(true) if since.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {
                    thread::yield_now()
                }
                _ => return false,
            }
        }
        self.await_reader();
        true
    }

    /// The end of the history so far.
    #[inline]
    pub fn now(&self) -> Cursor {
        Cursor { events: self.published.load(Acquire), forks: FORKS.load(Acquire) }
    }

    /// Reports what has changed since `cursor`, and moves it. Whoever fell behind the ring hears that everything has.
    #[inline]
    pub fn follow(&self, cursor: &mut Cursor, changed: impl FnMut(Change)) {
        let now = self.now();
        if now != *cursor {
            self.replay(std::mem::replace(cursor, now), now, changed);
        }
    }

    #[cold]
    fn replay(&self, from: Cursor, to: Cursor, mut changed: impl FnMut(Change)) {
        let everything = Change { extent: Extent::ALL, unmapped: true };
        if from.forks != to.forks {
            return changed(everything);
        }
        for count in from.events..to.events {
            let [start, len] = self.ring[count as usize % RING].each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            if self.published.load(Relaxed) - count >= RING as u64 {
                return changed(everything);
            }
            changed(Change { extent: Extent::new(start & !1, len), unmapped: start & 1 != 0 });
        }
    }

    /// Watches the mappings that hold `extent`, whole: watching part of one splits it, and a process may only have so many.
    pub fn watch(&self, extent: Extent) -> bool {
        let mut known = self.known.lock();
        let Known { cursor, watched, unwatchable, refusals_left } = &mut *known;
        self.follow(cursor, |change| {
            if change.unmapped {
                forget(watched, change.extent);
            }
        });
        // The kernel is asked even so: part of the mapping may have been replaced while we first looked at it.
        if let Some((whole, ())) = watched.first_overlap(extent)
            && whole.covers(extent)
            && self.userfault.watch(whole).is_ok()
        {
            return true;
        }
        if *refusals_left > 0 && unwatchable.covers(extent) {
            *refusals_left -= 1;
            return false;
        }
        let Some(found) = mappings::holding(extent) else { return false };
        forget(watched, found.extent);
        let watching = found.anonymous && self.userfault.watch(found.extent).is_ok();
        if watching {
            watched.insert(found.extent, ());
        } else {
            (*unwatchable, *refusals_left) = (found.extent, REFUSALS_PER_LOOK);
        }
        watching
    }
}

fn forget(watched: &mut ExtentIndex<()>, extent: Extent) {
    while let Some((found, ())) = watched.first_overlap(extent) {
        watched.remove(found);
    }
}
