//! The choice between pinning the host's memory and staging it.
#![allow(unsafe_code)]

use rucx_tests::on_gpu;
use rucx_ucp::raw::{self, Span};
use rucx_ucp::{Access, MemoryType, Tag};

use crate::application::{OwnContext, Pointer, can_pin};
use crate::route::{Route, counted, device_room, receive_into, sent_by, shown};
use crate::support::child::Child;
use crate::support::{LARGE, assert_same, pattern};

const MIB: usize = 1 << 20;

fn context(overrides: &[(&str, &str)]) -> raw::Context {
    raw::Context::new(Route::Ipc.config(overrides), None).unwrap()
}

/// Copies `host` to a device and back, and says how many of the two copies needed no staging.
fn round_trip(context: &raw::Context, host: Span) -> u64 {
    let (device, before) = (device_room(host.len()), counted("cuda_copy", "copies/pinned"));
    let (span, bytes) = (Span::new(device.as_ptr(), device.len()), pattern(before, host.len()));
    // SAFETY: all of it is the test's own.
    unsafe {
        host.copy_from(Span::of(&bytes));
        context.copy(span, host).unwrap();
        host.start().write_bytes(0, host.len());
        context.copy(host, span).unwrap();
        assert_same(std::slice::from_raw_parts(host.start(), host.len()), &bytes);
    }
    counted("cuda_copy", "copies/pinned") - before
}

#[test]
fn a_region_is_pinned_once_staging_it_has_wasted_its_reg_cost() {
    on_gpu(|| {
        // Staging a mebibyte is taken to waste 87 microseconds, so the fifth copy is the first to be worth it.
        let context = context(&[("CUDA_COPY_REG_OVERHEAD", "400us"), ("CUDA_COPY_REG_GROWTH", "0")]);
        let _own = OwnContext::new();
        let region = context.allocate(4 * MIB, None, Access::all()).unwrap();
        let (whole, part) = (region.span(), region.span().skip(MIB + 5).take(MIB));
        assert_eq!([(); 4].map(|()| round_trip(&context, part)), [0, 0, 2, 2]);
        assert_eq!(
            (counted("cuda_copy", "cache/misses"), counted("cuda_copy", "cache/bytes")),
            (1, 4 * MIB as u64)
        );
        assert!(!can_pin(whole.start(), whole.len()));
        drop(region);
        assert_eq!(counted("cuda_copy", "cache/bytes"), 0);
    });
}

#[test]
fn reg_cost_is_measured_before_the_first_choice() {
    on_gpu(|| {
        let context = context(&[]);
        let (estimate, region) =
            (shown("cuda_copy", "reg_cost"), context.allocate(MIB, None, Access::all()).unwrap());
        assert_eq!(shown("cuda_copy", "reg_cost_source"), "estimated");
        assert!((0..1000).any(|_| round_trip(&context, region.span()) == 2), "it was never pinned");
        assert_eq!(shown("cuda_copy", "reg_cost_source"), "measured");
        assert_ne!(shown("cuda_copy", "reg_cost"), estimate);
    });
}

#[test]
fn the_applications_memory_is_pinned_only_by_itself_or_at_its_request() {
    on_gpu(|| {
        let context = context(&[("CUDA_COPY_REG_OVERHEAD", "0"), ("CUDA_COPY_REG_GROWTH", "0")]);
        let (_own, mut bytes) = (OwnContext::new(), vec![0u8; LARGE]);
        let memory = Span::of_mut(&mut bytes);
        assert_eq!(round_trip(&context, Span::new(Pointer::pinned(LARGE).as_ptr(), LARGE)), 2);
        // SAFETY: the vector outlives the region and the pin, and this thread alone uses the worker.
        unsafe {
            let _region = context.map(memory, Access::all()).unwrap();
            assert_eq!(round_trip(&context, memory), 0);
            let worker = raw::Worker::new(&context, raw::ThreadMode::Single, None).unwrap();
            let pinned = worker.enter().pin(memory).unwrap();
            assert!(!can_pin(memory.start(), memory.len()));
            assert_eq!(round_trip(&context, memory.skip(7)), 2);
            drop(pinned);
        }
        assert_eq!(round_trip(&context, memory), 0);
        assert!(can_pin(memory.start(), memory.len()));
    });
}

#[test]
fn a_sender_copies_pinned_memory_straight_into_the_receivers_device() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&Route::Ipc.worker());
            assert_same(
                &receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE),
                &pattern(1, LARGE),
            );
        });
        let (own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        // SAFETY: the memory is this test's, and never freed.
        let bytes = unsafe { std::slice::from_raw_parts_mut(Pointer::pinned(LARGE).as_ptr(), LARGE) };
        bytes.copy_from_slice(&pattern(1, LARGE));
        // The service thread, which may be the one to do the work, has no context either.
        own.put_away();
        endpoint.send_blocking(Tag(1), bytes).unwrap();
        assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), 1);
        assert_eq!(["pinned", "staged"].map(|how| counted("cuda_copy", &format!("copies/{how}"))), [1, 0]);
        child.succeeds();
    });
}

#[test]
fn a_pin_of_a_part_does_not_keep_the_rest_pinned() {
    on_gpu(|| {
        let (context, _own, mut bytes) = (context(&[]), OwnContext::new(), vec![0u8; 4 * MIB]);
        let whole = Span::of_mut(&mut bytes);
        // SAFETY: this thread alone uses the worker.
        let worker = unsafe { raw::Worker::new(&context, raw::ThreadMode::Single, None) }.unwrap();
        // SAFETY: the vector outlives the pins.
        let [of_whole, _of_part] =
            [whole, whole.take(MIB)].map(|it| unsafe { worker.enter().pin(it) }.unwrap());
        assert_eq!(round_trip(&context, whole.take(MIB)), 2);
        drop(of_whole);
        assert!(can_pin(whole.skip(2 * MIB).start(), MIB), "memory that may now be freed is still pinned");
        assert_eq!(round_trip(&context, whole.take(MIB)), 2);
    });
}
