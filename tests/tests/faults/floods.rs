//! More than there is room for: messages, memory, descriptors and bytes in one message.

use std::time::{Duration, Instant};

use rucx_ucp::{AmId, Context, Endpoint, Status, Tag};
use rustix::process::Resource;

use crate::confine::{limit, use_up_descriptors};
use crate::over_each_transport;
use crate::process::{Peer, alone, await_death, heap_in_use, memory};
use crate::support::{Transport, assert_same, deadline, finish, progress_until};
use crate::talk::{echo, failure, meet, ping, worker, worker_with};

over_each_transport! { and_verbs:
    a_flood_stays_within_the_budget,
    a_flood_under_a_memory_cap_loses_nothing,
    a_cap_that_comes_between_two_floods_is_noticed,
    active_messages_that_nobody_takes_stay_within_the_budget,
    a_stream_that_nobody_reads_stays_within_the_budget,
    running_out_of_descriptors_is_an_error,
}

const MIB: usize = 1 << 20;
const LATER: Tag = Tag(2);
/// What the transports' buffers, the allocator and the test itself may add.
const SLACK: usize = 3 * MIB;

fn numbered(number: usize) -> Vec<u8> {
    number.to_ne_bytes().repeat(128)
}

/// Starts `count` sends of 1 KiB, says how many are still open behind a later tag, and waits for them all.
fn flood(endpoint: &Endpoint, count: usize) {
    let mut sends: Vec<_> = (0..count).map(|number| endpoint.send(Tag(1), numbered(number))).collect();
    finish(endpoint.send_sync(LATER, "")).unwrap();
    let open = sends.iter_mut().map(|send| usize::from(!send.is_ready())).sum::<usize>();
    finish(endpoint.send(LATER, open.to_ne_bytes().to_vec())).unwrap();
    sends.into_iter().for_each(|send| drop(finish(send).unwrap()));
}

/// Lets a flood come in unreceived, and gives the number of its sends that were held back.
fn await_flood(endpoint: &Endpoint) -> usize {
    let receive = || endpoint.worker().recv(LATER, vec![0u8; 8]).wait().unwrap().1;
    receive();
    usize::from_ne_bytes(receive().try_into().unwrap())
}

fn drain(endpoint: &Endpoint, count: usize) {
    // A few at once, since each that was held back takes a round trip.
    for first in (0..count).step_by(500) {
        let receives: Vec<_> = (0..500).map(|_| endpoint.worker().recv(Tag(1), vec![0u8; 1024])).collect();
        (first..)
            .zip(receives)
            .for_each(|(number, got)| assert_same(&finish(got).unwrap().1, &numbered(number)));
    }
}

fn check_flood(transport: Transport, budget: usize, count: usize) {
    alone(|| {
        let worker = worker_with(transport, &[("UNEXPECTED_BUDGET", &budget.to_string())]);
        let (peer, endpoint) = meet(&worker, transport, |line, endpoint| {
            line.hear();
            flood(&endpoint, count);
        });
        // Connecting makes the transport's own buffers.
        endpoint.wait_connected().unwrap();
        let before = memory("RssAnon");
        peer.line.tell(b"");
        let open = await_flood(&endpoint);
        let grown = memory("RssAnon") - before;
        eprintln!("{count} messages, {open} held back: {} MiB", grown / MIB);
        assert!((1..count - budget / 2048).contains(&open), "{open} sends were held back");
        assert!((budget / 2..=budget + 128 * open + SLACK).contains(&grown));
        drain(&endpoint, count);
        progress_until(&[&worker], || (memory("RssAnon") < before + SLACK).then_some(()));
        peer.succeeds();
    });
}

fn a_flood_stays_within_the_budget(transport: Transport) {
    check_flood(transport, 10 * MIB, 14_000);
}

