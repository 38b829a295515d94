//! The completion contract, rule by rule.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rxe_core::wire::Body;

use crate::network::Faults;
use crate::shared::fixture::*;

const TINY: Setup = Setup { depth: 4, cq_entries: 1, ..RC };

/// One completion of `a` is in its CQ, and four wait behind it.
fn stalled() -> (Net, End, End) {
    let (net, a, b) = pair(TINY);
    for wr_id in 0..5 {
        a.post(wr_id, b.write_at(0), 8);
        net.settle();
    }
    (net, a, b)
}

#[test]
fn each_request_completes_once_and_in_order_whatever_the_link_does() {
    let (net, a, b) = pair(RC);
    net.set_faults(Faults { loss: 0.2, duplication: 0.2, reordering: 0.2, ..Faults::default() });
    (0..16).for_each(|wr_id| b.receive(wr_id));
    (0..16).for_each(|wr_id| a.send(wr_id, 3000));
    net.run(Duration::from_secs(30));
    assert_eq!([drain(&a.send_cq), drain(&b.recv_cq)], [all(0..16, Success), all(0..16, Success)]);
}

#[test]
fn an_unsignaled_request_completes_only_if_it_fails() {
    let (net, a, b) = pair(RC);
    a.try_post(1, b.write_at(0), 8, SendFlags::empty()).unwrap();
    a.try_post(2, b.write_at(1 << 16), 8, SendFlags::empty()).unwrap();
    a.try_post(3, b.write_at(0), 8, SendFlags::empty()).unwrap();
    net.settle();
    assert_eq!(drain(&a.send_cq), [(2, RemoteAccessError), (3, Flushed)]);
}

#[test]
fn a_full_cq_fills_the_send_queue_and_each_poll_frees_a_slot() {
    let (net, a, b) = stalled();
    assert_eq!(errno(a.try_send(5, 0)), libc::ENOMEM);
    assert_eq!(outcomes(&poll(&a.send_cq, 1)), [(0, Success)]);
    a.post(5, b.write_at(0), 8);
    net.settle();
    assert_eq!(errno(a.try_send(6, 0)), libc::ENOMEM);
    assert_eq!(drain(&a.send_cq), all(1..6, Success));
    assert_eq!(a.host.counters().cq_stalls, 5);
}

#[test]
fn a_full_cq_holds_up_the_remote_requester_by_rnr_naks() {
    let (net, a, b) = pair(TINY);
    for wr_id in 0..5 {
        b.receive(wr_id);
        assert_eq!(a.perform(SEND, 8), Success);
    }
    assert_eq!(errno(b.try_receive(5)), libc::ENOMEM);
    a.send(5, 8);
    net.run(Duration::from_secs(10));
    assert!(drain(&a.send_cq).is_empty() && a.host.counters().rcvd_rnr_err > 0);
    assert_eq!(drain(&b.recv_cq), all(0..5, Success));
    b.receive(5);
    assert_eq!(a.sent(1), [(5, Success)]);
}

#[test]
fn queues_that_wait_for_one_cq_are_served_in_turn() {
    let net = Net::new();
    let cq = net.host(0).cq(1);
    let [(busy, b), (quiet, d)] =
        [(); 2].map(|()| join(End::with(&net, 0, TINY, [&cq, &cq], None), End::new(&net, 1, TINY)));
    (0..4).for_each(|_| busy.post(0, b.write_at(0), 8));
    quiet.post(1, d.write_at(0), 8);
    let mut polled = (0..8).map(|_| {
        net.settle();
        let _ = busy.try_post(0, b.write_at(0), 8, SendFlags::SIGNALED);
        poll(&cq, 1)[0].wr_id
    });
    assert!(polled.any(|wr_id| wr_id == 1));
}

#[test]
fn a_stalled_device_has_no_deadline_to_spin_on() {
    let (net, a, _b) = stalled();
    net.run(Duration::from_secs(60));
    assert_eq!(a.host.adapter.deadline(), rxe_core::Instant::NEVER);
}

