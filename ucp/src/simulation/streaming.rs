//! That messages and gets which come in numbers are not handled one by one.

use rucx_uct::sim::Spec;

use super::model::Way;
use super::setup::Setup;
use super::story::Fault;
use super::world::{Form, World};
use crate::types::SendMode;

const OUT: Way = Way(0, 1);
const LEN: usize = 200;
const MESSAGES: usize = 120;

/// All of the stream has been sent, and the receiver has seen what its messages are like.
fn behind_a_stream() -> World {
    let mut world = World::new(&Setup::new([Spec::shm()]), 2, "behind a stream".into());
    world.receive(OUT.back(), LEN);
    world.send(OUT, LEN, SendMode::Standard);
    world.run();
    (0..MESSAGES).for_each(|_| world.send(OUT, LEN, SendMode::Standard));
    world.turn(OUT.0);
    assert!(world.open(OUT).is_empty(), "the lane has room for all");
    world.network.advance(world.network.next_due().unwrap_or_default());
    world
}

#[test]
fn no_message_is_kept_while_receives_are_posted_in_windows() {
    for window in [1, 5, 20] {
        let mut world = behind_a_stream();
        for _ in 0..MESSAGES / window {
            (0..window).for_each(|_| world.receive(OUT.back(), LEN));
            world.turn(OUT.1);
            assert!(world.open(OUT.back()).is_empty(), "one round ends a window of {window}");
            assert_eq!(world.buffered(OUT.1), 0, "with windows of {window}");
        }
        world.finish();
    }
}

#[test]
fn a_round_with_no_receive_to_end_takes_all_that_has_come() {
    let mut world = behind_a_stream();
    world.turn(OUT.1);
    assert!(world.buffered(OUT.1) >= MESSAGES * LEN);
    (0..MESSAGES).for_each(|_| world.receive(OUT.back(), LEN));
    world.finish();
}

/// A get with nothing ahead of it asks at once, so these wait behind a put that has no room.
fn messages_for_waiting_gets(gets: &[Form]) -> usize {
    let mut world = World::new(&Setup::new([Spec::shm()]), 2, "gets that wait".into());
    world.area_len = LEN;
    world.get(OUT, 0, LEN, Form::Single);
    world.run();
    let messages = |world: &World| {
        let sent = world.network.lanes()[OUT.0].counters();
        sent.short.calls + sent.inline.calls + sent.copy.calls
    };
    world.suffer(Fault::Full(OUT));
    world.put(OUT, 0, LEN, Form::Single);
    gets.iter().for_each(|form| world.get(OUT, 0, LEN, *form));
    let before = messages(&world);
    world.unblock();
    world.run();
    let sent = messages(&world) - before;
    world.finish();
    sent
}

#[test]
fn gets_that_wait_together_ask_in_one_message() {
    let counts = [&[Form::Single][..], &[Form::Single; 8], &[Form::List]].map(messages_for_waiting_gets);
    // The put, the gets, and after a list the flush that ends it.
    assert_eq!(counts, [2, 2, 3]);
}
