//! What cards and fabrics ask of whoever uses them.

use rucx_tests::wait_until;
use rustix::process::Signal;

use crate::rig::Cluster;

#[test]
fn messages_cross_infiniband_and_roce() {
    for devices in ["mlx5_0 mlx5_1", "mlx5_0,roce"] {
        let cluster = Cluster::alike(devices);
        cluster.run_over_verbs("talk", 3);
        assert_eq!(cluster.logged("1 mlx5_. rdma").iter().sum::<usize>(), 3 * (4 << 20), "{devices}");
    }
}

#[test]
fn a_listeners_client_and_ranks_that_dial_each_other_connect() {
    for mode in ["call", "cross"] {
        for devices in ["mlx5_0 mlx5_1", "mlx5_0,lag mlx5_1,lag"] {
            Cluster::alike(devices).env("UCX_RC_PROOF_TIMEOUT", "inf").run_over_verbs(mode, 2);
        }
    }
}

#[test]
fn the_names_of_ucxs_other_transports_select_verbs() {
    for names in ["dc_x,sm,self", "ud,sm,self"] {
        Cluster::alike("mlx5_0").env("UCX_TLS", names).run_over_verbs("talk", 1);
    }
}

#[test]
fn only_the_named_device_is_used_and_its_handshake_takes_any_network() {
    let cluster = Cluster::alike("mlx5_0 mlx5_1").env("UCX_NET_DEVICES", "mlx5_1:1,lo");
    // The machine's own sysfs does not have the device.
    let cluster = cluster.env("UCX_WARN_INVALID_CONFIG", "n");
    cluster.run_over_verbs("talk", 1);
    assert!(cluster.logged(". mlx5_0 pair").is_empty());
}

#[test]
fn an_endpoint_that_is_not_used_has_no_queue_pair() {
    let cluster = Cluster::alike("mlx5_0");
    cluster.run_over_verbs("spare", 10);
    assert_eq!(cluster.logged("0 mlx5_0 pair").len(), 1);
}

#[test]
fn a_partition_of_full_members_is_chosen_over_a_limited_one() {
    Cluster::alike("mlx5_0,limited").run_over_verbs("talk", 1);
}

#[test]
fn packets_have_a_routing_header_if_either_port_requires_it() {
    for devices in [["mlx5_0,grh", "mlx5_0"], ["mlx5_0", "mlx5_0,grh"]] {
        Cluster::of(devices).run_over_verbs("talk", 1);
    }
}

#[test]
fn a_device_that_refuses_much_inline_data_and_gives_no_cause_is_asked_for_less() {
    Cluster::alike("bnxt_re0,roce,inline=96").run_over_verbs("talk", 1);
}

#[test]
fn a_peer_pins_32_kib_on_two_rails() {
    let cluster = Cluster::alike("mlx5_0 mlx5_1");
    cluster.run_over_verbs("talk", 1);
    assert_eq!(cluster.logged("0 mlx5_. pair"), [16 << 10; 2]);
}

/// The sum for a large job in `docs/performance.md` rests on this.
#[test]
fn a_peer_on_two_rails_takes_at_most_32_kib_of_the_heap() {
    let cluster = Cluster::alike("mlx5_0 mlx5_1");
    let [said, _] = cluster.run("crowd", 33);
    let taken: usize = said.lines().find_map(|line| line.strip_prefix("heap: ")).unwrap().parse().unwrap();
    let each = taken - 2 * cluster.logged("0 mlx5_0 heap")[0];
    println!("{each} bytes each");
    assert!(said.matches("over verbs").count() == 33 && (1..=32 << 10).contains(&each), "{said}");
}

#[test]
fn forty_peers_fit_in_the_usual_limit_on_locked_memory() {
    let cluster = Cluster::of(["mlx5_0,memlock", "mlx5_0"]).wrap(0, "prlimit --memlock=8388608");
    cluster.run_over_verbs("crowd", 40);
}

#[test]
fn roce_takes_the_ports_traffic_class_or_else_ucxs() {
    let cases = [
        ("mlx5_0,roce", "auto", 106),
        ("mlx5_0,roce,tclass=162", "auto", 162),
        ("mlx5_0,roce,tclass=162", "0", 0),
        ("mlx5_0", "auto", 0),
    ];
    for (device, setting, class) in cases {
        let cluster = Cluster::alike(device).env("UCX_IB_TRAFFIC_CLASS", setting);
        cluster.run_over_verbs("talk", 1);
        assert_eq!(cluster.logged(". mlx5_0 traffic-class"), [class; 2], "{device}");
    }
}

#[test]
fn the_buffers_of_messages_have_relaxed_ordering_and_regions_do_not() {
    let relaxed = |device, setting, mode| {
        let cluster = Cluster::alike(device).env("UCX_IB_PCI_RELAXED_ORDERING", setting);
        cluster.run_over_verbs(mode, 1);
        assert_eq!(cluster.logged("1 mlx5_0 rdma").iter().sum::<usize>(), 4 << 20, "{device}");
        cluster.logged(". mlx5_0 register-relaxed").len()
    };
    let cases = [("mlx5_0", "yes"), ("mlx5_0", "no"), ("mlx5_0,strict", "yes")];
    assert_eq!(cases.map(|(device, setting)| relaxed(device, setting, "talk")), [2, 0, 0]);

    let cluster = Cluster::alike("mlx5_0").env("UCX_IB_PCI_RELAXED_ORDERING", "yes");
    cluster.run("memh", 0);
    let regions = |how| cluster.logged(how).into_iter().filter(|len| *len == 4 << 20).count();
    assert_eq!([". mlx5_0 register", ". mlx5_0 register-relaxed"].map(regions), [2, 0]);
}

#[test]
fn only_an_old_kernel_has_pinned_pages_left_out_of_a_fork() {
    for (setting, calls) in [("try", [1, 0]), ("no", [0, 0])] {
        let cluster = Cluster::alike("mlx5_0").env("UCX_IB_FORK_INIT", setting);
        let cluster = cluster.wrap(0, "env FAKE_VERBS_OLD_KERNEL=1");
        cluster.run_over_verbs("talk", 1);
        assert_eq!(["0 - fork-init", "1 - fork-init"].map(|host| cluster.logged(host).len()), calls);
    }
}

#[test]
fn a_dead_peers_queue_pair_takes_no_receive_buffer_with_it() {
    let cluster = Cluster::alike("mlx5_0");
    let [mut survivor, mut victim] = cluster.start("mourn", 0);
    survivor.wait_for_output("paused");
    victim.signal(Signal::KILL);
    survivor.wait_for_output("lost: Connection reset");
    let lost = || cluster.logged("0 mlx5_0 destroy-losing");
    wait_until("the queue pair is destroyed", || !lost().is_empty());
    assert_eq!(lost(), [0]);
}
