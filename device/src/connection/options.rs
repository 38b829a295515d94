//! A connection's settings.

use std::net::IpAddr;
use std::time::Duration;

use rxe_core::ensure;

use crate::verbs::QpChange;
use crate::{Error, Result};

/// How many reads and atomics each end may have in flight.
pub(super) const READS_IN_FLIGHT: u8 = 16;
pub(super) const RNR_FOR_EVER: u8 = 7;
/// The RNR timer code for 0.64 ms.
const RNR_DELAY: u8 = 12;
/// InfiniBand's timeouts are this, times a power of two.
const TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(10);

/// A [`Connection`](crate::Connection)'s queue sizes, timeouts and address. Each end has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(super) send_depth: u32,
    pub(super) recv_depth: u32,
    pub(super) cq_entries: u32,
    pub(super) address: Option<IpAddr>,
    timeout: Duration,
    pub(super) retries: u8,
    rnr_retries: u8,
    pub(super) connect_timeout: Duration,
    keepalive: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            send_depth: 128,
            recv_depth: 128,
            cq_entries: 256,
            address: None,
            timeout: TIMEOUT_UNIT * (1 << 16),
            retries: 7,
            rnr_retries: RNR_FOR_EVER,
            connect_timeout: Duration::from_secs(10),
            keepalive: None,
        }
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

    /// Which of the device's addresses to use. The default is the one that leads to the peer or, for an
    /// [`Endpoint`](crate::Endpoint), GID 1: the IPv4 address if there is one.
    pub fn address(self, address: IpAddr) -> Self {
        Self { address: Some(address.to_canonical()), ..self }
    }

    /// How long each try of a request waits for the peer's answer. The default is 268 ms.
    ///
    /// It is rounded up to 4.096 µs times a power of two, and is at least 16 ms. Past the longest of those,
    /// 2.4 hours, it waits for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How many more tries follow the first, from 0 to 7, the default. Then the connection fails.
    pub fn retries(self, retries: u8) -> Self {
        Self { retries, ..self }
    }

    /// How often a send is repeated while the peer has no receive: 0 to 6 times, or with 7, the default, for ever.
    pub fn rnr_retries(self, rnr_retries: u8) -> Self {
        Self { rnr_retries, ..self }
    }

    /// How long connecting by address, or accepting, may take. The default is 10 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How often to check that the peer still answers, with an RDMA WRITE of no bytes. If it does not, the
    /// connection fails, so that no receive waits for a host that is down.
    ///
    /// The default is 10 s for a connection made by address, and [`Duration::MAX`], never, for the others.
    /// A peer that is stopped in a debugger does not answer either.
    pub fn keepalive(self, period: Duration) -> Self {
        Self { keepalive: Some(period), ..self }
    }

    /// Adds the default keepalive of a connection that is made by address.
    pub(super) fn by_address(self) -> Self {
        self.keepalive(self.keepalive.unwrap_or(DEFAULT_KEEPALIVE))
    }

    pub(super) fn keepalive_period(&self) -> Option<Duration> {
        self.keepalive.filter(|&period| period != Duration::MAX)
    }

    pub(super) fn check(&self) -> Result<()> {
        for (name, count) in [("retries", self.retries), ("rnr_retries", self.rnr_retries)] {
            ensure!(count <= 7, EINVAL, "{name} is {count}, and the most is 7");
        }
        let is_brief = self.keepalive.is_some_and(|period| period < Duration::from_millis(1));
        ensure!(!is_brief, EINVAL, "keepalive is less than 1 ms; for none, give Duration::MAX");
        Ok(())
    }

    /// Returns InfiniBand's code for the timeout, in which 0 means none.
    pub(super) fn timeout_code(&self) -> u8 {
        (1..32).find(|&code| TIMEOUT_UNIT * (1 << code) >= self.timeout).unwrap_or(0)
    }

    /// Adds these options to `rtr` and `rts`, which so far hold only the peer's parameters.
    pub(super) fn complete(&self, rtr: QpChange, rts: QpChange) -> [QpChange; 2] {
        let reads = rts.max_rd_atomic.map_or(READS_IN_FLIGHT, |agreed| agreed.min(READS_IN_FLIGHT));
        let rts = rts.timeout(self.timeout_code()).retry_count(self.retries).rnr_retry(self.rnr_retries);
        [rtr.max_dest_rd_atomic(READS_IN_FLIGHT).min_rnr_timer(RNR_DELAY), rts.max_rd_atomic(reads)]
    }

    pub(super) fn gid_index(&self, gids: &[IpAddr]) -> Result<u8> {
        let index = match self.address {
            Some(address) => gids.iter().position(|&gid| gid == address && !gid.is_unspecified()),
            None => {
                let has_address = |&index: &usize| gids.get(index).is_some_and(|gid| !gid.is_unspecified());
                [1].into_iter().chain(0..gids.len()).find(has_address)
            }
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
