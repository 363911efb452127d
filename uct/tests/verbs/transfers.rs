//! Reads, writes and atomics with distinct values, and the ways in which they fail.

use rucx_ucs::Status;
use rucx_uct::registration::Access;
use rucx_uct::*;

use crate::node::{End, Nodes, WORDS, extent};

const ONES: u64 = 0x0101_0101_0101_0101;

fn connected() -> (Nodes, End, End) {
    let mut nodes = Nodes::new(&[]);
    let [ours, theirs] = nodes.connect(0, 1);
    (nodes, ours, theirs)
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn short_writes_are_read_back() {
    let ((mut nodes, ours, _), mut read) = (connected(), [0xff; 24]);
    for offset in [0, 8] {
        nodes.run(ours, Work::WriteCopy(&[Span::of(&[1; 8])]), nodes.all[1].target(offset)).unwrap();
    }
    nodes.run(ours, Work::ReadCopy(Span::of_mut(&mut read)), nodes.all[1].target(0)).unwrap();
    assert_eq!(read[..], [[1; 8], [1; 8], [0; 8]].concat());
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn lists_keep_their_pieces_in_order() {
    let (mut nodes, ours, _) = connected();
    let (most, at) = (ours.attr.transfers.unwrap().max_pieces, nodes.all[1].target(0));
    for count in [2, 4, 8, most] {
        let written: Vec<_> = (1..=count as u8).map(|byte| vec![byte; 8]).collect();
        nodes
            .run_list(
                ours,
                Access::WRITE,
                &written.iter().map(|piece| Span::of(piece)).collect::<Vec<_>>(),
                at,
            )
            .unwrap();
        let expected: Vec<_> = (1..=count as u64).map(|byte| byte * ONES).chain([0]).collect();
        assert_eq!(nodes.all[1].words()[..=count], expected);
        let mut read = vec![vec![0; 8]; count];
        let spans: Vec<_> = read.iter_mut().map(|piece| Span::of_mut(piece)).collect();
        nodes.run_list(ours, Access::READ, &spans, at).unwrap();
        assert_eq!(read, written);
    }
    let too_many = nodes.run_list(ours, Access::WRITE, &vec![Span::of(&[9; 8]); most + 1], at);
    assert_eq!(too_many.unwrap_err().status(), Status::ExceedsLimit);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn atomics_return_the_old_value_and_need_alignment() {
    let (mut nodes, ours, _) = connected();
    let (at, swap) = (nodes.all[1].target(0), |expected, new| Work::CompareSwap { expected, new });
    assert_eq!(
        nodes.run(ours, swap(0, 1), nodes.all[1].target(4)).unwrap_err().status(),
        Status::InvalidParam
    );
    assert_eq!(
        [swap(0, 22), swap(0, 33), swap(22, 33)].map(|work| nodes.run(ours, work, at).unwrap()),
        [0, 22, 22]
    );
    assert_eq!(nodes.all[1].words()[..2], [33, 0]);
    assert_eq!([9, u64::MAX].map(|addend| nodes.run(ours, Work::FetchAdd(addend), at).unwrap()), [33, 42]);
    assert_eq!(nodes.all[1].words()[..2], [41, 0]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_refused_access_changes_nothing_and_its_connection_goes_on() {
    let (mut nodes, ours, theirs) = connected();
    let region = nodes.all[1].target(0);
    for at in [nodes.all[1].target(8 * WORDS - 8), Target { key: region.key ^ 0x4000, ..region }] {
        let refused = nodes.run(ours, Work::WriteCopy(&[Span::of(&[1; 16])]), at).unwrap_err();
        assert_eq!(refused.status(), Status::InvalidAddr, "{refused}");
        nodes.send(theirs, &[b"still here"]);
        assert_eq!(nodes.receive(ours), b"still here");
        // Only a new queue pair can do it.
        assert_eq!(nodes.run(ours, Work::FetchAdd(0), region), Ok(0));
    }
    assert_eq!(nodes.all[1].words(), [0; WORDS]);
    assert!(nodes.all[0].counter("resumptions") == 2 && nodes.all.iter().all(|node| node.closed.is_empty()));
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn the_device_refuses_an_invalidated_key_and_a_write_to_memory_registered_for_reading() {
    let mut nodes = Nodes::new(&[]);
    for (access, invalidates) in [(Access::REMOTE_WRITE, true), (Access::REMOTE_READ, false)] {
        let ([ours, _], memory) = (nodes.connect(0, 1), Mapping::private(8, Placement::ANYWHERE).unwrap());
        let region = nodes.all[1].domain.registry().unwrap().register(extent(memory.span()), access).unwrap();
        let at = Target {
            address: memory.span().address(),
            key: region.authorize(region.extent(), access).unwrap().remote,
        };
        nodes.run(ours, Work::ReadCopy(Span::of_mut(&mut [0; 8])), at).unwrap();
        let _kept = if invalidates { Err(region.invalidate()) } else { Ok(region) };
        let refused = nodes.run(ours, Work::WriteCopy(&[Span::of(&[1; 8])]), at).unwrap_err();
        assert_eq!(refused.status(), Status::InvalidAddr, "{refused}");
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn every_transfer_to_a_peer_that_goes_away_ends() {
    let (mut nodes, ours, theirs) = connected();
    let at = nodes.all[1].target(0);
    nodes.run(ours, Work::FetchAdd(1), at).unwrap();
    nodes.all[1].iface.close(theirs.ep);
    (0..40).for_each(|token| nodes.post(ours, Work::FetchAdd(1), at, token).unwrap());
    for token in 0..40 {
        let completion = nodes.until(|all| all[0].completed.pop_front());
        assert_eq!(
            (completion.token.0, completion.result.unwrap_err().status()),
            (token, Status::ConnectionReset)
        );
    }
}