#[test]
fn posted_receives_are_filled_while_their_cq_is_full() {
    for setup in [RC, UC, UD] {
        let (net, a, b) = pair(Setup { cq_entries: 1, rnr_retry: 0, ..setup });
        (0..8).for_each(|wr_id| b.receive(wr_id));
        (0..8).for_each(|_| assert_eq!(a.perform(SEND, 8), Success));
        net.settle();
        net.cut();
        assert_eq!(drain(&b.recv_cq), all(0..8, Success));
    }
}

#[test]
fn an_end_with_a_full_send_cq_still_receives_and_serves() {
    let (_, a, b) = stalled();
    a.receive(9);
    assert_eq!([SEND, a.write_at(0), a.read_at(0)].map(|operation| b.perform(operation, 8)), [Success; 3]);
    assert_eq!(a.received(1), [(9, Success)]);
}

#[test]
fn a_waiting_completion_keeps_its_status_when_the_qp_fails() {
    let (_, a, _b) = stalled();
    a.move_to(QpState::Error);
    assert_eq!(drain(&a.send_cq), all(0..5, Success));
}

#[test]
fn enlarging_a_cq_lets_the_waiting_in_and_frees_their_slots() {
    let (_, a, b) = stalled();
    a.send_cq.resize(5).unwrap();
    (5..9).for_each(|wr_id| a.post(wr_id, b.write_at(0), 8));
    assert_eq!(a.sent(9), all(0..9, Success));
}

#[test]
fn shrinking_below_the_entries_held_is_refused_and_changes_nothing() {
    let (_, a, _b) = stalled();
    a.send_cq.resize(3).unwrap();
    assert_eq!([2, 0, (1 << 22) + 1].map(|entries| errno(a.send_cq.resize(entries))), [libc::EINVAL; 3]);
    assert_eq!((a.send_cq.core.capacity(), drain(&a.send_cq)), (3, all(0..5, Success)));
}

#[test]
fn an_armed_cq_raises_one_event_for_the_next_completion() {
    let (_, a, b) = pair(RC);
    a.perform(b.write_at(0), 8);
    a.send_cq.core.arm(false);
    assert_eq!(a.send_cq.wake_ups(), 0);
    (0..2).for_each(|_| _ = a.perform(b.write_at(0), 8));
    assert_eq!(a.send_cq.wake_ups(), 1);
}

#[test]
fn a_completion_that_was_waiting_raises_the_event() {
    let (_, a, _b) = stalled();
    a.send_cq.core.arm(false);
    poll(&a.send_cq, 1);
    a.send_cq.core.arm(false);
    a.send_cq.resize(2).unwrap();
    assert_eq!(a.send_cq.wake_ups(), 2);
}

#[test]
fn a_cq_armed_for_solicited_completions_wakes_for_those_and_for_errors() {
    let (net, a, b) = pair(RC);
    (0..3).for_each(|wr_id| b.receive(wr_id));
    let wake_ups = [SendFlags::empty(), SendFlags::SOLICITED].map(|flags| {
        b.recv_cq.core.arm(true);
        a.try_post(0, SEND, 3000, flags).unwrap();
        net.settle();
        b.recv_cq.wake_ups()
    });
    b.recv_cq.core.arm(true);
    b.move_to(QpState::Error);
    assert_eq!((wake_ups, b.recv_cq.wake_ups()), ([0, 1], 2));
}

#[test]
fn moderation_holds_the_event_back_for_a_count_or_a_period() {
    let (net, a, b) = pair(RC);
    a.send_cq.core.moderate(3, Duration::from_millis(50));
    a.send_cq.core.arm(false);
    assert_eq!([(); 3].map(|()| (a.perform(b.write_at(0), 8), a.send_cq.wake_ups()).1), [0, 0, 1]);
    net.run(Duration::from_secs(1));
    a.send_cq.core.arm(false);
    a.perform(b.write_at(0), 8);
    assert_eq!(
        [49, 2].map(|millis| (net.run(Duration::from_millis(millis)), a.send_cq.wake_ups()).1),
        [1, 2]
    );
}

