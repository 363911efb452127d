//! Which of our RDMA devices to try with which of a peer's, given all that has failed so far.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::{Duration, Instant};

use rucx_ucs::Error;
use rucx_ucs::identity::Place;

use crate::wire::{Places, Port, Ports};

/// The most pairs that are tried for one peer. Two hosts of eight cards have 64, and each may take seconds.
const MAX_TRIED: usize = 16;
/// How long a failure counts against a pair when other peers are dialled.
const MEMORY: Duration = Duration::from_secs(60);

/// One of our devices and one of the peer's, by their labels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pair {
    pub ours: String,
    pub theirs: String,
}

fn device(label: &str) -> &str {
    label.split_once('/').map_or(label, |(_, device)| device)
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to the peer's {}", device(&self.ours), device(&self.theirs).escape_debug())
    }
}

#[derive(Default)]
struct Record {
    has_worked: bool,
    /// The machines and network namespaces towards which it has failed, and when it last did.
    failed_towards: HashSet<(u64, u64)>,
    failed_at: Option<Instant>,
}

/// What a worker has learnt of each pair, so that not every peer has to wait for the same failure.
#[derive(Default)]
pub(crate) struct History(HashMap<Pair, Record>);

impl History {
    pub fn note(&mut self, pair: &Pair, towards: Place, has_worked: bool) {
        let (record, host) = (self.0.entry(pair.clone()).or_default(), (towards.machine, towards.network));
        if has_worked {
            record.has_worked = true;
            record.failed_towards.remove(&host);
        } else {
            record.failed_towards.insert(host);
            record.failed_at = Some(Instant::now());
        }
    }

    /// One host may be the odd one out. Two, and none that answers, say that the hosts are cabled so.
    fn is_doubted(&self, pair: &Pair, towards: Place) -> bool {
        let recent =
            self.0.get(pair).filter(|record| record.failed_at.is_some_and(|at| at.elapsed() < MEMORY));
        recent.is_some_and(|Record { has_worked, failed_towards, .. }| {
            failed_towards.contains(&(towards.machine, towards.network))
                || !has_worked && failed_towards.len() > 1
        })
    }
}

/// The search for one peer's rails.
pub(crate) struct Pairing {
    ours: Ports,
    theirs: Ports,
    /// Whether the peer has told us the order of its ports, since it made its address.
    pub is_reordered: bool,
    pub towards: Place,
    pub failures: Vec<(Pair, Error)>,
    began: Instant,
}

struct Candidate<'a> {
    pair: Pair,
    ports: [&'a Port; 2],
    places: [u8; 2],
    is_doubted: bool,
}

impl Pairing {
    pub fn new(ours: Ports, theirs: Ports, towards: Place) -> Pairing {
        Pairing { ours, theirs, is_reordered: false, towards, failures: Vec::new(), began: Instant::now() }
    }

    pub fn reorder(&mut self, theirs: Places) {
        (self.theirs.places, self.is_reordered) = (theirs, true);
    }

    /// Makes the pairs that have failed worth another try, if there are any and `patience` has not run out.
    pub fn start_over(&mut self, patience: Duration) -> bool {
        let is_worthwhile = !self.failures.is_empty() && self.began.elapsed() < patience;
        if is_worthwhile {
            self.failures.clear();
        }
        is_worthwhile
    }

    /// The pairs to try next, side by side and best first. No two share a device.
    pub fn next(&self, history: &History) -> Vec<Pair> {
        let mut candidates = self.candidates(history);
        // Where two cards that are not alike have failed, the rails are likely to be separate fabrics.
        let is_wary = !self.failures.is_empty() || candidates.iter().any(|candidate| candidate.is_doubted);
        candidates.sort_by_cached_key(|Candidate { pair, ports: [ours, theirs], places, is_doubted }| {
            let is_near = ours.fabric.shares_subnet_with(&theirs.fabric);
            let shares_device =
                |(failed, _): &&(Pair, _)| failed.ours == pair.ours || failed.theirs == pair.theirs;
            (
                *is_doubted,
                Reverse(u8::from(ours.is_needed) + u8::from(theirs.is_needed)),
                is_wary && pair.ours != pair.theirs,
                self.failures.iter().filter(shares_device).count(),
                Reverse(ours.fabric.bandwidth.0.min(theirs.fabric.bandwidth.0) as u64),
                !is_near,
                (places[0] + places[1], places[0]),
            )
        });
        // A pair that is likely to fail would keep the others waiting.
        let are_all_doubted = candidates.first().is_some_and(|best| best.is_doubted);
        let rails = usize::from(self.ours.max_rails.min(self.theirs.max_rails).max(1));
        let (most, mut chosen) =
            (rails.min(MAX_TRIED.saturating_sub(self.failures.len())), Vec::<Pair>::new());
        for Candidate { pair, .. } in candidates.into_iter().filter(|it| are_all_doubted || !it.is_doubted) {
            if chosen.len() < most && chosen.iter().all(|it| it.ours != pair.ours && it.theirs != pair.theirs)
            {
                chosen.push(pair);
            }
        }
        chosen
    }

