//! A process, or the host, and the thread that asks it questions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use rucx_ucs::identity::Pid;
use rucx_ucs::tree::{self, Client, Dir, LOG_LEVEL_FILE, Listing, Node};
use rucx_ucs::{Result, Status};

use crate::sight::{Extent, Sight, WALK_LIFE};

/// Counted from the reader's call, so that waiting behind other readers is included.
pub(crate) const PATIENCE: Duration = Duration::from_millis(800);
/// The most that one process can hold up the readers of the others.
const MOMENT: Duration = Duration::from_millis(1);
/// A reader that lists so many of a process's directories within [`WALK_LIFE`] is walking it.
const LISTINGS_OF_A_WALK: u32 = 12;
/// A worker is held while it describes its endpoints, so a process with more is never read whole.
const MOST_ENDPOINTS: usize = 256;

type Job = Box<dyn FnOnce(&mut Asker) + Send>;

/// What one directory at the top of the mount shows.
pub(crate) struct Subject {
    /// Absent for the host.
    pub listing: Option<Listing>,
    pub pid: Option<Pid>,
    writes: AtomicU64,
    walk: Mutex<Walk>,
    jobs: Sender<(Instant, Job)>,
    asker: Arc<Mutex<Asker>>,
}

/// What has happened since a time that is at most [`WALK_LIFE`] ago.
struct Walk {
    since: Instant,
    listings: u32,
    is_fetched: bool,
}

impl Walk {
    fn new(is_fetched: bool) -> Walk {
        Walk { since: Instant::now(), listings: 0, is_fetched }
    }

    fn now(&mut self) -> &mut Walk {
        if self.since.elapsed() >= WALK_LIFE {
            *self = Walk::new(false);
        }
        self
    }
}

/// Puts questions to a [`Subject`], all under one deadline.
pub(crate) struct Asker {
    /// The host's domains are in the daemon's own tree.
    client: Option<Client>,
    deadline: Instant,
    /// True if the process gave its last answer within a [`MOMENT`].
    is_prompt: bool,
    /// The last answer that had text.
    latest: Option<Sight>,
}

impl Subject {
    /// The thread ends when the subject is dropped.
    pub fn start(client: Option<Client>) -> io::Result<Subject> {
        let (jobs, queue) = mpsc::channel::<(Instant, Job)>();
        let (listing, pid) = client.as_ref().map(|client| (client.listing(), client.pid())).unzip();
        let asker = Asker { client, deadline: Instant::now(), is_prompt: false, latest: None };
        let asker = Arc::new(Mutex::new(asker));
        let shared = asker.clone();
        thread::Builder::new().name("rucx-vfs-ask".into()).spawn(move || {
            let next = || match queue.recv_timeout(WALK_LIFE) {
                Err(RecvTimeoutError::Timeout) => {
                    shared.lock().latest.take_if(|sight| sight.until <= Instant::now());
                    queue.recv().ok()
                }
                job => job.ok(),
            };
            while let Some((deadline, job)) = next() {
                let (mut asker, start) = (shared.lock(), Instant::now());
                asker.deadline = deadline;
                job(&mut asker);
                asker.is_prompt = start.elapsed() < MOMENT
                    && asker.client.as_ref().is_some_and(|client| !client.is_overdue());
            }
        })?;
        Ok(Subject {
            listing,
            pid,
            writes: AtomicU64::new(0),
            walk: Mutex::new(Walk::new(false)),
            jobs,
            asker,
        })
    }

    /// How many writes have been tried.
    pub fn writes(&self) -> u64 {
        self.writes.load(Relaxed)
    }

    pub fn count_write(&self) {
        self.writes.fetch_add(1, Relaxed);
    }

    /// Says whether the listings now amount to a walk.
    pub fn count_listing(&self) -> bool {
        let mut walk = self.walk.lock();
        walk.now().listings += 1;
        walk.listings >= LISTINGS_OF_A_WALK
    }

    pub fn is_walked(&self) -> bool {
        self.walk.lock().now().listings >= LISTINGS_OF_A_WALK
    }

