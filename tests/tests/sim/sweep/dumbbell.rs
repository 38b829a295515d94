//! Many senders, one bottleneck with a drop-tail queue, and one receiver. The way back has delay alone.
//!
//! Unlike [`Net`](crate::network::Net) it keeps no record and looks at one host for each event, so it
//! can carry millions of packets between a thousand hosts.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use rxe_core::wire::Segments;
use rxe_core::{Instant, Limits, Mtu};
use urxe_runtime::adapter::Settings;

use super::tcp::{self, Tcp};
use crate::network::{Flushed, Frame, envelope};
use crate::rig::Host;
use crate::socket::STOCK_BUFFER;

/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 14 + 20 + 8;
const FIRST_ADDRESS: u32 = 0x0a00_0001;
/// The most that a host wakes up late, for a packet or a timer. The jitter also keeps flows out of lockstep.
const MOST_LATENESS_NANOS: u64 = 40_000;

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub megabits: u64,
    pub round_trip: Duration,
    pub queue_kib: u64,
    pub loss: f64,
    pub is_jumbo: bool,
}

impl Link {
    pub fn mtu(&self) -> Mtu {
        if self.is_jumbo { Mtu::Mtu4096 } else { Mtu::Mtu1024 }
    }

    fn tcp_frame(&self) -> usize {
        14 + if self.is_jumbo { 9000 } else { 1500 }
    }

    fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_nanos(bytes * 8000 / self.megabits)
    }
}

enum Event {
    Frame(Frame),
    Wake(usize),
    TcpAck(usize, u64),
    TcpTimer(usize),
}

struct Node {
    host: Host,
    /// The host's socket: each frame with its time of arrival.
    unread: Vec<(Frame, Instant)>,
    wake_at: Instant,
}

pub struct Flow {
    tcp: Tcp,
    timer: Instant,
    last_ack: Instant,
    pub bytes: u64,
}

pub struct Dumbbell {
    link: Link,
    rng: Rng,
    clock: Rc<Cell<Instant>>,
    flushed: Flushed,
    events: BTreeMap<(Instant, u64), Event>,
    scheduled: u64,
    busy_until: Instant,
    /// The receiver comes first.
    nodes: Vec<Node>,
    pub flows: Vec<Flow>,
    /// How many of urxe's packets the bottleneck has dropped.
    pub dropped: u64,
}

impl Dumbbell {
    pub fn new(link: Link, senders: usize) -> Self {
        let (clock, flushed) = (Rc::default(), Flushed::default());
        let node = |index: usize| {
            let window = Settings::window_for(STOCK_BUFFER);
            let settings = Settings { seed: index as u128, window, lanes: 1, limits: Limits::default() };
            let ip = Ipv4Addr::from_bits(FIRST_ADDRESS + index as u32).into();
            Node {
                host: Host::new(ip, 1, settings, &clock, &flushed),
                unread: Vec::new(),
                wake_at: Instant::NEVER,
            }
        };
        Self {
            link,
            rng: Rng::with_seed(1),
            nodes: (0..=senders).map(node).collect(),
            clock,
            flushed,
            events: BTreeMap::new(),
            scheduled: 0,
            busy_until: Instant::default(),
            flows: Vec::new(),
            dropped: 0,
        }
    }

    pub fn host(&self, index: usize) -> &Host {
        &self.nodes[index].host
    }

    pub fn now(&self) -> Instant {
        self.clock.get()
    }

    pub fn add_tcp(&mut self) {
        self.flows.push(Flow {
            tcp: Tcp::new(self.link.tcp_frame()),
            timer: Instant::NEVER,
            last_ack: Instant::default(),
            bytes: 0,
        });
        self.send_tcp(self.flows.len() - 1, None);
    }

