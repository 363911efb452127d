//! The transports that this build has, and the settings that choose among them.

use rucx_ucs::config::{AnySetting, NameList, Setting};

use crate::api::{Component, REG_GROWTH, REG_OVERHEAD};
use crate::cuda::gpu;
use crate::sys::NET_DEVICES;
use crate::verbs::{Copier, Verbs};

pub(crate) static WARN_INVALID_CONFIG: Setting<bool> = Setting::new(
    "WARN_INVALID_CONFIG",
    "y",
    "Warn about a transport, device or memory domain that a setting names and that does not exist.",
);

/// Which transports may carry data.
pub static TLS: Setting<NameList> = Setting::new(
    "TLS",
    "all",
    "The transports to use, by name or alias. `sm` and `shm` stand for shm and cma; `mm`, `posix` and `sysv` \
     for shm alone; `rc`, `dc`, `ud` and `ib` for verbs; `cuda` for cuda_ipc, which brings shm and cma with it \
     where a CUDA driver is installed. A leading ^ excludes the list instead; `^posix`, \
     `^rc_x` and `^ud` leave shm and verbs in, as UCX has another of each. A worker always reaches itself through self, \
     and a GPU through cuda_copy.",
);

/// Whether peers on one host may share memory.
pub(crate) static SHM_DEVICES: Setting<NameList> = Setting::new(
    "SHM_DEVICES",
    "all",
    "The devices to use within a host. There is one, `memory`, so `^memory` turns off shm and cma.",
);

/// The device that [`SHM_DEVICES`] may name, and the components that are on it.
pub(crate) const MEMORY_DEVICE: &str = "memory";
pub(super) const ON_MEMORY_DEVICE: [&dyn Component; 2] = [&crate::shm::Shm, &crate::cma::CrossMemory];

/// A transfer by GPUDirect whose rail fails is finished with the GPU's own copies.
pub(super) const VERBS: Verbs =
    Verbs(Copier { is_on_gpu: |memory| matches!(gpu::locate(memory), Ok(Some(_))), by_gpu: gpu::copy });

static COMPONENTS: &[&dyn Component] = &[
    &crate::local::Local,
    &crate::shm::Shm,
    &crate::cma::CrossMemory,
    &crate::tcp::Tcp,
    &VERBS,
    &crate::cuda::CudaCopy,
    &crate::cuda::CudaIpc,
];

/// Every component of this build.
pub fn components() -> &'static [&'static dyn Component] {
    COMPONENTS
}

/// Every setting that this layer reads.
pub fn settings() -> Vec<&'static dyn AnySetting> {
    let common: [&dyn AnySetting; 6] =
        [&TLS, &NET_DEVICES, &SHM_DEVICES, &WARN_INVALID_CONFIG, &REG_OVERHEAD, &REG_GROWTH];
    common
        .into_iter()
        .chain(crate::registration::SETTINGS)
        .chain(COMPONENTS.iter().flat_map(|component| component.settings().iter().copied()))
        .collect()
}
