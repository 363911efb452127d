//! Soft-RoCE's count of the packets that it has taken, by which a put goes on where it stopped.

use std::process::Command;

use rucx_tests::{run, wait_until};
use rucx_ucp::{Access, RemoteKey};

use crate::side::*;

/// Until it is dropped, the second device's packets vanish. The first one's still arrive.
struct NoAcknowledgements;

impl NoAcknowledgements {
    fn now() -> NoAcknowledgements {
        NoAcknowledgements::rule("add");
        NoAcknowledgements
    }

    fn rule(action: &str) {
        let from = rail_address(1).to_string();
        run(Command::new("ip").args([
            "rule",
            action,
            "pref",
            "5",
            "ipproto",
            "udp",
            "from",
            &from,
            "blackhole",
        ]));
    }
}

impl Drop for NoAcknowledgements {
    fn drop(&mut self) {
        NoAcknowledgements::rule("del");
    }
}

/// The device stops in the middle of the last put, since it sends only so many packets ahead of their answers.
#[test]
#[ignore = "runs in the RDMA guest"]
fn puts_whose_acknowledgements_are_lost_are_not_written_again() {
    const LEN: usize = 2 << 20;
    const CLEARED: usize = 64 << 10;
    let [initiator, owner] = ["rxe0:1", "rxe1:1"].map(|device| Side::new(&[("UCX_NET_DEVICES", device)]));
    let endpoint = initiator.worker.connect(owner.worker.address()).unwrap();
    let region = owner.context.allocate(LEN, Access::all()).unwrap();
    let (key, mut expected) = (RemoteKey::unpack(&region.packed_key()).unwrap(), pattern(LEN, 1));
    endpoint.get_blocking(&key, 0, &mut [0; 20_000]).unwrap();

    let _lost = NoAcknowledgements::now();
    let parts = [0..8, 8..6000, 6000..6001, 6001..LEN];
    let puts = parts.map(|part| endpoint.put(&key, part.start, expected[part].to_vec()));
    wait_until("the first packets have been written", || {
        _ = initiator.worker.progress();
        region.to_vec().unwrap()[..2 * CLEARED] == expected[..2 * CLEARED]
    });
    expected[..CLEARED].fill(0);
    region.write(0, &expected[..CLEARED]).unwrap();
    puts.into_iter().for_each(|put| drop(put.wait().unwrap()));
    endpoint.flush().wait().unwrap();

    assert!(region.to_vec().unwrap() == expected);
    let rerouted = owner.counters("rerouted_bytes")[0];
    assert!((1..=LEN - 2 * CLEARED).contains(&rerouted), "{rerouted}");
}
