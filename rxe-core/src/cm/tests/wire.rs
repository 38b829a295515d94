//! Fields sit at the offsets that the specification's tables give.

use super::*;

/// Checks bytes by their offset after the 24-byte MAD header.
#[track_caller]
fn assert_fields(mad: &Mad, attribute: u8, fields: &[(usize, &[u8])]) {
    assert_eq!((&mad[..4], &mad[16..18]), (&[1, 7, 2, 3][..], &[0, attribute][..]));
    for &(offset, bytes) in fields {
        assert_eq!(&mad[24 + offset..][..bytes.len()], bytes, "at offset {offset}");
    }
}

fn carry_one(net: &mut Network) -> Mad {
    let transmit = net.intercept().pop_front().unwrap();
    net.deliver(&transmit);
    transmit.mad
}

#[test]
fn a_connections_messages_follow_the_tables() {
    let mut net = Network::pair(Transport::Rc, 0);
    let offer = Offer {
        responder_resources: 4,
        initiator_depth: 9,
        flow_control: true,
        retry_count: 5,
        rnr_retry_count: 6,
        srq: true,
        private_data: b"hello".to_vec(),
        ..offer(0x0a_0b0c)
    };
    let client = net.connect(Transport::Rc, &offer);
    let req = carry_one(&mut net);
    let (server, _) = net.hosts[SERVER].poll_event().unwrap();
    let (client_id, server_id) = (client.0.to_be_bytes(), server.0.to_be_bytes());
    let terms = net.hosts[SERVER].terms(server).unwrap().1;
    let req_fields: &[(usize, &[u8])] = &[
        (0, &client_id),
        (8, &[0, 0, 0, 0, 0x01, 0x06, 0x1d, 0x2f]),
        (16, &1u64.to_be_bytes()),
        (32, &[0x0a, 0x0b, 0x0c, 4, 0, 0, 0, 9, 0, 0, 0, 0xa1]),
        (44, &(terms.send_psn.get() << 8 | 0xa5).to_be_bytes()),
        (48, &[0xff, 0xff, 0x56, 0xf8]),
        (66, &[0xff, 0xff, 10, 0, 0, 1]),
        (82, &[0xff, 0xff, 10, 0, 0, 2]),
        (93, &[64, 0, 17 << 3]),
        (140, &[0, 0x40, 0x9c, 0x40]),
        (154, &[0, 0, 10, 0, 0, 1]),
        (170, &[0, 0, 10, 0, 0, 2]),
        (176, b"hello\0"),
    ];
    assert_fields(&req, 0x10, req_fields);

    net.hosts[SERVER].handle_mad(net.now, address(SERVER), address(CLIENT), &req);
    assert_fields(&carry_one(&mut net), 0x11, &[(0, &server_id), (4, &client_id), (8, &[0, 24 << 3])]);

    net.hosts[SERVER].accept(net.now, server, &offer).unwrap();
    let rep = carry_one(&mut net);
    let psn = (terms.receive_psn.get() << 8).to_be_bytes();
    assert_fields(
        &rep,
        0x13,
        &[(12, &[0x0a, 0x0b, 0x0c]), (20, &psn), (24, &[4, 9, 1, 0xd0]), (35, b"\x02hello")],
    );
    assert_eq!(rep[8..16], req[8..16], "a reply has its request's transaction id");

    net.hosts[CLIENT].confirm(net.now, client).unwrap();
    assert_fields(&carry_one(&mut net), 0x14, &[(0, &client_id), (4, &server_id)]);
    net.hosts[SERVER].disconnect(net.now, server);
    let dreq = carry_one(&mut net);
    assert_fields(&dreq, 0x15, &[(0, &server_id), (4, &client_id), (8, &[0x0a, 0x0b, 0x0c])]);
    net.hosts[CLIENT].disconnect(net.now, client);
    let drep = carry_one(&mut net);
    assert_fields(&drep, 0x16, &[(0, &client_id), (4, &server_id)]);
    assert_eq!(drep[8..16], dreq[8..16]);
}

#[test]
fn a_request_given_up_is_rejected_with_the_senders_guid() {
    let mut net = Network::pair(Transport::Rc, 0);
    let (client, _) = net.requested(Transport::Rc, 10);
    net.hosts[CLIENT].reject(net.now, client, Reason::CONSUMER, b"bye").unwrap();
    let fields: &[(usize, &[u8])] =
        &[(4, &[0; 4]), (8, &[0x80, 8 << 1, 0, 4]), (12, &1u64.to_be_bytes()), (84, b"bye")];
    assert_fields(&carry_one(&mut net), 0x12, fields);
}

#[test]
fn a_mad_can_be_made_into_a_whole_packet() {
    use crate::wire::{Envelope, Header, icrc};
    let mut net = Network::pair(Transport::Rc, 0);
    net.connect(Transport::Rc, &offer(10));
    let transmit = net.intercept().pop_front().unwrap();
    let packet = transmit.packet(50_000, 4791);
    let (header, payload) = Header::parse(&packet).unwrap();
    assert_eq!((header.dest_qp, payload), (Qpn::GSI, &transmit.mad[..]));
    let route = crate::Route::new(transmit.local, transmit.remote);
    assert_eq!(
        icrc::check(&Envelope { route, source_port: 50_000, destination_port: 4791 }, 0, &packet),
        Some(0)
    );
}

#[test]
fn sidr_messages_follow_the_tables() {
    let mut net = Network::pair(Transport::Ud, 0);
    let offer = Offer { qkey: 0x0123_4567, private_data: b"hello".to_vec(), ..offer(0x0a_0b0c) };
    let id = net.connect(Transport::Ud, &offer).0.to_be_bytes();
    let service = [0, 0, 0, 0, 0x01, 0x06, 0x1d, 0x2f];
    assert_fields(
        &carry_one(&mut net),
        0x17,
        &[(0, &id), (4, &[0xff, 0xff]), (8, &service), (17, &[0x40]), (52, b"hello")],
    );
    let (server, _) = net.hosts[SERVER].poll_event().unwrap();
    net.hosts[SERVER].accept(net.now, server, &offer).unwrap();
    let fields: &[(usize, &[u8])] = &[
        (0, &id),
        (4, &[0]),
        (8, &[0x0a, 0x0b, 0x0c]),
        (12, &service),
        (20, &[1, 0x23, 0x45, 0x67]),
        (96, b"hello"),
    ];
    assert_fields(&carry_one(&mut net), 0x18, fields);
}
