//! Scenarios that each test one rule of the connection manager.

use super::*;
use crate::cm::Transport::{Rc, Uc, Ud, Xrc};
use crate::cm::outbox::WINDOW;

const PROMPTLY: Duration = Duration::from_millis(260);

fn reasons(events: Vec<Event>) -> Vec<Reason> {
    let reason = |event| match event {
        Event::Rejected { reason, .. } => reason,
        other => panic!("{other:?} is no rejection"),
    };
    events.into_iter().map(reason).collect()
}

fn padded(data: &[u8], len: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    data.resize(len, 0);
    data
}

#[test]
fn each_side_learns_what_the_other_offered() {
    for transport in [Rc, Uc, Xrc] {
        let mut net = Network::pair(transport, 0);
        let request = Offer {
            responder_resources: 4,
            initiator_depth: 9,
            flow_control: true,
            retry_count: 5,
            rnr_retry_count: 6,
            srq: true,
            ece: Ece { vendor_id: 0x12_3456, options: 7 },
            private_data: vec![1; 56],
            ..offer(100)
        };
        let client = net.connect(transport, &request);
        let [(server, Event::Request { id: Requested { path, .. }, offer: seen })] =
            &net.events_with_ids(SERVER)[..]
        else {
            panic!()
        };
        assert_eq!(*seen, Offer { responder_resources: 9, initiator_depth: 4, ..request.clone() });
        assert_eq!((path.local.port(), path.remote), (PORT, super::path(CLIENT, SERVER).local));

        let reply = Offer {
            qpn: Qpn::new(200),
            responder_resources: 8,
            initiator_depth: 3,
            rnr_retry_count: 2,
            ..request
        };
        net.hosts[SERVER].accept(net.now, *server, &reply).unwrap();
        let private_data = padded(&reply.private_data, 196);
        let seen =
            Offer { responder_resources: 3, initiator_depth: 8, retry_count: 0, private_data, ..reply };
        assert_eq!(net.events(CLIENT), [Event::Accepted(seen)]);

        let (ours, theirs) =
            (net.hosts[CLIENT].terms(client).unwrap().1, net.hosts[SERVER].terms(*server).unwrap().1);
        assert_eq!((ours.send_psn, ours.receive_psn), (theirs.receive_psn, theirs.send_psn));
        let counts =
            |it: Terms| [it.responder_resources, it.initiator_depth, it.retry_count, it.rnr_retry_count];
        assert_eq!((counts(ours), counts(theirs)), ([3, 8, 5, 2], [8, 3, 5, 6]));
    }
}

#[test]
fn the_drep_waits_for_the_program_and_time_wait_follows() {
    let mut net = Network::pair(Rc, 0);
    let (client, server) = net.established(10);
    net.hosts[CLIENT].disconnect(net.now, client);
    net.run(3);
    assert_eq!((net.events(SERVER), net.events(CLIENT)), (vec![DISCONNECTED], vec![]));
    net.hosts[SERVER].disconnect(net.now, server);
    assert_eq!(net.events(CLIENT), [DISCONNECTED]);
    net.run(2);
    assert_eq!([net.events(SERVER), net.events(CLIENT)], [[Event::TimeWaitExit], [Event::TimeWaitExit]]);
}

#[test]
fn crossing_dreqs_disconnect_each_side_once() {
    let mut net = Network::pair(Rc, 0);
    let (client, server) = net.established(10);
    net.hosts[CLIENT].disconnect(net.now, client);
    net.hosts[SERVER].disconnect(net.now, server);
    assert_eq!([net.events(SERVER), net.events(CLIENT)], [[DISCONNECTED], [DISCONNECTED]]);
}

#[test]
fn a_request_that_no_listener_wants_is_rejected_promptly_and_forgotten() {
    let service = Service::new(PortSpace::Tcp, PORT);
    for (scope, transport, reason) in [
        (Scope::AnyV6, Rc, Reason::INVALID_SERVICE_ID),
        (Scope::Address(address(9)), Rc, Reason::INVALID_SERVICE_ID),
        (Scope::AnyV4, Uc, Reason::INVALID_TRANSPORT),
    ] {
        let mut net = Network::new(2, 1);
        net.hosts[SERVER].listen(LISTENER, service, scope, transport, 0);
        net.connect(Rc, &offer(10));
        net.run_with(PROMPTLY, Network::settle);
        assert_eq!(reasons(net.events(CLIENT)), [reason]);
        assert!(net.hosts[SERVER].table.by_id.is_empty());
    }
}

