//! Mapped memory, and the keys that reach it.

use rucx_ucp::raw::{self, EndpointId, Region};
use rucx_ucs::Result;
use rucx_ucs::fork::Epoch;

use super::worker::Worker;
use crate::abi::{ucp_mem, ucp_rkey};
use crate::boundary::made_here;

pub struct Memory {
    pub region: Region,
    pub is_locked: bool,
    pub epoch: Epoch,
}

object!(Memory, ucp_mem, "the memory handle");

impl Memory {
    /// Its region, unless this is a forked child.
    pub fn our_region(&self) -> Result<&Region> {
        made_here(self.epoch).map(|()| &self.region)
    }
}

pub struct RemoteKey {
    pub raw: raw::RemoteKey,
    pub worker: &'static Worker,
    pub endpoint: EndpointId,
    pub epoch: Epoch,
}

object!(RemoteKey, ucp_rkey, "the key");
