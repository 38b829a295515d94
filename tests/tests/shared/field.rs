//! Five failures that users of other devices have met, and that cannot happen here.

use std::time::Duration;

use super::fixture::*;
use crate::rig::scenario;

/// Elsewhere a CQE is dropped, and the poller waits for ever.
#[test]
fn a_burst_on_a_full_cq_that_is_being_resized_loses_nothing() {
    scenario(|net| {
        let (a, b) = pair_on(net, Setup { depth: 32, cq_entries: 2, ..RC });
        let mut rng = fastrand::Rng::with_seed(1);
        for burst in (0..10).map(|burst| burst * 32..(burst + 1) * 32) {
            burst.clone().for_each(|wr_id| b.receive(wr_id));
            burst.clone().for_each(|wr_id| a.send(wr_id, 100));
            let (mut sent, mut received) = (Vec::new(), Vec::new());
            while received.len() < 32 {
                net.run(Duration::from_micros(rng.u64(..5)));
                // A resize is refused if the CQ holds more completions than that.
                let _ = b.recv_cq.resize(rng.u32(1..6));
                received.extend(b.received(1));
                sent.extend(drain(&a.send_cq));
            }
            sent.extend(a.sent(32 - sent.len()));
            assert_eq!([sent, received], [all(burst.clone(), Success), all(burst, Success)]);
        }
    });
}

/// Elsewhere a reply's CQE overtakes its request's, so the one poll finds nothing and none follows.
#[test]
fn a_scsi_initiator_that_polls_only_when_out_of_buffers_gets_them_back() {
    scenario(|net| {
        for buffers in [1, 4] {
            let (initiator, target) = pair_on(net, Setup { depth: 4, cq_entries: 2, ..RC });
            let mut free: Vec<u64> = (0..buffers).collect();
            for command in 0..100 {
                if free.is_empty() {
                    // Only a lost ACK can make it wait.
                    let done = if net.is_faulty() { initiator.sent(1) } else { drain(&initiator.send_cq) };
                    free.extend(done.iter().map(|&(buffer, _)| buffer));
                }
                target.receive(command);
                initiator.receive(command);
                initiator.send(free.pop().expect("the initiator has a buffer"), 64);
                assert_eq!(target.received(1), [(command, Success)]);
                target.send(command, 64);
                assert_eq!(initiator.received(1), [(command, Success)]);
                assert_eq!(target.sent(1), [(command, Success)]);
            }
        }
    });
}

/// Elsewhere flush CQEs come after the event, when the target has freed what they point to.
#[test]
fn a_target_that_frees_its_qp_on_last_wqe_reached_loses_no_srq_buffer() {
    scenario(|net| {
        let (cq, buffers) = (net.host(1).cq(2), net.host(1).region(1 << 16, ALL_RIGHTS));
        let srq = net.host(1).srq(12, 0);
        let connect = || join(End::new(net, 0, RC), End::with(net, 1, RC, [&cq, &cq], Some(&srq)));
        for micros in (0..80).step_by(3) {
            (0..12).for_each(|wr_id| srq.post(RecvWr { wr_id, sges: &[buffers.sge(0, 8000)] }).unwrap());
            let (initiator, target) = connect();
            (0..8).for_each(|wr_id| initiator.send(wr_id, 8000));
            net.run(Duration::from_micros(micros));
            target.move_to(QpState::Error);
            let mut seen = Vec::new();
            net.until(|| {
                while !target.events().contains(&EventKind::LastWqeReached) {
                    let Some(completion) = poll(&cq, 1).pop() else { return false };
                    seen.push(completion.wr_id);
                }
                true
            });
            seen.extend(poll(&cq, 2).iter().map(|completion| completion.wr_id));
            assert_eq!(drain(&cq), [], "a completion comes after the event");
            drop((initiator, target));

            let ((initiator, target), left) = (connect(), 12 - seen.len());
            (0..left).for_each(|_| initiator.send(0, 1));
            seen.extend(target.received(left).iter().map(|&(wr_id, _)| wr_id));
            assert_eq!(seen, Vec::from_iter(0..12));
        }
    });
}

/// Elsewhere the queue fills before the sender's own count says so, or overruns its CQ.
#[test]
fn an_ip_sender_that_signals_one_in_four_is_refused_only_when_its_queue_is_full() {
    scenario(|net| {
        let (sender, _receiver) = pair_on(net, Setup { depth: 16, cq_entries: 1, ..UD });
        let (mut posted, mut reclaimed) = (0, 0);
        for _ in 0..20 {
            let flags = |number| if number % 4 == 3 { SendFlags::SIGNALED } else { SendFlags::empty() };
            let refusal = loop {
                match sender.try_post(posted, SEND, 1000, flags(posted)) {
                    Ok(()) => posted += 1,
                    Err(refusal) => break refusal,
                }
                assert!(posted - reclaimed <= 4 * (16 + 1), "the queue never fills");
            };
            assert_eq!(refusal.errno(), libc::ENOMEM);
            assert!(posted - reclaimed >= 16, "it is refused with room left");
            while posted - reclaimed >= 4 {
                assert_eq!(sender.sent(1), [(reclaimed + 3, Success)]);
                reclaimed += 4;
            }
        }
    });
}

/// Elsewhere a request that has completed is flushed again, and its region is freed twice.
#[test]
fn nfs_chains_cut_at_any_point_complete_each_request_once() {
    scenario(|net| {
        for (posts, micros) in (0..=6).flat_map(|posts| [0, 12, 25, 50].map(|micros| (posts, micros))) {
            cut_chains(net, posts, Duration::from_micros(micros), true);
            cut_chains(net, posts, Duration::from_micros(micros), false);
        }
    });
}

fn cut_chains(net: &Net, posts_before: u64, time_before: Duration, by_client: bool) {
    let (client, server) = pair_on(net, Setup { cq_entries: 1, timeout: 12, retry_count: 0, ..RC });
    (0..2).for_each(|wr_id| server.receive(wr_id));
    let mut region = client.host.fast_region();
    let mut post = |wr_id| {
        let (operation, flags) = match wr_id % 3 {
            0 => (region.register(&client.memory, ALL_RIGHTS), SendFlags::SIGNALED),
            1 => (SEND, SendFlags::SIGNALED),
            _ => (Operation::LocalInvalidate(region.rkey()), SendFlags::SIGNALED | SendFlags::FENCE),
        };
        client.try_post(wr_id, operation, 3000, flags).unwrap();
    };
    (0..posts_before).for_each(&mut post);
    net.run(time_before);
    if by_client { &client } else { &server }.move_to(QpState::Error);
    (posts_before..6).for_each(post);

    let (wr_ids, statuses): (Vec<_>, Vec<_>) = client.sent(6).into_iter().unzip();
    assert_eq!(wr_ids, [0, 1, 2, 3, 4, 5]);
    let mut after_success = statuses.iter().skip_while(|&&status| status == Success);
    assert!(matches!(after_success.next(), None | Some(Flushed | RetryExceeded)), "{statuses:?}");
    assert!(after_success.all(|&status| status == Flushed), "{statuses:?}");
    client.move_to(QpState::Error);
    client.send(6, 0);
    assert_eq!(client.sent(1), [(6, Flushed)]);
    assert_eq!(drain(&client.send_cq), []);
}
