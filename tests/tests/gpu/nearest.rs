//! Which cards carry a GPU's memory, on made-up hosts of two sockets, eight cards and eight GPUs.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rucx_tests::{PciTree, is_real_gpu, on_gpu_with_rdma, rucx, run};
use rucx_ucp::{Access, Address, Context, Endpoint, RemoteKey, Tag, Worker};
use rucx_ucs::tree;

use crate::application::{OwnContext, Pointer, set_device};
use crate::route::{device_room, on_device, sent_by, succeed};
use crate::support::child::{Child, Line};
use crate::support::{LARGE, Transport, assert_same, pattern, progress_until};

/// Runs `test` on host 0. A child is on host 1.
fn on(hosts: PciTree, test: impl FnOnce()) {
    if is_real_gpu() {
        return eprintln!("skipped: it needs the stand-ins");
    }
    on_gpu_with_rdma(|| {
        let is_first = env::var_os("STAND_IN_GPUS").is_none();
        let cards: Vec<_> = (0..8).map(|card| format!("mlx5_{card},dmabuf")).collect();
        if is_first {
            let folder = PathBuf::from(env::var_os("FAKE_VERBS_DIR").unwrap());
            ["sys.0", "sys.1"].into_iter().for_each(|sysfs| hosts.make(&folder.join(sysfs)));
            set("LOCAL_RANK", "0");
        }
        set("FAKE_VERBS_HOST", if is_first { "0" } else { "1" });
        set("FAKE_VERBS", &cards.join(" "));
        set("STAND_IN_GPUS", "8");
        test();
    });
}

fn set(name: &str, value: &str) {
    // SAFETY: it is called only while there is no worker, and so no thread that reads the variables.
    unsafe { env::set_var(name, value) };
}

fn worker() -> Worker {
    // So that the choice of protocol does not hang on a measurement.
    let cost =
        |card| [("OVERHEAD", "16us"), ("GROWTH", "0")].map(|(of, it)| (format!("MLX5_{card}_REG_{of}"), it));
    let costs: Vec<_> = (0..8).flat_map(cost).collect();
    let mut settings = vec![("TLS", "rc"), ("NET_DEVICES", "all"), ("WARN_INVALID_CONFIG", "n")];
    settings.extend(costs.iter().map(|(name, value)| (name.as_str(), *value)));
    Context::with_config(Transport::Tcp.config(&settings)).unwrap().worker().unwrap()
}

/// The stand-in's log, from some moment on.
struct Log(usize);

impl Log {
    fn text() -> String {
        fs::read_to_string(Path::new(&env::var("FAKE_VERBS_DIR").unwrap()).join("verbs.log"))
            .unwrap_or_default()
    }

    fn from_now() -> Log {
        Log(Log::text().len())
    }

    /// The bytes of one kind of line, for each of a host's cards that has any.
    fn sums(&self, host: &str, kind: &str) -> BTreeMap<usize, usize> {
        let mut sums = BTreeMap::new();
        for line in Log::text()[self.0..].lines() {
            if let [by, card, what, bytes] = line.split(' ').collect::<Vec<_>>()[..]
                && (by, what) == (host, kind)
                && bytes != "0"
            {
                *sums.entry(card["mlx5_".len()..].parse().unwrap()).or_default() +=
                    bytes.parse::<usize>().unwrap();
            }
        }
        sums
    }

    fn cards(&self, host: &str, kind: &str) -> Vec<usize> {
        self.sums(host, kind).into_keys().collect()
    }
}

/// Chooses its GPU after it has given out its address, as a program does after `MPI_Init`, and is computing when it is
/// dialled. It then takes a message each time that it is told to.
fn receive(line: &Line) {
    let worker = worker();
    line.tell(&worker.address().to_bytes());
    set_device(line.hear()[0].into());
    let region = worker.context().register_gpu(device_room(LARGE), Access::all()).unwrap();
    line.tell(&region.packed_key());
    while let [seed] = line.hear()[..] {
        let (_, room) = succeed(worker.recv(Tag(1), device_room(LARGE)));
        assert_same(&room.to_vec().unwrap(), &pattern(seed.into(), LARGE));
    }
}

/// A peer on the other host.
struct Peer {
    child: Child,
    endpoint: Endpoint,
    region: RemoteKey,
}

