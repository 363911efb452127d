//! One side of a conversation: it carries out plans in random order, and checks each result against the model.
//!
//! A round has two barriers. With the first, a side says which of its sends were cancelled; with the second,
//! that it has received all else and checked its regions. Between rounds, both may replace their endpoints.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use rucx_ucp::op::{self, Operation};
use rucx_ucp::{
    Access, Address, AmId, AmOptions, Atomic, Endpoint, Envelope, Error, Failed, Region, RemoteKey, Request,
    Result, Selector, Status, Tag, TagMask, Word, Worker,
};

use super::layout::{Layout, in_any_layout};
use super::plan::{Active, OWN_TAGS, Place, Plan, REGION, Receive, Send, Shadow};
use crate::support::{assert_same, deadline, finish, progress_until};

const VERDICT: Tag = Tag(1 << 20);
const DONE: Tag = Tag(2 << 20);
/// Says that the sender has closed by force, and in answer, that the receives have been checked.
const PARTING: Tag = Tag(3 << 20);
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
    pub peer: Address,
}

impl Terms {
    fn wire(&self, tag: Tag) -> Tag {
        Tag(u64::from(self.number) << 32 | tag.0)
    }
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
    parting: Request<op::Receive<Vec<u8>>>,
    /// Every receive is being cancelled.
    is_ending: bool,
    pub rounds: u64,
    pub operations: u64,
}

#[derive(Default)]
struct Round {
    sends: VecDeque<Send>,
    receives: VecDeque<Receive>,
    /// The posted receives that may be dropped and posted again, since no other can take their messages.
    droppable: BTreeMap<Tag, Receive>,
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
            parting: endpoint.worker().recv(terms.wire(PARTING), Vec::new()),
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
            is_ending: false,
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
        self.terms.wire(tag)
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

    /// The same, but some requests are dropped. The round's flush and the peer's checks then answer for them.
    fn watch_or_drop<O, T, E>(&mut self, request: Request<O>)
    where
        O: Operation<Output = Result<T, E>> + 'static,
        E: Into<Error>,
    {
        match self.rng.u32(..6) {
            0 => self.operations += 1,
            _ => self.watch_send(request),
        }
    }

    /// Both sides do so before the same rounds, so that their endpoints go on facing each other.
    fn replace_endpoint(&mut self) {
        let [ours, theirs] = self.terms.seeds;
        if Rng::with_seed(ours.wrapping_add(theirs).wrapping_add(self.rounds)).bool() {
            return;
        }
        let connect = |session: &Session| session.worker.connect(&session.terms.peer).unwrap();
        // Otherwise the one that is closed is the last to this peer.
        let early = self.rng.bool().then(|| connect(self));
        let close = if self.rng.bool() { Endpoint::close } else { Endpoint::abort };
        let closing = close(self.endpoint.take().unwrap());
        self.watch_or_drop(closing);
        self.endpoint = Some(early.unwrap_or_else(|| connect(self)));
    }

