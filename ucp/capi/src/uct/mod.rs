//! The query half of UCT's C ABI, over [`rucx_uct`]. `uct.h` is generated from it.
#![allow(unsafe_code)]

mod abi;
mod component;
mod domain;
mod iface;
mod lists;
mod worker;