fn a_flood_under_a_memory_cap_loses_nothing(transport: Transport) {
    alone(|| {
        let (peer, endpoint) = meet(&worker(transport), transport, |line, endpoint| {
            line.hear();
            flood(&endpoint, 20_000);
        });
        endpoint.wait_connected().unwrap();
        limit(Resource::Data, memory("VmData") + 20 * MIB);
        peer.line.tell(b"");
        assert!(await_flood(&endpoint) > 0);
        drain(&endpoint, 20_000);
        peer.succeeds();
    });
}

fn a_cap_that_comes_between_two_floods_is_noticed(transport: Transport) {
    const COUNT: usize = 30_000;
    alone(|| {
        let (peer, endpoint) = meet(&worker(transport), transport, |line, endpoint| {
            for _ in 0..2 {
                line.hear();
                flood(&endpoint, COUNT);
            }
        });
        peer.line.tell(b"");
        assert_eq!(await_flood(&endpoint), 0);
        drain(&endpoint, COUNT);
        // The freed heap stays mapped, so the program takes it, and the cap leaves only new memory.
        let _taken = std::hint::black_box((0..COUNT).map(numbered).collect::<Vec<_>>());
        limit(Resource::Data, memory("VmData") + 20 * MIB);
        peer.line.tell(b"");
        assert!(await_flood(&endpoint) > 0);
        drain(&endpoint, COUNT);
        peer.succeeds();
    });
}

const PIECE: usize = 4096;
const PIECES: usize = 2000;

/// For traffic that arrives in order or not at all: the sender stalls, and goes on once it is taken.
fn check_stall(transport: Transport, send: fn(&Endpoint, Vec<u8>), take: fn(&Endpoint) -> Vec<u8>) {
    alone(|| {
        let worker = worker_with(transport, &[("UNEXPECTED_BUDGET", "2M")]);
        let (peer, endpoint) = meet(&worker, transport, |line, endpoint| {
            line.hear();
            (0..PIECES).for_each(|number| send(&endpoint, numbered(number).repeat(4)));
        });
        let (before, mut last) = (heap_in_use(), 0);
        peer.line.tell(b"");
        progress_until(&[&worker], || (heap_in_use() > before + MIB).then_some(()));
        while heap_in_use() > last {
            last = heap_in_use();
            worker.probe(LATER).wait_until(Instant::now() + Duration::from_millis(100));
        }
        assert!(last < before + 3 * MIB);
        (0..PIECES).for_each(|number| assert_same(&take(&endpoint), &numbered(number).repeat(4)));
        peer.succeeds();
    });
}

fn active_messages_that_nobody_takes_stay_within_the_budget(transport: Transport) {
    check_stall(
        transport,
        |endpoint, bytes| endpoint.send_am_blocking(AmId(1), &bytes, b"").unwrap(),
        |endpoint| endpoint.worker().next_am(AmId(1)).wait_until(deadline()).unwrap().header().to_vec(),
    );
}

fn a_stream_that_nobody_reads_stays_within_the_budget(transport: Transport) {
    check_stall(
        transport,
        |endpoint, bytes| drop(finish(endpoint.stream_send(bytes)).unwrap()),
        |endpoint| finish(endpoint.stream_recv_exact(vec![0u8; PIECE])).unwrap().1,
    );
}

/// At each step of start-up and of connecting in turn, until there are enough.
fn running_out_of_descriptors_is_an_error(transport: Transport) {
    alone(|| {
        let server = Peer::start(|line| {
            let worker = worker(transport);
            line.tell(&worker.address().to_bytes());
            await_death();
        });
        let address = rucx_ucp::Address::from_bytes(&server.line.hear()).unwrap();
        let config = transport.config(&[]);
        let refusals = (0..).map_while(|spare| {
            let _taken = use_up_descriptors(spare);
            let connect =
                || Context::with_config(config.clone())?.worker()?.connect(&address)?.wait_connected();
            connect().err()
        });
        let refusals: Vec<_> = refusals.take(40).map(|error| error.to_string()).collect();
        assert!((5..40).contains(&refusals.len()), "{refusals:#?}");
        assert!(refusals.iter().all(|error| error.contains("RLIMIT_NOFILE")), "{refusals:#?}");
    });
}

