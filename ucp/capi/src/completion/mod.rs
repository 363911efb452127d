//! The way of an operation: from its parameters to its request, and from the raw layer's events to its callback.

pub mod call;
pub mod failure;
pub mod params;
pub mod progress;
pub mod requests;

mod connections;
mod messages;
