//! Finding the region that covers a buffer which has come without its handle.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::futex::RwLock;
use rucx_uct::Span;
use rucx_uct::registration::Holder;

use crate::datatype::{Memh, Tenure};
use crate::types::RegionId;

/// The logarithm of a region's length, and its start. Regions may overlap, but one whose length is known within a
/// factor of two can only begin so far before a buffer that it covers.
type Place = (u32, usize, RegionId);

/// The handles of a context's regions.
#[derive(Default)]
pub(super) struct Handles {
    all: RwLock<BTreeMap<Place, (Memh, Tenure)>>,
    /// A bit for each logarithm in use, which spares most lookups the lock.
    lengths: AtomicUsize,
}

fn place(memory: Span, id: RegionId) -> Place {
    (memory.len().max(1).ilog2(), memory.start().addr(), id)
}

impl Handles {
    pub fn insert(&self, id: RegionId, memory: Span, memh: Memh, tenure: Tenure) {
        let (mut all, place) = (self.all.write(), place(memory, id));
        all.insert(place, (memh, tenure));
        self.lengths.fetch_or(1 << place.0, Relaxed);
    }

    pub fn remove(&self, id: RegionId, memory: Span) {
        let (mut all, place @ (log, ..)) = (self.all.write(), place(memory, id));
        all.remove(&place);
        if all.range((log, 0, RegionId(0))..(log + 1, 0, RegionId(0))).next().is_none() {
            self.lengths.fetch_and(!(1 << log), Relaxed);
        }
    }

    pub fn covering(&self, buffer: Span) -> Option<(Memh, Tenure)> {
        let (least, start, _) = place(buffer, RegionId(0));
        let lengths = self.lengths.load(Relaxed);
        let all = (lengths >> least != 0).then(|| self.all.read())?;
        (least..usize::BITS).filter(|log| lengths >> log & 1 != 0).find_map(|log| {
            let earliest = start.saturating_sub((1_usize << log).saturating_mul(2));
            let near = all.range((log, earliest, RegionId(0))..=(log, start, RegionId(u64::MAX)));
            near.rev()
                .map(|(_, handle)| handle)
                .find(|(memh, tenure)| memh.covers_for(buffer, *tenure))
                .cloned()
        })
    }
}

impl Holder for Handles {
    fn shed(&self) -> bool {
        self.all.read().values().filter(|(memh, _)| memh.shed()).count() > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_found_just_when_some_region_covers_it() {
        let (handles, mut random, mut regions) =
            (Handles::default(), fastrand::Rng::with_seed(1), Vec::new());
        let span = |random: &mut fastrand::Rng| {
            let longest = 1 << random.u32(..12);
            Span::new(std::ptr::without_provenance_mut(random.usize(1..20_000)), random.usize(1..=longest))
        };
        let mut found = 0;
        for id in (0..if cfg!(miri) { 200 } else { 3000 }).map(RegionId) {
            let memory = span(&mut random);
            handles.insert(id, memory, Memh::new(memory, Vec::new(), false), Tenure::Unknown);
            regions.push((id, memory));
            if regions.len() > 30 {
                let (id, memory) = regions.swap_remove(random.usize(..regions.len()));
                handles.remove(id, memory);
            }
            let buffer = span(&mut random);
            let is_covered = regions.iter().any(|(_, memory)| memory.covers(buffer));
            assert_eq!(
                handles.covering(buffer).map(|(memh, _)| memh.covers(buffer)),
                is_covered.then_some(true)
            );
            found += usize::from(is_covered);
        }
        assert!(found > 0);
    }
}
