//! A case's connection, and the memory that its one-sided operations work on.

use std::net::{SocketAddr, ToSocketAddrs};

use rucx_ucp::{Access, Address, Endpoint, EndpointOptions, Error, MemoryType, Mode, RemoteKey, Worker};

use super::channel::Channel;
use super::sizes;
use super::waits::Waits;
use crate::matrix::case::Case;
use crate::matrix::protocol::{Job, Order, PeerInfo, Report, Role};
use crate::matrix::verdict::Step;
use crate::matrix::words::{Action, CompType, EpType, MrMode, TestType};
use crate::partner;
use crate::region::AnyRegion;

/// Follows the bytes that an operation may change.
pub const GUARD: &[u8] = b"<past the end!>";
/// The size of the widest element.
const ALIGNMENT: usize = 16;

pub struct Link<M: Mode> {
    pub endpoint: Endpoint<M>,
    region: Option<AnyRegion>,
    key: Option<RemoteKey>,
}

fn aligning_offset(address: u64) -> usize {
    address.wrapping_neg() as usize % ALIGNMENT
}

impl<M: Mode> Link<M> {
    pub fn connect(worker: Worker<M>, job: &Job, channel: &Channel, waits: &Waits<'_>) -> Step<Link<M>> {
        let case = &job.case;
        let is_target = job.role != Role::Client || case.test_type == TestType::Latency;
        let region = (is_target && case.action() != Action::Send)
            .then(|| region(&worker, case, job.memory))
            .transpose()?;
        let key = match &region {
            Some(region) if case.comp_type != CompType::Queue => Some(region.counted_key()?),
            region => region.as_ref().map(AnyRegion::packed_key),
        };
        let (is_connected, port) = (case.ep_type == EpType::Msg, case.fixed.service.or(job.site.port));
        let host = case.fixed.node.as_deref().unwrap_or(&job.site.host);
        let listener = match job.role {
            Role::Server if is_connected => Some(worker.listen(resolve(host, port.unwrap_or(0))?)?),
            _ => None,
        };
        let taken = listener.as_ref().map(|listener| listener.local_address().port());
        channel.report(&Report::PeerInfo(PeerInfo {
            address: worker.address().to_bytes(),
            port: taken,
            key,
        }));

        let Order::Connect(peer_info) = channel.next_order() else {
            return Err(partner::protocol_error().into());
        };
        let endpoint = match (listener, peer_info.port) {
            (Some(listener), _) => {
                worker.accept(waits.until(case.eq_wait_obj, "a connection", |way, deadline| {
                    listener.next_request().wait_by(way, deadline)
                })?)
            }
            (None, Some(taken)) => {
                let local_address = job.site.source.map(|source| SocketAddr::new(source, 0));
                let options = EndpointOptions { local_address, ..EndpointOptions::default() };
                worker.dial_with(resolve(host, port.unwrap_or(taken))?, options)
            }
            (None, None) => worker.connect(&Address::from_bytes(&peer_info.address)?),
        }?;
        // It waits for the connection, so that a failure to connect is reported as that.
        endpoint.wait_connected()?;
        Ok(Link { endpoint, region, key: peer_info.key.as_deref().map(RemoteKey::unpack).transpose()? })
    }

    /// Our region, and the offset of the bytes under test.
    pub fn ours(&self) -> Step<(&AnyRegion, usize)> {
        let region = self.region.as_ref().ok_or_else(partner::protocol_error)?;
        Ok((region, aligning_offset(region.as_ptr().addr() as u64)))
    }

    /// The same for the other end's.
    pub fn theirs(&self) -> Step<(&RemoteKey, usize)> {
        let key = self.key.as_ref().ok_or_else(partner::protocol_error)?;
        Ok((key, aligning_offset(key.address().0)))
    }

    /// What carries the messages.
    pub fn transport(&self) -> Step<String> {
        Ok(self.endpoint.info()?.lanes.first().map(ToString::to_string).unwrap_or_default())
    }
}

fn region<M: Mode>(worker: &Worker<M>, case: &Case, memory: MemoryType) -> Step<AnyRegion> {
    let length = sizes::of(case).map(|size| size.bytes).max().unwrap_or(0) + GUARD.len() + ALIGNMENT;
    if case.fixed.mr_mode.contains(&MrMode::VirtAddr) && memory == MemoryType::Host {
        return Ok(AnyRegion::Host(
            worker.context().register(vec![0; length], Access::all()).map_err(Error::from)?,
        ));
    }
    Ok(AnyRegion::allocate(&worker.context(), memory, length)?)
}

fn resolve(host: &str, port: u16) -> Step<SocketAddr> {
    let found = (host, port)
        .to_socket_addrs()
        .and_then(|mut all| all.next().ok_or(std::io::ErrorKind::NotFound.into()));
    Ok(found.map_err(|error| Error::os(format_args!("find the host {host:?}"), error))?)
}
