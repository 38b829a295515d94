use std::net::UdpSocket;

use urxe_net::{Config, Error, Io, Link, Port, Route};

use crate::fixture::*;
use crate::neighbour::{Neighbour, from, signer, taker};

fn addresses(netdev: Option<&str>) -> Vec<String> {
    Link::query(netdev).unwrap().addresses.iter().map(ToString::to_string).collect()
}

fn pair(near: Option<&str>, io: Io) -> (Node, Node) {
    let far = far_host(io);
    (Node::on(near, io), far)
}

#[test]
fn the_gid_table_is_laid_out_as_kernel_rxe_does() {
    isolated(|| {
        let _far = far_host(Io::Sockets);
        shell("ip address add 10.0.0.9/24 dev near");
        assert_eq!(addresses(Some(" NEAR\r\n")), ["fe80::1", "10.0.0.1", "10.0.0.9", "fd00::1"]);
        assert_eq!(addresses(None), ["::1", "127.0.0.1", "10.0.0.1", "10.0.0.9", "fd00::1", "fe80::1"]);
        let link = Link::query(Some("near")).unwrap();
        assert_eq!((link.mtu, link.up, link.loopback_only), (1500, true, false));
        assert_ne!(link.mac, [0; 6]);
    });
}

#[test]
fn a_tentative_address_is_not_a_gid() {
    isolated(|| {
        shell(
            "ip link add name if0 type veth peer name if1; ip link set if0 up; ip address add fe80::1/64 dev if0",
        );
        assert!(matches!(Link::query(Some("if0")), Err(Error::NoAddress { .. })));
        shell("ip address add 10.0.0.1/24 dev if0");
        assert_eq!(addresses(Some("if0")), ["::", "10.0.0.1"]);
    });
}

#[test]
fn both_gids_work_with_ipv6_off() {
    on_each_back_end(|io| {
        shell("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6");
        let mut node = Node::open(io);
        assert_eq!(node.port.link().addresses, [V4, V4]);
        node.send(local(), &packet(node.qp, 7, 16));
        assert_eq!(node.next().serial(), 7);
    });
}

#[test]
fn refusals_name_the_way_out() {
    isolated(|| {
        let refusal = |netdev: Option<&str>, udp_port| {
            let error =
                Port::open(&Config { netdev: netdev.map(String::from), udp_port, ..Config::default() })
                    .err()
                    .unwrap();
            (error.errno(), error.to_string())
        };
        let _kernel_rxe = UdpSocket::bind(("0.0.0.0", PORT)).unwrap();
        let (errno, text) = refusal(None, PORT);
        assert!(errno == libc::EADDRINUSE && text.contains("Config::udp_port"), "{text}");
        let (errno, text) = refusal(Some("eth9"), PORT);
        assert!(errno == libc::ENODEV && text.contains("eth9") && text.contains("one of lo"), "{text}");
        assert!(refusal(None, 0).1.contains("Config::udp_port"));
        assert_eq!(" URing\r\n".parse(), Ok(Io::Uring));
        assert!("epoll".parse::<Io>().unwrap_err().to_string().contains("sockets"));
    });
}

#[test]
fn two_hosts_talk_on_every_kind_of_address() {
    on_each_back_end(|io| {
        let (mut near, mut far) = pair(Some("near"), io);
        warm_up(&mut near, &mut far);
        for route in [Route::new(FAR_V4, ip("239.1.2.3")), Route::new(ip("fe80::2"), ip("ff0e::123"))] {
            [&near, &far].into_iter().for_each(|node| node.join(route.destination));
            far.send(route, &packet(0xff_ffff, 0, 64));
            assert_eq!([near.next().route, far.next().route], [route; 2]);
        }
        shell("ip link delete near");
    });
}

#[test]
fn the_default_device_serves_the_hosts_addresses_to_the_host_alone() {
    isolated(|| {
        let (mut witness, mut far) = pair(Some("near"), Io::Auto);
        let mut node = Node::open(Io::Auto);
        witness.rest();
        warm_up(&mut witness, &mut far);
        let group = ip("239.1.2.3");
        [&node, &witness, &far].into_iter().for_each(|node| node.join(group));
        for (near_ip, far_ip) in
            [(NEAR_V4, FAR_V4), (ip("fd00::1"), ip("fd00::2")), (ip("fe80::1"), ip("fe80::2"))]
        {
            // Steered to the witness by its first datagram, so that the second could be forwarded.
            for (qp, steered_as) in [(node.qp, node.qp), (witness.qp, witness.qp), (node.qp, witness.qp)] {
                far.sender
                    .reserve(&Route::new(far_ip, near_ip), steered_as, 16, 0)
                    .bytes
                    .copy_from_slice(&packet(qp, 1, 16));
                far.sender.commit();
            }
            far.sender.flush();
            witness.next();
            node.send(Route::new(near_ip, far_ip), &packet(far.qp, 1, 16));
            node.send(Route::new(near_ip, near_ip), &packet(node.qp, 2, 16));
        }
        far.send(Route::new(FAR_V4, group), &packet(0xff_ffff, 1, 16));
        node.send(Route::new(NEAR_V4, group), &packet(0xff_ffff, 2, 16));
        [&mut witness, &mut node, &mut far].into_iter().for_each(Node::rest);
        assert_eq!(node.got.iter().map(Got::serial).collect::<Vec<_>>(), [2; 4]);
        assert_eq!(far.got.iter().map(|got| got.route.source).collect::<Vec<_>>(), [FAR_V4]);
    });
}

