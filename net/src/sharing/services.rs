//! Claims on RDMA ports, which the connection manager calls services. Each claim is an abstract socket name, and a
//! connection request that reaches another process is handed to the name's holder.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::{fmt, io};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::events::{ACCEPTS_AT_A_TIME, Event, Events};
use super::names::{self, Names, Socket};
use crate::netlink::Address;
use crate::{Error, sys};

/// How many accepted neighbours may have yet to send their request. Past that the oldest is hung up on.
const MAX_SENDERS: usize = 128;
/// Room for a MAD and its tunnel header.
const MAX_REQUEST: usize = 512;

/// A claim on the connection requests for a CM service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Service {
    pub id: u32,
    /// `None` is every address, and an unspecified one every address of its family.
    pub address: Option<IpAddr>,
    /// The claim reaches no further than this interface. The default device has none.
    pub interface: Option<u32>,
}

impl Service {
    pub fn covers(&self, Address { ip, interface }: Address) -> bool {
        let covers_ip = |own: IpAddr| own == ip || (own.is_unspecified() && own.is_ipv4() == ip.is_ipv4());
        self.address.is_none_or(covers_ip) && self.interface.is_none_or(|own| own == interface)
    }

    fn is_wildcard(&self) -> bool {
        self.address.is_none_or(|address| address.is_unspecified())
    }

    /// Every claim that would cover `address`.
    fn covering(id: u32, Address { ip, interface }: Address) -> impl Iterator<Item = Service> {
        let family = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let on =
            move |interface| [Some(ip), Some(family), None].map(|address| Service { id, address, interface });
        on(Some(interface)).into_iter().chain(on(None))
    }
}

/// The name that holds the claim.
impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "service/{:x}/", self.id)?;
        // gVisor takes a name that ends in a slash for a directory.
        match self.address {
            Some(address) => write!(f, "{address}")?,
            None => f.write_str("*")?,
        }
        self.interface.iter().try_for_each(|interface| write!(f, "%{interface}"))
    }
}

/// A connection request with its tunnel header, and the user that handed it over.
pub(super) struct Request {
    pub bytes: Vec<u8>,
    pub user: u32,
}

pub(super) struct Services {
    names: Names,
    events: Arc<Events>,
    claims: HashMap<u32, Vec<(Service, Socket)>>,
    /// Accepted connections whose request has yet to be read. Oldest first, so that a request comes before its
    /// withdrawal.
    senders: VecDeque<Socket>,
}

impl Services {
    pub fn new(names: Names, events: Arc<Events>) -> Services {
        Services { names, events, claims: HashMap::new(), senders: VecDeque::new() }
    }

    /// Claims `service` on the device's `addresses`. Overlapping claims are looked for again after the name is taken,
    /// so of two that race, at least the later one fails.
    pub fn claim(&mut self, service: Service, addresses: &[Address]) -> Result<(), Error> {
        let failed = Error::during::<io::Error>("claim an RDMA port");
        let in_use = |rival: Service| Error::ServiceInUse {
            service: service.id,
            wildcard: service.is_wildcard() || rival.is_wildcard(),
        };
        // Look first too: holding the name even for a moment would keep requests from another user's overlapping claim.
        self.rival_of(service, addresses).map_err(&failed)?.map_or(Ok(()), |rival| Err(in_use(rival)))?;
        let name = self.names.claim(&service.to_string()).map_err(&failed)?.ok_or(in_use(service))?;
        self.rival_of(service, addresses).map_err(&failed)?.map_or(Ok(()), |rival| Err(in_use(rival)))?;
        self.events.add(&name, Event::Service(service.id)).map_err(&failed)?;
        self.claims.entry(service.id).or_default().push((service, name));
        Ok(())
    }

    /// Returns a claim under another name that overlaps with `service`.
    fn rival_of(&self, service: Service, addresses: &[Address]) -> io::Result<Option<Service>> {
        let covered = addresses.iter().filter(|&&address| service.covers(address));
        let mut tried = vec![service];
        for rival in covered.flat_map(|&address| Service::covering(service.id, address)) {
            if !tried.contains(&rival) && self.is_held(rival)? {
                return Ok(Some(rival));
            }
            tried.push(rival);
        }
        Ok(None)
    }

    fn is_held(&self, service: Service) -> io::Result<bool> {
        match self.names.connect(&service.to_string()) {
            // The backlog of a stopped holder is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
            connection => Ok(connection?.is_some()),
        }
    }

    pub fn release(&mut self, service: Service) {
        let Some(claims) = self.claims.get_mut(&service.id) else { return };
        claims.retain(|(claim, _)| *claim != service);
        if claims.is_empty() {
            self.claims.remove(&service.id);
        }
    }

    pub fn has(&self, id: u32, address: Address) -> bool {
        self.claims.get(&id).into_iter().flatten().any(|(claim, _)| claim.covers(address))
    }

    /// Sends `request` to the device that has claimed `id` at `address`, and returns that claim.
    pub fn hand_over(&self, id: u32, address: Address, request: &[u8]) -> io::Result<Option<Service>> {
        let mut holders = Vec::new();
        for claim in Service::covering(id, address) {
            if let Some(connection) = self.names.connect(&claim.to_string())? {
                holders.push((claim, sys::peer_credentials(&*connection)?.uid, connection));
            }
        }
        let Some((claim, user, connection)) = holders.first() else { return Ok(None) };
        // A program can take an overlapping name without urxe's checks, and must gain nothing by it.
        if holders.iter().any(|(_, other, _)| other != user) {
            return Err(io::Error::other("two users claim the port"));
        }
        net::send(connection, request, SendFlags::NOSIGNAL)?;
        Ok(Some(*claim))
    }

    /// Accepts the neighbours that have a request for `id`, and adds what they have sent to `requests`.
    pub fn accept(&mut self, id: u32, requests: &mut Vec<Request>) -> io::Result<()> {
        let mut outcome = Ok(());
        for (_, name) in self.claims.get(&id).into_iter().flatten() {
            let accept = |_| {
                let sender = names::accept(name)?;
                self.events.add(&sender, Event::Request)?;
                self.senders.push_back(sender);
                io::Result::Ok(())
            };
            match (0..ACCEPTS_AT_A_TIME).try_for_each(accept) {
                Ok(()) => self.events.rearm(name, Event::Service(id)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => outcome = Err(error),
            }
        }
        self.read(requests);
        self.senders.drain(..self.senders.len().saturating_sub(MAX_SENDERS));
        outcome
    }

    /// Adds to `requests` what accepted neighbours have sent.
    pub fn read(&mut self, requests: &mut Vec<Request>) {
        let mut buffer = [0; MAX_REQUEST];
        self.senders.retain(|sender| {
            let received = net::recv(sender, &mut buffer[..], RecvFlags::empty());
            if let (Ok((len @ 1.., _)), Ok(peer)) = (received, sys::peer_credentials(&**sender)) {
                requests.push(Request { bytes: buffer[..len].to_vec(), user: peer.uid });
            }
            received == Err(Errno::AGAIN)
        });
    }
}