    fn start_round(&mut self) {
        let [ours, theirs] =
            self.terms.seeds.map(|seed| Plan::new(seed ^ self.rounds << 40, &self.terms.sizes));
        self.round = Round { sends: ours.sends.into(), receives: theirs.receives.into(), ..Round::default() };
        for send in &theirs.sends {
            self.our_memory.apply(send);
            match send {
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
        Ok(is_busy | self.drop_a_receive() | self.pass_barriers())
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
                    if !may_cancel {
                        self.watch_or_drop(request);
                        return true;
                    }
                    self.watch(Kind::CancellableSend, request, move |session, sent| match sent {
                        Err(failed) if failed.error.status() == Status::Canceled => {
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
                    self.watch_or_drop(self.endpoint().send_am_with(id, &header.bytes(), body, options));
                })
            }
            Send::Stream(content) => {
                in_any_layout!(self.rng, content.bytes(), |data| self
                    .watch_or_drop(self.endpoint().stream_send(data)))
            }
            Send::Put(Place { region, offset }, content) => {
                in_any_layout!(self.rng, content.bytes(), |data| {
                    self.watch_or_drop(self.endpoint().put(&self.keys[region], offset, data))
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
            // It also reports what other sessions have lost with their peers, and what errands had refused.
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
            return self.watch_or_drop(self.endpoint().post_atomic(key, place.offset, atomic));
        }
        self.watch(Kind::Send, self.endpoint().fetch_atomic(key, place.offset, atomic), move |_, old| {
            old.map(|old| assert_eq!(old.into().to_le_bytes()[..expected.len()], expected))
        });
    }

    fn receive(&mut self) -> bool {
        let Some(&receive) = self.round.receives.front() else { return false };
        let selector = Selector::masked(self.wire(receive.tag), receive.mask);
        let claimed = if self.rng.u32(..4) == 0 { self.worker.claim(selector).now() } else { None };
        if receive.tag.0 >= OWN_TAGS && claimed.is_none() && receive.room >= receive.gets.1.len {
            self.round.droppable.insert(receive.tag, receive);
        }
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
        let is_its_own = |got: Envelope| (got.tag, got.length) == (self.wire(tag), content.len);
        assert!(envelope.is_none_or(is_its_own), "{receive:?} got {envelope:?}");
        self.round.droppable.remove(&tag);
        let buffer = match got {
            Ok((_, buffer)) if content.len <= receive.room => buffer,
            Err(Failed { truncated: Some(_), buffer, .. }) if content.len > receive.room => buffer,
            Ok(_) | Err(Failed { truncated: Some(_), .. }) => {
                panic!("{receive:?} was wrong about truncation")
            }
            Err(Failed { error, buffer, .. })
                if error.status() == Status::Canceled && (tag.0 >= OWN_TAGS || self.is_ending) =>
            {
                // Only a forced close of the sender's can cancel a receive that has begun.
                if buffer.bytes() != vec![UNWRITTEN; receive.room] {
                    return Err(error.context("a cancelled receive was written to"));
                }
                if !self.round.they_cancelled.as_ref().is_some_and(|tags| tags.contains(&tag)) {
                    self.round.receives.push_back(receive);
                }
                return Ok(());
            }
            Err(failed) => return Err(failed.error),
        };
        let mut expected = content.bytes();
        expected.resize(receive.room, UNWRITTEN);
        assert_same(&buffer.bytes(), &expected);
        self.round.delivered.insert(tag);
        Ok(())
    }

    /// Whether or not it has matched, the receive that is posted in its place must get its message.
    fn drop_a_receive(&mut self) -> bool {
        let chosen = self.rng.choice(self.round.droppable.keys().copied()).filter(|_| self.rng.u32(..8) == 0);
        let Some(tag) = chosen else { return false };
        self.pending.retain(|(kind, _)| *kind != Kind::Receive(tag));
        self.round.receives.extend(self.round.droppable.remove(&tag));
        true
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
            self.replace_endpoint();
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

    /// Closes by force, and if it `waits`, returns once the peer has checked what that did to its receives.
    pub fn close_by_force(&mut self, waits: bool) {
        drop(self.endpoint.take().map(Endpoint::abort));
        if waits {
            self.say_parting();
            assert!(self.parting.ready_by(deadline()), "the peer never parted: {}", self.describe());
        }
    }

    fn say_parting(&self) {
        finish(self.worker.connect(&self.terms.peer).unwrap().send(self.wire(PARTING), "")).unwrap();
    }

    pub fn has_peer_closed(&mut self) -> bool {
        self.parting.is_ready()
    }

    /// After the peer's forced close, each receive of the round gets its own message, fails, or matches nothing.
    pub fn outlast_forced_close(&mut self) {
        assert!(self.parting.ready_by(deadline()), "the peer never parted: {}", self.describe());
        while self.receive() {}
        self.cancel_receives();
        progress_until(&[&self.worker.clone()], || {
            let _ = self.collect();
            self.pending.iter().all(|(kind, _)| !matches!(kind, Kind::Receive(_))).then_some(())
        });
        self.say_parting();
    }

    /// The newest first, so that none can get a message that was meant for an older one.
    fn cancel_receives(&mut self) {
        self.is_ending = true;
        let receives =
            self.pending.iter_mut().filter(|(kind, _)| matches!(kind, Kind::Receive(_) | Kind::Barrier));
        receives.rev().for_each(|(_, pending)| pending.cancel());
    }

    /// Once the peer is dead: true when every operation has ended, with an error or with the right result.
    pub fn wind_down(&mut self) -> bool {
        if self.endpoint.as_ref().is_some_and(|endpoint| endpoint.failure().now().is_none()) {
            return false;
        }
        self.pending.retain(|(kind, _)| *kind != Kind::WorkerFlush);
        self.cancel_receives();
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
