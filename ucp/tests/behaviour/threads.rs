//! The three thread modes.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rucx_ucp::op::Receive;
use rucx_ucp::{
    Access, ActiveMessage, Atomic, Context, Endpoint, Listener, Multi, Parcel, Region, RemoteKey, Request,
    Serialized, Signal, Status, Stream, Tag, Worker,
};

use crate::over_each_transport;
use crate::support::{Transport, assert_same, finish, pattern};

over_each_transport! {
    threads_share_a_worker,
    atomics_from_many_threads_add_up,
}

over_each_transport! { apart: a_serialized_worker_moves_between_threads }

const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<(Context, Region, RemoteKey, Signal, Worker<Multi>, Endpoint<Multi>, Listener<Multi>)>();
    const fn movable<T: Send>() {}
    movable::<(Request<Receive<Vec<u8>>, Multi>, ActiveMessage<Multi>, Stream<Multi>, Parcel)>();
};

pub fn shared_pair(transport: Transport) -> (Endpoint<Multi>, Endpoint<Multi>) {
    let a = transport.context().worker_with(Multi, "a").unwrap();
    let b =
        if transport == Transport::Local { a.clone() } else { a.context().worker_with(Multi, "b").unwrap() };
    (a.connect(b.address()).unwrap(), b.connect(a.address()).unwrap())
}

/// Each thread's completions are often found by another, which has to wake it.
fn threads_share_a_worker(transport: Transport) {
    let (to_b, to_a) = &shared_pair(transport);
    let size = |turn: u64| [8, 3000, 200_000][turn as usize % 3];
    thread::scope(|threads| {
        for lane in 0..4 {
            threads.spawn(move || {
                for turn in 0..150 {
                    let sent = finish(to_b.send(Tag(lane), pattern(lane + turn, size(turn)))).unwrap();
                    let echo = finish(to_b.worker().recv(Tag(100 + lane), vec![0u8; size(turn)]));
                    assert_same(&echo.unwrap().1, &sent);
                }
            });
            threads.spawn(move || {
                for _ in 0..150 {
                    let (_, bytes) = to_a.worker().claim(Tag(lane)).wait().recv_to_vec().wait().unwrap();
                    to_a.send_blocking(Tag(100 + lane), &bytes).unwrap();
                }
            });
        }
    });
}

/// The listener's owner answers only after another thread has used the waiting thread's worker many times.
#[test]
fn waiting_for_a_connection_keeps_no_other_thread_out() {
    let context = Transport::Tcp.context();
    let [client, server] = ["client", "server"].map(|name| context.worker_with(Multi, name).unwrap());
    let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint = client.dial(listener.local_address()).unwrap();
    thread::scope(|threads| {
        let waiting = threads.spawn(|| endpoint.wait_connected());
        let request = listener.next_request().wait();
        for _ in 0..20 {
            assert!(client.probe(Tag(1)).now().is_none());
            thread::sleep(Duration::from_millis(1));
        }
        let _accepted = server.accept(request).unwrap();
        waiting.join().unwrap().unwrap();
    });
}

fn atomics_from_many_threads_add_up(transport: Transport) {
    let (to_b, to_a) = shared_pair(transport);
    let context = to_a.worker().context();
    for region in
        [context.allocate(8, Access::all()).unwrap(), context.register(vec![0; 8], Access::all()).unwrap()]
    {
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        let draw =
            || (0..100).map(|_| finish(to_b.fetch_atomic(&key, 0, Atomic::Add(1u64))).unwrap()).collect();
        let mut tickets: Vec<u64> = thread::scope(|threads| {
            let remote = [(); 3].map(|()| threads.spawn(draw));
            let local = (0..100).map(|_| region.word(0).unwrap().fetch_add(1, SeqCst)).collect::<Vec<_>>();
            remote
                .into_iter()
                .flat_map(|thread| -> Vec<u64> { thread.join().unwrap() })
                .chain(local)
                .collect()
        });
        tickets.sort();
        assert_eq!(tickets, (0..400).collect::<Vec<_>>());
    }
}

fn a_serialized_worker_moves_between_threads(transport: Transport) {
    let context = transport.context();
    let (mover, receiver) = (context.worker_with(Serialized, "mover").unwrap(), context.worker().unwrap());
    let endpoint = mover.connect(receiver.address()).unwrap();
    let mut parcel = Parcel::new(mover, vec![endpoint]).unwrap();
    for turn in 0..10 {
        let thread = thread::spawn(move || {
            let (worker, endpoints) = parcel.open();
            finish(endpoints[0].send(Tag(1), pattern(turn, 100_000))).unwrap();
            Parcel::new(worker, endpoints).unwrap()
        });
        assert_same(&finish(receiver.recv(Tag(1), vec![0u8; 100_000])).unwrap().1, &pattern(turn, 100_000));
        parcel = thread.join().unwrap();
    }
}

#[test]
fn a_parcel_leaves_nothing_behind() {
    let context = Transport::Local.context();
    let [worker, other] = ["worker", "other"].map(|name| context.worker_with(Serialized, name).unwrap());
    let receive = worker.recv(Tag(1), vec![0u8; 1]);

    let failed = Parcel::new(worker, Vec::new()).unwrap_err();
    assert_eq!(failed.error.status(), Status::Busy);
    // A foreign endpoint would make the count come out right.
    let failed = Parcel::new(failed.buffer.0, vec![other.connect(other.address()).unwrap()]).unwrap_err();
    assert_eq!(failed.error.status(), Status::InvalidParam);
    drop(receive);
    Parcel::new(failed.buffer.0, Vec::new()).unwrap();
}
