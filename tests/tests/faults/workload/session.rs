//! One side of a conversation: it carries out plans in random order, and checks each result against the model.
//!
//! A round has two barriers. With the first, a side says which of its sends were cancelled; with the second,
//! that it has received all else and checked its regions.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;
use rucx_ucp::op::Operation;
use rucx_ucp::{
    Access, AmId, AmOptions, Atomic, Endpoint, Envelope, Error, Failed, Region, RemoteKey, Request, Result,
    Selector, Status, Tag, TagMask, Word, Worker,
};

use super::layout::{Layout, in_any_layout};
use super::plan::{Active, Content, OWN_TAGS, Place, Plan, REGION, Receive, Send, Shadow};
use crate::support::assert_same;

const VERDICT: Tag = Tag(1 << 20);
const DONE: Tag = Tag(2 << 20);
const UNWRITTEN: u8 = 0xee;

/// What a pending request is, as far as cancelling it and waiting for it go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Send,
    CancellableSend,
    /// It involves no peer until it is matched.
    Receive(Tag),
    /// It waits for the other sessions too.
    WorkerFlush,
    Other,
    Barrier,
}

trait Pending {
    fn is_ready(&mut self) -> bool;
    fn cancel(&mut self);
    fn finish(self: Box<Self>, session: &mut Session) -> Result<()>;
}

impl<O: Operation, F: FnOnce(&mut Session, O::Output) -> Result<()>> Pending for (Request<O>, F) {
    fn is_ready(&mut self) -> bool {
        self.0.is_ready()
    }

    fn cancel(&mut self) {
        self.0.cancel();
    }

    fn finish(self: Box<Self>, session: &mut Session) -> Result<()> {
        self.1(session, self.0.wait())
    }
}

/// What the two sides of a session must agree on.
#[derive(Clone)]
pub struct Terms {
    /// Keeps its tags and active messages apart from those of the worker's other sessions.
    pub number: u16,
    /// The seeds of our plans and of theirs.
    pub seeds: [u64; 2],
    pub sizes: Vec<usize>,
}

pub fn regions(worker: &Worker) -> [Region; 2] {
    let context = worker.context();
    [
        context.allocate(REGION, Access::all()).unwrap(),
        context.register(vec![0; REGION], Access::all()).unwrap(),
    ]
}

pub struct Session {
    /// `None` once it has been closed by force.
    endpoint: Option<Endpoint>,
    worker: Worker,
    terms: Terms,
    rng: Rng,
    regions: [Region; 2],
    keys: [RemoteKey; 2],
    our_memory: Shadow,
    their_memory: Shadow,
    pending: Vec<(Kind, Box<dyn Pending>)>,
    round: Round,
    is_peer_dead: bool,
    pub rounds: u64,
    pub operations: u64,
}

#[derive(Default)]
struct Round {
    sends: VecDeque<Send>,
    receives: VecDeque<Receive>,
    /// The tagged messages that the peer sends.
    tagged: Vec<(Tag, Content)>,
    actives: VecDeque<Active>,
    /// The stream's bytes that no read has been posted for.
    stream: Vec<u8>,
    we_cancelled: Vec<Tag>,
    delivered: BTreeSet<Tag>,
    they_cancelled: Option<BTreeSet<Tag>>,
    has_sent_verdict: bool,
    has_sent_done: bool,
    is_peer_done: bool,
}

impl Session {
    pub fn new(endpoint: Endpoint, terms: Terms, regions: [Region; 2], keys: [RemoteKey; 2]) -> Session {
        let mut session = Session {
            worker: endpoint.worker().clone(),
            endpoint: Some(endpoint),
            rng: Rng::with_seed(!terms.seeds[0]),
            terms,
            regions,
            keys,
            our_memory: Shadow::new(),
            their_memory: Shadow::new(),
            pending: Vec::new(),
            round: Round::default(),
            is_peer_dead: false,
            rounds: 0,
            operations: 0,
        };
        session.start_round();
        session
    }

    fn endpoint(&self) -> &Endpoint {
        self.endpoint.as_ref().unwrap()
    }

    fn wire(&self, tag: Tag) -> Tag {
        Tag(u64::from(self.terms.number) << 32 | tag.0)
    }

