//! Many connections among three hosts, over a network that loses, doubles, delays and damages.

use std::collections::BTreeMap;

use super::*;

const HOSTS: usize = 3;
const CONNECTIONS: u32 = 60;

/// What a program has been told of one connection.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Seen {
    Opening,
    Connected,
    Disconnected,
    Over,
}

struct Run {
    seed: u64,
    net: Network,
    random: fastrand::Rng,
    /// If set, programs also reject and release at random, and messages are corrupted.
    unruly: bool,
    in_flight: BTreeMap<(Instant, u64), Transmit>,
    seen: BTreeMap<(usize, CommId), Seen>,
    next_qpn: u32,
    disconnections: u32,
}

impl Run {
    fn new(seed: u64, unruly: bool) -> Self {
        let mut net = Network::new(HOSTS, seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut seen = BTreeMap::new();
        (0..HOSTS).for_each(|host| net.listen(host, Transport::Rc, 8));
        for qpn in 0..CONNECTIONS {
            let (from, to) = (random.usize(..HOSTS), random.usize(..HOSTS));
            let id =
                net.hosts[from].connect(net.now, PortSpace::Tcp, Transport::Rc, path(from, to), &offer(qpn));
            seen.insert((from, id.unwrap()), Seen::Opening);
        }
        Self {
            seed,
            net,
            random,
            unruly,
            in_flight: BTreeMap::new(),
            seen,
            next_qpn: CONNECTIONS,
            disconnections: 0,
        }
    }

    fn finish(&mut self) {
        loop {
            for host in 0..HOSTS {
                while let Some((id, event)) = self.net.hosts[host].poll_event() {
                    self.react(host, id, event);
                }
            }
            self.net.intercept().into_iter().for_each(|transmit| self.launch(transmit));
            let arrival = self.in_flight.keys().next().map_or(Instant::NEVER, |&(time, _)| time);
            match arrival.min(self.net.deadline()) {
                Instant::NEVER => return,
                next => self.net.advance_to(next),
            }
            if arrival == self.net.now {
                let (_, transmit) = self.in_flight.pop_first().unwrap();
                self.net.deliver(&transmit);
            }
        }
    }

    fn launch(&mut self, mut transmit: Transmit) {
        if self.unruly && self.random.u8(..10) == 0 {
            transmit.mad[self.random.usize(..80)] = self.random.u8(..);
        }
        let copies = [0, 0, 1, 1, 1, 1, 1, 1, 2, 2][self.random.usize(..10)];
        for _ in 0..copies {
            let arrival = self.net.now + Duration::from_millis(self.random.u64(..200));
            self.in_flight.insert((arrival, self.random.u64(..)), transmit.clone());
        }
    }

    fn react(&mut self, host: usize, id: CommId, event: Event) {
        let (now, manager) = (self.net.now, &mut self.net.hosts[host]);
        let before = self.seen.get(&(host, id)).copied();
        let after = match (before, &event) {
            (None, Event::Request { .. }) => {
                manager.take_request(id);
                self.next_qpn += 1;
                manager.accept(now, id, &offer(self.next_qpn)).unwrap();
                Seen::Opening
            }
            (Some(Seen::Opening), Event::Accepted(_)) => {
                manager.confirm(now, id).unwrap();
                manager.disconnect(now, id);
                Seen::Connected
            }
            (Some(Seen::Opening), Event::Established) => Seen::Connected,
            (Some(Seen::Connected), Event::Disconnected { timed_out }) if self.unruly || !timed_out => {
                self.disconnections += 1;
                manager.disconnect(now, id);
                Seen::Disconnected
            }
            (Some(Seen::Disconnected), Event::TimeWaitExit) => Seen::Over,
            (
                Some(Seen::Opening),
                Event::Rejected { .. } | Event::Unreachable | Event::Disconnected { .. },
            ) if self.unruly => Seen::Over,
            // A DREQ that implies the RTU raises two events at once.
            (Some(Seen::Over), Event::Disconnected { .. }) if self.unruly => return,
            _ => panic!("seed {}: {event:?} after {before:?}", self.seed),
        };
        let after = if self.unruly && self.random.u8(..8) == 0 { Seen::Over } else { after };
        if after == Seen::Over {
            manager.release(now, id);
        }
        self.seen.insert((host, id), after);
    }
}

#[test]
fn every_connection_is_made_and_ended_once_on_each_side() {
    for seed in 0..200 {
        let mut run = Run::new(seed, false);
        run.finish();
        assert_eq!(
            (run.seen.len() as u32, run.disconnections),
            (2 * CONNECTIONS, 2 * CONNECTIONS),
            "seed {seed}"
        );
        run.net.assert_nothing_is_left(&format!("seed {seed}"));
    }
}

#[test]
fn damaged_messages_and_sudden_releases_keep_events_in_order_and_leak_nothing() {
    for seed in 0..200 {
        let mut run = Run::new(seed, true);
        run.finish();
        for (&(host, id), seen) in &mut run.seen {
            run.net.hosts[host].release(run.net.now, id);
            *seen = Seen::Over;
        }
        run.finish();
        run.net.assert_nothing_is_left(&format!("seed {seed}"));
    }
}
