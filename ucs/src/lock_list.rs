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
use crate::tsan::StandIn;

static ALL: GrowingList<Entry> = GrowingList::new();

/// Each owner writes its entry all the time, and processors fetch cache lines in pairs.
#[repr(C, align(128))]
pub struct Entry {
    pub flags: Flags,
    /// Does the excluding under ThreadSanitizer, which knows it by its address.
    pub stand_in: Option<StandIn>,
    is_taken: AtomicBool,
}

/// An entry of the list, for as long as a lock has it.
pub struct Listed(&'static Entry);

impl Listed {
    /// As after [`Flags::reset`].
    pub fn new(is_fenced: bool) -> Listed {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| fork::call_in_each_child(mark_all_inherited));
        let reused = ALL.iter().find(|entry| !entry.is_taken.swap(true, Acquire));
        let entry = reused.unwrap_or_else(|| {
            ALL.push(Entry { flags: Flags::default(), stand_in: StandIn::if_needed(), is_taken: true.into() })
        });
        // The stand-in is on the slow path, which a fenced lock always takes.
        entry.flags.reset(is_fenced || entry.stand_in.is_some());
        Listed(entry)
    }
}

impl Deref for Listed {
    type Target = Entry;

    #[inline(always)]
    fn deref(&self) -> &Entry {
        self.0
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.stand_in.iter().for_each(StandIn::follow_all);
        self.flags.reset(false);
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
