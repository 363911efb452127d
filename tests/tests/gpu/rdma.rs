//! A GPU's memory over RDMA: by GPUDirect, or staged through registered buffers.
//!
//! On a real GPU, those that need no particular device run if the machine has one.
#![allow(unsafe_code)]

use std::{env, fs};

use rucx_tests::{is_real_gpu, on_gpu_with_rdma, scratch};
use rucx_ucp::raw::{self, Data, Event, SendMode, Span, Started, UserData};
use rucx_ucp::{Access, Config, Context, GpuBuffer, MemoryType, Pieces, RemoteKey, Status, Tag};
use rustix::process::{Signal, getpid, kill_process};

use crate::application::{CHUNK, OwnContext, Pointer, Sharing, copies_under_way, fail_copies_after, waits};
use crate::route::{device_room, holding, on_device, sent_by, stop};
use crate::support::child::Child;
use crate::support::{
    LARGE, Pair, Transport, assert_same, finish, finish_on, pattern, progress_until, status, traffic,
};

const DIRECT: &str = "rendezvous-rdma";
const STAGED: &str = "rendezvous-staged";
const PIPELINE: &str = "rendezvous-pipeline";
const NO_DIRECT: &[(&str, &str)] = &[("IB_GPU_DIRECT_RDMA", "n")];
/// More than the slots of a relay hold.
const LONG: usize = (9 << 20) + 5;

fn config(overrides: &[(&str, &str)]) -> Config {
    // So that the choice of protocol does not hang on a measurement.
    let costs = [("MLX5_0_REG_OVERHEAD", "16us"), ("MLX5_0_REG_GROWTH", "0"), ("WARN_INVALID_CONFIG", "n")];
    let costs = if is_real_gpu() { &[][..] } else { &costs };
    Transport::Tcp.config(&[&[("TLS", "rc"), ("NET_DEVICES", "all")], costs, overrides].concat())
}

pub fn context(overrides: &[(&str, &str)]) -> Context {
    Context::with_config(config(overrides)).unwrap()
}

fn pair(a: &[(&str, &str)], b: &[(&str, &str)]) -> Pair {
    let pair = Pair::between(context(a).worker().unwrap(), context(b).worker().unwrap());
    pair.settle();
    pair
}

/// Runs `test` on the stand-ins, with these words for the RDMA device and for the GPU.
pub fn with(device: &str, gpu: &str, test: impl FnOnce()) {
    if is_real_gpu() {
        return eprintln!("skipped: it needs the stand-ins");
    }
    on_gpu_with_rdma(|| {
        // A child is on its parent's fabric.
        let fresh = env::var_os("STAND_IN_GPU").is_none().then(scratch);
        // SAFETY: no other thread is running.
        unsafe {
            fresh.iter().for_each(|folder| env::set_var("FAKE_VERBS_DIR", folder.path()));
            env::set_var("FAKE_VERBS", format!("mlx5_0,{device}"));
            env::set_var("STAND_IN_GPU", gpu);
        }
        let _own = OwnContext::new();
        test();
    });
}

pub const MODERN: &str = "dma-buf peer-memory ordering flush";

/// The same on a recent machine, or on this one if it has an active port.
pub fn on_any(test: impl FnOnce()) {
    if !is_real_gpu() {
        return with("dmabuf,peermem", MODERN, test);
    }
    if Context::with_config(Transport::Tcp.config(&[("TLS", "rc"), ("NET_DEVICES", "all")])).is_err() {
        return eprintln!("skipped: this machine has no RDMA device");
    }
    on_gpu_with_rdma(|| {
        let _own = OwnContext::new();
        test();
    });
}

/// How many lines of the stand-in's log are of this kind.
pub fn logged(what: &str) -> usize {
    log().lines().filter(|line| line.split(' ').nth(2) == Some(what)).count()
}

fn log() -> String {
    fs::read_to_string(format!("{}/verbs.log", env::var("FAKE_VERBS_DIR").unwrap())).unwrap()
}

