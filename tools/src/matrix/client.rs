//! The client: goes through a file's cases.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use rucx_ucp::GpuBuffer;
use rucx_ucs::{Result, Status};

use super::Args;
use super::case::{Case, CaseNumber};
use super::coordinator::Coordinator;
use super::end;
use super::export::Exports;
use super::file::TestFile;
use super::providers::{Providers, is_only_self};
use super::score::{Record, Score};
use super::verdict::{Findings, Outcome, Step, Stop, Verdict};
use super::words::{Class, TestFlag};
use crate::{output, settings};

pub fn run(args: &Args, path: &Path) -> Result<ExitCode> {
    let file = TestFile::read(path)?;
    output::line(format_args!("Test configurations loaded: {}", file.count()))?;
    let (first, last) = (args.first.unwrap_or(1), args.last.unwrap_or(u64::MAX).min(file.count()));
    if first > last {
        return Err(Status::InvalidParam.because(format!("-y {first} lies past the last case, {last}")));
    }
    let cases = (first..=last).map(CaseNumber).map(|number| (number, file.case(number)));
    if args.list {
        return list(args, cases).map(|()| ExitCode::SUCCESS);
    }

    let providers = Providers::new(settings::read()?, args.tls.as_deref(), args.devices.as_deref())?
        .with_gpus(args.device_memory.is_some());
    let mut run = Run { args, providers, coordinator: Coordinator::new(args)?, missing: HashMap::new() };
    let mut exports = Exports::create(args.json.as_deref(), args.junit.as_deref())?;
    let mut score = Score::new(last - first + 1);
    for (number, case) in cases {
        score.begin(number);
        let start = Instant::now();
        let record = Record { number, ended: run.case(number, case.clone()), time: start.elapsed() };
        score.add(&record, &case)?;
        exports.add(record);
        if run.coordinator.lost_server.is_some() {
            break;
        }
    }
    let (has_failed, lost_server) = (score.count(Outcome::Failed) > 0, run.coordinator.lost_server.take());
    run.coordinator.finish(has_failed);
    exports.write(path, &file, &score)?;
    score.summarise()?;
    match lost_server {
        Some(error) => Err(error.context("lost the server, so no further case was run")),
        None => Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }),
    }
}

/// Refuses a case that could not run on any transport.
fn admit(args: &Args, case: &Case) -> Step {
    if let Some(flaw) = case.flaw(args.device_memory.is_some()) {
        return Err(Verdict::Invalid.because(format!("invalid: {flaw}")));
    }
    if args.device_memory.is_some() {
        let memory = args.memory().and_then(|kind| GpuBuffer::new(kind, 0));
        memory.map_err(|error| Verdict::Unsupported.because(error.to_string()))?;
    }
    end::check_supported(case)
}

fn list(args: &Args, cases: impl Iterator<Item = (CaseNumber, Case)>) -> Result<()> {
    const BATCH: usize = 64 << 10;
    let mut text = String::new();
    for (CaseNumber(number), case) in cases {
        let _ = match admit(args, &case) {
            Ok(()) => writeln!(text, "#{number} {case}"),
            Err(stop) => writeln!(text, "#{number} {case}: skipped: {}", stop.reason),
        };
        if text.len() > BATCH {
            output::print(std::mem::take(&mut text))?;
        }
    }
    output::print(text)
}

struct Run<'a> {
    args: &'a Args,
    providers: Providers,
    coordinator: Coordinator,
    /// Transports that an end lacks, which need not be asked for again.
    missing: HashMap<String, Stop>,
}

impl Run<'_> {
    fn case(&mut self, number: CaseNumber, mut case: Case) -> Step<Findings> {
        admit(self.args, &case)?;
        let transports = self.providers.transports(case.fixed.prov_name.as_deref())?;
        if let Some(stop) = self.missing.get(transports) {
            return Err(stop.clone());
        }
        case.fixed.test_flags.extend(self.args.quick.then_some(TestFlag::Quick));
        let mut ended = self.coordinator.run(number, &case, transports, is_only_self(transports));
        match &mut ended {
            Ok(_) if self.args.forks => self.coordinator.reset(),
            Err(stop) if stop.verdict == Verdict::NoTransport => {
                self.missing.insert(transports.to_owned(), stop.clone());
            }
            // Only atomics depend on the processor and the settings. Every transport owes all the rest.
            Err(stop) if stop.verdict == Verdict::Unsupported && case.test_class != Class::Atomic => {
                stop.verdict = Verdict::Error;
            }
            _ => {}
        }
        ended
    }
}
