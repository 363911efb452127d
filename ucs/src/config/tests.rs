use std::fmt::Debug;
use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cost::{Bandwidth, Seconds};

static TLS: Setting<NameList> = Setting::new("TLS", "all", "Transports.");
static THRESH: Setting<Auto<Size>> = Setting::new("RNDV_THRESH", "auto", "A threshold.");
static GID: Setting<u32> = Setting::new("IB_GID_INDEX", "0", "An index.");
static OVERHEAD: Family<Auto<Seconds>> = Family::new("{}_REG_OVERHEAD", "auto", "A time.");
static SCHEMA: &[&dyn AnySetting] = &[&TLS, &THRESH, &GID, &OVERHEAD];

fn load(files: &[&str], variables: &[(&str, &str)], prefix: Option<&str>) -> Result<Config> {
    let directory = tempfile::tempdir().unwrap();
    let mut paths = vec![directory.path().join("missing")];
    for (index, text) in files.iter().enumerate() {
        paths.push(directory.path().join(format!("{index}.conf")));
        fs::write(&paths[index + 1], text).unwrap();
    }
    let variables: Vec<_> = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Config::gather(SCHEMA, prefix, &paths, &variables)
}

/// Each good text gives its value, which prints as text that gives it again; each bad text is refused.
#[track_caller]
fn reads<T: Value + PartialEq + Debug>(good: &[(&str, T)], bad: &[&str]) {
    for (text, value) in good {
        assert_eq!(T::parse(text).as_ref(), Some(value), "{text}");
        assert_eq!(T::parse(&value.print()).as_ref(), Some(value), "{text} printed");
    }
    for text in bad {
        assert_eq!(T::parse(text), None, "{text}");
    }
}

#[test]
fn sizes() {
    let good = [
        ("0", 0),
        ("8256b", 8256),
        ("8k", 8192),
        ("8 KiB", 8192),
        ("8KB", 8192),
        ("1.5m", 3 << 19),
        ("2T", 2 << 40),
        ("1e6", 1_000_000),
        ("9007199254740993", (1 << 53) + 1),
        ("INF", u64::MAX),
        ("-1", u64::MAX),
    ];
    let bad =
        ["", "k", "8x", "8i", "0x10", "-2", "1,024", "1.024", "nan", "17000000T", "99999999999999999999"];
    reads(&good.map(|(text, bytes)| (text, Size(bytes))), &bad);
    assert_eq!([8192, 8256, 1 << 50].map(|bytes| Size(bytes).to_string()), ["8K", "8256", "1024T"]);
}

#[test]
fn times() {
    let good = [
        ("0", 0.0),
        ("2", 2.0),
        ("16us", 16e-6),
        ("16 µs", 16e-6),
        ("1.5MS", 1.5e-3),
        ("60ps", 6e-11),
        ("6e-11", 6e-11),
        ("2m", 120.0),
        ("5000000.00us", 5.0),
        ("inf", f64::INFINITY),
    ];
    reads(&good.map(|(text, time)| (text, Seconds(time))), &["", "s", "-1s", "1d", "nan", "1e999", "1,5s"]);
    assert_eq!(Seconds::parse("0.06ns").unwrap().print(), "60ps");
}

#[test]
fn bandwidths() {
    let mebibytes = |count: f64| Bandwidth(count * 1048576.0);
    let good = [("10GBs", mebibytes(10240.0)), ("10 GB/s", mebibytes(10240.0)), ("100Mbps", mebibytes(12.5))];
    reads(&good, &["", "10", "10G", "0MB/s", "10Gs"]);
}

#[test]
fn keywords_ports_and_localities() {
    reads(&[("True", true), ("1", true), ("off", false), ("N", false)], &["", "try", "2"]);
    reads(&[("TRY", Ternary::Try), ("yes", Ternary::Yes)], &["maybe"]);
    reads(&[("7", 7u32), ("inf", u32::MAX)], &["4294967296", "1.0", ""]);
    reads::<PortRange>(&[], &["6000-5000", "65536", "-", ""]);
    assert_eq!(PortRange::parse("5000 - 6000").unwrap().ports(), 5000..=6000);
    let (one, two) = (Auto::Set(Size(1024)), Auto::Set(Size(2 << 20)));
    let good = [
        ("1k", ByLocality { intra: one, inter: one }),
        ("intra:1k, INTER:2m", ByLocality { intra: one, inter: two }),
        ("inter:2m", ByLocality { intra: Auto::Auto, inter: two }),
        ("inter:2m,1k", ByLocality { intra: one, inter: two }),
    ];
    reads(&good, &["near:1k", "intra:x", "1,024", "intra:1k,inter:2m,x"]);
}

