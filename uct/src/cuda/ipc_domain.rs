//! The `cuda_ipc` component. An endpoint stands for a peer whose [`Export`]s may be mapped.

use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::config::{AnySetting, Config, Setting};
use rucx_ucs::cost::{Bandwidth, Seconds};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::copy_domain::COPY_OVERHEAD;
use super::ipc::{self, Export};
use super::lender::ProcessId;
use super::loader;
use crate::api::{
    Cma, Component, DomainAttr, DomainFlags, GpuRole, Iface, Map, MemoryDomain, MemoryTypes, Rma, Transport,
};
use crate::sys::{Control, Registrar};
use crate::types::endpoints::Endpoints;
use crate::types::{Endpoint, IfaceAttr, Link, Offer, PeerToken, Reach, Role};

static BANDWIDTH: Setting<Bandwidth> = Setting::new(
    "CUDA_IPC_BW",
    "200000MBps",
    "The cost model's estimate of how fast a GPU copies between the device memory of two processes.",
);
static IDLE_TIME: Setting<Seconds> = Setting::new(
    "CUDA_IPC_IDLE_TIME",
    "500ms",
    "How long an unused mapping of a peer's device memory is kept. Memory that the peer frees returns to the device \
     within twice this. The process's latest context decides.",
);
static SETTINGS: [&dyn AnySetting; 2] = [&BANDWIDTH, &IDLE_TIME];

/// Making a handle, and finding its mapping.
const LOOKUP: Seconds = Seconds::nanos(2000.0);
/// Keeps the search for idle mappings from taking a core.
const SHORTEST_IDLE_TIME: Duration = Duration::from_millis(1);

pub(crate) struct CudaIpc;

impl Component for CudaIpc {
    fn name(&self) -> &'static str {
        "cuda_ipc"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["cuda"]
    }

    fn gpu_role(&self) -> Option<GpuRole> {
        Some(GpuRole::Sharing)
    }

    /// Its transfers are revoked by shared words, and its regions by shared gates. The host's messages then take
    /// shm too, and long ones would be slow without cma.
    fn needs(&self) -> &'static [&'static str] {
        if loader::look().is_ok() { &["shm", "cma"] } else { &[] }
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &SETTINGS
    }

    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        loader::look()?;
        let idle_time = Duration::try_from_secs_f64(config.get(&IDLE_TIME).0).ok();
        ipc::set_idle_time(idle_time.map(|time| time.max(SHORTEST_IDLE_TIME)));
        Ok(vec![Arc::new(IpcDomain(IfaceAttr::new(
            Reach::Machine,
            LOOKUP,
            COPY_OVERHEAD,
            config.get(&BANDWIDTH),
        )))])
    }
}

struct IpcDomain(IfaceAttr);

impl MemoryDomain for IpcDomain {
    fn name(&self) -> &str {
        "cuda_ipc"
    }

    fn query(&self) -> Result<DomainAttr> {
        Ok(DomainAttr {
            flags: DomainFlags::REG
                | DomainFlags::NEED_RKEY
                | DomainFlags::RKEY_PTR
                | DomainFlags::INVALIDATE,
            max_reg: u64::MAX,
            reg_mem_types: MemoryTypes::CUDA,
            access_mem_types: MemoryTypes::CUDA,
            rkey_packed_size: Export::SIZE,
            ..DomainAttr::host()
        })
    }

    fn devices(&self) -> Vec<String> {
        vec!["cuda".into()]
    }

    fn iface_attr(&self) -> IfaceAttr {
        self.0
    }

    fn open_iface(self: Arc<Self>, _: Registrar) -> Result<Transport> {
        Ok(Transport::Helper(Box::new(IpcIface { attr: self.0, peers: Endpoints::default() })))
    }

    fn describe(&self, dir: &mut Dir) {
        dir.dir("mappings", ipc::describe);
    }
}

struct IpcIface {
    attr: IfaceAttr,
    peers: Endpoints<Option<ProcessId>>,
}

impl Drop for IpcIface {
    fn drop(&mut self) {
        ipc::close_retired();
    }
}

impl Iface for IpcIface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn bytes_held(&self) -> usize {
        0
    }

    fn offer(&mut self, _: Role, _: PeerToken, _: Option<&Control>) -> Result<(Endpoint, Offer)> {
        let bytes = ProcessId::ours()?.0.as_bytes().to_vec();
        Ok((self.peers.insert(None), Offer { bytes, fds: Vec::new() }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, _: Option<&Arc<Control>>) -> Result<Link> {
        let (Ok(process), Some(peer)) = (u64::read_from_bytes(&theirs.bytes), self.peers.get_mut(ep)) else {
            return Err(Status::InvalidParam.because("the peer's offer is malformed"));
        };
        *peer = Some(ProcessId(process));
        Ok(Link { device: "cuda".into(), attr: self.attr })
    }

    fn close(&mut self, ep: Endpoint) {
        if let Some(process) = self.peers.remove(ep).flatten() {
            ipc::retire(process);
        }
    }

    /// It keeps no socket to ask. The lane that carries messages tells.
    fn is_alive(&self, _: Endpoint) -> bool {
        true
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    fn map(&self) -> Option<&dyn Map> {
        None
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        None
    }
}
