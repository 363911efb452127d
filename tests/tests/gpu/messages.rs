//! Tagged messages, active messages and streams, between processes.

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::select::{Delivery, Local, Operation, SelectKey};
use rucx_ucp::{AmDelivery, AmId, AmOptions, Context, MemoryType, Pieces, Status, Tag};

use crate::application::{OwnContext, Pointer, copies_under_way, is_driver_loaded};
use crate::over_each_route;
use crate::route::{
    KEEP_MAPPINGS, Route, counted, device_room, on_device, receive_into, send_from, sent_by, succeed,
};
use crate::support::child::Child;
use crate::support::{LARGE, Pair, Transport, assert_same, deadline, finish, pattern, sizes, status};

over_each_route! {
    every_size_goes_from_each_kind_of_memory_to_each,
    active_messages_and_streams_take_device_buffers,
    pieces_are_cut_differently_at_each_end,
    a_short_buffer_is_filled_and_no_more,
    a_receiver_that_has_no_cuda_does_not_load_it,
}

fn pairs_of_kinds() -> impl Iterator<Item = (MemoryType, MemoryType)> {
    let all = MemoryType::ALL.iter().copied();
    all.clone().flat_map(move |from| all.clone().map(move |to| (from, to))).skip(1)
}

fn every_size_goes_from_each_kind_of_memory_to_each(route: Route) {
    let child = Child::spawn(|line| {
        let endpoint = line.connect(&route.worker());
        for (_, to) in pairs_of_kinds() {
            while let size = endpoint.worker().probe(Tag(1)).wait().length
                && size != 3
            {
                assert_same(&receive_into(to, endpoint.worker(), Tag(1), size), &pattern(size as u64, size));
            }
            receive_into(to, endpoint.worker(), Tag(1), 3);
        }
    });
    let endpoint = child.line.connect(&route.worker());
    let staging = 256 << 10;
    let sizes = [sizes(&endpoint), vec![staging - 1, staging, 2 * staging + 1]].concat();
    for (from, _) in pairs_of_kinds() {
        for &size in sizes.iter().filter(|size| **size != 3).chain([&3]) {
            send_from(from, &endpoint, Tag(1), pattern(size as u64, size));
        }
    }
    assert_eq!(sent_by(&endpoint, "rendezvous-ipc") > 0, route == Route::Ipc);
    assert!(sent_by(&endpoint, "rendezvous-pipeline") > 0);
    child.succeeds();
}

fn active_messages_and_streams_take_device_buffers(route: Route) {
    let cases = || {
        [AmDelivery::ByCost, AmDelivery::Whole, AmDelivery::Announced]
            .map(|how| [(how, 9), (how, LARGE)])
            .concat()
    };
    let child = Child::spawn(|line| {
        let endpoint = line.connect(&route.worker());
        for (_, size) in cases() {
            let mut message = endpoint.worker().next_am(AmId(1)).wait_until(deadline()).unwrap();
            assert_eq!(message.header(), b"header");
            assert_same(&succeed(message.fetch(device_room(size))).1.to_vec().unwrap(), &pattern(1, size));
        }
        let parts = [5, LARGE - 5]
            .map(|len| succeed(endpoint.stream_recv_exact(device_room(len))).1.to_vec().unwrap());
        assert_same(&parts.concat(), &pattern(2, LARGE));
    });
    let endpoint = child.line.connect(&route.worker());
    for (delivery, size) in cases() {
        let options = AmOptions { delivery, reply: false };
        succeed(endpoint.send_am_with(AmId(1), b"header", on_device(&pattern(1, size)), options));
    }
    // The two large ones that may wait are mapped. For the short one that must, the table decides.
    let key = SelectKey {
        local: Local::Gpu,
        delivery: Delivery::Rendezvous,
        ..SelectKey::of(Operation::ActiveMessage)
    };
    let table = endpoint.protocols().unwrap().into_iter().find(|table| table.key == key).unwrap();
    let short = u64::from(table.choice(6 + 9).unwrap().protocol.name() == "rendezvous-ipc");
    assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), if route == Route::Ipc { 2 + short } else { 0 });
    succeed(endpoint.stream_send(on_device(&pattern(2, LARGE))));
    child.succeeds();
}

fn pieces_are_cut_differently_at_each_end(route: Route) {
    let child = Child::spawn(|line| {
        let endpoint = line.connect(&route.worker());
        for size in [1000, LARGE, LARGE] {
            let room = Pieces([1, 0, size / 2, size - size / 2 - 1].map(device_room).into());
            let (_, Pieces(pieces)) = succeed(endpoint.worker().recv(Tag(1), room));
            let bytes: Vec<_> = pieces.iter().flat_map(|piece| piece.to_vec().unwrap()).collect();
            assert_same(&bytes, &pattern(3, size));
        }
    });
    let endpoint = child.line.connect(&route.worker());
    for (size, piece) in [(1000, 33), (LARGE, 100_003), (LARGE, LARGE)] {
        succeed(endpoint.send(Tag(1), Pieces(pattern(3, size).chunks(piece).map(on_device).collect())));
    }
    child.succeeds();
}

