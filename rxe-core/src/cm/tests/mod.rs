//! Managers joined in memory, on a virtual clock.

mod keepalive;
mod lossy;
mod stories;
mod wire;

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::*;
use crate::{Instant, Mtu, Qpn};

const PORT: u16 = 7471;
const LISTENER: ListenerId = ListenerId(1);
const CLIENT: usize = 0;
const SERVER: usize = 1;
const DISCONNECTED: Event = Event::Disconnected { timed_out: false };

fn address(host: usize) -> IpAddr {
    Ipv4Addr::new(10, 0, 0, host as u8 + 1).into()
}

fn host_of(ip: IpAddr) -> usize {
    (0..).find(|&host| address(host) == ip).unwrap()
}

fn path(from: usize, to: usize) -> Path {
    Path::new(SocketAddr::new(address(from), 40_000), SocketAddr::new(address(to), PORT), Mtu::Mtu4096)
}

fn offer(qpn: u32) -> Offer {
    Offer { qpn: Qpn::new(qpn), ..Offer::default() }
}

fn steering(host: usize) -> std::ops::Range<u32> {
    (host as u32 + 1) << 14..(host as u32 + 2) << 14
}

struct Network {
    now: Instant,
    hosts: Vec<Manager>,
}

impl Network {
    fn new(hosts: usize, seed: u64) -> Self {
        let manager = |host| {
            Manager::new(host as u64 + 1, Mtu::Mtu4096, steering(host), u128::from(seed) << 8 | host as u128)
        };
        Self { now: Instant::default(), hosts: (0..hosts).map(manager).collect() }
    }

    /// A client, and a server that listens.
    fn pair(transport: Transport, backlog: usize) -> Self {
        let mut network = Self::new(2, 1);
        network.listen(SERVER, transport, backlog);
        network
    }

    fn listen(&mut self, host: usize, transport: Transport, backlog: usize) {
        self.hosts[host].listen(LISTENER, Service::new(PortSpace::Tcp, PORT), Scope::Any, transport, backlog);
    }

    fn connect(&mut self, transport: Transport, offer: &Offer) -> CommId {
        self.hosts[CLIENT].connect(self.now, PortSpace::Tcp, transport, path(CLIENT, SERVER), offer).unwrap()
    }

    /// Takes what every host wants to send.
    fn intercept(&mut self) -> VecDeque<Transmit> {
        self.hosts.iter_mut().flat_map(|host| std::iter::from_fn(|| host.poll_transmit())).collect()
    }

    fn deliver(&mut self, transmit: &Transmit) {
        self.hosts[host_of(transmit.remote)].handle_mad(
            self.now,
            transmit.remote,
            transmit.local,
            &transmit.mad,
        );
    }

    /// Delivers until the network is empty, with no time passing.
    fn settle(&mut self) {
        while let transmits = self.intercept()
            && !transmits.is_empty()
        {
            transmits.iter().for_each(|transmit| self.deliver(transmit));
        }
    }

    fn deadline(&self) -> Instant {
        self.hosts.iter().map(Manager::deadline).min().unwrap()
    }

    fn advance_to(&mut self, time: Instant) {
        self.now = time;
        self.hosts.iter_mut().for_each(|host| host.handle_timeout(time));
    }

    /// Lets time pass, with `carry` deciding what becomes of the messages.
    fn run_with(&mut self, time: Duration, carry: impl Fn(&mut Self)) {
        let end = self.now + time;
        carry(self);
        while self.now < end {
            self.advance_to(self.deadline().min(end));
            carry(self);
        }
    }

    fn run(&mut self, seconds: u64) {
        self.run_with(Duration::from_secs(seconds), Self::settle);
    }

    fn run_cut_off(&mut self, seconds: u64) {
        self.run_with(Duration::from_secs(seconds), |network| drop(network.intercept()));
    }

    fn events_with_ids(&mut self, host: usize) -> Vec<(CommId, Event)> {
        self.settle();
        std::iter::from_fn(|| self.hosts[host].poll_event()).collect()
    }

    fn events(&mut self, host: usize) -> Vec<Event> {
        self.events_with_ids(host).into_iter().map(|(_, event)| event).collect()
    }

    /// Returns the client's id and the server's, with the request reported and not yet answered.
    fn requested(&mut self, transport: Transport, qpn: u32) -> (CommId, CommId) {
        let client = self.connect(transport, &offer(qpn));
        let [(server, Event::Request { .. })] = self.events_with_ids(SERVER)[..] else {
            panic!("no request")
        };
        (client, server)
    }

    /// Like `requested`, with the reply reported and not yet confirmed.
    fn replied(&mut self, qpn: u32) -> (CommId, CommId) {
        let (client, server) = self.requested(Transport::Rc, qpn);
        self.hosts[SERVER].accept(self.now, server, &offer(qpn + 1)).unwrap();
        assert!(matches!(self.events(CLIENT)[..], [Event::Accepted(_)]));
        (client, server)
    }

    fn established(&mut self, qpn: u32) -> (CommId, CommId) {
        let (client, server) = self.replied(qpn);
        self.hosts[CLIENT].confirm(self.now, client).unwrap();
        assert_eq!(self.events(SERVER), [Event::Established]);
        (client, server)
    }

    fn assert_nothing_is_left(&self, context: &str) {
        for Manager { table, .. } in &self.hosts {
            let left = [
                table.by_id.len(),
                table.by_request.len(),
                table.by_remote_qp.len(),
                table.by_peer.len(),
                table.half_open,
            ];
            assert_eq!(left, [0; 5], "{context}");
        }
        assert_eq!(self.deadline(), Instant::NEVER, "{context}");
    }
}
