//! Where software RDMA has gone wrong before.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rxe_core::wire::Position::{First, Last, Middle, Only};
use rxe_core::wire::{Aeth, Body, Syndrome, icrc};
use rxe_core::{Atomic, Qpn};

use crate::network::{Bottleneck, envelope};
use crate::packets::{agreed_pair, syndromes};
use crate::shared::fixture::*;

fn is_response_at(number: u32) -> impl Fn(&rxe_core::wire::Header) -> bool {
    move |header| matches!(header.body, Body::ReadResponse(..)) && header.psn == Psn::new(RC.psn) + number
}

#[test]
fn a_replayed_read_leaves_the_expected_psn_and_a_half_received_write_alone() {
    let (_, _a, b) = pair(RC);
    let read = Body::ReadRequest(b.reth(0, 2048));
    b.hear(0, read, &[]);
    b.hear(2, Body::Write(First, Some(b.reth(4096, 1030)), None), &[1; 1024]);
    assert_eq!(b.hear(0, read, &[]).len(), 2);
    assert_eq!(syndromes(&b.hear(3, Body::Write(Last, None, None), &[1; 6])), [(3, Syndrome::Ack)]);
    assert_eq!(b.memory.read(4096, 1030), [1; 1030]);
}

#[test]
fn a_retried_read_asks_only_for_what_is_missing_and_its_answer_starts_afresh() {
    for lost in [1, 3] {
        let (net, a, b) = agreed_pair(RC);
        b.memory.write(0, &noise(1, 4000));
        net.lose(1, is_response_at(lost));
        assert_eq!((a.perform(b.read_at(0), 4000), a.memory.read(0, 4000)), (Success, noise(1, 4000)));
        let missing = b.reth((1024 * lost).into(), 1024.min(4000 - 1024 * lost));
        assert_eq!(a.packets()[2..], [(lost, Body::ReadRequest(missing))]);
        assert!(matches!(b.packets()[5..], [(number, Body::ReadResponse(Only, Some(_)))] if number == lost));
    }
}

#[test]
fn an_ack_for_a_later_request_does_not_complete_an_unanswered_read() {
    let (net, a, b) = pair(RC);
    net.lose(u32::MAX, is_response_at(0));
    a.post(1, b.read_at(0), 8);
    a.post(2, b.write_at(8), 8);
    net.settle();
    assert!(syndromes(&b.packets()).contains(&(1, Syndrome::Ack)));
    assert_eq!(drain(&a.send_cq), []);
    net.mend();
    assert_eq!(a.sent(2), all(1..3, Success));
}

#[test]
fn a_duplicate_atomic_gets_the_saved_answer_under_its_own_psn() {
    let (_, _a, b) = pair(RC);
    let add = Body::Atomic(b.memory.remote(0), Atomic::FetchAdd(5));
    (0..3).for_each(|number| _ = b.hear(number, add, &[]));
    assert!(matches!(b.hear(1, add, &[])[..], [(1, Body::AtomicAck(_, 5))]));
    assert_eq!(b.memory.read(0, 8), 15u64.to_ne_bytes());
}

#[test]
fn after_an_rnr_nak_nothing_is_sent_until_its_delay_has_passed() {
    // The RNR delay is 491 ms, and the ACK timeout only 17 ms.
    let (net, a, b) = pair(Setup { min_rnr_timer: 31, timeout: 12, retry_count: 0, ..RC });
    a.send(1, 8);
    net.run(Duration::from_millis(491));
    assert_eq!(a.packets().len(), 1);
    b.receive(1);
    assert_eq!(a.sent(1), [(1, Success)]);
}

#[test]
fn progress_restarts_the_timer_so_a_slow_clean_link_sees_no_resends() {
    let (net, a, b) = pair(Setup { memory: 1 << 20, timeout: 14, retry_count: 0, ..RC });
    net.set_bottleneck(Bottleneck { per_packet: Duration::from_micros(200), ..Bottleneck::SLOW });
    assert_eq!([b.read_at(0), b.write_at(0)].map(|operation| a.perform(operation, 1 << 20)), [Success; 2]);
    assert_eq!((a.host.counters().resent_pkts, b.host.counters().duplicate_request), (0, 0));
}

