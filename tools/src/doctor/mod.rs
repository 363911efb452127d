//! `rucx doctor`: says why a job is stuck or slow.

mod collectives;
mod differences;
mod doing;
mod job;
mod pace;
mod picture;
mod remark;
mod report;
mod slow;
mod stacks;
mod stuck;
#[cfg(test)]
mod tests;
mod unseen;
mod waits;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::{Identity, Pid};
use rucx_ucs::{Result, Status};

pub use job::Condition;
use job::{Job, LONG_IDLE};
use remark::{Kind, Remark};
use report::Report;
use stacks::Frames;
use waits::Waits;

use crate::output;
use crate::snapshot::words::{self, agree};
use crate::snapshot::{Evidence, Interval, Reach, Source, Survey};

const FOUND_SOMETHING: u8 = 1;
const COULD_NOT_LOOK: u8 = 2;

/// Say why a job is stuck or slow, where, and what to do
///
/// Looks twice at this user's rucx processes in this network namespace, or on the hosts of --job or --hosts, or reads
/// what rucx snapshot saved. Exits with 1 if there is a finding. Otherwise it exits with 2 if it could not see all of
/// the job, and with 0 if it could.
#[derive(clap::Args)]
pub struct Args {
    /// Only the jobs of these processes; or files, or directories of files, from rucx snapshot
    #[arg(value_name = "PID|FILE", conflicts_with_all = ["job", "hosts"])]
    subjects: Vec<PathBuf>,
    /// The time between the two looks, such as 5s or 200ms
    #[arg(short, long, default_value = "1s", value_name = "TIME")]
    interval: Interval,
    /// When to read the stacks, which stops each thread for a moment
    #[arg(long, default_value = "auto", value_name = "WHEN")]
    stacks: When,
    /// Show the frames of the MPI and of rucx too
    #[arg(long)]
    all_frames: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reach: Reach,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum When {
    /// If some process has neither sent nor received between the two looks
    Auto,
    Always,
    Never,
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
    let (evidence, scope) = if pids.len() == args.subjects.len() {
        look(args, &pids)?
    } else if pids.is_empty() {
        let evidence = Evidence::load(&args.subjects)?;
        if evidence == Evidence::default() {
            return Err(Status::NoElem.because("there is no snapshot in what was given"));
        }
        let scope = format!("in the snapshots, taken {} ago", age_of(&evidence));
        (evidence, scope)
    } else {
        return Err(
            Status::InvalidParam.because("give either pids or files; write a file named like a pid as ./123")
        );
    };
    let report = diagnose(&evidence, if args.all_frames { Frames::All } else { Frames::Own });
    if args.json {
        output::json(&report)?;
    } else {
        let noun = agree(report.processes, "process", "processes");
        output::print(format_args!("Looked at {} rucx {noun} {scope}.\n{report}", report.processes))?;
    }
    Ok(match (report.findings.is_empty(), report.complete) {
        (false, _) => FOUND_SOMETHING,
        (true, false) => COULD_NOT_LOOK,
        (true, true) => 0,
    })
}

/// `9 h`, or `9 h to 170 h` for a directory that has gathered the snapshots of several runs.
fn age_of(evidence: &Evidence) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let ages = || evidence.records.iter().map(|record| (now - record.time().0).max(0.0));
    let [least, most] =
        [f64::min, f64::max].map(|pick| words::time(Seconds(ages().reduce(pick).unwrap_or(0.0))));
    if least == most { least } else { format!("{least} to {most}") }
}

/// The live evidence, and the words for where it came from.
fn look(args: &Args, pids: &[Pid]) -> Result<(Evidence, String)> {
    let mut source = args.reach.open()?;
    let found = look_once(&mut source, args.interval, args.stacks, pids)?;
    // A rank that has computed for long and now writes a file looks like one that has slept all that time.
    let long = Interval(LONG_IDLE.duration());
    let has_sleeper = |job: &Job| stuck::has_awaited_sleeper(&Waits::of(job));
    if args.interval.0 < long.0 && Job::group(&found).iter().any(has_sleeper) {
        let time = words::time(LONG_IDLE);
        output::note(format_args!("a rank is asleep while others wait for it; watching for {time}"));
        return Ok((look_once(&mut source, long, args.stacks, pids)?, source.scope()));
    }
    Ok((found, source.scope()))
}

