//! What a store knows and answers, apart from its sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Result, Status};
use serde::Serialize;

use super::collective::Collective;
use super::values::Values;
use super::wire::{CallId, Caller, Contribution, Party, Request, Subject, encode, encode_reply};
use crate::ids::SpaceId;
use crate::{Number, Rank, limits};

/// Shared, since an allgather gives every rank the same one.
pub(super) type Body = Arc<Vec<u8>>;

struct Reader {
    caller: Caller,
    key: String,
    patience: Duration,
    deadline: Instant,
}

#[derive(Default)]
struct Membership {
    strides: [usize; 2],
    cards: BTreeMap<Rank, Vec<u8>>,
}

#[derive(Default)]
pub(super) struct State {
    /// What is to be sent, in order.
    pub outbox: Vec<(Caller, Body)>,
    size: usize,
    present: BTreeSet<Rank>,
    lost: BTreeSet<Rank>,
    values: Values,
    readers: Vec<Reader>,
    watches: BTreeMap<Caller, Subject>,
    collectives: BTreeMap<Party, Collective>,
    numbers: BTreeMap<Number, Rank>,
    spaces: BTreeMap<SpaceId, Membership>,
    exit: Option<(Rank, i32)>,
}

impl State {
    /// Gives a newcomer its rank. The first one sets the size of the world.
    pub fn admit(&mut self, wanted: Option<Rank>, size: usize) -> Result<Rank> {
        limits::check_place(wanted, size)?;
        if self.present.is_empty() {
            (self.size, self.lost, self.exit) = (size, BTreeSet::new(), None);
        } else if size != self.size {
            let cause = format!("the group has {} ranks, and not {size}", self.size);
            return Err(Status::InvalidParam.because(cause));
        }
        let free = || (0..size as u32).map(Rank).find(|rank| !self.present.contains(rank));
        let full = || Status::ExceedsLimit.because(format!("all {size} ranks are taken"));
        let rank = wanted.or_else(free).ok_or_else(full)?;
        if !self.present.insert(rank) {
            return Err(Status::AlreadyExists.because(format!("rank {} is taken", rank.0)));
        }
        self.lost.remove(&rank);
        Ok(rank)
    }

    /// Lets go of all that a rank held. Its watchers hear of it last, when the pools already have.
    pub fn dismiss(&mut self, rank: Rank) {
        self.present.remove(&rank);
        self.lost.insert(rank);
        self.readers.retain(|reader| reader.caller.rank != rank);
        self.watches.retain(|watcher, _| watcher.rank != rank);
        self.numbers.retain(|_, holder| *holder != rank);
        Vec::from_iter(self.spaces.keys().copied()).into_iter().for_each(|space| self.withdraw(space, rank));
        self.announce(&Subject::LostRanks, &rank);
        self.end_failed_waits();
    }

    pub fn handle(&mut self, caller: Caller, request: Request) {
        match request.check().and_then(|()| self.apply(caller, request)) {
            Ok(None) => {}
            Ok(Some(reply)) => self.outbox.push((caller, reply.into())),
            Err(error) => self.outbox.push((caller, encode_reply::<()>(Err(error)).into())),
        }
    }

    /// The reply, unless it comes later.
    fn apply(&mut self, caller: Caller, request: Request) -> Result<Option<Vec<u8>>> {
        match request {
            Request::Set(key, value) => self.change(key, |values, key| values.set(key, value)),
            Request::Add(key, amount) => self.change(key, |values, key| values.add(key, amount)),
            Request::Append(key, more) => self.change(key, |values, key| values.append(key, &more)),
            Request::CompareSwap { key, expected, new } => match self.values.get(&key) {
                found if found != expected.as_deref() => now(found),
                _ => self.change(key, |values, key| values.set(key, new).map(|()| expected)),
            },
            Request::Remove(key) if self.values.get(&key).is_none() => now(false),
            Request::Remove(key) => self.change(key, |values, key| Ok(values.remove(key))),
            Request::Peek(key) => now(self.values.get(&key)),
            Request::Await(key, patience) => match self.values.get(&key) {
                Some(value) => now(value),
                None => {
                    self.check_room(caller.rank)?;
                    self.readers.push(Reader { caller, key, patience, deadline: Instant::now() + patience });
                    Ok(None)
                }
            },
            Request::Watch(call, subject) => self.watch(Caller { call, ..caller }, subject).and_then(now),
            Request::Unwatch(call) => now(self.watches.remove(&Caller { call, ..caller }).is_some()),
            Request::Gather(contribution) => self.gather(caller, contribution),
            Request::TakeNumber { limit } => {
                let free = (0..limit as u32).map(Number).find(|number| !self.numbers.contains_key(number));
                let none = || Status::NoResource.because(format!("every number below {limit} is taken"));
                let number = free.ok_or_else(none)?;
                self.numbers.insert(number, caller.rank);
                now(number)
            }
            Request::ReleaseNumber(number) if self.numbers.get(&number) == Some(&caller.rank) => {
                self.numbers.remove(&number);
                now(())
            }
            Request::ReleaseNumber(Number(number)) => {
                Err(Status::NoElem.because(format!("this rank does not hold number {number}")))
            }
            Request::Exit(status) => {
                if self.exit.is_none() {
                    self.exit = Some((caller.rank, status));
                    self.announce(&Subject::Exit, &(caller.rank, status));
                }
                now(())
            }
            Request::Enter { space, strides, info } => {
                self.enter(space, caller.rank, strides, info).and_then(now)
            }
            Request::Withdraw(space) => {
                self.withdraw(space, caller.rank);
                now(())
            }
            Request::Sync => now(()),
        }
    }

