//! Compiles the C-variadic functions, gives the library UCX's name, and lays out its code.

fn main() {
    println!("cargo::rerun-if-changed=src/support/variadic.c");
    cc::Build::new().file("src/support/variadic.c").flag("-fvisibility=hidden").compile("variadic");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // Open MPI unloads its UCX plug-in while the service thread and the fork handler still point in here.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=hot.ld");
    println!("cargo::rustc-cdylib-link-arg=-T{}/hot.ld", env!("CARGO_MANIFEST_DIR"));
}
