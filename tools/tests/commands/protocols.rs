//! `rucx info -e`, and the other flags that make a context.

use serde_json::{Value, json};

use crate::{Shell, column, has, items};

fn shell() -> Shell {
    // Each process would measure its own start, and the tests compare the tables of several.
    Shell::new().with("UCX_NET_DEVICES", "lo").with("UCX_CMA_START", "1us")
}

fn tagged_ranges(shell: &Shell, options: &str) -> Value {
    let report = shell.json(&format!("rucx info -e -u t {options}"));
    assert_eq!(report["endpoint"]["tables"][0]["operation"], "tag");
    report["endpoint"]["tables"][0]["ranges"].clone()
}

/// The size from which `transport` is chosen.
fn threshold(ranges: &Value, transport: &str) -> u64 {
    let range = items(ranges).iter().find(|range| range["transport"] == transport);
    range.map_or(u64::MAX, |range| range["first"].as_u64().unwrap())
}

#[test]
fn each_table_covers_every_size_and_accounts_for_every_protocol() {
    let report = shell().json("rucx info -e");
    assert_eq!(report["endpoint"]["lanes"], json!(["shm/memory", "cma/memory"]));
    assert!(items(&report["endpoint"]["tables"]).len() >= 5);
    for table in items(&report["endpoint"]["tables"]) {
        let next = items(&table["ranges"]).iter().try_fold(0, |next, range| {
            assert_eq!(range["first"], next, "{table}");
            range["last"].as_u64().unwrap().checked_add(1)
        });
        assert_eq!(next, None, "{table}");
        for candidate in items(&table["candidates"]) {
            let is_chosen =
                column(&table["ranges"], "protocol").contains(&candidate["protocol"].as_str().unwrap());
            assert_eq!(candidate["lost"].is_null(), is_chosen, "{table}");
        }
    }
}

#[test]
fn the_text_says_why_a_protocol_lost() {
    let text = shell().with("UCX_TLS", "posix").text("rucx info -e");
    for part in ["# Lanes: shm/memory\n", "# tagged send\n#   0..", "not used", "excluded by UCX_TLS=posix"] {
        has(&text, part);
    }
}

#[test]
fn the_peer_is_where_it_is_asked_to_be() {
    for (command, lane) in [
        ("ucx_info -e -u tw -n 64 -N 2", "self/memory"),
        ("ucx_info -e -u t -P intra", "shm/memory"),
        ("ucx_info -e -u t -P inter", "tcp/lo"),
        ("rucx info -e -D net", "tcp/lo"),
        ("rucx info -e -D net -A 127.0.0.1", "tcp/lo"),
    ] {
        assert_eq!(shell().json(command)["endpoint"]["lanes"][0], lane, "{command}");
    }
    shell().refuses("rucx info -e -P inter -D shm", "-P inter needs");
    shell().refuses("rucx info -e -u q", "expected some of the letters");
    shell().with("UCX_TLS", "sm").refuses("rucx info -e -D net", "no transport of that kind");
}

#[test]
fn raising_the_cost_of_cma_moves_its_threshold_and_the_messages() {
    let dear = shell().with("UCX_CMA_REG_OVERHEAD", "300us");
    let [usual, raised] = [&shell(), &dear].map(|shell| threshold(&tagged_ranges(shell, ""), "cma/memory"));
    assert!(usual < raised && raised < 64 << 20, "{usual}, {raised}");
    let taken = |shell: &Shell, size: u64| {
        let report = shell.json(&format!("rucx perf -t tag_lat -n 3 -s {size}"));
        report["tests"][0]["route"]["protocol"].as_str().unwrap().to_owned()
    };
    let by_cma = |protocol: String| ["get", "put", "both"].iter().any(|scheme| protocol.ends_with(scheme));
    assert!(by_cma(taken(&shell(), raised - 1)));
    assert!(!by_cma(taken(&dear, raised - 1)));
    assert!(by_cma(taken(&dear, raised)));
}

#[test]
fn a_given_threshold_is_the_one_shown() {
    let shell = shell().with("UCX_RNDV_THRESH", "intra:1.5k,inter:2MiB").with("UCX_RNDV_SCHEME", "get_zcopy");
    let ranges = tagged_ranges(&shell, "");
    assert_eq!(
        (threshold(&ranges, "cma/memory"), column(&ranges, "protocol").pop()),
        (1536, Some("rendezvous-get"))
    );
    assert_eq!(items(&tagged_ranges(&shell, "-P inter")).last().unwrap()["first"], 2 << 20);
}

#[test]
fn proto_info_prints_the_tables_of_a_running_program() {
    let printed = |value| shell().with("UCX_PROTO_INFO", value).text("rucx perf -l -t tag_lat -n 1");
    has(&printed("y"), "stream send\n");
    let tagged = printed("*tag*");
    assert!(tagged.contains("tagged send\n") && !tagged.contains("stream send"), "{tagged}");
    assert!(!printed("auto").contains("tagged send"));
}

#[test]
fn the_chart_has_each_curve_and_crossing() {
    let shell = shell();
    let ranges = tagged_ranges(&shell, "--svg costs.svg");
    let words = shell.chart("costs.svg", 5);
    for protocol in column(&ranges, "protocol").into_iter().skip(1) {
        has(&words, &format!("{protocol} from "));
    }
    has(&words, "rendezvous-put on cma/memory");
    shell.refuses("rucx info -u w --svg none.svg", "nothing to draw");
}

#[test]
fn contexts_workers_and_memory_are_described() {
    let report = shell().json("ucx_info -pwy -u t -m 1.5M,host -D shm");
    assert_eq!(report["context"]["resources"], json!(["self/memory", "shm/memory", "cma/memory"]));
    assert_eq!(report["memory"]["allocated_bytes"], 3 << 19);
    assert!(report["worker"]["address_bytes"].as_u64() > Some(8), "{report}");
    shell().refuses("rucx info -m 1k,rocm", "there are host, cuda and cuda-managed");
    shell().refuses("rucx info -m inf", "more than this machine has");
}
