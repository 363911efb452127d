//! Memory from `cuMemCreate` between two processes.
#![allow(unsafe_code)]

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::{Access, Context, MemoryType, RemoteKey, Tag};

use crate::application::{CHUNK, OwnContext, Pointer, Sharing, chunks_held};
use crate::route::{
    KEEP_MAPPINGS, Route, counted, device_room, holding, on_device, receive_into, sent_by, stop, succeed,
};
use crate::support::child::{Child, Line};
use crate::support::{LARGE, Pair, assert_same, pattern, progress_until, traffic};

/// With [`LARGE`] bytes after it, a buffer lies in three chunks.
const OFFSET: usize = CHUNK - 99;
const SPACE: usize = 3 * CHUNK;

/// Sends from chunks, and from others that are put in their place. Says how many of the two were copied directly.
fn send_from_chunks(sharing: Sharing) -> u64 {
    let child = Child::spawn(|line| {
        let context = Context::with_config(Route::Ipc.config(&[KEEP_MAPPINGS])).unwrap();
        let endpoint = line.connect(&context.worker().unwrap());
        for seed in [1, 2] {
            assert_same(
                &receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE),
                &pattern(seed, LARGE),
            );
        }
        line.hear();
    });
    let (_own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
    let memory = Pointer::chunked(SPACE, sharing);
    for seed in [1, 2] {
        memory.add(OFFSET).upload(&pattern(seed, LARGE));
        succeed(endpoint.send(Tag(1), memory.add(OFFSET).buffer(LARGE)));
        memory.add(CHUNK).unmap_chunk();
        memory.add(CHUNK).map_chunk(sharing);
    }
    child.line.tell(b"");
    child.succeeds();
    sent_by(&endpoint, "rendezvous-ipc")
}

#[test]
fn a_message_is_copied_from_the_chunks_that_are_there_now() {
    on_gpu(|| assert_eq!(send_from_chunks(Sharing::Descriptor), 2));
}

#[test]
fn chunks_with_fabric_handles_are_copied_too() {
    // Few machines can make them.
    on_gpu(|| assert!(is_real_gpu() || send_from_chunks(Sharing::Fabric) == 2));
}

#[test]
fn chunks_that_cannot_be_shared_are_staged() {
    on_gpu(|| assert_eq!(send_from_chunks(Sharing::None), 0));
}

#[test]
fn chunks_that_the_receiver_cannot_map_are_staged() {
    on_gpu(|| {
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var("STAND_IN_REFUSES_IPC", "1") };
        assert_eq!(send_from_chunks(Sharing::Descriptor) == 0, !is_real_gpu());
    });
}

#[test]
fn pinned_memory_is_copied_into_a_receivers_chunks() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let (_own, endpoint) = (OwnContext::new(), line.connect(&Route::Ipc.worker()));
            let room = Pointer::chunked(SPACE, Sharing::Descriptor).add(OFFSET);
            succeed(endpoint.worker().recv(Tag(1), room.buffer(LARGE)));
            assert_same(&room.download(LARGE), &pattern(1, LARGE));
            line.hear();
        });
        let endpoint = child.line.connect(&Route::Ipc.worker());
        succeed(endpoint.send(Tag(1), holding(MemoryType::Host, &pattern(1, LARGE))));
        assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), 1);
        child.line.tell(b"");
        child.succeeds();
    });
}

#[test]
fn chunks_of_the_hosts_memory_that_only_a_gpu_may_reach_are_copied_by_it() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let (_own, endpoint) = (OwnContext::new(), line.connect(&Route::Ipc.worker()));
            let room = Pointer::chunked_on_host(SPACE).add(OFFSET);
            for len in [8, LARGE] {
                succeed(endpoint.worker().recv(Tag(1), room.buffer(len)));
                assert_same(&room.download(len), &pattern(1, len));
            }
            line.hear();
        });
        let (_own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        let memory = Pointer::chunked_on_host(SPACE).add(OFFSET);
        for len in [8, LARGE] {
            memory.upload(&pattern(1, len));
            succeed(endpoint.send(Tag(1), memory.buffer(len)));
        }
        child.line.tell(b"");
        child.succeeds();
    });
}

/// More than one answer of the owner's holds.
pub const MANY: usize = 40 * CHUNK;

/// Offers a region of chunks, with a pattern at its end, until it is told to check what was put there.
pub fn own_region(line: &Line) {
    let (_own, context) = (OwnContext::new(), Route::Ipc.context());
    let memory = Pointer::chunked(MANY, Sharing::Descriptor);
    memory.add(MANY - LARGE).upload(&pattern(1, LARGE));
    let region = context.register_gpu(memory.buffer(MANY), Access::all()).unwrap();
    let _endpoint = line.connect(&context.worker().unwrap());
    line.tell(&region.packed_key());
    line.hear();
    assert_same(&memory.add(MANY - LARGE).download(LARGE), &pattern(2, LARGE));
}

#[test]
fn gets_and_puts_map_only_the_chunks_that_they_need() {
    on_gpu(|| {
        let child = Child::spawn(own_region);
        let context = Context::with_config(Route::Ipc.config(&[KEEP_MAPPINGS])).unwrap();
        let endpoint = child.line.connect(&context.worker().unwrap());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        // It sleeps whenever the worker lets it.
        let room = endpoint.get(&key, MANY - LARGE, device_room(LARGE)).wait().unwrap();
        assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE));
        assert!(is_real_gpu() || chunks_held() == 2);
        succeed(endpoint.put(&key, MANY - LARGE, on_device(&pattern(2, LARGE))));
        let mut end = vec![0; LARGE];
        succeed(endpoint.get(&key, 0, device_room(MANY))).read(MANY - LARGE, &mut end).unwrap();
        assert_same(&end, &pattern(2, LARGE));
        assert_eq!((sent_by(&endpoint, "ipc"), counted("cuda_ipc", "mappings/misses")), (3, 1));
        child.line.tell(b"");
        child.succeeds();
    });
}

