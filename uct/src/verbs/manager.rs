//! Connecting through rdma_cm, which finds the address, partition and path between two IP addresses.
//!
//! The queue pair stays ours: the manager is only told its number, and asked for its route.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{null, null_mut, without_provenance_mut};

use rucx_ucs::{Error, Result, Status};
use socket2::SockAddr;

use super::abi::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use super::abi::rdma_cm_event_type::*;
use super::abi::*;
use super::address::Address;
use super::device::Device;
use super::library::{Blank, Cm, Lent, Owned, check, lend, text};
use super::queues::{NOT_READY_FOR_EVER, QueuePair, Route};
use crate::types::{Endpoint, Role};

const RESOLVE_TIMEOUT_MS: i32 = 10_000;

/// An interface's event channel. It must outlive its handshakes.
pub struct Manager {
    cm: &'static Cm,
    wake: Lent,
    channel: Owned<rdma_event_channel, ()>,
}

/// Something that has happened to an endpoint's handshake.
pub struct Event {
    pub ep: Endpoint,
    kind: Type,
    status: i32,
    /// For a connection request: its new identifier, and the queue pair that it comes from.
    request: Option<(Owned<rdma_cm_id>, u32)>,
}

impl Manager {
    pub fn new() -> Result<Manager> {
        let cm = Cm::get()?;
        // SAFETY: the channel is new, and outlives `wake`.
        unsafe {
            let channel = Owned::new((cm.rdma_create_event_channel)(), cm.rdma_destroy_event_channel)
                .map_err(|error| Error::os("open rdma_cm", error))?;
            Ok(Manager { cm, wake: lend((*channel.raw()).fd)?, channel })
        }
    }

    /// Binds to `local`, which must be an address of `device`'s port. An acceptor listens there.
    pub fn begin(
        &self,
        device: &Device,
        ep: Endpoint,
        role: Role,
        local: IpAddr,
        remote: IpAddr,
    ) -> Result<Handshake> {
        let (cm, mut id, context) = (self.cm, null_mut(), without_provenance_mut(ep.0 as usize));
        let address = SockAddr::from(SocketAddr::new(local, 0));
        // SAFETY: the identifier is new. Once bound to a device, it points at that device's context.
        unsafe {
            let made =
                (cm.rdma_create_id)(self.channel.raw(), &mut id, context, rdma_port_space::RDMA_PS_TCP);
            check(made, "create an rdma_cm identifier")?;
            let owned =
                Owned::new(id, cm.rdma_destroy_id).map_err(|error| Error::os("use rdma_cm", error))?;
            check((cm.rdma_bind_addr)(id, address.as_ptr().cast_mut().cast()), "bind rdma_cm")?;
            let bound =
                (*id).verbs.as_ref().map(|context| (text((*context.device).name.as_ptr()), (*id).port_num));
            if bound != Some((device.name.clone(), device.port.number)) {
                return Err(Status::NoDevice.because(format!("{local} is not on {}", device.port_name())));
            }
            if role == Role::Acceptor {
                check((cm.rdma_listen)(id, 1), "listen with rdma_cm")?;
            }
            Ok(Handshake {
                cm,
                port: u16::from_be((cm.rdma_get_src_port)(id)),
                id: owned,
                remote,
                is_done: false,
            })
        }
    }

    pub fn next_event(&self) -> Option<Event> {
        let mut raw = null_mut();
        // SAFETY: the event is valid until it is acknowledged. A request's identifier is new, and ours.
        unsafe {
            if (self.cm.rdma_get_cm_event)(self.channel.raw(), &mut raw) != 0 {
                return None;
            }
            let (id, kind, status) = ((*raw).id, (*raw).event, (*raw).status);
            let request = (kind == RDMA_CM_EVENT_CONNECT_REQUEST)
                .then(|| Some((Owned::new(id, self.cm.rdma_destroy_id).ok()?, (*raw).param.conn.qp_num)))
                .flatten();
            let event = Event { ep: Endpoint((*id).context.addr() as u32), kind, status, request };
            (self.cm.rdma_ack_cm_event)(raw);
            Some(event)
        }
    }
}

