//! The word from which two processes claim the chunks of a large message.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU8, AtomicU64};
use loom::thread;

use crate::claim_word::Copier::{Receiver, Sender};
use crate::claim_word::{Chunks, ClaimWord, Copier, Standing};

const CHUNK: usize = 512 << 10;
const COUNT: usize = 3;
const CHUNKS: Chunks = Chunks::new(COUNT * CHUNK, false);

#[derive(Default)]
struct Transfer {
    word: AtomicU64,
    /// How often each chunk of the receiver's buffer has been written. loom reports two accesses that are not ordered.
    sink: [UnsafeCell<u8>; COUNT],
}

// SAFETY: that they all are is what the models check.
unsafe impl Sync for Transfer {}

impl Transfer {
    /// Copies until it can claim no more. Gives what it has to tell the other side, if anything.
    fn copy(&self, claim: ClaimWord, we: Copier) -> Standing {
        while let Some(chunk) = claim.claim(&self.word, we, CHUNKS) {
            // SAFETY: see `Sync`.
            self.sink[chunk.start / CHUNK].with_mut(|writes| unsafe { *writes += 1 });
            match claim.release(&self.word, we, CHUNKS, true) {
                Standing::Open => {}
                standing => return standing,
            }
        }
        Standing::Open
    }

    /// Uses the buffer as its owner does, once it has it back.
    fn take_back(&self) -> [u8; COUNT] {
        // SAFETY: see `Sync`.
        self.sink.each_ref().map(|chunk| chunk.with_mut(|writes| unsafe { std::mem::take(&mut *writes) }))
    }
}

#[test]
fn one_side_hears_that_a_message_is_complete_and_it_then_sees_each_chunk_copied_once() {
    crate::check(|| {
        let transfer = Arc::new(Transfer::default());
        let claim = ClaimWord::open(&transfer.word, 0, true);
        let side = move |transfer: &Transfer, we| {
            (transfer.copy(claim, we) == Standing::Complete).then(|| transfer.take_back())
        };
        let theirs = transfer.clone();
        let sender = thread::spawn(move || side(&theirs, Sender));
        let seen = [side(&transfer, Receiver), sender.join().unwrap()];
        assert!(seen.into_iter().flatten().eq([[1; COUNT]]));
    });
}

#[test]
fn a_receiver_that_stops_a_transfer_has_its_buffer_back_after_the_senders_last_write() {
    crate::check(|| {
        let transfer = Arc::new(Transfer::default());
        let (claim, theirs) = (ClaimWord::open(&transfer.word, 0, true), transfer.clone());
        let sender = thread::spawn(move || theirs.copy(claim, Sender));
        // Once the word is stopped, the sender has at most one chunk to finish. Asking again and again would never end.
        if claim.stop(&transfer.word, Sender) && claim.stop(&transfer.word, Sender) {
            assert_eq!(sender.join().unwrap(), Standing::Stopped);
            return;
        }
        transfer.take_back();
        sender.join().unwrap();
        assert_eq!(transfer.take_back(), [0; COUNT]);
    });
}

/// The sender does not wait for a read, which may therefore race with its next write.
#[test]
fn a_read_that_finds_what_the_sender_wrote_after_revoking_it_does_not_count() {
    crate::check(|| {
        let (shared, one) = (Arc::new((AtomicU64::default(), AtomicU8::new(1))), Chunks::new(8, true));
        let (claim, theirs) = (ClaimWord::open(&shared.0, 0, false), shared.clone());
        let receiver = thread::spawn(move || {
            let (word, source) = &*theirs;
            let read = claim.claim(word, Receiver, one).map(|_| source.load(Relaxed))?;
            (claim.release(word, Receiver, one, true) == Standing::Complete).then_some(read)
        });
        ClaimWord::close(&shared.0);
        shared.1.store(2, Relaxed);
        assert_ne!(receiver.join().unwrap(), Some(2));
    });
}