#[track_caller]
fn pass(pair: &Pair, from: GpuBuffer, to: GpuBuffer, expected: &[u8]) {
    let send = pair.to_b.send(Tag(1), from);
    let (_, to) = pair.finish(pair.b.recv(Tag(1), to)).unwrap();
    pair.finish(send).unwrap();
    assert_same(&to.to_vec().unwrap(), expected);
}

#[track_caller]
fn pass_large(pair: &Pair, seed: u64) {
    pass(pair, on_device(&pattern(seed, LARGE)), device_room(LARGE), &pattern(seed, LARGE));
}

#[test]
fn messages_of_every_size_arrive_between_every_kind_of_memory() {
    on_any(|| {
        use MemoryType::*;
        for pair in [pair(&[], &[]), pair(NO_DIRECT, NO_DIRECT), pair(NO_DIRECT, &[]), pair(&[], NO_DIRECT)] {
            for (from, to) in [(Cuda, Cuda), (Cuda, Host), (Host, Cuda), (CudaManaged, CudaManaged)] {
                for len in [1, 70_001, 512 << 10, LARGE] {
                    let data = pattern(len as u64, len);
                    pass(&pair, holding(from, &data), GpuBuffer::new(to, len).unwrap(), &data);
                }
            }
            if is_real_gpu() {
                println!("sent by: {:?}", traffic(&pair.to_b));
            }
        }
    });
}

fn is_registered_by(expected: [usize; 2]) {
    let pair = pair(&[], &[]);
    let (from, to) = (Pointer::device(2 * LARGE), Pointer::device(2 * LARGE));
    for (seed, offset) in [(1, 0), (2, LARGE)] {
        from.add(offset).upload(&pattern(seed, LARGE));
        pass(&pair, from.add(offset).buffer(LARGE), to.add(offset).buffer(LARGE), &pattern(seed, LARGE));
    }
    assert_eq!(sent_by(&pair.to_b, DIRECT), 2);
    assert_eq!(["dma-buf", "peer-memory"].map(logged), expected);
}

#[test]
fn dma_buf_comes_first_and_an_allocation_is_registered_once() {
    with("dmabuf,peermem", MODERN, || is_registered_by([2, 0]));
}

#[test]
fn the_module_serves_a_kernel_that_takes_no_dma_buf() {
    with("peermem", MODERN, || is_registered_by([0, 2]));
}

#[test]
fn the_module_serves_a_gpu_that_makes_no_dma_buf() {
    with("dmabuf,peermem", "peer-memory ordering", || is_registered_by([0, 2]));
}

/// As in a container with no userfaultfd.
#[test]
fn it_is_chosen_though_the_hosts_memory_has_no_cache() {
    with("dmabuf", MODERN, || {
        let uncached = [("RCACHE_ENABLE", "n"), ("MLX5_0_REG_GROWTH", "0.2ns")];
        let pair = pair(&uncached, &uncached);
        pass_large(&pair, 1);
        assert_eq!((sent_by(&pair.to_b, DIRECT), logged("dma-buf")), (1, 2));
    });
}

fn is_staged_with_no_wait() {
    let (pair, data) = (pair(&[], &[]), pattern(1, LONG));
    let (from, to) = (on_device(&data), device_room(LONG));
    let before = waits();
    let send = pair.to_b.send(Tag(1), from);
    let (_, to) = pair.finish(pair.b.recv(Tag(1), to)).unwrap();
    pair.finish(send).unwrap();
    assert_eq!((waits() - before, sent_by(&pair.to_b, STAGED)), (0, 1));
    assert_same(&to.to_vec().unwrap(), &data);
}

#[test]
fn with_neither_it_is_staged_and_nothing_waits_for_the_gpu() {
    with("", MODERN, is_staged_with_no_wait);
}

#[test]
fn a_gpu_that_refuses_both_is_staged() {
    with("dmabuf,peermem", "", is_staged_with_no_wait);
}

