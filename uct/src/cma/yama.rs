//! Letting peers reach this process where Yama limits tracing to ancestors.
//!
//! A process may name one tracer, whose descendants are then admitted too. It names the nearest ancestor that it shares
//! with a peer, provided that this launched a job rather than the user's whole session.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rucx_ucs::fork::PerProcess;
use rucx_ucs::identity::Pid;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result, Status};
use rustix::process::{self, PTracer, set_ptracer};

/// How the names begin of programs that start unrelated ones, and may run as the user.
const MANAGERS: [&str; 17] = [
    "systemd",
    "runsv",
    "s6-",
    "supervisor",
    "tini",
    "dumb-init",
    "catatonit",
    "conmon",
    "containerd",
    "sshd",
    "dropbear",
    "cron",
    "dbus-",
    "tmux",
    "gnome-",
    "plasmashell",
    "xfce4-",
];
/// Slurm's launcher runs as root, and there is one for each step of a job.
const STEP_DAEMON: &str = "slurmstepd";

static NAMED: PerProcess<Named> = PerProcess::new(Named::default);

/// The tracer that rucx has named for this process.
#[derive(Default)]
struct Named {
    tracer: Mutex<Option<Process>>,
    /// Non-zero from just before the first is named. Peers read it.
    flag: AtomicU64,
}

/// Whether a process can be traced only by its ancestors and by the tracer that it names.
pub(super) fn is_relational() -> bool {
    fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope == b"1\n")
}

/// A word that is non-zero if rucx has named a tracer for this process.
pub(super) fn named_flag() -> &'static AtomicU64 {
    &NAMED.get().flag
}

#[derive(Clone, Debug)]
struct Process {
    pid: Pid,
    parent: Pid,
    /// When it started, which tells it from later holders of its pid.
    birth: u64,
    name: String,
    user: u32,
    terminal: Option<i64>,
}

impl Process {
    fn read(pid: Pid) -> Option<Process> {
        let user = fs::metadata(format!("/proc/{}", pid.0)).ok()?.uid();
        let stat = fs::read(format!("/proc/{}/stat", pid.0)).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let mut fields = rest.split_whitespace();
        let parent = Pid(fields.nth(1)?.parse().ok()?);
        let terminal = Some(fields.nth(2)?.parse().ok()?).filter(|device| *device != 0);
        Some(Process { pid, parent, birth: fields.nth(14)?.parse().ok()?, name: name.into(), user, terminal })
    }

    fn is(&self, other: &Process) -> bool {
        (self.pid, self.birth) == (other.pid, other.birth)
    }
}

/// A process, and then as many of its ancestors as can be seen.
fn lineage(pid: Pid) -> Vec<Process> {
    const DEEPEST: usize = 256;
    let parent = |child: &Process| Process::read(child.parent).filter(|parent| parent.birth <= child.birth);
    std::iter::successors(Process::read(pid), parent).take(DEEPEST).collect()
}

/// This process's, or none if `/proc` belongs to another pid namespace.
fn our_lineage() -> Vec<Process> {
    let pid = std::process::id();
    let is_our_proc = fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*pid.to_string());
    if is_our_proc { lineage(Pid(pid)) } else { Vec::new() }
}

/// How this process and a peer are related.
pub(super) struct Kinship {
    ours: Vec<Process>,
    theirs: Vec<Process>,
}

impl Kinship {
    pub fn with(peer: Pid) -> Kinship {
        Kinship { ours: our_lineage(), theirs: lineage(peer) }
    }

    /// Whether the peer is this process or one of its descendants, which it may trace in any case.
    pub fn is_peer_descendant(&self) -> bool {
        self.nearest_shared().is_some_and(|(ours, _)| ours == 0)
    }

    /// The same the other way round.
    pub fn is_peer_ancestor(&self) -> bool {
        self.nearest_shared().is_some_and(|(_, theirs)| theirs == 0)
    }

    /// How many generations above us, and above the peer, the nearest shared ancestor is.
    fn nearest_shared(&self) -> Option<(usize, usize)> {
        let in_theirs = |ours: &Process| self.theirs.iter().position(|theirs| theirs.is(ours));
        self.ours.iter().enumerate().find_map(|(height, ours)| Some((height, in_theirs(ours)?)))
    }

