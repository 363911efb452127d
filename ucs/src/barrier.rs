//! Asymmetric memory barriers: the frequent side pays nothing, the rare side calls `membarrier`.
//!
//! A [`light`] paired with a [`heavy`] in the same process orders like two full fences. Where the call is refused,
//! `light` is a full fence.

use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

static ASYMMETRIC: AtomicBool = AtomicBool::new(false);

/// Makes light barriers free, if the kernel lets us.
///
/// Call it before starting threads: with several, the kernel takes milliseconds over it.
pub fn prepare() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| match membarrier(MembarrierCommand::RegisterPrivateExpedited) {
        Ok(()) => ASYMMETRIC.store(true, Relaxed),
        Err(error) => crate::info!("membarrier is refused ({error}): using ordinary fences"),
    });
}

/// The frequent side.
#[inline(always)]
pub fn light() {
    if ASYMMETRIC.load(Relaxed) { compiler_fence(SeqCst) } else { full() }
}

/// Inlined, because a call would cost each caller its registers.
#[cold]
#[inline(always)]
fn full() {
    fence(SeqCst);
}

/// The rare side.
pub fn heavy() {
    fence(SeqCst);
    if !ASYMMETRIC.load(Relaxed) {
        return;
    }
    if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
        // A filter was installed after `prepare`. Switch to fences, and outwait stores still buffered.
        if ASYMMETRIC.swap(false, SeqCst) {
            crate::info!("membarrier is now refused ({error}): using ordinary fences");
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
