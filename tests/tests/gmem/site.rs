//! Ranks as real processes. Each runs the calling test again, as far as its one job, and there plays its part.

use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{env, process, thread};

use rucx_gmem::{Group, Memory, Options, Rank, Reach, Secret};
use rucx_tests::{Evidence, Host, Process, Transport, is_real_gpu, with_driver};
use rucx_ucs::tree::{self, Dir, Node};
use rustix::process::{Signal, getpid, kill_process};

pub const PATIENCE: Duration = Duration::from_secs(100);
const PORT: u16 = 7700;
const URL: &str = "TEST_GMEM_URL";
const RANK: &str = "TEST_GMEM_RANK";
/// What rank 0 prints when the late rank may start.
const CALL_LATE: &str = "the late rank may come";
const DYING: &str = "this rank is about to be killed";
/// Few buffers, and no measuring of registration: that is slow in the guest, and would sway the choice of protocol.
const QUICK_VERBS: [(&str, &str); 5] = [
    ("UCX_NET_DEVICES", "rxe0:1"),
    ("UCX_RXE0_REG_OVERHEAD", "1us"),
    ("UCX_RXE0_REG_GROWTH", "0"),
    ("UCX_IB_RX_QUEUE_LEN", "128"),
    ("UCX_IB_TX_MAX_BUFS", "32"),
];

/// Where the ranks run, and which memory they contribute. Over TCP, odd and even ranks are on different hosts.
#[derive(Clone, Copy)]
pub struct Site {
    pub transport: Transport,
    pub memory: Memory,
}

/// The ranks of one job.
#[derive(Clone, Copy)]
pub struct Cast {
    pub size: u32,
    /// The last rank starts only after [`call_late_rank`].
    pub has_late_rank: bool,
    /// Lets the ranks of one host use shared memory, whatever the site's transport.
    pub is_mixed: bool,
}

pub const PAIR: Cast = Cast { size: 2, has_late_rank: false, is_mixed: false };
pub const TRIO: Cast = Cast { size: 3, ..PAIR };

/// A store needs one to listen beyond loopback.
pub fn secret() -> Secret {
    Secret::new("the tests' own").unwrap()
}

/// A URL on loopback that no other test has.
pub fn own_url() -> String {
    static MADE: AtomicU8 = AtomicU8::new(0);
    let host = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + (process::id() << 1));
    format!("tcp://{host}:{}", PORT + u16::from(MADE.fetch_add(1, Ordering::Relaxed)))
}

/// Makes `command`, which runs this program, run only the calling test.
pub fn this_test(command: &mut Command) -> &mut Command {
    command.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"])
}

pub fn call_late_rank() {
    println!("{CALL_LATE}");
}

/// Ends this rank with no chance to tidy up.
pub fn die() -> ! {
    println!("{DYING}");
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("it was killed")
}

impl Site {
    pub fn new(transport: Transport, memory: Memory) -> Site {
        Site { transport, memory }
    }

