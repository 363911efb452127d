//! Lists of blocks, and regions of memory that something else owns.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Acquire;

use rucx_ucp::{Access, Blocks, Error, MemoryType, Region, RemoteKey, Status, Worker};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, pattern, status};

over_each_transport! {
    blocks_are_scattered_on_both_sides_and_over_regions,
    a_list_of_112_000_blocks_takes_one_operation_for_each,
    a_block_that_cannot_be_moved_is_named_and_none_is_moved,
    a_revoked_block_fails_its_own_list_and_no_other,
    a_list_leaves_the_refusal_of_an_earlier_put_to_the_flush,
    a_dropped_list_goes_on_and_keeps_its_memory_until_it_ends,
    the_failure_of_a_dropped_list_goes_to_the_next_flush,
    each_block_through_a_counted_key_is_counted,
}

over_each_transport! { apart:
    a_forced_close_ends_a_list_and_no_block_lands_later,
    a_forced_close_of_another_endpoint_hides_no_refusal,
    a_list_fails_with_its_peer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Put,
    Get,
}

const WAYS: [Way; 2] = [Way::Put, Way::Get];

fn start(pair: &Pair, way: Way, blocks: Blocks) -> rucx_ucp::Request<rucx_ucp::op::Transfer<Blocks>> {
    if way == Way::Put { pair.to_b.put_blocks(blocks) } else { pair.to_b.get_blocks(blocks) }
}

fn failure(pair: &Pair, way: Way, blocks: Blocks) -> Error {
    pair.finish(start(pair, way, blocks)).unwrap_err().error
}

pub fn ours(pair: &Pair, contents: Vec<u8>) -> Arc<Region> {
    Arc::new(pair.a.context().register(contents, Access::empty()).unwrap())
}

fn keyed(region: Region) -> (Region, RemoteKey) {
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    (region, key)
}

pub fn registered(pair: &Pair, contents: Vec<u8>) -> (Region, RemoteKey) {
    keyed(pair.b.context().register(contents, Access::all()).unwrap())
}

fn allocated(pair: &Pair, contents: Vec<u8>) -> (Region, RemoteKey) {
    let region = pair.b.context().allocate(contents.len(), Access::all()).unwrap();
    region.write(0, &contents).unwrap();
    keyed(region)
}

/// A block of `len` bytes for each key, at the start of its region and one after another in ours.
fn one_in_each(ours: &Arc<impl rucx_ucp::Registered>, keys: &[&RemoteKey], len: usize) -> Blocks {
    let mut blocks = Blocks::new();
    keys.iter().enumerate().for_each(|(index, key)| blocks.push((ours, index * len), (key, 0), len));
    blocks
}

/// Memory that rucx does not own, and its region, which holds one more reference to it.
pub fn foreign(worker: &Worker, contents: Vec<u8>) -> (Arc<[AtomicU8]>, Arc<rucx_ucp::ForeignRegion>) {
    let tensor: Arc<[AtomicU8]> = contents.into_iter().map(AtomicU8::new).collect();
    let (start, len) = (tensor.as_ptr().cast_mut().cast(), tensor.len());
    #[allow(unsafe_code)]
    // SAFETY: the clone keeps the bytes, which are atomics.
    let region = unsafe { worker.context().register_foreign(start, len, Access::all(), tensor.clone()) };
    (tensor, Arc::new(region.unwrap()))
}

pub fn contents(tensor: &[AtomicU8]) -> Vec<u8> {
    tensor.iter().map(|byte| byte.load(Acquire)).collect()
}

fn blocks_are_scattered_on_both_sides_and_over_regions(transport: Transport) {
    const LENS: [usize; 8] = [1, 0, LARGE, 4096, 70_001, 8, 300_000, 33];
    let size = LENS.iter().map(|len| len + 5).sum();
    for way in WAYS {
        // The first list also makes the connection.
        let pair = Pair::new(transport);
        for _ in 0..2 {
            let mut here = [1, 2].map(|seed| pattern(seed, size));
            let mut there = [3, 4, 5].map(|seed| pattern(seed, size));
            let locals = here.clone().map(|bytes| ours(&pair, bytes));
            let (tensor, lent) = foreign(&pair.b, there[2].clone());
            let (first, second) = (registered(&pair, there[0].clone()), allocated(&pair, there[1].clone()));
            let keys = [&first.1, &second.1, &RemoteKey::unpack(&lent.packed_key()).unwrap()];
            let (mut blocks, mut near) = (Blocks::new(), 0);
            for (index, len) in LENS.into_iter().enumerate() {
                let far = size - near - len - 2;
                blocks.push((&locals[index % 2], near), (keys[index % 3], far), len);
                let (here, there) =
                    (&mut here[index % 2][near..][..len], &mut there[index % 3][far..][..len]);
                if way == Way::Put {
                    there.copy_from_slice(here)
                } else {
                    here.copy_from_slice(there)
                }
                near += len + 5;
            }
            assert_eq!(pair.finish(start(&pair, way, blocks)).unwrap().len(), LENS.len());
            assert_same(&contents(&tensor), &there[2]);
            for (region, expected) in
                [&*locals[0], &locals[1], &first.0, &second.0].iter().zip(here.iter().chain(&there))
            {
                assert_same(&region.to_vec().unwrap(), expected);
            }
            assert_eq!(lent.memory_type(), MemoryType::Host);
        }
        assert!(pair.finish(start(&pair, way, Blocks::new())).unwrap().is_empty());
    }
}

