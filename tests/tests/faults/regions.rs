//! One-sided operations that must fail and touch nothing, whatever the initiator believes, and what freed regions
//! leave behind.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rucx_ucp::{Access, Atomic, Endpoint, Error, Region, RemoteKey, Status};
use rustix::process::Resource;

use crate::bad_bytes::reseal;
use crate::confine::limit;
use crate::over_each_transport;
use crate::process::{Holdings, Peer, alone, heap_in_use, memory};
use crate::support::child::Line;
use crate::support::{Pair, Transport, assert_same, finish, pattern, status};
use crate::talk::{hear_key, meet, worker, worker_with};
use crate::timed::Pace;

over_each_transport! { and_verbs:
    access_outside_a_region_or_without_the_right_fails,
    a_word_across_the_edge_can_only_be_read,
    a_stale_key_fails,
    the_target_does_not_believe_a_forged_key,
}

const LEN: usize = 4096;

#[derive(Clone, Copy, Debug)]
enum Way {
    Put,
    Get,
    FetchAtomic,
    PostAtomic,
}

const WAYS: [Way; 4] = [Way::Put, Way::Get, Way::FetchAtomic, Way::PostAtomic];

/// How an operation on the 8 bytes at `offset` ends.
fn attempt(way: Way, endpoint: &Endpoint, key: &RemoteKey, offset: usize) -> Result<(), Error> {
    let flushed = |started: Result<(), Error>| started.and_then(|()| finish(endpoint.flush()));
    match way {
        Way::Put => flushed(finish(endpoint.put(key, offset, vec![1u8; 8])).map(drop).map_err(Error::from)),
        Way::Get => finish(endpoint.get(key, offset, vec![7u8; 8]))
            .map(drop)
            .inspect_err(|failed| assert_eq!(failed.buffer, [7; 8]))
            .map_err(Error::from),
        Way::FetchAtomic => finish(endpoint.fetch_atomic(key, offset, Atomic::Swap(1u64))).map(drop),
        Way::PostAtomic => flushed(finish(endpoint.post_atomic(key, offset, Atomic::Add(1u64)))),
    }
}

fn attempts(endpoint: &Endpoint, key: &RemoteKey, offset: usize) -> [Result<(), Error>; 4] {
    WAYS.map(|way| attempt(way, endpoint, key, offset))
}

/// The owner of some regions, as their initiator sees it.
struct Owner {
    transport: Transport,
    endpoint: Endpoint,
}

impl Owner {
    fn start(transport: Transport, part: impl FnOnce(&Line, Endpoint)) -> (Peer, Owner) {
        let (peer, endpoint) = meet(&worker(transport), transport, part);
        (peer, Owner { transport, endpoint })
    }

    /// Checks that the owner refuses these operations, which the initiator believes to be sound. Its device
    /// has a status of its own for that.
    #[track_caller]
    fn refuses(&mut self, ways: &[Way], key: &RemoteKey, offset: usize, expected: Status) {
        for &way in ways {
            let refusal = status(attempt(way, &self.endpoint, key, offset));
            if self.transport != Transport::Verbs || refusal != Status::InvalidAddr {
                assert_eq!(refusal, expected, "{way:?}");
            }
        }
    }
}

/// A region that rucx allocates, and one that it is given.
fn both_kinds(endpoint: &Endpoint, access: Access) -> [Region; 2] {
    let context = endpoint.worker().context();
    let allocated = context.allocate(LEN, access).unwrap();
    allocated.write(0, &pattern(1, LEN)).unwrap();
    [allocated, context.register(pattern(1, LEN), access).unwrap()]
}

/// Runs `attempt` on the packed key of each kind of region, and checks that neither has changed.
fn untouched_by(transport: Transport, access: Access, attempt: impl Fn(&mut Owner, Vec<u8>)) {
    let (peer, mut owner) = Owner::start(transport, |line, endpoint| {
        let regions = both_kinds(&endpoint, access);
        regions.iter().for_each(|region| line.tell(&region.packed_key()));
        line.hear();
        regions.iter().for_each(|region| assert_same(&region.to_vec().unwrap(), &pattern(1, LEN)));
    });
    (0..2).for_each(|_| attempt(&mut owner, peer.line.hear()));
    peer.line.tell(b"");
    peer.succeeds();
}

