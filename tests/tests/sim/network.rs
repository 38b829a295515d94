//! Hosts joined by a link that misbehaves as its seed says, and the clock that they share.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rxe_core::wire::{Envelope, Header, Room, Segments, Wire, icrc};
use rxe_core::{Instant, Limits, Qpn, Route};
use urxe_runtime::adapter::{self, Adapter, Settings};
use urxe_runtime::os::sync::Mutex;

use crate::plain::PlainHost;
use crate::rig::Host;
use crate::socket::{Socket, Unread};

pub const UDP_PORT: u16 = 4791;
pub const LATENCY: Duration = Duration::from_micros(10);
/// How long anything may take before it counts as hung.
const HANG_LIMIT: Duration = Duration::from_secs(120);

/// The most packets that a host reads from its socket in one step.
const READ_AT_ONCE: usize = 32;

/// A packet that has been handed to the link.
#[derive(Clone)]
pub struct Frame {
    pub route: Route,
    pub sender: Qpn,
    pub bytes: Vec<u8>,
}

impl Frame {
    /// A packet with any content and a right ICRC.
    pub fn sealed(route: Route, mut bytes: Vec<u8>) -> Self {
        icrc::seal(&envelope(route), 0, &mut bytes);
        Self { route, sender: Qpn::default(), bytes }
    }

    pub fn header(&self) -> Header {
        Header::parse(&self.bytes).expect("the device sends a malformed packet").0
    }
}

pub fn envelope(route: Route) -> Envelope {
    Envelope { route, source_port: UDP_PORT, destination_port: UDP_PORT }
}

/// Frames that the devices have flushed and the link has not yet taken.
pub type Flushed = Arc<Mutex<Vec<Frame>>>;

/// One lane's transmit side of the link.
pub struct Tap {
    /// A run of packets, and the length of each.
    reserved: Option<(Frame, usize)>,
    batch: Vec<Frame>,
    flushed: Flushed,
}

impl Tap {
    pub fn new(flushed: &Flushed) -> Self {
        Self { reserved: None, batch: Vec::new(), flushed: flushed.clone() }
    }
}

impl Tap {
    fn room(&mut self, route: &Route, len: usize, count: u32, sender: Qpn) -> Room<'_> {
        // Numbered as GSO would, and dirty as a reused buffer is.
        let (identification, bytes) = (self.batch.len() as u16, vec![0xdd; len * count as usize]);
        let (run, _) = self.reserved.insert((Frame { route: *route, sender, bytes }, len));
        Room { bytes: &mut run.bytes, identification, source_port: UDP_PORT, destination_port: UDP_PORT }
    }
}

impl Wire for Tap {
    fn reserve(&mut self, route: &Route, _: Qpn, len: usize, sender: Qpn) -> Room<'_> {
        self.room(route, len, 1, sender)
    }

    /// A run ends with its batch, as at the end of a GSO send.
    fn reserve_run(&mut self, route: &Route, _: &Header, len: usize, most: u32, sender: Qpn) -> Room<'_> {
        self.room(route, len, most.min(7 - self.batch.len() as u32 % 7), sender)
    }

    fn commit(&mut self) {
        let Some((run, len)) = self.reserved.take() else { return };
        self.batch.extend(run.bytes.chunks(len).map(|bytes| Frame { bytes: bytes.to_vec(), ..run }));
    }
}

impl adapter::Link for Tap {
    fn flush(&mut self) -> bool {
        self.flushed.lock().append(&mut self.batch);
        true
    }

    fn take_oversized(&mut self) -> Option<Qpn> {
        None
    }
}

/// The chance that each of these happens to a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    pub loss: f32,
    pub duplication: f32,
    pub corruption: f32,
    /// The next few packets overtake the packet.
    pub reordering: f32,
    /// The packet arrives milliseconds late.
    pub delay: f32,
    /// The packet gets an ECN congestion mark.
    pub marking: f32,
}

