//! A child whose `LD_PRELOAD` has been replaced.

use urxe_tests::Host;

/// How many ways `launcher.c` has to start a program.
const WAYS: usize = 13;

fn launch(host: &Host, list: &str, script: &str, padding: usize) -> String {
    let padding = (0..padding).map(|number| format!("VARIABLE_{number}=1"));
    let output = host
        .urxe("env")
        .args(padding)
        .args(["launcher", "every_way"])
        .env("LIST", list)
        .env("SCRIPT", script)
        .succeeds();
    assert_eq!(output.stderr, "");
    output.stdout
}

#[test]
fn it_gets_both_libraries_however_it_is_started() {
    let host = Host::alone();
    host.compile("launcher", &["-rdynamic"]);
    let ours = host.urxe("printenv LD_PRELOAD").succeeds().stdout;
    // The amended environment has three sizes of buffer.
    for padding in [0, 1000, 3000] {
        let found = launch(&host, "libm.so.6", "echo $LD_PRELOAD; ls /sys/class/infiniband", padding);
        assert_eq!(found, format!("libm.so.6:{ours}rxe0\n").repeat(WAYS));
    }
}

#[test]
fn a_list_that_is_empty_or_has_the_library_stays_as_it_is() {
    let host = Host::alone();
    host.compile("launcher", &["-rdynamic"]);
    for list in [String::new(), format!("{} libm.so.6", host.library())] {
        assert_eq!(launch(&host, &list, "echo $LD_PRELOAD", 0), format!("{list}\n").repeat(WAYS));
    }
}

#[test]
fn a_child_that_has_lost_the_settings_gets_no_other_device() {
    let host = Host::alone();
    let line = "urxe run --udp-port 5000 -- env -i LD_PRELOAD=libm.so.6 /usr/bin/printenv";
    assert_eq!(host.command(line).succeeds().stdout, "LD_PRELOAD=libm.so.6\n");
    assert_eq!(host.urxe("env -i /usr/bin/printenv").succeeds().stdout, "");
}

#[test]
fn the_list_survives_a_second_expansion_by_a_shell() {
    let host = Host::alone();
    let output = host.urxe("sh -c").arg("eval LD_PRELOAD=$LD_PRELOAD ls /sys/class/infiniband").succeeds();
    assert_eq!((&*output.stdout, &*output.stderr), ("rxe0\n", ""));
}
