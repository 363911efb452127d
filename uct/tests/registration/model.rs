//! Holds the cache to a model that keeps its entries in a list and scans it.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rucx_uct::registration::EntryState::*;
use rucx_uct::registration::*;

use crate::fixture::*;

#[derive(Clone, Debug)]
enum Step {
    Open(Extent),
    Close(usize),
    Unmap(Extent),
    Flush,
}

struct Entry {
    /// Counts pins from 1, as the backend's keys do.
    serial: u32,
    extent: Extent,
    state: EntryState,
    references: u32,
    merged_into: Option<u32>,
}

/// Stale entries are in the order of their release.
struct Model {
    entries: Vec<Entry>,
    pins: u32,
    limits: rucx_ucs::rcache::Config,
}

impl Model {
    fn count(&self, stale: bool) -> usize {
        self.entries.iter().filter(|entry| (entry.state == Stale) == stale).count()
    }

    fn find(&self, state: EntryState, test: impl Fn(Extent) -> bool) -> Option<usize> {
        self.entries.iter().position(|entry| entry.state == state && test(entry.extent))
    }

    fn shed(&mut self, coming: Option<Extent>) {
        let bytes = |entries: &[Entry]| {
            entries.iter().map(|it| it.extent).chain(coming).map(|it| it.len).sum::<usize>()
        };
        while self.count(true) > self.limits.stale_limit
            || self.entries.len() + coming.iter().count() > self.limits.soft_limit
            || bytes(&self.entries) > self.limits.byte_limit
        {
            let Some(oldest) = self.find(Stale, |_| true) else { return };
            self.entries.remove(oldest);
        }
    }

    fn open(&mut self, extent: Extent) -> Option<u32> {
        let overlaps_in_use = |extent| self.find(InUse, |other| other.overlaps(extent)).is_some();
        let stale = self.find(Stale, |other| other.covers(extent)).filter(|_| !overlaps_in_use(extent));
        let revivable = stale.filter(|index| !overlaps_in_use(self.entries[*index].extent));
        if let Some(index) = self.find(InUse, |other| other.covers(extent)).or(revivable) {
            let entry = &mut self.entries[index];
            (entry.state, entry.references) = (InUse, entry.references + 1);
            return Some(entry.serial);
        }
        if self.limits.hard_limit.is_some_and(|limit| self.count(false) >= limit) {
            return None;
        }
        let wanted = stale.map_or(extent, |index| self.entries.remove(index).extent);
        self.shed(Some(extent));
        self.pins += 1;
        let mut union =
            Entry { serial: self.pins, extent: wanted, state: InUse, references: 1, merged_into: None };
        for entry in
            self.entries.iter_mut().filter(|entry| entry.state == InUse && entry.extent.overlaps(wanted))
        {
            (entry.state, entry.merged_into) = (Retired, Some(union.serial));
            (union.extent, union.references) = (union.extent.hull(entry.extent), union.references + 1);
        }
        self.entries.push(union);
        Some(self.pins)
    }

    fn close(&mut self, serial: u32) {
        let index = self.entries.iter().position(|entry| entry.serial == serial).unwrap();
        self.entries[index].references -= 1;
        if self.entries[index].references > 0 {
            return;
        }
        let entry = self.entries.remove(index);
        if let Some(union) = entry.merged_into {
            self.close(union);
        } else if entry.state == InUse && self.limits.lazy {
            let extent = entry.extent;
            let outdone =
                |other: Extent| other.overlaps(extent) && (extent.covers(other) || extent.len > other.len);
            self.entries.retain(|other| other.state != Stale || !outdone(other.extent));
            if self.find(Stale, |other| other.overlaps(extent)).is_none()
                && extent.len <= self.limits.byte_limit
            {
                self.entries.push(Entry { state: Stale, ..entry });
                self.shed(None);
            }
        }
    }

    fn unmap(&mut self, extent: Extent) {
        self.entries.retain(|entry| entry.state != Stale || !entry.extent.overlaps(extent));
        while let Some(index) = self.find(InUse, |other| other.overlaps(extent)) {
            self.entries[index].state = Private;
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    let extent = || (PAGE..40 * PAGE, 1..5 * PAGE).prop_map(|(start, len)| Extent::new(start, len));
    prop_oneof![
        20 => extent().prop_map(Step::Open),
        20 => (0..64_usize).prop_map(Step::Close),
        2 => extent().prop_map(Step::Unmap),
        1 => Just(Step::Flush),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(615), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_cache_agrees_with_the_model(
        (soft, stale, above_soft) in (1..16_usize, 0..8_usize, prop::option::of(0..3_usize)),
        pages in prop::option::of(1..30_usize),
        lazy in prop::bool::weighted(0.9),
        steps in prop::collection::vec(step(), 1..200),
    ) {
        let cache = Fixture::with(|Policy { cache, .. }| {
            (cache.unmaps, cache.lazy, cache.stale_limit) = (Unmaps::Reported, lazy, stale);
            cache.byte_limit = pages.map_or(usize::MAX, |pages| pages * PAGE);
            (cache.soft_limit, cache.hard_limit) = (soft, above_soft.map(|more| soft + more));
        });
        let mut model = Model { entries: Vec::new(), pins: 0, limits: cache.policy().cache };
        let mut open = Vec::new();
        for step in steps {
            match step {
                Step::Open(extent) => {
                    let region = cache.register(extent, RW).ok();
                    let serial = region.as_ref().map(|region| region.authorize(extent, RW).unwrap().local);
                    prop_assert_eq!(serial, model.open(extent.pages().unwrap()));
                    open.extend(serial.zip(region));
                }
                Step::Close(_) if open.is_empty() => {}
                Step::Close(index) => model.close(open.swap_remove(index % open.len()).0),
                Step::Unmap(extent) => {
                    cache.forget(extent);
                    model.unmap(extent);
                }
                Step::Flush => {
                    prop_assert_eq!(cache.flush(), model.count(true));
                    model.entries.retain(|entry| entry.state != Stale);
                }
            }
            let mut expected: Vec<_> = model.entries.iter().map(|e| (e.extent.start, e.extent.len, e.state, e.references)).collect();
            let mut actual: Vec<_> = cache.entries().iter().map(|e| (e.extent.start, e.extent.len, e.state, e.references)).collect();
            expected.sort();
            actual.sort();
            prop_assert_eq!(cache.backend.live_bytes(), expected.iter().map(|entry| entry.1).sum::<usize>());
            prop_assert_eq!(actual, expected);
        }
    }
}
