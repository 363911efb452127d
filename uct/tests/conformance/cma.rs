//! The contract of `Cma`.

use rucx_ucs::Status;
use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, End, pairs, pattern};

/// Every count of pieces divides it.
const LEN: usize = 781 * MAX_CMA_IOV;

fn cma(end: &mut End) -> (Endpoint, &mut dyn Cma) {
    (end.ep, end.iface().cma().unwrap())
}

/// Where each of `count` pieces starts, and how long it is. They come last first.
fn cuts(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).rev().map(move |index| (index * LEN / count, LEN / count))
}

#[test]
fn reads_reach_the_peers_memory() {
    let theirs = pattern(LEN, 2);
    for mut pair in pairs(|attr| attr.read_peer.is_some()) {
        for count in [1, MAX_CMA_IOV] {
            let (mut ours, (ep, cma)) = (vec![0; LEN], cma(pair.end(DIALER)));
            let (into, from) = (BytesMut::of(&mut ours), Bytes::of(&theirs).address());
            let pieces: Vec<_> =
                cuts(count).map(|(at, len)| (into.skip(at).take(len), from.offset(at))).collect();
            cma.read(ep, &pieces).unwrap();
            cma.read(ep, &[(BytesMut::EMPTY, from)]).unwrap();
            assert!(ours == theirs);
        }
    }
}

#[test]
fn writes_reach_the_peers_memory_until_it_has_gone() {
    let ours = pattern(LEN, 2);
    for mut pair in pairs(|attr| attr.write_peer.is_some()) {
        let mut target = vec![0; LEN];
        for count in [1, MAX_CMA_IOV] {
            target.fill(0);
            let (to, (ep, cma)) = (BytesMut::of(&mut target).address(), cma(pair.end(DIALER)));
            let pieces: Vec<_> =
                cuts(count).map(|(at, len)| (Bytes::of(&ours[at..][..len]), to.offset(at))).collect();
            cma.write(ep, &pieces, None).unwrap();
            assert!(target == ours);
        }
        let (to, (ep, living)) = (BytesMut::of(&mut target).address(), cma(pair.end(DIALER)));
        let too_many = living.write(ep, &[(Bytes::of(&[0xff]), to); MAX_CMA_IOV + 1], None);
        assert_eq!(too_many.unwrap_err().status(), Status::ExceedsLimit);
        pair.ends.remove(ACCEPTOR);
        let (ep, cma) = cma(pair.end(DIALER));
        assert_eq!(
            cma.write(ep, &[(Bytes::of(&[0xff; 8]), to)], None).unwrap_err().status(),
            Status::ConnectionReset
        );
        assert_eq!(
            cma.read(ep, &[(BytesMut::of(&mut [0; 8]), to)]).unwrap_err().status(),
            Status::ConnectionReset
        );
        assert!(target == ours);
    }
}
