//! The worst case: what it breaks, and what it must keep.

use std::time::Duration;

use rxe_core::{Atomic, Limits};

use crate::shared::fixture::*;

const SEEDS: std::ops::Range<u64> = 0..20;
const LEN: usize = 3000;

fn worst_pair(seed: u64) -> (Net, End, End) {
    let net = Net::with_limits(Limits::worst_case(seed));
    let (a, b) = pair_on(&net, RC);
    (net, a, b)
}

/// Asserts that some seeds make `is_broken` true, and some do not.
#[track_caller]
fn depends_on_the_seed(is_broken: impl Fn(&Net, &End, &End) -> bool) {
    let is_broken = |&seed: &u64| {
        let (net, a, b) = worst_pair(seed);
        is_broken(&net, &a, &b)
    };
    let count = SEEDS.filter(is_broken).count();
    assert!(0 < count && count < SEEDS.count(), "{count} seeds");
}

fn post_at(end: &End, wr_id: u64, operation: Operation, offset: u64, flags: SendFlags) {
    let sges = [end.memory.sge(offset, LEN as u32)];
    end.qp.post_send(SendWr { flags, ..SendWr::new(wr_id, operation, &sges) }).unwrap();
}

fn receive_at(end: &End, wr_id: u64, offset: u64) {
    end.qp.post_recv(RecvWr { wr_id, sges: &[end.memory.sge(offset, 2 * LEN as u32)] }).unwrap();
}

#[test]
fn a_receive_holds_garbage_until_it_is_polled_and_keeps_the_bytes_beyond_its_message() {
    let (net, a, b) = worst_pair(1);
    let (message, before) = (noise(1, LEN), noise(2, 2 * LEN));
    a.memory.write(0, &message);
    b.memory.write(0, &before);
    receive_at(&b, 1, 0);
    let garbage = b.memory.read(0, 2 * LEN);
    assert_ne!(garbage[..8], before[..8]);
    assert_eq!(a.perform(SEND, LEN as u32), Success);
    net.settle();
    assert_eq!(b.memory.read(0, 2 * LEN), garbage);
    assert_eq!(drain(&b.recv_cq), [(1, Success)]);
    assert_eq!(b.memory.read(0, 2 * LEN), [&message[..], &before[LEN..]].concat());
}

#[test]
fn an_unsignaled_read_shows_its_data_once_a_later_completion_is_polled() {
    let (net, a, b) = worst_pair(1);
    b.memory.write(0, &noise(1, LEN));
    post_at(&a, 1, b.read_at(0), 0, SendFlags::empty());
    post_at(&a, 2, b.write_at(8000), 8000, SendFlags::SIGNALED);
    net.run(Duration::from_millis(20));
    assert_ne!(a.memory.read(0, LEN), noise(1, LEN));
    assert_eq!(drain(&a.send_cq), [(2, Success)]);
    assert_eq!(a.memory.read(0, LEN), noise(1, LEN));
}

#[test]
fn a_peer_reads_back_what_it_has_sent_though_nobody_has_polled_it() {
    for seed in SEEDS {
        let (_net, a, b) = worst_pair(seed);
        a.memory.write(0, &noise(1, LEN));
        receive_at(&b, 1, 0);
        post_at(&a, 1, SEND, 0, SendFlags::empty());
        post_at(&a, 2, b.read_at(0), 8000, SendFlags::SIGNALED);
        assert_eq!(a.sent(1), [(2, Success)]);
        assert_eq!(a.memory.read(8000, LEN), noise(1, LEN));
    }
}

#[test]
fn deregistering_puts_delivered_data_in_place_and_ends_all_access() {
    let (net, a, b) = worst_pair(1);
    let region = b.host.region(4 * LEN, ALL_RIGHTS);
    let bytes = region.bytes.clone();
    for wr_id in 0..2 {
        b.qp.post_recv(RecvWr { wr_id, sges: &[region.sge(wr_id * LEN as u64, LEN as u32)] }).unwrap();
    }
    a.memory.write(0, &noise(1, LEN));
    assert_eq!(a.perform(SEND, LEN as u32), Success);
    drop(region);
    assert_eq!(bytes.with(|bytes| bytes[..LEN].to_vec()), noise(1, LEN));
    b.move_to(QpState::Error);
    net.settle();
    assert_eq!(drain(&b.recv_cq), [(0, Success), (1, Flushed)]);
}

