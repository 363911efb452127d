//! A region of whichever kind of memory a test was asked to use.

use rucx_ucp::{Access, Context, GpuBuffer, GpuRegion, MemoryType, Region, RegionId};
use rucx_ucs::Result;

pub enum AnyRegion {
    Host(Region),
    Gpu(GpuRegion),
}

macro_rules! either {
    ($this:expr, $region:ident => $host:expr, $gpu:expr) => {
        match $this {
            AnyRegion::Host($region) => $host,
            AnyRegion::Gpu($region) => $gpu,
        }
    };
    ($this:expr, $region:ident => $both:expr) => {
        either!($this, $region => $both, $both)
    };
}

impl AnyRegion {
    /// `len` zeros, to which peers may do anything.
    pub fn allocate(context: &Context, kind: MemoryType, len: usize) -> Result<AnyRegion> {
        Ok(match kind {
            MemoryType::Host => AnyRegion::Host(context.allocate(len, Access::all())?),
            _ => AnyRegion::Gpu(context.register_gpu(GpuBuffer::new(kind, len)?, Access::all())?),
        })
    }

    pub fn id(&self) -> RegionId {
        either!(self, region => region.id())
    }

    pub fn packed_key(&self) -> Vec<u8> {
        either!(self, region => region.packed_key())
    }

    pub fn counted_key(&self) -> Result<Vec<u8>> {
        either!(self, region => region.counted_key())
    }

    pub fn len(&self) -> usize {
        either!(self, region => region.len(), region.buffer().len())
    }

    pub fn as_ptr(&self) -> *mut u8 {
        either!(self, region => region.as_ptr(), region.buffer().as_ptr())
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        either!(self, region => region.read(offset, into), region.buffer().read(offset, into))
    }

    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        either!(self, region => region.write(offset, from))
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        either!(self, region => region.to_vec(), region.buffer().to_vec())
    }
}
