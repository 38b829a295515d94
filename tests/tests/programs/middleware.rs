//! Middleware, unmodified: between two hosts, and on the default device of one.

use std::fs;

use urxe_tests::{Host, Link, Output, Process, Program};

/// Where the two ends of a conversation run.
struct Setting<'a> {
    server: &'a Host,
    client: &'a Host,
    /// Empty for the default device.
    netdev: &'a str,
}

/// The one host keeps its ordinary interface, as a container has, since libfabric ignores loopback.
fn in_both_settings(test: impl Fn(&Setting)) {
    let (a, b) = Link::default().hosts();
    test(&Setting { server: &a, client: &b, netdev: Link::NETDEV });
    test(&Setting { server: &a, client: &a, netdev: "" });
}

impl Setting<'_> {
    fn on(&self, host: &Host, line: &str) -> Program {
        host.urxe(line).env("URXE_NETDEV", self.netdev)
    }

    fn address(&self) -> String {
        self.server.ipv4().to_string()
    }

    /// Starts a server that waits for its client on a TCP port.
    fn serve(&self, line: &str, port: u16) -> Process {
        let mut server = self.on(self.server, line).spawn();
        server.wait_until(|| self.server.listens_on(port));
        server
    }

    /// Runs `line` as a server, and with the server's address as its client. Returns the client's output.
    fn converse(&self, line: &str, port: u16) -> Output {
        let server = self.serve(line, port);
        let output = self.on(self.client, line).arg(self.address()).succeeds();
        server.succeeds();
        output
    }
}

/// On RoCE qperf needs the connection manager, with which it offers RC alone.
#[test]
fn qperf_runs_its_rdma_tests() {
    let tests = [
        "rc_bw",
        "rc_bi_bw",
        "rc_lat",
        "rc_rdma_read_bw",
        "rc_rdma_read_lat",
        "rc_rdma_write_bw",
        "rc_rdma_write_lat",
        "rc_rdma_write_poll_lat",
        "rc_compare_swap_mr",
        "rc_fetch_add_mr",
        "ver_rc_compare_swap",
        "ver_rc_fetch_add",
    ];
    in_both_settings(|setting| {
        let _server = setting.serve("qperf", 19765);
        let client = setting.on(setting.client, "qperf -cm1 --time 1").arg(setting.address());
        let output = client.args(tests).succeeds();
        let results = output.stdout.lines().filter_map(|line| line.split_once('='));
        let measured = results.filter(|(_, figure)| !figure.trim().starts_with("0 "));
        assert_eq!(measured.count(), tests.len(), "{output}");
    });
}

#[test]
fn fio_sends_writes_and_reads() {
    // fio allows no retry after an RNR NAK, so the depth covers every message.
    let fio = "stdbuf -oL fio --name=job --ioengine=rdma --port=8765 --bs=16k --size=1m --iodepth=64";
    in_both_settings(|setting| {
        for verb in ["send", "write", "read"] {
            let mut server = setting.on(setting.server, fio).arg("--rw=read").spawn();
            server.wait_for("waiting for connection");
            let options =
                ["--rw=write", &format!("--verb={verb}"), &format!("--hostname={}", setting.address())];
            let output = setting.on(setting.client, fio).args(options).succeeds();
            assert!(output.stdout.contains("io=1024KiB"), "{output}");
            server.succeeds();
        }
    });
}

fn fi_pingpong(provider: &str, endpoint: &str, sizes: [u32; 2]) {
    in_both_settings(|setting| {
        for size in sizes {
            let output = setting
                .converse(&format!("fi_pingpong -p {provider} -e {endpoint} -c -I 37 -S {size}"), 47592);
            assert!(output.stdout.contains("=37"), "{output}");
        }
    });
}

#[test]
fn libfabric_runs_on_connected_endpoints() {
    fi_pingpong("verbs", "msg", [64, 1 << 20]);
}

#[test]
fn libfabric_runs_on_reliable_datagram_endpoints() {
    // Over RC and over UD. Unless told, libfabric takes whichever provider works.
    for provider in ["verbs;ofi_rxm", "verbs;ofi_rxd"] {
        fi_pingpong(provider, "rdm", [64, 1 << 18]);
    }
}

