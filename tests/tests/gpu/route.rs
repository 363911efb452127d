//! The ways between two GPUs' memory, and buffers of every kind.

use rucx_ucp::op::Operation;
use rucx_ucp::{Config, Context, Endpoint, GpuBuffer, MemoryType, Request, Tag, Worker};
use rucx_ucs::tree;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::support::child::Child;
use crate::support::{Transport, finish, traffic};

/// For a test that counts mappings, however slowly it runs.
pub const KEEP_MAPPINGS: (&str, &str) = ("CUDA_IPC_IDLE_TIME", "inf");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Shared memory and CUDA IPC.
    Ipc,
    /// Shared memory, with `cuda` left out of `UCX_TLS`.
    Shm,
    Tcp,
}

impl Route {
    pub fn config(self, overrides: &[(&str, &str)]) -> Config {
        let allowed = match self {
            Route::Ipc => "sm,cuda",
            Route::Shm => "sm",
            Route::Tcp => "tcp",
        };
        Transport::Tcp.config(&[&[("TLS", allowed)], overrides].concat())
    }

    pub fn context(self) -> Context {
        Context::with_config(self.config(&[])).unwrap()
    }

    pub fn worker(self) -> Worker {
        self.context().worker().unwrap()
    }
}

/// Makes a test of each function for each route.
#[macro_export]
macro_rules! over_each_route {
    ($($name:ident),* $(,)?) => {
        $($crate::over_each_route!(@tests $name: ipc Ipc, shm Shm, tcp Tcp);)*
    };
    (@tests $name:ident: $($test:ident $route:ident),*) => {
        mod $name {
            $(#[test]
            fn $test() {
                rucx_tests::on_gpu(|| super::$name($crate::route::Route::$route));
            })*
        }
    };
}

pub fn holding(kind: MemoryType, bytes: &[u8]) -> GpuBuffer {
    let mut buffer = GpuBuffer::new(kind, bytes.len()).unwrap();
    buffer.write(0, bytes).unwrap();
    buffer
}

pub fn on_device(bytes: &[u8]) -> GpuBuffer {
    holding(MemoryType::Cuda, bytes)
}

pub fn device_room(len: usize) -> GpuBuffer {
    GpuBuffer::new(MemoryType::Cuda, len).unwrap()
}

#[track_caller]
pub fn succeed<O: Operation<Output = Result<T, E>>, T, E: std::fmt::Debug>(request: Request<O>) -> T {
    finish(request).unwrap()
}

pub fn send_from(kind: MemoryType, endpoint: &Endpoint, tag: Tag, bytes: Vec<u8>) {
    match kind {
        MemoryType::Host => drop(succeed(endpoint.send(tag, bytes))),
        _ => drop(succeed(endpoint.send(tag, holding(kind, &bytes)))),
    }
}

pub fn receive_into(kind: MemoryType, worker: &Worker, tag: Tag, len: usize) -> Vec<u8> {
    match kind {
        MemoryType::Host => succeed(worker.recv(tag, vec![0u8; len])).1,
        _ => succeed(worker.recv(tag, GpuBuffer::new(kind, len).unwrap())).1.to_vec().unwrap(),
    }
}

/// How many messages the endpoint has sent by this protocol.
pub fn sent_by(endpoint: &Endpoint, protocol: &str) -> u64 {
    traffic(endpoint).get(protocol).copied().unwrap_or(0)
}

/// A file of the only domain of a component, in this process's tree.
#[track_caller]
pub fn shown(component: &str, file: &str) -> String {
    let path = format!("uct/component/{component}/memory_domain/{component}/{file}");
    tree::read("").text(&path).unwrap_or_else(|| panic!("there is no {path}")).trim_end().into()
}

#[track_caller]
pub fn counted(component: &str, file: &str) -> u64 {
    shown(component, file).parse().unwrap()
}

/// Returns once the child has stopped, with what lets it go on.
pub fn stop(child: &Child) -> impl FnOnce() + use<> {
    let pid = Pid::from_raw(child.id() as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    move || kill_process(pid, Signal::CONT).unwrap()
}