#[test]
fn idle_chunks_are_unmapped_though_their_context_has_gone() {
    on_gpu(|| {
        let child = Child::spawn(own_region);
        let (own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        succeed(endpoint.put(&key, MANY - LARGE, on_device(&pattern(2, LARGE))));
        assert_eq!(sent_by(&endpoint, "ipc"), 1);
        own.destroy();
        let is_unmapped =
            || counted("cuda_ipc", "mappings/open") == 0 && (is_real_gpu() || chunks_held() == 0);
        progress_until(&[], || is_unmapped().then_some(()));
        child.line.tell(b"");
        child.succeeds();
    });
}

#[test]
fn a_stopped_owner_holds_up_no_progress_call_and_its_put_goes_by_messages() {
    on_gpu(|| {
        let child = Child::spawn(own_region);
        let endpoint = child.line.connect(&Route::Ipc.worker());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        succeed(endpoint.get(&key, 0, device_room(8)));
        let resume = stop(&child);
        succeed(endpoint.put(&key, MANY - 8, on_device(&[6; 8])));
        // The next does not ask the owner again.
        let sent = || traffic(&endpoint).values().sum::<u64>();
        let (before, next) = (sent(), endpoint.put(&key, MANY - 8, on_device(&[7; 8])));
        (0..100).for_each(|_| _ = endpoint.worker().progress());
        assert_eq!((sent() - before, sent_by(&endpoint, "ipc")), (1, 1));
        succeed(next);
        resume();
        progress_until(&[], || {
            assert_eq!(succeed(endpoint.get(&key, MANY - 8, device_room(8))).to_vec().unwrap(), [7; 8]);
            (sent_by(&endpoint, "ipc") == 2).then_some(())
        });
        succeed(endpoint.put(&key, MANY - LARGE, on_device(&pattern(2, LARGE))));
        assert_eq!(sent_by(&endpoint, "ipc"), 3);
        child.line.tell(b"");
        child.succeeds();
    });
}

#[test]
fn a_message_from_a_stopped_owner_lets_those_of_other_peers_pass() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let (_own, endpoint) = (OwnContext::new(), line.connect(&Route::Ipc.worker()));
            let memory = Pointer::chunked(LARGE, Sharing::Descriptor);
            memory.upload(&pattern(1, LARGE));
            succeed(endpoint.send_sync(Tag(0), ""));
            let send = endpoint.send(Tag(1), memory.buffer(LARGE));
            succeed(endpoint.send_sync(Tag(0), ""));
            line.tell(b"offered");
            succeed(send);
            assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), 1, "it was given up before the other moved");
        });
        let pair = Pair::between(Route::Ipc.worker(), Route::Ipc.worker());
        let _endpoint = child.line.connect(&pair.b);
        (0..2).for_each(|_| drop(succeed(pair.b.recv(Tag(0), Vec::<u8>::new()))));
        child.line.hear();
        let (send, room) = (pair.to_b.send(Tag(2), on_device(&pattern(2, LARGE))), device_room(LARGE));
        pair.settle();
        let resume = stop(&child);
        let held_up = pair.b.recv(Tag(1), device_room(LARGE));
        let (_, room) = pair.finish(pair.b.recv(Tag(2), room)).unwrap();
        resume();
        assert_same(&succeed(held_up).1.to_vec().unwrap(), &pattern(1, LARGE));
        assert_same(&room.to_vec().unwrap(), &pattern(2, LARGE));
        pair.finish(send).unwrap();
        assert_eq!(sent_by(&pair.to_b, "rendezvous-ipc"), 1);
        child.succeeds();
    });
}

#[test]
fn chunks_are_not_lent_to_another_user() {
    const OTHER: u32 = 1_000_000;
    let has_all_users = std::fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295");
    if is_real_gpu() || !has_all_users || !rustix::process::geteuid().is_root() {
        return println!("skipped: it needs the stand-in, and the machine's root");
    }
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let (_own, context) = (OwnContext::new(), Route::Ipc.context());
            let memory = Pointer::chunked(MANY, Sharing::Descriptor);
            memory.add(MANY - 8).upload(&[7; 8]);
            let region = context.register_gpu(memory.buffer(MANY), Access::all()).unwrap();
            let _endpoint = line.connect(&context.worker().unwrap());
            line.tell(&region.packed_key());
            line.hear();
            // SAFETY: it has no preconditions.
            assert_eq!(unsafe { libc::seteuid(OTHER) }, 0);
            line.tell(b"changed");
            line.hear();
        });
        let endpoint = child.line.connect(&Route::Ipc.worker());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        succeed(endpoint.get(&key, 0, device_room(8)));
        assert_eq!(sent_by(&endpoint, "ipc"), 1);
        child.line.tell(b"");
        child.line.hear();
        assert_eq!(succeed(endpoint.get(&key, MANY - 8, device_room(8))).to_vec().unwrap(), [7; 8]);
        assert_eq!(sent_by(&endpoint, "ipc"), 1);
        child.line.tell(b"");
        child.succeeds();
    });
}
