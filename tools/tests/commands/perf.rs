//! `rucx perf`. It checks the data that it moves, so success means that the data arrived.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use rucx_tests::{Process, run, wait_until};
use rustix::process::Signal;

use crate::{PROGRAM, Shell, column, has, items};

const TESTS: &str = "tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_put_lat ucp_put_bw ucp_get stream_lat \
                     stream_bw ucp_am_lat ucp_am_bw";
const ATOMICS: &str = "ucp_add ucp_fadd ucp_swap ucp_cswap";

fn shell(transports: &str) -> Shell {
    Shell::new().with("UCX_TLS", transports).with("UCX_NET_DEVICES", "lo")
}

/// A server, and the client's arguments that lead to it.
fn server(shell: &Shell, command: &str) -> (Process, String) {
    let mut server = shell.start(&format!("{command} --bind 127.0.0.1 -p 0"));
    server.wait_for_output("\n");
    let port = server.stderr().rsplit(':').next().unwrap().trim().to_owned();
    (server, format!("127.0.0.1 -p {port}"))
}

#[test]
fn with_no_arguments_it_prints_a_table_of_sizes() {
    let text = shell("all").text("rucx perf");
    has(&text, "over shm/memory");
    let rows: Vec<Vec<_>> = text.lines().skip(3).map(|row| row.split_whitespace().collect()).collect();
    assert_eq!((rows.len(), rows[0][0], rows[10][0]), (11, "8", "16M"), "{text}");
    for row in &rows {
        assert!(row[1..4].iter().all(|cell| cell.replace(',', "").parse::<f64>().is_ok()), "{text}");
    }
    assert_ne!(rows[0][4..], rows[10][4..], "one protocol for every size:\n{text}");
}

#[test]
fn the_table_comes_as_json_csv_and_a_chart() {
    let shell = shell("tcp");
    let report = shell.json("rucx perf -n 20 -s 8,1.5k,1M --svg chart.svg");
    for (row, size) in items(&report["sizes"]).iter().zip([8, 1536, 1 << 20]) {
        assert_eq!((&row["size"], &row["transports"][0]), (&size.into(), &"tcp/lo".into()));
        let [rate, megabytes] =
            ["messages_per_second", "megabytes_per_second"].map(|key| row[key].as_f64().unwrap());
        assert!((rate * f64::from(size) / 1048576.0 / megabytes - 1.0).abs() < 1e-9, "{row}");
    }
    let words = shell.chart("chart.svg", 3);
    for word in ["Latency", "Bandwidth", "tcp/lo", column(&report["sizes"], "protocol")[2]] {
        has(&words, word);
    }
    has(&shell.text("rucx perf -n 20 -s 1k -v"), "megabytes_per_second,protocol,transports\n1024,");
}

#[test]
fn progress_shows_on_a_terminal() {
    let mut terminal = Command::new("script");
    terminal.args(["-qec", "\"$RUCX\" perf -n 20 -s 8,64", "/dev/null"]);
    has(&run(terminal.env("RUCX", PROGRAM).env("TERM", "xterm").env("UCX_TLS", "sm")), "measuring 8 bytes");
}

#[test]
fn every_test_runs_on_every_transport() {
    let lines = |tests: &str, sizes: &[&str]| -> String {
        let line = |test| sizes.iter().map(move |size| format!("{test} -t {test} -s {size}\n"));
        tests.split_whitespace().flat_map(line).collect()
    };
    let batch = lines(TESTS, &["8", "300k"]) + &lines(ATOMICS, &["4", "8"]);
    for (transports, flag, lane) in
        [("sm", "", "shm/memory"), ("tcp", "", "tcp/lo"), ("self", "-l", "self/memory")]
    {
        let shell = shell(transports);
        shell.write("all", &batch);
        let report = shell.json(&format!("rucx perf -b all -n 40 -w 3 {flag}"));
        assert_eq!(items(&report["tests"]).len(), 30);
        for test in items(&report["tests"]) {
            assert_eq!((&test["test"], &test["route"]["transports"][0]), (&test["names"][0], &lane.into()));
            assert!(test["figures"]["messages_per_second"].as_f64() > Some(0.0), "{test}");
        }
    }
}

#[test]
fn the_methods_of_ucx_perftest_are_taken() {
    let methods = [
        "tag_bw -C -U -O 3",
        "tag_lat -E sleep -I -e -s 0",
        "tag_bw -E sleep -s 200k",
        "tag_bw -D iov,iov -s 16,48,8k:9 -i 16384",
        "tag_sync_bw -M multi -T 2",
        "tag_lat -M serialized -m host -B -z",
        "stream_bw -r recv_data -s 5000",
        "ucp_am_bw -H 24 -y -s 100",
        "ucp_get -o -s 64k -D contig,iov",
        "ucp_fadd -o",
    ];
    for transports in ["sm", "tcp"] {
        let shell = shell(transports);
        shell.write("methods", methods.map(|method| format!("method -t {method}\n")).concat());
        let report = shell.json("rucx perf -b methods -n 30 -w 2");
        let tests = items(&report["tests"]);
        assert_eq!(tests.len(), methods.len());
        assert_eq!([&tests[0]["window"], &tests[3]["size"], &tests[4]["threads"]], [3, 73_792, 2]);
    }
}

