//! Letting RDMA devices reach a GPU's memory.

use rucx_ucs::{Result, Status};
use rucx_uct::gpu::{PeerAccess, Registration, Registrations};
use rucx_uct::{Domain, Piece, Span, registration};

use crate::access::Access;
use crate::datatype::Buffer;

/// Why none of these domains' devices reaches a GPU's memory, if none does.
pub(super) fn check_any<'a>(devices: impl Iterator<Item = &'a Domain>) -> Result<()> {
    let none = Err(Status::NoDevice.because("there is no RDMA device"));
    devices.fold(none, |found, device| found.or_else(|_| device.gpu_pinner().map(drop)))
}

/// Registers the first `len` bytes of a buffer, if they are one piece of device memory.
pub(super) fn pin(
    cache: &Registrations,
    device: &Domain,
    buffer: &Buffer,
    len: usize,
    access: registration::Access,
) -> Option<(Piece, Registration)> {
    let (device, span) = (device.gpu_pinner().ok()?, buffer.on_gpu()?.take(len));
    if access.contains(registration::Access::READ) && !buffer.staged()?.expect_remote_writes() {
        return None;
    }
    let registration = cache.get(&device, span).ok()?;
    Some((Piece { span, keys: registration.keys() }, registration))
}

/// Registers a region with a device, unless that device's peers are to reach it by messages.
pub(super) fn pin_region(
    cache: &Registrations,
    device: &Domain,
    memory: Span,
    access: Access,
) -> Option<Registration> {
    let mut rights = PeerAccess::empty();
    rights.set(PeerAccess::READ, access.contains(Access::REMOTE_READ));
    rights.set(PeerAccess::WRITE, access.contains(Access::REMOTE_WRITE));
    let pinner = device.gpu_pinner().ok().filter(|_| !rights.is_empty())?;
    let refused = |error: &_| {
        rucx_ucs::info!("peers on {} will reach a GPU's region by messages: {error}", device.name())
    };
    cache.exclusive(&*pinner, memory, rights).inspect_err(refused).ok()
}
