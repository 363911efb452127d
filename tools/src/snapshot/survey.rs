//! Asks every live process for its snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rucx_ucs::config::Value;
use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::{Identity, Pid};
use rucx_ucs::tree::snapshot::{Inspection, Snapshot, State};
use rucx_ucs::tree::{self, Client, Listing};
use rucx_ucs::{Result, Status};

use super::bypass;
use super::evidence::Evidence;
use super::record::{Record, Silence};
use super::selection::Selection;
use crate::inspect::{self, Inspector, Trace};

/// Which processes a survey can see.
pub const SCOPE: &str = "of this user in this network namespace";

const PATIENCE: Duration = Duration::from_secs(1);
/// Enough for the debug information of a large program.
const INSPECTION_PATIENCE: Duration = Duration::from_secs(60);

/// The time between samples.
#[derive(Clone, Copy)]
pub struct Interval(pub Duration);

impl Interval {
    /// Over less time, a process that is only waiting for a core looks stuck.
    pub const SHORTEST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(3600);
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Interval, Self::Err> {
        let time = Seconds::parse(text).and_then(|time| Duration::try_from_secs_f64(time.0).ok());
        let time = time.filter(|time| (Interval::SHORTEST..=Interval::LONGEST).contains(time));
        time.map(Interval).ok_or("expected a time from 100ms to 60m")
    }
}

/// How much a sample holds. The names are the requests to an agent.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Depth {
    /// What the processes say of themselves.
    Counters,
    /// That, and the processes whose messages do not go through rucx.
    Bypasses,
    /// What they say, and their stacks.
    Stacks,
}

/// Keeps its connections from one sample to the next.
#[derive(Default)]
pub struct Survey {
    clients: BTreeMap<Listing, Client>,
    /// Every process met, by the pid that we see.
    met: BTreeMap<Pid, Identity>,
    selection: Selection,
    /// Set once it keeps to the processes that it has.
    is_closed: bool,
    inspector: Inspector,
}

impl Survey {
    pub fn of(selection: Selection) -> Survey {
        Survey { selection, ..Survey::default() }
    }

    pub fn take(&mut self, depth: Depth) -> Result<Evidence> {
        let mut evidence = Evidence { records: self.sample()?, gaps: Vec::new() };
        match depth {
            Depth::Counters => {}
            Depth::Bypasses => {
                evidence.gaps =
                    self.selection.pids().into_iter().filter_map(bypass::gaps).flatten().collect();
            }
            Depth::Stacks => {
                let (processes, subjects): (Vec<_>, Vec<_>) = self
                    .subjects(&evidence.records)
                    .map(|(process, (pid, now))| (process, (pid, now.cloned())))
                    .unzip();
                let inspections = inspect::within(INSPECTION_PATIENCE, subjects);
                evidence.records = self.sample()?;
                let inspections: Vec<_> = processes.into_iter().zip(inspections).collect();
                Survey::attach(&inspections, Clone::clone, &mut evidence.records);
            }
        }
        Ok(evidence)
    }

    /// Leaves all other processes alone from now on.
    pub fn keep_to(&mut self, records: &[Record]) {
        let kept: BTreeSet<_> = records.iter().map(|record| (record.process().pid, record.job())).collect();
        self.clients.retain(|listing, _| kept.contains(&(listing.pid, listing.job)));
        self.is_closed = true;
    }

    /// Traces the live processes, of which `records` are the latest sample.
    pub fn trace(&mut self, records: &[Record]) -> Vec<(Identity, Trace)> {
        let (processes, subjects): (Vec<_>, Vec<_>) = self.subjects(records).unzip();
        processes.into_iter().zip(self.inspector.trace(&subjects)).collect()
    }

