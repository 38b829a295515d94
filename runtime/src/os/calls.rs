//! Tracks which threads are inside a verb, so that the device's descriptors are not closed under them.
//!
//! A descriptor's number is free for the program's next file as soon as it is closed. A verb that was under way
//! would then send its packets there.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use urxe_net::ProcessStatic;

/// Threads share this many counters, so that few of them write to one cache line.
const COUNTERS: usize = 16;
/// How long to wait for running verbs. A slower one is blocked on something other than a descriptor, such as
/// a destroy that awaits an acknowledgement.
const LONGEST_CALL: Duration = Duration::from_secs(1);
const STEP: Duration = Duration::from_micros(100);

#[derive(Default)]
struct Calls {
    counts: [CachePadded<AtomicU32>; COUNTERS],
    is_paused: AtomicBool,
}

static CALLS: ProcessStatic<Calls> = ProcessStatic::new();

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn is_inside() -> bool {
    IS_INSIDE.get()
}

/// Marks the current thread as inside a verb until it is dropped.
pub struct Call(Option<&'static AtomicU32>);

impl Call {
    #[inline]
    pub fn begin() -> Self {
        let (is_nested, address) = IS_INSIDE.with(|own| (own.replace(true), std::ptr::from_ref(own).addr()));
        if is_nested {
            return Self(None);
        }
        // Threads' storage is spaced by a whole number of pages, often a multiple of `COUNTERS`. Dividing by
        // 17 first spreads them.
        let calls = CALLS.get();
        let count = &*calls.counts[(address >> 12) % (COUNTERS + 1) % COUNTERS];
        count.fetch_add(1, SeqCst);
        while calls.is_paused.load(SeqCst) {
            count.fetch_sub(1, SeqCst);
            std::thread::sleep(STEP);
            count.fetch_add(1, SeqCst);
        }
        Self(Some(count))
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if let Some(count) = self.0 {
            count.fetch_sub(1, Release);
            IS_INSIDE.set(false);
        }
    }
}

/// Runs `work` once other threads' verbs have returned. New verbs wait until it is done.
pub fn pause(work: impl FnOnce()) {
    let calls = CALLS.get();
    while calls.is_paused.swap(true, SeqCst) {
        std::thread::sleep(STEP);
    }
    let (start, was_inside) = (Instant::now(), IS_INSIDE.replace(true));
    let under_way = || calls.counts.iter().map(|count| count.load(SeqCst)).sum::<u32>();
    while under_way() > was_inside.into() && start.elapsed() < LONGEST_CALL {
        std::thread::sleep(STEP);
    }
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    IS_INSIDE.set(was_inside);
    calls.is_paused.store(false, SeqCst);
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

#[test]
fn a_pause_overlaps_with_no_call() {
    let (inside, is_done) = (AtomicU32::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let (_call, _nested) = (Call::begin(), Call::begin());
                    inside.fetch_add(1, SeqCst);
                    std::thread::yield_now();
                    inside.fetch_sub(1, SeqCst);
                }
            });
        }
        let mut most = 0;
        for _ in 0..50 {
            std::thread::yield_now();
            pause(|| most = most.max(inside.load(SeqCst)));
        }
        is_done.store(true, SeqCst);
        assert_eq!(most, 0);
    });
}
