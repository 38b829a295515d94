//! Every interleaving of a few threads: `RUSTFLAGS="--cfg loom" cargo test -p urxe-cq --test loom`.

#![cfg(loom)]

use loom::sync::Arc;
use loom::sync::atomic::{AtomicUsize, Ordering};
use loom::thread::{self, JoinHandle};
use urxe_cq::{Arm, Cq, Wake};

/// Counts the slots that have been released.
struct Hold(Arc<AtomicUsize>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Release);
    }
}

#[derive(Clone)]
struct Queue {
    cq: Arc<Cq<u32, Hold>>,
    freed: Arc<AtomicUsize>,
}

impl Queue {
    /// Makes a queue with room for one entry, and pushes `entries`.
    fn with(entries: &[u32]) -> Self {
        let queue = Self { cq: Arc::new(Cq::new(1)), freed: Arc::default() };
        entries.iter().for_each(|&entry| _ = queue.push(entry));
        queue
    }

    fn push(&self, entry: u32) -> Wake {
        self.cq.producer().push(entry, false, || Hold(self.freed.clone()))
    }

    fn poll(&self, most: usize) -> Vec<u32> {
        let mut entries = Vec::new();
        let _ = self.cq.poll(most, |entry| entries.push(entry));
        entries
    }

    fn spawn<R: 'static>(&self, work: impl FnOnce(Self) -> R + 'static) -> JoinHandle<R> {
        let queue = self.clone();
        thread::spawn(move || work(queue))
    }
}

#[test]
fn a_resize_against_pushes_and_polls_keeps_every_entry_in_order() {
    loom::model(|| {
        let queue = Queue::with(&[1]);
        let producer = queue.spawn(|queue| [2, 3].map(|entry| queue.push(entry)));
        let resizer = queue.spawn(|queue| [3, 1].map(|capacity| queue.cq.resize(capacity)));
        let early = queue.poll(2);
        let _ = (producer.join().unwrap(), resizer.join().unwrap());
        assert_eq!([early, queue.poll(9)].concat(), [1, 2, 3]);
    });
}

#[test]
fn a_program_that_arms_and_then_polls_sees_the_entry_or_is_woken() {
    loom::model(|| {
        let queue = Queue::with(&[]);
        let producer = queue.spawn(|queue| queue.push(1));
        queue.cq.arm(Arm::Any);
        let polled = queue.poll(1);
        assert!(producer.join().unwrap() == Wake::Now || polled == [1]);
    });
}

#[test]
fn one_arming_gives_one_wake_up() {
    loom::model(|| {
        let queue = Queue::with(&[1, 2]);
        queue.cq.arm(Arm::Any);
        let producer = queue.spawn(|queue| queue.push(3));
        let resizer = queue.spawn(|queue| queue.cq.resize(2).unwrap());
        let wakes = [queue.cq.poll(1, drop).1, producer.join().unwrap(), resizer.join().unwrap()];
        assert_eq!(wakes.iter().filter(|&&wake| wake == Wake::Now).count(), 1);
    });
}

#[test]
fn two_pollers_share_the_entries_and_leave_none_behind() {
    loom::model(|| {
        let queue = Queue::with(&[1, 2]);
        let (producer, poller) = (queue.spawn(|queue| queue.push(3)), queue.spawn(|queue| queue.poll(1)));
        let mut entries = [queue.poll(1), poller.join().unwrap()].concat();
        let _ = producer.join().unwrap();
        entries.sort_unstable();
        assert_eq!([entries, queue.poll(9)].concat(), [1, 2, 3]);
    });
}

#[test]
fn an_entry_can_be_polled_once_its_slot_is_free_and_not_before() {
    loom::model(|| {
        let queue = Queue::with(&[1, 2]);
        let resizer = queue.spawn(|queue| queue.cq.resize(2));
        let was_free = queue.freed.load(Ordering::Acquire) == 1;
        let pollable = queue.cq.inspect(|ready, _| ready.count());
        assert!(!was_free || pollable == 2);
        assert!(pollable == 1 || queue.freed.load(Ordering::Acquire) == 1);
        let _ = resizer.join().unwrap();
    });
}

#[test]
fn a_waiting_entry_is_either_withdrawn_or_polled() {
    loom::model(|| {
        let queue = Queue::with(&[1, 2, 3]);
        let resetter = queue.spawn(|queue| queue.cq.withdraw(0..3));
        let early = queue.poll(1);
        let withdrawn = resetter.join().unwrap();
        assert_eq!([early, queue.poll(9)].concat(), [1, 2, 3][..3 - withdrawn]);
        assert_eq!(queue.freed.load(Ordering::Acquire), 2);
    });
}
