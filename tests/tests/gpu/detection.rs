//! Telling kinds of memory apart, and leaving a program that has no use for CUDA alone.
#![allow(unsafe_code)]

use rucx_tests::on_gpu;
use rucx_ucp::raw::{self, Span, gpu};
use rucx_ucp::{Access, Context, GpuBuffer, MemoryType, RemoteKey, Status, Tag};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::application::{OwnContext, Pointer, is_driver_loaded, start_cuda};
use crate::route::{Route, device_room, shown, succeed};
use crate::support::{LARGE, Pair, Transport, assert_same, pattern, status};

#[test]
fn a_program_that_never_loads_cuda_never_has_it_loaded_nor_asks_it() {
    on_gpu(|| {
        let pair = Pair::with(Transport::Cma, &[("TLS", "all")]);
        let context = Route::Ipc.context();
        assert_eq!(context.memory_types(), MemoryType::ALL);
        let region = context.allocate(LARGE, Access::all()).unwrap();
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        let owner = context.worker().unwrap();
        succeed(pair.a.connect(owner.address()).unwrap().put(&key, 0, pattern(1, LARGE)));
        for size in [8, LARGE] {
            let send = pair.to_b.send(Tag(1), pattern(2, size));
            assert_same(&pair.finish(pair.b.recv(Tag(1), vec![0u8; size])).unwrap().1, &pattern(2, size));
            pair.finish(send).unwrap();
        }
        assert!(!gpu::may_be_loaded(), "each operation would pay for a closer look");
        assert!(!is_driver_loaded());
    });
}

/// As when Python imports mpi4py, and then CuPy.
#[test]
fn a_driver_that_is_loaded_late_is_noticed_by_the_next_operation_whatever_ucx_tls_says() {
    on_gpu(|| {
        let pair = Pair::with(Transport::Tcp, &[("TLS", "^cuda,sm")]);
        pair.settle();
        // SAFETY: its initialisers have no preconditions.
        assert!(!unsafe { libc::dlopen(c"libanl.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null());
        assert!(gpu::may_be_loaded());
        pair.settle();
        assert!(!gpu::may_be_loaded(), "another library must cost only one look");

        let _context = OwnContext::new();
        let memory = Pointer::device(8);
        memory.upload(b"surprise");
        // SAFETY: only rucx sees the slice, as it would a C program's pointer.
        pair.to_b.send_blocking(Tag(1), unsafe { std::slice::from_raw_parts(memory.as_ptr(), 8) }).unwrap();
        assert_eq!(pair.finish(pair.b.recv(Tag(1), vec![0u8; 8])).unwrap().1, b"surprise");
    });
}

#[test]
fn a_library_that_the_program_closes_is_unloaded_and_does_not_hide_the_driver() {
    on_gpu(|| {
        // SAFETY: its initialisers have no preconditions.
        let open = |flags| unsafe { libc::dlopen(c"libanl.so.1".as_ptr(), libc::RTLD_LAZY | flags) };
        let pair = Pair::new(Transport::Tcp);
        for _ in 0..3 {
            let library = open(0);
            pair.settle();
            assert!(!library.is_null() && !gpu::may_be_loaded());
            // SAFETY: nothing of it is in use.
            unsafe { libc::dlclose(library) };
            assert!(open(libc::RTLD_NOLOAD).is_null(), "it is still loaded");
        }
        // There may now be as many libraries as at the last look.
        start_cuda();
        assert!(gpu::may_be_loaded());
    });
}

#[test]
fn a_look_with_no_descriptor_free_does_not_hide_the_driver() {
    on_gpu(|| {
        let pair = Pair::new(Transport::Local);
        pair.settle();
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        assert!(!gpu::is_loaded());
        setrlimit(Resource::Nofile, limit).unwrap();
        start_cuda();
        assert!(gpu::may_be_loaded());
    });
}

#[test]
fn each_kind_of_memory_is_told_from_any_address_within_it() {
    on_gpu(|| {
        let context = raw::Context::new(Route::Shm.config(&[]), None).unwrap();
        let _own = OwnContext::new();
        let kind = |pointer: Pointer| context.memory_type(Span::new(pointer.add(5000).as_ptr(), 1));
        assert_eq!(kind(Pointer::device(8192)), MemoryType::Cuda);
        assert_eq!(kind(Pointer::pooled(8192)), MemoryType::Cuda);
        assert_eq!(kind(Pointer::managed(8192)), MemoryType::CudaManaged);
        assert_eq!(kind(Pointer::pinned(8192)), MemoryType::Host);
        assert_eq!(context.memory_type(Span::of(&[0; 4])), MemoryType::Host);
        for &kind in MemoryType::ALL {
            let (region, mut bytes) =
                (context.allocate_on(kind, 5000, Access::all()).unwrap(), vec![1; 5000]);
            assert_eq!((context.memory_type(region.span()), region.memory_type()), (kind, kind));
            assert_eq!(RemoteKey::unpack(&region.packed_key()).unwrap().memory_type(), kind);
            // SAFETY: both are ours.
            unsafe { context.copy(Span::of_mut(&mut bytes), region.span()) }.unwrap();
            assert_same(&bytes, &[0; 5000]);
        }
    });
}

#[test]
fn the_tree_says_what_each_domain_does_with_each_kind() {
    on_gpu(|| {
        let _context = Route::Ipc.context();
        let masks = |domain| {
            ["detect", "alloc", "access", "reg"]
                .map(|it| shown(domain, &format!("capability/{it}_mem_types")))
        };
        assert_eq!(masks("cuda_copy"), ["6", "6", "7", "1"]);
        assert_eq!(masks("cuda_ipc"), ["0", "0", "2", "2"]);
        assert_eq!(masks("shm"), ["0", "1", "1", "0"]);
    });
}

#[test]
fn a_driver_with_no_gpu_gives_a_reason_and_then_claims_nothing() {
    on_gpu(|| {
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
        let context = Route::Shm.context();
        let error = GpuBuffer::new(MemoryType::Cuda, 8).unwrap_err();
        assert_eq!(error.status(), Status::NoDevice);
        assert!(error.to_string().starts_with("cannot start CUDA: "), "{error}");
        context.domains().iter().for_each(|domain| domain.calibrate());
        assert_eq!(shown("cuda_copy", "capability/alloc_mem_types"), "0");
        Pair::new(Transport::Cma).settle();
    });
}

#[test]
fn bad_requests_are_refused() {
    on_gpu(|| {
        assert_eq!(status(GpuBuffer::new(MemoryType::Cuda, 1 << 50)), Status::NoMemory);
        assert_eq!(status(device_room(8).split_off(9)), Status::OutOfRange);
        assert_eq!(status(device_room(8).write(5, b"four")), Status::OutOfRange);
        // SAFETY: it is refused.
        assert_eq!(status(unsafe { GpuBuffer::from_raw([0u8; 8].as_mut_ptr(), 8, ()) }), Status::InvalidAddr);
        assert!(device_room(0).to_vec().unwrap().is_empty());
    });
}

#[test]
fn with_no_driver_there_is_only_the_hosts_memory() {
    if rucx_tests::is_real_gpu() || gpu::Gpu::start().is_ok() {
        return eprintln!("skipped: this machine has a GPU");
    }
    let context = Context::with_config(Transport::Cma.config(&[])).unwrap();
    assert_eq!(context.memory_types(), [MemoryType::Host]);
    let error = GpuBuffer::new(MemoryType::Cuda, 8).unwrap_err();
    assert_eq!(error.to_string(), "NVIDIA's driver, libcuda.so.1, is not installed");
    assert!(!gpu::may_be_loaded());
}
