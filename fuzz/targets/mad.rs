//! Two connection managers, with the input as their programs and as the link between them.
//!
//! Random bytes would never name a live connection, so the input also changes, repeats and reflects real MADs.

#![no_main]

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use libfuzzer_sys::fuzz_target;
use rxe_core::cm::{
    CommId, Event, ListenerId, Mad, Manager, Offer, Path, PortSpace, Reason, Scope, Service, Transport,
};
use rxe_core::{Instant, Mtu, Qpn};
use urxe_route::Addressee;

/// Each host listens for each of these transports, on the port whose number is the transport's index.
const TRANSPORTS: [Transport; 4] = [Transport::Rc, Transport::Uc, Transport::Xrc, Transport::Ud];
/// Far more timeouts than the few connections of one input can need to end.
const MOST_DEADLINES: usize = 100_000;

fuzz_target!(|bytes: &[u8]| {
    _ = offer_arrives_unchanged(&mut Unstructured::new(bytes));
    let (mut input, mut hosts) = (Unstructured::new(bytes), Hosts::new());
    while !input.is_empty() && hosts.step(&mut input).is_ok() {}
    hosts.release_all();
});

fn address(host: usize) -> IpAddr {
    IpAddr::from([192, 0, 2, host as u8 + 1])
}

fn offer(input: &mut Unstructured) -> Result<Offer> {
    let mut offer = Offer::default();
    offer.qpn = Qpn::new(input.arbitrary()?);
    [offer.responder_resources, offer.initiator_depth] = input.arbitrary()?;
    let flags: u8 = input.arbitrary()?;
    (offer.retry_count, offer.rnr_retry_count) = (flags & 7, flags >> 3 & 7);
    (offer.flow_control, offer.srq) = (flags & 0x40 != 0, flags & 0x80 != 0);
    Ok(offer)
}

fn offer_arrives_unchanged(input: &mut Unstructured) -> Result<()> {
    let (mut hosts, mut sent) = (Hosts::new(), offer(input)?);
    sent.private_data = input.arbitrary::<[u8; 56]>()?.to_vec();
    hosts.connect(0, input.choose_index(3)?, Mtu::Mtu1024, &sent);
    let request = hosts.managers[0].poll_transmit().expect("a REQ is sent");
    hosts.deliver(1, &request.mad);
    let Some((_, Event::Request { mut offer, .. })) = hosts.managers[1].poll_event() else {
        panic!("no request is reported")
    };
    std::mem::swap(&mut offer.responder_resources, &mut offer.initiator_depth);
    assert_eq!(offer, sent);
    Ok(())
}

struct Hosts {
    now: Instant,
    managers: [Manager; 2],
    /// The connections that each host's program holds.
    ids: [Vec<CommId>; 2],
    /// The MADs on their way to each host.
    links: [VecDeque<Mad>; 2],
}

impl Hosts {
    fn new() -> Self {
        let managers = [(1, Mtu::Mtu4096), (2, Mtu::Mtu1024)].map(|(number, mtu): (u32, _)| {
            let mut manager =
                Manager::new(number.into(), mtu, number << 14..(number + 1) << 14, number.into());
            for (port, transport) in (0..).zip(TRANSPORTS) {
                manager.listen(
                    ListenerId(port.into()),
                    Service::new(PortSpace::Ib, port),
                    Scope::Any,
                    transport,
                    4,
                );
            }
            manager
        });
        Self { now: Instant::default(), managers, ids: Default::default(), links: Default::default() }
    }

    /// `port` may be one past the last index of `TRANSPORTS`, where nobody listens.
    fn connect(&mut self, host: usize, port: usize, mtu: Mtu, offer: &Offer) {
        let remote = SocketAddr::new(address(1 - host), port as u16);
        let path = Path::new(SocketAddr::new(address(host), 40_000), remote, mtu);
        let transport = TRANSPORTS[port % TRANSPORTS.len()];
        self.ids[host].extend(self.managers[host].connect(self.now, PortSpace::Ib, transport, path, offer));
    }

    fn deliver(&mut self, host: usize, mad: &Mad) {
        Addressee::of_mad(mad);
        self.managers[host].handle_mad(self.now, address(host), address(1 - host), mad);
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let choice: u8 = input.arbitrary()?;
        let host = usize::from(choice & 1);
        match choice >> 1 & 7 {
            0 => {
                let mtu = *input.choose(&[Mtu::Mtu1024, Mtu::Mtu4096])?;
                self.connect(host, input.choose_index(TRANSPORTS.len() + 1)?, mtu, &offer(input)?);
            }
            1 => self.call(host, input)?,
            2 => {
                self.now = self.now + Duration::from_millis(1 << (choice >> 4));
                self.managers[host].handle_timeout(self.now);
            }
            3 => self.deliver(host, &input.arbitrary()?),
            4 => _ = self.links[host].pop_front(),
            5 => {
                if let Some(mad) = self.links[host].pop_front() {
                    self.deliver(host, &mad);
                }
            }
            way => {
                let mut mad = self.links[host].front().copied().unwrap_or([0; 256]);
                for _ in 0..choice >> 4 {
                    let [at, byte] = input.arbitrary()?;
                    mad[usize::from(at)] = byte;
                }
                self.deliver(if way == 6 { host } else { 1 - host }, &mad);
            }
        }
        self.collect();
        Ok(())
    }

    /// Makes one random call on one of the host's connections. A refusal for the wrong state is expected.
    fn call(&mut self, host: usize, input: &mut Unstructured) -> Result<()> {
        if self.ids[host].is_empty() {
            return Ok(());
        }
        let index = input.choose_index(self.ids[host].len())?;
        let (manager, id) = (&mut self.managers[host], self.ids[host][index]);
        match input.choose_index(8)? {
            0 => manager.take_request(id),
            1 => _ = manager.accept(self.now, id, &offer(input)?),
            2 => _ = manager.reject(self.now, id, Reason::CONSUMER, b"no"),
            3 => _ = manager.confirm(self.now, id),
            4 => _ = manager.establish(self.now, id),
            5 => manager.disconnect(self.now, id),
            6 => manager.port_unreachable(self.now, id),
            _ => manager.release(self.now, self.ids[host].swap_remove(index)),
        }
        Ok(())
    }

    fn collect(&mut self) {
        for (host, manager) in self.managers.iter_mut().enumerate() {
            while manager.poll_awaiting_answer().is_some() {}
            while let Some((id, event)) = manager.poll_event() {
                let is_new = matches!(event, Event::Request { .. });
                assert_eq!(self.ids[host].contains(&id), !is_new, "{event:?} names {id:?}");
                self.ids[host].extend(is_new.then_some(id));
            }
            while let Some(transmit) = manager.poll_transmit() {
                assert_eq!((transmit.local, transmit.remote), (address(host), address(1 - host)));
                self.links[1 - host].push_back(transmit.mad);
            }
        }
    }

    /// Releases every connection, and checks that all timers then end, whatever has arrived before.
    fn release_all(&mut self) {
        self.collect();
        for (manager, ids) in self.managers.iter_mut().zip(&self.ids) {
            let mut now = self.now;
            ids.iter().for_each(|&id| manager.release(now, id));
            for _ in 0..MOST_DEADLINES {
                if manager.deadline() == Instant::NEVER {
                    break;
                }
                now = now.max(manager.deadline());
                manager.handle_timeout(now);
                while manager.poll_transmit().is_some() {}
            }
            assert_eq!(manager.deadline(), Instant::NEVER, "a timer runs for ever");
            assert_eq!(manager.poll_event(), None, "a released connection has an event");
        }
    }
}