/// A switch port in front of each host.
#[derive(Clone, Copy)]
pub struct Bottleneck {
    pub per_packet: Duration,
    /// A packet that finds this many queued is dropped.
    pub buffer: u32,
    /// A packet that finds this many queued gets an ECN mark.
    pub mark_from: u32,
}

impl Bottleneck {
    /// A port that spaces packets out, but never drops or marks one.
    pub const SLOW: Self =
        Self { per_packet: Duration::from_micros(1), buffer: u32::MAX, mark_from: u32::MAX };
}

/// A line of the link's record of all that was sent.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at: Instant,
    pub sender: Qpn,
    pub header: Header,
}

type Filter = Box<dyn FnMut(&mut Frame) -> bool>;

#[derive(Default)]
struct Link {
    rng: Rng,
    faults: Faults,
    bottleneck: Option<Bottleneck>,
    /// The delay that each packet has on top of [`LATENCY`].
    more_latency: Duration,
    busy_until: BTreeMap<IpAddr, Instant>,
    filter: Option<Filter>,
    /// By time of arrival, and then by order of sending.
    flying: BTreeMap<(Instant, u64), Frame>,
    launched: u64,
    record: Vec<Sent>,
}

impl Link {
    fn launch(&mut self, mut frame: Frame, now: Instant) {
        self.record.push(Sent { at: now, sender: frame.sender, header: frame.header() });
        if !self.filter.as_mut().is_none_or(|filter| filter(&mut frame)) {
            return;
        }
        let Some(departure) = self.pass_bottleneck(&mut frame, now) else { return };
        if self.rng.f32() < self.faults.duplication {
            self.mistreat(frame.clone(), departure);
        }
        self.mistreat(frame, departure);
    }

    fn pass_bottleneck(&mut self, frame: &mut Frame, now: Instant) -> Option<Instant> {
        let Some(Bottleneck { per_packet, buffer, mark_from }) = self.bottleneck else { return Some(now) };
        let busy_until = self.busy_until.entry(frame.route.destination).or_default();
        let waiting = (*busy_until - now).div_duration_f32(per_packet) as u32;
        if waiting >= mark_from {
            mark(frame);
        }
        (waiting < buffer).then(|| {
            *busy_until = now.max(*busy_until) + per_packet;
            *busy_until
        })
    }

    fn mistreat(&mut self, mut frame: Frame, departure: Instant) {
        let Self { rng, faults, .. } = self;
        if rng.f32() < faults.loss {
            return;
        }
        if rng.f32() < faults.corruption {
            let at = rng.usize(..frame.bytes.len());
            frame.bytes[at] ^= 1 << rng.u8(..8);
        }
        if rng.f32() < faults.marking {
            mark(&mut frame);
        }
        let late = match rng.f32() {
            draw if draw < faults.delay => rng.u64(..50_000),
            draw if draw < faults.delay + faults.reordering => rng.u64(..30),
            _ => 0,
        };
        self.fly(frame, departure + LATENCY + self.more_latency + Duration::from_micros(late));
    }

    fn fly(&mut self, frame: Frame, arrival: Instant) {
        self.launched += 1;
        self.flying.insert((arrival, self.launched), frame);
    }
}

/// Sets the ECN congestion mark, but like a switch only on an ECN-capable packet.
fn mark(frame: &mut Frame) {
    if frame.route.traffic_class & 3 != 0 {
        frame.route.traffic_class |= 3;
    }
}

#[derive(Clone)]
pub struct Net(Rc<Inner>);

struct Inner {
    hosts: Vec<Host>,
    plain: OnceCell<PlainHost>,
    sockets: RefCell<Vec<Socket>>,
    clock: Rc<Cell<Instant>>,
    flushed: Flushed,
    link: RefCell<Link>,
    /// Steps in a row in which no time has passed and nothing was sent.
    idle_steps: Cell<u32>,
}

impl Net {
    /// Two hosts on a faultless IPv4 link.
    pub fn new() -> Self {
        Self::seeded(0, 2, false)
    }

