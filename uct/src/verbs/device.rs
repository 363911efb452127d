//! An open RDMA device, and pinning memory for it.

use std::io;
use std::sync::{Arc, Once, OnceLock};

use rucx_ucs::config::{NameList, Size};
use rucx_ucs::{Error, Result, Status};
use rustix::process::{Resource, getrlimit};

use super::abi::*;
use super::context::Context;
use super::keys::{Copier, Keys};
use super::library::Owned;
use super::port::Port;
use super::settings::{MAX_PIECES, Tuning};
use crate::registration::{Class, Extent, Pin, Pinner};
use crate::types::{Coherence, DeviceKeys};

/// A device with the one port in use.
pub struct Device {
    pub name: String,
    pub port: Port,
    pub tuning: Tuning,
    pub max_pieces: usize,
    pub max_registration: u64,
    pub atomics: Option<Coherence>,
    pub keys: Keys,
    /// Whether it has proven that it counts packets exactly, or why not.
    pub count_proof: OnceLock<Result<()>>,
    warned_of_failover: Once,
    pub context: Context,
}

/// Fields drop in the order needed.
struct Registered {
    key: u32,
    _region: Owned<ibv_mr>,
    device: Arc<Device>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        // In a forked child, a thread that is gone may hold the lock.
        if !self.device.context.handle.is_inherited() {
            self.device.keys.remove(self.key);
        }
    }
}

/// Opens each device that `allowed` may name a port of. An error names the device, and its status is `NoDevice` only
/// if `allowed` excludes it.
pub fn open_all(allowed: &NameList, tuning: Tuning, copier: Copier) -> Result<Vec<Result<Device>>> {
    let open = |(name, context): (String, Result<Context>)| {
        let ports = context.as_ref().map_or(1, |context| context.limits.phys_port_cnt);
        if !(1..=ports).any(|port| is_allowed(allowed, &name, port)) {
            return Err(Status::NoDevice.because(format!("{name}: excluded by UCX_NET_DEVICES={allowed}")));
        }
        let device = context.and_then(|context| Device::new(context, &name, allowed, tuning, copier));
        device.map_err(|error| Status::Unsupported.because(format!("{name}: {error}")))
    };
    Ok(Context::open_all(tuning.fork_init)?.into_iter().map(open).collect())
}

pub fn is_allowed(allowed: &NameList, device: &str, port: u8) -> bool {
    allowed.allows(&format!("{device}:{port}"), &[device])
}

impl Device {
    fn new(
        context: Context,
        name: &str,
        allowed: &NameList,
        tuning: Tuning,
        copier: Copier,
    ) -> Result<Device> {
        let limits = &context.limits;
        let mut port = Err(Status::NoDevice.into());
        for number in (1..=limits.phys_port_cnt).filter(|port| is_allowed(allowed, name, *port)) {
            port = port.or_else(|_| Port::query(&context, number, &tuning));
        }
        Ok(Device {
            name: name.into(),
            port: port?,
            tuning: within_limits(tuning, limits),
            max_pieces: MAX_PIECES.min(limits.max_sge as usize).min(match limits.max_sge_rd {
                0 => MAX_PIECES,
                for_reads => for_reads as usize,
            }),
            max_registration: limits.max_mr_size,
            atomics: match limits.atomic_cap {
                ibv_atomic_cap::IBV_ATOMIC_HCA => Some(Coherence::Device),
                ibv_atomic_cap::IBV_ATOMIC_GLOB => Some(Coherence::Global),
                _ => None,
            },
            keys: Keys::new(copier),
            count_proof: OnceLock::new(),
            warned_of_failover: Once::new(),
            context,
        })
    }

    /// The device and port as `UCX_NET_DEVICES` names them.
    pub fn port_name(&self) -> String {
        format!("{}:{}", self.name, self.port.number)
    }

    /// It asks the device, which is slow.
    pub fn port_now(&self) -> Result<ibv_port_attr> {
        self.context.port(self.port.number)
    }

    /// Whether what it says of a stopped queue pair's packets may be passed on.
    pub fn counts_packets(&self) -> bool {
        matches!(self.count_proof.get(), Some(Ok(())))
    }

    /// All that a peer may be allowed to do.
    pub fn remote_access(&self) -> ibv_access_flags {
        let plain = ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        if self.atomics.is_some() { plain | ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC } else { plain }
    }

    pub fn pin(self: &Arc<Self>, pages: Extent, access: ibv_access_flags) -> Result<Pin> {
        let refusal = |error| self.refusal(&format!("pin {} bytes", pages.len), error);
        Ok(self.keep(self.context.register(pages, access).map_err(refusal)?, pages, access))
    }

    /// Takes over a region that has just been registered.
    pub fn keep(
        self: &Arc<Self>,
        (keys, region): (DeviceKeys, Owned<ibv_mr>),
        pages: Extent,
        access: ibv_access_flags,
    ) -> Pin {
        self.keys.add(keys.remote, pages, access);
        Pin::new(keys, Registered { key: keys.remote, _region: region, device: self.clone() })
    }

    /// Says that a peer's traffic has left this device. Only the first link that fails is worth a warning.
    pub fn report_failover(&self, cause: &Error) {
        rucx_ucs::info!("a peer's traffic leaves {} until it has a new queue pair: {cause}", self.name);
        if cause.status() == Status::EndpointTimeout {
            self.warned_of_failover.call_once(|| {
                rucx_ucs::warn!(
                    "{} has stopped reaching a peer, whose traffic takes another rail or TCP until it does again: {cause}",
                    self.name
                )
            });
        }
    }

    /// The error of a call that pins memory, with the limit to raise if that may be the cause.
    #[cold]
    pub fn refusal(&self, action: &str, error: io::Error) -> Error {
        let cause = format!("cannot {action} for {}: {error}", self.name);
        match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
            (Some(libc::EFAULT), _) => Status::InvalidAddr.because(cause),
            // Some providers say this when the device has no more of something.
            (Some(libc::EAGAIN), _) => Status::NoMemory.because(cause),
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

impl UserPinner {
    fn access(&self, class: Class) -> ibv_access_flags {
        match class {
            Class::ReadOnly => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            Class::ReadWrite => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | self.0.remote_access(),
        }
    }
}

impl Pinner for UserPinner {
    fn pin(&self, pages: Extent, class: Class) -> Result<Pin> {
        self.0.pin(pages, self.access(class))
    }

    fn pin_unordered(&self, pages: Extent, class: Class) -> Result<Pin> {
        if !self.0.tuning.relaxes_order {
            return self.pin(pages, class);
        }
        match self.0.pin(pages, self.access(class) | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING) {
            // An old library passes the flag to a kernel that may not know it.
            Err(error) if !matches!(error.status(), Status::NoMemory | Status::InvalidAddr) => {
                self.pin(pages, class)
            }
            pinned => pinned,
        }
    }
}
