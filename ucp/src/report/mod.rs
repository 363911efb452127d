//! What workers and endpoints show in the tree and in snapshots.
//!
//! All but the stall alarm runs on the service thread, which takes a worker's lock for one file at a time.

mod endpoint;
mod queues;
#[cfg(test)]
mod tests;
mod waiting;
mod worker;

pub(crate) use waiting::StallAlarm;
pub(crate) use worker::WorkerReport;
