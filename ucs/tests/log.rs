//! Logging is process-wide, so each case runs in a process of its own.
#![allow(unsafe_code)]

mod apart;

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fs, io, thread};

use rucx_ucs::config::Config;
use rucx_ucs::lock::BiasedLock;
use rucx_ucs::log::{self, Level};

use crate::apart::{PATIENCE, apart};

fn init() {
    log::init(&Config::read(log::SETTINGS, None).unwrap());
}

fn remembered() -> Vec<String> {
    log::recent().into_iter().map(|event| event.message).collect()
}

fn printed(bytes: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(bytes)
        .lines()
        .filter_map(|line| Some(line.split_once("] rucx ")?.1.into()))
        .collect()
}

#[test]
fn the_level_governs_printing_but_not_the_history() {
    let Some(output) = apart(&[], || {
        init();
        for level in [Level::Warn, Level::Debug, Level::Fatal] {
            log::set_level(level);
            init();
            assert_eq!(log::level(), level);
            rucx_ucs::debug!("step at {level}");
            rucx_ucs::info!("news at {level}");
            tracing::error!("not ours");
        }
        assert_eq!(remembered(), ["news at WARN", "news at DEBUG", "news at FATAL"]);
        (0..1000).for_each(|count| rucx_ucs::info!("{count}"));
        assert_eq!(remembered(), (872..1000).map(|count| count.to_string()).collect::<Vec<_>>());
    }) else {
        return;
    };
    assert_eq!(printed(&output.stdout), ["DEBUG step at DEBUG", "INFO  news at DEBUG"]);
}

#[test]
fn a_misspelt_name_is_reported_once_in_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let file = format!("{}/%r.log", directory.path().display());
    let variables =
        [("UCX_LOG_FILE", &*file), ("PMI_RANK", "3"), ("UCX_LOG_LEVL", "info"), ("UCX_MEMTYPE_CACHE", "n")];
    if apart(&variables, || (0..2).for_each(|_| init())).is_some() {
        assert_eq!(
            printed(&fs::read(directory.path().join("3.log")).unwrap()),
            ["WARN  UCX_LOG_LEVL (environment) is not a setting; did you mean UCX_LOG_LEVEL?"]
        );
    }
}

/// Runs `body` under `lock` as its owner, and then as a remote thread.
fn from_both_sides(lock: &BiasedLock<()>, body: impl Fn(&str)) {
    // SAFETY: this thread is the only owner.
    let owned = unsafe { lock.own() }.unwrap();
    body("the owner");
    owned.leave_after(|_| ());
    let _remote = lock.lock_remote(PATIENCE).unwrap();
    body("a remote thread");
}

