//! Malformed and stray packets at a live device, beside a healthy connection.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use fastrand::Rng;
use rxe_core::wire::{Body, Envelope, Header, Position, Service, icrc};
use rxe_core::{Qpn, Route};

use crate::allocator::bytes_in_use;
use crate::isolation::isolated;
use crate::shared::fixture::*;
use crate::shared::forge::{Forger, mangle, packet};

/// Another loopback address, so not the healthy connection's peer.
const STRANGER: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));
const UDP_PORT: u16 = 4791;
/// Packets per burst: few enough that the device's socket holds them all.
const BURST: u64 = 20;
const GUARD: usize = 4096;
const OPEN: usize = 2048;

#[test]
fn two_hundred_thousand_bad_packets_do_no_harm() {
    isolated(|| flood(200_000));
}

#[test]
#[ignore = "takes minutes; scripts/soak-sim runs it"]
fn ten_million_bad_packets_do_no_harm() {
    isolated(|| flood(10_000_000));
}

fn flood(packets: u64) {
    let (net, a, b) = pair(RC);
    // The victim is connected to the stranger, who knows its key, and fails again and again.
    let victim = End::new(&net, 1, Setup { mtu: Mtu::Mtu256, ..RC });
    let guarded = urxe::verbs::Buffer::new(OPEN + 2 * GUARD).unwrap();
    let open = victim.host.pd.register(&guarded.slice(GUARD, OPEN).unwrap(), ALL_RIGHTS).unwrap();
    let (rng, qpn, keys, addr) = (Rng::with_seed(1), victim.qp.qpn(), vec![open.rkey()], open.remote(0).addr);
    let forger = Forger { rng, service: Service::Rc, qpn, keys, addr, len: OPEN as u32, mtu: 256 };
    let socket = UdpSocket::bind((STRANGER, 0)).unwrap();
    let mut stranger = Stranger { socket, forger, victim: qpn, healthy: b.qp.qpn(), to: b.host.ip };

    let mut in_use = Vec::with_capacity(10);
    for round in 0..packets / BURST {
        if victim.state() != QpState::Rts {
            victim.move_to(QpState::Reset);
            // A packet of the last burst may still come, by a socket of its own, and fail the QP on its way up.
            let is_connected =
                victim.setup.steps(STRANGER, Qpn::new(9)).iter().all(|step| victim.qp.modify(step).is_ok());
            assert!(is_connected || victim.state() == QpState::Error);
        }
        drop((drain(&victim.recv_cq), victim.events()));
        while victim.qp.post_recv(RecvWr { wr_id: 0, sges: &[open.sge(0, 600)] }).is_ok()
            && victim.state() == QpState::Rts
        {}
        let expected = [&victim, &b].map(|end| end.qp.query().unwrap().rq_psn);
        (0..BURST).for_each(|_| stranger.send(expected));

        a.memory.write(0, &noise(round, 1500));
        assert_eq!(a.perform_with(&b, b.write_at(0), 1500), Success);
        assert_eq!(b.memory.read(0, 1500), noise(round, 1500));
        if round % (packets / BURST / 10) == 0 {
            in_use.push(bytes_in_use());
        }
    }

    let mut bytes = [0; OPEN + 2 * GUARD];
    guarded.read(0, &mut bytes).unwrap();
    assert!(
        bytes[..GUARD].iter().chain(&bytes[GUARD + OPEN..]).all(|&byte| byte == 0),
        "a guard byte has changed"
    );
    assert!(bytes.contains(&0x55), "no packet got as far as the victim's memory");
    // A leak shows in every tenth of the run. A lane's buffers, made when it first needs them, show in one.
    let mut steps: Vec<_> = in_use.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
    steps.sort_unstable();
    let growth = 10 * steps[steps.len() / 2];
    assert!(growth < 64 << 10, "{growth} more bytes are in use");
    let counters = [&a, &b].map(|end| end.host.context.counters().unwrap());
    let refused: u64 = counters.iter().map(|counters| counters.stray_pkts + counters.icrc_errors).sum();
    eprintln!("of {packets} packets {refused} were refused, and memory grew by {growth} bytes");
    assert!(refused > packets / 2, "the packets did not reach the device");
}

struct Stranger {
    socket: UdpSocket,
    forger: Forger,
    victim: Qpn,
    healthy: Qpn,
    to: IpAddr,
}

impl Stranger {
    /// `expected` are the PSNs that the victim and the healthy QP wait for.
    fn send(&mut self, expected: [Psn; 2]) {
        let (choice, wild) = (self.forger.rng.u8(..10), self.forger.rng.u32(..));
        let (qpn, psn) = match choice {
            0 => (Qpn::new(wild), expected[0]),
            1 => (self.healthy, expected[1]),
            _ => (self.victim, expected[0]),
        };
        self.forger.qpn = qpn;
        let mut bytes = match choice {
            2 => self.management_datagram(),
            3 => noise(wild.into(), wild as usize % 200),
            _ => self.forger.forge(psn, psn),
        };
        if !matches!(choice, 3 | 4) {
            let (route, source_port) =
                (Route::new(STRANGER, self.to), self.socket.local_addr().unwrap().port());
            icrc::seal(&Envelope { route, source_port, destination_port: UDP_PORT }, 0, &mut bytes);
        }
        self.socket.send_to(&bytes, (self.to, UDP_PORT)).unwrap();
    }

    /// Returns random bytes behind a valid connection manager header.
    fn management_datagram(&mut self) -> Vec<u8> {
        let rng = &mut self.forger.rng;
        let mut mad = noise(rng.u64(..), 256);
        mad[..4].copy_from_slice(&[1, 7, 2, 3]);
        mad[16..18].copy_from_slice(&[0, rng.u8(0x10..0x1b)]);
        mangle(&mut mad, 256, rng);
        let service = Service::Ud { qkey: 0x8001_0000, source_qp: Qpn::GSI };
        packet(&Header::new(service, Qpn::GSI, Psn::new(0), Body::Send(Position::Only, Extra::None)), &mad)
    }
}
