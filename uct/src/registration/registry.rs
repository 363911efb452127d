//! Registers memory with one device.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use rucx_ucs::config::Value;
use rucx_ucs::rcache::{Cache, Class, Counters, EntryInfo, Extent, Unmaps};
use rucx_ucs::tree::Dir;

use super::attributes::Attributes;
use super::error::RegistrationError;
use super::family::{Family, Holder};
use super::history::History;
use super::pinner::{CacheBackend, Pinner};
use super::policy::{KeyMode, Policy};
use super::region::{Backing, Region};
use super::requested::Pieces;
use super::rights::{Access, Key};

/// Registers memory with one device, through a cache. It can be shared between threads.
pub struct Registry {
    family: Arc<Family>,
    /// Made by the first registration, so that an unused device starts no thread.
    active: OnceLock<(Policy, Arc<Cache<CacheBackend>>)>,
    history: Box<History>,
}

impl Registry {
    /// A registry with the default [`Policy`].
    pub fn new(pinner: Arc<dyn Pinner>) -> Registry {
        Registry {
            family: Family::new(pinner),
            active: OnceLock::new(),
            history: Box::new(History::new(Instant::now())),
        }
    }

    /// A registry with the same device, policy and keys but a cache of its own, so that the two never contend on a hit.
    pub fn sibling(&self) -> Registry {
        Registry {
            family: self.family.clone(),
            active: OnceLock::new(),
            history: Box::new(History::new(Instant::now())),
        }
    }

    /// The device, for a registry with another [`Policy`].
    pub fn pinner(&self) -> Arc<dyn Pinner> {
        self.family.pinner.clone()
    }

    /// The policy. After the first registration it is the one in force, which is not lazy if unmaps cannot be watched.
    pub fn policy(&self) -> Policy {
        self.active.get().map_or_else(|| self.family.members.lock().policy, |(policy, _)| *policy)
    }

    /// Changes the policy, until this registry or a sibling has registered something.
    pub fn set_policy(&self, policy: Policy) -> Result<(), RegistrationError> {
        policy.cache.validate().map_err(RegistrationError::BadSettings)?;
        let mut members = self.family.members.lock();
        if members.frozen {
            return Err(RegistrationError::Frozen);
        }
        members.policy = policy;
        Ok(())
    }

    /// Has `holder` make room whenever any device of the process refuses a registration for want of memory.
    pub fn add_holder(&self, holder: Weak<dyn Holder>) {
        let mut members = self.family.members.lock();
        members.holders.retain(|holder| holder.strong_count() > 0);
        members.holders.push(holder);
    }

    /// Registers one buffer.
    #[inline]
    pub fn register(&self, buffer: Extent, access: Access) -> Result<Region, RegistrationError> {
        self.register_vector(&[buffer], access)
    }

    /// Registers a list of at most [`MAX_BUFFERS`](super::MAX_BUFFERS) buffers.
    #[inline]
    pub fn register_vector(&self, buffers: &[Extent], access: Access) -> Result<Region, RegistrationError> {
        self.register_with(&Attributes::new(buffers, access))
    }

    /// Registers as `attributes` say.
    #[inline]
    pub fn register_with(&self, attributes: &Attributes) -> Result<Region, RegistrationError> {
        let (extent, access) = (attributes.validate()?, attributes.access);
        let (policy, cache) = match self.active.get() {
            Some(active) => active,
            None => self.activate()?,
        };
        let backing = match policy.keys {
            KeyMode::Provider => {
                let acquire = || match attributes.unshared {
                    true => cache.acquire_unshared(extent, access.class()),
                    false => cache.acquire(extent, access.class()),
                };
                let lease =
                    acquire().or_else(|refusal| self.family.retry(refusal.into(), || Ok(acquire()?)))?;
                if !attributes.unshared {
                    self.history.note(extent, lease.lookup(), Instant::now());
                }
                Backing::Leased(lease)
            }
            KeyMode::Requested => {
                self.claim(attributes.requested_key, policy.key_limit, extent, access.class())?
            }
        };
        Ok(Region { extent, access, backing })
    }

    #[cold]
    fn claim(
        &self,
        key: Key,
        limit: Key,
        extent: Extent,
        class: Class,
    ) -> Result<Backing, RegistrationError> {
        match extent.pages() {
            None => Err(RegistrationError::AddressOverflow),
            _ if key >= limit => Err(RegistrationError::KeyRejected { key, limit }),
            _ if !self.family.epoch.is_current() => Err(RegistrationError::Inherited),
            _ => Ok(Backing::Requested(Box::new(Pieces::open(&self.family, key, extent, class)?))),
        }
    }

