//! The interface under a device, and its GID table.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::netlink::{self, Address, Interface};
use crate::{Config, Error};

/// Each address costs a socket, and some hosts have thousands.
const MAX_ADDRESSES: usize = 64;
/// The kernel may take a second to act on a new carrier, and two more to check a link-local address.
const IPV6_WAIT: Duration = Duration::from_millis(3500);
const IPV6_WAIT_STEP: Duration = Duration::from_millis(20);
/// Stands for the interface of the default route, unless one has this name.
const AUTO: &str = "auto";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    pub ifindex: u32,
    pub mtu: u32,
    pub up: bool,
    pub mac: [u8; 6],
    /// Nothing enters or leaves the host.
    pub loopback_only: bool,
    /// The GID table: the link-local IPv6 address (`::1` on loopback), the IPv4 address, then the
    /// others. Where one of the first two is missing the other stands in for it. Empty only if the
    /// interface has lost every address since the port was opened.
    pub addresses: Vec<IpAddr>,
}

impl Link {
    /// Describes `netdev`, or the default device. Binds nothing.
    pub fn query(netdev: Option<&str>) -> Result<Link, Error> {
        Link::of(&Config { netdev: netdev.map(String::from), ..Config::default() })
    }

    /// Describes the link that a port with `config` would have. Binds nothing.
    pub fn of(config: &Config) -> Result<Link, Error> {
        Survey::settled(config)?.with_an_address().map(|survey| survey.link)
    }

    /// Whether `netdev` asks for the interface of the default route.
    pub fn is_auto(netdev: &str) -> bool {
        netdev.trim().eq_ignore_ascii_case(AUTO)
    }
}

/// A link, with the interface of each of its addresses.
pub(crate) struct Survey {
    pub link: Link,
    pub addresses: Vec<Address>,
    /// The addresses that lead from the link to this host, sorted.
    pub host: Vec<IpAddr>,
    /// The link has just come up, and a link-local address may yet take GID 0 from the IPv4 one.
    pub awaits_ipv6: bool,
    /// Several default devices reach each other by IPv4 alone, so on them that takes GID 0 too.
    is_one_of_several: bool,
}

impl Survey {
    /// As [`Self::take`], after waiting for a new link's GID 0 to get its lasting family.
    pub fn settled(config: &Config) -> Result<Survey, Error> {
        let start = Instant::now();
        loop {
            let survey = Survey::take(config)?;
            if !survey.awaits_ipv6 || start.elapsed() >= IPV6_WAIT {
                return Ok(survey);
            }
            std::thread::sleep(IPV6_WAIT_STEP);
        }
    }

    /// For a link whose interface has been deleted.
    pub fn of_lost(link: &Link) -> Survey {
        let (addresses, host) = Default::default();
        Survey {
            link: Link { up: false, ..link.clone() },
            addresses,
            host,
            awaits_ipv6: false,
            is_one_of_several: false,
        }
    }

    pub fn take(config: &Config) -> Result<Survey, Error> {
        let netdev = config.netdev.as_deref();
        let interfaces = netlink::interfaces().map_err(Error::during("list the network interfaces"))?;
        let chosen = choose(&interfaces, netdev)?;
        let enabled = |index| interfaces.iter().any(|other| other.index == index && other.is_enabled());
        let (mut addresses, tentative) =
            netlink::addresses().map_err(Error::during("list the host's addresses"))?;
        let own = |list: &[Address], wanted: fn(IpAddr) -> bool| {
            list.iter().any(|address| address.interface == chosen.index && wanted(address.ip))
        };
        let awaits_ipv6 = chosen.is_up()
            && !own(&addresses, |ip| ip.is_ipv6())
            && (chosen.is_coming_up() || own(&tentative, is_link_local));
        let leads_here = |address: &&Address| {
            !is_link_local(address.ip) || address.interface == chosen.index || netdev.is_none()
        };
        let mut host: Vec<_> = addresses.iter().filter(leads_here).map(|address| address.ip).collect();
        host.sort_unstable();
        addresses.retain(|address| {
            address.interface == chosen.index || (netdev.is_none() && enabled(address.interface))
        });
        addresses.sort_by_key(|address| {
            let foreign = address.interface != chosen.index;
            (foreign, !address.ip.is_loopback(), is_link_local(address.ip) == foreign)
        });
        let mut mac = chosen.mac;
        if let Some(ip) = config.sole_address() {
            addresses = vec![Address { ip: ip.into(), interface: chosen.index }];
            mac[5] = mac[5].wrapping_add(ip.octets()[3] - 1);
        }
        let link = Link {
            name: chosen.name.clone(),
            ifindex: chosen.index,
            mtu: chosen.mtu,
            up: chosen.is_up(),
            mac,
            loopback_only: chosen.is_loopback(),
            addresses: Vec::new(),
        };
        let is_one_of_several = config.default_device.is_some();
        let mut survey = Survey { link, addresses, host, awaits_ipv6, is_one_of_several };
        let mut seen = Vec::new();
        survey.retain(|address| {
            let keep = seen.len() < MAX_ADDRESSES && !seen.contains(&address.ip);
            seen.extend(keep.then_some(address.ip));
            keep
        });
        Ok(survey)
    }

    pub fn with_an_address(self) -> Result<Survey, Error> {
        if self.link.addresses.is_empty() { Err(Error::NoAddress { name: self.link.name }) } else { Ok(self) }
    }

    /// Drops addresses, and lays out the GID table from those that remain.
    pub fn retain(&mut self, keep: impl FnMut(&Address) -> bool) {
        self.addresses.retain(keep);
        let own = self.addresses.iter().filter(|address| address.interface == self.link.ifindex);
        let first = |v6| own.clone().map(|address| address.ip).find(|ip| ip.is_ipv6() == v6);
        let (v6, v4) = (first(true).filter(|_| !self.is_one_of_several), first(false));
        self.link.addresses = v6.or(v4).into_iter().chain(v4.or(v6)).collect();
        if !self.link.addresses.is_empty() {
            let all = self.addresses.iter().map(|address| address.ip);
            self.link.addresses.extend(all.filter(|&ip| Some(ip) != v6 && Some(ip) != v4));
        }
    }
}

fn choose<'a>(interfaces: &'a [Interface], netdev: Option<&str>) -> Result<&'a Interface, Error> {
    let found = match netdev.map(str::trim) {
        None => interfaces.iter().find(|interface| interface.is_loopback()),
        Some(name) => (interfaces.iter().find(|interface| interface.name == name))
            .or_else(|| interfaces.iter().find(|interface| interface.name.eq_ignore_ascii_case(name))),
    };
    if found.is_none() && netdev.is_some_and(Link::is_auto) {
        let index = netlink::default_route().map_err(Error::during("list the routes"))?;
        return interfaces
            .iter()
            .find(|interface| Some(interface.index) == index)
            .ok_or(Error::NoDefaultRoute);
    }
    found.ok_or_else(|| Error::UnknownInterface {
        name: netdev.unwrap_or("lo").to_owned(),
        known: interfaces.iter().map(|interface| interface.name.clone()).collect(),
    })
}

pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
