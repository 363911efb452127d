//! A seeded random workload, checked against a reference model.
//!
//! One worker talks to itself and to three processes at once, each over a random transport. Those are stopped,
//! cut off and killed at random, and replaced. Meanwhile it runs errands with a second worker, on endpoints
//! that come and go. A seed fixes the operations and the settings, but not the timing.

mod errands;
mod layout;
mod plan;
mod session;

use std::io::Read;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use rucx_ucp::{Address, Context, Endpoint, RemoteKey, Status, Worker};

use self::errands::{Errands, Side};
use self::session::{Session, Terms, regions};
use crate::guest::{over_verbs, while_rails_fail};
use crate::process::{Holdings, Peer, alone, await_death};
use crate::support::child::Line;
use crate::support::{Transport, deadline, progress_until, sizes};
use crate::talk::{echo, meet, ping, ping_each_protocol};

const PEERS: usize = 3;
const LIVES_PER_SEED: u16 = 8;
const ERRANDS_PER_ROUND: u64 = 2;

/// What all the workers of a run must agree on.
#[derive(Clone, Copy)]
struct Setup<'a> {
    transports: &'a [Transport],
    atomic_mode: &'static str,
    /// Further settings, of the hub's peers and of the hub.
    settings: &'a [(&'a str, &'a str)],
    hub_settings: &'a [(&'a str, &'a str)],
}

const ANY_HOST: Setup = Setup {
    transports: &[Transport::Cma, Transport::Shm, Transport::Tcp],
    atomic_mode: "cpu",
    settings: &[],
    hub_settings: &[],
};

fn run_over_verbs(seed: u64) {
    let atomic_mode = if seed.is_multiple_of(2) { "device" } else { "cpu" };
    over_verbs(|verbs| {
        run(seed, Setup { transports: &[verbs], atomic_mode, settings: &[], hub_settings: &[] })
    });
}

