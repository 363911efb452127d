//! Which of the machine's GPUs a buffer or a program is on, so that RDMA devices can be chosen near it.

use std::cell::Cell;

use super::context::Gpu;
use super::driver::{Code, ContextId, Device, DeviceAttribute, Driver, Ordinal};
use super::loader;
use crate::types::PciAddress;

fn address(driver: &Driver, device: Device) -> Option<PciAddress> {
    let ask = |attribute| {
        let mut value = 0;
        (driver.attribute(attribute, device, &mut value) == Code::SUCCESS).then_some(value)
    };
    Some(PciAddress {
        domain: ask(DeviceAttribute::PCI_DOMAIN)? as u32,
        bus: ask(DeviceAttribute::PCI_BUS)? as u8,
        device: ask(DeviceAttribute::PCI_DEVICE)? as u8,
    })
}

/// Where a GPU is.
pub fn address_of(gpu: Gpu) -> Option<PciAddress> {
    thread_local! {
        /// Each operation asks, and a thread seldom changes its GPU.
        static LAST: Cell<Option<(ContextId, PciAddress)>> = const { Cell::new(None) };
    }
    if let Some((_, found)) = LAST.get().filter(|(id, _)| *id == gpu.id) {
        return Some(found);
    }
    let mut device = Device::default();
    gpu.run("find a GPU", |driver| driver.current_device(&mut device)).ok()?;
    address(gpu.driver, device).inspect(|found| LAST.set(Some((gpu.id, *found))))
}

/// The GPU of this thread's context, or else the only one whose primary context the program has started. It neither
/// loads the driver nor makes a context.
pub fn address_in_use() -> Option<PciAddress> {
    let driver = loader::seen()?;
    if let Some(gpu) = Gpu::current(driver) {
        return address_of(gpu);
    }
    let devices = (0..).map_while(|ordinal| {
        let mut device = Device::default();
        (driver.device(Ordinal(ordinal), &mut device) == Code::SUCCESS).then_some(device)
    });
    let mut started = devices.filter(|device| {
        let mut is_active = 0;
        driver.is_primary_active(*device, &mut is_active) == Code::SUCCESS && is_active != 0
    });
    address(driver, started.next().filter(|_| started.next().is_none())?)
}
