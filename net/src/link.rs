//! The interface under a device, and its GID table.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use urxe_route::Subnet;

use crate::fork::descriptor::Private;
use crate::gids::{Layout, Present, is_link_local};
use crate::netlink::{self, Address, Assigned, Interface};
use crate::{Config, Error, Setting};

/// Each address costs a socket, and some hosts have thousands.
const MAX_ADDRESSES: usize = 64;
/// The kernel may take a second to act on a new carrier, and two more to check a link-local address.
const IPV6_WAIT: Duration = Duration::from_millis(3500);
const IPV6_WAIT_STEP: Duration = Duration::from_millis(20);
/// Stands for the interface of the default route, unless one has this name.
const AUTO: &str = "auto";
/// The MTU that is shown for an interface that does not exist.
const ETHERNET_MTU: u32 = 1500;
/// The default devices are in 127.0.0.0/24, whatever prefix the loopback interface has.
const LOOPBACK_PREFIX: u8 = 24;

/// The network interface under a device, as it was at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    /// Zero until the interface exists.
    pub ifindex: u32,
    pub mtu: u32,
    pub up: bool,
    /// The MAC address from when the port was opened, or a made-up one if the interface had none.
    pub mac: [u8; 6],
    /// Nothing enters or leaves the host.
    pub loopback_only: bool,
    /// The GID table: the link-local IPv6 address (`::1` on loopback), the IPv4 address, then the
    /// others. An index that has no address holds `::`. The table is empty while the interface has no address.
    pub addresses: Vec<IpAddr>,
    /// The subnet of GID 1, if the port is to have a LID and that address gives it one.
    pub subnet: Option<Subnet>,
}

impl Link {
    /// Returns the node GUID. As on kernel rxe, that is the modified EUI-64 of the MAC address.
    pub fn guid(&self) -> u64 {
        let [a, b, c, d, e, f] = self.mac;
        u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }

    /// Returns `address` with the interface as its scope if it is link-local, as sockets require.
    pub fn scoped(&self, mut address: std::net::SocketAddr) -> std::net::SocketAddr {
        if let std::net::SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.ifindex);
        }
        address
    }

    /// Describes `netdev`, or the default device. Binds nothing.
    pub fn query(netdev: Option<&str>) -> Result<Link, Error> {
        Link::of(&Config { netdev: netdev.map(String::from), ..Config::default() })
    }

    /// Describes the link that a port with `config` would have. Binds nothing.
    pub fn of(config: &Config) -> Result<Link, Error> {
        let mut survey = Survey::first(config)?;
        survey.lay_out(&mut config.gid_indexes.load());
        Ok(survey.link)
    }

    /// Whether `address` is in the GID table.
    #[inline]
    pub fn has(&self, address: IpAddr) -> bool {
        !address.is_unspecified() && self.addresses.contains(&address)
    }

    /// Returns the port's LID, or 0 if it has none.
    pub fn lid(&self) -> u16 {
        self.subnet.map_or(0, |subnet| subnet.own_lid())
    }

    /// Returns the LID of the port at `address`, or 0 if this port knows of none.
    pub fn lid_of(&self, address: IpAddr) -> u16 {
        self.subnet.and_then(|subnet| subnet.lid_of(address.to_canonical())).unwrap_or(0)
    }

    /// The entries of the GID table that have an address, with their indexes.
    pub fn gids(&self) -> impl Iterator<Item = (usize, IpAddr)> {
        self.addresses.iter().copied().enumerate().filter(|(_, gid)| !gid.is_unspecified())
    }

    /// Whether `netdev` asks for the interface of the default route.
    pub fn is_auto(netdev: &str) -> bool {
        netdev.trim().eq_ignore_ascii_case(AUTO)
    }
}

