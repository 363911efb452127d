//! `rucx matrix`: choosing cases and transports, its reports, and client and server.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use crate::{Shell, column, has, items};

/// A short case, less its closing brace.
pub const INJECT: &str = "{ class_function: FT_FUNC_INJECT test_flags: FT_FLAG_QUICKTEST";

pub fn results(shell: &Shell) -> Value {
    serde_json::from_slice(&fs::read(shell.path("out.json")).unwrap()).unwrap()
}

fn numbers(list: &Value, key: &str) -> Vec<u64> {
    items(list).iter().map(|item| item[key].as_u64().unwrap()).collect()
}

#[test]
fn a_case_that_cannot_run_is_skipped_with_its_reason_in_every_report() {
    let shell = Shell::new();
    shell.write(
        "a.test",
        format!(
            "{INJECT} prov_name: shm }} {INJECT} prov_name: \"sockets;ofi_rxm\" test_type: FT_TEST_BANDWIDTH }}
             {INJECT} prov_name: self }} {INJECT} prov_name: <odd&> }} {INJECT} prov_name: verbs }}
             {INJECT} msg_flags: FI_COMPLETION }} {{ test_class: FT_CAP_ATOMIC datatype: FI_LONG_DOUBLE }}"
        ),
    );
    let printed = shell.run("rucx matrix -u a.test -d lo --json out.json --junit out.xml").stdout;
    assert!(printed.starts_with("Test configurations loaded: 7\n#1 "), "{printed}");
    has(&printed, "Success: 3\nSkipped: 1\nENODATA: 2\nENOSYS:  1\nEIO:     0\nERROR:   0\n");
    has(&printed, "1 skipped: rucx has no atomics on long double\n3 passed, 4 skipped, 0 failed");

    let cases = &results(&shell)["cases"];
    assert_eq!(
        column(cases, "kind"),
        ["Success", "Success", "Success", "ENODATA", "ENODATA", "Skipped", "ENOSYS"]
    );
    assert_eq!([0, 1, 2].map(|case| &cases[case]["transport"]), ["shm/memory", "tcp/lo", "self/memory"]);
    assert!(
        cases[0]["sizes"][0]["latency_seconds"].is_f64() && cases[1]["sizes"][0]["bytes_per_second"].is_f64()
    );

    let xml = fs::read_to_string(shell.path("out.xml")).unwrap();
    let xml = roxmltree::Document::parse(&xml).unwrap();
    let named = |name| xml.descendants().filter(move |node| node.has_tag_name(name));
    let suite = named("testsuite").next().unwrap();
    assert_eq!(["tests", "skipped", "failures"].map(|key| suite.attribute(key).unwrap()), ["7", "4", "0"]);
    assert_eq!((named("testcase").count(), named("skipped").count()), (7, 4));
    has(named("skipped").next().unwrap().attribute("message").unwrap(), "no transport stands in for <odd&>");

    has(&shell.text("rucx matrix -u a.test -z 1 -D ze -i 0 -H -R"), "skipped: \"ze\" is not a memory type");
}

#[test]
fn options_choose_the_cases_and_their_transport() {
    let shell = Shell::new();
    shell.write("a.test", format!("{INJECT} prov_name: verbs }}").repeat(4));
    shell.text("rucx matrix -u a.test -y 2 -z 3 -f --tls tcp -d lo --json out.json");
    let cases = &results(&shell)["cases"];
    assert_eq!((numbers(cases, "number"), column(cases, "transport")), (vec![2, 3], vec!["tcp/lo"; 2]));
    shell.refuses("rucx matrix -u a.test -y 5", "-y 5 lies past the last case, 4");
    shell.refuses("rucx matrix -u a.test --tls shn", "--tls: no transport is available");
    shell.refuses("rucx matrix -u a.test --json no/out.json", "cannot write no/out.json");
}

#[test]
fn sizes_stop_at_the_limit_of_their_function() {
    let shell = Shell::new();
    shell.write("a.test", "{ class_function: [FT_FUNC_SEND FT_FUNC_INJECT_WRITE FT_FUNC_ATOMIC] datatype: FI_INT128 test_type: FT_TEST_BANDWIDTH }");
    shell.text("rucx matrix -u a.test --quick --tls sm --json out.json");
    let quick = [16, 192, 768, 3 << 10, 12 << 10, 48 << 10, 192 << 10, 768 << 10, 3 << 20];
    for (case, count) in items(&results(&shell)["cases"]).iter().zip([9, 4, 6]) {
        assert_eq!(
            (numbers(&case["sizes"], "bytes"), numbers(&case["sizes"], "iterations")),
            (quick[..count].to_vec(), vec![5; count])
        );
    }
    shell.text("rucx matrix -u a.test -y 2 -z 2 --tls sm --json out.json");
    let sizes = &results(&shell)["cases"][0]["sizes"];
    assert_eq!(
        numbers(sizes, "bytes"),
        [16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096]
    );
    assert_eq!(numbers(sizes, "iterations"), [10_000; 14]);
}

#[test]
fn node_and_service_override_the_command_line() {
    let (shell, [busy, free]) = (Shell::new(), [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()));
    let [busy_port, free_port] = [&busy, &free].map(|listener| listener.local_addr().unwrap().port());
    drop(free);
    let keys =
        ["".to_owned(), format!("service: {free_port}"), format!("service: {busy_port} node: 127.0.0.2")];
    shell.write("a.test", keys.map(|keys| format!("{INJECT} ep_type: FI_EP_MSG {keys} }}")).concat());
    let finished =
        shell.start(&format!("rucx matrix -u a.test --tls sm -B {busy_port} --json out.json")).wait();
    assert_eq!(column(&results(&shell)["cases"], "kind"), ["ERROR", "Success", "Success"], "{finished}");
    has(&finished.stdout, &format!("cannot listen at 127.0.0.1:{busy_port}"));
}

/// A server on loopback, and its port.
pub fn server(shell: &Shell, options: &str) -> (rucx_tests::Process, String) {
    let mut server = shell.start(&format!("rucx matrix -s 127.0.0.1 -q 0 -B 0 -d lo {options}"));
    server.wait_for_output("waiting for a client on 127.0.0.1:");
    let port = server.stderr().trim().rsplit(':').next().unwrap().to_owned();
    (server, port)
}

#[test]
fn a_server_takes_clients_in_turn_and_no_stranger() {
    let shell = Shell::new();
    shell.write(
        "a.test",
        format!("{INJECT} prov_name: tcp test_type: FT_TEST_UNIT ep_type: [FI_EP_MSG FI_EP_RDM] }}"),
    );
    for (options, clients) in [("", 2), ("-x", 1)] {
        let (mut server, port) = server(&shell, options);
        TcpStream::connect(format!("127.0.0.1:{port}"))
            .unwrap()
            .write_all(b"GET / HTTP/1.0\r\n\r\n")
            .unwrap();
        server.wait_for_output("refused 127.0.0.1");
        let client = format!("rucx matrix -u a.test -d lo -q {port} 127.0.0.1");
        (0..clients).for_each(|_| has(&shell.text(&client), "2 passed, 0 skipped, 0 failed"));
        if options == "-x" {
            server.succeed();
            shell.refuses(&client, "start `rucx matrix` there first");
        }
    }
}
