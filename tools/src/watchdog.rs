//! `rucx run --watchdog`: stays as the program's parent, and saves its state when it stalls or is ended.
//!
//! A scheduler signals the program and its watchdog at once, so by then it is too late to look. The watchdog therefore
//! looks regularly, and keeps the last look in memory.

use std::ffi::OsString;
use std::fs;
use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rucx_ucs::config::Value;
use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::{Identity, Pid, Rank};
use rucx_ucs::tree::tags;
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
/// A program that is still there so many periods after it was told to end is watched again.
const PERIODS_TO_END: u32 = 4;
const BETWEEN_SAMPLES: Duration = Duration::from_millis(250);
/// These end a job, and are passed on.
const ENDING: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
/// A launcher sends these to the whole process group, so they are passed on only to a program that has no rank.
const OTHERS: [Signal; 5] =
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
    /// Nothing that goes wrong here, such as a refused thread, may end the job.
    fn take(survey: &mut Survey) -> Option<Look> {
        let take = || {
            let first = survey.take(Depth::Counters).ok()?.records;
            let traces = survey.trace(&first);
            thread::sleep(BETWEEN_SAMPLES);
            Some(Look { first, traces, last: survey.take(Depth::Bypasses).ok()? })
        };
        panic::catch_unwind(AssertUnwindSafe(take)).ok().flatten()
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

    /// A rank that waits only for any source may be a server.
    fn is_serving(&self) -> bool {
        self.live().all(|record| {
            record.snapshot().is_some_and(|now| {
                let posted = || now.workers.iter().flat_map(|worker| &worker.posted.oldest);
                now.workers.iter().all(|worker| worker.pending.count == 0)
                    && posted().next().is_some()
                    && posted().all(|entry| tags::decode(now.mpi, entry).is_none_or(|it| it.source.is_none()))
            })
        })
    }

    fn evidence(&self) -> Evidence {
        let mut last = self.last.records.clone();
        Survey::attach(&self.traces, Trace::resolve, &mut last);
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
    pub fn watch(&self, program: &mut Command) -> Result<ExitCode> {
        let failed = |error| Error::os("watch the program", std::io::Error::from(error));
        let heard = heard();
        heard.thread_block().map_err(failed)?;
        let signals =
            SignalFd::with_flags(&heard, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC).map_err(failed)?;
        // Only now, so that no signal finds the program running and the watchdog deaf.
        let program = &program.spawn().map_err(|error| Error::os("start the program", error))?;
        let mut survey = Survey::of(Selection::Family(Pid(program.id())));
        let (mut kept, mut fresh) = (None::<Look>, None::<Look>);
        let (mut moved_at, mut is_saved, mut is_stalled) = (Instant::now(), false, false);
        let (mut next_look, mut told_to_end) = (self.next_look(), None::<Instant>);
        let send = |signal| _ = kill(nix::unistd::Pid::from_raw(program.id() as _), signal);
        loop {
            while let Some(heard) = signals.read_signal().map_err(failed)? {
                let Ok(signal) = Signal::try_from(heard.ssi_signo as i32) else { continue };
                let is_first = ENDING.contains(&signal) && told_to_end.is_none();
                if is_first {
                    // A look that the end of the job overtook may show peers dying. The one before it is worth more.
                    kept = kept.or(fresh.take()).or_else(|| Look::take(&mut survey));
                }
                let is_for_program =
                    ENDING.contains(&signal) || OTHERS.contains(&signal) && Identity::ours().rank.is_none();
                // What the terminal sends has reached the program too.
                if is_for_program && heard.ssi_code != libc::SI_KERNEL {
                    send(signal);
                }
                if is_first {
                    self.save(kept.as_ref());
                    (told_to_end, is_saved) = (Some(Instant::now()), true);
                }
            }
            if let Some(status) = ended(program)? {
                match status.exit_status() {
                    _ if told_to_end.is_some() => {}
                    Some(0) => self.withdraw(),
                    _ => self.save(kept.as_ref()),
                }
                return Ok(pass_on(status));
            }
            // The program has ignored or handled the signal, and runs on.
            told_to_end.take_if(|time| time.elapsed() >= PERIODS_TO_END * self.period());
            if let Some(look) =
                fresh.take().filter(|look| told_to_end.is_none() && look.live().next().is_some())
            {
                if !look.is_at_work() || kept.as_ref().is_none_or(|kept| look.has_moved_since(kept)) {
                    (moved_at, is_stalled) = (Instant::now(), false);
                    if std::mem::take(&mut is_saved) {
                        self.withdraw();
                    }
                } else if moved_at.elapsed() >= self.limit && !is_stalled {
                    self.save(Some(&look));
                    (is_saved, is_stalled) = (true, true);
                    if !look.is_serving() {
                        self.announce(moved_at.elapsed());
                    }
                }
                kept = Some(look);
            }
            let left = next_look.saturating_duration_since(Instant::now()).try_into().ok();
            let _ = poll(&mut [PollFd::new(&signals.as_fd(), PollFlags::IN)], left.as_ref());
            if Instant::now() >= next_look {
                fresh = if told_to_end.is_some() { None } else { Look::take(&mut survey) };
                next_look = self.next_look();
            }
        }
    }

    fn period(&self) -> Duration {
        (self.limit / 4).clamp(PERIODS.0, PERIODS.1)
    }

    /// By the time of day, so that the watchdogs of all ranks look at the same moment.
    fn next_look(&self) -> Instant {
        let period = self.period();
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
                "{} has moved no message for {time}; run `rucx doctor {}`",
                if Identity::ours().rank.is_some() { "rank 0" } else { "the program" },
                self.dir.display()
            ));
        }
    }
}

fn heard() -> SigSet {
    ENDING.into_iter().chain(OTHERS).chain([Signal::SIGCHLD]).collect()
}

/// For the program, so that it hears what its watchdog has blocked, and is not left behind when that is killed.
pub fn end_with(watchdog: i32) -> Result<()> {
    heard().thread_unblock().map_err(|error| Error::os("unblock signals", std::io::Error::from(error)))?;
    process::set_parent_process_death_signal(Some(process::Signal::KILL))
        .map_err(|error| Error::os("tie the program to its watchdog", error))?;
    let is_there = process::getppid() == process::Pid::from_raw(watchdog.max(0));
    if is_there { Ok(()) } else { Err(Status::Unreachable.because("the watchdog has ended")) }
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
        // Rust's own handler takes the first SIGSEGV or SIGBUS, and then removes itself.
        let _ =
            SigSet::from(signal).thread_unblock().and_then(|()| raise(signal)).and_then(|()| raise(signal));
    }
    ExitCode::from(128 + number as u8)
}

#[cfg(test)]
mod tests {
    use rucx_ucs::tree::snapshot::{Bits, Entry, Mpi, Snapshot, Worker};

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

    #[test]
    fn a_rank_that_waits_for_any_source_is_serving() {
        let is_serving = |mask| {
            let mut snapshot = Snapshot::new(Identity::ours().clone(), Seconds(0.0));
            let (mut worker, mut receive) = (Worker::default(), Entry::default());
            (receive.tag, receive.mask) = (Some(Bits(1)), Some(Bits(mask)));
            worker.posted.oldest.push(receive);
            (snapshot.mpi, snapshot.workers) = (Some(Mpi::Mpich), vec![worker]);
            let last = Evidence { records: vec![Record::Answered(Box::new(snapshot))], gaps: Vec::new() };
            Look { first: Vec::new(), traces: Vec::new(), last }.is_serving()
        };
        assert_eq!([!(0xffff << 32), !0].map(is_serving), [true, false]);
    }
}
