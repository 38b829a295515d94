//! Accepts connections on an address.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rxe_core::ensure;

use super::handshake::PeerInfo;
use super::{Connection, Options, Region};
use crate::cm::{EventChannel, EventKind, Id, Offer, PortSpace, Reason};
use crate::verbs::QpType;
use crate::{Access, Buffer, Context, Error, Result};
use urxe_runtime::os::os_error;

/// Takes requests from [`Connection::connect_to`], and from any program that connects with librdmacm.
///
/// ```
/// use std::time::Duration;
/// use urxe::{Config, Connection, Context, Listener, Options};
///
/// let mut config = Config::default();
/// config.udp_port = 0;
/// let context = Context::open(&config)?;
/// let listener = Listener::bind(&context, "127.0.0.1:0".parse().unwrap(), Options::default())?;
/// let address = listener.local_address();
/// let client = std::thread::spawn(move || Connection::connect_to(&context, address, b"v1", Options::default()));
///
/// let request = listener.wait(Duration::from_secs(30))?;
/// assert!(request.private_data().starts_with(b"v1"));
/// let mut connection = request.accept(b"welcome")?;
/// connection.recv(vec![0; 64])?;
///
/// let client = client.join().unwrap()?;
/// assert!(client.private_data().starts_with(b"welcome"));
/// drop(client);
/// assert!(connection.wait(Duration::from_secs(30))?.disconnected);
/// # Ok::<(), urxe::Error>(())
/// ```
///
/// Dropping the listener rejects the requests that have not been taken. Accepted connections stay open.
pub struct Listener {
    _id: Id,
    channel: Arc<EventChannel>,
    #[cfg(feature = "tokio")]
    reactors:
        urxe_net::ProcessLocal<urxe_runtime::os::sync::Mutex<super::reactor::Reactors<Arc<EventChannel>>>>,
    context: Context,
    address: SocketAddr,
    options: Options,
}

/// A client's request for a connection. Dropping it rejects the request.
pub struct Request {
    id: Id,
    offer: Offer,
    peer: SocketAddr,
    connection: Connection,
}

impl Listener {
    /// Listens on `address`. RDMA ports are separate from TCP's and UDP's. Port 0 selects a free port, and
    /// `0.0.0.0` or `::` covers all the device's addresses. Accepted connections use `options`.
    pub fn bind(context: &Context, address: SocketAddr, options: Options) -> Result<Self> {
        options.check()?;
        let channel = Arc::new(EventChannel::new()?);
        let id = Id::new(&channel, std::slice::from_ref(context), PortSpace::Tcp, QpType::Rc)?;
        // Linux's connection manager uses other errnos than sockets do. Map them to the familiar kinds.
        id.bind(address).map_err(|error| match error.errno() {
            libc::EADDRNOTAVAIL => error.with_kind(std::io::ErrorKind::AddrInUse),
            libc::ENODEV => error.with_kind(std::io::ErrorKind::AddrNotAvailable),
            _ => error,
        })?;
        // Linux lets an id bind a loopback address that no device has, and no request ever comes there.
        let is_reachable = address.ip().to_canonical().is_unspecified() || id.context().is_some();
        ensure!(
            is_reachable,
            EADDRNOTAVAIL,
            "the device has no address {}; listen on 0.0.0.0 or ::",
            address.ip()
        );
        id.listen(0)?;
        Ok(Self {
            address: id.local_address().unwrap_or(address),
            _id: id,
            channel,
            #[cfg(feature = "tokio")]
            reactors: Default::default(),
            context: context.clone(),
            options: options.by_address(),
        })
    }

    /// Returns the address and port that the listener is bound to.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Sleeps until the next request. [`Duration::MAX`] waits for ever.
    ///
    /// # Errors
    ///
    /// `ETIMEDOUT` after `timeout`. Any other error, such as running out of descriptors, means that one
    /// request was rejected.
    pub fn wait(&self, timeout: Duration) -> Result<Request> {
        let start = Instant::now();
        loop {
            if let Some(request) = self.poll()? {
                return Ok(request);
            }
            let left = timeout.saturating_sub(start.elapsed());
            ensure!(!left.is_zero(), ETIMEDOUT, "no request came to {} in {timeout:?}", self.address);
            match poll(
                &mut [PollFd::new(&self.channel, PollFlags::IN)],
                Timespec::try_from(left).ok().as_ref(),
            ) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(os_error("wait for a request", error)),
            }
        }
    }

    /// Awaits the next request, on a tokio runtime with I/O enabled. It is cancel-safe.
    #[cfg(feature = "tokio")]
    pub async fn request(&self) -> Result<Request> {
        tokio::task::coop::consume_budget().await;
        let channel =
            self.reactors.get().ok_or_else(crate::verbs::inherited)?.lock().register(&self.channel)?;
        loop {
            let mut readiness =
                channel.readable().await.map_err(|error| os_error("wait for a request", error))?;
            match self.poll()? {
                Some(request) => return Ok(request),
                None => readiness.clear_ready(),
            }
        }
    }

    fn poll(&self) -> Result<Option<Request>> {
        while let Some(event) = self.channel.try_next()? {
            if let EventKind::Request { id, offer } = event.kind
                && let Some(path) = id.path()
            {
                let connection = Connection::new(&self.context, self.options)?;
                return Ok(Some(Request { id, offer, peer: path.remote, connection }));
            }
        }
        Ok(None)
    }
}

impl Request {
    /// The client's address and port.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// Returns the client's private data, padded with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Like [`Connection::expose`], but before accepting, so that the region's address can go in the private
    /// data of [`Self::accept`].
    pub fn expose(&self, buffer: &Buffer, access: Access) -> Result<Region> {
        self.connection.expose(buffer, access)
    }

    /// Answers with `private_data`, of at most 196 bytes, and sleeps until the client has confirmed.
    ///
    /// A client may be slow to confirm, so call this on the thread that will serve it.
    ///
    /// # Errors
    ///
    /// `ECONNABORTED` if the client has left, and `ETIMEDOUT` after [`Options::connect_timeout`].
    pub fn accept(self, private_data: &[u8]) -> Result<Connection> {
        self.answer(private_data)?.block_until_established().map_err(Error::from)
    }

    /// Like [`Self::accept`], on a tokio runtime with I/O enabled. Dropping the future ends the connection.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(self, private_data: &[u8]) -> Result<Connection> {
        self.answer(private_data)?.established().await.map_err(Error::from)
    }

    /// Refuses, with `private_data` of at most 148 bytes for the client's [`ConnectError`](crate::ConnectError).
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        // A client that has left needs no answer.
        let has_left = || self.id.qp_change(crate::verbs::QpState::Rts).is_err();
        self.id
            .reject(Reason::CONSUMER, private_data)
            .or_else(|error| if has_left() { Ok(()) } else { Err(error) })
    }

    fn answer(self, private_data: &[u8]) -> Result<Connection> {
        let Self { id, offer, peer, connection } = self;
        connection
            .shared
            .peer
            .get_or_init(|| PeerInfo { address: peer, private_data: offer.private_data.clone() });
        connection.answer(id, &offer, private_data).map(|()| connection)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local_address", &self.address).finish_non_exhaustive()
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("peer_address", &self.peer).finish_non_exhaustive()
    }
}
