//! What only real threads, sockets and memory can show.

use std::thread;
use std::time::Duration;

use urxe::verbs::{Atomic, Bind, Payload, WindowType};

use crate::allocator::allocations;
use crate::isolation::isolated;
use crate::rig::together;
use crate::shared::fixture::*;

#[test]
fn a_million_messages_pass_a_lazily_polled_cq_of_one_entry_that_another_thread_resizes() {
    isolated(|| {
        let (_, a, b) = pair(Setup { depth: 256, cq_entries: 1, min_rnr_timer: 1, ..RC });
        let resizes = thread::scope(|scope| {
            let (traffic, mut resizes) = (scope.spawn(|| stream(&a, &b, 1_000_000)), 0);
            for entries in [7, 1, 2, 1, 1].into_iter().cycle().take_while(|_| !traffic.is_finished()) {
                resizes += [&a.send_cq, &b.recv_cq].iter().filter(|cq| cq.resize(entries).is_ok()).count();
                thread::sleep(Duration::from_micros(50));
            }
            resizes
        });
        assert!(resizes > 0 && b.host.context.counters().unwrap().cq_stalls > 500_000);
        [&a, &b].iter().for_each(|end| end.move_to(QpState::Error));
        assert_eq!([drain(&a.send_cq), drain(&b.recv_cq)], [[], []]);
    });
}

/// Sends `count` messages from `a` to `b`. Polls only once both queues are full, and then takes only some
/// completions.
fn stream(a: &End, b: &End, count: u64) {
    let (mut rng, [mut posted, mut ready, mut sent, mut received]) = (fastrand::Rng::with_seed(1), [0; 4]);
    let send =
        |wr_id| a.try_post(wr_id, Operation::Send(Extra::Immediate(wr_id as u32)), 16, SendFlags::SIGNALED);
    while sent < count || received < count {
        let before = sent + received;
        a.net.until(|| {
            ready += (ready..count).take_while(|&wr_id| b.try_receive(wr_id).is_ok()).count() as u64;
            posted += (posted..count).take_while(|&wr_id| send(wr_id).is_ok()).count() as u64;
            for Completion { wr_id, status, extra, .. } in poll(&b.recv_cq, rng.usize(1..400)) {
                assert_eq!((wr_id, status, extra), (received, Success, Extra::Immediate(received as u32)));
                received += 1;
            }
            for outcome in outcomes(&poll(&a.send_cq, rng.usize(1..400))) {
                assert_eq!(outcome, (sent, Success));
                sent += 1;
            }
            sent + received > before
        });
    }
}

#[test]
fn a_message_of_two_gib_arrives() {
    isolated(|| {
        let (_, a, b) = pair(Setup { memory: 1 << 31, mtu: Mtu::Mtu4096, timeout: 20, ..RC });
        // The source is marked only here and there, so that most of it takes no memory.
        let marks = || (0..(1 << 31) - 8).step_by(40_000_003).chain([(1 << 31) - 8]);
        marks().for_each(|at| a.memory.write(at, &(!at).to_ne_bytes()));
        b.receive(1);
        assert_eq!(a.perform_with(&b, SEND, 1 << 31), Success);
        assert_eq!(b.wait(&b.recv_cq, 1)[0].byte_len, 1 << 31);
        marks().for_each(|at| assert_eq!(b.memory.read(at, 8), (!at).to_ne_bytes()));
    });
}

#[test]
fn threads_that_share_a_qp_and_a_cq_get_each_completion_once() {
    isolated(|| {
        let (net, a, b) = pair(Setup { cq_entries: 3, rd_atomic: 16, ..RC });
        let add = || Operation::Atomic(b.memory.remote(0), Atomic::FetchAdd(1));
        let polled = together(4, |thread| {
            let mut polled = Vec::new();
            for wr_id in (0..2000).map(|round| 4 * round + thread) {
                let wr = [a.memory.sge(8 * wr_id, 8)];
                net.until(|| {
                    polled.extend(drain(&a.send_cq));
                    a.qp.post_send(SendWr::new(wr_id, add(), &wr)).is_ok()
                });
            }
            polled
        });
        let mut polled = polled.concat();
        polled.extend(a.sent(8000 - polled.len()));
        polled.sort_unstable_by_key(|&(wr_id, _)| wr_id);
        let mut old: Vec<_> =
            a.memory.read(0, 64_000).as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it)).collect();
        old.sort_unstable();
        assert!(polled == all(0..8000, Success) && old.into_iter().eq(0..8000));
    });
}

