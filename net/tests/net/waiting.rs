use std::time::{Duration, Instant};

use urxe_net::{Io, Waiter};

use crate::fixture::*;

#[test]
fn a_wake_ends_the_current_or_next_sleep() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        node.rest();
        let (port, start) = (node.port.clone(), Instant::now());
        for round in 0..200 {
            std::thread::scope(|scope| {
                scope.spawn(|| port.wake());
                if round % 3 == 0 { node.waiter.stand_by(Some(Duration::MAX)) } else { _ = node.step(LIMIT) }
            });
            node.step(Duration::ZERO);
        }
        assert!(start.elapsed() < LIMIT);
    });
}

#[test]
fn standing_by_leaves_datagrams_to_callers() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        node.rest();
        node.send(local(), &packet(node.qp, 0, 16));
        let (start, pause) = (Instant::now(), Duration::from_millis(30));
        (0..3).for_each(|_| node.waiter.stand_by(Some(pause)));
        assert!(start.elapsed() >= 3 * pause);
        assert_eq!(node.receiver.poll(&mut record(&mut node.got)), 1);
        assert_eq!(node.step(Duration::ZERO), 0);
    });
}

#[test]
fn an_idle_port_sleeps_and_is_small() {
    on_each_back_end(|io| {
        let resident = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
            line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
        };
        let before = resident();
        let mut node = Node::open(io);
        for _ in 0..100 {
            (0..30).for_each(|i| _ = node.queue(local(), &packet(node.qp, i, 4112)));
            node.sender.flush();
            (0..30).for_each(|_| _ = node.next());
        }
        node.rest();
        let (start, sleep) = (Instant::now(), Duration::from_millis(300));
        node.step(sleep);
        assert!(start.elapsed() >= sleep);
        assert!(resident() < before + (8 << 20));
    });
}

#[test]
fn a_busy_socket_does_not_starve_another() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        for (busy, quiet) in [(V4, V6), (V6, V4)] {
            let mut send =
                |address| node.send(urxe_net::Route::new(address, address), &packet(node.qp, 0, 16));
            (0..200).for_each(|_| send(busy));
            send(quiet);
            let order: Vec<_> = (0..201).map(|_| node.next().route.source).collect();
            assert!(order[..100].contains(&quiet));
        }
    });
}

#[test]
fn a_full_send_buffer_keeps_datagrams_for_later_and_not_the_thread() {
    on_each_back_end(|io| {
        let (mut far, mut near) = (far_host(io), Node::on(Some("near"), io));
        warm_up(&mut near, &mut far);
        let (route, qp) = (urxe_net::Route::new(NEAR_V4, FAR_V4), far.qp);
        // Returns the serial number of the first datagram that the kernel does not take.
        let fill = |near: &mut Node| {
            shell("tc qdisc add dev near root tbf rate 8bit burst 2k limit 100m");
            let is_kept = |&serial: &u32| {
                near.queue(route, &packet(qp, serial, 1000));
                !near.sender.try_flush()
            };
            (0..100_000).find(is_kept).expect("the send buffer fills")
        };
        let kept = fill(&mut near);
        (1..4).for_each(|later| _ = near.queue(route, &packet(qp, kept + later, 1000)));
        // This drops what the kernel has queued.
        shell("tc qdisc del dev near root");
        assert!(near.sender.try_flush());
        let serials = std::iter::repeat_with(|| far.next().serial()).skip_while(|&serial| serial < kept);
        assert!(serials.take(4).eq(kept..kept + 4));

        // On a link that stays full they are given up, so that nothing waits for ever.
        fill(&mut near);
        let start = Instant::now();
        while !near.sender.try_flush() {
            assert!(start.elapsed() < LIMIT);
        }
        shell("ip link delete near");
    });
}

#[test]
fn sockets_stand_in_where_io_uring_is_refused() {
    isolated(|| {
        refuse(libc::SYS_io_uring_setup, None);
        assert_eq!(Node::open(Io::Auto).waiter.io(), Io::Sockets);
        let error = Waiter::new(open(None, Io::Uring).0).err().unwrap();
        assert!(error.errno() == libc::EPERM && error.to_string().contains("to sockets"), "{error}");
    });
}

#[test]
fn the_chosen_back_end_carries_the_traffic() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        node.send(local(), &packet(node.qp, 0, 16));
        node.next();
        assert_eq!(node.waiter.io(), if io == Io::Auto { Io::Sockets } else { io });
    });
}
