//! Each mistake is refused, with its cause.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::time::Duration;

use rucx_gmem::Direction::*;
use rucx_gmem::Memory::{Device, Host};
use rucx_gmem::{Group, PoolId, PoolOptions, Rank, Secret, SegmentId, Status, Transfer, limits};

use crate::in_process::*;
use crate::scenarios::{joined, read};

#[track_caller]
fn assert_invalid(result: rucx_gmem::Result<impl std::fmt::Debug>, words: &str) {
    assert_fails(result, Status::InvalidParam, words);
}

#[test]
fn in_meeting() {
    for url in
        ["", "127.0.0.1:7", "udp://127.0.0.1:7", "tcp://127.0.0.1", "tcp://:7", "tcp://127.0.0.1:65536"]
    {
        assert_invalid(Group::connect(options(url, 1, "sm")), "not of the form tcp://host:port");
    }
    let at = |size| options("tcp://127.0.0.1:0", size, "sm");
    assert_invalid(Group::connect(at(0)), "the number of ranks is 0");
    assert_invalid(Group::connect(at(1025)), "from 1 to 1024");
    assert_invalid(Group::connect(at(2)), "port 0");
    assert_invalid(Group::connect(at(1).rank(Rank(1))), "the rank is 1");
    for timeout in [Duration::ZERO, Duration::MAX] {
        assert_invalid(Group::connect(at(1).timeout(timeout)), "the timeout is");
    }
    assert_invalid(Secret::new(""), "the secret is empty");
}

#[test]
fn in_the_store_and_the_collectives() {
    let (_server, [group]) = world();
    assert_invalid(group.store().set("", b"a"), "a key's length is 0");
    assert_invalid(group.store().watch(&"k".repeat(256)), "a key's length is 256");
    assert_invalid(group.store().set("key", &vec![0; limits::VALUE + 1]), "a value's length");
    assert_invalid(group.store().get("key", Duration::MAX), "the timeout is");
    assert_invalid(group.allgather(&[]), "from 1 to 65536");
    assert_invalid(group.allgather(&[0; limits::CONTRIBUTION + 1]), "from 1 to 65536");
    assert_invalid(group.subgroup("", 1, Rank(0)).barrier(), "subgroup's name");
    assert_invalid(group.subgroup("name", 2, Rank(2)).barrier(), "the rank is 2");
    assert_invalid(group.subgroup("name", usize::MAX, Rank(0)).allgather(b"ab"), "the number of ranks");
    assert_invalid(group.allocate_number(0), "from 1 to 1024");
    assert_invalid(group.allocate_number(1025), "from 1 to 1024");
    group.barrier().unwrap();
}

#[test]
fn in_creating() {
    let (_server, [group]) = world();
    let pool = |options| group.pool(PoolId(0), options);
    assert_invalid(group.pool(PoolId(64), PoolOptions::new().share(Host, 1)), "the id of a pool is 64");
    assert_invalid(pool(PoolOptions::new()), "needs a share or a stride");
    assert_invalid(pool(PoolOptions::new().share(Host, 2).stride(Host, 1)), "the host share is 2");
    assert_invalid(pool(PoolOptions::new().share(Device, usize::MAX)), "the device stride");
    assert_fails(
        pool(PoolOptions::new().share(Host, limits::STRIDE)).unwrap().join(),
        Status::NoMemory,
        "host memory",
    );
    let error = pool(PoolOptions::new().share(Device, limits::STRIDE)).unwrap().join().unwrap_err();
    assert!(error.to_string().contains("of device memory"), "{error}");
    assert_invalid(group.segment(SegmentId(64), Host, 1), "the id of a segment is 64");
    assert_invalid(group.segment(SegmentId(0), Host, usize::MAX), "the size of a segment's part");
}

#[test]
fn in_copying() {
    let (_server, [group]) = world();
    let pool = group.pool(PoolId(0), PoolOptions::new().share(Host, 1).stride(Device, 1)).unwrap();
    pool.join().unwrap();
    let [host, device] = [Host, Device].map(|memory| pool.address(memory, Rank(0)).unwrap().as_ptr());
    let (mut bytes, outside) = ([1; 64], host.wrapping_add(pool.stride(Host)));
    let private = bytes.as_mut_ptr();
    for (to, from, len, direction, words) in [
        (host, private, 0, HostToGlobal, "no bytes"),
        (null_mut(), private, 8, HostToGlobal, "the destination is NULL"),
        (host, null_mut(), 8, HostToGlobal, "the source is NULL"),
        (host, null_mut(), 8, Auto, "the source is NULL"),
        (outside, private, 8, HostToGlobal, "is not in pool 0"),
        (private, private, 8, GlobalToHost, "is not in pool 0"),
        (private, host, 8, GlobalToGlobal, "is not in pool 0"),
        (private, private, 8, Auto, "neither the source nor the destination"),
        (host, outside, 8, Auto, "is not private memory"),
        (host, host.wrapping_add(64), 8, HostToGlobal, "is not private memory"),
        (host, private, usize::MAX, HostToGlobal, "is not private memory"),
        (host.wrapping_add(7), host, 8, GlobalToGlobal, "overlap"),
        (device, private, 8, HostToGlobalHost, "is in the device part"),
        (private, device, 8, GlobalHostToHost, "is in the device part"),
        (device, private, 8, HostToGlobal, "device share of 0 bytes"),
        (host, private, 8, DeviceToGlobalHost, "the source is host memory"),
        (private, host, 8, GlobalToDevice, "the destination is host memory"),
    ] {
        // SAFETY: each is refused before any memory is touched.
        assert_invalid(pool.copy(unsafe { Transfer::raw(to, from, len, direction) }), words);
    }
    assert_invalid(pool.copy_batch(&mut []), "the batch is empty");
    assert_invalid(pool.can_reach(Rank(1)), "the rank is 1");
    assert_eq!((read(&pool, pool.address(Host, Rank(0)).unwrap(), 64), bytes), (vec![0; 64], [1; 64]));
}

#[test]
fn in_registering() {
    let (_server, [group]) = world();
    let (mut bytes, pool) = ([0; 64], joined(&group, Host, 1));
    let start = bytes.as_mut_ptr();
    // SAFETY: the bytes outlive the pool, and the other addresses are refused.
    let register = |start, len| unsafe { pool.register_raw(start, len) };
    assert_eq!([register(start, 64), register(start, 64)], [Ok(()), Ok(())]);
    assert_fails(register(start, 32), Status::AlreadyExists, "with 64 bytes, not 32");
    [start, start, null_mut()].into_iter().for_each(|start| pool.unregister(start));
    assert_invalid(register(start, 0), "no private buffer");
    assert_invalid(register(null_mut(), 8), "no private buffer");
    assert_invalid(register(pool.address(Host, Rank(0)).unwrap().as_ptr(), 8), "no private buffer");
    register(start, 32).unwrap();
}
