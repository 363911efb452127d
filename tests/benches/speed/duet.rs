//! Two processes, each on a core of its own, and the patterns that are timed between them.

use std::time::Instant;

use rucx_ucp::{Access, Config, Context, Endpoint, RemoteKey, Tag};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::process::Peer;
use crate::support::{assert_same, pattern};
use crate::traffic::{Buffers, Steps, check_puts, supply_gets};

const DATA: Tag = Tag(1);
const SIGN: Tag = Tag(2);
const PAGE: usize = 4096;

/// As the buffers of `limits.c` and `mpi_bench.c` are.
fn from_page_start(buffer: &mut [u8]) -> &mut [u8] {
    let start = buffer.as_ptr().align_offset(PAGE);
    &mut buffer[start..]
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// Each side sends back what it has received, so that the data is fresh in its cache, as a program's is.
    PingPong,
    /// One side sends from one buffer, and the other receives into one.
    Stream,
    /// The same with several messages in flight. In this and those below, the data is written and read each time.
    Feed,
    /// One way, from a generic datatype into another.
    Strided,
    /// Into the peer's own memory, with a flush, and a message each way for whose turn it is.
    Put,
    /// Out of it, likewise.
    Get,
}

impl Pattern {
    /// In their order, so that the peer can be told one by its number.
    const ALL: [Pattern; 6] =
        [Pattern::PingPong, Pattern::Stream, Pattern::Feed, Pattern::Strided, Pattern::Put, Pattern::Get];

    /// How often the data crosses in a step.
    pub fn trips(self) -> usize {
        if self == Pattern::PingPong { 2 } else { 1 }
    }
}

/// Holds the calling thread to one CPU until it is dropped. Threads that exist already keep all of theirs.
pub struct Held(CpuSet);

impl Held {
    pub fn to(cpu: usize) -> Held {
        let (before, mut only) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        only.set(cpu);
        sched_setaffinity(None, &only).unwrap();
        Held(before)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        sched_setaffinity(None, &self.0).unwrap();
    }
}

/// A connection for each of several configurations, so that they can take turns.
pub struct Duet {
    pub endpoints: Vec<Endpoint>,
    keys: Vec<RemoteKey>,
    buffer: Vec<u8>,
    buffers: Buffers,
    /// How many have been timed, so that no step finds its data already there.
    steps: usize,
    peer: Peer,
    _held: Held,
}

impl Duet {
    pub fn start(configs: &[Config], largest: usize) -> Duet {
        let workers =
            || configs.iter().map(|config| Context::with_config(config.clone()).unwrap().worker().unwrap());
        let peer = Peer::start(|line| {
            let endpoints: Vec<_> = workers().map(|worker| line.connect(&worker)).collect();
            let register = |endpoint: &Endpoint| {
                let region = endpoint.worker().context().register(vec![0; largest], Access::all()).unwrap();
                line.tell(&region.packed_key());
                region
            };
            let regions: Vec<_> = endpoints.iter().map(register).collect();
            let (_held, mut buffer, mut buffers) = (Held::to(1), vec![1; largest + PAGE], Buffers::default());
            let buffer = from_page_start(&mut buffer);
            loop {
                let (which, number, size, steps): (usize, usize, usize, Steps) =
                    serde_json::from_slice(&line.hear()).unwrap();
                let (endpoint, asked, data) = (&endpoints[which], Pattern::ALL[number], &mut buffer[..size]);
                endpoint.send_blocking(SIGN, &[]).unwrap();
                match asked {
                    Pattern::PingPong | Pattern::Stream => {
                        for _ in steps {
                            endpoint.worker().recv_blocking(DATA, data).unwrap();
                            if asked == Pattern::PingPong {
                                endpoint.send_blocking(DATA, data).unwrap();
                            }
                        }
                    }
                    Pattern::Feed => buffers.receive_stream(endpoint, size, steps),
                    Pattern::Strided => buffers.receive_strided(endpoint, size, steps),
                    Pattern::Put => check_puts(endpoint, &regions[which], size, steps),
                    Pattern::Get => supply_gets(endpoint, &regions[which], size, steps),
                }
                endpoint.send_blocking(SIGN, &[]).unwrap();
                if matches!(asked, Pattern::PingPong | Pattern::Stream) {
                    let last_page = size.saturating_sub(PAGE);
                    assert_same(&data[last_page..], &pattern(1, size)[last_page..]);
                }
                line.tell(b"checked");
            }
        });
        let endpoints = workers().map(|worker| peer.line.connect(&worker)).collect();
        let keys = configs.iter().map(|_| RemoteKey::unpack(&peer.line.hear()).unwrap()).collect();
        let mut buffer = vec![0; largest + PAGE];
        from_page_start(&mut buffer)[..largest].copy_from_slice(&pattern(1, largest));
        Duet { endpoints, keys, buffer, buffers: Buffers::default(), steps: 0, peer, _held: Held::to(0) }
    }

    /// The seconds that a message takes one way, or that a put or a get takes.
    pub fn time(&mut self, which: usize, pattern: Pattern, size: usize, count: usize) -> f64 {
        let (endpoint, data) = (&self.endpoints[which], &mut from_page_start(&mut self.buffer)[..size]);
        let steps = self.steps..self.steps + count;
        self.steps = steps.end;
        self.peer.line.tell(&serde_json::to_vec(&(which, pattern as usize, size, &steps)).unwrap());
        endpoint.worker().recv_blocking(SIGN, &mut []).unwrap();
        let start = Instant::now();
        match pattern {
            Pattern::PingPong | Pattern::Stream => {
                for _ in steps {
                    endpoint.send_blocking(DATA, data).unwrap();
                    if pattern == Pattern::PingPong {
                        endpoint.worker().recv_blocking(DATA, data).unwrap();
                    }
                }
            }
            Pattern::Feed => self.buffers.send_stream(endpoint, size, steps),
            Pattern::Strided => self.buffers.send_strided(endpoint, size, steps),
            Pattern::Put => self.buffers.put(endpoint, &self.keys[which], size, steps),
            Pattern::Get => self.buffers.get(endpoint, &self.keys[which], size, steps),
        }
        endpoint.worker().recv_blocking(SIGN, &mut []).unwrap();
        let taken = start.elapsed().as_secs_f64();
        self.peer.line.hear();
        taken / (count * pattern.trips()) as f64
    }

    /// The best of `runs`.
    pub fn best(&mut self, runs: usize, which: usize, pattern: Pattern, size: usize, count: usize) -> f64 {
        (0..runs).map(|_| self.time(which, pattern, size, count)).fold(f64::INFINITY, f64::min)
    }
}
