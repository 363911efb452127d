//! A worker's three queues: their totals, and their oldest entries.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{DefaultHasher, Hash, Hasher};

use rucx_ucs::clock::Stamp;
use rucx_ucs::cost::Seconds;
use rucx_ucs::tree::snapshot::{Bits, Entry, QUEUE_ENTRIES, Queue};

use crate::conn::endpoints;
use crate::matching::Body;
use crate::ops::State;
use crate::request::{Op, Request, Rma, Stage};
use crate::types::{ConnId, RequestId};
use crate::worker::Driver;

pub(super) fn posted(driver: &Driver) -> Queue {
    requests(&driver.state, |request| request.stage == Stage::Posted)
}

/// A flush of all peers shows as its parts, which name them.
pub(super) fn pending(driver: &Driver) -> Queue {
    requests(&driver.state, |request| {
        request.stage != Stage::Posted && !matches!(request.op, Op::FlushAll { .. })
    })
}

pub(super) fn unexpected(Driver { state, .. }: &Driver) -> Queue {
    let (mut queue, messages) = (Queue::default(), state.matching.messages());
    let tagged = messages.oldest_first().map(|waiting| (waiting, Some(Bits(waiting.tag.0))));
    for (waiting, tag) in tagged.chain(messages.untagged().map(|(_, waiting)| (waiting, None))) {
        let message = &waiting.message;
        queue.tally(message.body.length());
        if queue.oldest.len() < QUEUE_ENTRIES {
            let stage = match message.body {
                Body::Eager { .. } | Body::Inline(_) | Body::Returned { data: None | Some(Ok(_)), .. } => {
                    "buffered"
                }
                Body::Rts(_) => "announced",
                Body::Lost { .. } | Body::Returned { .. } => "lost",
            };
            let mut entry =
                entry(state, "message", message.body.length(), message.since, message.conn, stage);
            entry.tag = tag;
            queue.oldest.push(entry);
        }
    }
    queue
}

/// A digest of all that changes when data moves, so that the fast path needs no counter for it.
pub(super) fn activity(driver: &Driver, queue_lengths: [u64; 3]) -> u64 {
    let mut digest = DefaultHasher::new();
    queue_lengths.hash(&mut digest);
    driver.state.cx.conns.iter().for_each(|(id, conn)| {
        (endpoints::sent_on(&driver.state.cx, id), conn.received.messages).hash(&mut digest)
    });
    driver.state.cx.requests.iter().map(|(_, request)| request.done).sum::<usize>().hash(&mut digest);
    // Copies between processes, and by devices, show in no counter of ours until they end.
    driver
        .state
        .is_copying()
        .then_some((driver.state.cx.signals.progress_calls(), driver.takeovers))
        .hash(&mut digest);
    u64::from(digest.finish() as u32)
}

fn requests(state: &State, wanted: fn(&Request) -> bool) -> Queue {
    let (mut queue, mut oldest, now) = (Queue::default(), BinaryHeap::new(), Stamp::read());
    let all = || state.cx.requests.iter().chain(state.cx.requests.in_use());
    for (id, request) in all().filter(|(_, request)| wanted(request)) {
        queue.tally(request.end);
        // Ids grow, and so order the requests of one tick.
        oldest.push((Reverse(request.since.age_at(now)), id));
        if oldest.len() > QUEUE_ENTRIES {
            oldest.pop();
        }
    }
    let find = |id| {
        state
            .cx
            .requests
            .get(id)
            .or_else(|| state.cx.requests.in_use().find(|(other, _)| *other == id).map(|(_, it)| it))
    };
    queue.oldest = oldest
        .into_sorted_vec()
        .into_iter()
        .filter_map(|(_, id)| Some(request_entry(state, id, find(id)?)))
        .collect();
    queue
}

pub(super) fn request_entry(state: &State, id: RequestId, request: &Request) -> Entry {
    let operation = match &request.op {
        Op::TagSend { .. } => "send",
        Op::TagReceive { .. } | Op::TakeIn { .. } => "receive",
        Op::AmSend { .. } => "am-send",
        Op::AmFetch => "am-fetch",
        Op::StreamSend => "stream-send",
        Op::StreamReceive { .. } => "stream-receive",
        Op::Rma { kind: Rma::Notice(_), .. } if request.end == 0 => "notice",
        Op::Rma { kind: Rma::Put | Rma::Notice(_), .. } => "put",
        Op::Rma { kind: Rma::Get { .. }, .. } => "get",
        Op::Rma { .. } => "atomic",
        Op::ListStart(_) | Op::ListEnd(_) | Op::Flush { .. } | Op::FlushAll { .. } => "flush",
        Op::Close | Op::CloseReport => "close",
    };
    let conn = state.cx.endpoints.get(request.endpoint).map_or(request.conn, |endpoint| endpoint.conn);
    let mut entry = entry(state, operation, request.end, request.since, conn, stage(state, id, request));
    if let (Op::TagSend { .. } | Op::TagReceive { .. }, Some(tag)) = (&request.op, request.label().tag) {
        entry.tag = Some(Bits(tag.0));
        if let (Op::TagReceive { mask }, Stage::Posted) = (&request.op, request.stage) {
            entry.mask = Some(Bits(mask.0));
        }
    }
    entry
}

fn stage(state: &State, id: RequestId, request: &Request) -> &'static str {
    match request.stage {
        // It has ended, and a peer or a device is still copying from or to a buffer.
        _ if state.cx.requests.get(id).is_none() => "copying",
        Stage::Queued => match state.cx.conns.get(request.conn) {
            Some(conn) if conn.link.is_none() => "connecting",
            Some(conn) if conn.credit.is_awaited() => "awaiting-credit",
            _ => "queued",
        },
        Stage::Sending | Stage::Granted { .. } | Stage::Paused { .. } => "sending",
        Stage::Buffered => "gathered",
        Stage::Unmatched => "awaiting-receive",
        Stage::Running => state.protocols.stage(id).unwrap_or("queued"),
        Stage::Asked => "awaiting-answer",
        Stage::Posted => "posted",
        Stage::Arriving { .. } | Stage::Unpacking { .. } => "awaiting-data",
    }
}

fn entry(state: &State, operation: &str, size: usize, since: Stamp, conn: ConnId, stage: &str) -> Entry {
    let mut entry = Entry::default();
    (entry.operation, entry.stage) = (operation.into(), stage.into());
    (entry.size, entry.age) = (size as u64, Seconds(since.age().as_secs_f64()));
    entry.peer = state.cx.conns.get(conn).and_then(|conn| Some(conn.profile.as_ref()?.identity.clone()));
    entry
}
