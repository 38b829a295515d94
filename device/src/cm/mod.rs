//! The connection manager: connects QPs by IP address and port, as librdmacm does.
//!
//! An [`Id`] is to a QP what a socket is to a TCP connection. Its calls return at once, and what
//! the peer does arrives as an [`Event`] on its [`EventChannel`].
//!
//! ```
//! use urxe::cm::{EventChannel, EventKind, Id, Offer, PortSpace};
//! use urxe::verbs::{Context, QpCapacity, QpInit, QpState, QpType};
//!
//! let mut config = urxe::Config::default();
//! config.udp_port = 47911;
//! let device = Context::open(&config)?;
//! let (pd, cq) = (device.create_pd()?, device.create_cq(16, None, 0)?);
//! let init = QpInit::new(QpType::Rc, &cq, QpCapacity::default());
//! let (server_qp, client_qp) = (pd.create_qp(&init)?, pd.create_qp(&init)?);
//!
//! let channel = EventChannel::new()?;
//! let new_id = || Id::new(&channel, &[device.clone()], PortSpace::Tcp, QpType::Rc);
//! let (listener, client) = (new_id()?, new_id()?);
//! listener.bind("127.0.0.1:0".parse()?)?;
//! listener.listen(0)?;
//! client.resolve(None, listener.local_address().expect("it is bound"))?;
//! client.connect(Some(&client_qp), Offer::default())?;
//!
//! let EventKind::Request { id: server, .. } = channel.wait()?.kind else { panic!() };
//! server.accept(Some(&server_qp), Offer::default())?;
//! assert!(matches!(channel.wait()?.kind, EventKind::Accepted(_)));
//! client.confirm(Some(&client_qp))?;
//! assert!(matches!(channel.wait()?.kind, EventKind::Established));
//! assert_eq!(client_qp.query()?.state, QpState::Rts);
//!
//! drop(client);
//! let event = channel.wait()?;
//! assert!(event.token == server.token() && matches!(event.kind, EventKind::Disconnected { .. }));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Lock order: an id, then its device's agent, then an event sink, then a channel.

mod agent;
mod channel;
mod connect;
mod event;
mod id;
mod ports;
mod routing;

pub use channel::EventChannel;
pub use event::{Event, EventKind};
pub use id::{Id, Options};
pub use rxe_core::cm::{Ece, Offer, Path, PortSpace, Reason};

use crate::Error;

/// The Q_Key of every UD QP and multicast group that the connection manager sets up.
pub const QKEY: u32 = 0x0123_4567;

fn inherited() -> Error {
    Error::new(libc::EBADF, "this id or channel was made before a fork: make another in the child")
}
