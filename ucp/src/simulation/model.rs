//! What the workers' programs have done and seen, checked against `docs/guarantees.md`.

use rucx_ucs::Status;

use super::buffer::{TestBuffer, is_blank};
use crate::types::{CloseMode, Outcome, RequestId, SendMode};

/// A worker, and the peer that it is dealing with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Way(pub usize, pub usize);

impl Way {
    pub fn back(self) -> Way {
        Way(self.1, self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send(SendMode),
    Receive,
    AmSend,
    /// The data of this operation's active message, whether it was fetched or came at once.
    AmData(usize),
    StreamSend,
    StreamRead,
    /// A put, a list of them, or an atomic that does not fetch.
    Put,
    PutWithData,
    /// The notice of this operation's put.
    Notice(usize),
    /// A get, a list of them, or an atomic that fetches.
    Get,
    Flush,
    FlushAll,
    Close(CloseMode),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cancel {
    NotTried,
    /// Only a tagged send may yet be withdrawn.
    Tried,
    Done,
}

/// Its place in the model is its user data. A message has that in its tag or its id, so that its receiver can tell.
pub struct Operation {
    pub way: Way,
    pub kind: Kind,
    /// How many endpoints its worker had closed to that peer before it.
    pub endpoint: usize,
    pub buffer: TestBuffer,
    /// What it sends, or must get.
    pub data: Vec<u8>,
    pub request: Option<RequestId>,
    pub cancel: Cancel,
    /// Whether the program has freed its request, and whether a flush has since given it the buffer back.
    pub is_disowned: bool,
    pub is_passed: bool,
    /// How it has ended, and what its buffer then held.
    pub end: Option<(Outcome, Vec<u8>)>,
}

impl Operation {
    pub fn has_succeeded(&self) -> bool {
        self.end.as_ref().is_some_and(|(outcome, _)| outcome.error.is_none())
    }

    pub fn has_failed(&self) -> bool {
        self.end.is_some() && !self.has_succeeded()
    }

    fn status(&self) -> Option<Status> {
        Some(self.end.as_ref()?.0.error.as_ref()?.status())
    }

    /// Whether it is as if it had never been made.
    fn is_retracted(&self) -> bool {
        match (self.cancel, self.kind) {
            (Cancel::Tried, Kind::Send(_)) => self.status() == Some(Status::Canceled),
            (cancel, _) => cancel == Cancel::Done,
        }
    }

    fn is_through_endpoint(&self) -> bool {
        !matches!(self.kind, Kind::Receive | Kind::AmData(_) | Kind::Notice(_))
    }
}

#[derive(Default)]
pub struct Model {
    pub operations: Vec<Operation>,
    /// Both ways of each connection that has been cut.
    pub cut: Vec<Way>,
    pub is_short_of_room: bool,
    /// The ways whose first endpoint was closed before all of its stream had been read.
    pub unread: Vec<Way>,
    /// Those that were told that their stream has lost bytes.
    pub reset: Vec<Way>,
}

/// The bits of a tag that number its send. The others name its sender.
pub const NUMBER: u64 = u32::MAX as u64;

impl Model {
    pub fn end(&mut self, number: usize, outcome: Outcome) {
        let operation = &mut self.operations[number];
        assert!(operation.end.is_none(), "{number} has ended twice");
        let contents = if operation.is_passed { Vec::new() } else { operation.buffer.take_back() };
        if !operation.is_passed
            && matches!(
                operation.kind,
                Kind::Send(_) | Kind::AmSend | Kind::StreamSend | Kind::Put | Kind::PutWithData
            )
        {
            assert!(contents == operation.data, "the buffer that {number} sends has been written");
        }
        operation.end = Some((outcome, contents));
    }

    /// The operations before a flush or a close, on its endpoint or, for a worker's flush, on any that is open.
    pub fn before(&self, barrier: usize) -> impl Iterator<Item = (usize, &Operation)> {
        let &Operation { way, endpoint, kind, .. } = &self.operations[barrier];
        let is_covered = move |it: &Operation| {
            (it.way, it.endpoint) == (way, endpoint)
                || kind == Kind::FlushAll && it.way.0 == way.0 && self.closed(it.way, it.endpoint).is_none()
        };
        self.operations[..barrier]
            .iter()
            .enumerate()
            .filter(move |(_, it)| it.is_through_endpoint() && is_covered(it))
    }

    /// Once a flush or a close has succeeded.
    pub fn check_barrier(&mut self, barrier: usize) {
        let (kind, mut passed) = (self.operations[barrier].kind, Vec::new());
        for (number, earlier) in self.before(barrier) {
            let may_be_open = match (earlier.kind, kind) {
                (Kind::Flush | Kind::FlushAll, _) | (Kind::StreamRead, Kind::Flush | Kind::FlushAll) => true,
                (_, Kind::Close(CloseMode::Force)) => self.may_be_spared(number),
                (Kind::Send(SendMode::Synchronous), _) => true,
                (Kind::Send(_) | Kind::AmSend | Kind::StreamSend, Kind::Flush | Kind::FlushAll) => {
                    self.is_short_of_room
                }
                _ => false,
            };
            assert!(may_be_open || earlier.end.is_some(), "{barrier} has passed {number}");
            passed.extend(
                (earlier.is_disowned && earlier.end.is_none() && !earlier.is_passed).then_some(number),
            );
        }
        for number in passed {
            self.operations[number].is_passed = true;
            self.operations[number].buffer.take_back();
        }
    }

    /// Whether a forced close may leave a send alone: one that is freed, and that a flush may have stopped waiting for.
    fn may_be_spared(&self, number: usize) -> bool {
        let send = &self.operations[number];
        let covers = |later: &Operation| match later.kind {
            Kind::Flush => (later.way, later.endpoint) == (send.way, send.endpoint),
            kind => kind == Kind::FlushAll && later.way.0 == send.way.0,
        };
        send.is_disowned
            && send.kind != Kind::Send(SendMode::Synchronous)
            && self.operations[number..].iter().any(covers)
    }

    fn of(&self, way: Way, wanted: fn(Kind) -> bool) -> impl Iterator<Item = (usize, &Operation)> {
        self.operations.iter().enumerate().filter(move |(_, it)| it.way == way && wanted(it.kind))
    }

    /// How an endpoint was closed.
    pub fn closed(&self, way: Way, endpoint: usize) -> Option<CloseMode> {
        self.operations.iter().find_map(|it| match it.kind {
            Kind::Close(mode) if (it.way, it.endpoint) == (way, endpoint) => Some(mode),
            _ => None,
        })
    }

    /// Once everything has had the time to end.
    pub fn check(&self, ways: impl Iterator<Item = Way>) {
        for (number, operation) in self.operations.iter().enumerate() {
            let (_, contents) = operation.end.as_ref().unwrap_or_else(|| panic!("{number} has never ended"));
            assert!(
                operation.buffer.is_untouched_since(),
                "the buffer of {number} was written after its end"
            );
            if operation.has_failed() {
                assert!(self.may_fail(operation), "{number} has failed for no reason");
            } else if operation.kind == Kind::Get {
                assert!(*contents == operation.data, "{number} has got the wrong data");
            }
        }
        for way in ways {
            let receives = self.of(way.back(), |kind| kind == Kind::Receive);
            let matched = receives.filter_map(|(number, receive)| {
                let send = (receive.end.as_ref()?.0.tag.0 & NUMBER).checked_sub(1);
                assert!(send.is_some() || receive.is_retracted(), "{number} has ended with no message");
                Some((send? as usize, receive))
            });
            self.check_messages(way, |kind| matches!(kind, Kind::Send(_)), matched);
            let arrived = self.operations.iter().filter_map(|it| match it.kind {
                Kind::AmData(send) if it.way == way.back() => Some((send, it)),
                _ => None,
            });
            self.check_messages(way, |kind| kind == Kind::AmSend, arrived);
            self.check_notices(way);
            self.check_stream(way);
        }
    }

    fn may_fail(&self, operation: &Operation) -> bool {
        let &Operation { way, endpoint, kind, .. } = operation;
        match kind {
            // These are judged with what they receive.
            Kind::Receive | Kind::AmData(_) | Kind::StreamRead => true,
            _ if self.cut.contains(&way) || operation.is_retracted() => true,
            Kind::FlushAll => self.cut.iter().any(|cut| cut.0 == way.0),
            Kind::Close(_) => false,
            _ => {
                self.closed(way, endpoint) == Some(CloseMode::Force)
                    && operation.status() == Some(Status::Canceled)
            }
        }
    }

    /// `arrivals` has the receiving operations in their order, each with the number of its send.
    fn check_messages<'a>(
        &self,
        way: Way,
        is_send: fn(Kind) -> bool,
        arrivals: impl Iterator<Item = (usize, &'a Operation)>,
    ) {
        let (mut arrivals, is_cut) = (arrivals.peekable(), self.cut.contains(&way));
        for (number, send) in self.of(way, is_send) {
            let is_forced = self.closed(way, send.endpoint) == Some(CloseMode::Force);
            let Some((_, receive)) = arrivals.next_if(|(of, _)| *of == number) else {
                // A tagged send that a close has cancelled still fails its receive, so that that gets no later one.
                let may_vanish = send.cancel != Cancel::NotTried || send.kind == Kind::AmSend;
                let is_lost =
                    is_cut && arrivals.peek().is_none() && send.kind != Kind::Send(SendMode::Synchronous);
                let is_excused = send.has_failed() && (may_vanish || is_cut && arrivals.peek().is_none());
                assert!(is_lost || is_excused, "the message of {number} was lost or overtaken");
                continue;
            };
            assert!(!send.is_retracted() || is_forced, "{number} was cancelled, and yet received");
            let (outcome, contents) = receive.end.as_ref().unwrap();
            let kept = send.data.len().min(contents.len());
            if receive.has_succeeded() || receive.status() == Some(Status::MessageTruncated) {
                assert_eq!(outcome.length, send.data.len(), "the length that {number} gave its receive");
                assert_eq!(receive.has_succeeded(), kept == send.data.len(), "the truncation of {number}");
                assert!(contents[..kept] == send.data[..kept], "the data of {number} has arrived damaged");
            } else {
                assert!(is_cut || send.has_failed(), "{number} has succeeded, and its receive has failed");
            }
            assert!(
                is_blank(&contents[kept..]),
                "the receive of {number} was written past the message's end"
            );
        }
        assert_eq!(arrivals.next().map(|(send, _)| send), None, "a message came twice, or out of order");
    }

    fn check_notices(&self, way: Way) {
        let mut notices = self.of(way.back(), |kind| matches!(kind, Kind::Notice(_))).peekable();
        for (number, put) in self.of(way, |kind| kind == Kind::PutWithData) {
            let has_come = notices.next_if(|(_, notice)| notice.kind == Kind::Notice(number)).is_some();
            assert!(
                has_come || put.has_failed() || self.cut.contains(&way),
                "the notice of {number} was lost"
            );
        }
        assert_eq!(notices.next().map(|(number, _)| number), None, "a notice came twice, or out of order");
    }

    /// Only the first two endpoints between two workers carry a stream.
    fn check_stream(&self, way: Way) {
        let sends = || {
            self.of(way, |kind| kind == Kind::StreamSend).map(|(_, it)| it).filter(|it| !it.is_retracted())
        };
        let sent = sends().map(|send| &send.data[..]).collect::<Vec<_>>().concat();
        let reads = self.of(way.back(), |kind| kind == Kind::StreamRead).map(|(_, read)| read);
        let reads =
            reads.filter_map(|read| read.end.as_ref().map(|(outcome, contents)| &contents[..outcome.length]));
        let read = reads.collect::<Vec<_>>().concat();
        assert!(sent.starts_with(&read), "the stream of {way:?} has arrived damaged");
        if !self.unread.contains(&way.back()) && !self.cut.contains(&way) {
            let due: usize =
                sends().take_while(|send| send.has_succeeded()).map(|send| send.data.len()).sum();
            assert!(read.len() >= due, "the stream of {way:?} has lost bytes");
            let is_reset = self.reset.contains(&way.back());
            assert!(is_reset || read.len() == sent.len(), "the stream of {way:?} has lost bytes silently");
            assert!(
                !is_reset || sends().any(Operation::has_failed),
                "the stream of {way:?} was reset for no reason"
            );
        }
    }
}
