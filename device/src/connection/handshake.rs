//! Connecting by address, through the connection manager.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use super::monitor::Monitor;
use super::options::{READS_IN_FLIGHT, RNR_FOR_EVER};
use super::state::{Phase, State};
use super::{Connection, Options, SharedConnection};
use crate::cm::{EventKind, Id, Offer, PortSpace, Reason};
use crate::verbs::{QpState, QpType};
use crate::{Context, Error, Result};

/// Why no connection was made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectError {
    /// The reason. Its kind is `ConnectionRefused` if nobody listens or the listener said no, and `TimedOut`
    /// after [`Options::connect_timeout`].
    pub error: Error,
    /// The private data of the listener's rejection, padded with zeros to 148 bytes. Empty for other
    /// failures.
    pub private_data: Vec<u8>,
}

pub(super) struct PeerInfo {
    pub address: SocketAddr,
    pub private_data: Vec<u8>,
}

impl Connection {
    /// Connects to a [`Listener`](crate::Listener), or to any program that listens with librdmacm.
    ///
    /// The listener sees `private_data`, of at most 56 bytes, before it decides.
    pub fn connect_to(
        context: &Context,
        address: SocketAddr,
        private_data: &[u8],
        options: Options,
    ) -> Result<Self, ConnectError> {
        Self::request(context, address, private_data, options)?.block_until_established()
    }

    /// Like [`Self::connect_to`], on a tokio runtime with I/O enabled. Dropping the future withdraws the
    /// request.
    #[cfg(feature = "tokio")]
    pub async fn connect_to_async(
        context: &Context,
        address: SocketAddr,
        private_data: &[u8],
        options: Options,
    ) -> Result<Self, ConnectError> {
        Self::request(context, address, private_data, options)?.established().await
    }

    /// Returns the peer's address and port, if the connection was made by address.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.shared.peer.get().map(|peer| peer.address)
    }

    /// The private data that the peer connected or accepted with, padded with zeros to 56 or 196 bytes.
    pub fn private_data(&self) -> &[u8] {
        self.shared.peer.get().map_or(&[], |peer| &peer.private_data)
    }

    fn request(
        context: &Context,
        address: SocketAddr,
        private_data: &[u8],
        options: Options,
    ) -> Result<Self> {
        let (connection, monitor) =
            (Self::new(context, options.by_address())?, context.monitor(Monitor::start)?);
        let id = Id::new(monitor.channel(), std::slice::from_ref(context), PortSpace::Tcp, QpType::Rc)?;
        id.configure(|it| it.ack_timeout = Some(options.timeout_code()))?;
        id.resolve(options.address.map(|ip| (ip, 0).into()), address)?;
        connection.begin_handshake(id, private_data, |_, id, offer| id.connect(None, offer))?;
        Ok(connection)
    }

    /// Accepts the request that made `id`. `asked` is the peer's offer.
    pub(super) fn answer(&self, id: Id, asked: &Offer, private_data: &[u8]) -> Result<()> {
        self.begin_handshake(id, private_data, |state, id, mut offer| {
            offer.responder_resources = asked.responder_resources.min(READS_IN_FLIGHT);
            offer.initiator_depth = asked.initiator_depth.min(READS_IN_FLIGHT);
            // The connection manager forgets the terms of a request that has been withdrawn.
            let accepted = ready_qp(state, id).and_then(|()| id.accept(None, offer));
            accepted.map_err(|error| if id.qp_change(QpState::Rts).is_err() { abandoned() } else { error })
        })
    }

    /// Sends the first message with `send`. The state stays locked until the id is stored in it, so that the
    /// monitor thread cannot handle the answer too early.
    fn begin_handshake(
        &self,
        id: Id,
        private_data: &[u8],
        send: impl FnOnce(&State, &Id, Offer) -> Result<()>,
    ) -> Result<()> {
        let (mut state, monitor) = (self.shared.lock()?, self.context().monitor(Monitor::start)?);
        id.migrate(monitor.channel())?;
        let mut watch = monitor.watch(&self.shared, Some(&id));
        let mut offer = Offer::default();
        (offer.qpn, offer.private_data) = (state.posted.qpn(), private_data.into());
        (offer.responder_resources, offer.initiator_depth) = (READS_IN_FLIGHT, READS_IN_FLIGHT);
        // A librdmacm peer applies these two to its own QP. It must keep retrying until this end posts a
        // receive.
        (offer.retry_count, offer.rnr_retry_count) = (state.options.retries, RNR_FOR_EVER);
        send(&state, &id, offer)?;
        watch.set_timer(Some(state.options.connect_timeout));
        (state.id, state.watch, state.phase) = (Some(id), Some(watch), Phase::Connecting);
        Ok(())
    }

    pub(super) fn block_until_established(self) -> Result<Self, ConnectError> {
        let outcome = self.shared.block_until(Duration::MAX, outcome)?;
        outcome.transpose().map(|_| self)
    }

    #[cfg(feature = "tokio")]
    pub(super) async fn established(self) -> Result<Self, ConnectError> {
        self.shared.until(outcome).await?.map(|()| self)
    }
}

