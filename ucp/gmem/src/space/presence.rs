//! How a neighbour learns, from one load, that a member has left or died.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use rucx_ucp::raw::Span;
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, service};

/// A word that its owner clears before it frees its shares, and that the kernel clears if the owner dies. Freed
/// memory reads as zeros, and does not fault; so a neighbour that finds the word still set after a copy knows that
/// the copy was good.
#[derive(Clone, Copy)]
pub(super) struct Presence(Span);

impl Presence {
    pub const LEN: usize = size_of::<u64>();

    /// # Safety
    /// `word` must be aligned, and stay mapped for as long as this, or its [`PresenceThread`], is used.
    pub unsafe fn at(word: *mut u8) -> Presence {
        Presence(Span::new(word, Presence::LEN))
    }

    #[inline(always)]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: the promise made to `at`.
        unsafe { AtomicU32::from_ptr(self.0.start().cast()) }
    }

    /// Looks after the loads that came before.
    #[inline(always)]
    pub fn holds(&self) -> bool {
        fence(Ordering::Acquire);
        self.word().load(Ordering::Acquire) & libc::FUTEX_TID_MASK != 0
    }

    pub fn clear(&self) {
        self.word().store(0, Ordering::SeqCst);
    }

    /// Sets the word, for no longer than this process lives.
    pub fn claim(self) -> Result<PresenceThread> {
        let ((claimed, is_claimed), (end, ended)) = (sync_channel(0), sync_channel(0));
        let thread = service::spawn("rucx-gmem-alive", move || self.keep(claimed, &ended))
            .map_err(|error| Error::os("start a thread", error))?;
        let _ = is_claimed.recv();
        Ok(PresenceThread { thread: Some((end, thread)), epoch: Epoch::now() })
    }

    /// Holds the word as a robust futex: when a thread ends, the kernel takes its id out of each word on its list.
    fn keep(self, claimed: SyncSender<()>, ended: &Receiver<()>) {
        // The head (its first entry, the way from an entry to its word, and no entry in the making), and one entry.
        let mut list = [0_usize; 4];
        let head = list.as_mut_ptr();
        let entry = head.wrapping_add(3).addr();
        // SAFETY: `head` points at the whole array.
        unsafe {
            head.cast::<[usize; 4]>().write([
                entry,
                self.0.start().addr().wrapping_sub(entry),
                0,
                head.addr(),
            ])
        };
        let register = |head: *mut usize| {
            // SAFETY: the list is withdrawn before it goes. It replaces libc's, but this thread locks no robust mutex.
            unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<[usize; 3]>()) }
        };
        if register(head) != 0 {
            let error = Error::os("register a robust futex", std::io::Error::last_os_error());
            rucx_ucs::warn!("if this rank dies, its neighbours will learn that only from the store: {error}");
        }
        self.word().store(rustix::thread::gettid().as_raw_pid() as u32, Ordering::SeqCst);
        drop(claimed);
        let _ = ended.recv();
        self.clear();
        register(ptr::null_mut());
    }
}

/// The thread whose death clears a [`Presence`]. The program's own threads may end at any time.
pub(super) struct PresenceThread {
    thread: Option<(SyncSender<()>, service::Thread)>,
    epoch: Epoch,
}

impl Drop for PresenceThread {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((end, thread)) if self.epoch.is_current() => {
                drop(end);
                thread.join();
            }
            // A forked child has no such thread.
            inherited => std::mem::forget(inherited),
        }
    }
}
