//! Global memory in host memory. `rdma` and `gpu` run the same scenarios on verbs and on device memory.

#[macro_use]
mod scenarios;

mod bad_input;
mod collectives;
mod delays;
mod failures;
mod in_process;
mod pools;
mod programs;
mod ranks;
mod segments;
mod site;
mod store;
mod strangers;
mod tree;

use rucx_gmem::Memory;
use rucx_tests::Transport;
use site::Site;

mod over_shm {
    use super::*;

    scenarios!(Site::new(Transport::Shm, Memory::Host));
}

mod over_tcp_between_namespaces {
    use super::*;

    scenarios!(Site::new(Transport::Tcp, Memory::Host));
}
