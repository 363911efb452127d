//! Keeping our copies behind the application's `cudaMemcpy`, which may return before it has written.
//!
//! Our streams wait for no others, so the driver is told to finish such a copy before it returns.

use std::ffi::c_uint;

use rucx_ucs::Result;
use rucx_ucs::fork::PerProcess;
use rucx_ucs::sync::Mutex;

use super::context::Gpu;
use super::driver::{Code, ContextId, StreamHandle};
use crate::types::Span;

/// `CU_CTX_SYNC_MEMOPS`.
const SYNCHRONOUS_COPIES: c_uint = 0x80;
/// Forgetting a context, which may be long gone, costs it only one more wait.
const MAX_SETTLED: usize = 64;

/// The contexts that have finished every copy from before they were made synchronous.
static SETTLED: PerProcess<Mutex<Vec<ContextId>>> = PerProcess::new(Mutex::default);

/// Returns once the application's copies to `memory`, which `gpu` holds, have been written.
pub(super) fn follow_copies(gpu: Gpu, memory: Span) -> Result<()> {
    if gpu.code_of(|driver| driver.make_synchronous(memory.start())) == Code::SUCCESS {
        return Ok(());
    }
    // Memory that is mapped by hand refuses that. It belongs to no context, so this thread's may have copied to it.
    Gpu::current(gpu.driver)
        .filter(|own| own.id != gpu.id)
        .into_iter()
        .chain([gpu])
        .try_for_each(follow_all_copies)
}

/// Makes a whole context synchronous. One that cannot be is waited for each time.
fn follow_all_copies(gpu: Gpu) -> Result<()> {
    gpu.run("wait for the program's own copies", |driver| {
        let mut flags = 0;
        let is_known = driver.current_flags(&mut flags) == Code::SUCCESS;
        let was_set = flags & SYNCHRONOUS_COPIES != 0;
        if was_set && SETTLED.get().lock().contains(&gpu.id) {
            return Code::SUCCESS;
        }
        SETTLED.get().lock().retain(|id| *id != gpu.id);
        // Only when it is not set, since setting it waits for the program's other threads.
        let is_set = was_set || is_known && driver.set_current_flags(flags | SYNCHRONOUS_COPIES);
        // This fails, and harms nothing, where the wait would spoil a graph that is being captured.
        let code = match driver.may_use(StreamHandle::LEGACY) {
            Code::SUCCESS => driver.wait(StreamHandle::LEGACY),
            refusal => refusal,
        };
        if is_set && code == Code::SUCCESS {
            let mut settled = SETTLED.get().lock();
            settled.insert(0, gpu.id);
            settled.truncate(MAX_SETTLED);
        }
        code
    })
}