#[test]
fn name_lists() {
    let allowed = |text: &str| {
        let list = NameList::parse(text).unwrap();
        assert_eq!(NameList::parse(&list.to_string()).as_ref(), Some(&list));
        let things = [("shm", &["sm"][..]), ("tcp", &[]), ("mlx5_1:1", &[]), ("mlx5_3:1", &[])];
        things.map(|(name, aliases)| list.allows(name, aliases))
    };
    assert_eq!(allowed("ALL"), [true; 4]);
    assert_eq!(allowed("SM, Tcp,"), [true, true, false, false]);
    assert_eq!(allowed("^sm,tcp"), [false, false, true, true]);
    assert_eq!(allowed(r"\sm,\tcp"), [false, true, false, false]);
    assert_eq!(allowed("mlx5_[0-2]:1"), [false, false, true, false]);
    assert_eq!(allowed("^sm,^tcp"), [false, false, true, true]);
    assert_eq!(allowed("sm,^tcp,eth*"), [true, false, false, false]);
    let bad = ["", ",", "^", "^all", "all,tcp", "sm;tcp", "a[2-1]", "a[0-4000000000]", "a[0"];
    reads::<NameList>(&[], &bad);
}

#[test]
fn later_sources_win_and_are_named() {
    let files = ["UCX_TLS=a\nUCX_RNDV_THRESH=1k\nUCX_IB_GID_INDEX=bad", "\nUCX_RNDV_THRESH=2048"];
    let variables = [("MPI_UCX_TLS", "c"), ("UCX_TLS", "b"), ("UCX_IB_GID_INDEX", " 3\r")];
    assert_eq!(load(&files, &variables, None).unwrap().get(&TLS).to_string(), "b");

    let config = load(&files, &variables, Some("MPI")).unwrap();
    assert_eq!((config.get(&TLS).to_string().as_str(), config.get(&GID)), ("c", 3));
    let entries = config.entries();
    assert_eq!(entries[0].source, Source::Environment);
    assert_eq!((entries[1].value.as_str(), entries[1].default.as_str()), ("2K", "auto"));
    assert!(entries[1].source.to_string().ends_with("1.conf:2"), "{}", entries[1].source);
}

#[test]
fn files_read_as_people_save_them() {
    for text in [
        "\u{feff}UCX_TLS=tcp,sm\r\n\r\nUCX_RNDV_THRESH=8k\r\n",
        "UCX_TLS=tcp,sm\rUCX_RNDV_THRESH=8k",
        "# note\n  ucx_tls = TCP, SM  # why\n; note\n\tUCX_RNDV_THRESH\t=\t8 KiB \n",
        "UCX_TLS: tcp,sm\nUCX_RNDV_THRESH : 8k",
        "[any]\nCPU vendor = [a-z]*\nCPU model = *\nUCX_TLS=tcp,sm\nUCX_RNDV_THRESH=8k",
        "export UCX_TLS=\"tcp,sm\"\nexport UCX_RNDV_THRESH='8k'",
        "[site]\nUCX_TLS=tcp,sm\nUCX_RNDV_THRESH=8k\n[other]\nUCX_TLS=a\nCPU vendor=Fujitsu ARM\nUCX_RNDV_THRESH=1",
    ] {
        let config = load(&[text], &[], None).unwrap();
        assert_eq!(config.get(&TLS).to_string(), "tcp,sm", "{text:?}");
        assert_eq!(config.get(&THRESH), Auto::Set(Size(8192)), "{text:?}");
        assert_eq!(config.unused(), [], "{text:?}");
    }
}

#[test]
fn mistakes_are_errors_that_say_where() {
    let message = |files: &[&str], variables: &[_]| load(files, variables, None).unwrap_err().to_string();
    assert_eq!(
        message(&[], &[("UCX_RNDV_THRESH", "8x")]),
        "UCX_RNDV_THRESH=\"8x\" (environment) is malformed: expected auto, or a size such as 512, 8K or 1.5M, or inf"
    );
    assert!(message(&[], &[("UCX_CMA_REG_OVERHEAD", "soon")]).starts_with("UCX_CMA_REG_OVERHEAD="));
    assert!(message(&["\nUCX_IB_GID_INDEX=x"], &[]).contains("0.conf:2) is malformed"));
}

#[test]
fn what_is_not_ours_is_skipped_and_said_once_with_its_place() {
    let large = "#".repeat(2 << 20);
    for (text, said) in [
        ("UCX_TLS=tcp\nUCX_TLS sm", "1.conf:2: \"UCX_TLS sm\" is skipped; expected UCX_NAME=value"),
        ("OMP_NUM_THREADS=4\nUCX_TLS=tcp", "1.conf:1: \"OMP_NUM_THREADS=4\" is skipped"),
        ("[site]\nRack number = 4\nUCX_TLS=tcp", "1.conf:2: \"Rack number = 4\" is skipped"),
        ("U\0C\0X\0_\0\n\0T\0", "1.conf:1: the file is skipped, as it is not text in UTF-8"),
        (&large, "1.conf:1: the file is skipped, as it is larger than 1 MiB"),
    ] {
        let earlier = if text.contains("UCX_TLS") { "UCX_TLS=sm" } else { "UCX_TLS=tcp" };
        let config = load(&[earlier, text], &[], None).unwrap();
        assert_eq!(config.get(&TLS).to_string(), "tcp", "{said}");
        let [skipped] = &config.unused()[..] else { panic!("{:?}", config.unused()) };
        assert!(!skipped.known_to_ucx && skipped.to_string().contains(said), "{skipped}");
    }
}

