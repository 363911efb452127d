//! The checked-in headers are those that the source gives. `UPDATE_HEADER=1` rewrites them.

use std::path::Path;
use std::{env, fs};

/// Left to itself, cbindgen omits what no function mentions, such as the bits of a mask.
fn declared_types(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for file in fs::read_dir(folder).unwrap() {
        for line in fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            if let ["pub", "enum" | "type", name, ..] = line.split(' ').collect::<Vec<_>>()[..] {
                names.push(name.to_owned());
            }
        }
    }
    names.sort();
    names
}

fn assert_current(settings: &str, source: &str, types: &str, header: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(root.join(settings)).unwrap();
    config.export.include = declared_types(&root.join(types));
    let mut generated = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join(source));
    builder.generate().unwrap().write(&mut generated);

    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(root.join(header), &generated).unwrap();
    }
    assert!(
        fs::read(root.join(header)).unwrap() == generated,
        "{header} is stale: run `UPDATE_HEADER=1 cargo test -p rucx-capi --test header`"
    );
}

#[test]
fn the_header_is_current() {
    assert_current("cbindgen.toml", "src/lib.rs", "src/abi", "include/ucp/api/ucp.h");
}

#[test]
fn the_header_of_global_memory_is_current() {
    assert_current("cbindgen-gmem.toml", "src/gmem/mod.rs", "src/gmem", "include/rucx/gmem.h");
}

#[test]
fn the_header_of_uct_is_current() {
    assert_current("cbindgen-uct.toml", "src/uct/mod.rs", "src/uct", "include/uct/api/uct.h");
}
