//! The ports that datagrams leave from.

use std::collections::{BTreeMap, BTreeSet};
use std::net::UdpSocket;

use urxe_net::{Io, Route};

use crate::fixture::*;

const LARGE: usize = 1040;
const SMALL: usize = 80;

/// A near node and a far one, which has found its way to the near one.
fn hosts() -> (Node, Node) {
    let mut far = far_host(Io::Sockets);
    let mut near = Node::on(Some("near"), Io::Sockets);
    warm_up(&mut near, &mut far);
    (near, far)
}

/// Sends a datagram for each QP and length in one flush. Each must arrive from the port that its room named, in
/// the place in its batch that the identification named, and in order with those of its QP.
fn exchange(from: &mut Node, to: &mut Node, route: Route, datagrams: &[(u32, usize)]) -> Vec<(u32, Got)> {
    let mut promised = Vec::new();
    for (serial, &(qp, len)) in datagrams.iter().enumerate() {
        let room = from.sender.reserve(&route, to.qp, len, qp);
        room.bytes.copy_from_slice(&packet(to.qp, serial as u32, len));
        promised.push((room.source_port, usize::from(room.identification)));
        from.sender.commit();
    }
    from.sender.flush();

    let arrived: Vec<_> = datagrams.iter().map(|_| to.next()).collect();
    let (mut latest, mut place) = (BTreeMap::new(), 0);
    let check = |got: Got| {
        let ((qp, len), (port, identification)) =
            (datagrams[got.serial() as usize], promised[got.serial() as usize]);
        assert_eq!((got.source.port(), &got.bytes), (port, &packet(to.qp, got.serial(), len)));
        assert_eq!(identification, if route.source.is_ipv4() { place } else { 0 });
        assert!(latest.insert(qp, got.serial()) < Some(got.serial()), "QP {qp} is out of order");
        place = (place + 1) % got.batch;
        (qp, got)
    };
    arrived.into_iter().map(check).collect()
}

fn ports(arrived: &[(u32, Got)]) -> BTreeSet<u16> {
    arrived.iter().map(|(_, got)| got.source.port()).collect()
}

fn outwards() -> Route {
    Route::new(NEAR_V4, FAR_V4)
}

fn each(qps: std::ops::Range<u32>, len: usize) -> Vec<(u32, usize)> {
    qps.map(|qp| (qp, len)).collect()
}

#[test]
fn qps_are_spread_over_a_few_ports_and_each_keeps_its_own() {
    isolated(|| {
        let (mut near, mut far) = hosts();
        let mut random = fastrand::Rng::with_seed(1);
        for route in
            [outwards(), Route::new(ip("fd00::1"), ip("fd00::2")), Route::new(ip("fe80::1"), ip("fe80::2"))]
        {
            let (before, mut port_of) = (descriptors(), BTreeMap::new());
            for _ in 0..50 {
                let mut draw = |_| (random.u32(100..140), [20, SMALL, LARGE, LARGE][random.usize(..4)]);
                let datagrams: Vec<_> = (0..80).map(&mut draw).collect();
                for (qp, got) in exchange(&mut near, &mut far, route, &datagrams) {
                    assert_eq!(*port_of.entry(qp).or_insert(got.source.port()), got.source.port());
                }
            }
            let ports = BTreeSet::from_iter(port_of.into_values());
            assert!(ports.len() == 8 && ports.iter().all(|&port| port >= 0xc000), "{ports:?}");
            assert_eq!(descriptors(), before + 8);
        }
    });
}

#[test]
fn small_replies_of_many_qps_share_few_sends() {
    isolated(|| {
        let (mut near, mut far) = hosts();
        let mut batches = |datagrams: Vec<_>| {
            BTreeSet::from_iter(
                exchange(&mut near, &mut far, outwards(), &datagrams).iter().map(|(_, got)| got.batch),
            )
        };
        assert_eq!(batches(each(100..148, SMALL)), [48].into());
        // These begin with a large datagram, and so are spread.
        assert_eq!(batches(each(200..248, LARGE)), [6].into());
        assert_eq!(batches(each(200..248, SMALL)), [6].into());
    });
}

#[test]
fn nothing_passes_a_mad() {
    isolated(|| {
        let (mut near, mut far) = hosts();
        let data = packet(far.qp, 2, LARGE);
        for bytes in [&data, &mad(0x15, 0, far.qp, 0), &data] {
            near.queue(outwards(), bytes);
        }
        near.sender.flush();
        assert_eq!([(); 3].map(|()| far.next().bytes == data), [true, false, true]);
    });
}

#[test]
fn on_one_host_all_leaves_from_the_devices_port() {
    isolated(|| {
        let (mut near, _far) = hosts();
        let mut neighbour = Node::on(Some("near"), Io::Sockets);
        near.rest();
        let arrived =
            exchange(&mut near, &mut neighbour, Route::new(NEAR_V4, NEAR_V4), &each(100..116, LARGE));
        assert_eq!(ports(&arrived), [port_of(near.qp)].into());
    });
}

#[test]
fn the_ports_take_nothing_and_close_with_the_device() {
    isolated(|| {
        let (mut near, mut far) = hosts();
        let ports = ports(&exchange(&mut near, &mut far, outwards(), &each(100..116, LARGE)));
        let stranger = UdpSocket::bind((NEAR_V4, 0)).unwrap();
        for &port in &ports {
            stranger.send_to(&packet(near.qp, 0, 16), (NEAR_V4, port)).unwrap();
        }
        near.rest();
        let sockets = std::fs::read_to_string("/proc/thread-self/net/udp").unwrap();
        assert_eq!(
            sockets.matches(" 07 00000000:00000000 ").count(),
            sockets.lines().count() - 1,
            "{sockets}"
        );
        assert!(near.got.is_empty());

        let free = || ports.iter().filter(|&&port| UdpSocket::bind((NEAR_V4, port)).is_ok()).count();
        assert_eq!(free(), 0);
        drop(near);
        assert_eq!(free(), 8);
    });
}

#[test]
fn without_descriptors_qps_send_from_the_devices_port_and_stay_there() {
    isolated(|| {
        let (mut near, mut far) = hosts();
        let files = crate::process::use_up_descriptors();
        assert!((100..116).all(|qp| near.sender.reserve(&outwards(), far.qp, LARGE, qp).source_port == PORT));
        drop(files);
        assert_eq!(ports(&exchange(&mut near, &mut far, outwards(), &each(100..116, LARGE))), [PORT].into());
    });
}