#[test]
fn an_empty_value_is_unset() {
    let files = ["UCX_TLS=tcp\nUCX_RNDV_THRESH=\nUCX_IB_GID_INDEX=''"];
    let mut config = load(&files, &[("UCX_TLS", ""), ("UCX_CMA_REG_OVERHEAD", " ")], None).unwrap();
    assert_eq!(config.get(&TLS).to_string(), "tcp");
    assert!(!config.is_set(&THRESH) && !config.is_set(&GID) && config.members(&OVERHEAD).is_empty());
    config.set("TLS", "").unwrap();
    assert!(config.get(&TLS).is_all());
}

#[test]
fn auto_stands_for_the_default_where_it_is_no_value() {
    let config = load(&["UCX_IB_GID_INDEX=3"], &[("UCX_IB_GID_INDEX", "auto")], None).unwrap();
    assert_eq!((config.get(&GID), config.entries()[2].value.as_str()), (0, "0"));
}

#[test]
fn families_have_any_member() {
    let config = load(&[], &[("UCX_MLX5_0_REG_OVERHEAD", "2s")], None).unwrap();
    assert_eq!(config.get_for(&OVERHEAD, "mlx5_0"), Auto::Set(Seconds(2.0)));
    assert_eq!(config.get_for(&OVERHEAD, "cma"), Auto::Auto);
    assert_eq!(config.members(&OVERHEAD), ["MLX5_0"]);
    let listed: Vec<_> = config.entries().drain(3..).map(|entry| (entry.name, entry.is_family)).collect();
    assert_eq!(listed, [("UCX_<NAME>_REG_OVERHEAD".into(), true), ("UCX_MLX5_0_REG_OVERHEAD".into(), false)]);
}

#[test]
fn unused_variables_are_told_apart() {
    let verdict = |name| {
        let unused = load(&[], &[(name, "1")], None).unwrap().unused().pop();
        unused.map(|unused| (unused.known_to_ucx, unused.suggestion.unwrap_or_default()))
    };
    for name in ["UCX_MEMTYPE_CACHE", "UCX_RC_MLX5_TX_QUEUE_LEN", "UCX_MM_ERROR_HANDLING", "UCX_CM_REUSEADDR"]
    {
        assert_eq!(verdict(name), Some((true, String::new())), "{name}");
    }
    for (name, meant) in [
        ("UCX_TSL", "UCX_TLS"),
        ("UCX_RNDV_THRESHOLD", "UCX_RNDV_THRESH"),
        ("UCX_IB_GID_INDX", "UCX_IB_GID_INDEX"),
        ("UCX_CMA_REG_OVERHAED", "UCX_CMA_REG_OVERHEAD"),
        ("UCX_NOTHING_ALIKE", ""),
    ] {
        assert_eq!(verdict(name), Some((false, meant.to_owned())), "{name}");
    }
    assert_eq!(verdict("UCX_HOME"), None);
}

#[test]
fn a_refused_set_changes_nothing() {
    let mut config = Config::defaults(SCHEMA);
    config.set("ucx_tls", "tcp").unwrap();
    config.set("MEMTYPE_CACHE", "n").unwrap();
    assert_eq!(config.set("TLS", "^").unwrap_err().status(), Status::InvalidParam);
    assert_eq!(config.set("TSL", "sm").unwrap_err().status(), Status::NoElem);
    assert_eq!((config.get(&TLS).to_string().as_str(), config.unused().len()), ("tcp", 1));
}

#[test]
fn a_setting_of_ucx_alone_is_kept_and_only_a_program_is_refused() {
    let lines = |config: &Config| config.unused().iter().filter_map(Unused::line).collect::<Vec<_>>();
    let variables = [("UCX_SEG_SIZE", " many\nlines "), ("UCX_NOTHING_ALIKE", "1")];
    let mut config = load(&["UCX_PROTO_ENABLE=maybe"], &variables, None).unwrap();
    assert_eq!(lines(&config), ["UCX_PROTO_ENABLE=maybe", "UCX_SEG_SIZE=many lines"]);
    for (name, good, bad) in [("SEG_SIZE", ["auto", "3M"], "large"), ("PROTO_ENABLE", ["Off", "y"], "maybe")]
    {
        good.into_iter().for_each(|value| config.set(name, value).unwrap());
        assert_eq!(config.set(name, bad).unwrap_err().status(), Status::InvalidParam);
    }
    assert_eq!(lines(&config), ["UCX_PROTO_ENABLE=y", "UCX_SEG_SIZE=3M"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_size_prints_exactly(bytes: u64, shift in 0..64) {
        let size = Size(bytes << shift);
        prop_assert_eq!(Size::parse(&size.print()), Some(size));
    }

    #[test]
    fn what_is_accepted_prints_stably(text in r"[0-9]{0,3}[.e\-\[^]?[0-9]{0,2}[ kKmMµu,\]\\]?[sbi]?") {
        for setting in SCHEMA {
            if let Some(spelt) = setting.respell(text.trim()) {
                prop_assert_eq!(setting.respell(&spelt), Some(spelt));
            }
        }
    }
}
