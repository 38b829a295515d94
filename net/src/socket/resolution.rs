//! Which destinations wait for address resolution: ARP, or IPv6's neighbour discovery.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use crate::netlink::{Address, Client};

/// The hosts on one interface whose MAC addresses the kernel is asking for, and for which it queues packets meanwhile.
pub(super) struct Unresolved {
    netlink: Client,
    source: Address,
    hosts: BTreeSet<IpAddr>,
}

impl Unresolved {
    pub fn on_interface_of(source: Address) -> io::Result<Unresolved> {
        let mut netlink = Client::open()?;
        let table = netlink.neighbour_table(source.interface)?;
        let hosts = table.iter().filter(|entry| entry.is_incomplete()).map(|entry| entry.ip).collect();
        Ok(Unresolved { netlink, source, hosts })
    }

    /// Whether packets for `destination` wait, for that host itself or for its gateway.
    pub fn holds_up(&mut self, destination: IpAddr) -> bool {
        let Address { ip, interface } = self.source;
        let mut gateway = || self.netlink.gateway(destination, Some(ip), interface);
        self.hosts.contains(&destination)
            || !self.hosts.is_empty() && gateway().is_some_and(|gateway| self.hosts.contains(&gateway))
    }
}
