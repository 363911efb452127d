//! Leads the two ends through a case, and replaces them after one that went wrong.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rucx_ucp::MemoryType;
use rucx_ucs::{Error, Result, Status};

use super::Args;
use super::case::{Case, CaseNumber};
use super::protocol::{Job, Order, Report, Role, Site, VERSION};
use super::supervisor::Supervisor;
use super::verdict::{Findings, Step, Stop, Verdict};
use crate::meeting;
use crate::partner::{self, Partner};

/// How long an end's error waits for the other end to show a likelier cause.
const OTHER_END_GRACE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Client,
    Server,
}

impl End {
    fn name(self) -> &'static str {
        if self == End::Client { "the client's end" } else { "the server's end" }
    }
}

enum Far {
    Here(Supervisor),
    Server(Partner),
}

/// What an end has said, or why the connection to the server has ended.
type Received = (End, Result<Report>);

pub struct Coordinator {
    near: Supervisor,
    far: Far,
    received: Receiver<Received>,
    sites: [Site; 2],
    memory: MemoryType,
    timeout: Duration,
    /// Once this is set, no further case can run.
    pub lost_server: Option<Error>,
}

fn supervisor(end: End, sender: &Sender<Received>) -> Supervisor {
    let sender = sender.clone();
    Supervisor::new(move |report| _ = sender.send((end, Ok(report))))
}

