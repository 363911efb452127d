//! That a buffer is registered once, and then takes every rail.

use crate::rig::Cluster;

const LARGE: usize = 4 << 20;

/// Two cards on which registering a byte takes so long.
fn cards(growth: &str) -> Cluster {
    let settings = [
        ("MLX5_0", "OVERHEAD", "1us"),
        ("MLX5_1", "OVERHEAD", "1us"),
        ("MLX5_0", "GROWTH", growth),
        ("MLX5_1", "GROWTH", growth),
    ];
    let set = |cluster: Cluster, (card, term, value)| cluster.env(&format!("UCX_{card}_REG_{term}"), value);
    // The machine's own sysfs does not have the cards.
    settings.into_iter().fold(Cluster::alike("mlx5_0 mlx5_1").env("UCX_WARN_INVALID_CONFIG", "n"), set)
}

fn large_registrations(cluster: &Cluster, by: &str) -> usize {
    let sizes = cluster.logged(&format!("{by} register.*"));
    // A buffer that is not aligned has a page more.
    sizes.into_iter().filter(|size| (LARGE..=LARGE + 4096).contains(size)).count()
}

fn reads(cluster: &Cluster) -> [usize; 2] {
    ["1 mlx5_0 rdma", "1 mlx5_1 rdma"].map(|reader| cluster.logged(reader).iter().sum())
}

#[test]
fn a_mapped_region_is_registered_once_on_each_card_even_with_no_cache() {
    let cluster = cards("0.2ns").env("UCX_RCACHE_ENABLE", "n");
    cluster.run_over_verbs("memh", 20);
    for by in ["0 mlx5_0", "0 mlx5_1", "1 mlx5_0", "1 mlx5_1"] {
        assert_eq!(large_registrations(&cluster, by), 1, "{by}");
    }
    assert_eq!(reads(&cluster), [10 * LARGE; 2]);
}

#[test]
fn more_than_128_buffers_stay_registered() {
    let cluster = cards("0.01ns").env("UCX_MAX_RNDV_RAILS", "1");
    cluster.run_over_verbs("cycle", 129);
    assert_eq!(large_registrations(&cluster, "0 mlx5_."), 129);
}

/// Were each rail charged the usual share of misses, the second would cost more than it saves.
#[test]
fn a_buffer_that_is_used_again_takes_a_second_rail_of_400_gigabits() {
    let cluster = cards("0.2ns");
    cluster.run_over_verbs("talk", 5);
    let mut shares = reads(&cluster);
    shares.sort();
    assert_eq!(shares, [2 * LARGE, 3 * LARGE]);
}