fn access_outside_a_region_or_without_the_right_fails(transport: Transport) {
    untouched_by(transport, Access::all(), |Owner { endpoint, .. }, key| {
        let key = RemoteKey::unpack(&key).unwrap();
        for offset in [LEN, LEN + 4096, 1 << 40] {
            assert_eq!(attempts(endpoint, &key, offset).map(status), [Status::OutOfRange; 4]);
        }
        for offset in [LEN - 7, 8usize.wrapping_neg()] {
            assert!(attempts(endpoint, &key, offset).iter().all(Result::is_err));
        }
    });
    untouched_by(transport, Access::REMOTE_READ, |Owner { endpoint, .. }, key| {
        let ended = attempts(endpoint, &RemoteKey::unpack(&key).unwrap(), 0);
        assert_eq!(ended.map(|result| result.is_ok()), [false, true, false, false]);
    });
    untouched_by(transport, Access::empty(), |Owner { endpoint, .. }, key| {
        assert_eq!(
            attempts(endpoint, &RemoteKey::unpack(&key).unwrap(), 0).map(status),
            [Status::InvalidParam; 4]
        );
    });
}

/// Open MPI adds zero to the aligned word around its target, which a region may hold only in part.
fn a_word_across_the_edge_can_only_be_read(transport: Transport) {
    let modes = if transport == Transport::Verbs { ["cpu", "device"].as_slice() } else { &["cpu"] };
    for mode in modes {
        let worker = || worker_with(transport, &[("ATOMIC_MODE", mode)]);
        let peer = Peer::start(|line| {
            let endpoint = line.connect(&worker());
            // What lies beyond the region's three bytes is not zero.
            let mut memory = vec![0xff_u8; 16];
            memory.truncate(3);
            let region = endpoint.worker().context().register(memory, Access::all()).unwrap();
            line.tell(&region.packed_key());
            line.hear();
            assert_eq!(region.to_vec().unwrap(), [0xff; 3]);
        });
        let (endpoint, key) = (peer.line.connect(&worker()), hear_key(&peer.line));
        let add = |offset, value: u64| finish(endpoint.fetch_atomic(&key, offset, Atomic::Add(value)));
        assert_eq!(add(0, 0).unwrap().to_ne_bytes(), [0xff, 0xff, 0xff, 0, 0, 0, 0, 0], "{mode}");
        let narrow = finish(endpoint.fetch_atomic(&key, 0, Atomic::Add(0u32))).unwrap();
        assert_eq!(narrow.to_ne_bytes(), [0xff, 0xff, 0xff, 0], "{mode}");
        assert_eq!([add(0, 1), add(8, 0)].map(status), [Status::OutOfRange; 2]);
        peer.line.tell(b"");
        peer.succeeds();
    }
}

// After a key's envelope come the context, the region, the start and the length, of eight bytes each, and the rights.
const REGION_AT: usize = 18;
const LENGTH_AT: usize = 34;
const RIGHTS_AT: usize = 42;

/// A counter, a clock or an address would leave some bit of the name the same in all.
#[test]
fn one_key_does_not_give_away_the_next() {
    let context = Transport::Tcp.context();
    let name = |_| {
        let key = context.allocate(8, Access::all()).unwrap().packed_key();
        u64::from_le_bytes(*key[REGION_AT..].first_chunk().unwrap())
    };
    let (any, all) = (0..64).map(name).fold((0, !0), |(any, all), name| (any | name, all & name));
    assert_eq!((any, all), (!0, 0));
}

fn a_stale_key_fails(transport: Transport) {
    let (peer, mut owner) = Owner::start(transport, |line, endpoint| {
        let regions = both_kinds(&endpoint, Access::all());
        regions.iter().for_each(|region| line.tell(&region.packed_key()));
        line.hear();
        drop(regions);
        // These are likely to lie where the others did.
        let successors = both_kinds(&endpoint, Access::all());
        line.tell(b"");
        line.hear();
        successors.iter().for_each(|region| assert_same(&region.to_vec().unwrap(), &pattern(1, LEN)));
    });
    let used = hear_key(&peer.line);
    let packed = peer.line.hear();
    let keys = [used, RemoteKey::unpack(&packed).unwrap()];
    assert!(keys.iter().flat_map(|key| attempts(&owner.endpoint, key, 0)).all(|result| result.is_ok()));
    peer.line.tell(b"");
    peer.line.hear();
    keys.iter().for_each(|key| owner.refuses(&WAYS, key, 0, Status::InvalidParam));
    peer.line.tell(b"");
    peer.succeeds();
}

