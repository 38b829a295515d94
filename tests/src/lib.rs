//! The harness for tests that run real programs on urxe.
//!
//! A [`Host`] is a network namespace with a home directory, and runs programs without privilege.
//! Everything here panics on failure, with what the program printed.
//!
//! ```no_run
//! use urxe_tests::Link;
//!
//! let (a, b) = Link::default().hosts();
//! let mut server = a.urxe("ib_write_bw").spawn();
//! server.wait_until(|| a.listens_on(18515));
//! b.urxe("ib_write_bw").arg(a.ipv4().to_string()).succeeds();
//! server.succeeds();
//! ```

mod build;
mod host;
mod process;

pub use build::{repository, urxe_binary};
pub use host::{Host, Link};
pub use process::{Output, Process, Program};
pub use rustix::process::Signal;

/// The values of `URXE_IO` that name a back end.
pub const BACK_ENDS: [&str; 2] = ["uring", "sockets"];