/// One reading of the host's interfaces and addresses, from which a port binds its sockets and builds its [`Link`].
pub(crate) struct Survey {
    /// The link's GID table is empty until [`Self::lay_out`] fills it in.
    pub link: Link,
    /// The addresses for the port to bind, in order of preference.
    pub addresses: Vec<Address>,
    /// All of this host's addresses that can be reached over the link, sorted.
    pub host: Vec<IpAddr>,
    /// The link has just come up, and a link-local address may yet come for GID 0.
    pub awaits_ipv6: bool,
    /// The host's addresses, for their prefixes.
    assigned: Vec<Assigned>,
    /// Copies of the settings in [`Config`].
    ipv4_gid0: bool,
    has_lid: bool,
    /// The error to report if the interface does not exist.
    absence: Option<Error>,
}

impl Survey {
    /// Takes the survey that a port starts from. If the link has just come up, this waits for its link-local address.
    pub fn first(config: &Config) -> Result<Survey, Error> {
        let start = Instant::now();
        let mut survey = Survey::take(config, None, &[])?;
        while survey.awaits_ipv6 && start.elapsed() < IPV6_WAIT {
            std::thread::sleep(IPV6_WAIT_STEP);
            survey = Survey::take(config, None, &[])?;
        }
        survey.awaits_ipv6 = false;
        if survey.link.mac == [0; 6] && !survey.link.loopback_only {
            survey.link.mac = made_up_mac(&survey.link.name);
        }
        match config.may_start_down {
            true => Ok(survey),
            false => survey.take_error().map_or(Ok(survey), Err),
        }
    }

    /// Takes a later survey, for a port that has the link `before` and sockets on the addresses `bound`.
    pub fn next(config: &Config, before: &Link, bound: &[Address]) -> Result<Survey, Error> {
        let mut survey = Survey::take(config, Some(before), bound)?;
        // The device's GUID must not change.
        survey.link.mac = before.mac;
        // A port that comes up is active only once it has its GID 0.
        survey.link.up &= before.up || !survey.awaits_ipv6;
        Ok(survey)
    }

    fn of_absent(name: &str, before: Option<&Link>, absence: Error) -> Survey {
        let link = Link {
            name: before.map_or(name.trim(), |link| &link.name).into(),
            ifindex: before.map_or(0, |link| link.ifindex),
            mtu: before.map_or(ETHERNET_MTU, |link| link.mtu),
            up: false,
            mac: [0; 6],
            loopback_only: before.is_some_and(|link| link.loopback_only),
            addresses: Vec::new(),
            subnet: None,
        };
        Survey {
            link,
            addresses: Vec::new(),
            host: Vec::new(),
            awaits_ipv6: false,
            assigned: Vec::new(),
            ipv4_gid0: false,
            has_lid: false,
            absence: Some(absence),
        }
    }

