//! The CUDA context in which work is done: the application's own wherever it has one.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::OwnedFd;

use rucx_ucs::fork::{Epoch, PerProcess};
use rucx_ucs::rcache::Extent;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status};

use super::driver::{
    CaptureMode, Code, ContextHandle, ContextId, Device, DeviceAttribute, Driver, Ordinal, StreamHandle,
};
use super::loader;
use crate::types::Span;

/// The primary contexts that rucx has retained, by their devices. It never releases one.
static PRIMARIES: PerProcess<Mutex<BTreeMap<Device, ContextHandle>>> = PerProcess::new(Mutex::default);

/// A GPU, as one of the process's contexts on it.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub(super) driver: &'static Driver,
    pub(super) handle: ContextHandle,
    pub(super) id: ContextId,
    epoch: Epoch,
}

impl Gpu {
    pub(super) fn of(driver: &'static Driver, handle: ContextHandle) -> Result<Gpu> {
        let mut id = ContextId::default();
        driver.check("identify a CUDA context", driver.identify(handle, &mut id))?;
        Ok(Gpu { driver, handle, id, epoch: Epoch::now() })
    }

    /// The context that CUDA's runtime uses on a device.
    pub(super) fn primary(driver: &'static Driver, ordinal: Ordinal) -> Result<Gpu> {
        let (mut device, mut handle) = (Device::default(), ContextHandle::default());
        driver.check("find a GPU", driver.device(ordinal, &mut device))?;
        let mut primaries = PRIMARIES.get().lock();
        // A reset leaves it inactive until it is retained again.
        if let Some(gpu) = primaries.get(&device).and_then(|handle| Gpu::of(driver, *handle).ok()) {
            return Ok(gpu);
        }
        driver.check("start a CUDA context", driver.retain_primary(device, &mut handle))?;
        primaries.insert(device, handle);
        Gpu::of(driver, handle)
    }

    pub(super) fn current(driver: &'static Driver) -> Option<Gpu> {
        Gpu::of(driver, current_handle(driver)?).ok()
    }

    /// This thread's context, or one that rucx has used. It neither loads the driver nor makes a context.
    pub fn at_hand() -> Option<Gpu> {
        let driver = loader::seen()?;
        Gpu::current(driver).or_else(|| Gpu::of(driver, *PRIMARIES.get().lock().values().next()?).ok())
    }

    /// What would copy the host's `memory`: [`Gpu::at_hand`] or, in a thread with none, the context that pinned it.
    pub fn for_host(memory: Span) -> Option<Gpu> {
        Gpu::at_hand().or_else(|| {
            let driver = loader::seen()?;
            let pinned = driver.ask(memory.start()).ok().filter(|it| it.has_context())?;
            Gpu::of(driver, pinned.context).ok()
        })
    }

    /// This thread's context, or else the first device's primary one, for which the driver is loaded if need be.
    pub fn start() -> Result<Gpu> {
        let driver = loader::load()?;
        driver.check("start CUDA", driver.start())?;
        Gpu::current(driver).map_or_else(|| Gpu::primary(driver, Ordinal(0)), Ok)
    }

    /// Retains it for good if it is a primary context, whose handle then stays valid whatever the program does.
    /// False for any other, which the program may destroy whenever it has no operation open there.
    pub(super) fn keep(self) -> bool {
        let mut primaries = PRIMARIES.get().lock();
        if primaries.values().any(|handle| *handle == self.handle) {
            return true;
        }
        let (mut device, mut primary) = (Device::default(), ContextHandle::default());
        let mut is_active = 0;
        let is_retained = self.code_of(|driver| driver.current_device(&mut device)) == Code::SUCCESS
            && self.driver.is_primary_active(device, &mut is_active) == Code::SUCCESS
            // Retaining an inactive one would make it.
            && is_active != 0
            && self.driver.retain_primary(device, &mut primary) == Code::SUCCESS;
        if is_retained && primary == self.handle {
            primaries.insert(device, primary);
            return true;
        }
        if is_retained {
            let _ = self.driver.release_primary(device);
        }
        false
    }

