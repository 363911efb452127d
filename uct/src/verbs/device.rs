//! An open RDMA device, and pinning memory for it.
#![allow(unsafe_code)]

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rucx_ucs::config::{NameList, Size};
use rucx_ucs::{Error, Result, Status};
use rustix::process::{Resource, getrlimit};

use super::abi::*;
use super::library::{Blank, Ibv, Lent, Owned, check, lend, spare_descriptors, text};
use super::port::Port;
use super::settings::Tuning;
use crate::registration::{Class, DeviceKeys, Extent, Pin, Pinner};
use crate::{Coherence, MAX_IOV};

/// A device with its protection domain and the one port in use. Fields drop in the order needed.
pub struct Device {
    pub ibv: &'static Ibv,
    pub name: String,
    pub sysfs: PathBuf,
    pub port: Port,
    pub tuning: Tuning,
    pub max_pieces: usize,
    pub max_registration: u64,
    pub atomics: Option<Coherence>,
    pub protection: Owned<ibv_pd>,
    pub events: Lent,
    _commands: Lent,
    pub context: Owned<ibv_context>,
}

/// Opens each device that `allowed` may name a port of. An error names the device.
pub fn open_all(allowed: &NameList, tuning: Tuning) -> Result<Vec<Result<Device>>> {
    spare_descriptors()?;
    let (ibv, mut count) = (Ibv::get()?, 0);
    // SAFETY: the list is ours, and holds `count` devices until it is freed. Open devices outlive it.
    unsafe {
        let list = match Owned::new((ibv.ibv_get_device_list)(&mut count), ibv.ibv_free_device_list) {
            Ok(list) => list,
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Vec::new()),
            Err(error) => return Err(Error::os("list the RDMA devices", error)),
        };
        let open = |&device: &*mut ibv_device| {
            let name = text((*device).name.as_ptr());
            Device::open(ibv, device, &name, allowed, tuning).map_err(|error| error.context(name))
        };
        Ok(std::slice::from_raw_parts(list.raw(), count as usize).iter().map(open).collect())
    }
}

impl Device {
    /// # Safety
    /// `listed` must come from a device list that has not been freed.
    unsafe fn open(
        ibv: &'static Ibv,
        listed: *mut ibv_device,
        name: &str,
        allowed: &NameList,
        tuning: Tuning,
    ) -> Result<Device> {
        // SAFETY: the caller's promise. Each object made here is destroyed before the one it was made from.
        unsafe {
            if (*listed).transport_type != ibv_transport_type::IBV_TRANSPORT_IB {
                return Err(Status::Unsupported.because("it is neither InfiniBand nor RoCE"));
            }
            let context = Owned::new((ibv.ibv_open_device)(listed), ibv.ibv_close_device)
                .map_err(|error| Error::os("open it", error))?;
            let mut limits = ibv_device_attr::blank();
            check((ibv.ibv_query_device)(context.raw(), &mut limits), "query it")?;
            if limits.max_srq == 0 || limits.max_qp_rd_atom == 0 {
                return Err(Status::Unsupported.because("it lacks shared receive queues or RDMA reads"));
            }
            let sysfs = PathBuf::from(text((*listed).ibdev_path.as_ptr()));
            let mut port = Err(Status::NoDevice.because(format!("excluded by UCX_NET_DEVICES={allowed}")));
            for number in
                (1..=limits.phys_port_cnt).filter(|n| allowed.allows(&format!("{name}:{n}"), &[name]))
            {
                port = port.or_else(|_| Port::query(ibv, &context, &sysfs, number, &tuning));
            }
            Ok(Device {
                ibv,
                name: name.into(),
                sysfs,
                port: port?,
                tuning: within_limits(tuning, &limits),
                max_pieces: MAX_IOV.min(limits.max_sge as usize).min(match limits.max_sge_rd {
                    0 => MAX_IOV,
                    for_reads => for_reads as usize,
                }),
                max_registration: limits.max_mr_size,
                atomics: match limits.atomic_cap {
                    ibv_atomic_cap::IBV_ATOMIC_HCA => Some(Coherence::Device),
                    ibv_atomic_cap::IBV_ATOMIC_GLOB => Some(Coherence::Global),
                    _ => None,
                },
                protection: Owned::new((ibv.ibv_alloc_pd)(context.raw()), ibv.ibv_dealloc_pd)
                    .map_err(|error| Error::os("allocate a protection domain", error))?,
                events: lend((*context.raw()).async_fd)?,
                _commands: lend((*context.raw()).cmd_fd)?,
                context,
            })
        }
    }

    /// The device and port as `UCX_NET_DEVICES` names them.
    pub fn port_name(&self) -> String {
        format!("{}:{}", self.name, self.port.number)
    }

    /// All that a peer may be allowed to do.
    pub fn remote_access(&self) -> ibv_access_flags {
        let plain = ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        if self.atomics.is_some() { plain | ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC } else { plain }
    }

    pub fn pin(self: &Arc<Self>, pages: Extent, access: ibv_access_flags) -> Result<Pin> {
        let start = std::ptr::without_provenance_mut(pages.start);
        // SAFETY: the kernel checks the range. The region is dropped before the device that it holds on to.
        unsafe {
            let region = (self.ibv.ibv_reg_mr)(self.protection.raw(), start, pages.len, access.bits() as i32);
            let region = Owned::new(region, self.ibv.ibv_dereg_mr)
                .map_err(|error| self.refusal(&format!("pin {} bytes", pages.len), error))?;
            let keys = DeviceKeys { local: (*region.raw()).lkey, remote: (*region.raw()).rkey };
            Ok(Pin::new(keys, (region, self.clone())))
        }
    }

    /// The error of a call that pins memory, with the limit to raise if that may be the cause.
    #[cold]
    pub fn refusal(&self, action: &str, error: io::Error) -> Error {
        let cause = format!("cannot {action} for {}: {error}", self.name);
        match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
            (Some(libc::EFAULT), _) => Status::InvalidAddr.because(cause),
            (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Status::NoMemory
                .because(format!("{cause}; raise RLIMIT_MEMLOCK (ulimit -l), which is {}", Size(limit))),
            _ => Error::os(format_args!("{action} for {}", self.name), error),
        }
    }
}

fn within_limits(asked: Tuning, limits: &ibv_device_attr) -> Tuning {
    let receive_queue = asked.receive_queue.min(limits.max_srq_wr as usize).min(limits.max_cqe as usize / 2);
    let send_queue = asked.send_queue.min(limits.max_qp_wr as usize);
    Tuning {
        receive_queue,
        send_queue,
        completions: asked.completions.min(limits.max_cqe as usize - receive_queue),
        moderation: asked.moderation.min(send_queue / 2),
        window: asked.window.min(receive_queue as u32 / 2),
        reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).min(asked.reads.into()) as u8,
        ..asked
    }
}

/// Pins users' memory, which peers can then reach.
pub struct UserPinner(pub Arc<Device>);

impl Pinner for UserPinner {
    fn pin(&self, pages: Extent, class: Class) -> Result<Pin> {
        self.0.pin(
            pages,
            match class {
                Class::ReadOnly => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
                Class::ReadWrite => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | self.0.remote_access(),
            },
        )
    }
}