fn a_short_buffer_is_filled_and_no_more(route: Route) {
    let child = Child::spawn(|line| {
        let (_own, endpoint) = (OwnContext::new(), line.connect(&route.worker()));
        for size in [100, LARGE] {
            let memory = Pointer::device(size);
            memory.upload(&vec![7; size]);
            let receive = endpoint.worker().recv(Tag(1), memory.buffer(size / 2));
            line.tell(b"posted");
            assert_eq!(status(finish(receive)), Status::MessageTruncated);
            assert_same(&memory.download(size), &[pattern(4, size / 2), vec![7; size - size / 2]].concat());
        }
    });
    let endpoint = child.line.connect(&route.worker());
    for size in [100, LARGE] {
        child.line.hear();
        send_from(MemoryType::Cuda, &endpoint, Tag(1), pattern(4, size));
    }
    child.succeeds();
}

fn a_receiver_that_has_no_cuda_does_not_load_it(route: Route) {
    let child = Child::spawn(|line| {
        let endpoint = line.connect(&route.worker());
        assert_same(&receive_into(MemoryType::Host, endpoint.worker(), Tag(1), LARGE), &pattern(5, LARGE));
        assert!(!is_driver_loaded());
    });
    send_from(MemoryType::Cuda, &child.line.connect(&route.worker()), Tag(1), pattern(5, LARGE));
    child.succeeds();
}

#[test]
fn a_mapping_serves_all_of_its_allocation_until_its_address_comes_back_as_another() {
    on_gpu(|| {
        const PART: usize = 2 << 20;
        let child = Child::spawn(|line| {
            let context = Context::with_config(Route::Ipc.config(&[KEEP_MAPPINGS])).unwrap();
            let endpoint = line.connect(&context.worker().unwrap());
            let mappings = || {
                ["open", "misses", "hits", "invalidations"]
                    .map(|it| counted("cuda_ipc", &format!("mappings/{it}")))
            };
            let mut seed = 0;
            let mut receive_both = || {
                for _ in 0..2 {
                    seed += 1;
                    assert_same(
                        &receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), PART),
                        &pattern(seed, PART),
                    );
                }
            };
            receive_both();
            assert_eq!(mappings(), [1, 1, 1, 0]);
            receive_both();
            assert_eq!(mappings(), [1, 2, 2, 1]);
            line.tell(b"done");
            endpoint.failure().wait_until(deadline()).unwrap();
            assert_eq!(mappings()[0], 0, "a peer that has left must not keep memory on the device");
        });
        let (_own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        let addresses = [0, 2].map(|seed| {
            let memory = Pointer::device(3 * PART);
            for (seed, part) in [(seed + 1, memory.add(100)), (seed + 2, memory.add(2 * PART))] {
                part.upload(&pattern(seed, PART));
                succeed(endpoint.send(Tag(1), part.buffer(PART)));
            }
            memory.free();
            memory
        });
        assert_eq!(addresses[0], addresses[1], "the address did not come back, so this shows nothing");
        assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), 4);
        child.line.hear();
        drop(endpoint);
        child.succeeds();
    });
}

#[test]
fn memory_that_has_no_handle_is_staged() {
    on_gpu(|| {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&Route::Ipc.worker());
            assert_same(
                &receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE),
                &pattern(6, LARGE),
            );
        });
        let (_own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        let memory = Pointer::pooled(LARGE);
        memory.upload(&pattern(6, LARGE));
        succeed(endpoint.send(Tag(1), memory.buffer(LARGE)));
        assert_eq!((sent_by(&endpoint, "rendezvous-ipc"), sent_by(&endpoint, "rendezvous-pipeline")), (0, 1));
        child.succeeds();
    });
}

#[test]
fn workers_of_one_process_copy_device_to_device_with_no_handle() {
    on_gpu(|| {
        for transport in [Transport::Local, Transport::Cma] {
            let (pair, size) = (Pair::with(transport, &[("TLS", "sm,cuda")]), (64 << 20) + 5);
            let send = pair.to_b.send(Tag(1), on_device(&pattern(7, size)));
            let (_, room) = pair.finish(pair.b.recv(Tag(1), device_room(size))).unwrap();
            pair.finish(send).unwrap();
            assert_same(&room.to_vec().unwrap(), &pattern(7, size));
            assert_eq!(sent_by(&pair.to_b, "rendezvous-ipc"), 1);
        }
    });
}

#[test]
fn the_gpu_copies_one_part_while_the_transport_moves_another() {
    if is_real_gpu() {
        return eprintln!("skipped: only the stand-in shows its copies under way");
    }
    on_gpu(|| {
        const SIZE: usize = 32 << 20;
        let pair = Pair::with(Transport::Shm, &[("TLS", "posix")]);
        let overlaps = |is_done: &mut dyn FnMut() -> bool| {
            let mut overlapped = false;
            pair.until(|| {
                overlapped |= copies_under_way() > 0;
                is_done().then_some(())
            });
            overlapped
        };
        let (_send, mut receive) =
            (pair.to_b.send(Tag(1), device_room(SIZE)), pair.b.recv(Tag(1), vec![0u8; SIZE]));
        assert!(overlaps(&mut || receive.is_ready()), "the sender never read ahead");
        let (_send, mut receive) =
            (pair.to_b.send(Tag(2), vec![0u8; SIZE]), pair.b.recv(Tag(2), device_room(SIZE)));
        assert!(overlaps(&mut || receive.is_ready()), "the receiver waited for each copy");
        assert_eq!(copies_under_way(), 0);
    });
}
