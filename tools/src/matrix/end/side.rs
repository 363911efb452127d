//! The steps that a test is made of: each of a case's functions, as calls of the library.

use std::rc::Rc;
use std::slice;

use fastrand::Rng;
use rucx_ucp::{
    Access, AmId, ArrayAtomic, Completion, Label, Mode, RemoteData, Selector, Status, Tag, Token, Worker,
};

use super::contents::{Contents, Round};
use super::link::Link;
use super::operands::{array_op, datatype};
use super::pool::{Buffer, Cutter, Pool, Shape, overwrite};
use super::tracker::Tracker;
use super::waits::Waits;
use crate::matrix::case::Case;
use crate::matrix::protocol::{Job, Role};
use crate::matrix::verdict::{Step, Verdict};
use crate::matrix::words::{Action, Class, CompType, Op, TestType, WaitObject};

const REMOTE_DATA: RemoteData = RemoteData(0x0123_4567_89ab_cdef);

/// An empty active message, by which the ends keep in step.
#[derive(Clone, Copy)]
pub enum Sign {
    /// From the target: it is ready for more.
    Ready,
    /// From the initiator: its operations have taken effect.
    Done,
}

/// One end of a case. It can both start operations and be their target.
pub struct Side<'a, M: Mode, B: Buffer> {
    pub job: &'a Job,
    pub case: &'a Case,
    pub link: &'a Link<M>,
    pub waits: &'a Waits<'a>,
    pub outgoing: Tracker<'a, M, B>,
    pub incoming: Tracker<'a, M, B>,
    pub sources: Pool<B>,
    pub sinks: Pool<B>,
    pub size: usize,
    pub contents: Contents,
    cutter: Cutter,
    /// The next operation to start, and the next to expect.
    next_out: Round,
    next_in: Round,
}

impl<'a, M: Mode, B: Buffer> Side<'a, M, B> {
    pub fn new(job: &'a Job, link: &'a Link<M>, waits: &'a Waits<'a>) -> Step<Self> {
        let (case, worker) = (&job.case, link.endpoint.worker());
        // Only an entry gives back the buffer that a unit test must look at.
        let is_quiet = case.is_quiet() && !(case.test_type == TestType::Unit && case.action().fetches());
        let incoming = match case.action() {
            Action::Send => Tracker::new(worker, case, waits, "a receive", false),
            _ => Tracker::new(
                worker,
                case,
                waits,
                "the peer's operation",
                !case.has_remote_data() && case.comp_type != CompType::Queue,
            ),
        };
        incoming.queue.take_puts();
        if let Some((region, _)) = link.ours().ok().filter(|_| incoming.counts()) {
            let access = match case.action() {
                Action::Read => Access::REMOTE_READ,
                Action::Fetch if case.op == Op::Read => Access::REMOTE_READ,
                _ => Access::REMOTE_WRITE,
            };
            incoming.counter.watch_id(region.id(), access);
        }
        let mut random = Rng::with_seed(job.number.0 << 1 | u64::from(job.role == Role::Server));
        let is_vector = case.class_function.takes_vectors();
        let mut pool =
            || Pool::new(Shape { cutter: Cutter::new(random.fork()), is_vector, memory: job.memory });
        Ok(Side {
            job,
            case,
            link,
            waits,
            outgoing: Tracker::new(worker, case, waits, "the end of an operation", is_quiet),
            incoming,
            sources: pool(),
            sinks: pool(),
            size: 0,
            contents: Contents::default(),
            cutter: Cutter::new(random),
            next_out: Round::default(),
            next_in: Round::default(),
        })
    }