impl Peer {
    fn on_gpu(gpu: usize) -> Peer {
        let child = Child::spawn(receive);
        let address = Address::from_bytes(&child.line.hear()).unwrap();
        child.line.tell(&[gpu as u8]);
        let region = RemoteKey::unpack(&child.line.hear()).unwrap();
        Peer { child, endpoint: worker().connect(&address).unwrap(), region }
    }

    /// Only the buffer says which GPU it is on, since the thread has no context by then.
    fn send_from(&self, gpu: usize) -> Log {
        let (own, memory) = (OwnContext::on(gpu), Pointer::device(LARGE));
        memory.upload(&pattern(gpu as u64, LARGE));
        own.put_away();
        let (log, send) = (Log::from_now(), self.endpoint.send(Tag(1), memory.buffer(LARGE)));
        self.endpoint.wait_connected().unwrap();
        self.child.line.tell(&[gpu as u8]);
        succeed(send);
        log
    }

    fn part(self) {
        self.child.line.tell(b"");
        self.child.succeeds();
    }
}

#[test]
fn each_gpus_memory_takes_the_card_on_its_switch_at_both_ends() {
    on(PciTree::Pairs, || {
        for (ours, theirs) in (0..8).zip([7, 6, 2, 0, 1, 5, 4, 3]) {
            let peer = Peer::on_gpu(theirs);
            let log = peer.send_from(ours);
            assert_eq!([log.cards("0", "send"), log.cards("0", "dma-buf")], [[ours]; 2]);
            assert_eq!(log.sums("1", "rdma"), [(theirs, LARGE)].into());
            peer.part();
        }
    });
}

#[test]
fn ranks_on_one_switch_take_its_cards_in_turn_and_stripe_over_both() {
    on(PciTree::Fours, || {
        let mut first_rails = Vec::new();
        for gpu in [4, 5] {
            set("LOCAL_RANK", &gpu.to_string());
            let peer = Peer::on_gpu(2);
            let log = peer.send_from(gpu);
            first_rails.extend(log.cards("0", "send"));
            assert_eq!([log.cards("0", "dma-buf"), log.cards("1", "rdma")], [[4, 5], [2, 3]]);
            peer.part();
        }
        assert_eq!(first_rails, [4, 5]);
    });
}

/// Puts a GPU's buffer in the peer's region and gets it back, and gives our cards that moved a share of that.
fn cards_of_a_put_and_a_get(ours: usize, theirs: usize) -> Vec<usize> {
    let (_own, data) = (OwnContext::on(ours), pattern(1, LARGE));
    let (peer, log) = (Peer::on_gpu(theirs), Log::from_now());
    succeed(peer.endpoint.put(&peer.region, 0, on_device(&data)));
    assert_same(&succeed(peer.endpoint.get(&peer.region, 0, device_room(LARGE))).to_vec().unwrap(), &data);
    assert_eq!(sent_by(&peer.endpoint, "rdma-zero-copy"), 2);
    let shares = log.sums("0", "rdma");
    peer.part();
    shares.into_iter().filter(|(_, bytes)| *bytes > LARGE * 3 / 4).map(|(card, _)| card).collect()
}

#[test]
fn puts_and_gets_between_gpus_are_striped_over_the_cards_of_their_switches() {
    on(PciTree::Fours, || assert_eq!(cards_of_a_put_and_a_get(4, 2), [4, 5]));
}

#[test]
fn puts_and_gets_leave_out_a_rail_that_is_further_from_either_gpu() {
    on(PciTree::Pairs, || {
        assert_eq!(cards_of_a_put_and_a_get(4, 2), [4]);
        let (_own, peer) = (OwnContext::on(4), Peer::on_gpu(2));
        let log = Log::from_now();
        // The host's memory is as near to both of our cards, and is striped from its second use.
        (0..4).fold(pattern(1, LARGE), |data, _| succeed(peer.endpoint.put(&peer.region, 0, data)));
        assert_eq!(log.cards("0", "rdma"), [4]);
        peer.part();
    });
}

#[test]
fn on_one_connection_each_buffer_takes_its_own_gpus_rail_or_is_staged() {
    on(PciTree::Fours, || {
        let peer = Peer::on_gpu(0);
        assert_eq!(peer.send_from(0).cards("0", "dma-buf"), [0, 1]);
        for (staged, far) in [(1, 2), (2, 7)] {
            assert!(peer.send_from(far).cards("0", "dma-buf").is_empty());
            assert_eq!(sent_by(&peer.endpoint, "rendezvous-staged"), staged);
        }
        let tables = peer.endpoint.protocols().unwrap();
        let far = tables.iter().find(|table| table.key.to_string().ends_with("on GPU 7")).unwrap();
        let direct = far.candidates.iter().find(|it| it.protocol.name() == "rendezvous-rdma").unwrap();
        assert!(direct.cost.unwrap().per_byte.0 > 4e-9, "{far}");
        peer.part();
    });
}

