//! RDMA beside another transport: a rail for atomics beside shared memory, and a link that returns to a peer on TCP.
//!
//! These use the Rust API, in processes that have loaded the stand-in.
#![allow(unsafe_code)]

#[path = "../../../ucp/tests/support/mod.rs"]
mod support;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use rucx_tests::on_gpu_with_rdma;
use rucx_ucp::{Access, Address, Atomic, Context, Endpoint, Region, RemoteKey, Status, Tag, Worker};

use self::support::child::Child;
use self::support::{Transport, finish, progress_until, status, traffic};
use crate::confine::{become_ordinary_user, cap_descriptors};
use crate::congestion::{LOW_LIMIT, congest};

/// Gives `test` the stand-in's folder. The test's process is host 0, and its child is host 1.
fn on_stand_in(test: impl FnOnce(&Path)) {
    on_gpu_with_rdma(|| {
        let is_first = env::var_os("FAKE_VERBS_HOST").is_none();
        // SAFETY: no other thread is running.
        unsafe {
            env::set_var("FAKE_VERBS_HOST", if is_first { "0" } else { "1" });
            env::set_var("FAKE_VERBS", "mlx5_0");
        }
        test(Path::new(&env::var_os("FAKE_VERBS_DIR").unwrap()));
    });
}

fn worker(transports: &str, atomics: &str) -> Worker {
    let settings = [("TLS", transports), ("NET_DEVICES", "lo,mlx5_0:1"), ("ATOMIC_MODE", atomics)];
    Context::with_config(Transport::Tcp.config(&settings)).unwrap().worker().unwrap()
}

fn with_device_atomics() -> Worker {
    worker("sm,rc,self", "device")
}

fn lane_of(endpoint: &Endpoint) -> String {
    endpoint.info().unwrap().lanes[0].transport.clone()
}

/// A region, its key, and the key of one that is gone.
fn regions(owner: &Worker) -> (Region, [Vec<u8>; 2]) {
    let [living, gone] = [(); 2].map(|()| owner.context().allocate(8, Access::all()).unwrap());
    let keys = [living.packed_key().to_vec(), gone.packed_key().to_vec()];
    (living, keys)
}

fn count_among_stale_atomics(endpoint: &Endpoint, keys: [Vec<u8>; 2]) {
    let [good, stale] = keys.map(|key| RemoteKey::unpack(&key).unwrap());
    for round in 0..3 {
        let [before, refused, after] =
            [&good, &stale, &good].map(|key| endpoint.fetch_atomic(key, 0, Atomic::Add(1u64)));
        assert_eq!((finish(before), status(finish(refused))), (Ok(2 * round), Status::InvalidAddr));
        assert_eq!(finish(after), Ok(2 * round + 1));
    }
    assert_eq!(traffic(endpoint)["rdma-atomic"], 9);
}

/// The owner calls nothing meanwhile.
fn count_on_the_same_host(owner_dials: bool) {
    on_stand_in(|_| {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&with_device_atomics());
            if owner_dials {
                finish(endpoint.send_sync(Tag(1), "")).unwrap();
            }
            let (_region, keys) = regions(endpoint.worker());
            keys.iter().for_each(|key| line.tell(key));
            line.hear();
        });
        let endpoint = child.line.connect(&with_device_atomics());
        if owner_dials {
            finish(endpoint.worker().recv(Tag(1), Vec::<u8>::new())).unwrap();
        }
        count_among_stale_atomics(&endpoint, [(); 2].map(|()| child.line.hear()));
        assert_eq!(lane_of(&endpoint), "shm");
        child.line.tell(b"");
        child.succeeds();
    });
}

#[test]
fn a_dialers_stale_key_costs_one_device_atomic_beside_shared_memory() {
    count_on_the_same_host(false);
}

#[test]
fn an_acceptors_stale_key_costs_one_device_atomic_beside_shared_memory() {
    count_on_the_same_host(true);
}

#[test]
fn a_stale_key_costs_one_device_atomic_when_no_descriptor_can_be_passed() {
    on_stand_in(|folder| {
        // Another user may be unable to load the stand-in, and must be able to use its folder.
        let _loaded = with_device_atomics();
        fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
        for entry in fs::read_dir(folder).unwrap() {
            fs::set_permissions(entry.unwrap().path(), fs::Permissions::from_mode(0o777)).unwrap();
        }
        become_ordinary_user();
        let _in_flight = congest();
        cap_descriptors(LOW_LIMIT);
        let [owner, caller] = [(); 2].map(|()| with_device_atomics());
        let (_region, keys) = regions(&owner);
        let endpoint = caller.connect(owner.address()).unwrap();
        count_among_stale_atomics(&endpoint, keys);
        assert_eq!(lane_of(&endpoint), "shm");
    });
}

