//! `rucx snapshot`: saves what `rucx doctor` looks at.

mod agent;
mod bypass;
mod evidence;
mod record;
mod remote;
mod selection;
mod source;
mod survey;
pub mod words;

use std::path::PathBuf;
use std::process::ExitCode;

use rucx_ucs::Result;
use rucx_ucs::identity::Pid;
use rucx_ucs::tree::plain;

pub use evidence::{Evidence, Gap};
pub use record::{Record, Silence};
pub use selection::Selection;
use selection::SlurmJob;
pub use source::{Reach, Source};
pub use survey::{Depth, Interval, Survey};

use crate::output;

/// Save the state of your rucx processes, with their stacks, for rucx doctor to read later
///
/// Takes two samples, and writes a line of JSON for each process in each. It looks at this host, or with --job or
/// --hosts at others. If one of those does not answer, it saves the rest and exits with 1.
#[derive(clap::Args)]
pub struct Args {
    /// Only these processes
    #[arg(value_name = "PID", conflicts_with_all = ["job", "hosts"])]
    pids: Vec<u32>,
    /// Write a file in this directory, named after this host, in place of standard output
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// The time between the two samples, such as 5s or 200ms
    #[arg(short, long, default_value = "1s", value_name = "TIME")]
    interval: Interval,
    /// Do not read the stacks, which stops each thread for a moment
    #[arg(long)]
    no_stacks: bool,
    /// Answer the rucx that started this one from another host
    #[arg(long, hide = true)]
    agent: bool,
    /// Keep to this Slurm job
    #[arg(long, hide = true, requires = "agent")]
    agent_job: Option<u32>,
    #[command(flatten)]
    reach: Reach,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.agent {
        let selection = args.agent_job.map_or(Selection::All, |job| Selection::Job(SlurmJob(job)));
        return agent::serve(Survey::of(selection)).map(|()| ExitCode::SUCCESS);
    }
    let mut source = args.reach.open()?;
    let mut evidence = source.sample_twice(args.interval)?;
    if let (Source::Here(survey), [_, ..]) = (&source, &args.pids[..]) {
        let chosen = args.pids.iter().map(|pid| survey.identity_of(Pid(*pid))).collect::<Result<Vec<_>>>()?;
        evidence.records.retain(|record| chosen.contains(record.process()));
        evidence.gaps.retain(|gap| gap.process().is_some_and(|process| args.pids.contains(&process.pid.0)));
    }
    if evidence.records.is_empty() {
        output::note(format_args!("found no rucx process {}", source.scope()));
    } else if !args.no_stacks {
        source.inspect(&mut evidence)?;
    }
    match args.output {
        None => output::print(evidence.to_lines()?)?,
        Some(dir) => evidence.save(&dir)?,
    }
    let mut status = ExitCode::SUCCESS;
    for gap in &evidence.gaps {
        if let Gap::Host { host, cause } = gap {
            output::note(plain(&format!("{host} is missing: {cause}")));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