    fn take(config: &Config, before: Option<&Link>, bound: &[Address]) -> Result<Survey, Error> {
        let netdev = config.netdev.as_deref();
        let interfaces = netlink::interfaces().map_err(Error::during("list the network interfaces"))?;
        let chosen = match choose(&interfaces, netdev) {
            Err(error @ Error::UnknownInterface { .. }) => {
                return Ok(Survey::of_absent(netdev.unwrap_or("lo"), before, error));
            }
            chosen => chosen?,
        };
        let enabled = |index| interfaces.iter().any(|other| other.index == index && other.is_enabled());
        let assigned = netlink::addresses().map_err(Error::during("list the host's addresses"))?;
        let [mut addresses, tentative] = [false, true].map(|is_tentative| {
            Vec::from_iter(assigned.iter().filter(|it| it.is_tentative == is_tentative).map(|it| it.address))
        });
        let own = |list: &[Address], wanted: fn(IpAddr) -> bool| {
            list.iter().any(|address| address.interface == chosen.index && wanted(address.ip))
        };
        let awaits_ipv6 = chosen.is_up()
            && !own(&addresses, is_link_local)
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
            // A bound address comes first, so that the limit never drops it for a new one.
            let is_new = !bound.contains(address);
            (is_new, foreign, !address.ip.is_loopback(), is_link_local(address.ip) == foreign)
        });
        let mut mac = chosen.mac;
        if let Some(ip) = config.only_address() {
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
            subnet: None,
        };
        let mut seen = Vec::new();
        addresses.retain(|address| {
            let keep = seen.len() < MAX_ADDRESSES && !seen.contains(&address.ip);
            seen.extend(keep.then_some(address.ip));
            keep
        });
        let Config { ipv4_gid0, has_lid, .. } = *config;
        Ok(Survey { link, addresses, host, awaits_ipv6, assigned, ipv4_gid0, has_lid, absence: None })
    }

    /// Returns what keeps the link from working as configured, if anything does.
    pub fn take_error(&mut self) -> Option<Error> {
        if self.absence.is_some() {
            return self.absence.take();
        }
        let name = self.link.name.clone();
        let mut own =
            self.addresses.iter().filter(|address| address.interface == self.link.ifindex).peekable();
        if own.peek().is_none() {
            return Some(Error::NoAddress { name });
        }
        match own.find_map(|address| self.with_prefix(address.ip)) {
            None if self.has_lid => Some(Error::NoIpv4Address { name, needed_by: Setting::LinkLayer }),
            None if self.ipv4_gid0 => Some(Error::NoIpv4Address { name, needed_by: Setting::Ipv4Gid0 }),
            Some((address, prefix)) if self.has_lid && Subnet::new(address, prefix).is_none() => {
                Some(Error::NoLid { name, address, prefix })
            }
            _ => None,
        }
    }

    /// Fills in the link's GID table and its subnet.
    pub fn lay_out(&mut self, layout: &mut Layout) {
        let addresses = |is_own| {
            let wanted =
                self.addresses.iter().filter(|address| (address.interface == self.link.ifindex) == is_own);
            wanted.map(|address| address.ip).collect()
        };
        self.link.addresses = layout.update(&Present {
            own: addresses(true),
            foreign: addresses(false),
            is_settled: self.link.up && !self.awaits_ipv6,
            ipv4_gid0: self.ipv4_gid0,
        });
        let ipv4 = self.link.addresses.get(1).and_then(|&gid| self.with_prefix(gid));
        self.link.subnet = ipv4.filter(|_| self.has_lid).and_then(|(ip, prefix)| Subnet::new(ip, prefix));
    }

    /// Returns an IPv4 address of the link's interface together with the length of its prefix.
    fn with_prefix(&self, ip: IpAddr) -> Option<(Ipv4Addr, u8)> {
        let IpAddr::V4(ipv4) = ip else { return None };
        if self.link.loopback_only {
            return Some((ipv4, LOOPBACK_PREFIX));
        }
        let address = Address { ip, interface: self.link.ifindex };
        self.assigned.iter().find(|it| it.address == address).map(|it| (ipv4, it.prefix))
    }
}

/// Returns a locally administered MAC address for an interface that has none, such as a tunnel. All processes of a host
/// get the same one until it reboots, and other hosts and containers get others.
fn made_up_mac(interface: &str) -> [u8; 6] {
    // Unlike the machine id, the boot id differs between the copies of one disk image.
    let mut boot = String::new();
    let file = Private::open(|| File::open("/proc/sys/kernel/random/boot_id"));
    if let Err(error) = file.and_then(|mut file| file.read_to_string(&mut boot)) {
        tracing::debug!(%error, "without a boot id, the GUID follows from the host's name");
        boot = rustix::system::uname().nodename().to_string_lossy().into_owned();
    }
    let mut hasher = DefaultHasher::new();
    (boot, fs::read_link("/proc/thread-self/ns/net").ok(), interface).hash(&mut hasher);
    let [a, b, c, d, e, f, ..] = hasher.finish().to_be_bytes();
    [a & !1 | 2, b, c, d, e, f]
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
