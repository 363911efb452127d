//! The service thread: one per process, asleep until a watched descriptor is readable.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};
use std::{io, mem};

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::thread::{CpuSet, Pid, gettid, sched_setaffinity};

use crate::config::{Auto, Config, Setting, Value};
use crate::fork::{Fd, PerProcess};
use crate::log::Deferral;
use crate::sync::Mutex;
use crate::sys::{Wait, take_events};
pub use crate::thread::{Thread, spawn};
use crate::tsan::Checking;
use crate::{Error, Result, Status};

/// Where [`pin`] puts the thread.
pub static CPU: Setting<Auto<Cpu>> = Setting::new(
    "SERVICE_THREAD_CPU",
    "auto",
    "The CPU to which the process's service thread is pinned, even one that the rest of the process is not bound to. \
     With auto, it may run wherever the thread that started it could.",
);

/// A handler that panics so often in a row is called no more, since it would keep the thread spinning.
const MOST_PANICS: u32 = 16;

/// A logical processor, as the kernel numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu(usize);

impl Value for Cpu {
    fn parse(text: &str) -> Option<Cpu> {
        text.parse().ok().filter(|number| *number < CpuSet::MAX_CPU).map(Cpu)
    }

    fn print(&self) -> String {
        self.0.to_string()
    }

    fn syntax() -> String {
        format!("a CPU's number, below {}", CpuSet::MAX_CPU)
    }
}

/// Pins the thread to the CPU that `config` names, if any, starting it if need be. The last one named holds.
pub fn pin(config: &Config) -> Result<()> {
    let Auto::Set(Cpu(number)) = config.get(&CPU) else { return Ok(()) };
    let mut only = CpuSet::new();
    only.set(number);
    sched_setaffinity(Some(*Service::running()?.thread.wait()), &only).map_err(|error| match error {
        Errno::INVAL => Status::InvalidParam.because(format!(
            "UCX_SERVICE_THREAD_CPU={number} is not a CPU that this process may use; name one that is online and \
             in its cpuset"
        )),
        error => Error::os(format_args!("pin the service thread to CPU {number}"), error),
    })
}

/// Reacts to a readable descriptor, on the service thread.
pub trait Handler: Send + Sync {
    /// Runs once per arming of the [`Watch`]. It must not wait long: all else in the process queues behind it.
    /// If it panics, the watch is armed again for it.
    fn on_ready(&self);
}

/// Keeps a descriptor watched by the service thread until dropped.
pub struct Watch<F: AsFd> {
    fd: Arc<F>,
    service: Arc<Service>,
    key: u64,
}

impl<F: AsFd> Watch<F> {
    /// Prepares to watch `fd`, starting the thread if need be. Nothing is reported before [`Watch::arm`].
    pub fn new(fd: F, handler: Weak<dyn Handler>) -> Result<Watch<F>>
    where
        F: Send + Sync + 'static,
    {
        let (fd, service) = (Arc::new(fd), Service::running()?);
        let key = service.handlers.lock().insert(Entry { handler, fd: fd.clone(), panics: 0 });
        let watch = Watch { fd, service, key };
        epoll::add(&watch.service.epoll, &watch.fd, EventData::new_u64(key), EventFlags::ONESHOT)
            .map_err(|error| Error::os("watch a descriptor", error))?;
        Ok(watch)
    }

    /// Asks for one call of the handler, as soon as the descriptor is readable.
    pub fn arm(&self) {
        if !self.service.epoll.is_inherited() {
            self.service.arm(self.fd.as_fd(), self.key);
        }
    }

    /// What is being watched.
    pub fn get(&self) -> &F {
        &self.fd
    }
}

impl<F: AsFd> AsFd for Watch<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl<F: AsFd> Drop for Watch<F> {
    fn drop(&mut self) {
        if !self.service.epoll.is_inherited() {
            let _ = epoll::delete(&self.service.epoll, &self.fd);
            self.service.handlers.lock().by_key.remove(&self.key);
        }
    }
}

struct Entry {
    handler: Weak<dyn Handler>,
    /// For arming it again after a panic.
    fd: Arc<dyn AsFd + Send + Sync>,
    /// How many of the latest calls have panicked.
    panics: u32,
}

#[derive(Default)]
struct Handlers {
    by_key: HashMap<u64, Entry>,
    last_key: u64,
}

impl Handlers {
    fn insert(&mut self, entry: Entry) -> u64 {
        self.last_key += 1;
        self.by_key.insert(self.last_key, entry);
        self.last_key
    }
}

struct Service {
    epoll: Fd,
    handlers: Mutex<Handlers>,
    /// Set as soon as it runs.
    thread: OnceLock<Pid>,
}

impl Service {
    fn running() -> Result<Arc<Service>> {
        static RUNNING: PerProcess<Mutex<Option<Arc<Service>>>> = PerProcess::new(Mutex::default);
        let mut running = RUNNING.get().lock();
        if let Some(service) = &*running {
            return Ok(service.clone());
        }
        let epoll = epoll::create(CreateFlags::CLOEXEC)
            .map_err(|error| Error::os("create the service thread's epoll set", error))?;
        let service =
            Arc::new(Service { epoll: Fd::new(epoll), handlers: Mutex::default(), thread: OnceLock::new() });
        let served = service.clone();
        spawn("rucx-service", move || served.run())
            .map_err(|error| Error::os("start the service thread", error))?;
        Ok(running.insert(service).clone())
    }

    fn run(&self) {
        self.thread.get_or_init(gettid);
        // Outside a worker's lock, only reference counts order what it reads and frees.
        let _checking = Checking::off();
        let mut buffer = [MaybeUninit::<Event>::uninit(); 16];
        loop {
            let events = match take_events(&self.epoll, &mut buffer, Wait::Forever) {
                Ok(events) => events,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return crate::error!("the service thread has lost its descriptor: {error}"),
            };
            for event in events {
                self.call({ event.data }.u64());
            }
        }
    }

    fn arm(&self, fd: BorrowedFd<'_>, key: u64) {
        // Changing an entry that exists allocates nothing, so it cannot fail.
        let _ = epoll::modify(&self.epoll, fd, EventData::new_u64(key), EventFlags::IN | EventFlags::ONESHOT);
    }

    fn call(&self, key: u64) {
        let take = |entry: &mut Entry| Some((entry.handler.upgrade()?, mem::take(&mut entry.panics)));
        let Some((handler, panics)) = self.handlers.lock().by_key.get_mut(&key).and_then(take) else {
            return;
        };
        // A subscriber that blocks here would stop every worker's background progress.
        let _deferral = Deferral::begin();
        if catch_unwind(AssertUnwindSafe(move || handler.on_ready())).is_ok() {
            return;
        }
        if panics + 1 == MOST_PANICS {
            return crate::error!("a task of the service thread keeps panicking, and is given up");
        }
        crate::error!("a task of the service thread has panicked, and will be tried again");
        if let Some(entry) = self.handlers.lock().by_key.get_mut(&key) {
            entry.panics = panics + 1;
            self.arm(entry.fd.as_fd(), key);
        }
    }
}
