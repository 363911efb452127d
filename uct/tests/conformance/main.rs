//! The contract of each trait. Every domain that opens, and every simulated one, takes each test whose capability it declares.
#![allow(unsafe_code)]

mod am;
mod cma;
mod iface;
mod loan;
mod map;
mod pair;
mod rma;
mod shm;
mod sim;
