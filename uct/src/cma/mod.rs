//! The `cma` component: copies straight between two processes, by cross-memory attach.

mod vm;
mod yama;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use rucx_ucs::config::{AnySetting, Auto, Config, Setting};
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::fork::PerProcess;
use rucx_ucs::identity::{self, Pid};
use rucx_ucs::{Result, Status};
use rustix::event::{Timespec, poll};
use zerocopy::{FromBytes, IntoBytes};

use crate::api::{Cma, Component, DomainAttr, Iface, Map, MemoryDomain, Rma, Transport};
use crate::sys::control::peer_gone;
use crate::sys::{Control, Registrar, calibration, processor};
use crate::types::endpoints::Endpoints;
use crate::types::{
    Bytes, BytesMut, Endpoint, IfaceAttr, Link, Offer, Path, PeerToken, Reach, RemoteAddress, Role, Span,
};
use yama::Kinship;

static BANDWIDTH: Setting<Bandwidth> = Setting::new(
    "CMA_BW",
    "7500MBps",
    "The cost model's estimate of how fast one core copies between processes.",
);
static START: Setting<Auto<Seconds>> = Setting::new(
    "CMA_START",
    "auto",
    "The cost model's estimate of how long a copy between processes takes to start. With auto, each process measures it.",
);
static ALLOW_PTRACE: Setting<bool> = Setting::new(
    "CMA_ALLOW_PTRACE",
    "y",
    "Where Yama limits tracing to descendants, let the launcher that this process shares with a local peer, and that \
     launcher's descendants, trace this one, as CMA needs.",
);
static SETTINGS: [&dyn AnySetting; 3] = [&BANDWIDTH, &START, &ALLOW_PTRACE];

/// The least that a copy takes to start. A burst's copies share whatever more it takes.
const SYSTEM_CALL: Seconds = Seconds::nanos(700.0);
/// What it takes between two cores of an EPYC, which one process cannot time.
const START_ON_AMD: Seconds = Seconds::nanos(3300.0);

pub(crate) struct CrossMemory;

impl Component for CrossMemory {
    fn name(&self) -> &'static str {
        "cma"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["sm", "shm"]
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &SETTINGS
    }

    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        let nonce = Box::new(identity::random()?);
        let allow_ptrace = config.get(&ALLOW_PTRACE);
        let (pid, ours) = (Pid(std::process::id()), Card::new(&nonce, allow_ptrace));
        ours.confirm(pid)?;
        let bandwidth = config.get(&BANDWIDTH);
        let copy_a_word = || vm::read_words(pid, [ours.nonce_address]).map(drop);
        let start = config.get(&START).given().unwrap_or_else(|| measured_start(copy_a_word));
        let copy = Some(Path::unlimited(Cost::new(start, bandwidth)));
        let attr = IfaceAttr {
            read_peer: copy,
            write_peer: copy,
            ..IfaceAttr::new(Reach::Machine, Seconds(0.0), SYSTEM_CALL, bandwidth)
        };
        Ok(vec![Arc::new(CmaDomain { nonce, attr, allow_ptrace })])
    }
}

/// What the two system calls of a copy cost here: its own, and the look at whether the peer lives.
fn measured_start(copy_a_word: impl Fn() -> Result<()>) -> Seconds {
    static MEASURED: PerProcess<OnceLock<Seconds>> = PerProcess::new(OnceLock::new);
    let start = *MEASURED.get().get_or_init(|| {
        calibration::time_of(SYSTEM_CALL, || {
            let _ = copy_a_word();
            let _ = poll(&mut [], Some(&Timespec::default()));
        })
    });
    if processor::is_amd() { Seconds(start.0.max(START_ON_AMD.0)) } else { start }
}

struct CmaDomain {
    /// A peer reads this to learn that it may, and that it has the right process.
    nonce: Box<u64>,
    attr: IfaceAttr,
    allow_ptrace: bool,
}

impl MemoryDomain for CmaDomain {
    fn name(&self) -> &str {
        "cma"
    }

    fn query(&self) -> Result<DomainAttr> {
        Ok(DomainAttr::host())
    }

    fn iface_attr(&self) -> IfaceAttr {
        self.attr
    }

    fn open_iface(self: Arc<Self>, _: Registrar) -> Result<Transport> {
        Ok(Transport::Helper(Box::new(CmaIface { domain: self, endpoints: Endpoints::default() })))
    }
}

/// What a process offers, so that a peer can find out whether it reaches that process.
struct Card {
    nonce_address: RemoteAddress,
    nonce: u64,
    /// Where [`yama::named_flag`] lies.
    named_address: RemoteAddress,
    /// Whether it will name a tracer when a peer needs that.
    allows_ptrace: bool,
    /// Its pid and user namespaces. Naming a tracer does not help from one to another.
    namespaces: [u64; 2],
}

impl Card {
    fn new(nonce: &u64, allows_ptrace: bool) -> Card {
        let namespace = |path| fs::metadata(path).map_or(0, |namespace| namespace.ino());
        Card {
            nonce_address: Span::of(nonce.as_bytes()).address(),
            nonce: *nonce,
            named_address: RemoteAddress(yama::named_flag().as_ptr() as u64),
            allows_ptrace,
            namespaces: ["/proc/self/ns/pid", "/proc/self/ns/user"].map(namespace),
        }
    }

    fn pack(&self) -> Vec<u8> {
        let Card { nonce_address, nonce, named_address, allows_ptrace, namespaces: [pids, users] } = *self;
        [nonce_address.0, nonce, named_address.0, allows_ptrace.into(), pids, users].as_bytes().to_vec()
    }

