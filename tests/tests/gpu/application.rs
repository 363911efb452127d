//! CUDA as an application uses it, behind rucx's back.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_long};
use std::{array, mem, ptr};

use rucx_ucp::GpuBuffer;

const NAME: &CStr = c"libcuda.so.1";

pub fn is_driver_loaded() -> bool {
    // SAFETY: it loads nothing.
    !unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

/// Calls a function whose arguments are all integers or pointers, after loading the driver.
fn call<const N: usize>(name: &CStr, arguments: [usize; N]) -> c_long {
    type Function = extern "C" fn(usize, usize, usize, usize, usize) -> c_long;
    let [a, b, c, d, e] = array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: a callee ignores the registers that it has no argument for, and each caller below passes what it needs.
    unsafe {
        let symbol = libc::dlsym(libc::dlopen(NAME.as_ptr(), libc::RTLD_LAZY), name.as_ptr());
        assert!(!symbol.is_null(), "the driver has no {name:?}");
        mem::transmute::<*mut libc::c_void, Function>(symbol)(a, b, c, d, e)
    }
}

#[track_caller]
fn succeed<const N: usize>(name: &CStr, arguments: [usize; N]) {
    assert_eq!(call(name, arguments) as c_int, 0, "{name:?} failed");
}

/// The result of a function that takes the place for it first.
#[track_caller]
fn made(name: &CStr, b: usize, c: usize) -> usize {
    let mut result = 0usize;
    succeed(name, [(&raw mut result).expose_provenance(), b, c]);
    result
}

pub fn start_cuda() {
    succeed(c"cuInit", [0; 3]);
}

pub fn current_context() -> usize {
    made(c"cuCtxGetCurrent", 0, 0)
}

pub fn is_primary_context_active() -> bool {
    let (mut flags, mut is_active) = (0u32, 0 as c_int);
    succeed(
        c"cuDevicePrimaryCtxGetState",
        [0, (&raw mut flags).expose_provenance(), (&raw mut is_active).expose_provenance()],
    );
    is_active != 0
}

/// As `cudaSetDevice` does.
pub fn set_device(gpu: usize) {
    start_cuda();
    succeed(c"cuCtxPushCurrent_v2", [made(c"cuDevicePrimaryCtxRetain", gpu, 0)]);
}

/// How many GPUs the process sees.
pub fn gpus() -> usize {
    start_cuda();
    let mut device: c_int = 0;
    let place = (&raw mut device).expose_provenance();
    (0..).take_while(|ordinal| call(c"cuDeviceGet", [place, *ordinal]) as c_int == 0).count()
}

fn current_device() -> u32 {
    made(c"cuCtxGetDevice", 0, 0) as u32
}

/// A context of the application's own, which is this thread's until it is destroyed.
pub struct OwnContext(pub usize);

impl OwnContext {
    pub fn new() -> OwnContext {
        OwnContext::on(0)
    }

    pub fn on(gpu: usize) -> OwnContext {
        start_cuda();
        OwnContext(made(c"cuCtxCreate_v2", 0, gpu))
    }

    /// Leaves the thread with no context.
    pub fn put_away(&self) {
        made(c"cuCtxPopCurrent_v2", 0, 0);
    }

    pub fn take_up(&self) {
        succeed(c"cuCtxPushCurrent_v2", [self.0]);
    }

    pub fn destroy(self) {
        succeed(c"cuCtxDestroy_v2", [self.0, 0, 0]);
    }
}

/// The least that `cuMemCreate` makes.
pub const CHUNK: usize = 2 << 20;

/// The kind of handle by which a chunk can be shared.
#[derive(Clone, Copy)]
pub enum Sharing {
    None = 0,
    Descriptor = 1,
    Fabric = 8,
}

/// An address that the driver has given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer(usize);

impl Pointer {
    pub fn device(len: usize) -> Pointer {
        Pointer(made(c"cuMemAlloc_v2", len, 0))
    }

    /// As `cudaMallocAsync` gives: it has no context, and no handle for other processes.
    pub fn pooled(len: usize) -> Pointer {
        let pointer = Pointer(made(c"cuMemAllocAsync", len, 0));
        succeed(c"cuCtxSynchronize", [0; 3]);
        pointer
    }

    /// As PyTorch's expandable segments are made. It has no context, and cannot be made synchronous.
    pub fn mapped(len: usize) -> Pointer {
        Pointer::chunked(len, Sharing::None)
    }

    /// The same, in chunks that other processes may import.
    pub fn chunked(len: usize, sharing: Sharing) -> Pointer {
        let start = Pointer(made(c"cuMemAddressReserve", len.next_multiple_of(CHUNK), 0));
        (0..len).step_by(CHUNK).for_each(|offset| start.add(offset).map_chunk(sharing));
        start
    }

    /// Chunks of the host's memory, which only this thread's device may reach.
    pub fn chunked_on_host(len: usize) -> Pointer {
        let pinned_on_first_node = [1, Sharing::None as u32, 3, 0, 0, 0, 0, 0];
        let start = Pointer(made(c"cuMemAddressReserve", len.next_multiple_of(CHUNK), 0));
        (0..len).step_by(CHUNK).for_each(|offset| start.add(offset).map_new(pinned_on_first_node));
        start
    }

    pub fn map_chunk(self, sharing: Sharing) {
        const FOR_RDMA: u32 = 1 << 8;
        let pinned_on_this_device = [1, sharing as u32, 1, current_device(), 0, 0, FOR_RDMA, 0];
        self.map_new(pinned_on_this_device);
    }

    fn map_new(self, properties: [u32; 8]) {
        let this_device_writes: [u32; 3] = [1, current_device(), 3];
        let handle = made(c"cuMemCreate", CHUNK, properties.as_ptr().expose_provenance());
        succeed(c"cuMemMap", [self.0, CHUNK, 0, handle]);
        succeed(c"cuMemRelease", [handle]);
        succeed(c"cuMemSetAccess", [self.0, CHUNK, this_device_writes.as_ptr().expose_provenance(), 1]);
    }

    pub fn unmap_chunk(self) {
        succeed(c"cuMemUnmap", [self.0, CHUNK]);
    }

    pub fn managed(len: usize) -> Pointer {
        Pointer(made(c"cuMemAllocManaged", len, 1))
    }

    pub fn pinned(len: usize) -> Pointer {
        Pointer(made(c"cuMemHostAlloc", len, 0))
    }

    pub fn free(self) {
        succeed(c"cuMemFree_v2", [self.0, 0, 0]);
    }

    pub fn add(self, offset: usize) -> Pointer {
        Pointer(self.0 + offset)
    }

    pub fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }

    pub fn buffer(self, len: usize) -> GpuBuffer {
        // SAFETY: each test frees its memory only after its last use of the buffer.
        unsafe { GpuBuffer::from_raw(self.as_ptr(), len, ()) }.unwrap()
    }

    /// As `cudaMemcpy`, which may return before the device has the bytes.
    pub fn upload(self, bytes: &[u8]) {
        succeed(c"cuMemcpy", [self.0, bytes.as_ptr().expose_provenance(), bytes.len()]);
    }

    /// As `cudaMemcpy`, which does not wait at all for a copy within the device.
    pub fn start_copy_from(self, from: *mut u8, len: usize) {
        succeed(c"cuMemcpy", [self.0, from.expose_provenance(), len]);
    }

    /// The driver's own copy, and the wait for it.
    pub fn copy_from(self, from: *mut u8, len: usize) {
        self.start_copy_from(from, len);
        succeed(c"cuCtxSynchronize", [0; 3]);
    }

    pub fn download(self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        succeed(c"cuMemcpy", [bytes.as_mut_ptr().expose_provenance(), self.0, len]);
        bytes
    }
}

