//! That a domain's `reg_cost` moves each family's traffic, as the transport's own counters show.

use rucx_ucs::cost::{Cost, Seconds};
use rucx_uct::sim::{Counters, Spec};

use super::area::Areas;
use super::buffer::Layout;
use super::model::Way;
use super::setup::Setup;
use super::world::{Form, World};
use crate::types::SendMode;

const OUT: Way = Way(0, 1);
const LEN: usize = 256 << 10;

/// The buffers of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Buffers {
    /// Their domain has no cache.
    Uncached,
    /// It has one, which has found that it cannot keep them.
    Uncacheable,
    Cacheable,
    WithMemh,
}

const ALL: [Buffers; 4] = [Buffers::Uncached, Buffers::Uncacheable, Buffers::Cacheable, Buffers::WithMemh];

struct Family {
    /// The last is the one whose cost is raised.
    specs: Vec<Spec>,
    rendezvous_from: &'static str,
    transfer: fn(&mut World),
    /// The bytes that the last domain has moved by the path that registers them.
    registered: fn(Counters) -> usize,
    /// The bytes that the first has copied instead.
    copied: fn(Counters) -> usize,
}

impl Family {
    /// Checks that just these kinds of buffer are registered when that costs so many microseconds, and that the
    /// others are copied.
    fn registers_at(&self, micros: f64, wanted: &[Buffers]) {
        for buffers in ALL {
            let mut specs = self.specs.clone();
            let last = specs.last_mut().unwrap();
            (last.reg_cost, last.caches) =
                (Cost::fixed(Seconds::nanos(micros * 1000.0)), buffers != Buffers::Uncached);
            let mut setup = Setup::new(specs).with("RNDV_THRESH", self.rendezvous_from);
            setup.areas = Areas::Registered;
            let mut world = World::new(&setup, 2, format!("{buffers:?} at {micros} us"));
            (world.area_len, world.layout) =
                (LEN, if buffers == Buffers::WithMemh { Layout::WithMemh } else { Layout::Whole });
            if buffers == Buffers::Uncacheable {
                world.stop_caching();
            }
            (self.transfer)(&mut world);
            let network = world.network.clone();
            world.finish();
            let [first, last] =
                [self.specs.first(), self.specs.last()].map(|spec| network.counters(&spec.unwrap().name));
            let expected = if wanted.contains(&buffers) { (LEN, 0) } else { (0, LEN) };
            assert_eq!(
                ((self.registered)(last), (self.copied)(first)),
                expected,
                "{buffers:?} at {micros} us"
            );
        }
    }

    /// A cached buffer pays a part of the cost, and one with a handle none.
    fn moves_at(&self, [low, middle, high]: [f64; 3]) {
        self.registers_at(low, &ALL);
        self.registers_at(middle, &[Buffers::Cacheable, Buffers::WithMemh]);
        self.registers_at(high, &[Buffers::WithMemh]);
    }
}

fn message(world: &mut World) {
    world.receive(OUT.back(), LEN);
    world.send(OUT, LEN, SendMode::Standard);
    world.run();
}

#[test]
fn eager_zero_copy() {
    // A device's, so that it has a cache.
    let mut spec = Spec::verbs();
    (spec.attr.copy, spec.attr.zero_copy) = (Spec::tcp().attr.copy, Spec::tcp().attr.zero_copy);
    let family = Family {
        specs: vec![spec],
        rendezvous_from: "inf",
        transfer: message,
        registered: |all| all.zero_copy.bytes,
        copied: |all| all.copy.bytes,
    };
    family.moves_at([1.0, 60.0, 1e6]);
}

#[test]
fn rendezvous_by_cma() {
    let family = Family {
        specs: vec![Spec::shm(), Spec::cma()],
        rendezvous_from: "auto",
        transfer: message,
        registered: |all| all.cma_read.bytes + all.cma_write.bytes,
        copied: |all| all.copy.bytes,
    };
    // It has no cache, so only a handle spares a buffer the cost.
    family.registers_at(0.0, &ALL);
    family.registers_at(60.0, &[Buffers::WithMemh]);
}

#[test]
fn put_and_get_by_cma() {
    let transfers: [fn(&mut World); 2] =
        [|world| world.put(OUT, 0, LEN, Form::Single), |world| world.get(OUT, 0, LEN, Form::Single)];
    for transfer in transfers {
        let family = Family {
            specs: vec![Spec::mapped_shm(), Spec::cma()],
            rendezvous_from: "auto",
            transfer,
            registered: |all| all.cma_read.bytes + all.cma_write.bytes,
            copied: |all| all.copy.bytes,
        };
        family.registers_at(0.0, &ALL);
        family.registers_at(60.0, &[Buffers::WithMemh]);
    }
}

#[test]
fn rendezvous_by_rdma() {
    let family = Family {
        specs: vec![Spec::verbs()],
        rendezvous_from: "auto",
        transfer: message,
        registered: |all| all.read.bytes,
        copied: |all| all.copy.bytes,
    };
    family.moves_at([1.0, 60.0, 500.0]);
    // The sender's handle says nothing of the receiver's buffer.
    family.registers_at(1e6, &[]);
}

#[test]
fn put_by_a_device() {
    let family = Family {
        specs: vec![Spec::verbs()],
        rendezvous_from: "auto",
        transfer: |world| world.put(OUT, 0, LEN, Form::Single),
        registered: |all| all.write.bytes,
        copied: |all| all.write_copy.bytes,
    };
    family.moves_at([1.0, 60.0, 1e6]);
}

#[test]
fn get_by_a_device() {
    let family = Family {
        specs: vec![Spec::verbs()],
        rendezvous_from: "auto",
        transfer: |world| world.get(OUT, 0, LEN, Form::Single),
        registered: |all| all.read.bytes,
        copied: |all| all.read_copy.bytes,
    };
    family.moves_at([1.0, 60.0, 1e6]);
}
