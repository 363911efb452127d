//! Queues whose length follows the traffic, so that growing one can fail.

use std::collections::VecDeque;

use rucx_ucs::Result;

#[inline(always)]
pub(crate) fn try_push<T>(queue: &mut VecDeque<T>, item: T) -> Result<()> {
    if queue.len() == queue.capacity() {
        queue.try_reserve(1)?;
    }
    queue.push_back(item);
    Ok(())
}
