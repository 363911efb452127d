//! The cache's policy for one class of access: what is pinned, merged, kept and evicted.

use slotmap::{SlotMap, new_key_type};

use super::index::{ExtentIndex, Guesses};
use super::{Config, Counters, EntryState, Extent, Refusal};
use crate::Result;

new_key_type! {
    pub(super) struct EntryId;
}

struct Entry<P> {
    extent: Extent,
    /// Leases, and retired entries that were merged into this one.
    references: u32,
    state: EntryState,
    merged_into: Option<EntryId>,
    /// Neighbours in the order of release, while stale.
    older: Option<EntryId>,
    newer: Option<EntryId>,
    pin: P,
}

pub(super) struct Set<P> {
    config: Config,
    entries: SlotMap<EntryId, Entry<P>>,
    in_use: ExtentIndex<EntryId>,
    stale: ExtentIndex<EntryId>,
    guesses: Guesses<EntryId>,
    oldest: Option<EntryId>,
    newest: Option<EntryId>,
    counters: Counters,
}

/// What a [`Set`] asks of the world outside it.
pub(super) trait Pages<P> {
    /// Arranges to hear when `extent` is unmapped. False if that cannot be done.
    fn watch(&self, extent: Extent) -> bool;

    fn pin(&self, extent: Extent) -> Result<P>;
}

impl<P> Set<P> {
    pub fn new(config: Config) -> Set<P> {
        Set {
            config: Config {
                soft_limit: config.soft_limit.min(config.hard_limit.unwrap_or(usize::MAX)),
                ..config
            },
            entries: SlotMap::with_key(),
            in_use: ExtentIndex::default(),
            stale: ExtentIndex::default(),
            guesses: Guesses::new(),
            oldest: None,
            newest: None,
            counters: Counters::default(),
        }
    }

    pub fn counters(&self) -> Counters {
        Counters { in_use: self.entries.len() - self.counters.stale, ..self.counters }
    }

    pub fn pin_of(&self, id: EntryId) -> &P {
        &self.entries[id].pin
    }

    pub fn holds(&self, id: EntryId) -> bool {
        self.entries.contains_key(id)
    }

    /// Whether an entry that lookups find covers `extent`.
    pub fn covers(&self, extent: Extent) -> bool {
        let found = self.in_use.first_overlap(extent).or_else(|| self.stale.first_overlap(extent));
        found.is_some_and(|(found, _)| found.covers(extent))
    }

    /// Whether lookups still find a referenced entry, or the one that it was merged into.
    pub fn is_found(&self, mut id: EntryId) -> bool {
        while let Some(union) = self.entries[id].merged_into {
            id = union;
        }
        self.entries[id].state == EntryState::InUse
    }

    pub fn list(&self) -> impl Iterator<Item = (Extent, EntryState, u32)> {
        self.entries.values().map(|entry| (entry.extent, entry.state, entry.references))
    }

    /// A reference to an entry that covers the whole pages `extent`.
    #[inline]
    pub fn acquire(&mut self, extent: Extent, pages: &impl Pages<P>) -> Result<EntryId, Refusal> {
        let guess = self.guesses.at(extent.start);
        if let Some(entry) = self.entries.get_mut(*guess)
            && entry.state == EntryState::InUse
            && entry.extent.covers(extent)
        {
            entry.references += 1;
            self.counters.hits += 1;
            return Ok(*guess);
        }
        match self.in_use.first_overlap(extent) {
            Some((found, id)) if found.covers(extent) => {
                *guess = id;
                self.entries[id].references += 1;
                self.counters.hits += 1;
                Ok(id)
            }
            Some(_) => self.miss(extent, extent, pages),
            None => self.revive(extent, pages),
        }
    }

    fn revive(&mut self, extent: Extent, pages: &impl Pages<P>) -> Result<EntryId, Refusal> {
        let Some((found, id)) = self.stale.first_overlap(extent).filter(|(found, _)| found.covers(extent))
        else {
            return self.miss(extent, extent, pages);
        };
        if found != extent && self.in_use.first_overlap(found).is_some() {
            self.check_hard_limit()?;
            self.unpin_stale(id);
            return self.miss(extent, found, pages);
        }
        self.leave_stale(id);
        let entry = &mut self.entries[id];
        (entry.state, entry.references) = (EntryState::InUse, 1);
        self.in_use.insert(found, id);
        self.counters.hits += 1;
        Ok(id)
    }

    /// Pins `wanted` together with the entries in use that overlap it, or failing that `needed` alone.
    #[cold]
    fn miss(&mut self, needed: Extent, wanted: Extent, pages: &impl Pages<P>) -> Result<EntryId, Refusal> {
        // Watching comes first: an unmap between the pin and the watch would go unseen.
        if !pages.watch(needed) {
            return self.acquire_private(needed, pages);
        }
        self.make_room(needed)?;
        let union = self.in_use.overlaps(wanted).fold(wanted, |union, (found, _)| union.hull(found));
        let (extent, pin) = match pages.pin(union) {
            Ok(pin) => (union, pin),
            Err(_) if union != needed => {
                let pin = self.pin(needed, pages)?;
                if self.in_use.first_overlap(needed).is_some() {
                    return Ok(self.add(needed, EntryState::Private, pin));
                }
                (needed, pin)
            }
            Err(error) => {
                self.counters.refusals += 1;
                return Err(Refusal::Backend(error));
            }
        };
        let id = self.add(extent, EntryState::InUse, pin);
        while let Some((found, retired)) = self.in_use.first_overlap(extent) {
            self.in_use.remove(found);
            let entry = &mut self.entries[retired];
            (entry.state, entry.merged_into) = (EntryState::Retired, Some(id));
            self.entries[id].references += 1;
            self.counters.merges += 1;
        }
        self.in_use.insert(extent, id);
        self.guesses.grow_for(self.entries.len());
        Ok(id)
    }

