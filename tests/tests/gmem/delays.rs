//! Ranks that stand still for a while, played by a relay that holds up their frames.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use rucx_gmem::{Group, Memory::Host, Rank, SegmentId, Server, Status, limits};
use rucx_tests::wait_until;

use crate::in_process::*;
use crate::site::PATIENCE;

/// Called with the number of each frame, from 0, once its header has come.
type Hook<'a> = &'a (dyn Fn(usize) + Sync);

fn forward(mut from: &TcpStream, mut to: &TcpStream, hook: Hook<'_>) -> io::Result<()> {
    from.set_read_timeout(Some(PATIENCE)).and(to.set_nodelay(true))?;
    (0..).try_for_each(|number| {
        let mut header = [0; 12];
        from.read_exact(&mut header)?;
        hook(number);
        let len = u32::from_le_bytes(*header.last_chunk().unwrap());
        to.write_all(&header).and(io::copy(&mut from.take(len.into()), &mut to)).map(drop)
    })
}

/// Runs `part` as rank 1 of two, behind a relay.
fn behind_relay(server: &Server, to_store: Hook<'_>, to_rank: Hook<'_>, part: impl FnOnce(Group)) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", listener.local_addr().unwrap());
    thread::scope(|threads| {
        threads.spawn(|| {
            let rank = listener.accept().unwrap().0;
            let store = TcpStream::connect(server.url().trim_start_matches("tcp://")).unwrap();
            together(&[(&rank, &store, to_store), (&store, &rank, to_rank)], |&(from, to, hook)| {
                let _ = forward(from, to, hook);
                let _ = to.shutdown(Shutdown::Both);
            });
        });
        part(Group::connect(options(&url, 2, "sm").standalone_store().rank(Rank(1))).unwrap());
    });
}

#[test]
fn steps_of_different_attempts_at_a_segment_do_not_pair_up() {
    let (server, is_held, may_go) = (server(), OnceLock::new(), OnceLock::new());
    let hasty = Group::connect(rank(&server, 2, 0).timeout(Duration::from_millis(50))).unwrap();
    let create = |group: &Group| group.segment(SegmentId(0), Host, 8);
    // After the greeting and the first step.
    let hold = |number| {
        if number == 2 {
            is_held.set(()).unwrap();
            wait_until("the other has given up", || may_go.get().is_some());
        }
    };
    let is_alone = |result: &rucx_gmem::Result<_>| {
        result.as_ref().is_err_and(|error| error.to_string().contains("did not come"))
    };
    behind_relay(&server, &hold, &drop, |slow| {
        thread::scope(|threads| {
            let first = threads.spawn(|| create(&slow).map(drop));
            wait_until("it is a step behind", || is_alone(&create(&hasty)) && is_held.get().is_some());
            may_go.set(()).unwrap();
            let second = (0..1000).map(|_| create(&hasty)).find(|result| !is_alone(result)).unwrap();
            assert_fails(second, Status::TimedOut, "rank 1 is in another attempt");
            assert_fails(first.join().unwrap(), Status::TimedOut, "rank 0 is in another attempt");
        });
    });
}

#[test]
#[ignore = "takes over a minute"]
fn a_stopped_rank_that_is_owed_a_long_reply_is_kept() {
    let (server, long) = (server(), vec![1; limits::VALUE]);
    Group::connect(rank(&server, 2, 0)).unwrap().store().set("long", &long).unwrap();
    // After the challenge and the welcome, for longer than a silent host is given.
    let stop = |number| {
        if number == 2 {
            thread::sleep(Duration::from_secs(75));
        }
    };
    behind_relay(&server, &drop, &stop, |group| assert!(group.store().peek("long").unwrap() == Some(long)));
}
