//! Packets of equal size share a GSO send, so streams are sent in forms that have such packets.

use std::time::Duration;

use rxe_core::wire::{Body, Position};
use rxe_core::{Lkey, Mapping, Sge};

use crate::packets::{agreed_pair, strange_pair};
use crate::rig::{IOVA, PD};
use crate::shared::fixture::*;

fn positions(end: &End) -> Vec<Position> {
    let position =
        |(_, body)| if let Body::Write(at, ..) | Body::ReadResponse(at, _) = body { Some(at) } else { None };
    end.packets().into_iter().filter_map(position).collect()
}

#[test]
fn a_write_within_the_span_of_those_ahead_of_it_goes_as_one_message_a_packet() {
    let (_, a, b) = pair(RC);
    a.memory.write(0, &noise(1, 2000));
    (0..).zip([0, 8000, 4000]).for_each(|(wr_id, offset)| a.post(wr_id, b.write_at(offset), 2000));
    assert_eq!(
        (a.sent(3), b.memory.read(4000, 2001)),
        (all(0..3, Success), [noise(1, 2000), vec![0]].concat())
    );
    assert_eq!(
        positions(&a),
        [Position::First, Position::Last, Position::First, Position::Last, Position::Only, Position::Only]
    );
}

#[test]
fn a_write_with_immediate_data_reports_its_whole_length() {
    let (_, a, b) = pair(RC);
    for wr_id in 0..2 {
        b.receive(wr_id);
        a.post(wr_id, Operation::Write(b.memory.remote(0), Some(1)), 3000);
    }
    assert!(b.wait(&b.recv_cq, 2).iter().all(|completion| completion.byte_len == 3000));
}

#[test]
fn a_refused_write_places_no_byte_even_behind_good_ones() {
    let ((_, a, b), last) = (pair(RC), (1 << 16) - 2048);
    a.memory.write(2048, &[1; 3000]);
    (0..2).for_each(|wr_id| a.post(wr_id, b.write_at(last), 2048));
    a.qp.post_send(SendWr::new(2, b.write_at(last), &[a.memory.sge(2048, 3000)])).unwrap();
    assert_eq!((a.sent(3)[2], b.memory.read(last as usize, 2048)), ((2, RemoteAccessError), vec![0; 2048]));
}

#[test]
fn a_refused_write_places_no_byte_after_its_key_has_got_smaller_bounds() {
    let (_, a, b) = pair(RC);
    (0..2).for_each(|wr_id| a.post(wr_id, b.write_at(0), 3000));
    assert_eq!(a.sent(2), all(0..2, Success));
    let smaller = b.host.region(2048, ALL_RIGHTS);
    b.host
        .adapter
        .reregister(b.memory.key, PD, Mapping::new(smaller.bytes.clone(), IOVA, ALL_RIGHTS).unwrap())
        .unwrap();
    a.memory.write(0, &[1; 3000]);
    assert_eq!((a.perform(b.write_at(0), 3000), smaller.read(0, 2048)), (RemoteAccessError, vec![0; 2048]));
}

#[test]
fn a_finished_write_does_not_vouch_for_bounds_while_a_later_one_is_in_flight() {
    let (net, a, b) = pair(RC);
    a.post(0, b.write_at(0), 3000);
    net.run(Duration::from_micros(15));
    a.post(1, b.write_at(0), 2048);
    assert_eq!(a.sent(1), [(0, Success)]);
    let smaller = b.host.region(2048, ALL_RIGHTS);
    net.run(Duration::from_micros(6));
    let mapping = Mapping::new(smaller.bytes.clone(), IOVA, ALL_RIGHTS).unwrap();
    b.host.adapter.reregister(b.memory.key, PD, mapping).unwrap();
    a.memory.write(0, &[1; 3000]);
    a.post(2, b.write_at(0), 3000);
    assert_eq!(
        (a.sent(2), smaller.read(0, 2048)),
        (vec![(1, Success), (2, RemoteAccessError)], vec![0; 2048])
    );
}

#[test]
fn the_responses_to_a_urxe_are_all_alike_and_those_to_another_stack_are_standard() {
    use Position::*;
    for (pair, expected) in
        [(agreed_pair as fn(_) -> _, [Only; 4]), (strange_pair, [First, Middle, Middle, Last])]
    {
        let (_, a, b) = pair(RC);
        b.memory.write(0, &noise(1, 4000));
        assert_eq!((a.perform(b.read_at(0), 4000), a.memory.read(0, 4000)), (Success, noise(1, 4000)));
        assert!(positions(&b).ends_with(&expected), "{:?}", positions(&b));
    }
}