    /// How many generations above us the launcher of both is. The peer comes to the same verdict.
    pub fn launcher(&self) -> Result<usize> {
        let refusal =
            |cause: String| Status::Unreachable.because(format!("Yama limits tracing, and {cause}"));
        let (height, _) = self.nearest_shared().ok_or_else(|| refusal("the two share no ancestor".into()))?;
        let Process { pid, name, user, terminal, .. } = &self.ours[height];
        let ends = [&self.ours[0], &self.theirs[0]];
        let what = if pid.0 == 1 {
            "is init"
        } else if name == "init" || MANAGERS.iter().any(|manager| name.starts_with(manager)) {
            "starts unrelated programs"
        } else if name == STEP_DAEMON {
            return Ok(height);
        } else if ends.iter().any(|end| end.user != *user) {
            "is another user's"
        } else if ends.iter().any(|end| end.terminal.is_some() && end.terminal != *terminal) {
            "serves terminals"
        } else {
            return Ok(height);
        };
        Err(refusal(format!("the nearest ancestor of both, {} ({}), {what}", name.escape_debug(), pid.0)))
    }

    /// Names the launcher as this process's tracer, unless one further up has been named, which admits the peer too.
    pub fn admit_peer(&self) -> Result<()> {
        let (above, named) = (&self.ours[self.launcher()?..], NAMED.get());
        let (launcher, mut tracer) = (&above[0], named.tracer.lock());
        if tracer.as_ref().is_some_and(|tracer| above.iter().any(|ancestor| ancestor.is(tracer))) {
            return Ok(());
        }
        named.flag.store(1, SeqCst);
        let pid = process::Pid::from_raw(launcher.pid.0 as i32).ok_or(Status::InvalidParam)?;
        set_ptracer(PTracer::ProcessID(pid)).map_err(|error| Error::os("name a tracer", error))?;
        *tracer = Process::read(launcher.pid).filter(|now| now.is(launcher));
        if tracer.is_none() {
            // It has just ended, and its pid may have gone to a stranger.
            let _ = set_ptracer(PTracer::None);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USER: u32 = 1000;

    fn process(pid: u32, name: &str, user: u32, terminal: Option<i64>) -> Process {
        Process { pid: Pid(pid), parent: Pid(0), birth: pid.into(), name: name.into(), user, terminal }
    }

    /// The verdict on two processes on these terminals, one a child and one a grandchild of `shared`.
    fn verdict(shared: Process, terminals: [Option<i64>; 2]) -> std::result::Result<usize, String> {
        let above = [shared, process(1, "init", 0, None)];
        let ours = [process(50, "rank", USER, terminals[0]), process(40, "sh", USER, terminals[0])];
        let theirs = [process(60, "rank", USER, terminals[1])];
        let kinship = Kinship { ours: [&ours[..], &above].concat(), theirs: [&theirs[..], &above].concat() };
        kinship.launcher().map_err(|error| error.to_string())
    }

    #[test]
    fn a_launcher_or_a_shell_is_named_but_nothing_wider() {
        for (name, user, terminal) in
            [("mpiexec", USER, None), ("bash", USER, Some(7)), ("slurmstepd", 0, None)]
        {
            assert_eq!(verdict(process(9, name, user, terminal), [terminal, None]), Ok(2), "{name}");
        }
        for (shared, terminals, why) in [
            (process(1, "python", USER, None), [None; 2], "is init"),
            (process(9, "systemd", USER, None), [None; 2], "unrelated programs"),
            (process(9, "sshd-session", USER, None), [None; 2], "unrelated programs"),
            (process(9, "pbs_mom", 0, None), [None; 2], "another user's"),
            (process(9, "konsole", USER, None), [Some(7), Some(8)], "serves terminals"),
        ] {
            assert!(verdict(shared, terminals).is_err_and(|error| error.contains(why)), "{why}");
        }
    }

    #[test]
    fn a_lineage_is_read_from_the_kernel() {
        let ours = our_lineage();
        assert_eq!((ours[0].pid.0, ours[0].user), (std::process::id(), process::geteuid().as_raw()));
        let parent = Kinship::with(Pid(std::os::unix::process::parent_id()));
        assert_eq!(parent.nearest_shared(), Some((1, 0)));
    }
}