    fn unpack(bytes: &[u8]) -> Option<Card> {
        let [nonce_at, nonce, named_at, allows, pids, users] = <[u64; 6]>::read_from_bytes(bytes).ok()?;
        let [nonce_address, named_address] = [nonce_at, named_at].map(RemoteAddress);
        Some(Card {
            nonce_address,
            nonce,
            named_address,
            allows_ptrace: allows != 0,
            namespaces: [pids, users],
        })
    }

    /// Checks that `pid` is the card's process, and can be read. Says whether rucx has named a tracer there.
    fn confirm(&self, pid: Pid) -> Result<bool> {
        match vm::read_words(pid, [self.nonce_address, self.named_address])? {
            [nonce, named] if nonce == self.nonce => Ok(named != 0),
            _ => Err(Status::Unreachable.because("the peer's pid is another process's")),
        }
    }
}

struct Process {
    pid: Pid,
    control: Arc<Control>,
    /// Set while the peer, which had yet to admit us when we connected, has not been confirmed.
    unconfirmed: Option<Card>,
}

struct CmaIface {
    domain: Arc<CmaDomain>,
    endpoints: Endpoints<Option<Process>>,
}

impl CmaIface {
    fn process(&self, ep: Endpoint) -> Result<&Process> {
        self.endpoints.get(ep).and_then(Option::as_ref).ok_or_else(|| Status::NotConnected.into())
    }

    fn card(&self) -> Card {
        Card::new(&self.domain.nonce, self.domain.allow_ptrace)
    }

    /// Confirms the peer, and admits it if Yama calls for that. False if it cannot be confirmed until it has done
    /// the same: one of the two connects first.
    fn meet(&self, pid: Pid, theirs: &Card) -> Result<bool> {
        let probe = theirs.confirm(pid);
        if !yama::is_relational() || theirs.namespaces != self.card().namespaces {
            return probe.map(|_| true);
        }
        let kinship = Kinship::with(pid);
        // If neither descent nor rucx let us in, privilege or the program's own choice did. The same most likely lets
        // the peer in here, and naming a tracer would replace that choice.
        let is_arranged = matches!(probe, Ok(false)) && !kinship.is_peer_descendant();
        if self.domain.allow_ptrace
            && !is_arranged
            && !kinship.is_peer_ancestor()
            && let Err(error) = kinship.admit_peer()
        {
            rucx_ucs::debug!("process {} may not copy to or from this one: {error}", pid.0);
        }
        match (probe, kinship.launcher()) {
            (Ok(_), _) => Ok(true),
            (Err(_), Ok(_)) if theirs.allows_ptrace => Ok(false),
            (Err(error), Ok(_)) => Err(error),
            (Err(error), Err(why)) => Err(Status::Unreachable.because(format!("{error}: {why}"))),
        }
    }

    /// The peer's pid, once it is known to be the peer's.
    fn confirmed_pid(&mut self, ep: Endpoint) -> Result<Pid> {
        let process = self.endpoints.get_mut(ep).and_then(Option::as_mut).ok_or(Status::NotConnected)?;
        if let Some(card) = &process.unconfirmed {
            card.confirm(process.pid)?;
            process.unconfirmed = None;
        }
        Ok(process.pid)
    }
}

impl Iface for CmaIface {
    fn attr(&self) -> &IfaceAttr {
        &self.domain.attr
    }

    fn bytes_held(&self) -> usize {
        0
    }

    fn offer(&mut self, _: Role, _: PeerToken, _: Option<&Control>) -> Result<(Endpoint, Offer)> {
        let bytes = self.card().pack();
        Ok((self.endpoints.insert(None), Offer { bytes, fds: Vec::new() }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link> {
        let (Some(card), Some(control)) = (Card::unpack(&theirs.bytes), control) else {
            return Err(Status::InvalidParam.because("the peer's offer is malformed"));
        };
        let Some(pid) = control.credentials()?.pid else {
            return Err(Status::Unreachable.because("the peer is in another pid namespace"));
        };
        let unconfirmed = (!self.meet(pid, &card)?).then_some(card);
        let slot = self.endpoints.get_mut(ep).ok_or(Status::NotConnected)?;
        *slot = Some(Process { pid, control: control.clone(), unconfirmed });
        Ok(Link { device: "memory".into(), attr: self.domain.attr })
    }

    fn close(&mut self, ep: Endpoint) {
        self.endpoints.remove(ep);
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        self.process(ep).is_ok_and(|process| process.control.is_open())
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    fn map(&self) -> Option<&dyn Map> {
        None
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        Some(self)
    }
}

impl Cma for CmaIface {
    fn read(&mut self, ep: Endpoint, pieces: &[(BytesMut<'_>, RemoteAddress)]) -> Result<()> {
        vm::read(self.confirmed_pid(ep)?, pieces)?;
        // Asked afterwards: had the pid been reused meanwhile, these would be a stranger's bytes.
        self.is_alive(ep).then_some(()).ok_or_else(peer_gone)
    }

    fn write(
        &mut self,
        ep: Endpoint,
        pieces: &[(Bytes<'_>, RemoteAddress)],
        latch: Option<RemoteAddress>,
    ) -> Result<()> {
        let pid = self.confirmed_pid(ep)?;
        if self.is_alive(ep) { vm::write(pid, pieces, latch) } else { Err(peer_gone()) }
    }
}
