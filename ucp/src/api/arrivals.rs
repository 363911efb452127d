//! What has arrived at a worker, and waits for the program to take it.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use crate::raw::{
    self, AmBody, AmId, Charge, ConnectionRequest, EndpointId, HeapBuf, ListenerId, MessageId, RemoteAccess,
};

#[derive(Default)]
pub struct Arrivals {
    /// They count against the worker's budget, so senders wait once too many lie here.
    pub messages: BTreeMap<u16, VecDeque<(raw::ActiveMessage, Charge)>>,
    /// How many have been taken, and those that are back since a fetch was dropped, by id and number.
    pub messages_taken: u64,
    pub unfetched: BTreeMap<(u16, u64), Unfetched>,
    /// Puts with remote data, which count likewise.
    pub puts: VecDeque<(RemoteAccess, Charge)>,
    pub connections: HashMap<ListenerId, VecDeque<ConnectionRequest>>,
    /// The endpoints that an `Endpoint` will close. Others come from active messages that want a reply.
    pub owned: HashSet<EndpointId>,
}

/// All of an active message but its body.
#[derive(Default)]
pub struct Head {
    pub id: AmId,
    /// Its place among those that the worker has given.
    pub number: u64,
    pub reply_to: Option<EndpointId>,
    pub header: HeapBuf,
    pub body_len: usize,
}

pub enum Body {
    Sent(AmBody),
    /// A dropped fetch has put it back, as a claimed message.
    Kept(MessageId),
}

/// A message that is back in its queue.
pub struct Unfetched(pub Head, pub Body);
