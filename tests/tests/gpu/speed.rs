//! The speed of rucx's copies beside the driver's own. It is no part of `make test`.

use std::time::Instant;

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::{Access, GpuBuffer, MemoryType, RemoteKey, Tag};

use crate::application::{OwnContext, Pointer};
use crate::route::{Route, device_room, sent_by, succeed};
use crate::support::child::Child;

const SIZE: usize = 64 << 20;
const TARGET: f64 = 0.9;
const KINDS: [MemoryType; 2] = [MemoryType::Cuda, MemoryType::Host];

fn rounds() -> usize {
    if is_real_gpu() { 200 } else { 2 }
}

/// In gigabytes a second, after one copy that makes the mappings.
fn speed(mut copy: impl FnMut()) -> f64 {
    copy();
    let start = Instant::now();
    (0..rounds()).for_each(|_| copy());
    (rounds() * SIZE) as f64 / start.elapsed().as_secs_f64() / 1e9
}

#[test]
#[ignore = "a benchmark, which `make bench-gpu` runs"]
fn copies_between_processes_are_as_fast_as_the_drivers_own() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let (context, mut room) = (Route::Ipc.context(), device_room(SIZE));
            let region = context.register_gpu(device_room(SIZE), Access::all()).unwrap();
            let endpoint = line.connect(&context.worker().unwrap());
            line.tell(&region.packed_key());
            for _ in 0..KINDS.len() * (rounds() + 1) {
                room = succeed(endpoint.worker().recv(Tag(1), room)).1;
            }
            line.hear();
        });
        let (_own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        let (key, target) = (RemoteKey::unpack(&child.line.hear()).unwrap(), Pointer::device(SIZE));
        let mut ratios = Vec::new();
        for kind in KINDS {
            let source = std::sync::Arc::new(GpuBuffer::new(kind, SIZE).unwrap());
            let bare = speed(|| target.copy_from(source.as_ptr(), SIZE));
            let sent = speed(|| drop(succeed(endpoint.send(Tag(1), source.clone()))));
            let put = speed(|| drop(succeed(endpoint.put(&key, 0, source.clone()))));
            if is_real_gpu() {
                println!("{kind} to cuda, GB/s: driver {bare:.1}, tagged {sent:.1}, put {put:.1}");
                ratios.extend([sent / bare, put / bare]);
            }
        }
        let expected = (KINDS.len() * (rounds() + 1)) as u64;
        assert_eq!(["rendezvous-ipc", "ipc"].map(|by| sent_by(&endpoint, by)), [expected; 2]);
        child.line.tell(b"");
        child.succeeds();
        assert!(
            ratios.iter().all(|ratio| *ratio >= TARGET),
            "below {TARGET} of the driver's speed: {ratios:.2?}"
        );
    });
}
