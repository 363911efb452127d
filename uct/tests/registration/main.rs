//! Registration and its cache. Where there is an RDMA test guest, the pins are real ones.
#![allow(unsafe_code)]

mod arguments;
mod confined;
mod fixture;
mod limits;
mod model;
mod scenarios;
mod unmaps;
