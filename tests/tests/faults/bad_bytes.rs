//! Addresses and keys that are damaged, connections that are not from a peer, and a peer gone mad.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rucx_ucp::{Access, Address, RemoteKey, Status, Tag};

use crate::process::{Holdings, Peer, alone, await_death, memory};
use crate::support::{PATIENCE, Transport, finish, pattern, progress_until};
use crate::talk::{echo, failure, meet, ping_each_protocol, shown, worker, worker_with};

/// Puts right the CRC-32 at the end of an address or a key.
pub fn reseal(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 4);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn check_damage_is_refused(sound: Vec<u8>, open: fn(&[u8]) -> Option<rucx_ucp::Error>) {
    assert!(open(&sound).is_none());
    let flipped = (0..8 * sound.len()).map(|bit| {
        let mut bytes = sound.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    let cut = (0..sound.len()).map(|len| sound[..len].to_vec());
    let noise = (0..100).map(|seed| [&sound[..seed % 12], &pattern(seed as u64, sound.len())].concat());
    for damaged in flipped.chain(cut).chain(noise) {
        assert_eq!(open(&damaged).map(|error| error.status()), Some(Status::InvalidParam), "{damaged:?}");
    }
    let (mut newer, ours) = (sound.clone(), sound[4]);
    newer[4] = 200;
    let refusal = open(&reseal(newer)).unwrap().to_string();
    assert!(refusal.contains("version 200") && refusal.contains(&format!("version {ours}")), "{refusal}");
}

#[test]
fn a_damaged_address_is_refused() {
    check_damage_is_refused(worker(Transport::Tcp).address().to_bytes(), |bytes| {
        Address::from_bytes(bytes).err()
    });
}

#[test]
fn a_damaged_key_is_refused() {
    let region = Transport::Shm.context().allocate(8, Access::all()).unwrap();
    check_damage_is_refused(region.packed_key(), |bytes| RemoteKey::unpack(bytes).err());
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[test]
fn strays_are_dropped_and_counted() {
    let port = free_port();
    let server = Peer::start(|line| {
        let worker = worker_with(Transport::Tcp, &[("TCP_PORT_RANGE", &port.to_string())]);
        let listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let (held, resident) = (Holdings::now(), memory("RssAnon"));
        line.tell(&listener.local_address().port().to_ne_bytes());
        line.hear();
        assert!(Holdings::now().descriptors <= held.descriptors + 256 + 1);
        assert!(memory("RssAnon") < resident + (5 << 20));
        let count = String::from_utf8(line.hear()).unwrap();
        progress_until(&[&worker], || (shown("stray_connections").trim() == count).then_some(()));
        assert_eq!(Holdings::now(), held);
        assert!(listener.next_request().now().is_none());
        echo(&line.connect(&worker));
    });
    let ports = [port, u16::from_ne_bytes(server.line.hear().try_into().unwrap())];
    let longest_frame =
        [b"rxHS", &worker(Transport::Tcp).address().to_bytes()[4..6], &[0, 0x30, 0xff, 0xcf]].concat();
    let words: [&[u8]; 5] = [b"GET / HTTP/1.1\r\n\r\n", &pattern(1, 20_000), b"", b"rxH", &longest_frame];
    let stray = |number: usize| {
        let mut socket = TcpStream::connect(("127.0.0.1", ports[number % 2])).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = socket.write_all(words[number % 5]);
        socket
    };
    let strays: Vec<_> = (0..600).map(stray).collect();
    server.line.tell(b"");
    for mut socket in strays {
        let end = socket.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    server.line.tell(b"600");
    ping_each_protocol(&server.line.connect(&worker(Transport::Tcp)));
}

#[test]
fn an_address_without_the_secret_does_not_admit() {
    for transport in [Transport::Cma, Transport::Tcp] {
        let target = Peer::start(|line| {
            let worker = worker(transport);
            line.tell(&worker.address().to_bytes());
            line.hear();
            assert_eq!(shown("stray_connections").trim(), "1");
            assert!(worker.probe(Tag(1)).now().is_none());
        });
        // The secret follows the last transport's name.
        let mut address = target.line.hear();
        let last = if transport == Transport::Tcp { b"tcp" } else { b"cma" };
        let secret = address.windows(3).rposition(|name| name == last).unwrap() + 3;
        address[secret] ^= 1;
        let endpoint = worker(transport).connect(&Address::from_bytes(&reseal(address)).unwrap()).unwrap();
        assert_eq!(
            finish(endpoint.send(Tag(1), "let me in")).unwrap_err().error.status(),
            Status::Unreachable
        );
        target.line.tell(b"");
        target.succeeds();
    }
}

/// Both ends of a handshake must learn why, since either may be the one whose output is read.
#[test]
fn a_peer_of_another_wire_version_is_refused_naming_both() {
    let ours = worker(Transport::Tcp);
    let version = ours.address().to_bytes()[4];
    let names_both =
        |text: &str| text.contains("version 200") && text.contains(&format!("version {version}"));
    let newer_head = b"rxHS\xc8\0\x20\0\xdf\xff";

    let newer_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = ours.dial(newer_server.local_addr().unwrap()).unwrap();
    let (mut socket, _) = newer_server.accept().unwrap();
    socket.write_all(newer_head).unwrap();
    assert!(names_both(&failure(&endpoint).to_string()));

    let listener = ours.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let (mut newer_client, mut answer) = (TcpStream::connect(listener.local_address()).unwrap(), Vec::new());
    newer_client.write_all(newer_head).unwrap();
    newer_client.read_to_end(&mut answer).unwrap();
    assert!(answer.starts_with(b"rxHS") && names_both(&String::from_utf8_lossy(&answer)), "{answer:?}");
}

/// A peer with a wild pointer writes over the rings while messages flow.
#[test]
#[allow(unsafe_code)]
fn a_peer_that_corrupts_the_shared_segments_harms_only_its_own_connection() {
    alone(|| {
        let worker = worker(Transport::Shm);
        let (_bystander, other) = meet(&worker, Transport::Shm, |_, endpoint| echo(&endpoint));
        ping_each_protocol(&other);
        let segments = |maps: String| -> Vec<_> {
            maps.lines().filter(|line| line.contains("rucx-pair")).map(str::to_owned).collect()
        };
        for seed in 0..60 {
            let mut peer = Peer::start(|line| {
                let maps = || segments(std::fs::read_to_string("/proc/self/maps").unwrap());
                let (inherited, endpoint) = (maps(), line.connect(&crate::talk::worker(Transport::Shm)));
                endpoint.wait_connected().unwrap();
                let ours = maps().into_iter().find(|segment| !inherited.contains(segment)).unwrap();
                let [start, end] = [0, 1]
                    .map(|at| usize::from_str_radix(ours.split(['-', ' ']).nth(at).unwrap(), 16).unwrap());
                // A second view, since this process's worker unmaps its own once it notices the damage.
                // SAFETY: with no old length, it maps the same pages again and changes nothing.
                let view = unsafe { libc::mremap(start as _, 0, end - start, libc::MREMAP_MAYMOVE) };
                assert_ne!(view, libc::MAP_FAILED);
                // Real records with a few bits flipped get further than noise would.
                (0..40).for_each(|size| drop(endpoint.send(Tag(1), vec![0u8; size * size])));
                let mut rng = fastrand::Rng::with_seed(seed);
                for _ in 0..1 << (6 + seed % 8) {
                    let word = view.cast::<u64>().wrapping_add(rng.usize(..(end - start) / 8));
                    // SAFETY: the word is in the view, and this process is about to be killed.
                    unsafe { word.write_volatile(word.read_volatile() ^ 1 << rng.u32(..64)) };
                }
                line.tell(b"");
                await_death();
            });
            let endpoint = peer.line.connect(&worker);
            peer.line.hear();
            let receives: Vec<_> = (0..20).map(|_| worker.recv(Tag(1), vec![0u8; 1600])).collect();
            (0..40).for_each(|size| drop(endpoint.send(Tag(1), vec![0u8; size * size])));
            worker.progress();
            peer.kill();
            failure(&endpoint);
            drop(receives);
        }
        ping_each_protocol(&other);
    });
}
