//! A worker's three queues: their totals, and their oldest entries.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rucx_ucs::clock::Stamp;
use rucx_ucs::cost::Seconds;
use rucx_ucs::tree::snapshot::{Bits, Entry, QUEUE_ENTRIES, Queue};

use crate::engine::Core;
use crate::engine::peer::PeerId;
use crate::engine::request::{Job, Request, Stage};
use crate::engine::tag::Body;

pub(super) fn posted(core: &Core) -> Queue {
    requests(core, |request| matches!(request.stage, Stage::Posted))
}

/// A flush of all peers shows as its parts, which name them.
pub(super) fn pending(core: &Core) -> Queue {
    requests(core, |request| {
        !matches!(request.stage, Stage::Posted) && !matches!(request.job, Job::FlushAll { .. })
    })
}

pub(super) fn unexpected(core: &Core) -> Queue {
    let mut queue = Queue::default();
    let tagged = core.unexpected.oldest_first().map(|waiting| (waiting, Some(Bits(waiting.tag.0))));
    let untagged = core.unexpected.untagged().map(|(_, waiting)| (waiting, None));
    for (waiting, tag) in tagged.chain(untagged) {
        let message = &waiting.message;
        queue.tally(message.body.length());
        if queue.oldest.len() < QUEUE_ENTRIES {
            let stage = match message.body {
                Body::Eager { .. } | Body::Few(_) | Body::Returned { data: None | Some(Ok(_)), .. } => {
                    "buffered"
                }
                Body::Announced(_) => "announced",
                Body::Lost { .. } | Body::Returned { .. } => "lost",
            };
            let mut entry = entry(core, "message", message.body.length(), message.since, message.peer, stage);
            entry.tag = tag;
            queue.oldest.push(entry);
        }
    }
    queue
}

fn requests(core: &Core, wanted: fn(&Request) -> bool) -> Queue {
    let (mut queue, mut oldest, now) = (Queue::default(), BinaryHeap::new(), Stamp::read());
    for (id, request) in core.requests.iter().filter(|(_, request)| wanted(request)) {
        queue.tally(request.end);
        // Ids grow, and so order the requests of one tick.
        oldest.push((Reverse(request.since.age_at(now)), id));
        if oldest.len() > QUEUE_ENTRIES {
            oldest.pop();
        }
    }
    let oldest = oldest.into_sorted_vec().into_iter().filter_map(|(_, id)| core.requests.get(id));
    queue.oldest = oldest.map(|request| request_entry(core, request)).collect();
    queue
}

fn request_entry(core: &Core, request: &Request) -> Entry {
    let (operation, tag, mask) = match request.job {
        Job::TagSend { tag, .. } => ("send", Some(tag), None),
        Job::TagReceive { tag, mask, .. } => {
            ("receive", Some(tag), matches!(request.stage, Stage::Posted).then_some(mask))
        }
        Job::LabelledSend { label, .. } => ("send", label.tag, None),
        Job::LabelledReceive { label, .. } => ("receive", label.tag, None),
        Job::AmSend { .. } => ("am-send", None, None),
        Job::TakeIn { .. } => ("receive", None, None),
        Job::AmFetch { .. } => ("am-fetch", None, None),
        Job::StreamSend => ("stream-send", None, None),
        Job::StreamReceive { .. } => ("stream-receive", None, None),
        Job::Notice { .. } if request.end == 0 => ("notice", None, None),
        Job::Put { .. } | Job::Notice { .. } => ("put", None, None),
        Job::Get { .. } => ("get", None, None),
        Job::Atomic { .. } | Job::Array { .. } => ("atomic", None, None),
        Job::Checkpoint(_) | Job::Flush { .. } | Job::FlushAll { .. } => ("flush", None, None),
        Job::Close => ("close", None, None),
    };
    let peer = core.endpoints.get(request.endpoint).map_or(request.peer, |endpoint| endpoint.peer);
    let mut entry = entry(core, operation, request.end, request.since, peer, stage(core, request));
    (entry.tag, entry.mask) = (tag.map(|tag| Bits(tag.0)), mask.map(|mask| Bits(mask.0)));
    entry
}

fn stage(core: &Core, request: &Request) -> &'static str {
    match request.stage {
        Stage::Queued => match core.peers.get(request.peer) {
            _ if matches!(request.job, Job::StreamReceive { .. }) => "awaiting-data",
            Some(peer) if peer.link.is_none() => "connecting",
            Some(peer) if peer.credit.is_awaited() => "awaiting-credit",
            _ => "queued",
        },
        Stage::Sending | Stage::Pipelined { .. } => "sending",
        Stage::Held => "gathered",
        Stage::Unmatched(_) => "awaiting-receive",
        Stage::Copying(_) => "copying",
        Stage::Asked => "awaiting-answer",
        Stage::Posted => "posted",
        Stage::Arriving { .. } => "awaiting-data",
    }
}

fn entry(core: &Core, operation: &str, size: usize, since: Stamp, peer: PeerId, stage: &str) -> Entry {
    let mut entry = Entry::default();
    (entry.operation, entry.stage) = (operation.into(), stage.into());
    (entry.size, entry.age) = (size as u64, Seconds(since.age().as_secs_f64()));
    entry.peer = core.peers.get(peer).and_then(|peer| Some(peer.profile.as_ref()?.identity.clone()));
    entry
}
