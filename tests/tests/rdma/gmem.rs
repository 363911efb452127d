//! The scenarios of global memory, on verbs.

#[macro_use]
#[allow(dead_code)]
#[path = "../gmem/scenarios.rs"]
mod scenarios;
#[path = "../gmem/site.rs"]
mod site;

use rucx_gmem::Memory;
use rucx_tests::Transport;

// The guest is slow. The test of visibility runs all of the pool copy first.
scenarios!(site::Site::new(Transport::Verbs, Memory::Host) =>
    #[ignore = "runs in the RDMA guest"] acceptance_symmetric_create
    #[ignore = "runs in the RDMA guest"] acceptance_visibility
    #[ignore = "runs in the RDMA guest"] acceptance_a_late_rank_leaves
    #[ignore = "runs in the RDMA guest"] acceptance_a_late_rank_is_killed
    #[ignore = "runs in the RDMA guest"] blocks_move_in_batches_and_in_the_background
    #[ignore = "runs in the RDMA guest"] two_other_ranks_copy_between_them
    #[ignore = "runs in the RDMA guest"] copies_that_race_with_leaves_and_a_death_fail_or_are_right
);

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_registered_buffer_is_pinned_and_copied_from_in_place() {
    const LEN: usize = 1 << 20;
    site::Site::new(Transport::Verbs, Memory::Host).run(site::PAIR, |group| {
        let pool = scenarios::joined(&group, Memory::Host, LEN);
        let [own, theirs] =
            [group.rank(), scenarios::next(&group)].map(|rank| pool.address(Memory::Host, rank).unwrap());
        group.barrier().and(pool.put(theirs, b"connect")).unwrap();
        let before = pinned();
        let buffer = pool.register(scenarios::pattern(LEN, 3)).unwrap();
        let registered = pinned();
        pool.put(theirs, &buffer).and(group.barrier()).unwrap();
        assert!(registered >= before + LEN && pinned() == registered, "{before}, {registered}, {}", pinned());
        assert!(site::endpoint_file(scenarios::next(&group), "sent").contains("rdma-zero-copy"));
        assert!(scenarios::read(&pool, own, LEN) == *buffer);
    });
}

/// The bytes that the kernel has pinned for this process's devices.
fn pinned() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}