    /// Runs until `end`. `program` is called with the index of each host that has just run.
    pub fn run(&mut self, end: Instant, mut program: impl FnMut(usize, Instant)) {
        (0..self.nodes.len()).for_each(|index| self.after_running(index));
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((now, _), event) = entry.remove_entry();
            self.clock.set(now);
            match event {
                Event::Frame(frame) => {
                    let index = index_of(frame.route.destination);
                    self.nodes[index].unread.push((frame, now));
                    self.wake(index, now);
                }
                Event::Wake(index) if self.nodes[index].wake_at == now => {
                    self.nodes[index].serve(now);
                    program(index, now);
                    self.after_running(index);
                }
                Event::TcpAck(index, number) => {
                    self.flows[index].bytes += (self.link.tcp_frame() - tcp::HEADERS) as u64;
                    self.flows[index].tcp.acknowledged(number, now);
                    self.send_tcp(index, None);
                }
                Event::TcpTimer(index) if self.flows[index].timer == now => {
                    let flow = &mut self.flows[index];
                    flow.timer = Instant::NEVER;
                    let probe = (flow.tcp.deadline() <= now).then(|| flow.tcp.expire(now));
                    self.send_tcp(index, probe);
                }
                Event::Wake(_) | Event::TcpTimer(_) => {}
            }
        }
        self.clock.set(end);
    }

    fn after_running(&mut self, index: usize) {
        let frames = std::mem::take(&mut *self.flushed.lock());
        for frame in frames {
            let is_forward = index_of(frame.route.destination) == 0;
            let departure =
                if is_forward { self.pass_bottleneck(HEADERS + frame.bytes.len()) } else { Some(self.now()) };
            match departure {
                Some(at) => self.schedule(at + self.link.round_trip / 2, Event::Frame(frame)),
                None => self.dropped += 1,
            }
        }
        self.wake(index, self.nodes[index].host.adapter.deadline().max(self.now()));
    }

    fn send_tcp(&mut self, index: usize, probe: Option<u64>) {
        let (now, lateness) = (self.now(), self.lateness());
        for number in probe.into_iter().chain(self.flows[index].tcp.send(now)) {
            if let Some(at) = self.pass_bottleneck(self.link.tcp_frame()) {
                // A flow's ACKs keep their order.
                let at = (at + self.link.round_trip + lateness).max(self.flows[index].last_ack);
                self.flows[index].last_ack = at;
                self.schedule(at, Event::TcpAck(index, number));
            }
        }
        let deadline = self.flows[index].tcp.deadline().max(now);
        if deadline < self.flows[index].timer {
            self.flows[index].timer = deadline;
            self.schedule(deadline, Event::TcpTimer(index));
        }
    }

    /// Returns the time at which a frame of `bytes` has crossed the bottleneck, or `None` if it is dropped.
    fn pass_bottleneck(&mut self, bytes: usize) -> Option<Instant> {
        let end = self.busy_until.max(self.now()) + self.link.time_for(bytes as u64);
        if end - self.now() > self.link.time_for(self.link.queue_kib << 10) || self.rng.f64() < self.link.loss
        {
            return None;
        }
        self.busy_until = end;
        Some(end)
    }

    fn wake(&mut self, index: usize, at: Instant) {
        if at + Duration::from_nanos(MOST_LATENESS_NANOS) < self.nodes[index].wake_at {
            let at = at + self.lateness();
            self.nodes[index].wake_at = at;
            self.schedule(at, Event::Wake(index));
        }
    }

    fn lateness(&mut self) -> Duration {
        // At the highest rates a host has to poll, or its socket buffer would overflow between two looks.
        let most = MOST_LATENESS_NANOS.min(self.link.time_for(STOCK_BUFFER as u64 / 4).as_nanos() as u64);
        Duration::from_nanos(self.rng.u64(..most))
    }

    fn schedule(&mut self, at: Instant, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }
}

impl Node {
    fn serve(&mut self, now: Instant) {
        self.wake_at = Instant::NEVER;
        let mut batch = self.host.adapter.receiving(now);
        for (frame, arrival) in self.unread.drain(..) {
            batch.note_socket(now, now.since(arrival), false);
            batch.packets(&envelope(frame.route), Segments::one(0, &frame.bytes), |_| ());
        }
        drop(batch);
        self.host.adapter.caught_up(now);
        self.host.adapter.progress(now);
    }
}

fn index_of(address: IpAddr) -> usize {
    let IpAddr::V4(address) = address else { panic!("all hosts have IPv4 addresses") };
    (address.to_bits() - FIRST_ADDRESS) as usize
}
