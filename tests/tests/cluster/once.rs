//! A put or an atomic takes effect at most once, whatever became of its acknowledgement.

use crate::failover::{LEFT, RETURNED, hasty};
use crate::rig::assert_has_all;

/// One rank's link goes down at its `cut`th write, but so many more packets arrive. Gives what that rank said.
fn put_flags(rank: usize, cut: usize, packets: usize, words: &str) -> String {
    let mut devices = [(); 2].map(|()| format!("mlx5_0{words}"));
    devices[rank] += &format!(",transfers,cut={cut},unacked={packets}");
    let said = hasty([&devices[0], &devices[1]]).run("flags", rank)[rank].clone();
    assert!(said.contains(LEFT), "{said}");
    said
}

/// The packets end after a short put, within one that is copied, within a long one, and after the last.
#[test]
fn a_put_goes_on_from_the_packet_at_which_it_was_cut() {
    for (rank, cut, packets) in [(0, 0, 1), (1, 0, 3), (0, 0, 4), (1, 1, 6), (0, 2, 40), (1, 0, 200)] {
        assert_has_all(&put_flags(rank, cut, packets, ""), &["puts: Success"]);
    }
}

#[test]
fn puts_that_a_device_has_not_counted_fail_and_are_not_written_again() {
    for rank in [0, 1] {
        assert_has_all(&put_flags(rank, 0, 40, ",frozen"), &["puts: Endpoint timeout"]);
    }
}

/// Each number would lie among the packets that are under way.
#[test]
fn a_card_that_miscounts_is_found_out_before_a_put_depends_on_it() {
    for (rank, word) in
        [(0, "miscount=1"), (1, "miscount=1"), (0, "miscount=-1"), (1, "miscount=-1"), (1, "frozen")]
    {
        let mut devices = [(); 2].map(|()| format!("mlx5_0,{word}"));
        devices[rank] = "mlx5_0,transfers,cut=0,unacked=40".into();
        let said = hasty([&devices[0], &devices[1]]).run("flags", rank);
        assert_has_all(&said[rank], &[LEFT, "puts: Endpoint timeout"]);
        assert_has_all(&said[1 - rank], &["in doubt will fail: it counted 7 packets as"]);
        assert!(!said[rank].contains("in doubt will fail"), "{}", said[rank]);
    }
}

#[test]
fn a_devices_atomic_is_tried_again_only_if_it_is_known_not_to_have_run() {
    let cases = [
        ("", "mlx5_0", None),
        (",unacked", "mlx5_0", Some("applied")),
        ("", "mlx5_0,frozen", Some("not applied")),
        (",unacked", "mlx5_0,frozen", Some("applied")),
    ];
    for (loss, target, fate) in cases {
        let device = format!("mlx5_0,cut=3,atomics,flap=500{loss}");
        let [said, _] = hasty([&device, target]).env("UCX_ATOMIC_MODE", "device").run("mixed", 8);
        assert_eq!(said.lines().find_map(|line| line.strip_prefix("in doubt: ")), fate, "{said}");
        assert_has_all(&said, &[RETURNED]);
    }
}
