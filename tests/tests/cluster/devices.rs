//! What cards and fabrics ask of whoever uses them.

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
        Cluster::alike("mlx5_0 mlx5_1").run_over_verbs(mode, 2);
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
