//! `rucx run --watchdog`: stays as the program's parent, and saves its state when it stalls or is ended.
//!
//! A scheduler signals the program and its watchdog at once, so by then it is too late to look. The watchdog therefore
//! looks regularly, and keeps the last look in memory.

use std::ffi::OsString;
use std::fs;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, ExitCode};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rucx_ucs::config::Value;
use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::{Identity, Pid, Rank};
use rucx_ucs::{Error, Result, Status};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Resource, Rlimit, WaitOptions, WaitStatus};

use crate::doctor::Condition;
use crate::inspect::Trace;
use crate::output;
use crate::snapshot::{Depth, Evidence, Record, Selection, Silence, Survey, words};

const SHORTEST_LIMIT: Duration = Duration::from_secs(1);
/// The bounds of the time from one look to the next, which is otherwise a quarter of the limit.
const PERIODS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const BETWEEN_SAMPLES: Duration = Duration::from_millis(250);
/// These end a job, and are passed on.
const ENDING: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
/// Launchers send these to the whole process group, so the program has them already.
const IGNORED: [Signal; 5] =
    [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGQUIT, Signal::SIGALRM, Signal::SIGXCPU];

pub struct Watchdog {
    limit: Duration,
    dir: PathBuf,
}

/// Two samples, and the traces that were taken between them.
struct Look {
    first: Vec<Record>,
    traces: Vec<(Identity, Trace)>,
    last: Evidence,
}

impl Look {
    fn take(survey: &mut Survey) -> Result<Look> {
        let first = survey.take(Depth::Counters)?.records;
        let traces = survey.trace(&first);
        thread::sleep(BETWEEN_SAMPLES);
        Ok(Look { first, traces, last: survey.take(Depth::Bypasses)? })
    }

    fn live(&self) -> impl Iterator<Item = &Record> {
        self.last.records.iter().filter(|record| record.silence() != Some(&Silence::Ended))
    }

    fn has_moved_since(&self, earlier: &Look) -> bool {
        self.live().any(|now| {
            let then = earlier.live().find(|then| then.process() == now.process());
            then.is_none_or(|then| Condition::between(then, now) == Condition::Communicating)
        })
    }

    /// Outside MPI, a process that has only posted receives is a server with nothing to do.
    fn is_at_work(&self) -> bool {
        self.live().any(|record| {
            record
                .snapshot()
                .is_none_or(|now| now.mpi.is_some() || now.workers.iter().any(|it| it.pending.count > 0))
        })
    }

    fn evidence(&self) -> Evidence {
        let mut last = self.last.records.clone();
        Survey::attach(&self.traces, &mut last);
        Evidence { records: [self.first.clone(), last].concat(), gaps: self.last.gaps.clone() }
    }
}

impl Watchdog {
    /// It makes the directory now, so that a mistake shows before the night.
    pub fn new(time: &OsString, dir: &OsString) -> Result<Watchdog> {
        let limit = time.to_str().and_then(Seconds::parse).map(Seconds::duration);
        let limit = limit.filter(|limit| *limit >= SHORTEST_LIMIT).ok_or_else(|| {
            Status::InvalidParam
                .because(format!("--watchdog takes a time of 1s or more, such as 10m, and not {time:?}"))
        })?;
        let made = fs::create_dir_all(dir).and_then(|()| fs::canonicalize(dir));
        let dir =
            made.and_then(|dir| Ok(rustix::fs::access(&dir, rustix::fs::Access::WRITE_OK).map(|()| dir)?));
        Ok(Watchdog { limit, dir: dir.map_err(|error| Error::os("use the watchdog's directory", error))? })
    }

