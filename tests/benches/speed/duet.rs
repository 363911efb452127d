//! Two processes, each on a core of its own, and the patterns that are timed between them.

use std::time::Instant;

use rucx_ucp::{Config, Context, Endpoint, Tag};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::process::Peer;
use crate::support::{assert_same, pattern};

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
    buffer: Vec<u8>,
    peer: Peer,
    _held: Held,
}

impl Duet {
    pub fn start(configs: &[Config], largest: usize) -> Duet {
        let workers =
            || configs.iter().map(|config| Context::with_config(config.clone()).unwrap().worker().unwrap());
        let peer = Peer::start(|line| {
            let endpoints: Vec<_> = workers().map(|worker| line.connect(&worker)).collect();
            let (_held, mut buffer) = (Held::to(1), vec![1; largest + PAGE]);
            let buffer = from_page_start(&mut buffer);
            loop {
                let (which, is_stream, size, count): (usize, bool, usize, usize) =
                    serde_json::from_slice(&line.hear()).unwrap();
                let (endpoint, data) = (&endpoints[which], &mut buffer[..size]);
                endpoint.send_blocking(SIGN, &[]).unwrap();
                for _ in 0..count {
                    endpoint.worker().recv_blocking(DATA, data).unwrap();
                    if !is_stream {
                        endpoint.send_blocking(DATA, data).unwrap();
                    }
                }
                endpoint.send_blocking(SIGN, &[]).unwrap();
                assert_same(
                    &data[size.saturating_sub(4096)..],
                    &pattern(1, largest.min(size))[size.saturating_sub(4096)..],
                );
                line.tell(b"checked");
            }
        });
        let endpoints = workers().map(|worker| peer.line.connect(&worker)).collect();
        let mut buffer = vec![0; largest + PAGE];
        from_page_start(&mut buffer)[..largest].copy_from_slice(&pattern(1, largest));
        Duet { endpoints, buffer, peer, _held: Held::to(0) }
    }

    /// The seconds that a message takes, one way.
    pub fn time(&mut self, which: usize, pattern: Pattern, size: usize, count: usize) -> f64 {
        let (endpoint, data) = (&self.endpoints[which], &mut from_page_start(&mut self.buffer)[..size]);
        self.peer.line.tell(&serde_json::to_vec(&(which, pattern == Pattern::Stream, size, count)).unwrap());
        endpoint.worker().recv_blocking(SIGN, &mut []).unwrap();
        let start = Instant::now();
        for _ in 0..count {
            endpoint.send_blocking(DATA, data).unwrap();
            if pattern == Pattern::PingPong {
                endpoint.worker().recv_blocking(DATA, data).unwrap();
            }
        }
        endpoint.worker().recv_blocking(SIGN, &mut []).unwrap();
        let taken = start.elapsed().as_secs_f64();
        self.peer.line.hear();
        taken / (count * if pattern == Pattern::PingPong { 2 } else { 1 }) as f64
    }

    /// The best of `runs`.
    pub fn best(&mut self, runs: usize, which: usize, pattern: Pattern, size: usize, count: usize) -> f64 {
        (0..runs).map(|_| self.time(which, pattern, size, count)).fold(f64::INFINITY, f64::min)
    }
}
