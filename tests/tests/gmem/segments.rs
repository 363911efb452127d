//! Host segments, beyond the acceptance test.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;

use rucx_gmem::{Memory::Host, Rank, SegmentId, Status, Transfer};
use rucx_tests::Transport;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::in_process::{assert_fails, world};
use crate::scenarios::next;
use crate::site::{Cast, PAIR, PATIENCE, Site, TRIO, die};

#[test]
fn neighbours_load_and_store_and_other_hosts_copy() {
    Site::new(Transport::Tcp, Host).run(Cast { is_mixed: true, ..TRIO }, |group| {
        let (segment, own) = (group.segment(SegmentId(63), Host, 100_000).unwrap(), group.rank());
        assert_eq!((segment.stride(), segment.address(Rank(3))), (128 << 10, None));
        let last = segment.stride() - 8;
        for rank in (0..3).map(Rank) {
            let (address, is_near) = (segment.address(rank).unwrap(), rank.0 % 2 == own.0 % 2);
            assert_eq!(segment.pointer(rank), is_near.then(|| address.as_ptr()));
            segment.copy(Transfer::put(address + own.0 as usize, &[own.0 as u8 + 1])).unwrap();
            if is_near {
                (0..1000).for_each(|_| _ = segment.words(rank).unwrap()[last / 8].fetch_add(1, SeqCst));
            } else {
                assert_fails(segment.words(rank), Status::Unreachable, "not mapped");
            }
        }
        group.barrier().unwrap();
        let start = segment.base().as_ptr().wrapping_add(own.0 as usize * segment.stride());
        // SAFETY: that is this rank's part, which nobody writes any more.
        let (marks, count) =
            unsafe { (start.cast::<[u8; 4]>().read(), start.add(last).cast::<u64>().read()) };
        assert_eq!((marks, count), ([1, 2, 3, 0], [2000, 1000, 2000][own.0 as usize]));
    });
}

#[test]
fn a_part_does_not_fault_after_its_owner_has_gone() {
    Site::new(Transport::Shm, Host).run(TRIO, |group| {
        let segment = group.segment(SegmentId(0), Host, 8).unwrap();
        match group.rank() {
            Rank(0) => {}
            Rank(1) => return,
            _ => die(),
        }
        let lost = group.store().watch_lost_ranks().unwrap();
        for rank in [(); 2].map(|()| lost.next_rank(PATIENCE).unwrap()) {
            assert_eq!(segment.words(rank).unwrap()[0].swap(1, SeqCst), 0);
            let copy = segment.copy(Transfer::put(segment.address(rank).unwrap(), &[1]));
            assert_fails(copy, Status::NotConnected, "not a member of segment 0");
        }
    });
}

#[test]
fn the_base_avoids_what_any_rank_has_mapped() {
    const GIB: usize = 1 << 30;
    let map = |start: usize, len, flags| {
        // SAFETY: it replaces nothing.
        unsafe { mmap_anonymous(start as *mut _, len, ProtFlags::empty(), MapFlags::PRIVATE | flags) }
    };
    Site::new(Transport::Shm, Host).run(PAIR, |group| {
        // Each rank puts obstacles where the other's kernel would place the segment.
        let probe = map(0, 2 * GIB, MapFlags::empty()).unwrap();
        // SAFETY: nothing uses it.
        unsafe { munmap(probe, 2 * GIB) }.unwrap();
        let usual = group.allgather(&probe.addr().to_ne_bytes()).unwrap();
        let theirs = usize::from_ne_bytes(usual.as_chunks().0[next(&group).0 as usize]);
        let taken = theirs - 32 * GIB..=theirs + GIB;
        taken.clone().step_by(GIB / 2).for_each(|start| _ = map(start, 4096, MapFlags::FIXED_NOREPLACE));

        let segment = group.segment(SegmentId(0), Host, GIB).unwrap();
        assert!(!taken.contains(&(segment.base().0 as usize)), "{segment:?} is in {taken:x?}");
        segment.words(next(&group)).unwrap()[0].store(segment.base().0, SeqCst);
        group.barrier().unwrap();
        assert_eq!(segment.words(group.rank()).unwrap()[0].load(SeqCst), segment.base().0);
    });
}

#[test]
fn creation_fails_in_every_rank_or_in_none() {
    Site::new(Transport::Shm, Host).run(PAIR, |group| {
        let (id, rank) = (SegmentId(5), group.rank().0 as usize);
        let differing = "rank 0 asks for 100 bytes of host memory, and rank 1 for 101";
        assert_fails(group.segment(id, Host, 100 + rank), Status::InvalidParam, differing);
        let causes = ["the size of a segment's part is 0", "rank 0 failed"];
        assert_fails(group.segment(id, Host, rank), Status::InvalidParam, causes[rank]);
        let _segment = group.segment(id, Host, 100).unwrap();
        assert_fails(group.segment(id, Host, 100), Status::AlreadyExists, "segment 5 already exists");
    });
}

#[test]
fn the_extra_context_stays_in_one_place() {
    let (_server, [group]) = world();
    let segment = group.segment(SegmentId(0), Host, 8).unwrap();
    assert_eq!(segment.extra_context(), None);
    segment.set_extra_context(&[7; 64 << 10]).unwrap();
    let (start, _) = segment.extra_context().unwrap();
    segment.set_extra_context(b"new").unwrap();
    assert_fails(segment.set_extra_context(&[0; (64 << 10) + 1]), Status::InvalidParam, "from 1 to 65536");
    assert_eq!(segment.extra_context(), Some((start, 3)));
    // SAFETY: the segment keeps it.
    assert_eq!(unsafe { start.cast::<[u8; 3]>().read() }, *b"new");
}
