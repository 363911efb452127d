//! The functions of `libcuda` that rucx calls. A missing one is an error, never a panic.
//!
//! Those that touch none of the caller's memory are wrapped here. The handles that they take come from the driver.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use bitflags::bitflags;
use libloading::os::unix::Library;
use rucx_ucs::rcache::Extent;
use rucx_ucs::{Error, Result, Status};

use crate::types::Span;

/// Pinned for every context, not only the current one.
pub const PORTABLE: c_uint = 1;
/// A `CUmemorytype`.
pub const DEVICE_MEMORY: u64 = 2;

const CURRENT_CONTEXT: c_int = 0;
const TO_ALL_DEVICES: c_int = 200;

/// A `CUresult`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(c_int);

impl Code {
    pub const SUCCESS: Code = Code(0);
    const INVALID_VALUE: Code = Code(1);
    const OUT_OF_MEMORY: Code = Code(2);
    const STUB_LIBRARY: Code = Code(34);
    const NO_DEVICE: Code = Code(100);
    pub const NOT_READY: Code = Code(600);
    pub const NOT_SUPPORTED: Code = Code(801);

    /// Makes the `next` call if this one has succeeded.
    pub fn then(self, next: impl FnOnce() -> Code) -> Code {
        if self == Code::SUCCESS { next() } else { self }
    }
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $name(pub $inner);
    )*};
}

handles! {
    /// A `CUcontext`. Another context may be given it once this one has been destroyed.
    ContextHandle(usize);
    /// Tells a context from all others that the process has had.
    ContextId(u64);
    /// A `CUstream`.
    StreamHandle(usize);
    /// A `CUdevice`.
    Device(c_int);
    /// A device's number among those that the process sees.
    Ordinal(c_int);
    /// A `CUpointer_attribute`.
    Attribute(c_int);
    /// A `CUstreamCaptureMode`.
    CaptureMode(c_int);
    /// A `CUdevice_attribute`.
    DeviceAttribute(c_int);
    /// A `CUmemGenericAllocationHandle`.
    ChunkHandle(u64);
    /// Tells the memory of a chunk from all other that the process has had.
    BlockId(u64);
}

impl Attribute {
    pub const CONTEXT: Attribute = Attribute(1);
    pub const MEMORY_TYPE: Attribute = Attribute(2);
    pub const SYNC_MEMOPS: Attribute = Attribute(6);
    pub const BUFFER_ID: Attribute = Attribute(7);
    pub const IS_MANAGED: Attribute = Attribute(8);
    pub const DEVICE_ORDINAL: Attribute = Attribute(9);
    pub const RANGE_START: Attribute = Attribute(11);
    pub const RANGE_SIZE: Attribute = Attribute(12);
    pub const HANDLE_TYPES: Attribute = Attribute(14);
    pub const MAPPING_SIZE: Attribute = Attribute(18);
    pub const MAPPING_START: Attribute = Attribute(19);
    pub const BLOCK_ID: Attribute = Attribute(20);
}

impl DeviceAttribute {
    pub const PCI_BUS: DeviceAttribute = DeviceAttribute(33);
    pub const PCI_DEVICE: DeviceAttribute = DeviceAttribute(34);
    pub const PCI_DOMAIN: DeviceAttribute = DeviceAttribute(50);
    pub const PEER_MEMORY: DeviceAttribute = DeviceAttribute(116);
    pub const FLUSH_OPTIONS: DeviceAttribute = DeviceAttribute(117);
    pub const WRITE_ORDERING: DeviceAttribute = DeviceAttribute(118);
    pub const DMA_BUF: DeviceAttribute = DeviceAttribute(124);
}