#[test]
fn a_listener_that_starts_a_moment_late_still_gets_the_request() {
    for transport in [Rc, Ud] {
        let mut net = Network::new(2, 1);
        net.connect(transport, &offer(10));
        net.run_with(Duration::from_millis(200), Network::settle);
        net.listen(SERVER, transport, 0);
        net.run_with(Duration::from_millis(60), Network::settle);
        assert!(matches!(net.events(SERVER)[..], [Event::Request { .. }]));
        assert_eq!(net.events(CLIENT), []);
    }
}

#[test]
fn a_lost_reject_is_repeated_with_its_private_data() {
    let mut net = Network::pair(Rc, 0);
    let (_, server) = net.requested(Rc, 10);
    net.hosts[SERVER].reject(net.now, server, Reason::CONSUMER, b"busy").unwrap();
    net.intercept();
    net.run(1);
    assert_eq!(
        net.events(CLIENT),
        [Event::Rejected { reason: Reason::CONSUMER, private_data: padded(b"busy", 148) }]
    );
    assert_eq!(net.events(SERVER), []);
}

#[test]
fn silence_ends_in_a_timeout_after_69_seconds() {
    let mut net = Network::pair(Rc, 0);
    let (connected, _) = net.established(10);
    net.hosts[CLIENT].disconnect(net.now, connected);
    net.run_cut_off(3);
    net.connect(Rc, &offer(20));
    net.run_cut_off(65);
    assert_eq!(net.events(CLIENT), []);
    net.run_cut_off(4);
    assert_eq!(
        net.events(CLIENT),
        [Event::Disconnected { timed_out: true }, Event::TimeWaitExit, Event::Unreachable]
    );
}

#[test]
fn mras_let_either_program_take_minutes() {
    let mut net = Network::pair(Rc, 0);
    let (client, server) = net.requested(Rc, 10);
    net.run(600);
    net.hosts[SERVER].accept(net.now, server, &offer(11)).unwrap();
    net.run(600);
    net.hosts[CLIENT].confirm(net.now, client).unwrap();
    assert_eq!(net.events(SERVER), [Event::Established]);
}

#[test]
fn mras_do_not_hold_a_request_for_ever() {
    let mut net = Network::pair(Rc, 0);
    net.requested(Rc, 10);
    net.run(1200);
    assert_eq!(net.events(CLIENT), [Event::Unreachable]);
    assert_eq!(reasons(net.events(SERVER)), [Reason::TIMEOUT]);
}

#[test]
fn a_repeat_or_data_or_a_dreq_makes_up_for_a_lost_rtu() {
    let mends: [fn(&mut Network, CommId, CommId); 3] = [
        |net, _, _| net.run(1),
        |net, _, server| net.hosts[SERVER].establish(net.now, server).unwrap(),
        |net, client, _| net.hosts[CLIENT].disconnect(net.now, client),
    ];
    for mend in mends {
        let mut net = Network::pair(Rc, 0);
        let (client, server) = net.replied(10);
        net.hosts[CLIENT].confirm(net.now, client).unwrap();
        net.intercept();
        mend(&mut net, client, server);
        assert_eq!(net.events(SERVER).first(), Some(&Event::Established));
    }
}

#[test]
fn releasing_tells_the_peer_in_every_state() {
    let mut net = Network::pair(Rc, 0);
    let (client, _) = net.requested(Rc, 10);
    net.hosts[CLIENT].release(net.now, client);
    assert_eq!(reasons(net.events(SERVER)), [Reason::TIMEOUT]);
    let (_, server) = net.requested(Rc, 20);
    net.hosts[SERVER].release(net.now, server);
    assert_eq!(reasons(net.events(CLIENT)), [Reason::CONSUMER]);
    let (client, _) = net.replied(30);
    net.hosts[CLIENT].release(net.now, client);
    assert_eq!(reasons(net.events(SERVER)), [Reason::CONSUMER]);
    let (_, server) = net.established(40);
    net.hosts[SERVER].release(net.now, server);
    net.intercept();
    net.run(1);
    assert_eq!((net.events(CLIENT), net.events(SERVER)), (vec![DISCONNECTED], vec![]));
}

