//! rucx through its Rust API: beside the machine's limits, beside its own choices, and with many peers.
//!
//! `make bench` runs it, and fails if a target is missed. Its arguments pick among `limits`, `model` and `scale`,
//! and among the model's kinds of traffic: `ping-pong`, `stream`, `strided`, `put` and `get`.
#![allow(dead_code, reason = "it borrows the fault tests' processes, and uses a part")]

#[path = "../../tests/common/process.rs"]
mod process;
#[path = "../../../ucp/tests/support/mod.rs"]
mod support;

mod duet;
mod limits;
mod model;
mod report;
mod scale;
mod traffic;

use std::process::ExitCode;

use report::Report;

/// Those of `all` that the arguments name, or all of them if they name none.
fn picked<T>(all: &[T], name: fn(&T) -> &str) -> Vec<&T> {
    let named: Vec<_> =
        all.iter().filter(|it| std::env::args().any(|argument| argument == name(it))).collect();
    if named.is_empty() { all.iter().collect() } else { named }
}

fn main() -> ExitCode {
    let all = [("limits", limits::run as fn(&mut Report)), ("model", model::run), ("scale", scale::run)];
    let mut report = Report::default();
    for (_, run) in picked(&all, |(name, _)| name) {
        run(&mut report);
    }
    if report.missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
