//! Making connections.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use rxe_core::ensure;

use super::{Connection, Endpoint, Posted};
use crate::engine::os_error;
use crate::verbs::{AddressVector, Psn, QpChange, QpState};
use crate::{Access, Config, Context, Error, Result};

/// 268 ms a try, so a silent peer is given up after about two seconds.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;
const RNR_FOR_EVER: u8 = 7;
/// 0.64 ms.
const RNR_DELAY: u8 = 12;
const READS_IN_FLIGHT: u8 = 16;

/// The sizes of a [`Connection`]'s queues, and its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(super) send_depth: u32,
    pub(super) recv_depth: u32,
    pub(super) cq_entries: u32,
    address: Option<IpAddr>,
}

impl Default for Options {
    fn default() -> Self {
        Self { send_depth: 128, recv_depth: 128, cq_entries: 256, address: None }
    }
}

impl Options {
    /// How many sends, writes and reads may be under way. The default is 128.
    pub fn send_depth(self, send_depth: u32) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may wait for a message. The default is 128.
    pub fn recv_depth(self, recv_depth: u32) -> Self {
        Self { recv_depth, ..self }
    }

    /// The CQ's capacity. The default is 256, and 1 is enough: when it is full, work waits for room.
    pub fn cq_entries(self, cq_entries: u32) -> Self {
        Self { cq_entries, ..self }
    }

    /// Which of the device's addresses to use. The default is GID 1, the IPv4 address if there is one.
    pub fn address(self, address: IpAddr) -> Self {
        Self { address: Some(address.to_canonical()), ..self }
    }

    fn gid_index(&self, gids: &[IpAddr]) -> Result<u8> {
        let index = match self.address {
            Some(address) => gids.iter().position(|&gid| gid == address),
            None => gids.len().min(2).checked_sub(1),
        };
        index.and_then(|index| index.try_into().ok()).ok_or_else(|| {
            let reason = match self.address {
                Some(address) => format!("the device has no address {address}; use one of {gids:?}"),
                None => "the device's interface has no address; give it one".to_owned(),
            };
            Error::new(libc::EADDRNOTAVAIL, reason)
        })
    }
}

/// Two ends of a connection, on a device of their own: all that a unit test needs.
///
/// The device follows the `URXE_*` variables, but takes a free UDP port instead of 4791, so that
/// nothing else on the machine is in its way. For other settings, see [`Connection::pair`].
pub fn pair() -> Result<(Connection, Connection)> {
    let mut config = Config::from_env()?;
    if config.udp_port == Config::default().udp_port {
        let free = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| socket.local_addr());
        config.udp_port = free.map_err(|error| os_error("find a free UDP port", error))?.port();
    }
    Connection::pair(&Context::open(&config)?, Options::default())
}

impl Connection {
    /// Makes one end, which takes receives at once and everything else after [`Self::connect`].
    pub fn new(context: &Context, options: Options) -> Result<Self> {
        let port = context.port()?;
        let gid_index = options.gid_index(&port.gids)?;
        let channel = context.create_channel()?;
        rustix::io::ioctl_fionbio(&channel, true).map_err(|error| os_error("set up a channel", error))?;
        let posted = Posted::new(context, &channel, options)?;
        // Each region has rights of its own.
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let access = access | Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT;
        posted.modify(QpChange::to(QpState::Init).pkey_index(0).port(1).access(access))?;
        let endpoint = Endpoint {
            address: port.gids[usize::from(gid_index)],
            qpn: posted.qpn(),
            psn: Psn::new(RandomState::new().hash_one(()) as u32),
            mtu: port.active_mtu,
        };
        Ok(Self { posted, channel, endpoint, gid_index, is_new: true })
    }

    /// Makes two ends on one device, connected to each other.
    pub fn pair(context: &Context, options: Options) -> Result<(Self, Self)> {
        let (mut a, mut b) = (Self::new(context, options)?, Self::new(context, options)?);
        a.connect(b.endpoint)?;
        b.connect(a.endpoint)?;
        Ok((a, b))
    }

    /// What to tell the peer, by any means.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Connects to the peer, which has to do the same with this end's [`Endpoint`].
    ///
    /// Nothing is sent, so a wrong or absent peer shows only later: the first request that gets no
    /// answer for about two seconds ends with [`Status::RetryExceeded`](crate::Status::RetryExceeded).
    pub fn connect(&mut self, peer: Endpoint) -> Result<()> {
        ensure!(self.is_new, EISCONN, "this end has been connected or drained already; make a new one");
        self.posted.modify(
            QpChange::to(QpState::Rtr)
                .address(AddressVector::new(peer.address, self.gid_index))
                .path_mtu(peer.mtu.min(self.endpoint.mtu))
                .dest_qpn(peer.qpn)
                .rq_psn(peer.psn)
                .max_dest_rd_atomic(READS_IN_FLIGHT)
                .min_rnr_timer(RNR_DELAY),
        )?;
        self.is_new = false;
        self.posted.modify(
            QpChange::to(QpState::Rts)
                .sq_psn(self.endpoint.psn)
                .timeout(ACK_TIMEOUT)
                .retry_count(RETRIES)
                .rnr_retry(RNR_FOR_EVER)
                .max_rd_atomic(READS_IN_FLIGHT),
        )
    }
}
