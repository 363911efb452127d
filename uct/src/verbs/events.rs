//! A device's asynchronous events, read by the service thread and passed on to the workers concerned.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock, Weak};

use rucx_ucs::fork::Fd;
use rucx_ucs::service::{Handler, Watch};
use rucx_ucs::sync::Mutex;
use rucx_ucs::tree::Dir;
use rucx_ucs::{Error, Result, Status};
use rustix::event::{EventfdFlags, eventfd};

use super::abi::ibv_event_type::*;
use super::abi::{ibv_async_event, ibv_cq, ibv_srq};
use super::device::Device;
use super::library::text;
use super::queues::QpNumber;

/// What an event has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Casualty {
    Device,
    Completions(*const ibv_cq),
    Receives(*const ibv_srq),
    Connection(QpNumber),
}

// SAFETY: the pointers are only compared.
unsafe impl Send for Casualty {}

/// One interface's mailbox. Its descriptor is readable while something waits there.
pub struct Alarm {
    bell: Fd,
    casualties: Mutex<Vec<(Casualty, Error)>>,
}

impl Alarm {
    pub fn take(&self) -> Vec<(Casualty, Error)> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        std::mem::take(&mut self.casualties.lock())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

struct EventSource(Arc<Device>);

impl AsFd for EventSource {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.events.as_fd()
    }
}

#[derive(Default)]
pub struct Events {
    /// Set by the first subscriber, so that an unused device costs no thread.
    watch: OnceLock<Watch<EventSource>>,
    alarms: Mutex<Vec<Weak<Alarm>>>,
    seen: Mutex<BTreeMap<String, u64>>,
}

impl Events {
    pub fn subscribe(self: &Arc<Self>, device: &Arc<Device>) -> Result<Arc<Alarm>> {
        let mut alarms = self.alarms.lock();
        if self.watch.get().is_none() {
            let watch = Watch::new(EventSource(device.clone()), Arc::<Self>::downgrade(self))?;
            self.watch.get_or_init(|| watch).arm();
        }
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::os("create an eventfd", error))?;
        let alarm = Arc::new(Alarm { bell: Fd::new(bell), casualties: Mutex::default() });
        alarms.retain(|alarm| alarm.strong_count() > 0);
        alarms.push(Arc::downgrade(&alarm));
        Ok(alarm)
    }

    pub fn describe(&self, dir: &mut Dir) {
        let seen = self.seen.lock();
        dir.file("events", seen.iter().map(|(what, count)| format!("{count} {what}\n")).collect::<String>());
    }

    fn raise(&self, casualty: Casualty, error: Error) {
        for alarm in self.alarms.lock().iter().filter_map(Weak::upgrade) {
            alarm.casualties.lock().push((casualty, error.clone()));
            let _ = rustix::io::write(&alarm.bell, &1_u64.to_ne_bytes());
        }
    }
}

impl Handler for Events {
    fn on_ready(&self) {
        let Some(watch) = self.watch.get() else { return };
        let device = &watch.get().0;
        while let Some((kind, what, casualty)) = next_event(device) {
            match casualty {
                Some(casualty) => {
                    self.raise(casualty, Status::Io.because(format!("{} reports: {what}", device.name)))
                }
                None if kind == IBV_EVENT_PORT_ERR => {
                    rucx_ucs::warn!("a port of {} is down", device.name)
                }
                None => rucx_ucs::debug!("{} reports: {what}", device.name),
            }
            *self.seen.lock().entry(what).or_default() += 1;
            if casualty == Some(Casualty::Device) {
                // A removed device's descriptor stays readable for ever.
                return;
            }
        }
        watch.arm();
    }
}

fn next_event(device: &Device) -> Option<(Type, String, Option<Casualty>)> {
    let mut event = MaybeUninit::<ibv_async_event>::uninit();
    let event = event.as_mut_ptr();
    // SAFETY: a successful call fills the event, and its object cannot be destroyed until it is acknowledged.
    unsafe {
        if (device.ibv.ibv_get_async_event)(device.context.raw(), event) != 0 {
            return None;
        }
        let kind = (*event).event_type;
        let casualty = match kind {
            IBV_EVENT_DEVICE_FATAL => Some(Casualty::Device),
            IBV_EVENT_CQ_ERR => Some(Casualty::Completions((*event).element.cq)),
            IBV_EVENT_SRQ_ERR => Some(Casualty::Receives((*event).element.srq)),
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                Some(Casualty::Connection(QpNumber((*(*event).element.qp).qp_num)))
            }
            _ => None,
        };
        let what = text((device.ibv.ibv_event_type_str)(kind));
        (device.ibv.ibv_ack_async_event)(event);
        Some((kind, what, casualty))
    }
}
