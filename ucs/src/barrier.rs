//! The heavy half of an asymmetric memory barrier: the rare side calls `membarrier`, so that the frequent side needs
//! only to keep its compiler from reordering. Together they order like two full fences.

use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::fork::PerProcess;

static IS_AVAILABLE: AtomicBool = AtomicBool::new(false);

/// Frees the owners of later locks from fencing, if the kernel lets us.
///
/// Call it before starting threads: with several, the kernel takes milliseconds over it.
pub fn prepare() {
    // The child of a fork has no thread that would finish its parent's.
    static REGISTER: PerProcess<Once> = PerProcess::new(Once::new);
    REGISTER.get().call_once(|| match membarrier(MembarrierCommand::RegisterPrivateExpedited) {
        Ok(()) => IS_AVAILABLE.store(true, Relaxed),
        Err(error) => crate::info!("membarrier is refused ({error}): using ordinary fences"),
    });
}

/// Whether [`heavy`] is expected to work. A seccomp filter may end that at any time.
pub(crate) fn is_available() -> bool {
    IS_AVAILABLE.load(Relaxed)
}

/// Makes every running thread of the process fence. False if that is refused.
pub(crate) fn heavy() -> bool {
    let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) else { return true };
    if IS_AVAILABLE.swap(false, Relaxed) {
        crate::info!("membarrier is now refused ({error}): using ordinary fences");
    }
    false
}