fn look_once(source: &mut Source, interval: Interval, stacks: When, pids: &[Pid]) -> Result<Evidence> {
    let mut evidence = source.sample_twice(interval)?;
    if let (Source::Here(survey), [_, ..]) = (&*source, pids) {
        keep_jobs_of(pids, survey, &mut evidence)?;
    }
    let is_moving = |job: &Job| {
        let is_no_cause =
            |condition| matches!(condition, Condition::Communicating | Condition::Unknown | Condition::Ended);
        job.members().all(|(_, member)| is_no_cause(member.condition))
    };
    if stacks == When::Always || stacks == When::Auto && !Job::group(&evidence).iter().all(is_moving) {
        source.inspect(&mut evidence)?;
    }
    Ok(evidence)
}

fn keep_jobs_of(pids: &[Pid], survey: &Survey, evidence: &mut Evidence) -> Result<()> {
    // A process that is on UCX cannot be asked, and its note says why.
    let is_noted =
        |pid: Pid| evidence.gaps.iter().any(|gap| gap.process().is_some_and(|process| process.pid == pid));
    let chosen = pids.iter().map(|&pid| (pid, survey.identity_of(pid)));
    let chosen = chosen.filter(|(pid, found)| found.is_ok() || !is_noted(*pid)).map(|(_, found)| found);
    keep_jobs(&chosen.collect::<Result<Vec<_>>>()?, evidence);
    let kept: BTreeSet<_> =
        evidence.records.iter().map(|record| record.process().pid).chain(pids.iter().copied()).collect();
    evidence.gaps.retain(|gap| gap.process().is_some_and(|process| kept.contains(&process.pid)));
    Ok(())
}

fn keep_jobs(chosen: &[Identity], evidence: &mut Evidence) {
    let mut jobs = Job::group(evidence);
    jobs.retain(|job| chosen.iter().any(|process| job.find(process).is_some()));
    let kept =
        evidence.records.iter().filter(|record| jobs.iter().any(|job| job.find(record.process()).is_some()));
    evidence.records = kept.cloned().collect();
}

fn diagnose(evidence: &Evidence, frames: Frames) -> Report {
    let (mut remarks, mut processes) = (unseen::gaps(&evidence.gaps), 0);
    let (mut picture, mut places) = (Vec::new(), Vec::new());
    for job in Job::group(evidence) {
        let silent = |condition| matches!(condition, Condition::Stopped | Condition::Unresponsive);
        processes +=
            job.members().filter(|(_, member)| member.now.is_some() || silent(member.condition)).count();
        let waits = Waits::of(&job);
        let hangs = stuck::examine(&waits);
        // Whoever holds the job up now would pass for a straggler too.
        if hangs.is_empty() {
            remarks.extend(pace::straggler(&job));
        }
        if !hangs.iter().any(Remark::is_finding) {
            remarks.extend(unseen::unexplained(&waits).into_iter().chain(unseen::windows(&job)));
        }
        remarks.extend(hangs.into_iter().chain(slow::examine(&job)).chain(pace::slow_links(&job)));
        remarks.extend(
            [differences::examine(&job), unseen::members(&job), stacks::obstacles(&job)]
                .into_iter()
                .flatten(),
        );
        picture.extend(picture::draw(&waits));
        places.extend(stacks::group(&job, frames));
    }
    if processes == 0 && remarks.is_empty() {
        remarks.push(
            Remark::new(Kind::NotSampled, "there is no job here to look at".into(), [])
                .remedy(unseen::LOOK_FURTHER),
        );
    }
    remarks.sort_by_key(|remark| remark.kind);
    let complete = !remarks.iter().any(|remark| remark.kind.is_unseen());
    let (findings, notes) = remarks.into_iter().partition(Remark::is_finding);
    Report { format: 1, processes, complete, findings, notes, waits: picture, stacks: places }
}