#[test]
fn a_default_device_takes_no_request_from_a_netdev_device() {
    isolated(|| {
        let (mut near, mut far) = pair(Some("near"), Io::Auto);
        warm_up(&mut near, &mut far);
        drop(near);
        let _defaults = [(); 2].map(|()| Neighbour::start(Io::Auto));
        let server = Neighbour::with(Io::Auto, "near", 7);
        for service in [7, 8].repeat(10) {
            far.send(Route::new(FAR_V4, NEAR_V4), &from(far.qp, mad(0x10, far.qp, 0, service)));
            assert_eq!(signer(&far.next()), server.qp);
        }
    });
}

#[test]
fn outsiders_stay_out_whatever_becomes_of_the_filter() {
    isolated(|| {
        let (mut near, mut far) = pair(Some("near"), Io::Auto);
        warm_up(&mut near, &mut far);
        for has_filter in [true, false] {
            if !has_filter {
                ignore(libc::SYS_setsockopt, Some(libc::SO_ATTACH_FILTER));
            }
            let mut node = Node::open(Io::Auto);
            // Only the filter stops an IPv6 packet that claims one of the host's addresses as its source.
            assert_eq!(node.port.link().addresses.contains(&ip("fd00::1")), has_filter);
            for (from, to) in [(FAR_V4, NEAR_V4), (ip("fd00::2"), ip("fd00::1"))] {
                let outsider = within(&far.home, || UdpSocket::bind((from, 0)).unwrap());
                outsider.send_to(&packet(node.qp, 1, 16), (to, port_of(node.qp))).unwrap();
            }
            node.rest();
            node.send(Route::new(V4, NEAR_V4), &packet(node.qp, 2, 16));
            assert_eq!(node.next().serial(), 2);
        }
    });
}

#[test]
fn gso_that_the_kernel_ignores_is_not_used() {
    isolated(|| {
        refuse(libc::SYS_getsockopt, Some(libc::UDP_SEGMENT));
        assert!(!Node::open(Io::Sockets).port.has_gso());
    });
}

#[test]
fn with_gso_off_every_datagram_has_identification_zero() {
    isolated(|| {
        for (no_gso, identifications) in [(false, [0, 1, 2]), (true, [0; 3])] {
            let mut node = Node::new(Port::open(&Config { no_gso, ..Config::default() }).unwrap(), None);
            assert_eq!([0; 3].map(|_| node.queue(local(), &packet(node.qp, 0, 64))), identifications);
            node.sender.flush();
            assert_eq!(node.next().batch, if no_gso { 1 } else { 3 });
        }
    });
}

#[test]
fn loopback_traffic_ignores_the_rules_of_wsl2s_mirrored_networking() {
    isolated(|| {
        shell(
            "ip link add name loopback0 type veth peer name windows; ip link set loopback0 up; ip link set windows up
             echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet
             ip route add 127.0.0.1/32 via 169.254.73.152 dev loopback0 onlink table 127
             ip rule add pref 2 lookup local; ip rule del pref 0; ip rule add pref 1 ipproto udp lookup 127",
        );
        let (server, mut node) = (Neighbour::with(Io::Auto, "", 7), Node::open(Io::Auto));
        for datagram in [packet(server.qp, 0, 32), mad(0x10, node.qp, 0, 7)] {
            assert_eq!(taker(&mut node, local(), datagram), server.qp);
        }
    });
}

#[test]
fn packets_leave_by_the_devices_interface() {
    isolated(|| {
        let (mut near, mut far) = pair(Some("near"), Io::Auto);
        warm_up(&mut near, &mut far);
        shell(
            "ip link add name other type veth peer name end; ip link set other up; ip link set end up
             ip route add 10.0.0.2/32 dev other; ip route add fd00::/64 dev other metric 1",
        );
        for route in [Route::new(NEAR_V4, FAR_V4), Route::new(ip("fd00::1"), ip("fd00::2"))] {
            near.send(route, &packet(far.qp, 7, 16));
            while far.next().serial() != 7 {}
        }
    });
}

#[test]
fn the_port_follows_its_link() {
    on_each_back_end(|io| {
        let (mut near, mut far) = pair(Some("near"), io);
        warm_up(&mut near, &mut far);
        let added = ip("10.0.0.9");
        shell("ip address add 10.0.0.9/24 dev near");
        near.await_link(|link| link.addresses.contains(&added));
        far.send(Route::new(FAR_V4, added), &packet(near.qp, 0, 16));
        assert_eq!(near.next().route.destination, added);
        near.send(Route::new(added, FAR_V4), &packet(far.qp, 0, 16));
        assert_eq!(far.next().route.source, added);

        shell("ip address delete 10.0.0.9/24 dev near");
        near.await_link(|link| !link.addresses.contains(&added));
        shell("ip link set near mtu 1300");
        near.await_link(|link| link.mtu == 1300);
        shell("ip link set near down");
        near.await_link(|link| !link.up);
        shell("ip link set near up");
        near.await_link(|link| link.up);
        shell("ip link delete near");
        near.await_link(|link| !link.up && link.addresses.is_empty());
        near.send(Route::new(NEAR_V4, FAR_V4), &packet(far.qp, 0, 16));
        near.rest();
    });
}
