//! Packets that wait for address resolution, in the send buffer that healthy peers need too.

use std::time::{Duration, Instant};

use urxe_net::{Io, Route};

use super::hosts;
use crate::fixture::*;

/// Leaves each new socket the default send buffer, and has the kernel ask for a dead host throughout the test.
fn stock_hosts(io: Io) -> (Node, Node) {
    ignore(libc::SYS_setsockopt, Some(libc::SO_SNDBUF));
    let nodes = hosts(io);
    shell("for family in ipv4 ipv6; do echo 100000 > /proc/sys/net/$family/neigh/near/retrans_time_ms; done");
    nodes
}

/// Sends megabytes to `dead`, with a datagram for the far host after each round. None may wait or be lost.
fn far_host_is_reached_beside(near: &mut Node, far: &mut Node, dead: &[String], len: usize, count: u32) {
    let (source, healthy) =
        if ip(&dead[0]).is_ipv4() { (NEAR_V4, FAR_V4) } else { (ip("fd00::1"), ip("fd00::2")) };
    let (before, mut ports) = (descriptors(), std::collections::BTreeSet::new());
    for round in 0..20 {
        for host in dead {
            (0..count).for_each(|_| _ = near.queue(Route::new(source, ip(host)), &packet(far.qp, 0, len)));
        }
        near.queue(Route::new(source, healthy), &packet(far.qp, 0, 100 + round));
        assert!(near.sender.try_flush(), "round {round} to {} waits", dead[0]);
        let got = far.next();
        assert_eq!((got.bytes.len(), got.route.destination), (100 + round, healthy));
        ports.insert(got.source.port());
    }
    assert_eq!((ports.len(), descriptors(), near.sender.take_refused()), (1, before, 0));
}

fn numbered(prefix: &str, numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers.map(|number| format!("{prefix}{number}")).collect()
}

#[test]
fn hosts_that_are_off_hold_up_no_other() {
    on_each_back_end(|io| {
        let (mut near, mut far) = stock_hosts(io);
        for prefix in ["10.0.0.", "fd00::"] {
            far_host_is_reached_beside(&mut near, &mut far, &numbered(prefix, 10..18), 1040, 60);
            far_host_is_reached_beside(&mut near, &mut far, &numbered(prefix, 100..200), 80, 1);
        }
        shell("ip link delete near");
    });
}

#[test]
fn gateways_that_are_off_hold_up_no_other_route() {
    isolated(|| {
        let (mut near, mut far) = stock_hosts(Io::Sockets);
        shell(
            "for n in 3 4 5 6; do
               ip route add 10.1.0.$n via 10.0.0.$n; ip route add fd01::$n via fd00::$n
               ip route add 10.2.0.$n via inet6 fe80::$n dev near
             done",
        );
        for prefix in ["10.1.0.", "fd01::", "10.2.0."] {
            far_host_is_reached_beside(&mut near, &mut far, &numbered(prefix, 3..7), 1040, 60);
        }
    });
}

#[test]
fn hosts_that_die_in_a_transfer_hold_up_no_other_and_are_reached_when_they_return() {
    isolated(|| {
        let (mut near, mut far) = stock_hosts(Io::Sockets);
        let mortal = numbered("10.0.0.", 3..7);
        let switch = |far: &Node, verb: &str| {
            within(&far.home, || {
                shell(&format!("for n in 3 4 5 6; do ip address {verb} 10.0.0.$n/32 dev far; done"))
            });
            shell("for n in 3 4 5 6; do ip neighbour flush to 10.0.0.$n; done");
        };
        let each_is_reached = |near: &mut Node, far: &mut Node| {
            for host in mortal.iter().map(|host| ip(host)) {
                far.until(|far| far.port.link().addresses.contains(&host).then_some(()));
                near.send(Route::new(NEAR_V4, host), &packet(far.qp, 0, 16));
                assert_eq!(far.next().route.destination, host);
            }
        };
        switch(&far, "add");
        each_is_reached(&mut near, &mut far);
        switch(&far, "del");
        far.until(|far| {
            (!mortal.iter().any(|host| far.port.link().addresses.contains(&ip(host)))).then_some(())
        });
        far.rest();
        far_host_is_reached_beside(&mut near, &mut far, &mortal, 1040, 60);
        switch(&far, "add");
        each_is_reached(&mut near, &mut far);
    });
}

#[test]
fn a_full_nic_queue_pushes_back_beside_a_host_that_is_off() {
    isolated(|| {
        let (mut near, far) = stock_hosts(Io::Sockets);
        shell("tc qdisc add dev near root tbf rate 8bit burst 2k limit 100m");
        near.send(Route::new(NEAR_V4, ip("10.0.0.3")), &packet(far.qp, 0, 1000));
        let start = Instant::now();
        let is_kept = |_| {
            near.queue(Route::new(NEAR_V4, FAR_V4), &packet(far.qp, 0, 1000));
            !near.sender.try_flush()
        };
        assert!((0..10_000).any(is_kept), "the send buffer never fills");
        // Only a stall ends the wait, and it drops nothing either.
        near.sender.flush();
        assert!(start.elapsed() >= Duration::from_millis(200));
        assert_eq!(near.sender.take_refused(), 0);
    });
}
