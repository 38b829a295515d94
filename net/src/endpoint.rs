//! The sockets of one address of a device.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::descriptor::Private;
use crate::link::Survey;
use crate::netlink::Address;
use crate::sharing::legacy;
use crate::socket::UdpSocket;
use crate::{Error, Link};

/// A process that has used io_uring holds its port for some 20 ms after it has gone.
const PORT_WAIT: Duration = Duration::from_millis(100);
const PORT_WAIT_STEP: Duration = Duration::from_millis(5);

pub(crate) struct Endpoint {
    pub address: Address,
    /// One for each of the device's ranges of QP numbers.
    pub ranges: Vec<Arc<UdpSocket>>,
    /// On RoCEv2's port. The default device leaves that free on the addresses that other hosts can reach.
    pub shared: Option<Arc<UdpSocket>>,
    _fence: Option<Private<Socket>>,
}

impl Endpoint {
    fn open(link: &Link, address: Address, port: u16, ranges: Vec<UdpSocket>) -> io::Result<Endpoint> {
        let shared = match link.loopback_only {
            false => Some(once_free(|| UdpSocket::in_group(link, address, port))?),
            true if address.ip.is_loopback() => {
                Some(once_free(|| UdpSocket::on_loopback(link, address, port))?)
            }
            true => None,
        };
        let in_group = shared.as_ref().filter(|socket| !socket.is_host_only && address.ip.is_ipv4());
        let report = |error: &io::Error| tracing::debug!(%error, "urxe 0.1 is not kept off the port");
        let fence = in_group.and_then(|socket| legacy::fence(socket.local).inspect_err(report).ok());
        let (ranges, shared) = (ranges.into_iter().map(Arc::new).collect(), shared.map(Arc::new));
        Ok(Endpoint { address, ranges, shared, _fence: fence })
    }

    /// Its socket in a `SO_REUSEPORT` group, if the kernel steers packets to that.
    pub fn steered(&self) -> Option<&Arc<UdpSocket>> {
        self.shared.as_ref().filter(|shared| !shared.is_host_only && self.ranges[0].has_filter())
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Arc<UdpSocket>> {
        self.ranges.iter().chain(&self.shared)
    }
}

fn once_free(bind: impl Fn() -> io::Result<UdpSocket>) -> io::Result<UdpSocket> {
    let start = Instant::now();
    loop {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && start.elapsed() < PORT_WAIT => {}
            bound => return bound,
        }
        std::thread::sleep(PORT_WAIT_STEP);
    }
}

/// Gives each address an endpoint, from `endpoints` if it has one, and drops those that get none from the survey.
/// `ranges` is asked for each new one's. Returns the first failure on an address that the device cannot do without.
pub(crate) fn bind(
    survey: &mut Survey,
    endpoints: &mut Vec<Endpoint>,
    port: u16,
    mut ranges: impl FnMut(Address) -> io::Result<Vec<UdpSocket>>,
) -> Option<Error> {
    let (link, mut old, mut failure) = (survey.link.clone(), std::mem::take(endpoints), None);
    survey.retain(|&address| {
        let endpoint = match old.iter().position(|endpoint| endpoint.address == address) {
            Some(position) => Ok(old.swap_remove(position)),
            None => ranges(address).and_then(|ranges| Endpoint::open(&link, address, port, ranges)),
        };
        let Err(error) = endpoint.map(|endpoint| endpoints.push(endpoint)) else { return true };
        tracing::info!(address = %address.ip, %error, "cannot bind");
        let essential = address.interface == link.ifindex;
        failure = failure.take().or(match error.raw_os_error() {
            None | Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT) => None,
            Some(libc::EADDRINUSE) if essential => Some(Error::PortHeld { address: address.ip, port }),
            Some(libc::EACCES) if essential && port < 1024 => Some(Error::PortForbidden { port }),
            errno if essential || errno == Some(libc::EMFILE) => {
                Some(Error::during("bind a UDP socket")(error))
            }
            _ => None,
        });
        false
    });
    failure
}
