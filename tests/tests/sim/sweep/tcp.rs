//! A bulk TCP flow as Linux runs it, to measure urxe against: CUBIC, selective ACKs, and TSO bursts of
//! about 1 ms. It shares no code with urxe's controller. A lost segment is replaced by a new one, since only
//! the count of those that arrive matters.

use std::collections::VecDeque;
use std::time::Duration;

use rxe_core::Instant;

/// Ethernet, IPv4, and TCP with timestamps.
pub const HEADERS: usize = 14 + 20 + 32;
const LEAST_RTO: Duration = Duration::from_millis(200);

pub struct Tcp {
    /// In segments.
    cwnd: f64,
    ssthresh: f64,
    w_max: f64,
    w_reno: f64,
    /// When the cubic curve began, and its K.
    epoch: Option<(Instant, f64)>,
    most_burst: usize,
    srtt: Option<f64>,
    next: u64,
    /// The first segment that left after the latest cut.
    recover: u64,
    in_flight: VecDeque<(u64, Instant)>,
    last_progress: Instant,
    backoff: u32,
}

impl Tcp {
    pub fn new(frame: usize) -> Self {
        Self {
            cwnd: 10.0,
            ssthresh: f64::INFINITY,
            w_max: 0.0,
            w_reno: 0.0,
            epoch: None,
            most_burst: 65_536 / frame,
            srtt: None,
            next: 0,
            recover: 0,
            in_flight: VecDeque::new(),
            last_progress: Instant::default(),
            backoff: 0,
        }
    }

    /// The numbers of the segments to send now.
    pub fn send(&mut self, now: Instant) -> std::ops::Range<u64> {
        let (first, room) = (self.next, (self.cwnd as usize).saturating_sub(self.in_flight.len()));
        let per_milli = self.srtt.map_or(0.0, |srtt| 1.2 * self.cwnd / srtt / 1000.0) as usize;
        if self.in_flight.is_empty() {
            self.last_progress = now;
        } else if room < per_milli.clamp(2, self.most_burst).min(self.cwnd as usize / 3) {
            return first..first;
        }
        self.next += room as u64;
        self.in_flight.extend((first..self.next).map(|number| (number, now)));
        first..self.next
    }

    pub fn acknowledged(&mut self, number: u64, now: Instant) {
        while let Some((oldest, sent_at)) = self.in_flight.pop_front_if(|(oldest, _)| *oldest <= number) {
            if oldest == number {
                let sample = (now - sent_at).as_secs_f64();
                self.srtt = Some(self.srtt.map_or(sample, |srtt| srtt + (sample - srtt) / 8.0));
                (self.last_progress, self.backoff) = (now, 0);
            }
            match (oldest >= self.recover, oldest == number) {
                (true, true) => self.grow(now),
                (true, false) => self.cut(),
                (false, _) => {}
            }
        }
    }

    fn grow(&mut self, now: Instant) {
        if self.cwnd < self.ssthresh {
            self.cwnd += 1.0;
            return;
        }
        let (start, k) = *self.epoch.get_or_insert((now, ((self.w_max - self.cwnd).max(0.0) / 0.4).cbrt()));
        let t = (now - start).as_secs_f64() + self.srtt.unwrap_or(0.0);
        self.w_reno += 0.53 / self.cwnd;
        let target = (0.4 * (t - k).powi(3) + self.w_max).clamp(self.cwnd, 1.5 * self.cwnd);
        self.cwnd = self.w_reno.max(self.cwnd + (target - self.cwnd) / self.cwnd);
    }

    fn cut(&mut self) {
        self.w_max = if self.cwnd < self.w_max { 0.85 * self.cwnd } else { self.cwnd };
        self.cwnd = (0.7 * self.cwnd).max(2.0);
        (self.ssthresh, self.w_reno, self.epoch, self.recover) = (self.cwnd, self.cwnd, None, self.next);
    }

    /// A tail loss probe comes first, and then timeouts that double.
    pub fn deadline(&self) -> Instant {
        match (self.srtt, self.backoff) {
            (Some(srtt), 0) => self.last_progress + Duration::from_secs_f64(2.0 * srtt + 0.002),
            (_, backoff) => self.last_progress + LEAST_RTO * (1 << backoff.saturating_sub(1).min(8)),
        }
    }

    /// Returns the number of a segment to send.
    pub fn expire(&mut self, now: Instant) -> u64 {
        if self.backoff > 0 || self.srtt.is_none() {
            self.cut();
            self.cwnd = 1.0;
            self.in_flight.clear();
        }
        (self.last_progress, self.backoff, self.next) = (now, self.backoff + 1, self.next + 1);
        self.in_flight.push_back((self.next - 1, now));
        self.next - 1
    }
}