#[test]
fn pad_bytes_are_zero_and_the_icrc_covers_them() {
    let ((net, a, b), frames) = (agreed_pair(RC), Rc::new(RefCell::new(Vec::new())));
    let seen = frames.clone();
    net.filter(move |frame| (seen.borrow_mut().push(frame.clone()), true).1);
    a.memory.write(0, &[0xff; 8]);
    assert_eq!([b.write_at(0), b.read_at(0)].map(|operation| a.perform(operation, 5)), [Success; 2]);
    for index in [0, 3] {
        let mut frame = frames.borrow()[index].clone();
        let icrc_at = frame.bytes.len() - 4;
        assert_eq!((frame.bytes[1] >> 4 & 3, &frame.bytes[icrc_at - 4..icrc_at]), (3, &[0xff, 0, 0, 0][..]));
        frame.bytes[icrc_at - 1] = 1;
        assert_eq!(icrc::check(&envelope(frame.route), 0, &frame.bytes), None);
    }
}

#[test]
fn ack_request_is_clear_on_uc_and_ud() {
    for setup in [UC, UD] {
        let (_, a, _b) = pair(setup);
        a.perform(SEND, 4000);
        assert_eq!(a.headers().iter().map(|header| header.ack_request).max(), Some(false));
    }
}

#[test]
fn a_fence_waits_for_earlier_reads_and_atomics_only() {
    let (net, a, b) = pair(RC);
    net.cut();
    a.post(1, b.write_at(0), 8);
    a.try_post(2, b.read_at(0), 8, SendFlags::FENCE).unwrap();
    a.try_post(3, b.write_at(0), 8, SendFlags::FENCE).unwrap();
    assert_eq!(a.packets().len(), 2);
    let answer = Body::ReadResponse(Only, Some(Aeth::new(Syndrome::Ack, 2)));
    assert!(matches!(a.hear(1, answer, &[0; 8])[..], [(2, Body::Write(..)), ..]));
}

#[test]
fn a_fenced_local_invalidate_waits_for_everything() {
    let (net, a, b) = pair(RC);
    let mut region = a.host.fast_region();
    a.perform(region.register(&a.memory, ALL_RIGHTS), 0);
    // The write is sent twice, and needs its key both times.
    net.lose(1, |header| matches!(header.body, Body::Write(Middle, ..)));
    let sge = rxe_core::Sge { lkey: rxe_core::Lkey(region.rkey().0), ..a.memory.sge(0, 3000) };
    a.qp.post_send(SendWr::new(1, b.write_at(0), &[sge])).unwrap();
    a.try_post(2, Operation::LocalInvalidate(region.rkey()), 0, SendFlags::FENCE | SendFlags::SIGNALED)
        .unwrap();
    assert_eq!(a.sent(2), all(1..3, Success));
}

#[test]
fn each_qp_in_a_multicast_group_gets_its_own_intact_copy() {
    let (net, group) = (Net::seeded(2, 2, false), "239.1.2.3".parse().unwrap());
    let ((mut a, b), (c, d), (_, outsider)) = (pair_on(&net, UD), pair_on(&net, UD), pair_on(&net, UD));
    for end in [&b, &c, &d, &b] {
        end.host.adapter.attach(end.qp.id, group).unwrap();
    }
    [&b, &b, &c, &d, &outsider].iter().for_each(|end| end.receive(1));
    a.target = a.host.target(group, Qpn::MULTICAST, QKEY);
    a.memory.write(0, &noise(1, 500));
    a.send(1, 500);
    net.settle();
    for end in [&b, &c, &d] {
        assert_eq!((drain(&end.recv_cq), end.memory.read(40, 500)), (vec![(1, Success)], noise(1, 500)));
    }
    b.host.adapter.detach(b.qp.id, group).unwrap();
    a.send(2, 500);
    net.settle();
    assert_eq!([drain(&b.recv_cq), drain(&outsider.recv_cq)], [[], []]);
}
