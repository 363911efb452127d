//! Ranks as threads, for what needs no second process.

use std::fmt::Debug;
use std::thread;

use rucx_gmem::{Group, Options, Rank, Result, Secret, Server, Status, settings};

use crate::site::PATIENCE;

pub fn server() -> Server {
    Server::start("tcp://127.0.0.1:0", Secret::default()).unwrap()
}

pub fn options(url: &str, size: usize, transports: &str) -> Options {
    let mut config = rucx_gmem::Config::defaults(&settings::schema());
    config.set("TLS", transports).and(config.set("NET_DEVICES", "lo")).unwrap();
    Options::new(url).size(size).rank_from_store().timeout(PATIENCE).config(config)
}

pub fn rank(server: &Server, size: usize, rank: u32) -> Options {
    options(&server.url(), size, "sm").standalone_store().rank(Rank(rank))
}

/// A store, and all its ranks.
pub fn world<const N: usize>() -> (Server, [Group; N]) {
    let server = server();
    let groups = std::array::from_fn(|index| Group::connect(rank(&server, N, index as u32)).unwrap());
    (server, groups)
}

/// Runs `part` for all of `items` at once.
pub fn together<T: Sync, R: Send>(items: &[T], part: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|threads| {
        let started = Vec::from_iter(items.iter().map(|item| threads.spawn(|| part(item))));
        started.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn assert_fails(result: Result<impl Debug>, status: Status, words: &str) {
    let error = result.unwrap_err();
    assert!(error.status() == status && error.to_string().contains(words), "{:?}: {error}", error.status());
}