#[test]
fn as_ucx_perftest_it_serves_and_prints_its_csv() {
    let shell = shell("tcp");
    let (server, address) = server(&shell, "ucx_perftest -t tag_lat");
    let csv = shell.text(&format!("ucx_perftest {address} -t tag_lat -n 100 -f -v"));
    let (heading, row) = csv.trim_end().split_once('\n').unwrap();
    assert_eq!(
        heading,
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
    );
    let figures: Vec<f64> = row.split(',').map(|field| field.parse().unwrap()).collect();
    assert_eq!((figures.len(), figures[0]), (8, 100.0));
    server.succeed();

    let table = shell.text("ucx_perftest -l -t tag_bw -n 2000 -N -R 99");
    has(&table, "99.0%ile");
    assert!(table.lines().last().unwrap().split_whitespace().take(2).eq(["Final:", "2,000"]), "{table}");
}

#[test]
fn batch_files_multiply_and_their_names_stay_text() {
    let shell = shell("self");
    shell.write("kinds", "\u{feff}# two\r\n=sum -t TAG_BW\r\n\r\na,\"b\t-t tag_lat # note\r\n");
    shell.write("sizes", "small -s 8\rlarge -s 8k");
    let csv = shell.text("ucx_perftest -l -b kinds -b sizes -n 5 -f -v");
    let starts =
        ["kinds,sizes,iterations,", "'=sum,small,5,", "'=sum,large,5,", "\"a,\"\"b\",small,5,", "\"a,"];
    assert_eq!(csv.lines().count(), starts.len(), "{csv}");
    assert!(csv.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{csv}");
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    let shell = shell("all");
    shell.write("batch", "good -t tag_lat\nbad -t ucp_add -s 3\n");
    for (options, why) in [
        ("-b batch", "batch:2: -s: ucp_add works on 4 or 8 bytes, not 3"),
        ("-b missing", "cannot read missing"),
        ("-t am_lat", "ucp_am_lat"),
        ("-s 8x", "expected sizes such as"),
        ("-s 1T", "at most 4G"),
        ("-t tag_lat -T 0", "from 1 to 256 threads"),
        ("-t tag_lat -m host,rocm", "there are host, cuda and cuda-managed"),
        ("-t tag_lat -c 100000", "may not run on CPU 100000"),
        ("-s 0 -n 1 --svg chart.svg", "nothing to draw"),
        ("-s 8 -n 1 --svg missing/chart.svg", "cannot write missing/chart.svg"),
    ] {
        shell.refuses(&format!("rucx perf {options}"), why);
    }
    self::shell("self").refuses("rucx perf", "UCX_TLS");
}

#[test]
fn a_server_that_is_absent_or_dies_is_reported() {
    let shell = shell("tcp");
    let (mut server, address) = server(&shell, "rucx perf --server");
    let mut client = shell.start(&format!("rucx perf {address} -t tag_lat -n 1000000000"));
    client.wait_for_output("\n              ");
    server.signal(Signal::KILL);
    let finished = client.wait();
    assert_eq!(
        (finished.status.code(), finished.stderr.starts_with("rucx: ")),
        (Some(1), true),
        "{finished}"
    );
    shell.refuses(&format!("rucx perf {address}"), "start `rucx perf --server` there first");
}

#[test]
fn a_client_of_another_kind_is_reported() {
    let shell = shell("tcp");
    let (server, address) = server(&shell, "rucx perf --server");
    let mut client = TcpStream::connect(address.replace(" -p ", ":")).unwrap();
    client.write_all(b"hello\n").unwrap();
    has(&server.wait().stderr, "not this version of rucx");
}

#[test]
fn the_second_process_does_not_outlive_the_first() {
    let shell = shell("sm");
    let mut first = shell.start("rucx perf -t tag_lat -n 1000000000");
    first.wait_for_output("\n              ");
    let second = fs::read_to_string(format!("/proc/{0}/task/{0}/children", first.id())).unwrap();
    assert_eq!(second.split_whitespace().count(), 1);
    first.signal(Signal::KILL);
    let status = || fs::read_to_string(format!("/proc/{}/status", second.trim()));
    wait_until("the second process ends", || status().ok().is_none_or(|status| status.contains("(zombie)")));
}
