//! Where samples come from: this host, or the hosts of a job.

use std::{env, thread};

use rucx_ucs::{Error, Result};

use super::agent::Agents;
use super::evidence::Evidence;
use super::remote::{self, HostName};
use super::survey::{Depth, Interval, SCOPE, Survey};

/// The options that choose the hosts.
#[derive(clap::Args)]
#[command(next_help_heading = "Other hosts")]
pub struct Reach {
    /// Look at this Slurm job, on all its hosts, through srun
    #[arg(long, value_name = "ID", conflicts_with = "hosts")]
    job: Option<String>,
    /// Look at your processes on these hosts, through ssh
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_hint = clap::ValueHint::Hostname)]
    hosts: Vec<HostName>,
    /// How long a host may take to answer before it is left out
    #[arg(long, default_value = "15s", value_name = "TIME")]
    timeout: Interval,
    /// The rucx command on those hosts, if its path there is not the one here
    #[arg(long, value_name = "PATH")]
    remote_rucx: Option<String>,
}

impl Reach {
    pub fn open(&self) -> Result<Source> {
        if self.job.is_none() && self.hosts.is_empty() {
            return Ok(Source::Here(Box::default()));
        }
        let rucx = match &self.remote_rucx {
            Some(path) => path.clone(),
            None => env::current_exe()
                .map_err(|error| Error::os("find this command", error))?
                .display()
                .to_string(),
        };
        let commands = if let Some(job) = &self.job {
            let (job, hosts) = remote::slurm_hosts(job)?;
            hosts.iter().map(|host| (host.clone(), remote::by_srun(host, job, &rucx))).collect()
        } else {
            let distinct: std::collections::BTreeSet<_> = self.hosts.iter().collect();
            distinct
                .into_iter()
                .map(|host| Ok((host.clone(), remote::by_ssh(host, &rucx)?)))
                .collect::<Result<_>>()?
        };
        Agents::start(commands, self.timeout.0).map(Source::Hosts)
    }
}

pub enum Source {
    Here(Box<Survey>),
    Hosts(Agents),
}

impl Source {
    pub fn take(&mut self, depth: Depth) -> Result<Evidence> {
        match self {
            Source::Here(survey) => survey.take(depth),
            Source::Hosts(agents) => Ok(agents.take(depth)),
        }
    }

    pub fn sample_twice(&mut self, interval: Interval) -> Result<Evidence> {
        let mut evidence = Evidence { records: self.take(Depth::Counters)?.records, gaps: Vec::new() };
        if !evidence.records.is_empty() {
            thread::sleep(interval.0);
        }
        evidence.add(self.take(Depth::Bypasses)?);
        Ok(evidence)
    }

    /// Reads the stacks of the processes in `evidence`, and renews its last sample. If nothing has moved from the
    /// first sample to that, the stacks are of the same state.
    pub fn inspect(&mut self, evidence: &mut Evidence) -> Result<()> {
        if let Source::Here(survey) = self {
            survey.keep_to(&evidence.records);
        }
        let Evidence { records, mut gaps } = self.take(Depth::Stacks)?;
        evidence.renew(records, "it has ended, or its host has stopped answering");
        gaps.retain(|gap| !evidence.gaps.contains(gap));
        evidence.gaps.extend(gaps);
        Ok(())
    }

    /// Completes "rucx processes".
    pub fn scope(&self) -> String {
        match self {
            Source::Here(_) => SCOPE.into(),
            Source::Hosts(agents) => match agents.counts() {
                (1, 1) => "on 1 host".into(),
                (live, all) if live == all => format!("on {all} hosts"),
                (live, all) => format!("on {live} of {all} hosts"),
            },
        }
    }
}
