//! One direction of a link: a drop-tail queue, a line of a fixed rate that may lose frames, and a delay.
//!
//! The queue is served in order at a known rate, so a frame's fate is known as soon as it is offered.

use std::time::Duration;

use fastrand::Rng;

use super::Link;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The frame reaches the other end at this time.
    Arrives(Duration),
    Overflows,
    Lost,
}

/// Times are durations since an arbitrary fixed start.
pub struct Queue {
    link: Link,
    longest_wait: Duration,
    delay: Duration,
    /// When the line will have sent all that it has accepted.
    idle_at: Duration,
    rng: Rng,
}

impl Queue {
    pub fn new(link: &Link, rng: Rng) -> Self {
        let (longest_wait, delay) = (link.time_to_send(link.queue_bytes), link.round_trip() / 2);
        Self { link: link.clone(), longest_wait, delay, idle_at: Duration::ZERO, rng }
    }

    /// Decides a frame's fate. The queue overflows only if it is already over its size, so that a GSO batch
    /// larger than the whole queue can still pass.
    pub fn offer(&mut self, now: Duration, wire_bytes: u32) -> Fate {
        if self.backlog(now) > self.longest_wait {
            return Fate::Overflows;
        }
        self.idle_at = self.idle_at.max(now) + self.link.time_to_send(wire_bytes);
        match 100.0 * self.rng.f64() < self.link.loss_percent {
            true => Fate::Lost,
            false => Fate::Arrives(self.idle_at + self.delay),
        }
    }

    /// How long the line stays busy.
    pub fn backlog(&self, now: Duration) -> Duration {
        self.idle_at.saturating_sub(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::parse;

    /// At 8 Mb/s a byte takes a microsecond.
    fn queue(settings: &str) -> Queue {
        Queue::new(&parse(&format!("rate=8M,rtt=10ms,{settings}")).unwrap()[0], Rng::with_seed(1))
    }

    fn us(count: u64) -> Duration {
        Duration::from_micros(count)
    }

    #[test]
    fn a_frame_takes_its_turn_then_its_length_then_half_the_round_trip() {
        let mut queue = queue("");
        assert_eq!(queue.offer(us(0), 1000), Fate::Arrives(us(6000)));
        assert_eq!(queue.offer(us(400), 100), Fate::Arrives(us(6100)));
        // Time in which the line was idle is not saved up.
        assert_eq!(queue.offer(us(50_000), 1000), Fate::Arrives(us(56_000)));
    }

    #[test]
    fn a_full_queue_drops_the_tail_of_a_burst_and_takes_more_as_it_drains() {
        let mut queue = queue("queue=2500");
        let burst = [(); 5].map(|()| queue.offer(us(0), 1000) == Fate::Overflows);
        assert_eq!(burst, [false, false, false, true, true]);
        assert_eq!(queue.offer(us(499), 1000), Fate::Overflows);
        assert_eq!(queue.offer(us(500), 1000), Fate::Arrives(us(9000)));
    }

    #[test]
    fn an_overloaded_link_carries_its_rate_in_order_with_a_bounded_wait() {
        let (mut queue, mut rng) = (queue("queue=20000"), Rng::with_seed(2));
        let (mut carried, mut last) = (0, us(0));
        for now in (0..1_000_000).step_by(100).map(us) {
            let bytes = rng.u32(84..=1538);
            if let Fate::Arrives(at) = queue.offer(now, bytes) {
                assert!(last < at && at <= now + us(20_000 + 1538 + 5000));
                (carried, last) = (carried + u64::from(bytes), at);
            }
        }
        assert_eq!(us(carried), last - us(5000));
    }

    #[test]
    fn loss_takes_its_share_of_frames_and_they_still_take_time() {
        let mut queue = queue("loss=1%,queue=100M");
        let lost = (0..100_000).filter(|_| queue.offer(us(0), 100) == Fate::Lost).count();
        assert!((900..1100).contains(&lost), "{lost}");
        assert_eq!(queue.backlog(us(0)), Duration::from_secs(10));
    }
}
