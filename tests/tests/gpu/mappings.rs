//! Giving the device back the memory that a peer has mapped.

use std::fs;

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::{Access, Context, MemoryType, RemoteKey, Tag};

use crate::application::{OwnContext, Pointer, free_on_device};
use crate::route::{Route, counted, device_room, on_device, receive_into, sent_by, succeed};
use crate::support::child::Child;
use crate::support::{LARGE, assert_same, pattern, progress_until};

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

/// The program may be destroying that context at any moment.
#[test]
fn no_thread_closes_a_mapping_in_the_programs_own_context() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let context = Route::Ipc.context();
            let region = context.register_gpu(on_device(&pattern(1, LARGE)), Access::all()).unwrap();
            let endpoint = line.connect(&context.worker().unwrap());
            line.tell(&region.packed_key());
            succeed(endpoint.send(Tag(1), on_device(&pattern(2, LARGE))));
            line.hear();
        });
        let context = Context::with_config(Route::Ipc.config(&[("CUDA_IPC_IDLE_TIME", "0")])).unwrap();
        let (_own, endpoint) = (OwnContext::new(), child.line.connect(&context.worker().unwrap()));
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        let room = succeed(endpoint.get(&key, 0, device_room(LARGE)));
        assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE));
        assert_same(&receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE), &pattern(2, LARGE));
        assert_eq!(sent_by(&endpoint, "ipc"), 1);
        assert_eq!(counted("cuda_ipc", "mappings/open"), 2);
        let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
        let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
        assert!(!threads.any(|name| name.starts_with("rucx-gpu-unmap")));
        child.line.tell(b"");
        child.succeeds();
    });
}
