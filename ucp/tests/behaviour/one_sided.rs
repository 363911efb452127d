//! Put, get and atomics: their effects, their order, and what they are refused.

use std::sync::atomic::Ordering::SeqCst;

use rucx_ucp::{Access, Atomic, Region, RemoteKey, Result, Status, Word};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, pattern, status};

over_each_transport! {
    put_and_get_move_every_size,
    each_atomic_does_what_it_says,
    queued_gets_keep_their_places_among_puts_and_stale_keys,
    a_fence_orders_puts_across_protocols,
    nothing_outside_the_region_is_touched,
    rights_are_enforced,
    a_revoked_key_is_refused,
    a_misaligned_atomic_is_refused,
    only_allocated_memory_on_this_host_can_be_mapped,
}

/// An allocated and a registered region of `b`'s, each holding `contents`.
fn regions(pair: &Pair, contents: &[u8], access: Access) -> [(Region, RemoteKey); 2] {
    let allocated = pair.b.context().allocate(contents.len(), access).unwrap();
    allocated.write(0, contents).unwrap();
    [allocated, pair.b.context().register(contents.to_vec(), access).unwrap()].map(|region| {
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        (region, key)
    })
}

/// A put is refused either at once or at the next flush.
fn put(pair: &Pair, key: &RemoteKey, offset: usize, data: Vec<u8>) -> Result<()> {
    let put = pair.finish(pair.to_b.put(key, offset, data));
    let flushed = pair.finish(pair.to_b.flush());
    put?;
    flushed
}

fn get(pair: &Pair, key: &RemoteKey, offset: usize, len: usize) -> Result<Vec<u8>> {
    Ok(pair.finish(pair.to_b.get(key, offset, vec![0; len]))?)
}

fn fetch<W: Word>(pair: &Pair, key: &RemoteKey, offset: usize, atomic: Atomic<W>) -> Result<W> {
    pair.finish(pair.to_b.fetch_atomic(key, offset, atomic))
}

fn post<W: Word>(pair: &Pair, key: &RemoteKey, offset: usize, atomic: Atomic<W>) -> Result<()> {
    let posted = pair.finish(pair.to_b.post_atomic(key, offset, atomic));
    posted.and(pair.finish(pair.a.flush()))
}

fn put_and_get_move_every_size(transport: Transport) {
    let pair = Pair::new(transport);
    for size in pair.sizes() {
        for (region, key) in regions(&pair, &pattern(1, size + 10), Access::all()) {
            let mut expected = pattern(1, size + 10);
            assert_same(&get(&pair, &key, 10, size).unwrap(), &expected[10..]);
            put(&pair, &key, 3, pattern(2, size)).unwrap();
            expected[3..][..size].copy_from_slice(&pattern(2, size));
            assert_same(&region.into_vec().unwrap(), &expected);
        }
    }
}

/// They are many windows' worth, so most are asked for together with others.
fn queued_gets_keep_their_places_among_puts_and_stale_keys(transport: Transport) {
    let (pair, mut random, mut contents) =
        (Pair::new(transport), fastrand::Rng::with_seed(1), pattern(1, LARGE));
    let [_, (_region, key)] = regions(&pair, &contents, Access::all());
    let [_, (_, stale)] = regions(&pair, &contents, Access::all());
    let (mut gets, mut puts) = (Vec::new(), Vec::new());
    for step in 0..3000 {
        let len = random.usize(1..=[8, 4096, 4096, 40_000][step % 4]);
        let offset = random.usize(..100_000);
        let place = &mut contents[offset..][..len];
        match random.u8(..50) {
            0 => {
                place.copy_from_slice(&pattern(step as u64, len));
                puts.push(pair.to_b.put(&key, offset, place.to_vec()));
            }
            1 => gets.extend((0..3).map(|_| (pair.to_b.get(&stale, offset, vec![0; len]), None))),
            _ => gets.push((pair.to_b.get(&key, offset, vec![0; len]), Some(place.to_vec()))),
        }
    }
    for (get, expected) in gets {
        match expected {
            Some(expected) => assert_same(&pair.finish(get).unwrap(), &expected),
            None => assert_eq!(status(pair.finish(get)), Status::InvalidParam),
        }
    }
    puts.into_iter().for_each(|put| drop(pair.finish(put).unwrap()));
}

