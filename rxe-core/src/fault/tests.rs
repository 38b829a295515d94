use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use super::Direction::{In, Out};
use super::*;
use crate::wire::{Aeth, Body, Envelope, Header, Position, Service, Syndrome, icrc};
use crate::{EventKind, Extra, Instant, Psn, QpChange, Qpn, Route};

const SEND: Body = Body::Send(Position::Only, Extra::None);
const ACK: Body = Body::Ack(Aeth::new(Syndrome::Ack, 0));

/// One QP that talks to itself.
struct Rig {
    injector: Injector,
    qpn: Qpn,
    first: Psn,
    now: Instant,
}

impl Rig {
    fn new(spec: &str) -> Self {
        Self::with(spec, 1, 0x1234, 0)
    }

    fn with(spec: &str, seed: u64, qpn: u32, first: u32) -> Self {
        let (mut injector, qpn, first) = (Injector::new(seed), Qpn::new(qpn), Psn::new(first));
        injector.qp_created(qpn);
        injector.qp_changed(qpn, &QpChange::default().sq_psn(first).rq_psn(first));
        injector.set(&spec.parse().unwrap(), Instant::default());
        Self { injector, qpn, first, now: Instant::default() }
    }

    fn parcel(&self, body: Body, position: u32, len: usize) -> Parcel {
        let address = IpAddr::from([192, 0, 2, 1]);
        let envelope = Envelope { route: Route::new(address, address), source_port: 1, destination_port: 2 };
        let mut headers = [0; Header::MOST_BYTES];
        let end = Header::new(Service::Rc, self.qpn, self.first + position, body).write(len, &mut headers);
        let mut bytes = [&headers[..end], &vec![0; len + icrc::ICRC_LEN]].concat();
        icrc::seal(&envelope, 0, &mut bytes);
        Parcel::new(envelope, 0, self.qpn, bytes)
    }

    /// Passes packets through the injector, and returns the positions of those that come out.
    fn pass(&mut self, direction: Direction, body: Body, positions: Range<u32>) -> Vec<u32> {
        let (mut passed, mut behind) = (Vec::new(), Vec::new());
        for position in positions {
            let parcel = self.parcel(body, position, 0);
            if self.injector.admit(direction, &parcel.borrowed(), self.now, &mut behind) {
                passed.push(parcel);
            }
            passed.append(&mut behind);
        }
        (passed.into_iter().chain(std::iter::from_fn(|| self.injector.release(direction, self.now))))
            .map(|parcel| Header::parse(&parcel.bytes).unwrap().0.psn.since(self.first) as u32)
            .collect()
    }

    fn send(&mut self, positions: Range<u32>) -> Vec<u32> {
        self.pass(Out, SEND, positions)
    }

    fn at(&mut self, millis: u64) -> &mut Self {
        self.now = Instant::default() + Duration::from_millis(millis);
        self
    }

    fn actions(&mut self) -> Vec<FaultAction> {
        std::iter::from_fn(|| self.injector.next_action(self.now)).collect()
    }
}

#[test]
fn each_fault_comes_at_its_rate() {
    let mut rig = Rig::new("loss=1%, duplicate=2%, reorder=3%, corrupt=4%");
    (0..100).for_each(|round| drop(rig.send(round * 1000..(round + 1) * 1000)));
    let Injected { dropped, duplicated, reordered, corrupted, .. } = rig.injector.injected();
    for (count, expected) in [(dropped, 1000), (duplicated, 1980), (reordered, 2970), (corrupted, 3960)] {
        assert!(count.abs_diff(expected) < expected / 10, "{count} is far from {expected}");
    }
    assert_eq!(Rig::new("loss=100%").send(0..1000), []);
    assert_eq!(Rig::new("loss=0%").send(0..1000).len(), 1000);
}

