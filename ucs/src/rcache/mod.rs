//! The registration cache: keeps memory pinned between uses, and never serves pages that have been replaced.
//!
//! A [`Cache`] has one lock. Workers that must not contend each take a cache of their own over the same [`Backend`].

mod extent;
mod index;
mod mappings;
mod monitor;
mod set;
mod types;
mod userfault;

use std::sync::Arc;

pub use self::extent::Extent;
use self::monitor::{Cursor, Monitor};
use self::set::{EntryId, Pages, Set};
pub use self::types::{Class, Config, Counters, EntryInfo, EntryState, Refusal, Unmaps};
use crate::Result;
use crate::fork::Epoch;
use crate::sync::{Mutex, MutexGuard};

/// What pins memory for a [`Cache`].
pub trait Backend: Send + Sync + 'static {
    /// Pinned pages. Dropping it unpins them.
    type Pin: Send;
    /// What a device needs in order to use them.
    type Keys: Copy;

    /// Pins whole pages.
    fn pin(&self, pages: Extent, class: Class) -> Result<Self::Pin>;

    /// The same, for [`Cache::acquire_unshared`].
    fn pin_unshared(&self, pages: Extent, class: Class) -> Result<Self::Pin> {
        self.pin(pages, class)
    }

    /// The keys of a pin.
    fn keys(pin: &Self::Pin) -> Self::Keys;
}

/// Whether [`Unmaps::Watched`] works in this process, or why not.
pub fn can_watch_unmaps() -> Result<()> {
    Monitor::probe()
}

/// A registration cache. It lives until its last [`Lease`] is dropped.
pub struct Cache<B: Backend>(Arc<Shared<B>>);

/// Aligned so that two workers' caches share no cache line.
#[repr(align(128))]
struct Shared<B: Backend> {
    state: Mutex<State<B::Pin>>,
    monitor: Option<&'static Monitor>,
    config: Config,
    epoch: Epoch,
    backend: B,
}

struct State<P> {
    sets: [Set<P>; 2],
    cursor: Cursor,
}

impl<B: Backend> Cache<B> {
    /// An empty cache.
    pub fn new(backend: B, mut config: Config) -> Result<Cache<B>> {
        config.validate()?;
        let monitor = match (config.unmaps == Unmaps::Watched).then(Monitor::get).transpose() {
            Ok(monitor) => monitor,
            Err(error) => {
                crate::info!("memory is deregistered after each use: {error}");
                config.unmaps = Unmaps::Unknown;
                None
            }
        };
        config.lazy &= config.unmaps != Unmaps::Unknown;
        let cursor = monitor.map(Monitor::now).unwrap_or_default();
        let state = Mutex::new(State { sets: [Set::new(config), Set::new(config)], cursor });
        Ok(Cache(Arc::new(Shared { state, monitor, config, epoch: Epoch::now(), backend })))
    }

    /// The policy in force, which is not lazy if unmaps cannot be watched.
    pub fn config(&self) -> Config {
        self.0.config
    }

    /// Keeps the pages of `extent` pinned for as long as the lease lives.
    #[inline]
    pub fn acquire(&self, extent: Extent, class: Class) -> Result<Lease<B>, Refusal> {
        self.lease(extent, class, B::pin, |shared| {
            shared.monitor.map_or(shared.config.unmaps == Unmaps::Reported, Monitor::settle)
        })
    }

    /// Pins `extent` for this lease alone, so that dropping the lease always unpins it.
    pub fn acquire_unshared(&self, extent: Extent, class: Class) -> Result<Lease<B>, Refusal> {
        self.lease(extent, class, B::pin_unshared, |_| false)
    }

    #[inline]
    fn lease(
        &self,
        extent: Extent,
        class: Class,
        pin: PinWith<B>,
        may_share: impl FnOnce(&Shared<B>) -> bool,
    ) -> Result<Lease<B>, Refusal> {
        let shared = &*self.0;
        let pages = extent.pages().filter(|_| extent.len > 0).ok_or(Refusal::BadExtent)?;
        if !shared.epoch.is_current() {
            return Err(Refusal::Inherited);
        }
        let shares = may_share(shared);
        let mut state = shared.lock().ok_or(Refusal::Inherited)?;
        let (set, outside) = (&mut state.sets[class as usize], &(shared, class, pin));
        let before = set.counters();
        let id = if shares { set.acquire(pages, outside) } else { set.acquire_private(pages, outside) }?;
        let lookup = match set.counters() {
            after if after.uncached != before.uncached => Lookup::Uncached,
            after if after.misses != before.misses => Lookup::Miss,
            _ => Lookup::Hit,
        };
        Ok(Lease { keys: B::keys(set.pin_of(id)), cache: self.0.clone(), id, class, lookup })
    }

    /// Whether acquiring `extent` is likely to be a hit. It makes no system call, and so may overlook a recent unmap.
    #[inline]
    pub fn holds(&self, extent: Extent, class: Class) -> bool {
        extent.len > 0 && self.0.lock().is_some_and(|state| state.sets[class as usize].covers(extent))
    }