#[test]
fn libfabric_runs_on_datagram_endpoints() {
    fi_pingpong("verbs", "dgram", [64, 512]);
}

/// Each line is given 37 iterations, which its result repeats.
fn ucx_perftest(lines: &[String]) {
    in_both_settings(|setting| {
        for line in lines {
            let output = setting.converse(&format!("{line} -n 37 -w 3 -f"), 13337);
            assert!(output.stdout.split_whitespace().any(|word| word == "37"), "{line}: {output}");
        }
    });
}

fn transport(name: &str, test: &str) -> String {
    format!("ucx_perftest -d rxe0:1 -x {name} -t {test}")
}

fn protocol(transports: &str, test: &str) -> String {
    format!("env UCX_TLS={transports} ucx_perftest -t {test}")
}

#[test]
fn ucx_runs_over_rc_verbs() {
    ucx_perftest(&[
        transport("rc_verbs", "am_lat"),
        transport("rc_verbs", "put_bw -D zcopy -s 65536"),
        transport("rc_verbs", "get -D zcopy -s 65536"),
        transport("rc_verbs", "fadd"),
        // UCX sets an RC connection up over UD.
        protocol("rc_verbs,ud_verbs", "tag_bw -s 1048576"),
    ]);
}

#[test]
fn ucx_runs_over_ud_verbs() {
    ucx_perftest(&[transport("ud_verbs", "am_lat"), protocol("ud_verbs", "tag_bw -s 65536")]);
}

/// Runs four ranks with options for `mpirun` that leave it no way but verbs.
fn mpi_job(link_layer: &str, options: &str) {
    let mpirun = format!(
        "mpirun -n 4 --oversubscribe --allow-run-as-root --bind-to none --map-by node -x URXE_LINK_LAYER={link_layer} \
         --mca coll basic,libnbc,tuned {options}"
    );
    in_both_settings(|setting| {
        let Setting { server: first, client: second, .. } = *setting;
        let flags = Program::new("pkg-config --cflags --libs ompi-c").succeeds().stdout;
        first.compile("ranks", &flags.split_whitespace().collect::<Vec<_>>());
        let job = setting.on(first, &mpirun);
        let output = match setting.netdev {
            "" => job.arg("ranks").succeeds(),
            _ => spread(job, first, second),
        };
        assert_eq!(output.stdout.matches("of 4 verified").count(), 4, "{output}");
    });
}

fn over_ucx(transports: &str) -> String {
    format!(
        "-x UCX_TLS={transports} --mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any"
    )
}

/// Runs a job on both hosts. In place of ssh, a script hands the remote command to this test.
fn spread(job: Program, first: &Host, second: &Host) -> Output {
    fs::write(first.home().join("remote"), r#"shift; echo "$*" > draft; mv draft command"#).unwrap();
    let command = first.home().join("command");
    let hosts = format!("localhost:2,{}:2", second.ipv4());
    let options = ["--mca", "plm_rsh_agent", "sh remote", "--host", &hosts];
    let mut job = job.args(options).arg(first.home().join("ranks")).spawn();
    job.wait_until(|| command.exists());
    let _daemon = second.urxe("sh").arg(command).spawn();
    job.succeeds()
}

#[test]
fn open_mpi_runs_four_ranks_over_rc_verbs() {
    mpi_job("ethernet", &over_ucx("rc_verbs,ud_verbs,self"));
}

#[test]
fn open_mpi_runs_four_ranks_over_ud_verbs() {
    mpi_job("ethernet", &over_ucx("ud_verbs,self"));
}

#[test]
fn open_mpi_runs_four_ranks_over_ucx_on_infiniband() {
    mpi_job("infiniband", &over_ucx("rc_verbs,ud_verbs,self"));
}

/// openib's `udcm` sets connections up over UD, and by LID alone.
#[test]
fn open_mpi_runs_four_ranks_over_openib() {
    mpi_job(
        "infiniband",
        "--mca pml ob1 --mca btl openib,self --mca btl_openib_allow_ib 1 --mca btl_openib_cpc_include udcm",
    );
}