    /// An entry of the caller's own, which no lookup finds and which is unpinned on release.
    #[cold]
    pub fn acquire_private(&mut self, extent: Extent, pages: &impl Pages<P>) -> Result<EntryId, Refusal> {
        self.make_room(extent)?;
        let pin = self.pin(extent, pages)?;
        self.counters.uncached += 1;
        Ok(self.add(extent, EntryState::Private, pin))
    }

    fn pin(&mut self, extent: Extent, pages: &impl Pages<P>) -> Result<P, Refusal> {
        pages.pin(extent).map_err(Refusal::Backend).inspect_err(|_| self.counters.refusals += 1)
    }

    fn check_hard_limit(&self) -> Result<(), Refusal> {
        match self.config.hard_limit {
            Some(limit) if self.counters().in_use >= limit => Err(Refusal::HardLimit(limit)),
            _ => Ok(()),
        }
    }

    /// Sheds stale entries so that one more entry, of `extent`, fits.
    fn make_room(&mut self, extent: Extent) -> Result<(), Refusal> {
        self.check_hard_limit()?;
        self.shed(
            self.config.soft_limit.saturating_sub(1),
            self.config.byte_limit.saturating_sub(extent.len),
        );
        Ok(())
    }

    /// Evicts the oldest stale entries while there are too many of them, or more than `entries` or `bytes` in all.
    #[inline]
    fn shed(&mut self, entries: usize, bytes: usize) {
        while self.counters.stale > self.config.stale_limit
            || self.entries.len() > entries
            || self.counters.pinned_bytes > bytes
        {
            let Some(oldest) = self.oldest else { break };
            self.unpin_stale(oldest);
            self.counters.evictions += 1;
        }
    }

    fn add(&mut self, extent: Extent, state: EntryState, pin: P) -> EntryId {
        self.counters.misses += 1;
        self.counters.pinned_bytes += extent.len;
        self.entries.insert(Entry {
            extent,
            references: 1,
            state,
            merged_into: None,
            older: None,
            newer: None,
            pin,
        })
    }

    /// Drops one reference.
    #[inline]
    pub fn release(&mut self, mut id: EntryId) {
        loop {
            let entry = &mut self.entries[id];
            entry.references -= 1;
            if entry.references > 0 {
                return;
            }
            let (extent, merged_into) = (entry.extent, entry.merged_into);
            if entry.state == EntryState::InUse {
                self.in_use.remove(extent);
                return self.keep(id, extent);
            }
            self.unpin(id);
            let Some(union) = merged_into else { return };
            id = union;
        }
    }

    /// Makes a released entry stale, unless a stale one that is at least as useful overlaps it.
    fn keep(&mut self, id: EntryId, extent: Extent) {
        if !self.config.lazy {
            return self.unpin(id);
        }
        let (mut rest, mut outdone) = (extent, false);
        while let Some((found, other)) = self.stale.first_overlap(rest).filter(|_| rest.len > 0) {
            if extent.covers(found) || extent.len > found.len {
                self.unpin_stale(other);
            } else {
                outdone = true;
            }
            rest = Extent::between(found.end(), extent.end());
        }
        // One that is too large to keep must not push all the others out first.
        if outdone || extent.len > self.config.byte_limit {
            return self.unpin(id);
        }
        let older = self.newest.replace(id);
        let entry = &mut self.entries[id];
        (entry.state, entry.older, entry.newer) = (EntryState::Stale, older, None);
        match older {
            Some(older) => self.entries[older].newer = Some(id),
            None => self.oldest = Some(id),
        }
        self.stale.insert(extent, id);
        self.counters.stale += 1;
        self.shed(self.config.soft_limit, self.config.byte_limit);
    }

    fn leave_stale(&mut self, id: EntryId) {
        let Entry { extent, older, newer, .. } = self.entries[id];
        match older {
            Some(older) => self.entries[older].newer = newer,
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => self.entries[newer].older = older,
            None => self.newest = older,
        }
        self.stale.remove(extent);
        self.counters.stale -= 1;
    }

    fn unpin_stale(&mut self, id: EntryId) {
        self.leave_stale(id);
        self.unpin(id);
    }

    fn unpin(&mut self, id: EntryId) {
        if let Some(entry) = self.entries.remove(id) {
            self.counters.pinned_bytes -= entry.extent.len;
        }
    }

    /// Unpins every stale entry, and says how many there were.
    pub fn flush(&mut self) -> usize {
        let count = self.counters.stale;
        while let Some(oldest) = self.oldest {
            self.unpin_stale(oldest);
        }
        count
    }

    /// Takes an entry in use out of the lookup. It is unpinned on its last release.
    pub fn withdraw(&mut self, id: EntryId) {
        let entry = &mut self.entries[id];
        if entry.state == EntryState::InUse {
            entry.state = EntryState::Private;
            self.in_use.remove(entry.extent);
            self.counters.invalidations += 1;
        }
    }

    /// Forgets what is known of `extent`, whose pages have changed.
    pub fn invalidate(&mut self, extent: Extent) {
        while let Some((_, id)) = self.in_use.first_overlap(extent) {
            self.withdraw(id);
        }
        while let Some((_, id)) = self.stale.first_overlap(extent) {
            self.unpin_stale(id);
            self.counters.invalidations += 1;
        }
    }
}