#[test]
fn a_receiver_stages_what_its_device_reads_from_a_registered_buffer() {
    with("dmabuf", MODERN, || {
        let pair = pair(&[], NO_DIRECT);
        pass(&pair, on_device(&pattern(1, LONG)), device_room(LONG), &pattern(1, LONG));
        assert_eq!((sent_by(&pair.to_b, DIRECT), logged("dma-buf")), (1, 1));
    });
}

#[test]
fn memory_that_may_move_is_never_registered() {
    with("dmabuf,peermem", MODERN, || {
        let pair = pair(&[], &[]);
        for allocate in [Pointer::pooled, Pointer::managed] {
            let from = allocate(LARGE);
            from.upload(&pattern(1, LARGE));
            pass(&pair, from.buffer(LARGE), allocate(LARGE).buffer(LARGE), &pattern(1, LARGE));
        }
        assert_eq!((sent_by(&pair.to_b, STAGED), logged("dma-buf") + logged("peer-memory")), (2, 0));
    });
}

#[test]
fn an_address_that_comes_back_is_registered_again() {
    on_any(|| {
        let pair = pair(&[], &[]);
        for seed in 1..4 {
            let (from, to) = (Pointer::device(LARGE), Pointer::device(LARGE));
            from.upload(&pattern(seed, LARGE));
            pass(&pair, from.buffer(LARGE), to.buffer(LARGE), &pattern(seed, LARGE));
            [from, to].into_iter().for_each(Pointer::free);
        }
        assert!(is_real_gpu() || sent_by(&pair.to_b, DIRECT) == 3);
    });
}

#[test]
fn a_buffer_is_registered_again_once_one_of_its_chunks_has_been_replaced() {
    on_any(|| {
        let (pair, memory) = (pair(&[], &[]), Pointer::chunked(LARGE, Sharing::None));
        for seed in 1..4 {
            memory.upload(&pattern(seed, LARGE));
            pass(&pair, memory.buffer(LARGE), device_room(LARGE), &pattern(seed, LARGE));
            memory.add(CHUNK).unmap_chunk();
            memory.add(CHUNK).map_chunk(Sharing::None);
        }
        assert!(is_real_gpu() || sent_by(&pair.to_b, DIRECT) == 3);
    });
}

#[test]
fn freed_memory_is_unpinned_though_the_program_calls_nothing() {
    with("dmabuf", MODERN, || {
        let pair = pair(&[], &[]);
        pass_large(&pair, 1);
        progress_until(&[], || (logged("unpin") == 2).then_some(()));
    });
}

#[test]
fn a_full_window_on_the_bus_is_cleared_of_what_is_not_in_use() {
    with("dmabuf,bar=8", MODERN, || {
        let context = context(&[]);
        let pair = Pair::between(context.worker().unwrap(), context.worker().unwrap());
        for seed in 1..4 {
            let (from, to) = (Pointer::device(4 * LARGE), Pointer::device(LARGE));
            from.upload(&pattern(seed, LARGE));
            pass(&pair, from.buffer(LARGE), to.buffer(LARGE), &pattern(seed, LARGE));
        }
        assert_eq!((sent_by(&pair.to_b, DIRECT), logged("dma-buf")), (3, 6));
    });
}

/// Puts and gets between device memory. Says how many of the two were a device's work.
fn put_and_get() -> u64 {
    let (pair, owner) = {
        let owner = context(&[]);
        (Pair::between(context(&[]).worker().unwrap(), owner.worker().unwrap()), owner)
    };
    let region = owner.register_gpu(device_room(LARGE), Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    pair.finish(pair.to_b.put(&key, 0, on_device(&pattern(1, LARGE)))).unwrap();
    let room = pair.finish(pair.to_b.get(&key, 0, device_room(LARGE))).unwrap();
    assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE));
    let direct = sent_by(&pair.to_b, "rdma-zero-copy");
    pair.finish(pair.to_b.put(&key, 1, vec![7u8; 8])).unwrap();
    assert_eq!(pair.finish(pair.to_b.get(&key, 1, vec![0u8; 8])).unwrap(), [7; 8]);
    // A put that went in messages is still on its way to the device.
    pair.finish(pair.to_b.put(&key, 0, holding(MemoryType::CudaManaged, &pattern(2, LARGE)))).unwrap();
    assert_same(&pair.finish(pair.to_b.get(&key, 0, vec![0u8; LARGE])).unwrap(), &pattern(2, LARGE));
    assert_same(&region.into_buffer().to_vec().unwrap(), &pattern(2, LARGE));
    direct
}

