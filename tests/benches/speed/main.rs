//! rucx through its Rust API: beside the machine's limits, beside its own choices, and with many peers.
//!
//! `make bench` runs it, and fails if a target is missed. Its arguments pick among `limits`, `model` and `scale`.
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

use std::process::ExitCode;

use report::Report;

fn main() -> ExitCode {
    let all = [("limits", limits::run as fn(&mut Report)), ("model", model::run), ("scale", scale::run)];
    let asked: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let mut report = Report::default();
    for (_, run) in all.iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|asked| asked == name))
    {
        run(&mut report);
    }
    if report.missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
