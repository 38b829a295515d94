//! A posted buffer comes back exactly once, whatever happens.

use urxe::verbs::{Extra, Operation};
use urxe::{Access, Buffer, CompletionKind, Options, Status};

use crate::{next, pair, pair_with};

#[test]
fn the_very_vector_comes_back_whole_and_can_be_posted_again() {
    let (mut a, mut b) = pair();
    let mut buffer = vec![0; 64];
    let address = buffer.as_ptr();
    for message in ["a long first message", "", "short"] {
        let id = b.recv(buffer).unwrap();
        a.send(message).unwrap();
        let done = next(&mut b);
        assert_eq!((done.id, done.bytes()), (id, Ok(message.as_bytes())));
        assert_eq!((done.buffer.as_ptr(), done.buffer.len()), (address, 64));
        assert_eq!(next(&mut a).buffer, message.as_bytes());
        buffer = done.buffer;
    }
}

#[test]
fn a_full_queue_hands_the_buffer_back_and_keeps_the_others() {
    let (mut a, mut b) = pair_with(Options::default().send_depth(1).recv_depth(1));
    a.send("first").unwrap();
    let refused = a.send("second").unwrap_err();
    assert_eq!(
        (refused.error.errno(), &refused.buffer[..], a.outstanding()),
        (libc::ENOMEM, &b"second"[..], 1)
    );
    a.recv(vec![1]).unwrap();
    assert_eq!(a.recv(vec![2]).unwrap_err().buffer, [2]);

    b.recv(vec![0; 8]).unwrap();
    assert_eq!(next(&mut a).bytes(), Ok(&b"first"[..]));
    assert_eq!(a.send(refused.buffer), Ok(2));
}

#[test]
fn a_buffer_past_the_largest_message_is_refused_not_cut() {
    let (mut a, _b) = pair();
    let len = a.context().limits().message as usize + 1;
    let refused = a.recv(vec![0; len]).unwrap_err();
    assert_eq!((refused.error.errno(), refused.buffer.len()), (libc::EINVAL, len));
}

#[test]
fn a_drain_gives_every_buffer_in_order_through_a_cq_of_one() {
    let (mut a, mut b) = pair_with(Options::default().cq_entries(1));
    (0..100).for_each(|number| drop(a.recv(vec![number])));
    (0..3).for_each(|number| drop(b.send([number])));
    (0..3).for_each(|_| assert_eq!(next(&mut b).status, Status::Success));
    (100..200).for_each(|number| drop(a.send([number])));

    let (mut done, sends): (Vec<_>, Vec<_>) = a.drain().unwrap().into_iter().partition(|done| done.id < 100);
    done.extend(sends);
    assert!(done.iter().map(|done| done.buffer[0]).eq(0..200));
    assert!(
        done.iter().all(|done| done.status == if done.id < 3 { Status::Success } else { Status::Flushed })
    );
    assert_eq!((a.outstanding(), a.poll(), a.drain()), (0, Ok(None), Ok(Vec::new())));

    a.send("late").unwrap();
    let late = next(&mut a);
    assert_eq!((late.status, &late.buffer[..]), (Status::Flushed, &b"late"[..]));
}

#[test]
fn a_message_never_passes_the_end_of_its_buffer() {
    let (mut a, mut b) = pair();
    let mut buffer = vec![7; 4];
    buffer.reserve(64);
    b.recv(buffer).unwrap();
    b.recv(vec![8]).unwrap();
    a.send("too long").unwrap();
    let (failed, flushed) = (next(&mut b), next(&mut b));
    assert!(failed.bytes().unwrap_err().to_string().contains("LocalLengthError"));
    assert_eq!((failed.buffer.len(), flushed.status, flushed.buffer), (4, Status::Flushed, vec![8]));
    assert_eq!(next(&mut a).status, Status::RemoteInvalidRequest);
}

#[test]
fn immediate_data_comes_with_sends_and_writes() {
    let (mut a, mut b) = pair();
    let region = b.expose(&Buffer::new(8).unwrap(), Access::REMOTE_WRITE).unwrap();
    (0..2).for_each(|_| drop(b.recv(vec![0; 8])));
    a.post(Operation::Send(Extra::Immediate(1)), "abc").unwrap();
    a.post(Operation::Write(region.at(0), Some(2)), "abcd").unwrap();
    let (sent, written) = (next(&mut b), next(&mut b));
    assert_eq!((sent.immediate, sent.bytes()), (Some(1), Ok(&b"abc"[..])));
    assert_eq!((written.kind, written.immediate, written.len), (CompletionKind::ReceiveWrite, Some(2), 4));
    assert_eq!(written.bytes(), Ok(&[][..]));
}

#[test]
fn a_region_is_open_only_as_asked_to_its_own_peer_and_while_it_lives() {
    let write = |access, offset, keep: bool, own_peer: bool| {
        let (mut a, b) = pair();
        let (_, other) = urxe::Connection::pair(a.context(), Options::default()).unwrap();
        let memory = Buffer::new(8).unwrap();
        let region = if own_peer { &b } else { &other }.expose(&memory, access).unwrap();
        let (to, _region) = (region.at(offset), keep.then_some(region));
        a.write(to, [1; 8]).unwrap();
        let (status, mut seen) = (next(&mut a).status, [0; 8]);
        memory.read(0, &mut seen).unwrap();
        (status, seen)
    };
    let refused = (Status::RemoteAccessError, [0; 8]);
    assert_eq!(write(Access::REMOTE_WRITE, 0, true, true), (Status::Success, [1; 8]));
    assert_eq!(write(Access::REMOTE_READ, 0, true, true), refused);
    assert_eq!(write(Access::REMOTE_WRITE, 1, true, true), refused);
    assert_eq!(write(Access::REMOTE_WRITE, 0, false, true), refused);
    assert_eq!(write(Access::REMOTE_WRITE, 0, true, false), refused);
}
