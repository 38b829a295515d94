//! Decides whether a thread that waits for a packet spins or sleeps.
//!
//! Waking a sleeping CPU takes about as long as a message's whole trip, so in dense traffic a thread spins
//! briefly. Spins that find nothing are limited to a small share of the time.

use rxe_core::{Instant, Interval};

/// After a packet that came within this time of the last, a thread spins for the next instead of sleeping.
const DENSE_TRAFFIC: Interval = Interval::from_micros(2000);
/// A spin lasts at least this long and at least `SPIN_LOOKS` reads. The count decides on a slow machine,
/// where a sleep costs more too.
const SPIN: Interval = Interval::from_micros(100);
const SPIN_LOOKS: u32 = 64;
/// A spin that loses its CPU for this long is sharing it with a thread that does not sleep.
const PREEMPTED: Interval = Interval::from_micros(1000);
/// After a spin that found nothing or was preempted, spinning stops for this multiple of the time lost.
const SPIN_BACKOFF: u32 = 16;
const LONGEST_SPIN_BACKOFF: Interval = Interval::from_millis(100);
const LOOKS_BEFORE_YIELD: u32 = 4;

#[derive(Clone, Copy)]
pub struct Spin {
    last_packet: Option<Instant>,
    current: Option<Current>,
    not_before: Instant,
}

#[derive(Clone, Copy)]
struct Current {
    began: Instant,
    last_look: Instant,
    looks: u32,
}

impl Spin {
    pub const NEW: Self = Self { last_packet: None, current: None, not_before: Instant::from_nanos(0) };

    pub fn is_on(&self) -> bool {
        self.current.is_some()
    }

    /// Returns true if the thread should yield before its next read. The thread that it waits for, or has
    /// just woken, may need the same CPU.
    pub fn should_yield(&self) -> bool {
        self.current.is_some_and(|current| current.looks % LOOKS_BEFORE_YIELD == 1)
    }

    /// Restarts the current spin, so that time spent on other work does not count as preemption.
    pub fn resume(&mut self, now: Instant) {
        self.current = self.current.map(|_| Current { began: now, last_look: now, looks: 0 });
    }

    /// Stops spinning, because another thread takes over the sockets. Any back-off stays in force.
    pub fn stop(&mut self) {
        (self.current, self.last_packet) = (None, None);
    }

    /// Records the outcome of one read of the sockets.
    pub fn note(&mut self, now: Instant, has_received: bool) {
        if let Some(Current { began, last_look, looks }) = self.current {
            self.current = Some(Current { began, last_look: now, looks: looks + 1 });
            if looks > 0 && now.since(last_look) > PREEMPTED {
                self.back_off(now, now.since(last_look));
            } else if !has_received && looks >= SPIN_LOOKS && now.since(began) >= SPIN {
                self.back_off(now, now.since(began));
            }
        }
        if has_received {
            let is_dense = self.last_packet.replace(now).is_some_and(|last| now.since(last) < DENSE_TRAFFIC);
            let next = Current { began: now, last_look: now, looks: 0 };
            self.current = (is_dense && now >= self.not_before).then_some(next);
        }
    }

    fn back_off(&mut self, now: Instant, lost: Interval) {
        self.current = None;
        self.not_before = now + (lost * SPIN_BACKOFF).min(LONGEST_SPIN_BACKOFF);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the share of 10 s that is spent spinning, if a packet arrives every `gap` µs and a read takes
    /// 1 µs.
    fn share_spent(gap: u64) -> f64 {
        let (mut spin, mut spent) = (Spin::NEW, 0);
        for time in 1..=10_000_000 {
            spent += u32::from(spin.is_on());
            if spin.is_on() || time % gap == 0 {
                spin.note(Instant::from_nanos(time * 1000), time % gap == 0);
            }
        }
        f64::from(spent) / 1e7
    }

    #[test]
    fn dense_traffic_is_spun_for_and_sparse_traffic_costs_little() {
        assert!(share_spent(50) > 0.99);
        assert!([150, 500, 1900].map(share_spent).iter().all(|&share| share < 0.06));
        assert_eq!(share_spent(2500), 0.0);
    }

    #[test]
    fn a_spin_that_loses_its_cpu_is_not_tried_again_soon() {
        let mut spin = Spin::NEW;
        let mut look = |micros: u64, has_received| {
            spin.note(Instant::from_nanos(micros * 1000), has_received);
            spin.is_on()
        };
        assert_eq!([look(10, true), look(20, true), look(21, false)], [false, true, true]);
        assert_eq!([look(3021, true), look(3030, true)], [false, false]);
        assert_eq!([look(60_000, true), look(60_010, true)], [false, true]);
    }

    #[test]
    fn a_back_off_outlasts_a_hand_over() {
        let (mut spin, at) = (Spin::NEW, |micros: u64| Instant::from_nanos(micros * 1000));
        spin.back_off(at(3000), Interval::from_micros(3000));
        spin.stop();
        [4000, 4010].into_iter().for_each(|micros| spin.note(at(micros), true));
        assert!(!spin.is_on());
    }
}
