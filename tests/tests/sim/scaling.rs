//! Ten times the QPs, CQs or regions cost about ten times the work. Valgrind counts the instructions,
//! so the result does not depend on the machine or its load.

use std::env;
use std::process::Command;

use rxe_core::{Bind, Limits, WindowType};

use crate::rig::{IOVA, PD};
use crate::shared::fixture::*;

const COUNT: &str = "SCALING_COUNT";
const SMALL: Setup = Setup { depth: 4, memory: 64, ..RC };

fn instructions(count: usize) -> f64 {
    let test = std::thread::current().name().unwrap().to_owned();
    let output = Command::new("valgrind")
        .args(["--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test])
        .env(COUNT, count.to_string())
        .output()
        .expect("valgrind is installed");
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stdout));
    let line = report.lines().find_map(|line| line.split_once("refs:")).expect("valgrind counts").1;
    line.trim().replace(',', "").parse().unwrap()
}

fn assert_linear(work: impl Fn(usize)) {
    if let Ok(count) = env::var(COUNT) {
        return work(count.parse().unwrap());
    }
    let [none, few, many] = [0, 400, 4000].map(instructions);
    let growth = (many - none) / (few - none);
    assert!((8.0..13.0).contains(&growth), "ten times as many cost {growth:.1} times the instructions");
}

/// Connections whose first ends complete on `cq`, and have their queues full behind a cut link.
fn busy(net: &Net, count: usize, cq: impl Fn() -> Cq) -> Vec<(End, End)> {
    net.cut();
    let connect = |_| {
        let (a, b) = join(End::with(net, 0, SMALL, [&cq(); 2], None), End::new(net, 1, SMALL));
        (0..4).for_each(|wr_id| _ = (a.receive(wr_id), a.send(wr_id, 8)));
        (a, b)
    };
    (0..count).map(connect).collect()
}

#[test]
fn failing_reconnecting_and_destroying_qps_behind_a_full_or_unpolled_cq() {
    assert_linear(|count| {
        for entries in [1, 1 << 20] {
            let net = Net::new();
            let cq = net.host(0).cq(entries);
            let mut pairs = busy(&net, count, || cq.clone());
            pairs.iter().rev().for_each(|(a, _)| a.move_to(QpState::Error));
            for (a, b) in pairs.iter_mut().step_by(2) {
                a.move_to(QpState::Reset);
                a.connect(b.host.ip, b.qp.qpn());
            }
        }
    });
}

#[test]
fn overrunning_cqs_and_deregistering_regions_in_strict_mode() {
    assert_linear(|count| {
        let net = Net::with_limits(Limits::strict());
        let pairs = busy(&net, count, || net.host(0).cq(1));
        pairs.iter().for_each(|(a, _)| a.move_to(QpState::Error));
    });
}

#[test]
fn multicast_groups_windows_and_moderated_cqs() {
    assert_linear(|count| {
        let net = Net::new();
        let equip = |number: u32| {
            let ((a, _), (member, _)) =
                (pair_on(&net, SMALL), pair_on(&net, Setup { kind: QpType::Ud, ..SMALL }));
            a.host
                .adapter
                .attach(member.qp.id, std::net::Ipv4Addr::from_bits(0xef00_0000 + number).into())
                .unwrap();
            a.send_cq.core.moderate(100, std::time::Duration::from_secs(1));
            a.send_cq.core.arm(false);
            let rkey = a.host.adapter.keys().allocate_window(PD, WindowType::Two).next();
            let bind =
                Bind { rkey, region: a.memory.key, addr: IOVA, length: 8, access: Access::REMOTE_READ };
            assert_eq!(a.perform(Operation::Bind(bind), 0), Success);
            (a, member)
        };
        drop(Vec::from_iter((0..count as u32).map(equip)));
    });
}
