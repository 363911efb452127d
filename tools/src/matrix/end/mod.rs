//! The process that runs one end of each case that its parent orders.

mod channel;
mod contents;
mod link;
mod operands;
mod pool;
mod side;
mod sizes;
mod tests;
mod tracker;
mod waits;

use std::collections::HashMap;
use std::process::ExitCode;

use rucx_ucp::{Config, Context, GpuBuffer, MemoryType, Mode, Multi, Pieces, Single, Worker};
use rucx_ucs::{Result, Status};

use self::channel::Channel;
use self::link::Link;
use self::side::Side;
use self::waits::Waits;
use super::case::Case;
use super::protocol::{Job, Order, Report};
use super::verdict::{Findings, Step, Verdict};
use super::words::{Action, Class, Progress, Threading};
use crate::{partner, settings};

/// Refuses what rucx has no operation for.
pub fn check_supported(case: &Case) -> Step {
    if case.test_class == Class::Atomic {
        operands::datatype(case.datatype)?;
    }
    if case.has_remote_data() && !matches!(case.action(), Action::Send | Action::Write) {
        return Err(Verdict::Unsupported.because("only sends and puts carry remote data"));
    }
    Ok(())
}

pub fn run() -> Result<ExitCode> {
    let (channel, config, mut contexts) = (Channel::open()?, settings::read()?, HashMap::new());
    loop {
        let Order::Start(job) = channel.next_order() else { return Err(partner::protocol_error()) };
        let key = (job.transports.clone(), job.site.devices.clone());
        let context = contexts.entry(key).or_insert_with(|| open(config.clone(), &job));
        // A case that has gone wrong is followed by a reset, which ends this process.
        match context.clone().and_then(|context| perform(&context, &job, &channel)) {
            Ok(()) => channel.report(&Report::Released),
            Err(stop) => channel.report(&Report::Done(Err(stop))),
        }
    }
}

fn open(mut config: Config, job: &Job) -> Step<Context> {
    config.set("TLS", &job.transports)?;
    job.site.devices.iter().try_for_each(|devices| config.set("NET_DEVICES", devices))?;
    Context::with_config(config).map_err(|error| match error.status() {
        Status::NoDevice => Verdict::NoTransport.because(error.to_string()),
        _ => error.into(),
    })
}

fn perform(context: &Context, job: &Job, channel: &Channel) -> Step {
    check_supported(&job.case)?;
    let (name, is_automatic) = (format!("case{}", job.number.0), job.case.progress == Progress::Auto);
    let waits = Waits::new(channel, job.timeout, is_automatic)?;
    if !is_automatic && job.case.threading != Threading::Safe {
        return perform_on(context.worker_with(Single, &name)?, job, channel, &waits);
    }
    let worker = context.worker_with(Multi, &name)?;
    let _progress = is_automatic.then(|| worker.auto_progress()).transpose()?;
    perform_on(worker, job, channel, &waits)
}

fn perform_on<M: Mode>(worker: Worker<M>, job: &Job, channel: &Channel, waits: &Waits<'_>) -> Step {
    let link = Link::connect(worker, job, channel, waits)?;
    let sizes = match job.case.class_function.takes_vectors() {
        _ if job.memory != MemoryType::Host => {
            Side::<M, Pieces<GpuBuffer>>::new(job, &link, waits).and_then(Side::run)
        }
        true => Side::<M, Pieces<Vec<u8>>>::new(job, &link, waits).and_then(Side::run),
        false => Side::<M, Vec<u8>>::new(job, &link, waits).and_then(Side::run),
    };
    // The link stays until both ends are done, or the other would only see it go.
    channel
        .report(&Report::Done(sizes.and_then(|sizes| Ok(Findings { transport: link.transport()?, sizes }))));
    let Order::Release = channel.next_order() else { return Err(partner::protocol_error().into()) };
    Ok(())
}
