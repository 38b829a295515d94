//! Connections under load, while things go wrong round them.

use urxe_tests::{BACK_ENDS, Host, Link, Signal};

use crate::isolation::is_inside;
use crate::worker::{self, Worker};

/// A QP timeout code: 4.3 s per try, and so half a minute until the retries run out.
const PATIENT: u8 = 20;

fn with_workers(test: impl Fn(&str)) {
    if is_inside() { worker::serve() } else { BACK_ENDS.into_iter().for_each(test) }
}

fn pair(hosts: [&Host; 2], io: &str, timeout: u8) -> [Worker; 2] {
    Worker::connect(hosts.map(|host| Worker::start(host, io)), timeout)
}

#[test]
fn a_killed_peer_fails_one_request_and_flushes_the_rest() {
    with_workers(|io| {
        let host = Host::alone();
        let [peer, mut survivor] = pair([&host; 2], io, 16);
        peer.signal(Signal::KILL);
        assert_eq!(survivor.ask("fail"), "RetryExceeded");
    });
}

#[test]
fn a_stopped_peer_carries_on_where_it_left_off() {
    with_workers(|io| {
        let host = Host::alone();
        let [mut peer, mut survivor] = pair([&host; 2], io, PATIENT);
        peer.signal(Signal::STOP);
        survivor.ask("stall");
        peer.signal(Signal::CONT);
        [&mut survivor, &mut peer].into_iter().for_each(Worker::works);
    });
}

#[test]
fn a_stopped_or_killed_neighbour_on_the_port_disturbs_nobody() {
    with_workers(|io| {
        let host = Host::alone();
        // The neighbours start first, so that the survivors inherit their slots in the kernel's
        // `SO_REUSEPORT` group.
        let (neighbours, mut survivors) = (pair([&host; 2], io, PATIENT), pair([&host; 2], io, PATIENT));
        neighbours[0].signal(Signal::STOP);
        survivors.iter_mut().for_each(Worker::works);
        neighbours[1].signal(Signal::KILL);
        survivors.iter_mut().for_each(Worker::works);
        let mut newcomers = pair([&host; 2], io, PATIENT);
        drop(neighbours);
        survivors.iter_mut().chain(&mut newcomers).for_each(Worker::works);
    });
}

#[test]
fn a_link_flap_raises_its_events_and_loses_nothing() {
    with_workers(|io| {
        let (a, b) = Link::default().hosts();
        let mut workers = pair([&a, &b], io, PATIENT);
        for (state, event) in [("down", "PortError"), ("up", "PortActive")] {
            a.configure(&format!("ip link set {} {state}", Link::NETDEV));
            workers.iter_mut().for_each(|worker| _ = worker.ask(&format!("event {event}")));
        }
        workers.iter_mut().for_each(Worker::works);
    });
}

#[test]
fn running_out_of_descriptors_fails_only_what_needs_a_new_one() {
    with_workers(|io| {
        let host = Host::alone();
        let (neighbour, mut workers) = (Worker::start(&host, io), pair([&host; 2], io, PATIENT));
        workers.iter_mut().for_each(|worker| _ = worker.ask("exhaust"));
        assert_eq!(workers[0].ask("open"), format!("{:?}", [libc::EMFILE; 2]));
        drop(neighbour);
        workers.iter_mut().for_each(Worker::works);
        let mut newcomers = pair([&host; 2], io, PATIENT);
        workers.iter_mut().chain(&mut newcomers).for_each(Worker::works);
        workers[0].ask("release");
        assert_eq!(workers[0].ask("open"), "[0, 0]");
        workers.iter_mut().for_each(Worker::works);
    });
}
