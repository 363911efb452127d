//! The objects behind the handles, and the state that the C interface adds to the raw layer's.

pub mod am_data;
pub mod am_handlers;
pub mod config;
pub mod context;
pub mod datatype;
pub mod endpoint;
pub mod listener;
pub mod memory;
pub mod request;
pub mod worker;
