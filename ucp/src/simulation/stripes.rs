//! That rails of 400 Gb/s share a transfer just when its buffer need not be registered for that.

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_uct::sim::{Counters, Spec};

use super::buffer::Layout;
use super::model::Way;
use super::setup::{Setup, second_rail, verbs};
use super::world::{Form, World};
use crate::access::AtomicOp;
use crate::types::SendMode;

const OUT: Way = Way(0, 1);
const LEN: usize = 1 << 20;
const RAILS: [&str; 2] = ["first", "second"];

/// The bytes that each rail has moved by `path`.
fn shares(path: fn(Counters) -> usize, layout: Layout, transfer: impl FnOnce(&mut World)) -> [usize; 2] {
    let rail = |name: &str| {
        let reg_cost = Cost { fixed: Seconds(0.0), per_byte: Seconds::nanos(0.2) };
        let mut spec = Spec { name: name.into(), reg_cost, ..Spec::verbs() };
        spec.attr.transfers.as_mut().unwrap().pinned.cost =
            Cost::new(Seconds::nanos(375.0), Bandwidth::gigabytes(50.0));
        spec
    };
    let mut world = World::new(&Setup::new(RAILS.map(rail)), 2, format!("{layout:?}"));
    (world.area_len, world.layout) = (LEN, layout);
    transfer(&mut world);
    let network = world.network.clone();
    world.finish();
    RAILS.map(|name| path(network.counters(name)))
}

#[test]
fn a_message_takes_both_rails_only_if_both_of_its_buffers_are_registered() {
    use Layout::{Whole, WithMemh};
    for (from, into, wanted) in
        [(WithMemh, WithMemh, [LEN / 2; 2]), (WithMemh, Whole, [LEN, 0]), (Whole, WithMemh, [LEN, 0])]
    {
        let transfer = |world: &mut World| {
            world.receive(OUT.back(), LEN);
            world.layout = from;
            world.send(OUT, LEN, SendMode::Standard);
            world.run();
        };
        assert_eq!(shares(|all| all.read.bytes, into, transfer), wanted, "from {from:?} into {into:?}");
    }
}

#[test]
fn a_put_or_a_get_takes_both_rails_only_if_its_buffer_is_registered() {
    for (layout, wanted) in [(Layout::WithMemh, [LEN / 2; 2]), (Layout::Whole, [LEN, 0])] {
        assert_eq!(
            shares(|all| all.write.bytes, layout, |world| world.put(OUT, 0, LEN, Form::Single)),
            wanted
        );
        assert_eq!(
            shares(|all| all.read.bytes, layout, |world| world.get(OUT, 0, LEN, Form::Single)),
            wanted
        );
    }
}

#[test]
fn no_stripe_starts_until_a_read_has_followed_the_writes_on_the_first_rail() {
    let transfer = |world: &mut World| {
        world.put(OUT, 0, 8, Form::Single);
        world.run();
        world.get(OUT, 0, LEN, Form::Single);
        let counters = |world: &World| RAILS.map(|name| world.network.counters(name));
        while counters(world)[0].read_copy.calls == 0 && world.turn(0) {}
        assert_eq!(counters(world).map(|all| (all.read_copy.bytes, all.read.bytes)), [(1, 0), (0, 0)]);
        world.run();
        // A striped put reads each of its rails, so nothing more is needed before this get.
        world.put(OUT, 0, LEN, Form::Single);
        world.get(OUT, 0, LEN, Form::Single);
        world.run();
    };
    assert_eq!(shares(|all| all.read_copy.bytes, Layout::WithMemh, transfer), [2, 1]);
}

#[test]
fn an_atomic_on_another_rail_waits_for_a_message_to_follow_the_writes_on_the_first() {
    let mut specs = [verbs(), second_rail()];
    specs[0].attr.transfers.as_mut().unwrap().atomics = None;
    let mut world = World::new(&Setup::new(specs).with("ATOMIC_MODE", "device"), 2, "atomic".into());
    world.area_len = 8;
    world.put(OUT, 0, 8, Form::Single);
    world.run();
    world.atomic(OUT, AtomicOp::Add, true);
    while world.turn(0) {}
    let atomics = |world: &World| world.network.counters("rail").atomic.calls;
    assert_eq!(
        (
            world.network.counters("verbs").write_copy.calls + world.network.counters("verbs").write.calls,
            atomics(&world)
        ),
        (1, 0)
    );
    world.run();
    assert_eq!(atomics(&world), 1);
    world.finish();
}
