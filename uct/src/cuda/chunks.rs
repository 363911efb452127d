//! Memory that a program maps by hand, as PyTorch's expandable segments are: chunks from `cuMemCreate`, side by side.
//!
//! One buffer may lie in many chunks, and the program may put another chunk at the same address at any time.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use rucx_ucs::fork::PerProcess;
use rucx_ucs::rcache::Extent;
use rucx_ucs::{Result, Status};

use super::driver::{BufferId, Chunk, ChunkHandle, Code, Driver, HandleTypes};

static SECRET: PerProcess<RandomState> = PerProcess::new(RandomState::new);

/// Whether `address` lies in a chunk.
pub(super) fn is_chunked(driver: &Driver, address: usize) -> bool {
    let mut handle = ChunkHandle::default();
    driver.retain_chunk(address, &mut handle) == Code::SUCCESS
        && driver.release_chunk(handle) == Code::SUCCESS
}

/// The chunks that some memory lies in, in order. There is at least one.
pub(super) struct Chunks(Vec<Chunk>);

impl Chunks {
    /// It fails unless all of `memory` is mapped, and on a device.
    pub fn of(driver: &Driver, memory: Extent) -> Result<Chunks> {
        let (mut chunks, mut at) = (Vec::new(), memory.start);
        while at < memory.end() || chunks.is_empty() {
            let chunk = driver.chunk_at(at).filter(|chunk| chunk.extent.covers(Extent::new(at, 1)));
            let chunk =
                chunk.ok_or_else(|| Status::InvalidAddr.because("a part of it is not mapped on a device"))?;
            at = chunk.extent.end();
            chunks.try_reserve(1)?;
            chunks.push(chunk);
        }
        Ok(Chunks(chunks))
    }

    pub fn each(&self) -> impl Iterator<Item = &Chunk> {
        self.0.iter()
    }

    pub fn extent(&self) -> Extent {
        self.each().map(|chunk| chunk.extent).reduce(Extent::hull).unwrap_or_default()
    }

    /// It changes when any of them is replaced. Only this process can work it out, so whoever knows it was told.
    pub fn id(&self) -> BufferId {
        let mut hasher = SECRET.get().build_hasher();
        self.each().for_each(|chunk| (chunk.extent, chunk.buffer.0, chunk.block.0).hash(&mut hasher));
        BufferId(hasher.finish())
    }

    /// Whether the program asked, as it made each, for a kind of handle that another process can import.
    pub fn are_shareable(&self) -> bool {
        self.each().all(|chunk| chunk.handles.intersects(HandleTypes::DESCRIPTOR | HandleTypes::FABRIC))
    }
}
