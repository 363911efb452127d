//! Put, get and atomics, with an owner that calls nothing.

use rucx_ucp::{Access, ArrayAtomic, ArrayOp, Atomic, GpuRegion, MemoryType, RemoteData, RemoteKey, Status};

use crate::application::{OwnContext, Pointer};
use crate::over_each_route;
use crate::route::{Route, device_room, holding, on_device, sent_by, succeed};
use crate::support::child::{Child, Line};
use crate::support::{LARGE, assert_same, deadline, finish, pattern, status};

over_each_route! {
    each_kind_of_buffer_is_put_to_and_got_from_each_kind_of_region,
    atomics_on_device_memory_keep_their_order_among_puts,
    a_put_with_data_has_landed_when_its_owner_hears_of_it,
    a_counted_put_has_landed_when_it_is_counted,
    nothing_outside_a_region_or_after_its_end_is_touched,
}

const SIZES: [usize; 3] = [1, 70_001, LARGE];

fn hear_key(line: &Line) -> RemoteKey {
    RemoteKey::unpack(&line.hear()).unwrap()
}

/// Offers a region of device memory, and sleeps until told.
fn lend(route: Route, line: &Line, len: usize) -> (rucx_ucp::Endpoint, GpuRegion) {
    let context = route.context();
    let region = context.register_gpu(device_room(len), Access::all()).unwrap();
    let endpoint = line.connect(&context.worker().unwrap());
    line.tell(&region.packed_key());
    line.hear();
    (endpoint, region)
}

fn each_kind_of_buffer_is_put_to_and_got_from_each_kind_of_region(route: Route) {
    let child = Child::spawn(|line| {
        let (context, zeros) = (route.context(), vec![0; 3 + LARGE]);
        let gpus = [MemoryType::Cuda, MemoryType::CudaManaged]
            .map(|kind| context.register_gpu(holding(kind, &zeros), Access::all()).unwrap());
        let hosts = [
            context.allocate(zeros.len(), Access::all()).unwrap(),
            context.register(zeros, Access::all()).unwrap(),
        ];
        let _endpoint = line.connect(&context.worker().unwrap());
        gpus.iter().for_each(|region| line.tell(&region.packed_key()));
        hosts.iter().for_each(|region| line.tell(&region.packed_key()));
        line.hear();
        let contents = gpus.iter().map(|it| it.buffer().to_vec()).chain(hosts.iter().map(|it| it.to_vec()));
        contents.for_each(|bytes| assert_same(&bytes.unwrap(), &[vec![0; 3], pattern(2, LARGE)].concat()));
    });
    let endpoint = child.line.connect(&route.worker());
    for key in [(); 4].map(|()| hear_key(&child.line)) {
        let before = sent_by(&endpoint, "ipc");
        for size in SIZES {
            let room = device_room(size);
            succeed(endpoint.put(&key, 3, pattern(1, size)));
            assert_same(&succeed(endpoint.get(&key, 3, room)).to_vec().unwrap(), &pattern(1, size));
            succeed(endpoint.put(&key, 3, on_device(&pattern(2, size))));
            assert_same(&succeed(endpoint.get(&key, 3, vec![0u8; size])), &pattern(2, size));
        }
        let is_mapped = route == Route::Ipc && key.memory_type() == MemoryType::Cuda;
        assert_eq!(sent_by(&endpoint, "ipc") - before, if is_mapped { 4 * SIZES.len() as u64 } else { 0 });
    }
    succeed(endpoint.flush());
    child.line.tell(b"");
    child.succeeds();
}

fn atomics_on_device_memory_keep_their_order_among_puts(route: Route) {
    let child = Child::spawn(|line| {
        let bytes = lend(route, line, 21).1.into_buffer().to_vec().unwrap();
        assert_eq!(bytes[..8], 50u64.to_ne_bytes());
        assert_eq!(bytes[8..16], [1.5f32, 2.5].map(f32::to_ne_bytes).concat());
        assert_eq!(bytes[16..], [9, 0, 0, 0, 1]);
    });
    let endpoint = child.line.connect(&route.worker());
    let key = hear_key(&child.line);
    drop(endpoint.post_atomic(&key, 0, Atomic::Add(1u64)));
    drop(endpoint.put(&key, 0, on_device(&40u64.to_ne_bytes())));
    drop(endpoint.post_atomic(&key, 0, Atomic::Add(2u64)));
    assert_eq!(succeed(endpoint.get(&key, 0, device_room(8))).to_vec().unwrap(), 42u64.to_ne_bytes());
    assert_eq!(succeed(endpoint.fetch_atomic(&key, 0, Atomic::CompareSwap { expected: 42u64, new: 50 })), 42);
    assert_eq!(succeed(endpoint.fetch_atomic(&key, 16, Atomic::Swap(9u32))), 0);
    succeed(endpoint.put(&key, 20, vec![1u8]));
    // The word has only five bytes in the region, which is all of its allocation.
    assert_eq!(succeed(endpoint.fetch_atomic(&key, 16, Atomic::Add(0u64))), 1 << 32 | 9);
    succeed(endpoint.post_array(&key, 8, ArrayAtomic::new(ArrayOp::Sum, &[0.5f32, 1.5])));
    let old =
        succeed(endpoint.fetch_array(&key, 8, ArrayAtomic::new(ArrayOp::Sum, &[1f32, 1.0]), device_room(8)));
    assert_eq!(old.to_vec().unwrap(), [0.5f32, 1.5].map(f32::to_ne_bytes).concat());
    assert_eq!(status(endpoint.map(&key)), Status::Unreachable);
    child.line.tell(b"");
    child.succeeds();
}

