//! Each protocol in a few short programs, with each fault before each of their steps in turn.

use rucx_uct::sim::{Count, Counters, Spec};

use super::buffer::Layout;
use super::model::Way;
use super::setup::{Setup, is_thorough, narrow, second_rail, striping_rails, verbs};
use super::story::Fault;
use super::world::{Form, World};
use crate::access::AtomicOp;
use crate::datatype::GRAIN;
use crate::types::SendMode::{Standard, Synchronous};
use crate::types::{AmDelivery, CloseMode};

const OUT: Way = Way(0, 1);
const BACK: Way = Way(1, 0);
const SHORT: usize = 8;

/// What two workers do, with data of the given length.
type Program = (&'static str, fn(&mut World, usize));

/// The short message must not overtake the long one, nor take its receive if that fails.
const EXPECTED: Program = ("expected", |world, len| {
    world.receive(BACK, len + 1);
    world.receive(BACK, len);
    world.send(OUT, len, Standard);
    world.send(OUT, SHORT, Standard);
    world.run();
});

const UNEXPECTED: Program = ("unexpected and truncated", |world, len| {
    world.send(OUT, len, Standard);
    world.run();
    world.receive(BACK, len - 1);
    world.send(OUT, SHORT, Standard);
    world.run();
});

/// The flush has the peer's worker take the data in.
const FLUSHED: Program = ("flushed before its receive", |world, len| {
    world.send(OUT, len, Standard);
    world.flush(OUT, false);
    world.run();
});

/// The flush gives the buffer back, though the send goes on.
const FREED: Program = ("synchronous, freed and flushed", |world, len| {
    world.send(OUT, len, Synchronous);
    world.disown_last();
    world.flush(OUT, false);
    world.run_long();
});

const SYNCHRONOUS: Program = ("synchronous", |world, len| {
    world.send(OUT, len, Synchronous);
    world.turn(1);
    world.receive(BACK, len);
    world.run();
});

const ACTIVE: Program = ("active", |world, len| {
    world.send_active(OUT, SHORT, AmDelivery::ByCost);
    world.send_active(OUT, len, AmDelivery::ByCost);
    world.flush(OUT, true);
    world.run();
});

const STREAM: Program = ("stream", |world, len| {
    world.read(BACK, len / 2, len / 2);
    world.write(OUT, len);
    world.write(OUT, SHORT);
    world.run();
    world.read(BACK, len, 1);
});

const PUT_AND_GET: Program = ("put and get", |world, len| {
    world.put(OUT, 0, len, Form::Single);
    world.get(OUT, 0, len, Form::Single);
    world.put(OUT, 1, SHORT, Form::Single);
    world.flush(OUT, false);
    world.run();
});

/// Each short one takes the first rail, and falls on what its neighbours move by the last.
const CROSSING: Program = ("short and long on the same bytes", |world, len| {
    world.put(OUT, len - SHORT, SHORT, Form::Single);
    world.put(OUT, 0, len, Form::Single);
    world.get(OUT, len - SHORT, SHORT, Form::Single);
    world.put(OUT, len - 2 * SHORT, SHORT, Form::Single);
    world.get(OUT, 0, len, Form::Single);
    world.put(OUT, len - SHORT, SHORT, Form::Single);
    world.flush(OUT, false);
    world.run();
});

const LISTS: Program = ("lists and remote data", |world, len| {
    world.put(OUT, 0, 2 * len, Form::List);
    world.get(OUT, 0, 2 * len, Form::List);
    world.put(OUT, 1, len, Form::WithData);
    world.run();
});

const ATOMICS: Program = ("atomics", |world, len| {
    world.put(OUT, 0, len, Form::Single);
    world.atomic(OUT, AtomicOp::Add, false);
    world.atomic(OUT, AtomicOp::Xor, true);
    world.flush(OUT, true);
    world.run();
});

/// With no endpoint left, the two agree to end their connection.
const HUNG_UP: Program = ("closed at both ends", |world, len| {
    world.send(OUT, len, Standard);
    world.hang_up(OUT);
    world.hang_up(BACK);
    world.run_long();
});

/// A message waits at the peer as the connection is given up, and each side then uses it again.
const SUSPENDED: Program = ("given up while idle", |world, len| {
    let is_plain = world.faults.is_empty() && world.is_unharmed();
    world.send(OUT, SHORT, Standard);
    world.put(OUT, 0, len, Form::Single);
    world.flush(OUT, false);
    for way in [OUT, BACK] {
        world.run();
        world.suffer(Fault::Suspend(way));
        world.run();
        world.receive(way, len);
        world.send(way.back(), len, Standard);
        world.get(OUT, 0, len, Form::Single);
        world.run();
        world.receive(way.back(), SHORT);
    }
    assert!(!is_plain || [0, 1].map(|worker| world.suspended(worker)) == [2, 2]);
});

const MESSAGES: &[Program] = &[EXPECTED, UNEXPECTED, FLUSHED, SYNCHRONOUS, FREED, ACTIVE];

/// Narrow lanes give a transfer the most steps, and so get the most faults.
fn faults(setup: &Setup, program: &str, is_narrow: bool) -> Vec<Fault> {
    let mut faults = vec![Fault::Cut(OUT), Fault::Full(OUT), Fault::Close(OUT, CloseMode::Force)];
    if !is_narrow && !is_thorough() {
        return faults;
    }
    faults.extend([Fault::Full(BACK), Fault::Delay(OUT), Fault::Cancel(OUT), Fault::Cancel(BACK)]);
    faults.extend([Fault::Suspend(OUT), Fault::Suspend(BACK)]);
    if [HUNG_UP.0, SUSPENDED.0].contains(&program) {
        faults.extend([Fault::SendMore(OUT), Fault::SendMore(BACK)]);
    }
    if setup.specs.iter().any(|spec| spec.attr.read_peer.is_some()) {
        faults.extend([Fault::RefuseCopies(OUT), Fault::RefuseCopies(BACK)]);
    }
    if setup.specs[0].attr.transfers.is_some() {
        faults.extend([Fault::RefusePins, Fault::Abandon(OUT)]);
        faults.extend((setup.specs.len() > 1).then_some(Fault::CutLastLane(OUT)));
        for (way, rail) in
            [OUT, BACK].into_iter().flat_map(|way| (0..setup.specs.len()).map(move |rail| (way, rail)))
        {
            faults.extend([Fault::Reroute(way, rail), Fault::Return(way, rail)]);
        }
    }
    if is_thorough() {
        faults.extend([Fault::Delay(BACK), Fault::Stall(OUT), Fault::Stall(BACK), Fault::Abandon(BACK)]);
        faults.extend([OUT, BACK].map(|way| Fault::Close(way, CloseMode::Flush)));
        faults.push(Fault::Close(BACK, CloseMode::Force));
    }
    faults
}

/// The protocol under test, and what the transport's own counters show of it.
struct Proof {
    protocol: &'static str,
    domain: &'static str,
    path: fn(Counters) -> Count,
}

fn by(protocol: &'static str, domain: &'static str, path: fn(Counters) -> Count) -> Proof {
    Proof { protocol, domain, path }
}

fn sweep(setup: Setup, len: usize, programs: &[Program], proof: Proof) {
    for (&(name, program), is_narrow) in
        programs.iter().flat_map(|program| [(program, false), (program, true)])
    {
        let run = |fault: Option<(usize, Fault)>| {
            let mut world = World::new(&setup, 2, format!("{name:?}, narrow: {is_narrow}, with {fault:?}"));
            if is_narrow {
                [OUT, BACK].into_iter().for_each(|way| world.set(way, |lane| narrow(lane, len)));
            }
            (world.area_len, world.layout) = (2 * len, setup.layout);
            if let Some((_, Fault::Return(way, rail))) = fault {
                world.suffer(Fault::Reroute(way, rail));
            }
            match fault {
                Some((0, fault)) => world.suffer(fault),
                fault => world.faults.extend(fault),
            }
            program(&mut world, len);
            (world.steps, world.network.clone(), world.finish())
        };
        let (steps, network, protocols) = run(None);
        let counters = network.counters(proof.domain);
        // Once its buffer has been copied, a send is no longer on offer.
        if name != FREED.0 {
            assert!(protocols.contains(&proof.protocol), "{name:?} went by {protocols:?}");
            assert!(
                proof.protocol == "mapped" || (proof.path)(counters).bytes > 0,
                "{name:?} left {counters:?}"
            );
        }
        for fault in faults(&setup, name, is_narrow) {
            (0..=steps).for_each(|step| _ = run(Some((step, fault))));
        }
    }
}

fn eager(spec: Spec) -> Setup {
    Setup::new([spec]).with("RNDV_THRESH", "inf")
}

fn rendezvous(specs: impl Into<Vec<Spec>>, scheme: &'static str) -> Setup {
    Setup::new(specs).with("RNDV_THRESH", "1K").with("RNDV_SCHEME", scheme)
}

#[test]
fn eager_inline() {
    let proof = by("inline", "shm", |all| all.short + all.inline);
    sweep(eager(Spec::shm()), 24, &[MESSAGES, &[STREAM]].concat(), proof);
}

#[test]
fn eager_copy() {
    sweep(eager(Spec::shm()), 3000, &[MESSAGES, &[STREAM]].concat(), by("copy", "shm", |all| all.copy));
}

#[test]
fn eager_zero_copy() {
    let setup = eager(Spec::tcp()).with("ZCOPY_THRESH", "1K");
    sweep(setup, 3000, &[MESSAGES, &[STREAM]].concat(), by("zero-copy", "tcp", |all| all.zero_copy));
}

#[test]
fn eager_on_credit_that_must_be_asked_for() {
    sweep(eager(Spec::shm()), 70_000, &[EXPECTED, ACTIVE], by("copy", "shm", |all| all.copy));
    sweep(eager(Spec::shm()), 300_000, &[STREAM], by("copy", "shm", |all| all.copy));
}

#[test]
fn eager_that_is_refused_credit_waits_for_its_receive() {
    let setup = eager(Spec::shm()).with("UNEXPECTED_BUDGET", "0");
    sweep(setup, 70_000, &[UNEXPECTED, FLUSHED], by("rendezvous-pipeline", "shm", |all| all.copy));
}

#[test]
fn rendezvous_pipeline() {
    let proof = by("rendezvous-pipeline", "tcp", |all| all.zero_copy);
    sweep(rendezvous([Spec::tcp()], "auto").with("ZCOPY_THRESH", "1K"), 3000, MESSAGES, proof);
}

#[test]
fn rendezvous_pipeline_in_several_pieces() {
    let proof = by("rendezvous-pipeline", "shm", |all| all.copy);
    sweep(rendezvous([Spec::shm()], "auto"), 1_100_000, &[SYNCHRONOUS], proof);
}

#[test]
fn rendezvous_pipeline_of_a_generic_datatype() {
    let proof = by("rendezvous-pipeline", "shm", |all| all.copy);
    sweep(Setup::new([Spec::shm(), Spec::cma()]).laid_out(Layout::Generic), 300_000, MESSAGES, proof);
}

#[test]
fn rendezvous_pipeline_at_the_pace_of_its_receiver() {
    let proof = by("rendezvous-pipeline", "tcp", |all| all.zero_copy);
    sweep(Setup::new([Spec::tcp()]).laid_out(Layout::Generic), 1_400_000, &[SYNCHRONOUS], proof);
}

#[test]
fn eager_copy_of_a_generic_datatype_that_is_unpacked_as_it_comes() {
    // After a part that is no multiple of a grain, the rest is copied.
    for max_part in [GRAIN, GRAIN + 1] {
        let mut shm = Spec::shm();
        shm.conditions.max_part = max_part;
        let setup = Setup::new([shm, Spec::cma()]).laid_out(Layout::Generic);
        sweep(setup, 60_000, &[EXPECTED, UNEXPECTED, SYNCHRONOUS], by("copy", "shm", |all| all.copy));
    }
}

#[test]
fn a_stream_of_a_generic_datatype() {
    let setup = Setup::new([Spec::shm()]).laid_out(Layout::Generic);
    sweep(setup, 300_000, &[STREAM], by("copy", "shm", |all| all.copy));
}

#[test]
fn rendezvous_get() {
    let proof = by("rendezvous-get", "cma", |all| all.cma_read);
    sweep(rendezvous([Spec::shm(), Spec::cma()], "get"), 10_000, MESSAGES, proof);
}

#[test]
fn rendezvous_put() {
    let proof = by("rendezvous-put", "cma", |all| all.cma_write);
    sweep(rendezvous([Spec::shm(), Spec::cma()], "put"), 10_000, MESSAGES, proof);
}

#[test]
fn rendezvous_both() {
    let proof = by("rendezvous-both", "cma", |all| all.cma_read + all.cma_write);
    sweep(rendezvous([Spec::shm(), Spec::cma()], "both"), 10_000, MESSAGES, proof);
}

#[test]
fn rendezvous_both_in_several_chunks() {
    let proof = by("rendezvous-both", "cma", |all| all.cma_write);
    sweep(rendezvous([Spec::shm(), Spec::cma()], "both"), 1_100_000, &[SYNCHRONOUS], proof);
}

#[test]
fn rendezvous_rdma() {
    sweep(rendezvous([verbs()], "get"), 10_000, MESSAGES, by("rendezvous-rdma", "verbs", |all| all.read));
}

#[test]
fn rendezvous_rdma_on_two_rails() {
    let proof = by("rendezvous-rdma", "rail", |all| all.read);
    sweep(rendezvous([verbs(), second_rail()], "get"), 32_000, &[EXPECTED, FLUSHED], proof);
}

#[test]
fn one_sided_on_two_rails() {
    for late in [0, 1] {
        let proof = by("rdma-zero-copy", "rail", |all| all.write);
        sweep(Setup::new(striping_rails(late)), 20_000, &[CROSSING, LISTS, ATOMICS], proof);
    }
}

#[test]
fn one_sided_in_messages() {
    sweep(Setup::new([Spec::shm()]), 3000, &[PUT_AND_GET, LISTS, ATOMICS], by("copy", "shm", |all| all.copy));
    let setup = Setup::new([Spec::tcp()]).with("ZCOPY_THRESH", "1K");
    sweep(setup, 3000, &[PUT_AND_GET, LISTS, ATOMICS], by("zero-copy", "tcp", |all| all.zero_copy));
}

#[test]
fn one_sided_by_a_device_that_copies() {
    let setup = Setup::new([verbs()]).with("ZCOPY_THRESH", "inf");
    sweep(setup, 3000, &[PUT_AND_GET, LISTS, ATOMICS], by("rdma-copy", "verbs", |all| all.write_copy));
}

#[test]
fn one_sided_by_a_device_with_no_copy() {
    let setup = Setup::new([verbs()]).with("ZCOPY_THRESH", "1K");
    sweep(setup, 10_000, &[PUT_AND_GET, LISTS, ATOMICS], by("rdma-zero-copy", "verbs", |all| all.write));
}

#[test]
fn atomics_by_a_device() {
    let setup = Setup::new([verbs()]).with("ATOMIC_MODE", "device");
    sweep(setup, SHORT, &[ATOMICS], by("rdma-atomic", "verbs", |all| all.atomic));
}

#[test]
fn one_sided_on_mapped_memory() {
    /// Behind a message that has not left, they need requests.
    const QUEUED: Program = ("behind a message", |world, len| {
        world.send(OUT, len, Standard);
        PUT_AND_GET.1(world, len);
    });
    let setup = Setup::new([Spec::mapped_shm()]).with("RNDV_THRESH", "inf");
    sweep(setup, 3000, &[QUEUED, LISTS, ATOMICS], by("mapped", "shm", |all| all.copy));
}

#[test]
fn one_sided_by_cma() {
    let proof = by("cma", "cma", |all| all.cma_read + all.cma_write);
    sweep(Setup::with_cma_on_registered_memory(), 40_000, &[PUT_AND_GET, LISTS, ATOMICS], proof);
}

#[test]
fn one_sided_by_cma_in_batches() {
    /// No block is worth a copy by itself.
    const SHORT_LISTS: Program = ("lists of short blocks", |world, len| {
        world.put(OUT, 0, 2 * len, Form::List);
        world.get(OUT, 1, 2 * len - 1, Form::List);
        world.run();
    });
    /// The third put overlaps the two before it, and the fence parts the gets.
    const SINGLES: Program = ("separate calls", |world, len| {
        world.put(OUT, 0, 2 * len, Form::Single);
        [len, 0, len / 2].into_iter().for_each(|offset| world.put(OUT, offset, len, Form::Single));
        [0, len].into_iter().for_each(|offset| world.get(OUT, offset, len, Form::Single));
        world.fence(0);
        world.get(OUT, 1, len, Form::Single);
        world.flush(OUT, false);
        world.run();
    });
    let (setup, proof) = (Setup::with_cma_on_registered_memory, || by("cma", "cma", |all| all.cma_write));
    sweep(setup(), 20_000, &[SHORT_LISTS], proof());
    sweep(setup().with("RMA_RELAXED_ORDER", "y"), 20_000, &[SINGLES], proof());
}

#[test]
fn an_idle_connection_is_given_up_and_comes_back() {
    sweep(eager(Spec::tcp()), 600, &[SUSPENDED], by("copy", "tcp", |all| all.copy));
    let proof = by("cma", "cma", |all| all.cma_write);
    sweep(Setup::with_cma_on_registered_memory(), 40_000, &[SUSPENDED], proof);
    sweep(rendezvous([verbs()], "get"), 3000, &[SUSPENDED], by("rendezvous-rdma", "verbs", |all| all.read));
}

#[test]
fn a_connection_ends_with_its_endpoints() {
    sweep(eager(Spec::tcp()), 600, &[HUNG_UP], by("copy", "tcp", |all| all.copy));
    let proof = by("rendezvous-get", "cma", |all| all.cma_read);
    sweep(rendezvous([Spec::shm(), Spec::cma()], "get"), 3000, &[HUNG_UP], proof);
    sweep(rendezvous([verbs()], "get"), 3000, &[HUNG_UP], by("rendezvous-rdma", "verbs", |all| all.read));
}
