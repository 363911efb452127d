//! Put, get and atomics by the device.

use std::sync::atomic::Ordering::SeqCst;

use rucx_ucp::raw::registration::Class;
use rucx_ucp::{Access, ArrayAtomic, ArrayOp, Atomic, Region, RemoteKey, Status, Tag};

use crate::side::*;

const LEN: usize = 256 << 10;

fn region(owner: &Side) -> (Region, RemoteKey) {
    let region = owner.context.allocate(LEN, Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    (region, key)
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn puts_and_gets_need_no_message() {
    for (threshold, sent) in
        [("auto", [("rdma-copy", 4), ("rdma-zero-copy", 2)].as_slice()), ("inf", &[("rdma-copy", 6)])]
    {
        let (initiator, owner, endpoint) = Side::pair(&[("UCX_ZCOPY_THRESH", threshold)]);
        let (region, key) = region(&owner);
        endpoint.send_blocking(TAG, b"connect").unwrap();
        owner.worker.recv_blocking(TAG, &mut [0; 8]).unwrap();
        let before = initiator.counters("sent_bytes");
        for len in [1, 700, LEN - 3] {
            let (written, mut read) = (pattern(len, len), vec![0; len]);
            endpoint.put_blocking(&key, 3, &written).unwrap();
            endpoint.flush().wait().unwrap();
            assert!(region.to_vec().unwrap()[3..3 + len] == written);
            endpoint.get_blocking(&key, 3, &mut read).unwrap();
            assert!(read == written);
        }
        assert_eq!((&protocols(&endpoint)[1..], initiator.counters("sent_bytes")), (sent, before));
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn operations_keep_their_order_between_the_device_and_the_processor() {
    let (initiator, owner, endpoint) = Side::pair(&[]);
    let ((_region, key), mut gets) = (region(&owner), Vec::new());
    for round in 1..=20_u8 {
        let len = if round % 3 == 0 { 64 << 10 } else { 8 };
        drop(endpoint.put(&key, 0, vec![round; len]));
        if round % 2 == 0 {
            drop(endpoint.post_atomic(&key, 0, Atomic::Add(100_u64)));
        }
        gets.push((round, endpoint.get(&key, 0, vec![0_u8; len])));
    }
    for (round, get) in gets {
        let bytes = get.wait().unwrap();
        assert_eq!((bytes[0], bytes[bytes.len() - 1]), (round + if round % 2 == 0 { 100 } else { 0 }, round));
    }
    assert!(initiator.counters("written_bytes")[0] > 0 && initiator.counters("atomics") == [0, 0]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn in_device_mode_every_atomic_on_a_region_is_the_devices() {
    let (near, owner, by_shm) = Side::pair(&[("UCX_ATOMIC_MODE", "device"), ("UCX_TLS", "all")]);
    let far = Side::new(&[("UCX_ATOMIC_MODE", "device")]);
    let by_verbs = far.worker.connect(owner.worker.address()).unwrap();
    let ((region, key), own) = (region(&owner), owner.worker.connect(owner.worker.address()).unwrap());
    for (side, endpoint) in [(&near, &by_shm), (&far, &by_verbs), (&owner, &own)] {
        let steps = [Atomic::Swap(12_u64), Atomic::Add(3), Atomic::And(6), Atomic::Or(9), Atomic::Xor(5)];
        let steps =
            steps.into_iter().chain([10, 10].map(|expected| Atomic::CompareSwap { expected, new: 1 << 40 }));
        region.word(8).unwrap().store(7, SeqCst);
        let started: Vec<_> = steps.map(|atomic| endpoint.fetch_atomic(&key, 8, atomic)).collect();
        let old: Vec<_> = started.into_iter().map(|request| request.wait().unwrap()).collect();
        assert_eq!(old, [7, 12, 15, 6, 15, 10, 1 << 40]);
        assert_eq!(endpoint.fetch_atomic(&key, 8, Atomic::Add(u32::MAX)).wait(), Ok(0));
        assert_eq!(endpoint.fetch_atomic(&key, 8, Atomic::Add(2_u32)).wait(), Ok(u32::MAX));
        assert_eq!(region.word(8).unwrap().load(SeqCst), (1 << 40) + 1);
        assert!(protocols(endpoint) == [("rdma-atomic", 9)] && side.counters("atomics")[0] >= 9);
    }
    let mixed = by_shm.post_array(&key, 8, ArrayAtomic::new(ArrayOp::Sum, &[1_u64])).wait();
    assert_eq!(mixed.unwrap_err().status(), Status::Unsupported);
    assert_eq!(by_shm.info().unwrap().lanes[0].transport, "shm");

    let stranger = Side::new(&[("UCX_TLS", "sm")]);
    let endpoint = stranger.worker.connect(owner.worker.address()).unwrap();
    let (counted, landed) =
        (RemoteKey::unpack(&region.counted_key().unwrap()).unwrap(), owner.worker.counter());
    landed.watch(&region, Access::all());
    let refused = endpoint.fetch_atomic(&counted, 8, Atomic::Add(1_u64)).wait().unwrap_err();
    assert!(
        refused.status() == Status::Unsupported && refused.to_string().contains("UCX_ATOMIC_MODE"),
        "{refused}"
    );
    endpoint.send(Tag(1), "last").wait().unwrap();
    owner.worker.recv(Tag(1), vec![0_u8; 4]).wait().unwrap();
    assert_eq!(landed.successes(), 0, "the refused atomic was counted");
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_stale_key_cannot_write_to_memory_that_was_a_region() {
    let (_initiator, owner, endpoint) = Side::pair(&[]);
    let region = owner.context.register(vec![0; LEN], Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    endpoint.get_blocking(&key, 0, &mut [0; 8]).unwrap();
    assert_eq!(endpoint.put_blocking(&key, LEN - 4, &[1; 8]).unwrap_err().status(), Status::OutOfRange);
    let memory = region.into_vec().unwrap();
    assert_eq!(owner.cache(Class::ReadWrite).pinned_bytes, 0);
    let refused = endpoint.put_blocking(&key, 0, &[1; 8]).and_then(|()| endpoint.flush().wait()).unwrap_err();
    assert_eq!(refused.status(), Status::InvalidAddr, "{refused}");
    assert!(memory == [0; LEN]);
    let (region, key) = self::region(&owner);
    endpoint.put_blocking(&key, 0, &[1; 8]).and_then(|()| endpoint.flush().wait()).unwrap();
    assert_eq!(region.to_vec().unwrap()[..8], [1; 8]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn an_aborted_get_stops_writing_its_buffer() {
    let (initiator, owner, endpoint) = Side::pair(&[]);
    let (region, key) = region(&owner);
    region.write(0, &[1; LEN]).unwrap();
    endpoint.get_blocking(&key, 0, &mut [0; 8]).unwrap();
    let gets: Vec<_> = (0..8).map(|_| endpoint.get(&key, 0, vec![0_u8; LEN])).collect();
    endpoint.abort().wait().unwrap();
    let mut buffers: Vec<_> =
        gets.into_iter().map(|get| get.wait().unwrap_or_else(|failed| failed.buffer)).collect();
    buffers.iter_mut().for_each(|buffer| buffer.fill(2));
    // A later read on the same connection ends after any that is still under way.
    initiator.worker.connect(owner.worker.address()).unwrap().get_blocking(&key, 0, &mut [0; 8]).unwrap();
    assert!(buffers.iter().all(|buffer| *buffer == [2; LEN]));
}
