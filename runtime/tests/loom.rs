//! Every interleaving of the background thread going to sleep with callers that bring its deadline closer.
//!
//! That is the one thing that the runtime decides without a lock. The policy runs under one, in the simulator.

#[path = "../src/driver/timer.rs"]
#[allow(dead_code, reason = "leases set the timer under their own lock")]
mod timer;

use std::sync::atomic::Ordering::{self, SeqCst};

use loom::sync::atomic::{self, fence};
use loom::sync::{Arc, MutexGuard};
use loom::thread;
use rxe_core::Instant;
use timer::{Kernel, WakeTimer};

struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// Loom treats a `SeqCst` access as a weaker one, but models fences, so these wrappers add them.
macro_rules! atomics {
    ($($name:ident: $value:ty),*) => {$(
        struct $name(atomic::$name);

        impl $name {
            fn new(value: $value) -> Self {
                Self(atomic::$name::new(value))
            }

            fn load(&self, order: Ordering) -> $value {
                self.0.load(order)
            }

            fn store(&self, value: $value, order: Ordering) {
                self.0.store(value, order);
                if order == SeqCst {
                    fence(SeqCst);
                }
            }
        }
    )*};
}

atomics!(AtomicBool: bool, AtomicU64: u64);

struct Device {
    timer: WakeTimer,
    /// Each caller has a lane.
    deadlines: [AtomicU64; 2],
    /// When the kernel is going to end the sleep.
    is_woken: AtomicBool,
    wakes_at: AtomicU64,
}

impl Device {
    fn deadline(&self) -> Instant {
        Instant::from_nanos(self.deadlines[0].load(SeqCst).min(self.deadlines[1].load(SeqCst)))
    }
}

impl Kernel for Device {
    fn wake(&self) {
        self.is_woken.store(true, SeqCst);
    }

    fn wake_at(&self, at: Instant) {
        self.wakes_at.store(at.as_nanos(), SeqCst);
    }
}

const MILLISECOND: u64 = 1_000_000;

/// The timer has fired at 1 ms, and the thread goes to sleep again while two callers set these deadlines.
fn check(deadlines: [u64; 2]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (never, now) = (Instant::NEVER.as_nanos(), Instant::from_nanos(MILLISECOND));
        let device = Arc::new(Device {
            timer: WakeTimer::new(),
            deadlines: [never; 2].map(AtomicU64::new),
            is_woken: AtomicBool::new(false),
            wakes_at: AtomicU64::new(never),
        });
        device.timer.begin_sleep(|| now, Instant::default(), &*device);
        device.wakes_at.store(never, SeqCst);
        let callers = [0, 1].map(|lane| {
            let device = device.clone();
            thread::spawn(move || {
                device.deadlines[lane].store(deadlines[lane], SeqCst);
                device.timer.note_change(|| device.deadline(), &*device);
            })
        });
        device.timer.end_sleep(now, &*device);
        let sleeps = device.timer.begin_sleep(|| device.deadline(), now, &*device);
        for caller in callers {
            caller.join().unwrap();
        }
        let is_in_time = device.wakes_at.load(SeqCst) <= device.deadline().as_nanos();
        assert!(!sleeps || device.is_woken.load(SeqCst) || is_in_time, "the thread sleeps past a deadline");
    });
}

#[test]
fn work_that_becomes_due_wakes_the_thread() {
    check([0, 5 * MILLISECOND]);
}

#[test]
fn the_timer_is_left_at_the_earliest_deadline() {
    check([3 * MILLISECOND, 5 * MILLISECOND]);
}
