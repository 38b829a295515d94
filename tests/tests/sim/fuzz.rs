//! Hostile packets that have a right ICRC and name a live QP. The memory itself panics on a stray access.

use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use rxe_core::cm::{self, CommId, Event, ListenerId, Manager, Offer, Path, PortSpace, Scope, Transport};
use rxe_core::wire::Service;
use rxe_core::{Atomic, Bind, Instant, Qpn, Target, WindowType};

use crate::network::Frame;
use crate::random::{for_seeds, offer};
use crate::rig::{IOVA, PD};
use crate::shared::fixture::*;
use crate::shared::forge::{Forger, mangle};

const GUARD: usize = 64;
const OPEN: usize = 2048;

#[test]
fn hostile_packets_touch_only_what_their_keys_open() {
    for_seeds(0..1500, |seed| {
        let net = Net::seeded(seed, 2, seed % 5 == 0);
        net.cut();
        let kinds =
            [QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcRecv, QpType::XrcSend, QpType::Rc];
        let setup =
            Setup { kind: kinds[seed as usize % 7], mtu: Mtu::Mtu256, memory: OPEN, cq_entries: 2, ..RC };
        let mut victim = End::new(&net, 1, setup);
        let (srq, number) = victim.host.xrc_srq(4, &victim.recv_cq);
        let (guarded, rkey) = guarded_window(&net);
        let read_only = victim.host.region(OPEN, Access::REMOTE_READ);
        let service = match setup.kind {
            QpType::Rc => Service::Rc,
            QpType::Uc => Service::Uc,
            QpType::Ud => Service::Ud { qkey: QKEY, source_qp: Qpn::new(9) },
            _ => Service::Xrc { srq: number },
        };
        let keys = vec![
            rkey,
            rkey,
            victim.memory.remote(0).rkey,
            read_only.remote(0).rkey,
            victim.host.fast_region().rkey(),
        ];
        let (rng, qpn) = (Rng::with_seed(seed), victim.qp.qpn());
        let mut forger =
            Forger { rng, service, qpn, keys, addr: IOVA + GUARD as u64, len: OPEN as u32, mtu: 256 };
        if setup.kind == QpType::XrcSend {
            victim.target = Target::Srq(1);
        }
        for _ in 0..20 {
            victim.connect(net.host(0).ip, Qpn::new(9));
            while srq.post(RecvWr { wr_id: 0, sges: &[victim.memory.sge(0, 600)] }).is_ok() {}
            attack(&victim, &mut forger);
            victim.move_to(QpState::Reset);
        }
        assert_eq!([guarded.read(0, GUARD), guarded.read(GUARD + OPEN, GUARD)], [[0; GUARD]; 2]);
        assert_eq!(read_only.read(0, OPEN), [0; OPEN]);
    });
}

/// A window with guard bytes of its own region on both sides.
fn guarded_window(net: &Net) -> (Region, rxe_core::Rkey) {
    let ((_a, b), region) = (pair_on(net, RC), net.host(1).region(OPEN + 2 * GUARD, ALL_RIGHTS));
    let rkey = b.host.adapter.keys().allocate_window(PD, WindowType::One);
    let bind =
        Bind { rkey, region: region.key, addr: IOVA + GUARD as u64, length: OPEN as u64, access: ALL_RIGHTS };
    assert_eq!(b.perform(Operation::Bind(bind), 0), Success);
    (region, rkey)
}