#[test]
fn a_send_buffer_may_be_read_after_the_post_has_returned() {
    depends_on_the_seed(|_, a, b| {
        a.post(1, b.write_at(0), 8);
        a.memory.write(0, &[7; 8]);
        a.sent(1);
        b.memory.read(0, 8) == [7; 8]
    });
}

#[test]
fn one_qp_may_overtake_another() {
    depends_on_the_seed(|net, a, b| {
        let second = End::with(net, 0, RC, [&a.send_cq, &a.recv_cq], None);
        let (a2, b2) = join(second, End::new(net, 1, RC));
        a.post(1, b.write_at(0), 8);
        a2.post(2, b2.write_at(0), 8);
        a.sent(2)[0].0 == 2
    });
}

/// Returns true if a READ sees the data of the WRITE that was posted after it.
fn read_sees_later_write(a: &End, b: &End, flags: SendFlags) -> bool {
    a.memory.write(8000, &[7; LEN]);
    post_at(a, 1, b.read_at(0), 0, SendFlags::empty());
    post_at(a, 2, b.write_at(0), 8000, flags | SendFlags::SIGNALED);
    assert_eq!(a.sent(1), [(2, Success)]);
    a.memory.read(0, LEN) != [0; LEN]
}

#[test]
fn only_a_fence_keeps_a_write_behind_a_read() {
    depends_on_the_seed(|_, a, b| read_sees_later_write(a, b, SendFlags::empty()));
    for seed in SEEDS {
        let (_net, a, b) = worst_pair(seed);
        assert!(!read_sees_later_write(&a, &b, SendFlags::FENCE));
    }
}

#[test]
fn a_relaxed_write_lands_in_any_order_but_before_its_ack() {
    for access in [ALL_RIGHTS, ALL_RIGHTS | Access::RELAXED_ORDERING] {
        let is_out_of_order = |&seed: &u64| {
            let (_net, a, b) = worst_pair(seed);
            let region = b.host.region(LEN, access);
            a.memory.write(0, &noise(1, LEN));
            assert_eq!(a.perform(Operation::Write(region.remote(0), None), LEN as u32), Success);
            assert_eq!(region.read(0, LEN), noise(1, LEN));
            !region.bytes.writes().is_sorted_by_key(|write| write.start)
        };
        assert_eq!(SEEDS.filter(is_out_of_order).count() > 0, access != ALL_RIGHTS);
    }
}

#[test]
fn flushes_trickle_in_in_order_and_before_the_last_wqe_event() {
    let net = Net::with_limits(Limits::worst_case(1));
    let (cq, srq) = (net.host(0).cq(64), net.host(0).srq(4, 0));
    let (a, _b) = join(End::with(&net, 0, RC, [&cq, &cq], Some(&srq)), End::new(&net, 1, RC));
    (0..8).for_each(|wr_id| a.send(wr_id, 8));
    a.move_to(QpState::Error);
    let mut batches = Vec::new();
    net.until(|| {
        let has_event = a.events() == [EventKind::LastWqeReached];
        batches.push(drain(&cq));
        has_event
    });
    assert!(batches[0].is_empty() && batches.iter().all(|batch| batch.len() <= 1));
    assert_eq!(batches.concat(), all(0..8, Flushed));
}

#[test]
fn a_reset_loses_no_late_completion() {
    let (_net, _a, b) = worst_pair(1);
    (0..4).for_each(|wr_id| receive_at(&b, wr_id, wr_id * 8000));
    b.move_to(QpState::Error);
    b.move_to(QpState::Reset);
    assert_eq!(drain(&b.recv_cq), all(0..4, Flushed));
}