bitflags! {
    /// A `CUmemAllocationHandleType`.
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct HandleTypes: c_uint {
        const DESCRIPTOR = 1;
        const FABRIC = 8;
    }
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub struct AccessRule {
    kind_of_location: c_int,
    device: Device,
    flags: c_int,
}

impl AccessRule {
    pub fn read_write(device: Device) -> AccessRule {
        AccessRule { kind_of_location: 1, device, flags: 3 }
    }
}

/// What one `cuMemMap` has mapped.
pub struct Chunk {
    pub extent: Extent,
    pub buffer: BufferId,
    pub block: BlockId,
    pub ordinal: Ordinal,
    pub handles: HandleTypes,
}

impl StreamHandle {
    /// The default stream, which takes a program's `cudaMemcpy`.
    pub const LEGACY: StreamHandle = StreamHandle(1);
}

impl CaptureMode {
    pub const RELAXED: CaptureMode = CaptureMode(2);
}

/// Tells an allocation from all others that its process has made, at that address or any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub u64);

/// What the driver knows of an address. All is zero for one that it does not know.
pub struct Answers {
    pub kind: u64,
    pub is_managed: bool,
    pub is_synchronous: bool,
    pub context: ContextHandle,
    pub ordinal: Ordinal,
    pub buffer: BufferId,
    pub allocation: Span,
}

impl Answers {
    pub fn has_context(&self) -> bool {
        self.context != ContextHandle::default()
    }
}

/// A `CUipcMemHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

macro_rules! functions {
    ($($field:ident = $symbol:literal($($argument:ty),*);)*) => {
        /// `CUdeviceptr` is as wide as a pointer, and is passed like one.
        pub struct Driver {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> Code,)*
            /// CUDA 12.0 lacks it.
            context_set_flags: Option<unsafe extern "C" fn(c_uint) -> Code>,
            _library: Library,
        }

        impl Driver {
            pub fn new(library: Library) -> Result<Driver> {
                let too_old = |symbol| {
                    Status::Unsupported.because(format!("the CUDA driver lacks {symbol}; rucx needs that of CUDA 12 or later"))
                };
                Ok(Driver {
                    // SAFETY: this is the function's signature, and the library lives as long as the pointer.
                    $($field: *unsafe { library.get($symbol.as_bytes()) }.map_err(|_| too_old($symbol))?,)*
                    // SAFETY: likewise.
                    context_set_flags: unsafe { library.get(b"cuCtxSetFlags") }.ok().map(|symbol| *symbol),
                    _library: library,
                })
            }
        }
    };
}

functions! {
    init = "cuInit"(c_uint);
    error_string = "cuGetErrorString"(Code, *mut *const c_char);
    device_get = "cuDeviceGet"(*mut Device, Ordinal);
    primary_retain = "cuDevicePrimaryCtxRetain"(*mut ContextHandle, Device);
    primary_release = "cuDevicePrimaryCtxRelease_v2"(Device);
    primary_state = "cuDevicePrimaryCtxGetState"(Device, *mut c_uint, *mut c_int);
    context_device = "cuCtxGetDevice"(*mut Device);
    context_current = "cuCtxGetCurrent"(*mut ContextHandle);
    context_id = "cuCtxGetId"(ContextHandle, *mut ContextId);
    context_flags = "cuCtxGetFlags"(*mut c_uint);
    context_push = "cuCtxPushCurrent_v2"(ContextHandle);
    context_pop = "cuCtxPopCurrent_v2"(*mut ContextHandle);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut CaptureMode);
    get_attribute = "cuPointerGetAttribute"(*mut c_void, Attribute, *mut u8);
    get_attributes = "cuPointerGetAttributes"(c_uint, *const Attribute, *const *mut c_void, *mut u8);
    set_attribute = "cuPointerSetAttribute"(*const c_void, Attribute, *mut u8);
    allocate = "cuMemAlloc_v2"(*mut *mut u8, usize);
    allocate_managed = "cuMemAllocManaged"(*mut *mut u8, usize, c_uint);
    free = "cuMemFree_v2"(*mut u8);
    host_allocate = "cuMemHostAlloc"(*mut *mut u8, usize, c_uint);
    host_free = "cuMemFreeHost"(*mut u8);
    host_register = "cuMemHostRegister_v2"(*mut u8, usize, c_uint);
    host_unregister = "cuMemHostUnregister"(*mut u8);
    stream_create = "cuStreamCreate"(*mut StreamHandle, c_uint);
    stream_destroy = "cuStreamDestroy_v2"(StreamHandle);
    stream_is_capturing = "cuStreamIsCapturing"(StreamHandle, *mut c_int);
    stream_query = "cuStreamQuery"(StreamHandle);
    stream_wait = "cuStreamSynchronize"(StreamHandle);
    copy = "cuMemcpyAsync"(*mut u8, *mut u8, usize, StreamHandle);
    copy_peer = "cuMemcpyPeerAsync"(*mut u8, ContextHandle, *mut u8, ContextHandle, usize, StreamHandle);
    fill = "cuMemsetD8Async"(*mut u8, u8, usize, StreamHandle);
    ipc_export = "cuIpcGetMemHandle"(*mut IpcHandle, *mut u8);
    ipc_open = "cuIpcOpenMemHandle_v2"(*mut *mut u8, IpcHandle, c_uint);
    ipc_close = "cuIpcCloseMemHandle"(*mut u8);
    chunk_retain = "cuMemRetainAllocationHandle"(*mut ChunkHandle, usize);
    chunk_release = "cuMemRelease"(ChunkHandle);
    export_chunk = "cuMemExportToShareableHandle"(*mut c_void, ChunkHandle, HandleTypes, u64);
    import_chunk = "cuMemImportFromShareableHandle"(*mut ChunkHandle, *const c_void, HandleTypes);
    reserve = "cuMemAddressReserve"(*mut *mut u8, usize, usize, *mut u8, u64);
    unreserve = "cuMemAddressFree"(*mut u8, usize);
    map = "cuMemMap"(*mut u8, usize, usize, ChunkHandle, u64);
    unmap = "cuMemUnmap"(*mut u8, usize);
    set_access = "cuMemSetAccess"(*mut u8, usize, *const AccessRule, usize);
    device_attribute = "cuDeviceGetAttribute"(*mut c_int, DeviceAttribute, Device);
    range_handle = "cuMemGetHandleForAddressRange"(*mut c_int, usize, usize, c_int, u64);
    flush_writes = "cuFlushGPUDirectRDMAWrites"(c_int, c_int);
}

