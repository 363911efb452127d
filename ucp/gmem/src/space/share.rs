//! What this rank contributes, and how it describes that to the others.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering, fence};

use rucx_ucp::raw::{Access, Context, MemoryType, Region, Span};
use rucx_ucs::Result;
use rucx_ucs::identity::{Identity, Place};
use serde::{Deserialize, Serialize};

use crate::Memory;
use crate::mapping::Mapping;

/// What the store passes to the other members. Whoever has it can reach the memory.
#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    pub identity: Identity,
    pub place: Place,
    pub worker: Vec<u8>,
    pub presence: Vec<u8>,
    /// The packed key of each share.
    pub keys: [Option<Vec<u8>>; 2],
}

/// One kind of memory.
pub(crate) struct Share {
    pub region: Region,
    /// Dropped after the region that lies in it.
    _file: Option<Mapping>,
}

impl Share {
    pub fn allocate(context: &Context, memory: Memory, len: usize) -> Result<Share> {
        let region = match memory {
            Memory::Host => context.allocate(len, None, Access::all()),
            Memory::Device => context.allocate_on(MemoryType::Cuda, len, Access::all()),
        };
        region
            .map(Share::from)
            .map_err(|error| error.context(format_args!("cannot get {len} bytes of {memory} memory")))
    }

    /// Host memory in place of a reservation. If that fails, the addresses may stay reserved.
    pub fn allocate_in(context: &Context, reservation: Mapping) -> Result<Share> {
        // SAFETY: nothing else has these addresses.
        unsafe { context.allocate_over(reservation.into_span(), Access::all()) }.map(Share::from)
    }

    pub fn of_file(context: &Context, file: Mapping) -> Result<Share> {
        // SAFETY: the share keeps the mapping for longer than the region.
        Ok(Share { region: unsafe { context.map(file.span(), Access::all()) }?, _file: Some(file) })
    }
}

impl From<Region> for Share {
    fn from(region: Region) -> Share {
        Share { region, _file: None }
    }
}

/// A word that its owner clears before it frees its shares. Freed memory reads as zeros, and does not fault;
/// so a neighbour that finds the word still set after a copy knows that the copy was good.
#[derive(Clone, Copy)]
pub(super) struct Presence(Span);

impl Presence {
    pub const LEN: usize = size_of::<AtomicU64>();

    /// # Safety
    /// `word` must be aligned, and stay mapped for as long as this is used.
    pub unsafe fn at(word: *mut u8) -> Presence {
        Presence(Span::new(word, Presence::LEN))
    }

    #[inline(always)]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the promise made to `at`.
        unsafe { AtomicU64::from_ptr(self.0.start().cast()) }
    }

    /// Looks after the loads that came before.
    #[inline(always)]
    pub fn holds(&self) -> bool {
        fence(Ordering::Acquire);
        self.word().load(Ordering::Acquire) != 0
    }

    pub fn set(&self, is_present: bool) {
        self.word().store(is_present.into(), Ordering::SeqCst);
    }
}
