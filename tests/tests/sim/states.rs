//! The QP's state machine, its attributes, and the accounting of its queues.

use rxe_core::{AddressVector, Payload, QpCapacity, Qpn};

use crate::shared::fixture::*;
use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};

/// An end that has taken the first `count` steps to RTS, and those steps.
fn after_steps(setup: Setup, count: usize) -> (End, [QpChange; 3]) {
    let net = Net::new();
    let (end, steps) = (End::new(&net, 0, setup), setup.steps(net.host(1).ip, Qpn::new(99)));
    steps[..count].iter().for_each(|step| end.qp.modify(step).unwrap());
    (end, steps)
}

#[test]
fn only_the_transitions_of_the_state_diagram_are_allowed() {
    let allowed: [(_, &[_]); 6] = [
        (Reset, &[Reset, Init]),
        (Init, &[Reset, Init, Rtr, Error]),
        (Rtr, &[Reset, Rts, Error]),
        (Rts, &[Reset, Rts, Sqd, Error]),
        (Sqd, &[Reset, Rts, Sqd, Error]),
        (Error, &[Reset, Error]),
    ];
    for (setup, (from, allowed)) in
        [RC, UC, UD].into_iter().flat_map(|setup| allowed.map(|rule| (setup, rule)))
    {
        for to in [Reset, Init, Rtr, Rts, Sqd, Sqe, Error] {
            let (end, steps) = after_steps(setup, (from as usize).min(3));
            if matches!(from, Sqd | Error) {
                end.move_to(from);
            }
            let step = steps.get(from as usize).filter(|step| step.state == Some(to));
            let moved = end.qp.modify(step.unwrap_or(&QpChange::to(to))).is_ok();
            assert_eq!((moved, end.state()), if allowed.contains(&to) { (true, to) } else { (false, from) });
        }
    }
}

#[test]
fn a_refused_transition_names_the_missing_or_needless_attribute() {
    let (end, [_, mut rtr, _]) = after_steps(RC, 1);
    assert!(end.qp.modify(&rtr.qkey(1)).unwrap_err().to_string().contains("no IBV_QP_QKEY"));
    rtr.rq_psn = None;
    assert!(end.qp.modify(&rtr).unwrap_err().to_string().contains("needs IBV_QP_RQ_PSN"));
}

#[test]
fn an_attribute_out_of_range_is_refused_and_changes_nothing() {
    let (_, [init, rtr, rts]) = after_steps(RC, 0);
    let address = |ip: &str, gid_index| rtr.address(AddressVector::new(ip.parse().unwrap(), gid_index));
    let wrong: [&[QpChange]; 3] = [
        &[init.port(2), init.pkey_index(1)],
        &[rtr.max_dest_rd_atomic(129), address("192.0.2.2", 9), address("::", 1), address("2001:db8::2", 1)],
        &[rts.timeout(32), rts.max_rd_atomic(129)],
    ];
    for (count, changes) in wrong.into_iter().enumerate() {
        let (end, _) = after_steps(RC, count);
        let before = end.qp.query();
        changes
            .iter()
            .for_each(|change| assert_eq!(errno(end.qp.modify(change)), libc::EINVAL, "{change:?}"));
        assert_eq!(end.qp.query(), before);
    }
}

#[test]
fn retry_counts_and_the_rnr_timer_past_their_range_are_clamped() {
    let (_, a, b) = pair(Setup { retry_count: 8, rnr_retry: 255, min_rnr_timer: 32, ..RC });
    let attr = a.qp.query().unwrap();
    assert_eq!((attr.retry_count, attr.rnr_retry, attr.min_rnr_timer), (7, 7, 31));
    assert_eq!(a.perform(b.write_at(0), 8), Success);
}

#[test]
fn receives_need_init_and_sends_need_rts() {
    let taken = [0, 1, 2, 3].map(|count| {
        let (end, _) = after_steps(RC, count);
        (end.try_receive(1).is_ok(), end.try_send(1, 0).is_ok())
    });
    assert_eq!(taken, [(false, false), (true, false), (true, false), (true, true)]);
}

#[test]
fn a_query_gives_the_psns_as_they_are_now() {
    let (_, a, b) = pair(RC);
    a.perform(b.write_at(0), 3000);
    assert_eq!([a.qp.query().unwrap().sq_psn, b.qp.query().unwrap().rq_psn], [Psn::new(1); 2]);
}

#[test]
fn a_queue_takes_exactly_its_depth() {
    let (net, a, _b) = pair(Setup { depth: 3, ..RC });
    net.cut();
    (0..3).for_each(|wr_id| _ = (a.send(wr_id, 8), a.receive(wr_id)));
    assert_eq!([errno(a.try_send(3, 8)), errno(a.try_receive(3))], [libc::ENOMEM; 2]);
}