impl Coordinator {
    pub fn new(args: &Args) -> Result<Coordinator> {
        let (sender, received) = mpsc::channel();
        let near = supervisor(End::Client, &sender);
        let (far, host) = match &args.host {
            None => (
                Far::Here(supervisor(End::Server, &sender)),
                args.source_or(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
            ),
            Some(host) => {
                let (socket, address) =
                    meeting::connect(host, args.control_port, args.is_ipv6(), "rucx matrix")?;
                (Far::Server(greet(Partner::over(socket), sender, &received, args.timeout)?), address.ip())
            }
        };
        let site =
            |source, port| Site { devices: args.devices.clone(), source, host: host.to_string(), port };
        let sites = [site(args.source, args.destination_port), site(None, args.source_port)];
        Ok(Coordinator {
            near,
            far,
            received,
            sites,
            memory: args.memory().unwrap_or_default(),
            timeout: args.timeout,
            lost_server: None,
        })
    }

    /// Runs a case. `is_alone` if the transports reach only the worker itself.
    pub fn run(
        &mut self,
        number: CaseNumber,
        case: &Case,
        transports: &str,
        is_alone: bool,
    ) -> Step<Findings> {
        let ends: &[End] = if is_alone { &[End::Client] } else { &[End::Client, End::Server] };
        for &end in ends {
            let role = match end {
                End::Client if is_alone => Role::Both,
                End::Client => Role::Client,
                End::Server => Role::Server,
            };
            let job = Job {
                number,
                case: case.clone(),
                role,
                transports: transports.into(),
                memory: self.memory,
                timeout: self.timeout,
                site: self.sites[end as usize].clone(),
            };
            self.order(end, &Order::Start(Box::new(job)));
        }
        self.follow(ends).inspect_err(|_| self.reset())
    }

    fn follow(&mut self, ends: &[End]) -> Step<Findings> {
        let peer_infos = self.collect_reports(ends, |report| {
            if let Report::PeerInfo(peer_info) = report { Some(peer_info) } else { None }
        })?;
        for (&end, peer_info) in ends.iter().zip(peer_infos.into_iter().rev()) {
            self.order(end, &Order::Connect(peer_info));
        }
        let mut findings = self
            .collect_reports(ends, |report| if let Report::Done(done) = report { done.ok() } else { None })?;
        ends.iter().for_each(|&end| self.order(end, &Order::Release));
        self.collect_reports(ends, |report| matches!(report, Report::Released).then_some(()))?;
        Ok(findings.swap_remove(0))
    }

    /// Ends both processes, and forgets what they had said.
    pub fn reset(&mut self) {
        let mut awaited = vec![End::Client, End::Server];
        awaited.iter().for_each(|&end| self.order(end, &Order::Reset));
        let deadline = Instant::now() + 2 * self.timeout;
        while !awaited.is_empty() && self.lost_server.is_none() {
            match self.receive(deadline) {
                Some((end, Report::WasReset)) => awaited.retain(|other| *other != end),
                Some(_) => {}
                None => _ = self.lost_server.get_or_insert(Status::TimedOut.because("it no longer answers")),
            }
        }
    }

    pub fn finish(mut self, has_failed: bool) {
        if let Far::Server(server) = &mut self.far {
            let _ = server.send(&Order::Finish { has_failed });
        }
    }

    fn order(&mut self, end: End, order: &Order) {
        match (end, &mut self.far) {
            (End::Client, _) => self.near.order(order),
            (End::Server, Far::Here(supervisor)) => supervisor.order(order),
            // If the server has gone, its reports end.
            (End::Server, Far::Server(server)) => _ = server.send(order),
        }
    }

    fn receive(&mut self, deadline: Instant) -> Option<(End, Report)> {
        let (end, report) =
            self.received.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?;
        let lost = |error: Error| {
            Report::Done(Err(self.lost_server.insert(error).context("lost the server").into()))
        };
        Some((end, report.unwrap_or_else(lost)))
    }

    /// Waits for the report that `pick` takes, from each end.
    fn collect_reports<T>(&mut self, ends: &[End], pick: impl Fn(Report) -> Option<T>) -> Step<Vec<T>> {
        // An end that is only waiting gives up by itself before this.
        let patience = 2 * self.timeout;
        let mut awaited: Vec<_> = ends.iter().map(|&end| (end, Instant::now() + patience)).collect();
        let mut gathered = Vec::new();
        while let Some(&(latest, deadline)) = awaited.iter().min_by_key(|(_, deadline)| *deadline) {
            let Some((end, report)) = self.receive(deadline) else {
                return Err(
                    Verdict::Error.because(format!("hung: {} was silent for {patience:?}", latest.name()))
                );
            };
            let was_awaited = awaited.extract_if(.., |(other, _)| *other == end).count() > 0;
            match report {
                Report::Alive if was_awaited => awaited.push((end, Instant::now() + patience)),
                Report::Crashed(how) => return Err(crashed(end, &how)),
                Report::Done(Err(stop)) => return Err(self.likeliest(from(end, stop))),
                report => gathered.push((
                    end as usize,
                    pick(report).filter(|_| was_awaited).ok_or_else(partner::protocol_error)?,
                )),
            }
        }
        gathered.sort_by_key(|(position, _)| *position);
        Ok(gathered.into_iter().map(|(_, value)| value).collect())
    }

    /// An error may only be the echo of the other end's crash.
    fn likeliest(&mut self, first: Stop) -> Stop {
        let deadline = Instant::now() + OTHER_END_GRACE;
        while first.verdict == Verdict::Error
            && let Some((end, report)) = self.receive(deadline)
        {
            match report {
                Report::Crashed(how) => return crashed(end, &how),
                Report::Done(Err(stop)) if stop.verdict == Verdict::BadData => return from(end, stop),
                _ => {}
            }
        }
        first
    }
}

fn crashed(end: End, how: &str) -> Stop {
    Verdict::Error.because(format!("crashed: {} ended ({})", end.name(), how.replace(char::is_control, " ")))
}

/// Says whose verdict it is. An end cannot pass a case by stopping it.
fn from(end: End, Stop { verdict, reason }: Stop) -> Stop {
    let verdict = if verdict == Verdict::Success { Verdict::Error } else { verdict };
    verdict.because(format!("{}, at {}", reason.replace(char::is_control, " "), end.name()))
}

fn greet(
    mut server: Partner,
    sender: Sender<Received>,
    received: &Receiver<Received>,
    timeout: Duration,
) -> Result<Partner> {
    let closed = Status::ConnectionReset.because("it has closed the connection");
    let mut reports = server.messages()?.chain([Err(closed)]);
    let relay = move || {
        reports.try_for_each(|report: Result<Report>| {
            let is_last = report.is_err();
            sender.send((End::Server, report)).ok().filter(|()| !is_last)
        })
    };
    thread::Builder::new().spawn(relay).map_err(|error| Error::os("start a thread", error))?;
    server.send(&Order::Hello { version: VERSION })?;
    match received.recv_timeout(timeout) {
        Ok((_, Ok(Report::Welcome))) => Ok(server),
        Ok(_) => Err(partner::protocol_error()),
        Err(_) => {
            Err(Status::TimedOut
                .because("the server does not answer: it has another client, or is not rucx's"))
        }
    }
}