fn a_list_of_112_000_blocks_takes_one_operation_for_each(transport: Transport) {
    const COUNT: usize = 112_000;
    const LEN: usize = 64;
    let (pair, original) = (Pair::new(transport), pattern(1, COUNT * LEN));
    let (local, (remote, key)) = (ours(&pair, original.clone()), registered(&pair, vec![0; COUNT * LEN]));
    let mut blocks = Blocks::new();
    (0..COUNT).for_each(|index| blocks.push((&local, index * LEN), (&key, (COUNT - 1 - index) * LEN), LEN));

    let blocks = pair.finish(pair.to_b.put_blocks(blocks)).unwrap();
    assert_same(&remote.to_vec().unwrap(), &original.rchunks(LEN).collect::<Vec<_>>().concat());
    local.write(0, &vec![0; COUNT * LEN]).unwrap();
    pair.finish(pair.to_b.get_blocks(blocks)).unwrap();
    assert_same(&local.to_vec().unwrap(), &original);
    assert_eq!(crate::support::traffic(&pair.to_b).values().sum::<u64>(), 2 * COUNT as u64);
}

fn a_block_that_cannot_be_moved_is_named_and_none_is_moved(transport: Transport) {
    let pair = Pair::new(transport);
    let (local, (remote, key)) = (ours(&pair, vec![1; 100]), registered(&pair, vec![2; 50]));
    let (_closed, no_rights) = keyed(pair.b.context().register(vec![3; 50], Access::empty()).unwrap());
    let faults = [
        (91, &key, 0, Status::OutOfRange, "our own region"),
        (usize::MAX, &key, 0, Status::OutOfRange, "our own region"),
        (0, &key, 41, Status::OutOfRange, "lie outside"),
        (0, &key, usize::MAX, Status::OutOfRange, "lie outside"),
        (0, &no_rights, 0, Status::InvalidParam, "does not let peers"),
    ];
    for (near, bad_key, far, expected, why) in faults {
        for way in WAYS {
            let mut blocks = one_in_each(&local, &[&key, &key], 10);
            blocks.push((&local, near), (bad_key, far), 10);
            blocks.push((&local, 50), (&key, 20), 10);
            let error = failure(&pair, way, blocks);
            assert_eq!(error.status(), expected);
            assert!(error.to_string().starts_with("block 2: ") && error.to_string().contains(why), "{error}");
        }
    }
    pair.finish(pair.to_b.flush()).unwrap();
    assert_eq!((local.to_vec().unwrap(), remote.to_vec().unwrap()), (vec![1; 100], vec![2; 50]));
}

fn a_revoked_block_fails_its_own_list_and_no_other(transport: Transport) {
    let pair = Pair::new(transport);
    for (len, make) in [(8, registered as fn(&_, _) -> _), (LARGE, registered), (8, allocated)] {
        let (local, (_remote, good)) = (ours(&pair, vec![1; 4 * len]), registered(&pair, vec![2; len]));
        let (revoked, stale) = make(&pair, vec![3; len]);
        pair.finish(pair.to_b.get(&stale, 0, vec![0u8; 1])).unwrap();
        drop(revoked);
        for way in WAYS {
            let lists: [&[_]; 4] =
                [&[&good, &good, &stale, &good], &[&good], &[&stale, &stale], &[&good, &good]];
            let requests = lists.map(|keys| start(&pair, way, one_in_each(&local, keys, len)));
            let blamed = requests.map(|request| {
                pair.finish(request)
                    .err()
                    .map(|failed| failed.to_string().split(':').next().unwrap().to_owned())
            });
            assert_eq!(blamed, [Some("block 2".into()), None, Some("block 0".into()), None], "{way:?}");
            pair.finish(pair.to_b.flush()).unwrap();
        }
    }
}

fn a_list_leaves_the_refusal_of_an_earlier_put_to_the_flush(transport: Transport) {
    let pair = Pair::new(transport);
    let (local, (_remote, good)) = (ours(&pair, vec![1; 16]), registered(&pair, vec![2; 8]));
    let (_, stale) = registered(&pair, vec![3; 8]);
    for (key, fails) in [(&good, false), (&stale, true)] {
        drop(pair.to_b.put(&stale, 0, "refused"));
        let list = pair.to_b.put_blocks(one_in_each(&local, &[&good, key], 8));
        assert_eq!(pair.finish(list).is_err(), fails);
        assert_eq!(status(pair.finish(pair.to_b.flush())), Status::InvalidParam);
    }
}

