//! One thread's side of a test: its worker, and the loops that are timed.

use std::rc::Rc;

use rucx_ucp::{Address, Atomic, Mode, RemoteKey, Tag, Worker};
use rucx_ucs::{Result, Status};
use serde::{Deserialize, Serialize};

use super::pipeline::{Link, Receiver, Sender};
use super::plan::{Pattern, Plan, Test};
use super::samples::{Samples, Stopwatch};
use super::{payload, receivers, senders};
use crate::region::AnyRegion;

/// Carries the length of the next round, 0 for none, and the responder's answers.
const ROUND: Tag = Tag(2);

/// What one runner must know of another.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerInfo {
    address: Vec<u8>,
    key: Option<Vec<u8>>,
}

/// How a test's data really travelled.
#[derive(Clone, Default, Serialize)]
pub struct Route {
    pub protocol: String,
    pub transports: Vec<String>,
}

/// A runner that has not met its counterpart yet.
pub struct Unpaired<M: Mode> {
    worker: Worker<M>,
    region: Option<Rc<AnyRegion>>,
}

impl<M: Mode> Unpaired<M> {
    pub fn new(worker: Worker<M>, plan: &Plan) -> Result<Self> {
        let mut region = None;
        if plan.test.needs_region() {
            let memory = AnyRegion::allocate(&worker.context(), plan.receive_memory, plan.size())?;
            if plan.test == Test::UcpGet {
                memory.write(0, &payload::message(plan.size())?)?;
            }
            region = Some(Rc::new(memory));
        }
        Ok(Unpaired { worker, region })
    }

    pub fn peer_info(&self) -> PeerInfo {
        let key = self.region.as_ref().map(|region| region.packed_key());
        PeerInfo { address: self.worker.address().to_bytes(), key }
    }

    pub fn pair(self, plan: Plan, other: &PeerInfo) -> Result<Runner<M>> {
        let endpoint = self.worker.connect(&Address::from_bytes(&other.address)?)?;
        let link = Rc::new(Link { endpoint, waiting: plan.method.waiting });
        let key =
            other.key.as_deref().filter(|_| plan.test.needs_region()).map(RemoteKey::unpack).transpose()?;
        Ok(Runner {
            sender: senders::sender(&link, &plan, key.clone())?,
            receiver: receivers::receiver(&link, &plan, self.region)?,
            is_alone: other.address == self.worker.address().to_bytes(),
            iterations: 0,
            link,
            plan,
            key,
        })
    }
}

pub struct Runner<M: Mode> {
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
    link: Rc<Link<M>>,
    plan: Plan,
    key: Option<RemoteKey>,
    /// It is its own counterpart.
    is_alone: bool,
    iterations: u64,
}

impl<M: Mode> Runner<M> {
    /// Runs and times `count` iterations.
    pub fn lead(&mut self, count: u64) -> Result<Samples> {
        let pattern = self.plan.test.pattern();
        let is_answered = !self.is_alone && pattern != Pattern::OneSided;
        if is_answered {
            self.tell(count)?;
            self.hear()?;
        }
        self.iterations += count;
        let mut stopwatch = Stopwatch::start();
        if is_answered && pattern == Pattern::PingPong {
            self.sender.send()?;
            for remaining in (1..=count).rev() {
                self.receiver.receive(remaining)?;
                if remaining > 1 {
                    self.sender.send()?;
                }
                // With the next message on its way, reading the clock delays nothing.
                stopwatch.lap(2);
            }
            self.sender.drain()?;
            return Ok(stopwatch.stop());
        }

        // The clock costs as much as a small message, so it is read once for several.
        let lap = ((64 << 10) / self.plan.size().max(1)).clamp(1, self.plan.window.min(64)) as u64;
        let receives = self.is_alone && pattern != Pattern::OneSided;
        let mut remaining = count;
        while remaining > 0 {
            let messages = lap.min(remaining);
            for _ in 0..messages {
                self.sender.send()?;
                if receives {
                    self.receiver.receive(remaining)?;
                }
                remaining -= 1;
            }
            if remaining == 0 {
                // A message counts only once it has arrived.
                self.sender.drain()?;
                if is_answered { self.hear().map(drop)? } else { self.flush()? }
            }
            stopwatch.lap(messages);
        }
        Ok(stopwatch.stop())
    }

    /// Ends the leader's part, and checks what it moved.
    pub fn conclude(&mut self) -> Result<Route> {
        self.flush()?;
        let route = self.route()?;
        self.sender.check()?;
        match (self.plan.test.pattern(), &self.key) {
            (Pattern::OneSided, Some(key)) => self.check_target(key)?,
            (Pattern::OneWay, _) if !self.is_alone => {}
            _ => self.receiver.check()?,
        }
        if !self.is_alone {
            self.tell(0)?;
        }
        Ok(route)
    }

    /// Plays the other part in each of the leader's rounds, and checks what arrived.
    pub fn follow(&mut self) -> Result<()> {
        let answers = self.plan.test.pattern() == Pattern::PingPong;
        while let count @ 1.. = self.hear()? {
            self.iterations += count;
            self.tell(count)?;
            for remaining in (1..=count).rev() {
                self.receiver.receive(remaining)?;
                if answers {
                    self.sender.send()?;
                }
            }
            if answers { self.sender.drain()? } else { self.tell(count)? }
        }
        if self.iterations > 0 { self.receiver.check() } else { Ok(()) }
    }

    fn tell(&self, count: u64) -> Result<()> {
        self.link.finish(self.link.endpoint.send(ROUND, count.to_le_bytes().to_vec()))??;
        Ok(())
    }

    fn hear(&self) -> Result<u64> {
        let request = self.link.endpoint.worker().recv(ROUND, Box::new([0u8; 8]));
        Ok(u64::from_le_bytes(*self.link.finish(request)??.1))
    }

    fn flush(&self) -> Result<()> {
        self.link.finish(self.link.endpoint.flush())?
    }

    fn check_target(&self, key: &RemoteKey) -> Result<()> {
        let endpoint = &self.link.endpoint;
        if !self.plan.test.is_atomic() {
            return payload::check(&endpoint.get(key, 0, vec![0u8; self.plan.size()]).wait()?);
        }
        let expected =
            if matches!(self.plan.test, Test::UcpAdd | Test::UcpFadd) { self.iterations } else { 1 };
        let (found, expected) = match self.plan.size() {
            4 => (endpoint.fetch_atomic(key, 0, Atomic::Add(0u32)).wait()?.into(), expected & 0xffff_ffff),
            _ => (endpoint.fetch_atomic(key, 0, Atomic::Add(0u64)).wait()?, expected),
        };
        if found == expected {
            return Ok(());
        }
        Err(Status::Io.because(format!("the atomics left {found} in their word, not {expected}")))
    }

    /// By the endpoint's own counters, in which the test's data outweighs the messages that start each round.
    fn route(&self) -> Result<Route> {
        let info = self.link.endpoint.info()?;
        let busiest = info.traffic.iter().max_by_key(|traffic| (traffic.bytes, traffic.messages));
        Ok(Route {
            protocol: busiest.map(|traffic| traffic.protocol.to_string()).unwrap_or_default(),
            transports: info.lanes.iter().map(|lane| format!("{}/{}", lane.transport, lane.device)).collect(),
        })
    }
}
