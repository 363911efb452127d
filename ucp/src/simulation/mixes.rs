//! Seeded mixes of every operation and every fault, among three workers.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use rucx_uct::sim::Spec;

use super::buffer::Layout;
use super::model::Way;
use super::setup::{Setup, is_thorough, narrow, second_rail, striping_rails, verbs};
use super::story::Fault;
use super::world::{Form, World};
use crate::access::AtomicOp;
use crate::types::{AmDelivery, CloseMode, SendMode};

const WORKERS: usize = 3;
/// More than the credit that a peer starts with.
const LONGEST: usize = 80_000;
/// Puts and gets begin within this, so that they overlap.
const SHIFT: usize = 64;

fn pick<T: Copy>(random: &mut Rng, among: &[T]) -> T {
    among[random.usize(..among.len())]
}

fn act(world: &mut World, random: &mut Rng) {
    let worker = random.usize(..WORKERS);
    let way = Way(worker, (worker + random.usize(1..WORKERS)) % WORKERS);
    let bound = pick(random, &[16, 200, 5000, 20_000, LONGEST]);
    let (len, offset) = (random.usize(..=bound), random.usize(..SHIFT));
    world.layout =
        pick(random, &[Layout::Whole, Layout::Whole, Layout::Whole, Layout::Pieces, Layout::WithMemh]);
    let form = pick(random, &[Form::Single, Form::Single, Form::List, Form::WithData]);
    match random.usize(..232) {
        0..58 => _ = world.turn(worker),
        58..70 => world.disown_last(),
        70..74 => world.run(),
        74..82 => world.network.advance(Duration::from_micros(pick(random, &[1, 3000, 120_000, 120_000]))),
        82..108 => {
            let modes = [SendMode::Standard, SendMode::Standard, SendMode::Buffered, SendMode::Synchronous];
            world.send(way, len, pick(random, &modes))
        }
        108..128 => world.receive(way, pick(random, &[len, LONGEST, LONGEST])),
        128..138 => world.send_active(
            way,
            len,
            pick(random, &[AmDelivery::ByCost, AmDelivery::Whole, AmDelivery::Announced]),
        ),
        138..145 => world.write(way, len),
        145..151 => world.read(way, len + 1, pick(random, &[1, len + 1])),
        151..159 => world.put(way, offset, len, form),
        159..166 => world.get(way, offset, len, form),
        166..171 => world.atomic(way, pick(random, &[AtomicOp::Add, AtomicOp::Xor]), random.bool()),
        171..173 => world.fence(worker),
        173..180 => world.flush(way, random.bool()),
        180..186 => random.choice(world.open(way)).into_iter().for_each(|number| world.cancel(number)),
        186..189 => world.unblock(),
        189..194 => world.suffer(pick(random, &[Fault::Full(way), Fault::Stall(way), Fault::Delay(way)])),
        194..198 => world.close(way, pick(random, &[CloseMode::Force, CloseMode::Flush])),
        198..202 => [way, way.back()].into_iter().for_each(|way| world.hang_up(way)),
        202..214 => world.reopen(way),
        214..220 => {
            let rail = random.usize(..2);
            world.suffer(pick(random, &[Fault::Reroute(way, rail), Fault::Return(way, rail)]))
        }
        220..230 => world.suffer(Fault::Suspend(way)),
        // These last, so they are rare.
        _ if random.u8(..3) > 0 => {}
        _ => world.suffer(pick(
            random,
            &[Fault::Cut(way), Fault::Cut(way), Fault::RefuseCopies(way), Fault::RefusePins],
        )),
    }
}

fn mix(setup: Setup, protocols: &[&str]) {
    let seeds = match cfg!(miri) {
        true => 1,
        false if is_thorough() => 1000,
        false => 20,
    };
    let mut used = BTreeSet::new();
    for seed in 0..seeds {
        let (mut world, mut random) =
            (World::new(&setup, WORKERS, format!("seed {seed}")), Rng::with_seed(seed));
        world.area_len = LONGEST + SHIFT;
        for way in
            (0..WORKERS).flat_map(|worker| (1..WORKERS).map(move |by| Way(worker, (worker + by) % WORKERS)))
        {
            if let Some(len) = pick(&mut random, &[None, Some(20_000), Some(LONGEST)]) {
                world.set(way, |lane| narrow(lane, len));
            }
        }
        (0..pick(&mut random, &[100, 400])).for_each(|_| act(&mut world, &mut random));
        used.extend(world.finish());
    }
    assert!(cfg!(miri) || protocols.iter().all(|protocol| used.contains(protocol)), "only {used:?} have run");
}

#[test]
fn over_shared_memory() {
    let protocols = ["inline", "copy", "mapped", "rendezvous-both", "rendezvous-pipeline"];
    mix(Setup::new([Spec::mapped_shm(), Spec::cma()]).with("RNDV_THRESH", "4K"), &protocols);
}

#[test]
fn over_shared_memory_where_the_sender_copies() {
    mix(Setup::new([Spec::shm(), Spec::cma()]).with("RNDV_SCHEME", "put"), &["rendezvous-put"]);
}

#[test]
fn over_shared_memory_with_the_programs_own_regions() {
    for is_relaxed in ["n", "y"] {
        mix(Setup::with_cma_on_registered_memory().with("RMA_RELAXED_ORDER", is_relaxed), &["copy", "cma"]);
    }
}

#[test]
fn over_tcp() {
    mix(Setup::new([Spec::tcp()]), &["copy", "zero-copy", "rendezvous-pipeline"]);
}

#[test]
fn with_little_room_for_unexpected_messages() {
    mix(
        Setup::new([Spec::shm(), Spec::cma()]).with("UNEXPECTED_BUDGET", "32K").with("RNDV_THRESH", "70K"),
        &["copy"],
    );
}

#[test]
fn over_two_devices() {
    let protocols = ["inline", "copy", "rendezvous-rdma", "rdma-copy", "rdma-zero-copy", "rdma-atomic"];
    mix(Setup::new([verbs(), second_rail()]).with("ATOMIC_MODE", "device"), &protocols);
}

#[test]
fn over_two_devices_that_share_puts_and_gets() {
    [0, 1].into_iter().for_each(|late| mix(Setup::new(striping_rails(late)), &["rdma-zero-copy"]));
}

#[test]
fn over_a_device_with_atomics_in_messages() {
    mix(Setup::new([verbs()]), &["rendezvous-rdma", "rdma-zero-copy"]);
}