    /// Forgets the pages behind `extent`. Entries in use serve their holders until released.
    pub fn invalidate(&self, extent: Extent) {
        if let Some(mut state) = self.0.lock().filter(|_| extent.len > 0) {
            state.sets.iter_mut().for_each(|set| set.invalidate(extent));
        }
    }

    /// Unpins every stale entry, and says how many there were.
    pub fn flush(&self) -> usize {
        self.0.lock().map_or(0, |mut state| state.sets.iter_mut().map(Set::flush).sum())
    }

    /// The counters of one class.
    pub fn counters(&self, class: Class) -> Counters {
        self.0.observe().map(|state| state.sets[class as usize].counters()).unwrap_or_default()
    }

    /// Every entry, by address.
    pub fn entries(&self) -> Vec<EntryInfo> {
        let Some(state) = self.0.observe() else { return Vec::new() };
        let of = |class| {
            let listed = state.sets[class as usize].list();
            listed.map(move |(extent, state, references)| EntryInfo { extent, class, state, references })
        };
        let mut entries: Vec<_> = Class::ALL.into_iter().flat_map(of).collect();
        drop(state);
        entries.sort_by_key(|entry| (entry.extent.start, entry.extent.len, entry.state));
        entries
    }
}

impl<B: Backend> Drop for Cache<B> {
    fn drop(&mut self) {
        if self.0.epoch.is_current() {
            self.flush();
        } else {
            self.0.abandon();
        }
    }
}

impl<B: Backend> Shared<B> {
    /// The state, less what is known to be unmapped. `None` in a forked child, where the lock may never be released.
    #[inline]
    fn lock(&self) -> Option<MutexGuard<'_, State<B::Pin>>> {
        let mut guard = self.epoch.is_current().then(|| self.state.lock())?;
        if let Some(monitor) = self.monitor {
            let State { sets, cursor } = &mut *guard;
            monitor.follow(cursor, |change| sets.iter_mut().for_each(|set| set.invalidate(change.extent)));
        }
        Some(guard)
    }

    /// As `lock`, and sure to reflect the calling thread's own unmaps.
    fn observe(&self) -> Option<MutexGuard<'_, State<B::Pin>>> {
        if let Some(monitor) = self.monitor.filter(|_| self.epoch.is_current()) {
            monitor.await_reader();
        }
        self.lock()
    }

    /// A forked child shares the device with its parent, so unpinning would destroy the parent's registrations.
    fn abandon(self: &Arc<Self>) {
        std::mem::forget(self.clone());
    }
}

type PinWith<B> = fn(&B, Extent, Class) -> Result<<B as Backend>::Pin>;

impl<B: Backend> Pages<B::Pin> for (&Shared<B>, Class, PinWith<B>) {
    fn watch(&self, extent: Extent) -> bool {
        self.0.monitor.is_none_or(|monitor| monitor.watch(extent))
    }

    fn pin(&self, extent: Extent) -> Result<B::Pin> {
        self.2(&self.0.backend, extent, self.1)
    }
}

/// How a request was served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Without pinning.
    Hit,
    /// By a new pin, which later requests may share.
    Miss,
    /// By a pin that no other request will find.
    Uncached,
}

/// One reference to pinned pages.
pub struct Lease<B: Backend> {
    cache: Arc<Shared<B>>,
    id: EntryId,
    class: Class,
    lookup: Lookup,
    keys: B::Keys,
}

impl<B: Backend> Lease<B> {
    /// How it was served.
    #[inline]
    pub fn lookup(&self) -> Lookup {
        self.lookup
    }

    /// The keys of the pin, which may be wider than what was asked for.
    #[inline]
    pub fn keys(&self) -> B::Keys {
        self.keys
    }

    /// Whether other pages may have come to lie at its addresses. Of [uncached](Lookup::Uncached) ones that is not known.
    pub fn is_outdated(&self) -> bool {
        let is_intact = || {
            self.cache.monitor.is_none_or(Monitor::settle)
                && self.cache.lock().is_some_and(|state| state.sets[self.class as usize].is_found(self.id))
        };
        self.lookup != Lookup::Uncached && !(self.cache.epoch.is_current() && is_intact())
    }

    /// Releases the lease, and has its pin end with the last lease that shares it instead of being kept.
    pub fn revoke(self) -> Revoked<B> {
        if let Some(mut state) = self.cache.lock() {
            state.sets[self.class as usize].withdraw(self.id);
        }
        Revoked { cache: self.cache.clone(), id: self.id, class: self.class }
    }
}

impl<B: Backend> Drop for Lease<B> {
    #[inline]
    fn drop(&mut self) {
        match self.cache.lock() {
            Some(mut state) => state.sets[self.class as usize].release(self.id),
            None => self.cache.abandon(),
        }
    }
}

/// A pin that is on its way out.
pub struct Revoked<B: Backend> {
    cache: Arc<Shared<B>>,
    id: EntryId,
    class: Class,
}

impl<B: Backend> Revoked<B> {
    /// Whether the pin has ended, and its keys with it.
    pub fn is_unpinned(&self) -> bool {
        self.cache.lock().is_none_or(|state| !state.sets[self.class as usize].holds(self.id))
    }
}
