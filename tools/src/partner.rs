//! The other process of a measurement, and the set-up channel to it: one line of JSON a message.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::{env, thread};

use rucx_ucs::{Error, Result, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LONGEST_MESSAGE: u64 = 4 << 20;

/// Dropping it ends a partner that this process started.
pub struct Partner {
    socket: File,
    child: Option<Child>,
}

impl Partner {
    /// Starts this program again with `arguments`, which must lead it to call [`Partner::parent`].
    pub fn start(arguments: &[&str]) -> Result<Partner> {
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(env::current_exe()?);
            // It has the same settings, and one warning about them is enough.
            command.env("UCX_WARN_UNUSED_ENV_VARS", "n");
            let child = command.args(arguments).stdin(OwnedFd::from(theirs)).spawn()?;
            io::Result::Ok(Partner { socket: OwnedFd::from(ours).into(), child: Some(child) })
        };
        start().map_err(|error| Error::os("start a second process", error))
    }

    /// The process that started this one.
    pub fn parent() -> Result<Partner> {
        let socket = io::stdin().as_fd().try_clone_to_owned();
        Ok(Partner::over(socket.map_err(|error| Error::os("use standard input", error))?))
    }

    pub fn over(socket: impl Into<OwnedFd>) -> Partner {
        Partner { socket: socket.into().into(), child: None }
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let mut send = || {
            let mut line = serde_json::to_vec(message)?;
            line.push(b'\n');
            self.socket.write_all(&line)
        };
        send().map_err(|error| Error::os("write to the other side", error))
    }

    /// Ends a partner that this process started, unless it has ended already, and says how it did.
    pub fn kill(&mut self) -> Option<ExitStatus> {
        let child = self.child.as_mut()?;
        child.kill().and_then(|()| child.wait()).ok()
    }

    /// Its messages, until it closes the channel.
    pub fn messages<T: DeserializeOwned>(&self) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
        let failure = |error| Error::os("read from the other side", error);
        let mut reader = BufReader::new(self.socket.try_clone().map_err(failure)?);
        Ok(std::iter::from_fn(move || {
            let mut line = Vec::new();
            match reader.by_ref().take(LONGEST_MESSAGE).read_until(b'\n', &mut line) {
                Ok(0) => None,
                Ok(_) => Some(serde_json::from_slice(&line).map_err(|_| protocol_error())),
                Err(error) => Some(Err(failure(error))),
            }
        }))
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        let Some(child) = &mut self.child else { return };
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        // It leaves by itself unless it is stuck.
        for _ in 0..2000 {
            if !matches!(child.try_wait(), Ok(None)) {
                return;
            }
            thread::sleep(std::time::Duration::from_millis(1));
        }
        let _ = child.kill().and_then(|()| child.wait());
    }
}

/// The failure when a message makes no sense.
pub fn protocol_error() -> Error {
    Status::Rejected.because("the other side is not this version of rucx; run the same one at both ends")
}
