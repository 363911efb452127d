//! `rucx matrix` when the wire changes what it carries, or an end dies or stops.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rucx_tests::{Finished, Process, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::matrix_runs::{INJECT, results, server};
use crate::{Shell, column, has};

/// The kinds of ucp's messages that hold an untagged message, a put and an atomic on an array.
const EAGER_FULL: u8 = 2;
const PUT: u8 = 20;
const ARRAY: u8 = 27;
/// It counts as a put.
const PUT_AND_FLUSH: u8 = 28;

#[derive(Clone, Copy)]
enum Fault {
    FlipLastByte,
    Drop,
}

/// Passes a client's bytes on, but for the `nth` message of `kind` among all connections.
fn spoil(
    mut from: &TcpStream,
    mut to: &TcpStream,
    (kind, nth, fault): (u8, usize, Fault),
    seen: &AtomicUsize,
) -> io::Result<()> {
    loop {
        let mut frame = vec![0; 8];
        from.read_exact(&mut frame)?;
        let first = u64::from_le_bytes(frame[..].try_into().unwrap());
        let is_handshake = frame.starts_with(b"rxHS");
        // The count's top bit says that the header is padded to seven words.
        let words = if frame[1] & 0x80 == 0 { frame[1] } else { 7 };
        let length = if is_handshake { first >> 48 } else { 8 + 8 * u64::from(words) + (first >> 16) };
        frame.resize(length as usize, 0);
        from.read_exact(&mut frame[8..])?;
        let is_of_kind = frame[0] == kind || (frame[0], kind) == (PUT_AND_FLUSH, PUT);
        if is_of_kind && seen.fetch_add(1, Relaxed) + 1 == nth {
            match fault {
                Fault::FlipLastByte => *frame.last_mut().unwrap() ^= 1,
                Fault::Drop => continue,
            }
        }
        to.write_all(&frame)?;
    }
}

/// Runs the unit test with these `keys` twice, over a wire that spoils one message of the first.
fn run_spoilt(keys: &str, what: (u8, usize, Fault)) -> (Finished, Shell) {
    let [proxy, spare] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [called, listening] = [&proxy, &spare].map(|listener| listener.local_addr().unwrap());
    drop(spare);
    let seen = Arc::new(AtomicUsize::new(0));
    thread::spawn(move || {
        for client in proxy.incoming() {
            let ends = Arc::new([client.unwrap(), TcpStream::connect(listening).unwrap()]);
            for from in [0, 1] {
                let (ends, seen) = (ends.clone(), seen.clone());
                thread::spawn(move || {
                    let (mut source, mut sink) = (&ends[from], &ends[1 - from]);
                    sink.set_nodelay(true).unwrap();
                    let _ = if from == 0 {
                        spoil(source, sink, what, &seen)
                    } else {
                        io::copy(&mut source, &mut sink).map(drop)
                    };
                    let _ = sink.shutdown(Shutdown::Write);
                });
            }
        }
    });
    let shell = Shell::new();
    shell.write("a.test", format!("{{ {keys} test_type: FT_TEST_UNIT ep_type: FI_EP_MSG }}").repeat(2));
    let ports = format!("-B {} -P {}", listening.port(), called.port());
    let finished = shell
        .start(&format!(
            "rucx matrix -u a.test --quick --tls tcp -d lo {ports} --json out.json --junit out.xml"
        ))
        .wait();
    (finished, shell)
}

#[track_caller]
fn first_of_two_failed(finished: &Finished, shell: &Shell, kind: &str, why: &str) {
    assert_eq!(finished.status.code(), Some(1), "{finished}");
    let cases = &results(shell)["cases"];
    assert_eq!(column(cases, "kind"), [kind, "Success"], "{finished}");
    has(cases[0]["reason"].as_str().unwrap(), why);
    has(&finished.stdout, "Failed: #1;");
}

#[test]
fn one_byte_corrupted_in_transit_fails_its_case() {
    for (function, kind, place) in
        [("INJECT", EAGER_FULL, "the message"), ("INJECT_WRITE", PUT, "the target")]
    {
        let (finished, shell) =
            run_spoilt(&format!("class_function: FT_FUNC_{function}"), (kind, 13, Fault::FlipLastByte));
        first_of_two_failed(&finished, &shell, "EIO", &format!("byte 767 of {place} is"));
        has(&fs::read_to_string(shell.path("out.xml")).unwrap(), "<failure message=\"byte 767 of");
    }
}

/// These are the operations that change nothing when operand and target are equal.
#[test]
fn a_dropped_atomic_fails_its_case() {
    for op in ["MIN", "MAX", "BOR", "BAND", "ATOMIC_WRITE"] {
        let keys = format!("class_function: FT_FUNC_ATOMIC op: FI_{op} datatype: FI_UINT128");
        let (finished, shell) = run_spoilt(&keys, (ARRAY, 3, Fault::Drop));
        first_of_two_failed(&finished, &shell, "EIO", "of the target is");
    }
}

/// A case that takes far longer than the test lets it, and then a short one.
fn long_then_short() -> Shell {
    let shell = Shell::new();
    shell
        .write("a.test", format!("{{ test_type: FT_TEST_UNIT class_function: FT_FUNC_WRITEV }} {INJECT} }}"));
    shell
}

/// Sends `signal` to the last of the `count` ends that `parent` starts, once that has mapped the case's memory.
fn signal_end(parent: &Process, count: usize, signal: Signal) {
    let ends = || -> Vec<i32> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap();
        children.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    };
    let is_running =
        |pid: &i32| fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains("memfd:"));
    wait_until("the case runs", || ends().iter().filter(|pid| is_running(pid)).count() == count);
    kill_process(Pid::from_raw(ends()[count - 1]).unwrap(), signal).unwrap();
}

#[test]
fn a_crashed_or_hung_case_is_reported_and_the_run_goes_on() {
    for (signal, options, why) in [
        (Signal::KILL, "", "crashed: the server's end ended (signal: 9"),
        (Signal::STOP, "--timeout 2", "hung: "),
    ] {
        let shell = long_then_short();
        let run = shell.start(&format!("rucx matrix -u a.test --tls sm --json out.json {options}"));
        signal_end(&run, 2, signal);
        first_of_two_failed(&run.wait(), &shell, "ERROR", why);
    }
}

#[test]
fn a_server_outlives_its_crashed_end_and_a_client_reports_a_lost_server() {
    let shell = long_then_short();
    let (mut server, port) = server(&shell, "");
    let start =
        || shell.start(&format!("rucx matrix -u a.test --tls sm --json out.json -q {port} 127.0.0.1"));
    let client = start();
    signal_end(&server, 1, Signal::KILL);
    first_of_two_failed(&client.wait(), &shell, "ERROR", "crashed: the server's end");
    server.wait_for_output("some of its cases failed");

    let client = start();
    signal_end(&server, 1, Signal::CONT);
    server.signal(Signal::KILL);
    let finished = client.wait();
    has(&finished.stderr, "lost the server, so no further case was run");
    assert_eq!((finished.status.code(), column(&results(&shell)["cases"], "kind")), (Some(1), vec!["ERROR"]));
}
