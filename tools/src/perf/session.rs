//! Sets tests up with the other side, and directs this side's threads.
//!
//! The threads and the other side report to one queue, so a failure anywhere ends the wait for anything.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use rucx_ucp::{Context, Mode, Multi, Serialized, Single};
use rucx_ucs::{Error, Result, Status};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::plan::{Pattern, Plan, Threading};
use super::runner::{PeerInfo, Route, Unpaired};
use super::samples::Samples;
use crate::partner::{self, Partner};

/// Changes with the messages below, and with what a [`Plan`] means.
const VERSION: u32 = 3;

#[derive(Serialize, Deserialize)]
enum Message {
    Start { version: u32, plan: Plan, peer_infos: Vec<PeerInfo> },
    Ready(Vec<PeerInfo>),
    Stop,
    Stopped,
    Failed(String),
}

enum Order {
    Pair(PeerInfo),
    Round(u64),
    Conclude,
}

enum Event {
    Introduced(usize, PeerInfo),
    Ran(Samples),
    Concluded(Route),
    Received(Message),
    HungUp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Leader,
    Follower,
}

/// This side of a series of tests.
pub struct Session {
    /// `None` when each worker sends to itself.
    partner: Option<Partner>,
    context: Context,
    cpus: Vec<usize>,
    reports: Sender<Result<Event>>,
    events: Receiver<Result<Event>>,
    /// The threads of the present test. Each keeps its worker until its orders end.
    threads: Vec<(Sender<Order>, JoinHandle<()>)>,
}

impl Session {
    pub fn new(context: Context, partner: Option<Partner>, cpus: &[usize]) -> Result<Session> {
        let (reports, events) = mpsc::channel();
        if let Some(partner) = &partner {
            let (messages, reports) = (partner.messages()?, reports.clone());
            spawn(move || {
                let mut events =
                    messages.map(|message| message.map(Event::Received)).chain([Ok(Event::HungUp)]);
                let _ = events.try_for_each(|event| reports.send(event).map_err(drop));
            })?;
        }
        Ok(Session { partner, context, cpus: cpus.to_vec(), reports, events, threads: Vec::new() })
    }

    /// Starts a test on both sides.
    pub fn start(&mut self, plan: &Plan) -> Result<()> {
        let mut peer_infos = self.start_threads(plan, Role::Leader)?;
        if let Some(partner) = &mut self.partner {
            partner.send(&Message::Start { version: VERSION, plan: plan.clone(), peer_infos })?;
            let Event::Received(Message::Ready(theirs)) = self.next()? else {
                return Err(partner::protocol_error());
            };
            peer_infos = theirs;
        }
        self.pair(peer_infos)
    }

    /// Runs `count` iterations on each thread.
    pub fn round(&mut self, count: u64) -> Result<Samples> {
        self.order(|| Order::Round(count));
        let mut all = Samples::default();
        for _ in &self.threads {
            let Event::Ran(samples) = self.next()? else { return Err(partner::protocol_error()) };
            all.add(&samples);
        }
        Ok(all)
    }

    /// Ends the test, once both sides have checked its data.
    pub fn conclude(&mut self) -> Result<Route> {
        self.order(|| Order::Conclude);
        let mut route = Route::default();
        for _ in &self.threads {
            let Event::Concluded(taken) = self.next()? else { return Err(partner::protocol_error()) };
            route = taken;
        }
        if let Some(partner) = &mut self.partner {
            partner.send(&Message::Stop)?;
            let Event::Received(Message::Stopped) = self.next()? else {
                return Err(partner::protocol_error());
            };
        }
        self.dismiss();
        Ok(route)
    }

    /// Follows the other side through its tests, until it leaves.
    pub fn serve(&mut self) -> Result<()> {
        loop {
            match self.events.recv() {
                Ok(Ok(Event::HungUp)) => return Ok(()),
                Ok(Ok(Event::Received(Message::Start { version: VERSION, plan, peer_infos }))) => {
                    self.follow(&plan, peer_infos)?
                }
                Ok(Ok(Event::Received(Message::Failed(cause)))) => return Err(failed_there(&cause)),
                Ok(Err(error)) => return Err(error),
                _ => return Err(partner::protocol_error()),
            }
        }
    }

    /// Tells the other side why this one is leaving, if it still listens.
    pub fn give_up(&mut self, error: &Error) {
        let _ = self.tell(&Message::Failed(error.to_string()));
    }

