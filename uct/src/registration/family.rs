//! What the registries of one device share.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rucx_ucs::Status;
use rucx_ucs::fork::{Epoch, PerProcess};
use rucx_ucs::rcache::Cache;
use rucx_ucs::sync::Mutex;

use super::error::RegistrationError;
use super::pinner::{CacheBackend, Pinner};
use super::policy::Policy;
use super::rights::Key;

/// `RLIMIT_MEMLOCK` is the process's, so any device's stale entries can be why another is refused.
static FAMILIES: PerProcess<Mutex<Vec<Weak<Family>>>> = PerProcess::new(Mutex::default);
static WARNED: AtomicBool = AtomicBool::new(false);

/// What a registry shares with its siblings.
pub(super) struct Family {
    pub pinner: Arc<dyn Pinner>,
    pub keys_in_use: Mutex<HashSet<Key>>,
    pub members: Mutex<Members>,
    pub epoch: Epoch,
}

pub(super) struct Members {
    pub policy: Policy,
    pub frozen: bool,
    pub caches: Vec<Weak<Cache<CacheBackend>>>,
}

impl Family {
    pub fn new(pinner: Arc<dyn Pinner>) -> Arc<Family> {
        let members = Mutex::new(Members { policy: Policy::default(), frozen: false, caches: Vec::new() });
        let family = Family { pinner, keys_in_use: Mutex::default(), members, epoch: Epoch::now() };
        let (family, mut families) = (Arc::new(family), FAMILIES.get().lock());
        families.retain(|other| other.strong_count() > 0);
        families.push(Arc::downgrade(&family));
        family
    }

    pub fn caches(&self) -> Vec<Arc<Cache<CacheBackend>>> {
        let members = self.epoch.is_current().then(|| self.members.lock());
        members.iter().flat_map(|members| &members.caches).filter_map(Weak::upgrade).collect()
    }

    pub fn flush(&self) -> usize {
        self.caches().iter().map(|cache| cache.flush()).sum()
    }

    /// Tries `attempt` once more if it failed for want of pinnable memory and stale entries held some.
    #[cold]
    pub fn retry<T>(
        &self,
        first: RegistrationError,
        attempt: impl FnOnce() -> Result<T, RegistrationError>,
    ) -> Result<T, RegistrationError> {
        if first.status() != Status::NoMemory {
            return Err(first);
        }
        let families = FAMILIES.get().lock().clone();
        let flushed: usize = families.iter().filter_map(Weak::upgrade).map(|family| family.flush()).sum();
        let outcome = if flushed > 0 { attempt() } else { Err(first) };
        if let Err(error) = &outcome
            && !WARNED.swap(true, Relaxed)
        {
            rucx_ucs::warn!("{error}; until then, memory that cannot be pinned is copied");
        }
        outcome
    }
}
