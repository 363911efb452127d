//! What this rank contributes, and how it describes that to the others.
#![allow(unsafe_code)]

use rucx_ucp::raw::{Access, Context, MemoryType, Region};
use rucx_ucs::Result;
use rucx_ucs::identity::{Identity, Place};
use serde::{Deserialize, Serialize};

use crate::Memory;
use crate::mapping::Mapping;

/// What the store passes to the other members. Whoever has it can reach the memory.
#[derive(Serialize, Deserialize)]
pub(super) struct MemberInfo {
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