#[test]
fn a_failure_keeps_only_its_defined_fields() {
    let (_net, _a, b) = worst_pair(1);
    receive_at(&b, 9, 0);
    b.move_to(QpState::Error);
    let failed = b.wait(&b.recv_cq, 1)[0];
    assert_eq!((failed.wr_id, failed.status, failed.qpn), (9, Flushed, b.qp.qpn()));
    assert!(failed.kind != rxe_core::CompletionKind::Receive && failed.byte_len > 2 * LEN as u32);
}

#[test]
fn queues_are_larger_than_asked_and_inline_room_is_not() {
    let (_net, a, _b) = worst_pair(1);
    let (got, asked) = (a.qp.query().unwrap().capacity, RC.capacity());
    assert!(got.max_send_wr > asked.max_send_wr && got.max_recv_wr > asked.max_recv_wr);
    assert!(a.send_cq.core.capacity() > RC.cq_entries && a.host.srq(4, 0).attr().max_wr > 4);
    assert_eq!(got.max_inline_data, asked.max_inline_data);
    assert_eq!((0..).take_while(|&wr_id| a.try_receive(wr_id).is_ok()).count(), got.max_recv_wr as usize);
}

/// Runs a correct program of random requests over a lossy link, and returns the times of its packets.
fn run_correct_program(seed: u64) -> Vec<rxe_core::Instant> {
    let (net, a, b) = worst_pair(seed);
    net.set_faults(crate::network::Faults {
        loss: 0.02,
        duplication: 0.02,
        reordering: 0.02,
        ..Default::default()
    });
    let relaxed = b.host.region(LEN, ALL_RIGHTS | Access::RELAXED_ORDERING);
    let (mut rng, mut remote, mut sum) = (fastrand::Rng::with_seed(seed), vec![0; LEN], 0u64);
    for _ in 0..10 {
        // Each request gets its own buffer, paired with what that must hold once the last request has
        // completed.
        let (mut local, mut messages, mut follows_read) = (Vec::new(), Vec::new(), false);
        for (wr_id, offset) in (0..8).map(|wr_id| (wr_id, wr_id * 8000)) {
            let mut data = noise(rng.u64(..), LEN);
            a.memory.write(offset as usize, &data);
            let mut flags = if wr_id == 7 { SendFlags::SIGNALED } else { SendFlags::empty() };
            let operation = match rng.u8(..4) {
                0 => {
                    receive_at(&b, offset, offset);
                    messages.push((offset, data.clone()));
                    SEND
                }
                1 => {
                    flags.set(SendFlags::FENCE, std::mem::take(&mut follows_read));
                    remote.clone_from(&data);
                    Operation::Write(relaxed.remote(0), None)
                }
                2 => {
                    (follows_read, data) = (true, remote.clone());
                    Operation::Read(relaxed.remote(0))
                }
                _ => {
                    data[..8].copy_from_slice(&sum.to_ne_bytes());
                    sum += 1;
                    Operation::Atomic(b.memory.remote(65000), Atomic::FetchAdd(1))
                }
            };
            post_at(&a, wr_id, operation, offset, flags);
            local.push((offset, data));
            net.run(Duration::from_micros(rng.u64(..1000)));
        }
        assert_eq!(a.sent(1), [(7, Success)], "seed {seed}");
        assert!(
            local.iter().all(|(offset, data)| a.memory.read(*offset as usize, LEN) == *data),
            "seed {seed}"
        );
        assert_eq!(relaxed.read(0, LEN), remote, "seed {seed}");
        for (offset, data) in messages {
            assert_eq!(b.received(1), [(offset, Success)], "seed {seed}");
            assert_eq!(b.memory.read(offset as usize, LEN), data, "seed {seed}");
        }
    }
    net.record().iter().map(|sent| sent.at).collect()
}

#[test]
fn a_correct_program_passes_and_its_seed_repeats_it() {
    (0..200).for_each(|seed| drop(run_correct_program(seed)));
    assert_eq!(run_correct_program(1), run_correct_program(1));
}
