//! rdma-core's utilities and perftest, unmodified, on loopback and between two hosts.

use std::thread;

use urxe_tests::{BACK_ENDS, Host, Link, Output};

/// Where the pingpongs and perftest exchange their addresses.
const CONTROL_PORT: u16 = 18515;

/// Runs `line` as a server and as its client, and returns the client's output.
pub fn converse(server: &Host, client: &Host, io: &str, line: &str) -> Output {
    let mut serving = server.urxe(line).env("URXE_IO", io).spawn();
    serving.wait_until(|| server.listens_on(CONTROL_PORT));
    let output = client.urxe(line).env("URXE_IO", io).arg(server.ipv4().to_string()).succeeds();
    // A pingpong's server checks the data, and only prints what it finds.
    let served = serving.succeeds();
    assert!(!served.stdout.contains("invalid data"), "{served}");
    output
}

/// Runs each line on both back ends, on loopback and over a link, and looks for `result` in its output.
///
/// The four combinations run in parallel, since perftest spends most of its time calibrating its clock.
fn everywhere(lines: &[impl AsRef<str> + Sync], result: &str) {
    let run = |server: &Host, client: &Host, io| {
        for line in lines.iter().map(AsRef::as_ref) {
            let output = converse(server, client, io, line);
            assert!(output.stdout.split_whitespace().any(|word| word == result), "{line}: {output}");
        }
    };
    thread::scope(|scope| {
        for io in BACK_ENDS {
            scope.spawn(move || {
                let host = Host::alone();
                run(&host, &host, io);
            });
            scope.spawn(move || {
                let (a, b) = Link::default().hosts();
                run(&a, &b, io);
            });
        }
    });
}

/// perftest prints the number of iterations in each row of results.
fn perftest(programs: &[&str], variants: &[&str]) {
    let line = |program| variants.iter().map(move |variant| format!("{program} -F -n 37 {variant}"));
    let lines: Vec<_> = programs.iter().flat_map(line).collect();
    everywhere(&lines, "37");
}

#[test]
fn the_utilities_describe_the_device() {
    let host = Host::alone();
    assert!(host.urxe("ibv_devices").succeeds().stdout.contains("rxe0"));
    let info = host.urxe("ibv_devinfo -v").succeeds().stdout;
    for fact in ["PORT_ACTIVE", "Ethernet", "::ffff:127.0.0.1, RoCE v2"] {
        assert!(info.contains(fact), "{fact} is not in {info}");
    }
}

#[test]
fn the_active_mtu_follows_the_interface() {
    for (mtu, active) in [(1500, "1024"), (2200, "2048"), (9000, "4096")] {
        let (host, _peer) = Link { mtu, ipv6: true }.hosts();
        let info = host.urxe("ibv_devinfo").succeeds().stdout;
        assert!(info.lines().any(|line| line.contains("active_mtu") && line.contains(active)), "{info}");
    }
}

#[test]
fn the_first_two_gids_carry_traffic_with_and_without_ipv6() {
    for ipv6 in [true, false] {
        let (alone, (a, b)) = (Host::alone(), Link { ipv6, ..Link::default() }.hosts());
        if !ipv6 {
            alone.disable_ipv6();
        }
        for line in ["ibv_rc_pingpong -c -n 20 -g 0", "ibv_rc_pingpong -c -n 20 -g 1"] {
            converse(&alone, &alone, "auto", line);
            converse(&a, &b, "auto", line);
        }
    }
}

#[test]
fn the_pingpongs_run() {
    let lines = [
        "ibv_rc_pingpong -g 1 -n 37 -c",
        "ibv_rc_pingpong -g 1 -n 37 -c -e",
        "ibv_rc_pingpong -g 1 -n 37 -c -N -t -o -P",
        "ibv_rc_pingpong -g 1 -n 37 -c --dm",
        "ibv_uc_pingpong -g 1 -n 37 -c",
        "ibv_ud_pingpong -g 1 -n 37 -c -s 512",
        "ibv_srq_pingpong -g 1 -n 37 -c",
    ];
    everywhere(&lines, "37");
    everywhere(&["ibv_xsrq_pingpong -g 1 -n 37"], "success");
}

#[test]
fn perftest_measures_bandwidth() {
    perftest(&["ib_send_bw", "ib_write_bw", "ib_read_bw"], &["", "-b", "-q 16"]);
}

#[test]
fn perftest_measures_latency() {
    perftest(&["ib_send_lat", "ib_write_lat", "ib_read_lat"], &[""]);
}

/// The programs take the settings in turn, since perftest calibrates its clock anew for each size.
#[test]
fn perftest_runs_all_sizes() {
    let (alone, (a, b)) = (Host::alone(), Link::default().hosts());
    let settings = [(&alone, &alone), (&a, &b)].into_iter().flat_map(|hosts| BACK_ENDS.map(|io| (hosts, io)));
    let programs = ["send_bw", "write_bw", "read_bw", "send_lat", "write_lat", "read_lat"];
    for (program, ((server, client), io)) in programs.into_iter().zip(settings.cycle()) {
        let output = converse(server, client, io, &format!("ib_{program} -F -n 5 -a"));
        assert!(output.stdout.contains(" 8388608 "), "{output}");
    }
}

#[test]
fn perftest_runs_atomics() {
    perftest(&["ib_atomic_bw", "ib_atomic_lat"], &["-A FETCH_AND_ADD", "-A CMP_AND_SWAP"]);
}

#[test]
fn perftest_runs_on_the_other_transports_and_an_srq() {
    perftest(&["ib_send_bw -s 1024", "ib_send_lat"], &["-c UD", "-c UC", "--use-srq"]);
    perftest(&["ib_write_bw -s 1024"], &["-c UC"]);
}
