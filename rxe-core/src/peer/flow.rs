//! Flow control: a bound on what may lie unread in the receiver's socket buffer.
//!
//! The buffer holds only what has arrived, and not what is on the path. So the window is our share of
//! the buffer plus what the path holds: the delivery rate times the round trip, without the time that
//! packets wait in sockets. On one host that is the share alone. A receiver that stalls on a long
//! path loses one path's worth at most. All of this counts [`Size::buffer`](super::Size).

use std::ops::Range;

use super::size::GSO_PAYLOAD;
use crate::Interval;

/// Lower bounds on a receiver's buffer, and on one sender's share of it.
const LEAST_BUFFER: u64 = 32 << 10;
const LEAST_SHARE: u64 = 16 << 10;
/// The delivery rate is the highest of this many rounds, as in BBR, so that one stall does not lower it.
const RATE_ROUNDS: usize = 8;
/// The window allows for a path that holds up to this multiple of what was measured. Otherwise it would limit
/// slow start to growing by one buffer share in each round trip.
const MOST_HEADROOM: f64 = 2.0;
/// How much a round raises the headroom if the receiver kept up, and lowers it if not. Dropping all headroom
/// at each pause of the receiver cost READs a third of their rate at 5 Gb/s and 2 ms.
const HEADROOM_INCREASE: f64 = 1.0 / 8.0;
const HEADROOM_DECREASE: f64 = 1.0 / 4.0;
/// How much `FlowWindow::fraction` recovers in each round in which the receiver kept up.
const RECOVERY: f64 = 1.0 / 16.0;
const LEAST_FRACTION: f64 = 1.0 / 16.0;
/// The approximate part of a round trip spent building and reading a GSO send, during which it is not on the
/// path.
const PROCESSING: Interval = Interval::from_micros(150);

/// What flow control needs to know of a round trip that has ended.
pub(super) struct Delivery {
    pub bytes: u64,
    pub duration: Interval,
    /// True if the sender had more to send than it was allowed to.
    pub was_limited: bool,
    /// The least time that a packet waited in the receiver's socket.
    pub least_wait: Interval,
}

pub(super) struct FlowWindow {
    /// What the receiver's buffer allows all senders together.
    buffer: u64,
    /// The fraction of `buffer` that we use. Other hosts' senders fill it too, which only overflows reveal,
    /// so each overflow halves this.
    fraction: f64,
    headroom: f64,
    /// The delivery rates of recent rounds in bytes a nanosecond, newest first.
    rates: [f64; RATE_ROUNDS],
    on_path: u64,
}

impl FlowWindow {
    pub fn new(buffer: u64) -> Self {
        let buffer = buffer.max(LEAST_BUFFER);
        Self { buffer, fraction: 1.0, headroom: MOST_HEADROOM, rates: [0.0; RATE_ROUNDS], on_path: 0 }
    }

    pub fn set_buffer(&mut self, buffer: u64) {
        self.buffer = buffer.max(LEAST_BUFFER);
    }

    /// Returns how much may lie unread while `sharers` windows of this process fill one buffer.
    #[inline]
    pub fn share(&self, sharers: u32) -> u64 {
        let share = (self.buffer as f64 * self.fraction) as u64;
        if sharers > 1 { share / u64::from(sharers) } else { share }.max(LEAST_SHARE)
    }

    #[inline]
    pub fn size(&self, sharers: u32) -> u64 {
        self.share(sharers) + self.on_path
    }

    /// Returns the most that a QP sends in one turn: about half the window, in whole GSO sends of `gso_send`
    /// bytes, so that the receiver reads one half while the other is built.
    #[inline]
    pub fn turn(&self, sharers: u32, gso_send: u64) -> u64 {
        let half = (self.size(sharers) / 2).min(4 * GSO_PAYLOAD);
        if half < GSO_PAYLOAD { half } else { (half / gso_send).max(1) * gso_send }
    }

