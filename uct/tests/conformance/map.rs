//! The contract of `Map`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rucx_ucs::Status;
use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, End, pairs, pattern};

fn words(end: &End, side: Side) -> &[AtomicU64] {
    end.transport.iface().map().unwrap().shared_words(end.ep, side)
}

#[test]
fn shared_words_are_the_same_from_both_ends_while_they_are_connected() {
    for mut pair in pairs(|attr| attr.shared_words > 0) {
        let count = pair.attr().shared_words;
        assert_eq!([Side::Ours, Side::Theirs].map(|side| words(pair.end(DIALER), side).len()), [count; 2]);
        words(pair.end(DIALER), Side::Ours)[count - 1].store(77, SeqCst);
        assert_eq!(words(pair.end(ACCEPTOR), Side::Theirs)[count - 1].load(SeqCst), 77);
        if pair.ends.len() == 2 {
            assert_eq!(words(pair.end(ACCEPTOR), Side::Ours)[count - 1].load(SeqCst), 0);
        }
        let end = pair.end(DIALER);
        end.transport.iface_mut().close(end.ep);
        assert!(words(end, Side::Ours).is_empty());
    }
}

#[test]
fn a_malformed_key_attaches_nothing() {
    for mut pair in pairs(|attr| attr.shared_words > 0) {
        let end = pair.end(DIALER);
        for key in [&[][..], &[0; 32], &[0xff; 32]] {
            assert!(end.transport.iface().map().unwrap().attach(end.ep, key).is_err());
        }
    }
}

#[test]
fn each_allocation_flag_is_set_only_where_it_works() {
    for pair in pairs(|_| true) {
        let attr = pair.domain.query().unwrap();
        let allocated = pair.domain.allocate(10_000, Placement::ANYWHERE);
        assert_eq!(allocated.is_ok(), attr.flags.contains(DomainFlags::ALLOC));
        assert_eq!(pair.attr().mapped.is_some(), attr.flags.contains(DomainFlags::RKEY_PTR));
        let Ok(first) = allocated else { continue };
        assert!(pair.domain.allocate(attr.max_alloc as usize + 1, Placement::ANYWHERE).is_err());
        if attr.flags.contains(DomainFlags::FIXED) {
            let taken = pair.domain.allocate(100, Placement::at(first.span().start()));
            assert_eq!(taken.err().map(|error| error.status()), Some(Status::AlreadyExists));
            let free = 0x6a00_0000_0000 as *mut u8;
            assert_eq!(pair.domain.allocate(100, Placement::at(free)).unwrap().span(), Span::new(free, 100));
            let near = |hint| pair.domain.allocate(100, Placement::near(hint)).unwrap().span().start();
            assert!(near(free) == free && near(first.span().start()) != first.span().start());
        }
    }
}

#[test]
fn a_peer_maps_an_allocation_until_its_owner_frees_it() {
    for mut pair in pairs(|attr| attr.mapped.is_some()) {
        let attr = pair.domain.query().unwrap();
        // So that the next lies far into the domain's memory.
        let _before = pair.domain.allocate(attr.max_alloc as usize, Placement::ANYWHERE).unwrap();
        let memory = pair.domain.allocate(10_000, Placement::ANYWHERE).unwrap();
        let (key, end) = (memory.packed_key(), pair.end(DIALER));
        assert_eq!((key.len(), attr.flags.contains(DomainFlags::NEED_RKEY)), (attr.rkey_packed_size, true));
        let attached = end.transport.iface().map().unwrap().attach(end.ep, &key).unwrap();
        let (written, mut read) = (pattern(10_000, 3), vec![0; 10_000]);
        // SAFETY: both views are mapped, and nothing else uses them.
        unsafe {
            attached.span().unwrap().copy_from(Span::of(&written));
            Span::of_mut(&mut read).copy_from(memory.span());
        }
        assert!(read == written);
        drop(memory);
        assert_eq!(attached.span().is_none(), attr.flags.contains(DomainFlags::INVALIDATE));
        assert!(end.transport.iface().map().unwrap().attach(end.ep, &key).is_err());
    }
}
