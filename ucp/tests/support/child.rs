//! A real second process: the same test, run again, taking the other part.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, Stdio};
use std::{env, io, thread};

use rucx_ucp::{Address, Endpoint, Mode, Worker};

use super::PATIENCE;

const ROLE: &str = "RUCX_TEST_CHILD";

/// Carries notes between the two processes, without rucx.
pub struct Line(pub UnixStream);

impl Line {
    pub fn tell(&self, note: &[u8]) {
        (&self.0).write_all(&[&note.len().to_ne_bytes(), note].concat()).unwrap();
    }

    /// Sleeps in the kernel until the other process tells something.
    #[track_caller]
    pub fn hear(&self) -> Vec<u8> {
        let mut len = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut len).expect("the other process fell silent");
        let mut note = vec![0; usize::from_ne_bytes(len)];
        (&self.0).read_exact(&mut note).unwrap();
        note
    }

    /// Swaps addresses with the other process, and connects to it.
    pub fn connect<M: Mode>(&self, worker: &Worker<M>) -> Endpoint<M> {
        self.tell(&worker.address().to_bytes());
        worker.connect(&Address::from_bytes(&self.hear()).unwrap()).unwrap()
    }
}

pub struct Child {
    pub line: Line,
    process: process::Child,
}

impl Child {
    /// Runs `part` in a new process. It must be the first thing that the test does.
    pub fn spawn(part: impl FnOnce(&Line)) -> Child {
        Child::spawn_by(Command::new(env::current_exe().unwrap()), part)
    }

    /// The same, by a `command` that ends in this program's path.
    pub fn spawn_by(mut command: Command, part: impl FnOnce(&Line)) -> Child {
        if env::var_os(ROLE).is_some() {
            part(&Line(io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
            process::exit(0);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let process = command
            .args(["--exact", thread::current().name().unwrap(), "--nocapture", "--include-ignored"])
            .env(ROLE, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Child { line: Line(ours), process }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    #[track_caller]
    pub fn succeeds(mut self) {
        assert!(self.process.wait().unwrap().success(), "the child failed");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
