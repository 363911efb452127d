//! What an endpoint costs until it is used. It is a program of its own, so that nothing else allocates meanwhile.

mod support;

use rucx_ucp::{Address, Endpoint, Tag, Worker};
use rucx_ucs::identity::Identity;
use support::{Transport, finish};

const ENDPOINTS: usize = 100_000;
const RANKS_PER_HOST: usize = 16;
const MOST_BYTES: usize = 256;

/// Resident bytes that are not a file's, and descriptors.
fn holdings() -> (usize, usize) {
    let memory = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let kibibytes = memory.split_whitespace().skip_while(|word| *word != "Anonymous:").nth(1).unwrap();
    (kibibytes.parse::<usize>().unwrap() << 10, std::fs::read_dir("/proc/self/fd").unwrap().count())
}

/// The address of a made-up rank, which is never dialled: `model` with another worker's id and another host's name.
fn address_of(rank: usize, model: &Address) -> Address {
    const WORKER_ID: usize = 10;
    let (mut bytes, name) = (model.to_bytes(), Identity::ours().host.as_bytes());
    let host = bytes.windows(name.len()).position(|found| found == name).unwrap();
    for digit in 0..3 {
        bytes[WORKER_ID + digit] ^= ((rank + 1) >> (7 * digit) & 0x7f) as u8;
    }
    for digit in 0..name.len().min(2) {
        bytes[host + digit] = b'!' + (rank / RANKS_PER_HOST / 90_usize.pow(digit as u32) % 90) as u8;
    }
    let (covered, checksum) = bytes.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(covered).to_le_bytes();
    Address::from_bytes(&bytes).unwrap()
}

fn greet(endpoint: &Endpoint, peer: &Worker) {
    finish(endpoint.send(Tag(1), "hello")).unwrap();
    finish(peer.recv(Tag(1), vec![0_u8; 5])).unwrap();
}

#[test]
fn an_unused_endpoint_costs_at_most_256_bytes_and_no_descriptor() {
    let context = Transport::Shm.context();
    let [ours, to_one, peer] = [(); 3].map(|()| context.worker().unwrap());
    let check = |what: &str, (bytes, descriptors): (usize, usize), more_descriptors: usize| {
        let now = holdings();
        let each = now.0.saturating_sub(bytes) / ENDPOINTS;
        println!("{what}: {each} bytes each");
        assert!(
            each <= MOST_BYTES && now.1 <= descriptors + more_descriptors,
            "{what}: {each} bytes, {now:?}"
        );
    };
    let before = holdings();
    let unused: Vec<_> =
        (0..ENDPOINTS).map(|rank| ours.connect(&address_of(rank, peer.address())).unwrap()).collect();
    check("to as many peers", before, 0);
    for endpoint in &unused {
        assert!(endpoint.info().unwrap().peer.is_some() && finish(endpoint.flush()).is_ok());
    }
    let last = ours.connect(peer.address()).unwrap();
    greet(&last, &peer);
    check("after queries and flushes, and with the last one in use", before, 8);

    let before = holdings();
    let _unused: Vec<_> = (0..ENDPOINTS).map(|_| to_one.connect(peer.address()).unwrap()).collect();
    check("to one peer", before, 0);
}
