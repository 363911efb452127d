//! Child processes that have a time limit, keep their output and do not outlive the test.

use std::fmt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// The limit for a short command, or for a condition to come true.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a launcher gets to end its ranks before it is killed.
const GRACE: Duration = Duration::from_secs(5);

/// Runs a short command, which must succeed, and returns its standard output.
pub fn run(command: &mut Command) -> String {
    Process::spawn(command, PATIENCE).succeed().stdout
}

/// Waits for `condition` to hold, and panics, naming `what`, if it does not within a minute.
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(poll(Instant::now() + PATIENCE, condition), "gave up waiting until {what}");
}

fn poll(deadline: Instant, mut condition: impl FnMut() -> bool) -> bool {
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        sleep(Duration::from_millis(10));
    }
    true
}

/// A running process. Dropping it ends the process.
pub struct Process {
    child: Child,
    command: String,
    deadline: Instant,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// Starts `command` with no input. Waiting for it panics once `limit` has passed.
    pub fn spawn(command: &mut Command, limit: Duration) -> Self {
        // Files, unlike pipes, neither fill up nor stay open in a stray grandchild.
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("cannot make an output file"));
        let handle = |file: &NamedTempFile| file.reopen().expect("cannot open an output file");
        let child = command
            .stdin(Stdio::null())
            .stdout(handle(&stdout))
            .stderr(handle(&stderr))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { child, command: format!("{command:?}"), deadline: Instant::now() + limit, stdout, stderr }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends `signal`, unless the process has ended.
    pub fn signal(&mut self, signal: Signal) {
        if !self.has_ended() {
            kill_process(Pid::from_child(&self.child), signal).expect("cannot signal a child");
        }
    }

    /// What it has printed on standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// What it has printed on standard error so far.
    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Waits until the process has printed `text`, on either stream.
    pub fn wait_for_output(&mut self, text: &str) {
        let printed = |process: &Self| process.stdout().contains(text) || process.stderr().contains(text);
        poll(self.deadline, || printed(self) || self.has_ended());
        assert!(printed(self), "never printed {text:?}: {}", self.end());
    }

    /// Waits for the process to end, with any status.
    pub fn wait(mut self) -> Finished {
        assert!(poll(self.deadline, || self.has_ended()), "ran out of time: {}", self.end());
        self.end()
    }

    /// Waits for the process to end with status 0.
    pub fn succeed(self) -> Finished {
        let finished = self.wait();
        assert!(finished.status.success(), "failed: {finished}");
        finished
    }

    /// Whether it has ended.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("cannot wait for a child").is_some()
    }

    fn end(&mut self) -> Finished {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
        poll(Instant::now() + GRACE, || self.has_ended());
        self.signal(Signal::KILL);
        let status = self.child.wait().expect("cannot wait for a child");
        Finished { status, stdout: self.stdout(), stderr: self.stderr(), command: self.command.clone() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}

fn contents(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(file).expect("cannot read an output file")).into_owned()
}

/// What a process left. It displays as the command, its status and all its output.
pub struct Finished {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    command: String,
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, stdout, stderr, command } = self;
        write!(f, "{command}\n{status}\n--- stdout\n{stdout}\n--- stderr\n{stderr}")
    }
}