#[test]
fn a_request_past_the_qps_capacity_is_refused_and_takes_no_slot() {
    let (_, a, b) = pair(Setup { depth: 1, ..RC });
    let (sges, huge) = ([a.memory.sge(0, 1); 5], [a.memory.sge(0, 1 << 31), a.memory.sge(0, 1)]);
    let inline =
        |operation, bytes| SendWr { payload: Payload::Inline(bytes), ..SendWr::new(1, operation, &[]) };
    for wr in [
        SendWr::new(1, SEND, &sges),
        SendWr::new(1, SEND, &huge),
        inline(SEND, &[0; 301]),
        inline(b.read_at(0), &[0]),
    ] {
        assert_eq!(errno(a.qp.post_send(wr)), libc::EINVAL);
    }
    assert_eq!(errno(a.qp.post_recv(RecvWr { wr_id: 1, sges: &sges })), libc::EINVAL);
    assert_eq!(a.perform(b.write_at(0), 8), Success);
}

#[test]
fn a_transport_refuses_the_operations_that_it_lacks() {
    let ((_, uc, b), (_, ud, _)) = (pair(UC), pair(UD));
    assert_eq!(errno(uc.try_post(1, b.read_at(0), 8, SendFlags::empty())), libc::EINVAL);
    assert_eq!(errno(ud.try_post(1, b.write_at(0), 8, SendFlags::empty())), libc::EINVAL);
}

#[test]
fn a_qp_past_the_limits_is_not_made() {
    let (_, a, _b) = pair(RC);
    let usual = RC.capacity();
    for capacity in
        [QpCapacity { max_send_wr: (1 << 20) + 1, ..usual }, QpCapacity { max_recv_sge: 33, ..usual }]
    {
        assert_eq!(errno(a.host.qp(QpType::Rc, [&a.send_cq; 2], None, capacity, 0)), libc::EINVAL);
    }
}

#[test]
fn a_qp_that_was_reset_works_like_a_new_one() {
    let (_, a, b) = pair(Setup { depth: 1, ..RC });
    b.receive(1);
    assert_eq!(a.perform(b.write_at(1 << 16), 8), RemoteAccessError);
    [&a, &b].iter().for_each(|end| end.move_to(Reset));
    assert_eq!(b.received(1), [(1, Flushed)]);
    let (a, b) = join(a, b);
    b.receive(2);
    assert_eq!((a.perform(SEND, 3000), b.received(1)), (Success, vec![(2, Success)]));
}

#[test]
fn the_first_packet_in_rtr_raises_communication_established() {
    let net = Net::new();
    let (mut a, b) = (End::new(&net, 0, RC), End::new(&net, 1, RC));
    a.connect(b.host.ip, b.qp.qpn());
    RC.steps(a.host.ip, a.qp.qpn())[..2].iter().for_each(|step| b.qp.modify(step).unwrap());
    assert_eq!([(); 2].map(|()| a.perform(b.write_at(0), 8)), [Success; 2]);
    assert_eq!(b.events(), [EventKind::CommunicationEstablished]);
}

#[test]
fn sqd_finishes_what_has_begun_and_begins_nothing() {
    let (net, a, b) = pair(RC);
    net.lose(1, |_| true);
    a.post(1, b.write_at(0), 3000);
    a.qp.modify(&QpChange::to(Sqd).notify_drained(true)).unwrap();
    a.post(2, b.write_at(0), 8);
    assert!(a.qp.query().unwrap().draining && a.events().is_empty());
    net.settle();
    assert_eq!((drain(&a.send_cq), a.events()), (vec![(1, Success)], vec![EventKind::SendQueueDrained]));
    assert_eq!((a.qp.query().unwrap().draining, b.perform(a.read_at(0), 8)), (false, Success));
    a.move_to(Rts);
    assert_eq!(a.sent(1), [(2, Success)]);
}

#[test]
fn a_drain_that_is_cut_short_raises_no_event() {
    for state in [Rts, Error, Reset] {
        let (net, a, b) = pair(RC);
        a.post(1, b.write_at(0), 8);
        a.qp.modify(&QpChange::to(Sqd).notify_drained(true)).unwrap();
        a.move_to(state);
        net.settle();
        assert_eq!(a.events(), [], "{state:?}");
    }
}

#[test]
fn a_send_error_on_uc_or_ud_stops_only_the_send_queue() {
    for setup in [UC, UD] {
        let (_, a, b) = pair(setup);
        [&a, &b].iter().for_each(|end| end.receive(9));
        a.qp.post_send(SendWr { target: a.target, ..SendWr::new(1, SEND, &[a.memory.sge(1 << 16, 8)]) })
            .unwrap();
        a.send(2, 8);
        b.send(1, 8);
        assert_eq!((a.sent(2), a.state()), (vec![(1, LocalProtectionError), (2, Flushed)], Sqe));
        assert_eq!(a.received(1), [(9, Success)]);
        a.move_to(Rts);
        assert_eq!((a.perform(SEND, 8), b.received(1)), (Success, vec![(9, Success)]));
    }
}