/// Installs a subscriber that gives each line to `take`.
fn subscribe(take: impl Fn(String) + Clone + Send + Sync + 'static) {
    struct Writer<F>(F);

    impl<F: Fn(String)> Write for Writer<F> {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            self.0(String::from_utf8_lossy(line).trim().to_owned());
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let format =
        tracing_subscriber::fmt().with_ansi(false).without_time().with_level(false).with_target(false);
    format.with_writer(move || Writer(take.clone())).init();
}

#[test]
fn a_program_installs_its_subscriber_when_it_likes() {
    let Some(output) = apart(&[], || {
        init();
        rucx_ucs::warn!("before");
        tracing_subscriber::fmt().with_ansi(false).with_writer(io::stderr).init();
        init();
        rucx_ucs::error!("lost a peer");
        assert_eq!(remembered(), ["before", "lost a peer"]);
    }) else {
        return;
    };
    assert!(String::from_utf8_lossy(&output.stderr).contains("ERROR log: lost a peer"), "{output:?}");
    assert_eq!(printed(&output.stdout), ["WARN  before"]);
}

#[test]
fn a_subscriber_may_take_the_lock_under_which_a_message_was_made() {
    apart(&[], || {
        let (lock, (tell, told)) = (Arc::new(BiasedLock::new(())), mpsc::channel());
        let its_lock = lock.clone();
        subscribe(move |line| tell.send((line, its_lock.lock_remote(PATIENCE).is_some())).unwrap());
        from_both_sides(&lock, |side| rucx_ucs::info!("from {side}"));
        for line in ["from the owner", "from a remote thread"] {
            assert_eq!(told.recv_timeout(PATIENCE), Ok((line.to_owned(), true)));
        }
    });
}

#[test]
fn a_message_is_emitted_at_once_while_another_thread_holds_a_lock() {
    apart(&[], || {
        let (lock, (tell, told)) = (BiasedLock::new(()), mpsc::channel());
        subscribe(move |_| tell.send(thread::current().id()).unwrap());
        from_both_sides(&lock, |_| {
            let logger = thread::spawn(|| rucx_ucs::info!("elsewhere"));
            assert_eq!(told.recv_timeout(PATIENCE), Ok(logger.thread().id()));
        });
        rucx_ucs::info!("afterwards");
        assert_eq!(told.try_recv(), Ok(thread::current().id()));
    });
}

#[test]
fn a_subscriber_that_is_stuck_costs_only_the_newest_messages() {
    const MADE: usize = 40_000;
    apart(&[], || {
        static GATE: Mutex<()> = Mutex::new(());
        let (closed, (tell, told)) = (GATE.lock(), mpsc::channel());
        subscribe(move |line| {
            drop(GATE.lock());
            tell.send(line).unwrap();
        });
        from_both_sides(&BiasedLock::new(()), |_| (0..MADE).for_each(|count| rucx_ucs::warn!("{count}")));
        drop(closed);
        let mut lines = (0..).map(|_| told.recv_timeout(PATIENCE).unwrap()).enumerate();
        let (kept, last) = lines.find(|(count, line)| *line != (count % MADE).to_string()).unwrap();
        assert!(last.starts_with(&format!("dropped {} messages", 2 * MADE - kept)), "{kept}: {last}");
    });
}

#[test]
fn what_is_still_queued_comes_out_at_exit() {
    let Some(output) = apart(&[], || {
        static IS_EXITING: AtomicBool = AtomicBool::new(false);
        extern "C" fn note_exit() {
            IS_EXITING.store(true, Relaxed);
        }
        // SAFETY: the handler only stores to a static.
        unsafe { libc::atexit(note_exit) };
        subscribe(|line| {
            while !IS_EXITING.load(Relaxed) {
                thread::sleep(Duration::from_millis(20));
            }
            writeln!(io::stderr(), "{line}").unwrap();
        });
        from_both_sides(&BiasedLock::new(()), |side| rucx_ucs::info!("from {side}"));
    }) else {
        return;
    };
    assert_eq!(String::from_utf8_lossy(&output.stderr), "from the owner\nfrom a remote thread\n");
}

#[test]
fn a_full_pipe_does_not_hold_up_a_lock() {
    apart(&[("UCX_LOG_FILE", "stderr")], || {
        let (unread, writer) = io::pipe().unwrap();
        rustix::pipe::fcntl_setpipe_size(&writer, 4096).unwrap();
        // SAFETY: this process exists for this test, which owns its standard error.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&writer), 2) };
        init();
        let long = "x".repeat(1 << 17);
        from_both_sides(&BiasedLock::new(()), |side| rucx_ucs::warn!("{long} from {side}"));
        let mut lines = io::BufRead::lines(io::BufReader::new(unread));
        for side in ["the owner", "a remote thread"] {
            assert!(lines.next().unwrap().unwrap().ends_with(side));
        }
    });
}

#[test]
fn a_closed_pipe_does_not_end_a_c_program() {
    apart(&[("UCX_LOG_FILE", "stderr")], || {
        let (_, writer) = io::pipe().unwrap();
        // SAFETY: this process exists for this test, which owns its signals and its standard error.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&writer), 2);
        }
        init();
        rucx_ucs::error!("nobody listens");
        assert_eq!(remembered(), ["nobody listens"]);
    });
}
