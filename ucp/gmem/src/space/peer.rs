//! The way to another member's memory.

use std::sync::{Arc, OnceLock};

use rucx_ucp::raw::{
    Address, CloseMode, EndpointId, EndpointInfo, EndpointOptions, RemoteKey, Resource, UserData,
};
use rucx_ucs::futex::Mutex;
use rucx_ucs::identity::Place;
use rucx_ucs::{Result, Status};

use super::pool_worker::PoolWorker;
use super::share::MemberInfo;
use crate::Memory;

/// It connects on first use, so that a member costs nothing until it is copied to.
pub(super) struct Peer {
    pub worker: Arc<PoolWorker>,
    pub presence: RemoteKey,
    pub keys: [Option<RemoteKey>; 2],
    /// Only then may its memory be mapped here.
    pub is_near: bool,
    address: Address,
    name: String,
    endpoint: Mutex<Option<EndpointId>>,
    /// Known once it has answered.
    has_rdma: OnceLock<bool>,
}

impl Peer {
    pub fn new(info: &MemberInfo, name: String, worker: &Arc<PoolWorker>, here: Place) -> Result<Peer> {
        let [host, device] =
            info.keys.each_ref().map(|key| key.as_deref().map(RemoteKey::unpack).transpose());
        Ok(Peer {
            worker: worker.clone(),
            presence: RemoteKey::unpack(&info.presence)?,
            keys: [host?, device?],
            is_near: info.place == here,
            address: Address::from_bytes(&info.worker)?,
            name,
            endpoint: Mutex::default(),
            has_rdma: OnceLock::new(),
        })
    }

    /// One that has failed is replaced, since a connection may break while its member lives.
    pub fn endpoint(&self) -> Result<EndpointId> {
        // The worker's turn keeps threads apart. The lock is only held briefly, since the tree takes it.
        let entered = self.worker.raw.enter();
        if self.has_failed() {
            self.hang_up();
        }
        let known = *self.endpoint.lock();
        let connect = || {
            let options =
                EndpointOptions { name: Some(self.name.clone()), handles_errors: true, ..Default::default() };
            entered.connect(&self.address, options)
        };
        known.map_or_else(|| connect().inspect(|&endpoint| *self.endpoint.lock() = Some(endpoint)), Ok)
    }

    /// Waits for the connection while other threads go on using the worker.
    pub fn connect(&self) -> Result<(EndpointId, EndpointInfo)> {
        let endpoint = self.endpoint()?;
        let look = || self.worker.raw.enter().endpoint_info(endpoint);
        if !self.worker.drive(|| !look().is_ok_and(|info| info.lanes.is_empty() && info.error.is_none())) {
            return Err(
                Status::TimedOut.because(format!("it has not answered for {:?}", self.worker.patience))
            );
        }
        look().and_then(|info| info.error.clone().map_or(Ok((endpoint, info)), Err))
    }

    pub fn has_rdma_lane(&self, connected: &EndpointInfo) -> bool {
        let domains = self.worker.raw.context().domains();
        let is_rdma = |lane: &Resource| {
            domains.get(lane.domain).is_some_and(|domain| domain.iface_attr().transfers.is_some())
        };
        connected.lanes.iter().any(is_rdma)
    }

    /// Call it once the member has answered.
    pub fn note_lanes(&self) {
        let Some(endpoint) = self.has_rdma.get().map_or_else(|| *self.endpoint.lock(), |_| None) else {
            return;
        };
        let info = self.worker.raw.enter().endpoint_info(endpoint);
        info.into_iter().for_each(|info| _ = self.has_rdma.set(self.has_rdma_lane(&info)));
    }

    /// Whether a device stores our puts, whether or not the owner's process runs.
    pub fn is_served_by_device(&self, memory: Memory) -> bool {
        memory == Memory::Host && self.has_rdma.get() == Some(&true)
    }

    pub fn is_in_use(&self) -> bool {
        self.endpoint.lock().is_some()
    }

    pub fn has_failed(&self) -> bool {
        let Some(endpoint) = *self.endpoint.lock() else { return false };
        self.worker.raw.enter().endpoint_info(endpoint).is_ok_and(|info| info.error.is_some())
    }

    pub fn hang_up(&self) {
        let Some(endpoint) = *self.endpoint.lock() else { return };
        self.close(endpoint);
    }

    /// Cancels all that is under way on an endpoint. If that is the current one, the next use makes another.
    pub fn close(&self, endpoint: EndpointId) {
        let entered = self.worker.raw.enter();
        self.endpoint.lock().take_if(|current| *current == endpoint);
        // A forced close needs no memory, and so does not fail.
        let _ = entered.close(endpoint, CloseMode::Force, UserData::default());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.hang_up();
    }
}