    /// Updates the window at the end of a round. `path` is the recent round trip without waits in sockets,
    /// and the delay that the window allows for is clamped to `bounds`.
    pub fn end_round(&mut self, delivery: Delivery, path: Interval, bounds: Range<Interval>) {
        let rate = delivery.bytes as f64 / delivery.duration.as_nanos().max(1) as f64;
        // A program that had little to send says nothing of what the path can carry.
        if delivery.was_limited || rate > self.rate() {
            self.rates.rotate_right(1);
            self.rates[0] = rate;
        }
        let backlog = rate * delivery.least_wait.as_nanos() as f64;
        if backlog > self.share(1) as f64 / 2.0 {
            self.lower_headroom();
        } else {
            self.headroom = (self.headroom + HEADROOM_INCREASE).min(MOST_HEADROOM);
            self.fraction = (self.fraction + RECOVERY).min(1.0);
        }
        let path = self.headroom * path.as_nanos() as f64 - PROCESSING.as_nanos() as f64;
        let path = path.min(bounds.end.as_nanos() as f64).max(bounds.start.as_nanos() as f64);
        self.on_path = (self.rate() * path) as u64;
    }

    /// Shrinks the window because the receiver's socket has overflowed.
    pub fn overflowed(&mut self) {
        self.fraction = (self.fraction / 2.0).max(LEAST_FRACTION);
        self.lower_headroom();
    }

    fn lower_headroom(&mut self) {
        self.headroom = (self.headroom - HEADROOM_DECREASE).max(1.0);
    }

    fn rate(&self) -> f64 {
        self.rates.into_iter().fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mtu;
    use crate::peer::Size;

    const SHARE: u64 = 100_000;

    /// Returns the window after a round at one byte a nanosecond.
    fn after_a_round(window: &mut FlowWindow, path_micros: u64, wait_micros: u64) -> u64 {
        let (path, least_wait) = (Interval::from_micros(path_micros), Interval::from_micros(wait_micros));
        let duration = path + least_wait;
        window.end_round(
            Delivery { bytes: duration.as_nanos(), duration, was_limited: true, least_wait },
            path,
            path..path * 10,
        );
        window.size(1)
    }

    #[test]
    fn on_one_host_the_window_is_little_more_than_the_share() {
        assert_eq!(after_a_round(&mut FlowWindow::new(SHARE), 20, 0), SHARE + 20_000);
    }

    #[test]
    fn a_long_path_adds_what_it_holds_and_room_to_grow_until_the_receiver_lags() {
        let mut window = FlowWindow::new(SHARE);
        assert_eq!(after_a_round(&mut window, 2000, 0), SHARE + 3_850_000);
        let lagging = [(); 5].map(|()| after_a_round(&mut window, 2000, 5000) - SHARE);
        assert_eq!(lagging, [3_350_000, 2_850_000, 2_350_000, 2_000_000, 2_000_000]);
    }

    #[test]
    fn sharers_divide_the_buffer() {
        let shares = [0, 1, 2, 8, 1000].map(|sharers| FlowWindow::new(512 << 10).size(sharers) >> 10);
        assert_eq!(shares, [512, 512, 256, 64, 16]);
    }

    #[test]
    fn a_turn_is_half_a_window_in_whole_gso_sends() {
        let packets = |mtu: Mtu, length| {
            let packet = Size::of_packet(mtu, length);
            let turn = |kib: u64| FlowWindow::new(kib << 10).turn(1, packet.gso_send(mtu).buffer);
            [32, 128, 256, 1024].map(|kib| turn(kib) / packet.buffer)
        };
        assert_eq!(packets(Mtu::Mtu4096, 1 << 20), [4, 15, 30, 60]);
        assert_eq!(packets(Mtu::Mtu1024, 1 << 20), [8, 60, 60, 120]);
        assert_eq!(packets(Mtu::Mtu1024, 64), [16, 60, 120, 240]);
    }
}
