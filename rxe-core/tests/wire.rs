//! Properties of the packet format and the ICRC.

use std::net::IpAddr;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use rxe_core::wire::{Body, Envelope, Header, Service, grh, icrc, route_of_grh};
use rxe_core::{Psn, Qpn, Route};

fn envelopes() -> impl Strategy<Value = Envelope> {
    let ipv4 = any::<[[u8; 4]; 2]>().prop_map(|ips| ips.map(IpAddr::from));
    let ipv6 = any::<[[u8; 16]; 2]>().prop_map(|ips| ips.map(IpAddr::from));
    (prop_oneof![ipv4, ipv6], any::<[u8; 2]>(), any::<u16>()).prop_map(
        |(ips, [traffic_class, hop_limit], port)| {
            let route =
                Route { source: ips[0], destination: ips[1], traffic_class, hop_limit, flow_label: 0 };
            Envelope { route, source_port: port, destination_port: 4791 }
        },
    )
}

/// Any header that the parser can return.
fn headers() -> impl Strategy<Value = Header> {
    let services = prop::sample::select(&[0x00, 0x00, 0x20, 0x60, 0x80, 0xa0][..]);
    (services, 0..32u8, any::<[u8; 64]>()).prop_filter_map("no packet", |(service, operation, mut bytes)| {
        (bytes[0], bytes[1], bytes[2], bytes[3]) = (service | operation, bytes[1] & 0xf0, 0xff, 0xff);
        Some(Header::parse(&bytes).ok()?.0)
    })
}

fn packet(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut headers = [0; Header::MOST_BYTES];
    let len = header.write(payload.len(), &mut headers);
    [&headers[..len], payload, &[0; 7][..4 + payload.len().wrapping_neg() % 4]].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_written_parses_back(header in headers(), payload in vec(any::<u8>(), 0..9)) {
        // A congestion notification's reserved bytes parse as its payload.
        let expected = if header.body == Body::Cnp { [&[0; 16], &payload[..]].concat() } else { payload.clone() };
        let packet = packet(&header, &payload);
        prop_assert_eq!(Header::parse(&packet), Ok((header, &expected[..])));
    }

    #[test]
    fn no_part_of_a_packet_panics_the_parser_or_passes_for_more(header in headers(), flags: u8) {
        let mut packet = packet(&header, &[]);
        packet[1] = flags & 0xf0;
        for len in 0..packet.len() {
            prop_assert!(header.body == Body::Cnp || Header::parse(&packet[..len]).is_err());
        }
    }

    #[test]
    fn any_bytes_are_parsed_or_refused(envelope in envelopes(), bytes in vec(any::<u8>(), 0..80)) {
        prop_assert!(Header::parse(&bytes).is_ok_and(|(_, payload)| payload.len() + 16 <= bytes.len())
            || Header::parse(&bytes).is_err_and(|reason| !reason.to_string().is_empty()));
        prop_assert!(bytes.len() >= 16 || icrc::check(&envelope, 0, &bytes).is_none());
    }

    #[test]
    fn the_icrc_solves_for_any_ipv4_identification(
        envelope in envelopes(), identification: u16, guess: u16, len in 16..9000usize, byte: u8,
    ) {
        let mut packet = vec![byte; len];
        icrc::seal(&envelope, identification, &mut packet);
        let found = if envelope.route.source.is_ipv4() { identification } else { guess };
        prop_assert_eq!(icrc::check(&envelope, guess, &packet), Some(found));
    }

    #[test]
    fn the_icrc_ignores_only_what_a_router_may_change(mut envelope in envelopes(), changes: [u8; 3]) {
        let mut packet = [7; 32];
        icrc::seal(&envelope, 0, &mut packet);
        [envelope.route.traffic_class, envelope.route.hop_limit, packet[4]] = changes;
        prop_assert_eq!(icrc::check(&envelope, 0, &packet), Some(0));
        envelope.source_port ^= 1;
        prop_assert_eq!(icrc::check(&envelope, 0, &packet), None);
    }

    #[test]
    fn a_grh_gives_its_route_back(envelope in envelopes(), identification: u16, len in 0..5000usize) {
        prop_assert_eq!(route_of_grh(&grh(&envelope.route, identification, len)), Some(envelope.route));
    }
}

/// On IPv4 the identification takes 16 of the 32 bits of check.
#[test]
fn no_flipped_bit_passes_for_another_identification() {
    let route = Route::new([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
    let (envelope, mut packet) = (Envelope { route, source_port: 1, destination_port: 4791 }, [0; 4200]);
    icrc::seal(&envelope, 0, &mut packet);
    let passes = |&bit: &usize| {
        let mut packet = packet;
        packet[bit / 8] ^= 1 << (bit % 8);
        bit / 8 != 4 && icrc::check(&envelope, 0, &packet).is_some()
    };
    assert_eq!(Vec::from_iter((0..8 * packet.len()).filter(passes)), []);
}

#[test]
fn a_congestion_notification_has_becn_set_and_migreq_clear() {
    let header = Header::new(Service::Rc, Qpn::new(0x12_3456), Psn::default(), Body::Cnp);
    assert_eq!(packet(&header, &[])[..12], [0x81, 0, 0xff, 0xff, 0x40, 0x12, 0x34, 0x56, 0, 0, 0, 0]);
}
