//! Tests of the protocols on the simulated transport, with no socket, no thread and a clock of their own.
//!
//! A `world` has a few of the `worker`s that a `setup` describes, and tells a `model` of all that they do. A new
//! protocol needs a test in `every_step`, a setup in `mixes` and, if it registers memory, a test in `reg_cost`.

mod area;
mod buffer;
mod copies;
mod dormant;
mod every_step;
mod mixes;
mod model;
mod reg_cost;
mod regions;
mod setup;
mod story;
mod streaming;
mod stripes;
mod worker;
mod world;
