//! Abstract Unix sockets as names. The kernel gives each to one holder in a network namespace, whichever user that
//! is, and frees it when the holder dies.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::fork::descriptor::Private;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) type Socket = Private<OwnedFd>;

/// The names of the devices on one UDP port.
#[derive(Clone, Copy, Debug)]
pub(super) struct Names {
    pub udp_port: u16,
}

impl Names {
    fn prefix(self) -> String {
        format!("urxe/{}/", self.udp_port)
    }

    fn address(self, name: &str) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name((self.prefix() + name).as_bytes())?)
    }

    /// Holds `name` for as long as the socket is open. `None` if another does.
    pub fn claim(self, name: &str) -> io::Result<Option<Socket>> {
        let socket = socket()?;
        match net::bind(&socket, &self.address(name)?) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            bound => bound?,
        }
        net::listen(&socket, i32::MAX)?;
        Ok(Some(socket))
    }

    /// Connects to the holder of `name`, if there is one. The holder may be stopped: the connection waits in its
    /// backlog.
    pub fn connect(self, name: &str) -> io::Result<Option<Socket>> {
        let socket = socket()?;
        match net::connect(&socket, &self.address(name)?) {
            // gVisor has the second for a name that nobody holds.
            Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(None),
            connected => Ok(connected.map(|()| Some(socket))?),
        }
    }

    /// Lists the names that are held now. Without `/proc` there are none.
    pub fn list(self) -> Listing {
        Listing { table: super::read_table("unix"), prefix: self.prefix() }
    }
}

/// The names that were held at one moment. A listing takes a microsecond for each Unix socket on the host,
/// so a device that opens makes as few as it can.
pub(crate) struct Listing {
    table: String,
    prefix: String,
}

impl Listing {
    /// Whether the table could be read. Even with no socket in it, it has a heading.
    pub(super) fn is_known(&self) -> bool {
        !self.table.is_empty()
    }

    /// Returns the rest of each name that begins with `start`.
    pub(super) fn after(&self, start: &str) -> BTreeSet<&str> {
        // Connections show their listener's name too.
        self.table
            .split(&format!(" @{}{start}", self.prefix))
            .skip(1)
            .flat_map(|rest| rest.lines().next())
            .collect()
    }
}

fn socket() -> io::Result<Socket> {
    Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// Accepts the next connection that waits on a name.
pub(super) fn accept(name: &Socket) -> io::Result<Socket> {
    Private::open(|| net::accept_with(name, FLAGS))
}