/// Wraps functions that take only values, and those that also answer through their first or last argument.
macro_rules! wrappers {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $answer:ident: $answered:ty)? = $field:ident($($passed:expr),*);)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, $($argument: $type,)* $($answer: &mut $answered)?) -> Code {
            // SAFETY: the function writes nothing of ours but its answer.
            unsafe { (self.$field)($($passed),*) }
        }
    )*};
}

impl Driver {
    wrappers! {
        /// It may be called any number of times.
        fn start() = init(0);
        fn device(ordinal: Ordinal) -> device: Device = device_get(device, ordinal);
        fn retain_primary(device: Device) -> handle: ContextHandle = primary_retain(handle, device);
        fn release_primary(device: Device) = primary_release(device);
        fn is_primary_active(device: Device) -> is_active: c_int = primary_state(device, &mut 0, is_active);
        fn current_device() -> device: Device = context_device(device);
        fn current() -> handle: ContextHandle = context_current(handle);
        fn current_flags() -> flags: c_uint = context_flags(flags);
        fn identify(handle: ContextHandle) -> id: ContextId = context_id(handle, id);
        fn push(handle: ContextHandle) = context_push(handle);
        fn pop() = context_pop(&mut ContextHandle::default());
        fn swap_capture_mode() -> mode: CaptureMode = exchange_capture_mode(mode);
        /// It fails where using the stream would spoil a graph that is being captured.
        fn may_use(stream: StreamHandle) = stream_is_capturing(stream, &mut 0);
        fn query(stream: StreamHandle) = stream_query(stream);
        fn wait(stream: StreamHandle) = stream_wait(stream);
        /// Has the application's copies to the allocation at `address` finish before they return.
        fn make_synchronous(address: *mut u8) = set_attribute(ptr::from_ref::<c_uint>(&1).cast(), Attribute::SYNC_MEMOPS, address);
        fn export(allocation: Span) -> handle: IpcHandle = ipc_export(handle, allocation.start());
        fn retain_chunk(address: usize) -> handle: ChunkHandle = chunk_retain(handle, address);
        fn release_chunk(handle: ChunkHandle) = chunk_release(handle);
        fn attribute(attribute: DeviceAttribute, device: Device) -> value: c_int = device_attribute(value, attribute, device);
        /// Shows what RDMA devices have written in this context to the kernels of every device.
        fn flush_remote_writes() = flush_writes(CURRENT_CONTEXT, TO_ALL_DEVICES);
    }

    /// A dma-buf of whole pages of device memory.
    pub fn dma_buf(&self, pages: Extent, buffer: &mut Option<OwnedFd>) -> Code {
        const DMA_BUF: c_int = 1;
        let mut fd = -1;
        // SAFETY: it writes only the descriptor, which is then ours.
        unsafe {
            let code = (self.range_handle)(&mut fd, pages.start, pages.len, DMA_BUF, 0);
            *buffer = (code == Code::SUCCESS && fd >= 0).then(|| OwnedFd::from_raw_fd(fd));
            code
        }
    }

