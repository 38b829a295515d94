//! Programs that use no RDMA behave as they do without urxe.

use std::fs;

use urxe_tests::{Host, Program};

/// Runs `line` with and without urxe, and returns what it prints both times.
#[track_caller]
fn same_with_urxe(host: &Host, line: &str) -> String {
    let (without, with) = (host.command(line).succeeds(), host.urxe(line).succeeds());
    assert_eq!((&with.stdout, &with.stderr), (&without.stdout, &without.stderr));
    with.stdout
}

#[test]
fn each_caller_gets_its_own_version_of_a_function() {
    let host = Host::alone();
    host.compile("bystander", &[]);
    let printed = same_with_urxe(&host, "bystander");
    let result = |call: &str| printed.lines().find_map(|line| line.strip_prefix(call)).unwrap();
    assert_ne!(result("old_glob(\"dangling\""), result("glob(\"dangling\""));
}

#[test]
fn a_later_librarys_functions_are_still_reached() {
    let host = Host::alone();
    let (library, versions) = (host.home().join("later_library"), host.home().join("versions"));
    fs::write(&versions, "OWN_1 { closefrom; };").unwrap();
    for hash in ["gnu", "sysv"] {
        let options = format!("-Wl,--hash-style={hash},--version-script={}", versions.display());
        host.compile("later_library", &["-shared", "-fPIC", &options]);
        host.compile("bystander", &[library.to_str().unwrap()]);
        assert_eq!(same_with_urxe(&host, "bystander").matches("the library's").count(), 2);
    }
}

#[test]
fn a_program_linked_with_musl_starts() {
    let host = Host::alone();
    fs::write(host.home().join("musl.c"), "int puts(const char *); int main(void) { puts(\"musl\"); }")
        .unwrap();
    Program::new("musl-gcc -o musl musl.c").directory(host.home()).succeeds();
    assert_eq!(same_with_urxe(&host, "musl"), "musl\n");
}

/// The C library is a program too, which prints its version.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_program_starts_without_a_complaint() {
    assert!(same_with_urxe(&Host::alone(), "/lib32/libc.so.6").contains("GNU C Library"));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_library_is_found_under_the_kernels_name_for_the_platform_too() {
    // Without AVX2, glibc does not call an Intel processor "haswell".
    let host = Host::alone();
    let listing = host.urxe("ls /sys/class/infiniband").env("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX2");
    assert_eq!(listing.succeeds().stdout, "rxe0\n");
}

#[test]
fn the_stored_trees_are_plain_files_to_a_program_that_comes_across_them() {
    let host = Host::alone();
    host.urxe("grep -r . /sys/class/infiniband/rxe0/").succeeds();
    assert!(same_with_urxe(&host, "grep -r . .cache/urxe --exclude=*.so").contains("node_desc:urxe"));
    host.urxe("sh -ec").arg("rm -r .cache/urxe/urxe-*; ! ls .cache/urxe | grep ^urxe-").succeeds();
}
