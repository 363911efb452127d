//! Pairs of workers over each transport, and data that shows where it came from.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod child;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rucx_ucp::op::Operation;
use rucx_ucp::{Config, Context, Endpoint, Error, Mode, Request, Status, Tag, Worker, settings};

/// Longer than anything takes on a busy machine. Only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(40);
/// Large enough for several chunks of every protocol, and a multiple of none.
pub const LARGE: usize = (3 << 20) + 77;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// A worker and itself.
    Local,
    Cma,
    /// Shared memory without CMA.
    Shm,
    Tcp,
    /// Soft-RoCE, in the guest that `tests/bin/rdma-vm` boots.
    Verbs,
}

/// So that the choice of protocol does not hang on a measurement.
const CHEAP_REGISTRATION: &[(&str, &str)] = &[
    ("RXE0_REG_OVERHEAD", "1us"),
    ("RXE0_REG_GROWTH", "0"),
    ("RXE1_REG_OVERHEAD", "1us"),
    ("RXE1_REG_GROWTH", "0"),
];

impl Transport {
    pub fn config(self, overrides: &[(&str, &str)]) -> Config {
        let allowed = match self {
            Transport::Local => "self",
            Transport::Cma => "sm,self",
            Transport::Shm => "posix,self",
            Transport::Tcp => "tcp",
            Transport::Verbs => "rc",
        };
        let (devices, costs) = match self {
            Transport::Verbs => ("all", CHEAP_REGISTRATION),
            _ => ("lo", [].as_slice()),
        };
        let mut config = Config::defaults(&settings::schema());
        for (name, value) in [("TLS", allowed), ("NET_DEVICES", devices)].iter().chain(costs).chain(overrides)
        {
            config.set(name, value).unwrap();
        }
        config
    }

    pub fn context(self) -> Context {
        Context::with_config(self.config(&[])).unwrap()
    }
}

/// Makes a test of each function for each transport. After `apart:`, for those between two workers. After
/// `and_verbs:`, for those and for verbs, which only the guest runs.
#[macro_export]
macro_rules! over_each_transport {
    (and_verbs: $($name:ident),* $(,)?) => {
        $crate::over_each_transport!(apart: $($name),*);
        mod verbs {
            $(#[test]
            #[ignore = "runs in the RDMA guest"]
            fn $name() {
                $crate::guest::over_verbs(super::$name);
            })*
        }
    };
    (apart: $($name:ident),* $(,)?) => {
        $($crate::over_each_transport!(@tests $name: cma Cma, shm Shm, tcp Tcp);)*
    };
    ($($name:ident),* $(,)?) => {
        $($crate::over_each_transport!(@tests $name: local Local, cma Cma, shm Shm, tcp Tcp);)*
    };
    (@tests $name:ident: $($test:ident $transport:ident),*) => {
        mod $name {
            $(#[test]
            fn $test() {
                super::$name($crate::support::Transport::$transport);
            })*
        }
    };
}

/// Two workers and an endpoint between them, driven by one thread.
pub struct Pair {
    pub a: Worker,
    pub b: Worker,
    pub to_b: Endpoint,
    to_a: OnceCell<Endpoint>,
}

impl Pair {
    pub fn new(transport: Transport) -> Pair {
        Pair::with(transport, &[])
    }

    pub fn with(transport: Transport, overrides: &[(&str, &str)]) -> Pair {
        let worker = || Context::with_config(transport.config(overrides)).unwrap().worker().unwrap();
        let a = worker();
        let b = if transport == Transport::Local { a.clone() } else { worker() };
        Pair::between(a, b)
    }

    pub fn between(a: Worker, b: Worker) -> Pair {
        Pair { to_b: a.connect(b.address()).unwrap(), to_a: OnceCell::new(), a, b }
    }

    /// The counterpart of `to_b`, made on first use. An endpoint to its own worker is its own counterpart.
    pub fn to_a(&self) -> &Endpoint {
        if self.a.address().worker_id() == self.b.address().worker_id() {
            return &self.to_b;
        }
        self.to_a.get_or_init(|| self.b.connect(self.a.address()).unwrap())
    }

    /// Progresses both workers until `check` gives something.
    #[track_caller]
    pub fn until<T>(&self, check: impl FnMut() -> Option<T>) -> T {
        progress_until(&[&self.a, &self.b], check)
    }

    #[track_caller]
    pub fn finish<O: Operation>(&self, request: Request<O>) -> O::Output {
        finish_on(&[&self.a, &self.b], request)
    }

    /// Returns once `b` has seen all that `a` has sent so far.
    #[track_caller]
    pub fn settle(&self) {
        const MARK: Tag = Tag(u64::MAX - 1);
        let send = self.to_b.send_sync(MARK, "");
        self.finish(self.b.recv(MARK, Vec::<u8>::new())).unwrap();
        self.finish(send).unwrap();
    }

    /// Sizes on both sides of every threshold in the endpoint's tables, and a few others.
    pub fn sizes(&self) -> Vec<usize> {
        self.settle();
        sizes(&self.to_b)
    }
}

#[track_caller]
pub fn progress_until<T>(workers: &[&Worker], mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        workers.iter().for_each(|worker| _ = worker.progress());
    }
}

#[track_caller]
pub fn finish_on<O: Operation>(workers: &[&Worker], mut request: Request<O>) -> O::Output {
    progress_until(workers, || request.is_ready().then_some(()));
    request.wait()
}

pub fn deadline() -> Instant {
    Instant::now() + PATIENCE
}

/// Waits for a request whose peer looks after itself.
#[track_caller]
pub fn finish<O: Operation, M: Mode>(mut request: Request<O, M>) -> O::Output {
    assert!(request.ready_by(deadline()), "the request never ended");
    request.wait()
}

pub fn sizes<M: Mode>(endpoint: &Endpoint<M>) -> Vec<usize> {
    let mut sizes = BTreeSet::from([0, 1, 8, 1000, 70_001, LARGE]);
    endpoint.wait_connected().unwrap();
    for table in endpoint.protocols().unwrap() {
        let thresholds = thresholds(&table).into_iter().filter(|size| (1..=16 << 20).contains(size));
        sizes.extend(thresholds.flat_map(|size| [size - 1, size]));
    }
    sizes.into_iter().collect()
}

/// The first size of each of a table's ranges.
pub fn thresholds(table: &rucx_ucp::select::Table) -> Vec<usize> {
    table.ranges.iter().map(|range| range.first as usize).collect()
}

/// How many messages an endpoint has sent by each protocol.
pub fn traffic(endpoint: &Endpoint) -> BTreeMap<String, u64> {
    let traffic = endpoint.info().unwrap().traffic;
    traffic.iter().map(|traffic| (traffic.protocol.to_string(), traffic.messages)).collect()
}

/// Bytes that depend on `seed`, and that no shift by a chunk or a page maps onto themselves.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut period = vec![0; len.min(4099)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(4099));
    bytes.truncate(len);
    bytes
}

/// Like `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ, first at {at:?}", actual.len());
    }
}

#[track_caller]
pub fn status<T>(result: Result<T, impl Into<Error>>) -> Status {
    result.err().expect("it succeeded").into().status()
}
