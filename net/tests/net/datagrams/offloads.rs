//! GSO at the sender, and GRO on the path.

use std::io::Read;
use std::net::UdpSocket;

use socket2::{Domain, Protocol, Socket, Type};
use urxe_net::{Io, Route};

use super::hosts;
use crate::fixture::*;

/// Lets what `send` sends arrive at the far host all at once, so that GRO merges what it can.
fn in_one_burst(near: &mut Node, far: &mut Node, send: impl FnOnce(&mut Node)) {
    shell("tc qdisc add dev near root tbf rate 8bit burst 1500 limit 1m");
    let marker = |near: &mut Node, len| near.send(Route::new(NEAR_V4, FAR_V4), &packet(far.qp, 0, len));
    // The first of these uses up the tokens.
    (0..2).for_each(|_| marker(near, 1400));
    send(near);
    shell("tc qdisc change dev near root tbf rate 10gbit burst 1m limit 1m");
    marker(near, 1400);
    let mut markers = 0;
    while markers < 3 {
        far.step(LIMIT);
        let before = far.got.len();
        far.got.retain(|got| got.bytes.len() != 1400);
        markers += before - far.got.len();
    }
    shell("tc qdisc del dev near root");
}

/// A router numbers the datagrams of a merged packet on from the first's identification.
#[test]
fn gro_merges_only_datagrams_whose_identifications_count_up() {
    isolated(|| {
        let (mut near, mut far) = hosts(Io::Sockets);
        shell("ethtool --offload near tso off tx-udp-segmentation off > /dev/null");
        within(&far.home, || shell("ethtool --offload far gro on > /dev/null"));
        let (route, qp) = (Route::new(NEAR_V4, FAR_V4), far.qp);

        let stranger = UdpSocket::bind((NEAR_V4, 0)).unwrap();
        let send = |_| _ = stranger.send_to(&packet(qp, 0, 100), (FAR_V4, PORT)).unwrap();
        in_one_burst(&mut near, &mut far, |_| (0..20).for_each(send));
        assert!(far.got.drain(..).any(|got| got.batch > 1), "GRO is not at work");

        let (mut random, mut promised) = (fastrand::Rng::with_seed(1), Vec::new());
        in_one_burst(&mut near, &mut far, |near| {
            while promised.len() < 150 {
                let len = [20, 100][random.usize(..2)];
                for _ in 0..[1, 1, 1, 3][random.usize(..4)] {
                    promised.push(near.queue(route, &packet(qp, promised.len() as u32, len)));
                }
                near.sender.flush();
            }
        });
        assert!(far.got.iter().map(Got::serial).eq(0..promised.len() as u32), "lost or out of order");
        let mut rest = &promised[..];
        while let Some(first) = far.got.get(promised.len() - rest.len()) {
            let merged = rest.split_off(..first.batch).unwrap();
            assert!(merged.windows(2).all(|pair| pair[1] == pair[0] + 1), "{merged:?} are merged");
        }
    });
}

#[test]
fn a_socket_that_sends_no_batches_sends_no_checksum() {
    isolated(|| {
        refuse(libc::SYS_setsockopt, Some(libc::UDP_SEGMENT));
        let (mut near, far) = hosts(Io::Sockets);
        far.join(ip("239.1.2.3"));
        let capture =
            within(&far.home, || Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP)).unwrap());
        capture.set_read_timeout(Some(LIMIT)).unwrap();
        for destination in [FAR_V4, FAR_V4, ip("239.1.2.3")] {
            near.send(Route::new(NEAR_V4, destination), &packet(far.qp, 0, 100));
            let mut frame = [0; 128];
            (&capture).read_exact(&mut frame).unwrap();
            assert_eq!((frame[8], &frame[26..28]), (64, &[0, 0][..]));
        }
    });
}

#[test]
fn batches_fit_a_kernel_that_counts_the_headers_towards_64_segments() {
    isolated(|| {
        // `uname` then reports Linux 2.6.
        const UNAME26: libc::c_ulong = 0x2_0000;
        // SAFETY: this changes only what the kernel tells the thread.
        assert_ne!(unsafe { libc::personality(UNAME26) }, -1);
        let mut node = Node::open(Io::Sockets);
        for (len, most) in [(16, 61), (20, 61), (48, 63), (1000, 63)] {
            (0..64).for_each(|serial| _ = node.queue(Route::new(V6, V6), &packet(node.qp, serial, len)));
            node.sender.flush();
            assert_eq!((0..64).map(|_| node.next().batch).max(), Some(most));
        }
    });
}

/// The kernel refuses GSO on an IPv4 socket that sends no checksum, as it does for IPsec and for some drivers.
fn refuse_batches(refuses: bool) {
    for fd in 3..64 {
        let value = [i32::from(refuses)];
        // SAFETY: the option is one `int`, and a descriptor that is no socket refuses it.
        unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_NO_CHECK, value.as_ptr().cast(), 4) };
    }
}

#[test]
fn the_refusal_of_a_full_batch_shortens_the_next_and_leaves_gso_on() {
    isolated(|| {
        let mut node = Node::open(Io::Sockets);
        for (refuses, longest) in [(true, 1), (false, 63)] {
            refuse_batches(refuses);
            (0..64).for_each(|serial| _ = node.queue(local(), &packet(node.qp, serial, 100)));
            node.sender.flush();
            assert_eq!(node.next().batch, longest);
        }
    });
}

#[test]
fn gso_is_given_up_for_a_route_that_refuses_it_and_for_all_once_many_do() {
    isolated(|| {
        let mut node = Node::open(Io::Sockets);
        refuse_batches(true);
        let burst = |node: &mut Node, route, first| {
            let ids = [first, first + 1].map(|serial| node.queue(route, &packet(node.qp, serial, 100)));
            node.sender.flush();
            ids
        };
        assert_eq!([0, 2].map(|first| burst(&mut node, local(), first)), [[0, 1], [0, 0]]);
        assert_eq!([(); 3].map(|()| node.next().serial()), [0, 2, 3]);
        assert_eq!((node.sender.take_oversized(), node.sender.take_refused()), (None, 1));
        burst(&mut node, Route::new(V6, V6), 0);
        assert_eq!(node.next().batch, 2);

        for host in 2..6 {
            assert!(node.port.has_gso());
            assert_eq!(burst(&mut node, Route::new(V4, [127, 0, 0, host].into()), 0), [0, 1]);
        }
        assert!(!node.port.has_gso());
    });
}