    fn change<T: Serialize>(
        &mut self,
        key: String,
        how: impl FnOnce(&mut Values, &str) -> Result<T>,
    ) -> Result<Option<Vec<u8>>> {
        let reply = how(&mut self.values, &key)?;
        let value = self.values.get(&key).map(<[u8]>::to_vec);
        if let Some(value) = &value {
            let readers = self.readers.extract_if(.., |reader| reader.key == key).map(|reader| reader.caller);
            send_all(&mut self.outbox, readers, || encode_reply(Ok(value)));
        }
        self.announce(&Subject::Key(key), &value);
        now(reply)
    }

    /// A watcher first hears of what is so already.
    fn watch(&mut self, watcher: Caller, subject: Subject) -> Result<()> {
        self.check_room(watcher.rank)?;
        let notices: Vec<_> = match &subject {
            Subject::Key(key) => self.values.get(key).map(|value| encode(&Some(value))).into_iter().collect(),
            Subject::LostRanks => self.lost.iter().map(encode).collect(),
            Subject::Exit => self.exit.iter().map(encode).collect(),
            Subject::Members(space) => {
                let cards = self.spaces.get(space).into_iter().flat_map(|membership| &membership.cards);
                cards.map(|(rank, info)| encode(&(rank, Some(info)))).collect()
            }
        };
        self.outbox.extend(notices.into_iter().map(|notice| (watcher, notice.into())));
        self.watches.insert(watcher, subject);
        Ok(())
    }

    fn announce(&mut self, subject: &Subject, notice: &impl Serialize) {
        let watchers = self.watches.iter().filter(|(_, watched)| *watched == subject);
        send_all(&mut self.outbox, watchers.map(|(&watcher, _)| watcher), || encode(notice));
    }

    fn check_room(&self, rank: Rank) -> Result<()> {
        let own = Caller { rank, call: CallId(0) }..=Caller { rank, call: CallId(u64::MAX) };
        let readers = self.readers.iter().map(|reader| reader.caller);
        let waiting = readers.chain(self.collectives.values().flat_map(Collective::callers));
        if waiting.filter(|caller| caller.rank == rank).count() + self.watches.range(own).count()
            < limits::WAITS
        {
            return Ok(());
        }
        Err(Status::ExceedsLimit.because(format!("a rank has at most {} watches and waits", limits::WAITS)))
    }

    fn gather(&mut self, caller: Caller, part: Contribution) -> Result<Option<Vec<u8>>> {
        self.check_room(caller.rank)?;
        let party = part.party.clone();
        let mut collective = self.collectives.remove(&party).unwrap_or_else(|| Collective::new(&part));
        let outcome = collective.admit(caller, part).transpose();
        let Some(outcome) = outcome.or_else(|| collective.hopeless(&self.lost).map(Err)) else {
            self.collectives.insert(party, collective);
            return Ok(None);
        };
        let callers = collective.callers().filter(|other| *other != caller).chain([caller]);
        send_all(&mut self.outbox, callers, || encode_reply(outcome));
        Ok(None)
    }

    fn enter(&mut self, space: SpaceId, rank: Rank, strides: [usize; 2], info: Vec<u8>) -> Result<()> {
        let membership = self.spaces.entry(space).or_default();
        if !membership.cards.is_empty() && membership.strides != strides {
            let [[host, device], [our_host, our_device]] = [membership.strides, strides];
            return Err(Status::InvalidParam.because(format!(
                "the members of {space} have strides of {host} bytes for the host and {device} for the device, \
                 and not {our_host} and {our_device}"
            )));
        }
        membership.strides = strides;
        membership.cards.insert(rank, info.clone());
        self.announce(&Subject::Members(space), &(rank, Some(info)));
        Ok(())
    }

    fn withdraw(&mut self, space: SpaceId, rank: Rank) {
        if self.spaces.get_mut(&space).and_then(|membership| membership.cards.remove(&rank)).is_some() {
            self.announce(&Subject::Members(space), &(rank, None::<Vec<u8>>));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let readers = self.readers.iter().map(|reader| reader.deadline);
        readers.chain(self.collectives.values().map(|collective| collective.deadline)).min()
    }

    /// A collective fails for all who are in it at once, so that they agree that it has not happened.
    pub fn end_failed_waits(&mut self) {
        let now = Instant::now();
        for Reader { caller, key, patience, .. } in
            self.readers.extract_if(.., |reader| reader.deadline <= now)
        {
            let late = Status::TimedOut.because(format!("nobody set {key:?} within {patience:?}"));
            self.outbox.push((caller, encode_reply::<()>(Err(late)).into()));
        }
        self.collectives.retain(|_, collective| {
            let overdue = || (collective.deadline <= now).then(|| collective.overdue());
            let Some(failure) = collective.hopeless(&self.lost).or_else(overdue) else { return true };
            send_all(&mut self.outbox, collective.callers(), || encode_reply::<()>(Err(failure)));
            false
        });
    }
}

fn now(reply: impl Serialize) -> Result<Option<Vec<u8>>> {
    Ok(Some(encode_reply(Ok(reply))))
}

fn send_all(
    outbox: &mut Vec<(Caller, Body)>,
    to: impl Iterator<Item = Caller>,
    body: impl FnOnce() -> Vec<u8>,
) {
    let mut to = to.peekable();
    if to.peek().is_some() {
        let body = Body::new(body());
        outbox.extend(to.map(|caller| (caller, body.clone())));
    }
}
