//! Compiles the files that ship against loom's atomics, and tries their interleavings.
#![cfg(test)]
#![allow(dead_code, reason = "the models use a part of each file")]

#[path = "../../../ucp/src/wire/claim_word.rs"]
mod claim_word;
#[path = "../../../ucs/src/dekker.rs"]
mod dekker;
#[path = "../../../uct/src/shm/doorbell.rs"]
mod doorbell;
#[path = "../../../uct/src/shm/ring.rs"]
mod ring;
#[path = "../../../uct/src/sys/slot.rs"]
mod slot;
#[path = "../../../ucs/src/turns.rs"]
mod turns;

mod claim_models;
mod lock_models;
mod platform;
mod ring_models;
mod slot_models;

// The names under which those files import what `platform` replaces.
use {platform as barrier, platform as rare, platform as sync, platform as sys, platform as tsan};

/// What `claim_word` implements in order to travel, which no model needs.
mod word {
    pub trait Word: Sized {
        fn encode(self) -> u64;
        fn decode(word: u64) -> Option<Self>;
    }
}

/// Tries every execution with at most three preemptions, or as many as `LOOM_MAX_PREEMPTIONS` says.
fn check(model: fn()) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(3);
    checker.check(model);
}
