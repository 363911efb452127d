//! The `cma` component: copies straight between two processes, by cross-memory attach.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::{fs, io};

use rucx_ucs::config::{AnySetting, Auto, Config, Setting};
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::fork::PerProcess;
use rucx_ucs::identity::{self, Pid};
use rucx_ucs::{Error, Result, Status};
use rustix::event::{Timespec, poll};
use rustix::process::{PTracer, set_ptracer};
use zerocopy::{FromBytes, IntoBytes};

use crate::control::peer_gone;
use crate::endpoints::Endpoints;
use crate::{
    Component, Control, DomainAttr, Endpoint, Iface, IfaceAttr, Link, MAX_IOV, MemoryDomain, Offer, Path,
    PeerToken, Reach, Registrar, RemoteAddress, Role, Side, Span, calibration, processor,
};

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
    "Where Yama limits tracing to descendants, let this user's other processes trace this one, as CMA needs.",
);
static SETTINGS: [&dyn AnySetting; 3] = [&BANDWIDTH, &START, &ALLOW_PTRACE];

/// The least that a copy takes to start. A burst's copies share whatever more it takes.
const SYSTEM_CALL: Seconds = Seconds::nanos(700.0);
/// What it takes between two cores of an EPYC, which one process cannot time.
const START_ON_AMD: Seconds = Seconds::nanos(3300.0);

pub(crate) struct Cma;

impl Component for Cma {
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
        let (pid, ours) = (Pid(std::process::id()), RemoteAddress(&raw const *nonce as u64));
        confirm(pid, ours, *nonce)?;
        let bandwidth = config.get(&BANDWIDTH);
        let start =
            config.get(&START).given().unwrap_or_else(|| measured_start(|| confirm(pid, ours, *nonce)));
        let copy = Some(Path::unlimited(Cost::new(start, bandwidth)));
        let attr = IfaceAttr {
            read_peer: copy,
            write_peer: copy,
            ..IfaceAttr::new(Reach::Machine, Seconds(0.0), SYSTEM_CALL, bandwidth)
        };
        Ok(vec![Arc::new(CmaDomain { nonce, attr, allow_ptrace: config.get(&ALLOW_PTRACE) })])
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

    fn open_iface(self: Arc<Self>, _: Registrar) -> Result<Box<dyn Iface>> {
        let restricted = || fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope == b"1\n");
        if self.allow_ptrace && restricted() {
            // If this fails, each peer's probe fails too, and says so.
            let _ = set_ptracer(PTracer::Any);
        }
        Ok(Box::new(CmaIface { domain: self, endpoints: Endpoints::default() }))
    }
}

struct Process {
    pid: Pid,
    control: Arc<Control>,
}

struct CmaIface {
    domain: Arc<CmaDomain>,
    endpoints: Endpoints<Option<Process>>,
}

impl CmaIface {
    fn process(&self, ep: Endpoint) -> Result<&Process> {
        self.endpoints.get(ep).and_then(Option::as_ref).ok_or_else(|| Status::NotConnected.into())
    }
}

impl Iface for CmaIface {
    fn attr(&self) -> &IfaceAttr {
        &self.domain.attr
    }

    fn offer(&mut self, _: Role, _: PeerToken) -> Result<(Endpoint, Offer)> {
        let nonce = &*self.domain.nonce;
        let bytes = [&raw const *nonce as u64, *nonce].as_bytes().to_vec();
        Ok((self.endpoints.insert(None), Offer { bytes, fds: Vec::new() }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link> {
        let (Ok([address, nonce]), Some(control), Some(slot)) =
            (<[u64; 2]>::read_from_bytes(&theirs.bytes), control, self.endpoints.get_mut(ep))
        else {
            return Err(Status::InvalidParam.because("the peer's offer is malformed"));
        };
        let Some(pid) = control.credentials()?.pid else {
            return Err(Status::Unreachable.because("the peer is in another pid namespace"));
        };
        confirm(pid, RemoteAddress(address), nonce)?;
        *slot = Some(Process { pid, control: control.clone() });
        Ok(Link { device: "memory".into(), attr: self.domain.attr })
    }

    fn close(&mut self, ep: Endpoint) {
        self.endpoints.remove(ep);
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        self.process(ep).is_ok_and(|process| process.control.is_open())
    }

    unsafe fn read_peer(&mut self, ep: Endpoint, into: Span, from: RemoteAddress) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_pieces(ep, Side::Theirs, &[(into, from)]) }
    }

    unsafe fn write_peer(&mut self, ep: Endpoint, from: Span, to: RemoteAddress) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_pieces(ep, Side::Ours, &[(from, to)]) }
    }

    unsafe fn copy_pieces(
        &mut self,
        ep: Endpoint,
        from: Side,
        pieces: &[(Span, RemoteAddress)],
    ) -> Result<()> {
        let (pid, confirm_alive) =
            (self.process(ep)?.pid, || self.is_alive(ep).then_some(()).ok_or_else(peer_gone));
        // SAFETY: the caller's promise.
        unsafe {
            match from {
                Side::Ours => confirm_alive().and_then(|()| copy(libc::process_vm_writev, pid, pieces)),
                // Asked afterwards: had the pid been reused meanwhile, these would be a stranger's bytes.
                Side::Theirs => copy(libc::process_vm_readv, pid, pieces).and_then(|()| confirm_alive()),
            }
        }
    }
}

fn confirm(pid: Pid, address: RemoteAddress, nonce: u64) -> Result<()> {
    let mut found = 0u64;
    // SAFETY: only `found` is written.
    unsafe { copy(libc::process_vm_readv, pid, &[(Span::of_mut(found.as_mut_bytes()), address)]) }?;
    if found == nonce {
        Ok(())
    } else {
        Err(Status::Unreachable.because("the peer's pid is another process's"))
    }
}

type Call = unsafe extern "C" fn(i32, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

/// # Safety
/// The local pieces must allow what `call` does to them.
unsafe fn copy(call: Call, pid: Pid, pieces: &[(Span, RemoteAddress)]) -> Result<()> {
    let (total, mut done) = (pieces.iter().map(|(local, _)| local.len()).sum(), 0);
    while done < total {
        let (mut here, mut there, mut skip, mut count) =
            ([Span::EMPTY; MAX_IOV], [Span::EMPTY; MAX_IOV], done, 0);
        for (local, remote) in pieces.iter().take(MAX_IOV) {
            (here[count], there[count]) =
                (local.skip(skip), Span::new(remote.0 as *mut u8, local.len()).skip(skip));
            (skip, count) = (skip.saturating_sub(local.len()), count + 1);
        }
        // SAFETY: a span is laid out like an iovec. The kernel checks the remote ones, and the caller vouches for ours.
        let copied = unsafe {
            call(pid.0 as i32, here.as_ptr().cast(), count as u64, there.as_ptr().cast(), count as u64, 0)
        };
        if copied <= 0 {
            return Err(Error::os("use cross-memory attach", io::Error::last_os_error()));
        }
        done += copied as usize;
    }
    Ok(())
}
