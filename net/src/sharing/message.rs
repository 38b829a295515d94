//! What members say to each other. A message that does not parse is ignored, so kinds can be added.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::profile::{GroupSocket, Profile, Service};
use crate::Datagrams;

/// Holds the largest message: a forwarded GRO batch.
pub(super) const MAX_LEN: usize = 65 << 10;
pub(super) const SERVICES_A_MESSAGE: usize = 2048;

const PROFILE: u8 = 1;
const CLAIM: u8 = 2;
const RELEASE: u8 = 3;
const RELEASE_ALL: u8 = 4;
const FORWARD: u8 = 5;
const NO_INDEX: u16 = u16::MAX;

#[derive(Debug)]
pub(super) enum Message<'a> {
    Profile(Profile),
    Claim(Vec<Service>),
    Release(Service),
    ReleaseAll,
    Forward(Datagrams<'a>),
}

impl<'a> Message<'a> {
    /// Replaces the contents of `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.clear();
        let mut out = Writer(out);
        match self {
            Message::Profile(profile) => out.bytes(&[PROFILE]).profile(profile),
            Message::Claim(services) => services.iter().fold(out.bytes(&[CLAIM]), Writer::service),
            Message::Release(service) => out.bytes(&[RELEASE]).service(service),
            Message::ReleaseAll => out.bytes(&[RELEASE_ALL]),
            Message::Forward(datagrams) => out.bytes(&[FORWARD]).datagrams(datagrams),
        };
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        bytes
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Message<'a>> {
        let mut input = Reader(bytes);
        Some(match input.take()? {
            [PROFILE] => Message::Profile(input.profile()?),
            [CLAIM] => Message::Claim(std::iter::from_fn(|| input.service()).collect()),
            [RELEASE] => Message::Release(input.service()?),
            [RELEASE_ALL] => Message::ReleaseAll,
            [FORWARD] => Message::Forward(input.datagrams()?),
            _ => return None,
        })
    }
}

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn ip(&mut self, ip: Option<IpAddr>) -> &mut Self {
        match ip {
            None => self.bytes(&[0]),
            Some(IpAddr::V4(ip)) => self.bytes(&[4]).bytes(&ip.octets()),
            Some(IpAddr::V6(ip)) => self.bytes(&[6]).bytes(&ip.octets()),
        }
    }

    fn address(&mut self, address: SocketAddr) -> &mut Self {
        let scope = if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 };
        self.ip(Some(address.ip())).u16(address.port()).u32(scope)
    }

    fn service(&mut self, service: &Service) -> &mut Self {
        self.u32(service.id).ip(service.address)
    }

    fn profile(&mut self, profile: &Profile) -> &mut Self {
        self.bytes(&[profile.loopback_only.into()]).u16(profile.ranges.len() as u16);
        for &range in &profile.ranges {
            self.u16(range);
        }
        self.u16(profile.sockets.len() as u16);
        for socket in &profile.sockets {
            self.address(socket.address).u16(socket.index.unwrap_or(NO_INDEX));
        }
        self
    }

    fn datagrams(&mut self, datagrams: &Datagrams<'_>) -> &mut Self {
        self.address(datagrams.source).ip(Some(datagrams.destination));
        self.bytes(&[datagrams.traffic_class, datagrams.hop_limit]);
        self.u32(datagrams.segment_size as u32).bytes(datagrams.bytes)
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (&taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(taken)
    }

    fn u16(&mut self) -> Option<u16> {
        self.take().map(u16::from_le_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn ip(&mut self) -> Option<Option<IpAddr>> {
        match self.take()? {
            [0] => Some(None),
            [4] => Some(Some(self.take::<4>()?.into())),
            [6] => Some(Some(self.take::<16>()?.into())),
            _ => None,
        }
    }

    fn address(&mut self) -> Option<SocketAddr> {
        Some(match (self.ip()??, self.u16()?, self.u32()?) {
            (IpAddr::V6(ip), port, scope) => SocketAddrV6::new(ip, port, 0, scope).into(),
            (ip, port, _) => SocketAddr::new(ip, port),
        })
    }

    fn service(&mut self) -> Option<Service> {
        Some(Service { id: self.u32()?, address: self.ip()? })
    }

    fn socket(&mut self) -> Option<GroupSocket> {
        Some(GroupSocket {
            address: self.address()?,
            index: Some(self.u16()?).filter(|&index| index != NO_INDEX),
        })
    }

    fn profile(&mut self) -> Option<Profile> {
        Some(Profile {
            loopback_only: self.take()? != [0],
            ranges: (0..self.u16()?).map(|_| self.u16()).collect::<Option<_>>()?,
            sockets: (0..self.u16()?).map(|_| self.socket()).collect::<Option<_>>()?,
        })
    }

    fn datagrams(&mut self) -> Option<Datagrams<'a>> {
        let (source, destination) = (self.address()?, self.ip()??);
        let [traffic_class, hop_limit] = self.take()?;
        let segment_size = self.u32().filter(|&size| size > 0)? as usize;
        Some(Datagrams { source, destination, traffic_class, hop_limit, segment_size, bytes: self.0 })
    }
}
