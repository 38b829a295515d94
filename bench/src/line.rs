//! The control connection between two benchmark processes: TCP, with one JSON value on each line.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddrV4, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_LINE: u64 = 16 * 1024;
/// The timeout for a request that the server can answer at once.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Line(BufReader<TcpStream>);

impl Line {
    pub fn connect(address: SocketAddrV4, timeout: Duration) -> Result<Self> {
        Self::new(TcpStream::connect_timeout(&address.into(), ANSWER_TIMEOUT)?, timeout)
    }

    pub fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(timeout))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        self.0.by_ref().take(MAX_LINE).read_line(&mut line).context("no answer")?;
        ensure!(!line.is_empty(), "the other side hung up");
        Ok(serde_json::from_str(&line)?)
    }

    pub fn answer(&mut self, value: impl Serialize) -> Result<()> {
        self.send(&Ok::<_, String>(value))
    }

    /// The server's next answer, or its error.
    pub fn answered<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T, String>>()?
            .map_err(|error| anyhow!("on the server, {}", error.escape_debug()))
    }

    /// Fails if the other side has closed the connection or sent anything.
    pub fn check_quiet(&self) -> Result<()> {
        use rustix::net::{RecvFlags, recv};
        match recv(self.0.get_ref(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            _ => bail!("the client gave up"),
        }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}
