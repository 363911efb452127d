//! rucx beside `bench/limits.c`, which has no library in the way. The two take turns, and time alike.

use std::process::Command;

use rucx_tests::{repository, run as output_of, scratch};

use crate::duet::{Duet, Pattern};
use crate::report::{Report, Target, median};
use crate::support::Transport;

const ROUNDS: usize = 7;
/// As in `limits.c`.
const RUNS: usize = 5;
const MIB: usize = 1 << 20;
const TRANSPORTS: [Transport; 3] = [Transport::Cma, Transport::Shm, Transport::Tcp];

/// What it is, the row of `limits.c`, the transport, and the size and count of its messages.
type Row = (&'static str, &'static str, Transport, usize, usize, Target);

const ROWS: [Row; 6] = [
    ("shm latency, 8 B, over a bare ring's", "shm_latency", Transport::Cma, 8, 200_000, Target::AtMost(1.25)),
    ("TCP latency, 8 B, over a bare socket's", "tcp_latency", Transport::Tcp, 8, 10_000, Target::AtMost(1.1)),
    (
        "shm bandwidth, 16 MiB, over the two-core copy's",
        "cma_two_cores",
        Transport::Cma,
        16 * MIB,
        32,
        Target::AtLeast(0.9),
    ),
    (
        "the same without CMA, over the two-copy pipeline's",
        "copy_pipeline",
        Transport::Shm,
        16 * MIB,
        32,
        Target::AtLeast(0.9),
    ),
    (
        "TCP bandwidth, 64 KiB, over a bare socket's",
        "tcp_stream",
        Transport::Tcp,
        64 << 10,
        5000,
        Target::AtLeast(0.9),
    ),
    (
        "TCP bandwidth, 1 MiB, over a bare socket's",
        "tcp_stream",
        Transport::Tcp,
        MIB,
        400,
        Target::AtLeast(0.9),
    ),
];

pub fn run(report: &mut Report) {
    let folder = scratch();
    let program = folder.path().join("limits");
    output_of(Command::new("cc").args(["-O2", "-o"]).arg(&program).arg(repository().join("bench/limits.c")));
    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| (bare(&output_of(&mut Command::new(&program))), ours())).collect();
    for (index, &(what, _, _, size, _, target)) in ROWS.iter().enumerate() {
        let ratio = median(rounds.iter().map(|(bare, ours)| ours[index] / bare[index]));
        let [bare, ours] =
            [median(rounds.iter().map(|it| it.0[index])), median(rounds.iter().map(|it| it.1[index]))];
        report.row(
            what,
            ratio,
            target,
            format_args!("{ours:.3} and {bare:.3} {}", if size == 8 { "us" } else { "GB/s" }),
        );
    }
}

fn bare(output: &str) -> [f64; ROWS.len()] {
    ROWS.map(|(_, name, _, size, ..)| {
        let mut rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.find(|row| row[..2] == [name, &size.to_string()]).unwrap()[2].parse().unwrap()
    })
}

fn ours() -> [f64; ROWS.len()] {
    let mut duet = Duet::start(&TRANSPORTS.map(|transport| transport.config(&[])), 16 * MIB);
    ROWS.map(|(_, _, transport, size, count, _)| {
        let which = TRANSPORTS.iter().position(|other| *other == transport).unwrap();
        match size {
            8 => duet.best(RUNS, which, Pattern::PingPong, size, count) * 1e6,
            _ => size as f64 / duet.best(RUNS, which, Pattern::Stream, size, count) / 1e9,
        }
    })
}
