//! Pinning a GPU's memory for a device.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use rucx_ucs::config::{Config, Setting, Ternary};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Error, Result, Status};

use super::abi::{ibv_access_flags, ibv_mr};
use super::device::Device;
use super::library::{DmaBuf, Owned};
use crate::api::{GpuPinner, PeerAccess};
use crate::registration::{Extent, Pin};
use crate::types::DeviceKeys;

pub static ENABLE: Setting<Ternary> = Setting::new(
    "IB_GPU_DIRECT_RDMA",
    "try",
    "Whether RDMA devices may read and write a GPU's memory. Where they cannot, it is staged, even with y.",
);

/// Where NVIDIA's module and its forerunners show themselves, under `/sys`.
const MODULES: [&str; 4] = [
    "module/nvidia_peermem/version",
    "module/nv_peer_mem/version",
    "kernel/mm/memory_peers/nv_mem/version",
    "kernel/mm/memory_peers/nv_mem_nc/version",
];

/// A way's name, and the errors by which it may say that the GPU's window on the bus is full.
type Way = (&'static str, &'static [c_int]);

const BY_DMA_BUF: Way = ("dma-buf", &[libc::ENOMEM, libc::ENOSPC]);
/// The kernel does not always pass on the module's own reason.
const BY_MODULE: Way = ("the peer-memory module", &[libc::ENOMEM, libc::ENOSPC, libc::EIO, libc::EFAULT]);

/// Each way is probed when it is first asked about.
pub struct GpuDirect {
    device: Arc<Device>,
    is_allowed: bool,
    dma_buf: OnceLock<Result<()>>,
    module: OnceLock<Result<()>>,
}

impl GpuDirect {
    pub fn new(device: Arc<Device>, config: &Config) -> Arc<GpuDirect> {
        let is_allowed = config.get(&ENABLE) != Ternary::No;
        Arc::new(GpuDirect { device, is_allowed, dma_buf: OnceLock::new(), module: OnceLock::new() })
    }

    /// Itself, if either way may work.
    pub fn pinner(self: &Arc<Self>) -> Result<Arc<dyn GpuPinner>> {
        self.way().map(|_| self.clone() as _)
    }

    fn way(&self) -> Result<&'static str> {
        if !self.is_allowed {
            return Err(Status::Unsupported.because("UCX_IB_GPU_DIRECT_RDMA=n"));
        }
        self.takes_dma_bufs().map(|()| "dma-buf").or_else(|first| {
            let neither = |second| Status::Unsupported.because(format!("{first}; and {second}"));
            self.has_peer_memory().map(|()| "peer-memory").map_err(neither)
        })
    }

    pub fn describe(&self, dir: &mut Dir) {
        dir.file_with("gpu_direct", || {
            self.way().map_or_else(|error| format!("none: {error}"), str::to_owned)
        });
    }

    fn register(
        &self,
        library: &DmaBuf,
        fd: c_int,
        pages: Extent,
        access: PeerAccess,
    ) -> io::Result<Owned<ibv_mr>> {
        let (context, flags) = (&self.device.context, flags(access).bits() as c_int);
        // SAFETY: the kernel checks the descriptor and the range, and the region is new.
        unsafe {
            let region = (library.ibv_reg_dmabuf_mr)(
                context.protection.raw(),
                0,
                pages.len,
                pages.start as u64,
                fd,
                flags,
            );
            Owned::new(region, context.ibv.ibv_dereg_mr)
        }
    }

    /// The limit on locked memory does not count device memory, so raising it is no remedy.
    fn refusal(&self, pages: Extent, (way, when_full): Way, error: io::Error) -> Error {
        let is_full = error.raw_os_error().is_some_and(|errno| when_full.contains(&errno));
        let status = if is_full { Status::NoMemory } else { Status::Io };
        status.because(format!("{} cannot pin {} bytes by {way}: {error}", self.device.name, pages.len))
    }
}

/// Never relaxed ordering: a message that follows a put must not pass it.
fn flags(access: PeerAccess) -> ibv_access_flags {
    let mut flags = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
    flags.set(ibv_access_flags::IBV_ACCESS_REMOTE_READ, access.contains(PeerAccess::READ));
    flags.set(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE, access.contains(PeerAccess::WRITE));
    flags
}

impl GpuPinner for GpuDirect {
    /// Only a kernel that takes them gets as far as finding that the descriptor is bad.
    fn takes_dma_bufs(&self) -> Result<()> {
        let probe =
            || {
                let too_old = |_| Status::Unsupported.because("dma-buf needs rdma-core 34 or later");
                let page = Extent::new(0, rustix::param::page_size());
                match self.register(DmaBuf::get().map_err(too_old)?, -1, page, PeerAccess::READ) {
                    Err(error) if error.raw_os_error() != Some(libc::EBADF) => Err(Status::Unsupported
                        .because(format!("{} takes no dma-buf: {error}", self.device.name))),
                    _ => Ok(()),
                }
            };
        self.dma_buf.get_or_init(probe).clone()
    }

    fn pin_dma_buf(&self, buffer: BorrowedFd<'_>, pages: Extent, access: PeerAccess) -> Result<Pin> {
        let region = self.register(DmaBuf::get()?, buffer.as_raw_fd(), pages, access);
        let region = region.map_err(|error| self.refusal(pages, BY_DMA_BUF, error))?;
        // SAFETY: the region is ours, and lives.
        let keys = unsafe { DeviceKeys { local: (*region.raw()).lkey, remote: (*region.raw()).rkey } };
        Ok(self.device.keep((keys, region), pages, flags(access)))
    }

    fn has_peer_memory(&self) -> Result<()> {
        let probe = || {
            // The device's folder is `class/infiniband/NAME`.
            let sysfs = self.device.context.sysfs.ancestors().nth(3);
            let is_loaded = sysfs.is_some_and(|sysfs| MODULES.iter().any(|file| sysfs.join(file).exists()));
            is_loaded.then_some(()).ok_or_else(|| Status::Unsupported.because("nvidia_peermem is not loaded"))
        };
        self.module.get_or_init(probe).clone()
    }

    fn pin_peer_memory(&self, pages: Extent, access: PeerAccess) -> Result<Pin> {
        let registered = self.device.context.register(pages, flags(access));
        let registered = registered.map_err(|error| self.refusal(pages, BY_MODULE, error))?;
        Ok(self.device.keep(registered, pages, flags(access)))
    }
}
