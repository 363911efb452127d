//! Other processes. They are forked, so a test can start any number, at any point, and confine each.
#![allow(unsafe_code)]

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::support::PATIENCE;
use crate::support::child::Line;

/// Dropping it kills the process.
pub struct Peer {
    pub line: Line,
    pub pid: Pid,
    ending: Option<WaitStatus>,
    is_detached: bool,
}

impl Peer {
    /// Runs `part` in a child, which then calls `exit`.
    pub fn start(part: impl FnOnce(&Line)) -> Peer {
        let (ours, theirs) = UnixStream::pair().unwrap();
        // SAFETY: the child needs no lock but the allocator's, which libc makes safe, and never returns.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "cannot fork");
        let Some(pid) = Pid::from_raw(pid) else {
            drop(ours);
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            // At once, or the test might kill it before its failure shows.
            std::panic::set_hook(Box::new(|panic| {
                let _ = writeln!(io::stderr(), "a child {panic}");
                // SAFETY: it has no preconditions.
                unsafe { libc::_exit(1) }
            }));
            part(&Line(theirs));
            std::process::exit(0);
        };
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        Peer { line: Line(ours), pid, ending: None, is_detached: false }
    }

    /// Closes the line, and lets the process run on until this one ends.
    #[allow(dead_code, reason = "only the benchmarks do")]
    pub fn detach(mut self) {
        self.is_detached = true;
    }

    /// Returns once every thread has stopped.
    pub fn stop(&self) {
        kill_process(self.pid, Signal::STOP).unwrap();
        assert!(self.wait(WaitOptions::UNTRACED).stopped(), "the peer ended instead of stopping");
    }

    pub fn resume(&self) {
        kill_process(self.pid, Signal::CONT).unwrap();
    }

    /// Kills it, and fails if it had ended by itself.
    #[track_caller]
    pub fn kill(&mut self) {
        kill_process(self.pid, Signal::KILL).unwrap();
        assert_eq!(self.reap().terminating_signal(), Some(libc::SIGKILL), "the peer had already ended");
    }

    #[track_caller]
    pub fn succeeds(mut self) {
        assert_eq!(self.reap().exit_status(), Some(0), "the peer failed");
    }

    pub fn has_succeeded(mut self) -> bool {
        self.reap().exit_status() == Some(0)
    }

    fn reap(&mut self) -> WaitStatus {
        *self.ending.insert(self.wait(WaitOptions::empty()))
    }

    fn wait(&self, options: WaitOptions) -> WaitStatus {
        waitpid(Some(self.pid), options).unwrap().unwrap().1
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if self.ending.is_none() && !self.is_detached && kill_process(self.pid, Signal::KILL).is_ok() {
            let _ = waitpid(Some(self.pid), WaitOptions::empty());
        }
    }
}

/// Runs `part` in a process of its own, so that what it measures or gives up concerns no other test.
#[track_caller]
pub fn alone(part: impl FnOnce()) {
    Peer::start(|_| part()).succeeds();
}

/// Sleeps until the process is killed.
pub fn await_death() -> ! {
    loop {
        std::thread::park();
    }
}

/// Ends the process by SIGKILL, with `_kept` not dropped.
pub fn die<T>(_kept: T) {
    kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
}

/// A line of `/proc/self/status`, such as `RssAnon`, in bytes.
pub fn memory(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

pub fn heap_in_use() -> usize {
    // SAFETY: it has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// What a process holds for its peers.
#[derive(Debug, PartialEq, Eq)]
pub struct Holdings {
    pub descriptors: usize,
    pub shared_mappings: usize,
    /// Soft-RoCE maps each of its queues, a queue pair's among them.
    pub device_queues: usize,
}

impl Holdings {
    pub fn now() -> Holdings {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        // The first registration opens this one, for the whole process.
        let is_for_peers = |entry: &fs::DirEntry| {
            !fs::read_link(entry.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[userfaultfd]")
        };
        Holdings {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_for_peers).count(),
            shared_mappings: maps.matches("memfd:rucx").count(),
            device_queues: maps.matches("/dev/infiniband/uverbs").count(),
        }
    }
}
