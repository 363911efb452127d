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

/// Keeps regions open only because they may be used again.
pub trait Holder: Send + Sync {
    /// Closes those that it can spare, and says whether there were any. A refused registration calls it.
    fn shed(&self) -> bool;
}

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
    pub holders: Vec<Weak<dyn Holder>>,
}

impl Family {
    pub fn new(pinner: Arc<dyn Pinner>) -> Arc<Family> {
        let members = Mutex::new(Members {
            policy: Policy::default(),
            frozen: false,
            caches: Vec::new(),
            holders: Vec::new(),
        });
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

    /// Asks the holders to close what they can spare, and says whether they had any.
    fn shed(&self) -> bool {
        let holders = self.epoch.is_current().then(|| self.members.lock().holders.clone());
        holders.iter().flatten().filter_map(Weak::upgrade).filter(|holder| holder.shed()).count() > 0
    }

    /// Tries `attempt` once more if it failed for want of pinnable memory, and stale entries or holders had some.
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
        // What the holders close may become stale, so they go first.
        let shed = families.iter().filter_map(Weak::upgrade).filter(|family| family.shed()).count();
        let flushed: usize = families.iter().filter_map(Weak::upgrade).map(|family| family.flush()).sum();
        let outcome = if shed + flushed > 0 { attempt() } else { Err(first) };
        if let Err(error) = &outcome
            && !WARNED.swap(true, Relaxed)
        {
            rucx_ucs::warn!("{error}; until then, memory that cannot be pinned is copied");
        }
        outcome
    }
}