    #[cold]
    fn activate(&self) -> Result<&(Policy, Arc<Cache<CacheBackend>>), RegistrationError> {
        if !self.family.epoch.is_current() {
            return Err(RegistrationError::Inherited);
        }
        let mut members = self.family.members.lock();
        let backend = CacheBackend(self.family.pinner.clone());
        let cache =
            Arc::new(Cache::new(backend, members.policy.cache).map_err(RegistrationError::BadSettings)?);
        members.frozen = true;
        members.caches.retain(|cache| cache.strong_count() > 0);
        members.caches.push(Arc::downgrade(&cache));
        Ok(self.active.get_or_init(|| (Policy { cache: cache.config(), ..members.policy }, cache)))
    }

    /// Whether this registry has lately found that it cannot cache a registration of `extent`, or can cache none.
    #[inline]
    pub fn is_uncacheable(&self, extent: Extent) -> bool {
        self.active.get().is_some_and(|(policy, _)| {
            policy.cache.unmaps == Unmaps::Unknown || self.history.is_uncacheable(extent, Instant::now)
        })
    }

    /// Whether registering `extent` with these rights is likely to be a hit. It makes no system call.
    #[inline]
    pub fn holds(&self, extent: Extent, access: Access) -> bool {
        self.active.get().is_some_and(|(_, cache)| cache.holds(extent, access.class()))
    }

    /// The recent share of this registry's own registrations that missed the cache. It starts at 1/16, and goes
    /// back there within seconds of the last registration.
    pub fn miss_rate(&self) -> f64 {
        self.history.miss_rate(Instant::now())
    }

    /// Drops what this registry and its siblings have cached of `extent`. Open regions keep their pins.
    pub fn forget(&self, extent: Extent) {
        self.family.caches().iter().for_each(|cache| cache.invalidate(extent));
    }

    /// Unpins the stale entries of this registry and its siblings, and says how many there were.
    pub fn flush(&self) -> usize {
        self.family.flush()
    }

    /// The counters of one class, summed over this registry and its siblings.
    pub fn counters(&self, class: Class) -> Counters {
        self.family.caches().iter().fold(Counters::default(), |sum, cache| sum + cache.counters(class))
    }

    /// The cache entries of this registry and its siblings.
    pub fn entries(&self) -> Vec<EntryInfo> {
        self.family.caches().iter().flat_map(|cache| cache.entries()).collect()
    }

    /// Writes the policy, counters and entries of this registry and its siblings under `cache/`.
    pub fn describe(&self, dir: &mut Dir) {
        dir.dir("cache", |dir| {
            let (config, [read_only, read_write]) =
                (self.policy().cache, Class::ALL.map(|class| self.counters(class)));
            let all = read_only + read_write;
            dir.file_with("mode", || self.family.members.lock().policy.deregistration());
            dir.file("limits/soft", config.soft_limit.print());
            dir.file("limits/stale", config.stale_limit.print());
            dir.file("limits/bytes", config.byte_limit.print());
            dir.file("limits/hard", config.hard_limit.unwrap_or(usize::MAX).print());
            for (name, counters) in [("read_only", read_only), ("read_write", read_write)] {
                dir.file(&format!("{name}/in_use"), counters.in_use);
                dir.file(&format!("{name}/stale"), counters.stale);
            }
            dir.file("regions", all.in_use + all.stale);
            dir.file("bytes", all.pinned_bytes);
            dir.file("hits", all.hits);
            dir.file("misses", all.misses);
            dir.file("uncached", all.uncached);
            dir.file("merges", all.merges);
            dir.file("evictions", all.evictions);
            dir.file("invalidations", all.invalidations);
            dir.file("refusals", all.refusals);
            dir.file_with("entries", || {
                self.entries().iter().map(|entry| format!("{entry}\n")).collect::<String>()
            });
        });
    }

    /// Unpins everything, or gives the registry back if entries of its cache are in use.
    ///
    /// Dropping a registry is always allowed: open regions then keep their pins and their device.
    pub fn close(self) -> Result<(), (Registry, RegistrationError)> {
        let in_use = |(_, cache): &(_, Arc<Cache<_>>)| {
            Class::ALL.map(|class| cache.counters(class).in_use).iter().sum()
        };
        match self.active.get().map_or(0, in_use) {
            0 => Ok(()),
            count => Err((self, RegistrationError::Busy(count))),
        }
    }
}
