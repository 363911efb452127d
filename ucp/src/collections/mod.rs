//! Containers that report a lack of memory instead of aborting, and that give a flood's memory back.

mod hash_list;
mod paged;
mod queue;
mod slab;
mod sparse;

pub(crate) use self::hash_list::{HashList, mix};
pub(crate) use self::paged::{List, Map, Paged, no_memory};
pub(crate) use self::queue::try_push;
pub(crate) use self::slab::{Always, Id, KEPT_SLOTS, Slab, ids};
pub(crate) use self::sparse::Sparse;
