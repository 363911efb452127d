//! What workers and endpoints show in the tree and in snapshots.
//!
//! All of it runs on the service thread, which takes a worker's lock for one file at a time.

mod endpoint;
mod queues;
#[cfg(test)]
mod tests;
mod worker;

pub(crate) use worker::WorkerReport;
