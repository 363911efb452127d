//! What the protocol layer does, seen through the safe API, over each transport.

#[path = "../support/mod.rs"]
mod support;

mod active_messages;
mod arrays;
mod blocks;
mod bursts;
mod cancel;
mod completions;
mod copies;
mod datatypes;
mod dropped;
mod endpoints;
mod flow_control;
mod flushes;
mod futures;
mod labels;
mod listeners;
mod logging;
mod mixed;
mod one_sided;
mod ownership;
mod piecewise;
mod processes;
mod racing;
mod selection;
mod streams;
mod tags;
mod threads;
mod waiting;
