//! A panic under a lock ends the process, and one elsewhere on the service thread stops nothing.
#![allow(unsafe_code)]

mod apart;

use std::io::{self, PipeReader, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rucx_ucs::lock::BiasedLock;
use rucx_ucs::log;
use rucx_ucs::service::{Handler, Watch};

use crate::apart::{PATIENCE, apart, however_it_ends};

struct Task<F>(F);

impl<F: Fn() + Send + Sync> Handler for Task<F> {
    fn on_ready(&self) {
        self.0();
    }
}

/// Has the service thread call `task` for a descriptor that stays readable, and that is armed once.
fn serve(task: impl Fn() + Send + Sync + 'static) -> (Watch<PipeReader>, Arc<dyn Handler>) {
    let ((reader, mut writer), task) = (io::pipe().unwrap(), Arc::new(Task(task)) as Arc<dyn Handler>);
    let watch = Watch::new(reader, Arc::downgrade(&task)).unwrap();
    writer.write_all(b"!").unwrap();
    watch.arm();
    std::mem::forget(writer);
    (watch, task)
}

fn assert_ends_the_process(body: impl FnOnce()) {
    let Some(output) = however_it_ends(&[], body) else { return };
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("rucx: internal error"), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("the last words"), "{output:?}");
}

fn fail() {
    rucx_ucs::warn!("the last words");
    panic!("a fault of ours");
}

#[test]
fn an_owners_panic_ends_the_process_though_its_caller_would_catch_it() {
    assert_ends_the_process(|| {
        let lock = BiasedLock::new(());
        let _ = catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: this thread is the only owner.
            let _owned = unsafe { lock.own() };
            fail();
        }));
    });
}

#[test]
fn a_panic_under_a_lock_on_the_service_thread_ends_the_process() {
    assert_ends_the_process(|| {
        let lock = BiasedLock::new(());
        let _served = serve(move || {
            let _remote = lock.lock_remote(PATIENCE);
            fail();
        });
        thread::sleep(PATIENCE);
    });
}

#[test]
fn a_programs_own_panic_may_use_a_lock_as_it_unwinds() {
    struct User<'a>(&'a BiasedLock<u32>);

    impl Drop for User<'_> {
        fn drop(&mut self) {
            // SAFETY: this thread is the only owner.
            unsafe { self.0.own() }.unwrap().leave_after(|count| *count += 1);
            *self.0.lock_remote(PATIENCE).unwrap() += 1;
        }
    }
    apart(&[], || {
        let lock = BiasedLock::new(0);
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let _user = User(&lock);
            panic!("a fault of the program's");
        }));
        assert_eq!(*lock.lock_remote(PATIENCE).unwrap(), 2);
    });
}

#[test]
fn a_task_that_panics_is_reported_and_tried_again() {
    let Some(output) = apart(&[], || {
        let (calls, (tell, told)) = (AtomicU32::new(0), mpsc::channel());
        let _served = serve(move || {
            assert!(calls.fetch_add(1, Relaxed) > 0);
            tell.send(()).unwrap();
        });
        told.recv_timeout(PATIENCE).unwrap();
    }) else {
        return;
    };
    assert!(String::from_utf8_lossy(&output.stdout).contains("has panicked"), "{output:?}");
}

#[test]
fn a_task_that_always_panics_is_given_up_and_others_go_on() {
    apart(&[], || {
        let _faulty = serve(|| panic!("a fault of ours"));
        while !log::recent().iter().any(|event| event.message.contains("given up")) {
            thread::sleep(Duration::from_millis(1));
        }
        let (tell, told) = mpsc::channel();
        let _healthy = serve(move || tell.send(()).unwrap());
        told.recv_timeout(PATIENCE).unwrap();
        assert!(log::recent().last().unwrap().message.contains("given up"));
    });
}
