//! One address space across ranks, in which moving data looks like `memcpy`.
//!
//! Ranks meet as a [`Group`]. They contribute host and device memory to a [`Pool`], which they join and leave at
//! any time, or together create a [`Segment`], which has the same addresses in all.
//!
//! ```
//! use rucx_gmem::{Group, Memory, Options, PoolId, PoolOptions, Rank};
//!
//! let group = Group::connect(Options::new("tcp://127.0.0.1:0").size(1).rank(Rank(0)))?;
//! let pool = group.pool(PoolId(0), PoolOptions::new().share(Memory::Host, 2 << 20))?;
//! pool.join()?;
//! group.barrier()?;
//!
//! let next = Rank((group.rank().0 + 1) % group.size() as u32);
//! let theirs = pool.address(Memory::Host, next).unwrap();
//! pool.put(theirs + 64, b"hello")?;
//! let mut bytes = [0; 5];
//! pool.get(&mut bytes, theirs + 64)?;
//! assert_eq!(&bytes, b"hello");
//! # Ok::<(), rucx_gmem::Error>(())
//! ```

pub mod limits;

mod address;
mod agreement;
mod group;
mod ids;
mod launcher;
mod mapping;
mod options;
mod pool;
mod registered;
mod segment;
mod space;
mod store;
mod transfer;

pub use rucx_ucp::{Config, Error, GpuBuffer, MemoryType, Result, Status, settings};
pub use rucx_ucs::identity::Rank;

pub use self::address::{GlobalAddress, Location, Memory};
pub use self::group::{Group, Subgroup};
pub use self::ids::{Number, PoolId, SegmentId};
pub use self::options::Options;
pub use self::pool::{Pool, PoolOptions, Scope};
pub use self::registered::Registered;
pub use self::segment::Segment;
pub use self::space::Reach;
pub use self::store::{Secret, Server, Store, Watch};
pub use self::transfer::{Direction, Transfer};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/global-memory.md")]
struct Manual;