    fn worker(&self) -> &'a Worker<M> {
        self.link.endpoint.worker()
    }

    fn remote_data(&self) -> Option<RemoteData> {
        self.case.has_remote_data().then_some(REMOTE_DATA)
    }

    fn tag(&self, round: u64) -> Option<Tag> {
        (self.case.test_class == Class::Tagged).then_some(Tag(round))
    }

    /// Whether the target learns of each operation with no sign from the initiator.
    pub fn is_noticed(&self) -> bool {
        self.case.action() == Action::Send
            || self.case.has_remote_data()
            || self.case.comp_type != CompType::Queue
    }

    /// Posts the next receive, if the case has any.
    pub fn expect(&mut self) -> Step {
        if self.case.action() != Action::Send {
            return Ok(());
        }
        let (Round(round), room) = (self.next_in, self.sinks.take()?);
        self.next_in.0 += 1;
        let receive = match self.tag(round) {
            // A wildcard shows that the tag is the sender's, and a plain tag that it is matched.
            Some(_) if round % 2 == 1 => self.worker().recv(Selector::ANY, room),
            Some(tag) => self.worker().recv(tag, room),
            None => self.worker().recv_untagged(room),
        };
        self.incoming.add(Token(round), receive)
    }

    /// Waits until the target has noticed an operation, and checks its entry. Gives a receive's buffer.
    pub fn notice(&mut self) -> Step<Option<B>> {
        let (wrong, buffer) = match (self.incoming.finish()?, self.case.action()) {
            (None, _) => return Ok(None),
            (Some(Completion::Received(Token(round), envelope, buffer)), Action::Send) => {
                let expected = (self.tag(round).unwrap_or_default(), self.size, self.remote_data());
                let is_right = (envelope.tag, envelope.length, envelope.data) == expected;
                ((!is_right).then(|| format!("{envelope:x?}, not {expected:x?}")), Some(buffer))
            }
            (Some(Completion::Put(put)), Action::Write) => {
                let (region, offset) = self.link.ours()?;
                let expected = (offset, self.size, self.remote_data());
                let is_right = put.region == region.id() && (put.offset, put.length, put.data) == expected;
                ((!is_right).then(|| format!("{put:x?}, not {expected:x?}")), None)
            }
            _ => (Some("of another kind".into()), None),
        };
        wrong.map_or(Ok(buffer), |wrong| {
            Err(Verdict::BadData.because(format!("the target's entry is {wrong}")))
        })
    }

    /// Starts the next operation.
    pub fn initiate(&mut self) -> Step {
        let (round, is_unit) = (self.next_out, self.case.test_type == TestType::Unit);
        self.next_out.0 += 1;
        let (token, endpoint, data) = (Token(round.0), &self.link.endpoint, self.remote_data());
        let label = Label { tag: self.tag(round.0), data };
        if self.case.class_function.injects() {
            return self.inject(round, label);
        }
        let mut source = || {
            let mut source = self.sources.take()?;
            source.write(if is_unit { &self.contents.sent } else { &[] })?;
            source.write(&round.stamp()).map(|()| source)
        };
        let request = match self.case.action() {
            Action::Send => endpoint.send_labelled(label, source()?),
            Action::Write => match (self.link.theirs()?, data) {
                ((key, offset), Some(data)) => endpoint.put_with_data(key, offset, source()?, data),
                ((key, offset), None) => endpoint.put(key, offset, source()?),
            },
            Action::Read => {
                let (key, offset) = self.link.theirs()?;
                endpoint.get(key, offset, self.sources.take()?)
            }
            Action::Update | Action::Fetch | Action::Compare => return self.atomic(round),
        };
        self.outgoing.add(token, request)
    }

    /// A timed test has one payload for each size, and tells its rounds apart by their stamps.
    fn stamp_timed(&mut self, round: Round) {
        if self.case.test_type != TestType::Unit {
            overwrite(slice::from_mut(Rc::make_mut(&mut self.contents.sent)), &round.stamp());
        }
    }

    fn atomic(&mut self, round: Round) -> Step {
        self.stamp_timed(round);
        let (case, endpoint, (key, offset)) = (self.case, &self.link.endpoint, self.link.theirs()?);
        let mut values = |is_needed: bool, bytes| match (is_needed, case.class_function.takes_vectors()) {
            (false, _) => Vec::new(),
            (true, false) => vec![bytes],
            (true, true) => self.cutter.cut(bytes),
        };
        let operands = values(case.op != Op::Read, &self.contents.sent[..]);
        let compare = values(case.action() == Action::Compare, &self.contents.compare[..]);
        let atomic = ArrayAtomic::from_pieces(array_op(case.op), &operands).comparing_pieces(&compare);
        let atomic = atomic.of_datatype(datatype(case.datatype)?);
        match case.action() {
            Action::Update => self.outgoing.add(Token(round.0), endpoint.post_array(key, offset, atomic)),
            _ => self
                .outgoing
                .add(Token(round.0), endpoint.fetch_array(key, offset, atomic, self.sources.take()?)),
        }
    }

    fn inject(&mut self, round: Round, label: Label) -> Step {
        self.stamp_timed(round);
        let (case, link) = (self.case, self.link);
        let mut copy = (case.test_type == TestType::Unit).then(|| self.contents.sent.to_vec());
        let bytes = copy.as_deref().unwrap_or(&self.contents.sent);
        let attempt = || {
            Step::Ok(match case.action() {
                Action::Send => link.endpoint.inject(label, bytes),
                Action::Write => link
                    .theirs()
                    .map(|(key, offset)| link.endpoint.inject_put(key, offset, bytes, label.data))?,
                _ => {
                    let atomic =
                        ArrayAtomic::new(array_op(case.op), bytes).of_datatype(datatype(case.datatype)?);
                    link.theirs().map(|(key, offset)| link.endpoint.inject_array(key, offset, atomic))?
                }
            })
        };
        self.waits.until(WaitObject::None, "room to inject", |_, deadline| {
            loop {
                match attempt() {
                    Ok(Err(error)) if error.status() == Status::NoResource => {
                        _ = link.endpoint.worker().progress()
                    }
                    ended => break Some(ended),
                }
                if std::time::Instant::now() > deadline {
                    break None;
                }
            }
        })???;
        // The buffer is ours again. The optimiser must not skip proving it.
        copy.iter_mut().for_each(|copy| std::hint::black_box(copy).fill(0));
        Ok(())
    }

    /// Waits until at most `allowed` of our operations are unfinished. Gives the buffer of the last to end.
    pub fn drain_to(&mut self, allowed: u64) -> Step<Option<B>> {
        let mut last = None;
        while self.outgoing.unfinished() > allowed {
            self.sources.give(last.take());
            last = match self.outgoing.finish()? {
                Some(Completion::Transferred(_, buffer)) if self.case.action() != Action::Update => {
                    Some(buffer)
                }
                Some(Completion::Done(_)) if self.case.action() == Action::Update => None,
                Some(_) => return Err(Verdict::BadData.because("an operation's entry is of another kind")),
                None => None,
            };
        }
        Ok(last)
    }

    pub fn flush(&self) -> Step {
        let mut flush = self.link.endpoint.flush();
        self.waits
            .until(WaitObject::Unspec, "a flush", |_, deadline| flush.ready_by(deadline).then_some(()))?;
        Ok(flush.wait()?)
    }

    pub fn give(&self, sign: Sign) {
        // If it fails, so does the flush at the end.
        drop(self.link.endpoint.send_am(AmId(sign as u16), &[], ""));
    }

    pub fn await_sign(&self, sign: Sign) -> Step {
        let next = self.worker().next_am(AmId(sign as u16));
        self.waits
            .until(self.case.cq_wait_obj, "the other end", |way, deadline| next.wait_by(way, deadline))
            .map(drop)
    }
}
