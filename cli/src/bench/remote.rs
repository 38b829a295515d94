//! The two ends of a benchmark between hosts. Each request has a TCP connection, which carries lines of JSON.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::host::{Host, Inventory};
use super::job::Job;

const MAX_LINE: u64 = 16 * 1024;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered with an [`Inventory`].
    Describe,
    /// Answered once the servers listen, and again with the busy cores once they have ended.
    Serve(Job),
}

/// A connection that carries values.
pub struct Line(BufReader<TcpStream>);

impl Line {
    pub fn connect(address: SocketAddrV4, patience: Duration) -> Result<Self> {
        Self::new(TcpStream::connect_timeout(&address.into(), PATIENCE)?, patience)
    }

    pub fn new(stream: TcpStream, patience: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(patience))?;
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

    fn answer(&mut self, value: impl Serialize) -> Result<()> {
        self.send(&Ok::<_, String>(value))
    }

    /// The server's next answer, or its error.
    pub fn answered<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T, String>>()?
            .map_err(|error| anyhow!("on the server, {}", error.escape_debug()))
    }

    /// Fails if the other side has hung up or spoken.
    fn check_quiet(&self) -> Result<()> {
        use rustix::net::{RecvFlags, recv};
        match recv(self.0.get_ref(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            _ => bail!("the client gave up"),
        }
    }
}

/// A host that runs `urxe bench --server`.
pub struct Peer {
    address: SocketAddrV4,
    pub inventory: Inventory,
}

impl Peer {
    pub fn connect(name: &str, port: u16) -> Result<Self> {
        let addresses = (name.trim(), port).to_socket_addrs().into_iter().flatten();
        let mut ipv4 = addresses.filter_map(|address| match address {
            SocketAddr::V4(address) => Some(address),
            SocketAddr::V6(_) => None,
        });
        let address = ipv4.next().with_context(|| format!("the peer {name:?} has no IPv4 address"))?;
        let describe = || {
            let mut line = Line::connect(address, PATIENCE)?;
            line.send(&Request::Describe)?;
            line.answered()
        };
        let inventory: Inventory = describe()
            .with_context(|| format!("no server at {address} (start `urxe bench --server` there first)"))?;
        let version = &inventory.machine.urxe;
        ensure!(
            version == env!("CARGO_PKG_VERSION"),
            "the peer has urxe {version:?}: use one version on both"
        );
        Ok(Self { address, inventory })
    }

    pub fn ip(&self) -> Ipv4Addr {
        *self.address.ip()
    }

    /// Returns once the job's servers listen. They end if the line is dropped.
    pub fn start_servers(&self, job: Job) -> Result<Line> {
        let mut line = Line::connect(self.address, job.time_limit() + PATIENCE)?;
        line.send(&Request::Serve(job))?;
        line.answered::<()>()?;
        Ok(line)
    }
}

/// Serves one request at a time, for ever.
pub fn serve(host: &Host) -> Result<()> {
    let address = SocketAddrV4::new(host.address, host.port);
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address} (try --port)"))?;
    eprintln!(
        "Listening on {address}. This is unauthenticated: whoever can reach it can run benchmarks here."
    );
    loop {
        let (stream, client) = listener.accept()?;
        let Ok(mut line) = Line::new(stream, PATIENCE) else { continue };
        if let Err(error) = handle(host, &mut line) {
            let error = format!("{error:#}");
            eprintln!("{}: {}", client.ip(), error.escape_debug());
            let _ = line.send(&Err::<(), _>(error));
        }
    }
}

fn handle(host: &Host, line: &mut Line) -> Result<()> {
    match line.receive().context("not a request")? {
        Request::Describe => line.answer(host.inventory()?),
        Request::Serve(job) => {
            let mut servers = host.start_servers(job.check()?)?;
            eprintln!("Serving {}", job.case);
            line.answer(())?;
            let cores = servers.watch(|| line.check_quiet())?;
            line.answer(cores)
        }
    }
}