    fn watch<O: Operation + 'static>(
        &mut self,
        kind: Kind,
        request: Request<O>,
        check: impl FnOnce(&mut Session, O::Output) -> Result<()> + 'static,
    ) {
        self.operations += 1;
        self.pending.push((kind, Box::new((request, check))));
    }

    fn watch_send<O, T, E>(&mut self, request: Request<O>)
    where
        O: Operation<Output = Result<T, E>> + 'static,
        E: Into<Error>,
    {
        self.watch(Kind::Send, request, |_, sent| sent.map(drop).map_err(E::into));
    }

    fn start_round(&mut self) {
        let [ours, theirs] =
            self.terms.seeds.map(|seed| Plan::new(seed ^ self.rounds << 40, &self.terms.sizes));
        self.round = Round { sends: ours.sends.into(), receives: theirs.receives.into(), ..Round::default() };
        for send in &theirs.sends {
            self.our_memory.apply(send);
            match send {
                Send::Tagged { tag, content, .. } => self.round.tagged.push((*tag, *content)),
                Send::Active(active) => self.round.actives.push_back(*active),
                Send::Stream(content) => self.round.stream.append(&mut content.bytes()),
                _ => {}
            }
        }
        self.watch(Kind::Barrier, self.worker.recv(self.wire(VERDICT), vec![0; 4096]), |session, verdict| {
            let (envelope, bytes) = verdict?;
            let tags = bytes[..envelope.length].as_chunks().0.iter().map(|tag| Tag(u64::from_ne_bytes(*tag)));
            session.round.they_cancelled = Some(tags.collect());
            Ok(())
        });
        self.watch(Kind::Barrier, self.worker.recv(self.wire(DONE), Vec::<u8>::new()), |session, done| {
            session.round.is_peer_done = done.is_ok();
            Ok(done.map(drop)?)
        });
    }

    /// Does a little. False if there is nothing to do until the worker has news.
    pub fn step(&mut self) -> Result<bool> {
        let mut is_busy = self.collect()?;
        if let Some(error) = self.endpoint().failure().now() {
            return Err(error);
        }
        let (first, burst) = (self.rng.usize(..5), self.rng.choice([1, 1, 3, 100]).unwrap());
        // Each takes its turn if those before it have nothing to do.
        let actions = [Self::send, Self::send, Self::receive, Self::take_active, Self::read_stream];
        for action in actions.iter().cycle().skip(first).take(actions.len()) {
            if (0..burst).take_while(|_| action(self)).count() > 0 {
                is_busy = true;
                break;
            }
        }
        self.cancel_some();
        Ok(is_busy | self.pass_barriers())
    }

    fn collect(&mut self) -> Result<bool> {
        let ended: Vec<_> = self.pending.extract_if(.., |(_, pending)| pending.is_ready()).collect();
        let results: Vec<_> = ended.into_iter().map(|(_, pending)| pending.finish(self)).collect();
        results.into_iter().try_fold(false, |_, result| result.map(|()| true))
    }

    fn send(&mut self) -> bool {
        let Some(send) = self.round.sends.pop_front() else { return false };
        let expected = self.their_memory.apply(&send);
        match send {
            Send::Tagged { tag, content, is_sync, may_cancel } => {
                in_any_layout!(self.rng, content.bytes(), |data| {
                    let call = if is_sync { Endpoint::send_sync } else { Endpoint::send };
                    let request = call(self.endpoint(), self.wire(tag), data);
                    let kind = if may_cancel { Kind::CancellableSend } else { Kind::Send };
                    self.watch(kind, request, move |session, sent| match sent {
                        Err(failed) if may_cancel && failed.error.status() == Status::Canceled => {
                            session.round.we_cancelled.push(tag);
                            Ok(())
                        }
                        sent => Ok(sent.map(drop)?),
                    });
                })
            }
            Send::Active(Active { header, body, delivery }) => {
                in_any_layout!(self.rng, body.bytes(), |body| {
                    let (id, options) =
                        (AmId(self.terms.number), AmOptions { reply: self.rng.bool(), delivery });
                    self.watch_send(self.endpoint().send_am_with(id, &header.bytes(), body, options));
                })
            }
            Send::Stream(content) => {
                in_any_layout!(self.rng, content.bytes(), |data| self
                    .watch_send(self.endpoint().stream_send(data)))
            }
            Send::Put(Place { region, offset }, content) => {
                in_any_layout!(self.rng, content.bytes(), |data| {
                    self.watch_send(self.endpoint().put(&self.keys[region], offset, data))
                })
            }
            Send::Get(Place { region, offset }, len) => {
                in_any_layout!(self.rng, vec![UNWRITTEN; len], |into| {
                    let request = self.endpoint().get(&self.keys[region], offset, into);
                    self.watch(Kind::Send, request, move |_, got| {
                        Ok(got.map(|got| assert_same(&got.bytes(), &expected))?)
                    });
                })
            }
            Send::Atomic { place, atomic, is_narrow: false, fetches } => {
                self.atomic(place, atomic, fetches, expected)
            }
            Send::Atomic { place, atomic, fetches, .. } => {
                self.atomic(place, narrow(atomic), fetches, expected)
            }
            Send::Flush { whole_worker: false } => self.watch_send(self.endpoint().flush()),
            // It also reports what other sessions have lost with their peers.
            Send::Flush { whole_worker: true } => {
                self.watch(Kind::WorkerFlush, self.worker.flush(), |_, _| Ok(()))
            }
        }
        true
    }

    fn atomic<W: Word + 'static>(
        &mut self,
        place: Place,
        atomic: Atomic<W>,
        fetches: bool,
        expected: Vec<u8>,
    ) {
        let key = &self.keys[place.region];
        if !fetches {
            return self.watch_send(self.endpoint().post_atomic(key, place.offset, atomic));
        }
        self.watch(Kind::Send, self.endpoint().fetch_atomic(key, place.offset, atomic), move |_, old| {
            old.map(|old| assert_eq!(old.into().to_le_bytes()[..expected.len()], expected))
        });
    }

    fn receive(&mut self) -> bool {
        let Some(&receive) = self.round.receives.front() else { return false };
        let selector = Selector::masked(self.wire(receive.tag), receive.mask);
        let claimed = if self.rng.u32(..4) == 0 { self.worker.claim(selector).now() } else { None };
        in_any_layout!(self.rng, vec![UNWRITTEN; receive.room], |into| {
            let request = match claimed {
                Some(claimed) => claimed.recv(into),
                None => self.worker.recv(selector, into),
            };
            self.watch(Kind::Receive(receive.tag), request, move |session, got| session.check(receive, got));
        });
        self.round.receives.pop_front().is_some()
    }

    fn check<B: Layout>(&mut self, receive: Receive, got: Result<(Envelope, B), Failed<B>>) -> Result<()> {
        let (tag, content) = receive.gets;
        let envelope = got.as_ref().map_or_else(|failed| failed.truncated, |(envelope, _)| Some(*envelope));
        if envelope.is_some_and(|got| (got.tag, got.length) != (self.wire(tag), content.len)) {
            return self.out_of_order(format!("{receive:?} got {envelope:?}"));
        }
        let buffer = match got {
            Ok((_, buffer)) if content.len <= receive.room => buffer,
            Err(Failed { truncated: Some(_), buffer, .. }) if content.len > receive.room => buffer,
            Ok(_) | Err(Failed { truncated: Some(_), .. }) => {
                panic!("{receive:?} was wrong about truncation")
            }
            Err(Failed { error, buffer, .. }) if error.status() == Status::Canceled => {
                assert_same(&buffer.bytes(), &vec![UNWRITTEN; receive.room]);
                if !self.round.they_cancelled.as_ref().is_some_and(|tags| tags.contains(&tag)) {
                    self.round.receives.push_back(receive);
                }
                return Ok(());
            }
            Err(failed) => return Err(failed.error),
        };
        let filled_with = |content: Content| {
            let mut bytes = content.bytes();
            bytes.resize(receive.room, UNWRITTEN);
            bytes
        };
        let (actual, expected) = (buffer.bytes(), filled_with(content));
        let mut alike =
            self.round.tagged.iter().filter(|(other, its)| (*other, its.len) == (tag, content.len));
        if actual != expected && alike.any(|(_, its)| actual == filled_with(*its)) {
            return self.out_of_order(format!("{receive:?} got another message of that tag and length"));
        }
        assert_same(&actual, &expected);
        self.round.delivered.insert(tag);
        Ok(())
    }

    /// A sender that closes by force withdraws messages from the middle of the order. The caller fails the test
    /// on this error, unless the peer has warned of such a close.
    fn out_of_order(&self, what: String) -> Result<()> {
        assert!(!self.is_peer_dead, "{what}");
        Err(Status::NoMessage.because(what))
    }

    fn take_active(&mut self) -> bool {
        let Some(&Active { header, body, .. }) = self.round.actives.front() else { return false };
        let Some(mut message) = self.worker.next_am(AmId(self.terms.number)).now() else { return false };
        assert_same(message.header(), &header.bytes());
        assert_eq!(message.body_len(), body.len);
        assert!(message.reply_to().is_none_or(|reply| reply.id() == self.endpoint().id()));
        if self.rng.u32(..8) > 0 {
            in_any_layout!(self.rng, vec![UNWRITTEN; body.len], |into| {
                self.watch(Kind::Other, message.fetch(into), move |_, fetched| {
                    Ok(fetched.map(|(_, got)| assert_same(&got.bytes(), &body.bytes()))?)
                })
            });
        }
        self.round.actives.pop_front().is_some()
    }

    fn read_stream(&mut self) -> bool {
        if self.round.stream.is_empty() {
            return false;
        }
        let rest = self.round.stream.split_off(self.rng.usize(1..=self.round.stream.len()));
        let expected = std::mem::replace(&mut self.round.stream, rest);
        in_any_layout!(self.rng, vec![UNWRITTEN; expected.len()], |into| {
            self.watch(Kind::Other, self.endpoint().stream_recv_exact(into), move |_, read| {
                Ok(read.map(|(_, got)| assert_same(&got.bytes(), &expected))?)
            })
        });
        true
    }

    fn cancel_some(&mut self) {
        for (kind, pending) in &mut self.pending {
            let cancels = match kind {
                Kind::Receive(tag)
                    if self.round.they_cancelled.as_ref().is_some_and(|tags| tags.contains(tag)) =>
                {
                    true
                }
                Kind::Receive(tag) => tag.0 >= OWN_TAGS && self.rng.u32(..16) == 0,
                kind => *kind == Kind::CancellableSend && self.rng.u32(..4) == 0,
            };
            if cancels {
                pending.cancel();
            }
        }
    }

    fn pass_barriers(&mut self) -> bool {
        let waits_for = |wanted: &dyn Fn(Kind) -> bool| self.pending.iter().any(|(kind, _)| wanted(*kind));
        let round = &self.round;
        if !round.has_sent_verdict {
            if !round.sends.is_empty()
                || waits_for(&|kind| matches!(kind, Kind::Send | Kind::CancellableSend))
            {
                return false;
            }
            self.round.has_sent_verdict = true;
            self.watch(Kind::Other, self.endpoint().flush(), |session, flushed| {
                let tags: Vec<_> =
                    session.round.we_cancelled.iter().flat_map(|tag| tag.0.to_ne_bytes()).collect();
                flushed?;
                if let Some(endpoint) = &session.endpoint {
                    session.watch_send(endpoint.send(session.wire(VERDICT), tags));
                }
                Ok(())
            });
        } else if !round.has_sent_done {
            let is_idle = round.receives.is_empty() && round.actives.is_empty() && round.stream.is_empty();
            let Some(cancelled) = round.they_cancelled.as_ref().filter(|_| is_idle) else { return false };
            if waits_for(&|kind| kind != Kind::Barrier) {
                return self.pending.iter_mut().any(|(_, pending)| pending.is_ready());
            }
            assert!(cancelled.is_disjoint(&round.delivered), "a cancelled send was delivered");
            let left = |tag: &Tag| self.worker.probe(self.wire(*tag)).now();
            assert_eq!(cancelled.iter().find_map(left), None, "a cancelled send is still waiting");
            self.check_regions();
            self.round.has_sent_done = true;
            self.watch_send(self.endpoint().send(self.wire(DONE), ""));
        } else if round.is_peer_done && self.pending.is_empty() {
            self.rounds += 1;
            self.start_round();
        } else {
            return false;
        }
        true
    }

    fn check_regions(&mut self) {
        let len = if self.rng.u32(..16) == 0 { REGION } else { 4096 };
        for (region, expected) in self.regions.iter().zip(&self.our_memory.0) {
            let mut actual = vec![0; len];
            region.read(0, &mut actual).unwrap();
            assert_same(&actual, &expected[..len]);
        }
    }

    pub fn close_by_force(&mut self) {
        drop(self.endpoint.take().map(Endpoint::abort));
    }

    /// Once the peer is dead: true when every operation has ended, with an error or with the right result.
    pub fn wind_down(&mut self) -> bool {
        self.is_peer_dead = true;
        if self.endpoint.as_ref().is_some_and(|endpoint| endpoint.failure().now().is_none()) {
            return false;
        }
        self.pending.retain(|(kind, _)| *kind != Kind::WorkerFlush);
        let is_receive = |kind: &Kind| matches!(kind, Kind::Receive(_) | Kind::Barrier);
        self.pending
            .iter_mut()
            .filter(|(kind, _)| is_receive(kind))
            .for_each(|(_, pending)| pending.cancel());
        while self.collect().unwrap_or(true) {}
        let leftovers = Selector::masked(self.wire(Tag(0)), TagMask(!0 << 32));
        while self.worker.claim(leftovers).now().is_some() {}
        while self.worker.next_am(AmId(self.terms.number)).now().is_some() {}
        self.pending.is_empty()
    }

    /// What it is waiting for.
    pub fn describe(&self) -> String {
        let kinds: Vec<_> = self.pending.iter().map(|(kind, _)| kind).collect();
        let (number, rounds, actives) = (self.terms.number, self.rounds, self.round.actives.len());
        format!("session {number}, round {rounds}: {actives} active messages and {kinds:?}")
    }
}

fn narrow(atomic: Atomic<u64>) -> Atomic<u32> {
    match atomic {
        Atomic::Add(x) => Atomic::Add(x as u32),
        Atomic::And(x) => Atomic::And(x as u32),
        Atomic::Or(x) => Atomic::Or(x as u32),
        Atomic::Xor(x) => Atomic::Xor(x as u32),
        Atomic::Swap(x) => Atomic::Swap(x as u32),
        Atomic::CompareSwap { expected, new } => {
            Atomic::CompareSwap { expected: expected as u32, new: new as u32 }
        }
        other => panic!("no plan has {other:?}"),
    }
}