#[test]
fn a_dead_peer_ends_its_connections_and_no_others() {
    let mut net = Network::pair(Rc, 0);
    let (_, orphan) = net.established(10);
    net.hosts[CLIENT] = Manager::new(1, Mtu::Mtu4096, steering(5), 99);
    net.established(20);
    net.hosts[SERVER].peer_died(net.now, |ip| ip == address(7), steering(5).start);
    net.hosts[SERVER].peer_died(net.now, |ip| ip == address(CLIENT), steering(CLIENT).start);
    assert_eq!(net.events_with_ids(SERVER), [(orphan, DISCONNECTED)]);
}

#[test]
fn a_qp_offered_twice_ends_its_stale_connection_and_gets_a_new_one() {
    let mut net = Network::pair(Rc, 0);
    let (_, stale) = net.established(10);
    net.hosts[CLIENT] = Manager::new(1, Mtu::Mtu4096, steering(CLIENT), 99);
    net.connect(Rc, &offer(10));
    let [(_, Event::Request { .. }), ended] = &net.events_with_ids(SERVER)[..] else { panic!() };
    assert_eq!((ended, net.events(CLIENT)), (&(stale, DISCONNECTED), vec![]));
}

#[test]
fn both_qps_can_connect_again_while_a_program_has_yet_to_disconnect() {
    let mut net = Network::pair(Rc, 0);
    let (client, _) = net.established(10);
    net.hosts[CLIENT].release(net.now, client);
    assert_eq!(net.events(SERVER), [DISCONNECTED]);
    net.established(10);
}

#[test]
fn an_id_that_the_server_still_remembers_makes_a_new_connection() {
    let mut net = Network::pair(Rc, 0);
    let (client, server) = net.established(10);
    net.hosts[CLIENT].disconnect(net.now, client);
    net.hosts[SERVER].disconnect(net.now, server);
    assert_eq!(net.events(SERVER), [DISCONNECTED]);
    net.hosts[CLIENT] = Network::new(1, 1).hosts.remove(CLIENT);
    assert_eq!(net.established(20).0, client);
}

#[test]
fn a_rejection_that_no_peer_sent_has_private_data_of_full_length() {
    let mut net = Network::new(2, 1);
    let ids = [Rc, Ud].map(|transport| net.connect(transport, &offer(10)));
    net.intercept();
    ids.into_iter().for_each(|id| net.hosts[CLIENT].port_unreachable(net.now, id));
    let rejected = Event::Rejected { reason: Reason::INVALID_SERVICE_ID, private_data: vec![0; 148] };
    assert_eq!(net.events(CLIENT), [rejected, Event::Unresolved { status: 1, private_data: vec![0; 136] }]);
}

#[test]
fn a_late_copy_of_a_request_makes_no_second_connection() {
    let mut net = Network::pair(Rc, 0);
    let client = net.connect(Rc, &offer(10));
    let req = net.intercept().pop_front().unwrap();
    net.deliver(&req);
    let (server, _) = net.events_with_ids(SERVER).remove(0);
    net.hosts[SERVER].accept(net.now, server, &offer(11)).unwrap();
    net.settle();
    net.hosts[CLIENT].confirm(net.now, client).unwrap();
    net.deliver(&req);
    net.hosts[CLIENT].release(net.now, client);
    assert_eq!(net.events(SERVER), [Event::Established, DISCONNECTED]);
    net.hosts[SERVER].release(net.now, server);
    net.deliver(&req);
    assert_eq!(net.events(SERVER), []);
}

#[test]
fn only_the_peers_address_can_end_a_connection() {
    let mut net = Network::new(3, 1);
    net.listen(SERVER, Rc, 0);
    let (client, _) = net.established(10);
    net.hosts[CLIENT].disconnect(net.now, client);
    let dreq = net.intercept().pop_front().unwrap();
    net.deliver(&Transmit { local: address(2), ..dreq });
    assert_eq!(net.events(SERVER), []);
}

#[test]
fn the_path_mtu_comes_down_to_what_the_listeners_link_carries() {
    let mut net = Network::pair(Rc, 0);
    net.hosts[SERVER].set_mtu(Mtu::Mtu1024);
    let (client, server) = net.established(10);
    let mtus =
        [(CLIENT, client), (SERVER, server)].map(|(host, id)| net.hosts[host].terms(id).unwrap().0.mtu);
    assert_eq!(mtus, [Mtu::Mtu1024; 2]);
}