    /// Makes a network with large socket buffers. With an odd seed, the QPs have to take turns at the
    /// smallest window.
    pub fn seeded(seed: u64, hosts: u8, ipv6: bool) -> Self {
        let window = if seed.is_multiple_of(2) { 1 << 20 } else { 0 };
        Self::build(seed, hosts, ipv6, (8 << 20, window), Limits::default())
    }

    /// Makes a network whose hosts have socket buffers of `bytes`, and the window that a real device chooses
    /// for that.
    pub fn with_buffers(seed: u64, hosts: u8, bytes: usize) -> Self {
        Self::build(seed, hosts, false, (bytes, Settings::window_for(bytes)), Limits::default())
    }

    pub fn with_limits(limits: Limits) -> Self {
        Self::build(0, 2, false, (8 << 20, 1 << 20), limits)
    }

    fn build(seed: u64, hosts: u8, ipv6: bool, (buffer, window): (usize, u64), limits: Limits) -> Self {
        let (rng, clock, flushed) = (Rng::with_seed(!seed), Rc::default(), Flushed::default());
        let address = |number: u8| match ipv6 {
            true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()).into(),
            false => Ipv4Addr::new(192, 0, 2, number).into(),
        };
        let settings = |number: u8| {
            let (seed, lanes) = (u128::from(seed) << 8 | u128::from(number), 1 + seed as usize % 3);
            Settings { seed, window, lanes, limits }
        };
        let sockets = RefCell::new((0..hosts).map(|_| Socket::new(buffer)).collect());
        let hosts = (1..=hosts).map(|n| Host::new(address(n), n, settings(n), &clock, &flushed)).collect();
        let link = RefCell::new(Link { rng, ..Link::default() });
        let (plain, idle_steps) = (OnceCell::new(), Cell::new(0));
        Self(Rc::new(Inner { hosts, plain, sockets, clock, flushed, link, idle_steps }))
    }

    pub fn set_plain_host(&self, host: PlainHost) {
        assert!(self.0.plain.set(host).is_ok(), "a network has one plain host at most");
    }

    pub fn host(&self, index: usize) -> &Host {
        &self.0.hosts[index]
    }

    pub fn now(&self) -> Instant {
        self.0.clock.get()
    }

    /// Returns the link, after giving it all frames that have been sent so far.
    fn link(&self) -> std::cell::RefMut<'_, Link> {
        let mut link = self.0.link.borrow_mut();
        for frame in self.0.flushed.lock().drain(..) {
            if let Some(plain) = self.0.plain.get() {
                plain.overhear(&frame);
            }
            link.launch(frame, self.now());
            self.0.idle_steps.set(0);
        }
        link
    }

    pub fn set_faults(&self, faults: Faults) {
        self.link().faults = faults;
    }

    pub fn is_faulty(&self) -> bool {
        self.link().faults != Faults::default()
    }

    pub fn set_latency(&self, latency: Duration) {
        self.link().more_latency = latency - LATENCY;
    }

    pub fn set_bottleneck(&self, bottleneck: Bottleneck) {
        self.link().bottleneck = Some(bottleneck);
    }

    /// From now on `filter` sees each packet, may change it, and says whether it goes on.
    pub fn filter(&self, filter: impl FnMut(&mut Frame) -> bool + 'static) {
        self.link().filter = Some(Box::new(filter));
    }

    /// Loses the next `count` packets that `which` picks.
    pub fn lose(&self, mut count: u32, which: impl Fn(&Header) -> bool + 'static) {
        self.filter(move |frame| {
            let lost = count > 0 && which(&frame.header());
            count -= u32::from(lost);
            !lost
        });
    }

    /// The host's device does not run for `time`, while its socket goes on filling.
    pub fn stall(&self, host: usize, time: Duration) {
        self.0.sockets.borrow_mut()[host].stalled_until = self.now() + time;
    }

    /// How many packets have found the host's socket full.
    pub fn dropped(&self, host: usize) -> u64 {
        self.0.sockets.borrow()[host].dropped
    }

    pub fn cut(&self) {
        self.filter(|_| false);
    }

    pub fn mend(&self) {
        self.link().filter = None;
    }

    /// Puts a packet on the link, past all faults.
    pub fn inject(&self, frame: Frame) {
        self.link().fly(frame, self.now() + LATENCY);
    }

    /// Returns every packet that has been sent, lost or not.
    pub fn record(&self) -> Ref<'_, [Sent]> {
        drop(self.link());
        Ref::map(self.0.link.borrow(), |link| &link.record[..])
    }

    /// Advances to the next arrival or deadline. If none comes by `limit`, advances to that and returns
    /// false.
    pub fn step(&self, limit: Instant) -> bool {
        let arrival = self.link().flying.first_key_value().map_or(Instant::NEVER, |((at, _), _)| *at);
        let sockets = &mut *self.0.sockets.borrow_mut();
        let due = |(host, socket): (&Host, &Socket)| {
            socket.stalled_until.max(if socket.is_empty() {
                host.adapter.deadline()
            } else {
                Instant::default()
            })
        };
        let next = self.0.hosts.iter().zip(&*sockets).map(due).fold(arrival, Instant::min);
        let next = next.min(self.0.plain.get().map_or(Instant::NEVER, PlainHost::deadline));
        let now = next.min(limit).max(self.now());
        let idle_steps = if self.0.clock.replace(now) == now { self.0.idle_steps.get() + 1 } else { 0 };
        assert!(idle_steps < 10_000 || next > limit, "a device spins");
        self.0.idle_steps.set(idle_steps);
        let arrived: Vec<_> =
            self.link().flying.extract_if(..=(now, u64::MAX), |_, _| true).map(|(_, frame)| frame).collect();
        if let Some(plain) = self.0.plain.get() {
            plain.serve(&arrived, now);
        }
        for (host, socket) in self.0.hosts.iter().zip(sockets) {
            let is_ours =
                |frame: &&Frame| frame.route.destination == host.ip || frame.route.destination.is_multicast();
            arrived.iter().filter(is_ours).for_each(|frame| socket.push(frame, now));
            if socket.stalled_until <= now {
                serve(host, socket, now);
            }
        }
        next <= limit
    }

    pub fn run(&self, time: Duration) {
        let end = self.now() + time;
        while self.step(end) {}
    }

    /// Runs for longer than an exchange on a faultless link takes, and shorter than a timeout.
    pub fn settle(&self) {
        self.run(Duration::from_millis(10));
    }

    #[track_caller]
    pub fn until(&self, mut condition: impl FnMut() -> bool) {
        let end = self.now() + HANG_LIMIT;
        while !condition() {
            assert!(self.step(end), "it hangs");
        }
    }
}

