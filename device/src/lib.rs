//! A RoCEv2 RDMA device in userspace. It needs no hardware, kernel module or root.
//!
//! ```
//! # use std::time::Duration;
//! let (mut a, mut b) = urxe::pair()?;
//! b.recv(vec![0; 64])?;
//! a.send("hello")?;
//! assert_eq!(b.wait(Duration::from_secs(30))?.bytes()?, b"hello");
//! # Ok::<(), urxe::Error>(())
//! ```
//!
//! A [`Connection`] owns each buffer from its post to its [`Completion`], so posting is safe. Memory
//! that the peer may read or write at any time is a [`Buffer`], which is never lent as a slice.
//!
//! A server has a [`Listener`], and a client connects to its address. Either may be a C program, on any
//! RoCEv2 device:
//!
//! ```no_run
//! use std::time::Duration;
//! use urxe::{Config, Connection, Context, Options};
//!
//! let context = Context::open(&Config::from_env()?)?;
//! let server = "127.0.0.1:7471".parse().unwrap();
//! let mut connection = Connection::connect_to(&context, server, b"", Options::default())?;
//! let sent = connection.send("hello")?;
//! connection.wait_for(sent, Duration::MAX)?.bytes()?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! With the feature `tokio`, connecting, accepting and waiting for completions have async counterparts.
//! `examples/key_value` is a whole server.
//!
//! Everything else that the device can do, such as datagrams, shared queues and windows, is in [`verbs`].

#![warn(missing_debug_implementations, missing_docs)]

mod buffer;
pub mod cm;
mod connection;
pub mod verbs;

pub use connection::{
    Completion, ConnectError, Connection, Endpoint, Listener, Options, Refused, Region, Request, pair,
};
pub use rxe_core::fault::Faults;
pub use rxe_core::{Error, Result};
pub use urxe_net::Io;
pub use urxe_runtime::Config;
#[doc(no_inline)]
pub use verbs::{Access, Buffer, CompletionKind, Context, RemoteAddress, Status};
