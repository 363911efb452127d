//! The calls that describe an object on a C stream.

use std::ffi::c_char;
use std::fmt::{self, Write};

use libc::FILE;
use rucx_ucp::raw::{Access, Resource};
use rucx_ucs::config::{Size, Value};
use rucx_ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::{Object, Stream, guard, invalid, text};
use crate::handles::context::Context;
use crate::handles::endpoint::Endpoint;
use crate::handles::worker::Worker;

/// Prints a block of comment lines, as UCX's own descriptions are.
fn describe(stream: Stream, title: &str, compose: impl FnOnce(&mut String) -> fmt::Result) -> Result<()> {
    stream.print(|out| {
        let mut body = String::new();
        compose(&mut body)?;
        writeln!(out, "#\n# UCP {title}\n#")?;
        body.lines().try_for_each(|line| writeln!(out, "{}", format!("# {line}").trim_end()))?;
        writeln!(out, "#")
    })
}

pub fn lanes(lanes: &[Resource]) -> String {
    lanes.iter().map(Resource::to_string).collect::<Vec<_>>().join(", ")
}

/// Prints a context's memory domains and transports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_print_info(context: ucp_context_h, stream: *mut FILE) {
    guard(|| {
        // SAFETY: the caller's contract.
        let (context, stream) = unsafe { (&Context::of(context)?.ours()?.raw, Stream::new(stream)?) };
        describe(stream, "context", |out| {
            writeln!(out, "{:>17}: {}", "name", context.name())?;
            writeln!(out, "{:>17}: rucx {}\n", "library", env!("CARGO_PKG_VERSION"))?;
            for (index, domain) in context.domains().iter().enumerate() {
                writeln!(out, "           md {index:<2}  :  {}", domain.name())?;
            }
            writeln!(out)?;
            // Open MPI parses these lines to decide whether to use the library.
            for (index, Resource { transport, device, domain }) in context.resources().iter().enumerate() {
                writeln!(
                    out,
                    "     resource {index:<2}  :  md {domain:<2} dev {index:<2} flags -- {transport}/{device}"
                )?;
            }
            Ok(())
        })
    })
}

/// Prints a worker's name, thread mode and the size of its address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut FILE) {
    guard(|| {
        // SAFETY: the caller's contract.
        let (worker, stream) = unsafe { (&Worker::of(worker)?.ours()?.shared, Stream::new(stream)?) };
        describe(stream, &format!("worker '{}'", worker.name()), |out| {
            writeln!(out, "{:>17}: {} bytes", "address", worker.address().to_bytes().len())?;
            writeln!(out, "{:>17}: {:?}", "thread mode", worker.thread_mode())
        })
    })
}

/// Prints an endpoint's peer, its lanes and the protocol for each size. Until it has connected, they are a forecast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut FILE) {
    guard(|| {
        // SAFETY: the caller's contract.
        let (endpoint, stream) = unsafe { (Endpoint::of(ep)?, Stream::new(stream)?) };
        let worker = endpoint.worker.enter()?;
        let tables = worker.raw.protocols(endpoint.id);
        let info = worker.raw.endpoint_info(endpoint.id)?;
        // The stream may block.
        drop(worker);
        describe(stream, &format!("endpoint '{}'", info.name), |out| {
            info.peer.iter().try_for_each(|peer| writeln!(out, "{:>17}: {peer}", "peer"))?;
            writeln!(
                out,
                "{:>17}: {}",
                "lanes",
                lanes(tables.as_ref().map_or(&info.lanes, |(lanes, _)| lanes))
            )?;
            match tables {
                Ok((_, tables)) => tables.iter().try_for_each(|table| write!(out, "\n{table}")),
                Err(error) => writeln!(out, "{:>17}: {error}", "error"),
            }
        })
    })
}

/// Allocates a region as `mem_spec` says ("SIZE" or "SIZE,host"), prints what it got, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_print_info(
    mem_spec: *const c_char,
    context: ucp_context_h,
    stream: *mut FILE,
) {
    guard(|| {
        // SAFETY: the caller's contract.
        let (context, spec, stream) = unsafe {
            (&Context::of(context)?.ours()?.raw, text(mem_spec).unwrap_or_default(), Stream::new(stream)?)
        };
        let (size, kind) = spec.split_once(',').unwrap_or((&spec, "host"));
        let region = match Size::parse(size.trim()) {
            None => Err(invalid(format!("{size:?} is malformed: expected {}", Size::syntax()))),
            Some(_) if !kind.trim().eq_ignore_ascii_case("host") => {
                Err(Status::Unsupported.because(format!("rucx allocates only host memory, not {kind:?}")))
            }
            Some(size) => context.allocate(size.bytes() as usize, None, Access::all()),
        };
        describe(stream, "memory allocation", |out| match region {
            Ok(region) => {
                writeln!(out, "{:>17}: {} bytes of host memory", "allocated", region.span().len())?;
                writeln!(out, "{:>17}: {} bytes", "packed key", region.packed_key().len())
            }
            Err(error) => writeln!(out, "{:>17}: {error}", "error"),
        })
    })
}