    fn subjects<'a>(
        &self,
        records: &'a [Record],
    ) -> impl Iterator<Item = (Identity, (Pid, Option<&'a Snapshot>))> {
        self.clients.iter().filter_map(|(listing, client)| {
            let record =
                records.iter().find(|it| (it.process().pid, it.job()) == (listing.pid, listing.job))?;
            Some((record.process().clone(), (client.pid(), record.snapshot())))
        })
    }

    pub fn attach<T>(read: &[(Identity, T)], resolve: fn(&T) -> Inspection, records: &mut [Record]) {
        for record in records.iter_mut().filter(|record| record.silence() != Some(&Silence::Ended)) {
            if let Some((_, read)) = read.iter().find(|(process, _)| process == record.process()) {
                record.attach(resolve(read));
            }
        }
    }

    /// A record of each process, and of each local peer that has ended.
    fn sample(&mut self) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        let selected = (!matches!(self.selection, Selection::All)).then(|| self.selection.pids());
        let is_selected = |pid| selected.as_ref().is_none_or(|pids| pids.contains(&pid));
        for listing in if self.is_closed { Vec::new() } else { tree::discover()? } {
            // Each rank may have a watchdog, and all of those must not call on all ranks.
            let is_stranger = matches!(self.selection, Selection::Family(_)) && !is_selected(listing.pid);
            if is_stranger || self.clients.contains_key(&listing) {
                continue;
            }
            match Client::connect(listing) {
                Ok(client) if !is_selected(client.pid()) => {}
                Ok(client) => {
                    self.met.insert(client.pid(), listing.identity());
                    self.clients.insert(listing, client);
                }
                Err(error) if matches!(error.status(), Status::Rejected | Status::Unreachable) => {}
                Err(error) if error.status() == Status::TimedOut => {
                    records.push(silent(listing, Silence::NoAnswer))
                }
                Err(error) => return Err(error),
            }
        }
        // All at once, so that the sample shows one moment and silent processes cost one deadline.
        let answers: Vec<Record> = thread::scope(|scope| {
            let asking: Vec<_> =
                self.clients.values_mut().map(|client| scope.spawn(|| ask(client))).collect();
            asking.into_iter().map(|thread| thread.join().expect("asking does not panic")).collect()
        });
        let mut ended = answers.iter().map(|record| record.silence() == Some(&Silence::Ended));
        self.clients.retain(|_, _| ended.next() != Some(true));
        records.extend(answers);
        records.extend(self.ended_peers(&records));
        Ok(records)
    }

    /// What the process that we see as `pid` calls itself.
    pub fn identity_of(&self, pid: Pid) -> Result<Identity> {
        self.met.get(&pid).cloned().ok_or_else(|| {
            Status::NoElem
                .because(format!("{} is not a rucx process {SCOPE}, or it runs with UCX_VFS_ENABLE=n", pid.0))
        })
    }

    /// A peer that ended before anything connected to it has left no mark on any endpoint.
    fn ended_peers(&self, records: &[Record]) -> Vec<Record> {
        let mut known: BTreeSet<Pid> = records.iter().map(|record| record.process().pid).collect();
        let mut ended = Vec::new();
        for snapshot in records.iter().filter_map(Record::snapshot) {
            let shares_our_pids = self.met.get(&snapshot.process.pid) == Some(&snapshot.process);
            let unconnected = snapshot.endpoints().filter(|endpoint| endpoint.state != State::Connected);
            for peer in unconnected.filter_map(|endpoint| endpoint.peer.as_ref()) {
                if shares_our_pids
                    && peer.host == snapshot.process.host
                    && known.insert(peer.pid)
                    && !Path::new("/proc").join(peer.pid.0.to_string()).exists()
                {
                    ended.push(Record::silent(peer.clone(), snapshot.job, now(), Silence::Ended));
                }
            }
        }
        ended
    }
}

fn ask(client: &mut Client) -> Record {
    let silence = match client.snapshot(Instant::now() + PATIENCE) {
        Ok(snapshot) => return Record::Answered(Box::new(snapshot)),
        Err(error) => match error.status() {
            Status::TimedOut if client.is_stopped() => Silence::Stopped,
            Status::TimedOut => Silence::NoAnswer,
            Status::Unreachable => Silence::Ended,
            _ => Silence::Unreadable(error.to_string()),
        },
    };
    silent(client.listing(), silence)
}

fn silent(listing: Listing, silence: Silence) -> Record {
    Record::silent(listing.identity(), listing.job, now(), silence)
}

fn now() -> Seconds {
    Seconds(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
}