    /// False if the driver refuses, or is too old.
    pub fn set_current_flags(&self, flags: c_uint) -> bool {
        // SAFETY: it takes only a value.
        self.context_set_flags.is_some_and(|set| unsafe { set(flags) } == Code::SUCCESS)
    }

    #[inline(always)]
    fn attributes<const N: usize>(&self, asked: &[Attribute; N], address: *mut u8) -> Result<[u64; N], Code> {
        // The driver runs only on little-endian machines, where a narrower answer fills the low end of its word.
        let mut words = [0u64; N];
        let places = words.each_mut().map(|word| ptr::from_mut(word).cast::<c_void>());
        // SAFETY: no answer is wider than its word, and any address may be asked about.
        let code = unsafe { (self.get_attributes)(N as c_uint, asked.as_ptr(), places.as_ptr(), address) };
        if code == Code::SUCCESS { Ok(words) } else { Err(code) }
    }

    /// The chunk of a device's memory at an address that was mapped by hand.
    pub fn chunk_at(&self, address: usize) -> Option<Chunk> {
        use Attribute as A;
        let address = ptr::without_provenance_mut(address);
        let asked = [A::MEMORY_TYPE, A::BUFFER_ID, A::DEVICE_ORDINAL, A::HANDLE_TYPES];
        let [kind, buffer, ordinal, handles] = self.attributes(&asked, address).ok()?;
        (kind == DEVICE_MEMORY).then_some(())?;
        // NVIDIA documents these only for the call that takes one attribute.
        let [start, len, block] = [A::MAPPING_START, A::MAPPING_SIZE, A::BLOCK_ID].map(|attribute| {
            let mut word = 0u64;
            // SAFETY: each answer is one word, and any address may be asked about.
            let code = unsafe { (self.get_attribute)(ptr::from_mut(&mut word).cast(), attribute, address) };
            (code == Code::SUCCESS).then_some(word)
        });
        Some(Chunk {
            extent: Extent::new(start? as usize, len? as usize),
            buffer: BufferId(buffer),
            block: BlockId(block?),
            ordinal: Ordinal(ordinal as c_int),
            handles: HandleTypes::from_bits_truncate(handles as c_uint),
        })
    }

    pub fn ask(&self, address: *mut u8) -> Result<Answers, Code> {
        use Attribute as A;
        const ASKED: [A; 8] = [
            A::MEMORY_TYPE,
            A::IS_MANAGED,
            A::SYNC_MEMOPS,
            A::CONTEXT,
            A::DEVICE_ORDINAL,
            A::BUFFER_ID,
            A::RANGE_START,
            A::RANGE_SIZE,
        ];
        let [kind, is_managed, is_synchronous, context, ordinal, buffer, start, len] =
            self.attributes(&ASKED, address)?;
        Ok(Answers {
            kind,
            is_managed: is_managed != 0,
            is_synchronous: is_synchronous != 0,
            context: ContextHandle(context as usize),
            ordinal: Ordinal(ordinal as c_int),
            buffer: BufferId(buffer),
            allocation: Span::new(ptr::with_exposed_provenance_mut(start as usize), len as usize),
        })
    }

    /// The outcome of a call that was to do `action`.
    #[inline]
    pub fn check(&self, action: &str, code: Code) -> Result<()> {
        if code == Code::SUCCESS { Ok(()) } else { Err(self.failure(action, code)) }
    }

    #[cold]
    fn failure(&self, action: &str, code: Code) -> Error {
        let mut text = ptr::null();
        // SAFETY: the driver stores a static string, or null for a code that it does not know.
        let text = unsafe {
            let _ = (self.error_string)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let status = match code {
            Code::INVALID_VALUE => Status::InvalidParam,
            Code::OUT_OF_MEMORY => Status::NoMemory,
            Code::STUB_LIBRARY | Code::NO_DEVICE => Status::NoDevice,
            Code::NOT_SUPPORTED => Status::Unsupported,
            _ => Status::Io,
        };
        status.because(format!("cannot {action}: {} (CUDA error {})", text.to_string_lossy(), code.0))
    }
}
