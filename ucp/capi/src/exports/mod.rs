//! The exports of `ucp.h`, a file for each area. Their doc comments are the header's.
#![allow(unsafe_code)]

mod am;
mod atomic;
pub mod config;
mod context;
mod datatype;
mod endpoint;
mod listener;
mod memory;
mod print;
mod progress;
mod request;
mod rma;
mod status_text;
mod stream;
mod tag;
mod worker;
