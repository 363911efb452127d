//! The cache's limits, and the kernel's.

use std::sync::atomic::Ordering::SeqCst;

use rucx_ucs::Status;
use rucx_ucs::config::Config;
use rucx_uct::registration::RegistrationError::*;
use rucx_uct::registration::*;

use crate::fixture::*;

#[test]
fn the_hard_limit_binds_merges_too() {
    let cache = Fixture::with(|policy| (policy.cache.hard_limit, policy.cache.soft_limit) = (Some(2), 2));
    let memory = Memory::new(16 * PAGE);
    let mut regions = cache.open_all(memory.spaced(0..2));
    assert_eq!(cache.register(memory.pages(8..9), RW).unwrap_err(), HardLimit(2));
    assert_eq!(cache.register(memory.pages(0..2), RW).unwrap_err(), HardLimit(2));
    drop(cache.open(memory.pages(0..1)));
    regions.pop();
    assert_eq!(cache.counts(), (1, 1));
    regions.push(cache.open(memory.pages(8..9)));
    assert_eq!(cache.counts(), (2, 0));
}

#[test]
fn the_soft_limit_sheds_only_stale_entries() {
    let (cache, memory) = (Fixture::with(|policy| policy.cache.soft_limit = 4), Memory::new(32 * PAGE));
    let mut regions = cache.open_all(memory.spaced(0..6));
    regions.truncate(4);
    assert_eq!(cache.counts(), (4, 0));
    regions.truncate(1);
    assert_eq!(cache.counts(), (1, 3));
    regions.extend(cache.open_all(memory.spaced(6..8)));
    assert_eq!(cache.counts(), (3, 1));
}

fn configured(settings: &[(&str, &str)]) -> Fixture {
    let mut config = Config::defaults(&SETTINGS);
    settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
    Fixture::with(|policy| *policy = Policy::from_config(&config).unwrap())
}

#[test]
fn by_default_no_count_of_buffers_defeats_the_cache() {
    const BUFFERS: usize = 5000;
    let (cache, memory) = (configured(&[]), Memory::new(BUFFERS * 4 * PAGE));
    (0..3).flat_map(|_| memory.spaced(0..BUFFERS)).for_each(|buffer| drop(cache.open(buffer)));
    assert_eq!(cache.pins(), BUFFERS);
}

#[test]
fn the_limit_in_bytes_sheds_the_oldest_and_spares_what_is_in_use() {
    let (cache, memory) = (configured(&[("UCX_RCACHE_MAX_SIZE", "16K")]), Memory::new(64 * PAGE));
    memory.spaced(0..6).for_each(|buffer| drop(cache.open(buffer)));
    let held: Vec<_> = memory.spaced(0..6).map(|buffer| cache.holds(buffer, RW)).collect();
    assert_eq!(held, [false, false, true, true, true, true]);
    let large = cache.open(memory.pages(32..40));
    assert_eq!((cache.counts(), cache.backend.live_bytes()), ((1, 0), 8 * PAGE));
    drop(large);
    assert_eq!(cache.backend.live_bytes(), 0);
}

#[test]
fn a_hard_limit_alone_bounds_the_stale_entries_too() {
    let (cache, memory) = (configured(&[("UCX_RCACHE_HARD_LIMIT", "3")]), Memory::new(32 * PAGE));
    memory.spaced(0..8).for_each(|buffer| drop(cache.open(buffer)));
    assert_eq!(cache.counts(), (0, 3));
}

#[test]
fn settings_reach_the_policy_unless_they_contradict() {
    let mut config = Config::defaults(&SETTINGS);
    assert_eq!(Policy::from_config(&config), Ok(Policy::default()));
    config.set("UCX_RCACHE_ENABLE", "n").unwrap();
    config.set("UCX_RCACHE_MAX_STALE", "7").unwrap();
    let mut policy = Policy::from_config(&config).unwrap();
    assert_eq!((policy.cache.stale_limit, &*policy.deregistration()), (7, "eager: the cache is turned off"));

    config.set("UCX_RCACHE_HARD_LIMIT", "10").unwrap();
    assert_eq!(Policy::from_config(&config).unwrap().cache.hard_limit, Some(10));
    config.set("UCX_RCACHE_MAX_REGIONS", "11").unwrap();
    assert!(Policy::from_config(&config).unwrap_err().to_string().contains("hard limit (10) is below"));
    (policy.cache.hard_limit, policy.cache.soft_limit) = (Some(10), 11);
    assert!(matches!(Fixture::new().set_policy(policy), Err(BadSettings(_))));
}

#[test]
fn a_refused_pin_flushes_every_sibling_and_is_tried_again() {
    let (cache, memory) = (Fixture::new(), Memory::new(16 * PAGE));
    cache.backend.byte_limit.store(4 * PAGE, SeqCst);
    let sibling = cache.sibling();
    drop(sibling.register(memory.pages(0..3), Access::SEND).unwrap());
    let _held = cache.open(memory.pages(4..7));
    assert_eq!(cache.counts_of(Class::ReadOnly), (0, 0));
    assert_eq!(cache.register(memory.pages(8..10), RW).unwrap_err().status(), Status::NoMemory);
}

#[test]
fn a_union_that_cannot_be_pinned_leaves_the_request_alone() {
    let (cache, memory) = (Fixture::new(), Memory::new(8 * PAGE));
    cache.backend.byte_limit.store(7 * PAGE, SeqCst);
    let regions = cache.open_all([memory.pages(0..4), memory.pages(3..5)]);
    assert_eq!((cache.counts(), cache.backend.live_bytes()), ((2, 0), 6 * PAGE));
    drop(regions);
    assert_eq!(cache.counts(), (0, 1));
}

#[test]
fn a_failed_registration_frees_its_key() {
    let (cache, memory) = (Fixture::with(|policy| policy.keys = KeyMode::Requested), Memory::new(2 * PAGE));
    cache.backend.byte_limit.store(PAGE, SeqCst);
    assert!(matches!(cache.register(memory.0, RW), Err(Refused(_))));
    assert_eq!(cache.open(memory.pages(0..1)).key(), Key(0));
}

#[test]
fn a_registry_in_use_does_not_close() {
    let (Fixture { registry, backend }, memory) = (Fixture::new(), Memory::new(PAGE));
    let region = registry.register(memory.0, RW).unwrap();
    let Err((registry, error)) = registry.close() else { panic!("closed with a region open") };
    assert_eq!(error, Busy(1));
    drop(region);
    assert!(registry.close().is_ok());
    assert_eq!(backend.live_bytes(), 0);
}

#[test]
fn a_refused_pin_flushes_other_devices_too() {
    let (refused, other, memory) = (Fixture::new(), Fixture::new(), Memory::new(PAGE));
    drop(other.open(memory.0));
    assert_eq!(other.counts(), (0, 1));
    refused.backend.byte_limit.store(0, SeqCst);
    assert!(refused.register(memory.0, RW).is_err());
    assert_eq!(other.counts(), (0, 0));
}
