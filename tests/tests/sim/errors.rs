//! The status on each side when a request fails, and the flush that follows.

use std::time::Duration;

use rxe_core::wire::Position::{First, Last, Middle, Only};
use rxe_core::wire::{Aeth, Body, Header, Nak, Service, Syndrome};
use rxe_core::{Atomic, Route};

use crate::network::Frame;
use crate::packets::syndromes;
use crate::shared::fixture::*;
use crate::shared::forge::packet;

#[test]
fn a_message_too_long_for_its_receive_fails_both_sides() {
    let (_, a, b) = pair(RC);
    b.qp.post_recv(RecvWr { wr_id: 1, sges: &[b.memory.sge(0, 1500)] }).unwrap();
    b.receive(2);
    (1..3).for_each(|wr_id| a.send(wr_id, 1501));
    assert_eq!(a.sent(2), [(1, RemoteInvalidRequest), (2, Flushed)]);
    assert_eq!(b.received(2), [(1, LocalLengthError), (2, Flushed)]);
    assert_eq!([a.state(), b.state()], [QpState::Error; 2]);
}

#[test]
fn a_receive_without_the_right_to_write_fails_both_sides() {
    let (_, a, b) = pair(RC);
    let read_only = b.host.region(8, Access::empty());
    b.qp.post_recv(RecvWr { wr_id: 1, sges: &[read_only.sge(0, 8)] }).unwrap();
    assert_eq!((a.perform(SEND, 8), b.received(1)), (RemoteOperationError, vec![(1, LocalProtectionError)]));
}

#[test]
fn an_access_error_with_no_receive_in_use_is_an_event() {
    let (_, a, b) = pair(RC);
    b.receive(1);
    assert_eq!(a.perform(b.read_at(1 << 16), 1), RemoteAccessError);
    assert_eq!((b.events(), b.received(1)), (vec![EventKind::QpAccessError], vec![(1, Flushed)]));
}

#[test]
fn a_misaligned_atomic_is_an_invalid_request() {
    let (_, a, b) = pair(RC);
    assert_eq!(
        a.perform(Operation::Atomic(b.memory.remote(4), Atomic::FetchAdd(1)), 8),
        RemoteInvalidRequest
    );
    assert_eq!(b.events(), [EventKind::QpRequestError]);
}

#[test]
fn a_local_error_waits_for_earlier_requests_and_sends_nothing() {
    let (_, a, b) = pair(RC);
    a.post(1, b.write_at(0), 8);
    a.qp.post_send(SendWr::new(2, b.write_at(0), &[a.memory.sge(0, 3000), a.memory.sge(1 << 16, 1)]))
        .unwrap();
    a.post(3, b.write_at(0), 8);
    assert_eq!(a.sent(3), [(1, Success), (2, LocalProtectionError), (3, Flushed)]);
    assert_eq!((a.packets().len(), b.state()), (1, QpState::Rts));
}

#[test]
fn a_long_read_before_a_refused_request_is_still_answered() {
    let (_, _a, b) = pair(Setup { memory: 1 << 20, ..RC });
    let requests = [(0, b.reth(0, 1 << 20)), (1024, b.reth(1 << 20, 1))];
    for (number, reth) in requests {
        let header = Header::new(Service::Rc, b.qp.qpn(), b.psn(number), Body::ReadRequest(reth));
        b.net.inject(Frame::sealed(b.route_from_peer(), packet(&header, &[])));
    }
    b.net.settle();
    assert_eq!(
        (b.packets().len(), syndromes(&b.packets())),
        (1025, vec![(1024, Syndrome::Nak(Nak::RemoteAccess))])
    );
}

#[test]
fn answers_leave_in_psn_order_behind_a_long_read() {
    let (net, _a, b) = pair(Setup { memory: 1 << 20, ..RC });
    let write = Body::Write(Only, Some(b.reth((1 << 20) - 4, 4)), None);
    for (number, body, payload) in
        [(0, Body::ReadRequest(b.reth(0, 1 << 20)), &[][..]), (1024, write, &[1; 4])]
    {
        let header =
            Header { ack_request: true, ..Header::new(Service::Rc, b.qp.qpn(), b.psn(number), body) };
        net.inject(Frame::sealed(b.route_from_peer(), packet(&header, payload)));
    }
    net.settle();
    assert_eq!(Vec::from_iter(b.packets().iter().map(|&(number, _)| number)), Vec::from_iter(0..=1024));
}

#[test]
fn a_silent_peer_is_given_up_after_the_retries_have_timed_out() {
    let timeout = Duration::from_nanos(4096 << 16);
    for retry_count in [0, 3, 7] {
        let (net, a, b) = pair(Setup { timeout: 16, retry_count, ..RC });
        net.cut();
        (1..3).for_each(|wr_id| a.post(wr_id, b.write_at(0), 8));
        assert_eq!(a.sent(2), [(1, RetryExceeded), (2, Flushed)]);
        let timeouts = Duration::from_nanos(net.now().as_nanos()).div_duration_f32(timeout).round();
        assert_eq!((timeouts as u8, a.host.counters().retry_exceeded_err), (retry_count + 1, 1));
    }
}

#[test]
fn a_timeout_of_zero_waits_for_ever() {
    let (net, a, b) = pair(Setup { timeout: 0, retry_count: 0, ..RC });
    net.cut();
    a.post(1, b.write_at(0), 8);
    net.run(Duration::from_secs(3600));
    net.mend();
    assert_eq!(a.sent(1), [(1, Success)]);
}