fn each_atomic_does_what_it_says(transport: Transport) {
    macro_rules! check {
        ($pair:ident, $word:ty, $offset:literal) => {
            let top = <$word>::MAX;
            let steps: [(Atomic<$word>, $word); 7] = [
                (Atomic::Swap(top - 1), top - 1),
                (Atomic::Add(14), 0b1100),
                (Atomic::And(0b0110), 0b0100),
                (Atomic::Or(0b0101), 0b0101),
                (Atomic::Xor(top), top - 0b0101),
                (Atomic::CompareSwap { expected: 1, new: 2 }, top - 0b0101),
                (Atomic::CompareSwap { expected: top - 0b0101, new: 0 }, 0),
            ];
            for (region, key) in regions(&$pair, &[0; 24], Access::all()) {
                let mut before = 0;
                for (index, &(atomic, after)) in steps.iter().chain(&steps).enumerate() {
                    match index < steps.len() {
                        true => {
                            assert_eq!(fetch(&$pair, &key, $offset, atomic).unwrap(), before, "{atomic:?}")
                        }
                        false => post(&$pair, &key, $offset, atomic).unwrap(),
                    }
                    let mut expected = [0; 24];
                    expected[$offset..][..size_of::<$word>()].copy_from_slice(&after.to_ne_bytes());
                    assert_eq!(region.to_vec().unwrap(), expected, "{atomic:?}");
                    before = after;
                }
            }
        };
    }
    let pair = Pair::new(transport);
    check!(pair, u64, 8);
    check!(pair, u32, 8);
    check!(pair, u32, 12);
}

fn a_fence_orders_puts_across_protocols(transport: Transport) {
    let pair = Pair::new(transport);
    let both = regions(&pair, &vec![0; 8 + LARGE], Access::all());
    // On one host, one is reached by stores and the other by messages or by CMA.
    for [(region, key), (flags, flag_key)] in
        [[&both[0], &both[1]], [&both[1], &both[0]], [&both[1], &both[1]]]
    {
        for (turn, size) in (1..).zip([LARGE, 8, 70_001, LARGE]) {
            let mut get = pair.to_b.get(flag_key, 8, vec![0u8; size]);
            pair.a.fence();
            let mut put = pair.to_b.put(key, 8, pattern(turn, size));
            let has_put_ended = put.is_ready();
            pair.a.progress();
            assert!(!has_put_ended || get.is_ready());
            pair.a.fence();
            let flag = pair.to_b.post_atomic(flag_key, 0, Atomic::Swap(turn));
            pair.until(|| (flags.word(0).unwrap().load(SeqCst) == turn).then_some(()));
            assert_same(&region.to_vec().unwrap()[8..][..size], &pattern(turn, size));
            pair.finish(get).and(pair.finish(put)).unwrap();
            pair.finish(flag).unwrap();
        }
    }
}

fn nothing_outside_the_region_is_touched(transport: Transport) {
    let pair = Pair::new(transport);
    for size in [64, 70_000] {
        for (region, key) in regions(&pair, &pattern(1, size), Access::all()) {
            for (offset, len) in [(size, 1), (size - 7, 8), (0, size + 1), (1 << 40, 8), (usize::MAX - 3, 8)]
            {
                assert!(put(&pair, &key, offset, vec![0; len]).is_err(), "put of {len} at {offset}");
                assert!(get(&pair, &key, offset, len).is_err(), "get of {len} at {offset}");
            }
            assert!(fetch(&pair, &key, size, Atomic::Add(1u64)).is_err());
            assert!(post(&pair, &key, size, Atomic::Add(1u32)).is_err());
            assert_same(&get(&pair, &key, 0, size).unwrap(), &pattern(1, size));
            assert_same(&region.to_vec().unwrap(), &pattern(1, size));
        }
    }
}

fn rights_are_enforced(transport: Transport) {
    let pair = Pair::new(transport);
    for size in [8, LARGE] {
        for access in [Access::empty(), Access::REMOTE_READ, Access::REMOTE_WRITE] {
            for (region, key) in regions(&pair, &pattern(1, size), access) {
                assert!(fetch(&pair, &key, 0, Atomic::Add(1u64)).is_err());
                assert!(post(&pair, &key, 0, Atomic::Add(1u64)).is_err());
                assert!(pair.to_b.map(&key).is_err());
                assert_same(&region.to_vec().unwrap(), &pattern(1, size));
                assert_eq!(get(&pair, &key, 0, size).is_ok(), access == Access::REMOTE_READ);
                let written = put(&pair, &key, 0, pattern(2, size)).is_ok();
                assert_eq!(written, access == Access::REMOTE_WRITE);
                assert_same(&region.to_vec().unwrap(), &pattern(if written { 2 } else { 1 }, size));
            }
        }
    }
}

