//! Faults, on real sockets.

use std::time::{Duration, Instant};

use urxe::verbs::EventKind;
use urxe::{Access, Buffer, Config, Connection, Context, Options, Status};

use crate::{next, pair};

fn pair_under(spec: &str, seed: u64) -> (Connection, Connection) {
    let mut config = Config::default();
    config.udp_port = 0;
    (config.fault, config.seed) = (spec.parse().unwrap(), Some(seed));
    Connection::pair(&Context::open(&config).unwrap(), Options::default()).unwrap()
}

fn inject(connection: &Connection, spec: &str) {
    connection.context().set_faults(&spec.parse().unwrap()).unwrap();
}

fn next_event(connection: &Connection) -> EventKind {
    connection.context().next_event().unwrap().kind
}

/// Sends, writes and reads `len` random bytes, and checks them.
fn exchange(a: &mut Connection, b: &mut Connection, len: usize) {
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(len).collect();
    let region = b.expose(&Buffer::new(len).unwrap(), Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    b.recv(vec![0; len]).unwrap();
    a.send(data.clone()).unwrap();
    a.write(region.at(0), data.clone()).unwrap();
    a.read(region.at(0), vec![0; len]).unwrap();
    for completion in [next(a), next(a), next(a), next(b)] {
        assert!(completion.bytes().unwrap() == data, "{completion:?} has other bytes");
    }
}

#[test]
fn data_survives_each_fault_in_each_direction_and_the_counters_show_it() {
    for (fault, counter) in [
        ("loss=5%", "resent_pkts"),
        ("duplicate=5%", "duplicate_request"),
        ("reorder=5%", "out_of_seq_request"),
        ("corrupt=5%", "icrc_errors"),
        ("delay=0ms-1ms", "out_of_seq_request"),
    ] {
        for direction in ["out", "in"] {
            let (mut a, mut b) = pair_under(&format!("{fault},direction={direction}"), 1);
            exchange(&mut a, &mut b, 1 << 19);
            let counters = a.context().counters().unwrap();
            assert!(
                counters.iter().any(|(name, count)| name == counter && count > 0),
                "{fault}: {counters:?}"
            );
        }
    }
}

#[test]
fn no_corrupted_packet_reaches_a_qp_even_in_a_batch() {
    let (mut a, mut b) = pair_under("corrupt=100%", 1);
    b.recv(vec![0; 1 << 16]).unwrap();
    a.send(vec![1; 1 << 16]).unwrap();
    assert_eq!(next(&mut a).status, Status::RetryExceeded);
    let counters = a.context().counters().unwrap();
    assert!(counters.rcvd_pkts == 0 && counters.icrc_errors > 8, "{counters:?}");
}

#[test]
fn a_delay_holds_each_packet_while_the_program_sleeps() {
    for direction in ["out", "in"] {
        let (mut a, mut b) = pair_under(&format!("delay=30ms,direction={direction}"), 1);
        b.recv(vec![0; 8]).unwrap();
        let start = Instant::now();
        a.send("late").unwrap();
        next(&mut a).bytes().unwrap();
        assert!(start.elapsed() >= Duration::from_millis(60));
    }
}

#[test]
fn a_dropped_ack_makes_a_duplicate_that_is_not_delivered() {
    let (mut a, mut b) = pair_under("drop=ack:1", 1);
    for _ in 0..2 {
        b.recv(vec![0; 8]).unwrap();
    }
    a.send("once").unwrap();
    assert_eq!(next(&mut a).status, Status::Success);
    assert!(a.context().counters().unwrap().duplicate_request > 0);
    let statuses: Vec<_> = b.drain().unwrap().iter().map(|completion| completion.status).collect();
    assert_eq!(statuses, [Status::Success, Status::Flushed]);
}

#[test]
fn a_qp_fails_after_exactly_its_requests() {
    for good in [0, 3] {
        let (mut a, mut b) = pair_under(&format!("fail-qp=1:{good}"), 1);
        for _ in 0..5 {
            b.recv(vec![0; 8]).unwrap();
            a.send("x").unwrap();
        }
        let mut expected = [Status::Flushed; 5];
        expected[..good].fill(Status::Success);
        expected[good] = Status::LocalQpOperationError;
        assert_eq!([(); 5].map(|()| next(&mut a).status), expected);
    }
}

#[test]
fn faults_change_on_a_live_device_and_a_cut_link_comes_back() {
    let (mut a, mut b) = pair();
    exchange(&mut a, &mut b, 8);
    inject(&a, "cut=1000s");
    assert_eq!((next_event(&a), a.context().port().unwrap().active), (EventKind::PortError, false));
    let before = a.context().counters().unwrap();
    b.recv(vec![0; 8]).unwrap();
    a.send("through").unwrap();
    assert!(b.wait(Duration::from_millis(20)).is_err());
    assert_eq!((a.context().counters().unwrap().rcvd_pkts, before.link_downed), (before.rcvd_pkts, 1));

    inject(&a, "");
    assert_eq!((next_event(&a), a.context().port().unwrap().active), (EventKind::PortActive, true));
    assert_eq!(next(&mut b).bytes().unwrap(), b"through");
}

#[test]
fn a_transfer_outlasts_a_cut_in_its_middle() {
    let (mut a, mut b) = pair_under("cut=50ms@20packets", 1);
    exchange(&mut a, &mut b, 1 << 18);
    assert_eq!([next_event(&a), next_event(&a)], [EventKind::PortError, EventKind::PortActive]);
}

#[test]
fn events_come_in_the_order_of_their_times_on_an_idle_device() {
    let (a, _b) = pair_under("event=device-fatal@20ms, event=gid-change", 42);
    assert_eq!([next_event(&a), next_event(&a)], [EventKind::GidChange, EventKind::DeviceFatal]);
    assert_eq!(a.context().fault_seed(), 42);
}
