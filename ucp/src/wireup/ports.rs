//! Which of its RDMA devices a worker prefers: the fastest, then the nearest, and among equals the one whose turn it is.

use std::net::IpAddr;

use rucx_ucs::identity::Identity;

use crate::memory::Memory;
use crate::types::IfaceId;
use crate::wire::{MAX_RAILS, Port, Ports};

/// Each launcher's variable for a process's number within its host. Launchers nest, so the innermost comes first.
const LOCAL_RANKS: [&str; 4] =
    ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];

/// The ports of a worker that the calling thread is making.
pub(super) fn survey(memory: &Memory, max_rails: usize) -> Ports {
    let describe = |iface| {
        let (domain, is_needed) = (memory.domain(iface), memory.atomic_device == Some(iface));
        let port = Port { fabric: domain.port()?, label: memory.label(iface), is_needed };
        Some((port, domain.iface_attr().distance.map(|distance| distance.0)))
    };
    let mut ports: Vec<_> = memory.ifaces().filter_map(describe).collect();
    let cost = |(port, distance): &(Port, Option<f64>)| (-port.fabric.bandwidth.0, distance.unwrap_or(0.0));
    ports.sort_by(|one, other| cost(one).partial_cmp(&cost(other)).unwrap_or(std::cmp::Ordering::Equal));
    // Software devices share the processors, so nothing is gained by spreading over them.
    for equals in ports.chunk_by_mut(|one, other| cost(one) == cost(other) && one.1.and(other.1).is_some()) {
        equals.rotate_left(turn(local_rank(), equals.len()));
    }
    Ports::new(ports.into_iter().map(|(port, _)| port), max_rails.clamp(1, MAX_RAILS) as u8)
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
