//! Answers tools, on the service thread. It never waits for one.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};

use super::process::{self, Process};
use super::wire::{self, Action, Answer, Question, Versioned};
use super::{Dir, Listing, Published, list, publish, read};
use crate::config::{Config, Setting};
use crate::fork::{Fd, PerProcess};
use crate::service::{Handler, Watch};
use crate::sync::Mutex;
use crate::timer::Timer;
use crate::{Error, Result, Status};

/// Whether [`serve`] does anything.
pub static ENABLE: Setting<bool> =
    Setting::new("VFS_ENABLE", "y", "Let this user's rucx vfs, doctor, top and snapshot see the process.");

/// Beyond this many readers, the one that asked least recently is dropped.
const MOST_READERS: usize = 16;
/// Connections wait here while the process is stopped.
const BACKLOG: i32 = 1024;
const NO_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// Makes the tree visible to the user's other processes, until this one ends. A second call does nothing.
pub fn serve(config: &Config) -> Result<()> {
    static SERVER: PerProcess<Mutex<Option<Arc<Server>>>> = PerProcess::new(Mutex::default);
    let mut server = SERVER.get().lock();
    if server.is_none() && config.get(&ENABLE) {
        *server = Some(Server::start(config)?);
    }
    Ok(())
}

struct Server {
    acceptor: Mutex<Option<Acceptor>>,
    /// Least recently heard from first.
    readers: Mutex<VecDeque<Arc<Reader>>>,
    this: Weak<Server>,
    _process: (Arc<Process>, Published),
}

struct Acceptor {
    listener: Watch<Fd>,
    /// Out of descriptors, the listener stays readable. This timer is watched in its place.
    pause: Watch<Timer>,
}

impl Server {
    fn start(config: &Config) -> Result<Arc<Server>> {
        let process = Arc::new(Process::new(config));
        let listener = Fd::new(wire::socket()?);
        let failed = |error| Error::os("listen for introspection", error);
        net::bind(&listener, &Listing::ours(process.job)?.address().map_err(failed)?).map_err(failed)?;
        net::listen(&listener, BACKLOG).map_err(failed)?;
        let timer = Timer::new()?;

        let published = publish("", Arc::downgrade(&process) as _);
        let server = Arc::new_cyclic(|this| Server {
            acceptor: Mutex::default(),
            readers: Mutex::default(),
            this: this.clone(),
            _process: (process, published),
        });
        let acceptor = Acceptor {
            listener: Watch::new(listener, server.this.clone())?,
            pause: Watch::new(timer, server.this.clone())?,
        };
        server.acceptor.lock().insert(acceptor).listener.arm();
        Ok(server)
    }

    fn admit(&self, socket: Fd) {
        if wire::own_users_pid(socket.as_fd()).is_none() {
            return;
        }
        let reader = Arc::new(Reader { server: self.this.clone(), exchange: Mutex::default() });
        let Ok(socket) = Watch::new(socket, Arc::downgrade(&reader) as _) else { return };
        reader.exchange.lock().insert(Exchange { socket, answer: Vec::new(), sent: 0 }).socket.arm();
        let mut readers = self.readers.lock();
        if readers.len() == MOST_READERS {
            readers.pop_front();
        }
        readers.push_back(reader);
    }
}

impl Handler for Server {
    fn on_ready(&self) {
        let Some(Acceptor { listener, pause }) = &*self.acceptor.lock() else { return };
        match net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) => self.admit(Fd::new(socket)),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(_) => {
                pause.get().start(ACCEPT_PAUSE);
                return pause.arm();
            }
        }
        listener.arm();
    }
}

struct Reader {
    server: Weak<Server>,
    exchange: Mutex<Option<Exchange>>,
}

impl Handler for Reader {
    fn on_ready(&self) {
        let Some(server) = self.server.upgrade() else { return };
        let this = {
            let mut readers = server.readers.lock();
            let place = readers.iter().position(|reader| std::ptr::eq(&**reader, self));
            place.and_then(|place| readers.remove(place))
        };
        if self.exchange.lock().as_mut().is_some_and(|exchange| exchange.take_turn().is_ok()) {
            server.readers.lock().extend(this);
        }
    }
}

struct Exchange {
    socket: Watch<Fd>,
    answer: Vec<u8>,
    sent: usize,
}

impl Exchange {
    /// Reads a packet and sends one. Any failure ends the connection.
    fn take_turn(&mut self) -> rustix::io::Result<()> {
        // Questions pile up while a process is stopped. Those whose askers have left are not answered.
        let mut state = [PollFd::new(&self.socket, PollFlags::empty())];
        if poll(&mut state, Some(&NO_TIME))? != 0 {
            return Err(Errno::PIPE);
        }
        let mut packet = [0; wire::LONGEST_QUESTION];
        let (length, _) = net::recv(&self.socket, &mut packet, RecvFlags::empty())?;
        match &packet[..length] {
            [] => return Err(Errno::PIPE),
            [wire::MORE] => {}
            question => {
                let answer = answer(question).map(Answer::Tree).unwrap_or_else(|error| Answer::Refused {
                    status: error.status() as i8,
                    cause: error.to_string(),
                });
                (self.answer, self.sent) = (serde_json::to_vec(&answer).map_err(|_| Errno::INVAL)?, 0);
            }
        }
        let end = self.answer.len().min(self.sent + wire::PIECE);
        let lead = if end < self.answer.len() { wire::MORE } else { wire::LAST };
        net::send(&self.socket, &[&[lead], &self.answer[self.sent..end]].concat(), SendFlags::NOSIGNAL)?;
        self.sent = end;
        if lead == wire::LAST {
            (self.answer, self.sent) = (Vec::new(), 0);
        }
        self.socket.arm();
        Ok(())
    }
}

fn answer(question: &[u8]) -> Result<Dir> {
    let malformed = |error| Status::InvalidParam.because(format!("the question is malformed: {error}"));
    let Versioned { version } = serde_json::from_slice(question).map_err(malformed)?;
    if version != wire::VERSION {
        return Err(Status::Unsupported.because(format!(
            "it runs rucx {}, which speaks version {} to tools, not {version}; use that release's rucx",
            env!("CARGO_PKG_VERSION"),
            wire::VERSION
        )));
    }
    let Question { path, action, .. } = serde_json::from_slice(question).map_err(malformed)?;
    match action {
        Action::List => Ok(list(&path)),
        Action::Read => Ok(read(&path)),
        Action::Write(text) => process::write(&path, &text).map(|()| Dir::default()),
    }
}

/// Answers any bytes as a tool's question.
#[cfg(feature = "fuzz")]
pub fn fuzz_question(question: &[u8]) -> Result<Dir> {
    answer(&question[..question.len().min(wire::LONGEST_QUESTION)])
}

#[cfg(test)]
mod tests;
