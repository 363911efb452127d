//! Compiles the files that ship against loom's atomics, and tries their interleavings.
#![cfg(test)]
#![allow(dead_code, reason = "the models use a part of each file")]

#[path = "../../../ucs/src/dekker.rs"]
mod dekker;
#[path = "../../../uct/src/shm/doorbell.rs"]
mod doorbell;
#[path = "../../../uct/src/shm/ring.rs"]
mod ring;
#[path = "../../../uct/src/sys/slot.rs"]
mod slot;

mod lock_models;
mod platform;
mod ring_models;
mod slot_models;

use loom::sync::atomic as sync;

/// Tries every execution with at most three preemptions, or as many as `LOOM_MAX_PREEMPTIONS` says.
fn check(model: fn()) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(3);
    checker.check(model);
}