/// Sends forged packets until the QP fails. Its own requests must still complete once each, in order.
fn attack(victim: &End, forger: &mut Forger) {
    let operations =
        [SEND, victim.read_at(0), Operation::Atomic(victim.memory.remote(0), Atomic::FetchAdd(1))];
    let (mut sends, mut receives) = (0, 0);
    for _ in 0..forger.rng.u8(..5) {
        let operation = operations[forger.rng.usize(..3)].clone();
        sends += u64::from(victim.try_post(sends, operation, 512, SendFlags::SIGNALED).is_ok());
        receives += u64::from(victim.try_receive(receives).is_ok());
    }
    for _ in 0..30 {
        let attr = victim.qp.query().unwrap();
        if attr.state == QpState::Error {
            break;
        }
        for _ in 0..forger.rng.u8(1..4) {
            let packet = forger.forge(attr.rq_psn, victim.psn(0) + forger.rng.clone().u32(..3));
            victim.net.inject(Frame::sealed(victim.route_from_peer(), packet));
        }
        victim.net.run(Duration::from_micros(20));
    }
    victim.move_to(QpState::Error);
    let wr_ids = |cq| Vec::from_iter(drain(cq).iter().map(|&(wr_id, _)| wr_id));
    assert_eq!(wr_ids(&victim.send_cq), Vec::from_iter(0..sends));
    let received = wr_ids(&victim.recv_cq);
    assert!(victim.setup.kind == QpType::XrcRecv || received == Vec::from_iter(0..receives));
}

/// Two managers talk, and mangled copies of all that they say arrive beside the real thing.
#[test]
fn mangled_management_datagrams_leave_nothing_behind() {
    for_seeds(0..1000, |seed| {
        let (mut rng, mut now, mut ids) = (Rng::with_seed(seed), Instant::default(), Vec::new());
        let ips =
            if rng.bool() { ["192.0.2.1:1", "192.0.2.2:1"] } else { ["[2001:db8::1]:1", "[2001:db8::2]:1"] };
        let [client, server] = ips.map(|text| text.parse::<SocketAddr>().unwrap());
        let mut managers =
            [1, 2].map(|n| Manager::new(n.into(), Mtu::Mtu4096, n << 14..(n + 1) << 14, rng.u128(..)));
        let transport = [Transport::Rc, Transport::Uc, Transport::Xrc, Transport::Ud][rng.usize(..4)];
        managers[1].listen(ListenerId(1), cm::Service::new(PortSpace::Ib, 1), Scope::Any, transport, 4);
        for qpn in 2..12 {
            let (path, offer) = (Path::new(client, server, Mtu::Mtu1024), offer(Qpn::new(qpn)));
            ids.push((0, managers[0].connect(now, PortSpace::Ib, transport, path, &offer).unwrap()));
            for side in [0, 1].repeat(3) {
                while let Some(cm::Transmit { local, remote, mad, .. }) = managers[side].poll_transmit() {
                    for _ in 0..3 {
                        let mut bytes = mad.to_vec();
                        mangle(&mut bytes, [40, 256][rng.usize(..2)], &mut rng);
                        bytes.resize(256, 0);
                        managers[1 - side].handle_mad(now, remote, local, &bytes.try_into().unwrap());
                    }
                    managers[1 - side].handle_mad(now, remote, local, &mad);
                }
                while let Some((id, event)) = managers[1 - side].poll_event() {
                    ids.push((1 - side, id));
                    go_on(&mut managers[1 - side], now, id, &event, &offer);
                }
            }
        }
        ids.into_iter().for_each(|(side, id)| managers[side].release(now, id));
        for manager in &mut managers {
            for _ in 0..1000 {
                while manager.poll_transmit().is_some() {}
                while let Some((id, _)) = manager.poll_event() {
                    manager.release(now, id);
                }
                if manager.deadline() != Instant::NEVER {
                    now = now.max(manager.deadline());
                    manager.handle_timeout(now);
                }
            }
            assert_eq!(manager.deadline(), Instant::NEVER);
        }
    });
}

/// Reacts to `event` as a program would. A forged message may have got in first, so the call may be refused.
fn go_on(manager: &mut Manager, now: Instant, id: CommId, event: &Event, offer: &Offer) {
    match event {
        Event::Request { .. } => drop(manager.accept(now, id, offer)),
        Event::Accepted(_) => drop(manager.confirm(now, id)),
        _ => manager.disconnect(now, id),
    }
}