#[test]
fn puts_and_gets_go_straight_between_gpus() {
    on_any(|| assert!(put_and_get() == 2 || is_real_gpu()));
}

#[test]
fn where_kernels_may_miss_a_write_a_receive_is_flushed_and_no_peer_writes() {
    with("dmabuf", "dma-buf flush", || {
        let pair = pair(&[], &[]);
        pass_large(&pair, 1);
        assert_eq!((sent_by(&pair.to_b, DIRECT), logged("dma-buf")), (1, 2));
        assert_eq!(put_and_get(), 0);
    });
}

#[test]
fn where_it_cannot_be_flushed_either_only_the_source_is_registered() {
    with("dmabuf", "dma-buf", || {
        let pair = pair(&[], &[]);
        pass_large(&pair, 1);
        assert_eq!((sent_by(&pair.to_b, DIRECT), logged("dma-buf")), (1, 1));
    });
}

#[test]
fn many_messages_are_staged_both_ways_at_once() {
    on_any(|| {
        let pair = pair(NO_DIRECT, NO_DIRECT);
        let ends = [(&pair.to_b, &pair.b), (pair.to_a(), &pair.a)];
        let started: Vec<_> = (0..12)
            .map(|seed| {
                let ((endpoint, worker), len) = (ends[seed as usize % 2], LARGE - 99_999 * seed as usize);
                let halves = Pieces(vec![device_room(len / 2), device_room(len - len / 2)]);
                (
                    endpoint.send(Tag(seed), on_device(&pattern(seed, len))),
                    worker.recv(Tag(seed), halves),
                    pattern(seed, len),
                )
            })
            .collect();
        for (send, receive, expected) in started {
            let Pieces(halves) = pair.finish(receive).unwrap().1;
            assert_same(
                &halves.iter().flat_map(|half| half.to_vec().unwrap()).collect::<Vec<_>>(),
                &expected,
            );
            pair.finish(send).unwrap();
        }
        assert_eq!(ends.map(|(endpoint, _)| sent_by(endpoint, STAGED)), [6, 6]);
    });
}

#[test]
fn a_staged_message_is_truncated_to_its_receive() {
    on_any(|| {
        let (pair, room) = (pair(NO_DIRECT, NO_DIRECT), Pointer::device(LARGE));
        room.upload(&vec![0; LARGE]);
        let send = pair.to_b.send(Tag(1), on_device(&pattern(1, LARGE)));
        assert_eq!(
            status(pair.finish(pair.b.recv(Tag(1), room.buffer(LARGE - 9)))),
            Status::MessageTruncated
        );
        pair.finish(send).unwrap();
        assert_same(&room.download(LARGE), &[&pattern(1, LARGE)[..LARGE - 9], &[0; 9]].concat());
    });
}

/// The abort comes after each number of progress calls in turn, and the next message uses the same slots.
#[test]
fn an_aborted_send_gives_its_receiver_an_error_or_all_of_its_data() {
    with("dmabuf", MODERN, || {
        for pair in [pair(NO_DIRECT, NO_DIRECT), pair(&[], NO_DIRECT)] {
            let failures = (0..40).step_by(3).filter(|&calls| {
                let (endpoint, source) = (pair.a.connect(pair.b.address()).unwrap(), Pointer::device(LARGE));
                source.upload(&pattern(1, LARGE));
                let (send, receive) =
                    (endpoint.send(Tag(2), source.buffer(LARGE)), pair.b.recv(Tag(2), device_room(LARGE)));
                (0..calls).for_each(|_| _ = pair.a.progress() + pair.b.progress());
                drop(endpoint.abort());
                drop(pair.finish(send));
                source.upload(&pattern(3, LARGE));
                pass_large(&pair, 2);
                let received = pair.finish(receive);
                source.free();
                received.map(|(_, room)| assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE))).is_err()
            });
            assert!(failures.count() > 0);
            assert_eq!(copies_under_way(), 0);
        }
    });
}

