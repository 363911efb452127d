//! What the kernel of the RDMA guest says of its devices.

use std::net::IpAddr;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use rucx_tests::{Finished, Process, run};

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

/// Until it is dropped, TCP's packets go to a neighbour that does not exist, and vanish. The devices' still arrive.
pub struct CutSockets(());

impl CutSockets {
    const CHANGES: [(&str, &str); 3] = [
        ("neighbour", "198.51.100.3 dev rail0 lladdr 02:00:00:00:00:03"),
        ("route", "default via 198.51.100.3 dev rail0 table 9"),
        ("rule", "pref 5 ipproto tcp lookup 9"),
    ];

    pub fn now() -> CutSockets {
        CutSockets::apply("add");
        CutSockets(())
    }

    fn apply(action: &str) {
        for (object, words) in CutSockets::CHANGES {
            run(Command::new("ip").args([object, action]).args(words.split(' ')));
        }
    }
}

impl Drop for CutSockets {
    fn drop(&mut self) {
        CutSockets::apply("del");
    }
}

/// Runs `command` while the devices' link loses all packets one way, or both ways, for half of the time. The ports stay
/// active, so that new contexts find their devices.
pub fn while_rails_fail(command: &mut Command, limit: Duration) -> Finished {
    let rule = |action, rails| {
        let words = [action, "pref", "5", "ipproto", "udp", "from", rails, "blackhole"];
        run(Command::new("ip").arg("rule").args(words));
    };
    let (process, (stop, stopped)) = (Process::spawn(command, limit), mpsc::channel::<()>());
    let goes_on =
        move |seconds| stopped.recv_timeout(Duration::from_secs(seconds)) == Err(RecvTimeoutError::Timeout);
    thread::scope(|scope| {
        scope.spawn(move || {
            for rails in ["198.51.100.1/32", "198.51.100.0/24"].into_iter().cycle().take_while(|_| goes_on(4))
            {
                rule("add", rails);
                // Longer than UCX_RC_FAILOVER_TIMEOUT.
                goes_on(4);
                rule("del", rails);
            }
        });
        let _stop = stop;
        process.succeed()
    })
}

fn packets() -> u64 {
    let sent = |device| {
        let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
        fs::read_to_string(counter).unwrap().trim().parse::<u64>().unwrap()
    };
    sent("rxe0") + sent("rxe1")
}
