//! What the tests do with a worker again and again.

use rucx_ucp::{Context, Endpoint, Listener, RemoteKey, Tag, Worker};
use rucx_ucs::tree::{self, Dir, Node};

use crate::guest::rail_address;
use crate::process::Peer;
use crate::support::child::Line;
use crate::support::{LARGE, Transport, assert_same, deadline, finish, pattern, progress_until};

pub const PING: Tag = Tag(1 << 40);
const PONG: Tag = Tag(2 << 40);

pub fn worker(transport: Transport) -> Worker {
    worker_with(transport, &[])
}

pub fn worker_with(transport: Transport, settings: &[(&str, &str)]) -> Worker {
    Context::with_config(transport.config(settings)).unwrap().worker().unwrap()
}

/// A worker with no settings.
pub fn default_worker() -> Worker {
    worker_with(Transport::Tcp, &[("TLS", "all"), ("NET_DEVICES", "all")])
}

/// Starts a peer that runs `part` with an endpoint to us, and connects `ours` to it.
pub fn meet(ours: &Worker, transport: Transport, part: impl FnOnce(&Line, Endpoint)) -> (Peer, Endpoint) {
    let peer = Peer::start(|line| part(line, line.connect(&worker(transport))));
    let endpoint = peer.line.connect(ours);
    (peer, endpoint)
}

pub fn listen(worker: &Worker, transport: Transport) -> Listener {
    let address = if transport == Transport::Verbs { rail_address() } else { [127, 0, 0, 1].into() };
    worker.listen((address, 0).into()).unwrap()
}

/// Like [`meet`], but the peer calls a listener.
pub fn admit(ours: &Worker, transport: Transport, part: impl FnOnce(Endpoint)) -> (Peer, Endpoint) {
    let listener = listen(ours, transport);
    let door = listener.local_address();
    let peer = Peer::start(|_| part(worker(transport).dial(door).unwrap()));
    (peer, ours.accept(listener.next_request().wait_until(deadline()).unwrap()).unwrap())
}

/// Sends back each of [`ping`]'s messages, until it is killed.
pub fn echo(endpoint: &Endpoint) -> ! {
    loop {
        echo_once(endpoint);
    }
}

pub fn echo_once(endpoint: &Endpoint) {
    let (_, bytes) = endpoint.worker().claim(PING).wait().recv_to_vec().wait().unwrap();
    endpoint.send_blocking(PONG, &bytes).unwrap();
}

#[track_caller]
pub fn ping(endpoint: &Endpoint, size: usize) {
    let sent = finish(endpoint.send(PING, pattern(size as u64, size))).unwrap();
    assert_same(&finish(endpoint.worker().recv(PONG, vec![0u8; size])).unwrap().1, &sent);
}

#[track_caller]
pub fn ping_each_protocol(endpoint: &Endpoint) {
    [8, 5000, 70_001, LARGE].into_iter().for_each(|size| ping(endpoint, size));
}

pub fn hear_key(line: &Line) -> RemoteKey {
    RemoteKey::unpack(&line.hear()).unwrap()
}

#[track_caller]
pub fn failure(endpoint: &Endpoint) -> rucx_ucp::Error {
    endpoint.failure().wait_until(deadline()).expect("the endpoint never failed")
}

/// The transports that carry an endpoint's traffic, such as `shm cma`.
pub fn lanes(endpoint: &Endpoint) -> String {
    let names: Vec<_> = endpoint.info().unwrap().lanes.into_iter().map(|lane| lane.transport).collect();
    names.join(" ")
}

/// A queue pair outlives its connection until the device has flushed it.
pub fn await_drained_queues(workers: &[&Worker]) {
    progress_until(workers, || shown("draining_pairs").lines().all(|count| count == "0").then_some(()));
}

/// The files of this name in the process's tree, joined.
pub fn shown(name: &str) -> String {
    fn search(dir: &Dir, wanted: &str) -> String {
        let of = |(name, node): (&str, &Node)| match node {
            Node::File(text) if name == wanted => text.clone(),
            Node::Dir(inner) => search(inner, wanted),
            _ => String::new(),
        };
        dir.entries().map(of).collect()
    }
    search(&tree::read(""), name)
}
