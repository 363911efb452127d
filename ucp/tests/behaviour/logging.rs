//! Whatever a program's subscriber does, or its standard output, workers carry on.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::{Mutex, mpsc};
use std::{fmt, io};

use rucx_ucp::{Multi, Tag};
use rucx_ucs::log::tracing::field::Field;
use rucx_ucs::log::tracing::span::{Attributes, Id, Record};
use rucx_ucs::log::tracing::{Event, Metadata, Subscriber, subscriber};

use crate::support::child::Child;
use crate::support::{LARGE, PATIENCE, Pair, Transport, assert_same, finish, pattern};

/// Is called with each message that says that a peer has connected, which is made under the worker's lock.
struct OnConnection<F>(F);

impl<F: Fn(String) + 'static> Subscriber for OnConnection<F> {
    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| message = format!("{value:?}"));
        if message.starts_with("connected to") {
            self.0(message);
        }
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn subscribe(on_connection: impl Fn(String) + Send + Sync + 'static) {
    // SAFETY: this process exists for this test, and is to end if it deadlocks.
    unsafe { libc::alarm(2 * PATIENCE.as_secs() as u32) };
    subscriber::set_global_default(OnConnection(on_connection)).unwrap();
}

/// The sender stays away until the message has arrived, so that the service thread logs too.
fn transfer(transport: Transport, overrides: &[(&str, &str)]) {
    let pair = Pair::with(transport, overrides);
    let send = pair.to_b.send(Tag(1), pattern(1, LARGE));
    let (_, received) = finish(pair.b.recv(Tag(1), vec![0u8; LARGE])).unwrap();
    assert_same(&received, &finish(send).unwrap());
}

fn transfer_over_each_transport() {
    [Transport::Local, Transport::Cma, Transport::Tcp].into_iter().for_each(|each| transfer(each, &[]));
}

#[test]
fn a_subscriber_that_comes_after_the_context_may_send_through_the_worker_that_logs() {
    let part = |_: &_| {
        let context = Transport::Tcp.context();
        let [worker, collector] = ["logs", "collects"].map(|name| context.worker_with(Multi, name).unwrap());
        let to_collector = Mutex::new(worker.connect(collector.address()).unwrap());
        subscribe(move |message| {
            // Those that follow the first may find the collector gone.
            let _ = finish(to_collector.lock().unwrap().send_sync(Tag(2), message));
        });
        let own = worker.connect(worker.address()).unwrap();
        let send = own.send(Tag(1), pattern(1, LARGE));
        let (_, message) = finish(collector.recv(Tag(2), vec![0u8; 4096])).unwrap();
        assert!(message.starts_with(b"connected to"));
        let (_, received) = finish(worker.recv(Tag(1), vec![0u8; LARGE])).unwrap();
        assert_same(&received, &finish(send).unwrap());
    };
    Child::spawn(part).succeeds();
}

#[test]
fn a_subscriber_that_blocks_holds_up_no_worker() {
    let part = |_: &_| {
        static GATE: Mutex<()> = Mutex::new(());
        let (closed, (tell, told)) = (GATE.lock(), mpsc::channel());
        let (finished, has_finished) = mpsc::channel();
        subscribe(move |message| {
            drop(GATE.lock());
            let _ = tell.send(message);
        });
        std::thread::spawn(move || {
            transfer_over_each_transport();
            finished.send(()).unwrap();
        });
        has_finished.recv_timeout(PATIENCE).unwrap();
        drop(closed);
        told.recv_timeout(PATIENCE).unwrap();
    };
    Child::spawn(part).succeeds();
}

#[test]
fn a_subscriber_that_panics_harms_no_transfer_and_is_called_again() {
    let part = |_: &_| {
        let (tell, told) = mpsc::channel();
        subscribe(move |message| {
            let _ = tell.send(message);
            std::panic::resume_unwind(Box::new(()));
        });
        transfer_over_each_transport();
        (0..3).for_each(|_| _ = told.recv_timeout(PATIENCE).unwrap());
    };
    Child::spawn(part).succeeds();
}

#[test]
fn tables_printed_to_a_closed_pipe_raise_no_signal() {
    let part = |_: &_| {
        let (_, writer) = io::pipe().unwrap();
        // SAFETY: this process exists for this test, which owns its signals and its standard output.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::dup2(writer.as_raw_fd(), 1);
        }
        transfer(Transport::Local, &[("PROTO_INFO", "y")]);
    };
    Child::spawn(part).succeeds();
}
