//! The calls of libibverbs that concern a whole device.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::net::Ipv6Addr;
use std::path::PathBuf;

use rucx_ucs::config::Ternary;
use rucx_ucs::rcache::Extent;
use rucx_ucs::{Error, Result, Status};

use super::abi::ibv_event_type::*;
use super::abi::*;
use super::forks;
use super::library::{Blank, Ibv, Lent, Owned, check, lend, spare_descriptors, text};
use crate::types::DeviceKeys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpNumber(pub u32);

impl QpNumber {
    /// A device's numbers have 24 bits.
    pub const NONE: QpNumber = QpNumber(u32::MAX);
}

/// What an event has ended. A queue is named by its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failed {
    Device,
    Completions(usize),
    Receives(usize),
    Connection(QpNumber),
    /// A queue pair that has failed, or been stopped, takes no more receive buffers and has flushed its last.
    Drained(QpNumber),
}

/// An open device with its protection domain. Fields drop in the order needed.
pub struct Context {
    pub ibv: &'static Ibv,
    pub sysfs: PathBuf,
    pub limits: ibv_device_attr,
    pub protection: Owned<ibv_pd>,
    pub events: Lent,
    _commands: Lent,
    pub handle: Owned<ibv_context>,
}

impl Context {
    /// Opens each device, and gives it with its name.
    pub fn open_all(fork_init: Ternary) -> Result<Vec<(String, Result<Context>)>> {
        spare_descriptors()?;
        let (ibv, mut count) = (Ibv::get()?, 0);
        forks::prepare(ibv, fork_init)?;
        // SAFETY: the list is ours, and holds `count` devices until it is freed. Open devices outlive it.
        unsafe {
            let list = match Owned::new((ibv.ibv_get_device_list)(&mut count), ibv.ibv_free_device_list) {
                Ok(list) => list,
                Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Vec::new()),
                Err(error) => return Err(Error::os("list the RDMA devices", error)),
            };
            let open =
                |&device: &*mut ibv_device| (text((*device).name.as_ptr()), Context::open(ibv, device));
            Ok(std::slice::from_raw_parts(list.raw(), count as usize).iter().map(open).collect())
        }
    }

    /// # Safety
    /// `listed` must come from a device list that has not been freed.
    unsafe fn open(ibv: &'static Ibv, listed: *mut ibv_device) -> Result<Context> {
        // SAFETY: the caller's promise. Each object made here is destroyed before the one it was made from.
        unsafe {
            if (*listed).transport_type != ibv_transport_type::IBV_TRANSPORT_IB {
                return Err(Status::Unsupported.because("it is neither InfiniBand nor RoCE"));
            }
            let handle = Owned::new((ibv.ibv_open_device)(listed), ibv.ibv_close_device)
                .map_err(|error| Error::os("open it", error))?;
            let mut limits = ibv_device_attr::blank();
            check((ibv.ibv_query_device)(handle.raw(), &mut limits), "query it")?;
            if limits.max_srq == 0 || limits.max_qp_rd_atom == 0 {
                return Err(Status::Unsupported.because("it lacks shared receive queues or RDMA reads"));
            }
            Ok(Context {
                ibv,
                sysfs: PathBuf::from(text((*listed).ibdev_path.as_ptr())),
                limits,
                protection: Owned::new((ibv.ibv_alloc_pd)(handle.raw()), ibv.ibv_dealloc_pd)
                    .map_err(|error| Error::os("allocate a protection domain", error))?,
                events: lend((*handle.raw()).async_fd)?,
                _commands: lend((*handle.raw()).cmd_fd)?,
                handle,
            })
        }
    }

    pub fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut port = ibv_port_attr::blank();
        // SAFETY: the call fills a prefix of `ibv_port_attr`, under another name.
        let returned =
            unsafe { (self.ibv.ibv_query_port)(self.handle.raw(), number, (&raw mut port).cast()) };
        check(returned, "query a port").map(|()| port)
    }

    /// An entry of a port's table of addresses, unless it is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<Ipv6Addr> {
        let mut gid = ibv_gid::blank();
        // SAFETY: the call fills `gid`, whose every form is plain bytes.
        let gid = unsafe {
            ((self.ibv.ibv_query_gid)(self.handle.raw(), port, index.into(), &mut gid) == 0)
                .then_some(gid.raw)
        };
        gid.map(Ipv6Addr::from).filter(|gid| !gid.is_unspecified())
    }

    /// An entry of a port's table of partition keys, or 0.
    pub fn partition_key(&self, port: u8, index: u16) -> u16 {
        let mut key = 0;
        // SAFETY: the call fills `key`.
        unsafe { (self.ibv.ibv_query_pkey)(self.handle.raw(), port, index.into(), &mut key) };
        u16::from_be(key)
    }

    /// Pins `pages`. The region is to be dropped before the context, which otherwise cannot be closed.
    pub fn register(
        &self,
        pages: Extent,
        access: ibv_access_flags,
    ) -> io::Result<(DeviceKeys, Owned<ibv_mr>)> {
        let start = std::ptr::without_provenance_mut(pages.start);
        // SAFETY: the kernel checks the range, and the region is new.
        unsafe {
            let region = (self.ibv.ibv_reg_mr)(self.protection.raw(), start, pages.len, access.bits() as i32);
            let region = Owned::new(region, self.ibv.ibv_dereg_mr)?;
            Ok((DeviceKeys { local: (*region.raw()).lkey, remote: (*region.raw()).rkey }, region))
        }
    }

    /// A completion's status, in words.
    pub fn status_text(&self, status: ibv_wc_status::Type) -> String {
        // SAFETY: the library returns a static string for any status.
        unsafe { text((self.ibv.ibv_wc_status_str)(status)) }
    }

    /// The next asynchronous event: its kind, that in words, and what it has broken.
    pub fn next_event(&self) -> Option<(Type, String, Option<Failed>)> {
        let mut event = MaybeUninit::<ibv_async_event>::uninit();
        let event = event.as_mut_ptr();
        // SAFETY: a successful call fills the event, and its object cannot be destroyed until it is acknowledged.
        unsafe {
            if (self.ibv.ibv_get_async_event)(self.handle.raw(), event) != 0 {
                return None;
            }
            let kind = (*event).event_type;
            let failed = match kind {
                IBV_EVENT_DEVICE_FATAL => Some(Failed::Device),
                IBV_EVENT_CQ_ERR => Some(Failed::Completions((*event).element.cq.addr())),
                IBV_EVENT_SRQ_ERR => Some(Failed::Receives((*event).element.srq.addr())),
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    Some(Failed::Connection(QpNumber((*(*event).element.qp).qp_num)))
                }
                IBV_EVENT_QP_LAST_WQE_REACHED => {
                    Some(Failed::Drained(QpNumber((*(*event).element.qp).qp_num)))
                }
                _ => None,
            };
            let what = text((self.ibv.ibv_event_type_str)(kind));
            (self.ibv.ibv_ack_async_event)(event);
            Some((kind, what, failed))
        }
    }
}
