//! What has been sent arrives, and a buffer that has been given back is left alone.

use std::thread::sleep;
use std::time::Duration;

use rucx_ucp::{Access, Address, AmDelivery, AmId, AmOptions, Endpoint, Status, Tag};

use crate::guest::over_verbs;
use crate::over_each_transport;
use crate::process::{Peer, await_death, die};
use crate::support::{Transport, assert_same, deadline, finish, pattern};
use crate::talk::{echo, failure, hear_key, meet, ping, worker, worker_with};

over_each_transport! { and_verbs:
    completed_sends_survive_close,
    completed_sends_survive_destroying_the_worker,
    completed_sends_survive_exit,
    a_killed_sender_leaves_a_prefix,
    closing_needs_nothing_of_the_peer,
    a_buffer_given_back_is_not_written,
    a_buffer_given_back_is_not_delivered,
}

const MESSAGES: u64 = 300;

fn message(number: u64) -> Vec<u8> {
    pattern(number, [8, 900, 12_000][number as usize % 3])
}

/// The receiver is slow, and keeps sending, so the sender always leaves with input unread and output queued.
/// Gives how many messages it got, whole and in order, before it was told that the sender had gone.
fn receive_slowly(transport: Transport, leave: fn(Endpoint)) -> u64 {
    let worker = worker(transport);
    let peer = Peer::start(|line| {
        let endpoint = line.connect(&worker_with(transport, &[("RNDV_THRESH", "inf")]));
        for number in 0..MESSAGES {
            endpoint.send_blocking(Tag(1), &message(number)).unwrap();
        }
        leave(endpoint);
    });
    let endpoint = peer.line.connect(&worker);
    for number in 0.. {
        let mut receive = worker.recv(Tag(1), vec![0u8; 12_000]);
        let deadline = deadline();
        while !receive.is_ready() && endpoint.failure().now().is_none() {
            assert!(std::time::Instant::now() < deadline, "message {number} never came");
            drop(endpoint.send(Tag(2), vec![0u8; 3000]));
            sleep(Duration::from_millis(2));
            worker.progress();
        }
        receive.cancel();
        let Ok((envelope, bytes)) = finish(receive) else { return number };
        assert_same(&bytes[..envelope.length], &message(number));
    }
    unreachable!()
}

fn close_by_force(endpoint: Endpoint) {
    let worker = endpoint.worker().clone();
    finish(endpoint.abort()).unwrap();
    sleep(Duration::from_millis(50));
    drop(worker);
}

fn destroy_the_worker(endpoint: Endpoint) {
    drop(endpoint);
    die(());
}

fn exit(_kept: Endpoint) {
    std::process::exit(0);
}

fn completed_sends_survive_close(transport: Transport) {
    assert_eq!(receive_slowly(transport, close_by_force), MESSAGES);
}

fn completed_sends_survive_destroying_the_worker(transport: Transport) {
    assert_eq!(receive_slowly(transport, destroy_the_worker), MESSAGES);
}

fn completed_sends_survive_exit(transport: Transport) {
    assert_eq!(receive_slowly(transport, exit), MESSAGES);
}

fn a_killed_sender_leaves_a_prefix(transport: Transport) {
    let received = receive_slowly(transport, die);
    let is_remote = matches!(transport, Transport::Tcp | Transport::Verbs);
    assert!(received == MESSAGES || is_remote && received > 0, "{received}");
}

/// More senders than a stopped receiver has buffers for: sends complete that its device has not taken.
#[test]
#[ignore = "runs in the RDMA guest"]
fn completed_sends_that_wait_for_buffers_survive_over_verbs() {
    const EACH: u64 = 6;
    let ways: [fn(Endpoint); 3] = [close_by_force, destroy_the_worker, exit];
    let leavers = || (0..9).map(Tag).zip(ways.into_iter().cycle());
    over_verbs(|verbs| {
        let receiver = Peer::start(|line| {
            let worker = worker_with(verbs, &[("IB_RX_QUEUE_LEN", "32"), ("MAX_RNDV_RAILS", "1")]);
            line.tell(&worker.address().to_bytes());
            for tag in leavers().map(|(tag, _)| tag) {
                finish(worker.recv(tag, Vec::<u8>::new())).unwrap();
            }
            // The receives' patience must not run while this process is stopped.
            line.hear();
            for (tag, number) in leavers().flat_map(|(tag, _)| (0..EACH).map(move |number| (tag, number))) {
                assert_same(&finish(worker.recv(tag, vec![0u8; 5000])).unwrap().1, &pattern(number, 5000));
            }
        });
        let address = Address::from_bytes(&receiver.line.hear()).unwrap();
        let start = |(tag, leave): (Tag, fn(Endpoint))| {
            let sender = Peer::start(|line| {
                let settings = [("RNDV_THRESH", "inf"), ("LINGER", "inf")];
                let endpoint = worker_with(verbs, &settings).connect(&address).unwrap();
                finish(endpoint.send_sync(tag, "")).unwrap();
                line.tell(b"");
                line.hear();
                (0..EACH).for_each(|number| drop(finish(endpoint.send(tag, pattern(number, 5000))).unwrap()));
                line.tell(b"");
                leave(endpoint);
            });
            sender.line.hear();
            sender
        };
        let senders: Vec<_> = leavers().map(start).collect();
        receiver.stop();
        senders.iter().for_each(|sender| sender.line.tell(b""));
        senders.iter().for_each(|sender| drop(sender.line.hear()));
        sleep(Duration::from_millis(1500));
        receiver.resume();
        receiver.line.tell(b"");
        receiver.succeeds();
    });
}

