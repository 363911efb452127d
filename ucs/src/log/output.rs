//! Writes log lines, without ever ending the program that rucx is a guest in.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustix::io::Errno;

use crate::fork::{Fd, PerProcess};
use crate::identity::Identity;
use crate::sync::Mutex;
use crate::{Error, Result, sys};

#[derive(Clone, Default)]
pub(super) enum Output {
    #[default]
    Stdout,
    Stderr,
    File(Arc<Fd<File>>),
}

static OUTPUT: PerProcess<Mutex<Output>> = PerProcess::new(Mutex::default);

/// Sends later lines to `name`, a value of `UCX_LOG_FILE`.
pub(super) fn redirect(name: &str) -> Result<()> {
    let output = match name {
        "" | "stdout" => Output::Stdout,
        "stderr" => Output::Stderr,
        template => {
            let Identity { host, pid, rank } = Identity::ours();
            let rank = rank.map_or("none".to_owned(), |rank| rank.0.to_string());
            let path = template.replace("%p", &pid.0.to_string()).replace("%r", &rank).replace("%h", host);
            let file = OpenOptions::new().append(true).create(true).open(&path);
            let file = file.map_err(|error| Error::os(format_args!("open {path:?}"), error))?;
            Output::File(Arc::new(Fd::new(file)))
        }
    };
    *OUTPUT.get().lock() = output;
    Ok(())
}

impl Output {
    /// Where `UCX_LOG_FILE` sends lines.
    pub fn chosen() -> Output {
        OUTPUT.get().lock().clone()
    }

    /// Prints `text` in one write where possible, so that the lines of several ranks do not mix.
    pub fn print(&self, text: &str) {
        match self {
            Output::Stdout => write_quietly(io::stdout().as_fd(), text.as_bytes()),
            Output::Stderr => write_quietly(io::stderr().as_fd(), text.as_bytes()),
            Output::File(file) => write_quietly(file.as_fd(), text.as_bytes()),
        }
    }
}

/// A C program dies of SIGPIPE by default, so the signal is blocked, and ours is taken back.
fn write_quietly(fd: BorrowedFd<'_>, bytes: &[u8]) {
    let Ok(before) = SigSet::from(Signal::SIGPIPE).thread_swap_mask(SigmaskHow::SIG_BLOCK) else { return };
    let was_pending = sys::is_sigpipe_pending();
    if write_all(fd, bytes) == Err(Errno::PIPE) && !was_pending {
        sys::discard_sigpipe();
    }
    let _ = before.thread_set_mask();
}

fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::write(fd, bytes))? {
            0 => break,
            written => bytes = &bytes[written..],
        }
    }
    Ok(())
}
