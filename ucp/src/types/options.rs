//! The choices that a caller makes.

use std::net::SocketAddr;

/// Which threads use a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadMode {
    /// One.
    Single,
    /// Any, one at a time.
    Serialized,
    /// Any, at any time.
    Multi,
}

/// How to make an endpoint.
#[derive(Clone, Debug, Default)]
pub struct EndpointOptions {
    /// Its name in logs and in the mounted tree.
    pub name: Option<String>,
    /// Whether the program deals with a failed peer. Such an endpoint connects at once, to watch its peer.
    pub handles_errors: bool,
    /// What a listener is told about this client.
    pub client_id: Option<u64>,
    /// The address from which to call a listener.
    pub local_address: Option<SocketAddr>,
}

/// When a tagged send ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// As soon as its buffer is free.
    Standard,
    /// The same, and below `UCX_RNDV_SEND_NBR_THRESH` it does not wait for a receive even where that is quicker.
    Buffered,
    /// Not before a receive has matched it.
    Synchronous,
}

/// What closing an endpoint does to its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseMode {
    /// They are delivered first.
    Flush,
    /// They are cancelled.
    Force,
}

/// How to send an active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AmOptions {
    /// Whether the receiver gets an endpoint to answer on.
    pub reply: bool,
    /// Whether the data comes with the message.
    pub delivery: AmDelivery,
}

/// Whether an active message's data comes with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AmDelivery {
    /// As the cost model finds best.
    #[default]
    ByCost,
    /// It does.
    Whole,
    /// The receiver fetches it.
    Announced,
}