fn closing_needs_nothing_of_the_peer(transport: Transport) {
    let worker = worker_with(transport, &[("LINGER", "inf")]);
    let (peer, endpoint) = meet(&worker, transport, |line, endpoint| {
        finish(endpoint.send(Tag(1), "")).unwrap();
        line.hear();
        assert_eq!(finish(endpoint.worker().recv(Tag(1), vec![0u8; 4])).unwrap().1, b"kept");
    });
    finish(worker.recv(Tag(1), Vec::<u8>::new())).unwrap();
    peer.stop();
    finish(endpoint.send(Tag(1), "kept")).unwrap();
    let unmatched = endpoint.send_sync(Tag(2), "never received");
    finish(endpoint.close()).unwrap();
    drop((unmatched, worker));
    peer.resume();
    peer.line.tell(b"");
    peer.succeeds();
}

const BIG: usize = 24 << 20;

/// The peer is in the middle of writing when a get's endpoint is closed, and when its region is taken back.
fn a_buffer_given_back_is_not_written(transport: Transport) {
    let worker = worker(transport);
    let region = worker.context().register(vec![0u8; BIG], Access::all()).unwrap();
    let (peer, endpoint) = meet(&worker, transport, |line, endpoint| {
        let theirs = hear_key(line);
        let ours = endpoint.worker().context().register(vec![1u8; BIG], Access::all()).unwrap();
        line.tell(&ours.packed_key());
        while endpoint
            .put_blocking(&theirs, 0, &vec![1u8; BIG])
            .and_then(|()| endpoint.flush().wait())
            .is_ok()
        {}
        line.tell(b"refused");
        await_death();
    });
    peer.line.tell(&region.packed_key());
    let get = endpoint.get(&hear_key(&peer.line), 0, vec![0u8; BIG]);
    while region.word(region.as_ptr().align_offset(8)).unwrap().load(std::sync::atomic::Ordering::Relaxed)
        == 0
    {
        worker.progress();
    }
    finish(endpoint.abort()).unwrap();
    let mut buffers = [finish(get).unwrap_or_else(|failed| failed.buffer), region.into_vec().unwrap()];
    buffers.iter_mut().for_each(|buffer| buffer.fill(2));
    assert_eq!(peer.line.hear(), b"refused");
    worker.progress();
    buffers.iter().for_each(|buffer| assert_same(buffer, &vec![2u8; BIG]));
}

/// The sender closes by force in mid-transfer and reuses its buffer. The receiver gets an error or the old
/// bytes, and nothing is written afterwards.
fn a_buffer_given_back_is_not_delivered(transport: Transport) {
    let worker = worker(transport);
    for delay in [0, 300, 1500, 4000].map(Duration::from_micros) {
        let (peer, endpoint) = meet(&worker, transport, |line, endpoint| {
            let worker = endpoint.worker().clone();
            let options = AmOptions { reply: true, delivery: AmDelivery::Announced };
            let mut send = endpoint.send_am_with(AmId(1), b"", vec![1u8; BIG], options);
            finish(worker.recv(Tag(1), Vec::<u8>::new())).unwrap();
            send.ready_by(std::time::Instant::now() + delay);
            finish(endpoint.abort()).unwrap();
            let mut buffer = finish(send).unwrap_or_else(|failed| failed.buffer);
            buffer.fill(2);
            echo(&line.connect(&worker));
        });
        let fetch = worker.next_am(AmId(1)).wait_until(deadline()).unwrap().fetch_to_vec();
        finish(endpoint.send(Tag(1), "")).unwrap();
        let mut buffer = match finish(fetch) {
            Ok((_, buffer)) => {
                assert_same(&buffer, &vec![1u8; BIG]);
                buffer
            }
            Err(failed) => {
                assert_eq!(failed.error.status(), Status::ConnectionReset);
                failed.buffer
            }
        };
        buffer.fill(3);
        ping(&peer.line.connect(&worker), 8);
        assert_same(&buffer, &vec![3u8; BIG]);
    }
}

/// A receive fails, as its worker shuts down, while the sender is copying into it.
#[test]
#[allow(unsafe_code)]
fn shutting_down_outwaits_a_sender_that_is_copying() {
    use rucx_ucp::raw::{self, Data, Span, TagMask, ThreadMode, UserData};
    let config = Transport::Cma.config(&[("RNDV_SCHEME", "put")]);
    let context = raw::Context::new(config, None).unwrap();
    for _ in 0..8 {
        let mut buffer = vec![0u8; BIG];
        // SAFETY: one thread uses it.
        let ours = unsafe { raw::Worker::new(&context, ThreadMode::Single, None) }.unwrap();
        let peer = Peer::start(|_| {
            let endpoint = worker(Transport::Cma).connect(ours.address()).unwrap();
            drop(finish(endpoint.send(Tag(1), vec![1u8; BIG])));
            failure(&endpoint);
        });
        let place = Span::of_mut(&mut buffer);
        // SAFETY: the buffer outlives the worker, and only this byte is looked at meanwhile.
        unsafe {
            ours.enter().tag_recv(Tag(1), TagMask::ALL, Data::Bytes(place), UserData(0)).unwrap();
            while place.start().read_volatile() == 0 {
                ours.enter().progress();
            }
        }
        drop(ours);
        let written = |buffer: &[u8]| buffer.iter().step_by(4096).filter(|byte| **byte != 0).count();
        let at_return = written(&buffer);
        peer.succeeds();
        assert_eq!(written(std::hint::black_box(&buffer)), at_return);
    }
}
