//! Connections and endpoints: their lanes, their send queues, their order and their ends.
//!
//! The first files below are plain state, which [`Cx`] gathers. The others are what can be done with that, each on
//! those before it.

mod address_book;
mod channels;
mod connection;
mod cx;
mod endpoint;
mod endpoint_table;
mod events;
mod ifaces;
mod inflow;
mod link;
mod one_sided;
mod rdma_op;
mod send_queue;

pub(crate) mod convert;
pub(crate) mod disconnect;
pub(crate) mod ending;
pub(crate) mod endpoints;
pub(crate) mod failure;
pub(crate) mod flow;
pub(crate) mod ledger;
pub(crate) mod racing;
pub(crate) mod rdma;
pub(crate) mod replies;
pub(crate) mod send;
pub(crate) mod stripes;
pub(crate) mod suspend;

pub(crate) use self::connection::{Connection, Count, Tally, Wants};
pub(crate) use self::cx::Cx;
pub(crate) use self::endpoint::{Closing, Endpoint};
pub use self::events::SHORT_MESSAGE;
pub(crate) use self::events::{QueuedEvent, Short};
pub(crate) use self::ifaces::{Ifaces, Lane};
pub(crate) use self::inflow::{Inflow, Payload, Sink};
pub(crate) use self::link::{Link, Rail, Rails, WayBack};
pub(crate) use self::one_sided::{MAX_REPLY, REPLY_WINDOW};
pub(crate) use self::rdma_op::RdmaOp;
pub(crate) use self::send_queue::Turn;