#[test]
fn last_wqe_reached_waits_until_every_completion_can_be_polled() {
    let net = Net::new();
    let (srq, [send_cq, recv_cq]) = (net.host(1).srq(8, 0), [1, 1].map(|entries| net.host(1).cq(entries)));
    let (a, b) = join(End::new(&net, 0, RC), End::with(&net, 1, RC, [&send_cq, &recv_cq], Some(&srq)));
    (0..8).for_each(|wr_id| srq.post(RecvWr { wr_id, sges: &[] }).unwrap());
    (0..2).for_each(|_| _ = (a.perform(SEND, 0), b.try_send(0, 0)));
    b.move_to(QpState::Error);
    poll(&recv_cq, 1);
    assert_eq!(b.events(), []);
    poll(&send_cq, 1);
    assert_eq!((b.events(), srq.available()), (vec![EventKind::LastWqeReached], 6));
}

#[test]
fn the_ack_has_left_when_its_receive_can_be_polled() {
    let (net, was_acknowledged) = (Net::new(), Arc::new(AtomicBool::new(false)));
    let (flushed, seen) = (net.host(1).flushed.clone(), was_acknowledged.clone());
    let is_ack = |frame: &crate::network::Frame| matches!(frame.header().body, Body::Ack(_));
    let cq = net.host(1).cq_with(1, move || seen.store(flushed.lock().iter().any(is_ack), Relaxed));
    let (a, b) = join(End::new(&net, 0, RC), End::with(&net, 1, RC, [&cq, &cq], None));
    cq.core.arm(false);
    b.receive(1);
    a.send(1, 8);
    b.received(1);
    assert!(was_acknowledged.load(Relaxed));
}

#[test]
fn gathered_posts_leave_by_themselves_and_before_the_qp_ends() {
    let endings: [fn(End) -> Option<End>; 4] = [
        Some,
        |_| None,
        |a| (a.move_to(QpState::Error), Some(a)).1,
        |a| (a.move_to(QpState::Reset), Some(a)).1,
    ];
    for end in endings {
        let (net, a, b) = pair(RC);
        b.receive(1);
        a.qp.gather(SendWr::new(1, SEND, &[a.memory.sge(0, 8)])).unwrap();
        let _kept = end(a);
        net.run(Duration::from_millis(2));
        assert_eq!(drain(&b.recv_cq), [(1, Success)]);
    }
}

#[test]
fn reset_and_destroy_keep_what_is_in_the_cq_and_count_the_rest() {
    for destroys in [false, true] {
        let (net, a, _b) = stalled();
        let cq = a.send_cq.clone();
        a.receive(9);
        if destroys {
            drop(a)
        } else {
            a.move_to(QpState::Reset)
        }
        assert_eq!((drain(&cq), net.host(0).counters().discarded_wrs), (vec![(0, Success)], 5));
    }
}

#[test]
fn failures_outlast_a_reset_but_not_a_new_connection() {
    for reconnects in [false, true] {
        let (net, mut a, b) = pair(RC);
        a.post(1, b.write_at(0), 8);
        net.settle();
        a.move_to(QpState::Error);
        a.post(2, b.write_at(0), 8);
        a.move_to(QpState::Reset);
        if reconnects {
            a.connect(b.host.ip, b.qp.qpn());
        }
        let kept = if reconnects { 1 } else { 2 };
        assert_eq!(drain(&a.send_cq), [(1, Success), (2, Status::Flushed)][..kept]);
        assert_eq!(a.host.counters().discarded_wrs, u64::from(reconnects));
    }
}

#[test]
fn a_drain_through_a_tiny_cq_loses_nothing() {
    let (net, a, _b) = pair(TINY);
    net.cut();
    (0..4).for_each(|wr_id| _ = (a.send(wr_id, 8), a.receive(wr_id)));
    a.move_to(QpState::Error);
    assert_eq!([drain(&a.send_cq), drain(&a.recv_cq)], [all(0..4, Flushed), all(0..4, Flushed)]);
}