/// The key has been used, so whatever is cached for it is in place; and its successor may have its address.
fn a_revoked_key_is_refused(transport: Transport) {
    let pair = Pair::new(transport);
    for size in [8, LARGE] {
        for (region, key) in regions(&pair, &pattern(1, size), Access::all()) {
            put(&pair, &key, 0, pattern(2, size)).unwrap();
            let successor = pair.b.context().register(region.into_vec().unwrap(), Access::all()).unwrap();
            let others = regions(&pair, &pattern(2, size), Access::all());
            assert!(put(&pair, &key, 0, pattern(3, size)).is_err());
            assert!(get(&pair, &key, 0, size).is_err());
            assert!(fetch(&pair, &key, 0, Atomic::Add(1u64)).is_err());
            for region in others.iter().map(|(region, _)| region).chain([&successor]) {
                assert_same(&region.to_vec().unwrap(), &pattern(2, size));
            }
            pair.settle();
        }
    }
}

fn a_misaligned_atomic_is_refused(transport: Transport) {
    let pair = Pair::new(transport);
    for (region, key) in regions(&pair, &[0; 32], Access::all()) {
        assert_eq!(status(fetch(&pair, &key, 4, Atomic::Add(1u64))), Status::InvalidParam);
        assert_eq!(status(fetch(&pair, &key, 2, Atomic::Add(1u32))), Status::InvalidParam);
        assert_eq!(region.to_vec().unwrap(), [0; 32]);
    }
}

fn only_allocated_memory_on_this_host_can_be_mapped(transport: Transport) {
    let pair = Pair::new(transport);
    pair.settle();
    let [(allocated, key), (_registered, other_key)] = regions(&pair, &[1; 5000], Access::all());
    assert_eq!(status(pair.to_b.map(&other_key)), Status::Unreachable);
    if transport == Transport::Tcp {
        return assert_eq!(status(pair.to_b.map(&key)), Status::Unreachable);
    }
    let mapping = pair.to_b.map(&key).unwrap();
    mapping.write(4995, b"hello").unwrap();
    allocated.word(0).unwrap().store(7, SeqCst);
    assert_eq!(mapping.word(0).unwrap().load(SeqCst), 7);
    assert_eq!(&allocated.to_vec().unwrap()[4994..], b"\x01hello");

    drop((allocated, key));
    let successor = pair.b.context().allocate(5000, Access::all()).unwrap();
    drop(pair);
    mapping.write(0, &[9; 5000]).unwrap();
    assert_same(&successor.to_vec().unwrap(), &[0; 5000]);
}

#[test]
fn a_region_is_read_and_written_at_any_offset() {
    let region = Transport::Local.context().register(vec![0; 45], Access::all()).unwrap();
    let mut model = [0; 45];
    for (offset, len) in (0..=45).flat_map(|offset| (0..=45 - offset).map(move |len| (offset, len))) {
        let (data, mut read) = (pattern((offset * 64 + len) as u64, len), vec![0; len]);
        region.read(offset, &mut read).unwrap();
        assert_eq!(read, model[offset..][..len]);
        region.write(offset, &data).unwrap();
        model[offset..][..len].copy_from_slice(&data);
        assert_eq!(region.to_vec().unwrap(), model);
    }
    assert_eq!(status(region.write(45, &[0])), Status::OutOfRange);
    assert_eq!(status(region.read(usize::MAX, &mut [0; 2])), Status::OutOfRange);
    assert_eq!(status(region.word(40)), Status::OutOfRange);
    assert_eq!(status(region.word(4)), Status::InvalidParam);
    assert_eq!(status(region.will_need(40..50)), Status::OutOfRange);
    region.will_need(0..45).unwrap();
}

#[test]
fn an_empty_region_has_a_key() {
    let pair = Pair::new(Transport::Cma);
    for (region, key) in regions(&pair, &[], Access::all()) {
        assert!(region.is_empty());
        put(&pair, &key, 0, Vec::new()).unwrap();
        assert!(put(&pair, &key, 0, vec![1]).is_err());
    }
}

#[test]
fn a_damaged_key_is_refused() {
    let packed = Transport::Cma.context().allocate(64, Access::all()).unwrap().packed_key();
    for at in 0..packed.len() {
        let mut damaged = packed.clone();
        damaged[at] ^= 0x10;
        assert!(RemoteKey::unpack(&damaged).is_err(), "byte {at}");
        assert!(RemoteKey::unpack(&packed[..at]).is_err(), "{at} bytes");
    }
}
