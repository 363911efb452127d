//! Fetches the processes that a walk will come to, while the reader is busy with what it has.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{io, thread};

use crate::subject::Subject;

/// How many processes are fetched before the reader comes to them.
pub(crate) const AHEAD: usize = 4;
/// A reader that lists nothing for so long is reading files, as when `find` waits for `cat`.
const PAUSE: Duration = Duration::from_millis(3);

pub(crate) struct ReadAhead {
    listings: Arc<AtomicU64>,
    plans: Sender<Vec<Arc<Subject>>>,
}

impl ReadAhead {
    pub fn start() -> io::Result<ReadAhead> {
        let ((plans, planned), listings) =
            (mpsc::channel::<Vec<Arc<Subject>>>(), Arc::new(AtomicU64::new(0)));
        let counted = listings.clone();
        thread::Builder::new().name("rucx-vfs-ahead".into()).spawn(move || {
            while let Ok(plan) = planned.recv() {
                let mut seen = None;
                while seen.replace(counted.load(Relaxed)) != Some(counted.load(Relaxed)) {
                    thread::sleep(PAUSE);
                }
                // One at a time, so that the reader keeps its core.
                for subject in planned.try_iter().last().unwrap_or(plan) {
                    let (done, wait) = mpsc::channel::<()>();
                    subject.fetch_whole();
                    subject.ask(move |_| drop(done));
                    let _ = wait.recv();
                }
            }
        })?;
        Ok(ReadAhead { listings, plans })
    }

    pub fn count_listing(&self) {
        self.listings.fetch_add(1, Relaxed);
    }

    /// Replaces any earlier plan that has not been started.
    pub fn plan(&self, subjects: Vec<Arc<Subject>>) {
        let _ = self.plans.send(subjects);
    }
}
