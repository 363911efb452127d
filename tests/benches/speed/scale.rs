//! Many peers, deep queues and several threads, as an ordinary user with 1,024 descriptors.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use rucx_ucp::{Address, Context, Endpoint, Selector, Tag, TagMask, Worker};
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

use crate::duet::Held;
use crate::process::{Holdings, Peer, alone, await_death, memory};
use crate::report::{Report, Target, median};
use crate::support::child::Line;
use crate::support::{Transport, finish};

const DESCRIPTORS: u64 = 1024;
const NOBODY: u32 = 65534;
/// A worker has about ten descriptors, and one for its connection.
const WORKERS_PER_PROCESS: usize = 80;
const ROUNDS: usize = 15;
const HELLO: Tag = Tag(1);
const PING: Tag = Tag(2);

pub fn run(report: &mut Report) {
    let peer = Peer::start(|line| {
        become_ordinary();
        let mut report = Report::default();
        start_up(&mut report);
        for peers in [10, 100, 1000] {
            in_child(&mut report, |report| many_peers(report, peers));
        }
        alone(past_the_limit);
        alone(tcp_peers);
        deep_matching(&mut report);
        two_threads(&mut report);
        line.tell(&report.missed.to_ne_bytes());
    });
    peer.line.0.set_read_timeout(None).unwrap();
    report.missed += missed(&peer.line);
    peer.succeeds();
}

fn missed(line: &Line) -> usize {
    usize::from_ne_bytes(line.hear().try_into().unwrap())
}

fn in_child(report: &mut Report, measure: impl FnOnce(&mut Report)) {
    let peer = Peer::start(|line| {
        let mut report = Report::default();
        measure(&mut report);
        line.tell(&report.missed.to_ne_bytes());
    });
    report.missed += missed(&peer.line);
    peer.succeeds();
}

#[allow(unsafe_code)]
fn become_ordinary() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(DESCRIPTORS), maximum: Some(DESCRIPTORS) }).unwrap();
    if geteuid().is_root() {
        // SAFETY: none has a precondition. Changing user makes a process undumpable, which an ordinary one is not.
        let failed =
            unsafe { libc::setgid(NOBODY) | libc::setuid(NOBODY) | libc::prctl(libc::PR_SET_DUMPABLE, 1) };
        assert_eq!(failed, 0);
    }
}

fn worker() -> Worker {
    Transport::Cma.context().worker().unwrap()
}

fn start_up(report: &mut Report) {
    let once = |_| {
        let peer = Peer::start(|line| {
            let start = Instant::now();
            let _worker = Context::new().unwrap().worker().unwrap();
            line.tell(&start.elapsed().as_secs_f64().to_ne_bytes());
        });
        f64::from_ne_bytes(peer.line.hear().try_into().unwrap()) * 1e3
    };
    report.row(
        "a first context and worker, ms",
        median((0..ROUNDS).map(once)),
        Target::AtMost(10.0),
        "default settings",
    );
}

/// Workers that have each posted a receive, and whose processes then call nothing.
fn idle_workers(transport: Transport, count: usize) -> (Vec<Peer>, Vec<Address>) {
    let (mut processes, mut addresses) = (Vec::new(), Vec::new());
    for share in (0..count).step_by(WORKERS_PER_PROCESS).map(|first| WORKERS_PER_PROCESS.min(count - first)) {
        let process = Peer::start(|line| {
            let context = transport.context();
            let workers: Vec<_> = (0..share).map(|_| context.worker().unwrap()).collect();
            let _receives: Vec<_> = workers.iter().map(|worker| worker.recv(HELLO, vec![0u8; 8])).collect();
            workers.iter().for_each(|worker| line.tell(&worker.address().to_bytes()));
            await_death()
        });
        addresses.extend((0..share).map(|_| Address::from_bytes(&process.line.hear()).unwrap()));
        processes.push(process);
    }
    (processes, addresses)
}

/// Closes this side's lines, whose descriptors are needed for peers.
fn without_lines(processes: Vec<Peer>) {
    processes.into_iter().for_each(Peer::detach);
}

/// What becomes of idle connections when descriptors run short.
#[derive(PartialEq)]
enum Connections {
    Kept,
    GivenUp,
}

