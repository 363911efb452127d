//! The functions of `libcuda` that rucx calls. A missing one is an error, never a panic.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use libloading::os::unix::Library;
use rucx_ucs::{Error, Result, Status};

/// Pinned for every context, not only the current one.
pub const PORTABLE: c_uint = 1;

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
    const NOT_SUPPORTED: Code = Code(801);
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
}

impl StreamHandle {
    /// The default stream, which takes a program's `cudaMemcpy`.
    pub const LEGACY: StreamHandle = StreamHandle(1);
}

impl CaptureMode {
    pub const RELAXED: CaptureMode = CaptureMode(2);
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
            pub context_set_flags: Option<unsafe extern "C" fn(c_uint) -> Code>,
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
    fill = "cuMemsetD8Async"(*mut u8, u8, usize, StreamHandle);
    ipc_export = "cuIpcGetMemHandle"(*mut IpcHandle, *mut u8);
    ipc_open = "cuIpcOpenMemHandle_v2"(*mut *mut u8, IpcHandle, c_uint);
    ipc_close = "cuIpcCloseMemHandle"(*mut u8);
}

impl Driver {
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