    /// Returns once the program has ended, with its status.
    pub fn watch(&self, program: &Child) -> Result<ExitCode> {
        let failed = |error| Error::os("watch the program", std::io::Error::from(error));
        let heard: SigSet = ENDING.into_iter().chain(IGNORED).chain([Signal::SIGCHLD]).collect();
        heard.thread_block().map_err(failed)?;
        let signals =
            SignalFd::with_flags(&heard, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC).map_err(failed)?;
        let mut survey = Survey::of(Selection::Family(Pid(program.id())));
        let (mut kept, mut fresh) = (None::<Look>, None::<Look>);
        let (mut moved_at, mut is_saved, mut is_ending) = (Instant::now(), false, false);
        let mut next_look = self.next_look();
        loop {
            // A look that the end of the job overtook may show peers dying. The one before it is worth more.
            while let Some(heard) = signals.read_signal().map_err(failed)? {
                let Some(signal) = ENDING.into_iter().find(|signal| *signal as u32 == heard.ssi_signo) else {
                    continue;
                };
                if !std::mem::replace(&mut is_ending, true) {
                    kept = kept.or(fresh.take()).or_else(|| Look::take(&mut survey).ok());
                    self.save(kept.as_ref());
                }
                // What the terminal sends has reached the program too.
                if heard.ssi_code != libc::SI_KERNEL {
                    let _ = kill(nix::unistd::Pid::from_raw(program.id() as _), signal);
                }
            }
            if let Some(status) = ended(program)? {
                match status.exit_status() {
                    _ if is_ending => {}
                    Some(0) => self.withdraw(),
                    _ => self.save(kept.as_ref()),
                }
                return Ok(pass_on(status));
            }
            if let Some(look) = fresh.take().filter(|look| !is_ending && look.live().next().is_some()) {
                if !look.is_at_work() || kept.as_ref().is_none_or(|kept| look.has_moved_since(kept)) {
                    moved_at = Instant::now();
                    if std::mem::take(&mut is_saved) {
                        self.withdraw();
                    }
                } else if moved_at.elapsed() >= self.limit && !std::mem::replace(&mut is_saved, true) {
                    self.save(Some(&look));
                    self.announce(moved_at.elapsed());
                }
                kept = Some(look);
            }
            let left = next_look.saturating_duration_since(Instant::now()).try_into().ok();
            let _ = poll(&mut [PollFd::new(&signals.as_fd(), PollFlags::IN)], left.as_ref());
            if Instant::now() >= next_look {
                fresh = if is_ending { None } else { Look::take(&mut survey).ok() };
                next_look = self.next_look();
            }
        }
    }

    /// By the time of day, so that the watchdogs of all ranks look at the same moment.
    fn next_look(&self) -> Instant {
        let period = (self.limit / 4).clamp(PERIODS.0, PERIODS.1);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Instant::now() + period - Duration::from_nanos((now.as_nanos() % period.as_nanos()) as u64)
    }

    fn save(&self, look: Option<&Look>) {
        if let Some(Err(error)) =
            look.filter(|look| !look.first.is_empty()).map(|look| look.evidence().save(&self.dir))
        {
            output::note(error);
        }
    }

    /// The job has gone on, so what was saved would mislead.
    fn withdraw(&self) {
        let _ = fs::remove_file(Evidence::file_in(&self.dir));
    }

    fn announce(&self, still_for: Duration) {
        if Identity::ours().rank.is_none_or(|rank| rank == Rank(0)) {
            let time = words::time(Seconds(still_for.as_secs_f64()));
            output::note(format_args!(
                "nothing has moved for {time}; run `rucx doctor {}`",
                self.dir.display()
            ));
        }
    }
}

/// A parent that is also a tracer hears of stops, whether or not it asks.
fn ended(program: &Child) -> Result<Option<WaitStatus>> {
    let changed = process::waitpid(Some(process::Pid::from_child(program)), WaitOptions::NOHANG);
    let changed = changed.map_err(|error| Error::os("wait for the program", error))?;
    Ok(changed.map(|(_, status)| status).filter(|status| !status.stopped()))
}

/// Ends as the program did, but for the core dump, which would replace the program's.
fn pass_on(status: WaitStatus) -> ExitCode {
    let Some(number) = status.terminating_signal() else {
        return ExitCode::from(status.exit_status().unwrap_or(1) as u8);
    };
    if let Ok(signal) = Signal::try_from(number) {
        let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        let _ = SigSet::from(signal).thread_unblock().and_then(|()| raise(signal));
    }
    ExitCode::from(128 + number as u8)
}

#[cfg(test)]
mod tests {
    use rucx_ucs::tree::snapshot::{Mpi, Snapshot, Worker};

    use super::*;

    #[test]
    fn a_server_that_has_only_posted_receives_is_not_at_work() {
        let is_at_work = |(mpi, pending)| {
            let (mut snapshot, mut worker) =
                (Snapshot::new(Identity::ours().clone(), Seconds(0.0)), Worker::default());
            (worker.posted.count, worker.pending.count) = (8, pending);
            (snapshot.mpi, snapshot.workers) = (mpi, vec![worker]);
            let last = Evidence { records: vec![Record::Answered(Box::new(snapshot))], gaps: Vec::new() };
            Look { first: Vec::new(), traces: Vec::new(), last }.is_at_work()
        };
        assert_eq!([(None, 0), (None, 1), (Some(Mpi::Mpich), 0)].map(is_at_work), [false, true, true]);
    }
}