#[test]
fn requests_past_the_backlog_wait_for_room() {
    let mut net = Network::pair(Rc, 2);
    (0..3).for_each(|qpn| _ = net.connect(Rc, &offer(qpn)));
    net.run(5);
    let requests = net.events_with_ids(SERVER);
    assert_eq!((requests.len(), net.events(CLIENT)), (2, vec![]));
    net.hosts[SERVER].take_request(requests[0].0);
    net.run(5);
    assert_eq!(net.events(SERVER).len(), 1);
}

#[test]
fn a_flood_of_requests_stops_at_the_limit_and_spares_other_connections() {
    let mut net = Network::pair(Rc, 0);
    let (client, _) = net.established(1 << 20);
    let mut admitted = 0;
    for qpn in 0..MAX_HALF_OPEN as u32 + 100 {
        net.connect(Rc, &offer(qpn));
        net.advance_to(net.now + Duration::from_micros(200));
        for transmit in net.intercept().iter().filter(|transmit| transmit.remote == address(SERVER)) {
            net.deliver(transmit);
        }
        while let Some((id, _)) = net.hosts[SERVER].poll_event() {
            net.hosts[SERVER].take_request(id);
            admitted += 1;
        }
    }
    assert_eq!(admitted, MAX_HALF_OPEN);
    net.hosts[CLIENT].disconnect(net.now, client);
    net.run(1);
    assert_eq!(net.events(SERVER), [DISCONNECTED]);
}

#[test]
fn a_burst_leaves_a_window_at_a_time() {
    let mut net = Network::pair(Rc, 0);
    let ids: Vec<_> = (0..1000).map(|qpn| net.connect(Rc, &offer(qpn))).collect();
    assert!(ids.iter().all(|id| steering(CLIENT).contains(&id.steering().get())));
    let first = net.intercept();
    assert_eq!(first.len(), WINDOW);
    first.iter().for_each(|transmit| net.deliver(transmit));
    net.run_with(Duration::from_millis(200), Network::settle);
    assert_eq!(net.events(SERVER).len(), 1000);
}

#[test]
fn sidr_gives_the_qp_number_and_qkey_even_if_the_reply_is_lost() {
    let mut net = Network::pair(Ud, 0);
    let (_, server) = net.requested(Ud, 0);
    let reply = Offer { qkey: 0x0123_4567, private_data: vec![3; 136], ..offer(77) };
    net.hosts[SERVER].accept(net.now, server, &reply).unwrap();
    net.intercept();
    net.run(1);
    assert_eq!((net.events(CLIENT), net.events(SERVER)), (vec![Event::Resolved(reply)], vec![]));
}

#[test]
fn a_refused_sidr_request_says_why() {
    let mut net = Network::pair(Ud, 0);
    let (_, server) = net.requested(Ud, 0);
    net.hosts[SERVER].reject(net.now, server, Reason::CONSUMER, b"no").unwrap();
    assert_eq!(net.events(CLIENT), [Event::Unresolved { status: 2, private_data: padded(b"no", 136) }]);
    net.hosts[SERVER].stop_listening(LISTENER, Service::new(PortSpace::Tcp, PORT));
    net.connect(Ud, &offer(0));
    net.run_with(PROMPTLY, Network::settle);
    assert_eq!(net.events(CLIENT), [Event::Unresolved { status: 1, private_data: vec![0; 136] }]);
}

#[test]
fn too_much_private_data_is_refused_and_changes_nothing() {
    let mut net = Network::pair(Rc, 0);
    let long = Offer { private_data: vec![0; 197], ..offer(11) };
    for (transport, most) in [(Rc, 56), (Ud, 180)] {
        let refused =
            net.hosts[CLIENT].connect(net.now, PortSpace::Tcp, transport, path(CLIENT, SERVER), &long);
        assert_eq!(refused, Err(Error::PrivateDataTooLong(most)));
    }
    net.assert_nothing_is_left("after refused calls");
    let (_, id) = net.requested(Rc, 10);
    let (now, server) = (net.now, &mut net.hosts[SERVER]);
    assert_eq!(server.accept(now, id, &long), Err(Error::PrivateDataTooLong(196)));
    assert_eq!(server.reject(now, id, Reason::CONSUMER, &[0; 149]), Err(Error::PrivateDataTooLong(148)));
    assert_eq!(server.accept(now, id, &offer(11)), Ok(()));
}