    /// Runs `part` in every rank. All must succeed or [`die`], having connected over the site's transport alone.
    pub fn run(self, cast: Cast, part: impl FnOnce(Group)) {
        if let (Ok(url), Ok(rank)) = (env::var(URL), env::var(RANK)) {
            let options = Options::new(url).size(cast.size as usize).rank(Rank(rank.parse().unwrap()));
            return part(Group::connect(options.secret(secret()).timeout(PATIENCE)).unwrap());
        }
        let hosts = self.has_two_hosts().then(Host::pair);
        let url = if hosts.is_some() { format!("tcp://{}:{PORT}", Host::ADDRESSES[0]) } else { own_url() };
        let (program, evidence, mut ranks) =
            (env::current_exe().unwrap(), Evidence::default(), Vec::<Process>::new());
        for rank in 0..cast.size {
            if cast.has_late_rank && rank + 1 == cast.size {
                ranks[0].wait_for_output(CALL_LATE);
            }
            let on_host = |hosts: &[Host; 2]| hosts[rank as usize % 2].command(&program);
            let mut command = hosts.as_ref().map_or_else(|| Command::new(&program), on_host);
            if self.transport == Transport::Verbs {
                command.envs(QUICK_VERBS);
            } else if hosts.is_none() {
                command.env("UCX_NET_DEVICES", "lo");
            }
            if self.memory == Memory::Device {
                with_driver(&mut command);
            }
            command.env(URL, &url).env(RANK, rank.to_string()).env("UCX_TLS", self.tls(cast));
            ranks.push(Process::spawn(evidence.watch(this_test(&mut command)), 2 * PATIENCE));
        }
        // One that fails disconnects, and so fails the others.
        let ends = Vec::from_iter(ranks.into_iter().map(Process::wait));
        let is_good = ends.iter().all(|end| end.status.success() || end.stdout.contains(DYING));
        assert!(is_good, "{}", Vec::from_iter(ends.iter().map(ToString::to_string)).join("\n"));
        if !cast.is_mixed {
            evidence.assert_served(cast.size as usize, self.transport);
        }
    }

    /// A machine with a real GPU need not let a test make namespaces.
    fn has_two_hosts(self) -> bool {
        self.transport == Transport::Tcp && !(self.memory == Memory::Device && is_real_gpu())
    }

    fn tls(self, cast: Cast) -> String {
        let also = |is_wanted, names| if is_wanted { names } else { "" };
        // `cuda` would bring shared memory with it.
        let maps_gpus = self.memory == Memory::Device && (cast.is_mixed || self.transport != Transport::Tcp);
        [self.transport.tls(), also(cast.is_mixed, ",sm"), also(maps_gpus, ",cuda")].concat()
    }

    /// Asserts that what this rank has copied to `rank` went as the site says.
    pub fn prove_route(self, rank: Rank, reach: Reach) {
        let is_on_our_host = env::var(RANK).unwrap().parse::<u32>().unwrap() % 2 == rank.0 % 2;
        let (lane, ways) = match self.transport {
            Transport::Shm => ("shm/", Reach::LOAD_STORE),
            Transport::Tcp if is_on_our_host || !self.has_two_hosts() => ("tcp/lo", Reach::empty()),
            Transport::Tcp => ("tcp/cable0", Reach::empty()),
            Transport::Verbs => ("verbs/", Reach::RDMA),
        };
        assert_eq!(reach, ways | Reach::MESSAGES);
        let [lanes, sent] = ["lanes", "sent"].map(|file| endpoint_file(rank, file));
        assert!(lanes.contains(lane), "{lanes}");
        let is_all = |protocol| !sent.is_empty() && sent.lines().all(|line| line.contains(protocol));
        let is_as_expected = match (self.transport, self.memory) {
            (Transport::Shm, Memory::Host) => sent.is_empty(),
            (Transport::Shm, _) => is_all("ipc"),
            (Transport::Tcp, _) => !sent.is_empty(),
            (Transport::Verbs, _) => is_all("rdma-"),
        };
        assert!(is_as_expected, "sent: {sent}");
    }
}

/// What the tree says of this process's endpoint to `rank`.
pub fn endpoint_file(Rank(rank): Rank, file: &str) -> String {
    let (contexts, name) = (tree::read("ucp/context"), format!("rank-{rank}\n"));
    let endpoint = find(&contexts, &|dir| dir.text("name") == Some(&name)).expect("there is no endpoint");
    endpoint.text(file).unwrap().to_owned()
}

fn find<'a>(dir: &'a Dir, is_wanted: &impl Fn(&Dir) -> bool) -> Option<&'a Dir> {
    let below =
        |(_, node): (_, &'a Node)| if let Node::Dir(inner) = node { find(inner, is_wanted) } else { None };
    if is_wanted(dir) { Some(dir) } else { dir.entries().find_map(below) }
}
