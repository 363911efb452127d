//! Keeps a process that runs one end of each case, so that a crash or a hang costs only that case.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use rucx_ucs::Error;

use super::protocol::{Order, Report};
use crate::partner::Partner;

/// A partner that two threads write to.
#[derive(Clone)]
pub struct Shared(Arc<Mutex<Partner>>);

impl Shared {
    pub fn new(partner: Partner) -> Shared {
        Shared(Arc::new(Mutex::new(partner)))
    }

    pub fn with<T>(&self, call: impl FnOnce(&mut Partner) -> T) -> T {
        call(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub struct Supervisor {
    /// The process, and the thread that passes on its reports.
    running: Option<(Shared, JoinHandle<()>)>,
    report: Arc<dyn Fn(Report) + Send + Sync>,
}

impl Supervisor {
    pub fn new(report: impl Fn(Report) + Send + Sync + 'static) -> Supervisor {
        Supervisor { running: None, report: Arc::new(report) }
    }

    /// Passes on an order, to a new process if there is none.
    pub fn order(&mut self, order: &Order) {
        if matches!(order, Order::Reset) {
            self.stop();
            return (self.report)(Report::WasReset);
        }
        if self.running.is_none() {
            self.running = self.start().map_err(|error| (self.report)(Report::Done(Err(error.into())))).ok();
        }
        if let Some((process, _)) = &self.running {
            // If it has gone, its thread says so.
            let _ = process.with(|process| process.send(order));
        }
    }

    fn start(&self) -> Result<(Shared, JoinHandle<()>), Error> {
        let process = Partner::start(&["matrix", "--end"])?;
        let (reports, process) = (process.messages()?, Shared::new(process));
        let (watched, report) = (process.clone(), self.report.clone());
        let relay = move || {
            reports.map_while(Result::ok).for_each(&*report);
            let status = watched.with(Partner::kill);
            report(Report::Crashed(
                status.map_or_else(|| "no exit status".into(), |status| status.to_string()),
            ));
        };
        Ok((
            process,
            thread::Builder::new().spawn(relay).map_err(|error| Error::os("start a thread", error))?,
        ))
    }

    fn stop(&mut self) {
        if let Some((process, relay)) = self.running.take() {
            process.with(Partner::kill);
            let _ = relay.join();
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.stop();
    }
}
