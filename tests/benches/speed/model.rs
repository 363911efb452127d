//! Whether the cost model chooses well: each kind of traffic at each size, by its choice and by each protocol in turn.

use crate::duet::{Duet, Pattern};
use crate::report::{Report, Target, median};
use crate::support::Transport;

const ROUNDS: usize = 11;
/// About how long one timing lasts, in seconds.
const TIMING: f64 = 0.004;

/// A protocol, and the settings that force it.
type Forced = (&'static str, &'static [(&'static str, &'static str)]);

const AUTOMATIC: Forced = ("automatic", &[]);
const PIPELINE: Forced = ("rendezvous-pipeline", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "pipeline")]);
const INLINE: Forced =
    ("inline", &[("RNDV_THRESH", "inf"), ("BCOPY_THRESH", "inf"), ("ZCOPY_THRESH", "inf")]);
const STAGED: Forced = ("copy", &[("RNDV_THRESH", "inf"), ("BCOPY_THRESH", "0"), ("ZCOPY_THRESH", "inf")]);
const COPY: Forced = ("copy", &[("RNDV_THRESH", "inf"), ("ZCOPY_THRESH", "inf")]);
const ZERO_COPY: Forced = ("zero-copy", &[("RNDV_THRESH", "inf"), ("ZCOPY_THRESH", "0")]);
const GET: Forced = ("rendezvous-get", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "get")]);
const PUT: Forced = ("rendezvous-put", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "put")]);
const BOTH: Forced = ("rendezvous-both", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "both")]);

struct Work {
    name: &'static str,
    pattern: Pattern,
    largest: usize,
    /// The fewest steps in a timing. A stream needs several to be one.
    fewest: usize,
    on_shm: &'static [Forced],
    on_tcp: &'static [Forced],
}

const PING_PONG: Work = Work {
    name: "ping-pong",
    pattern: Pattern::PingPong,
    largest: 64 << 20,
    fewest: 1,
    on_shm: &[AUTOMATIC, INLINE, STAGED, PIPELINE, GET, PUT, BOTH],
    on_tcp: &[AUTOMATIC, COPY, ZERO_COPY, PIPELINE],
};
const PUTS: Work = Work {
    name: "put",
    pattern: Pattern::Put,
    largest: 16 << 20,
    fewest: 1,
    on_shm: &[AUTOMATIC, INLINE, STAGED, ZERO_COPY],
    on_tcp: &[AUTOMATIC, COPY, ZERO_COPY],
};
const WORKS: [Work; 5] = [
    PING_PONG,
    Work { name: "stream", pattern: Pattern::Feed, largest: 4 << 20, fewest: 12, ..PING_PONG },
    Work { name: "strided", pattern: Pattern::Strided, largest: 4 << 20, fewest: 2, ..PING_PONG },
    PUTS,
    Work { name: "get", pattern: Pattern::Get, ..PUTS },
];

pub fn run(report: &mut Report) {
    for work in crate::picked(&WORKS, |work| work.name) {
        sweep(report, work, "shm", Transport::Cma, work.on_shm);
        sweep(report, work, "tcp", Transport::Tcp, work.on_tcp);
    }
}

/// How many make a timing. A protocol that is forced may be thirty times as slow as another.
fn steps(duet: &mut Duet, work: &Work, which: usize, size: usize) -> usize {
    let trial = duet.best(2, which, work.pattern, size, work.fewest + (64 << 10) / (size + 1024));
    ((TIMING / work.pattern.trips() as f64 / trial) as usize).max(work.fewest)
}

fn sweep(report: &mut Report, work: &Work, lane: &str, transport: Transport, protocols: &[Forced]) {
    // With room for the largest message, so that it can be sent at once.
    let config = |(_, forced): &Forced| match forced {
        [] => transport.config(&[]),
        _ => transport.config(&[&[("UNEXPECTED_BUDGET", "2G")], *forced].concat()),
    };
    let mut duet = Duet::start(&protocols.iter().map(config).collect::<Vec<_>>(), work.largest);
    let names: Vec<_> = protocols.iter().map(|(name, _)| *name).collect();
    let name = format!("{} {lane}", work.name);
    println!("{name} bytes {}", names.join(" "));
    let (mut regrets, mut cliffs) = (Vec::new(), Vec::new());
    for size in (0..=work.largest.ilog2()).map(|power| 1usize << power) {
        // Each protocol at this size, and last the model's choice at half of it.
        let turns = (0..protocols.len()).map(|which| (which, size)).chain([(0, size.div_ceil(2))]);
        // The length of a stream changes its pace, so only a protocol that is far behind gets fewer steps.
        let usual = steps(&mut duet, work, 0, size);
        let turns: Vec<_> = turns
            .map(|(which, size)| (which, size, usual.min(2 * steps(&mut duet, work, which, size))))
            .collect();
        let mut time = |&(which, size, count): &_| duet.time(which, work.pattern, size, count) * 1e6;
        let rounds: Vec<Vec<_>> = (0..ROUNDS).map(|_| turns.iter().map(&mut time).collect()).collect();
        let over = |one: usize, other: usize| median(rounds.iter().map(|round| round[one] / round[other]));
        regrets.extend(
            (1..protocols.len()).map(|which| (over(0, which), format!("{} at {size} B", names[which]))),
        );
        cliffs.push((over(protocols.len(), 0), format!("from {} to {size} B", size.div_ceil(2))));
        let times = (0..protocols.len())
            .map(|which| format!("{:.3}", median(rounds.iter().map(|round| round[which]))));
        println!("{name} {size} {}", times.collect::<Vec<_>>().join(" "));
    }
    for (what, figures, bound) in
        [("the choice over the best protocol", regrets, 1.1), ("a size over the next", cliffs, 1.15)]
    {
        let (worst, place) = figures.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        report.row(&format!("{name}: the time of {what}, at worst"), worst, Target::AtMost(bound), place);
    }
}
