//! A memory handle: a buffer that the program has mapped, and whose registrations therefore last.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::sync::Mutex;
use rucx_uct::Span;
use rucx_uct::registration::{Access, Class, Extent, Region};

use crate::types::IfaceId;

/// Keeps a region registered until it is unmapped.
#[derive(Clone)]
pub struct Memh(Arc<Held>);

struct Held {
    memory: Span,
    pins: Mutex<Vec<Kept>>,
    /// Set once it has been unmapped, or has proved too much to pin. Each further try would empty the caches.
    is_refused: AtomicBool,
    /// Set once it has turned out that nothing would tell us if its pages were replaced.
    is_unwatched: AtomicBool,
    /// Set once its remote key has been packed, after which a peer may write through the published pins.
    is_key_out: AtomicBool,
    has_published: bool,
    is_allocated: bool,
}

struct Kept {
    iface: IfaceId,
    loan: Loan,
    access: Access,
    /// Whether it is the one in the region's remote key.
    is_published: bool,
}

/// A share in one of a region's registrations. Unmapping may take a published one back.
#[derive(Clone)]
pub(crate) struct Loan(Arc<Mutex<Option<Region>>>);

impl Loan {
    fn new(pin: Region) -> Loan {
        Loan(Arc::new(Mutex::new(Some(pin))))
    }

    pub fn with<T>(&self, read: impl FnOnce(&Region) -> T) -> Option<T> {
        self.0.lock().as_ref().map(read)
    }
}

/// Whether a region stays mapped until an operation on its memory has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenure {
    /// The program has passed its handle, or its memory ends with it.
    Assured,
    /// It merely covers the buffer. Were its published pin used, unmapping could end that under a transfer.
    Unknown,
}

pub(crate) fn extent(span: Span) -> Extent {
    Extent::new(span.start().addr(), span.len())
}

/// All that a device allows on memory that it has pinned for `access`.
pub(crate) fn widest(access: Access) -> Access {
    match access.class() {
        Class::ReadOnly => Access::SEND | Access::WRITE | Access::REMOTE_READ,
        Class::ReadWrite => Access::all(),
    }
}

impl Memh {
    /// `published` are the pins that peers use.
    pub(crate) fn new(memory: Span, published: Vec<(IfaceId, Region)>, is_allocated: bool) -> Memh {
        let has_published = !published.is_empty();
        let keep = |(iface, pin): (_, Region)| Kept {
            iface,
            access: pin.access(),
            loan: Loan::new(pin),
            is_published: true,
        };
        Memh(Arc::new(Held {
            memory,
            pins: Mutex::new(published.into_iter().map(keep).collect()),
            is_refused: false.into(),
            is_unwatched: false.into(),
            is_key_out: false.into(),
            has_published,
            is_allocated,
        }))
    }

    pub(crate) fn note_key_out(&self) {
        self.0.is_key_out.store(true, Relaxed);
    }

    /// Whether it can stand in for a registration of `part`.
    pub(crate) fn covers(&self, part: Span) -> bool {
        self.covers_for(part, Tenure::Assured)
    }

    pub(crate) fn covers_for(&self, part: Span, tenure: Tenure) -> bool {
        let Held { memory, is_refused, is_unwatched, has_published, .. } = &*self.0;
        memory.covers(part)
            && match tenure {
                Tenure::Assured => *has_published || !is_refused.load(Relaxed),
                Tenure::Unknown => !is_refused.load(Relaxed) && !is_unwatched.load(Relaxed),
            }
    }

    /// Its registration with a device, which `register` makes if there is none that will do.
    pub(crate) fn pin(
        &self,
        iface: IfaceId,
        access: Access,
        tenure: Tenure,
        register: impl FnOnce(Extent, Access) -> Option<Region>,
    ) -> Option<Loan> {
        let (held, mut pins) = (&*self.0, self.0.pins.lock());
        let (is_assured, is_for_peer) = (tenure == Tenure::Assured, access.contains(Access::REMOTE_READ));
        // A peer may read even after a forced close and an unmap, so it needs a pin that can safely outlive the region.
        let may_outlive = held.is_allocated && !held.is_key_out.load(Relaxed);
        let serves = |kept: &Kept| {
            kept.iface == iface
                && kept.access.contains(access)
                && match kept.is_published {
                    true => is_assured && (!is_for_peer || may_outlive),
                    false if is_for_peer && kept.access.class() != Class::ReadOnly => false,
                    false => is_assured || kept.loan.with(Region::is_watched) == Some(true),
                }
        };
        if !is_assured {
            // A program may have freed the memory first, and got the same addresses again.
            pins.retain(|kept| !(serves(kept) && kept.loan.with(Region::is_outdated) == Some(true)));
        }
        if let Some(kept) = pins.iter().find(|kept| serves(kept)) {
            return Some(kept.loan.clone());
        }
        pins.try_reserve(1).ok().filter(|()| !held.is_refused.load(Relaxed))?;
        let Some(pin) = register(extent(held.memory), widest(access)) else {
            held.is_refused.store(true, Relaxed);
            return None;
        };
        let (access, may_keep) = (pin.access(), is_assured || pin.is_watched());
        let loan = Loan::new(pin);
        if may_keep {
            pins.push(Kept { iface, loan: loan.clone(), access, is_published: false });
        } else {
            held.is_unwatched.store(true, Relaxed);
        }
        Some(loan)
    }

    /// Gives up the registrations that neither a peer nor a transfer needs. True if there were any.
    pub(crate) fn shed(&self) -> bool {
        // The caller may be inside `pin`.
        let Some(mut pins) = self.0.pins.try_lock() else { return false };
        let before = pins.len();
        pins.retain(|kept| kept.is_published || Arc::strong_count(&kept.loan.0) > 1);
        let has_shed = pins.len() < before;
        // Two regions that do not fit together would otherwise keep pushing each other out.
        self.0.is_refused.fetch_or(has_shed, Relaxed);
        has_shed
    }

    /// Ends its registrations. A transfer keeps the one that it uses, unless a peer could write through that. A posted
    /// receive may keep the handle for long.
    pub(crate) fn close(&self) {
        self.0.is_refused.store(true, Relaxed);
        let pins = std::mem::take(&mut *self.0.pins.lock());
        for kept in pins.iter().filter(|kept| kept.is_published && self.0.is_key_out.load(Relaxed)) {
            let pin = kept.loan.0.lock().take();
            drop(pin);
        }
    }
}