fn a_put_with_data_has_landed_when_its_owner_hears_of_it(route: Route) {
    let child = Child::spawn(|line| {
        let (endpoint, region) = lend(route, line, LARGE);
        for size in SIZES {
            let put = endpoint.worker().next_put().wait_until(deadline()).unwrap();
            assert_eq!((put.length, put.data), (size, Some(RemoteData(7))));
            assert_same(&region.buffer().to_vec().unwrap()[..size], &pattern(size as u64, size));
            line.tell(b"");
        }
    });
    let endpoint = child.line.connect(&route.worker());
    let key = hear_key(&child.line);
    child.line.tell(b"");
    for size in SIZES {
        succeed(endpoint.put_with_data(&key, 0, on_device(&pattern(size as u64, size)), RemoteData(7)));
        child.line.hear();
    }
    assert_eq!(sent_by(&endpoint, "ipc"), if route == Route::Ipc { 3 } else { 0 });
    child.succeeds();
}

fn a_counted_put_has_landed_when_it_is_counted(route: Route) {
    let child = Child::spawn(|line| {
        let context = route.context();
        let region = context.register_gpu(device_room(LARGE), Access::all()).unwrap();
        let endpoint = line.connect(&context.worker().unwrap());
        let counter = endpoint.worker().counter();
        counter.watch_id(region.id(), Access::REMOTE_WRITE);
        line.tell(&region.counted_key().unwrap());
        for (count, size) in (1..).zip(SIZES) {
            assert_eq!(counter.reaches(count).wait_until(deadline()).unwrap().unwrap(), count);
            assert_same(&region.buffer().to_vec().unwrap()[..size], &pattern(size as u64, size));
            line.tell(b"");
        }
    });
    let endpoint = child.line.connect(&route.worker());
    let key = hear_key(&child.line);
    for size in SIZES {
        succeed(endpoint.put(&key, 0, on_device(&pattern(size as u64, size))));
        child.line.hear();
    }
    child.succeeds();
}

/// The region is the middle of an allocation, all of which a mapping reaches.
fn nothing_outside_a_region_or_after_its_end_is_touched(route: Route) {
    let child = Child::spawn(|line| {
        let (_own, context, memory) = (OwnContext::new(), route.context(), Pointer::device(300));
        memory.upload(&[7; 300]);
        let region = context.register_gpu(memory.add(100).buffer(100), Access::all()).unwrap();
        let readable = context.register_gpu(memory.buffer(100), Access::REMOTE_READ).unwrap();
        let _endpoint = line.connect(&context.worker().unwrap());
        [&region, &readable].into_iter().for_each(|region| line.tell(&region.packed_key()));
        line.hear();
        drop(region);
        line.tell(b"unmapped");
        line.hear();
        assert_same(&memory.download(300), &[[7; 100], [1; 100], [7; 100]].concat());
    });
    let endpoint = child.line.connect(&route.worker());
    let (key, readable) = (hear_key(&child.line), hear_key(&child.line));
    let put = |key, offset, byte| {
        finish(endpoint.put(key, offset, on_device(&[byte; 100])))?;
        finish(endpoint.flush())
    };
    put(&key, 0, 1).unwrap();
    assert_eq!(status(put(&key, 1, 2)), Status::OutOfRange);
    assert_eq!(status(put(&readable, 0, 3)), Status::InvalidParam);
    child.line.tell(b"");
    child.line.hear();
    assert_eq!(status(put(&key, 0, 4)), Status::InvalidParam);
    assert_eq!(status(finish(endpoint.get(&key, 0, device_room(8)))), Status::InvalidParam);
    child.line.tell(b"");
    child.succeeds();
}

#[test]
fn pinned_host_memory_is_no_gpu_region() {
    rucx_tests::on_gpu(|| {
        let pinned = holding(MemoryType::Host, b"kept");
        let failed = Route::Ipc.context().register_gpu(pinned, Access::all()).unwrap_err();
        assert_eq!(failed.error.status(), Status::InvalidParam);
        assert_eq!(failed.buffer.to_vec().unwrap(), b"kept");
    });
}