fn outcome(state: &mut State) -> Result<Option<Result<(), ConnectError>>> {
    Ok(match &state.phase {
        Phase::Connecting => None,
        Phase::NotConnected(error) => Some(Err(error.clone())),
        _ => Some(Ok(())),
    })
}

fn ready_qp(state: &State, id: &Id) -> Result<()> {
    state.ready_qp(id.qp_change(QpState::Rtr)?, id.qp_change(QpState::Rts)?)
}

fn abandoned() -> Error {
    Error::new(libc::ECONNABORTED, "the client left before the connection was established")
}

/// The methods that the monitor thread calls.
impl SharedConnection {
    pub fn on_event(&self, event: EventKind) {
        let _ = self.with(|state| match (&state.phase, event) {
            (_, EventKind::Disconnected { .. }) => state.end(true),
            (Phase::Connecting, event) => {
                self.continue_handshake(state, event).unwrap_or_else(|error| give_up(state, error));
                Ok(())
            }
            _ => Ok(()),
        });
    }

    pub fn on_timer(&self) {
        let _ = self.with(|state| {
            match state.phase {
                Phase::Connecting => give_up(state, silence(state).into()),
                Phase::Established => state.keep_alive(),
                _ => {}
            }
            Ok(())
        });
    }

    fn continue_handshake(&self, state: &mut State, event: EventKind) -> Result<(), ConnectError> {
        let (Some(id), Some(address)) = (&state.id, remote_address(state)) else { return Ok(()) };
        match event {
            EventKind::Accepted(Offer { private_data, .. }) => {
                ready_qp(state, id)?;
                id.confirm(None)?;
                self.peer.get_or_init(|| PeerInfo { address, private_data });
                state.establish();
            }
            EventKind::Established => state.establish(),
            // Only the accepting end knows its peer before the handshake ends, so the client has withdrawn.
            EventKind::Rejected { .. } if self.peer.get().is_some() => return Err(abandoned().into()),
            EventKind::Rejected { reason, private_data } => {
                return Err(rejection(address, reason, private_data));
            }
            EventKind::Unreachable => return Err(silence(state).into()),
            _ => {}
        }
        Ok(())
    }
}

fn remote_address(state: &State) -> Option<SocketAddr> {
    Some(state.id.as_ref()?.path()?.remote)
}

fn give_up(state: &mut State, error: ConnectError) {
    (state.id, state.phase, state.must_wake_waiters) = (None, Phase::NotConnected(error), true);
}

fn silence(state: &State) -> Error {
    let peer = remote_address(state).map_or("the peer".into(), |address| address.to_string());
    let advice = "check that it runs, accepts, and has the same UDP port";
    Error::new(libc::ETIMEDOUT, format!("{peer} did not answer in time: {advice}"))
}

fn rejection(address: SocketAddr, reason: Reason, private_data: Vec<u8>) -> ConnectError {
    let (reason, private_data) = match reason {
        Reason::CONSUMER => (format!("{address} rejected the connection"), private_data),
        Reason::INVALID_SERVICE_ID => (format!("nobody listens on {address} with this UDP port"), Vec::new()),
        Reason(code) => {
            (format!("{address} rejected the connection, for InfiniBand's reason {code}"), Vec::new())
        }
    };
    ConnectError { error: Error::new(libc::ECONNREFUSED, reason), private_data }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for ConnectError {}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self { error, private_data: Vec::new() }
    }
}

impl From<ConnectError> for Error {
    fn from(failure: ConnectError) -> Self {
        failure.error
    }
}

impl From<ConnectError> for io::Error {
    fn from(failure: ConnectError) -> Self {
        failure.error.into()
    }
}