#[test]
fn datagrams_gather_in_a_stream_and_not_in_an_exchange() {
    for setup in [UD, UC] {
        let (_, a, b) = pair(setup);
        let leaves_at_once = || {
            let before = a.packets().len();
            a.qp.post_or_gather(SendWr { target: a.target, ..SendWr::new(0, SEND, &[]) }).unwrap();
            a.packets().len() > before
        };
        for _ in 0..10 {
            assert!(leaves_at_once());
            a.receive(0);
            b.send(0, 8);
            a.received(1);
        }
        assert_eq!([(); 6].map(|()| leaves_at_once()), [true, true, true, true, false, false]);
    }
}

#[test]
fn a_rare_signaled_request_ends_a_gathering_and_a_frequent_one_does_not() {
    for (unsignaled, sent) in [(4, 1), (40, 42)] {
        let (_, a, b) = pair(Setup { depth: 64, ..RC });
        let post =
            |flags| a.qp.post_or_gather(SendWr { flags, ..SendWr::new(0, b.write_at(0), &[]) }).unwrap();
        post(SendFlags::SIGNALED);
        (0..unsignaled).for_each(|_| post(SendFlags::empty()));
        assert_eq!(a.packets().len(), 1);
        post(SendFlags::SIGNALED);
        assert_eq!(a.packets().len(), sent);
    }
}

/// Posts 8-byte requests from successive places in `end`'s memory, to be sent together.
fn gather_series(end: &End, count: u64, mut change: impl FnMut(u64, &mut Sge) -> (Operation, SendFlags)) {
    for wr_id in 0..count {
        let mut sge = end.memory.sge(8 * wr_id, 8);
        let (operation, flags) = change(wr_id, &mut sge);
        end.qp.gather(SendWr { flags, target: end.target, ..SendWr::new(wr_id, operation, &[sge]) }).unwrap();
    }
}

#[test]
fn each_message_of_a_series_keeps_its_own_address_immediate_data_and_flags() {
    let (_, a, b) = pair(RC);
    a.memory.write(0, &noise(1, 96));
    (0..12).for_each(|wr_id| b.receive(wr_id));
    gather_series(&a, 12, |wr_id, _| {
        let flags = [SendFlags::empty(), SendFlags::SOLICITED, SendFlags::SIGNALED][wr_id as usize % 3];
        (Operation::Write(b.memory.remote(8 * wr_id), Some(wr_id as u32)), flags)
    });
    let extras = b.wait(&b.recv_cq, 12).into_iter().map(|completion| completion.extra);
    assert_eq!(extras.collect::<Vec<_>>(), (0..12).map(Extra::Immediate).collect::<Vec<_>>());
    assert_eq!(
        (a.sent(4), b.memory.read(0, 96)),
        ([2, 5, 8, 11].map(|wr_id| (wr_id, Success)).into(), noise(1, 96))
    );
    let flags: Vec<_> = a.headers().iter().map(|header| (header.solicited, header.ack_request)).collect();
    assert_eq!(flags, [(false, false), (true, false), (false, true)].repeat(4));
}

#[test]
fn a_wrong_key_within_a_series_fails_that_request_and_sends_none_behind_it() {
    let (_, a, b) = pair(RC);
    a.memory.write(0, &[1; 96]);
    gather_series(&a, 12, |wr_id, sge| {
        sge.lkey = if wr_id == 5 { Lkey(0) } else { sge.lkey };
        (b.write_at(8 * wr_id), SendFlags::SIGNALED)
    });
    assert_eq!(
        a.sent(12),
        [all(0..5, Success), all(5..6, LocalProtectionError), all(6..12, Flushed)].concat()
    );
    assert_eq!(b.memory.read(0, 96), [vec![1; 40], vec![0; 56]].concat());
}

#[test]
fn a_fence_within_a_series_waits_for_the_read_before_it() {
    let (net, a, b) = pair(RC);
    a.post(0, b.read_at(0), 8);
    gather_series(&a, 8, |wr_id, _| {
        (b.write_at(64), if wr_id == 4 { SendFlags::FENCE } else { SendFlags::empty() })
    });
    a.host.adapter.progress(net.now());
    assert_eq!(a.packets().len(), 1 + 4);
    net.settle();
    assert_eq!(positions(&a).len(), 8);
}
