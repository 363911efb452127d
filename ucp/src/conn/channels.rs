//! Sets of the numbers that pair endpoints, and how far those had got with past peers.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::ops::Range;

use crate::types::{Channel, WorkerId};

/// The leads of at least this many workers are remembered.
const LEADS: usize = 1024;

/// A set of channels, kept as ranges, since endpoints mostly close in the order in which they were made.
#[derive(Default)]
pub(crate) struct Channels {
    /// The end of the range that starts at each.
    ends: BTreeMap<Channel, Channel>,
}

impl Channels {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn insert(&mut self, Range { mut start, mut end }: Range<Channel>) {
        if start >= end {
            return;
        }
        while let Some((&first, &last)) =
            self.ends.range(..=end).next_back().filter(|(_, last)| **last >= start)
        {
            self.ends.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.ends.insert(start, end);
    }

    /// True if it was in the set.
    pub fn remove(&mut self, channel: Channel) -> bool {
        let Some((&start, &end)) = self.ends.range(..=channel).next_back().filter(|(_, end)| channel < **end)
        else {
            return false;
        };
        self.ends.remove(&start);
        self.insert(start..channel);
        self.insert(channel.next()..end);
        true
    }

    pub fn pop(&mut self) -> Option<Range<Channel>> {
        self.ends.pop_first().map(|(start, end)| start..end)
    }
}

/// For workers that are no longer peers: how many more endpoints we have made to each than it has to us.
///
/// Nothing tells of such a worker's end, so only the latest are kept.
#[derive(Default)]
pub(crate) struct Leads {
    newer: HashMap<WorkerId, Channel>,
    older: HashMap<WorkerId, Channel>,
}

impl Leads {
    pub fn keep(&mut self, worker: WorkerId, lead: Channel) {
        if self.newer.len() == LEADS {
            self.older = mem::take(&mut self.newer);
        }
        if lead != Channel::default() && self.newer.try_reserve(1).is_ok() {
            self.newer.insert(worker, lead);
        }
    }

    pub fn get(&self, worker: WorkerId) -> Channel {
        self.newer.get(&worker).or_else(|| self.older.get(&worker)).copied().unwrap_or_default()
    }

    pub fn take(&mut self, worker: WorkerId) -> Channel {
        self.newer.remove(&worker).or_else(|| self.older.remove(&worker)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ranges_hold_what_a_plain_set_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ranges, mut model) = (Channels::default(), BTreeSet::new());
        for _ in 0..5000 {
            let (start, len) = (random.u32(..200), random.u32(..4));
            if random.u8(..3) == 0 {
                ranges.insert(Channel(start)..Channel(start + len));
                model.extend(start..start + len);
            } else {
                assert_eq!(ranges.remove(Channel(start)), model.remove(&start));
            }
            let runs = model.iter().filter(|channel| !model.contains(&(**channel + 1))).count();
            assert_eq!(ranges.ends.len(), runs);
        }
        let left = std::iter::from_fn(|| ranges.pop()).flat_map(|range| range.start.0..range.end.0);
        assert!(left.eq(model));
    }

    #[test]
    fn the_latest_leads_are_kept_and_no_more() {
        let mut leads = Leads::default();
        (0..10 * LEADS as u64).for_each(|worker| leads.keep(WorkerId(worker), Channel(3)));
        assert!(leads.newer.len() + leads.older.len() <= 2 * LEADS);
        assert_eq!(leads.take(WorkerId(9 * LEADS as u64 - 1)), Channel(3));
        assert_eq!(leads.take(WorkerId(0)), Channel(0));
    }
}
