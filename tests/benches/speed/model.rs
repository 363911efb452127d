//! Whether the cost model chooses well: each size, by its choice and by each protocol in turn.

use crate::duet::{Duet, Pattern};
use crate::report::{Report, Target, median};
use crate::support::Transport;

const LARGEST: usize = 64 << 20;
const ROUNDS: usize = 11;
/// About how long one timing lasts, in seconds.
const TIMING: f64 = 0.004;

/// A protocol, and the settings that force it.
type Forced = (&'static str, &'static [(&'static str, &'static str)]);

const AUTOMATIC: Forced = ("automatic", &[]);
const PIPELINE: Forced = ("rendezvous-pipeline", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "pipeline")]);
const ON_SHM: &[Forced] = &[
    AUTOMATIC,
    ("inline", &[("RNDV_THRESH", "inf"), ("BCOPY_THRESH", "inf")]),
    ("copy", &[("RNDV_THRESH", "inf"), ("BCOPY_THRESH", "0")]),
    PIPELINE,
    ("rendezvous-get", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "get")]),
    ("rendezvous-put", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "put")]),
    ("rendezvous-both", &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "both")]),
];
const ON_TCP: &[Forced] = &[
    AUTOMATIC,
    ("copy", &[("RNDV_THRESH", "inf"), ("ZCOPY_THRESH", "inf")]),
    ("zero-copy", &[("RNDV_THRESH", "inf"), ("ZCOPY_THRESH", "0")]),
    PIPELINE,
];

pub fn run(report: &mut Report) {
    sweep(report, "shm", Transport::Cma, ON_SHM);
    sweep(report, "tcp", Transport::Tcp, ON_TCP);
}

fn sweep(report: &mut Report, name: &str, transport: Transport, protocols: &[Forced]) {
    // With room for the largest message, so that it can be sent at once.
    let config = |(_, forced): &Forced| match forced {
        [] => transport.config(&[]),
        _ => transport.config(&[&[("UNEXPECTED_BUDGET", "2G")], *forced].concat()),
    };
    let mut duet = Duet::start(&protocols.iter().map(config).collect::<Vec<_>>(), LARGEST);
    let names: Vec<_> = protocols.iter().map(|(name, _)| *name).collect();
    println!("model {name} bytes {}", names.join(" "));
    let (mut regrets, mut cliffs) = (Vec::new(), Vec::new());
    for size in (0..=LARGEST.ilog2()).map(|power| 1 << power) {
        let count =
            ((TIMING / 2.0 / duet.best(2, 0, Pattern::PingPong, size, 1 + (64 << 10) / (size + 1024)))
                as usize)
                .max(1);
        let mut time = |which, size| duet.time(which, Pattern::PingPong, size, count) * 1e6;
        // The last of a round is the model's choice at half the size.
        let rounds: Vec<Vec<_>> =
            (0..ROUNDS)
                .map(|_| {
                    (0..=protocols.len())
                        .map(|which| {
                            if which < protocols.len() {
                                time(which, size)
                            } else {
                                time(0, size.div_ceil(2))
                            }
                        })
                        .collect()
                })
                .collect();
        let over = |one: usize, other: usize| median(rounds.iter().map(|round| round[one] / round[other]));
        regrets.extend(
            (1..protocols.len()).map(|which| (over(0, which), format!("{} at {size} B", names[which]))),
        );
        cliffs.push((over(protocols.len(), 0), format!("from {} to {size} B", size.div_ceil(2))));
        let times = (0..protocols.len())
            .map(|which| format!("{:.3}", median(rounds.iter().map(|round| round[which]))));
        println!("model {name} {size} {}", times.collect::<Vec<_>>().join(" "));
    }
    for (what, figures, bound) in
        [("the choice over the best protocol", regrets, 1.1), ("a size over the next", cliffs, 1.15)]
    {
        let (worst, place) = figures.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        report.row(&format!("{name}: the time of {what}, at worst"), worst, Target::AtMost(bound), place);
    }
}