#[test]
fn a_few_seeds() {
    (1..=4).for_each(|seed| alone(|| run(seed, ANY_HOST)));
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_few_seeds_over_verbs() {
    (1..=2).for_each(run_over_verbs);
}

/// `make soak`.
#[test]
#[ignore = "runs for SOAK_SECONDS, from the seed SOAK_SEED on"]
fn soak() {
    soak_seeds().for_each(|seed| alone(|| run(seed, ANY_HOST)));
}

/// `make soak-rdma`.
#[test]
#[ignore = "runs in the RDMA guest"]
fn soak_over_verbs() {
    soak_seeds().for_each(run_over_verbs);
}

/// Under `make soak-rdma`, it goes on for as long as the soak. A device's atomics may fail with their rail, so
/// processors run them here.
#[test]
#[ignore = "runs in the RDMA guest"]
fn seeds_over_verbs_whose_rails_keep_failing() {
    const INSIDE: &str = "RUCX_TEST_RAILS_FAIL";
    let seconds = env::var("SOAK_SECONDS").ok().and_then(|seconds| seconds.parse::<u64>().ok());
    let run_seed = |seed| {
        // Between two ends on one device, no packet would cross the link.
        let (settings, hub_settings) =
            (&[("NET_DEVICES", "rxe1:1")], &[("NET_DEVICES", "rxe0:1"), ("LOG_LEVEL", "info")]);
        over_verbs(|verbs| {
            run(seed, Setup { transports: &[verbs], atomic_mode: "cpu", settings, hub_settings })
        })
    };
    match (env::var_os(INSIDE), seconds) {
        (Some(_), Some(_)) => soak_seeds().for_each(run_seed),
        (Some(_), None) => run_seed(3),
        (None, _) => {
            let mut again = Command::new(env::current_exe().unwrap());
            again.args(["--ignored", "--nocapture", "rails_keep_failing"]).env(INSIDE, "y");
            let finished = while_rails_fail(&mut again, Duration::from_secs(seconds.unwrap_or(0) + 600));
            let count = |text| finished.stdout.matches(text).count() + finished.stderr.matches(text).count();
            // The workload's stale keys cost queue pairs too, but for another reason.
            let (left, returned) = (count("gets no answer within"), count("traffic again"));
            eprintln!("{left} lines tell of a rail that fell silent, and {returned} of one that is back");
            assert!(left > 0 && returned > 0, "{finished}");
        }
    }
}

fn soak_seeds() -> impl Iterator<Item = u64> {
    let number = |name| env::var(name).ok().and_then(|value| value.parse().ok()).expect(name);
    let end = Instant::now() + Duration::from_secs(number("SOAK_SECONDS"));
    (number("SOAK_SEED")..).take_while(move |_| Instant::now() < end)
}

fn side(rng: &mut Rng, Setup { transports, atomic_mode, settings, .. }: Setup) -> Side {
    let name = |transport: &Transport| match transport {
        Transport::Cma => "sm",
        Transport::Tcp => "tcp",
        Transport::Verbs => "rc",
        _ => "posix",
    };
    let names = transports.iter().map(name).collect::<Vec<_>>().join(",");
    let mut pick = |values: &[&'static str]| *rng.choice(values).unwrap();
    let budget = pick(&["128M", "1M", "0"]);
    let chosen = [
        ("TLS", names.as_str()),
        ("ATOMIC_MODE", atomic_mode),
        ("RNDV_SCHEME", pick(&["auto", "auto", "get", "put", "both", "pipeline"])),
        ("RNDV_THRESH", pick(&["auto", "auto", "auto", "1", "2M"])),
        ("ZCOPY_THRESH", pick(&["auto", "auto", "1", "inf"])),
        ("UNEXPECTED_BUDGET", budget),
    ];
    let config = transports[0].config(&[&chosen, settings].concat());
    Side { worker: Context::with_config(config).unwrap().worker().unwrap(), has_room: budget == "128M" }
}

fn connect(line: &Line, worker: &Worker) -> (Endpoint, Address) {
    line.tell(&worker.address().to_bytes());
    let peer = Address::from_bytes(&line.hear()).unwrap();
    (worker.connect(&peer).unwrap(), peer)
}

fn sizes_for(endpoint: &Endpoint) -> Vec<usize> {
    sizes(endpoint).into_iter().filter(|size| *size < 4 << 20).collect()
}

fn begin(line: &Line, endpoint: Endpoint, terms: Terms) -> Session {
    let regions = regions(endpoint.worker());
    regions.iter().for_each(|region| line.tell(&region.packed_key()));
    let keys = [(); 2].map(|()| RemoteKey::unpack(&line.hear()).unwrap());
    Session::new(endpoint, terms, regions, keys)
}

/// Spins, sleeps on the worker, or stays away for long enough that the service thread takes over.
fn pause(worker: &Worker, rng: &mut Rng, is_busy: bool, waits_for: impl FnOnce() -> String) {
    match rng.u32(..200) {
        0 => thread::sleep(Duration::from_micros(rng.u64(..6000))),
        1..=40 => {}
        _ if worker.progress() > 0 || is_busy => {}
        _ => {
            let deadline = deadline();
            worker.wait_for_activity(Some(deadline)).unwrap();
            assert!(Instant::now() < deadline, "nothing woke the worker: {}", waits_for());
        }
    }
}

/// A peer's whole life.
fn follow(line: &Line, mut rng: Rng, setup: Setup, number: u16, [theirs, ours]: [u64; 2]) {
    let worker = side(&mut rng, setup).worker;
    let (endpoint, peer) = connect(line, &worker);
    let sizes = line.hear().as_chunks().0.iter().map(|size| usize::from_ne_bytes(*size)).collect();
    let mut session = begin(line, endpoint, Terms { number, seeds: [ours, theirs], sizes, peer });
    let error = loop {
        match session.step() {
            Ok(_) if session.has_peer_closed() => break Status::Canceled.because("the peer has closed"),
            Ok(is_busy) => pause(&worker, &mut rng, is_busy, || session.describe()),
            Err(error) => break error,
        }
    };
    line.0.set_nonblocking(true).unwrap();
    assert!((&line.0).read(&mut [0]).is_ok(), "over {:?}, with no warning: {error}", setup.transports);
    session.outlast_forced_close();
    await_death();
}

struct Conversation {
    peer: Peer,
    session: Session,
    /// It ends at a random step of this round.
    last_round: u64,
}

impl Conversation {
    fn new(worker: &Worker, rng: &mut Rng, setup: Setup, number: u16) -> Conversation {
        let (seeds, transport) = ([rng.u64(..), rng.u64(..)], *rng.choice(setup.transports).unwrap());
        let setup = Setup { transports: &[transport], ..setup };
        let peer = Peer::start(|line| follow(line, Rng::with_seed(seeds[0]), setup, number, seeds));
        let (endpoint, address) = connect(&peer.line, worker);
        let sizes = sizes_for(&endpoint);
        peer.line.tell(&sizes.iter().flat_map(|size| size.to_ne_bytes()).collect::<Vec<_>>());
        let session = begin(&peer.line, endpoint, Terms { number, seeds, sizes, peer: address });
        Conversation { peer, session, last_round: rng.u64(..8) }
    }

    fn end(mut self, worker: &Worker, rng: &mut Rng) -> u64 {
        if rng.u32(..3) == 0 {
            self.peer.line.tell(b"closing");
            self.session.close_by_force(rng.u32(..4) > 0);
            (0..rng.u32(..2000)).for_each(|_| _ = worker.progress());
        }
        self.peer.kill();
        let deadline = deadline();
        while !self.session.wind_down() {
            assert!(Instant::now() < deadline, "outlived its peer: {}", self.session.describe());
            worker.progress();
        }
        self.session.operations
    }
}

/// Stops some of the peers, and leaves them so until traffic that does not involve them has finished.
fn work_beside_stopped_peers(
    conversations: &mut [Conversation],
    errands: &mut Errands,
    bystander: &Endpoint,
    rng: &mut Rng,
) {
    let count = rng.usize(1..=conversations.len());
    let stopped = rng.choose_multiple(0..conversations.len(), count);
    stopped.iter().for_each(|index| conversations[*index].peer.stop());
    errands.begin();
    while errands.step() {
        conversations.iter_mut().for_each(|each| _ = each.session.step().unwrap());
        bystander.worker().progress();
    }
    ping_each_protocol(bystander);
    stopped.iter().for_each(|index| conversations[*index].peer.resume());
}

fn run(seed: u64, setup: Setup) {
    eprint!("seed {seed}: ");
    let mut rng = Rng::with_seed(seed);
    let hub = side(&mut rng, Setup { settings: setup.hub_settings, ..setup });
    let worker = hub.worker.clone();
    let mut monologue = {
        let (endpoint, regions) = (worker.connect(worker.address()).unwrap(), regions(&worker));
        let keys = regions.each_ref().map(|region| RemoteKey::unpack(&region.packed_key()).unwrap());
        let terms = Terms {
            number: 0,
            seeds: [seed; 2],
            sizes: sizes_for(&endpoint),
            peer: worker.address().clone(),
        };
        Session::new(endpoint, terms, regions, keys)
    };
    // A transport may make its queues for the first peer, and keep them.
    let (_bystander, other) = meet(&worker, setup.transports[0], |_, endpoint| echo(&endpoint));
    ping(&other, 8);
    let (before, mut operations) = (Holdings::now(), 0);
    let (mut lives, mut conversations) = (1..=LIVES_PER_SEED, Vec::new());
    let (mut timing, mut monologue_rounds) = (rng.fork(), 0);
    let mut errands = Errands::new(hub, setup, rng.fork());
    loop {
        let vacancies = lives.by_ref().take(PEERS - conversations.len());
        conversations.extend(vacancies.map(|number| Conversation::new(&worker, &mut rng, setup, number)));
        if conversations.is_empty() {
            break;
        }
        if errands.is_idle() && errands.begun < ERRANDS_PER_ROUND * monologue_rounds {
            match timing.u32(..4) {
                0 => work_beside_stopped_peers(&mut conversations, &mut errands, &other, &mut timing),
                _ => errands.begin(),
            }
        }
        let stopped = (timing.u32(..100) == 0).then(|| timing.usize(..conversations.len()));
        stopped.inspect(|index| conversations[*index].peer.stop());
        // Left to itself, it would never let the worker sleep.
        monologue_rounds =
            conversations.iter().map(|each| 2 * each.session.rounds).fold(monologue_rounds, u64::max);
        let mut is_busy = monologue.rounds <= monologue_rounds && monologue.step().unwrap();
        is_busy |= errands.step();
        for _ in 0..if stopped.is_some() { 20 } else { 1 } {
            conversations.iter_mut().for_each(|each| is_busy |= each.session.step().unwrap());
            is_busy |= stopped.is_some() && worker.progress() > 0;
        }
        stopped.inspect(|index| conversations[*index].peer.resume());
        let is_over =
            |each: &mut Conversation| each.session.rounds >= each.last_round && timing.u32(..20) == 0;
        for conversation in conversations.extract_if(.., is_over).collect::<Vec<_>>() {
            operations += conversation.end(&worker, &mut timing);
            is_busy = true;
        }
        let waits_for = || conversations.iter().map(|each| each.session.describe() + "\n").collect();
        pause(&worker, &mut timing, is_busy, waits_for);
    }
    progress_until(&[&worker], || (!errands.step()).then_some(()));
    let errands = errands.end();
    progress_until(&[&worker], || (Holdings::now() == before).then_some(()));
    ping(&other, 8);
    eprintln!("{} operations, {errands} errands", operations + monologue.operations);
}
