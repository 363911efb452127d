//! A memory domain: what one device, or one kernel mechanism, can do with memory.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bitflags::bitflags;
use rucx_ucs::cost::Cost;
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status};

use super::gpu_pinner::GpuPinner;
use super::iface::Transport;
use crate::registration::Registry;
use crate::sys::{Placement, Registrar, processor};
use crate::types::{FabricPort, GpuDistance, IfaceAttr, Span};

bitflags! {
    /// What a domain supports. The bits are those of UCX's `UCT_MD_FLAG_*`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DomainFlags: u32 {
        /// It allocates memory.
        const ALLOC = 1 << 0;
        /// It registers memory.
        const REG = 1 << 1;
        /// Zero-copy operations need a local registration.
        const NEED_MEMH = 1 << 2;
        /// Remote access needs a key.
        const NEED_RKEY = 1 << 3;
        /// It takes advice on how memory will be used.
        const ADVISE = 1 << 4;
        /// It allocates at a given address.
        const FIXED = 1 << 5;
        /// A peer can map its memory.
        const RKEY_PTR = 1 << 6;
        /// It connects by socket address.
        const SOCKADDR = 1 << 7;
        /// A key stops working once its memory is released.
        const INVALIDATE = 1 << 8;
    }

    /// Kinds of memory. Each bit's position is UCX's `ucs_memory_type_t`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MemoryTypes: u32 {
        /// Ordinary memory.
        const HOST = 1 << 0;
        /// A CUDA device's memory.
        const CUDA = 1 << 1;
        /// CUDA managed memory.
        const CUDA_MANAGED = 1 << 2;
    }
}

/// A domain's answer to a query.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DomainAttr {
    /// What it supports.
    pub flags: DomainFlags,
    /// The largest allocation, in bytes.
    pub max_alloc: u64,
    /// The largest registration, in bytes.
    pub max_reg: u64,
    /// What it can register.
    pub reg_mem_types: MemoryTypes,
    /// What it can recognise from a pointer.
    pub detect_mem_types: MemoryTypes,
    /// What it can allocate.
    pub alloc_mem_types: MemoryTypes,
    /// What its interface can read and write.
    pub access_mem_types: MemoryTypes,
    /// The length of its packed keys.
    pub rkey_packed_size: usize,
    /// For each processor of the machine, whether it is near the device.
    pub local_cpus: Vec<bool>,
    /// The time that registering a buffer takes.
    pub reg_cost: Cost,
}

impl DomainAttr {
    /// A domain that only accesses ordinary memory, equally well from every processor.
    pub fn host() -> DomainAttr {
        DomainAttr {
            access_mem_types: MemoryTypes::HOST,
            local_cpus: vec![true; processor::count()],
            ..DomainAttr::default()
        }
    }
}

/// Memory that a domain allocated. Dropping it revokes its key and frees it.
pub trait Allocation: Send + Sync {
    /// The memory.
    fn span(&self) -> Span;

    /// The memory as words that a peer may be changing.
    fn words(&self) -> &[AtomicU64];

    /// What a peer passes to `Map::attach`.
    fn packed_key(&self) -> Vec<u8>;
}

/// One device or kernel mechanism, shared by a context's workers.
#[allow(unused_variables)]
pub trait MemoryDomain: Send + Sync {
    /// Its name, unique on the machine: `shm`, `rxe0`.
    fn name(&self) -> &str;

    /// Its capabilities and costs, as they are now.
    fn query(&self) -> Result<DomainAttr>;

    /// The devices that its interface uses.
    fn devices(&self) -> Vec<String> {
        vec!["memory".into()]
    }

    /// What an interface on it will be able to do.
    fn iface_attr(&self) -> IfaceAttr;

    /// Opens an interface for one worker, whose descriptors go to `events`.
    fn open_iface(self: Arc<Self>, events: Registrar) -> Result<Transport>;

    /// Allocates zeroed memory that peers can map.
    fn allocate(self: Arc<Self>, len: usize, placement: Placement) -> Result<Box<dyn Allocation>> {
        Err(Status::Unsupported.into())
    }

    /// What lets its device reach a GPU's memory, or why nothing does.
    fn gpu_pinner(&self) -> Result<Arc<dyn GpuPinner>> {
        Err(Status::Unsupported.into())
    }

    /// How far each of the machine's GPUs is from its device, in the order of their addresses.
    fn gpu_distances(&self) -> Option<Arc<[GpuDistance]>> {
        None
    }

    /// Its registrations, if it makes any.
    fn registry(&self) -> Option<&Registry> {
        None
    }

    /// Its port, if it is on a fabric.
    fn port(&self) -> Option<FabricPort> {
        None
    }

    /// Whether that port has lost its link. It may ask the kernel.
    fn is_port_down(&self) -> bool {
        false
    }

    /// The component's devices that have no domain, each with the reason.
    fn unused_devices(&self) -> &[String] {
        &[]
    }

    /// Whether `address` is on this device, so that `Iface::offer` can start from it.
    fn has_address(&self, address: IpAddr) -> bool {
        false
    }

    /// Replaces the estimate of `reg_cost` by a measurement, the first time that it is called.
    fn calibrate(&self) {}

    /// Adds files of the component's own to the domain's directory in the mounted tree.
    fn describe(&self, dir: &mut Dir) {}
}
