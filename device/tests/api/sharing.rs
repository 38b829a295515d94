//! One connection, and several threads and tasks.

use std::io::ErrorKind;
use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use urxe::verbs::{Atomic, Operation};
use urxe::{Access, Buffer, Completion, Connection, Options, RemoteAddress};

use crate::{TIMEOUT, connected, next, on_tokio, pair, pair_with};

const ROUNDS: u64 = 300;

/// Increments a word of its own, so that it would notice getting another task's completion.
async fn count(
    mut end: Connection,
    word: RemoteAddress,
    take: impl AsyncFn(&mut Connection, u64) -> Completion,
) {
    for before in 0..ROUNDS {
        let id = end.post(Operation::Atomic(word, Atomic::FetchAdd(1)), [0; 8]).unwrap();
        let done = take(&mut end, id).await;
        assert_eq!((done.id, done.bytes()), (id, Ok(&before.to_ne_bytes()[..])));
    }
}

#[test]
fn threads_and_tasks_of_several_runtimes_each_get_their_own_completions() {
    for (threads, runtimes) in [(4, 0), (0, 2), (2, 2)] {
        let (a, b) = pair_with(Options::default().cq_entries(1));
        let region = b.expose(&Buffer::new(4096).unwrap(), Access::REMOTE_ATOMIC).unwrap();
        let mut words = (0..).map(|index| region.at(index * 8));
        thread::scope(|scope| {
            for word in words.by_ref().take(threads) {
                let end = a.clone();
                scope.spawn(move || on_tokio(count(end, word, async |end, _| next(end))));
            }
            for _ in 0..runtimes {
                let ends: Vec<_> = words.by_ref().take(8).map(|word| (a.clone(), word)).collect();
                scope.spawn(|| {
                    on_tokio(async {
                        let spawn = |(end, word)| {
                            tokio::spawn(count(end, word, async |end, id| {
                                end.completion_of(id).await.unwrap()
                            }))
                        };
                        for task in ends.into_iter().map(spawn).collect::<Vec<_>>() {
                            task.await.unwrap();
                        }
                    });
                });
            }
        });
        assert_eq!(a.outstanding(), 0);
    }
}

#[test]
fn waiting_for_one_request_leaves_the_others_in_order() {
    let (mut a, mut b) = pair();
    let ids = [0, 1, 2].map(|number| a.send([number]).and_then(|_| b.recv(vec![9])).unwrap());
    assert_eq!(b.wait_for(ids[2], TIMEOUT).unwrap().buffer, [2]);
    for (handle, id) in [(&b, ids[2]), (&b.clone(), ids[0])] {
        assert_eq!(handle.wait_for(id, TIMEOUT).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!([next(&mut b).id, next(&mut b).id], ids[..2]);
}

#[test]
fn a_dropped_future_leaves_its_request_and_its_buffer() {
    let (mut a, mut b) = pair();
    let buffer = vec![0; 4];
    let (address, id) = (buffer.as_ptr(), b.recv(buffer).unwrap());
    let done = on_tokio(async {
        tokio::time::timeout(Duration::from_millis(1), b.completion_of(id)).await.unwrap_err();
        a.send("late").unwrap();
        b.completion().await.unwrap()
    });
    assert_eq!((done.id, done.buffer.as_ptr(), done.bytes()), (id, address, Ok(&b"late"[..])));
}

#[test]
fn a_future_that_is_no_longer_polled_holds_up_no_other() {
    let (mut a, mut b) = pair();
    let ids = [(); 2].map(|()| b.recv(vec![0]).unwrap());
    on_tokio(async {
        let mut idle = pin!(b.completion_of(ids[0]));
        assert!(idle.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let _sender = tokio::spawn(async move { (a.send([1]), a.send([2]), a) });
        assert_eq!(b.completion_of(ids[1]).await.unwrap().buffer, [2]);
        assert_eq!(idle.await.unwrap().buffer, [1]);
    });
}

#[test]
fn the_oldest_handle_gets_the_requests_of_one_that_is_dropped() {
    let (mut a, mut oldest) = pair();
    let (mut dropped, mut other) = (oldest.clone(), oldest.clone());
    let (done, last_of_other) = (dropped.recv(vec![0]).unwrap(), other.recv(vec![0]).unwrap());
    let waiting = dropped.recv(vec![0]).unwrap();
    oldest.recv(vec![0]).unwrap();
    a.send([1]).and_then(|_| a.send([2])).unwrap();
    assert_eq!(next(&mut other).id, last_of_other);

    let start = Instant::now();
    let sleeper = thread::spawn(move || (next(&mut oldest), oldest));
    drop(dropped);
    let (inherited, mut oldest) = sleeper.join().unwrap();
    assert!(inherited.id == done && inherited.buffer == [1] && start.elapsed() < TIMEOUT);
    a.send([3]).unwrap();
    assert_eq!((next(&mut oldest).id, oldest.outstanding(), other.outstanding()), (waiting, 1, 0));
}

#[test]
fn completions_that_nobody_takes_push_back() {
    let (mut a, b) = pair_with(Options::default().send_depth(2).recv_depth(1).cq_entries(1));
    let region = b.expose(&Buffer::new(1).unwrap(), Access::REMOTE_READ).unwrap();
    let mut forgetful = a.clone();
    let refused = (0..100).find_map(|_| {
        let posted = forgetful.read(region.at(0), vec![0]).and_then(|_| a.read(region.at(0), vec![0]));
        posted.map(|_| next(&mut a)).err()
    });
    assert_eq!((refused.unwrap().error.kind(), forgetful.outstanding()), (ErrorKind::WouldBlock, 4));
    next(&mut forgetful);
    a.read(region.at(0), vec![0]).unwrap();
}

#[test]
fn only_the_last_handle_disconnects_and_then_every_waiter_wakes() {
    let (client, server) = connected(Options::default());
    let [mut in_thread, mut in_task, mut first] = [(); 3].map(|()| server.clone());
    first.recv(vec![0]).and_then(|_| in_thread.recv(vec![0])).and_then(|_| in_task.recv(vec![0])).unwrap();
    let waiters = [
        thread::spawn(move || on_tokio(async { next(&mut in_thread) })),
        thread::spawn(move || on_tokio(in_task.completion()).unwrap()),
    ];
    let mut last = client.clone();
    drop(client);
    last.send([1]).unwrap();
    assert_eq!(next(&mut first).bytes(), Ok(&[1][..]));
    drop(last);
    assert_eq!(waiters.map(|waiter| waiter.join().unwrap().disconnected), [true; 2]);
}
