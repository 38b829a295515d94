//! iproute2's `rdma` and the counters in sysfs show the device as the kernel would.

use serde_json::{Value, json};
use urxe_tests::Host;

use crate::stat::{assert_says, host, stuck};

fn rdma(host: &Host, line: &str) -> Value {
    let output = host.urxe(&format!("rdma -j {line}")).succeeds();
    assert!(output.stderr.is_empty(), "{output}");
    serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{line}: {error}: {output}"))
}

fn column(rows: &Value, name: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().filter_map(|row| row.get(name)).cloned().collect()
}

#[test]
fn rdma_shows_the_device_and_changes_nothing() {
    let host = Host::alone();
    let link = host.urxe("rdma link").succeeds().stdout;
    assert_eq!(link.trim_end(), "link rxe0/1 state ACTIVE physical_state LINK_UP netdev lo");
    let link = &rdma(&host, "link show")[0];
    assert_eq!(
        ["ifname", "port", "netdev"].map(|name| link[name].clone()),
        [json!("rxe0"), json!(1), json!("lo")]
    );

    let guid = host.urxe("cat /sys/class/infiniband/rxe0/node_guid").succeeds().stdout;
    assert_eq!(rdma(&host, "dev")[0]["node_guid"], guid.trim());
    assert_says(&host.urxe("rdma -d dev").succeeds().stdout, &["node_type ca", "XRC"]);
    assert_says(&host.urxe("rdma system").succeeds().stdout, &["netns exclusive"]);
    assert_says(&host.urxe("rdma link delete rxe0").output().stderr, &["not supported"]);
    assert_says(
        &host.command("urxe run --name mlx5_0 --link-layer infiniband rdma link").succeeds().stdout,
        &["mlx5_0/1 lid 1"],
    );
}

#[test]
fn rdma_lists_the_resources_of_all_processes() {
    let host = host();
    let (program, a, b) = stuck(&host, "on_an_empty_srq");
    let mut server = host.command("urxe run --log info rping -s -a 127.0.0.1 -p 7000").spawn();
    server.wait_for("listening on");
    let summary = &rdma(&host, "resource")[0];
    assert_eq!(
        ["pd", "cq", "qp", "cm_id", "mr", "ctx", "srq"].map(|name| &summary[name]),
        [3, 2, 2, 1, 2, 3, 1]
    );

    let qp = &rdma(&host, &format!("resource show qp link rxe0/1 lqpn {a}"))[0];
    let facts = json!([b, "RC", "RTS", program.pid(), "stuck"]);
    assert_eq!(json!(["rqpn", "type", "state", "pid", "comm"].map(|name| &qp[name])), facts, "{qp}");
    assert_eq!(column(&rdma(&host, "resource show cq"), "cqe"), [32, 32]);
    assert_eq!(column(&rdma(&host, "resource show mr"), "mrlen"), [16384, 16384]);
    assert_eq!(column(&rdma(&host, "resource show pd"), "users"), [2, 3, 0]);
    assert_says(&host.urxe("rdma resource show srq").succeeds().stdout, &[&format!("type BASIC lqpn {b}")]);
    assert_says(
        &host.urxe("rdma resource show cm_id").succeeds().stdout,
        &["state LISTEN ps TCP", "127.0.0.1:7000"],
    );
}

#[test]
fn a_list_longer_than_a_socket_buffer_comes_whole() {
    let host = host();
    let _program = stuck(&host, "among_ten_thousand_qps");
    assert_eq!(host.urxe("rdma resource show qp link rxe0/1").succeeds().stdout.lines().count(), 10_000);
}

const PORT: &str = "/sys/class/infiniband/rxe0/ports/1";

#[test]
fn the_counters_add_up_the_processes_that_have_the_device_open() {
    let host = host();
    let read = |file: &str| {
        host.urxe(&format!("cat {PORT}/{file}")).succeeds().stdout.trim().parse::<u64>().unwrap()
    };
    assert_eq!((read("counters/port_xmit_data"), read("hw_counters/rdma_recvs")), (0, 0));
    let _programs = [(); 2].map(|()| stuck(&host, "on_a_full_cq"));
    assert_eq!(
        (read("hw_counters/rdma_recvs"), &rdma(&host, "statistic")[0]["rdma_recvs"]),
        (12, &json!(12))
    );
    // Each send has 80 bytes with its BTH and ICRC, and each ACK 20.
    assert!(read("counters/port_rcv_data") >= 12 * (80 + 20) / 4);
    assert_says(
        &host.urxe(&format!("ls {PORT} {PORT}/counters")).succeeds().stdout,
        &["hw_counters", "symbol_error"],
    );
}

#[test]
fn under_a_verdict_the_counters_keep_the_processes_that_have_ended() {
    let script = format!("stuck on_a_full_cq </dev/null >/dev/null; cat {PORT}/hw_counters/rdma_recvs");
    assert_eq!(host().command("urxe run --summary sh -c").arg(script).succeeds().stdout, "6\n");
}