fn a_dropped_list_goes_on_and_keeps_its_memory_until_it_ends(transport: Transport) {
    for way in WAYS {
        let pair = Pair::new(transport);
        let ((tensor, local), (remote, key)) =
            (foreign(&pair.a, pattern(1, LARGE)), registered(&pair, pattern(2, LARGE)));
        let mut request = start(&pair, way, one_in_each(&local, &[&key], LARGE));
        drop(local);
        assert!(!request.is_ready());
        drop(request);
        assert_eq!(Arc::strong_count(&tensor), 2);

        pair.finish(pair.to_b.flush()).unwrap();
        assert_eq!(Arc::strong_count(&tensor), 1);
        let expected = pattern(if way == Way::Put { 1 } else { 2 }, LARGE);
        assert_same(&contents(&tensor), &expected);
        assert_same(&remote.to_vec().unwrap(), &expected);
    }
}

fn the_failure_of_a_dropped_list_goes_to_the_next_flush(transport: Transport) {
    let pair = Pair::new(transport);
    let (local, (_remote, good)) = (ours(&pair, vec![1; 24]), registered(&pair, vec![2; 8]));
    let (_, stale) = registered(&pair, vec![3; 8]);
    for way in WAYS {
        // The second fails before it starts.
        for len in [8, 9] {
            drop(start(&pair, way, one_in_each(&local, &[&good, &stale, &good], len)));
            let error = pair.finish(pair.to_b.flush()).unwrap_err().to_string();
            assert!(error.starts_with(if len == 8 { "block 1: " } else { "block 2: " }), "{error}");
            pair.finish(pair.to_b.flush()).unwrap();
        }
    }
}

fn each_block_through_a_counted_key_is_counted(transport: Transport) {
    let pair = Pair::new(transport);
    for make in [registered, allocated] {
        let (local, (remote, _)) = (ours(&pair, vec![1; 24]), make(&pair, vec![2; 8]));
        let (key, counter) = (RemoteKey::unpack(&remote.counted_key().unwrap()).unwrap(), pair.b.counter());
        counter.watch(&remote, Access::all());
        for way in WAYS {
            pair.finish(start(&pair, way, one_in_each(&local, &[&key; 3], 8))).unwrap();
        }
        pair.settle();
        assert_eq!(counter.successes(), 6);
    }
}

fn a_forced_close_ends_a_list_and_no_block_lands_later(transport: Transport) {
    let pair = Pair::new(transport);
    let (local, (_remote, key)) = (ours(&pair, vec![1; 16 * LARGE]), registered(&pair, vec![2; LARGE]));
    pair.settle();
    let endpoint = pair.a.connect(pair.b.address()).unwrap();
    let request = endpoint.get_blocks(one_in_each(&local, &[&key; 16], LARGE));
    pair.finish(endpoint.abort()).unwrap();
    assert_eq!(status(pair.finish(request)), Status::Canceled);
    let then = local.to_vec().unwrap();
    pair.finish(pair.to_b.get(&key, 0, vec![0u8; 1])).unwrap();
    assert_same(&local.to_vec().unwrap(), &then);
}

fn a_forced_close_of_another_endpoint_hides_no_refusal(transport: Transport) {
    let pair = Pair::new(transport);
    let (local, (_remote, good)) = (ours(&pair, vec![1; 16]), registered(&pair, vec![2; 8]));
    let stale = registered(&pair, vec![2; 8]).1;
    let other = pair.a.connect(pair.b.address()).unwrap();
    pair.settle();
    let refused = pair.to_b.put_blocks(one_in_each(&local, &[&stale; 2], 8));
    let _cancelled = other.put_blocks(one_in_each(&local, &[&good; 2], 8));
    let closed = other.abort();
    assert_eq!(status(pair.finish(refused)), Status::InvalidParam);
    pair.finish(closed).unwrap();
}

fn a_list_fails_with_its_peer(transport: Transport) {
    for way in WAYS {
        let pair = Pair::new(transport);
        let (local, (_remote, key)) = (ours(&pair, vec![1; 16 * LARGE]), registered(&pair, vec![2; LARGE]));
        pair.settle();
        let blocks = one_in_each(&local, &[&key; 16], LARGE);
        let Pair { a: _a, b, to_b, .. } = pair;
        drop(b);
        let request = if way == Way::Put { to_b.put_blocks(blocks) } else { to_b.get_blocks(blocks) };
        let failed = crate::support::finish(request).unwrap_err();
        assert_eq!(failed.error.status(), Status::ConnectionReset);
        assert!(failed.to_string().starts_with("block "), "{failed}");
    }
}