/// Connects to each, and returns once each has received a message.
fn greet(worker: &Worker, addresses: &[Address], idle: Connections) -> Vec<Endpoint> {
    let endpoints: Vec<_> = addresses.iter().map(|address| worker.connect(address).unwrap()).collect();
    if idle == Connections::Kept {
        endpoints.iter().for_each(|endpoint| drop(endpoint.failure()));
    }
    let sends: Vec<_> = endpoints.iter().map(|endpoint| endpoint.send_sync(HELLO, "greeting")).collect();
    sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    endpoints
}

fn resident() -> usize {
    ["RssAnon", "RssShmem", "VmPTE"].map(memory).iter().sum()
}

/// An endpoint of a new worker, to a new process that answers each ping.
fn to_partner() -> Endpoint {
    let partner = Peer::start(|line| {
        let (endpoint, _held) = (line.connect(&worker()), Held::to(1));
        loop {
            let mut word = [0; 8];
            endpoint.worker().recv_blocking(PING, &mut word).unwrap();
            endpoint.send_blocking(PING, &word).unwrap();
        }
    });
    let endpoint = partner.line.connect(&worker());
    partner.detach();
    endpoint
}

/// The nanoseconds of a message in a ping-pong, and of an idle progress call.
fn timings(partner: &Endpoint) -> [f64; 2] {
    let _held = Held::to(0);
    let ping_pong = |_| {
        partner.send_blocking(PING, &[0; 8]).unwrap();
        partner.worker().recv_blocking(PING, &mut [0; 8]).unwrap();
    };
    [nanos_each(20_000, ping_pong) / 2.0, nanos_each(2000, |_| _ = partner.worker().progress())]
}

/// A worker that has `peers` more than its partner takes turns with one that has none, since a virtual machine's
/// cores move.
fn many_peers(report: &mut Report, peers: usize) {
    let (processes, addresses) = idle_workers(Transport::Cma, peers);
    without_lines(processes);
    let control = Peer::start(|line| {
        let partner = to_partner();
        loop {
            line.tell(&serde_json::to_vec(&timings(&partner)).unwrap());
            line.hear();
        }
    });
    let hub = to_partner();
    timings(&hub);
    control.line.hear();
    let (held, before, start) = (Holdings::now(), resident(), Instant::now());
    let greeted = greet(hub.worker(), &addresses, Connections::Kept);
    let taken = start.elapsed().as_secs_f64();
    let each = (resident() - before) as f64 / peers as f64 / 1024.0;
    assert!(greeted.iter().all(|endpoint| endpoint.info().unwrap().lanes[0].transport == "shm"));
    let round = |_| -> [[f64; 2]; 2] {
        control.line.tell(b"again");
        [serde_json::from_slice(&control.line.hear()).unwrap(), timings(&hub)]
    };
    let rounds: Vec<_> = (0..4 * ROUNDS).map(round).collect();
    for (which, what) in ["a ping-pong", "an idle progress call"].into_iter().enumerate() {
        let [alone, among] = [0, 1].map(|who| median(rounds.iter().map(|round| round[who][which])));
        report.row(
            &format!("{peers} idle peers: {what}, over that with none"),
            median(rounds.iter().map(|[alone, among]| among[which] / alone[which])),
            Target::AtMost(1.2),
            format_args!("{among:.1} and {alone:.1} ns"),
        );
    }
    let now = Holdings::now();
    let detail = format_args!(
        "with page tables; {} descriptors and {} mappings in all",
        now.descriptors - held.descriptors,
        now.shared_mappings - held.shared_mappings
    );
    report.row(&format!("{peers} idle peers: KiB resident for each"), each, Target::AtMost(32.0), detail);
    report.row(
        &format!("{peers} peers: seconds to connect and deliver"),
        taken,
        Target::AtMost(0.25),
        "they call nothing",
    );
}

fn past_the_limit() {
    let (processes, addresses) = idle_workers(Transport::Cma, DESCRIPTORS as usize + 76);
    without_lines(processes);
    let start = Instant::now();
    let peers = greet(&worker(), &addresses, Connections::GivenUp).len();
    println!("{peers} peers, more than there are descriptors: {:.2} s", start.elapsed().as_secs_f64());
}

