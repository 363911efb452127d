//! What the kernel of the RDMA guest says of its devices.

use std::fs;
use std::net::IpAddr;

use crate::process::alone;
use crate::support::Transport;

/// Runs `test`, and fails unless the devices carried packets meanwhile. Its workers have no other transport.
pub fn over_verbs(test: impl FnOnce(Transport)) {
    assert!(std::env::var_os("RDMA_VM_RAILS").is_some(), "run this test with `make test-rdma-faults`");
    let before = packets();
    alone(|| test(Transport::Verbs));
    assert!(packets() > before, "nothing went over verbs");
}

/// The first device's address. A listener there connects its clients through rdma_cm.
pub fn rail_address() -> IpAddr {
    std::env::var("RDMA_VM_RAILS").unwrap().split(' ').next().unwrap().parse().unwrap()
}

fn packets() -> u64 {
    let sent = |device| {
        let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
        fs::read_to_string(counter).unwrap().trim().parse::<u64>().unwrap()
    };
    sent("rxe0") + sent("rxe1")
}
