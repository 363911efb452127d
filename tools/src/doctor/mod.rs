//! `rucx doctor`: says why a job is stuck or slow.

mod bypass;
mod job;
mod remark;
mod slow;
mod stuck;
mod tags;
#[cfg(test)]
mod tests;
mod waits;

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use rucx_ucs::identity::{Identity, Pid};
use rucx_ucs::{Error, Result, Status};
use serde::Serialize;

pub use job::Condition;
use job::Job;
use remark::{Kind, Remark};

use crate::output;
use crate::snapshot::{self, Interval, Record, SCOPE, Silence, Survey, words};

const FOUND_SOMETHING: u8 = 1;
const COULD_NOT_LOOK: u8 = 2;

/// Say why a job is stuck or slow, and what to do
///
/// Looks twice at this user's rucx processes in this network namespace, or reads what rucx snapshot saved.
/// Exits with 1 if there is a finding, 0 if there are only notes, and 2 if it could not look.
#[derive(clap::Args)]
pub struct Args {
    /// Only the jobs of these processes; or files, or directories of files, from rucx snapshot
    #[arg(value_name = "PID|FILE")]
    subjects: Vec<PathBuf>,
    /// The time between the two looks, such as 5s or 200ms
    #[arg(short, long, default_value = "1s", value_name = "TIME")]
    interval: Interval,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    format: u32,
    /// How many were looked at.
    processes: usize,
    findings: Vec<Remark>,
    notes: Vec<Remark>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    Ok(ExitCode::from(consult(&args).unwrap_or_else(|error| {
        output::note(error);
        COULD_NOT_LOOK
    })))
}

fn consult(args: &Args) -> Result<u8> {
    let pids: Vec<Pid> =
        args.subjects.iter().filter_map(|subject| subject.to_str()?.parse().ok().map(Pid)).collect();
    let (report, scope) = if pids.len() == args.subjects.len() {
        let mut survey = Survey::default();
        let records = survey.sample_twice(args.interval)?;
        let bypasses = bypass::examine(&pids);
        // A process that is on UCX cannot be asked, and its note says why.
        let is_noted = |pid: Pid| bypasses.iter().flat_map(|note| &note.processes).any(|it| it.pid == pid);
        let chosen = pids.iter().map(|&pid| (pid, survey.identity_of(pid)));
        let chosen = chosen.filter(|(pid, found)| found.is_ok() || !is_noted(*pid)).map(|(_, found)| found);
        let chosen = chosen.collect::<Result<Vec<_>>>()?;
        let mut report =
            diagnose(if chosen.is_empty() && !pids.is_empty() { &[] } else { &records }, &chosen);
        report.notes.extend(bypasses);
        (report, SCOPE)
    } else if pids.is_empty() {
        let records =
            args.subjects.iter().map(|path| snapshot::load(path)).collect::<Result<Vec<_>>>()?.concat();
        if records.is_empty() {
            return Err(Status::NoElem.because("there is no snapshot in what was given"));
        }
        (diagnose(&records, &[]), "in the snapshots")
    } else {
        return Err(
            Status::InvalidParam.because("give either pids or files; write a file named like a pid as ./123")
        );
    };
    if args.json {
        output::line(serde_json::to_string_pretty(&report).map_err(|error| Error::os("write JSON", error))?)?;
    } else {
        let noun = if report.processes == 1 { "process" } else { "processes" };
        output::print(format_args!("Looked at {} rucx {noun} {scope}.\n{report}", report.processes))?;
    }
    Ok(if report.findings.is_empty() { 0 } else { FOUND_SOMETHING })
}

/// Examines the jobs that `chosen` are in, or every job if it is empty.
fn diagnose(records: &[Record], chosen: &[Identity]) -> Report {
    let (mut remarks, mut processes) = (Vec::new(), 0);
    for job in Job::group(records) {
        if chosen.is_empty() || chosen.iter().any(|process| job.find(process).is_some()) {
            let silent = |condition| matches!(condition, Condition::Stopped | Condition::Unresponsive);
            processes +=
                job.members().filter(|(_, member)| member.now.is_some() || silent(member.condition)).count();
            remarks.extend(
                stuck::examine(&job).into_iter().chain(slow::examine(&job)).chain(not_sampled(&job, records)),
            );
        }
    }
    remarks.sort_by_key(|remark| remark.kind);
    let (findings, notes) = remarks.into_iter().partition(Remark::is_finding);
    Report { format: 1, processes, findings, notes }
}

fn not_sampled(job: &Job, records: &[Record]) -> Option<Remark> {
    let unknown = job.members().filter(|(_, member)| member.condition == Condition::Unknown);
    let unknown: Vec<_> = unknown.map(|(_, member)| member.process).collect();
    let unreadable = records.iter().find_map(|record| match record.silence()? {
        Silence::Unreadable(why) if unknown.contains(&record.process()) => {
            Some(format!("{}: {why}", record.process()))
        }
        _ => None,
    });
    let summary =
        format!("without two samples of {}, a deadlock may have been missed", words::names(unknown.clone()));
    (!unknown.is_empty()).then(|| {
        Remark::new(Kind::NotSampled, summary, unknown).details(unreadable).remedy(
            "Run rucx snapshot -o DIR on each host, in the job's network namespace, then rucx doctor DIR.",
        )
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.findings.is_empty() && self.processes > 0 {
            writeln!(f, "No findings.")?;
        }
        self.findings.iter().chain(&self.notes).try_for_each(|remark| write!(f, "\n{remark}"))
    }
}
