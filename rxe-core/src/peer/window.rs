//! The congestion window: how much may be in flight to one peer. It follows TCP's slow start and
//! congestion avoidance, and is counted in [`packet_cost`].

use crate::{Instant, Interval, Mtu};

const LEAST: u64 = 32 << 10;
const INITIAL: u64 = 128 << 10;
/// What it grows by in a round trip, once it has met loss.
const INCREASE: u64 = 4 << 10;
/// A window that is divided among several peers still leaves each this much.
const LEAST_SHARE: u64 = 16 << 10;
/// The payload of a full GSO send, and the least that one costs.
pub(crate) const GSO_SEND: u32 = 60 << 10;
const LONGEST_TURN: u64 = 4 * GSO_SEND as u64;

/// What each packet of a message takes of the window: about what it takes of a socket buffer.
#[inline]
pub(crate) fn packet_cost(mtu: Mtu, message: u32) -> u32 {
    // The kernel's allocations come in powers of two, and hold its own records too.
    (message.min(mtu.bytes()) + 512).next_power_of_two().clamp(1024, mtu.bytes().max(2048))
}

/// What the packets cost that fill one GSO send, if each costs `packet_cost`.
#[inline]
pub(crate) fn gso_send(mtu: Mtu, packet_cost: u32) -> u32 {
    (packet_cost * (GSO_SEND / mtu.bytes().max(1024))).max(GSO_SEND)
}

/// The most that a QP sends before the next one has a go: about half of `window`, in whole GSO sends.
/// It is never more than `window`.
#[inline]
pub(super) fn turn(window: u64, gso_send: u32) -> u32 {
    let half = (window / 2).min(LONGEST_TURN) as u32;
    if half < GSO_SEND { half } else { (half / gso_send).max(1) * gso_send }
}

pub(super) struct Window {
    cwnd: u64,
    /// Below this, `cwnd` doubles each round trip.
    ssthresh: u64,
    /// What the receiver's socket buffer allows.
    most: u64,
    last_cut: Option<Instant>,
}

impl Window {
    pub fn new(most: u64) -> Self {
        let most = most.max(LEAST);
        Self { cwnd: INITIAL.min(most), ssthresh: most, most, last_cut: None }
    }

    /// Its size while `sharers` windows may be filling one socket buffer.
    #[inline]
    pub fn size(&self, sharers: u32) -> u64 {
        if sharers > 1 { self.cwnd.min((self.most / u64::from(sharers)).max(LEAST_SHARE)) } else { self.cwnd }
    }

    #[inline]
    pub fn grow(&mut self, acknowledged: u64) {
        if self.cwnd < self.most {
            let is_slow_start = self.cwnd < self.ssthresh;
            let growth =
                if is_slow_start { acknowledged } else { (INCREASE * acknowledged).div_ceil(self.cwnd) };
            self.cwnd = (self.cwnd + growth).min(self.most);
        }
    }

    /// Shrinks it to 70%. Signs of congestion within one round trip count as one.
    pub fn cut(&mut self, now: Instant, round_trip: Interval) {
        if self.last_cut.is_none_or(|cut| now.since(cut) > round_trip) {
            self.last_cut = Some(now);
            self.cwnd = (self.cwnd * 7 / 10).max(LEAST);
            self.ssthresh = self.cwnd;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_TRIP: Interval = Interval::from_micros(100);

    /// Its size after a round trip in which all of it was acknowledged.
    fn after_a_round_trip(window: &mut Window) -> u64 {
        window.grow(window.size(1));
        window.size(1)
    }

    #[test]
    fn it_doubles_each_round_trip_up_to_what_the_buffer_allows() {
        let mut window = Window::new(600 << 10);
        assert_eq!([(); 4].map(|()| after_a_round_trip(&mut window) >> 10), [256, 512, 600, 600]);
    }

    #[test]
    fn after_a_cut_it_grows_by_one_packet_each_round_trip() {
        let mut window = Window::new(100 << 10);
        window.cut(Instant::default(), ROUND_TRIP);
        assert_eq!([(); 3].map(|()| after_a_round_trip(&mut window) >> 10), [74, 78, 82]);
    }

    #[test]
    fn it_is_cut_once_a_round_trip_and_never_closes() {
        let mut window = Window::new(100 << 10);
        let sizes = [0, 100, 101, 300, 500, 700].map(|micros| {
            window.cut(Instant::from_nanos(1000 * micros), ROUND_TRIP);
            window.size(1) >> 10
        });
        assert_eq!(sizes, [70, 70, 49, 34, 32, 32]);
    }

    #[test]
    fn sharers_divide_the_buffer_and_not_the_congestion_window() {
        assert_eq!(
            [0, 1, 2, 8, 1000].map(|sharers| Window::new(512 << 10).size(sharers) >> 10),
            [128, 128, 128, 64, 16]
        );
    }

    #[test]
    fn a_turn_is_half_a_window_in_whole_gso_sends() {
        let packets = |mtu: Mtu, message| {
            let cost = packet_cost(mtu, message);
            [32, 128, 256, 1024].map(|kib| turn(kib << 10, gso_send(mtu, cost)) / cost)
        };
        assert_eq!(packets(Mtu::Mtu4096, 1 << 20), [4, 15, 30, 60]);
        assert_eq!(packets(Mtu::Mtu1024, 1 << 20), [8, 60, 60, 120]);
        assert_eq!(packets(Mtu::Mtu1024, 64), [16, 60, 120, 240]);
    }
}
