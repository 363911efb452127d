//! A registry's policy, and the settings behind it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::config::{AnySetting, Auto, Config, Setting, Size, Ternary};
use rucx_ucs::cost::Cost;
use rucx_ucs::rcache::{self, Unmaps};

use super::rights::Key;

static ENABLE: Setting<Ternary> = Setting::new(
    "RCACHE_ENABLE",
    "try",
    "Keep memory registered between uses, and watch for unmaps with userfaultfd. With y, a device is not used \
     where that is refused.",
);
static MAX_SIZE: Setting<Auto<Size>> = Setting::new(
    "RCACHE_MAX_SIZE",
    "auto",
    "Above this many registered bytes, a cache sheds the unused ones. With auto, it is half of the host's memory.",
);
static MAX_REGIONS: Setting<usize> = Setting::new(
    "RCACHE_MAX_REGIONS",
    "inf",
    "Above this many registrations, a cache sheds the unused ones.",
);
static MAX_STALE: Setting<usize> =
    Setting::new("RCACHE_MAX_STALE", "inf", "How many unused registrations a cache keeps.");
static HARD_LIMIT: Setting<usize> =
    Setting::new("RCACHE_HARD_LIMIT", "inf", "A cache refuses to hold more registrations than this.");

/// The settings that [`Policy::from_config`] reads.
pub static SETTINGS: [&dyn AnySetting; 5] = [&ENABLE, &MAX_SIZE, &MAX_REGIONS, &MAX_STALE, &HARD_LIMIT];

/// Who chooses a region's key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyMode {
    /// The library does, and registrations are cached.
    #[default]
    Provider,
    /// The caller does. Registrations are not cached, may start without memory behind them, and can be refreshed.
    Requested,
}

/// A registry's policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// The cache's.
    pub cache: rcache::Config,
    /// Who chooses keys.
    pub keys: KeyMode,
    /// Requested keys must be below this.
    pub key_limit: Key,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy { cache: rcache::Config::default(), keys: KeyMode::Provider, key_limit: Key(192) }
    }
}

impl Policy {
    /// The policy that the `UCX_RCACHE_*` variables ask for.
    pub fn from_config(config: &Config) -> rucx_ucs::Result<Policy> {
        let mut cache = rcache::Config::default();
        match config.get(&ENABLE) {
            Ternary::Yes => {
                rcache::can_watch_unmaps().map_err(|error| error.context("UCX_RCACHE_ENABLE=y"))?
            }
            Ternary::No => cache.unmaps = Unmaps::Unknown,
            _ => {}
        }
        cache.byte_limit =
            config.get(&MAX_SIZE).given().map_or(cache.byte_limit, |size| size.bytes() as usize);
        cache.soft_limit = config.get(&MAX_REGIONS);
        cache.stale_limit = config.get(&MAX_STALE);
        cache.hard_limit = Some(config.get(&HARD_LIMIT)).filter(|limit| *limit != usize::MAX);
        cache
            .validate()
            .map_err(|error| error.context("UCX_RCACHE_HARD_LIMIT and UCX_RCACHE_MAX_REGIONS"))?;
        Ok(Policy { cache, ..Policy::default() })
    }

    /// Whether registering the same memory again can be a hit, or else why not.
    pub fn caches(&self) -> rucx_ucs::Result<()> {
        let keeps = self.keeps();
        match self.cache.unmaps {
            Unmaps::Watched if keeps => rcache::can_watch_unmaps(),
            Unmaps::Reported if keeps => Ok(()),
            Unmaps::Reported if !self.cache.lazy => {
                Err(rucx_ucs::Status::Unsupported.because("a pin lasts only for as long as it is held"))
            }
            _ => Err(rucx_ucs::Status::Unsupported.because("the cache is turned off")),
        }
    }

    /// The same, for a device that is about to carry traffic. If the kernel is in the way, the process is told once
    /// what that costs.
    pub fn caches_or_warns(&self, reg_cost: Cost) -> bool {
        static WARNED: AtomicBool = AtomicBool::new(false);
        let Err(error) = self.caches() else { return true };
        if self.cache.unmaps == Unmaps::Watched && self.keeps() && !WARNED.swap(true, Relaxed) {
            rucx_ucs::warn!(
                "there is no registration cache, so each large RDMA transfer is copied or registers its buffer \
                 anew, which takes {:.0} us for 1 MiB; memory from ucp_mem_map is exempt. The cause: {error}. \
                 UCX_RCACHE_ENABLE=n accepts this without a warning",
                reg_cost.at(1 << 20).as_micros()
            );
        }
        false
    }

    fn keeps(&self) -> bool {
        self.keys == KeyMode::Provider
            && self.cache.lazy
            && self.cache.stale_limit > 0
            && self.cache.byte_limit > 0
    }

    /// When memory is deregistered, in words.
    pub fn deregistration(&self) -> String {
        self.caches().map_or_else(|error| format!("eager: {error}"), |()| "lazy".into())
    }
}