    /// Starts to fetch all of it, unless that has been tried lately.
    pub fn fetch_whole(&self) {
        let mut walk = self.walk.lock();
        if !walk.now().is_fetched {
            *walk = Walk { listings: walk.listings, ..Walk::new(true) };
            self.ask(|asker| drop(asker.fetch_whole()));
        }
    }

    /// An answer about `path` that is still fresh.
    pub fn recall(&self, path: &str) -> Option<Sight> {
        self.asker.try_lock()?.recall(path)
    }

    /// Spares a prompt process's readers the switch to its thread. Gives nothing unless it answers in a [`MOMENT`].
    pub fn try_ask<T>(&self, question: impl FnOnce(&mut Asker) -> T) -> Option<T> {
        let mut asker = self.asker.try_lock().filter(|asker| asker.is_prompt)?;
        asker.deadline = Instant::now() + MOMENT;
        let answer = question(&mut asker);
        let Some(late) = asker.client.as_mut().filter(|client| client.is_overdue()) else {
            return Some(answer);
        };
        late.hang_up();
        asker.is_prompt = false;
        None
    }

    pub fn ask(&self, job: impl FnOnce(&mut Asker) + Send + 'static) {
        // A job that is dropped drops its reply, which the reader sees as EIO.
        let _ = self.jobs.send((Instant::now() + PATIENCE, Box::new(job)));
    }
}

impl Asker {
    /// The entries of the directory at `path`.
    pub fn names(&mut self, path: &str) -> Result<Sight> {
        self.recall(path).map_or_else(|| Ok(Sight::new(self.list(path)?, Extent::Names)), Ok)
    }

    /// What is at `path`, with its text if it is a file.
    pub fn entry(&mut self, path: &str) -> Result<Sight> {
        let names = self.names(path)?;
        if names.extent != Extent::Names || !matches!(names.tree.get(path), Some(Node::File(_))) {
            return Ok(names);
        }
        let file = Sight::new(self.read(path)?, Extent::File(path.into()));
        // The kernel looks a file up twice if its text has changed.
        if path != LOG_LEVEL_FILE {
            self.latest = Some(file.clone());
        }
        Ok(file)
    }

    fn recall(&self, path: &str) -> Option<Sight> {
        self.latest.as_ref().filter(|sight| path != LOG_LEVEL_FILE && sight.covers(path)).cloned()
    }

    fn fetch_whole(&mut self) -> Result<()> {
        let mut endpoints = 0;
        for context in self.directories("ucp/context")? {
            for worker in self.directories(&format!("{context}/worker"))? {
                endpoints += self.directories(&format!("{worker}/ep"))?.len();
            }
        }
        if endpoints <= MOST_ENDPOINTS {
            self.latest = Some(Sight::new(self.read("")?, Extent::Whole));
        }
        Ok(())
    }

    /// The paths in a directory of directories. A worker that is inside a long call has a file there.
    fn directories(&mut self, path: &str) -> Result<Vec<String>> {
        let tree = self.list(path)?;
        let Some(Node::Dir(directory)) = tree.get(path) else { return Ok(Vec::new()) };
        let inner = |(name, node): (&str, &Node)| match node {
            Node::Dir(_) => Ok(format!("{path}/{name}")),
            _ => Err(Status::TimedOut.into()),
        };
        directory.entries().map(inner).collect()
    }

    fn list(&mut self, path: &str) -> Result<Dir> {
        self.client.as_mut().map_or_else(|| Ok(tree::list(path)), |client| client.list(path, self.deadline))
    }

    fn read(&mut self, path: &str) -> Result<Dir> {
        self.client.as_mut().map_or_else(|| Ok(tree::read(path)), |client| client.read(path, self.deadline))
    }

    pub fn write(&mut self, path: &str, text: &str) -> Result<()> {
        self.client.as_mut().ok_or(Status::Unsupported)?.write(path, text, self.deadline)
    }

    pub fn snapshot(&mut self) -> Result<tree::snapshot::Snapshot> {
        self.client.as_mut().ok_or(Status::Unsupported)?.snapshot(self.deadline)
    }
}