#[test]
fn threads_with_their_own_cqs_get_their_messages_in_order_whoever_takes_them_from_the_socket() {
    isolated(|| {
        let net = Net::new();
        together(3, |_| {
            let (a, b) = pair_on(&net, Setup { depth: 256, min_rnr_timer: 1, ..RC });
            stream(&a, &b, 50_000);
        });
        let counters = net.host(1).context.counters().unwrap();
        assert_eq!((counters.rdma_recvs, counters.stray_pkts, counters.icrc_errors), (150_000, 0, 0));
    });
}

#[test]
fn many_threads_make_use_and_destroy_every_kind_of_object() {
    isolated(|| {
        let net = Net::new();
        together(6, |thread| (0..60).for_each(|round| use_everything(&net, 1000 * thread + round)));
    });
}

fn use_everything(net: &Net, seed: u64) {
    let (host, data) = (net.host(1), noise(seed, 5000));
    let (srq, channel) = (host.srq(2, 0), host.context.create_channel().unwrap());
    let cq = host.context.create_cq(1, Some(&channel), seed).unwrap();
    let (a, b) = join(End::new(net, 0, RC), End::with(net, 1, RC, [&host.cq(1), &cq], Some(&srq)));
    let window = host.pd.create_window(WindowType::Two).unwrap();
    let (rkey, place) = (window.rkey().next(), b.memory.remote(8192));
    let bind = Bind { rkey, region: b.memory.key.lkey(), addr: place.addr, length: 5000, access: ALL_RIGHTS };
    assert_eq!(b.perform(Operation::Bind(bind), 0), Success);

    srq.modify(Some(4), None).unwrap();
    srq.post(RecvWr { wr_id: 1, sges: &[b.memory.sge(0, 5000)] }).unwrap();
    cq.arm(false).unwrap();
    a.memory.write(0, &data);
    a.post(1, Operation::Write(urxe::verbs::RemoteAddress { rkey, ..place }, None), 5000);
    a.post(2, Operation::Send(Extra::Invalidate(rkey)), 5000);
    a.send_cq.resize(2).unwrap();
    assert_eq!((channel.next_event().unwrap(), drain(&cq)), (seed, vec![(1, Success)]));
    assert_eq!((a.sent(2), a.perform(b.read_at(8192), 5000)), (all(1..3, Success), Success));
    assert!([&a, &b].iter().all(|end| end.memory.read(0, 5000) == data));

    let (sender, receiver) = pair_on(net, UD);
    receiver.receive(1);
    sender.send(1, 100);
    // UD does not retransmit, and the other threads may fill the socket, so repeat until one arrives.
    net.until(|| !drain(&receiver.recv_cq).is_empty() || sender.perform(SEND, 100) != Success);
    assert_eq!(sender.state(), QpState::Rts);
    // The QPs are destroyed with this under way.
    a.post(3, b.write_at(0), 1 << 16);
}

