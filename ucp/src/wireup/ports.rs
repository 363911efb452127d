//! Which of its RDMA devices a worker prefers: the fastest, then the nearest to its GPU and to its processors, and among
//! equals the one whose turn it is.

use std::net::IpAddr;

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Identity;
use rucx_uct::{Domain, PciAddress, gpu};

use crate::conn::{Cx, Turn};
use crate::memory::Memory;
use crate::types::{ConnId, IfaceId};
use crate::wire::{MAX_RAILS, Port, Ports};

/// Each launcher's variable for a process's number within its host. Launchers nest, so the innermost comes first.
const LOCAL_RANKS: [&str; 4] =
    ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];

/// The ports of a worker that the calling thread is making.
pub(super) fn survey(memory: &Memory, max_rails: usize) -> Ports {
    let describe = |iface| {
        let (domain, is_needed) = (memory.domain(iface), memory.atomic_device == Some(iface));
        let port = Port { fabric: domain.port()?, label: memory.label(iface), is_needed };
        Some((port, domain, domain.iface_attr().distance))
    };
    let ports: Vec<_> = memory.ifaces().filter_map(describe).collect();
    let gpu = knows_gpus(memory).then(gpu::address_in_use).flatten();
    in_order(ports, gpu, max_rails.clamp(1, MAX_RAILS) as u8)
}

/// The ports that a worker has `published`, in the order that suits a new connection. Programs often choose their GPU
/// after they have made the worker.
pub(super) fn for_connection(cx: &Cx, published: &Ports, id: ConnId) -> Ports {
    let of_first_operation = || {
        let Turn::Of(request) = cx.conns.get(id)?.queue.operations.first()? else { return None };
        cx.requests.get(request)?.buffer.gpu_address()
    };
    let gpu = knows_gpus(&cx.memory).then(|| of_first_operation().or_else(gpu::address_in_use)).flatten();
    let describe = |port: &Port| {
        let iface = find(&cx.memory, &port.label)?;
        Some((port.clone(), cx.memory.domain(iface), cx.ifaces.attr(iface).distance))
    };
    match gpu {
        Some(_) => in_order(published.all.iter().filter_map(describe).collect(), gpu, published.max_rails),
        None => published.clone(),
    }
}

fn knows_gpus(memory: &Memory) -> bool {
    memory.domains().iter().any(|domain| domain.gpu_distances().is_some())
}

/// Each port comes with its distance from the worker's processors.
fn in_order(ports: Vec<(Port, &Domain, Option<Seconds>)>, gpu: Option<PciAddress>, max_rails: u8) -> Ports {
    let weigh = |(port, domain, from_thread): (Port, &Domain, Option<Seconds>)| {
        let from_gpu =
            domain.gpu_distances().and_then(|all| all.iter().find(|it| Some(it.gpu) == gpu).copied());
        let from_gpu = from_gpu.map_or(0.0, |it| it.distance.latency.0);
        ([-port.fabric.bandwidth.0, from_gpu, from_thread.unwrap_or_default().0], from_thread.is_some(), port)
    };
    let mut ports: Vec<_> = ports.into_iter().map(weigh).collect();
    ports.sort_by(|one, other| one.0.partial_cmp(&other.0).unwrap_or(std::cmp::Ordering::Equal));
    // Software devices share the processors, so nothing is gained by spreading over them.
    for equals in ports.chunk_by_mut(|one, other| one.0 == other.0 && one.1 && other.1) {
        equals.rotate_left(turn(local_rank(), equals.len()));
    }
    Ports::new(ports.into_iter().map(|(.., port)| port), max_rails)
}

fn local_rank() -> usize {
    let (ours, given) = (Identity::ours(), |name: &&str| std::env::var(name).ok()?.trim().parse().ok());
    LOCAL_RANKS.iter().find_map(given).or(ours.rank.map(|rank| rank.0)).unwrap_or(ours.pid.0) as usize
}

/// Which of `equals` a rank takes. Each round starts one further on, since a launcher that deals ranks to the sockets
/// in turn gives one socket only the even numbers.
fn turn(rank: usize, equals: usize) -> usize {
    (rank + if equals.is_multiple_of(2) { rank / equals } else { 0 }) % equals
}

/// The ports for a connection through a listener, whose socket has the address `local` at this end.
pub(super) fn called_at(memory: &Memory, mut ports: Ports, local: IpAddr) -> Ports {
    let has_it =
        |port: &&mut Port| find(memory, &port.label).is_some_and(|it| memory.domain(it).has_address(local));
    if let Some(port) = ports.all.iter_mut().find(has_it) {
        (port.is_needed, port.fabric.partition) = (true, None);
    }
    ports
}

/// The interface of the port that has this label.
pub(super) fn find(memory: &Memory, label: &str) -> Option<IfaceId> {
    memory.ifaces().find(|iface| memory.domain(*iface).port().is_some() && memory.label(*iface) == label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_of_a_socket_take_all_its_cards_whether_they_come_in_a_block_or_in_turn() {
        for cards in 1..=8 {
            for (first, step) in [(0, 1), (cards, 1), (0, 2), (1, 2)] {
                let mut taken: Vec<_> = (0..cards).map(|nth| turn(first + nth * step, cards)).collect();
                taken.sort();
                assert!(taken.into_iter().eq(0..cards), "{cards} cards, from rank {first} by {step}");
            }
        }
    }
}