#[test]
fn a_peer_that_is_killed_in_the_middle_fails_what_is_staged_both_ways() {
    with("", MODERN, || {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&context(&[]).worker().unwrap());
            let _send = endpoint.send(Tag(1), device_room(16 * LONG));
            let _receive = endpoint.worker().recv(Tag(2), device_room(16 * LONG));
            progress_until(&[endpoint.worker()], || (logged("rdma") > 8).then_some(()));
            kill_process(getpid(), Signal::KILL).unwrap();
        });
        let endpoint = child.line.connect(&context(&[]).worker().unwrap());
        let (worker, from, to) = (endpoint.worker(), device_room(16 * LONG), device_room(16 * LONG));
        let (send, receive) = (endpoint.send(Tag(2), from), worker.recv(Tag(1), to));
        assert!(finish(send).is_err() && finish(receive).is_err() && logged("rdma") > 8);
        assert_eq!(copies_under_way(), 0);
    });
}

#[test]
fn a_staged_copy_that_fails_is_an_error_at_both_ends() {
    with("", MODERN, || {
        let pair = pair(&[], &[]);
        let failures = (0..).take_while(|&copies| {
            let (from, to) = (on_device(&pattern(1, LARGE)), device_room(LARGE));
            fail_copies_after(Some(copies));
            let (send, receive) = (pair.to_b.send(Tag(1), from), pair.b.recv(Tag(1), to));
            let (sent, received) = (pair.finish(send), pair.finish(receive));
            fail_copies_after(None);
            assert_eq!(sent.is_ok(), received.is_ok());
            received.map(|(_, room)| assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE))).is_err()
        });
        assert_eq!(failures.count(), 2 * LARGE.div_ceil(512 << 10));
    });
}

#[test]
fn either_end_that_can_pin_no_slots_has_the_data_go_in_messages() {
    with("", MODERN, || {
        let (ready, fresh) =
            (context(&[]).worker().unwrap(), [(); 2].map(|()| context(&[]).worker().unwrap()));
        let warm = Pair::between(ready.clone(), context(&[]).worker().unwrap());
        pass_large(&warm, 1);
        let [receiver, sender] = fresh;
        let pairs = [Pair::between(ready.clone(), receiver), Pair::between(sender, ready)];
        pairs.iter().for_each(Pair::settle);
        // SAFETY: the stand-ins read the environment only in the calls of a transfer, and none is under way.
        unsafe { env::set_var("FAKE_VERBS_FULL", "1") };
        for pair in pairs {
            pass_large(&pair, 2);
            assert_eq!([STAGED, PIPELINE].map(|by| sent_by(&pair.to_b, by)), [0, 1]);
        }
    });
}

#[test]
fn a_freed_send_that_a_flush_has_copied_still_arrives() {
    with("", MODERN, || {
        let (receiver, source) = (context(&[]).worker().unwrap(), Pointer::device(LARGE));
        source.upload(&pattern(1, LARGE));
        let context = raw::Context::new(config(&[]), None).unwrap();
        // SAFETY: this thread alone uses the worker.
        let worker = unsafe { raw::Worker::new(&context, raw::ThreadMode::Single, None) }.unwrap();
        let sender = worker.enter();
        let ep = sender.connect(receiver.address(), Default::default()).unwrap();
        let data = Data::Bytes(Span::new(source.as_ptr(), LARGE));
        // SAFETY: the memory stays as it is until the flush has ended.
        let send = unsafe { sender.tag_send(ep, Tag(1), data, SendMode::Synchronous, || Ok(UserData(1))) };
        let Ok(Started::Pending(send)) = send else { panic!("{send:?}") };
        sender.disown(send);
        sender.flush(Some(ep), UserData(2)).unwrap();
        let flushed = progress_until(&[&receiver], || {
            _ = sender.progress();
            let (Event::Completed(UserData(2), outcome), _) = sender.next_event()? else { return None };
            Some(outcome)
        });
        assert!(flushed.error.is_none());
        source.upload(&pattern(2, LARGE));
        let mut receive = receiver.recv(Tag(1), device_room(LARGE));
        progress_until(&[&receiver], || {
            _ = sender.progress();
            receive.is_ready().then_some(())
        });
        assert_same(&receive.wait().unwrap().1.to_vec().unwrap(), &pattern(1, LARGE));
    });
}