/// Keys with a correct checksum that claim more bytes, more rights or another region.
fn the_target_does_not_believe_a_forged_key(transport: Transport) {
    let forge = |key: &[u8], at: usize, change: fn(u8) -> u8| {
        let mut forged = key.to_vec();
        forged[at] = change(forged[at]);
        RemoteKey::unpack(&reseal(forged)).unwrap()
    };
    let is_mapped = |key: &[u8]| key.windows(3).any(|name| name == b"shm");
    // A device checks whole pages, and goes by its own key rather than by the region's name.
    let is_device = transport == Transport::Verbs;
    untouched_by(transport, Access::all(), |owner, key| {
        let longer = forge(&key, LENGTH_AT + 1, |length| 2 * length);
        assert_eq!(longer.len(), 2 * LEN);
        let next_page = longer.address().0.wrapping_neg() as usize % LEN + LEN;
        owner.refuses(&WAYS, &longer, if is_device { next_page } else { LEN }, Status::OutOfRange);
    });
    // A peer that maps the memory is trusted with it.
    untouched_by(transport, Access::empty(), |owner, key| {
        if !is_mapped(&key) {
            owner.refuses(&WAYS, &forge(&key, RIGHTS_AT, |_| 3), 0, Status::InvalidParam);
        }
    });
    untouched_by(transport, Access::REMOTE_READ, |owner, key| {
        if !is_mapped(&key) {
            let writes = [Way::Put, Way::FetchAtomic, Way::PostAtomic];
            owner.refuses(&writes, &forge(&key, RIGHTS_AT, |_| 3), 0, Status::InvalidParam);
        }
    });
    untouched_by(transport, Access::all(), |owner, key| {
        if !is_mapped(&key) {
            let ways = if is_device { [Way::FetchAtomic, Way::PostAtomic].as_slice() } else { &WAYS };
            owner.refuses(ways, &forge(&key, REGION_AT, |id| id ^ 1), 0, Status::InvalidParam);
        }
    });
}

const MIB: usize = 1 << 20;

/// The memory that this process's shared heaps have, whoever brought it in.
fn shared_heap_bytes() -> usize {
    let is_heap = |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("rucx-heap"));
    let heaps = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).filter(is_heap);
    heaps.map(|path| fs::metadata(path).unwrap().blocks() as usize * 512).sum()
}

/// A region of `len` bytes at `pair.b`, and its key.
fn allocated(pair: &Pair, len: usize) -> (Region, RemoteKey) {
    let region = pair.b.context().allocate(len, Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    (region, key)
}

fn connected() -> Pair {
    let pair = Pair::new(Transport::Shm);
    pair.settle();
    pair
}

/// Each region is mapped by a peer, which lets go of it only after its owner has.
fn cycles_leave_nothing(cycles: usize) -> Pace {
    limit(Resource::Fsize, 64 * MIB);
    let (pair, mut pace) = (connected(), Pace::of(cycles));
    let cycle = |number: usize| {
        let (region, key) = allocated(&pair, MIB + number % 5 * 3 * MIB);
        let mapping = pair.to_b.map(&key).unwrap();
        let found = [&*region, &*mapping].map(|memory| memory.word(8).unwrap().swap(1, SeqCst));
        assert_eq!(found, [0, 1]);
        drop(region);
        mapping.write(8, b"late").unwrap();
    };
    (0..10).for_each(cycle);
    let (before, heap) = ((Holdings::now(), shared_heap_bytes()), heap_in_use());
    limit(Resource::As, memory("VmSize") + 64 * MIB);
    pace.run(cycles, cycle);
    assert_eq!((Holdings::now(), shared_heap_bytes()), before);
    assert!(heap_in_use() < heap + (64 << 10));
    pace
}

#[test]
fn allocating_and_freeing_leaves_nothing() {
    alone(|| drop(cycles_leave_nothing(500)));
}

#[test]
#[ignore = "takes minutes"]
fn large_number_of_allocations_leave_the_process_level() {
    alone(|| cycles_leave_nothing(1_000_000).check_level("allocating and freeing"));
}

#[test]
fn a_peer_that_locks_its_memory_brings_in_no_other_region() {
    alone(|| {
        let pair = connected();
        let ((_untouched, _), (_region, key)) = (allocated(&pair, 64 * MIB), allocated(&pair, LEN));
        // Only the heaps' tables, since an ordinary user may not lock much.
        for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
            lock_if_table(line);
        }
        pair.to_b.map(&key).unwrap();
        assert!(shared_heap_bytes() < 4 * MIB);
    });
}