#[test]
fn the_seed_alone_decides_whatever_the_qp_number_and_first_psn() {
    let run = |seed, qpn, first| Rig::with("loss=9%,duplicate=9%,reorder=9%", seed, qpn, first).send(0..500);
    assert_eq!(run(7, 0x1234, 0), run(7, 0xabcdef, 0xff_ff00));
    assert_ne!(run(7, 0x1234, 0), run(8, 0x1234, 0));
}

#[test]
fn resends_and_other_traffic_leave_the_fate_of_new_packets_alone() {
    let (mut calm, mut busy) = (Rig::new("loss=20%,direction=both"), Rig::new("loss=20%,direction=both"));
    assert_eq!(calm.send(0..100), busy.send(0..100));
    busy.send(37..100);
    busy.pass(Out, ACK, 0..150);
    busy.pass(In, SEND, 0..150);
    assert_eq!(calm.send(100..200), busy.send(100..200));
}

#[test]
fn adding_a_fault_leaves_the_losses_alone() {
    let mut mixed = Rig::new("loss=20%,duplicate=20%,corrupt=20%").send(0..200);
    mixed.dedup();
    assert_eq!(mixed, Rig::new("loss=20%").send(0..200));
}

#[test]
fn a_resend_gets_a_chance_of_its_own() {
    let mut rig = Rig::new("loss=50%");
    let passed = (0..1000).flat_map(|_| rig.send(0..1)).count();
    assert!((400..600).contains(&passed), "{passed}");
}

#[test]
fn corruption_never_passes_the_icrc_under_any_identification() {
    let rig = Rig::new("");
    let assert_caught = |intact: &Parcel, bit: usize| {
        let mut parcel = Parcel { damage: Some(bit as u32), ..intact.clone() };
        assert_eq!(icrc::check(&intact.envelope, 0, parcel.finish(1, bit as u16 % 64)), None);
    };
    for len in [0, 4, 256, 1024, 4096] {
        let intact = rig.parcel(SEND, 0, len);
        (0..(len + icrc::ICRC_LEN) * 8).for_each(|bit| assert_caught(&intact, bit));
    }

    // The first bit whose flip alone looks like another identification.
    let (intact, bit) = (rig.parcel(SEND, 0, 32 << 10), 213_862);
    let mut flipped = intact.bytes.clone();
    flipped[12 + bit / 8] ^= 1 << (bit % 8);
    assert!(icrc::check(&intact.envelope, 0, &flipped).is_some());
    assert_caught(&intact, bit);
}

#[test]
fn a_packet_is_sealed_for_the_identification_that_it_leaves_with() {
    let mut parcel = Rig::new("").parcel(SEND, 0, 64);
    assert_eq!(icrc::check(&parcel.envelope.clone(), 0, parcel.finish(1, 9)), Some(9));
}

#[test]
fn a_reordered_packet_follows_the_next_or_leaves_alone_soon() {
    let mut rig = Rig::new("reorder=100%");
    assert_eq!(rig.send(0..5), [1, 0, 3, 2]);
    assert_eq!(rig.at(2).send(5..5), [4]);
    assert_eq!(rig.injector.deadline(), Instant::NEVER);
}

#[test]
fn a_delay_keeps_the_order_and_a_range_of_delays_does_not() {
    let mut rig = Rig::new("delay=5ms");
    assert_eq!((rig.send(0..3), rig.at(4).send(3..4)), (vec![], vec![]));
    assert_eq!(rig.injector.deadline(), rig.at(5).now);
    assert_eq!(rig.send(4..4), [0, 1, 2]);

    let mut rig = Rig::new("delay=1ms-5ms");
    assert_eq!(rig.send(0..50), []);
    let late = rig.at(5).send(0..0);
    assert!(late.len() == 50 && !late.is_sorted());
}

#[test]
fn what_is_held_back_is_bounded() {
    let mut rig = Rig::new("delay=1s");
    rig.send(0..70_000);
    assert_eq!(rig.at(1000).send(0..0).len(), 65_536);
}

