//! The flags of every biased lock in the process.
//!
//! Through this list a forked child disables the locks that it inherits, and a thread that logs learns that it owns
//! one. So an owner needs neither a look at the fork epoch nor a thread-local. Entries are reused but never freed.

use std::ops::Deref;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::dekker::Flags;
use crate::fork::{self, GrowingList};
use crate::sys::this_thread;

static ALL: GrowingList<Entry> = GrowingList::new();

/// Each owner writes its entry all the time, and processors fetch cache lines in pairs.
#[repr(C, align(128))]
struct Entry {
    flags: Flags,
    is_taken: AtomicBool,
}

/// Flags that are in the list.
pub struct ListedFlags(&'static Entry);

impl ListedFlags {
    /// As after [`Flags::reset`].
    pub fn new(is_fenced: bool) -> ListedFlags {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| fork::call_in_each_child(mark_all_inherited));
        let reused = ALL.iter().find(|entry| !entry.is_taken.swap(true, Acquire));
        let entry =
            reused.unwrap_or_else(|| ALL.push(Entry { flags: Flags::default(), is_taken: true.into() }));
        entry.flags.reset(is_fenced);
        ListedFlags(entry)
    }
}

impl Deref for ListedFlags {
    type Target = Flags;

    #[inline(always)]
    fn deref(&self) -> &Flags {
        &self.0.flags
    }
}

impl Drop for ListedFlags {
    fn drop(&mut self) {
        self.reset(false);
        self.0.is_taken.store(false, Release);
    }
}

extern "C" fn mark_all_inherited() {
    ALL.iter().for_each(|entry| entry.flags.mark_inherited());
}

/// True if this thread owns a lock, which will then hand over the log's backlog as it is released.
pub fn note_logging() -> bool {
    ALL.iter().any(|entry| entry.flags.note_logging(this_thread()))
}