fn serve(host: &Host, socket: &mut Socket, now: Instant) {
    let ours = socket.read(READ_AT_ONCE);
    // Some go by way of the backlogs, as when several threads poll.
    let (sorted, direct) = ours.split_at((now.as_nanos() / 7) as usize % (ours.len() + 1));
    for (frames, begin) in [(sorted, Adapter::sorting as fn(_, _) -> _), (direct, Adapter::receiving)] {
        let mut batch = begin(&host.adapter, now);
        let key = |Unread { frame, arrival, .. }: &Unread| (frame.route, frame.bytes.len(), *arrival);
        for run in frames.chunk_by(|a, b| key(a) == key(b) && !b.follows_overflow) {
            let Unread { frame: first, arrival, follows_overflow } = &run[0];
            let bytes = run.iter().map(|unread| &unread.frame.bytes[..]).collect::<Vec<_>>().concat();
            let packets = Segments { bytes: &bytes, ..Segments::one(0, &first.bytes) };
            batch.note_socket(now, now.since(*arrival), *follows_overflow);
            let keep = |mad: adapter::Mad<'_>| host.mads.borrow_mut().push((mad.route, mad.bytes.to_vec()));
            batch.packets(&envelope(first.route), packets, keep);
        }
    }
    if socket.is_empty() {
        host.adapter.caught_up(now);
    }
    host.adapter.progress(now);
}