#[test]
fn a_stale_key_costs_one_device_atomic_within_a_worker() {
    on_stand_in(|_| {
        let worker = with_device_atomics();
        let (_region, keys) = regions(&worker);
        count_among_stale_atomics(&worker.connect(worker.address()).unwrap(), keys);
    });
}

#[test]
fn the_end_of_the_rail_for_atomics_does_not_end_its_connection() {
    on_stand_in(|folder| {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&with_device_atomics());
            let (_region, [key, _]) = regions(endpoint.worker());
            line.tell(&key);
            finish(endpoint.worker().recv(Tag(1), Vec::<u8>::new())).unwrap();
            finish(endpoint.send_sync(Tag(2), "")).unwrap();
        });
        let settings =
            [("TLS", "sm,rc"), ("NET_DEVICES", "all"), ("ATOMIC_MODE", "device"), ("LINGER", "10ms")];
        let worker = Context::with_config(Transport::Tcp.config(&settings)).unwrap().worker().unwrap();
        child.line.tell(&worker.address().to_bytes());
        let address = Address::from_bytes(&child.line.hear()).unwrap();
        let [endpoint, doomed] = [(); 2].map(|()| worker.connect(&address).unwrap());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        finish(doomed.fetch_atomic(&key, 0, Atomic::Add(1u64))).unwrap();
        // A rail is ended if its device does not give an aborted operation back in time.
        fs::write(folder.join("down.1.mlx5_0"), "").unwrap();
        let stuck = doomed.fetch_atomic(&key, 0, Atomic::Add(1u64));
        progress_until(&[&worker], || (traffic(&doomed)["rdma-atomic"] == 2).then_some(()));
        drop(doomed.abort());
        assert!(finish(stuck).is_err());
        progress_until(&[&worker], || {
            (endpoint.info().unwrap().lanes.iter().all(|it| it.transport != "verbs")).then_some(())
        });
        finish(endpoint.send_sync(Tag(1), "")).unwrap();
        finish(worker.recv(Tag(2), Vec::<u8>::new())).unwrap();
        child.succeeds();
    });
}

/// Host 0 dials while the link of host `down` is, and sends numbers until one has gone over verbs.
fn return_to_rdma(down: usize) {
    const LAST: u64 = u64::MAX;
    on_stand_in(|folder| {
        let child = Child::spawn(|line| {
            let endpoint = line.connect(&worker("rc,tcp", "cpu"));
            let hear = || finish(endpoint.worker().recv(Tag(1), vec![0u8; 8])).unwrap().1;
            let numbers = std::iter::repeat_with(hear).take_while(|heard| *heard != LAST.to_ne_bytes());
            (0u64..).zip(numbers).for_each(|(expected, heard)| assert_eq!(heard, expected.to_ne_bytes()));
        });
        let endpoint = child.line.connect(&worker("rc,tcp", "cpu"));
        let say =
            |number: u64| drop(finish(endpoint.send_sync(Tag(1), number.to_ne_bytes().to_vec())).unwrap());
        let link = folder.join(format!("down.{down}.mlx5_0"));
        fs::write(&link, "").unwrap();
        say(0);
        assert_eq!(lane_of(&endpoint), "tcp");
        fs::remove_file(link).unwrap();
        let (mut said, mut said_at) = (0, Instant::now());
        progress_until(&[endpoint.worker()], || {
            if said_at.elapsed() > Duration::from_millis(50) {
                said += 1;
                say(said);
                said_at = Instant::now();
            }
            fs::read_to_string(folder.join("verbs.log")).unwrap().contains("0 mlx5_0 send").then_some(())
        });
        say(said + 1);
        assert_eq!(lane_of(&endpoint), "verbs");
        finish(endpoint.send(Tag(1), LAST.to_ne_bytes().to_vec())).unwrap();
        finish(endpoint.flush()).unwrap();
        child.succeeds();
    });
}

#[test]
fn a_peer_that_was_dialled_while_our_link_was_down_leaves_tcp_once_that_returns() {
    return_to_rdma(0);
}

#[test]
fn a_peer_that_was_dialled_while_its_own_link_was_down_does_so_too() {
    return_to_rdma(1);
}
