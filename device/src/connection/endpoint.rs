//! The addressing details that two ends exchange in order to connect.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::verbs::{Mtu, Psn, Qpn};
use crate::{Error, Result};

/// What a peer needs to connect to a [`Connection`](crate::Connection). It prints and parses as one word.
///
/// ```
/// let endpoint: urxe::Endpoint = "192.0.2.1/00a1b2/3c4d5e/1024".parse()?;
/// assert_eq!((endpoint.qpn.get(), endpoint.mtu.bytes()), (0xa1b2, 1024));
/// assert_eq!(endpoint.to_string(), "192.0.2.1/00a1b2/3c4d5e/1024");
/// # Ok::<(), urxe::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The endpoint's IP address, which is its GID.
    pub address: IpAddr,
    /// The number of the endpoint's queue pair.
    pub qpn: Qpn,
    /// The sequence number of the first packet that the endpoint sends.
    pub psn: Psn,
    /// The largest MTU of the endpoint's link. A connection uses the smaller of its two ends' MTUs.
    pub mtu: Mtu,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:06x}/{:06x}/{}", self.address, self.qpn.get(), self.psn.get(), self.mtu.bytes())
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let form = "ADDRESS/QPN/PSN/MTU, as in 192.0.2.1/00a1b2/3c4d5e/1024";
        parse(text).ok_or_else(|| Error::new(libc::EINVAL, format!("{text:?} is no endpoint; give {form}")))
    }
}

fn parse(text: &str) -> Option<Endpoint> {
    let [address, qpn, psn, mtu] = text.splitn(4, '/').map(str::trim).collect::<Vec<_>>().try_into().ok()?;
    let number = |hex| u32::from_str_radix(hex, 16).ok().filter(|number| number >> 24 == 0);
    let mtu_bytes = mtu.parse::<u32>().ok()?;
    Some(Endpoint {
        address: address.parse().ok()?,
        qpn: Qpn::new(number(qpn)?),
        psn: Psn::new(number(psn)?),
        mtu: (1..).map_while(Mtu::from_code).find(|mtu| mtu.bytes() == mtu_bytes)?,
    })
}
