//! The packages. `scripts/check-install` also has the routes that need a release build.

use urxe_tests::{Program, repository, urxe_binary};

#[test]
fn the_packages_work_with_no_checkout_and_no_home() {
    let check = Program::new("bash")
        .arg(repository().join("scripts/check-install"))
        .args(["deb", "tarball", "wheel"]);
    // The script needs these to ask cargo which crates are linked.
    let homes =
        std::env::vars().filter(|(name, _)| ["HOME", "CARGO_HOME", "RUSTUP_HOME"].contains(&name.as_str()));
    let check = homes.fold(check, |check, (name, home)| check.env(&name, home));
    let output = check.env("URXE_BINARY", urxe_binary()).succeeds();
    assert_eq!(output.stdout, "ok: deb\nok: tarball\nok: wheel\n");
}
