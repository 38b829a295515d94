//! Sleeping until a completion, in a thread or in a task.

use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};
use urxe::{CompletionKind, Connection, Options};

use crate::{TIMEOUT, next, pair};

const ROUNDS: u32 = 2000;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// A lost wake-up shows as a wait that ends only with its timeout.
fn ping_pong(mut take: impl FnMut(&mut Connection) -> urxe::Completion) {
    let (mut a, mut b) = pair();
    let echo = thread::spawn(move || {
        for _ in 0..ROUNDS {
            b.recv(vec![0; 4]).unwrap();
            let message = next(&mut b);
            b.send(message.buffer).unwrap();
            next(&mut b).bytes().unwrap();
        }
    });
    for round in 0..ROUNDS {
        let start = Instant::now();
        a.recv(vec![0; 4]).unwrap();
        a.send(round.to_be_bytes()).unwrap();
        let (sent, echoed) = (take(&mut a), take(&mut a));
        assert_eq!((sent.kind, echoed.bytes()), (CompletionKind::Send, Ok(&round.to_be_bytes()[..])));
        assert!(start.elapsed() < TIMEOUT);
    }
    echo.join().unwrap();
}

#[test]
fn a_thread_misses_no_wake_up() {
    ping_pong(next);
}

#[test]
fn a_task_misses_no_wake_up() {
    let runtime = runtime();
    ping_pong(|a| {
        runtime.block_on(async { tokio::time::timeout(TIMEOUT, a.completion()).await.unwrap().unwrap() })
    });
}

/// With several connections on one device, its thread wakes the tasks of a batch without their descriptors.
#[test]
fn connections_that_change_between_tasks_and_threads_miss_no_wake_up() {
    let (runtime, context) =
        (Builder::new_multi_thread().enable_all().build().unwrap(), pair().0.context().clone());
    let exchange = || {
        let (mut a, mut b) = Connection::pair(&context, Options::default()).unwrap();
        for round in 0..ROUNDS / 4 {
            let start = Instant::now();
            b.recv(vec![0; 4]).unwrap();
            a.send(round.to_be_bytes()).unwrap();
            for (end, awaits) in [(&mut b, round % 2 == 0), (&mut a, round % 3 == 0)] {
                let awaited = |end: &mut Connection| {
                    runtime.block_on(async {
                        tokio::time::timeout(TIMEOUT, end.completion()).await.unwrap().unwrap()
                    })
                };
                let completion = if awaits { awaited(end) } else { next(end) };
                assert_eq!(completion.bytes(), Ok(&round.to_be_bytes()[..]));
            }
            assert!(start.elapsed() < TIMEOUT);
        }
    };
    thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(exchange)));
}

#[test]
fn a_wait_sleeps_until_its_timeout_and_leaves_the_work_posted() {
    let (mut a, mut b) = pair();
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let timeout = Duration::from_millis(200);
    b.recv(vec![0; 1]).unwrap();
    // The second round starts with the event of the first on the channel.
    for _ in 0..2 {
        b.recv(vec![0; 1]).unwrap();
        let (start, cpu_before) = (Instant::now(), cpu());
        assert_eq!(b.wait(timeout).unwrap_err().errno(), libc::ETIMEDOUT);
        assert!(start.elapsed() >= timeout && cpu() - cpu_before < timeout / 10);
        a.send([7]).unwrap();
        assert_eq!(b.wait(Duration::MAX).unwrap().bytes(), Ok(&[7][..]));
    }
}

#[test]
fn waiting_for_nothing_fails_at_once() {
    let (mut a, _b) = pair();
    assert_eq!(a.wait(Duration::MAX).unwrap_err().errno(), libc::EINVAL);
    assert_eq!(runtime().block_on(a.completion()).unwrap_err().errno(), libc::EINVAL);
}

#[test]
fn a_cancelled_future_takes_nothing_and_ties_to_no_runtime() {
    let (mut a, mut b) = pair();
    let first = runtime();
    b.recv(vec![0; 1]).unwrap();
    {
        let _inside = first.enter();
        let mut future = pin!(b.completion());
        assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        a.send([1]).unwrap();
        next(&mut a);
    }
    runtime().block_on(async {
        assert_eq!(b.completion().await.unwrap().bytes(), Ok(&[1][..]));
        b.recv(vec![0; 1]).unwrap();
        // The spawned task runs only once this one sleeps.
        let _sender = tokio::spawn(async move { (a.send([2]), a) });
        assert_eq!(b.completion().await.unwrap().bytes(), Ok(&[2][..]));
    });
}

#[test]
fn a_busy_connection_lets_other_tasks_run() {
    let (mut a, _b) = pair();
    a.drain().unwrap();
    runtime().block_on(async {
        let other = tokio::spawn(async {});
        for _ in 0..10_000 {
            a.recv(Vec::new()).unwrap();
            a.completion().await.unwrap();
        }
        assert!(other.is_finished());
    });
}
