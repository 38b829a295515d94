//! The sockets of one address of a device.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::link::Survey;
use crate::netlink::Address;
use crate::socket::UdpSocket;
use crate::{Error, Link};

/// A process that has used io_uring holds its port for some 20 ms after it has gone.
pub(crate) const PORT_WAIT: Duration = Duration::from_millis(100);
const PORT_WAIT_STEP: Duration = Duration::from_millis(5);

pub(crate) struct Endpoint {
    pub address: Address,
    /// One socket for each of the device's ranges of QP numbers.
    pub ranges: Vec<Arc<UdpSocket>>,
    /// The socket on the shared port. The default device has none on addresses that other hosts can reach.
    pub shared: Option<Arc<UdpSocket>>,
}

impl Endpoint {
    fn open(
        link: &Link,
        address: Address,
        port: u16,
        ranges: Vec<UdpSocket>,
        wait: Duration,
    ) -> io::Result<Endpoint> {
        let shared = match link.loopback_only {
            false => Some(bind_when_free(wait, || UdpSocket::in_group(link, address, port))?),
            true if address.ip.is_loopback() => {
                Some(bind_when_free(wait, || UdpSocket::on_loopback(link, address, port))?)
            }
            true => None,
        };
        let (ranges, shared) = (ranges.into_iter().map(Arc::new).collect(), shared.map(Arc::new));
        Ok(Endpoint { address, ranges, shared })
    }

    /// Returns the endpoint's socket in a `SO_REUSEPORT` group, if the kernel steers packets to that.
    pub fn steered(&self) -> Option<&Arc<UdpSocket>> {
        self.shared.as_ref().filter(|shared| !shared.is_host_only && self.ranges[0].has_filter())
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Arc<UdpSocket>> {
        self.ranges.iter().chain(&self.shared)
    }
}

/// Calls `bind` until the port is free, for up to `wait`.
fn bind_when_free(wait: Duration, bind: impl Fn() -> io::Result<UdpSocket>) -> io::Result<UdpSocket> {
    let start = Instant::now();
    loop {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && start.elapsed() < wait => {}
            bound => return bound,
        }
        std::thread::sleep(PORT_WAIT_STEP);
    }
}

/// An address that has got no endpoint, for a reason that may pass.
pub(crate) struct Failure {
    pub error: Error,
    /// The device can do without the address, which is another interface's.
    pub is_minor: bool,
}

/// Adds an endpoint for each address that has none, and drops from the survey the addresses that get none.
///
/// `ranges` opens an address's sockets for the ranges of QP numbers. A held `port` is waited for up to `wait`.
pub(crate) fn bind(
    survey: &mut Survey,
    endpoints: &mut Vec<Endpoint>,
    (port, wait): (u16, Duration),
    mut ranges: impl FnMut(Address) -> io::Result<Vec<UdpSocket>>,
) -> Vec<Failure> {
    let (link, mut failures) = (&survey.link, Vec::new());
    survey.addresses.retain(|&address| {
        if endpoints.iter().any(|endpoint| endpoint.address == address) {
            return true;
        }
        let ranges = ranges(address);
        let has_ranges = ranges.is_ok();
        let endpoint = ranges.and_then(|ranges| Endpoint::open(link, address, port, ranges, wait));
        let Err(error) = endpoint.map(|endpoint| endpoints.push(endpoint)) else { return true };
        tracing::info!(address = %address.ip, %error, "cannot bind");
        let is_minor = address.interface != link.ifindex && error.raw_os_error() != Some(libc::EMFILE);
        let error = match error.raw_os_error() {
            // The address has just gone, or this kernel cannot serve it.
            None | Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT) => return false,
            Some(libc::EADDRINUSE) if has_ranges => Error::PortHeld { address: address.ip, port },
            Some(libc::EACCES) if port < 1024 => Error::PortForbidden { port },
            _ => Error::during("bind a UDP socket")(error),
        };
        failures.push(Failure { error, is_minor });
        false
    });
    failures
}
