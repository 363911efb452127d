//! Giving the device back the memory that a peer has mapped.
#![allow(unsafe_code)]

use std::fs;
use std::time::Instant;

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::{Access, Context, MemoryType, RemoteKey, Tag, Worker, raw};

use crate::application::{OwnContext, Pointer, free_on_device};
use crate::route::{Route, counted, device_room, on_device, receive_into, sent_by, succeed};
use crate::support::child::Child;
use crate::support::{LARGE, PATIENCE, assert_same, pattern, progress_until};

/// How many of the stand-in's allocations, each of which is a file, a process keeps on the device.
fn kept_by(process: u32) -> usize {
    fs::read_to_string(format!("/proc/{process}/maps")).unwrap().matches("memfd:stand-in").count()
}

#[test]
fn freed_memory_returns_to_the_device_though_the_peer_that_mapped_it_calls_nothing() {
    on_gpu(|| {
        // Far more than the other tests, which may be running, take or give back.
        let size = if is_real_gpu() { 8 << 30 } else { LARGE };
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&Route::Ipc.worker());
            for seed in [1, 2] {
                let bytes = receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE);
                assert_same(&bytes, &pattern(seed, LARGE));
                line.hear();
            }
        });
        let (_own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        for seed in [1, 2] {
            let memory = Pointer::device(size);
            memory.upload(&pattern(seed, LARGE));
            succeed(endpoint.send(Tag(1), memory.buffer(LARGE)));
            let before = is_real_gpu().then(free_on_device);
            memory.free();
            let is_back = || match before {
                Some(before) => free_on_device() > before + size / 2,
                None => kept_by(child.id()) == 0,
            };
            progress_until(&[], || is_back().then_some(()));
            child.line.tell(b"");
        }
        assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), 2);
        child.succeeds();
    });
}

#[test]
fn a_region_is_mapped_again_after_a_pause() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let context = Route::Ipc.context();
            let region = context.register_gpu(on_device(&pattern(1, LARGE)), Access::all()).unwrap();
            let _endpoint = line.connect(&context.worker().unwrap());
            line.tell(&region.packed_key());
            line.hear();
        });
        let context = Context::with_config(Route::Ipc.config(&[("CUDA_IPC_IDLE_TIME", "0")])).unwrap();
        let endpoint = child.line.connect(&context.worker().unwrap());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        for _ in 0..3 {
            let room = succeed(endpoint.get(&key, 0, device_room(LARGE)));
            assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE));
            progress_until(&[], || (counted("cuda_ipc", "mappings/open") == 0).then_some(()));
        }
        assert_eq!(sent_by(&endpoint, "ipc"), 3);
        child.line.tell(b"");
        child.succeeds();
    });
}

/// Runs `test` once this thread's own context has a mapping of memory that a peer has then freed.
fn with_a_mapping_in_an_own_context(test: fn(OwnContext, &Worker)) {
    let child = Child::spawn(|line| {
        let (_own, endpoint) = (OwnContext::new(), line.connect(&Route::Ipc.worker()));
        let memory = Pointer::device(LARGE);
        memory.upload(&pattern(1, LARGE));
        succeed(endpoint.send(Tag(1), memory.buffer(LARGE)));
        assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), 1);
        memory.free();
        line.tell(b"");
        line.hear();
    });
    let context = Context::with_config(Route::Ipc.config(&[("CUDA_IPC_IDLE_TIME", "100ms")])).unwrap();
    let (own, endpoint) = (OwnContext::new(), child.line.connect(&context.worker().unwrap()));
    assert_same(&receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE), &pattern(1, LARGE));
    child.line.hear();
    test(own, endpoint.worker());
    child.line.tell(b"");
    child.succeeds();
}

fn open_mappings() -> u64 {
    counted("cuda_ipc", "mappings/open")
}

/// Sleeps on the worker, and progresses when it is woken, until `is_done`.
fn sleep_until(worker: &Worker, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_done() {
        worker.wait_for_activity(Some(deadline)).unwrap();
        assert!(Instant::now() < deadline, "nothing woke the worker");
        worker.progress();
    }
}

fn assert_stays_open(worker: &Worker) {
    let mut wakings = 0..8;
    sleep_until(worker, || open_mappings() != 1 || wakings.next().is_none());
    assert_eq!(open_mappings(), 1);
}

#[test]
fn a_sleeping_thread_is_woken_to_close_an_idle_mapping_in_its_own_context() {
    on_gpu(|| {
        with_a_mapping_in_an_own_context(|_own, worker| {
            sleep_until(worker, || open_mappings() == 0);
            assert_eq!(kept_by(std::process::id()), 0);
        });
    });
}

#[test]
fn any_worker_of_the_layer_under_the_c_api_closes_it_too() {
    on_gpu(|| {
        with_a_mapping_in_an_own_context(|_own, _| {
            let context = raw::Context::new(Route::Shm.config(&[]), None).unwrap();
            // SAFETY: this thread alone uses the worker.
            let worker = unsafe { raw::Worker::new(&context, raw::ThreadMode::Single, None) }.unwrap();
            progress_until(&[], || {
                assert!(worker.enter().progress().work() == 0 || worker.enter().next_event().is_none());
                (open_mappings() == 0).then_some(())
            });
        });
    });
}

/// The program may be destroying that context at any moment.
#[test]
fn only_a_thread_that_has_the_programs_own_context_closes_a_mapping_there() {
    on_gpu(|| {
        with_a_mapping_in_an_own_context(|own, worker| {
            own.put_away();
            assert_stays_open(worker);
            own.take_up();
            progress_until(&[worker], || (open_mappings() == 0).then_some(()));
        });
    });
}

#[test]
fn a_mapping_that_has_gone_with_its_context_is_forgotten() {
    on_gpu(|| {
        with_a_mapping_in_an_own_context(|own, worker| {
            own.destroy();
            sleep_until(worker, || open_mappings() == 0);
        });
    });
}

#[test]
fn progress_closes_no_mapping_while_that_would_wait_for_the_default_stream() {
    on_gpu(|| {
        // Only the stand-in's copies last until they are waited for.
        if is_real_gpu() {
            return;
        }
        with_a_mapping_in_an_own_context(|_own, worker| {
            let (to, from) = (Pointer::device(1), Pointer::device(1));
            to.start_copy_from(from.as_ptr(), 1);
            assert_stays_open(worker);
            to.copy_from(from.as_ptr(), 1);
            sleep_until(worker, || open_mappings() == 0);
        });
    });
}