    /// Whether it is this thread's context. No handle reaches the driver, so it may have been destroyed.
    pub(super) fn is_current(self) -> bool {
        current_handle(self.driver) == Some(self.handle)
    }

    /// Whether the default stream has work left, or a graph is being captured, which the question would spoil.
    pub(super) fn is_busy(self) -> bool {
        Code::NOT_READY
            == self.code_of(|driver| match driver.may_use(StreamHandle::LEGACY) {
                Code::SUCCESS => driver.query(StreamHandle::LEGACY),
                _ => Code::NOT_READY,
            })
    }

    /// An attribute of its device, or 0 if the driver does not know it.
    fn attribute(self, attribute: DeviceAttribute) -> c_int {
        let (mut device, mut value) = (Device::default(), 0);
        let code = self.code_of(|driver| {
            driver.current_device(&mut device).then(|| driver.attribute(attribute, device, &mut value))
        });
        if code == Code::SUCCESS { value } else { 0 }
    }

    pub(super) fn require(self, attribute: DeviceAttribute, what: &str) -> Result<()> {
        match self.attribute(attribute) {
            0 => Err(Status::Unsupported.because(format!("the GPU or its driver does not support {what}"))),
            _ => Ok(()),
        }
    }

    /// Whether its kernels see what an RDMA device has written with no flush.
    pub(super) fn orders_remote_writes(self) -> bool {
        const FOR_OWNER: c_int = 100;
        self.attribute(DeviceAttribute::WRITE_ORDERING) >= FOR_OWNER
    }

    pub(super) fn flushes_remote_writes(self) -> bool {
        const BY_HOST: c_int = 1;
        self.attribute(DeviceAttribute::FLUSH_OPTIONS) & BY_HOST != 0
    }

    pub(super) fn dma_buf(self, pages: Extent) -> Result<OwnedFd> {
        let mut buffer = None;
        self.run("make a dma-buf of a GPU's memory", |driver| driver.dma_buf(pages, &mut buffer))?;
        buffer.ok_or_else(|| Status::Io.because("the driver gave no dma-buf"))
    }

    /// False in a forked child.
    pub(super) fn is_ours(self) -> bool {
        self.epoch.is_current()
    }

    /// Makes driver calls in this context, and leaves the thread as it was.
    pub(super) fn run(self, action: &str, calls: impl FnOnce(&Driver) -> Code) -> Result<()> {
        if !self.is_ours() {
            return Err(Status::NotConnected.because("the CUDA context belongs to the parent process"));
        }
        self.driver.check(action, self.code_of(calls))
    }

    /// [`Gpu::run`], in a context that is this process's, for calls whose failure is no error.
    pub(super) fn code_of(self, calls: impl FnOnce(&Driver) -> Code) -> Code {
        let (driver, mut mode) = (self.driver, CaptureMode::RELAXED);
        let pushed = driver.push(self.handle);
        if pushed != Code::SUCCESS {
            return pushed;
        }
        // Otherwise waiting for our stream would spoil a graph that the application is capturing.
        let _ = driver.swap_capture_mode(&mut mode);
        let code = calls(driver);
        let _ = driver.swap_capture_mode(&mut mode);
        let _ = driver.pop();
        code
    }

    /// Frees something. The context must still exist: see `Held`.
    pub(super) fn release(self, call: impl FnOnce(&Driver) -> Code) {
        self.run("free a CUDA resource", call).unwrap_or_else(|error| rucx_ucs::debug!("{error}"));
    }
}

fn current_handle(driver: &Driver) -> Option<ContextHandle> {
    let mut handle = ContextHandle::default();
    let is_known = driver.current(&mut handle) == Code::SUCCESS;
    (is_known && handle != ContextHandle::default()).then_some(handle)
}
