//! Proving that a device says exactly how many packets a stopped queue pair has taken.
//!
//! A failover decides by that number how much of a put to write again, and no device promises it. So two queue pairs
//! of the device first play one through: a known count of packets goes from one to the other, which is then stopped and asked.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::abi::ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE};
use super::abi::*;
use super::address::Address;
use super::device::Device;
use super::library::{Blank, check};
use super::queues::{BATCH, Completions, QueuePair, Route};
use crate::registration::Extent;
use crate::sys::{Mapping, Placement};
use crate::types::{DeviceKeys, Endpoint};

/// A request takes three of the smallest packets, so that a count of requests does not pass for one of packets.
const LEN: usize = 600;
const REQUESTS: [(ibv_wr_opcode::Type, usize); 3] =
    [(IBV_WR_RDMA_WRITE, 0), (IBV_WR_RDMA_READ, LEN), (IBV_WR_RDMA_WRITE, LEN)];
const PAUSE: Duration = Duration::from_micros(50);

/// Waits for the device, normally for microseconds.
pub fn prove_count(device: &Arc<Device>) -> Result<()> {
    let port = device.port_now()?;
    if port.state != ibv_port_state::IBV_PORT_ACTIVE {
        return Err(Status::Unreachable.because("its port was not active"));
    }
    // These outlive the queue pairs.
    let memory = Mapping::private(rustix::param::page_size(), Placement::ANYWHERE)?;
    let pages = Extent::new(memory.span().start().addr(), memory.span().len());
    let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | device.remote_access();
    let (keys, _region) =
        device.context.register(pages, access).map_err(|error| device.refusal("pin a page", error))?;
    let completions = Arc::new(Completions::with_room(device, 2 * REQUESTS.len())?);

    let end = || {
        let pair = QueuePair::bare(device, &completions, REQUESTS.len())?;
        let address = Address::ours(device, port.lid, pair.number, Endpoint::default());
        Ok::<_, Error>((pair, address))
    };
    let ((mut sender, from), (mut target, to)) = (end()?, end()?);
    for (pair, ours, theirs) in [(&mut target, &to, &from), (&mut sender, &from, &to)] {
        let route = Route { mtu: ibv_mtu::IBV_MTU_256, ..Route::between(device, ours, theirs)? };
        pair.connect(device, route, theirs)?;
    }
    REQUESTS.into_iter().try_for_each(|request| post(&sender, request, pages, keys))?;
    await_all(&completions, device.tuning.proof_timeout.duration())?;

    target.halt();
    let sent: usize = REQUESTS.iter().map(|(_, len)| sender.mtu.packets(*len)).sum();
    match target.taken().map(|count| count.get() as usize) {
        Some(taken) if taken == sent => Ok(()),
        Some(taken) => Err(Status::Unsupported.because(format!("it counted {sent} packets as {taken}"))),
        None => Err(Status::Unsupported.because("it gives no count")),
    }
}

/// Copies between the two halves of `pages`.
fn post(
    pair: &QueuePair,
    (opcode, len): (ibv_wr_opcode::Type, usize),
    pages: Extent,
    keys: DeviceKeys,
) -> Result<()> {
    let mut element = ibv_sge { addr: pages.start as u64, length: len as u32, lkey: keys.local };
    let mut request = ibv_send_wr::blank();
    (request.opcode, request.send_flags) = (opcode, ibv_send_flags::IBV_SEND_SIGNALED.bits());
    (request.sg_list, request.num_sge) = (&raw mut element, (len > 0).into());
    request.wr.rdma = RdmaTarget { remote_addr: (pages.start + pages.len / 2) as u64, rkey: keys.remote };
    // SAFETY: the request is complete. Its pages are registered, outlive the queue pair, and have no other use.
    check(unsafe { ibv_post_send(pair.queue.raw(), &mut request, &mut null_mut()) }, "post to a send queue")
}

fn await_all(completions: &Completions, patience: Duration) -> Result<()> {
    let (start, mut buffer, mut ended) = (Instant::now(), [const { MaybeUninit::uninit() }; BATCH], 0);
    loop {
        // Read first, so that a pause of this process is not counted against the device.
        let is_late = start.elapsed() >= patience;
        let polled = completions.poll(&mut buffer);
        ended += polled.len();
        if polled.iter().any(|completion| completion.status != ibv_wc_status::IBV_WC_SUCCESS) {
            return Err(Status::Io.because("a request to itself failed"));
        }
        if ended >= REQUESTS.len() {
            return Ok(());
        }
        if is_late {
            return Err(Status::TimedOut.because("it did not answer itself within UCX_RC_PROOF_TIMEOUT"));
        }
        std::thread::sleep(PAUSE);
    }
}
