//! Living beside the application's own use of CUDA.
#![allow(unsafe_code)]

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::{Access, Context, MemoryType, RemoteKey, Tag};

use crate::application::{OwnContext, Pointer, current_context, is_primary_context_active};
use crate::over_each_route;
use crate::route::{KEEP_MAPPINGS, Route, counted, device_room, receive_into, send_from, succeed};
use crate::support::child::Child;
use crate::support::{LARGE, Pair, Transport, assert_same, pattern};

over_each_route!(work_is_done_in_the_applications_context_and_no_other_is_made);

fn work_is_done_in_the_applications_context_and_no_other_is_made(route: Route) {
    let child = Child::spawn(|line| {
        let (own, endpoint) = (OwnContext::new(), line.connect(&route.worker()));
        let room = device_room(LARGE);
        assert_eq!(current_context(), own.0);
        own.put_away();
        let receive = endpoint.worker().recv(Tag(1), room);
        // The service thread, which has no context, does the work.
        line.hear();
        assert_same(&succeed(receive).1.to_vec().unwrap(), &pattern(1, LARGE));
        assert_eq!((current_context(), is_primary_context_active()), (0, false));
    });
    let (own, endpoint) = (OwnContext::new(), child.line.connect(&route.worker()));
    send_from(MemoryType::Cuda, &endpoint, Tag(1), pattern(1, LARGE));
    assert_eq!((current_context(), is_primary_context_active()), (own.0, false));
    child.line.tell(b"");
    child.succeeds();
}

/// Sends from `memory` when it is new to rucx and when it is known, each time after a copy to it has returned.
fn sends_see_the_applications_copies(memory: fn(usize) -> Pointer) {
    const LEN: usize = 4000;
    let (_own, pair) = (OwnContext::new(), Pair::new(Transport::Local));
    // A real device is given some milliseconds of other copies to do first.
    let ballast = if is_real_gpu() { 256 << 20 } else { 1 };
    let (memory, source, others) = (memory(LEN), Pointer::device(LEN), Pointer::device(2 * ballast));
    // Making rucx's first stream and staging buffers might wait for the device.
    send_from(MemoryType::Cuda, &pair.to_b, Tag(1), pattern(0, 8));
    receive_into(MemoryType::Host, &pair.b, Tag(1), 8);
    for seed in [1, 2, 3] {
        source.upload(&pattern(seed, LEN));
        (0..100).for_each(|_| others.start_copy_from(others.add(ballast).as_ptr(), ballast));
        memory.start_copy_from(source.as_ptr(), LEN);
        let send = pair.to_b.send(Tag(1), memory.buffer(LEN));
        assert_same(&receive_into(MemoryType::Host, &pair.b, Tag(1), LEN), &pattern(seed, LEN));
        succeed(send);
    }
}

#[test]
fn a_send_sees_what_the_applications_own_copy_has_yet_to_write() {
    on_gpu(|| sends_see_the_applications_copies(Pointer::device));
}

#[test]
fn a_send_from_a_pool_sees_it_too() {
    on_gpu(|| sends_see_the_applications_copies(Pointer::pooled));
}

#[test]
fn a_send_from_memory_that_was_mapped_by_hand_sees_it_too() {
    on_gpu(|| sends_see_the_applications_copies(Pointer::mapped));
}

#[test]
fn a_send_sees_it_where_the_context_cannot_be_made_synchronous() {
    on_gpu(|| {
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var("STAND_IN_REFUSES_FLAGS", "1") };
        sends_see_the_applications_copies(Pointer::mapped);
    });
}

#[test]
fn nothing_of_a_destroyed_context_is_used_again() {
    on_gpu(|| {
        let pair = Pair::new(Transport::Tcp);
        for seed in 0..3 {
            let own = OwnContext::new();
            let (from, to, outlives) = (Pointer::device(LARGE), Pointer::device(LARGE), device_room(8));
            from.upload(&pattern(seed, LARGE));
            let send = pair.to_b.send(Tag(1), from.buffer(LARGE));
            pair.finish(pair.b.recv(Tag(1), to.buffer(LARGE))).unwrap();
            pair.finish(send).unwrap();
            assert_same(&to.download(LARGE), &pattern(seed, LARGE));
            own.destroy();
            drop(outlives);
        }
    });
}

/// As a program that ends its use of CUDA before `MPI_Finalize`.
#[test]
fn mappings_and_pins_may_outlive_their_context() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let context = Route::Ipc.context();
            let region = context.register_gpu(device_room(LARGE), Access::all()).unwrap();
            let _endpoint = line.connect(&context.worker().unwrap());
            line.tell(&region.packed_key());
            line.hear();
        });
        let settings = [("CUDA_COPY_REG_OVERHEAD", "0"), ("CUDA_COPY_REG_GROWTH", "0"), KEEP_MAPPINGS];
        let (own, context) = (OwnContext::new(), Context::with_config(Route::Ipc.config(&settings)).unwrap());
        let endpoint = child.line.connect(&context.worker().unwrap());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        let region = context.allocate(LARGE, Access::all()).unwrap();
        let (ours, near) = (RemoteKey::unpack(&region.packed_key()).unwrap(), context.worker().unwrap());
        let data = succeed(endpoint.get(&key, 0, device_room(LARGE)));
        let to_near = endpoint.worker().connect(near.address()).unwrap();
        drop(succeed(to_near.put(&ours, 0, data)));
        assert_eq!((counted("cuda_ipc", "mappings/open"), counted("cuda_copy", "copies/pinned")), (1, 1));
        own.destroy();
        drop((ours, to_near, region, key, endpoint));
        assert_eq!((counted("cuda_ipc", "mappings/open"), counted("cuda_copy", "cache/bytes")), (0, 0));
        child.line.tell(b"");
        child.succeeds();
    });
}
