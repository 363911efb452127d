//! The lower envelope of the protocols' costs.

use std::fmt;

use rucx_ucs::cost::Cost;
use rucx_uct::Method;
use serde::Serialize;

use super::estimate::{Estimate, Query};
use super::key::{Delivery, Registration, SelectKey};
use crate::types::{ProtoId, Protocol};

/// A table's answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    pub protocol: Protocol,
    /// The file that runs it.
    pub by: ProtoId,
    /// Set if the data leaves at once, in a message.
    pub method: Option<Method>,
    pub is_rendezvous: bool,
    /// A bit for each rail on which it registers.
    rails: u8,
}

impl Plan {
    pub fn uses_rail(self, slot: usize) -> bool {
        self.rails >> slot & 1 != 0
    }

    pub fn counted_as(self, protocol: Protocol) -> Plan {
        Plan { protocol, ..self }
    }
}

/// A protocol that was considered.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Candidate {
    /// Which.
    pub protocol: Protocol,
    /// The transport and device that would move the data, such as `cma/memory`. Empty if there is none.
    pub transport: String,
    /// Its estimated time, unless it cannot be used at all.
    pub cost: Option<Cost>,
    /// The smallest size that it may take.
    pub first: u64,
    /// The largest size that it may take.
    pub last: u64,
    /// Why it is chosen at no size, if so.
    pub lost: Option<String>,
    #[serde(skip)]
    plan: Plan,
}

impl Candidate {
    fn new(by: ProtoId, row: Estimate<'_>, registration: Registration) -> Candidate {
        let Estimate { protocol, transport, cost, registers, first, last, method, is_rendezvous, .. } = row;
        let rails =
            registers.lanes().iter().filter_map(|lane| lane.rail).fold(0, |mask, slot| mask | 1 << slot);
        let (plan, lost) =
            (Plan { protocol, by, method, is_rendezvous, rails }, cost.as_ref().err().cloned());
        Candidate {
            protocol,
            transport,
            cost: cost.ok().map(|cost| cost + registers.cost(registration)),
            first,
            last,
            lost,
            plan,
        }
    }

    fn cost_at(&self, size: u64) -> Option<f64> {
        self.cost.filter(|_| (self.first..=self.last).contains(&size)).map(|cost| cost.at(size).0)
    }
}

/// The sizes at which one protocol is the quickest.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Range {
    /// The largest size, in bytes.
    pub last: u64,
    /// The protocol.
    pub protocol: Protocol,
    /// The smallest size, in bytes.
    pub first: u64,
    /// The transport and device that move the data; several are joined by `+`.
    pub transport: String,
    /// The estimated time.
    pub cost: Cost,
    #[serde(skip)]
    plan: Plan,
}

/// Which protocol one operation uses at each size, and what else was considered.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Table {
    /// What it is for.
    #[serde(rename = "operation")]
    pub key: SelectKey,
    /// The choices, by rising size. They cover every size.
    pub ranges: Vec<Range>,
    /// Every protocol, chosen or not.
    pub candidates: Vec<Candidate>,
}

impl Table {
    /// Applies the rules that hold between protocols, and takes the cheapest at each size.
    pub(crate) fn new(query: Query<'_>, rows: Vec<(ProtoId, Estimate<'_>)>) -> Table {
        let registration = query.key.registration;
        let allowed = |(by, row)| {
            (by, if query.may_register(&row) { row } else { row.ruled_out("a refused registration") })
        };
        let rows: Vec<_> = rows.into_iter().map(allowed).collect();
        let candidate = |(by, row): &(ProtoId, Estimate<'_>)| {
            let others = rows.iter().map(|(_, other)| other);
            let rivals = others.filter(|other| {
                other.cost.is_ok() && other.yields_to.is_none() && other.is_rendezvous == row.is_rendezvous
            });
            let row = match row.yields_to.zip(rivals.map(|rival| rival.first).min()) {
                Some((reason, end)) => row.clone().below(end, reason),
                None => row.clone(),
            };
            Candidate::new(*by, within_threshold(query, row), registration)
        };
        Table::lower_envelope(query.key, rows.iter().map(candidate).collect())
    }

    /// Between them, `candidates` must take every size. Of two that cost the same, the earlier wins.
    fn lower_envelope(key: SelectKey, mut candidates: Vec<Candidate>) -> Table {
        let mut ranges: Vec<Range> = Vec::new();
        let starts = turning_points(&candidates);
        for (index, &first) in starts.iter().enumerate() {
            let last = starts.get(index + 1).map_or(u64::MAX, |next| next - 1);
            // Not at the very start, where two lines may be level; nor so far out that rounding hides their gap.
            let sample = first.saturating_add(((last - first) / 2).min(first.max(1)));
            let Some((best, cost)) = cheapest(&candidates, sample).and_then(|best| Some((best, best.cost?)))
            else {
                continue;
            };
            match ranges.last_mut() {
                Some(range) if range.protocol == best.protocol && range.transport == best.transport => {
                    range.last = last;
                }
                _ => {
                    let (protocol, transport) = (best.protocol, best.transport.clone());
                    ranges.push(Range { first, last, protocol, transport, cost, plan: best.plan });
                }
            }
        }
        for candidate in candidates.iter_mut().filter(|candidate| candidate.cost.is_some()) {
            let is_it = |r: &Range| r.protocol == candidate.protocol && r.transport == candidate.transport;
            if !ranges.iter().any(is_it) {
                let rivals = ranges.iter().filter(|r| r.first <= candidate.last && r.last >= candidate.first);
                let mut names = Vec::new();
                for name in rivals.map(|range| range.protocol.name()) {
                    if !names.contains(&name) {
                        names.push(name);
                    }
                }
                candidate.lost = Some(format!("at no size quicker than {}", names.join(" or ")));
            }
        }
        Table { key, ranges, candidates }
    }

    /// The choice for `size` bytes.
    #[inline(always)]
    pub fn choice(&self, size: u64) -> Option<&Range> {
        self.ranges.iter().find(|range| size <= range.last)
    }

    #[inline(always)]
    pub(crate) fn plan(&self, size: usize) -> Option<Plan> {
        self.choice(size as u64).map(|range| range.plan)
    }

    /// The least size that `protocol` does not take.
    pub(crate) fn end_of(&self, protocol: Protocol) -> usize {
        let first = self.ranges.first().filter(|range| range.protocol == protocol);
        first.map_or(0, |range| range.last.saturating_add(1) as usize)
    }
}