#[test]
fn a_drop_counts_only_its_kind_and_no_resends() {
    let mut rig = Rig::new("drop=send:3-4, drop=ack:2");
    assert_eq!((rig.send(0..2), rig.send(0..2)), (vec![0, 1], vec![0, 1]));
    assert_eq!(rig.pass(Out, ACK, 0..3), [0, 2]);
    assert_eq!((rig.send(2..5), rig.send(2..5)), (vec![4], vec![2, 3, 4]));
}

#[test]
fn faults_act_in_the_chosen_direction() {
    for (direction, expected) in [("out", (0, 1)), ("in", (1, 0)), ("both", (0, 0))] {
        let mut rig = Rig::new(&format!("loss=100%,direction={direction}"));
        assert_eq!((rig.send(0..1).len(), rig.pass(In, SEND, 0..1).len()), expected);
    }
}

#[test]
fn a_cut_stops_both_ways_from_its_packet_until_its_end() {
    let mut rig = Rig::new("cut=10ms@2packets, cut=10ms@5ms, event=gid-change@30ms");
    assert_eq!((rig.send(0..4), rig.pass(In, SEND, 0..1)), (vec![0, 1], vec![]));
    assert_eq!(rig.actions(), [FaultAction::LinkDown]);
    assert_eq!((rig.at(14).send(2..4), rig.actions()), (vec![], vec![]));
    assert_eq!(rig.at(15).send(2..4), [2, 3]);
    assert_eq!(rig.at(30).actions(), [FaultAction::LinkUp, FaultAction::Event(EventKind::GidChange)]);
}

#[test]
fn new_faults_end_a_cut() {
    let mut rig = Rig::new("cut=100s");
    assert_eq!(rig.actions(), [FaultAction::LinkDown]);
    rig.injector.set(&Faults::default(), rig.now);
    assert_eq!((rig.actions(), rig.send(0..1)), (vec![FaultAction::LinkUp], vec![0]));
}

#[test]
fn only_the_chosen_qp_fails_and_only_at_its_request() {
    let (mut rig, second) = (Rig::new("fail-qp=2:1"), Qpn::new(77));
    rig.injector.qp_created(second);
    assert_eq!([rig.qpn; 3].map(|qpn| rig.injector.posted(qpn)), [false; 3]);
    assert_eq!([second; 3].map(|qpn| rig.injector.posted(qpn)), [false, true, false]);
}

#[test]
fn packets_that_go_in_runs_meet_the_same_fates() {
    let spec = "loss=2%, duplicate=2%, reorder=2%";
    let (mut rig, mut passed, mut runs) = (Rig::new(spec), Vec::new(), 0);
    let mut positions = 0..2000;
    while let Some(position) = positions.next() {
        let first = Header::new(Service::Rc, rig.qpn, rig.first + position, SEND);
        match rig.injector.spared(rig.qpn, &first, 16.min(2000 - position), rig.now) {
            0 => passed.extend(rig.send(position..position + 1)),
            spared => {
                passed.push(position);
                passed.extend(positions.by_ref().take(spared as usize - 1));
                runs += 1;
            }
        }
    }
    assert!(runs > 100 && passed == Rig::new(spec).send(0..2000));
}

#[test]
fn a_device_passes_packets_again_from_the_moment_of_its_plugging() {
    let mut rig = Rig::new("plug@1ms, remove@10ms, event=gid-change@15ms, plug@20ms, remove@30ms");
    assert_eq!(
        (rig.at(9).send(0..1), rig.at(19).send(1..2), rig.at(20).send(2..3)),
        (vec![0], vec![], vec![2])
    );
    assert_eq!(rig.at(30).actions(), [FaultAction::Removal, FaultAction::Plugging, FaultAction::Removal]);
    rig.injector.set(&"plug@5ms".parse().unwrap(), rig.now);
    assert_eq!(
        (rig.send(3..4), rig.at(35).actions(), rig.send(4..5)),
        (vec![], vec![FaultAction::Plugging], vec![4])
    );
}
