//! That the simulated transport does as a test tells it.

use std::time::Duration;

use rucx_ucs::Status;
use rucx_uct::registration::{Access, Extent};
use rucx_uct::sim::{Count, Lane, Network, Spec};
use rucx_uct::{Bytes, BytesMut, Header, Method, Posted, Sent, Span, Target, TransferToken, Work};

use crate::pair::{ACCEPTOR, DIALER, Pair, pattern};

const SECOND: Duration = Duration::from_secs(1);

/// With the dialer's lane.
fn connected(spec: Spec) -> (Network, Pair, Lane) {
    let network = Network::default();
    let pair = Pair::new(&network.domain(spec), None);
    let lane = network.lanes().remove(0);
    (network, pair, lane)
}

fn heard(pair: &mut Pair) -> (usize, usize) {
    let end = pair.end(ACCEPTOR);
    end.progress();
    (end.inbox.iter().map(|(_, _, bytes)| bytes.len()).sum(), end.closings)
}

#[test]
fn a_lane_takes_only_what_it_has_room_for() {
    let (network, mut pair, lane) = connected(Spec::shm());
    lane.set(|it| it.room = 0);
    assert!(pair.end(DIALER).try_send(&Header::new(1, [2]), &[], Method::Inline).is_none());
    lane.set(|it| it.room = 11);
    assert!(!pair.end(DIALER).send_short(1, 2, &[0; 11]) && pair.end(DIALER).send_short(1, 2, &[0; 10]));
    assert_eq!((lane.used(), heard(&mut pair), lane.used()), (11, (10, 0), 0));
    lane.set(|it| (it.max_part, it.reads_directly) = (4, true));
    pair.send(&Header::new(1, [2]), &pattern(30, 0), usize::MAX, Method::Copy);
    assert_eq!((heard(&mut pair), &pair.end(ACCEPTOR).inbox[1].2), ((40, 0), &pattern(30, 0)));
    let counters = network.counters("shm");
    assert_eq!(
        [counters.short, counters.copy],
        [Count { calls: 1, bytes: 10 }, Count { calls: 3, bytes: 30 }]
    );
}

#[test]
fn a_message_waits_for_the_clock_and_for_a_stall_to_end() {
    let (network, mut pair, lane) = connected(Spec::shm());
    lane.set(|it| it.delay = 2 * SECOND);
    pair.send(&Header::new(1, [2]), &[1], 1, Method::Inline);
    network.advance(SECOND);
    assert_eq!((heard(&mut pair), network.next_due()), ((0, 0), Some(SECOND)));
    lane.set(|it| it.is_stalled = true);
    network.advance(SECOND);
    assert_eq!((heard(&mut pair), network.next_due()), ((0, 0), None));
    lane.set(|it| it.is_stalled = false);
    assert_eq!((heard(&mut pair), network.now()), ((1, 0), 2 * SECOND));
}

#[test]
fn only_what_was_flushed_survives_its_sender() {
    let (_, mut pair, _) = connected(Spec::tcp());
    let sender = pair.end(DIALER);
    let (ep, Some(Sent { buffered: Some(seq), .. })) =
        (sender.ep, sender.try_send(&Header::new(1, [2]), &[1], Method::Copy))
    else {
        panic!("it was not buffered");
    };
    assert!(sender.am().flushed(ep) < seq && sender.am().backlog(ep).bytes_at_risk > 0);
    sender.am().push();
    assert_eq!(sender.am().flushed(ep), seq);
    sender.try_send(&Header::new(1, [2]), &[2, 3], Method::Copy).unwrap();
    pair.ends.remove(DIALER);
    assert_eq!(heard(&mut pair), (1, 1));
}

#[test]
fn a_cut_loses_what_is_under_way_and_both_ends_hear_of_it() {
    let (network, mut pair, lane) = connected(Spec::shm());
    lane.set(|it| it.delay = SECOND);
    pair.send(&Header::new(1, [2]), &[1], 1, Method::Inline);
    lane.reverse().unwrap().cut();
    network.advance(SECOND);
    pair.end(DIALER).progress();
    assert_eq!((heard(&mut pair), pair.end(DIALER).closings), ((0, 1), 1));
}

#[test]
fn copies_can_be_refused() {
    let (_, mut pair, lane) = connected(Spec::cma());
    let (mut ours, theirs, ep) = ([0; 3], [1, 2, 3], pair.end(DIALER).ep);
    for refuses in [true, false] {
        lane.set(|it| it.refuses_copies = refuses);
        let pieces = [(BytesMut::of(&mut ours), Bytes::of(&theirs).address())];
        assert_eq!(pair.end(DIALER).iface().cma().unwrap().read(ep, &pieces).is_err(), refuses);
        assert_eq!(ours == theirs, !refuses);
    }
    assert_eq!((lane.counters().cma_read.bytes, lane.counters().refusals), (3, 1));
}

#[test]
fn a_transfer_needs_a_live_key_when_it_is_carried_out() {
    let (network, mut pair, lane) = connected(Spec { caches: false, ..Spec::verbs() });
    let (mut word, domain, ep) = (vec![0u8; 8], pair.domain.clone(), pair.end(DIALER).ep);
    let (span, registry) = (Span::of_mut(&mut word), domain.registry().unwrap());
    let extent = Extent::new(span.start().addr(), span.len());
    let mut region = Some(registry.register(extent, Access::all()).unwrap());
    let key = region.as_ref().unwrap().authorize(extent, Access::all()).unwrap().remote;
    lane.set(|it| it.delay = SECOND);
    for (byte, outcome) in [(1, Ok(0)), (2, Err(Status::InvalidAddr))] {
        let (rma, at) = (pair.end(DIALER).iface().rma().unwrap(), Target { address: span.address(), key });
        // SAFETY: the bytes are copied by the call.
        let posted = unsafe { rma.post(ep, Work::WriteCopy(&[Span::of(&[byte; 8])]), at, TransferToken(0)) };
        assert!(posted == Ok(Posted::Yes) && !rma.is_idle(ep));
        region.take_if(|_| outcome.is_err());
        network.advance(SECOND);
        assert!(rma.is_idle(ep));
        assert_eq!(rma.completed().unwrap().result.map_err(|error| error.status()), outcome);
    }
    assert_eq!((word, registry.is_uncacheable(extent)), (vec![1; 8], true));
}

#[test]
fn a_registry_counts_its_misses_and_can_be_refused() {
    let (network, pair, _) = connected(Spec::verbs());
    let (registry, extent) = (pair.domain.registry().unwrap(), |index: usize| Extent::new(index << 20, 8));
    assert_eq!(
        (pair.domain.query().unwrap().reg_cost, registry.miss_rate()),
        (Spec::verbs().reg_cost, 1.0 / 16.0)
    );
    (1..=4).for_each(|index| drop(registry.register(extent(index), Access::SEND).unwrap()));
    let after_misses = registry.miss_rate();
    (0..40).for_each(|_| drop(registry.register(extent(1), Access::SEND).unwrap()));
    assert!(after_misses > 1.0 / 16.0 && registry.miss_rate() < after_misses);
    assert_eq!((network.pins("verbs").calls, registry.is_uncacheable(extent(1))), (4, false));
    network.refuse_pins("verbs", true);
    assert_eq!(registry.register(extent(5), Access::SEND).unwrap_err().status(), Status::NoMemory);
}
