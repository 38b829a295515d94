//! Making connections whose ends swap their [`Endpoint`]s.

use std::hash::{BuildHasher, RandomState};

use rxe_core::ensure;

use super::monitor::Monitor;
use super::state::Phase;
use super::{Connection, Endpoint, Options, SharedConnection};
use crate::verbs::{AddressVector, Psn, QpChange, QpState};
use crate::{Config, Context, Result};

/// Returns both ends of a connection, on a device of their own. This is all that a unit test needs.
///
/// The device follows the `URXE_*` variables, but takes a free UDP port instead of 4791, so that it conflicts
/// with nothing else on the machine. For other settings, see [`Connection::pair`].
pub fn pair() -> Result<(Connection, Connection)> {
    let mut config = Config::from_env()?;
    if config.udp_port == Config::default().udp_port {
        config.udp_port = 0;
    }
    Connection::pair(&Context::open(&config)?, Options::default())
}

impl Connection {
    /// Creates one end. Receives can be posted at once, and other requests after [`Self::connect`].
    pub fn new(context: &Context, options: Options) -> Result<Self> {
        options.check()?;
        let port = context.port()?;
        let gid_index = options.gid_index(&port.gids)?;
        let shared = SharedConnection::new(context, options)?;
        let (handle, qpn) = shared.with(|state| Ok((state.handles.add(), state.posted.qpn())))?;
        let endpoint = Endpoint {
            address: port.gids[usize::from(gid_index)],
            qpn,
            psn: Psn::new(RandomState::new().hash_one(()) as u32),
            mtu: port.active_mtu,
        };
        Ok(Self { shared, handle, endpoint, gid_index })
    }

    /// Makes two ends on one device, connected to each other.
    pub fn pair(context: &Context, options: Options) -> Result<(Self, Self)> {
        let (mut a, mut b) = (Self::new(context, options)?, Self::new(context, options)?);
        a.connect(b.endpoint)?;
        b.connect(a.endpoint)?;
        Ok((a, b))
    }

    /// Returns this end's address. Pass it to the peer by any means, for the peer's [`Self::connect`].
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Connects to the peer, which has to do the same with this end's [`Endpoint`].
    ///
    /// Nothing is sent, so a wrong or absent peer shows only later: the first request that gets no
    /// answer ends with [`Status::RetryExceeded`](crate::Status::RetryExceeded), by default after about two
    /// seconds. Nor is either end told when the other goes, unless it has an [`Options::keepalive`].
    pub fn connect(&mut self, peer: Endpoint) -> Result<()> {
        let rtr = QpChange::to(QpState::Rtr)
            .address(AddressVector::new(peer.address, self.gid_index))
            .path_mtu(peer.mtu.min(self.endpoint.mtu))
            .dest_qpn(peer.qpn)
            .rq_psn(peer.psn);
        self.shared.with(|state| {
            let is_new = matches!(state.phase, Phase::New);
            ensure!(is_new, EISCONN, "this end has been connected or drained already; make a new one");
            if state.options.keepalive_period().is_some() {
                state.watch = Some(self.context().monitor(Monitor::start)?.watch(&self.shared, None));
            }
            state.ready_qp(rtr, QpChange::to(QpState::Rts).sq_psn(self.endpoint.psn))?;
            state.establish();
            Ok(())
        })
    }
}
