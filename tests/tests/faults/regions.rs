//! One-sided operations that must fail and touch nothing, whatever the initiator believes.

use rucx_ucp::{Access, Address, Atomic, Endpoint, Error, Region, RemoteKey, Status};

use crate::bad_bytes::reseal;
use crate::over_each_transport;
use crate::process::Peer;
use crate::support::child::Line;
use crate::support::{Transport, assert_same, finish, pattern, status};
use crate::talk::{failure, hear_key, meet, worker, worker_with};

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
    address: Address,
}

impl Owner {
    fn start(transport: Transport, part: impl FnOnce(&Line, Endpoint)) -> (Peer, Owner) {
        let (peer, endpoint) = meet(&worker(transport), transport, |line, endpoint| {
            line.tell(&endpoint.worker().address().to_bytes());
            part(line, endpoint);
        });
        let address = Address::from_bytes(&peer.line.hear()).unwrap();
        (peer, Owner { transport, endpoint, address })
    }

    /// Checks that the owner refuses these operations, which the initiator believes to be sound. Its device
    /// refuses by ending the connection, and a new one can then be made.
    #[track_caller]
    fn refuses(&mut self, ways: &[Way], key: &RemoteKey, offset: usize, expected: Status) {
        for &way in ways {
            let refusal = status(attempt(way, &self.endpoint, key, offset));
            if self.transport == Transport::Verbs && refusal == Status::InvalidAddr {
                failure(&self.endpoint);
                self.endpoint = self.endpoint.worker().connect(&self.address).unwrap();
                finish(self.endpoint.flush()).unwrap();
            } else {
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

/// A counter, a clock or an address would leave some bit of the name the same in all.
#[test]
fn one_key_does_not_give_away_the_next() {
    let context = Transport::Tcp.context();
    let name = |_| {
        let key = context.allocate(8, Access::all()).unwrap().packed_key();
        let field = key[10..].split_inclusive(|byte| *byte < 0x80).nth(1).unwrap();
        field.iter().rev().fold(0, |name, byte| name << 7 | u64::from(byte & 0x7f))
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
    // After the envelope come the context, the region, the start, the length and the rights, seven bits to a byte.
    let forge = |key: &[u8], field: usize, change: fn(u8) -> u8| {
        let mut ends = (10..key.len()).filter(|at| key[*at] < 0x80);
        let (mut forged, at) = (key.to_vec(), ends.nth(field).unwrap() - usize::from(field == 1));
        forged[at] = change(forged[at]);
        RemoteKey::unpack(&reseal(forged)).unwrap()
    };
    let is_mapped = |key: &[u8]| key.windows(3).any(|name| name == b"shm");
    // A device checks whole pages, and goes by its own key rather than by the region's name.
    let is_device = transport == Transport::Verbs;
    untouched_by(transport, Access::all(), |owner, key| {
        let longer = forge(&key, 3, |length| 2 * length);
        let next_page = longer.address().0.wrapping_neg() as usize % LEN + LEN;
        owner.refuses(&WAYS, &longer, if is_device { next_page } else { LEN }, Status::OutOfRange);
    });
    // A peer that maps the memory is trusted with it.
    untouched_by(transport, Access::empty(), |owner, key| {
        if !is_mapped(&key) {
            owner.refuses(&WAYS, &forge(&key, 4, |_| 3), 0, Status::InvalidParam);
        }
    });
    untouched_by(transport, Access::REMOTE_READ, |owner, key| {
        if !is_mapped(&key) {
            let writes = [Way::Put, Way::FetchAtomic, Way::PostAtomic];
            owner.refuses(&writes, &forge(&key, 4, |_| 3), 0, Status::InvalidParam);
        }
    });
    untouched_by(transport, Access::all(), |owner, key| {
        if !is_mapped(&key) {
            let ways = if is_device { [Way::FetchAtomic, Way::PostAtomic].as_slice() } else { &WAYS };
            owner.refuses(ways, &forge(&key, 1, |id| id ^ 1), 0, Status::InvalidParam);
        }
    });
}
