//! Lets the library export symbols under glibc's version names. `src/interpose.rs` says why it must.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The versions in `src/` other than the architecture's first.
const LATER_VERSIONS: [&str; 6] = ["2.3", "2.3.3", "2.15", "2.27", "2.33", "2.34"];

fn main() {
    let first = match &*variable("CARGO_CFG_TARGET_ARCH") {
        "x86_64" => "2.2.5",
        "aarch64" => "2.17",
        other => panic!("the preload library runs on x86-64 and 64-bit Arm, not on {other}"),
    };
    // The loader binds a reference that has no version to the version that is defined first, as it does in glibc.
    let script: String =
        [first].iter().chain(&LATER_VERSIONS).map(|it| format!("GLIBC_{it} {{}};\n")).collect();
    let path = PathBuf::from(variable("OUT_DIR")).join("versions.map");
    fs::write(&path, script).expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=FIRST_GLIBC={first}");
    println!("cargo::rustc-link-arg=-Wl,--version-script={}", path.display());

    // GNU ld refuses a second version script beside rustc's. A toolchain from rustup has its own lld.
    println!("cargo::rustc-link-arg=-fuse-ld=lld");
    let output = Command::new(variable("RUSTC")).args(["--print", "sysroot"]).output().expect("rustc runs");
    let sysroot = String::from_utf8_lossy(&output.stdout);
    let linkers = Path::new(sysroot.trim_end()).join("lib/rustlib").join(variable("HOST")).join("bin/gcc-ld");
    if linkers.is_dir() {
        println!("cargo::rustc-link-arg=-B{}", linkers.display());
    } else if Command::new("ld.lld").arg("--version").output().is_err() {
        panic!("the preload library is linked with lld, which this Rust toolchain lacks: install lld");
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