/// A server that has no descriptor for a client keeps it waiting, and loses none of its messages.
#[test]
fn a_server_out_of_descriptors_recovers() {
    for (transport, spare) in [(Transport::Tcp, 0), (Transport::Cma, 0), (Transport::Cma, 2)] {
        let server = Peer::start(|line| {
            let worker = worker(transport);
            let taken = use_up_descriptors(spare);
            line.tell(&worker.address().to_bytes());
            line.hear();
            drop(taken);
            echo(&line.connect(&worker));
        });
        let client = worker(transport);
        let endpoint = client.connect(&rucx_ucp::Address::from_bytes(&server.line.hear()).unwrap()).unwrap();
        assert!(!endpoint.send(Tag(7), "early").ready_by(Instant::now() + Duration::from_millis(150)));
        server.line.tell(b"");
        drop(server.line.connect(&client));
        ping(&endpoint, 8);
    }
}

/// An active message has no receive to fail, so one that cannot be held must fail at its sender.
#[test]
fn a_message_that_can_never_be_held_fails_at_its_sender() {
    let whole = rucx_ucp::AmOptions { reply: false, delivery: rucx_ucp::AmDelivery::Whole };
    let (peer, endpoint) = meet(&worker(Transport::Shm), Transport::Shm, |line, endpoint| {
        limit(Resource::Data, memory("VmData") + 16 * MIB);
        line.tell(b"");
        failure(&endpoint);
    });
    peer.line.hear();
    let sent = finish(endpoint.send_am_with(AmId(1), b"", vec![0u8; 200 * MIB], whole));
    assert_eq!(sent.unwrap_err().error.status(), Status::ConnectionReset);
}

/// `make test-large` and `make test-rdma-large`.
mod large {
    use super::*;
    use crate::guest::over_verbs;

    const TRANSPORTS: [Transport; 3] = [Transport::Cma, Transport::Shm, Transport::Tcp];

    #[test]
    #[ignore = "needs half a gigabyte"]
    fn a_flood_stays_within_the_default_budget() {
        TRANSPORTS.into_iter().for_each(check_default_budget);
    }

    #[test]
    #[ignore = "runs in the RDMA guest"]
    fn a_flood_stays_within_the_default_budget_over_verbs() {
        over_verbs(check_default_budget);
    }

    fn check_default_budget(transport: Transport) {
        check_flood(transport, 128 * MIB, 200_000);
    }

    #[test]
    #[ignore = "needs 5 GiB"]
    fn messages_past_32_bits_arrive_whole() {
        check_past_32_bits(&TRANSPORTS);
    }

    #[test]
    #[ignore = "runs in the RDMA guest"]
    fn messages_past_32_bits_arrive_whole_over_verbs() {
        over_verbs(|verbs| check_past_32_bits(&[verbs]));
    }

    fn check_past_32_bits(transports: &[Transport]) {
        const STRIDE: usize = 16 * MIB - 1;
        let marks = |size: usize| (0..size).step_by(STRIDE).chain([size - 1]).zip((1..=255).cycle());
        // Pages that are never written cost the sender nothing.
        let message = |size| {
            let mut bytes = vec![0u8; size];
            marks(size).for_each(|(at, mark)| bytes[at] = mark);
            bytes
        };
        let (sizes, mut room) = ([(1 << 31) + 100, (1 << 32) + 1], vec![0u8; (1 << 32) + 2]);
        for &transport in transports {
            let peer = Peer::start(|line| {
                let endpoint = line.connect(&worker(transport));
                sizes.iter().for_each(|size| endpoint.send_blocking(Tag(1), &message(*size)).unwrap());
            });
            let endpoint = peer.line.connect(&worker(transport));
            for size in sizes {
                room.iter_mut().step_by(4096).for_each(|byte| *byte = 0xff);
                room[size - 1..=size].fill(0xff);
                assert_eq!(endpoint.worker().recv_blocking(Tag(1), &mut room).unwrap().length, size);
                assert_same(&room[..size], &message(size));
                assert_eq!(room[size], 0xff);
            }
            peer.succeeds();
        }
    }
}
