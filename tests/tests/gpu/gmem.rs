//! Global memory on a device: its scenarios, and the ten directions.
#![allow(unsafe_code)]

#[macro_use]
#[path = "../gmem/scenarios.rs"]
mod scenarios;
#[path = "../gmem/site.rs"]
mod site;

use rucx_gmem::Direction::{self, *};
use rucx_gmem::Memory::{Device, Host};
use rucx_gmem::{GpuBuffer, MemoryType, Pool, PoolId, PoolOptions, Rank, SegmentId, Status, Transfer};
use rucx_tests::Transport;

use self::scenarios::{joined, next, pattern, read};
use self::site::{PAIR, Site, TRIO};
use crate::application::{OwnContext, Pointer, can_pin};
use crate::route::holding;

const LEN: usize = 70_001;

mod by_ipc {
    use super::*;

    scenarios!(Site::new(Transport::Shm, Device));

    #[test]
    fn all_ten_directions() {
        super::all_ten_directions(Transport::Shm);
    }
}

mod over_tcp {
    use super::*;

    scenarios!(Site::new(Transport::Tcp, Device));

    #[test]
    fn all_ten_directions() {
        super::all_ten_directions(Transport::Tcp);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    PrivateHost,
    PrivateDevice,
    Global(rucx_gmem::Memory, Rank),
}

/// The kinds of source and of destination that a direction allows.
fn ends(direction: Direction) -> (Vec<End>, Vec<End>) {
    let part = |memory| vec![End::Global(memory, Rank(0)), End::Global(memory, Rank(1))];
    let (host, device, global) =
        (vec![End::PrivateHost], vec![End::PrivateDevice], [part(Host), part(Device)].concat());
    match direction {
        DeviceToGlobal => (device, global),
        GlobalToDevice => (global, device),
        GlobalToHost => (global, host),
        HostToGlobal => (host, global),
        DeviceToGlobalHost => (device, part(Host)),
        GlobalHostToDevice => (part(Host), device),
        GlobalHostToHost => (part(Host), host),
        HostToGlobalHost => (host, part(Host)),
        GlobalToGlobal => (global.clone(), global),
        _ => {
            let any = [host, device, global].concat();
            (any.clone(), any)
        }
    }
}

/// `LEN` bytes of some kind, and one more that no copy may touch.
enum Buffer<'a> {
    Host(Vec<u8>),
    Device(Pointer),
    Global(&'a Pool, rucx_gmem::GlobalAddress),
}

impl<'a> Buffer<'a> {
    fn new(pool: &'a Pool, end: End, slot: usize, bytes: Vec<u8>) -> Buffer<'a> {
        match end {
            End::PrivateHost => Buffer::Host(bytes),
            End::PrivateDevice => {
                let pointer = Pointer::device(bytes.len());
                pointer.upload(&bytes);
                // The upload may still be under way.
                pointer.download(1);
                Buffer::Device(pointer)
            }
            End::Global(memory, rank) => {
                let address = pool.address(memory, rank).unwrap() + slot * bytes.len();
                pool.put(address, &bytes).unwrap();
                Buffer::Global(pool, address)
            }
        }
    }

    fn start(&mut self) -> *mut u8 {
        match self {
            Buffer::Host(bytes) => bytes.as_mut_ptr(),
            Buffer::Device(pointer) => pointer.as_ptr(),
            Buffer::Global(_, address) => address.as_ptr(),
        }
    }

    fn into_bytes(self) -> Vec<u8> {
        match self {
            Buffer::Host(bytes) => bytes,
            Buffer::Device(pointer) => (pointer.download(LEN + 1), pointer.free()).0,
            Buffer::Global(pool, address) => read(pool, address, LEN + 1),
        }
    }
}

/// Each direction between every pair of ends that it allows: one by one, as a batch, and in the background.
fn all_ten_directions(transport: Transport) {
    let site = Site::new(transport, Device);
    site.run(PAIR, |group| {
        let _context = OwnContext::new();
        let pool =
            group.pool(PoolId(0), PoolOptions::new().share(Host, 6 << 20).share(Device, 6 << 20)).unwrap();
        pool.join().and(group.barrier()).unwrap();
        assert_eq!(Direction::ALL.len(), 10);
        let cases = Direction::ALL
            .iter()
            .flat_map(|&direction| ["single", "batch", "background"].map(|manner| (direction, manner)));
        for (round, (direction, manner)) in cases.enumerate().filter(|_| group.rank() == Rank(0)) {
            let (sources, destinations) = ends(direction);
            let pairs = sources.iter().flat_map(|&from| destinations.iter().map(move |&to| [from, to]));
            let pairs =
                Vec::from_iter(pairs.filter(|pair| pair.iter().any(|end| matches!(end, End::Global(..)))));
            let fill = |(index, &[from, to]): (usize, &[End; 2])| {
                let source = Buffer::new(&pool, from, 2 * index, pattern(LEN + 1, round + index));
                [source, Buffer::new(&pool, to, 2 * index + 1, vec![0xff; LEN + 1])]
            };
            let mut buffers = Vec::from_iter(pairs.iter().enumerate().map(fill));
            // SAFETY: the buffers are left alone until every copy has ended.
            let transfers = buffers
                .iter_mut()
                .map(|[from, to]| unsafe { Transfer::raw(to.start(), from.start(), LEN, direction) });
            let mut transfers = Vec::from_iter(transfers);
            let copied = match manner {
                "single" => transfers.into_iter().try_for_each(|transfer| pool.copy(transfer)),
                "batch" => pool.copy_batch(&mut transfers),
                _ => pool.scope(|scope| scope.start(transfers)),
            };
            assert_eq!(copied, Ok(()), "{direction:?}, {manner}");
            for (index, (pair, buffers)) in pairs.iter().zip(buffers).enumerate() {
                let [from, to] = buffers.map(Buffer::into_bytes);
                let is_right =
                    from == pattern(LEN + 1, round + index) && to[..LEN] == from[..LEN] && to[LEN] == 0xff;
                assert!(is_right, "{direction:?}, {manner}, {pair:?}");
            }
        }
        // The owner sees it where its kernels would.
        let mark = holding(MemoryType::Cuda, &[group.rank().0 as u8 + 1; 8]);
        group.barrier().unwrap();
        pool.copy(Transfer::put_from_gpu(pool.address(Device, next(&group)).unwrap(), &mark)).unwrap();
        group.barrier().unwrap();
        assert_eq!(view(pool.local(Device).unwrap(), 8), [next(&group).0 as u8 + 1; 8]);
    });
}

/// Device memory that belongs to a pool or a segment.
fn view(start: *const u8, len: usize) -> Vec<u8> {
    // SAFETY: each caller's pool or segment outlives this, and is idle.
    let buffer = unsafe { GpuBuffer::from_raw(start.cast_mut(), len, ()) }.unwrap();
    assert_eq!(buffer.memory_type(), MemoryType::Cuda);
    buffer.to_vec().unwrap()
}

#[test]
fn a_segment_gives_kernels_its_neighbours_parts_and_its_extra_context() {
    Site::new(Transport::Shm, Device).run(PAIR, |group| {
        let (segment, own) = (group.segment(SegmentId(0), Device, 1024).unwrap(), group.rank());
        segment
            .copy(Transfer::put(segment.address(own).unwrap(), &[own.0 as u8 + 1; 8]))
            .and(group.barrier())
            .unwrap();
        assert_eq!(view(segment.pointer(next(&group)).unwrap(), 8), [next(&group).0 as u8 + 1; 8]);
        segment.set_extra_context(b"for kernels").unwrap();
        let (start, len) = segment.extra_context().unwrap();
        assert_eq!(view(start, len), b"for kernels");
        group.barrier().unwrap();
    });
}

/// Only an operation on its endpoint keeps an owner from freeing its device memory meanwhile.
#[test]
fn a_copy_between_two_neighbours_is_an_operation_with_each() {
    let site = Site::new(Transport::Shm, Device);
    site.run(TRIO, |group| {
        let pool = joined(&group, Device, 1);
        let [one, two] = [1, 2].map(|rank| pool.address(Device, Rank(rank)).unwrap());
        group.barrier().unwrap();
        if group.rank() == Rank(0) {
            pool.copy(Transfer::between(two, one, LEN)).unwrap();
            [Rank(1), Rank(2)]
                .into_iter()
                .for_each(|rank| site.prove_route(rank, pool.can_reach(rank).unwrap()));
        }
        group.barrier().unwrap();
    });
}

#[test]
fn private_memory_is_classified_and_registered() {
    Site::new(Transport::Shm, Device).run(PAIR, |group| {
        let _context = OwnContext::new();
        let pool = joined(&group, Host, 1);
        let theirs = pool.address(Host, next(&group)).unwrap();
        group.barrier().unwrap();
        let (device, mut managed) =
            (holding(MemoryType::Cuda, b"12345678"), holding(MemoryType::CudaManaged, &[0; 8]));
        // SAFETY: the buffer outlives the copy.
        let misnamed = pool
            .copy(unsafe { Transfer::raw(theirs.as_ptr(), device.as_ptr(), 8, HostToGlobal) })
            .unwrap_err();
        assert!(
            misnamed.status() == Status::InvalidParam && misnamed.to_string().contains("is device memory")
        );
        pool.copy(Transfer::put_from_gpu(theirs, &device)).unwrap();
        pool.copy(Transfer::get_to_gpu(&mut managed, theirs)).unwrap();
        assert_eq!(managed.to_vec().unwrap(), b"12345678");

        let mut registered = pool.register(vec![0; 1 << 20]).unwrap();
        assert!(!can_pin(registered.as_mut_ptr(), registered.len()));
        group.barrier().and(pool.leave()).unwrap();
        assert!(can_pin(registered.as_mut_ptr(), registered.len()));
        pool.join().unwrap();
        assert!(!can_pin(registered.as_mut_ptr(), registered.len()));
        let mut bytes = registered.into_vec();
        assert!(can_pin(bytes.as_mut_ptr(), bytes.len()));
        group.barrier().unwrap();
    });
}
