//! Programs that load the libraries themselves, or look for the kernel's files.

use std::fs;

use urxe_tests::{Host, Link, Program};

fn loading(test: &str) {
    let host = Host::alone();
    host.compile("loading", &["-rdynamic"]);
    host.urxe("loading").arg(test).succeeds();
}

fn files(host: &Host, test: &str) {
    // Fortified and large-file builds call other functions of the C library.
    for flags in [&["-O0"][..], &["-O1", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]] {
        host.compile("files", &[&["-rdynamic", "-libverbs"], flags].concat());
        host.urxe("files").arg(test).succeeds();
    }
}

#[test]
fn dlopen_of_libibverbs_gives_the_device() {
    loading("libibverbs_gives_the_device");
}

#[test]
fn dlopen_of_librdmacm_gives_the_device() {
    loading("librdmacm_gives_the_device");
}

#[test]
fn dlopen_works_in_a_program_linked_with_vendors_libraries() {
    let host = Host::alone();
    host.compile("loading", &["-rdynamic", "-Wl,--no-as-needed", "-lmlx5", "-lefa"]);
    for test in ["libibverbs_gives_the_device", "a_vendors_library_disowns_the_device"] {
        host.urxe("loading").arg(test).succeeds();
    }
}

#[test]
fn a_failed_look_up_still_fails() {
    loading("a_failed_look_up_still_fails");
}

#[test]
fn other_libraries_keep_their_scope_and_runpath() {
    let host = Host::alone();
    host.compile("plugin", &["-shared", "-fPIC", "-Wl,--no-as-needed,-rpath,$ORIGIN/beside", "-lm"]);
    Program::new("install -D plugin beside/libbeside.so").directory(host.home()).succeeds();
    host.compile("loading", &["-rdynamic"]);
    host.urxe("loading other_libraries_keep_their_own_view").succeeds();
}

#[test]
fn a_sanitizer_starts_before_the_library() {
    let host = Host::alone();
    host.compile("loading", &["-rdynamic", "-fsanitize=address"]);
    let runtime = Program::new("cc -print-file-name=libasan.so").succeeds().stdout;
    host.urxe("loading a_vendors_library_disowns_the_device").env("LD_PRELOAD", runtime.trim()).succeeds();
}

#[test]
fn every_way_of_reading_finds_the_kernels_files() {
    files(&Host::alone(), "every_way_of_reading_finds_them");
}

#[test]
fn every_spelling_of_a_path_finds_the_kernels_files() {
    files(&Host::alone(), "every_spelling_finds_them");
}

#[test]
fn a_relative_path_reads_the_current_counters() {
    files(&Host::alone(), "a_relative_path_reads_the_current_counters");
}

#[test]
fn tools_that_walk_or_inherit_a_directory_find_the_counters() {
    let host = Host::alone();
    let script = "cd /sys/class/infiniband/rxe0/ports/1
        grep -r . . | grep -e /sent_pkts -e link_layer | sort
        find /sys/class/infiniband/ -follow -name port_xmit_data -execdir cat {} +
        cp counters/port_rcv_data ~ && cat ~/port_rcv_data
        cd counters && ls -l | grep -c port_xmit_packets && cat port_xmit_packets";
    let output = host.urxe("sh -ec").arg(script).succeeds();
    assert_eq!(
        (&*output.stdout, &*output.stderr),
        ("./hw_counters/sent_pkts:0\n./link_layer:Ethernet\n0\n0\n1\n0\n", "")
    );
}

#[test]
fn a_sanitizer_in_front_passes_stat_on() {
    let host = Host::alone();
    host.compile("bystander", &["-rdynamic", "-fsanitize=address", "-static-libasan"]);
    host.urxe("bystander stat /sys/class/infiniband/rxe0").succeeds();
}

#[test]
fn netlink_answers_each_way_of_sending() {
    files(&Host::alone(), "netlink_answers_each_way_of_sending");
}

#[test]
fn a_static_copy_of_libibverbs_is_named_once_when_it_looks_for_devices() {
    let host = Host::alone();
    let archives = ["-Wl,-Bstatic", "-libverbs", "-lnl-route-3", "-lnl-3", "-Wl,-Bdynamic", "-lm"];
    let lines = |program: Program| {
        let stderr = program.succeeds().stderr;
        stderr.lines().filter(|line| line.starts_with("urxe")).map(str::to_owned).collect::<Vec<_>>()
    };
    let assert_named = |program| {
        let lines = lines(program);
        let is_right = |line: &str| line.contains("own_libibverbs\" is linked statically with libibverbs");
        assert!(matches!(&lines[..], [line] if is_right(line)), "{lines:?}");
    };

    host.compile("own_libibverbs", &archives);
    assert_named(host.urxe("own_libibverbs"));
    assert_named(host.urxe("sh -c own_libibverbs"));
    host.compile("own_libibverbs", &["-static", "-libverbs", "-lnl-route-3", "-lnl-3", "-lm"]);
    assert_named(host.urxe("own_libibverbs"));

    let extension = [
        "-DLIBRARY",
        "-shared",
        "-fPIC",
        "-Wl,--exclude-libs,ALL",
        "-l:libibverbs.a",
        "-lnl-route-3",
        "-lnl-3",
    ];
    host.compile("own_libibverbs", &extension);
    let python = |then: &str| {
        host.urxe("/usr/bin/python3 -c")
            .arg(format!("import ctypes, os; it = ctypes.CDLL('./own_libibverbs'); {then}"))
    };
    assert_named(python("it.main()"));
    assert_eq!(lines(python("os.listdir('/sys/class/infiniband_verbs')")), [""; 0]);
}

#[test]
fn the_kernels_files_cannot_be_changed() {
    files(&Host::alone(), "they_cannot_be_changed");
}

#[test]
fn the_kernels_files_agree_with_the_verbs() {
    files(&Link::default().hosts().0, "they_agree_with_the_verbs");
}

#[test]
fn other_paths_pass_untouched() {
    let host = Host::alone();
    files(&host, "other_paths_pass_untouched_even_the_first_time");
    files(&host, "a_thread_can_be_cancelled_in_open");
    assert_eq!(trees(&host), 0);
}

fn trees(host: &Host) -> usize {
    let stores = fs::read_dir(host.home().join(".cache/urxe")).unwrap();
    stores.flat_map(|store| fs::read_dir(store.unwrap().path())).flatten().count()
}

#[test]
fn a_shell_sees_each_device_and_its_interface() {
    let (host, _peer) = Link::default().hosts();
    let script =
        "for device in /sys/class/infiniband/*; do echo ${device##*/} $(ls $device/device/net); done";
    let listing = host.urxe("sh -c").arg(script).env("URXE_NETDEV", "eth0,lo").succeeds();
    assert_eq!(listing.stdout, "rxe0 eth0\nrxe1 lo\n");
}

#[test]
fn the_files_follow_the_addresses_and_take_bounded_room() {
    let (host, _peer) = Link { ipv6: false, ..Link::default() }.hosts();
    let script =
        "while read index; do read gid < /sys/class/infiniband/rxe0/ports/1/gids/$index; echo $gid; done";
    let mut reader = host.urxe("sh -c").arg(script).spawn();
    for index in 2..40 {
        host.configure(&format!("ip address add 198.51.100.{index}/32 dev {}", Link::NETDEV));
        reader.tell(&index.to_string());
        reader.wait_for(&format!("0000:0000:0000:0000:0000:ffff:c633:64{index:02x}"));
    }
    assert_eq!(trees(&host), 32);
}