    fn follow(&mut self, plan: &Plan, peer_infos: Vec<PeerInfo>) -> Result<()> {
        let ours = self.start_threads(plan, Role::Follower)?;
        self.pair(peer_infos)?;
        self.tell(&Message::Ready(ours))?;
        for _ in 0..=self.threads.len() {
            match self.next()? {
                Event::Received(Message::Stop) => self.order(|| Order::Conclude),
                Event::Concluded(_) => {}
                _ => return Err(partner::protocol_error()),
            }
        }
        self.tell(&Message::Stopped)?;
        self.dismiss();
        Ok(())
    }

    fn start_threads(&mut self, plan: &Plan, role: Role) -> Result<Vec<PeerInfo>> {
        plan.check()?;
        for index in 0..plan.method.threads {
            let (sender, orders) = mpsc::channel();
            let cpu = self.cpus.iter().cycle().nth(index).copied();
            let (context, reports) = (self.context.clone(), self.reports.clone());
            let thread = Thread { index, role, cpu, context, plan: plan.clone(), orders, reports };
            self.threads.push((sender, spawn(move || thread.run())?));
        }
        let mut peer_infos = vec![None; self.threads.len()];
        for _ in &self.threads {
            let Event::Introduced(index, peer_info) = self.next()? else {
                return Err(partner::protocol_error());
            };
            peer_infos[index] = Some(peer_info);
        }
        Ok(peer_infos.into_iter().flatten().collect())
    }

    fn pair(&self, peer_infos: Vec<PeerInfo>) -> Result<()> {
        if peer_infos.len() != self.threads.len() {
            return Err(partner::protocol_error());
        }
        for ((orders, _), peer_info) in self.threads.iter().zip(peer_infos) {
            let _ = orders.send(Order::Pair(peer_info));
        }
        Ok(())
    }

    /// A thread that takes no more orders has reported why.
    fn order(&self, order: impl Fn() -> Order) {
        self.threads.iter().for_each(|(orders, _)| drop(orders.send(order())));
    }

    fn dismiss(&mut self) {
        let threads: Vec<_> = self.threads.drain(..).map(|(_, thread)| thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }

    fn tell(&mut self, message: &Message) -> Result<()> {
        self.partner.as_mut().map_or(Ok(()), |partner| partner.send(message))
    }

    fn next(&self) -> Result<Event> {
        match self.events.recv().unwrap_or(Ok(Event::HungUp))? {
            Event::HungUp => {
                Err(Status::ConnectionReset.because("the other side left in the middle of a test"))
            }
            Event::Received(Message::Failed(cause)) => Err(failed_there(&cause)),
            event => Ok(event),
        }
    }
}

fn failed_there(cause: &str) -> Error {
    let cause = cause.replace(char::is_control, " ");
    Status::ConnectionReset.because(format!("the other side failed: {cause}"))
}

fn spawn(body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().spawn(body).map_err(|error| Error::os("start a thread", error))
}

struct Thread {
    index: usize,
    role: Role,
    cpu: Option<usize>,
    context: Context,
    plan: Plan,
    orders: Receiver<Order>,
    reports: Sender<Result<Event>>,
}

impl Thread {
    fn run(self) {
        let ended = match self.plan.method.threading {
            Threading::Single => self.obey(Single),
            Threading::Serialized => self.obey(Serialized),
            Threading::Multi => self.obey(Multi),
        };
        if let Err(error) = ended {
            let _ = self.reports.send(Err(error));
        }
    }

    fn obey<M: Mode>(&self, mode: M) -> Result<()> {
        let worker = self.context.worker_with(mode, &format!("perf{}", self.index))?;
        // After the worker is made, so that the library's own thread does not inherit the one CPU.
        self.cpu.map_or(Ok(()), pin)?;
        let unpaired = Unpaired::new(worker, &self.plan)?;
        self.report(Event::Introduced(self.index, unpaired.peer_info()));
        let Ok(Order::Pair(peer_info)) = self.orders.recv() else { return Ok(()) };
        let mut runner = unpaired.pair(self.plan.clone(), &peer_info)?;

        if self.role == Role::Leader {
            while let Ok(Order::Round(count)) = self.orders.recv() {
                self.report(Event::Ran(runner.lead(count)?));
            }
            self.report(Event::Concluded(runner.conclude()?));
        } else {
            if self.plan.method.idle_responder && self.plan.test.pattern() == Pattern::OneSided {
                let _ = self.orders.recv();
            }
            runner.follow()?;
            self.report(Event::Concluded(Route::default()));
        }
        self.orders.iter().for_each(drop);
        Ok(())
    }

    fn report(&self, event: Event) {
        let _ = self.reports.send(Ok(event));
    }
}

fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set)
        .map_err(|_| Status::InvalidParam.because(format!("-c: this process may not run on CPU {cpu}")))
}