#[test]
fn an_aborted_send_keeps_its_registered_buffer_until_the_peer_has_answered() {
    with("peermem", MODERN, || {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&context(&[]).worker().unwrap());
            finish(endpoint.worker().recv(Tag(0), Vec::<u8>::new())).unwrap();
            line.hear();
        });
        let endpoint = child.line.connect(&context(&[("LINGER", "30s")]).worker().unwrap());
        let worker = endpoint.worker().clone();
        finish(endpoint.send_sync(Tag(0), "")).unwrap();
        let resume = stop(&child);
        let mut send = endpoint.send(Tag(1), device_room(LARGE));
        progress_until(&[&worker], || (logged("peer-memory") == 1).then_some(()));
        let close = endpoint.abort();
        (0..10_000).for_each(|_| _ = worker.progress());
        let is_given_back = send.is_ready();
        resume();
        assert!(!is_given_back);
        assert_eq!(status(finish(send)), Status::Canceled);
        finish(close).unwrap();
        child.line.tell(b"");
        child.succeeds();
    });
}

#[test]
fn slots_are_registered_once_however_many_peers_are_staged_to() {
    const PEERS: usize = 6;
    with("", MODERN, || {
        let (context, relays) =
            (context(&[]), || log().lines().filter(|it| it.ends_with(" 2097152")).count());
        let sender = context.worker().unwrap();
        let pairs = [(); PEERS].map(|()| Pair::between(sender.clone(), context.worker().unwrap()));
        pairs.iter().for_each(Pair::settle);
        let workers: Vec<_> = pairs.iter().map(|pair| &pair.b).chain([&sender]).collect();
        let before = relays();
        for _ in 0..3 {
            let buffers = pairs.each_ref().map(|pair| (pair, device_room(LONG), device_room(LONG)));
            let started =
                buffers.map(|(pair, from, to)| (pair.to_b.send(Tag(1), from), pair.b.recv(Tag(1), to)));
            for (send, receive) in started {
                assert!(finish_on(&workers, receive).is_ok() && finish_on(&workers, send).is_ok());
            }
        }
        let made = relays() - before;
        assert!((PEERS + 1..=2 * PEERS).contains(&made), "{made} were registered");
    });
}

/// An exit aborts both receives while the first is being staged, and then waits for a send that has no room.
#[test]
fn a_receive_that_is_aborted_before_its_first_part_ends_its_send() {
    with("", MODERN, || {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&context(&[("LINGER", "30s")]).worker().unwrap());
            let worker = endpoint.worker();
            finish(worker.recv(Tag(0), Vec::<u8>::new())).unwrap();
            drop(endpoint.send(Tag(3), pattern(3, LONG)));
            let _receives = [1, 2].map(|tag| worker.recv(Tag(tag), device_room(8 * LONG)));
            progress_until(&[worker], || (logged("rdma") > 8).then_some(()));
            std::process::exit(0);
        });
        let endpoint = child.line.connect(&context(&[("UNEXPECTED_BUDGET", "1M")]).worker().unwrap());
        let [_first, second] = [1, 2].map(|tag| endpoint.send(Tag(tag), device_room(8 * LONG)));
        finish(endpoint.send(Tag(0), "")).unwrap();
        assert_eq!(status(finish(second)), Status::Canceled);
        assert_same(&finish(endpoint.worker().recv(Tag(3), vec![0u8; LONG])).unwrap().1, &pattern(3, LONG));
        child.succeeds();
    });
}
