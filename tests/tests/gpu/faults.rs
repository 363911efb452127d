//! Peers that die or stop, and a driver that refuses.
#![allow(unsafe_code)]

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::{Access, Atomic, MemoryType, Pieces, RemoteKey, Status, Tag};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::application::{OwnContext, Pointer, fail_copies_after, shut_driver_down};
use crate::over_each_route;
use crate::route::{Route, device_room, on_device, receive_into, send_from, sent_by, succeed};
use crate::support::child::Child;
use crate::support::{
    LARGE, PATIENCE, Pair, Transport, assert_same, deadline, finish, pattern, progress_until, status,
};

over_each_route!(a_killed_peer_fails_what_involves_its_device_memory);

fn a_killed_peer_fails_what_involves_its_device_memory(route: Route) {
    let mut child = Child::spawn(|line| {
        let context = route.context();
        let endpoint = line.connect(&context.worker().unwrap());
        let region = context.register_gpu(device_room(LARGE), Access::all()).unwrap();
        let _send = endpoint.send(Tag(1), device_room(LARGE));
        line.tell(&region.packed_key());
        line.hear();
    });
    let endpoint = child.line.connect(&route.worker());
    let key = RemoteKey::unpack(&child.line.hear()).unwrap();
    endpoint.worker().probe(Tag(1)).wait_until(deadline()).unwrap();
    succeed(endpoint.get(&key, 0, device_room(LARGE)));
    let send = endpoint.send(Tag(2), device_room(LARGE));
    child.kill();
    assert_eq!(status(finish(send)), Status::ConnectionReset);
    assert_eq!(status(finish(endpoint.worker().recv(Tag(1), device_room(LARGE)))), Status::ConnectionReset);
    assert_eq!(status(finish(endpoint.put(&key, 0, device_room(LARGE)))), Status::ConnectionReset);
}

#[test]
fn a_region_is_not_given_back_while_a_peer_is_writing_it_unless_that_dies() {
    on_gpu(|| {
        const SIZE: usize = 16 << 20;
        let mut child = Child::spawn(|line| {
            let (endpoint, mut data) = (line.connect(&Route::Ipc.worker()), device_room(SIZE));
            loop {
                let key = RemoteKey::unpack(&line.hear()).unwrap();
                data = succeed(endpoint.put(&key, 0, data));
                line.tell(b"putting");
                data = loop {
                    match finish(endpoint.put(&key, 0, data)) {
                        Ok(again) => data = again,
                        Err(failed) => break failed.buffer,
                    }
                };
            }
        });
        let (context, pid) = (Route::Ipc.context(), Pid::from_raw(child.id() as i32).unwrap());
        let _endpoint = child.line.connect(&context.worker().unwrap());
        // It is inside for nearly all of its time, so one of these attempts stops it there.
        let waiting = (0..50).find_map(|_| {
            let region = context.register_gpu(device_room(SIZE), Access::all()).unwrap();
            child.line.tell(&region.packed_key());
            child.line.hear();
            thread::sleep(Duration::from_millis(5));
            kill_process(pid, Signal::STOP).unwrap();
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
            let (given, back) = mpsc::channel();
            thread::spawn(move || given.send(region.into_buffer()));
            if back.recv_timeout(Duration::from_millis(300)).is_err() {
                return Some(back);
            }
            kill_process(pid, Signal::CONT).unwrap();
            None
        });
        let back = waiting.expect("the region was given back under a peer's copy");
        // Unreaped, as a launcher may leave it.
        kill_process(pid, Signal::KILL).unwrap();
        back.recv_timeout(PATIENCE).expect("it waits for a peer that is dead");
        child.kill();
    });
}

#[test]
fn devices_that_cannot_map_each_other_use_messages() {
    if is_real_gpu() {
        return eprintln!("skipped: only the stand-in refuses on request");
    }
    on_gpu(|| {
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var("STAND_IN_REFUSES_IPC", "1") };
        let child = Child::spawn(|line| {
            let context = Route::Ipc.context();
            let endpoint = line.connect(&context.worker().unwrap());
            let region = context.register_gpu(on_device(&pattern(2, LARGE)), Access::all()).unwrap();
            line.tell(&region.packed_key());
            assert_same(
                &receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE),
                &pattern(1, LARGE),
            );
        });
        let endpoint = child.line.connect(&Route::Ipc.worker());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        assert_same(
            &succeed(endpoint.get(&key, 0, device_room(LARGE))).to_vec().unwrap(),
            &pattern(2, LARGE),
        );
        send_from(MemoryType::Cuda, &endpoint, Tag(1), pattern(1, LARGE));
        assert_eq!(
            ["ipc", "rendezvous-ipc", "rendezvous-pipeline"].map(|by| sent_by(&endpoint, by)),
            [0, 0, 1]
        );
        child.succeeds();
    });
}