impl AsFd for Manager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }
}

/// One endpoint's dealings with the manager.
pub struct Handshake {
    cm: &'static Cm,
    id: Owned<rdma_cm_id>,
    remote: IpAddr,
    pub port: u16,
    /// Whether the queue pair is connected.
    pub is_done: bool,
}

impl Handshake {
    /// Starts the dialer's side.
    pub fn dial(&self, theirs: &Address) -> Result<()> {
        let to = SockAddr::from(SocketAddr::new(self.remote, theirs.managed_port.get()));
        // SAFETY: the identifier is alive, and the address is only read.
        let returned = unsafe {
            (self.cm.rdma_resolve_addr)(
                self.id.raw(),
                null_mut(),
                to.as_ptr().cast_mut().cast(),
                RESOLVE_TIMEOUT_MS,
            )
        };
        check(returned, "resolve the peer's address")
    }

    /// Takes the step that `event` allows.
    pub fn advance(
        &mut self,
        event: Event,
        device: &Device,
        pair: &mut QueuePair,
        theirs: &Address,
    ) -> Result<()> {
        let cm = self.cm;
        let mut terms = rdma_conn_param {
            responder_resources: device.tuning.reads.min(theirs.reads),
            initiator_depth: device.tuning.reads.min(theirs.reads),
            retry_count: device.tuning.retries,
            rnr_retry_count: NOT_READY_FOR_EVER,
            srq: 1,
            qp_num: pair.number.0,
            ..Blank::blank()
        };
        // SAFETY: the identifiers are alive, and the terms are only read.
        unsafe {
            match (event.kind, event.request) {
                (_, Some((id, from))) if self.is_done || from != theirs.queue_pair().0 => {
                    (cm.rdma_reject)(id.raw(), null(), 0);
                    Ok(())
                }
                (_, Some((id, _))) => {
                    self.id = id;
                    self.connect(device, pair, theirs)?;
                    check((cm.rdma_accept)(self.id.raw(), &mut terms), "accept with rdma_cm")
                }
                // From here on the control connection says whether the peer is there.
                _ if self.is_done => Ok(()),
                (RDMA_CM_EVENT_ADDR_RESOLVED, _) => {
                    check((cm.rdma_resolve_route)(self.id.raw(), RESOLVE_TIMEOUT_MS), "resolve a route")
                }
                (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => {
                    check((cm.rdma_connect)(self.id.raw(), &mut terms), "connect with rdma_cm")
                }
                (RDMA_CM_EVENT_CONNECT_RESPONSE, _) => {
                    self.connect(device, pair, theirs)?;
                    check((cm.rdma_establish)(self.id.raw()), "establish with rdma_cm")
                }
                (kind, _) => Err(Status::Unreachable.because(format!(
                    "rdma_cm cannot reach {}: {} ({})",
                    self.remote,
                    text((cm.rdma_event_str)(kind)),
                    event.status
                ))),
            }
        }
    }

    fn connect(&mut self, device: &Device, pair: &mut QueuePair, theirs: &Address) -> Result<()> {
        let advice = |qp_state| {
            let mut attr = ibv_qp_attr { qp_state, ..Blank::blank() };
            // SAFETY: the identifier is alive, and the call fills both places.
            let returned = unsafe { (self.cm.rdma_init_qp_attr)(self.id.raw(), &mut attr, &mut 0) };
            check(returned, "get a route from rdma_cm").map(|()| attr)
        };
        pair.modify(advice(IBV_QPS_INIT)?, ibv_qp_attr_mask::IBV_QP_PKEY_INDEX)?;
        let (receiving, sending) = (advice(IBV_QPS_RTR)?, advice(IBV_QPS_RTS)?);
        let route = Route {
            path: receiving.ah_attr,
            mtu: receiving.path_mtu,
            first_sent: sending.sq_psn,
            first_received: receiving.rq_psn,
        };
        pair.connect(device, route, theirs)?;
        self.is_done = true;
        Ok(())
    }
}