/// The bytes that no process holds on a real device.
pub fn free_on_device() -> usize {
    let mut total = 0usize;
    made(c"cuMemGetInfo_v2", (&raw mut total).expose_provenance(), 0)
}

/// Whether the application could pin these bytes itself, which it cannot while rucx has.
pub fn can_pin(start: *mut u8, len: usize) -> bool {
    let is_pinned = call(c"cuMemHostRegister_v2", [start.addr(), len, 0]) as c_int == 0;
    if is_pinned {
        succeed(c"cuMemHostUnregister", [start.addr(), 0, 0]);
    }
    is_pinned
}

/// Has the stand-in fail every copy after the next `count`, or none.
pub fn fail_copies_after(count: Option<usize>) {
    call(c"stand_in_fail_after", [count.unwrap_or(usize::MAX), 0, 0]);
}

/// The stand-in's copies that have been started and not waited for.
pub fn copies_under_way() -> usize {
    call(c"stand_in_waiting", [0; 3]) as usize
}

/// How often this process has waited for the stand-in's copies on a stream of rucx's.
pub fn waits() -> usize {
    call(c"stand_in_waits", [0; 3]) as usize
}

/// The stand-in's chunks that this process keeps on the device.
pub fn chunks_held() -> usize {
    call(c"stand_in_blocks", [0; 3]) as usize
}

/// Has the stand-in fail every call, as a driver does while its process exits.
pub fn shut_driver_down() {
    call(c"stand_in_shut_down", [0; 3]);
}