#[test]
fn no_byte_of_a_corrupt_packet_lands() {
    let (net, a, b) = crate::packets::agreed_pair(RC);
    net.filter(|frame| (frame.bytes[40] ^= 1, true).1);
    a.memory.write(0, &noise(1, 100));
    a.post(1, b.write_at(0), 100);
    net.settle();
    assert_eq!((b.memory.read(0, 100), b.host.counters().icrc_errors), (vec![0; 100], 1));
    net.mend();
    assert_eq!((a.sent(1), b.memory.read(0, 100)), (vec![(1, Success)], noise(1, 100)));
}

#[test]
fn a_messages_last_byte_lands_last() {
    let (net, a, b) = pair(RC);
    net.set_faults(Faults { loss: 0.1, reordering: 0.5, ..Faults::default() });
    a.memory.write(0, &[1; 50_000]);
    a.post(1, b.write_at(0), 50_000);
    net.until(|| b.memory.read(49_999, 1) == [1]);
    assert_eq!(b.memory.read(0, 50_000), [1; 50_000]);
}

#[test]
fn a_read_of_changing_memory_has_a_right_icrc() {
    struct Restless(std::sync::atomic::AtomicU8);
    impl rxe_core::Memory for Restless {
        fn size(&self) -> u64 {
            1 << 16
        }
        fn read(&self, _: u64, into: &mut [u8]) -> Result<(), rxe_core::Fault> {
            into.fill(self.0.fetch_add(1, Relaxed));
            Ok(())
        }
        fn write(&self, _: u64, _: &[u8]) -> Result<(), rxe_core::Fault> {
            Err(rxe_core::Fault)
        }
        fn update(&self, _: u64, _: &dyn Fn(u64) -> u64) -> Result<u64, rxe_core::Fault> {
            Err(rxe_core::Fault)
        }
    }
    let (_, a, b) = pair(RC);
    let remote = b.host.expose(crate::rig::PD, Arc::new(Restless(0.into())), ALL_RIGHTS);
    assert_eq!((a.perform(Operation::Read(remote), 9000), a.host.counters().icrc_errors), (Success, 0));
    // Memory that faults is an error for the peer, and no more.
    assert_eq!(a.perform(Operation::Write(remote, None), 8), RemoteAccessError);
}

#[test]
fn an_aligned_word_that_lies_across_two_packets_lands_in_one_piece() {
    for (start, kind) in (0..8).flat_map(|start| (0..3).map(move |kind| (start, kind))) {
        let (_, a, b) = pair(RC);
        a.memory.write(0, &noise(1, 2050));
        let place = [b.memory.sge(start, 2050)];
        b.qp.post_recv(RecvWr { wr_id: 0, sges: &place }).unwrap();
        if kind == 2 {
            b.qp.post_send(SendWr::new(0, a.read_at(0), &place)).unwrap();
            assert_eq!(b.sent(1), [(0, Success)]);
        } else {
            assert_eq!(a.perform(if kind == 0 { SEND } else { b.write_at(start) }, 2050), Success);
        }
        let writes = b.memory.bytes.writes();
        assert!(
            writes.windows(2).all(|pair| pair[0].end == pair[1].start && pair[0].end % 8 == 0),
            "{writes:?}"
        );
        assert_eq!(b.memory.read(start as usize, 2050), noise(1, 2050));
    }
}

#[test]
fn the_timestamps_in_a_cq_never_go_back() {
    let net = Net::seeded(2, 2, false);
    let cq = net.host(0).cq(4);
    // Their send CQs put them in two lanes, and the second is told an earlier time.
    for nanos in [2000, 1000] {
        let mut end = End::with(&net, 0, RC, [&net.host(0).cq(1), &cq], None);
        end.connect(net.host(1).ip, end.qp.qpn());
        end.receive(0);
        let port = rxe_core::PortView { gids: &[], mtu: Mtu::Mtu4096, subnet: None };
        let now = rxe_core::Instant::from_nanos(nanos);
        end.host.adapter.modify_qp(end.qp.id, &QpChange::to(QpState::Error), port, now).unwrap();
    }
    assert_eq!(Vec::from_iter(poll(&cq, 2).iter().map(|completion| completion.timestamp)), [2000; 2]);
}
