//! Builds the preload library for the executable to carry, since `cargo install` installs nothing else.
//!
//! Stable cargo cannot depend on a `cdylib` as a file, so a second cargo builds it.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    let embedded = PathBuf::from(variable("OUT_DIR")).join("liburxe.so");
    // Clippy links nothing, and keeps its results apart from those of a build.
    let library = if cfg!(clippy) { Vec::new() } else { build_library() };
    let mut digest = DefaultHasher::new();
    digest.write(&library);
    fs::write(&embedded, library).expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=URXE_LIBRARY={}", embedded.display());
    println!("cargo::rustc-env=URXE_LIBRARY_DIGEST={:016x}", digest.finish());
}

fn build_library() -> Vec<u8> {
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    let workspace = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("..");
    // OUT_DIR differs with the packages that a command selects; all of them can share one build.
    let out_dir = PathBuf::from(variable("OUT_DIR"));
    let target_dir = out_dir.ancestors().nth(2).unwrap_or(&out_dir).join("urxe-preload");

    let status = Command::new(variable("CARGO"))
        .current_dir(&workspace)
        .args(["build", "--package", "urxe-preload", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the preload library does not build");

    let library = target_dir.join(target).join(profile).join("liburxe_preload.so");
    watch_sources(&library.with_extension("d"));
    for manifest in ["Cargo.toml", "Cargo.lock", "preload/Cargo.toml", "verbs/Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", workspace.join(manifest).display());
    }
    fs::read(library).expect("cargo wrote the library")
}

/// Runs this script again when a source named in the make rule `dep_info` changes.
fn watch_sources(dep_info: &Path) {
    let rule = fs::read_to_string(dep_info).expect("cargo wrote the library's dependencies");
    for source in rule.replace("\\ ", "\0").split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