/// What a peer on another host costs. It has no target.
fn tcp_peers() {
    const PEERS: usize = 800;
    let (processes, addresses) = idle_workers(Transport::Tcp, PEERS + 1);
    without_lines(processes);
    let worker = Transport::Tcp.context().worker().unwrap();
    let _first = greet(&worker, &addresses[..1], Connections::Kept);
    let (held, before) = (Holdings::now(), resident());
    let _greeted = greet(&worker, &addresses[1..], Connections::Kept);
    let each = (resident() - before) as f64 / PEERS as f64 / 1024.0;
    let descriptors = Holdings::now().descriptors - held.descriptors;
    println!("{PEERS} idle TCP peers: {each:.1} KiB resident for each, and {descriptors} descriptors in all");
}

fn nanos_each(count: usize, step: impl FnMut(usize)) -> f64 {
    let start = Instant::now();
    (0..count).for_each(step);
    start.elapsed().as_secs_f64() * 1e9 / count as f64
}

/// A random one of the waiting is matched and replaced, so that the depth stays as it is.
fn deep_matching(report: &mut Report) {
    const ANY_SOURCE: TagMask = TagMask(u64::MAX >> 16);
    let unexpected = |depth: u64| {
        let (worker, mut random) = (worker(), fastrand::Rng::with_seed(1));
        let endpoint = worker.connect(worker.address()).unwrap();
        (0..depth).for_each(|tag| endpoint.send_blocking(Tag(tag), &[0; 8]).unwrap());
        let mut step = move |_| {
            let tag = Tag(random.u64(..depth));
            worker.recv_blocking(Selector::masked(tag, ANY_SOURCE), &mut [0; 8]).unwrap();
            endpoint.send_blocking(tag, &[0; 8]).unwrap();
            worker.progress();
        };
        median((0..ROUNDS).map(|_| nanos_each(50_000, &mut step)))
    };
    let posted = |depth: u64| {
        let (worker, mut random) = (worker(), fastrand::Rng::with_seed(1));
        let endpoint = worker.connect(worker.address()).unwrap();
        let post = |tag, room| Some(worker.recv(Selector::masked(Tag(tag), ANY_SOURCE), room));
        let mut receives: Vec<_> = (0..depth).map(|tag| post(tag, vec![0u8; 8])).collect();
        let mut step = |_| {
            let tag = random.u64(..depth);
            endpoint.send_blocking(Tag(tag), &[0; 8]).unwrap();
            receives[tag as usize] = post(tag, receives[tag as usize].take().unwrap().wait().unwrap().1);
        };
        median((0..ROUNDS).map(|_| nanos_each(50_000, &mut step)))
    };
    let (_first, _held) = (worker(), Held::to(0));
    for (what, time) in
        [("waiting messages", &unexpected as &dyn Fn(u64) -> f64), ("posted receives", &posted)]
    {
        let (shallow, deep) = (time(100), time(100_000));
        let detail = format_args!("{deep:.0} and {shallow:.0} ns");
        report.row(
            &format!("a match among 100,000 {what}, over among 100"),
            deep / shallow,
            Target::AtMost(3.0),
            detail,
        );
    }
}

/// Each thread has a worker of one context, and sends to itself: with two cores, a peer would have none.
fn two_threads(report: &mut Report) {
    let context = Transport::Cma.context();
    let rate = |threads: usize| {
        let start = Barrier::new(threads);
        let one = |cpu| {
            let worker = context.worker().unwrap();
            let (endpoint, _held) = (worker.connect(worker.address()).unwrap(), Held::to(cpu));
            start.wait();
            1e3 / nanos_each(500_000, |_| {
                endpoint.send_blocking(PING, &[0; 8]).unwrap();
                worker.recv_blocking(PING, &mut [0; 8]).unwrap();
            })
        };
        thread::scope(|scope| {
            let running: Vec<_> = (0..threads).map(|cpu| scope.spawn(move || one(cpu))).collect();
            running.into_iter().map(|thread| thread.join().unwrap()).sum::<f64>()
        })
    };
    let rounds: Vec<_> = (0..ROUNDS).map(|_| (rate(2), rate(1))).collect();
    let detail = format_args!(
        "{:.1} and {:.1} million a second",
        median(rounds.iter().map(|it| it.0)),
        median(rounds.iter().map(|it| it.1))
    );
    report.row(
        "the rate of two workers in two threads, over one's",
        median(rounds.iter().map(|(two, one)| two / one)),
        Target::AtLeast(1.8),
        detail,
    );
}