    /// The pairs that could work and have not been tried.
    fn candidates(&self, history: &History) -> Vec<Candidate<'_>> {
        let mut candidates = Vec::new();
        for (our_place, ours) in self.ours.placed() {
            for (their_place, theirs) in self.theirs.placed() {
                let pair = Pair { ours: ours.label.clone(), theirs: theirs.label.clone() };
                let is_new = self.failures.iter().all(|(failed, _)| *failed != pair);
                if is_new && ours.fabric.check_match(&theirs.fabric).is_ok() {
                    let is_doubted = history.is_doubted(&pair, self.towards);
                    candidates.push(Candidate {
                        pair,
                        ports: [ours, theirs],
                        places: [our_place, their_place],
                        is_doubted,
                    });
                }
            }
        }
        candidates
    }

    /// Each pair that has failed, with the cause.
    pub fn describe_failures(&self) -> Vec<String> {
        self.failures.iter().map(|(pair, error)| format!("{pair}: {error}")).collect()
    }

    /// Each of our devices that matches none of the peer's, with the cause.
    pub fn describe_mismatches(&self) -> impl Iterator<Item = String> {
        self.ours.all.iter().filter_map(|ours| {
            let checks = self.theirs.all.iter().map(|theirs| ours.fabric.check_match(&theirs.fabric).err());
            let causes: Vec<Error> = checks.collect::<Option<_>>()?;
            Some(format!("{}: {}", device(&ours.label), causes.first()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use rucx_ucs::Status;
    use rucx_ucs::cost::Bandwidth;
    use rucx_uct::FabricPort;

    use super::*;

    /// Cards by their numbers, best first. Each is in the subnet of its number if `has_subnets`.
    fn host(cards: &[u8], has_subnets: bool) -> Ports {
        let port = |&card: &u8| Port {
            label: card.to_string(),
            fabric: FabricPort {
                is_roce: true,
                address: Ipv4Addr::new(10, 0, card, 1).to_ipv6_mapped(),
                subnet_bits: has_subnets.then_some(120),
                partition: None,
                bandwidth: Bandwidth(1e9),
            },
            is_needed: false,
        };
        Ports::new(cards.iter().map(port), 2)
    }

    fn place(machine: u64) -> Place {
        Place { machine, network: 1 }
    }

    fn names(pairs: &[Pair]) -> String {
        pairs.iter().map(|pair| format!("{}{} ", pair.ours, pair.theirs)).collect()
    }

    const FIRST_SOCKET: [u8; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    const SECOND_SOCKET: [u8; 8] = [4, 5, 6, 7, 0, 1, 2, 3];

    #[test]
    fn each_ends_favourites_are_paired_unless_subnets_say_otherwise() {
        let first = |has_subnets| {
            let (ours, theirs) = (host(&FIRST_SOCKET, has_subnets), host(&SECOND_SOCKET, has_subnets));
            names(&Pairing::new(ours, theirs, place(1)).next(&History::default()))
        };
        assert_eq!([false, true].map(first), ["04 15 ", "00 44 "]);
    }

    #[test]
    fn after_a_failure_every_card_is_tried_with_its_like_and_the_search_ends() {
        let mut pairing = Pairing::new(host(&FIRST_SOCKET, false), host(&SECOND_SOCKET, false), place(1));
        while let pairs @ [_, ..] = &pairing.next(&History::default())[..] {
            pairing.failures.extend(pairs.iter().map(|pair| (pair.clone(), Status::Unreachable.into())));
        }
        let is_alike: Vec<_> = pairing.failures.iter().map(|(pair, _)| pair.ours == pair.theirs).collect();
        assert_eq!(is_alike, [&[false; 2][..], &[true; 8], &[false; 6]].concat());
    }

    #[test]
    fn a_pair_is_passed_over_where_it_has_failed_and_everywhere_once_two_hosts_agree() {
        let (mut history, bad) = (History::default(), Pair { ours: "0".into(), theirs: "0".into() });
        let next = |history: &History, cards: &[u8], machine| {
            names(&Pairing::new(host(cards, false), host(cards, false), place(machine)).next(history))
        };
        history.note(&bad, place(1), false);
        assert_eq!([1, 3].map(|machine| next(&history, &[0, 1], machine)), ["11 ", "00 11 "]);
        history.note(&bad, place(2), false);
        assert_eq!([next(&history, &[0, 1], 3), next(&history, &[0], 3)], ["11 ", "00 "]);
        history.note(&bad, place(4), true);
        assert_eq!(next(&history, &[0, 1], 3), "00 11 ");
    }
}
