//! A region that only one endpoint uses, and what that must hold once all has taken effect.

use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::{Bytes, Mapping, Placement, RemoteAddress};

use super::buffer::data;
use super::worker::Worker;
use crate::access::Access;
use crate::datatype::HeapBuf;
use crate::memory::{Backing, Memory, Region, RemoteKey};

/// An area begins with the word for atomics.
pub const WORD: usize = 8;

/// What memory the areas have.
#[derive(Clone, Copy)]
pub enum Areas {
    /// Peers map it, if their transport can.
    Allocated,
    /// None can, as with the program's own.
    Registered,
}

pub struct Area {
    pub region: Region,
    key: RemoteKey,
    pub expected: Vec<u8>,
    /// The last operation that has changed it.
    pub changed_by: usize,
}

impl Area {
    /// It has `len` bytes behind its word. A device that runs the atomics may refuse it.
    pub fn new(owner: &Arc<Memory>, len: usize, areas: Areas) -> Option<Area> {
        let (len, anywhere) = (WORD + len, Placement::ANYWHERE);
        let region = match areas {
            Areas::Allocated => Region::allocate(owner, len, anywhere, Access::all()),
            Areas::Registered => Region::backed_by(
                owner,
                Backing::Private(Mapping::private(len, anywhere).unwrap()),
                Access::all(),
            ),
        };
        let (region, expected) = (region.ok()?, data(1000, len).to_vec());
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        owner.regions.write(region.id(), key.address(), Bytes::of(&expected)).unwrap();
        Some(Area { region, key, expected, changed_by: 0 })
    }

    pub fn target(&self, offset: usize) -> (RemoteAddress, RemoteKey) {
        (self.key.address().offset(offset), self.key.clone())
    }

    pub fn contents(&self, owner: &Worker) -> Vec<u8> {
        let (whole, mut contents) = ([(self.key.address(), self.expected.len())], Vec::new());
        let regions = &owner.state.cx.memory.regions;
        let keep = |bytes: Result<Bytes<'_>>| HeapBuf::copy_of(bytes?).map(|copy| contents = copy.to_vec());
        regions.read(self.region.id(), whole.into_iter(), keep).unwrap();
        contents
    }
}