#[test]
fn steady_traffic_allocates_nothing() {
    isolated(|| {
        let (net, a, b) = pair(RC);
        let (c, d) = pair_on(&net, UD);
        let wait = |cq: &Cq, mut count: usize| {
            net.until(|| {
                b.serve();
                count -= cq.poll_with(count, |completion| assert_eq!(completion.status, Success)).unwrap();
                count == 0
            });
        };
        let round = || {
            [&b, &b, &d].iter().for_each(|end| end.receive(0));
            let add = Operation::Atomic(b.memory.remote(0), Atomic::FetchAdd(1));
            [SEND, b.write_at(0), b.read_at(0), add]
                .into_iter()
                .for_each(|operation| a.post(0, operation, 9000));
            a.qp.post_send(SendWr { payload: Payload::Inline(&[1; 64]), ..SendWr::new(0, SEND, &[]) })
                .unwrap();
            [(&a.send_cq, 5), (&b.recv_cq, 2)].into_iter().for_each(|(cq, count)| wait(cq, count));
            c.send(0, 500);
            [&c.send_cq, &d.recv_cq].into_iter().for_each(|cq| wait(cq, 1));
        };
        (0..2000).for_each(|_| round());
        let before = allocations();
        (0..5000).for_each(|_| round());
        // That is over 150,000 packets. A queue may still grow, once or twice, to hold the largest batch yet.
        let allocated = allocations() - before;
        assert!(allocated < 50, "{allocated} allocations");
    });
}

#[test]
fn posts_after_polls_arrive_with_no_further_call() {
    isolated(|| {
        let (net, a, b) = pair(RC);
        for round in 1..=50 {
            (0..100 * u32::from(round)).for_each(|_| assert_eq!(drain(&a.send_cq), []));
            a.memory.write(0, &[round]);
            (0..10).for_each(|offset| a.post(offset, b.write_at(offset), 1));
            net.until(|| b.memory.read(0, 10) == [round; 10]);
            assert_eq!(a.sent(10), all(0..10, Success));
        }
    });
}

#[test]
fn a_target_that_makes_no_call_is_served_even_after_it_has_polled() {
    isolated(|| {
        let (_, a, b) = pair(RC);
        for round in 0..100 {
            (0..round * 20).for_each(|_| assert_eq!(drain(&b.recv_cq), []));
            a.memory.write(0, &noise(round, 20_000));
            assert_eq!(a.perform(b.write_at(0), 20_000), Success);
            a.memory.write(0, &[0; 20_000]);
            assert_eq!(
                (a.perform(b.read_at(0), 20_000), a.memory.read(0, 20_000)),
                (Success, noise(round, 20_000))
            );
        }
    });
}

#[test]
fn a_lost_packet_is_sent_again_with_no_further_call() {
    isolated(|| {
        let net = Net::new();
        let (mut a, mut b) = (End::new(&net, 0, RC), End::new(&net, 1, RC));
        a.connect(b.host.ip, b.qp.qpn());
        a.memory.write(0, &[1]);
        a.post(1, b.write_at(0), 1);
        net.until(|| b.host.context.counters().unwrap().stray_pkts > 0);
        b.connect(a.host.ip, a.qp.qpn());
        net.until(|| b.memory.read(0, 1) == [1]);
    });
}

#[test]
fn every_gid_in_the_table_carries_traffic() {
    isolated(|| {
        let net = Net::new();
        for (index, gid) in (0..).zip(net.host(0).context.port().unwrap().gids) {
            let (a, b) = (End::new(&net, 0, RC), End::new(&net, 1, RC));
            for (end, peer) in [(&a, &b), (&b, &a)] {
                let [init, rtr, rts] = RC.steps(gid, peer.qp.qpn());
                let rtr = rtr.address(urxe::verbs::AddressVector::new(gid, index));
                [init, rtr, rts].iter().for_each(|step| end.qp.modify(step).unwrap());
            }
            assert_eq!(a.perform(b.read_at(0), 5000), Success, "{gid}");
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn a_forked_childs_exit_does_not_disturb_its_parents_connections() {
    isolated(|| {
        let (net, a, b) = pair(RC);
        // SAFETY: the child only drops its handles and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop((net, a, b));
            std::process::exit(0);
        }
        let ended = rustix::process::waitpid(
            rustix::process::Pid::from_raw(child),
            rustix::process::WaitOptions::empty(),
        );
        assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(0));
        assert_eq!([a.perform(b.write_at(0), 5000), b.perform(a.write_at(0), 5000)], [Success; 2]);
    });
}