#[test]
fn a_second_rail_serves_the_gpu_that_it_is_beside() {
    on(PciTree::Pairs, || {
        let peer = Peer::on_gpu(0);
        assert_eq!([0, 1].map(|gpu| peer.send_from(gpu).cards("0", "dma-buf")), [[0], [1]]);
        assert_eq!(Log(0).sums("1", "rdma"), [(0, LARGE), (1, LARGE)].into());
        // That rail is far from the receiver's GPU, so it has read into the host's memory.
        assert!(peer.send_from(1).cards("1", "dma-buf").is_empty());
        assert_eq!(peer.send_from(0).cards("1", "dma-buf"), [0]);
        peer.part();
    });
}

#[test]
fn a_put_does_not_have_a_card_read_a_gpu_on_the_other_socket() {
    on(PciTree::Pairs, || {
        let peer = Peer::on_gpu(3);
        let direct = [6, 1].map(|gpu| {
            let (_own, log) = (OwnContext::on(gpu), Log::from_now());
            succeed(peer.endpoint.put(&peer.region, 0, on_device(&pattern(gpu as u64, LARGE))));
            let written = succeed(peer.endpoint.get(&peer.region, 0, vec![0u8; LARGE]));
            assert_same(&written, &pattern(gpu as u64, LARGE));
            log.cards("0", "dma-buf")
        });
        assert_eq!(direct, [vec![6], vec![]]);
        peer.part();
    });
}

#[test]
fn where_no_switch_shows_the_cards_of_the_gpus_socket_read_it() {
    on(PciTree::Flat, || {
        let peer = Peer::on_gpu(0);
        let log = peer.send_from(6);
        assert_eq!([log.cards("0", "dma-buf"), log.cards("1", "rdma")], [[4, 5], [0, 1]]);
        peer.part();
    });
}

#[test]
fn a_listeners_client_and_workers_that_dial_each_other_find_the_card_too() {
    on(PciTree::Pairs, || {
        let [a, b, c] = [(); 3].map(|()| worker());
        set_device(5);
        let listener = a.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let client = c.dial(listener.local_address()).unwrap();
        let _server = a.accept(progress_until(&[&a, &c], || listener.next_request().now())).unwrap();
        let ways =
            [(a.connect(b.address()).unwrap(), &b), (b.connect(a.address()).unwrap(), &a), (client, &a)];
        let sends: Vec<_> = (0..).zip(&ways).map(|(tag, (from, _))| from.send(Tag(tag), "hello")).collect();
        (0..).zip(&ways).for_each(|(tag, (_, to))| drop(succeed(to.recv(Tag(tag), vec![0u8; 5]))));
        sends.into_iter().for_each(|send| _ = succeed(send));
        assert_eq!(Log(0).cards("0", "send"), [5]);
    });
}

#[test]
fn rucx_info_and_the_tree_show_how_far_each_gpu_is() {
    on(PciTree::Fours, || {
        let info = run(rucx().args(["info", "-d", "-t", "rc"]));
        let card = info.split("Memory domain: ").find(|part| part.starts_with("mlx5_2")).unwrap();
        let rows: Vec<_> =
            card.lines().filter_map(|line| line.split_once("GPU 0000:")).map(|(_, row)| row).collect();
        let expected = [
            "14:00: adds 300ns, and at most 16212 MB/s",
            "24:00: adds 0s",
            "34:00: adds 0s",
            "44:00: adds 500ns, and at most 210 MB/s",
        ];
        assert_eq!((rows.len(), &rows[1..5]), (8, &expected[..]));

        let _worker = worker();
        let shown = |gpu: &str, file: &str| {
            let path = format!("uct/component/verbs/memory_domain/mlx5_2/gpu_distance/0000:{gpu}:00/{file}");
            tree::read("").text(&path).map(|text| text.trim_end().to_owned())
        };
        assert_eq!(["34", "14", "74"].map(|gpu| shown(gpu, "latency").unwrap()), ["0s", "300ns", "500ns"]);
        assert_eq!(["34", "74"].map(|gpu| shown(gpu, "bandwidth").is_some()), [false, true]);
    });
}
