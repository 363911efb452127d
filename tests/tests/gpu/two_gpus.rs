//! Copies between two GPUs of one process, neither of which has been given access to the other's memory.
#![allow(unsafe_code)]

use rucx_tests::on_gpu;
use rucx_ucp::{Access, RemoteKey, Tag};

use crate::application::{Pointer, Sharing, gpus, set_device};
use crate::route::{Route, sent_by};
use crate::support::{LARGE, Pair, assert_same, pattern};

type Allocator = fn(usize) -> Pointer;

const CHUNKED: Allocator = |len| Pointer::chunked(len, Sharing::Descriptor);

fn on_two_gpus(test: impl FnOnce(&Pair)) {
    on_gpu(|| {
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var("STAND_IN_GPUS", "2") };
        if gpus() < 2 {
            return println!("skipped: it needs two GPUs");
        }
        test(&Pair::between(Route::Ipc.worker(), Route::Ipc.worker()));
    });
}

/// Memory on one GPU, which holds the pattern of `seed`.
struct Placed(usize, Pointer);

impl Placed {
    fn new(gpu: usize, allocate: Allocator, seed: u64) -> Placed {
        set_device(gpu);
        let memory = allocate(LARGE);
        memory.upload(&pattern(seed, LARGE));
        Placed(gpu, memory)
    }

    #[track_caller]
    fn assert_holds(&self, seed: u64) {
        set_device(self.0);
        assert_same(&self.1.download(LARGE), &pattern(seed, LARGE));
    }
}

fn put_and_get(ours: Allocator, theirs: Allocator) {
    on_two_gpus(|pair| {
        let (source, room, target) =
            (Placed::new(0, ours, 1), Placed::new(0, ours, 2), Placed::new(1, theirs, 3));
        let region = pair.b.context().register_gpu(target.1.buffer(LARGE), Access::all()).unwrap();
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        pair.finish(pair.to_b.get(&key, 0, room.1.buffer(LARGE))).unwrap();
        pair.finish(pair.to_b.put(&key, 0, source.1.buffer(LARGE))).unwrap();
        room.assert_holds(3);
        target.assert_holds(1);
        assert_eq!(sent_by(&pair.to_b, "ipc"), 2);
    });
}

#[test]
fn chunks_are_put_to_and_got_from_another_gpus_chunks() {
    put_and_get(CHUNKED, CHUNKED);
}

#[test]
fn an_allocation_is_put_to_and_got_from_another_gpus_chunks() {
    put_and_get(Pointer::device, CHUNKED);
}

#[test]
fn managed_memory_is_put_to_and_got_from_another_gpus_chunks() {
    put_and_get(Pointer::managed, CHUNKED);
}

#[test]
fn a_message_is_copied_straight_from_another_gpus_chunks() {
    on_two_gpus(|pair| {
        let (from, to) = (Placed::new(0, CHUNKED, 1), Placed::new(1, CHUNKED, 2));
        let send = pair.to_b.send(Tag(1), from.1.buffer(LARGE));
        pair.finish(pair.b.recv(Tag(1), to.1.buffer(LARGE))).unwrap();
        pair.finish(send).unwrap();
        to.assert_holds(1);
        assert_eq!(sent_by(&pair.to_b, "rendezvous-ipc"), 1);
    });
}
