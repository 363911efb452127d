//! The exports of `rucx/gmem.h`. They live in this library so that a process has one copy of rucx's state.
#![allow(non_camel_case_types, unsafe_code)]

mod boundary;
mod group;
mod pool;
mod segment;
mod store;
mod types;
