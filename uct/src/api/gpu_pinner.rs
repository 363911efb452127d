//! What an RDMA device provides in order to reach a GPU's memory.

use std::os::fd::BorrowedFd;

use bitflags::bitflags;
use rucx_ucs::Result;
use rucx_ucs::rcache::Extent;

use crate::registration::Pin;

bitflags! {
    /// What peers may do with registered device memory. Our own operations may always read and write it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PeerAccess: u8 {
        /// Read it.
        const READ = 1 << 0;
        /// Write it.
        const WRITE = 1 << 1;
    }
}

/// Pins a GPU's memory for one device. The status is `NoMemory` if unpinning other memory may help.
pub trait GpuPinner: Send + Sync {
    /// Why [`GpuPinner::pin_dma_buf`] cannot work, if so.
    fn takes_dma_bufs(&self) -> Result<()>;

    /// Pins all of a dma-buf, which the device is to know by the addresses of `pages`.
    fn pin_dma_buf(&self, buffer: BorrowedFd<'_>, pages: Extent, access: PeerAccess) -> Result<Pin>;

    /// Why [`GpuPinner::pin_peer_memory`] cannot work, if so.
    fn has_peer_memory(&self) -> Result<()>;

    /// Pins `pages` through NVIDIA's kernel module.
    fn pin_peer_memory(&self, pages: Extent, access: PeerAccess) -> Result<Pin>;
}
