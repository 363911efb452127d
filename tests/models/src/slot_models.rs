//! A heap's slot: a peer takes hold of an allocation while its owner frees it.
#![allow(unsafe_code)]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use crate::slot::{Generation, Slot};

#[derive(Default)]
struct Heap {
    slot: AtomicU64,
    /// loom reports pages that the peer and the next allocation use at once.
    pages: UnsafeCell<()>,
}

// SAFETY: that they never do is what the model checks.
unsafe impl Sync for Heap {}

#[test]
fn pages_go_to_another_allocation_only_once_no_peer_can_touch_them() {
    crate::check(|| {
        let (heap, first) = (Arc::new(Heap::default()), Generation::numbered(1));
        Slot(&heap.slot).open(first);
        let theirs = heap.clone();
        let peer = thread::spawn(move || {
            if Slot(&theirs.slot).hold(first) {
                theirs.pages.with_mut(|_| ());
                Slot(&theirs.slot).let_go(first);
            }
        });
        let slot = Slot(&heap.slot);
        slot.revoke();
        if !slot.is_held() {
            heap.pages.with_mut(|_| ());
        }
        // Otherwise the pages are written off, and only the slot is used again.
        let next = Generation::numbered(2);
        slot.open(next);
        assert!(slot.hold(next));
        peer.join().unwrap();
        assert!(slot.is_held() && slot.is_live(next) && !slot.is_live(first));
    });
}
