//! Stopped peers cannot use up what a worker shares among all its peers.

use rucx_ucp::Tag;

use crate::process::{Peer, alone};
use crate::support::{Transport, assert_same, deadline, finish, pattern};
use crate::talk::{echo, listen, meet, ping_each_protocol, worker};

/// More connections than the staging pool has blocks.
const STOPPED: usize = 520;

#[test]
fn what_stopped_peers_leave_unread_holds_back_no_other() {
    alone(|| {
        let ours = worker(Transport::Shm);
        let (_healthy, endpoint) = meet(&ours, Transport::Shm, |_, endpoint| echo(&endpoint));
        let listener = listen(&ours, Transport::Shm);
        let door = listener.local_address();
        let stopped = Peer::start(|line| {
            let theirs = worker(Transport::Shm);
            let connect = |_| {
                let endpoint = theirs.dial(door).unwrap();
                finish(theirs.recv(Tag(0), vec![0u8; 8])).unwrap();
                endpoint
            };
            let _endpoints: Vec<_> = (0..STOPPED).map(connect).collect();
            line.tell(b"");
            line.hear();
            for number in 1..=STOPPED as u64 {
                let (_, bytes) = finish(theirs.recv(Tag(number), vec![0u8; 2048])).unwrap();
                assert_same(&bytes, &pattern(number, 2048));
            }
        });
        let accept = |_| {
            let endpoint = ours.accept(listener.next_request().wait_until(deadline()).unwrap()).unwrap();
            finish(endpoint.send(Tag(0), "")).unwrap();
            endpoint
        };
        let endpoints: Vec<_> = (0..STOPPED).map(accept).collect();
        stopped.line.hear();
        stopped.stop();
        for (number, endpoint) in (1..).zip(&endpoints) {
            finish(endpoint.send(Tag(number), pattern(number, 2048))).unwrap();
        }
        ping_each_protocol(&endpoint);
        stopped.resume();
        stopped.line.tell(b"");
        stopped.succeeds();
    });
}
