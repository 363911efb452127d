//! Registrations of a GPU's memory with an RDMA device: when there is no room for one, and once one has ended.

use rucx_tests::is_real_gpu;
use rucx_ucp::{Access, Context, RemoteKey, Status, Tag};

use crate::application::Pointer;
use crate::rdma::{MODERN, context, logged, on_any, with};
use crate::route::{device_room, on_device, sent_by};
use crate::support::{LARGE, Pair, assert_same, pattern, status};

/// Two workers that share their registrations.
fn workers_of(context: &Context) -> Pair {
    let pair = Pair::between(context.worker().unwrap(), context.worker().unwrap());
    pair.settle();
    pair
}

/// Passes a message between two allocations that are never freed, so that their registrations stay. The two nearly
/// fill a window of 8 MiB.
fn leave_idle_registrations(pair: &Pair, seed: u64) {
    let (from, to) = (Pointer::device(LARGE), Pointer::device(LARGE));
    from.upload(&pattern(seed, LARGE));
    let send = pair.to_b.send(Tag(1), from.buffer(LARGE));
    pair.finish(pair.b.recv(Tag(1), to.buffer(LARGE))).unwrap();
    pair.finish(send).unwrap();
    assert_same(&to.download(LARGE), &pattern(seed, LARGE));
}

fn is_cleared_when_the_module_says(errno: i32) {
    with(&format!("peermem,bar=8,full={errno}"), MODERN, || {
        let pair = workers_of(&context(&[]));
        (1..4).for_each(|seed| leave_idle_registrations(&pair, seed));
        assert_eq!((sent_by(&pair.to_b, "rendezvous-rdma"), logged("peer-memory")), (3, 6));
    });
}

#[test]
fn a_full_window_is_cleared_when_the_module_calls_it_an_io_error() {
    is_cleared_when_the_module_says(libc::EIO);
}

#[test]
fn a_full_window_is_cleared_when_the_module_calls_it_a_bad_address() {
    is_cleared_when_the_module_says(libc::EFAULT);
}

#[test]
fn a_full_window_is_cleared_for_a_region_too() {
    with("dmabuf,bar=8", MODERN, || {
        let context = context(&[]);
        let pair = workers_of(&context);
        leave_idle_registrations(&pair, 1);
        let region = context.register_gpu(on_device(&pattern(2, LARGE)), Access::all()).unwrap();
        assert_eq!((logged("unpin"), logged("dma-buf")), (2, 3));
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        let room = pair.finish(pair.to_b.get(&key, 0, device_room(LARGE))).unwrap();
        assert_same(&room.to_vec().unwrap(), &pattern(2, LARGE));
        assert_eq!(sent_by(&pair.to_b, "rdma-zero-copy"), 1);
    });
}

#[test]
fn a_stale_key_fails_its_own_put_or_get_and_touches_nothing() {
    on_any(|| {
        let owner = context(&[]);
        let pair = Pair::between(context(&[]).worker().unwrap(), owner.worker().unwrap());
        let [ended, living] =
            [1, 2].map(|seed| owner.register_gpu(on_device(&pattern(seed, LARGE)), Access::all()).unwrap());
        let [stale, good] = [&ended, &living].map(|region| RemoteKey::unpack(&region.packed_key()).unwrap());
        let unmapped = ended.into_buffer();
        // A real GPU may have no GPUDirect, and then the owner refuses the key.
        let is_refusal =
            |status| status == Status::InvalidAddr || is_real_gpu() && status == Status::InvalidParam;
        for _ in 0..2 {
            let before = pair.to_b.get(&good, 0, device_room(LARGE));
            let get = pair.to_b.get(&stale, 0, device_room(LARGE));
            let after = pair.to_b.get(&good, 0, device_room(LARGE));
            assert!(is_refusal(status(pair.finish(get))));
            for get in [before, after] {
                assert_same(&pair.finish(get).unwrap().to_vec().unwrap(), &pattern(2, LARGE));
            }
            let put = pair.finish(pair.to_b.put(&stale, 0, on_device(&pattern(3, LARGE))));
            let flush = pair.finish(pair.to_b.flush());
            assert!(is_refusal(if put.is_err() { status(put) } else { status(flush) }));
        }
        pair.finish(pair.to_b.put(&good, 0, on_device(&pattern(4, LARGE)))).unwrap();
        pair.finish(pair.to_b.flush()).unwrap();
        assert_same(&living.buffer().to_vec().unwrap(), &pattern(4, LARGE));
        assert_same(&unmapped.to_vec().unwrap(), &pattern(1, LARGE));
    });
}
