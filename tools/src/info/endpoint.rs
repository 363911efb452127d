//! `rucx info -e`: connects to a real peer, and shows the endpoint's own protocol tables.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use rucx_ucp::select::{Candidate, Operation, SelectKey, Table};
use rucx_ucp::{Address, Context, Endpoint, Worker};
use rucx_ucs::config::Size;
use rucx_ucs::{Result, Status};
use serde::{Deserialize, Serialize};

use super::objects;
use crate::chart::{Curve, Panel};
use crate::partner::{self, Partner};

/// How long a listening peer waits for the process that started it.
const PATIENCE: Duration = Duration::from_secs(30);
/// The chart reaches at least this far.
const LARGEST_DRAWN: u64 = 16 << 20;
const POINTS_PER_DOUBLING: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// The same worker
    #[value(name = "self")]
    #[serde(rename = "self")]
    Own,
    /// Another process on this host
    Intra,
    /// Another process, reached by the network transports alone
    Inter,
}

/// The letters of `ucx_info -u`.
#[derive(Clone)]
pub struct Features(String);

impl std::str::FromStr for Features {
    type Err = &'static str;

    /// The last four choose no operation, and are there for UCX's scripts.
    fn from_str(letters: &str) -> Result<Features, &'static str> {
        let is_valid = letters.chars().all(|letter| "tmsraxdwe".contains(letter));
        is_valid.then(|| Features(letters.to_owned())).ok_or("expected some of the letters t, m, s, r and a")
    }
}

impl Features {
    fn include(&self, operation: Operation) -> bool {
        let letters: &[char] = match operation {
            Operation::Tag => &['t'],
            Operation::ActiveMessage => &['m'],
            Operation::Fetch => &['t', 'm'],
            Operation::Stream => &['s'],
            Operation::PutGet => &['r'],
            Operation::Atomic => &['a'],
        };
        self.0.contains(letters)
    }
}

/// How the peer says that it can be reached.
#[derive(Serialize, Deserialize)]
enum PeerAddress {
    Worker(Vec<u8>),
    Listener(SocketAddr),
    Failed(String),
}

#[derive(Serialize)]
pub struct Protocols {
    peer: Placement,
    lanes: Vec<String>,
    tables: Vec<Table>,
}

impl Protocols {
    pub fn query(context: &Context, peer: &super::Peer) -> Result<Protocols> {
        let worker = context.worker()?;
        let (endpoint, _partner) = if peer.placement == Placement::Own && peer.listener.is_none() {
            (worker.connect(worker.address())?, None)
        } else {
            let mut partner = Partner::start(&["info", "--partner"])?;
            (connect(&worker, &mut partner, peer.listener)?, Some(partner))
        };
        endpoint.wait_connected()?;
        let mut tables = endpoint.protocols()?;
        tables.retain(|table| peer.features.as_ref().is_none_or(|wanted| wanted.include(table.key.op)));
        let lanes = objects::names(&endpoint.info()?.lanes);
        endpoint.close().wait()?;
        Ok(Protocols { peer: peer.placement, lanes, tables })
    }

    /// A panel for each table that is not a repeat: every usable protocol, and where the choice changes.
    pub fn panels(&self) -> Vec<Panel> {
        let distinct = self.tables.iter().filter(|table| self.earlier_like(table).is_none());
        distinct.map(panel).collect()
    }

    fn earlier_like(&self, table: &Table) -> Option<SelectKey> {
        let first = self.tables.iter().find(|other| other.candidates == table.candidates)?;
        Some(first.key).filter(|&key| key != table.key)
    }
}

impl fmt::Display for Protocols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "#\n# Lanes: {}\n#", self.lanes.join(", "))?;
        for table in &self.tables {
            match self.earlier_like(table) {
                Some(earlier) => writeln!(f, "# {}: the same as {earlier}", table.key)?,
                None => table.to_string().lines().try_for_each(|line| writeln!(f, "# {line}"))?,
            }
        }
        Ok(())
    }
}

fn connect(worker: &Worker, partner: &mut Partner, listener: Option<IpAddr>) -> Result<Endpoint> {
    partner.send(&listener)?;
    match partner.messages()?.next().ok_or_else(partner::protocol_error)?? {
        PeerAddress::Worker(address) => worker.connect(&Address::from_bytes(&address)?),
        PeerAddress::Listener(address) => worker.dial(address),
        PeerAddress::Failed(cause) => Err(Status::Unreachable.because(cause)),
    }
}

/// Lets the process that started this one connect, and stays until it hangs up.
pub fn be_peer(context: &Context) -> Result<()> {
    let mut parent = Partner::parent()?;
    let mut messages = parent.messages::<Option<IpAddr>>()?;
    let worker = context.worker()?;
    let at = messages.next().transpose()?.flatten();
    let listener = match at.map(|ip| worker.listen(SocketAddr::new(ip, 0))).transpose() {
        Ok(listener) => listener,
        Err(error) => return parent.send(&PeerAddress::Failed(error.to_string())),
    };
    parent.send(&match &listener {
        Some(listener) => PeerAddress::Listener(listener.local_address()),
        None => PeerAddress::Worker(worker.address().to_bytes()),
    })?;
    let request = listener.as_ref().and_then(|it| it.next_request().wait_until(Instant::now() + PATIENCE));
    let _accepted = request.map(|request| worker.accept(request)).transpose()?;
    // The library's own thread answers meanwhile.
    messages.next();
    Ok(())
}

fn panel(table: &Table) -> Panel {
    let changes = || table.ranges.iter().skip(1);
    let largest = changes().map(|range| range.first.saturating_mul(4)).fold(LARGEST_DRAWN, u64::max);
    let curve = |candidate: &Candidate| {
        let (cost, ends) = (candidate.cost?, [candidate.first.max(1), candidate.last.min(largest)]);
        let steps = 0..=largest.ilog2() * POINTS_PER_DOUBLING;
        let steps = steps.map(|step| (f64::from(step) / f64::from(POINTS_PER_DOUBLING)).exp2() as u64);
        let sizes = [ends[0]].into_iter().chain(steps.filter(|&size| ends[0] < size && size < ends[1]));
        Some(Curve {
            name: format!("{} on {}", candidate.protocol, candidate.transport),
            points: sizes.chain([ends[1]]).map(|size| (size as f64, cost.at(size).as_micros())).collect(),
        })
    };
    let marks = changes().map(|range| {
        let point = (range.first as f64, range.cost.at(range.first).as_micros());
        (point, format!("{} from {}", range.protocol, Size(range.first)))
    });
    Panel {
        title: table.key.to_string(),
        unit: "estimated microseconds",
        curves: table.candidates.iter().filter_map(curve).collect(),
        marks: marks.collect(),
    }
}
