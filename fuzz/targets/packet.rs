//! Any bytes as a UDP payload: the transport headers, the ICRC, GRO batches and the GRH.

#![no_main]

use std::net::IpAddr;

use libfuzzer_sys::fuzz_target;
use rxe_core::Route;
use rxe_core::wire::{Body, Envelope, Header, Segments, grh, icrc, route_of_grh};
use urxe_route::{Addressee, GSI};

/// The BTH and the ICRC.
const SHORTEST: usize = 12 + icrc::ICRC_LEN;

fuzz_target!(|bytes: &[u8]| {
    headers_survive_a_round_trip(bytes);
    if let Some(grh) = bytes.first_chunk() {
        route_survives_a_round_trip(grh);
    }
    if let Some((&[high, low, choice], rest)) = bytes.split_first_chunk() {
        let number = u16::from_be_bytes([high, low]);
        icrc_shows_damage(rest, number, choice);
        runs_cover_a_batch(rest, usize::from(choice) + 1, number);
    }
});

fn headers_survive_a_round_trip(packet: &[u8]) {
    let addressee = Addressee::of(packet);
    let Ok((header, payload)) = Header::parse(packet) else { return };
    assert_eq!(Header::peek_dest_qp(packet), Some(header.dest_qp));
    if header.dest_qp.get() != GSI {
        assert_eq!(addressee, Addressee::Qp(header.dest_qp.get()), "steering and parsing disagree");
    }

    let mut headers = [0; Header::MOST_BYTES];
    let len = header.write(payload.len(), &mut headers);
    let mut written = [&headers[..len], payload].concat();
    written.resize(written.len().next_multiple_of(4) + icrc::ICRC_LEN, 0);
    let (again, payload_again) = Header::parse(&written).expect("a written packet parses");
    assert_eq!(again, header);
    // A CNP is written with 16 reserved bytes, which parse as payload.
    if header.body != Body::Cnp {
        assert_eq!((payload_again, written.len()), (payload, packet.len()));
    }
}

fn route_survives_a_round_trip(bytes: &[u8; 40]) {
    if let Some(route) = route_of_grh(bytes) {
        assert_eq!(route_of_grh(&grh(&route, 0, 64)), Some(route));
    }
}

fn icrc_shows_damage(packet: &[u8], identification: u16, choice: u8) {
    let is_ipv4 = choice & 1 == 0;
    let address = if is_ipv4 { IpAddr::from([192, 0, 2, 1]) } else { IpAddr::from([0x20; 16]) };
    let envelope =
        Envelope { route: Route::new(address, address), source_port: 49152, destination_port: 4791 };
    let mut packet = packet.to_vec();
    icrc::seal(&envelope, identification, &mut packet);
    if packet.len() < SHORTEST {
        return assert_eq!(icrc::check(&envelope, identification, &packet), None);
    }
    // Only IPv4 has an identification, which the check recovers from a wrong guess.
    assert_eq!(icrc::check(&envelope, 0, &packet), Some(if is_ipv4 { identification } else { 0 }));

    let at = usize::from(identification) % packet.len();
    packet[at] ^= 1 << (choice >> 5);
    // Switches may change the fifth byte of the BTH, so the ICRC leaves it out.
    assert_eq!(icrc::check(&envelope, identification, &packet) == Some(identification), at == 4);
}

fn runs_cover_a_batch(bytes: &[u8], size: usize, identification: u16) {
    let mut batch = Segments { bytes, size, identification };
    let packets: Vec<_> = batch.clone().collect();
    let mut from_runs = Vec::new();
    while let Some((qpn, run)) = batch.take_run() {
        assert!(
            run.clone().all(|(_, packet)| Header::peek_dest_qp(packet) == qpn && packet.len() == run.size)
        );
        from_runs.extend(run);
    }
    assert_eq!(from_runs, packets);
}
