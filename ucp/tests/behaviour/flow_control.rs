//! What is not taken stays within the receiver's budget, and its sender waits.

use std::time::{Duration, Instant};

use rucx_ucp::op::Transfer;
use rucx_ucp::{AmId, Request, Tag};

use crate::over_each_transport;
use crate::support::{Pair, Transport, assert_same, pattern};

// A worker that floods itself is in a deadlock, and makes room.
over_each_transport! { apart:
    active_messages_that_are_not_taken_hold_their_sender_back,
    a_stream_that_is_not_read_holds_its_writer_back,
    a_later_tag_passes_a_flood,
}

const BUDGET: usize = 256 << 10;
const SIZE: usize = 1000;
const FLOOD: u64 = 1500;

type Send = Request<Transfer<Vec<u8>>>;

fn frugal_pair(transport: Transport) -> Pair {
    Pair::with(transport, &[("UNEXPECTED_BUDGET", &BUDGET.to_string()), ("RNDV_THRESH", "inf")])
}

/// Starts the flood, lets it run until it stalls, and checks how much of it has left.
fn flood(pair: &Pair, send: impl Fn(Vec<u8>) -> Send) -> Vec<Send> {
    let mut sends: Vec<_> = (0..FLOOD).map(|turn| send(pattern(turn, SIZE))).collect();
    pair.until(|| sends[BUDGET / SIZE / 2].is_ready().then_some(()));
    let lull = Instant::now() + Duration::from_millis(100);
    pair.until(|| (Instant::now() > lull).then_some(()));
    let left = sends.iter_mut().filter_map(|send| send.is_ready().then_some(SIZE)).sum::<usize>();
    assert!(left <= BUDGET, "{left} bytes have left");
    sends
}

fn finish_all(pair: &Pair, sends: Vec<Send>) {
    sends.into_iter().for_each(|send| _ = pair.finish(send).unwrap());
}

fn active_messages_that_are_not_taken_hold_their_sender_back(transport: Transport) {
    let pair = frugal_pair(transport);
    let sends = flood(&pair, |bytes| pair.to_b.send_am(AmId(1), &[], bytes));
    for turn in 0..FLOOD {
        assert_same(pair.until(|| pair.b.next_am(AmId(1)).now()).body().unwrap(), &pattern(turn, SIZE));
    }
    finish_all(&pair, sends);
}

fn a_stream_that_is_not_read_holds_its_writer_back(transport: Transport) {
    let pair = frugal_pair(transport);
    let sends = flood(&pair, |bytes| pair.to_b.stream_send(bytes));
    for turn in 0..FLOOD {
        assert_same(
            &pair.finish(pair.to_a().stream_recv_exact(vec![0u8; SIZE])).unwrap().1,
            &pattern(turn, SIZE),
        );
    }
    finish_all(&pair, sends);
}

fn a_later_tag_passes_a_flood(transport: Transport) {
    let pair = frugal_pair(transport);
    let sends = flood(&pair, |bytes| pair.to_b.send(Tag(1), bytes));
    pair.settle();
    for turn in 0..FLOOD {
        assert_same(&pair.finish(pair.b.recv(Tag(1), vec![0u8; SIZE])).unwrap().1, &pattern(turn, SIZE));
    }
    finish_all(&pair, sends);
}