/// The failure comes at each point of a transfer in turn.
#[test]
fn a_copy_that_fails_is_an_error_and_never_wrong_data_nor_a_hang() {
    if is_real_gpu() {
        return eprintln!("skipped: only the stand-in fails on request");
    }
    on_gpu(|| {
        const SIZE: usize = (1 << 20) + 9;
        let data = pattern(1, SIZE);
        for (route, size) in
            [Route::Ipc, Route::Shm, Route::Tcp].into_iter().flat_map(|route| [(route, 9), (route, SIZE)])
        {
            let context = route.context();
            let [message, put, get] = [0, 1, 2].map(|operation| {
                (0..)
                    .take_while(|&copies| {
                        fail_copies_after(None);
                        let (a, b) = (route.worker(), context.worker().unwrap());
                        let pair = Pair::between(a, b);
                        let (source, room) = (on_device(&data[..size]), device_room(size));
                        let region = context.register_gpu(on_device(&vec![0; size]), Access::all()).unwrap();
                        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
                        if operation == 2 {
                            region.write(0, &data[..size]).unwrap();
                        }
                        pair.settle();
                        fail_copies_after(Some(copies));
                        let arrived = match operation {
                            0 => {
                                let (send, mut receive) =
                                    (pair.to_b.send(Tag(1), source), pair.b.recv(Tag(1), room));
                                if pair.finish(send).is_err() {
                                    receive.cancel();
                                }
                                pair.finish(receive).ok().map(|(_, room)| room)
                            }
                            1 => (pair.finish(pair.to_b.put(&key, 0, source)).is_ok()
                                && pair.finish(pair.to_b.flush()).is_ok())
                            .then(|| region.into_buffer()),
                            _ => pair.finish(pair.to_b.get(&key, 0, room)).ok(),
                        };
                        fail_copies_after(None);
                        arrived
                            .inspect(|buffer| assert_same(&buffer.to_vec().unwrap(), &data[..size]))
                            .is_none()
                    })
                    .count()
            });
            assert!(message > 0 && put > 0 && get > 0, "{route:?} succeeded with no copy that worked");
        }
        Pair::new(Transport::Tcp).settle();
    });
}

#[test]
fn half_a_put_from_a_dead_peer_does_not_land_later() {
    on_gpu(|| {
        const SIZE: usize = 4 << 20;
        let mut child = Child::spawn(|line| {
            let (endpoint, data) = (line.connect(&Route::Shm.worker()), Arc::<[u8]>::from(vec![1; SIZE]));
            let key = RemoteKey::unpack(&line.hear()).unwrap();
            succeed(endpoint.put(&key, 0, data.clone()));
            line.tell(b"putting");
            while finish(endpoint.put(&key, 0, data.clone())).is_ok() {}
        });
        let context = Route::Shm.context();
        let region = context.register_gpu(device_room(SIZE), Access::all()).unwrap();
        let endpoint = child.line.connect(&context.worker().unwrap());
        child.line.tell(&region.packed_key());
        child.line.hear();
        // Its messages are longer than the ring, so it is nearly always in the middle of one.
        thread::sleep(Duration::from_millis(20));
        child.kill();
        endpoint.failure().wait_until(deadline()).unwrap();
        region.write(0, &vec![0; SIZE]).unwrap();
        let to_self = endpoint.worker().connect(endpoint.worker().address()).unwrap();
        succeed(to_self.put(&RemoteKey::unpack(&region.packed_key()).unwrap(), 0, vec![0u8]));
        succeed(to_self.flush());
        assert_same(&region.buffer().to_vec().unwrap(), &vec![0; SIZE]);
    });
}

#[test]
fn an_aborted_send_is_not_given_back_while_its_receiver_is_reading_it() {
    on_gpu(|| {
        const SIZE: usize = 20_000 * 256;
        let (_own, sender, (tell, hear)) = (OwnContext::new(), Route::Ipc.worker(), mpsc::channel());
        let room = Pointer::device(SIZE);
        room.upload(&vec![0; SIZE]);
        let receiver = thread::spawn(move || {
            let (worker, pieces) =
                (Route::Ipc.worker(), (0..SIZE).step_by(256).map(|at| room.add(at).buffer(256)));
            tell.send(worker.address().clone()).unwrap();
            drop(finish(worker.recv(Tag(1), Pieces(pieces.collect()))));
        });
        let endpoint = sender.connect(&hear.recv_timeout(PATIENCE).unwrap()).unwrap();
        let send = endpoint.send(Tag(1), on_device(&vec![1; SIZE]));
        progress_until(&[&sender], || (room.download(1) == [1]).then_some(()));
        drop(endpoint.abort());
        let _buffer = finish(send);
        assert_eq!(room.add(SIZE - 1).download(1), [1], "the buffer could have been freed under the copy");
        receiver.join().unwrap();
    });
}

#[test]
fn a_stream_does_not_go_on_after_a_gap() {
    if is_real_gpu() {
        return eprintln!("skipped: only the stand-in fails on request");
    }
    on_gpu(|| {
        const PIECE: usize = 256 << 10;
        let (pair, data) = (Pair::with(Transport::Shm, &[("TLS", "posix")]), device_room(2 * PIECE));
        let receive = pair.to_a().stream_recv_exact(vec![0u8; PIECE + 4]);
        fail_copies_after(Some(1));
        assert_eq!(status(pair.finish(pair.to_b.stream_send(data))), Status::Io);
        drop(pair.to_b.stream_send(b"next".to_vec()));
        assert!(pair.finish(receive).is_err(), "it read bytes that do not follow each other");
    });
}

/// The service thread goes on working while the process exits.
#[test]
fn device_memory_is_not_taken_for_the_hosts_once_the_driver_has_shut_down() {
    if is_real_gpu() {
        return eprintln!("skipped: only the stand-in shuts down on request");
    }
    on_gpu(|| {
        let context = Route::Shm.context();
        let (pair, data) = (Pair::between(Route::Shm.worker(), context.worker().unwrap()), device_room(8));
        let region = context.register_gpu(device_room(8), Access::all()).unwrap();
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        shut_driver_down();
        assert_eq!(status(pair.finish(pair.to_b.fetch_atomic(&key, 0, Atomic::Add(1u64)))), Status::Io);
        assert_eq!(status(data.to_vec()), Status::Io);
        assert_eq!(status(pair.finish(pair.to_b.send(Tag(1), data))), Status::Io);
        let _send = pair.to_b.send(Tag(1), b"host".to_vec());
        assert_eq!(pair.finish(pair.b.recv(Tag(1), vec![0u8; 4])).unwrap().1, b"host");
    });
}
