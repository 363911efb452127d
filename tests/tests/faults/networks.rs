//! Hosts with awkward addresses, cables that are cut, and peers that only stand still.

use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rucx_tests::Host;
use rucx_ucp::{Address, AmDelivery, AmId, AmOptions, Endpoint, Status, Tag, Worker};

use crate::confine::{mount_tiny, move_to};
use crate::guest::{CutSockets, over_verbs};
use crate::process::{Peer, alone, await_death};
use crate::support::{Transport, assert_same, deadline, finish, pattern, status};
use crate::talk::{
    admit, default_worker, echo_once, failure, lanes, ping, ping_each_protocol, shown, worker, worker_with,
};

/// Runs many commands of `ip` at once.
fn configure(host: &Host, commands: impl IntoIterator<Item = String>) {
    let mut ip = host.command("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    commands.into_iter().for_each(|command| writeln!(ip.stdin.as_ref().unwrap(), "{command}").unwrap());
    assert!(ip.wait().unwrap().success());
}

/// A device that is up and leads nowhere.
fn dead_end(name: &str, address: &str) -> [String; 4] {
    [
        format!("link add {name} type veth peer name {name}x"),
        format!("address add {address} dev {name}"),
        format!("link set {name} up"),
        format!("link set {name}x up"),
    ]
}

/// Echoes, and with each ping takes what [`fill_window`] has sent, which would otherwise use up the budget.
fn serve(endpoint: &Endpoint) -> ! {
    loop {
        echo_once(endpoint);
        while endpoint.worker().next_am(AmId(1)).wait_until(Instant::now()).is_some() {}
    }
}

/// Runs `part` on the first host, with an endpoint to a peer on the second, who echoes.
fn across(hosts: &[Host; 2], worker: fn() -> Worker, part: impl FnOnce(&Peer, Endpoint)) {
    alone(|| {
        let peer = Peer::start(|line| {
            move_to(&hosts[1]);
            let worker = worker();
            line.tell(&worker.address().to_bytes());
            // Only once the first host has found its own way here.
            worker.probe(crate::talk::PING).wait();
            serve(&worker.connect(&Address::from_bytes(&line.hear()).unwrap()).unwrap());
        });
        move_to(&hosts[0]);
        part(&peer, peer.line.connect(&worker()));
    });
}

fn check_connects(hosts: &[Host; 2]) {
    across(hosts, default_worker, |_, endpoint| {
        ping_each_protocol(&endpoint);
        assert_eq!(endpoint.info().unwrap().lanes[0].to_string(), format!("tcp/{}", Host::DEVICE));
        assert!(shown("rejected").contains("shm: the peer is in another network namespace"));
    });
}

#[test]
fn unroutable_interfaces_and_the_same_address_on_both_hosts() {
    let hosts = Host::pair();
    // The silent one looks the most like an address of ours, so it is tried first.
    configure(&hosts[0], [dead_end("bridge", "172.17.0.1/16"), dead_end("silent", "192.0.2.2/24")].concat());
    let theirs = [("bridge", "172.17.0.1/16"), ("silent", "192.0.2.3/24"), ("unrouted", "203.0.113.1/24")];
    configure(&hosts[1], theirs.into_iter().flat_map(|(name, address)| dead_end(name, address)));
    check_connects(&hosts);
}

#[test]
fn the_fastest_link_carries_the_data_however_alike_the_addresses_are() {
    let hosts = Host::pair();
    // A second device on the same cable, whose two addresses have less in common than the first's.
    for (host, number) in hosts.iter().zip([1, 200]) {
        host.ip(&format!("link add second link {} type macvlan mode bridge", Host::DEVICE));
        host.ip(&format!("address add 192.0.2.{number}/24 dev second"));
        host.ip("link set second up");
    }
    for (megabits, wanted) in [("100000", "second"), ("1000", Host::DEVICE), ("-1", Host::DEVICE)] {
        alone(|| {
            mount_tiny(c"/sys/class/net");
            for (device, speed) in [(Host::DEVICE, "1000"), ("second", megabits)] {
                std::fs::create_dir(format!("/sys/class/net/{device}")).unwrap();
                std::fs::write(format!("/sys/class/net/{device}/speed"), speed).unwrap();
            }
            across(&hosts, default_worker, |_, endpoint| {
                ping(&endpoint, 8);
                assert_eq!(endpoint.info().unwrap().lanes[0].device, wanted, "at {megabits} Mb/s");
            });
        });
    }
}

#[test]
fn ipv6_only() {
    let hosts = Host::pair();
    for (host, number) in hosts.iter().zip(1..) {
        host.ip("-4 address flush scope global");
        host.ip("-4 address flush dev lo");
        host.ip(&format!("address add 2001:db8::{number}/64 dev {} nodad", Host::DEVICE));
    }
    check_connects(&hosts);
    alone(|| {
        move_to(&hosts[0]);
        let pair = [worker(Transport::Tcp), worker(Transport::Tcp)];
        pair[0].connect(pair[1].address()).unwrap().wait_connected().unwrap();
    });
}

/// Each host also has a link that leads nowhere, and an address does not say which is meant.
#[test]
fn link_local_only() {
    let hosts = Host::pair();
    for (host, number) in hosts.iter().zip(1..) {
        host.ip(&format!("address flush dev {}", Host::DEVICE));
        host.ip(&format!("address add fe80::{number}/64 dev {} nodad", Host::DEVICE));
        configure(host, dead_end("silent", &format!("fe80::1:{number}/64")));
    }
    check_connects(&hosts);
    // Only one of the two lacks a better address.
    hosts[1].ip(&format!("address add {}/24 dev {}", Host::ADDRESSES[1], Host::DEVICE));
    check_connects(&hosts);
}

#[test]
fn a_stopped_peer_is_not_called_at_each_of_its_addresses() {
    let hosts = Host::pair();
    configure(
        &hosts[1],
        (10..20).map(|last| format!("address add 198.51.100.{last}/24 dev {}", Host::DEVICE)),
    );
    alone(|| {
        let peer = Peer::start(|line| {
            move_to(&hosts[1]);
            let worker = default_worker();
            line.tell(&worker.address().to_bytes());
            await_death();
        });
        let address = Address::from_bytes(&peer.line.hear()).unwrap();
        peer.stop();
        move_to(&hosts[0]);
        let mut send = default_worker().connect(&address).unwrap().send(Tag(1), "patience");
        assert!(!send.ready_by(Instant::now() + Duration::from_millis(2500)));
        let table = |name| std::fs::read_to_string(format!("/proc/self/net/{name}")).unwrap();
        let is_established = |line: &&str| line.split_whitespace().nth(3) == Some("01");
        let calls = (table("tcp") + &table("tcp6")).lines().filter(is_established).count();
        assert!((1..=2).contains(&calls), "{calls} connections are waiting");
        peer.resume();
        finish(send).unwrap();
    });
}

/// Two hosts with 250 interfaces each, besides the cable and loopback.
pub fn crowded_hosts() -> [Host; 2] {
    let hosts = Host::pair();
    for (host, side) in hosts.iter().zip(1..) {
        // As on a cluster's nodes, both have the same subnets, and only one of them joins the two.
        configure(
            host,
            (0..125).flat_map(|number| {
                dead_end(&format!("v{number}"), &format!("10.0.{number}.{}/24", 1 + side))
            }),
        );
    }
    hosts
}

#[test]
fn many_interfaces() {
    check_connects(&crowded_hosts());
}

#[test]
fn an_unreachable_peer_is_named_with_each_reason_and_the_remedy() {
    let hosts = Host::pair();
    hosts[0].ip(&format!("address flush dev {}", Host::DEVICE));
    across(&hosts, default_worker, |peer, endpoint| {
        let error = failure(&endpoint);
        assert_eq!(error.status(), Status::Unreachable);
        let pid = format!(":{}", peer.pid.as_raw_nonzero());
        let tcp = format!("tcp: {}:", Host::ADDRESSES[1]);
        for part in [&pid, "shm: the peer is in another network", "cma: ", &tcp, "UCX_TLS", "UCX_NET_DEVICES"]
        {
            assert!(error.to_string().contains(part), "{error}");
        }
    });
}

fn impatient_worker() -> Worker {
    let settings = [("NET_DEVICES", "all"), ("TCP_PARTITION_TIMEOUT", "1s"), ("CONNECT_TIMEOUT", "1s")];
    worker_with(Transport::Tcp, &settings)
}

const WHOLE: AmOptions = AmOptions { reply: false, delivery: AmDelivery::Whole };

/// Packets to the second host vanish, and the first is not told.
fn cut(hosts: &[Host; 2]) {
    hosts[1].ip(&format!("address flush dev {}", Host::DEVICE));
}

/// Idle, sending, against a full window, and in the middle of a handshake. They all wait at once.
#[test]
fn a_partition_fails_the_peer() {
    let cases: [fn(&Peer, &Endpoint, &[Host; 2]); 3] = [
        |_, _, hosts| cut(hosts),
        |_, endpoint, hosts| {
            cut(hosts);
            assert_eq!(status(finish(endpoint.send_sync(Tag(1), "lost"))), Status::EndpointTimeout);
        },
        |peer, endpoint, hosts| {
            let send = fill_window(peer, endpoint);
            cut(hosts);
            assert_eq!(status(finish(send)), Status::EndpointTimeout);
        },
    ];
    let connected = cases.map(|case| {
        Peer::start(|_| {
            let hosts = Host::pair();
            across(&hosts, impatient_worker, |peer, endpoint| {
                ping(&endpoint, 8);
                let start = Instant::now();
                case(peer, &endpoint, &hosts);
                assert_eq!(failure(&endpoint).status(), Status::EndpointTimeout);
                eprintln!("the peer failed after {:?}", start.elapsed());
            });
        })
    });
    alone(|| {
        let hosts = Host::pair();
        let peer = Peer::start(|line| {
            move_to(&hosts[1]);
            let worker = impatient_worker();
            line.tell(&worker.address().to_bytes());
            await_death();
        });
        let address = Address::from_bytes(&peer.line.hear()).unwrap();
        peer.stop();
        move_to(&hosts[0]);
        let endpoint = impatient_worker().connect(&address).unwrap();
        assert!(endpoint.failure().wait_until(Instant::now() + Duration::from_millis(300)).is_none());
        cut(&hosts);
        assert_eq!(failure(&endpoint).status(), Status::Unreachable);
    });
    connected.into_iter().for_each(Peer::succeeds);
}

/// Once the socket has timed out, the peer's device is asked. `tests/tests/cluster` cuts the devices off too.
#[test]
#[ignore = "runs in the RDMA guest"]
fn a_partition_of_the_sockets_alone_loses_no_peer_over_verbs() {
    over_verbs(|verbs| {
        let case = Peer::start(|line| {
            let worker = worker_with(verbs, &[("TCP_PARTITION_TIMEOUT", "1s")]);
            let (_peer, endpoint) = admit(&worker, verbs, |endpoint| serve(&endpoint));
            ping(&endpoint, 8);
            line.tell(b"");
            line.hear();
            assert_eq!(endpoint.failure().wait_until(Instant::now() + Duration::from_secs(10)), None);
            ping_each_protocol(&endpoint);
        });
        case.line.hear();
        let cut = CutSockets::now();
        case.line.tell(b"");
        // A panic here would not unwind, and would leave the later tests without TCP.
        let has_succeeded = case.has_succeeded();
        drop(cut);
        assert!(has_succeeded);
    });
}

const WINDOWFUL: usize = 48 << 20;

/// Stops the peer in the middle of a message that no window or ring can hold.
fn fill_window(peer: &Peer, endpoint: &Endpoint) -> rucx_ucp::Request<rucx_ucp::op::Transfer<Vec<u8>>> {
    let before = endpoint.info().unwrap().traffic;
    let mut send = endpoint.send_am_with(AmId(1), b"", pattern(1, WINDOWFUL), WHOLE);
    crate::support::progress_until(&[endpoint.worker()], || {
        (endpoint.info().unwrap().traffic != before).then_some(())
    });
    peer.stop();
    if !send.ready_by(Instant::now() + Duration::from_millis(200)) {
        return send;
    }
    // It had read everything by the time that it stopped.
    finish(send).unwrap();
    peer.resume();
    ping(endpoint, 8);
    fill_window(peer, endpoint)
}

fn stand_still(peer: &Peer, endpoint: Endpoint, lane: &str) {
    ping(&endpoint, 8);
    assert!(lanes(&endpoint).starts_with(lane));
    let mut send = fill_window(peer, &endpoint);
    assert!(!send.ready_by(Instant::now() + Duration::from_secs(6)));
    peer.resume();
    assert_same(&finish(send).unwrap(), &pattern(1, WINDOWFUL));
    ping_each_protocol(&endpoint);
}

/// A listener's client, so that the socket beside the queue pair is TCP, as between hosts.
#[test]
#[ignore = "runs in the RDMA guest"]
fn a_stopped_peer_is_not_dead_over_verbs() {
    over_verbs(|verbs| {
        let worker = worker_with(verbs, &[("TCP_PARTITION_TIMEOUT", "1s"), ("RC_TIMEOUT", "300ms")]);
        let (peer, endpoint) = admit(&worker, verbs, |endpoint| serve(&endpoint));
        stand_still(&peer, endpoint, "verbs");
    });
}

#[test]
fn a_stopped_peer_is_not_dead() {
    let hosts = Host::pair();
    let near = Peer::start(|_| {
        let worker =
            worker_with(Transport::Cma, &[("TCP_PARTITION_TIMEOUT", "1s"), ("CONNECT_TIMEOUT", "1s")]);
        let (peer, endpoint) = crate::talk::meet(&worker, Transport::Cma, |_, endpoint| serve(&endpoint));
        stand_still(&peer, endpoint, "shm");
    });
    let unconnected = Peer::start(|_| {
        let peer = Peer::start(|line| {
            move_to(&hosts[1]);
            let worker = impatient_worker();
            line.tell(&worker.address().to_bytes());
            worker.probe(Tag(1)).wait_until(deadline()).unwrap();
        });
        let address = Address::from_bytes(&peer.line.hear()).unwrap();
        peer.stop();
        move_to(&hosts[0]);
        let mut send = impatient_worker().connect(&address).unwrap().send(Tag(1), "patience");
        assert!(!send.ready_by(Instant::now() + Duration::from_secs(6)));
        peer.resume();
        finish(send).unwrap();
        peer.succeeds();
    });
    across(&hosts, impatient_worker, |peer, endpoint| stand_still(peer, endpoint, "tcp"));
    [near, unconnected].into_iter().for_each(Peer::succeeds);
}
