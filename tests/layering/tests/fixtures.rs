//! The checker, on small crates that each break one rule or come close to it.

use std::fs;

use rucx_layering::Rules;

fn check(rules: Rules<'_>, files: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    rules.check(folder.path())
}

fn ordered<'a>(order: &'a [&'a str]) -> Rules<'a> {
    Rules { order, ..Rules::default() }
}

/// Whether `low`, as the first of two modules, is found to import from the second.
fn imports_upwards(low: &str) -> bool {
    let inner = "pub struct Thing; pub fn make() {} pub const LIMIT: u8 = 0; pub trait Ability {} ids!(Made);
                 #[macro_export] macro_rules! shout { () => {} }";
    let files = [
        ("lib.rs", "mod low; mod high; pub use high::Thing as Renamed;"),
        ("low.rs", low),
        ("high/mod.rs", "mod inner; pub use inner::*; pub use std::vec::Vec as Foreign; pub use std;"),
        ("high/inner.rs", inner),
    ];
    let faults = check(ordered(&["low", "high"]), &files);
    let is_expected =
        |it: &String| it.starts_with("against the order: low.rs:1 ") && it.ends_with(" high/inner.rs");
    assert!(faults.iter().all(is_expected), "{low}: {faults:?}");
    !faults.is_empty()
}

#[test]
fn every_way_of_naming_an_item_leads_to_its_file() {
    for low in [
        "use crate::high::Thing;",
        "use crate::{high::{Ability as _}};",
        "pub use super::Renamed;",
        "use crate::high::Made;",
        "use crate::high::{self as other}; fn f() { other::make() }",
        "use super::*; fn f(_: Vec<Renamed>) {}",
        "use super::*; fn f(n: u8) { match n { high::LIMIT => {} } }",
        "fn f() { use crate::high::make; }",
        "fn f() { assert!(1 < crate::high::LIMIT) }",
        "fn f() { crate::shout!() }",
        "fn f() { shout!() }",
        "macro_rules! m { () => { $crate::high::make() } }",
        "mod nested { type T = super::super::high::Thing; }",
        "#[cfg(not(test))] use crate::Renamed;",
        "#[cfg(any(test, feature = \"sim\"))] use crate::Renamed;",
    ] {
        assert!(imports_upwards(low), "{low}");
    }
}

#[test]
fn tests_comments_and_other_crates_import_nothing() {
    for low in [
        "#[cfg(test)] mod tests { use crate::Renamed; }",
        "#[cfg(test)] mod absent;",
        "#[cfg(all(unix, test))] use crate::Renamed;",
        "struct S { #[cfg(test)] t: crate::Renamed } impl S { #[cfg(test)] fn f(_: crate::Renamed) {} }",
        "fn f() { #[cfg(test)] crate::high::make(); }",
        "/** [`crate::Renamed`] */ fn f() { \"crate::Renamed\"; }",
        "use crate::high::Foreign;",
        "use crate::high::std::mem;",
        "use super::*; struct Renamed; fn f(_: Renamed) {}",
    ] {
        assert!(!imports_upwards(low), "{low}");
    }
}

#[test]
fn a_cycle_names_its_files() {
    let files = [
        ("lib.rs", "mod m;"),
        ("m/mod.rs", "mod a; mod b; mod c; mod d; pub use c::C;"),
        ("m/a.rs", "pub struct A(super::b::B);"),
        ("m/b.rs", "\npub struct B(super::C);"),
        ("m/c.rs", "use super::a::A; pub struct C;"),
        ("m/d.rs", "use super::a::A;"),
    ];
    let expected = "a cycle of files among m/a.rs, m/b.rs, m/c.rs:
    m/a.rs:1 imports `super::b::B` from m/b.rs
    m/b.rs:2 imports `super::C` from m/c.rs
    m/c.rs:1 imports `super::a::A` from m/a.rs";
    assert_eq!(check(ordered(&["m"]), &files), [expected]);
}

#[test]
fn a_child_may_import_from_a_parent_that_does_not_use_it() {
    let faults = |code: &str| {
        let parent = format!("mod child; pub use child::run; pub struct Shared; {code}");
        let files =
            [("lib.rs", "mod m;"), ("m.rs", &parent), ("m/child.rs", "pub fn run(_: super::Shared) {}")];
        check(ordered(&["m"]), &files)
    };
    assert_eq!(faults("fn f(run: u8) -> u8 { run }"), [""; 0]);
    assert!(faults("fn f() { run(Shared) }")[0].starts_with("a cycle of files among m.rs, m/child.rs:"));
}

#[test]
fn folders_may_be_in_a_cycle_though_their_files_are_not() {
    let files = [
        ("lib.rs", "mod m;"),
        ("m/mod.rs", "mod a; mod b;"),
        ("m/a/mod.rs", "pub mod one; pub mod two;"),
        ("m/a/one.rs", "use crate::m::b::B;"),
        ("m/a/two.rs", "pub struct Two;"),
        ("m/b/mod.rs", "mod inner; pub struct B;"),
        ("m/b/inner.rs", "use crate::m::a::two::Two;"),
    ];
    let expected = "a cycle of folders among m/a/, m/b/:
    m/a/one.rs:1 imports `crate::m::b::B` from m/b/mod.rs
    m/b/inner.rs:1 imports `crate::m::a::two::Two` from m/a/two.rs";
    assert_eq!(check(ordered(&["m"]), &files), [expected]);
}

#[test]
fn the_order_lists_exactly_the_modules() {
    assert_eq!(
        check(ordered(&["gone"]), &[("lib.rs", "mod new;"), ("new.rs", "")]),
        ["module `new` has no place in the order", "the rules name a module `gone`, which does not exist"]
    );
}

#[test]
fn a_transport_may_not_import_even_an_earlier_one() {
    let files = [
        ("lib.rs", "mod api; mod shm; mod tcp;"),
        ("api.rs", "pub struct Iface;"),
        ("shm.rs", "pub struct Ring(crate::api::Iface);"),
        ("tcp.rs", "use crate::shm::Ring;"),
    ];
    assert_eq!(
        check(Rules { transports: &["shm", "tcp"], ..ordered(&["api", "shm", "tcp"]) }, &files),
        ["one transport imports another: tcp.rs:1 imports `crate::shm::Ring` from shm.rs"]
    );
}

#[test]
fn protocols_share_only_files_that_are_not_protocols() {
    let faults = |list| {
        let files = [
            ("lib.rs", "mod proto;"),
            ("proto/mod.rs", list),
            ("proto/common.rs", "pub struct Step;"),
            ("proto/eager.rs", "pub struct Eager(super::common::Step);"),
            ("proto/rndv.rs", "pub struct Rndv(super::common::Step, super::eager::Eager);"),
        ];
        check(Rules { protocols: Some("proto"), ..ordered(&["proto"]) }, &files)
    };
    let expected =
        "one protocol imports another: proto/rndv.rs:1 imports `super::eager::Eager` from proto/eager.rs";
    for list in [
        "mod common; mod eager; mod rndv; table::protocols! { A => eager::Eager, B => rndv::Rndv }",
        "mod common; mod eager; mod rndv; use {eager::Eager, rndv::Rndv}; protocols![Eager, Rndv];",
        "mod common; protocols! { eager, rndv }",
    ] {
        assert_eq!(faults(list), [expected], "{list}");
    }
    assert_eq!(faults(""), ["module `proto` has no `protocols!` list that names a file"]);
}

#[test]
fn an_inherent_impl_stays_with_its_type() {
    let files = [
        ("lib.rs", "mod a; mod b; pub use a::A;"),
        ("a.rs", "pub struct A<T>(T); mod inner { impl super::A<u8> {} }"),
        ("b.rs", "use crate::A; impl Clone for A<u8> {}\nimpl<T> A<T> {}"),
    ];
    assert_eq!(check(ordered(&["a", "b"]), &files), ["b.rs:2 has an `impl A`, which belongs in a.rs"]);
}

#[test]
fn unsafe_is_in_exactly_the_listed_files() {
    let faults = |code, unsafe_files| check(Rules { unsafe_files, ..Rules::default() }, &[("lib.rs", code)]);
    for code in [
        "fn f() { unsafe {} }",
        "impl S { unsafe fn f() {} }",
        "unsafe impl Send for S {}",
        "unsafe trait T {}",
        "unsafe extern \"C\" {}",
        "#[unsafe(no_mangle)] fn f() {}",
        "macro_rules! m { () => { unsafe {} } }",
    ] {
        assert_eq!(faults(code, &[]), ["lib.rs:1 has `unsafe`, and is not listed for it"], "{code}");
        assert_eq!(faults(code, &["lib.rs"]), [""; 0], "{code}");
    }
    let safe = "#![allow(unsafe_code)] type F = unsafe fn(); #[cfg(test)] unsafe fn f() {}";
    assert_eq!(faults(safe, &["lib.rs"]), ["lib.rs is listed for `unsafe`, and has none"]);
}

#[test]
fn only_modules_outside_the_lock_may_wait() {
    let faults = |code| {
        let files = [("lib.rs", "mod a; mod b; mod c;"), ("a.rs", code), ("b.rs", code), ("c.rs", code)];
        check(Rules { never_wait: Some(("b", "b")), ..ordered(&["a", "b", "c"]) }, &files)
    };
    for (code, name) in [
        ("fn f() { std::thread::sleep(TIME) }", "sleep"),
        ("use std::thread::yield_now as pause;", "yield_now"),
        ("fn f() { poller.sleep_on(fd) }", "sleep_on"),
        ("fn f() { assert!(sleep_on(fd)) }", "sleep_on"),
    ] {
        assert_eq!(faults(code), [format!("b.rs:1 uses `{name}` under the worker's lock")]);
    }
    assert_eq!(faults("fn f(sleep: bool) -> bool { sleep && state.sleep }"), [""; 0]);
}