#[test]
fn a_packet_that_never_arrives_ends_in_an_error_however_many_naks_come() {
    let (net, a, b) = pair(Setup { timeout: 12, ..RC });
    net.lose(u32::MAX, |header| matches!(header.body, Body::Write(Middle, ..)));
    assert_eq!(a.perform(b.write_at(0), 3000), RetryExceeded);
}

#[test]
fn rnr_retries_are_counted_for_each_request() {
    for rnr_retry in [0, 1, 6] {
        let (_, a, b) = pair(Setup { rnr_retry, ..RC });
        assert_eq!(a.perform(SEND, 3000), RnrRetryExceeded);
        assert_eq!((b.host.counters().send_rnr_err, b.state()), (u64::from(rnr_retry) + 1, QpState::Rts));
    }
    let (net, a, b) = pair(Setup { rnr_retry: 1, ..RC });
    for wr_id in 1..4 {
        a.send(wr_id, 8);
        net.until(|| a.host.counters().rcvd_rnr_err == wr_id);
        b.receive(wr_id);
        assert_eq!(a.sent(1), [(wr_id, Success)]);
    }
}

#[test]
fn a_request_that_breaks_the_rules_of_segmentation_is_invalid() {
    let reth = |length| Some(pair(RC).2.reth(0, length));
    let first = (Body::Send(First, Extra::None), 1024);
    let wrong: [&[(Body, usize)]; 9] = [
        &[(Body::Send(Middle, Extra::None), 1024)],
        &[(Body::Send(First, Extra::None), 1000)],
        &[(Body::Send(Only, Extra::None), 1028)],
        &[first, first],
        &[first, (Body::Write(Last, None, None), 4)],
        &[(Body::Write(Only, reth(8), None), 12)],
        &[(Body::Write(First, reth(1024), None), 1024)],
        &[(Body::Write(First, reth(2000), None), 1024), (Body::Write(Last, None, None), 4)],
        &[(Body::Reserved, 0)],
    ];
    for packets in wrong {
        let (_, _a, b) = pair(RC);
        b.receive(1);
        let answers =
            (0..).zip(packets).map(|(number, &(body, len))| b.hear(number, body, &vec![0; len])).last();
        let nak = (packets.len() as u32 - 1, Syndrome::Nak(Nak::InvalidRequest));
        assert_eq!((syndromes(&answers.unwrap()), b.state()), (vec![nak], QpState::Error), "{packets:?}");
    }
}

#[test]
fn a_gap_gets_one_nak_and_a_duplicate_only_an_ack() {
    let (_, _a, b) = pair(RC);
    let write =
        |number, byte| syndromes(&b.hear(number, Body::Write(Only, Some(b.reth(0, 1)), None), &[byte]));
    assert_eq!([write(1, 1), write(2, 2)], [vec![(0, Syndrome::Nak(Nak::Sequence))], vec![]]);
    assert_eq!([write(0, 3), write(0, 4)], [[(0, Syndrome::Ack)]; 2]);
    assert_eq!(b.memory.read(0, 1), [3]);
}

#[test]
fn a_response_of_the_wrong_kind_or_length_is_a_bad_response() {
    let aeth = Aeth::new(Syndrome::Ack, 1);
    for (body, len) in [(Body::ReadResponse(Only, Some(aeth)), 12), (Body::AtomicAck(aeth, 0), 0)] {
        let (net, a, b) = pair(RC);
        net.cut();
        a.post(1, b.read_at(0), 8);
        a.hear(0, body, &vec![1; len]);
        assert_eq!((a.sent(1), a.memory.read(0, 12)), (vec![(1, BadResponse)], vec![0; 12]));
    }
}

#[test]
fn a_connected_qp_hears_only_its_peers_address_and_its_own_transport() {
    let (net, _a, b) = pair(RC);
    let stranger = Route::new("192.0.2.99".parse().unwrap(), b.host.ip);
    for (route, service) in [(stranger, Service::Rc), (b.route_from_peer(), Service::Uc)] {
        let header = Header::new(service, b.qp.qpn(), b.psn(0), Body::Write(Only, Some(b.reth(0, 1)), None));
        net.inject(Frame::sealed(route, packet(&header, &[1])));
    }
    net.settle();
    assert_eq!((b.memory.read(0, 1), b.host.counters().stray_pkts), (vec![0], 2));
}

#[test]
fn the_local_key_of_a_read_or_atomic_is_checked_when_the_response_lands() {
    for (offset, status) in [(0, LocalProtectionError), (1 << 16, RemoteAccessError)] {
        for is_read in [false, true] {
            let (_, a, b) = pair(RC);
            let add = Operation::Atomic(b.memory.remote(offset), Atomic::FetchAdd(1));
            let operation = if is_read { b.read_at(offset) } else { add };
            a.qp.post_send(SendWr::new(1, operation, &[a.memory.sge(1 << 16, 8)])).unwrap();
            assert_eq!(a.sent(1), [(1, status)]);
        }
    }
}

#[test]
fn a_local_error_is_reported_as_soon_as_the_request_before_it_can_be_acknowledged() {
    for len in [8, 3000] {
        let (net, a, b) = pair(RC);
        a.qp.gather(SendWr::new(1, b.write_at(0), &[a.memory.sge(0, len)])).unwrap();
        a.qp.post_send(SendWr::new(2, b.write_at(0), &[a.memory.sge(1 << 16, len)])).unwrap();
        net.run(3 * crate::network::LATENCY);
        assert_eq!(drain(&a.send_cq), [(1, Success), (2, LocalProtectionError)]);
    }
}