#[allow(unsafe_code)]
fn lock_if_table(mapping: &str) {
    let fields: Vec<_> = mapping.split([' ', '-']).collect();
    if mapping.contains("rucx-heap") && mapping.contains(" 00000000 ") {
        let [start, end] = [0, 1].map(|field| usize::from_str_radix(fields[field], 16).unwrap());
        // SAFETY: it is mapped, and locking changes no byte.
        unsafe { rustix::mm::mlock(start as *mut _, end - start) }.unwrap();
    }
}

#[test]
fn a_late_access_reaches_no_other_region_and_its_pages_are_freed() {
    alone(|| {
        let pair = connected();
        let (region, key) = allocated(&pair, 4 * MIB);
        let (mapping, late) = (pair.to_b.map(&key).unwrap(), vec![1; 4 * MIB]);
        drop(region);
        let (successor, _) = allocated(&pair, 4 * MIB);
        mapping.write(0, &late).unwrap();
        assert!(shared_heap_bytes() >= 4 * MIB);
        assert_eq!(status(attempt(Way::Get, &pair.to_b, &key, 0)), Status::InvalidParam);
        assert!(shared_heap_bytes() < MIB, "finding the key stale freed nothing");
        mapping.write(0, &late).unwrap();
        assert_same(&successor.to_vec().unwrap(), &vec![0; 4 * MIB]);
        drop((successor, mapping, key));
        assert!(shared_heap_bytes() < MIB, "dropping the key freed nothing");
    });
}

#[test]
fn a_forked_child_reaches_no_later_region() {
    alone(|| {
        let pair = connected();
        let (region, key) = allocated(&pair, LEN);
        let mapping = pair.to_b.map(&key).unwrap();
        let child = Peer::start(|line| {
            line.hear();
            [&*region, &*mapping].iter().for_each(|memory| memory.write(0, b"late").unwrap());
        });
        drop((mapping, key, region));
        let (successor, _) = allocated(&pair, LEN);
        child.line.tell(b"");
        child.succeeds();
        assert_same(&successor.to_vec().unwrap(), &[0; LEN]);
    });
}

#[test]
fn past_the_limit_on_file_size_regions_are_reached_by_messages() {
    alone(|| {
        limit(Resource::Fsize, 64 * MIB);
        let pair = connected();
        let (region, key) = allocated(&pair, 64 * MIB);
        pair.finish(pair.to_b.put(&key, 0, "far")).unwrap();
        pair.finish(pair.to_b.flush()).unwrap();
        let mut put = [0; 3];
        region.read(0, &mut put).unwrap();
        assert_eq!((&put, status(pair.to_b.map(&key))), (b"far", Status::Unreachable));
    });
}

#[test]
fn unmapping_does_not_wait_for_a_peer_that_is_stopped_in_a_put() {
    const LONG: usize = 4 << 20;
    const ROUNDS: usize = 20;
    alone(|| {
        let ours = worker(Transport::Cma);
        let (peer, _endpoint) = meet(&ours, Transport::Cma, |line, endpoint| {
            let data = Arc::new(vec![1u8; LONG]);
            for _ in 0..ROUNDS {
                let key = hear_key(line);
                let put = || {
                    finish(endpoint.put(&key, 0, data.clone()))
                        .map_err(Error::from)
                        .and_then(|_| finish(endpoint.flush()))
                };
                put().unwrap();
                assert!(crate::support::traffic(&endpoint).contains_key("cma"));
                line.tell(b"");
                assert_eq!(
                    std::iter::repeat_with(put).find_map(Result::err).unwrap().status(),
                    Status::InvalidParam
                );
                line.tell(b"");
            }
        });
        for round in 0..ROUNDS as u64 {
            let region = ours.context().register(vec![0u8; LONG], Access::all()).unwrap();
            peer.line.tell(&region.packed_key());
            peer.line.hear();
            std::thread::sleep(Duration::from_micros(100 * round));
            peer.stop();
            let mut bytes = region.into_vec().unwrap();
            bytes.fill(0);
            peer.resume();
            peer.line.hear();
            assert!(!bytes.contains(&1), "it wrote after the unmapping");
        }
        peer.succeeds();
    });
}
