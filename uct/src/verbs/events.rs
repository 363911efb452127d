//! A device's asynchronous events, read by the service thread and passed on to the workers concerned.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock, Weak};

use rucx_ucs::fork::Fd;
use rucx_ucs::service::{Handler, Watch};
use rucx_ucs::sync::Mutex;
use rucx_ucs::tree::Dir;
use rucx_ucs::{Error, Result, Status};
use rustix::event::{EventfdFlags, eventfd};

use super::abi::ibv_event_type::IBV_EVENT_PORT_ERR;
use super::context::Failed;
use super::device::Device;
use crate::types::Endpoint;

/// One interface's mailbox. Its descriptor is readable while something waits there.
pub struct Mailbox {
    eventfd: Fd,
    failures: Mutex<Vec<(Failed, Error)>>,
    calls: Mutex<Vec<Endpoint>>,
}

impl Mailbox {
    pub fn take(&self) -> Vec<(Failed, Error)> {
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        std::mem::take(&mut self.failures.lock())
    }

    /// Has the interface look at a connection that may have something to do about its bypass or its next queue pair.
    pub fn call(&self, ep: Endpoint) {
        let mut calls = self.calls.lock();
        if calls.is_empty() {
            self.signal();
        }
        if calls.last() != Some(&ep) {
            calls.push(ep);
        }
    }

    /// It must follow [`Mailbox::take`], or a later call would signal nobody.
    pub fn take_calls(&self) -> Vec<Endpoint> {
        std::mem::take(&mut self.calls.lock())
    }

    fn signal(&self) {
        let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

struct EventSource(Arc<Device>);

impl AsFd for EventSource {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.context.events.as_fd()
    }
}

#[derive(Default)]
pub struct Events {
    /// Set by the first subscriber, so that an unused device costs no thread.
    watch: OnceLock<Watch<EventSource>>,
    mailboxes: Mutex<Vec<Weak<Mailbox>>>,
    seen: Mutex<BTreeMap<String, u64>>,
}

impl Events {
    pub fn subscribe(self: &Arc<Self>, device: &Arc<Device>) -> Result<Arc<Mailbox>> {
        let mut mailboxes = self.mailboxes.lock();
        if self.watch.get().is_none() {
            let watch = Watch::new(EventSource(device.clone()), Arc::<Self>::downgrade(self))?;
            self.watch.get_or_init(|| watch).arm();
        }
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::os("create an eventfd", error))?;
        let mailbox = Arc::new(Mailbox {
            eventfd: Fd::new(eventfd),
            failures: Mutex::default(),
            calls: Mutex::default(),
        });
        mailboxes.retain(|mailbox| mailbox.strong_count() > 0);
        mailboxes.push(Arc::downgrade(&mailbox));
        Ok(mailbox)
    }

    pub fn describe(&self, dir: &mut Dir) {
        let seen = self.seen.lock();
        dir.file("events", seen.iter().map(|(what, count)| format!("{count} {what}\n")).collect::<String>());
    }

    fn raise(&self, failed: Failed, error: Error) {
        for mailbox in self.mailboxes.lock().iter().filter_map(Weak::upgrade) {
            mailbox.failures.lock().push((failed, error.clone()));
            mailbox.signal();
        }
    }
}

impl Handler for Events {
    fn on_ready(&self) {
        let Some(watch) = self.watch.get() else { return };
        let device = &watch.get().0;
        while let Some((kind, what, failed)) = device.context.next_event() {
            match failed {
                Some(failed) => {
                    self.raise(failed, Status::Io.because(format!("{} reports: {what}", device.name)))
                }
                None if kind == IBV_EVENT_PORT_ERR => {
                    rucx_ucs::warn!("a port of {} is down", device.name)
                }
                None => rucx_ucs::debug!("{} reports: {what}", device.name),
            }
            *self.seen.lock().entry(what).or_default() += 1;
            if failed == Some(Failed::Device) {
                // A removed device's descriptor stays readable for ever.
                return;
            }
        }
        watch.arm();
    }
}