/// Keeps a message to the side of a threshold that the settings or the caller have given.
fn within_threshold<'a>(Query { key, lanes, tuning }: Query<'_>, row: Estimate<'a>) -> Estimate<'a> {
    let given =
        if lanes.same_host { tuning.rendezvous_from.intra } else { tuning.rendezvous_from.inter }.given();
    match (key.delivery, given) {
        _ if !key.is_message() => row,
        (Delivery::Eager | Delivery::Rendezvous, _) => row,
        (_, Some(size)) if row.is_rendezvous => row.from(size.bytes(), "UCX_RNDV_THRESH"),
        (_, Some(size)) => row.below(size.bytes(), "UCX_RNDV_THRESH"),
        (Delivery::Buffered, _) if row.is_rendezvous => {
            row.from(tuning.buffered_below as u64, "UCX_RNDV_SEND_NBR_THRESH")
        }
        _ => row,
    }
}

/// Every size at which the winner can change.
fn turning_points(candidates: &[Candidate]) -> Vec<u64> {
    let usable: Vec<_> = candidates.iter().filter_map(|c| Some((c.first, c.last, c.cost?))).collect();
    let mut sizes = vec![0];
    for (index, &(first, last, cost)) in usable.iter().enumerate() {
        sizes.extend([Some(first), last.checked_add(1)].into_iter().flatten());
        let crossings = usable[..index].iter().filter_map(|&(.., other)| cost.crossing(other));
        sizes.extend(crossings.filter(|size| (0.0..1e18).contains(size)).map(|size| size as u64 + 1));
    }
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

fn cheapest(candidates: &[Candidate], size: u64) -> Option<&Candidate> {
    let costs = candidates.iter().filter_map(|candidate| Some((candidate.cost_at(size)?, candidate)));
    costs.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.key)?;
        for Range { first, last, protocol, transport, cost, .. } in &self.ranges {
            let sizes = if *last == u64::MAX { format!("{first}..inf") } else { format!("{first}..{last}") };
            writeln!(f, "  {sizes:<18} {protocol:<20} {transport:<14} {}", estimate(*cost))?;
        }
        for Candidate { protocol, transport, cost, lost, .. } in &self.candidates {
            match (lost, cost) {
                (Some(why), Some(cost)) => {
                    writeln!(
                        f,
                        "  {:<18} {protocol:<20} {transport:<14} {}: {why}",
                        "not used",
                        estimate(*cost)
                    )?;
                }
                (Some(why), None) => writeln!(f, "  {:<18} {protocol:<20} {why}", "not used")?,
                (None, _) => {}
            }
        }
        Ok(())
    }
}

fn estimate(cost: Cost) -> String {
    format!("{:.2} us + {:.3} ns/B", cost.fixed.as_micros(), cost.per_byte.0 * 1e9)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rucx_ucs::cost::Seconds;

    use super::*;
    use crate::select::{Operation, Registers};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_size_gets_the_cheapest_protocol_that_takes_it(
            lines in prop::collection::vec((1..5000u32, 1..200u32, 0..3000u64, 1..6000u64), 1..8),
            sizes in prop::collection::vec(0..8000u64, 50),
        ) {
            let mut candidates = Vec::new();
            for (index, (name, &(fixed, per_byte, first, len))) in "abcdefgh".matches(|_| true).zip(&lines).enumerate() {
                let cost = Cost { fixed: Seconds(fixed.into()), per_byte: Seconds(f64::from(per_byte) / 64.0) };
                let row = Estimate::new(Protocol::named(name), "", cost, Registers::Nothing);
                let row = if index > 0 { row.from(first, "the test").below(first + len, "the test") } else { row };
                candidates.push(Candidate::new(ProtoId(index as u8), row, Registration::Cached));
            }
            let table = Table::lower_envelope(SelectKey::of(Operation::Tag), candidates.clone());
            let edges = table.ranges.iter().flat_map(|range| [range.first, range.last.min(1 << 40)]);
            for size in edges.chain(sizes) {
                let least = candidates.iter().filter_map(|c| c.cost_at(size)).fold(f64::INFINITY, f64::min);
                let chosen = table.choice(size).unwrap();
                prop_assert_eq!(candidates[usize::from(chosen.plan.by.0)].cost_at(size), Some(least));
            }
        }
    }
}
